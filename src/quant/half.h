/* 16-bit floats, in portable C. */
#ifndef HR_QUANT_HALF_H
#define HR_QUANT_HALF_H

#include <stdint.h>
#include <string.h>

static inline float hr_float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint32_t hr_float_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float hr_from_bf16(uint16_t half) {
    return hr_float_from_bits((uint32_t)half << 16);
}

static inline float hr_from_f16(uint16_t half) {
    uint32_t sign = (uint32_t)(half & 0x8000) << 16, rest = half & 0x7fff;
    if (rest >= 0x7c00) return hr_float_from_bits(sign | 0x7f800000 | rest << 13);
    if (rest >= 0x0400) return hr_float_from_bits(sign | ((rest << 13) + (112U << 23)));
    return hr_float_from_bits(sign | hr_float_bits((float)rest * 0x1p-24F));
}

/* Rounds to nearest, ties to even. */
static inline uint16_t hr_to_f16(float value) {
    uint32_t sign = hr_float_bits(value) >> 16 & 0x8000, rest = hr_float_bits(value) & 0x7fffffff;
    if (rest > 0x7f800000) return (uint16_t)(sign | 0x7e00);
    if (rest >= 0x477ff000) return (uint16_t)(sign | 0x7c00);
    if (rest < 0x38800000) /* a half's subnormal: adding 0.5 rounds it at the right bit */
        return (uint16_t)(sign | (hr_float_bits(hr_float_from_bits(rest) + 0.5F) & 0x7ff));
    rest += 0xfff + (rest >> 13 & 1) - (112U << 23);
    return (uint16_t)(sign | rest >> 13);
}

#endif
