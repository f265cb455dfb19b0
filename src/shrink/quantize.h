/* What the calls that quantise have in common. */
#ifndef HR_SHRINK_QUANTIZE_H
#define HR_SHRINK_QUANTIZE_H

#include "shrink/rewrite.h"

/* Gives a note if a quantised tensor is to be quantised again. `note` may be NULL. */
void hr_warn_of_requantizing(const hr_listing *listing, const hr_type *types, hr_note_fn *note,
                             void *user);

/* With `keep` experts in each layer, or all for 0. */
uint64_t hr_count_parameters(const hr_listing *listing, uint32_t keep);

#endif
