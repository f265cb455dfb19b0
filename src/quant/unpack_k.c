/* GGUF's blocks of 256 values, with a small integer scale for every 16 or 32. */
#include "quant/grids.h"
#include "quant/unpack.h"

enum { BLOCK = 256, GROUPS = BLOCK / HR_GROUP, RUN = 32 };

/* 16 bytes of scale and minimum, 64 of codes, f16 d, f16 dmin */
void hr_unpack_q2_k(const hr_matrix *matrix, size_t row, size_t index, hr_block *out) {
    const uint8_t *block = begin_block(matrix, row, index, out);
    out->d = load_f16(block + 80);
    out->m = -load_f16(block + 82);
    for (size_t g = 0; g < GROUPS; g++) {
        out->scale[g] = (int16_t)(block[g] & 15);
        out->min[g] = (int16_t)(block[g] >> 4);
    }
    for (size_t e = 0; e < BLOCK; e++)
        out->code[e] = (int16_t)striped(block + 16, 2, RUN, e);
}

/* 32 bytes of third bits, 64 of low bits, 8 + 4 of scales' low and high bits, f16 d */
void hr_unpack_q3_k(const hr_matrix *matrix, size_t row, size_t index, hr_block *out) {
    const uint8_t *block = begin_block(matrix, row, index, out);
    out->d = load_f16(block + 108);
    for (size_t g = 0; g < GROUPS; g++)
        out->scale[g] =
            (int16_t)(striped(block + 96, 4, 8, g) + 16 * striped(block + 104, 2, 4, g) - 32);
    for (size_t e = 0; e < BLOCK; e++)
        out->code[e] =
            (int16_t)(striped(block + 32, 2, RUN, e) + 4 * striped(block, 1, RUN, e) - 4);
}

/* f16 d, f16 dmin, then eight scales and eight minimums of 6 bits in 12 bytes. The first four of
 * each have a byte; the others have a nibble and the spare bits of those bytes. */
static void unpack_scales_and_mins(const uint8_t *block, hr_block *out) {
    const uint8_t *scales = block + 4, *mins = block + 8, *nibbles = block + 12;
    out->d = load_f16(block);
    out->m = -load_f16(block + 2);
    for (size_t g = 0; g < GROUPS / 2; g++) {
        size_t i = g / 2, late = g + GROUPS / 2;
        out->scale[g] = (int16_t)(scales[i] & 63);
        out->min[g] = (int16_t)(mins[i] & 63);
        out->scale[late] = (int16_t)((nibbles[i] & 15) + 16 * (scales[i] >> 6));
        out->min[late] = (int16_t)((nibbles[i] >> 4) + 16 * (mins[i] >> 6));
    }
}

/* 16 bytes of scales, 128 of nibbles */
void hr_unpack_q4_k(const hr_matrix *matrix, size_t row, size_t index, hr_block *out) {
    const uint8_t *block = begin_block(matrix, row, index, out);
    unpack_scales_and_mins(block, out);
    for (size_t e = 0; e < BLOCK; e++)
        out->code[e] = (int16_t)striped(block + 16, 4, RUN, e);
}

/* 16 bytes of scales, 32 of fifth bits, 128 of nibbles */
void hr_unpack_q5_k(const hr_matrix *matrix, size_t row, size_t index, hr_block *out) {
    const uint8_t *block = begin_block(matrix, row, index, out);
    unpack_scales_and_mins(block, out);
    for (size_t e = 0; e < BLOCK; e++)
        out->code[e] =
            (int16_t)(striped(block + 48, 4, RUN, e) + 16 * striped(block + 16, 1, RUN, e));
}

/* 128 bytes of nibbles, 64 of high bits, 16 signed scales, f16 d */
void hr_unpack_q6_k(const hr_matrix *matrix, size_t row, size_t index, hr_block *out) {
    const uint8_t *block = begin_block(matrix, row, index, out);
    out->d = load_f16(block + 208);
    for (size_t g = 0; g < GROUPS; g++)
        out->scale[g] = load_i8(block + 192 + g);
    for (size_t e = 0; e < BLOCK; e++)
        out->code[e] =
            (int16_t)(striped(block, 4, 64, e) + 16 * striped(block + 128, 2, RUN, e) - 32);
}

/* f32 d, 256 signed bytes, 16 sums */
void hr_unpack_q8_k(const hr_matrix *matrix, size_t row, size_t index, hr_block *out) {
    const uint8_t *block = begin_block(matrix, row, index, out);
    out->d = load_float(HR_F32, block, 0);
    for (size_t e = 0; e < BLOCK; e++)
        out->code[e] = load_i8(block + 4 + e);
}

/* f16 d, 2 + 4 bytes of scales' high and low bits, 128 of levels */
void hr_unpack_iq4_xs(const hr_matrix *matrix, size_t row, size_t index, hr_block *out) {
    const uint8_t *block = begin_block(matrix, row, index, out);
    out->d = load_f16(block);
    for (size_t g = 0; g < GROUPS; g++)
        out->scale[g] =
            (int16_t)(field(block + 4, 4, g / 2) + 16 * field(block + 2, 2, g / 2) - 32);
    for (size_t e = 0; e < BLOCK; e++)
        out->code[e] = (int16_t)hr_iq4_levels[striped(block + 8, 4, 16, e)];
}
