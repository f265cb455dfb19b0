/* Healing: moves what pruning and quantising took from each layer's output into its shared expert's
 * down matrix, as far as a linear map of that expert's hidden vector can.
 *
 * Check first, write the model with the types that hr_heal_types leaves, heal, and finish the
 * output. The matrices are changed in place, so healing never changes the file's size. */
#ifndef HR_SHRINK_HEAL_H
#define HR_SHRINK_HEAL_H

#include "format/geometry.h"
#include "io/output.h"
#include "quant/types.h"

struct hr_listing;

enum { HR_HOLD_ONE_IN = 5 }; /* pieces of the text, to judge the fits by */

/* Refuses a model without a shared expert, and a text too short to hold some of it out. */
bool hr_heal_check(const hr_geometry *geometry, const char *path, const hr_corpus *corpus,
                   hr_error *err);

/* Refuses, before the long work, a budget too small to heal a model as large as this one. */
bool hr_heal_admit(const char *path, const hr_model_options *options, const hr_corpus *corpus,
                   hr_error *err);

/* Raises the matrices that healing changes to Q8_0: coarser types would round the change away. */
void hr_heal_types(const struct hr_listing *listing, hr_type *types);

/* `output` is written but not finished, and `path` is the model that it was made from. */
bool hr_heal(const char *path, const hr_model_options *options, const hr_corpus *corpus,
             hr_output *output, hr_healing *result, hr_error *err);

#endif
