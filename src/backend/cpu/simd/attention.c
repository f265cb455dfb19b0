/* Attention over one page. Scores and weighted values are the same small product: a few rows of
 * floats times a strip, summed down the strip in order. */
#include "backend/cpu/simd/softmax.h"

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

static void attend_page(const hr_page_job *job) {
    _Alignas(64) float scores[HR_PAGE_QUERIES][SCORE_STRIDE];
    const float *weights[HR_PAGE_QUERIES];
    size_t count = job->query_count, size = job->head_size, item = item_bytes(job->halves);
    size_t partial_bytes = hr_partial_bytes(size);
    /* Strips that no query sees would only add zeros. */
    size_t start = job->expired ? job->expired[0] / HR_STRIP * HR_STRIP : 0;
    size_t depth = job->visible[count - 1] - start;
    const uint8_t *first_key = (const uint8_t *)job->keys + start * size * item;
    const uint8_t *first_value = (const uint8_t *)job->values + start * HR_STRIP * item;

    strip_job keys = {job->queries, count, size, first_key, scores[0], SCORE_STRIDE, NULL, 0};
    multiply_strips(job->halves, keys, hr_div_up(depth, HR_STRIP), size);
    for (size_t i = 0; i < count; i++) {
        softmax(scores[i], job->expired ? job->expired[i] - start : 0, job->visible[i] - start,
                depth, (hr_partial *)(job->partials + i * partial_bytes));
        weights[i] = scores[i];
    }
    float *out = ((hr_partial *)job->partials)->values;
    strip_job values = {weights, count, depth, first_value, out, partial_bytes / sizeof(float),
                        NULL,    0};
    multiply_strips(job->halves, values, hr_div_up(size, HR_STRIP), HR_PAGE);
}

void ISA(attention)(hr_kernels *kernels) {
    kernels->attend_page = attend_page;
}
