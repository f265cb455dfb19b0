/* The gated delta net. One task takes a key head, with its value heads, through all of a run: the
 * convolution, the recurrence and the gated norm, with no barrier between them.
 *
 * The matrices cannot step back, so tentative rows leave them alone and go into a journal. The next
 * run replays those that it starts after, while the matrices are in the cache anyway.
 *
 * A layer's state is each value head's matrix; the journal, whose entries are rows of qkv, alpha
 * and beta: the conv - 1 that the matrices saw last, then the tentative ones; and for each key head
 * the position that its matrices stand at.
 */
#include <string.h>

#include "backend/cpu/cpu.h"

enum { STEP_TOKENS = 16 };
_Static_assert((int)HR_MAX_DRAFT <= (int)STEP_TOKENS, "a draft lies within one step");
_Static_assert((int)HR_MAX_HEAD_SIZE <= (int)HR_MAX_STRIP_ROWS, "the kernel can copy a strip");
#define UNIT_EPSILON 1e-6F

typedef struct layer_job {
    const hr_cpu *cpu;
    const hr_delta *op;
    const hr_run *runs;
} layer_job;

typedef struct head_job {
    const hr_cpu *cpu;
    const hr_delta *op;
    const hr_run *run;
    float *matrices, *journal;
    size_t replayed; /* rows count from the first of these, and go on with the run's */
} head_job;

static size_t matrix_floats(const hr_delta_shape *shape) {
    return shape->key_size * hr_round_up(shape->value_size, HR_STRIP);
}

static size_t channels(const hr_delta_shape *shape) {
    return (size_t)2 * shape->key_heads * shape->key_size +
           (size_t)shape->value_heads * shape->value_size;
}

static size_t entry_floats(const hr_delta_shape *shape) {
    return channels(shape) + (size_t)2 * shape->value_heads;
}

static size_t journal_floats(const hr_cpu *cpu, const hr_delta_shape *shape) {
    return (shape->conv - 1 + cpu->draft) * entry_floats(shape);
}

size_t hr_cpu_recurrent_bytes(const hr_cpu *cpu, const hr_delta_shape *shape) {
    size_t floats = shape->value_heads * matrix_floats(shape) + journal_floats(cpu, shape);
    return hr_round_up(floats * sizeof(float) + shape->key_heads * sizeof(uint32_t), 64);
}

typedef struct entry {
    float *qkv, *alpha, *beta;
} entry;

static entry journal_entry(const head_job *job, size_t index) {
    const hr_delta_shape *shape = job->op->shape;
    float *qkv = job->journal + index * entry_floats(shape), *alpha = qkv + channels(shape);
    return (entry){qkv, alpha, alpha + shape->value_heads};
}

/* Counted from the journal's oldest, so that row r is entry r + conv - 1. */
static entry entry_at(const head_job *job, size_t index) {
    const hr_delta *op = job->op;
    size_t journalled = op->shape->conv - 1 + job->replayed;
    if (index < journalled) return journal_entry(job, index);
    size_t row = job->run->first_row + index - journalled;
    return (entry){hr_row(op->qkv, row), hr_row(op->alpha, row), hr_row(op->beta, row)};
}

static void convolve(const head_job *job, size_t row, size_t channel, size_t n, float *out) {
    const float *taps[HR_MAX_CONV];
    for (size_t j = 0; j < job->op->shape->conv; j++)
        taps[j] = entry_at(job, row + j).qkv + channel;
    job->cpu->kernels.convolve(out, taps, hr_floats(job->op->conv) + channel, job->op->qkv.width,
                               job->op->shape->conv, n);
}

static void set_length(const hr_cpu *cpu, float *x, size_t n, float length) {
    cpu->kernels.scale(x, x, length / sqrtf(hr_sum_of_squares(cpu, x, n) + UNIT_EPSILON), NULL, n);
}

static float softplus(float x) {
    return x > 20 ? x : log1pf(expf(x));
}

static size_t value_head(const hr_delta_shape *shape, size_t key_head, size_t index) {
    return shape->tiled_heads ? index * shape->key_heads + key_head
                              : key_head * (shape->value_heads / shape->key_heads) + index;
}

static size_t value_channel(const hr_delta_shape *shape, size_t head) {
    return (size_t)2 * shape->key_heads * shape->key_size + head * shape->value_size;
}

static void step_value_head(const head_job *job, size_t head, size_t row, size_t tokens,
                            size_t tentative, const float *q, const float *k) {
    const hr_delta *op = job->op;
    const hr_kernels *kernels = &job->cpu->kernels;
    size_t size = op->shape->value_size, width = hr_round_up(size, HR_STRIP);

    _Alignas(64) float v[STEP_TOKENS * HR_MAX_HEAD_SIZE];
    float decay[STEP_TOKENS], beta[STEP_TOKENS];
    for (size_t t = 0; t < tokens; t++) {
        convolve(job, row + t, value_channel(op->shape, head), size, v + t * width);
        memset(v + t * width + size, 0, (width - size) * sizeof(float));
        entry e = entry_at(job, row + t + op->shape->conv - 1);
        float alpha = e.alpha[head] + hr_floats(op->decay_bias)[head];
        decay[t] = expf(hr_floats(op->decay)[head] * softplus(alpha));
        beta[t] = hr_sigmoid(e.beta[head]);
    }
    kernels->delta_steps(&(hr_delta_job){job->matrices + head * matrix_floats(op->shape),
                                         op->shape->key_size, size, tokens, q, k, v, decay, beta,
                                         tentative});
    for (size_t t = 0; t < tokens; t++) {
        if (row + t < job->replayed) continue;
        size_t batch_row = job->run->first_row + row + t - job->replayed;
        float *o = v + t * width;
        kernels->scale(o, o, hr_inverse_rms(job->cpu, o, size, op->epsilon), hr_floats(op->norm),
                       size);
        (op->shape->sigmoid_gate ? kernels->sigmoid_gate : kernels->silu_gate)(
            hr_row(op->out, batch_row) + head * size, hr_row(op->z, batch_row) + head * size, o,
            size);
    }
}

static size_t value_heads_a_key(const hr_delta_shape *shape) {
    return shape->value_heads / shape->key_heads;
}

static void step_key_head(const head_job *job, size_t head, size_t row, size_t tokens,
                          size_t tentative) {
    const hr_delta_shape *shape = job->op->shape;
    size_t size = shape->key_size;
    _Alignas(64) float q[STEP_TOKENS * HR_MAX_HEAD_SIZE], k[STEP_TOKENS * HR_MAX_HEAD_SIZE];
    for (size_t t = 0; t < tokens; t++) {
        convolve(job, row + t, head * size, size, q + t * size);
        convolve(job, row + t, (shape->key_heads + head) * size, size, k + t * size);
        set_length(job->cpu, q + t * size, size, 1 / sqrtf((float)size));
        set_length(job->cpu, k + t * size, size, 1);
    }
    for (size_t i = 0; i < value_heads_a_key(shape); i++)
        step_value_head(job, value_head(shape, head, i), row, tokens, tentative, q, k);
}

static void copy_key_head(const hr_delta_shape *shape, size_t head, entry to, entry from) {
    for (size_t at = head * shape->key_size, i = 0; i < 2;
         i++, at += (size_t)shape->key_heads * shape->key_size)
        memcpy(to.qkv + at, from.qkv + at, shape->key_size * sizeof(float));
    for (size_t i = 0; i < value_heads_a_key(shape); i++) {
        size_t h = value_head(shape, head, i), at = value_channel(shape, h);
        memcpy(to.qkv + at, from.qkv + at, shape->value_size * sizeof(float));
        to.alpha[h] = from.alpha[h];
        to.beta[h] = from.beta[h];
    }
}

static void key_head_task(const void *argument, uint32_t task) {
    const layer_job *layer = argument;
    const hr_delta_shape *shape = layer->op->shape;
    const hr_run *run = &layer->runs[task / shape->key_heads];
    size_t head = task % shape->key_heads;
    head_job job = {.cpu = layer->cpu, .op = layer->op, .run = run};
    job.matrices = (float *)(run->state->recurrent + job.cpu->backend.state.offset[job.op->layer]);
    job.journal = job.matrices + shape->value_heads * matrix_floats(shape);
    uint32_t *position = (uint32_t *)(job.journal + journal_floats(job.cpu, shape)) + head;
    job.replayed = HR_MIN(run->position - *position, job.cpu->draft); /* a saved state may lie */

    size_t rows = job.replayed + run->rows, firm = rows - run->tentative;
    for (size_t row = 0, tokens; row < rows; row += tokens) {
        tokens = (rows - row - 1) % STEP_TOKENS + 1; /* the last step is the full one */
        step_key_head(&job, head, row, tokens, row + tokens == rows ? run->tentative : 0);
    }
    for (size_t i = 0; i < shape->conv - 1 + run->tentative; i++)
        copy_key_head(shape, head, journal_entry(&job, i), entry_at(&job, firm + i));
    *position = run->position + run->rows - run->tentative;
}

void hr_cpu_delta(hr_pass *pass, const hr_delta *op) {
    if (!hr_pass_live(pass)) return;
    const hr_cpu *cpu = hr_cpu_of(pass);
    hr_pool_run(cpu->pool, pass->batch.run_count * op->shape->key_heads, key_head_task,
                &(layer_job){cpu, op, pass->batch.runs});
}
