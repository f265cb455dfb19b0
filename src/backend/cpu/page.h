/* One head's keys, or values, in a page.
 *
 * Keys are [head_size, HR_PAGE] and values [HR_PAGE, head_size], in strips. Codes come after a
 * scale for each position. A strip of them is made of groups of HR_STRIP rows, and a group of one
 * line of 32-bit words for each bit of a code: [group][line][column]. Four rows make a field, which
 * takes the same bits of each byte of a word; their bytes are 0, 2, 1, 3, so that the even and the
 * odd bytes each hold two neighbours. Three-bit codes have their top bits in a line of their own.
 */
#ifndef HR_CPU_PAGE_H
#define HR_CPU_PAGE_H

#include "backend/cpu/kernels.h"

enum { HR_FIELD_ROWS = 4, HR_SCALES_BYTES = HR_PAGE * sizeof(float) };

/* Where some bits of a code lie in a group: `count` of them, from its bit `from`. */
typedef struct hr_bits_place {
    unsigned line, shift, count, from;
} hr_bits_place;

/* Piece 1 has no bits, but in a three-bit code. */
static inline hr_bits_place hr_field_place(unsigned bits, unsigned field, unsigned piece) {
    unsigned low = bits == 3 ? 2 : bits;
    return piece ? (hr_bits_place){2 * (bits == 3), field, bits == 3, 2}
                 : (hr_bits_place){field * low / 8, field * low % 8, low, 0};
}

/* The word of a row's group's first line, in a matrix of `rows` rows. */
static inline size_t hr_group_index(unsigned bits, size_t rows, size_t row, size_t column) {
    return hr_strip_index(hr_div_up(rows, HR_STRIP) * bits, row / HR_STRIP * bits, column);
}

static inline unsigned hr_row_shift(size_t row) {
    return (row & 1) * 16 + (row & 2) * 4;
}

size_t hr_keys_bytes(hr_kv_type type, size_t size);
size_t hr_values_bytes(hr_kv_type type, size_t size);

/* Position `at`. The positions of a strip share words, so one thread must write them all. */
void hr_store_key(const hr_kernels *kernels, hr_kv_type type, uint8_t *keys, size_t size, size_t at,
                  const float *key);
void hr_store_value(const hr_kernels *kernels, hr_kv_type type, uint8_t *values, size_t size,
                    size_t at, const float *value);

/* Element d at a position; rotated, if the type is coded. */
float hr_key_at(hr_kv_type type, const uint8_t *keys, size_t size, size_t at, size_t d);
float hr_value_at(hr_kv_type type, const uint8_t *values, size_t at, size_t d);

/* Copies the coded keys and values of HR_FIELD_ROWS positions from one head's page to another's. */
void hr_copy_field(hr_kv_types types, size_t size, uint8_t *to, size_t to_at, const uint8_t *from,
                   size_t from_at);

#endif
