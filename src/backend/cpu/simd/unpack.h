/* The words that unpackers are written in. Each acts on every lane's row at once. */
#ifndef HR_SIMD_UNPACK_H
#define HR_SIMD_UNPACK_H

#include "backend/cpu/simd/tile.h"
#include "quant/grids.h"

#define EACH_BYTE 0x01010101U

/* The quad whose word i is the expression. */
#define QUAD(i, ...)                                                                               \
    ({                                                                                             \
        quad each;                                                                                 \
        UNROLL                                                                                     \
        for (int i = 0; i < 4; i++) /* NOLINT(bugprone-macro-parentheses) */                       \
            each.v[i] = (__VA_ARGS__);                                                             \
        each;                                                                                      \
    })

INLINE quad read_quad(const tile *t, int offset) {
    return load_columns(t->at + offset, t->stride);
}

INLINE vu read_word(const tile *t, int offset) {
    return read_quad(t, offset).v[0];
}

INLINE vf read_half(const tile *t, int offset) {
    return low_half_to_float(read_word(t, offset));
}

/* In each byte, `count` bits from bit `from`, moved to bit `to`. */
INLINE vu bits(vu v, int from, int count, int to) {
    return (from > to ? v >> (from - to) : v << (to - from)) &
           (((1U << count) - 1) << to) * EACH_BYTE;
}

INLINE quad nibbles(quad q, int which) {
    return QUAD(i, bits(q.v[i], 4 * which, 4, 0));
}

INLINE vu add_to_bytes(vu v, int amount) {
    return (vu)((vu8)v + (uint8_t)amount);
}

/* Byte j is 255 if bit 4 * index + j of the word is set, else 0. */
INLINE vu bits_to_masks(vu word, int index) {
    int byte = index / 2;
    vu8 wanted = (vu8)((index % 2 ? 0x80402010 : 0x08040201) - (vu){0});
    return (vu)(((vu8)pick_bytes(word, byte, byte, byte, byte) & wanted) == wanted);
}

/* Four fields of `width` bits, at the bottom of a word, into a byte each. */
INLINE vu fields_to_bytes(vu v, int width) {
    uint32_t two = (1U << 2 * width) - 1, one = ((1U << width) - 1) * 0x00010001;
    v = (v & two) | (v << (16 - 2 * width) & two << 16);
    return (v & one) | (v << (8 - width) & one << 8);
}

/* The two nibbles of a word's byte, in the halves of a word. */
INLINE vu nibble_pair(vu word, int byte) {
    vu both = word >> 8 * byte;
    return (both & 0x0f) | (both & 0xf0) << 12;
}

/* Sixteen signed levels, raised by `zero`, as a table for shuffle_bytes. */
INLINE vu level_table(const int8_t levels[16], int zero) {
    return add_to_bytes(repeat16(levels), zero);
}

INLINE quad look_up(vu table, quad indices) {
    return QUAD(i, shuffle_bytes(table, indices.v[i]));
}

enum { FP4_ZERO = 12 };

/* One word of 2-bit codes is a unit, for an input with an interleave of 4. */
INLINE void put_crumbs(sink *s, int unit, vu word) {
    put(s, unit, QUAD(i, bits(word, 2 * i, 2, 0)));
}

/* Bytes as they are, or signed ones raised by 128. */
INLINE void put_bytes(sink *s, const tile *t, int offset) {
    UNROLL
    for (int unit = 0; unit < s->f.block / 16; unit++) {
        quad q = read_quad(t, offset + 16 * unit);
        put(s, unit, QUAD(i, q.v[i] ^ (uint32_t)s->f.zero * EACH_BYTE));
    }
}

/* Sixteen bytes whose low nibbles are one unit and whose high ones the next, through a table. */
INLINE void put_levels(sink *s, int first_unit, quad packed, vu table) {
    put(s, first_unit, look_up(table, nibbles(packed, 0)));
    put(s, first_unit + 1, look_up(table, nibbles(packed, 1)));
}

#endif
