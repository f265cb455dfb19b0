/* Routing, by one warp for a row. For a few rows that is too little for a kernel of its own, so the
 * op leaves it to the first kernel of the experts.
 *
 * Each lane owns a stretch of the experts and knows its best. The warp takes the best of those, and
 * then finds that lane's next best together. Ties go to the lower id.
 */
#ifndef HR_CUDA_ROUTE_CUH
#define HR_CUDA_ROUTE_CUH

#include "backend/cuda/kernel.cuh"

/* In shared memory, followed by a key for each expert: 0 once it is taken. */
struct route_scratch {
    uint32_t ids[HR_MAX_EXPERTS_USED];

    __host__ __device__ static uint32_t bytes(const hr_cuda_routing &r) {
        return sizeof(route_scratch) + 4 * round_up(r.logits.width, WARP);
    }
    __device__ uint32_t *keys() {
        return (uint32_t *)(this + 1);
    }
};

/* Returns the best key of the lane's stretch. Keys order as the scores do; a NaN or an infinity has
 * the highest, so that it spoils the weights and is seen. */
__device__ inline uint32_t make_keys(const hr_cuda_routing &r, uint32_t row, float bias, bool again,
                                     uint32_t *keys) {
    constexpr uint32_t AT_ONCE = 8;
    uint32_t each = div_up(r.logits.width, WARP), end = (lane() + 1) * each, best = 0;
    for (uint32_t first = end - each; first < end; first += AT_ONCE) {
        float scores[AT_ONCE];
        UNROLL
        for (uint32_t i = 0; i < AT_ONCE; i++)
            scores[i] = row_of(r.logits, row)[min(first + i, r.logits.width - 1)];
        UNROLL
        for (uint32_t id = first; id < first + AT_ONCE; id++) {
            if (id >= end) break;
            bool open = id < r.logits.width && !(again && !keys[id]);
            float score = scores[id - first] + (again && open && !r.favoured[id] ? -bias : 0);
            uint32_t bits = __float_as_uint(score), key = bits >> 31 ? ~bits : bits | 1U << 31;
            best = max(best, keys[id] = !open ? 0 : is_finite(score) ? key : UINT32_MAX);
        }
    }
    __syncwarp();
    return best;
}

/* Leaves the row's first `count` routes in scratch.ids. */
__device__ inline void pick_routes(const hr_cuda_routing &r, uint32_t row, uint32_t count,
                                   route_scratch &scratch) {
    uint32_t *keys = scratch.keys(), each = div_up(r.logits.width, WARP);
    uint32_t best = make_keys(r, row, 0, false, keys);
    ROLLED
    for (uint32_t rank = 0; rank < count; rank++) {
        if (r.favoured && rank && (rank == 1 || rank == r.bias.top_count))
            best =
                make_keys(r, row, rank < r.bias.top_count ? r.bias.top : r.bias.rest, true, keys);
        uint32_t top = warp_max(best), owner = __ffs(__ballot_sync(ALL_LANES, best == top)) - 1;
        uint32_t next = 0;
        ROLLED
        for (uint32_t first = 0; first < each; first += WARP) {
            uint32_t id = owner * each + first + lane(), key = first + lane() < each ? keys[id] : 0;
            uint32_t holders = __ballot_sync(ALL_LANES, key == top);
            if ((uint32_t)__ffs(holders) == lane() + 1) scratch.ids[rank] = id, keys[id] = key = 0;
            if (holders) top = 1; /* which is no key */
            next = max(next, key);
        }
        next = warp_max(next);
        if (lane() == owner) best = next;
        __syncwarp();
    }
}

/* Also writes them out, with their weights. */
__device__ inline void route_row(const hr_cuda_routing &r, uint32_t row, route_scratch &scratch) {
    uint32_t count = r.routes.ids.width;
    const float *logits = row_of(r.logits, row);
    pick_routes(r, row, count, scratch);
    float best = logits[scratch.ids[0]], sum = 0;
    for (uint32_t i = lane(); i < (r.renormalise ? count : r.logits.width); i += WARP)
        sum += __expf(logits[r.renormalise ? scratch.ids[i] : i] - best);
    sum = team_sum(sum);
    for (uint32_t i = lane(); i < count; i += WARP) {
        float weight = __fdividef(__expf(logits[scratch.ids[i]] - best), sum);
        ((uint32_t *)row_of(r.routes.ids, row))[i] = scratch.ids[i];
        row_of(r.routes.weights, row)[i] = weight;
    }
    __syncwarp();
}

#endif
