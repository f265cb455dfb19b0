/* The gated delta net. One task takes a key head, with its value heads, through all of a run: the
 * convolution, the recurrence and the gated norm, with no barrier between them.
 *
 * A layer's state is each value head's matrix, then the last conv - 1 rows of qkv, oldest first.
 */
#include <string.h>

#include "backend/cpu/cpu.h"

enum { STEP_TOKENS = 16 };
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
    float *matrices, *history;
} head_job;

static size_t matrix_floats(const hr_delta_shape *shape) {
    return shape->key_size * hr_round_up(shape->value_size, HR_STRIP);
}

static size_t channels(const hr_delta_shape *shape) {
    return (size_t)2 * shape->key_heads * shape->key_size +
           (size_t)shape->value_heads * shape->value_size;
}

size_t hr_cpu_recurrent_bytes(const hr_delta_shape *shape) {
    size_t floats = shape->value_heads * matrix_floats(shape) + (shape->conv - 1) * channels(shape);
    return hr_round_up(floats * sizeof(float), 64);
}

/* Rows of qkv, counted from the oldest in the history. */
static float *past_row(const head_job *job, size_t index) {
    size_t kept = job->op->shape->conv - 1;
    if (index < kept) return job->history + index * job->op->qkv.width;
    return hr_row(job->op->qkv, job->run->first_row + index - kept);
}

static void convolve(const head_job *job, size_t row, size_t channel, size_t n, float *out) {
    const float *taps[HR_MAX_CONV];
    for (size_t j = 0; j < job->op->shape->conv; j++)
        taps[j] = past_row(job, row + j) + channel;
    job->cpu->kernels.convolve(out, taps, hr_floats(job->op->conv) + channel, job->op->qkv.width,
                               job->op->shape->conv, n);
}

static void remember(const head_job *job, size_t channel, size_t n) {
    for (size_t j = 0; j + 1 < job->op->shape->conv; j++)
        memcpy(past_row(job, j) + channel, past_row(job, job->run->rows + j) + channel,
               n * sizeof(float));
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
                            const float *q, const float *k) {
    const hr_delta *op = job->op;
    const hr_kernels *kernels = &job->cpu->kernels;
    size_t size = op->shape->value_size, width = hr_round_up(size, HR_STRIP);
    size_t batch_row = job->run->first_row + row;
    _Alignas(64) float v[STEP_TOKENS * HR_MAX_HEAD_SIZE];
    float decay[STEP_TOKENS], beta[STEP_TOKENS];
    for (size_t t = 0; t < tokens; t++) {
        convolve(job, row + t, value_channel(op->shape, head), size, v + t * width);
        memset(v + t * width + size, 0, (width - size) * sizeof(float));
        float alpha = hr_row(op->alpha, batch_row + t)[head] + hr_floats(op->decay_bias)[head];
        decay[t] = expf(hr_floats(op->decay)[head] * softplus(alpha));
        beta[t] = hr_sigmoid(hr_row(op->beta, batch_row + t)[head]);
    }
    kernels->delta_steps(&(hr_delta_job){job->matrices + head * matrix_floats(op->shape),
                                         op->shape->key_size, size, tokens, q, k, v, decay, beta});
    for (size_t t = 0; t < tokens; t++) {
        float *o = v + t * width;
        kernels->scale(o, o, hr_inverse_rms(job->cpu, o, size, op->epsilon), hr_floats(op->norm),
                       size);
        (op->shape->sigmoid_gate ? kernels->sigmoid_gate : kernels->silu_gate)(
            hr_row(op->out, batch_row + t) + head * size,
            hr_row(op->z, batch_row + t) + head * size, o, size);
    }
}

static void key_head_task(const void *argument, uint32_t task) {
    const layer_job *layer = argument;
    const hr_delta_shape *shape = layer->op->shape;
    head_job job = {layer->cpu, layer->op, &layer->runs[task / shape->key_heads], NULL, NULL};
    job.matrices =
        (float *)(job.run->state->recurrent + job.cpu->backend.state.offset[job.op->layer]);
    job.history = job.matrices + shape->value_heads * matrix_floats(shape);
    size_t head = task % shape->key_heads, size = shape->key_size;
    size_t q_channel = head * size, k_channel = (shape->key_heads + head) * size;
    size_t ratio = shape->value_heads / shape->key_heads;

    for (size_t row = 0; row < job.run->rows; row += STEP_TOKENS) {
        _Alignas(64) float q[STEP_TOKENS * HR_MAX_HEAD_SIZE], k[STEP_TOKENS * HR_MAX_HEAD_SIZE];
        size_t tokens = HR_MIN(job.run->rows - row, STEP_TOKENS);
        for (size_t t = 0; t < tokens; t++) {
            convolve(&job, row + t, q_channel, size, q + t * size);
            convolve(&job, row + t, k_channel, size, k + t * size);
            set_length(job.cpu, q + t * size, size, 1 / sqrtf((float)size));
            set_length(job.cpu, k + t * size, size, 1);
        }
        for (size_t i = 0; i < ratio; i++)
            step_value_head(&job, value_head(shape, head, i), row, tokens, q, k);
    }
    remember(&job, q_channel, size);
    remember(&job, k_channel, size);
    for (size_t i = 0; i < ratio; i++)
        remember(&job, value_channel(shape, value_head(shape, head, i)), shape->value_size);
}

void hr_cpu_delta(hr_pass *pass, const hr_delta *op) {
    if (!hr_pass_live(pass)) return;
    const hr_cpu *cpu = hr_cpu_of(pass);
    hr_pool_run(cpu->pool, pass->batch.run_count * op->shape->key_heads, key_head_task,
                &(layer_job){cpu, op, pass->batch.runs});
}
