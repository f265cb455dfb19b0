/* GGUF's types with one scale for a block of 32 or 64 values. */
#include "quant/grids.h"
#include "quant/unpack.h"

enum { BLOCK = 32, Q2_0_BLOCK = 64 };

static int nibble(const uint8_t *codes, size_t e) {
    return striped(codes, 4, BLOCK / 2, e);
}

/* f16 d, 16 bytes of nibbles */
void hr_unpack_q4_0(const hr_matrix *matrix, size_t row, size_t index, hr_block *out) {
    const uint8_t *block = begin_block(matrix, row, index, out);
    out->d = load_f16(block);
    for (size_t e = 0; e < BLOCK; e++)
        out->code[e] = (int16_t)(nibble(block + 2, e) - 8);
}

/* f16 d, f16 m, 16 bytes of nibbles */
void hr_unpack_q4_1(const hr_matrix *matrix, size_t row, size_t index, hr_block *out) {
    const uint8_t *block = begin_block(matrix, row, index, out);
    out->d = load_f16(block);
    out->m = load_f16(block + 2);
    for (size_t e = 0; e < BLOCK; e++)
        out->code[e] = (int16_t)nibble(block + 4, e);
}

/* 4 bytes of fifth bits, 16 bytes of nibbles */
static int five_bits(const uint8_t *codes, size_t e) {
    return nibble(codes + 4, e) | field(codes, 1, e) << 4;
}

void hr_unpack_q5_0(const hr_matrix *matrix, size_t row, size_t index, hr_block *out) {
    const uint8_t *block = begin_block(matrix, row, index, out);
    out->d = load_f16(block);
    for (size_t e = 0; e < BLOCK; e++)
        out->code[e] = (int16_t)(five_bits(block + 2, e) - 16);
}

void hr_unpack_q5_1(const hr_matrix *matrix, size_t row, size_t index, hr_block *out) {
    const uint8_t *block = begin_block(matrix, row, index, out);
    out->d = load_f16(block);
    out->m = load_f16(block + 2);
    for (size_t e = 0; e < BLOCK; e++)
        out->code[e] = (int16_t)five_bits(block + 4, e);
}

static void unpack_bytes(const uint8_t *block, size_t codes_at, hr_block *out) {
    out->d = load_f16(block);
    for (size_t e = 0; e < BLOCK; e++)
        out->code[e] = load_i8(block + codes_at + e);
}

/* f16 d, 32 signed bytes */
void hr_unpack_q8_0(const hr_matrix *matrix, size_t row, size_t index, hr_block *out) {
    unpack_bytes(begin_block(matrix, row, index, out), 2, out);
}

/* f16 d, f16 sum of the values, 32 signed bytes */
void hr_unpack_q8_1(const hr_matrix *matrix, size_t row, size_t index, hr_block *out) {
    unpack_bytes(begin_block(matrix, row, index, out), 4, out);
}

/* f16 d, 16 bytes of pairs of bits */
void hr_unpack_q2_0(const hr_matrix *matrix, size_t row, size_t index, hr_block *out) {
    const uint8_t *block = begin_block(matrix, row, index, out);
    out->d = load_f16(block);
    for (size_t e = 0; e < Q2_0_BLOCK; e++)
        out->code[e] = (int16_t)(field(block + 2, 2, e) - 1);
}

/* f16 d, 16 bytes of levels */
void hr_unpack_iq4_nl(const hr_matrix *matrix, size_t row, size_t index, hr_block *out) {
    const uint8_t *block = begin_block(matrix, row, index, out);
    out->d = load_f16(block);
    for (size_t e = 0; e < BLOCK; e++)
        out->code[e] = (int16_t)hr_iq4_levels[nibble(block + 2, e)];
}

/* an exponent byte, 16 bytes of levels */
void hr_unpack_mxfp4(const hr_matrix *matrix, size_t row, size_t index, hr_block *out) {
    const uint8_t *block = begin_block(matrix, row, index, out);
    out->d = half_e8m0(block[0]);
    for (size_t e = 0; e < BLOCK; e++)
        out->code[e] = (int16_t)hr_fp4_levels[nibble(block + 1, e)];
}
