/* Which type each tensor gets. */
#ifndef HR_FORMAT_MIX_H
#define HR_FORMAT_MIX_H

#include "format/listing.h"

/* Fills a type for each listed tensor from the options' type, expert_type, tensor_types and pure.
 * Without a type, tensors keep theirs. */
bool hr_choose_types(const hr_listing *listing, const hr_quantize_options *options, hr_type *types,
                     hr_error *err);

/* The type in which a tensor is written if none is asked for: its own, where GGUF has that. */
hr_type hr_kept_type(const hr_listed *tensor);

/* Refuses a name that is neither a type nor a mix, and lists those that are. */
bool hr_check_mix(const char *flag, const char *name, hr_error *err);

/* GGUF's general.file_type for a mix or a type. */
uint32_t hr_mix_number(const char *name);

#endif
