/* Matrix products on the pool: preparing their inputs, and cutting them into tasks. */
#include <assert.h>
#include <string.h>

#include "backend/cpu/cpu.h"

enum {
    FILL_COLUMNS = 4 * HR_MAX_BLOCK,
    LEAST_SHARE = 32 << 10, /* bytes of weights that are worth another thread */
    LEAST_TASK = 96 << 10,  /* shorter streams read slowly */
    MOST_TASKS = 32,        /* in a share */
    TILE_ROWS = 16,  /* a multiple of every kernel's rows at a time, and a cache line of results */
    PANEL_ROWS = 32, /* the same, for integer weights and several inputs */
    INPUT_STEP = 12, /* likewise for inputs */
};

const hr_operand *hr_operand_for(hr_pass *pass, hr_operands *operands, const hr_layout *layout,
                                 size_t rows) {
    hr_form form = hr_input_form(layout->type);
    hr_operand *operand = operands->list;
    for (; operand < operands->list + operands->count; operand++)
        if (memcmp(&operand->form, &form, sizeof form) == 0) return operand;
    assert(operands->count < HR_COUNT(operands->list));
    operands->count++;
    /* An odd number of cache lines, so that one column of many rows spreads over the cache. */
    size_t stride = (hr_div_up(hr_form_bytes(form, layout->cols), 64) | 1) * 64;
    *operand = (hr_operand){form, hr_pass_take(pass, rows * stride, 64), stride};
    return operand;
}

const hr_operand *hr_operand_for_tap(hr_pass *pass, hr_operands *operands, uint32_t width,
                                     size_t rows) {
    if (!pass->backend->tap) return NULL;
    return hr_operand_for(pass, operands, &(hr_layout){.type = HR_F32, .cols = width}, rows);
}

hr_rows hr_operand_rows(const hr_operand *operand, size_t first, uint32_t count, uint32_t width) {
    return (hr_rows){(const float *)(operand->rows + first * operand->stride),
                     operand->stride / sizeof(float), count, width};
}

void hr_cpu_tap_product(const hr_cpu *cpu, const hr_weight *weight, const hr_operand *operand,
                        uint32_t rows) {
    const hr_tap *tap = cpu->backend.tap;
    if (tap->product)
        tap->product(tap->user, weight,
                     hr_operand_rows(operand, 0, rows, weight->matrix.layout.cols));
}

typedef struct fill_job {
    const hr_cpu *cpu;
    const hr_input *input;
    const hr_operands *operands;
} fill_job;

static void fill_columns(const fill_job *job, size_t row, size_t at, const float *x, size_t n) {
    for (size_t i = 0; i < job->operands->count; i++) {
        const hr_operand *operand = &job->operands->list[i];
        uint8_t *out = operand->rows + row * operand->stride + hr_form_bytes(operand->form, at);
        if (operand->form.block == 1)
            memcpy(out, x, n * sizeof(float));
        else
            job->cpu->kernels.quantise(operand->form, x, n, out);
    }
}

static void fill_row(const void *argument, uint32_t row) {
    const fill_job *job = argument;
    const hr_kernels *kernels = &job->cpu->kernels;
    const hr_input *input = job->input;
    const float *x = hr_row(input->rows, row);
    size_t width = input->rows.width;
    float by = input->norm ? hr_inverse_rms(job->cpu, x, width, input->epsilon) : 1;
    for (size_t at = 0; at < width; at += FILL_COLUMNS) {
        size_t n = HR_MIN(width - at, FILL_COLUMNS);
        _Alignas(64) float changed[FILL_COLUMNS];
        if (input->norm) kernels->scale(changed, x + at, by, hr_floats(input->norm) + at, n);
        if (input->gate)
            (input->activation == HR_GELU ? kernels->gelu_gate
             : input->activation == HR_SILU
                 ? kernels->silu_gate
                 : kernels->sigmoid_gate)(changed, hr_row(*input->gate, row) + at, x + at, n);
        fill_columns(job, row, at, input->norm || input->gate ? changed : x + at, n);
    }
}

void hr_cpu_fill(const hr_cpu *cpu, const hr_input *input, const hr_operands *operands) {
    hr_cpu_rows(cpu, input->rows.rows, (size_t)input->rows.width * (input->gate ? 4 : 1), fill_row,
                &(fill_job){cpu, input, operands});
}

/* A band is a few rows of a matrix times one group of inputs. The bands of all the products are
 * laid end to end, each as long as its cost, and every thread gets an equal share. Rows vary
 * fastest, so a thread streams through the weights while its inputs stay in its cache. A share's
 * tasks start long, for speed, and end short, so that threads which help finish together. */
typedef struct bands {
    size_t rows, inputs;     /* of each */
    size_t per_group, count; /* bands */
    size_t start, cost;      /* where the first lies, and the length of each */
} bands;

typedef struct multiply_job {
    const hr_kernels *kernels;
    const hr_multiply *list;
    size_t count;
    size_t tasks, edges[MOST_TASKS + 1]; /* within a share */
    bands bands[HR_MAX_MULTIPLIES];
} multiply_job;

static void multiply_part(const hr_kernels *kernels, const hr_multiply *m, size_t row,
                          size_t end_row, size_t input, size_t end_input) {
    const uint8_t *inputs[HR_PRODUCT_INPUTS];
    hr_product product = {.matrix = m->matrix,
                          .first_row = row,
                          .rows = HR_MIN(end_row, m->matrix->layout.rows) - row,
                          .inputs = inputs,
                          .input_count = HR_MIN(end_input, m->out.rows) - input,
                          .out = hr_row(m->out, input) + row,
                          .out_stride = m->out.width};
    for (size_t i = 0; i < product.input_count; i++)
        inputs[i] = m->operand->rows +
                    (m->gather ? m->gather[input + i] : m->first + input + i) * m->operand->stride;
    hr_run_product(kernels, &product);

    for (size_t i = input; i < input + product.input_count; i++) {
        float *out = hr_row(m->out, i) + row;
        if (m->sum.address)
            kernels->mix(hr_row(m->sum, i) + row, 1, out, m->scale, product.rows);
        else if (m->scale != 0 && m->scale != 1)
            kernels->scale(out, out, m->scale, NULL, product.rows);
    }
}

/* The first band that starts at or after a point. */
static size_t band_from(const bands *b, size_t point) {
    return point <= b->start ? 0 : HR_MIN(hr_div_up(point - b->start, b->cost), b->count);
}

static void multiply_task(const void *argument, uint32_t task) {
    const multiply_job *job = argument;
    size_t share = task / job->tasks * job->edges[job->tasks];
    size_t from = share + job->edges[task % job->tasks],
           to = share + job->edges[task % job->tasks + 1];
    for (size_t i = 0; i < job->count && job->bands[i].start < to; i++) {
        const bands *b = &job->bands[i];
        if (b->start + b->count * b->cost <= from) continue;
        for (size_t band = band_from(b, from), end = band_from(b, to), n; band < end; band += n) {
            size_t row = band % b->per_group, input = band / b->per_group * b->inputs;
            n = HR_MIN(end - band, b->per_group - row);
            multiply_part(job->kernels, &job->list[i], row * b->rows, (row + n) * b->rows, input,
                          input + b->inputs);
        }
    }
}

static void cut_share(multiply_job *job, size_t share) {
    job->edges[0] = job->tasks = 0;
    for (size_t left = share; left;) {
        bool last = left < (size_t)2 * LEAST_TASK || job->tasks + 1 == MOST_TASKS;
        left -= last ? left : HR_MAX(left / 3, LEAST_TASK);
        job->edges[++job->tasks] = share - left;
    }
}

void hr_cpu_multiply(const hr_cpu *cpu, const hr_multiply *list, size_t count) {
    assert(count <= HR_MAX_MULTIPLIES);
    multiply_job job;
    job.kernels = &cpu->kernels;
    job.list = list;
    job.count = count;
    size_t cost = 0;
    for (size_t i = 0; i < count; i++) {
        const hr_layout *layout = &list[i].matrix->layout;
        size_t inputs = list[i].out.rows, groups = hr_div_up(inputs, HR_PRODUCT_INPUTS);
        bands *b = &job.bands[i];
        b->inputs = hr_round_up(hr_div_up(inputs, groups), INPUT_STEP);
        b->rows = inputs == 1 || hr_type_is_float(layout->type) ? TILE_ROWS : PANEL_ROWS;
        b->per_group = hr_div_up(layout->rows, b->rows);
        b->count = b->per_group * hr_div_up(inputs, b->inputs);
        b->start = cost;
        /* In bytes read: four more inputs take about as long as reading the weights. */
        b->cost = HR_MIN(layout->rows, b->rows) * hr_row_bytes(layout, HR_CODES) *
                  (3 + HR_MIN(inputs, b->inputs)) / 4;
        cost += b->count * b->cost;
    }
    size_t shares = HR_MIN(cpu->threads, cost / LEAST_SHARE + 1);
    cut_share(&job, hr_div_up(cost, shares));
    hr_pool_run(cpu->pool, (uint32_t)(shares * job.tasks), multiply_task, &job);
}

void hr_cpu_project(hr_pass *pass, const hr_input *input, const hr_projection *list, size_t count) {
    size_t mark = pass->used;
    uint32_t rows = input->rows.rows;
    hr_operands operands = {0};
    hr_multiply multiplies[HR_MAX_PROJECTIONS];
    for (size_t i = 0; i < count; i++) {
        const hr_matrix *matrix = &list[i].weight->matrix;
        hr_multiply *m = &multiplies[i];
        *m = (hr_multiply){.matrix = matrix, .out = list[i].out, .scale = list[i].scale};
        m->operand = hr_operand_for(pass, &operands, &matrix->layout, rows);
        if (!list[i].add) continue;
        m->sum = m->out;
        m->out = hr_pass_buffer(pass, rows, m->sum.width);
    }
    const hr_operand *tapped = hr_operand_for_tap(pass, &operands, input->rows.width, rows);
    pass->used = mark;
    if (!hr_pass_live(pass) || !rows) return;

    hr_cpu_fill(hr_cpu_of(pass), input, &operands);
    for (size_t i = 0; tapped && i < count; i++)
        hr_cpu_tap_product(hr_cpu_of(pass), list[i].weight, tapped, rows);
    hr_cpu_multiply(hr_cpu_of(pass), multiplies, count);
}
