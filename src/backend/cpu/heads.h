/* What attention does to one head, wherever its keys and values lie. Rows are the batch's. */
#ifndef HR_CPU_HEADS_H
#define HR_CPU_HEADS_H

#include "backend/cpu/cpu.h"
#include "backend/cpu/page.h"

typedef struct hr_rotation {
    float cos[HR_MAX_HEAD_SIZE / 2], sin[HR_MAX_HEAD_SIZE / 2];
} hr_rotation;

void hr_set_rotation(hr_rotation *by, const hr_attention_shape *shape, uint32_t position);

/* `norm` may be NULL. */
void hr_norm_and_turn(const hr_cpu *cpu, const hr_attention *op, float *x, size_t size,
                      const hr_weight *norm, const hr_rotation *by);

static inline float *hr_query(const hr_attention *op, size_t row, size_t head) {
    return hr_row(op->q, row) + head * op->shape->head_size * (op->gated ? 2 : 1);
}

/* Norms, turns and scales a row's queries in place. */
void hr_prepare_queries(const hr_cpu *cpu, const hr_attention *op, size_t row,
                        const hr_rotation *by);

/* A head's part of a page is its keys, then its values. */
size_t hr_head_bytes(const hr_cpu *cpu, size_t size);
void hr_append_head(const hr_cpu *cpu, uint8_t *head, size_t size, size_t at, const float *key,
                    const float *value);
hr_page_job hr_head_job(const hr_cpu *cpu, const uint8_t *head, size_t size);

void hr_fold_partial(const hr_cpu *cpu, hr_partial *total, const hr_partial *part, size_t size);

/* Writes a query's result, from the fold of all its partials. */
void hr_finish_query(const hr_cpu *cpu, const hr_attention *op, size_t row, size_t head,
                     const hr_partial *total);

#endif
