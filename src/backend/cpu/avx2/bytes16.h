/* The operations on 16 bytes, which AVX-512 shares. */
#ifndef HR_AVX2_BYTES16_H
#define HR_AVX2_BYTES16_H

INLINE bytes16 shuffle16(bytes16 table, bytes16 index) {
    return (bytes16)_mm_shuffle_epi8((__m128i)table, (__m128i)index);
}

/* Of signed bytes. */
INLINE int32_t sum16(bytes16 v) {
    __m128i halves = _mm_sad_epu8((__m128i)(v ^ 0x80), _mm_setzero_si128());
    return _mm_cvtsi128_si32(halves + _mm_unpackhi_epi64(halves, halves)) - 16 * 128;
}

#endif
