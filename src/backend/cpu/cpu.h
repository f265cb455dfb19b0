/* What the CPU's ops share. */
#ifndef HR_CPU_CPU_H
#define HR_CPU_CPU_H

#include <math.h>

#include "backend/backend.h"
#include "backend/cpu/kernels.h"
#include "base/pool.h"

typedef struct hr_cpu {
    hr_backend backend;
    hr_kernels kernels;
    hr_store *store;
    hr_pool *pool;
    uint32_t threads;
    uint32_t draft;       /* most tentative rows in a run */
    size_t hidden_offset; /* of a drafter's rows in the recurrent state */
    hr_kv_types kv;
    bool halves;                        /* keys that are floats, the index's too, are f16 */
    uint32_t ring_pages[HR_MAX_LAYERS]; /* 0 for a layer that keeps every position */
    size_t ngram_offset; /* of the n-gram convolution's inputs in the recurrent state */
} hr_cpu;

static inline hr_cpu *hr_cpu_of(const hr_pass *pass) {
    return (hr_cpu *)pass->backend;
}

static inline float *hr_row(hr_buffer buffer, size_t row) {
    return (float *)buffer.address + row * buffer.width;
}

static inline float hr_sigmoid(float x) {
    return 1 / (1 + expf(-x));
}

/* NaN if the sum overflows: dividing by infinity would turn a broken row into harmless zeros. */
static inline float hr_sum_of_squares(const hr_cpu *cpu, const float *x, size_t n) {
    float sum = cpu->kernels.dot(x, x, n);
    return isinf(sum) ? NAN : sum;
}

/* What a row is multiplied by to bring its root mean square to 1. */
static inline float hr_inverse_rms(const hr_cpu *cpu, const float *x, size_t n, float epsilon) {
    return 1 / sqrtf(hr_sum_of_squares(cpu, x, n) / (float)n + epsilon);
}

/* Calls task(job, row) for each row: on the pool if `floats` of work a row make that worth while.
 */
void hr_cpu_rows(const hr_cpu *cpu, uint32_t rows, size_t floats, hr_task_fn *task,
                 const void *job);

/* ---- Products (product.c) ------------------------------------------------------------------ */

/* Rows in the form that some weight type takes. */
typedef struct hr_operand {
    hr_form form;
    uint8_t *rows;
    size_t stride;
} hr_operand;

/* The forms of one input; mostly there is one. */
typedef struct hr_operands {
    hr_operand list[HR_MAX_PROJECTIONS + 1]; /* and floats for a tap */
    size_t count;
} hr_operands;

/* The operand that suits a matrix. If there is none yet, takes room for `rows` from the pass. */
const hr_operand *hr_operand_for(hr_pass *pass, hr_operands *operands, const hr_layout *layout,
                                 size_t rows);

/* The operand that a tap reads, or NULL if the back end has no tap. */
const hr_operand *hr_operand_for_tap(hr_pass *pass, hr_operands *operands, uint32_t width,
                                     size_t rows);

/* Some rows of such an operand. */
hr_rows hr_operand_rows(const hr_operand *operand, size_t first, uint32_t count, uint32_t width);

/* Shows the tap, if it cares, that `weight` multiplies the first rows of such an operand. */
void hr_cpu_tap_product(const hr_cpu *cpu, const hr_weight *weight, const hr_operand *operand,
                        uint32_t rows);

/* Puts the input's rows into each of the operands. */
void hr_cpu_fill(const hr_cpu *cpu, const hr_input *input, const hr_operands *operands);

/* Row i of `out` is the matrix times row first + i of the operand, or row gather[i]. A `scale`
 * other than 0 then multiplies it: in place or, if `sum` has an address, on its way to be added
 * there. */
typedef struct hr_multiply {
    const hr_matrix *matrix;
    const hr_operand *operand;
    size_t first;
    const uint32_t *gather;
    hr_buffer out, sum;
    float scale;
} hr_multiply;

enum { HR_MAX_MULTIPLIES = 64 };

/* Runs all of them between one pair of barriers. */
void hr_cpu_multiply(const hr_cpu *cpu, const hr_multiply *list, size_t count);

/* ---- Ops, and the bytes that they keep for a sequence -------------------------------------- */

void hr_cpu_project(hr_pass *pass, const hr_input *input, const hr_projection *list, size_t count);
void hr_cpu_norm(hr_pass *pass, const hr_norm *op);
void hr_cpu_columns(hr_pass *pass, hr_buffer to, uint32_t to_column, hr_buffer from,
                    uint32_t from_column, uint32_t count);
void hr_cpu_cap(hr_pass *pass, hr_buffer rows, float limit);
void hr_cpu_attend(hr_pass *pass, const hr_attention *op);
void hr_cpu_attend_sparse(hr_pass *pass, const hr_attention *op);
void hr_cpu_mix_streams(hr_pass *pass, const hr_hyper *op);
void hr_cpu_spread(hr_pass *pass, hr_buffer rows, const hr_buffer *shares, hr_buffer streams);
void hr_cpu_request_ngrams(hr_pass *pass, const hr_ngram_shape *shape);
void hr_cpu_read_ngrams(hr_pass *pass, const hr_ngram_shape *shape, hr_buffer out);
void hr_cpu_add_ngrams(hr_pass *pass, const hr_ngram_features *op);
void hr_cpu_delta(hr_pass *pass, const hr_delta *op);
void hr_cpu_route(hr_pass *pass, uint32_t layer, hr_buffer logits, bool renormalise,
                  hr_routes routes);
void hr_cpu_experts(hr_pass *pass, const hr_experts *op);
/* The same inside the caller's request. Routes whose id is op->count are another device's, and
 * experts without any stay pinned. */
void hr_cpu_requested_experts(hr_pass *pass, const hr_experts *op);

void hr_cpu_keep_hidden(hr_pass *pass, hr_buffer rows, bool wanted_only);
void hr_cpu_hidden_before(hr_pass *pass, hr_buffer rows, hr_buffer out);
void hr_cpu_likeliest(hr_pass *pass, const hr_shortlist *op);

size_t hr_cpu_page_bytes(const hr_cpu *cpu, const hr_attention_shape *shape);
size_t hr_cpu_sparse_page_bytes(const hr_cpu *cpu, const hr_geometry *g);
size_t hr_cpu_recurrent_bytes(const hr_cpu *cpu, const hr_delta_shape *shape);

#endif
