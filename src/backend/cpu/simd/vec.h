/* Vectors of LANES 32-bit values. The files of this folder are compiled once for each instruction
 * set, against that set's isa.h, which defines LANES, includes this file, and supplies:
 *
 *   ISA(name)                    the name, made unique to the set
 *   v_fma, v_max, v_max_int, v_round, v_sum, v_largest, v_largest_int
 *   load_f16, load_bf16, load_e4m3, store_f16, low_half_to_float
 *   load_columns                 16 bytes of each of LANES rows, so that a lane holds one row
 *   repeat16, shuffle_bytes, gather table look-ups
 *   pack16, shuffle16, sum16     16 floats to int8, and what is then done with them
 *   dot_*, pair_products         the integer products: see tile.h
 *   and the shapes of the register tiles.
 */
#ifndef HR_SIMD_VEC_H
#define HR_SIMD_VEC_H

#include <string.h>

#include "backend/cpu/kernels.h"

/* Kernels are templates: sizes arrive as constants, and loops over them unroll into registers. */
#define INLINE static inline __attribute__((always_inline, unused))
#define ROLLED _Pragma("GCC unroll 1")
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define UNROLL ROLLED /* unrolled and instrumented, they take GCC many minutes */
#else
#define UNROLL _Pragma("GCC unroll 32")
#endif

typedef float vf __attribute__((vector_size(4 * LANES)));
typedef float unaligned_vf __attribute__((vector_size(4 * LANES), aligned(1), may_alias));
typedef int32_t vi __attribute__((vector_size(4 * LANES)));
typedef uint32_t vu __attribute__((vector_size(4 * LANES)));
typedef int16_t vi16 __attribute__((vector_size(4 * LANES)));
typedef uint8_t vu8 __attribute__((vector_size(4 * LANES)));
typedef uint8_t bytes16 __attribute__((vector_size(16)));

/* Four words of each lane's row: once unpacked, 16 codes. */
typedef struct quad {
    vu v[4];
} quad;

/* Subtracting zero keeps every value, -0 included, so only the broadcast is left. */
INLINE vf splat(float x) {
    return x - (vf){0};
}

INLINE vi splat_word(const void *p) {
    int32_t word;
    memcpy(&word, p, sizeof word);
    return word - (vi){0};
}

INLINE vf load(const void *p) {
    return *(const unaligned_vf *)p;
}

INLINE void store(void *p, vf v) {
    *(unaligned_vf *)p = v;
}

/* The first n lanes, n <= LANES; the others load as zero. */
INLINE vf load_some(const float *p, size_t n) {
    if (n == LANES) return load(p);
    float lanes[LANES] = {0};
    return load(memcpy(lanes, p, n * sizeof *p));
}

INLINE void store_some(float *p, vf v, size_t n) {
    float lanes[LANES];
    store(n == LANES ? p : lanes, v);
    if (n < LANES) memcpy(p, lanes, n * sizeof *p);
}

INLINE vf to_float(vi v) {
    return __builtin_convertvector(v, vf);
}

INLINE vf choose(vi mask, vf yes, vf no) {
    return (vf)((mask & (vi)yes) | (~mask & (vi)no));
}

INLINE vi lane_numbers(void) {
    vi v = {0};
    UNROLL
    for (int i = 0; i < LANES; i++)
        v[i] = i;
    return v;
}

INLINE void prefetch(const void *p) {
    __builtin_prefetch(p, 0, PREFETCH_LOCALITY);
}

/* One core reads RAM much faster as several long streams than as one. So a kernel that reads
 * `height` rows at once takes them from places far apart, and walks each place row by row. This is
 * how far apart, for `rows` rows of `stride` bytes: as far as can be, short of a distance that
 * would put every stream in the same sets of the cache. */
INLINE size_t stream_spacing(size_t rows, size_t height, size_t stride) {
    size_t spacing = rows / height;
    bool collides = spacing * stride % 2048 == 0 && spacing % 2 == 0;
    return collides && spacing > 2 ? spacing - 1 : spacing;
}

void ISA(small_products)(hr_kernels *kernels);
void ISA(k_products)(hr_kernels *kernels);
void ISA(grid_products)(hr_kernels *kernels);
void ISA(mlx_products)(hr_kernels *kernels);
void ISA(float_products)(hr_kernels *kernels);
void ISA(attention)(hr_kernels *kernels);
void ISA(sparse)(hr_kernels *kernels);
void ISA(delta)(hr_kernels *kernels);
void ISA(strips)(hr_kernels *kernels);

#endif
