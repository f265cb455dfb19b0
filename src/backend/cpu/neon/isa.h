/* AArch64's NEON with the dot product. See simd/vec.h, and avx2/isa.h for the contracts. */
#ifndef HR_ISA_H
#define HR_ISA_H

#include <arm_neon.h>

#define LANES 4
#define ISA(name) hr_neon_##name
/* Untuned: NEON has been checked, but not timed. */
enum { PREFETCH_LEAD = 512, PREFETCH_LOCALITY = 3 };
#include "backend/cpu/simd/vec.h"

/* Register tiles, for 32 registers. */
enum {
    PANEL_TILES = 4,
    PANEL_INPUTS = 3,
    FLOAT_ROWS = 4,
    FLOAT_INPUTS = 4,
    TILE_VECTORS = 4,
    TILE_INPUTS = 4,
    STRIP_VECTORS = 4,
    STRIP_QUERIES = 6
};

#define KEEP(v) __asm__("" : "+w"(v))

INLINE vf v_fma(vf a, vf b, vf c) {
    return (vf)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}

INLINE vf v_max(vf a, vf b) {
    return (vf)vmaxq_f32((float32x4_t)a, (float32x4_t)b);
}

INLINE vi v_max_int(vi a, vi b) {
    return (vi)vmaxq_s32((int32x4_t)a, (int32x4_t)b);
}

INLINE vi v_round(vf v) {
    return (vi)vcvtnq_s32_f32((float32x4_t)v);
}

INLINE float v_sum(vf v) {
    return vaddvq_f32((float32x4_t)v);
}

INLINE float v_largest(vf v) {
    return vmaxvq_f32((float32x4_t)v);
}

INLINE int32_t v_largest_int(vi v) {
    return vmaxvq_s32((int32x4_t)v);
}

INLINE vf load_f16(const void *p) {
    return (vf)vcvt_f32_f16((float16x4_t)vld1_u8(p));
}

INLINE vf load_bf16(const void *p) {
    return (vf)vshll_n_u16((uint16x4_t)vld1_u8(p), 16);
}

INLINE vf load_e4m3(const void *p) {
    uint16x4_t wide = (uint16x4_t)vget_low_s16(vshll_n_s8(vld1_s8(p), 7));
    return (vf)vcvt_f32_f16((float16x4_t)(wide ^ ((wide + 0x80) & 0x4000)));
}

INLINE void store_f16(void *p, vf v) {
    vst1_u8(p, (uint8x8_t)vcvt_f16_f32((float32x4_t)v));
}

INLINE bytes16 shuffle16(bytes16 table, bytes16 index) {
    return (bytes16)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)index);
}

INLINE vu shuffle_bytes(vu table, vu index) {
    return (vu)shuffle16((bytes16)table, (bytes16)index);
}

INLINE vu repeat16(const void *p) {
    return (vu)vld1q_u8(p);
}

INLINE vf low_half_to_float(vu v) {
    return (vf)vcvt_f32_f16((float16x4_t)vmovn_u32((uint32x4_t)v));
}

INLINE quad load_columns(const uint8_t *p, size_t stride) {
    uint32x4_t r[4];
    UNROLL
    for (size_t i = 0; i < 4; i++)
        r[i] = (uint32x4_t)vld1q_u8(p + i * stride);
    uint64x2_t a = (uint64x2_t)vzip1q_u32(r[0], r[1]), b = (uint64x2_t)vzip1q_u32(r[2], r[3]);
    uint64x2_t c = (uint64x2_t)vzip2q_u32(r[0], r[1]), d = (uint64x2_t)vzip2q_u32(r[2], r[3]);
    return (quad){
        {(vu)vzip1q_u64(a, b), (vu)vzip2q_u64(a, b), (vu)vzip1q_u64(c, d), (vu)vzip2q_u64(c, d)}};
}

INLINE vu gather(const uint32_t *table, vu index) {
    return (vu){table[index[0]], table[index[1]], table[index[2]], table[index[3]]};
}

INLINE bytes16 pack16(const vi *v) {
    return (bytes16)vuzp1q_s8((int8x16_t)vuzp1q_s16((int16x8_t)v[0], (int16x8_t)v[1]),
                              (int8x16_t)vuzp1q_s16((int16x8_t)v[2], (int16x8_t)v[3]));
}

INLINE int32_t sum16(bytes16 v) {
    return vaddlvq_s8((int8x16_t)v);
}

/* sdot adds four products of signed bytes into 32 bits. Codes up to 127 are the same either way. */
enum { DOT_TAKES_ANY_BYTE = 0 };

INLINE int dot_chain(int top) {
    (void)top;
    return 8;
}

INLINE vi dot_more(vi part, vu codes, vi values, bool is_signed) {
    (void)is_signed;
    return (vi)vdotq_s32((int32x4_t)part, (int8x16_t)codes, (int8x16_t)values);
}

INLINE vi dot_start(vu codes, vi values, bool is_signed) {
    return dot_more((vi){0}, codes, values, is_signed);
}

INLINE vi pair_products(vi sum, vi a, vi b) {
    int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
    return sum + (vi)vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
}

INLINE vi dot_scale(vi pair, int half) {
    return (half ? pair : (vi)((vu)pair << 16)) >> 16;
}

INLINE vi dot_add_scaled(vi sum, vi part, vi scale) {
    return sum + part * scale;
}

INLINE vi dot_add(vi sum, vi part) {
    return sum + part;
}

#endif
