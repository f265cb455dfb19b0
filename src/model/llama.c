/* The plain transformer: Llama, Qwen3 (which norms queries and keys) and Granite (whose multipliers
 * are in the geometry), each dense or with experts. */
#include "model/blocks.h"

typedef struct layer {
    hr_attention_block attention;
    hr_ffn_block ffn;
} layer;

static void declare_llama(hr_builder *b, void *weights) {
    layer *w = weights;
    w->attention = hr_declare_attention(b, 0);
    w->ffn = hr_declare_ffn(b);
}

static void declare_qwen3(hr_builder *b, void *weights) {
    layer *w = weights;
    w->attention = hr_declare_attention(b, HR_QK_NORM);
    w->ffn = hr_declare_ffn(b);
}

static void mix(hr_pass *pass, const hr_geometry *g, uint32_t index, const void *w, hr_buffer x) {
    hr_run_attention(pass, g, index, &((const layer *)w)->attention, x, NULL);
}

static void feed(hr_pass *pass, const hr_geometry *g, uint32_t index, const void *w, hr_buffer x) {
    hr_run_ffn(pass, g, index, &((const layer *)w)->ffn, x, NULL);
}

const hr_family hr_llama_family = {
    .layer_bytes = sizeof(layer), .declare = declare_llama, .mix = mix, .feed = feed};
const hr_family hr_qwen3_family = {
    .layer_bytes = sizeof(layer), .declare = declare_qwen3, .mix = mix, .feed = feed};
