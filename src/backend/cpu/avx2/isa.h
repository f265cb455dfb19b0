/* AVX2, with FMA and F16C. See simd/vec.h. */
#ifndef HR_ISA_H
#define HR_ISA_H

#include <immintrin.h>

#define LANES 8
#define ISA(name) hr_avx2_##name
/* Short: on Zen the hardware runs further ahead, and long prefetches only fill the miss queue. */
enum { PREFETCH_LEAD = 384, PREFETCH_LOCALITY = 3 };
#include "backend/cpu/simd/vec.h"

/* Register tiles, for 16 registers. */
enum {
    PANEL_TILES = 2,
    PANEL_INPUTS = 3, /* integer products: vectors of rows, and inputs */
    FLOAT_ROWS = 4,
    FLOAT_INPUTS = 3, /* float products */
    TILE_VECTORS = 2,
    TILE_INPUTS = 6, /* those of towers */
    STRIP_VECTORS = 2,
    STRIP_QUERIES = 6 /* attention */
};

/* Pins a value in a register here, which stops the compiler from reordering a long sum. */
#define KEEP(v) __asm__("" : "+x"(v))

INLINE vf v_fma(vf a, vf b, vf c) {
    return _mm256_fmadd_ps(a, b, c);
}

/* NaN if b is. */
INLINE vf v_max(vf a, vf b) {
    return _mm256_max_ps(a, b);
}

INLINE vi v_max_int(vi a, vi b) {
    return (vi)_mm256_max_epi32((__m256i)a, (__m256i)b);
}

INLINE vi v_round(vf v) {
    return (vi)_mm256_cvtps_epi32(v);
}

INLINE float v_sum(vf v) {
    __m128 x = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
    x += _mm_movehl_ps(x, x);
    return x[0] + x[1];
}

INLINE float v_largest(vf v) {
    __m128 x = _mm_max_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
    x = _mm_max_ps(x, _mm_movehl_ps(x, x));
    return _mm_max_ps(x, _mm_movehdup_ps(x))[0];
}

INLINE int32_t v_largest_int(vi v) {
    __m128i x =
        _mm_max_epi32(_mm256_castsi256_si128((__m256i)v), _mm256_extracti128_si256((__m256i)v, 1));
    x = _mm_max_epi32(x, _mm_unpackhi_epi64(x, x));
    return _mm_cvtsi128_si32(_mm_max_epi32(x, _mm_srli_epi64(x, 32)));
}

INLINE vf load_f16(const void *p) {
    return _mm256_cvtph_ps(_mm_loadu_si128(p));
}

INLINE vf load_bf16(const void *p) {
    return (vf)((vu)_mm256_cvtepu16_epi32(_mm_loadu_si128(p)) << 16);
}

/* The values over 256, by way of halves. The top bit of the exponent, a copy of the sign after the
 * shift, becomes the carry out of the other bits, which is set only for NaN. */
INLINE vf load_e4m3(const void *p) {
    __m128i wide = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadl_epi64(p)), 7);
    return _mm256_cvtph_ps(wide ^
                           (_mm_add_epi16(wide, _mm_set1_epi16(0x80)) & _mm_set1_epi16(0x4000)));
}

INLINE void store_f16(void *p, vf v) {
    _mm_storeu_si128(p, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

/* A byte of `index` with its top bit set gives 0; the others are below 16. */
INLINE vu shuffle_bytes(vu table, vu index) {
    return (vu)_mm256_shuffle_epi8((__m256i)table, (__m256i)index);
}

INLINE vu repeat16(const void *p) {
    return (vu)_mm256_broadcastsi128_si256(_mm_loadu_si128(p));
}

INLINE vf low_half_to_float(vu v) {
    const vu low_halves = {0x05040100, 0x0d0c0908, 0, 0, 0x05040100, 0x0d0c0908, 0, 0};
    __m256i packed = _mm256_permute4x64_epi64((__m256i)shuffle_bytes(v, low_halves), 8);
    return _mm256_cvtph_ps(_mm256_castsi256_si128(packed));
}

INLINE quad load_columns(const uint8_t *p, size_t stride) {
    __m256i r[4];
    UNROLL
    for (size_t i = 0; i < 4; i++)
        r[i] = _mm256_loadu2_m128i((const void *)(p + (i + 4) * stride),
                                   (const void *)(p + i * stride));
    __m256i a = _mm256_unpacklo_epi32(r[0], r[1]), b = _mm256_unpacklo_epi32(r[2], r[3]);
    __m256i c = _mm256_unpackhi_epi32(r[0], r[1]), d = _mm256_unpackhi_epi32(r[2], r[3]);
    return (quad){{(vu)_mm256_unpacklo_epi64(a, b), (vu)_mm256_unpackhi_epi64(a, b),
                   (vu)_mm256_unpacklo_epi64(c, d), (vu)_mm256_unpackhi_epi64(c, d)}};
}

INLINE vu gather(const uint32_t *table, vu index) {
    return (vu)_mm256_i32gather_epi32((const int *)table, (__m256i)index, sizeof *table);
}

INLINE bytes16 pack16(const vi *v) {
    __m256i words = _mm256_packs_epi32((__m256i)v[0], (__m256i)v[1]);
    __m128i bytes =
        _mm_packs_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
    return (bytes16)_mm_shuffle_epi32(bytes, _MM_SHUFFLE(3, 1, 2, 0));
}

#include "backend/cpu/avx2/bytes16.h"

/* vpmaddubsw multiplies unsigned codes by signed values and adds neighbours into 16 bits, where a
 * few more products fit. Codes past 127 would saturate it, so they go in signed, by magnitude. */
enum { DOT_TAKES_ANY_BYTE = 0 };

INLINE int dot_chain(int top) {
    return top <= 16 ? 8 : top <= 32 ? 4 : top <= 64 ? 2 : 1;
}

INLINE vi dot_start(vu codes, vi values, bool is_signed) {
    __m256i w = (__m256i)codes, x = (__m256i)values;
    return (vi)(is_signed ? _mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(x, w))
                          : _mm256_maddubs_epi16(w, x));
}

INLINE vi dot_more(vi part, vu codes, vi values, bool is_signed) {
    return (vi)((vi16)part + (vi16)dot_start(codes, values, is_signed));
}

INLINE vi pair_products(vi sum, vi a, vi b) {
    return sum + (vi)_mm256_madd_epi16((__m256i)a, (__m256i)b);
}

INLINE vi dot_scale(vi pair, int half) {
    const vu low = {0x01000100, 0x05040504, 0x09080908, 0x0d0c0d0c,
                    0x01000100, 0x05040504, 0x09080908, 0x0d0c0d0c};
    return (vi)shuffle_bytes((vu)pair, half ? low + 0x02020202 : low);
}

INLINE vi dot_add_scaled(vi sum, vi part, vi scale) {
    return pair_products(sum, part, scale);
}

INLINE vi dot_add(vi sum, vi part) {
    return pair_products(sum, part, 0x00010001 - (vi){0});
}

#endif
