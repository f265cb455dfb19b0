/* Shares a file's bytes out among the tensors, by the error that each type is measured to cause. */
#ifndef HR_SHRINK_ALLOT_H
#define HR_SHRINK_ALLOT_H

#include "shrink/rewrite.h"

/* What each type would cost one tensor: infinity for a type that it cannot or should not have. */
typedef struct hr_costs {
    float of[HR_TYPE_COUNT];
} hr_costs;

/* Encodes a sample of every matrix in every type. One for each listed tensor; free the result. */
hr_costs *hr_measure_costs(hr_rewriter *rewriter, const hr_imatrix *imatrix, hr_error *err);

/* Gives each tensor its smallest type. */
void hr_allot_least(const hr_listing *listing, hr_type *types);

/* Raises types, the best gain for a byte first, for as long as any step fits in `spare` bytes. */
void hr_allot_more(const hr_listing *listing, const hr_costs *costs, uint32_t keep, uint64_t spare,
                   hr_type *types);

/* With `keep` experts, or all for 0, and with its padding. */
uint64_t hr_tensor_bytes(const hr_listed *tensor, hr_type type, uint32_t keep);

#endif
