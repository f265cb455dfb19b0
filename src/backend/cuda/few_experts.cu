/* A layer's experts for a few rows: gate, up and activation in one launch, down and the weighted
 * sum in another. Unless the card holds every expert, the courier's kernels go around those. */
#include "backend/cuda/products.cuh"
#include "backend/cuda/route.cuh"
#include "backend/cuda/vectors.cuh"

namespace {

constexpr uint32_t WARPS = BLOCK / WARP, MOST_ROWS = 16; /* of a warp */
constexpr uint32_t MOST_DOWN_WARPS = 12, DOWN_STAGE_BYTES = 3 << 10, UP_STAGE_BYTES = 32 << 10;

/* How one matrix is cut up. */
struct cut {
    matrix m;
    uint32_t chunk, team;
};

struct experts_job {
    product_input input;
    mixture mix;
    cut parts[2][HR_EXPERT_PARTS]; /* routed, shared */
    hr_activation activation;
    const uint8_t *pool;
    hr_spot *spots; /* by pair; 0 for the CPU's */

    /* If the card holds every expert, the first kernel routes, and fills `spots`. */
    const hr_spot *table; /* the layer's, or NULL */
    hr_cuda_routing routing;
    hr_post *record;

    hr_buffer hidden; /* [rows][members] */
    uint32_t up_rows, down_rows, up_stage_bytes, down_stage_bytes;

    /* The shared expert's planes are whole addresses. */
    __device__ const uint8_t *slot_at(hr_spot spot) const {
        return spot ? pool + (size_t)spot * HR_CARD_UNIT : nullptr;
    }
};

/* By one warp. Each block routes for itself, as far as its own member. */
__device__ hr_spot find_spot(const experts_job &job, uint32_t input, uint32_t member) {
    uint32_t pair = input * job.mix.routes.ids.width + member;
    if (!job.table) return job.spots[pair];
    route_scratch &scratch = *(route_scratch *)(dynamic_shared() + job.up_stage_bytes);
    pick_routes(job.routing, input, member + 1, scratch);
    hr_spot spot = __ldg(job.table + scratch.ids[member]);
    if (blockIdx.x == 0 && lane() == 0) {
        job.spots[pair] = spot;
        job.record->ids[pair] = scratch.ids[member];
    }
    return spot;
}

/* A block has some rows of one member's gate and up; one more block writes a row's routes. */
__global__ void __launch_bounds__(BLOCK, 4) experts_up(const experts_job __grid_constant__ job) {
    __shared__ float totals[2][WARPS * MOST_ROWS], warp_squares[WARPS];
    __shared__ hr_spot spot;
    let_next_start();
    uint32_t member = blockIdx.y, input = blockIdx.z;
    bool is_shared = member == job.mix.routes.ids.width;
    const cut *parts = job.parts[is_shared];
    uint32_t width = parts[HR_GATE].m.rows, first_row = blockIdx.x * WARPS * job.up_rows;
    uint32_t row = min(first_row + warp() * job.up_rows, width), rows = min(width - row, job.up_rows);
    if (job.table && blockIdx.x + member == 0) prefetch(job.table, 4 * job.routing.logits.width, threadIdx.x, BLOCK);
    await_last();
    if (first_row >= width) {
        if (job.table && blockIdx.x + 1 == gridDim.x && member + warp() == 0)
            route_row(job.routing, input, *(route_scratch *)(dynamic_shared() + job.up_stage_bytes));
        return;
    }

    float squares[1] = {};
    if (warp() < WARPS - 1)
        stage(job.input, input, 0, parts[HR_GATE].m, {dynamic_shared(), parts[HR_GATE].chunk},
              threadIdx.x, BLOCK - WARP, squares);
    else if (hr_spot found = is_shared ? 0 : find_spot(job, input, member); lane() == 0)
        spot = found;
    __syncthreads();
    if (!spot && !is_shared) return;
    const uint8_t *slot = job.slot_at(spot);
    prefetch_rows(in_slot(parts[HR_GATE].m, slot), row, rows);
    prefetch_rows(in_slot(parts[HR_UP].m, slot), row, rows);

    ROLLED
    for (uint32_t part = HR_GATE; part <= HR_UP; part++) {
        const matrix m = in_slot(parts[part].m, slot);
        staged_input x = {dynamic_shared(), parts[part].chunk};
        bool staged = part == HR_GATE || (x.chunk >= m.cols && x.chunk == parts[HR_GATE].chunk &&
                                          is_float(m) == is_float(parts[HR_GATE].m));
        if (!staged) squares[0] = 0;
        for (uint32_t origin = 0; origin < m.cols; origin += x.chunk) {
            if (origin || !staged) {
                __syncthreads();
                stage(job.input, input, origin, m, x, threadIdx.x, BLOCK, squares);
                __syncthreads();
            }
            warp_task task = {row, rows, origin, min(origin + x.chunk, m.cols), origin,
                              parts[part].team};
            if (rows) multiply_rows<1>(m, task, x, totals[part] + warp() * job.up_rows);
        }
    }
    /* The next kernel learns too late which weights it needs. */
    const matrix down = in_slot(parts[HR_DOWN].m, slot);
    uint32_t share = div_up(down.rows, div_up(width, job.up_rows));
    uint32_t down_row = min(row / job.up_rows * share, down.rows);
    if (rows) prefetch_rows(down, down_row, min(down.rows - down_row, share));

    float sum = team_sum(squares[0]);
    if (lane() == 0) warp_squares[warp()] = sum;
    __syncthreads();
    if (threadIdx.x >= WARPS * job.up_rows || first_row + threadIdx.x >= width) return;
    sum = 0;
    UNROLL
    for (uint32_t w = 0; w < WARPS; w++)
        sum += warp_squares[w];
    float factor = job.input.factor(sum);
    row_of(job.hidden, input * job.mix.members() + member)[first_row + threadIdx.x] =
        activate(factor * totals[HR_GATE][threadIdx.x], job.activation) * factor *
        totals[HR_UP][threadIdx.x];
}

/* A block has some columns of one row's result, and a warp for each member. */
__global__ void __launch_bounds__(MOST_DOWN_WARPS *WARP, 2)
    experts_down(const experts_job __grid_constant__ job) {
    __shared__ float totals[HR_MAX_EXPERTS_USED + 1][MOST_ROWS];
    enter();
    uint32_t input = blockIdx.y, members = job.mix.members(), row = blockIdx.x * job.down_rows;
    uint32_t rows = min(job.mix.out.width - row, job.down_rows);
    float *out = row_of(job.mix.out, input) + row;
    float sum = threadIdx.x < rows && !job.mix.overwrite ? out[threadIdx.x] : 0;
    for (uint32_t member = warp(); member < members; member += blockDim.x / WARP) {
        bool is_shared = member == job.mix.routes.ids.width;
        const cut &part = job.parts[is_shared][HR_DOWN];
        hr_spot spot = is_shared ? 0 : job.spots[input * job.mix.routes.ids.width + member];
        float weight = job.mix.weight(input, member), unused[1] = {};
        staged_input x = {dynamic_shared() + warp() * job.down_stage_bytes, part.chunk};
        product_input hidden = {job.hidden, nullptr, nullptr, 0, HR_SILU};
        for (uint32_t origin = 0; origin < part.m.cols; origin += x.chunk) {
            stage(hidden, input * members + member, origin, part.m, x, lane(), WARP, unused);
            __syncwarp();
            if (!spot && !is_shared) break;
            multiply_rows<1>(in_slot(part.m, job.slot_at(spot)),
                             {row, rows, origin, min(origin + x.chunk, part.m.cols), origin, part.team},
                             x, totals[member]);
            __syncwarp();
        }
        if (lane() < rows) totals[member][lane()] = spot || is_shared ? weight * totals[member][lane()] : 0;
    }
    __syncthreads();
    if (threadIdx.x >= rows) return;
    for (uint32_t member = 0; member < members; member++)
        sum += totals[member][threadIdx.x];
    out[threadIdx.x] = sum;
}

/* ---- The card's side of the mail ----------------------------------------------------------- */

struct mail_job {
    mixture mix;
    hr_cuda_routing routing;
    hr_buffer input;
    const uint32_t *serial;
    uint32_t layer, experts;
    hr_spot *table, *spots;
    uint32_t *misses;
    uint8_t *pool;
    uint32_t plane_at[HR_EXPERT_PLANES], plane_bytes[HR_EXPERT_PLANES];

    /* In RAM. */
    hr_post *post;
    const hr_orders *orders;
    float *rows;
    const float *sums;

    /* The warps that route. */
    __host__ __device__ uint32_t routers() const {
        return HR_MIN(WARPS, (40 << 10) / route_scratch::bytes(routing));
    }
    __device__ uint32_t pairs() const {
        return mix.out.rows * mix.routes.ids.width;
    }
};

/* What the host wrote is in no cache. */
template <typename T> __device__ inline T fresh(const T &value) {
    return *(const volatile T *)&value;
}

/* By one thread. A host that has gone must not hang the card. */
template <typename T> __device__ inline T await_letter(const T &heading, uint32_t ticket) {
    constexpr uint64_t PATIENCE = 600'000'000'000;
    T value;
    for (uint64_t start = nanoseconds(); (uint32_t)(value = fresh(heading)) != ticket;)
        if (nanoseconds() - start > PATIENCE) __trap();
    __threadfence();
    return value;
}

/* By a block. A store between two loads would make the second wait. */
__device__ inline void copy_floats(float *to, const float *from, uint32_t count) {
    constexpr uint32_t AT_ONCE = 8;
    for (uint32_t at = threadIdx.x; at < count; at += AT_ONCE * BLOCK) {
        float x[AT_ONCE];
        UNROLL
        for (uint32_t i = 0; i < AT_ONCE; i++)
            x[i] = from[min(at + i * BLOCK, count - 1)];
        UNROLL
        for (uint32_t i = 0; i < AT_ONCE; i++)
            if (at + i * BLOCK < count) to[at + i * BLOCK] = x[i];
    }
}

__global__ void __launch_bounds__(BLOCK) post_routes(const mail_job __grid_constant__ job) {
    enter();
    uint32_t bytes = route_scratch::bytes(job.routing), routers = job.routers();
    for (uint32_t row = warp(); warp() < routers && row < job.input.rows; row += routers)
        route_row(job.routing, row, *(route_scratch *)(dynamic_shared() + warp() * bytes));
    __syncthreads();
    bool missed = false;
    EACH_THREAD (pair, job.pairs()) {
        uint32_t id = job.mix.id(pair);
        hr_spot spot = job.table[(size_t)job.layer * job.experts + id];
        job.post->ids[pair] = id;
        job.post->weights[pair] = row_of(job.mix.routes.weights, 0)[pair];
        job.post->spots[pair] = job.spots[pair] = spot;
        missed |= !spot;
    }
    missed = __syncthreads_or(missed);
    uint32_t floats = missed ? job.input.rows * job.input.width : 0;
    copy_floats(job.rows, row_of(job.input, 0), floats);
    if (threadIdx.x == 0) job.post->misses = *job.misses = missed;
    __syncthreads();
    if (threadIdx.x) return;
    __threadfence_system();
    *(volatile uint32_t *)&job.post->ticket = *job.serial + job.layer;
}

constexpr uint32_t PULL_BLOCKS = 32;

template <typename Word>
__device__ inline void pull_plane(uint8_t *to, const uint8_t *from, uint32_t bytes) {
    constexpr uint32_t AT_ONCE = 4, THREADS = PULL_BLOCKS * BLOCK;
    uint32_t count = div_up(bytes, sizeof(Word));
    for (uint32_t at = blockIdx.x * BLOCK + threadIdx.x; at < count; at += AT_ONCE * THREADS) {
        Word words[AT_ONCE];
        UNROLL
        for (uint32_t i = 0; i < AT_ONCE; i++)
            if (at + i * THREADS < count) words[i] = __ldcv((const Word *)from + at + i * THREADS);
        UNROLL
        for (uint32_t i = 0; i < AT_ONCE; i++)
            if (at + i * THREADS < count) ((Word *)to)[at + i * THREADS] = words[i];
    }
}

__global__ void __launch_bounds__(BLOCK) obey_orders(const mail_job __grid_constant__ job) {
    __shared__ uint64_t heading;
    __shared__ hr_pull pulls[HR_MOST_PULLS];
    enter();
    if (!*job.misses) return;
    if (threadIdx.x == 0) heading = await_letter(job.orders->heading, *job.serial + job.layer);
    __syncthreads();
    uint32_t pull_count = heading >> 32 & 0xffff, edit_count = heading >> 48;
    EACH_THREAD (i, pull_count * sizeof(hr_pull) / 8)
        ((uint64_t *)pulls)[i] = fresh(((const uint64_t *)job.orders->pulls)[i]);
    EACH_THREAD (pair, blockIdx.x == 0 ? job.pairs() : 0)
        job.spots[pair] = fresh(job.orders->spots[pair]);
    EACH_THREAD (i, blockIdx.x == 1 ? edit_count : 0)
        job.table[fresh(job.orders->edits[i].index)] = fresh(job.orders->edits[i].spot);
    __syncthreads();
    for (uint32_t i = 0; i < pull_count * HR_EXPERT_PLANES; i++) {
        const hr_pull &pull = pulls[i / HR_EXPERT_PLANES];
        uint32_t plane = i % HR_EXPERT_PLANES;
        uint8_t *to = job.pool + (size_t)pull.to * HR_CARD_UNIT + job.plane_at[plane];
        if ((size_t)pull.from[plane] % sizeof(uint4))
            pull_plane<uint32_t>(to, pull.from[plane], job.plane_bytes[plane]);
        else
            pull_plane<uint4>(to, pull.from[plane], job.plane_bytes[plane]);
    }
}

/* A thread for each value. */
__global__ void __launch_bounds__(BLOCK) add_sums(const mail_job __grid_constant__ job) {
    enter();
    bool elsewhere = false;
    EACH_THREAD (pair, job.pairs())
        elsewhere |= !job.spots[pair];
    if (!__syncthreads_or(elsewhere)) return;
    if (threadIdx.x == 0) await_letter(job.orders->sums_ticket, *job.serial + job.layer);
    __syncthreads();
    uint32_t at = blockIdx.x * BLOCK + threadIdx.x;
    if (at < job.mix.out.rows * job.mix.out.width) row_of(job.mix.out, 0)[at] += fresh(job.sums[at]);
}

/* ---- Launching ----------------------------------------------------------------------------- */

cut cut_of(const matrix &m, uint32_t stage_bytes, uint32_t *most_bytes) {
    uint32_t chunk = chunk_within(m, stage_bytes);
    *most_bytes = HR_MAX(*most_bytes, staged_bytes(m, chunk));
    return {m, chunk, team_for(m, HR_MIN(chunk, m.cols))};
}

mail_job mail_for(const hr_cuda *cuda, const hr_experts *op, hr_spot *spots, uint32_t *misses) {
    const hr_courier *c = cuda->courier;
    const hr_vram_shape *shape = hr_vram_shape_of(cuda->store->vram, op->layer);
    mail_job job = {mixture_of(op), cuda->routing, op->input.rows, cuda->batch.serial, op->layer, op->count,
                    c->table, spots, misses, hr_vram_address(cuda->store->vram, 0), {}, {},
                    &c->posts[op->layer], c->orders, c->rows, c->sums};
    for (size_t i = 0; i < HR_EXPERT_PLANES; i++) {
        job.plane_at[i] = (uint32_t)shape->at[i / HR_PLANES][i % HR_PLANES];
        job.plane_bytes[i] =
            (uint32_t)hr_plane_bytes(&shape->layout[i / HR_PLANES], (hr_plane)(i % HR_PLANES));
    }
    return job;
}

} // namespace

void run_few_experts(hr_pass *pass, const hr_experts *op, const expert_matrices &matrices) {
    const hr_cuda *cuda = hr_cuda_of(pass);
    hr_courier *courier = cuda->courier;
    uint32_t rows = op->out.rows, members = op->routes.ids.width + (op->shared != nullptr);
    uint32_t width = HR_MAX(matrices.routed[HR_GATE].rows, matrices.shared[HR_GATE].rows);
    hr_buffer hidden = hr_pass_buffer(pass, rows * members, round_up(width, 4));
    hr_spot *spots = take<hr_spot>(pass, rows * members);
    uint32_t *misses = take<uint32_t>(pass, 1);
    hr_courier_expect(courier, pass, op);
    if (!hr_pass_live(pass)) return;

    experts_job job = {input_of(op->input), mixture_of(op), {}, op->activation,
                       hr_vram_address(cuda->store->vram, 0), spots, nullptr, cuda->routing, &courier->posts[op->layer], hidden, 0, 0, 0, 0};
    for (int shared = 0; shared <= (op->shared != nullptr); shared++) {
        const matrix *parts = shared ? matrices.shared : matrices.routed;
        job.parts[shared][HR_GATE] = cut_of(parts[HR_GATE], UP_STAGE_BYTES, &job.up_stage_bytes);
        job.parts[shared][HR_UP] = cut_of(parts[HR_UP], UP_STAGE_BYTES, &job.up_stage_bytes);
        job.parts[shared][HR_DOWN] = cut_of(parts[HR_DOWN], DOWN_STAGE_BYTES, &job.down_stage_bytes);
    }
    uint32_t step = 2 * WARP / job.parts[0][HR_GATE].team, warps = cuda->multiprocessors * 4 * WARPS;
    job.up_rows = HR_MIN(round_up(div_up(rows * members * width, warps), step), MOST_ROWS);
    job.down_rows = rows * op->out.width / 8 > 2 * cuda->multiprocessors ? MOST_ROWS : 8;
    uint32_t down_warps = HR_MIN(members, MOST_DOWN_WARPS);

    mail_job mail = mail_for(cuda, op, spots, misses);
    if (courier->silent) {
        job.table = courier->table + (size_t)op->layer * op->count;
    } else {
        launch(pass, post_routes, {1, BLOCK, mail.routers() * route_scratch::bytes(cuda->routing), true}, mail);
        launch(pass, obey_orders, {PULL_BLOCKS}, mail);
    }
    launch(pass, experts_up,
           {{div_up(width, WARPS * job.up_rows) + courier->silent, members, rows}, BLOCK, job.up_stage_bytes + route_scratch::bytes(cuda->routing)}, job);
    launch(pass, experts_down,
           {{div_up(op->out.width, job.down_rows), rows}, down_warps * WARP,
            down_warps * job.down_stage_bytes},
           job);
    if (!courier->silent) launch(pass, add_sums, {div_up(rows * op->out.width, BLOCK)}, mail);
}
