/* The index of a sparse attention layer: it keeps a key for each block of positions, and chooses
 * the blocks that a row attends to. */
#ifndef HR_CPU_INDEXER_H
#define HR_CPU_INDEXER_H

#include "backend/cpu/heads.h"

enum { HR_CHOICE_ROWS = 16 }; /* that choose together */

typedef struct hr_index_run {
    const hr_cpu *cpu;
    const hr_attention *op;
    const hr_run *run;
} hr_index_run;

/* One row's blocks, ascending. */
typedef struct hr_choice {
    uint32_t *blocks, count;
    float *scores; /* scratch */
} hr_choice;

/* What the index takes of a page, from the layer's offset on. */
size_t hr_index_bytes(const hr_cpu *cpu, const hr_index_shape *shape);

/* Prepares a row's queries and stores its key. The rows of one block must come in order. */
void hr_index_append(const hr_index_run *index, uint32_t row, const hr_rotation *by);

hr_choice hr_take_choice(hr_pass *pass, const hr_index_shape *shape);

/* Fills a choice for each row of a run of at most HR_CHOICE_ROWS, which has been appended. */
void hr_index_choose(const hr_index_run *index, hr_choice *choices);

#endif
