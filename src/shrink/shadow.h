/* A shrunk model's layers of experts, run beside the full model's on the full model's inputs.
 *
 * Only routers and shared experts are resident. The routed ones stream through the least cache. */
#ifndef HR_SHRINK_SHADOW_H
#define HR_SHRINK_SHADOW_H

#include "model/blocks.h"
#include "runtime/model.h"
#include "shrink/corpus.h"
#include "shrink/ridge.h"

typedef struct hr_shadow {
    hr_model *model; /* never loaded: its files, cache and back end are all that is used */
    hr_weights weights;
    hr_ffn_block blocks[HR_MAX_LAYERS];
    hr_tap tap;

    /* During hr_shadow_compare. */
    const hr_tapped_experts *full;
    uint32_t first_row;
    hr_buffer pairs, outputs;
} hr_shadow;

/* Starts from a zeroed shadow, which must not move. Close it even if this fails. */
bool hr_shadow_open(hr_shadow *shadow, const hr_corpus *corpus, const char *path,
                    const hr_model_options *options, hr_error *err);
void hr_shadow_close(hr_shadow *shadow);

/* What loading will take. */
size_t hr_shadow_bytes(const hr_shadow *shadow);
bool hr_shadow_load(hr_shadow *shadow, hr_error *err);

/* Runs the pass's number of rows of a layer, from `first_row`. Adds to the sums, for each, the
 * shadow's gated shared hidden vector as a, and what its output lacks of the full one as r. */
void hr_shadow_compare(hr_shadow *shadow, hr_pass *pass, const hr_tapped_experts *full,
                       uint32_t first_row, hr_sums *sums);

#endif
