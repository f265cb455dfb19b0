/* Routing, by one warp for a row. For a few rows that is too little for a kernel of its own, so the
 * op leaves it to the first kernel of the experts. */
#ifndef HR_CUDA_ROUTE_CUH
#define HR_CUDA_ROUTE_CUH

#include "backend/cuda/kernel.cuh"

/* In shared memory, followed by a score for each expert. */
struct route_scratch {
    uint32_t ids[HR_MAX_EXPERTS_USED];
    float logits[HR_MAX_EXPERTS_USED];

    __host__ __device__ static uint32_t bytes(const hr_cuda_routing &r) {
        return sizeof(route_scratch) + 4 * round_up(r.logits.width, 4);
    }
    __device__ float *scores() {
        return (float *)(this + 1);
    }
};

/* Unsigned numbers that order as the floats do. */
__device__ inline uint32_t in_order(float x) {
    uint32_t bits = __float_as_uint(x + 0.0F);
    return bits >> 31 ? ~bits : bits | 1U << 31;
}

/* Ties go to the lower id. */
__device__ inline uint32_t best_expert(const hr_cuda_routing &r, const float *scores, float bias) {
    float best = -INFINITY;
    uint32_t best_id = 0;
#pragma unroll 8
    for (uint32_t id = lane(); id < r.logits.width; id += WARP) {
        float score = scores[id] - (bias > 0 && !r.favoured[id] ? bias : 0);
        if (score > best) best = score, best_id = id;
    }
    bool wins = warp_max(in_order(best)) == in_order(best);
    return ~warp_max(wins ? ~best_id : 0);
}

/* Leaves the row's first `count` routes in scratch.ids. False if a logit is not finite. */
__device__ inline bool pick_routes(const hr_cuda_routing &r, uint32_t row, uint32_t count,
                                   route_scratch &scratch) {
    float *scores = scratch.scores();
    uint32_t broken = 0;
#pragma unroll 8
    for (uint32_t id = lane(); id < r.logits.width; id += WARP)
        broken |= !is_finite(scores[id] = row_of(r.logits, row)[id]);
    broken = warp_max(broken);
    ROLLED
    for (uint32_t rank = 0; rank < count; rank++) {
        float bias = !r.favoured || !rank ? 0 : rank < r.bias.top_count ? r.bias.top : r.bias.rest;
        uint32_t id = broken ? rank : best_expert(r, scores, bias);
        if (id % WARP != lane()) continue;
        scratch.ids[rank] = id;
        scratch.logits[rank] = scores[id];
        scores[id] = -INFINITY;
    }
    __syncwarp();
    return !broken;
}

/* Also writes them out, with their weights. A NaN that lost every comparison would go unseen. */
__device__ inline void route_row(const hr_cuda_routing &r, uint32_t row, route_scratch &scratch) {
    uint32_t count = r.routes.ids.width;
    float best = pick_routes(r, row, count, scratch) ? scratch.logits[0] : NAN, sum = 0;
    for (uint32_t i = lane(); i < count; i += WARP)
        sum += __expf(scratch.logits[i] - best);
    for (uint32_t id = lane(); !r.renormalise && id < r.logits.width; id += WARP)
        sum += __expf(scratch.scores()[id] - best);
    sum = team_sum(sum);
    for (uint32_t i = lane(); i < count; i += WARP) {
        ((uint32_t *)row_of(r.routes.ids, row))[i] = scratch.ids[i];
        row_of(r.routes.weights, row)[i] = __expf(scratch.logits[i] - best) / sum;
    }
    __syncwarp();
}

#endif
