#include "backend/cpu/page.h"

#include <string.h>

#include "quant/half.h"

static size_t coded_bytes(hr_kv_type type, size_t size) {
    return HR_SCALES_BYTES + hr_round_up(size, HR_STRIP) * HR_PAGE * hr_kv_infos[type].bits / 8;
}

size_t hr_keys_bytes(hr_kv_type type, size_t size) {
    return hr_kv_is_coded(type) ? coded_bytes(type, size)
                                : size * HR_PAGE * hr_kv_infos[type].bits / 8;
}

size_t hr_values_bytes(hr_kv_type type, size_t size) {
    return hr_keys_bytes(type, hr_round_up(size, HR_STRIP));
}

/* ---- Codes --------------------------------------------------------------------------------- */

static uint32_t *words_of(const uint8_t *coded) {
    return (uint32_t *)(coded + HR_SCALES_BYTES);
}

static void put_code(uint8_t *coded, unsigned bits, size_t rows, size_t row, size_t column,
                     uint32_t code) {
    uint32_t *group = words_of(coded) + hr_group_index(bits, rows, row, column);
    for (unsigned piece = 0; piece < 1U + (bits == 3); piece++) {
        hr_bits_place p = hr_field_place(bits, row % HR_STRIP / HR_FIELD_ROWS, piece);
        uint32_t *word = group + (size_t)p.line * HR_STRIP, mask = (1U << p.count) - 1;
        unsigned shift = p.shift + hr_row_shift(row);
        *word = (*word & ~(mask << shift)) | (code >> p.from & mask) << shift;
    }
}

static float element(hr_kv_type type, const uint8_t *matrix, size_t rows, size_t row, size_t column,
                     size_t at) {
    if (type == HR_KV_F32) return ((const float *)matrix)[hr_strip_index(rows, row, column)];
    if (type == HR_KV_F16)
        return hr_from_f16(((const uint16_t *)matrix)[hr_strip_index(rows, row, column)]);
    unsigned bits = hr_kv_infos[type].bits, code = 0;
    const uint32_t *group = words_of(matrix) + hr_group_index(bits, rows, row, column);
    for (unsigned piece = 0; piece < 2; piece++) {
        hr_bits_place p = hr_field_place(bits, row % HR_STRIP / HR_FIELD_ROWS, piece);
        uint32_t word = group[(size_t)p.line * HR_STRIP];
        code |= (word >> (p.shift + hr_row_shift(row)) & ((1U << p.count) - 1)) << p.from;
    }
    return ((const float *)matrix)[at] * (float)hr_kv_level(type, (uint8_t)code);
}

float hr_key_at(hr_kv_type type, const uint8_t *keys, size_t size, size_t at, size_t d) {
    return element(type, keys, size, d, at, at);
}

float hr_value_at(hr_kv_type type, const uint8_t *values, size_t at, size_t d) {
    return element(type, values, HR_PAGE, at, d, at);
}

/* ---- Storing ------------------------------------------------------------------------------- */

static void store_coded(hr_kv_type type, uint8_t *coded, size_t size, size_t at, const float *x,
                        bool is_key) {
    float rotated[HR_MAX_STRIP_ROWS];
    uint8_t codes[HR_MAX_STRIP_ROWS];
    unsigned bits = hr_kv_infos[type].bits;
    hr_kv_rotate(memcpy(rotated, x, size * sizeof *x), size);
    ((float *)coded)[at] = hr_kv_encode(type, rotated, size, codes);
    for (size_t d = 0; d < size; d++)
        if (is_key)
            put_code(coded, bits, size, d, at, codes[d]);
        else
            put_code(coded, bits, HR_PAGE, at, d, codes[d]);
}

void hr_store_key(const hr_kernels *kernels, hr_kv_type type, uint8_t *keys, size_t size, size_t at,
                  const float *key) {
    if (hr_kv_is_coded(type)) {
        store_coded(type, keys, size, at, key, true);
    } else if (type == HR_KV_F32) {
        for (size_t d = 0; d < size; d++)
            ((float *)keys)[hr_strip_index(size, d, at)] = key[d];
    } else {
        uint16_t halves[HR_MAX_STRIP_ROWS];
        kernels->to_halves(halves, key, size);
        for (size_t d = 0; d < size; d++)
            ((uint16_t *)keys)[hr_strip_index(size, d, at)] = halves[d];
    }
}

void hr_store_value(const hr_kernels *kernels, hr_kv_type type, uint8_t *values, size_t size,
                    size_t at, const float *value) {
    if (hr_kv_is_coded(type)) {
        store_coded(type, values, size, at, value, false);
        return;
    }
    for (size_t d = 0; d < size; d += HR_STRIP) {
        size_t index = hr_strip_index(HR_PAGE, at, d), n = HR_MIN(size - d, HR_STRIP);
        if (type == HR_KV_F32)
            memcpy((float *)values + index, value + d, n * sizeof *value);
        else
            kernels->to_halves((uint16_t *)values + index, value + d, n);
    }
}

/* ---- Gathering ----------------------------------------------------------------------------- */

static void move_bits(uint32_t *restrict to, hr_bits_place into, const uint32_t *restrict from,
                      hr_bits_place out_of) {
    uint32_t mask = ((1U << into.count) - 1) * 0x01010101U;
    to += (size_t)into.line * HR_STRIP;
    from += (size_t)out_of.line * HR_STRIP;
    for (size_t c = 0; c < HR_STRIP; c++)
        to[c] = (to[c] & ~(mask << into.shift)) | (from[c] >> out_of.shift & mask) << into.shift;
}

void hr_copy_field(hr_kv_types types, size_t size, uint8_t *to, size_t to_at, const uint8_t *from,
                   size_t from_at) {
    enum { FIELD_BYTES = HR_FIELD_ROWS * sizeof(uint32_t) };
    size_t lines = hr_div_up(size, HR_STRIP) * hr_kv_infos[types.keys].bits;
    memcpy((float *)to + to_at, (const float *)from + from_at, FIELD_BYTES);
    for (size_t line = 0; line < lines; line++)
        memcpy(words_of(to) + hr_strip_index(lines, line, to_at),
               words_of(from) + hr_strip_index(lines, line, from_at), FIELD_BYTES);

    to += hr_keys_bytes(types.keys, size);
    from += hr_keys_bytes(types.keys, size);
    memcpy((float *)to + to_at, (const float *)from + from_at, FIELD_BYTES);
    unsigned bits = hr_kv_infos[types.values].bits;
    for (unsigned piece = 0; piece < 1U + (bits == 3); piece++) {
        hr_bits_place into = hr_field_place(bits, to_at % HR_STRIP / HR_FIELD_ROWS, piece);
        hr_bits_place out_of = hr_field_place(bits, from_at % HR_STRIP / HR_FIELD_ROWS, piece);
        for (size_t d = 0; d < size; d += HR_STRIP)
            move_bits(words_of(to) + hr_group_index(bits, HR_PAGE, to_at, d), into,
                      words_of(from) + hr_group_index(bits, HR_PAGE, from_at, d), out_of);
    }
}
