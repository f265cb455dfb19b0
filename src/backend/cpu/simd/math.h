/* Functions of vectors of floats. */
#ifndef HR_SIMD_MATH_H
#define HR_SIMD_MATH_H

#include "isa.h"

/* e^x for x <= 0, within 2 ulp. Gives 0 below -80, so that no product with it turns subnormal. */
INLINE vf exp_negative(vf x) {
    const float log2_e = 1.44269504F, ln2_high = 0.693359375F, ln2_low = -2.12194440e-4F;
    vi n = v_round(v_max(splat(-80), x) * log2_e);
    vf r = v_fma(to_float(n), splat(-ln2_low), v_fma(to_float(n), splat(-ln2_high), x));
    vf p = splat(1.F / 5040); /* Taylor's series, for |r| <= ln 2 / 2 */
    p = v_fma(p, r, splat(1.F / 720));
    p = v_fma(p, r, splat(1.F / 120));
    p = v_fma(p, r, splat(1.F / 24));
    p = v_fma(p, r, splat(1.F / 6));
    p = v_fma(p, r, splat(1.F / 2));
    p = v_fma(p, r, splat(1));
    p = v_fma(p, r, splat(1));
    return choose(x < -80, splat(0), p * (vf)((vu)(n + 127) << 23));
}

INLINE vf sigmoid(vf x) {
    vf e = exp_negative((vf)((vu)x | 0x80000000));
    return choose(x < 0, e, splat(1)) / (1 + e);
}

#endif
