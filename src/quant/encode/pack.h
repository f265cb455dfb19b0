/* From a block's numbers to its bytes: the inverse of the unpackers, a 32-bit word at a time. */
#ifndef HR_QUANT_ENCODE_PACK_H
#define HR_QUANT_ENCODE_PACK_H

#include "quant/encode/blocks.h"

/* Where each lane's block goes. Spare lanes repeat a row. */
typedef struct target {
    uint8_t *row[LANES];
    size_t at;
} target;

INLINE void put(target *t, words value, size_t bytes) {
    size_t at = t->at;
    for (size_t lane = 0; lane < LANES; lane++) {
        uint32_t word = value[lane];
        memcpy(t->row[lane] + at, &word, bytes); /* little-endian, as all that we run on */
    }
    t->at = at + bytes;
}

INLINE void put_f16(target *t, reals value) {
    put(t, __builtin_convertvector(to_f16(value), words), 2);
}

/* Some bits of each of a list of whole numbers, once `zero` is added. */
typedef struct bits {
    const reals *numbers;
    int zero, shift, width;
} bits;

INLINE words bits_at(bits b, size_t i) {
    return (words)(__builtin_convertvector(b.numbers[i], ints) + b.zero) >> b.shift &
           ((1U << b.width) - 1);
}

/* A run of `run` bytes gives its lowest bits to `run` neighbours, its next to the following ones,
 * and so on. A run of 1 is a plain stream of bits. */
INLINE void put_striped(target *t, bits b, size_t run, size_t count) {
    size_t stripes = 8 / (size_t)b.width, bytes = count / stripes;
    for (size_t at = 0; at < bytes; at += 4) {
        words word = {0};
#pragma GCC unroll 4
        for (size_t k = 0; k < HR_MIN(bytes, 4); k++) {
            size_t first = (at + k) / run * run * stripes + (at + k) % run;
#pragma GCC unroll 8
            for (size_t s = 0; s < stripes; s++)
                word |= bits_at(b, first + s * run) << (8 * k + s * (size_t)b.width);
        }
        put(t, word, HR_MIN(bytes, 4));
    }
}

/* Turns levels into the codes that stand for them in a table of 16. The first of two equals wins.
 */
static void look_up(const int8_t *table, reals *level, size_t count) {
    for (size_t i = 0; i < count; i++) {
        reals code = {0};
        for (int k = 15; k > 0; k--)
            code = choose(level[i] == (float)table[k], all((float)k), code);
        level[i] = choose(level[i] == (float)table[0], all(0), code);
    }
}

/* Q4_0, Q4_1, Q5_0, Q5_1 and IQ4_NL. */
INLINE void pack_nibbles(target *t, const block *b, bool has_min, int zero, bool five) {
    put_f16(t, b->d);
    if (has_min) put_f16(t, b->m);
    if (five) put_striped(t, (bits){b->level, zero, 4, 1}, 1, 32);
    put_striped(t, (bits){b->level, zero, 0, 4}, 16, 32);
}

INLINE void pack_q8_0(target *t, const block *b) {
    put_f16(t, b->d);
    put_striped(t, (bits){b->level, 0, 0, 8}, 1, 32);
}

INLINE void pack_q2_0(target *t, const block *b) {
    put_f16(t, b->d);
    put_striped(t, (bits){b->level, 1, 0, 2}, 1, 64);
}

INLINE void pack_mxfp4(target *t, const block *b) {
    put(t, ((words)b->d >> 23) + 1, 1); /* the levels are doubled */
    put_striped(t, (bits){b->level, 0, 0, 4}, 16, 32);
}

INLINE void pack_q2_k(target *t, const block *b) {
    for (size_t g = 0; g < 16; g++)
        put(t, bits_at((bits){b->scale, 0, 0, 4}, g) | bits_at((bits){b->min, 0, 0, 4}, g) << 4, 1);
    put_striped(t, (bits){b->level, 0, 0, 2}, 32, 256);
    put_f16(t, b->d);
    put_f16(t, -b->m);
}

INLINE void pack_q3_k(target *t, const block *b) {
    put_striped(t, (bits){b->level, 4, 2, 1}, 32, 256);
    put_striped(t, (bits){b->level, 4, 0, 2}, 32, 256);
    put_striped(t, (bits){b->scale, 32, 0, 4}, 8, 16);
    put_striped(t, (bits){b->scale, 32, 4, 2}, 4, 16);
    put_f16(t, b->d);
}

/* Four bytes, each of some bits of two numbers. */
INLINE void put_pairs(target *t, bits low, bits high) {
    for (size_t i = 0; i < 4; i++)
        put(t, bits_at(low, i) | bits_at(high, i) << low.width, 1);
}

/* Q4_K and Q5_K. */
INLINE void pack_q4_k(target *t, const block *b, bool five) {
    put_f16(t, b->d);
    put_f16(t, -b->m);
    put_pairs(t, (bits){b->scale, 0, 0, 6}, (bits){b->scale + 4, 0, 4, 2});
    put_pairs(t, (bits){b->min, 0, 0, 6}, (bits){b->min + 4, 0, 4, 2});
    put_pairs(t, (bits){b->scale + 4, 0, 0, 4}, (bits){b->min + 4, 0, 0, 4});
    if (five) put_striped(t, (bits){b->level, 0, 4, 1}, 32, 256);
    put_striped(t, (bits){b->level, 0, 0, 4}, 32, 256);
}

INLINE void pack_q6_k(target *t, const block *b) {
    put_striped(t, (bits){b->level, 32, 0, 4}, 64, 256);
    put_striped(t, (bits){b->level, 32, 4, 2}, 32, 256);
    put_striped(t, (bits){b->scale, 0, 0, 8}, 1, 16);
    put_f16(t, b->d);
}

INLINE void pack_iq4_xs(target *t, const block *b) {
    put_f16(t, b->d);
    put_striped(t, (bits){b->scale, 32, 4, 2}, 1, 8);
    put_striped(t, (bits){b->scale, 32, 0, 4}, 1, 8);
    put_striped(t, (bits){b->level, 0, 0, 4}, 16, 256);
}

#endif
