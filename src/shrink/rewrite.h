/* Writes any model that can be opened as one GGUF file, a slice at a time and inside a budget.
 *
 * A tensor that keeps its type keeps its bytes. All is seen as a GGUF has it: under llama.cpp's
 * names, and in its orders of rows and columns. Experts are numbered as in the input. */
#ifndef HR_SHRINK_REWRITE_H
#define HR_SHRINK_REWRITE_H

#include "format/imatrix.h"
#include "format/mix.h"

typedef struct hr_rewriter hr_rewriter;

/* Zero or NULL leaves a thing as it is. */
typedef struct hr_recipe {
    /* One for each listed tensor, of those that hr_can_encode or the tensor's hr_kept_type. */
    const hr_type *types;
    const char *mix; /* the name of the mix that chose them, for the header */

    /* Layer l keeps the experts kept[l * keep] to kept[l * keep + keep - 1], in that order. Each of
     * the hr_rewriter_layers needs a list, a draft head's too: GGUF has one count for all. */
    uint32_t keep;
    const uint32_t *kept;

    const hr_imatrix *imatrix;
} hr_recipe;

/* Reads the headers and the tokenizer. Heeds memory, threads, isa, reader, buffered, norms, table
 * and progress, which counts the bytes of a write as HR_STAGE_WRITE. Holds large memory only during
 * a call. */
hr_rewriter *hr_rewriter_open(const char *path, const hr_model_options *options, hr_error *err);
void hr_rewriter_close(hr_rewriter *rewriter);

const hr_geometry *hr_rewriter_geometry(const hr_rewriter *rewriter);
const hr_listing *hr_rewriter_listing(const hr_rewriter *rewriter);
uint32_t hr_rewriter_layers(const hr_rewriter *rewriter); /* with a draft head's */

/* As hr_output_create, and refuses to replace any of the model's files. */
hr_output *hr_rewriter_create_output(const hr_rewriter *rewriter, const char *path, bool replace,
                                     hr_error *err);

/* As hr_imatrix_open, and refuses the matrix of another model. */
hr_imatrix *hr_rewriter_open_imatrix(const hr_rewriter *rewriter, const char *path, hr_error *err);

/* The exact size of the file. The recipe needs no `kept` yet. */
uint64_t hr_rewriter_bytes(hr_rewriter *rewriter, const hr_recipe *recipe);

/* Decodes `count` rows of one item, from row `first`. */
bool hr_rewriter_read(hr_rewriter *rewriter, const hr_listed *tensor, uint32_t item, uint32_t first,
                      uint32_t count, float *out, hr_error *err);

/* Refuses NaN and infinity among the weights, but for blocks that it copies. The caller finishes
 * the output; to try a model without keeping it, open hr_output_draft and then close the output
 * unfinished. */
bool hr_rewriter_write(hr_rewriter *rewriter, const hr_recipe *recipe, hr_output *output,
                       hr_error *err);

#endif
