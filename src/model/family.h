/* A model family: which weights it has, and its one forward pass. */
#ifndef HR_MODEL_FAMILY_H
#define HR_MODEL_FAMILY_H

#include "backend/backend.h"

/* Declares weights to the store. It keeps the first failure, and returns NULL from then on. */
typedef struct hr_builder {
    const hr_catalogue *catalogue;
    const hr_geometry *geometry;
    hr_weights *weights;
    int layer;
    hr_error error;
} hr_builder;

typedef struct hr_family {
    size_t layer_bytes;
    /* Fills one layer's struct of weights, which starts zeroed. */
    void (*declare)(hr_builder *builder, void *layer);
    /* A layer has two halves, which each add to the residual stream `x`. Only the first looks
     * across rows, so the last layer's second can skip the rows that need no logits. */
    void (*mix)(hr_pass *pass, const hr_geometry *g, uint32_t index, const void *layer,
                hr_buffer x);
    void (*feed)(hr_pass *pass, const hr_geometry *g, uint32_t index, const void *layer,
                 hr_buffer x);
} hr_family;

extern const hr_family hr_llama_family, hr_qwen3_family, hr_qwen35_family;

#endif
