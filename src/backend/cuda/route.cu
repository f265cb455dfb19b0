/* Routing: a block for each row, and each expert counts those that beat it. */
#include "backend/cuda/kernel.cuh"

namespace {

struct route_job {
    hr_buffer logits;
    hr_routes routes;
    const bool *favoured; /* the layer's, or NULL */
    hr_route_bias bias;
    bool renormalise;
};

/* Fills ids[first..end) from the experts not yet picked. Ties go to the lower id. */
__device__ void pick(const route_job &job, const float *logits, float *scores, float bias,
                     uint32_t *ids, uint32_t first, uint32_t end) {
    uint32_t count = job.logits.width;
    EACH_THREAD (id, round_up(count, 4)) {
        bool open = id < count;
        for (uint32_t i = 0; i < first; i++)
            open &= ids[i] != id;
        scores[id] = !open ? -INFINITY : logits[id] - (first && !job.favoured[id] ? bias : 0);
    }
    __syncthreads();
    EACH_THREAD (id, count) {
        float own = scores[id], just_below = nextafterf(own, -INFINITY);
        uint32_t rank = first;
#pragma unroll 8
        for (uint32_t other = 0; other < count; other += 4) {
            float4 s = *(const float4 *)(scores + other);
            float bar = other + 3 < id ? just_below : own;
            rank += (s.x > bar) + (s.y > bar) + (s.z > bar) + (s.w > bar);
        }
        for (uint32_t other = id / 4 * 4; other < id; other++)
            rank += scores[other] == own;
        if (rank < end && own > -INFINITY) ids[rank] = id;
    }
    __syncthreads();
}

__global__ void __launch_bounds__(BLOCK) route(const route_job __grid_constant__ job) {
    __shared__ uint32_t ids[HR_MAX_EXPERTS_USED];
    enter();
    uint32_t count = job.logits.width, k = job.routes.ids.width;
    float *scores = (float *)dynamic_shared(), *logits = scores + round_up(count, 4);
    bool broken = false;
    EACH_THREAD (id, count)
        broken |= !is_finite(logits[id] = row_of(job.logits, blockIdx.x)[id]);
    if (threadIdx.x < k) ids[threadIdx.x] = threadIdx.x;
    /* A NaN that loses every comparison would go unseen. */
    broken = __syncthreads_or(broken);
    if (!broken) pick(job, logits, scores, 0, ids, 0, job.favoured ? 1 : k);
    if (!broken && job.favoured) {
        uint32_t top = min(job.bias.top_count, k);
        pick(job, logits, scores, job.bias.top, ids, 1, top);
        pick(job, logits, scores, job.bias.rest, ids, top, k);
    }
    if (warp()) return;
    float best = logits[ids[0]], sum = 0;
    for (uint32_t i = lane(); i < (job.renormalise ? k : count); i += WARP)
        sum += expf(logits[job.renormalise ? ids[i] : i] - best);
    sum = team_sum(sum);
    for (uint32_t i = lane(); i < k; i += WARP) {
        ((uint32_t *)row_of(job.routes.ids, blockIdx.x))[i] = ids[i];
        row_of(job.routes.weights, blockIdx.x)[i] = broken ? NAN : expf(logits[ids[i]] - best) / sum;
    }
}

} // namespace

void hr_cuda_route(hr_pass *pass, uint32_t layer, hr_buffer logits, bool renormalise,
                   hr_routes routes) {
    const hr_cuda *cuda = hr_cuda_of(pass);
    const bool *favoured = cuda->batch.favoured;
    if (hr_pass_live(pass))
        launch(pass, route, {logits.rows, BLOCK, 2 * 4 * round_up(logits.width, 4)},
               {logits, routes, favoured ? favoured + (size_t)layer * logits.width : nullptr,
                cuda->store->bias, renormalise});
}
