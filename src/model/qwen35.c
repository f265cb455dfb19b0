/* Qwen3.5 and 3.6: gated delta nets, with gated attention every few layers. The feed-forward block
 * is dense, or routed experts beside a gated shared one. */
#include "model/blocks.h"

typedef struct layer {
    union {
        hr_attention_block attention;
        hr_delta_block delta;
    };
    hr_ffn_block ffn;
} layer;

static void declare(hr_builder *b, void *weights) {
    layer *w = weights;
    if (b->geometry->mixer[b->layer] == HR_MIXER_DELTA)
        w->delta = hr_declare_delta(b);
    else
        w->attention = hr_declare_attention(b, HR_QK_NORM | HR_OUTPUT_GATE);
    w->ffn = hr_declare_ffn(b);
}

static void mix(hr_pass *pass, const hr_geometry *g, uint32_t index, const void *w, hr_buffer x) {
    if (g->mixer[index] == HR_MIXER_DELTA)
        hr_run_delta(pass, g, index, &((const layer *)w)->delta, x, NULL);
    else
        hr_run_attention(pass, g, index, &((const layer *)w)->attention, x, NULL);
}

static void feed(hr_pass *pass, const hr_geometry *g, uint32_t index, const void *w, hr_buffer x) {
    hr_run_ffn(pass, g, index, &((const layer *)w)->ffn, x, NULL);
}

/* ---- The MTP head -------------------------------------------------------------------------- */

typedef struct mtp_stages {
    const hr_weight *token_norm, *hidden_norm, *fusion, *last_norm;
} mtp_stages;

static void declare_mtp(hr_builder *b, void *stages) {
    mtp_stages *w = stages;
    uint32_t width = b->geometry->width;
    w->token_norm = hr_declare_vector(b, "nextn.enorm", width);
    w->hidden_norm = hr_declare_vector(b, "nextn.hnorm", width);
    w->fusion = hr_declare_matrix(b, "nextn.eh_proj", width, 2 * width);
    w->last_norm = hr_declare_vector(b, "nextn.shared_head_norm", width);
}

static hr_buffer fuse(hr_pass *pass, const hr_geometry *g, const void *stages, hr_buffer embedded,
                      hr_buffer hidden) {
    const mtp_stages *w = stages;
    size_t mark = pass->used;
    hr_input both = {.rows = hr_pass_buffer(pass, embedded.rows, 2 * g->width)};
    pass->backend->columns(pass, both.rows, 0, hr_run_norm(pass, g, w->token_norm, embedded), 0,
                           g->width);
    pass->backend->columns(pass, both.rows, g->width, hr_run_norm(pass, g, w->hidden_norm, hidden),
                           0, g->width);
    pass->backend->project(pass, &both, &(hr_projection){w->fusion, embedded, 1, false}, 1);
    pass->used = mark;
    return embedded;
}

static hr_buffer leave_mtp(hr_pass *pass, const hr_geometry *g, const void *stages, hr_buffer x) {
    return hr_run_norm(pass, g, ((const mtp_stages *)stages)->last_norm, x);
}

static const hr_mtp_stages mtp = {sizeof(mtp_stages), declare_mtp, fuse, leave_mtp};

const hr_family hr_qwen35_family = {
    .layer_bytes = sizeof(layer), .declare = declare, .mix = mix, .feed = feed, .mtp = &mtp};
