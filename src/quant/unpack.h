/* Private to this room: the unpacking functions of the type table, and what they share. */
#ifndef HR_QUANT_UNPACK_H
#define HR_QUANT_UNPACK_H

#include "quant/half.h"
#include "quant/types.h"

typedef void hr_unpack_fn(const hr_matrix *matrix, size_t row, size_t index, hr_block *out);

hr_unpack_fn hr_unpack_q4_0, hr_unpack_q4_1, hr_unpack_q5_0, hr_unpack_q5_1, hr_unpack_q8_0,
    hr_unpack_q8_1, hr_unpack_q2_0, hr_unpack_iq4_nl, hr_unpack_mxfp4;
hr_unpack_fn hr_unpack_q2_k, hr_unpack_q3_k, hr_unpack_q4_k, hr_unpack_q5_k, hr_unpack_q6_k,
    hr_unpack_q8_k, hr_unpack_iq4_xs;
hr_unpack_fn hr_unpack_iq1_s, hr_unpack_iq1_m, hr_unpack_iq2_xxs, hr_unpack_iq2_xs, hr_unpack_iq2_s,
    hr_unpack_iq3_xxs, hr_unpack_iq3_s;
hr_unpack_fn hr_unpack_mlx, hr_unpack_mlx_mxfp4;

/* Counts blocks through the whole matrix. */
static inline size_t block_number(const hr_matrix *matrix, size_t row, size_t index) {
    return row * (matrix->layout.cols / hr_types[matrix->layout.type].block) + index;
}

/* Gives *out no minimum and scales of 1, and returns the block's bytes. */
static inline const uint8_t *begin_block(const hr_matrix *matrix, size_t row, size_t index,
                                         hr_block *out) {
    out->m = 0;
    for (size_t g = 0; g < HR_COUNT(out->scale); g++)
        out->scale[g] = out->min[g] = 1;
    return matrix->plane[HR_CODES] +
           block_number(matrix, row, index) * hr_types[matrix->layout.type].bytes;
}

static inline uint16_t load_u16(const uint8_t *bytes) {
    return (uint16_t)(bytes[0] | bytes[1] << 8);
}

static inline uint32_t load_u32(const uint8_t *bytes) {
    return load_u16(bytes) | (uint32_t)load_u16(bytes + 2) << 16;
}

static inline float load_f16(const uint8_t *bytes) {
    return hr_from_f16(load_u16(bytes));
}

static inline int16_t load_i8(const uint8_t *bytes) {
    return (int16_t)((bytes[0] ^ 0x80) - 0x80);
}

/* Item i of an array of HR_F32, HR_F16 or HR_BF16. */
static inline float load_float(hr_type type, const uint8_t *array, size_t i) {
    if (type == HR_F32) return hr_float_from_bits(load_u32(array + 4 * i));
    return type == HR_F16 ? load_f16(array + 2 * i) : hr_from_bf16(load_u16(array + 2 * i));
}

/* Field i of a stream of 1, 2 or 4 bits a field, lowest bit first. */
static inline int field(const uint8_t *stream, int bits, size_t i) {
    return stream[i * bits / 8] >> (i * bits % 8) & ((1 << bits) - 1);
}

/* Field i where neighbours lie in neighbouring bytes: a run of `run` bytes gives its lowest `bits`
 * bits to the first `run` fields, its next bits to the following ones, and so on. */
static inline int striped(const uint8_t *bytes, int bits, size_t run, size_t i) {
    size_t stripes = 8 / bits, stripe = i / run;
    return bytes[stripe / stripes * run + i % run] >> (stripe % stripes * bits) & ((1 << bits) - 1);
}

/* 2^(x - 128): half of an E8M0 scale, to go with hr_fp4_levels. */
static inline float half_e8m0(uint8_t x) {
    return hr_float_from_bits(x < 2 ? 0x00200000U << x : (uint32_t)(x - 1) << 23);
}

#endif
