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

const hr_family hr_qwen35_family = {
    .layer_bytes = sizeof(layer), .declare = declare, .mix = mix, .feed = feed};
