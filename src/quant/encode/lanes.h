/* The vectors of the encoders. Each lane holds one row of the matrix, so a search reads like scalar
 * code and nothing is summed across lanes. Every operation here is exact or rounds as IEEE 754
 * says, and none is fused: that is why all instruction sets give the same bytes. */
#ifndef HR_QUANT_ENCODE_LANES_H
#define HR_QUANT_ENCODE_LANES_H

#include <math.h>

#include "quant/half.h"

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#if defined(__AVX512F__)
enum { LANES = 16 };
#elif defined(__AVX2__)
enum { LANES = 8 };
#else
enum { LANES = 4 };
#endif

#define INLINE static inline __attribute__((always_inline))

typedef float reals __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES))); /* a comparison gives 0 or -1 */
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef uint16_t halves __attribute__((vector_size(2 * LANES)));

INLINE reals all(float value) {
    return value - (reals){0};
}

INLINE reals choose(ints condition, reals yes, reals no) {
    return (reals)((condition & (ints)yes) | (~condition & (ints)no));
}

INLINE reals magnitude(reals x) {
    return (reals)((words)x & 0x7fffffff);
}

#if defined(__AVX512F__)

#define FIRST_HALVES 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23
#define SECOND_HALVES 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31

INLINE reals least(reals a, reals b) {
    return _mm512_min_ps(a, b);
}

INLINE reals most(reals a, reals b) {
    return _mm512_max_ps(a, b);
}

INLINE reals root(reals x) {
    return _mm512_sqrt_ps(x);
}

INLINE reals from_f16(halves x) {
    return _mm512_cvtph_ps((__m256i)x);
}

INLINE halves to_f16(reals x) {
    return (halves)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
}

#elif defined(__AVX2__)

#define FIRST_HALVES 0, 8, 1, 9, 2, 10, 3, 11
#define SECOND_HALVES 4, 12, 5, 13, 6, 14, 7, 15

INLINE reals least(reals a, reals b) {
    return _mm256_min_ps(a, b);
}

INLINE reals most(reals a, reals b) {
    return _mm256_max_ps(a, b);
}

INLINE reals root(reals x) {
    return _mm256_sqrt_ps(x);
}

INLINE reals from_f16(halves x) {
    return _mm256_cvtph_ps((__m128i)x);
}

INLINE halves to_f16(reals x) {
    return (halves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
}

#else

#define FIRST_HALVES 0, 4, 1, 5
#define SECOND_HALVES 2, 6, 3, 7

INLINE reals least(reals a, reals b) {
    return choose(a < b, a, b);
}

INLINE reals most(reals a, reals b) {
    return choose(a > b, a, b);
}

INLINE reals root(reals x) {
    return (reals){sqrtf(x[0]), sqrtf(x[1]), sqrtf(x[2]), sqrtf(x[3])};
}

INLINE reals from_f16(halves x) {
    return (reals){hr_from_f16(x[0]), hr_from_f16(x[1]), hr_from_f16(x[2]), hr_from_f16(x[3])};
}

INLINE halves to_f16(reals x) {
    return (halves){hr_to_f16(x[0]), hr_to_f16(x[1]), hr_to_f16(x[2]), hr_to_f16(x[3])};
}

#endif

/* NaN gives `low`. */
INLINE reals clamp(reals x, float low, float high) {
    return least(most(x, all(low)), all(high));
}

/* The nearest whole number, for magnitudes under 2^22. */
INLINE reals whole(reals x) {
    return (x + 0x1.8p23F) - 0x1.8p23F;
}

/* a / b, or 0 where b is next to nothing. */
INLINE reals ratio(reals a, reals b) {
    return choose(magnitude(b) > 0x1p-60F, a / b, all(0));
}

/* From LANES rows, `stride` vectors apart, to a vector for each column. Interleaving the first half
 * of a square with its second, once for each bit of its side, transposes it. */
INLINE void transpose(const reals *rows, size_t stride, size_t cols, reals *out) {
    for (size_t at = 0; at < cols / LANES; at++) {
        reals square[LANES], next[LANES];
#pragma GCC unroll 16
        for (size_t i = 0; i < LANES; i++)
            square[i] = rows[i * stride + at];
#pragma GCC unroll 4
        for (size_t bit = 1; bit < LANES; bit *= 2) {
#pragma GCC unroll 8
            for (size_t i = 0; i < LANES / 2; i++) {
                reals a = square[i], b = square[i + LANES / 2];
                next[2 * i] = __builtin_shufflevector(a, b, FIRST_HALVES);
                next[2 * i + 1] = __builtin_shufflevector(a, b, SECOND_HALVES);
            }
#pragma GCC unroll 16
            for (size_t i = 0; i < LANES; i++)
                square[i] = next[i];
        }
#pragma GCC unroll 16
        for (size_t i = 0; i < LANES; i++)
            out[at * LANES + i] = square[i];
    }
}

#endif
