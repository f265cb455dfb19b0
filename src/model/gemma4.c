/* Gemma 4: sliding and global attention, with a norm after each block as well as before it. The
 * small models give each layer an embedding of its own, and their later layers borrow keys and
 * values. One model has routed experts beside its dense block. */
#include <math.h>

#include "model/blocks.h"

typedef struct layer {
    hr_attention_block attention;
    hr_ffn_block dense, routed;
    const hr_weight *after_attention, *after_dense, *after_routed, *after_ffn; /* norms */
    const hr_weight *input_gate, *input_out, *after_input;
    const hr_weight *gain;
} layer;

/* What makes the layers' own inputs. */
typedef struct ends {
    const hr_weight *table, *projection, *norm;
} ends;

static void declare_routed(hr_builder *b, layer *w) {
    const hr_geometry *g = b->geometry;
    w->routed.norm = hr_declare_vector(b, "pre_ffw_norm_2", g->width);
    w->routed.router_norm = hr_declare_vector(b, "ffn_gate_inp.scale", g->width);
    hr_declare_router(b, &w->routed);
    w->routed.gains = hr_declare_vector(b, "ffn_down_exps.scale", g->experts);
    w->after_dense = hr_declare_vector(b, "post_ffw_norm_1", g->width);
    w->after_routed = hr_declare_vector(b, "post_ffw_norm_2", g->width);
}

static void declare(hr_builder *b, void *weights) {
    const hr_geometry *g = b->geometry;
    layer *w = weights;
    w->attention = hr_declare_attention(b, HR_QK_NORM | HR_V_NORM);
    w->after_attention = hr_declare_vector(b, "post_attention_norm", g->width);
    w->dense = hr_declare_dense(b);
    if (g->experts) declare_routed(b, w);
    w->after_ffn = hr_declare_vector(b, "post_ffw_norm", g->width);
    w->gain = hr_declare_vector(b, "layer_output_scale", 1);
    if (!g->layer_input_width) return;
    w->input_gate = hr_declare_matrix(b, "inp_gate", g->layer_input_width, g->width);
    w->input_out = hr_declare_matrix(b, "proj", g->width, g->layer_input_width);
    w->after_input = hr_declare_vector(b, "post_norm", g->width);
}

static void declare_ends(hr_builder *b, void *weights) {
    const hr_geometry *g = b->geometry;
    ends *w = weights;
    uint32_t all = g->layers * g->layer_input_width;
    if (!all) return;
    w->projection = hr_declare_matrix(b, "per_layer_model_proj", all, g->width);
    w->norm = hr_declare_vector(b, "per_layer_proj_norm", g->layer_input_width);
    b->weights = &b->store->tables;
    w->table = hr_declare_matrix(b, "per_layer_token_embd", g->vocabulary, all);
    b->weights = &b->store->weights;
}

static void project(hr_pass *pass, hr_input input, const hr_weight *weight, float scale,
                    hr_buffer out) {
    hr_pass_enter(pass, HR_PHASE_PROJECT);
    pass->backend->project(pass, &input,
                           &(hr_projection){.weight = weight, .out = out, .scale = scale}, 1);
}

/* x = (x + the norm of y) * gain */
static void add_normed(hr_pass *pass, const hr_geometry *g, hr_buffer x, hr_buffer y,
                       const hr_weight *norm, const hr_weight *gain) {
    hr_pass_enter(pass, HR_PHASE_OTHER);
    pass->backend->norm(pass, &(hr_norm){y, norm, g->norm_epsilon, true, 1, gain, x});
}

/* Each layer's input is half a row of a table and half a projection of the embedding. */
static hr_buffer enter(hr_pass *pass, const hr_geometry *g, const void *weights, hr_buffer x) {
    const ends *w = weights;
    uint32_t width = g->layer_input_width;
    if (!width) return x;
    pass->aside = hr_pass_buffer(pass, x.rows, g->layers * width);
    pass->backend->embed(pass, w->table, sqrtf((float)width), pass->aside);

    size_t mark = pass->used;
    hr_buffer projected = hr_pass_buffer(pass, x.rows, pass->aside.width);
    project(pass, (hr_input){.rows = x}, w->projection, 1 / sqrtf((float)g->width), projected);
    pass->backend->norm(pass, &(hr_norm){.rows = {projected.address, x.rows * g->layers, width},
                                         .weight = w->norm,
                                         .epsilon = g->norm_epsilon,
                                         .add = true,
                                         .scale = (float)M_SQRT1_2,
                                         .out = {pass->aside.address, x.rows * g->layers, width}});
    pass->used = mark;
    return x;
}

static void mix(hr_pass *pass, const hr_geometry *g, uint32_t index, const void *weights,
                hr_buffer x) {
    const layer *w = weights;
    hr_buffer y = hr_pass_buffer(pass, x.rows, x.width);
    hr_run_attention(pass, g, index, &w->attention, x, &y);
    add_normed(pass, g, x, y, w->after_attention, NULL);
}

static void add_routed(hr_pass *pass, const hr_geometry *g, uint32_t index, const layer *w,
                       hr_buffer x, hr_buffer dense) {
    pass->backend->norm(pass,
                        &(hr_norm){dense, w->after_dense, g->norm_epsilon, false, 1, NULL, dense});
    hr_buffer routed = hr_pass_buffer(pass, x.rows, x.width);
    hr_run_ffn(pass, g, index, &w->routed, x, &routed);
    add_normed(pass, g, dense, routed, w->after_routed, NULL);
}

static void add_layer_input(hr_pass *pass, const hr_geometry *g, uint32_t index, const layer *w,
                            hr_buffer x, hr_buffer y) {
    uint32_t width = g->layer_input_width;
    hr_buffer gate = hr_pass_buffer(pass, x.rows, width), own = hr_pass_buffer(pass, x.rows, width);
    pass->backend->columns(pass, own, 0, pass->aside, index * width, width);
    project(pass, (hr_input){.rows = x}, w->input_gate, 1, gate);
    project(pass, (hr_input){.rows = own, .gate = &gate, .activation = g->activation}, w->input_out,
            1, y);
    add_normed(pass, g, x, y, w->after_input, w->gain);
}

static void feed(hr_pass *pass, const hr_geometry *g, uint32_t index, const void *weights,
                 hr_buffer x) {
    const layer *w = weights;
    hr_buffer y = hr_pass_buffer(pass, x.rows, x.width);
    size_t mark = pass->used;
    hr_run_ffn(pass, g, index, &w->dense, x, &y);
    pass->used = mark;
    if (g->experts) add_routed(pass, g, index, w, x, y);
    add_normed(pass, g, x, y, w->after_ffn, g->layer_input_width ? NULL : w->gain);
    if (g->layer_input_width) add_layer_input(pass, g, index, w, x, y);
}

const hr_family hr_gemma4_family = {.layer_bytes = sizeof(layer),
                                    .declare = declare,
                                    .mix = mix,
                                    .feed = feed,
                                    .ends_bytes = sizeof(ends),
                                    .declare_ends = declare_ends,
                                    .enter = enter};
