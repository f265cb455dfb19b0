/* AVX-512 with VNNI. See simd/vec.h, and avx2/isa.h for the contracts. */
#ifndef HR_ISA_H
#define HR_ISA_H

#include <immintrin.h>

#define LANES 16
#define ISA(name) hr_avx512_##name
/* Into the second-level cache, which on Xeons can await more lines than the first. */
enum { PREFETCH_LEAD = 1024, PREFETCH_LOCALITY = 2 };
#include "backend/cpu/simd/vec.h"

#include "backend/cpu/avx2/bytes16.h"

/* Register tiles, for 32 registers. */
enum {
    PANEL_TILES = 2,
    PANEL_INPUTS = 6,
    FLOAT_ROWS = 4,
    FLOAT_INPUTS = 6,
    TILE_VECTORS = 2,
    TILE_INPUTS = 12,
    STRIP_VECTORS = 2,
    STRIP_QUERIES = 8
};

#define KEEP(v) __asm__("" : "+v"(v))

INLINE vf v_fma(vf a, vf b, vf c) {
    return _mm512_fmadd_ps(a, b, c);
}

INLINE vf v_max(vf a, vf b) {
    return _mm512_max_ps(a, b);
}

INLINE vi v_max_int(vi a, vi b) {
    return (vi)_mm512_max_epi32((__m512i)a, (__m512i)b);
}

INLINE vi v_round(vf v) {
    return (vi)_mm512_cvtps_epi32(v);
}

INLINE float v_sum(vf v) {
    return _mm512_reduce_add_ps(v);
}

INLINE float v_largest(vf v) {
    return _mm512_reduce_max_ps(v);
}

INLINE int32_t v_largest_int(vi v) {
    return _mm512_reduce_max_epi32((__m512i)v);
}

INLINE vf load_f16(const void *p) {
    return _mm512_cvtph_ps(_mm256_loadu_si256(p));
}

INLINE vf load_bf16(const void *p) {
    return (vf)((vu)_mm512_cvtepu16_epi32(_mm256_loadu_si256(p)) << 16);
}

INLINE vf load_e4m3(const void *p) {
    __m256i wide = _mm256_slli_epi16(_mm256_cvtepi8_epi16(_mm_loadu_si128(p)), 7);
    return _mm512_cvtph_ps(
        wide ^ (_mm256_add_epi16(wide, _mm256_set1_epi16(0x80)) & _mm256_set1_epi16(0x4000)));
}

INLINE void store_f16(void *p, vf v) {
    _mm256_storeu_si256(p, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

INLINE vu shuffle_bytes(vu table, vu index) {
    return (vu)_mm512_shuffle_epi8((__m512i)table, (__m512i)index);
}

INLINE vu repeat16(const void *p) {
    return (vu)_mm512_broadcast_i32x4(_mm_loadu_si128(p));
}

INLINE vf low_half_to_float(vu v) {
    return _mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i)v));
}

INLINE quad load_columns(const uint8_t *p, size_t stride) {
    __m512i r[4];
    UNROLL
    for (size_t i = 0; i < 4; i++) {
#define ROW(quarter) _mm_loadu_si128((const void *)(p + (i + (size_t)4 * (quarter)) * stride))
        r[i] = _mm512_inserti32x4(_mm512_castsi128_si512(ROW(0)), ROW(1), 1);
        r[i] = _mm512_inserti32x4(_mm512_inserti32x4(r[i], ROW(2), 2), ROW(3), 3);
#undef ROW
    }
    __m512i a = _mm512_unpacklo_epi32(r[0], r[1]), b = _mm512_unpacklo_epi32(r[2], r[3]);
    __m512i c = _mm512_unpackhi_epi32(r[0], r[1]), d = _mm512_unpackhi_epi32(r[2], r[3]);
    return (quad){{(vu)_mm512_unpacklo_epi64(a, b), (vu)_mm512_unpackhi_epi64(a, b),
                   (vu)_mm512_unpacklo_epi64(c, d), (vu)_mm512_unpackhi_epi64(c, d)}};
}

INLINE vu gather(const uint32_t *table, vu index) {
    return (vu)_mm512_i32gather_epi32((__m512i)index, table, sizeof *table);
}

INLINE bytes16 pack16(const vi *v) {
    return (bytes16)_mm512_cvtepi32_epi8((__m512i)v[0]);
}

/* vpdpbusd adds four products of unsigned codes and signed values into 32 bits. */
enum { DOT_TAKES_ANY_BYTE = 1 };

INLINE int dot_chain(int top) {
    (void)top;
    return 8;
}

INLINE vi dot_more(vi part, vu codes, vi values, bool is_signed) {
    (void)is_signed;
    return (vi)_mm512_dpbusd_epi32((__m512i)part, (__m512i)codes, (__m512i)values);
}

INLINE vi dot_start(vu codes, vi values, bool is_signed) {
    return dot_more((vi){0}, codes, values, is_signed);
}

INLINE vi pair_products(vi sum, vi a, vi b) {
    return (vi)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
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
