/* Sparse attention: scoring the index's blocks, and attending to rows that lie anywhere.
 *
 * Register tiles are always full. Past the end the last key or query repeats, and gives its own
 * result a second time. */
#include "backend/cpu/simd/softmax.h"

enum {
    LINE = 64,
    ROWS_AHEAD = 2 * FLOAT_ROWS,
    INDEX_HEADS = 4,
    VALUE_QUERIES = FLOAT_ROWS * FLOAT_INPUTS / STRIP_VECTORS,
};

INLINE vf load_items(bool halves, const void *items, size_t at) {
    return halves ? load_f16((const uint16_t *)items + at) : load((const float *)items + at);
}

/* ---- The index ----------------------------------------------------------------------------- */

/* Adds what some heads give for the blocks from `block` on. */
INLINE void add_heads(bool halves, const hr_index_job *job, size_t head, size_t block, vf *totals) {
    const size_t size = job->head_size;
    const float *queries[INDEX_HEADS];
    vf sums[INDEX_HEADS][STRIP_VECTORS] = {{{0}}};
    UNROLL
    for (size_t h = 0; h < INDEX_HEADS; h++)
        queries[h] = job->queries + HR_MIN(head + h, job->heads - 1) * size;
    const uint8_t *line =
        (const uint8_t *)job->keys + hr_strip_index(size, 0, block) * item_bytes(halves);
    const uint8_t *ahead = (const uint8_t *)job->next_keys + block * size * item_bytes(halves);
    for (size_t d = 0; d < size; d++, line += HR_STRIP * item_bytes(halves)) {
        prefetch(ahead + d * SWEEP_COLUMNS * item_bytes(halves));

        UNROLL
        for (size_t v = 0; v < STRIP_VECTORS; v++) {
            vf keys = load_items(halves, line, v * LANES);
            UNROLL
            for (size_t h = 0; h < INDEX_HEADS; h++)
                sums[h][v] = v_fma(splat(queries[h][d]), keys, sums[h][v]);
        }
    }
    UNROLL
    for (size_t h = 0; h < INDEX_HEADS; h++) {
        UNROLL
        for (size_t v = 0; v < STRIP_VECTORS; v++)
            if (head + h < job->heads) totals[v] += choose(sums[h][v] < 0, splat(0), sums[h][v]);
    }
}

static void score_blocks(const hr_index_job *job) {
    for (size_t block = 0; block < job->blocks; block += SWEEP_COLUMNS) {
        vf totals[STRIP_VECTORS] = {{0}};
        for (size_t head = 0; head < job->heads; head += INDEX_HEADS)
            if (job->halves)
                add_heads(true, job, head, block, totals);
            else
                add_heads(false, job, head, block, totals);
        memcpy(job->scores + block, totals, sizeof totals);
    }
}

/* ---- Attention ----------------------------------------------------------------------------- */

typedef float score_rows[HR_GATHER_QUERIES][SCORE_STRIDE];

INLINE void score_tile(bool halves, const hr_gather_job *job, size_t row, size_t query,
                       score_rows scores) {
    const uint8_t *keys[FLOAT_ROWS];
    const float *queries[FLOAT_INPUTS];
    vf sums[FLOAT_INPUTS][FLOAT_ROWS] = {{{0}}};
    UNROLL
    for (size_t r = 0; r < FLOAT_ROWS; r++)
        keys[r] = job->rows[HR_MIN(row + r, job->count - 1)];
    UNROLL
    for (size_t i = 0; i < FLOAT_INPUTS; i++)
        queries[i] = job->queries + HR_MIN(query + i, job->query_count - 1) * job->width;
    for (size_t at = 0; at < job->width; at += LANES) {
        vf q[FLOAT_INPUTS];
        UNROLL
        for (size_t i = 0; i < FLOAT_INPUTS; i++) {
            q[i] = load(queries[i] + at);
            KEEP(q[i]);
        }
        UNROLL
        for (size_t r = 0; r < FLOAT_ROWS; r++) {
            vf key = load_items(halves, keys[r], at);
            UNROLL
            for (size_t i = 0; i < FLOAT_INPUTS; i++)
                sums[i][r] = v_fma(key, q[i], sums[i][r]);
        }
    }
    UNROLL
    for (size_t i = 0; i < FLOAT_INPUTS; i++) {
        UNROLL
        for (size_t r = 0; r < FLOAT_ROWS; r++)
            scores[HR_MIN(query + i, job->query_count - 1)][row + r] = v_sum(sums[i][r]);
    }
}

INLINE hr_partial *partial_of(const hr_gather_job *job, size_t query) {
    return (hr_partial *)(job->partials + query * hr_partial_bytes(job->width));
}

INLINE void value_tile(bool halves, const hr_gather_job *job, size_t column, size_t query,
                       score_rows weights) {
    vf sums[VALUE_QUERIES][STRIP_VECTORS] = {{{0}}};
    for (size_t row = 0; row < job->count; row++) {
        vf value[STRIP_VECTORS];
        UNROLL
        for (size_t v = 0; v < STRIP_VECTORS; v++)
            value[v] = load_items(halves, job->rows[row], job->width + column + v * LANES);
        UNROLL
        for (size_t i = 0; i < VALUE_QUERIES; i++) {
            UNROLL
            for (size_t v = 0; v < STRIP_VECTORS; v++)
                sums[i][v] = v_fma(splat(weights[query + i][row]), value[v], sums[i][v]);
        }
    }
    UNROLL
    for (size_t k = 0; k < (size_t)VALUE_QUERIES * STRIP_VECTORS; k++) {
        size_t i = k / STRIP_VECTORS, v = k % STRIP_VECTORS;
        if (query + i < job->query_count)
            store(partial_of(job, query + i)->values + column + v * LANES, sums[i][v]);
    }
}

INLINE void attend(bool halves, const hr_gather_job *job) {
    _Static_assert(HR_GATHER_QUERIES % VALUE_QUERIES == 0, "tiles stay inside the scores");
    _Alignas(64) score_rows scores;
    /* Before each sweep, its share of a later tile's keys and values is prefetched. */
    size_t share = hr_div_up(FLOAT_ROWS, hr_div_up(job->query_count, FLOAT_INPUTS)), ahead = 0;
    for (size_t row = 0; row < job->count; row += FLOAT_ROWS)
        for (size_t query = 0; query < job->query_count; query += FLOAT_INPUTS) {
            size_t end = row + ROWS_AHEAD + (query / FLOAT_INPUTS + 1) * share;
            for (; ahead < HR_MIN(end, job->count); ahead++)
                for (size_t at = 0; at < 2 * job->width * item_bytes(halves); at += LINE)
                    prefetch(job->rows[ahead] + at);
            score_tile(halves, job, row, query, scores);
        }
    for (size_t query = 0; query < hr_round_up(job->query_count, VALUE_QUERIES); query++)
        if (query < job->query_count)
            softmax(scores[query], 0, job->count, job->count, partial_of(job, query));
        else
            memset(scores[query], 0, job->count * sizeof(float));
    for (size_t column = 0; column < job->width; column += SWEEP_COLUMNS)
        for (size_t query = 0; query < job->query_count; query += VALUE_QUERIES)
            value_tile(halves, job, column, query, scores);
}

static void attend_rows(const hr_gather_job *job) {
    if (job->halves)
        attend(true, job);
    else
        attend(false, job);
}

void ISA(sparse)(hr_kernels *kernels) {
    kernels->score_blocks = score_blocks;
    kernels->attend_rows = attend_rows;
}
