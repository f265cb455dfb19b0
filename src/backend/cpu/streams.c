/* A residual of several streams: the hyper-connections that read and write it, and the n-gram
 * features that are added to it. */
#include <string.h>

#include "backend/cpu/cpu.h"

enum {
    TILE_ROWS = 2 * HR_PRODUCT_INPUTS, /* mixed at a time: what lies between stays in the cache */
    PIECE = 512,                       /* columns */
};

static void norm(const hr_cpu *cpu, float *out, const float *x, const hr_weight *weight,
                 size_t stream, size_t width, float epsilon) {
    cpu->kernels.scale(out, x, hr_inverse_rms(cpu, x, width, epsilon),
                       hr_floats(weight) + stream * width, width);
}

/* ---- Reading ------------------------------------------------------------------------------- */

typedef struct mix_job {
    const hr_cpu *cpu;
    const hr_hyper *op;
    uint32_t first, count; /* row of the tile; streams */
    hr_buffer normed, low, gates;
} mix_job;

static void norm_stream(const void *argument, uint32_t task) {
    const mix_job *job = argument;
    size_t row = task / job->count, stream = task % job->count, width = job->op->out.width;
    norm(job->cpu, hr_row(job->normed, row) + stream * width,
         hr_row(job->op->streams, job->first + row) + stream * width, job->op->norm, stream, width,
         job->op->epsilon);
}

static void average(const void *argument, uint32_t task) {
    const mix_job *job = argument;
    const hr_kernels *kernels = &job->cpu->kernels;
    size_t width = job->op->out.width, pieces = hr_div_up(width, PIECE);
    size_t row = task / pieces, at = task % pieces * PIECE, n = HR_MIN(width - at, PIECE);
    float *out = hr_row(job->op->out, job->first + row) + at;
    memset(out, 0, n * sizeof *out);
    for (size_t stream = 0; stream < job->count; stream++, at += width) {
        _Alignas(64) float gated[PIECE];
        kernels->sigmoid_gate(gated, hr_row(job->gates, row) + at, hr_row(job->normed, row) + at,
                              n);
        kernels->mix(out, 1, gated, 1 / (float)job->count, n);
    }
}

static void mix_tile(hr_pass *pass, const hr_hyper *op, uint32_t first, uint32_t rows) {
    mix_job job = {hr_cpu_of(pass),
                   op,
                   first,
                   op->streams.width / op->out.width,
                   hr_pass_buffer(pass, rows, op->streams.width),
                   hr_pass_buffer(pass, rows, op->down->matrix.layout.rows),
                   hr_pass_buffer(pass, rows, op->streams.width)};
    float share = 1 / (float)job.count;
    hr_projection down[] = {{op->down, job.low, share, false},
                            {op->inject, hr_buffer_rows(op->shares, first, rows), share, false}};
    if (hr_pass_live(pass))
        hr_cpu_rows(job.cpu, rows * job.count, op->out.width, norm_stream, &job);
    hr_cpu_project(pass, &(hr_input){.rows = job.normed}, down, op->inject ? 2 : 1);
    hr_cpu_project(pass, &(hr_input){.rows = job.low, .gate = &job.low, .activation = HR_SIGMOID},
                   &(hr_projection){op->up, job.gates, 1, false}, 1);
    if (hr_pass_live(pass))
        hr_cpu_rows(job.cpu, rows * (uint32_t)hr_div_up(op->out.width, PIECE),
                    (size_t)2 * PIECE * job.count, average, &job);
}

void hr_cpu_mix_streams(hr_pass *pass, const hr_hyper *op) {
    size_t mark = pass->used;
    for (uint32_t first = 0; first < op->out.rows; first += TILE_ROWS, pass->used = mark)
        mix_tile(pass, op, first, HR_MIN(op->out.rows - first, TILE_ROWS));
}

/* ---- Writing ------------------------------------------------------------------------------- */

typedef struct spread_job {
    const hr_cpu *cpu;
    hr_buffer rows, streams;
    const hr_buffer *shares;
} spread_job;

static void spread_row(const void *argument, uint32_t row) {
    const spread_job *job = argument;
    size_t width = job->rows.width;
    for (size_t stream = 0; stream * width < job->streams.width; stream++) {
        float *to = hr_row(job->streams, row) + stream * width;
        if (job->shares)
            job->cpu->kernels.mix(to, 1, hr_row(job->rows, row),
                                  2 * hr_sigmoid(hr_row(*job->shares, row)[stream]), width);
        else
            memcpy(to, hr_row(job->rows, row), width * sizeof *to);
    }
}

void hr_cpu_spread(hr_pass *pass, hr_buffer rows, const hr_buffer *shares, hr_buffer streams) {
    if (!hr_pass_live(pass)) return;
    hr_cpu_rows(hr_cpu_of(pass), rows.rows, streams.width, spread_row,
                &(spread_job){hr_cpu_of(pass), rows, streams, shares});
}

/* ---- N-gram features ----------------------------------------------------------------------- */

/* The ids of the table's rows for the batch's first `rows` rows, in scratch. */
static const uint32_t *hash_batch(hr_pass *pass, const hr_ngram_shape *shape, uint32_t rows) {
    size_t mark = pass->used;
    uint32_t *ids = hr_pass_take(pass, sizeof *ids * rows * shape->heads, sizeof *ids);
    pass->used = mark;
    if (!hr_pass_live(pass)) return NULL;
    for (const hr_run *run = pass->batch.runs; run < pass->batch.runs + pass->batch.run_count;
         run++)
        for (uint32_t i = 0; i < run->rows && run->first_row + i < rows; i++)
            hr_ngram_rows(shape, run->sequence, run->position + i,
                          ids + (size_t)(run->first_row + i) * shape->heads);
    return ids;
}

void hr_cpu_request_ngrams(hr_pass *pass, const hr_ngram_shape *shape) {
    uint32_t rows = HR_MIN(pass->batch.rows, HR_LEAST_BATCH);
    const uint32_t *ids = hash_batch(pass, shape, rows);
    if (ids) hr_row_cache_request(hr_cpu_of(pass)->store->ngrams, ids, (size_t)rows * shape->heads);
}

void hr_cpu_read_ngrams(hr_pass *pass, const hr_ngram_shape *shape, hr_buffer out) {
    const uint32_t *ids = hash_batch(pass, shape, out.rows);
    if (ids)
        hr_row_cache_read(hr_cpu_of(pass)->store->ngrams, ids, (size_t)out.rows * shape->heads,
                          hr_row(out, 0), &pass->error);
}

typedef struct feature_job {
    const hr_cpu *cpu;
    const hr_ngram_features *op;
    const hr_run *run;
    uint32_t count; /* streams */
} feature_job;

static float signed_root(float x) {
    return x == 0 || isnan(x) ? x : copysignf(sqrtf(fmaxf(fabsf(x), 1e-6F)), x);
}

/* Adds the gated value to a stream, and leaves its norm in the key's place. */
static void gate_value(const void *argument, uint32_t task) {
    const feature_job *job = argument;
    const hr_ngram_features *op = job->op;
    const hr_kernels *kernels = &job->cpu->kernels;
    size_t row = task / job->count, stream = task % job->count, width = op->value.width;
    float *key = hr_row(op->key, row) + stream * width,
          *x = hr_row(op->streams, row) + stream * width;
    norm(job->cpu, key, key, op->key_norm, stream, width, op->epsilon);
    kernels->scale(key, key, hr_inverse_rms(job->cpu, x, width, op->epsilon),
                   hr_floats(op->query_norm) + stream * width, width);
    float gate = hr_sigmoid(signed_root(kernels->dot(key, x, width) / sqrtf((float)width)));
    kernels->scale(key, hr_row(op->value, row), gate, NULL, width);
    kernels->mix(x, 1, key, 1, width);
    norm(job->cpu, key, key, op->conv_norm, stream, width, op->epsilon);
}

static float *ring_row(const feature_job *job, size_t position) {
    return (float *)(job->run->state->recurrent + job->cpu->ngram_offset) +
           position % hr_ngram_ring_rows(job->op->shape) * job->op->key.width;
}

static void convolve_piece(const void *argument, uint32_t task) {
    static const float zeros[PIECE];
    const feature_job *job = argument;
    const hr_ngram_features *op = job->op;
    const hr_run *run = job->run;
    size_t width = op->key.width, pieces = hr_div_up(width, PIECE), taps = op->shape->conv;
    size_t row = task / pieces, at = task % pieces * PIECE, n = HR_MIN(width - at, PIECE);
    const float *inputs[HR_MAX_CONV];
    for (size_t j = 0; j < taps; j++) {
        size_t back = (taps - 1 - j) * op->shape->order;
        if (back <= row)
            inputs[j] = hr_row(op->key, run->first_row + row - back) + at;
        else
            inputs[j] =
                back > run->position + row ? zeros : ring_row(job, run->position + row - back) + at;
    }
    _Alignas(64) float out[PIECE];
    job->cpu->kernels.convolve(out, inputs, hr_floats(op->conv) + at, width, taps, n);
    job->cpu->kernels.mix(hr_row(op->streams, run->first_row + row) + at, 1, out, 1, n);
}

void hr_cpu_add_ngrams(hr_pass *pass, const hr_ngram_features *op) {
    if (!hr_pass_live(pass)) return;
    feature_job job = {hr_cpu_of(pass), op, pass->batch.runs, op->key.width / op->value.width};
    uint32_t pieces = (uint32_t)hr_div_up(op->key.width, PIECE);
    hr_cpu_rows(job.cpu, op->key.rows * job.count, (size_t)4 * op->value.width, gate_value, &job);
    for (; job.run < pass->batch.runs + pass->batch.run_count; job.run++) {
        size_t rows = job.run->rows;
        hr_cpu_rows(job.cpu, job.run->rows * pieces, (size_t)4 * PIECE, convolve_piece, &job);
        for (size_t row = rows - HR_MIN(rows, hr_ngram_ring_rows(op->shape)); row < rows; row++)
            memcpy(ring_row(&job, job.run->position + row),
                   hr_row(op->key, job.run->first_row + row), op->key.width * sizeof(float));
    }
}
