/* What the kernels of attention share. */
#ifndef HR_SIMD_SOFTMAX_H
#define HR_SIMD_SOFTMAX_H

#include <math.h>

#include "backend/cpu/simd/math.h"

enum { SWEEP_COLUMNS = STRIP_VECTORS * LANES, SCORE_STRIDE = HR_PAGE + 16 };

INLINE size_t item_bytes(bool halves) {
    return halves ? sizeof(uint16_t) : sizeof(float);
}

/* Turns the scores from `expired` to `visible` into weights, and the rest up to `depth` into zeros.
 */
static inline void softmax(float *scores, size_t expired, size_t visible, size_t depth,
                           hr_partial *out) {
    size_t end = hr_round_up(visible, LANES);
    for (size_t p = 0; p < expired; p++)
        scores[p] = -INFINITY;
    for (size_t p = visible; p < end; p++)
        scores[p] = -INFINITY;
    vf largest = load(scores), sum = {0};
    for (size_t p = LANES; p < end; p += LANES)
        largest = v_max(largest, load(scores + p));
    float max = v_largest(largest);
    for (size_t p = 0; p < end; p += LANES) {
        vf weights = exp_negative(load(scores + p) - max);
        store(scores + p, weights);
        sum += weights;
    }
    for (size_t p = end; p < depth; p += LANES)
        store(scores + p, splat(0));
    out->max = max;
    out->sum = v_sum(sum);
}

#endif
