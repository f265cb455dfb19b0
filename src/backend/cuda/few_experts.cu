/* A layer's experts for a few rows: gate, up and activation in one launch, down and the weighted
 * sum in another. Unless the card holds every expert, the mail's kernels go around those. */
#include "backend/cuda/products.cuh"
#include "backend/cuda/route.cuh"
#include "backend/cuda/vectors.cuh"

namespace {

constexpr uint32_t MOST_UP_ROWS = WIDE_THREADS, MOST_DOWN_ROWS = 2 * WARP; /* of a block */
constexpr uint32_t UP_STAGE_BYTES = 20 << 10, DOWN_STAGE_BYTES = 1536;
static_assert(WIDE_WARPS * DOWN_STAGE_BYTES + 4 * (HR_MAX_EXPERTS_USED + 1) * MOST_DOWN_ROWS <=
              48 << 10);

struct experts_job {
    product_input input;
    mixture mix;
    several<several<cut, HR_EXPERT_PARTS>, 2> parts; /* routed, shared */
    hr_activation activation;
    const uint8_t *pool;
    hr_spot *spots; /* by pair; 0 for the CPU's */

    /* If the card holds every expert, the first kernel routes, and fills `spots`. */
    const hr_spot *table; /* the layer's, or NULL */
    hr_cuda_routing routing;
    hr_post *record;

    hr_buffer hidden; /* [rows][members] */
    uint32_t up_rows, up_warp_rows, up_stage_bytes;
    uint32_t down_share[2]; /* bytes of down to prefetch with each row of up */
    uint32_t down_rows, down_warp_rows, down_shift,
        down_stage_bytes; /* a member has 1 << shift warps */

    /* The shared expert's planes are whole addresses. */
    __device__ const uint8_t *slot_at(hr_spot spot) const {
        return spot ? pool + (size_t)spot * HR_CARD_UNIT : nullptr;
    }
};

/* By one warp. Each block routes for itself, as far as its own member, and one writes the routes.
 */
__device__ inline hr_spot find_spot(const experts_job &job, uint32_t input, uint32_t member) {
    uint32_t routes = job.mix.routes.ids.width, pair = input * routes + member;
    if (member == routes) return 0;
    if (!job.table) return job.spots[pair];
    route_scratch &scratch = *(route_scratch *)(dynamic_shared() + job.up_stage_bytes);
    if (blockIdx.x + 1 == gridDim.x && member == 0)
        route_row(job.routing, input, scratch);
    else
        pick_routes(job.routing, input, member + 1, scratch);
    hr_spot spot = __ldg(job.table + scratch.ids[member]);
    if (blockIdx.x == 0 && lane() == 0) {
        job.spots[pair] = spot;
        job.record->ids[pair] = scratch.ids[member];
    }
    return spot;
}

__device__ inline cut in_slot(cut c, const uint8_t *slot) {
    c.m = in_slot(c.m, slot);
    return c;
}

/* A block has some rows of one member's gate and up. */
__global__ void __launch_bounds__(WIDE_THREADS, 1)
    experts_up(const experts_job __grid_constant__ job) {
    __shared__ float totals[2][MOST_UP_ROWS];
    __shared__ square_sums<1> squares;
    __shared__ hr_spot spot;
    let_next_start();
    uint32_t member = blockIdx.y, input = blockIdx.z;
    bool is_shared = member == job.mix.routes.ids.width;
    const auto &parts = job.parts[is_shared];
    uint32_t width = parts[HR_GATE].m.rows, first_row = min(blockIdx.x * job.up_rows, width);
    uint32_t block_rows = min(width - first_row, job.up_rows);
    uint32_t own = min(warp() * job.up_warp_rows, block_rows), row = first_row + own;
    uint32_t rows = min(block_rows - own, job.up_warp_rows);
    if (job.table && blockIdx.x + member == 0)
        prefetch(job.table, 4 * job.routing.logits.width, threadIdx.x, WIDE_THREADS);
    await_last();

    float own_squares = 0;
    if (warp() < WIDE_WARPS - 1)
        own_squares = stage<1>(job.input, input, 0, parts[HR_GATE], dynamic_shared(), threadIdx.x,
                               WIDE_THREADS - WARP);
    else if (hr_spot found = find_spot(job, input, member); lane() == 0)
        spot = found;
    squares.put(own_squares);
    __syncthreads();
    if (!spot && !is_shared) return;
    const uint8_t *slot = job.slot_at(spot);
    prefetch_rows(in_slot(parts[HR_GATE].m, slot), row, min(rows, 2 * parts[HR_GATE].step()));
    prefetch_rows(in_slot(parts[HR_UP].m, slot), row, min(rows, 2 * parts[HR_UP].step()));

    ROLLED
    for (uint32_t part = HR_GATE; part <= HR_UP; part++) {
        const cut c = in_slot(parts[part], slot);
        /* The next kernel learns too late which weights it needs. */
        uint32_t share = part == HR_UP ? job.down_share[is_shared] : 0;
        prefetch(in_slot(parts[HR_DOWN].m, slot).plane[HR_CODES] + row * share, rows * share,
                 lane(), WARP);
        bool staged = part == HR_GATE ||
                      (c.chunk >= c.m.cols && c.staged_bytes == parts[HR_GATE].staged_bytes &&
                       is_float(c.m) == is_float(parts[HR_GATE].m));
        for (uint32_t origin = 0; origin < c.m.cols; origin += c.chunk) {
            if (origin || !staged) {
                __syncthreads();
                float more = stage<1>(job.input, input, origin, c, dynamic_shared(), threadIdx.x,
                                      WIDE_THREADS);
                if (part == HR_GATE) squares.put(own_squares += more);
                __syncthreads();
            }
            multiply_rows<1>(c, {row, rows, origin, min(origin + c.chunk, c.m.cols), origin},
                             dynamic_shared(), totals[part] + own);
        }
    }
    __syncthreads();
    if (threadIdx.x >= block_rows) return;
    float factor = job.input.factor(squares.of(0));
    row_of(job.hidden, input * job.mix.members() + member)[first_row + threadIdx.x] =
        activate(factor * totals[HR_GATE][threadIdx.x], job.activation) * factor *
        totals[HR_UP][threadIdx.x];
}

/* A block has some columns of one row's result, and a warp or two for each member. */
__global__ void __launch_bounds__(WIDE_THREADS, 1)
    experts_down(const experts_job __grid_constant__ job) {
    __shared__ float totals[HR_MAX_EXPERTS_USED + 1][MOST_DOWN_ROWS];
    let_next_start();
    uint32_t input = blockIdx.y, members = job.mix.members(),
             first_row = blockIdx.x * job.down_rows;
    uint32_t block_rows = min(job.mix.out.width - first_row, job.down_rows);
    uint32_t own = min((warp() & job.down_shift) * job.down_warp_rows, block_rows);
    uint32_t rows = min(block_rows - own, job.down_warp_rows);
    uint8_t *memory = dynamic_shared() + warp() * job.down_stage_bytes;
    float *out = row_of(job.mix.out, input) + first_row;
    await_last();
    float sum = threadIdx.x < block_rows && !job.mix.overwrite ? out[threadIdx.x] : 0;
    ROLLED
    for (uint32_t member = warp() >> job.down_shift; member < members;
         member += WIDE_WARPS >> job.down_shift) {
        bool is_shared = member == job.mix.routes.ids.width;
        const cut &part = job.parts[is_shared][HR_DOWN];
        hr_spot spot = is_shared ? 0 : job.spots[input * job.mix.routes.ids.width + member];
        float weight = job.mix.weight(input, member), *results = totals[member] + own;
        if (!job.down_share[is_shared] && (spot || is_shared))
            prefetch_rows(in_slot(part.m, job.slot_at(spot)), first_row + own,
                          min(rows, 2 * part.step()));
        product_input hidden = {job.hidden, nullptr, nullptr, 0, HR_SILU};
        for (uint32_t origin = 0; origin < part.m.cols; origin += part.chunk) {
            stage<1>(hidden, input * members + member, origin, part, memory, lane(), WARP);
            __syncwarp();
            if (!spot && !is_shared) break;
            multiply_rows<1>(
                in_slot(part, job.slot_at(spot)),
                {first_row + own, rows, origin, min(origin + part.chunk, part.m.cols), origin},
                memory, results);
            __syncwarp();
        }
        if (lane() < rows) results[lane()] = spot || is_shared ? weight * results[lane()] : 0;
    }
    __syncthreads();
    if (threadIdx.x >= block_rows) return;
#pragma unroll 3
    for (uint32_t member = 0; member < members; member++)
        sum += totals[member][threadIdx.x];
    out[threadIdx.x] = sum;
}

/* ---- Launching ----------------------------------------------------------------------------- */

void cut_experts(experts_job &job, const expert_matrices &matrices, uint32_t multiprocessors) {
    uint32_t rows = job.mix.out.rows, members = job.mix.members();
    for (uint32_t shared = 0; shared <= members - job.mix.routes.ids.width; shared++) {
        const matrix *parts = shared ? matrices.shared : matrices.routed;
        for (uint32_t part = HR_GATE; part < HR_EXPERT_PARTS; part++) {
            const cut &c = job.parts[shared][part] =
                cut_within(parts[part], part == HR_DOWN ? DOWN_STAGE_BYTES : UP_STAGE_BYTES);
            uint32_t &most = part == HR_DOWN ? job.down_stage_bytes : job.up_stage_bytes;
            most = HR_MAX(most, c.staged_bytes);
        }
        if (rows == 1)
            job.down_share[shared] =
                parts[HR_DOWN].rows * parts[HR_DOWN].row_bytes / parts[HR_UP].rows;
    }
    uint32_t step = job.parts[0][HR_GATE].step(),
             blocks = HR_MAX(multiprocessors / (rows * members), 1);
    job.up_rows = HR_MIN(round_up(div_up(job.hidden.width, blocks), step), MOST_UP_ROWS);
    job.up_warp_rows = round_up(div_up(job.up_rows, WIDE_WARPS), step);

    step = job.parts[0][HR_DOWN].step(), blocks = HR_MAX(multiprocessors / rows, 1);
    job.down_shift = 2 * members <= WIDE_WARPS;
    job.down_warp_rows =
        HR_MIN(round_up(div_up(job.mix.out.width, blocks << job.down_shift), step), WARP);
    job.down_rows = job.down_warp_rows << job.down_shift;
}

} // namespace

void run_few_experts(hr_pass *pass, const hr_experts *op, const expert_matrices &matrices) {
    const hr_cuda *cuda = hr_cuda_of(pass);
    hr_courier *courier = cuda->courier;
    uint32_t rows = op->out.rows, members = op->routes.ids.width + (op->shared != nullptr);
    uint32_t width = HR_MAX(matrices.routed[HR_GATE].rows, matrices.shared[HR_GATE].rows);
    hr_buffer hidden = hr_pass_buffer(pass, rows * members, round_up(width, 4));
    hr_spot *spots = take<hr_spot>(pass, rows * members + 1);
    hr_courier_expect(courier, pass, op);
    if (!hr_pass_live(pass)) return;

    experts_job job = {};
    job.input = input_of(op->input);
    job.mix = mixture_of(op);
    job.activation = op->activation;
    job.pool = hr_vram_address(cuda->store->vram, 0);
    job.spots = spots;
    job.routing = cuda->routing;
    job.record = &courier->posts[op->layer];
    job.hidden = hidden;
    cut_experts(job, matrices, cuda->multiprocessors);

    if (courier->silent)
        job.table = courier->table + (size_t)op->layer * op->count;
    else
        ask_for_experts(pass, op, spots);
    launch(pass, experts_up,
           {{div_up(width, job.up_rows), members, rows},
            WIDE_THREADS,
            job.up_stage_bytes + route_scratch::bytes(cuda->routing)},
           job);
    launch(pass, experts_down,
           {{div_up(op->out.width, job.down_rows), rows},
            WIDE_THREADS,
            WIDE_WARPS * job.down_stage_bytes},
           job);
    if (!courier->silent) add_answer(pass, op, spots);
}
