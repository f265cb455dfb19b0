/* GGUF's types whose codes index a grid of 4 or 8 values. src/quant says what the bytes mean. */
#include "backend/cpu/simd/unpack.h"

enum { IQ1_ZERO = 9, IQ2_ZERO = 43, IQ3_XXS_ZERO = 62, IQ3_S_ZERO = 15 };

INLINE vu byte_of(vu word, int index) {
    return pick_bytes(word, index, -1, -1, -1);
}

/* A byte of `low` under `count` bits of `high`. */
INLINE vu wide_index(vu low, int byte, vu high, int from, int count) {
    return byte_of(low, byte) |
           ((from > 8 ? high >> (from - 8) : high << (8 - from)) & ((1U << count) - 1) << 8);
}

/* Gives each byte of seven signs the eighth that makes their number even. */
INLINE vu with_parity(vu signs) {
    vu odd = signs ^ signs << 4;
    odd ^= odd << 2;
    odd ^= odd << 1;
    return signs | (odd & 0x80 * EACH_BYTE);
}

/* Scales are stored as s and stand for 2s + 1. */
INLINE void set_odd_scales(sink *s, int index, vu pair) {
    set_scale_pair(s, index, 2 * pair + 0x00010001);
}

/* Values 32b and the next 31, from four entries of eight and a word of signs. */
INLINE void put_iq2(sink *s, int b, const uint32_t *grid, quad indices, vu signs) {
    static const int8_t levels[16] = {8, -8, 25, -25, 43, -43};
    UNROLL
    for (int half = 0; half < 2; half++) {
        vu entries[2] = {gather(grid, indices.v[half ? 2 : 0]),
                         gather(grid, indices.v[half ? 3 : 1])};
        /* Taking away a mask adds 1. */
        quad at = QUAD(i, (vu)((vu8)bits(entries[i / 2], i % 2 * 4, 2, 1) -
                               (vu8)bits_to_masks(signs, 4 * half + i)));
        put(s, 2 * b + half, look_up(level_table(levels, IQ2_ZERO), at));
    }
}

INLINE void unpack_iq2_xxs(sink *s, const tile *t) {
    set_d(s, read_half(t, 0) / 8);
    UNROLL
    for (int k = 0; k < 4; k++) {
        quad q = read_quad(t, 2 + 16 * k);
        set_odd_scales(s, k, q.v[1] >> 28 | q.v[3] >> 28 << 16);
        UNROLL
        for (int j = 0; j < 4; j += 2)
            put_iq2(s, 2 * k + j / 2, hr_iq2_xxs_grid, QUAD(i, byte_of(q.v[j], i)),
                    with_parity(fields_to_bytes(q.v[j + 1], 7)));
    }
}

INLINE void unpack_iq2_xs(sink *s, const tile *t) {
    set_d(s, read_half(t, 0) / 8);
    quad scales = read_quad(t, 66);
    UNROLL
    for (int k = 0; k < 4; k++) {
        quad q = read_quad(t, 2 + 16 * k);
        UNROLL
        for (int j = 0, b = 2 * k; j < 4; j += 2, b++) {
            vu signs = pick_bytes(q.v[j], 1, 3, -1, -1) | pick_bytes(q.v[j + 1], -1, -1, 1, 3);
            set_odd_scales(s, b, nibble_pair(scales.v[b / 4], b % 4));
            put_iq2(s, b, hr_iq2_xs_grid, QUAD(i, q.v[j + i / 2] >> i % 2 * 16 & 511),
                    with_parity(bits(signs, 1, 7, 0)));
        }
    }
}

INLINE void unpack_iq2_s(sink *s, const tile *t) {
    set_d(s, read_half(t, 0) / 8);
    quad tail = read_quad(t, 66);
    UNROLL
    for (int k = 0; k < 2; k++) {
        quad low = read_quad(t, 2 + 16 * k), signs = read_quad(t, 34 + 16 * k);
        UNROLL
        for (int j = 0; j < 4; j++) {
            set_odd_scales(s, 4 * k + j, nibble_pair(tail.v[2 + k], j));
            put_iq2(s, 4 * k + j, hr_iq2_s_grid,
                    QUAD(i, wide_index(low.v[j], i, tail.v[k], 8 * j + 2 * i, 2)), signs.v[j]);
        }
    }
}

INLINE vu signed_entry(const sink *s, const uint32_t *grid, vu index, vu negative) {
    return add_to_bytes((vu)((vu8)(gather(grid, index) ^ negative) - (vu8)negative), s->f.zero);
}

INLINE void unpack_iq3_xxs(sink *s, const tile *t) {
    set_d(s, read_half(t, 0) / 4);
    quad tails[2] = {read_quad(t, 66), read_quad(t, 82)};
    UNROLL
    for (int k = 0; k < 4; k++) {
        const vu *tail = &tails[k / 2].v[k % 2 ? 2 : 0];
        quad q = read_quad(t, 2 + 16 * k);
        set_odd_scales(s, k, tail[0] >> 28 | tail[1] >> 28 << 16);
        UNROLL
        for (int j = 0; j < 4; j++) {
            vu signs = with_parity(fields_to_bytes(tail[j / 2], 7));
            put(s, 4 * k + j,
                QUAD(i, signed_entry(s, hr_iq3_xxs_grid, byte_of(q.v[j], i),
                                     bits_to_masks(signs, j % 2 * 4 + i))));
        }
    }
}

INLINE void unpack_iq3_s(sink *s, const tile *t) {
    set_d(s, read_half(t, 0));
    vu scales = read_word(t, 106);
    quad ninth = read_quad(t, 66), signs[2] = {read_quad(t, 74), read_quad(t, 90)};
    UNROLL
    for (int k = 0; k < 4; k++) {
        quad q = read_quad(t, 2 + 16 * k);
        set_odd_scales(s, k, nibble_pair(scales, k));
        UNROLL
        for (int j = 0, unit = 4 * k; j < 4; j++, unit++)
            put(s, unit,
                QUAD(i, signed_entry(s, hr_iq3_s_grid,
                                     wide_index(q.v[j], i, ninth.v[k / 2], unit % 8 * 4 + i, 1),
                                     bits_to_masks(signs[k / 2].v[unit / 2 % 4], j % 2 * 4 + i))));
    }
}

/* Two entries of eight, each moved an eighth up, or down if a bit of `flags` says so. */
INLINE void put_iq1(sink *s, int unit, const vu index[2], vu flags, int first_bit, int second_bit) {
    vu entries[2] = {gather(hr_iq1_grid, index[0]), gather(hr_iq1_grid, index[1])};
    vi down[2] = {(vi)(flags << (31 - first_bit)) >> 31, (vi)(flags << (31 - second_bit)) >> 31};
    put(s, unit,
        QUAD(i, bits(entries[i / 2], i % 2 * 4, 2, 3) | (~(vu)down[i / 2] & 2 * EACH_BYTE)));
}

INLINE void unpack_iq1_s(sink *s, const tile *t) {
    set_d(s, read_half(t, 0) / 8);
    quad low[2] = {read_quad(t, 2), read_quad(t, 18)}, high = read_quad(t, 34);
    UNROLL
    for (int k = 0; k < 4; k++)
        set_odd_scales(s, k, high.v[k] >> 12 & 0x00070007);
    UNROLL
    for (int b = 0; b < 8; b++) {
        int from = b % 2 * 16;
        quad index = QUAD(i, wide_index(low[b / 4].v[b % 4], i, high.v[b / 2], from + 3 * i, 3));
        put_iq1(s, 2 * b, index.v, high.v[b / 2], from + 15, from + 15);
        put_iq1(s, 2 * b + 1, index.v + 2, high.v[b / 2], from + 15, from + 15);
    }
}

INLINE void unpack_iq1_m(sink *s, const tile *t) {
    quad low[2] = {read_quad(t, 0), read_quad(t, 16)}, high = read_quad(t, 32);
    quad scales = read_quad(t, 48);
    vu nibbles = (scales.v[0] >> 12 & 0x000f000f) | (scales.v[1] >> 4 & 0x0f000f00);
    set_d(s, low_half_to_float(nibbles | nibbles >> 12) / 8);
    UNROLL
    for (int k = 0; k < 4; k++)
        set_scales(s, k, 2 * fields_to_bytes(scales.v[k / 2] >> k % 2 * 16, 3) + EACH_BYTE);
    UNROLL
    for (int b = 0; b < 8; b++) {
        int from = b % 2 * 16;
        quad index = QUAD(i, wide_index(low[b / 4].v[b % 4], i, high.v[b / 2], from + 4 * i, 3));
        put_iq1(s, 2 * b, index.v, high.v[b / 2], from + 3, from + 7);
        put_iq1(s, 2 * b + 1, index.v + 2, high.v[b / 2], from + 11, from + 15);
    }
}

#define GRID_PRODUCT(name, size, group_size, middle)                                               \
    INTEGER_PRODUCT(name, unpack_##name, .block = 256, .bytes = (size), .group = (group_size),     \
                    .top = 2 * (middle), .zero = (middle))

GRID_PRODUCT(iq1_s, 50, 32, IQ1_ZERO)
GRID_PRODUCT(iq1_m, 56, 16, IQ1_ZERO)
GRID_PRODUCT(iq2_xxs, 66, 32, IQ2_ZERO)
GRID_PRODUCT(iq2_xs, 74, 16, IQ2_ZERO)
GRID_PRODUCT(iq2_s, 82, 16, IQ2_ZERO)
GRID_PRODUCT(iq3_xxs, 98, 32, IQ3_XXS_ZERO)
GRID_PRODUCT(iq3_s, 110, 32, IQ3_S_ZERO)

void ISA(grid_products)(hr_kernels *kernels) {
    install(kernels, HR_IQ1_S, &iq1_s);
    install(kernels, HR_IQ1_M, &iq1_m);
    install(kernels, HR_IQ2_XXS, &iq2_xxs);
    install(kernels, HR_IQ2_XS, &iq2_xs);
    install(kernels, HR_IQ2_S, &iq2_s);
    install(kernels, HR_IQ3_XXS, &iq3_xxs);
    install(kernels, HR_IQ3_S, &iq3_s);
}
