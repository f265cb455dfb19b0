/* GGUF's blocks of 256 values in which each run of 8 is one or two entries of a fixed grid.
 * Two runs make a group, and four a quad. Every stored scale s stands for 2s + 1. */
#include "quant/grids.h"
#include "quant/unpack.h"

enum { RUN = 8, RUNS = 256 / RUN };

static void set_scale(hr_block *out, size_t run, unsigned stored) {
    out->scale[run * RUN / HR_GROUP] = (int16_t)(2 * stored + 1);
}

static unsigned level(uint32_t entry, size_t j) {
    return entry >> (j % 4 * 8 + j / 4 * 4) & 15;
}

/* Seven stored signs, and an eighth that makes their parity even. */
static unsigned even_signs(uint32_t bits) {
    return (bits & 127) | (unsigned)__builtin_parity(bits & 127) << 7;
}

static int16_t with_sign(int magnitude, unsigned signs, size_t j) {
    return (int16_t)(signs >> j & 1 ? -magnitude : magnitude);
}

static void set_iq1_run(hr_block *out, size_t run, uint32_t entry, bool lowered) {
    for (size_t j = 0; j < RUN; j++)
        out->code[run * RUN + j] = (int16_t)(8 * ((int)level(entry, j) - 1) + (lowered ? -1 : 1));
}

static void set_iq2_run(hr_block *out, size_t run, uint32_t entry, unsigned signs) {
    for (size_t j = 0; j < RUN; j++)
        out->code[run * RUN + j] = with_sign(hr_iq2_levels[level(entry, j)], signs, j);
}

static void set_iq3_run(hr_block *out, size_t run, uint32_t first, uint32_t second,
                        unsigned signs) {
    uint64_t magnitudes = first | (uint64_t)second << 32;
    for (size_t j = 0; j < RUN; j++)
        out->code[run * RUN + j] = with_sign((uint8_t)(magnitudes >> 8 * j), signs, j);
}

/* f16 d, 32 indices, then a u16 a quad: 4 x 3 high bits of indices, 3 of scale, 1 of offset */
void hr_unpack_iq1_s(const hr_matrix *matrix, size_t row, size_t index, hr_block *out) {
    const uint8_t *block = begin_block(matrix, row, index, out);
    out->d = load_f16(block) / 8;
    for (size_t r = 0; r < RUNS; r++) {
        unsigned word = load_u16(block + 34 + r / 4 * 2), high = word >> r % 4 * 3 & 7;
        set_scale(out, r, word >> 12 & 7);
        set_iq1_run(out, r, hr_iq1_grid[block[2 + r] | high << 8], word >> 15);
    }
}

/* 32 indices, a nibble a run (3 high bits, 1 of offset), four u16: 4 x 3 of scales, 4 of d */
void hr_unpack_iq1_m(const hr_matrix *matrix, size_t row, size_t index, hr_block *out) {
    const uint8_t *block = begin_block(matrix, row, index, out);
    unsigned d = 0;
    for (size_t i = 0; i < 4; i++)
        d |= (unsigned)(load_u16(block + 48 + 2 * i) >> 12) << 4 * i;
    out->d = hr_from_f16((uint16_t)d) / 8;
    for (size_t r = 0; r < RUNS; r++) {
        int high = field(block + 32, 4, r);
        set_scale(out, r, load_u16(block + 48 + r / 8 * 2) >> r / 2 % 4 * 3 & 7);
        set_iq1_run(out, r, hr_iq1_grid[block[r] | (high & 7) << 8], high >> 3);
    }
}

/* f16 d, then for each quad 4 indices and a u32: 4 x 7 signs, 4 bits of scale */
void hr_unpack_iq2_xxs(const hr_matrix *matrix, size_t row, size_t index, hr_block *out) {
    const uint8_t *block = begin_block(matrix, row, index, out);
    out->d = load_f16(block) / 8;
    for (size_t r = 0; r < RUNS; r++) {
        const uint8_t *quad = block + 2 + r / 4 * 8;
        uint32_t word = load_u32(quad + 4);
        set_scale(out, r, word >> 28);
        set_iq2_run(out, r, hr_iq2_xxs_grid[quad[r % 4]], even_signs(word >> r % 4 * 7));
    }
}

/* f16 d, a u16 a run (9 bits of index, 7 signs), a nibble of scale a group */
void hr_unpack_iq2_xs(const hr_matrix *matrix, size_t row, size_t index, hr_block *out) {
    const uint8_t *block = begin_block(matrix, row, index, out);
    out->d = load_f16(block) / 8;
    for (size_t r = 0; r < RUNS; r++) {
        unsigned word = load_u16(block + 2 + 2 * r);
        set_scale(out, r, field(block + 66, 4, r / 2));
        set_iq2_run(out, r, hr_iq2_xs_grid[word & 511], even_signs(word >> 9));
    }
}

/* f16 d, 32 indices, 32 bytes of signs, 2 high bits an index, a nibble of scale a group */
void hr_unpack_iq2_s(const hr_matrix *matrix, size_t row, size_t index, hr_block *out) {
    const uint8_t *block = begin_block(matrix, row, index, out);
    out->d = load_f16(block) / 8;
    for (size_t r = 0; r < RUNS; r++) {
        uint32_t entry = hr_iq2_s_grid[block[2 + r] | field(block + 66, 2, r) << 8];
        set_scale(out, r, field(block + 74, 4, r / 2));
        set_iq2_run(out, r, entry, block[34 + r]);
    }
}

/* f16 d, 64 indices, then a u32 a quad: 4 x 7 signs, 4 bits of scale */
void hr_unpack_iq3_xxs(const hr_matrix *matrix, size_t row, size_t index, hr_block *out) {
    const uint8_t *block = begin_block(matrix, row, index, out);
    out->d = load_f16(block) / 4;
    for (size_t r = 0; r < RUNS; r++) {
        const uint8_t *pair = block + 2 + 2 * r;
        uint32_t word = load_u32(block + 66 + r / 4 * 4);
        set_scale(out, r, word >> 28);
        set_iq3_run(out, r, hr_iq3_xxs_grid[pair[0]], hr_iq3_xxs_grid[pair[1]],
                    even_signs(word >> r % 4 * 7));
    }
}

static uint32_t iq3_s_entry(const uint8_t *block, size_t i) {
    return hr_iq3_s_grid[block[2 + i] | field(block + 66, 1, i) << 8];
}

/* f16 d, 64 indices, a high bit an index, 32 bytes of signs, a nibble of scale a quad */
void hr_unpack_iq3_s(const hr_matrix *matrix, size_t row, size_t index, hr_block *out) {
    const uint8_t *block = begin_block(matrix, row, index, out);
    out->d = load_f16(block);
    for (size_t r = 0; r < RUNS; r++) {
        set_scale(out, r, field(block + 106, 4, r / 4));
        set_iq3_run(out, r, iq3_s_entry(block, 2 * r), iq3_s_entry(block, 2 * r + 1),
                    block[74 + r]);
    }
}
