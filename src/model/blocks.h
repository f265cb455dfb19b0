/* The blocks that families are made of. Each norms the residual stream `x` and adds its result to
 * it or, if there is an `out`, writes its result there and leaves `x` alone. */
#ifndef HR_MODEL_BLOCKS_H
#define HR_MODEL_BLOCKS_H

#include "model/family.h"

const hr_weight *hr_declare(hr_builder *b, const char *name, uint32_t rows, uint32_t cols,
                            hr_weight_use use);
const hr_weight *hr_declare_matrix(hr_builder *b, const char *name, uint32_t rows, uint32_t cols);
const hr_weight *hr_declare_vector(hr_builder *b, const char *name, uint32_t size);

/* The norm of `x`, in a new buffer. */
hr_buffer hr_run_norm(hr_pass *pass, const hr_geometry *g, const hr_weight *norm, hr_buffer x);

enum { HR_QK_NORM = 1, HR_OUTPUT_GATE = 2, HR_V_NORM = 4, HR_INDEXED = 8 };

typedef struct hr_attention_block {
    const hr_weight *norm, *q, *k, *v, *out, *q_norm, *k_norm;
    bool gated, norm_values;
    struct {
        const hr_weight *q, *k, *q_norm, *k_norm;
    } index; /* of sparse attention */
} hr_attention_block;

hr_attention_block hr_declare_attention(hr_builder *b, unsigned features);
void hr_run_attention(hr_pass *pass, const hr_geometry *g, uint32_t layer,
                      const hr_attention_block *w, hr_buffer x, const hr_buffer *out);

typedef struct hr_delta_block {
    const hr_weight *norm, *qkv, *z, *alpha, *beta, *conv, *decay, *decay_bias, *out_norm, *out;
} hr_delta_block;

hr_delta_block hr_declare_delta(hr_builder *b);
void hr_run_delta(hr_pass *pass, const hr_geometry *g, uint32_t layer, const hr_delta_block *w,
                  hr_buffer x, const hr_buffer *out);

/* Dense, or routed experts with or without a shared one, as the geometry says. */
typedef struct hr_ffn_block {
    const hr_weight *norm, *router, *shared_gate;
    const hr_weight *part[HR_EXPERT_PARTS]; /* of the dense block or the shared expert */
    /* Optional: the router's own norm, which comes with 1 / sqrt(width), and the experts' gains. */
    const hr_weight *router_norm, *gains;
} hr_ffn_block;

/* After the block's norms. Also names it for look-ahead, which gives it the layer before's rows. */
void hr_declare_router(hr_builder *b, hr_ffn_block *w);

hr_ffn_block hr_declare_ffn(hr_builder *b);
hr_ffn_block hr_declare_dense(hr_builder *b); /* even in a model with experts */
void hr_run_ffn(hr_pass *pass, const hr_geometry *g, uint32_t layer, const hr_ffn_block *w,
                hr_buffer x, const hr_buffer *out);

#endif
