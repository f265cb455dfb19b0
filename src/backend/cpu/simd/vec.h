/* Vectors of LANES 32-bit values. The files of this folder are compiled once for each instruction
 * set, against that set's isa.h, which defines LANES, includes this file, and supplies:
 *
 *   ISA(name)                    the name, made unique to the set
 *   v_fma, v_max, v_max_int, v_round, v_sum, v_largest, v_largest_int
 *   load_f16, load_bf16, load_e4m3, store_f16, low_half_to_float
 *   load_columns                 16 bytes of each of LANES rows, so that a lane holds one row
 *   shuffle_bytes, gather        table look-ups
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
#define UNROLL _Pragma("GCC unroll 32")
#define ROLLED _Pragma("GCC unroll 1")

typedef float vf __attribute__((vector_size(4 * LANES)));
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
    vf v;
    memcpy(&v, p, sizeof v);
    return v;
}

INLINE void store(float *p, vf v) {
    memcpy(p, &v, sizeof v);
}

/* The first n lanes, n <= LANES; the others load as zero. */
INLINE vf load_some(const float *p, size_t n) {
    vf v = {0};
    memcpy(&v, p, n * sizeof *p);
    return v;
}

INLINE void store_some(float *p, vf v, size_t n) {
    memcpy(p, &v, n * sizeof *p);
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
    __builtin_prefetch(p, 0, 3);
}

void ISA(small_products)(hr_kernels *kernels);
void ISA(k_products)(hr_kernels *kernels);
void ISA(grid_products)(hr_kernels *kernels);
void ISA(mlx_products)(hr_kernels *kernels);
void ISA(float_products)(hr_kernels *kernels);
void ISA(attention)(hr_kernels *kernels);
void ISA(delta)(hr_kernels *kernels);

#endif
