/* The card's side of the courier's mail, in a short pass. */
#include "backend/cuda/products.cuh"
#include "backend/cuda/route.cuh"

namespace {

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
        return HR_MIN(BLOCK / WARP, (40 << 10) / route_scratch::bytes(routing));
    }
    __device__ uint32_t pairs() const {
        return mix.out.rows * mix.routes.ids.width;
    }
};

/* What the host wrote is in no cache. */
template <typename T> __device__ inline T fresh(const T &value) {
    return *(const volatile T *)&value;
}

/* By one thread. A host that has gone must not hang the card; but it may only be suspended. */
template <typename T> __device__ inline T await_letter(const mail_job &job, const T &heading) {
    constexpr uint64_t USUAL = 1'000'000, PATIENCE = 3600'000'000'000; /* nanoseconds */
    uint32_t ticket = *job.serial + job.layer;
    T value;
    for (uint64_t start = nanoseconds(); (uint32_t)(value = fresh(heading)) != ticket;) {
        uint64_t waited = nanoseconds() - start;
        if (waited > USUAL && (waited > PATIENCE || fresh(job.orders->abandoned))) __trap();
    }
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
    if (threadIdx.x == 0) heading = await_letter(job, job.orders->heading);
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
    if (threadIdx.x == 0) await_letter(job, job.orders->sums_ticket);
    __syncthreads();
    uint32_t at = blockIdx.x * BLOCK + threadIdx.x;
    if (at < job.mix.out.rows * job.mix.out.width)
        row_of(job.mix.out, 0)[at] += fresh(job.sums[at]);
}

mail_job mail_for(const hr_cuda *cuda, const hr_experts *op, hr_spot *spots) {
    const hr_courier *c = cuda->courier;
    const hr_vram_shape *shape = hr_vram_shape_of(cuda->store->vram, op->layer);
    mail_job job = {mixture_of(op),
                    cuda->routing,
                    op->input.rows,
                    cuda->batch.serial,
                    op->layer,
                    op->count,
                    c->table,
                    spots,
                    spots + (size_t)op->out.rows * op->routes.ids.width,
                    hr_vram_address(cuda->store->vram, 0),
                    {},
                    {},
                    &c->posts[op->layer],
                    c->orders,
                    c->rows,
                    c->sums};
    for (size_t i = 0; i < HR_EXPERT_PLANES; i++) {
        job.plane_at[i] = (uint32_t)shape->at[i / HR_PLANES][i % HR_PLANES];
        job.plane_bytes[i] =
            (uint32_t)hr_plane_bytes(&shape->layout[i / HR_PLANES], (hr_plane)(i % HR_PLANES));
    }
    return job;
}

} // namespace

void ask_for_experts(const hr_pass *pass, const hr_experts *op, hr_spot *spots) {
    mail_job job = mail_for(hr_cuda_of(pass), op, spots);
    launch(pass, post_routes, {1, BLOCK, job.routers() * route_scratch::bytes(job.routing), true},
           job);
    launch(pass, obey_orders, {PULL_BLOCKS}, job);
}

void add_answer(const hr_pass *pass, const hr_experts *op, hr_spot *spots) {
    launch(pass, add_sums, {div_up(op->out.rows * op->out.width, BLOCK)},
           mail_for(hr_cuda_of(pass), op, spots));
}
