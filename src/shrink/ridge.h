/* Ridge regression from sums: the matrix W that makes the sum of |r - W a|^2 least, over pairs of
 * vectors that are never stored.
 *
 * The large products run on a pass of the CPU's back end, so they use its threads and kernels, and
 * a dry pass measures the memory that they need. */
#ifndef HR_SHRINK_RIDGE_H
#define HR_SHRINK_RIDGE_H

#include "backend/backend.h"

typedef struct hr_sums {
    uint32_t inputs, outputs; /* the lengths of a and r */
    float *values;            /* [inputs + outputs][inputs]: the sum of a a', then that of r a' */
    double error;             /* the sum of |r|^2, which is what W = 0 leaves */
} hr_sums;

size_t hr_sums_bytes(uint32_t inputs, uint32_t outputs);

/* Each column of `pairs` is an a above its r. */
void hr_sums_add(hr_pass *pass, hr_sums *sums, hr_buffer pairs);

/* By how much W, of [outputs][inputs], lowers the error of those pairs. */
double hr_ridge_gain(hr_pass *pass, const hr_sums *sums, hr_buffer w);

/* Fits W to `fitted` with the ridge that does best on `held_out`, and returns its gain there. If
 * no ridge gains anything, that is 0 and W is left alone. */
double hr_ridge_fit(hr_pass *pass, const hr_sums *fitted, const hr_sums *held_out, hr_buffer w);

static inline float *hr_host_floats(hr_buffer buffer) {
    return (float *)buffer.address;
}

#endif
