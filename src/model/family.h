/* A model family: which weights it has, and its one forward pass. */
#ifndef HR_MODEL_FAMILY_H
#define HR_MODEL_FAMILY_H

#include "backend/backend.h"

/* Declares weights to the store. It keeps the first failure, and returns NULL from then on. */
typedef struct hr_builder {
    const hr_catalogue *catalogue;
    const hr_geometry *geometry;
    hr_store *store;
    hr_weights *weights; /* the list of the store's that declarations join */
    uint32_t first_file; /* the reader's number for the catalogue's file 0 */
    int layer;
    bool unnormed; /* blocks take their input as it is, and have no norm for it */
    hr_error error;
} hr_builder;

/* What stands before and after the one layer of an MTP head. */
typedef struct hr_mtp_stages {
    size_t bytes;
    void (*declare)(hr_builder *builder, void *stages);
    /* Makes the residual stream from each row's token and the hidden state before it. */
    hr_buffer (*fuse)(hr_pass *pass, const hr_geometry *g, const void *stages, hr_buffer embedded,
                      hr_buffer hidden);
    /* Makes the head's input, in a new buffer. */
    hr_buffer (*leave)(hr_pass *pass, const hr_geometry *g, const void *stages, hr_buffer x);
} hr_mtp_stages;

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

    /* The rest is optional: stages of the family's own before and after the layers. */
    size_t ends_bytes;
    void (*declare_ends)(hr_builder *builder, void *ends);
    /* Makes the residual stream, of any width, from the embedding's rows. */
    hr_buffer (*enter)(hr_pass *pass, const hr_geometry *g, const void *ends, hr_buffer embedded);
    /* Makes the head's input from some rows of the stream, in place of the output norm. */
    hr_buffer (*leave)(hr_pass *pass, const hr_geometry *g, const void *ends, hr_buffer x);
    const hr_mtp_stages *mtp;
} hr_family;

extern const hr_family hr_gemma4_family, hr_llama_family, hr_qwen3_family, hr_qwen35_family,
    hr_qwen4exp_family;

#endif
