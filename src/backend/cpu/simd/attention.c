/* Attention over one page. Scores and weighted values are the same small product: a few rows of
 * floats times a strip, summed down the strip in order. */
#include "backend/cpu/simd/codes.h"

typedef struct strip_job {
    const float *const *rows;
    size_t row_count, depth;
    const uint8_t *strip;
    float *out;
    size_t out_stride;
    const uint8_t *ahead;
    size_t ahead_step;
} strip_job;

INLINE void sweep(bool halves, int n, strip_job *job, size_t first_row, size_t column) {
    vf sums[STRIP_QUERIES][STRIP_VECTORS] = {{{0}}};
    const uint8_t *line = job->strip + column * item_bytes(halves), *ahead = job->ahead;
    const float *const *rows = job->rows + first_row;
    size_t ahead_step = job->ahead_step, depth = job->depth;
    for (size_t k = 0; k < depth; k++, line += HR_STRIP * item_bytes(halves), ahead += ahead_step) {
        vf b[STRIP_VECTORS];
        prefetch(ahead);
        UNROLL
        for (size_t v = 0; v < STRIP_VECTORS; v++)
            b[v] = halves ? load_f16(line + v * LANES * sizeof(uint16_t))
                          : load(line + v * sizeof(vf));
        UNROLL
        for (int i = 0; i < n; i++) {
            UNROLL
            for (int v = 0; v < STRIP_VECTORS; v++)
                sums[i][v] = v_fma(splat(rows[i][k]), b[v], sums[i][v]);
        }
    }
    job->ahead = ahead;
    UNROLL
    for (size_t k = 0; k < (size_t)n * STRIP_VECTORS; k++) {
        size_t i = k / STRIP_VECTORS, v = k % STRIP_VECTORS;
        store(job->out + (first_row + i) * job->out_stride + column + v * LANES, sums[i][v]);
    }
}

/* The most rows at a time, but never a last sweep of two where two of four would do. */
INLINE size_t next_rows(size_t left) {
    if (left >= STRIP_QUERIES && left != STRIP_QUERIES + 2) return STRIP_QUERIES;
    return left >= 4 ? 4 : left >= 2 ? 2 : 1;
}

INLINE void multiply_strip(bool halves, strip_job *job) {
    for (size_t column = 0; column < HR_STRIP; column += SWEEP_COLUMNS)
        for (size_t row = 0, n; row < job->row_count; row += n) {
            n = next_rows(job->row_count - row);
            if (n == STRIP_QUERIES)
                sweep(halves, STRIP_QUERIES, job, row, column);
            else if (n == 4)
                sweep(halves, 4, job, row, column);
            else if (n == 2)
                sweep(halves, 2, job, row, column);
            else
                sweep(halves, 1, job, row, column);
        }
}

/* Multiplies by `count` strips of `height` rows. Each sweep prefetches its share of the next. */
static void multiply_strips(bool halves, strip_job job, size_t count, size_t height) {
    size_t line_bytes = HR_STRIP * item_bytes(halves), sweeps = 0;
    for (size_t left = job.row_count; left; left -= next_rows(left))
        sweeps += HR_STRIP / SWEEP_COLUMNS;
    job.ahead_step = hr_div_up(line_bytes, HR_MAX(sweeps, 1));
    for (; count--; job.strip += height * line_bytes, job.out += HR_STRIP) {
        job.ahead = job.strip + height * line_bytes;
        if (halves)
            multiply_strip(true, &job);
        else
            multiply_strip(false, &job);
    }
}

/* A page from `start` on: the strips before, which no query sees, would only add zeros. */
typedef struct page_work {
    const hr_page_job *job;
    size_t start, depth;
    _Alignas(64) float scores[HR_PAGE_QUERIES][SCORE_STRIDE];

} page_work;

static size_t first_seen(const page_work *w, size_t query) {
    return w->job->expired ? w->job->expired[query] - w->start : 0;
}

/* Multiplies what a query sees by the positions' scales. The others may hold anything. */
static void apply_scales(page_work *w, size_t query, const void *coded) {
    const float *scales = (const float *)coded + w->start;
    float *x = w->scores[query];
    size_t p = first_seen(w, query), end = w->job->visible[query] - w->start;
    for (; p + LANES <= end; p += LANES)
        store(x + p, load(x + p) * load(scales + p));
    for (; p < end; p++)
        x[p] *= scales[p]; /* NOLINT(clang-analyzer-core.uninitialized.Assign): end <= depth */
}

static const uint32_t *codes_at(hr_kv_type type, const void *coded, size_t rows, size_t row,
                                size_t column) {
    return (const uint32_t *)((const uint8_t *)coded + HR_SCALES_BYTES) +
           hr_group_index(hr_kv_infos[type].bits, rows, row, column);
}

static void score(page_work *w) {
    const hr_page_job *job = w->job;
    hr_kv_type type = job->types.keys;
    size_t count = job->query_count, size = job->head_size, strips = hr_div_up(w->depth, HR_STRIP);
    if (!hr_kv_is_coded(type)) {
        const uint8_t *first =
            (const uint8_t *)job->keys + w->start * size * item_bytes(type == HR_KV_F16);
        strip_job keys = {job->queries, count, size, first, w->scores[0], SCORE_STRIDE, NULL, 0};
        multiply_strips(type == HR_KV_F16, keys, strips, size);
        return;
    }

    const uint32_t *first = codes_at(type, job->keys, size, 0, w->start);
    multiply_codes(
        (code_job){type, job->queries, count, size, first, w->scores[0], SCORE_STRIDE, NULL},
        strips, size);
    for (size_t i = 0; i < count; i++)
        apply_scales(w, i, job->keys);
}

static void add_values(page_work *w) {
    const hr_page_job *job = w->job;
    hr_kv_type type = job->types.values;
    size_t count = job->query_count, strips = hr_div_up(job->head_size, HR_STRIP);
    size_t stride = hr_partial_bytes(job->head_size) / sizeof(float);
    float *out = ((hr_partial *)job->partials)->values;
    const float *weights[HR_PAGE_QUERIES];
    for (size_t i = 0; i < count; i++)
        weights[i] = w->scores[i];
    if (!hr_kv_is_coded(type)) {
        const uint8_t *first =
            (const uint8_t *)job->values + w->start * HR_STRIP * item_bytes(type == HR_KV_F16);
        multiply_strips(type == HR_KV_F16,
                        (strip_job){weights, count, w->depth, first, out, stride, NULL, 0}, strips,
                        HR_PAGE);
        return;
    }

    for (size_t i = 0; i < count; i++)
        apply_scales(w, i, job->values);
    const uint32_t *first = codes_at(type, job->values, HR_PAGE, w->start, 0);
    multiply_codes((code_job){type, weights, count, w->depth, first, out, stride, NULL}, strips,
                   HR_PAGE);
}

static void attend_page(const hr_page_job *job) {
    page_work w;
    w.job = job;
    w.start = job->expired ? job->expired[0] / HR_STRIP * HR_STRIP : 0;
    w.depth = job->visible[job->query_count - 1] - w.start;
    score(&w);
    for (size_t i = 0; i < job->query_count; i++)
        softmax(w.scores[i], first_seen(&w, i), job->visible[i] - w.start, w.depth,
                (hr_partial *)(job->partials + i * hr_partial_bytes(job->head_size)));
    add_values(&w);
}

void ISA(attention)(hr_kernels *kernels) {
    kernels->attend_page = attend_page;
}
