/* A tower's products. They have hundreds of inputs and need not give a lone input's bits, so it
 * pays to turn float weights into strips first. Integer weights go the way of the text model's. */
#include <string.h>

#include "backend/cpu/towers/ops.h"

enum {
    PIECE = 1024,
    /* A task's weights stay in the second-level cache while its inputs stream past them. */
    BLOCK_COLUMNS = 4 * HR_STRIP,
    BLOCK_DEPTH = 1024,
    TASK_TILES = 16,
};

typedef struct range {
    float low, high;
} range;

typedef struct linear_job {
    const hr_cpu *cpu;
    const hr_linear *op;
    range input, output;
    hr_buffer plain;       /* the inputs of integer weights; */
    float *tiles, *strips; /* or both sides of a product of floats */
    size_t depth;          /* of those: the columns, in whole steps */
    uint32_t tile_count, strip_count;
} linear_job;

static range range_of(hr_bounds bounds) {
    return (range){bounds.low ? *hr_floats(bounds.low) : -INFINITY,
                   bounds.high ? *hr_floats(bounds.high) : INFINITY};
}

/* ---- Both ends ----------------------------------------------------------------------------- */

static void put_in_tile(const linear_job *job, size_t row, size_t at, float *x, size_t n) {
    memset(x + n, 0, (hr_round_up(n, HR_TILE_STEP) - n) * sizeof *x);
    float *tile = job->tiles + row / HR_TILE_INPUTS * HR_TILE_INPUTS * job->depth;
    for (size_t i = 0; i < n; i += HR_TILE_STEP)
        memcpy(tile + hr_tile_index(row % HR_TILE_INPUTS, at + i), x + i, HR_TILE_STEP * sizeof *x);
}

/* The last tile is filled up with copies of the last row. */
static void prepare_row(const void *argument, uint32_t index) {
    const linear_job *job = argument;
    const hr_linear *op = job->op;
    const hr_kernels *kernels = &job->cpu->kernels;
    size_t row = HR_MIN(index, op->rows.rows - 1), width = op->rows.width;
    float by =
        op->epsilon > 0 ? hr_inverse_rms(job->cpu, hr_row(op->rows, row), width, op->epsilon) : 1;
    for (size_t at = 0; at < width; at += PIECE) {
        size_t n = HR_MIN(width - at, PIECE);
        _Alignas(64) float u[PIECE];
        kernels->scale(u, hr_row(op->rows, row) + at, by,
                       op->norm ? hr_floats(op->norm) + at : NULL, n);
        if (op->silu) kernels->sigmoid_gate(u, u, u, n);
        if (op->gate) kernels->gelu_gate(u, hr_row(*op->gate, row) + at, u, n);
        kernels->clamp(u, job->input.low, job->input.high, n);
        if (job->tiles)
            put_in_tile(job, index, at, u, n);
        else
            memcpy(hr_row(job->plain, row) + at, u, n * sizeof *u);
    }
}

static void finish(const linear_job *job, size_t row, size_t column, size_t n) {
    const hr_weight *bias = job->op->weights->bias;
    float *out = hr_row(job->op->out, row) + column;
    if (bias) job->cpu->kernels.mix(out, 1, hr_floats(bias) + column, 1, n);
    job->cpu->kernels.clamp(out, job->output.low, job->output.high, n);
}

static void finish_row(const void *argument, uint32_t row) {
    const linear_job *job = argument;
    finish(job, row, 0, job->op->out.width);
}

/* ---- Float weights ------------------------------------------------------------------------- */

static void prepare_tile(const void *argument, uint32_t tile) {
    for (uint32_t i = 0; i < HR_TILE_INPUTS; i++)
        prepare_row(argument, tile * HR_TILE_INPUTS + i);
}

static void prepare_strip(const void *argument, uint32_t strip) {
    const linear_job *job = argument;
    job->cpu->kernels.to_strip(&job->op->weights->matrix->matrix, (size_t)strip * HR_STRIP,
                               job->strips + strip * job->depth * HR_STRIP);
}

/* A tile that hangs over the edge of the result works in a copy. */
static void multiply_edge(const linear_job *job, hr_tile_job work, size_t rows, size_t columns) {
    _Alignas(64) float whole[HR_TILE_INPUTS][HR_STRIP] = {{0}};
    hr_tile_job inside = work;
    inside.out = whole[0];
    inside.out_stride = HR_STRIP;
    for (size_t i = 0; work.continues && i < rows; i++)
        memcpy(whole[i], work.out + i * work.out_stride, columns * sizeof(float));
    job->cpu->kernels.multiply_tile(&inside);
    for (size_t i = 0; i < rows; i++)
        memcpy(work.out + i * work.out_stride, whole[i], columns * sizeof(float));
}

/* One tile of inputs times one block of weights, over `depth` columns from `at`. */
static void multiply_block(const linear_job *job, size_t row, size_t first, size_t at,
                           size_t depth) {
    hr_buffer out = job->op->out;
    size_t rows = HR_MIN(out.rows - row, HR_TILE_INPUTS);
    size_t end = HR_MIN(out.width, first + BLOCK_COLUMNS);
    const float *inputs = job->tiles + row * job->depth + hr_tile_index(0, at);
    for (size_t column = first; column < end; column += HR_STRIP) {
        hr_tile_job work = {.inputs = inputs,
                            .strip = job->strips + column * job->depth + at * HR_STRIP,
                            .depth = depth,
                            .continues = at,
                            .out = hr_row(out, row) + column,
                            .out_stride = out.width};
        if (rows == HR_TILE_INPUTS && column + HR_STRIP <= end)
            job->cpu->kernels.multiply_tile(&work);
        else
            multiply_edge(job, work, rows, HR_MIN(end - column, HR_STRIP));
    }
    for (size_t i = 0; at + depth == job->depth && i < rows; i++)
        finish(job, row + i, first, end - first);
}

static void multiply_task(const void *argument, uint32_t task) {
    const linear_job *job = argument;
    size_t groups = hr_div_up(job->tile_count, TASK_TILES),
           each = hr_div_up(job->tile_count, groups);
    size_t first = task % groups * each, end = HR_MIN(first + each, job->tile_count);
    size_t step =
        hr_round_up(hr_div_up(job->depth, hr_div_up(job->depth, BLOCK_DEPTH)), HR_TILE_STEP);
    for (size_t at = 0; at < job->depth; at += step)
        for (size_t tile = first; tile < end; tile++)
            multiply_block(job, tile * HR_TILE_INPUTS, task / groups * BLOCK_COLUMNS, at,
                           HR_MIN(job->depth - at, step));
}

static void multiply_floats(hr_pass *pass, linear_job *job) {
    hr_buffer out = job->op->out;
    job->depth = hr_round_up(job->op->rows.width, HR_TILE_STEP);
    job->tile_count = (uint32_t)hr_div_up(out.rows, HR_TILE_INPUTS);
    job->strip_count = (uint32_t)hr_div_up(out.width, HR_STRIP);
    size_t line = job->depth * sizeof(float);
    job->tiles = hr_pass_take(pass, line * job->tile_count * HR_TILE_INPUTS, 64);
    job->strips = hr_pass_take(pass, line * job->strip_count * HR_STRIP, 64);
    if (!hr_pass_live(pass)) return;
    hr_cpu_rows(job->cpu, job->tile_count, job->depth * HR_TILE_INPUTS, prepare_tile, job);
    hr_cpu_rows(job->cpu, job->strip_count, job->depth * HR_STRIP, prepare_strip, job);
    size_t tasks = hr_div_up(out.width, BLOCK_COLUMNS) * hr_div_up(job->tile_count, TASK_TILES);
    hr_pool_run(job->cpu->pool, (uint32_t)tasks, multiply_task, job);
}

/* ---- Integer weights ----------------------------------------------------------------------- */

static void multiply_integers(hr_pass *pass, linear_job *job) {
    const hr_linear *op = job->op;
    job->plain = hr_pass_buffer(pass, op->rows.rows, op->rows.width);
    if (hr_pass_live(pass)) hr_cpu_rows(job->cpu, op->rows.rows, op->rows.width, prepare_row, job);
    hr_cpu_project(pass, &(hr_input){.rows = job->plain},
                   &(hr_projection){op->weights->matrix, op->out, 1, false}, 1);
    if (hr_pass_live(pass)) hr_cpu_rows(job->cpu, op->out.rows, op->out.width, finish_row, job);
}

void hr_cpu_linear(hr_pass *pass, const hr_linear *op) {
    size_t mark = pass->used;
    linear_job job = {.cpu = hr_cpu_of(pass), .op = op};
    if (hr_pass_live(pass)) {
        job.input = range_of(op->weights->input);
        job.output = range_of(op->weights->output);
    }
    hr_type type = op->weights->matrix->matrix.layout.type;
    (hr_type_is_float(type) && type != HR_FP8 ? multiply_floats : multiply_integers)(pass, &job);
    pass->used = mark;
}
