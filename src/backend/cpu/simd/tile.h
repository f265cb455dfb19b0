/* Products with integer weights, for any type and instruction set.
 *
 * A tile is LANES rows of a matrix, read as the file has them and transposed on the way in, so that
 * each lane holds one row. Unpacking a tile then reads like scalar code on 32-bit words, scales
 * apply to all rows at once, and nothing is ever summed across lanes.
 *
 * A type supplies one function that unpacks a block of a tile into a sink. For one or two inputs
 * the sink multiplies the codes as they come. For more it stores them in a panel, which all inputs
 * share. Both do the same exact integer sums, so they give the same bits.
 */
#ifndef HR_SIMD_TILE_H
#define HR_SIMD_TILE_H

#include "isa.h"

/* A type's constants. Its unpacker yields bytes from 0 to `top`, which stand for byte - zero. */
typedef struct format {
    int block, bytes;
    int group; /* values that share an integer scale: 16, 32, or 0 if there are none */
    int top, zero;
    bool has_min; /* only with a zero of 0 */
} format;

typedef struct factors {
    vf d, m;
} factors;

/* The next block of a tile. */
typedef struct tile {
    const uint8_t *at;
    size_t stride;
    const factors *factors; /* ready made, for a type that keeps them in planes of their own */
} tile;

/* 2^(x - 128) for the low byte x. The doubled FP4 levels take up the other factor of 2. */
INLINE vf power_of_two(vu word) {
    vu x = word & 0xff;
    return choose((vi)x < 2, (vf)((x + 1) << 21), (vf)((x - 1) << 23));
}

/* ---- An unpacked block: d, m, a scale for each group, a word for each two, then the codes ---- */

enum { BLOCK_D, BLOCK_M, BLOCK_SCALES, MOST_HEAD = BLOCK_SCALES + HR_MAX_BLOCK / 16 * 3 / 2 };

INLINE int groups(format f) {
    return f.group ? f.block / f.group : 0;
}

INLINE int pairs_at(format f) {
    return BLOCK_SCALES + groups(f);
}

INLINE int codes_at(format f) {
    return pairs_at(f) + groups(f) / 2;
}

INLINE int block_vectors(format f) {
    return codes_at(f) + f.block / 4;
}

INLINE bool goes_signed(format f) {
    return f.top > 127 && !DOT_TAKES_ANY_BYTE;
}

INLINE int zero_left(format f) {
    return goes_signed(f) ? f.zero - 128 : f.zero;
}

INLINE const uint8_t *record_values(format f, const uint8_t *record) {
    return record + hr_record_head((size_t)f.block);
}

/* Adds a chain's products, scaled as the group of word number `word` is. */
INLINE vi add_chain(format f, vi sum, vi part, const vi *block, int word) {
    return f.group ? dot_add_scaled(sum, part, block[BLOCK_SCALES + word * 4 / f.group])
                   : dot_add(sum, part);
}

/* The sum of the input's values, each weighted by its group's half of a word of pairs. */
INLINE vi weighted_values(format f, const vi *block, const uint8_t *record) {
    if (!f.group) return splat_word(record + offsetof(hr_record, sum));
    const hr_group_sums *sums = (const hr_group_sums *)(record + sizeof(hr_record));
    const int16_t *of_groups = f.group == 16 ? sums->of16 : sums->of32;
    vi sum = {0};
    UNROLL
    for (int i = 0; i < groups(f) / 2; i++, of_groups += 2)
        sum = pair_products(sum, block[pairs_at(f) + i], splat_word(of_groups));
    return sum;
}

/* The arithmetic that kernels.h defines. */
INLINE vf add_block(format f, vf total, vi sum, const vi *block, const uint8_t *record) {
    vi weighted = {0};
    if (f.has_min || zero_left(f)) weighted = weighted_values(f, block, record);
    vf t = (vf)block[BLOCK_D] * to_float(sum - zero_left(f) * weighted);
    if (f.has_min) t = v_fma((vf)block[BLOCK_M], to_float(weighted), t);
    return v_fma(t, (vf)splat_word(record + offsetof(hr_record, scale)), total);
}

/* ---- What an unpacker calls. A group's scale comes before its codes. ----------------------- */

typedef struct dot_input {
    const uint8_t *record;
    vi sum, part;
} dot_input;

typedef struct sink {
    format f;
    vi *block;
    int inputs;              /* 0 stores the codes. More than 2 would overflow AVX2's registers. */
    dot_input first, second; /* not an array, which the compiler would keep in memory */
    const uint8_t *ahead;    /* what the first lane prefetches while the sink multiplies */
    size_t stride;
    int units_done;
} sink;

INLINE void set_d(sink *s, vf d) {
    s->block[BLOCK_D] = (vi)d;
}

INLINE void set_m(sink *s, vf m) {
    s->block[BLOCK_M] = (vi)m;
}

/* The scales of groups 2 * index and 2 * index + 1, as the signed halves of a word. */
INLINE void set_scale_pair(sink *s, int index, vu pair) {
    s->block[BLOCK_SCALES + 2 * index] = dot_scale((vi)pair, 0);
    s->block[BLOCK_SCALES + 2 * index + 1] = dot_scale((vi)pair, 1);
    if (zero_left(s->f)) s->block[pairs_at(s->f) + index] = (vi)pair;
}

/* A word made of four bytes of each lane's word; -1 gives a zero byte. */
INLINE vu pick_bytes(vu v, int a, int b, int c, int d) {
    uint32_t picks = (uint32_t)(a & 0x83) | (uint32_t)(b & 0x83) << 8 | (uint32_t)(c & 0x83) << 16 |
                     (uint32_t)(d & 0x83) << 24;
    return shuffle_bytes(v, (vu)(lane_numbers() % 4) * 0x04040404 + picks);
}

/* The scales of groups 4 * index and the next three, as the signed bytes of a word. */
INLINE void set_scales(sink *s, int index, vu bytes) {
    set_scale_pair(s, 2 * index, (vu)((vi16)pick_bytes(bytes, -1, 0, -1, 1) >> 8));
    set_scale_pair(s, 2 * index + 1, (vu)((vi16)pick_bytes(bytes, -1, 2, -1, 3) >> 8));
}

INLINE void set_mins(sink *s, int index, vu bytes) {
    s->block[pairs_at(s->f) + 2 * index] = (vi)pick_bytes(bytes, 0, -1, 1, -1);
    s->block[pairs_at(s->f) + 2 * index + 1] = (vi)pick_bytes(bytes, 2, -1, 3, -1);
}

/* Blocks that share a cache line share its prefetch. */
INLINE void prefetch_small_blocks(const sink *s, size_t block) {
    if (s->f.bytes > 32 || block % 2) return;
    UNROLL
    for (size_t lane = 0; lane < LANES; lane++)
        prefetch(s->ahead + lane * s->stride);
}

/* Spreads the prefetches evenly through a larger block: a burst would stall on the miss queue. */
INLINE void prefetch_share(sink *s) {
    int lines = LANES * ((s->f.bytes + 63) / 64), units = s->f.block / 16;
    int from = lines * s->units_done / units, to = lines * ++s->units_done / units;
    UNROLL
    for (size_t i = (size_t)from; i < (size_t)to; i++)
        prefetch(s->ahead + i % LANES * s->stride + i / LANES * 64);
}

INLINE void multiply_word(const sink *s, dot_input *in, int word, vu w) {
    format f = s->f;
    int chain = HR_MIN(dot_chain(f.top), 4), i = word % 4;
    vi x = splat_word(record_values(f, in->record) + 4 * (size_t)word);
    in->part =
        i % chain ? dot_more(in->part, w, x, goes_signed(f)) : dot_start(w, x, goes_signed(f));
    if ((i + 1) % chain) return;
    in->sum = add_chain(f, in->sum, in->part, s->block, word);
    KEEP(in->sum);
}

/* The codes of values 16 * unit and the next 15, in any order of units. */
INLINE void put(sink *s, int unit, quad codes) {
    format f = s->f;
    UNROLL
    for (int i = 0, word = 4 * unit; i < 4; i++, word++) {
        vu w = goes_signed(f) ? codes.v[i] ^ 0x80808080 : codes.v[i];
        if (s->inputs == 0) s->block[codes_at(f) + word] = (vi)w;
        if (s->inputs >= 1) multiply_word(s, &s->first, word, w);
        if (s->inputs == 2) multiply_word(s, &s->second, word, w);
    }
    if (s->inputs && f.bytes > 32) prefetch_share(s);
}

/* ---- A panel times a few inputs ------------------------------------------------------------ */

enum { PANEL_ROWS = PANEL_TILES * LANES };

/* Prefetches the rows of the next panel side by side, `step` bytes of each at a time. */
typedef struct forerunner {
    const uint8_t *rows;
    size_t stride, step, wanted, done;
} forerunner;

INLINE void run_ahead(forerunner *f) {
    for (f->wanted += f->step; f->done < f->wanted; f->done += 64) {
        const uint8_t *line = f->rows + f->done;
        UNROLL
        for (int row = 0; row < PANEL_ROWS; row++, line += f->stride)
            prefetch(line);
    }
}

/* The panel holds, for each block in turn, that block of each of PANEL_TILES tiles. */
typedef struct panel_job {
    const vi *panel;
    size_t blocks;
    size_t offset; /* of the first block's record in each input */
    const uint8_t *const *inputs;
    size_t input_count;
    vf (*totals)[PANEL_TILES];
    forerunner ahead; /* takes a step with each block of each group of inputs */
} panel_job;

INLINE void multiply_chain(format f, int n, const vi *blocks, const uint8_t *const *records,
                           int first_word, int words, vi sums[][PANEL_TILES]) {
    vi parts[PANEL_INPUTS][PANEL_TILES];
    UNROLL
    for (int j = 0; j < words; j++) {
        vu w[PANEL_TILES];
        UNROLL
        for (int t = 0; t < PANEL_TILES; t++) {
            w[t] = (vu)blocks[t * block_vectors(f) + codes_at(f) + first_word + j];
            KEEP(w[t]);
        }
        UNROLL
        for (int i = 0; i < n; i++) {
            vi x = splat_word(record_values(f, records[i]) + 4 * (size_t)(first_word + j));
            UNROLL
            for (int t = 0; t < PANEL_TILES; t++) {
                parts[i][t] = j ? dot_more(parts[i][t], w[t], x, goes_signed(f))
                                : dot_start(w[t], x, goes_signed(f));
                KEEP(parts[i][t]);
            }
        }
    }
    UNROLL
    for (int k = 0; k < n * PANEL_TILES; k++) {
        int i = k / PANEL_TILES, t = k % PANEL_TILES;
        sums[i][t] = add_chain(f, sums[i][t], parts[i][t], &blocks[(size_t)t * block_vectors(f)],
                               first_word);
        KEEP(sums[i][t]);
    }
}

INLINE void multiply_inputs(format f, int n, panel_job *job, size_t first) {
    const int chain = HR_MIN(dot_chain(f.top), f.group == 16 ? 4 : 8);
    const vi *blocks = job->panel;
    const uint8_t *records[PANEL_INPUTS];
    vf(*totals)[PANEL_TILES] = job->totals + first;
    UNROLL
    for (int i = 0; i < n; i++)
        records[i] = job->inputs[first + (size_t)i] + job->offset;
    for (size_t left = job->blocks; left; left--) {
        run_ahead(&job->ahead);
        vi sums[PANEL_INPUTS][PANEL_TILES] = {{{0}}};
        ROLLED
        for (int word = 0; word < f.block / 4; word += 8) {
            UNROLL
            for (int j = 0; j < 8; j += chain)
                multiply_chain(f, n, blocks, records, word + j, chain, sums);
        }
        UNROLL
        for (int i = 0; i < n; i++) {
            UNROLL
            for (int t = 0; t < PANEL_TILES; t++)
                totals[i][t] = add_block(f, totals[i][t], sums[i][t],
                                         &blocks[(size_t)t * block_vectors(f)], records[i]);
            records[i] = record_values(f, records[i]) + f.block;
        }
        blocks += (size_t)PANEL_TILES * block_vectors(f);
    }
}

INLINE void multiply_panel(format f, panel_job *job) {
    size_t at = 0, count = job->input_count;
    for (; at + PANEL_INPUTS <= count && at + PANEL_INPUTS + 1 != count; at += PANEL_INPUTS)
        multiply_inputs(f, PANEL_INPUTS, job, at);
    for (; PANEL_INPUTS > 4 && at + 4 <= count; at += 4)
        multiply_inputs(f, HR_MIN(4, PANEL_INPUTS), job, at);
    for (; at + 2 <= count; at += 2)
        multiply_inputs(f, 2, job, at);
    if (at < count) multiply_inputs(f, 1, job, at);
}

/* ---- Making a type's kernel ---------------------------------------------------------------- */

typedef struct type_code {
    format f;
    vf (*dot)(const tile *first, size_t blocks, const uint8_t *record, vf total);
    void (*dot_pair)(const tile *first, size_t blocks, const uint8_t *a, const uint8_t *b,
                     vf totals[2]);
    void (*unpack)(const tile *first, vi *block);
    void (*multiply)(panel_job *job);
} type_code;

void ISA(integer_product)(const hr_kernels *kernels, const hr_product *job);

INLINE void install(hr_kernels *kernels, hr_type type, const type_code *code) {
    kernels->product[type] = ISA(integer_product);
    kernels->type_code[type] = code;
}

INLINE void next_block(format f, tile *t) {
    t->at += f.bytes;
    t->factors++;
}

INLINE sink dot_sink(format f, vi *head, const tile *t, size_t block, int inputs, const uint8_t *a,
                     const uint8_t *b) {
    sink s = {f, head, inputs, {.record = a}, {.record = b}, t->at + PREFETCH_LEAD, t->stride, 0};
    prefetch_small_blocks(&s, block);
    return s;
}

/* Defines the type_code `name` from an unpacker, unpack(sink *, const tile *), and a format. */
#define INTEGER_PRODUCT(name, unpack, ...)                                                         \
    static vf name##_dot(const tile *first, size_t blocks, const uint8_t *record, vf total) {      \
        const format f = {__VA_ARGS__};                                                            \
        for (tile t = *first; blocks--; next_block(f, &t)) {                                       \
            vi head[MOST_HEAD];                                                                    \
            sink s = dot_sink(f, head, &t, blocks, 1, record, NULL);                               \
            unpack(&s, &t);                                                                        \
            total = add_block(f, total, s.first.sum, head, record);                                \
            record = record_values(f, record) + f.block;                                           \
        }                                                                                          \
        return total;                                                                              \
    }                                                                                              \
    static void name##_dot_pair(const tile *first, size_t blocks, const uint8_t *a,                \
                                const uint8_t *b, vf totals[2]) {                                  \
        const format f = {__VA_ARGS__};                                                            \
        for (tile t = *first; blocks--; next_block(f, &t)) {                                       \
            vi head[MOST_HEAD];                                                                    \
            sink s = dot_sink(f, head, &t, blocks, 2, a, b);                                       \
            unpack(&s, &t);                                                                        \
            totals[0] = add_block(f, totals[0], s.first.sum, head, a);                             \
            totals[1] = add_block(f, totals[1], s.second.sum, head, b);                            \
            a = record_values(f, a) + f.block;                                                     \
            b = record_values(f, b) + f.block;                                                     \
        }                                                                                          \
    }                                                                                              \
    static void name##_unpack(const tile *first, vi *restrict block) {                             \
        tile t = *first;                                                                           \
        unpack(&(sink){{__VA_ARGS__}, block, .inputs = 0}, &t);                                    \
    }                                                                                              \
    static void name##_multiply(panel_job *job) {                                                  \
        multiply_panel((format){__VA_ARGS__}, job);                                                \
    }                                                                                              \
    static const type_code name = {                                                                \
        {__VA_ARGS__}, name##_dot, name##_dot_pair, name##_unpack, name##_multiply};

#endif
