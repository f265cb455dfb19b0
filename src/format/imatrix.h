/* llama.cpp's importance matrices, as GGUF or in the older .dat form.
 *
 * For each weight, and each expert apart, a file holds the sum of the squares of each input column
 * and the number of inputs. Names and the order of columns are GGUF's. The reader keeps an index,
 * and reads the values when they are asked for. */
#ifndef HR_FORMAT_IMATRIX_H
#define HR_FORMAT_IMATRIX_H

#include "format/source.h"
#include "io/output.h"

typedef struct hr_imatrix hr_imatrix;

/* A weight is `items` matrices (its experts, or 1) of `cols` columns. */
typedef struct hr_imatrix_shape {
    const char *name; /* "blk.3.ffn_down_exps.weight" */
    uint32_t items, cols;
} hr_imatrix_shape;

/* Tells the two forms apart by their contents. */
hr_imatrix *hr_imatrix_open(const char *path, hr_error *err);
void hr_imatrix_close(hr_imatrix *imatrix);

/* Refuses the matrix of another model: one with an entry whose name is not among the model's
 * weights, or whose size differs. A weight may lack an entry. */
bool hr_imatrix_check(const hr_imatrix *imatrix, const hr_imatrix_shape *weights, size_t count,
                      hr_error *err);

/* Writes items x cols importances: each column's mean square, or 1 for an expert that no input
 * reached and for a weight without an entry. Refuses values that are negative or not finite.
 * Gate, up and fused experts have the same input, so an entry for any serves all three. */
bool hr_imatrix_read(const hr_imatrix *imatrix, hr_imatrix_shape weight, float *out, hr_error *err);

/* ---- Writing ------------------------------------------------------------------------------- */

typedef struct hr_imatrix_entry {
    char name[96];
    uint32_t items, cols;
    const float *sums;      /* [items][cols] */
    const uint64_t *counts; /* [items] */
} hr_imatrix_entry;

typedef struct hr_imatrix_contents {
    const hr_imatrix_entry *entries;
    size_t count;
    const char *dataset;
    uint32_t chunks, chunk_size;
} hr_imatrix_contents;

bool hr_imatrix_write(const hr_imatrix_contents *contents, bool legacy, hr_output *output,
                      hr_error *err);

/* Whether llama.cpp will look for a layer's "ffn_gate_up_exps", in place of gate and up. */
bool hr_imatrix_fuses_experts(const hr_source *source, int layer);

#endif
