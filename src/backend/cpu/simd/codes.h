/* Attention's product with a strip of codes. The strip becomes 16-bit levels in the first-level
 * cache, two rows to a word; the floats that multiply it become 16-bit factors. An instruction then
 * does twice what it does on floats, and the sums are exact. */
#ifndef HR_SIMD_CODES_H
#define HR_SIMD_CODES_H

#include "backend/cpu/page.h"
#include "backend/cpu/simd/softmax.h"

enum {
    LINE_VECTORS = HR_STRIP / LANES,
    MOST_FACTOR = INT16_MAX,
    CODE_QUERIES = STRIP_QUERIES / 4 * 4
};
_Static_assert((int64_t)HR_MAX_STRIP_ROWS * 127 * MOST_FACTOR <= INT32_MAX, "no sum overflows");

typedef struct factors {
    int16_t of[HR_MAX_STRIP_ROWS];
    float unit; /* which keeps a NaN */
} factors;

/* Rounds x[0..n), and pads with zeros to whole groups. */
static inline void to_factors(const float *x, size_t n, factors *out) {
    typedef int16_t narrow __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
    vf largest = splat(HR_LEAST_MAGNITUDE), poison = {0};
    for (size_t i = 0; i < n; i += LANES) {
        vf v = load_some(x + i, HR_MIN(n - i, LANES));
        largest = v_max(largest, v_max(v, -v));
        poison = v_fma(v, splat(0), poison);
    }
    float most = v_largest(largest), gain = MOST_FACTOR / most;
    out->unit = most / MOST_FACTOR + v_sum(poison);
    memset(out->of + (n - 1) / HR_STRIP * HR_STRIP, 0, HR_STRIP * sizeof *out->of);
    for (size_t i = 0; i < n; i += LANES)
        *(narrow *)(out->of + i) =
            __builtin_convertvector(v_round(load_some(x + i, HR_MIN(n - i, LANES)) * gain), narrow);
}

INLINE vu field_codes(unsigned bits, const uint32_t *group, unsigned field, unsigned piece) {
    hr_bits_place p = hr_field_place(bits, field, piece);
    vu word = (vu)load(group + (size_t)p.line * HR_STRIP);
    return (word >> p.shift & ((1U << p.count) - 1) * 0x01010101U) << p.from;
}

INLINE void unpack_groups(unsigned bits, vu levels, const uint32_t *group, size_t groups,
                          vu *pairs) {
    for (; groups--; group += (size_t)bits * HR_STRIP, pairs += (size_t)HR_STRIP / 2 * LINE_VECTORS)
        for (size_t v = 0; v < LINE_VECTORS; v++) {
            UNROLL
            for (unsigned field = 0; field < HR_STRIP / HR_FIELD_ROWS; field++) {
                const uint32_t *words = group + v * LANES;
                vu codes = field_codes(bits, words, field, 0) | field_codes(bits, words, field, 1);
                vu bytes = bits == 8 ? codes : shuffle_bytes(levels, codes);
                vu *out = pairs + (size_t)2 * field * LINE_VECTORS + v;
                out[0] = (vu)((vi16)(bytes << 8) >> 8);
                out[LINE_VECTORS] = (vu)((vi16)bytes >> 8);
            }
        }
}

typedef struct code_job {
    hr_kv_type type;
    const float *const *rows;
    size_t row_count, depth;
    const uint32_t *strip;
    float *out; /* products with the codes' levels */
    size_t out_stride;
    const uint8_t *ahead;
} code_job;

INLINE void sweep_pairs(size_t n, code_job *job, const factors *rows, const vu *pairs,
                        size_t first_row, size_t column) {
    vi sums[CODE_QUERIES][STRIP_VECTORS] = {{{0}}};
    rows += first_row;
    const uint8_t *ahead = job->ahead;
    pairs += column / LANES;
    for (size_t k = 0; k < job->depth; k += 8, ahead += 32) {
        prefetch(ahead);
        UNROLL
        for (size_t pair = 0; pair < 4; pair++, pairs += LINE_VECTORS) {
            vi levels[STRIP_VECTORS];
            UNROLL
            for (size_t v = 0; v < STRIP_VECTORS; v++) {
                levels[v] = (vi)pairs[v];
                KEEP(levels[v]);
            }
            UNROLL
            for (size_t i = 0; i < n * STRIP_VECTORS; i++) {
                vi *sum = &sums[i / STRIP_VECTORS][i % STRIP_VECTORS];
                *sum = pair_products(*sum, levels[i % STRIP_VECTORS],
                                     splat_word(rows[i / STRIP_VECTORS].of + k + 2 * pair));
                KEEP(*sum);
            }
        }
    }
    job->ahead = ahead;
    UNROLL
    for (size_t k = 0; k < n * STRIP_VECTORS; k++) {
        size_t i = k / STRIP_VECTORS, v = k % STRIP_VECTORS;
        store(job->out + (first_row + i) * job->out_stride + column + v * LANES,
              to_float(sums[i][v]) * rows[i].unit);
    }
}

/* Multiplies by `count` strips of `height` rows, and prefetches each next one meanwhile. */
static inline void multiply_codes(code_job job, size_t count, size_t height) {
    vu pairs[HR_MAX_STRIP_ROWS / 2 * LINE_VECTORS], levels = repeat16(hr_kv_infos[job.type].levels);
    unsigned bits = hr_kv_infos[job.type].bits;
    size_t groups = hr_div_up(job.depth, HR_STRIP),
           stride = hr_group_index(bits, height, 0, HR_STRIP);
    factors rows[HR_PAGE_QUERIES];
    for (size_t i = 0; i < job.row_count; i++)
        to_factors(job.rows[i], job.depth, &rows[i]);
    for (; count--; job.strip += stride, job.out += HR_STRIP) {
        switch (bits) {
        case 8: unpack_groups(8, levels, job.strip, groups, pairs); break;
        case 4: unpack_groups(4, levels, job.strip, groups, pairs); break;
        case 3: unpack_groups(3, levels, job.strip, groups, pairs); break;
        default: unpack_groups(2, levels, job.strip, groups, pairs);
        }
        job.ahead = (const uint8_t *)(job.strip + stride);
        for (size_t column = 0; column < HR_STRIP; column += SWEEP_COLUMNS) {
            size_t row = 0;
            for (; row + CODE_QUERIES <= job.row_count; row += CODE_QUERIES)
                sweep_pairs(CODE_QUERIES, &job, rows, pairs, row, column);
            for (; row + 2 <= job.row_count; row += 2)
                sweep_pairs(2, &job, rows, pairs, row, column);
            if (row < job.row_count) sweep_pairs(1, &job, rows, pairs, row, column);
        }
    }
}

#endif
