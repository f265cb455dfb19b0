/* The sums behind an importance matrix: the squares of each input column of each layer's matrices,
 * for each expert apart. Every sum runs in the order of the tokens, whatever the batches. */
#ifndef HR_SHRINK_IMPORTANCE_H
#define HR_SHRINK_IMPORTANCE_H

#include "format/imatrix.h"
#include "shrink/corpus.h"

typedef struct hr_importance hr_importance;

/* Sets its memory aside in the plan of a model that is not loaded yet. */
hr_importance *hr_importance_create(hr_model *model, hr_error *err);
void hr_importance_destroy(hr_importance *importance);

/* These take what a tap sees. */
void hr_importance_add_product(hr_importance *importance, const hr_weight *weight, hr_rows input);
void hr_importance_add_hidden(hr_importance *importance, uint32_t layer, uint32_t expert,
                              hr_rows hidden);
void hr_importance_add_experts(hr_importance *importance, const hr_tapped_experts *layer);

/* Puts the sums in GGUF's order, so call it once, and last. */
bool hr_importance_write(hr_importance *importance, const hr_corpus *corpus, bool legacy,
                         hr_output *output, hr_error *err);

#endif
