#include "model/blocks.h"

#include <math.h>
#include <stdio.h>

const hr_weight *hr_declare(hr_builder *b, const char *name, uint32_t rows, uint32_t cols,
                            hr_weight_use use) {
    hr_tensor tensor;
    if (b->error.status != HR_OK ||
        !hr_catalogue_tensor(b->catalogue, b->layer, name, rows, cols, &tensor, &b->error))
        return NULL;
    for (hr_plane plane = 0; plane < HR_PLANES; plane++)
        tensor.place[plane].file += b->first_file;
    hr_weight *weight = hr_weights_add(b->weights, &tensor, use, &b->error);
    if (!weight) return NULL;
    snprintf(weight->name, sizeof weight->name, "%s", name);
    weight->layer = b->layer;
    return weight;
}

const hr_weight *hr_declare_matrix(hr_builder *b, const char *name, uint32_t rows, uint32_t cols) {
    return hr_declare(b, name, rows, cols, HR_AS_STORED);
}

const hr_weight *hr_declare_vector(hr_builder *b, const char *name, uint32_t size) {
    return hr_declare(b, name, 1, size, HR_AS_FLOATS);
}

static const hr_weight *declare_input_norm(hr_builder *b, const char *name) {
    return b->unnormed ? NULL : hr_declare_vector(b, name, b->geometry->width);
}

static hr_input normed(hr_buffer x, const hr_weight *norm, const hr_geometry *g) {
    return (hr_input){.rows = x, .norm = norm, .epsilon = g->norm_epsilon};
}

hr_buffer hr_run_norm(hr_pass *pass, const hr_geometry *g, const hr_weight *norm, hr_buffer x) {
    hr_norm op = {x, norm, g->norm_epsilon, .scale = 1,
                  .out = hr_pass_buffer(pass, x.rows, x.width)};
    pass->backend->norm(pass, &op);
    return op.out;
}

/* A projection into a new buffer. */
static hr_projection into_new(hr_pass *pass, const hr_weight *weight, hr_buffer x) {
    return (hr_projection){weight, hr_pass_buffer(pass, x.rows, weight->matrix.layout.rows), 1,
                           false};
}

static void project(hr_pass *pass, hr_input input, const hr_projection *list, size_t count) {
    hr_pass_enter(pass, HR_PHASE_PROJECT);
    pass->backend->project(pass, &input, list, count);
}

static void project_result(hr_pass *pass, const hr_geometry *g, const hr_weight *weight,
                           hr_input input, hr_buffer x, const hr_buffer *out) {
    project(pass, input, &(hr_projection){weight, out ? *out : x, g->residual_scale, !out}, 1);
}

/* ---- Attention ----------------------------------------------------------------------------- */

hr_attention_block hr_declare_attention(hr_builder *b, unsigned features) {
    uint32_t layer = (uint32_t)b->layer;
    const hr_attention_shape *shape = hr_attention_of(b->geometry, layer);
    bool own = !hr_borrows(b->geometry, layer);
    uint32_t width = b->geometry->width;
    uint32_t q = shape->heads * shape->head_size, kv = shape->kv_heads * shape->head_size;
    hr_attention_block w = {.gated = features & HR_OUTPUT_GATE,
                            .norm_values = features & HR_V_NORM};
    w.norm = declare_input_norm(b, "attn_norm");
    w.q = hr_declare_matrix(b, "attn_q", w.gated ? 2 * q : q, width);
    if (own) w.k = hr_declare_matrix(b, "attn_k", kv, width);
    if (own && !b->geometry->keys_are_values[layer])
        w.v = hr_declare_matrix(b, "attn_v", kv, width);
    w.out = hr_declare_matrix(b, "attn_output", width, q);
    if (features & HR_QK_NORM) {
        w.q_norm = hr_declare_vector(b, "attn_q_norm", shape->head_size);
        if (own) w.k_norm = hr_declare_vector(b, "attn_k_norm", shape->head_size);
    }
    if (features & HR_INDEXED) {
        const hr_index_shape *index = &b->geometry->index;
        w.index.q = hr_declare_matrix(b, "indexer.q_proj", index->heads * index->head_size, width);
        w.index.k = hr_declare_matrix(b, "indexer.k_proj", index->head_size, width);
        w.index.q_norm = hr_declare_vector(b, "indexer.q_norm", index->head_size);
        w.index.k_norm = hr_declare_vector(b, "indexer.k_norm", index->head_size);
    }
    return w;
}

static void attend_sparse(hr_pass *pass, const hr_geometry *g, const hr_attention_block *w,
                          hr_attention op, hr_buffer x) {
    hr_projection in[] = {into_new(pass, w->index.q, x), into_new(pass, w->index.k, x)};
    project(pass, normed(x, w->norm, g), in, HR_COUNT(in));
    op.indexer = &(hr_indexer){&g->index, w->index.q_norm, w->index.k_norm, in[0].out, in[1].out};
    hr_pass_enter(pass, HR_PHASE_ATTENTION);
    pass->backend->attend_sparse(pass, &op);
}

void hr_run_attention(hr_pass *pass, const hr_geometry *g, uint32_t layer,
                      const hr_attention_block *w, hr_buffer x, const hr_buffer *out) {
    hr_projection in[3] = {into_new(pass, w->q, x)};
    size_t count = 1;
    if (w->k) in[count++] = into_new(pass, w->k, x);
    if (w->v) in[count++] = into_new(pass, w->v, x);
    project(pass, normed(x, w->norm, g), in + pass->only_appends, count - pass->only_appends);

    hr_attention op = {.shape = hr_attention_of(g, layer),
                       .q_norm = w->q_norm,
                       .k_norm = w->k_norm,
                       .epsilon = g->norm_epsilon,
                       .gated = w->gated,
                       .norm_values = w->norm_values,
                       .borrows = hr_borrows(g, layer),
                       .drafts = g->target,
                       .only_appends = pass->only_appends,
                       .layer = hr_lender(g, layer),
                       .q = in[0].out,
                       .k = in[1].out,
                       .v = in[w->v ? 2 : 1].out,
                       .out = hr_pass_buffer(pass, x.rows, w->out->matrix.layout.cols)};
    hr_pass_enter(pass, HR_PHASE_ATTENTION);
    if (w->index.q)
        attend_sparse(pass, g, w, op, x);
    else
        pass->backend->attend(pass, &op);
    if (!op.only_appends) project_result(pass, g, w->out, (hr_input){.rows = op.out}, x, out);
}

/* ---- Gated delta net ----------------------------------------------------------------------- */

hr_delta_block hr_declare_delta(hr_builder *b) {
    const hr_delta_shape *shape = &b->geometry->delta;
    uint32_t width = b->geometry->width, values = shape->value_heads * shape->value_size;
    uint32_t channels = 2 * shape->key_heads * shape->key_size + values;
    hr_delta_block w;
    w.norm = declare_input_norm(b, "attn_norm");
    w.qkv = hr_declare_matrix(b, "attn_qkv", channels, width);
    w.z = hr_declare_matrix(b, "attn_gate", values, width);
    w.alpha = hr_declare_matrix(b, "ssm_alpha", shape->value_heads, width);
    w.beta = hr_declare_matrix(b, "ssm_beta", shape->value_heads, width);
    w.conv = hr_declare(b, "ssm_conv1d", channels, shape->conv, HR_AS_TRANSPOSED);
    w.decay = hr_declare_vector(b, "ssm_a", shape->value_heads);
    w.decay_bias = hr_declare_vector(b, "ssm_dt.bias", shape->value_heads);
    w.out_norm = hr_declare_vector(b, "ssm_norm", shape->value_size);
    w.out = hr_declare_matrix(b, "ssm_out", width, values);
    return w;
}

void hr_run_delta(hr_pass *pass, const hr_geometry *g, uint32_t layer, const hr_delta_block *w,
                  hr_buffer x, const hr_buffer *out) {
    hr_projection in[] = {into_new(pass, w->qkv, x), into_new(pass, w->z, x),
                          into_new(pass, w->alpha, x), into_new(pass, w->beta, x)};
    project(pass, normed(x, w->norm, g), in, HR_COUNT(in));

    hr_delta op = {.shape = &g->delta,
                   .conv = w->conv,
                   .decay = w->decay,
                   .decay_bias = w->decay_bias,
                   .norm = w->out_norm,
                   .epsilon = g->norm_epsilon,
                   .layer = layer,
                   .qkv = in[0].out,
                   .z = in[1].out,
                   .alpha = in[2].out,
                   .beta = in[3].out,
                   .out = hr_pass_buffer(pass, x.rows, w->out->matrix.layout.cols)};
    hr_pass_enter(pass, HR_PHASE_DELTA);
    pass->backend->delta(pass, &op);
    project_result(pass, g, w->out, (hr_input){.rows = op.out}, x, out);
}

/* ---- Feed-forward -------------------------------------------------------------------------- */

hr_ffn_block hr_declare_dense(hr_builder *b) {
    const hr_geometry *g = b->geometry;
    uint32_t hidden = g->dense_width[b->layer] ? g->dense_width[b->layer] : g->ffn_width;
    hr_ffn_block w = {.norm = declare_input_norm(b, "ffn_norm")};
    w.part[HR_GATE] = hr_declare_matrix(b, "ffn_gate", hidden, g->width);
    w.part[HR_UP] = hr_declare_matrix(b, "ffn_up", hidden, g->width);
    w.part[HR_DOWN] = hr_declare_matrix(b, "ffn_down", g->width, hidden);
    return w;
}

static float router_scale(const hr_geometry *g, const hr_ffn_block *w) {
    return w->router_norm ? 1 / sqrtf((float)g->width) : 1;
}

void hr_declare_router(hr_builder *b, hr_ffn_block *w) {
    const hr_geometry *g = b->geometry;
    w->router = hr_declare_matrix(b, "ffn_gate_inp", g->experts, g->width);
    if (b->layer > 0 && b->layer < (int)g->layers)
        b->store->routers[b->layer] =
            (hr_router){w->router, w->router_norm ? w->router_norm : w->norm, router_scale(g, w)};
}

hr_ffn_block hr_declare_ffn(hr_builder *b) {
    const hr_geometry *g = b->geometry;
    if (!g->experts) return hr_declare_dense(b);
    hr_ffn_block w = {.norm = declare_input_norm(b, "ffn_norm")};
    hr_declare_router(b, &w);
    if (!g->shared_width) return w;
    w.shared_gate = hr_declare_matrix(b, "ffn_gate_inp_shexp", 1, g->width);
    w.part[HR_GATE] = hr_declare_matrix(b, "ffn_gate_shexp", g->shared_width, g->width);
    w.part[HR_UP] = hr_declare_matrix(b, "ffn_up_shexp", g->shared_width, g->width);
    w.part[HR_DOWN] = hr_declare_matrix(b, "ffn_down_shexp", g->width, g->shared_width);
    return w;
}

static void run_dense(hr_pass *pass, const hr_geometry *g, const hr_ffn_block *w, hr_buffer x,
                      const hr_buffer *out) {
    hr_projection in[] = {into_new(pass, w->part[HR_GATE], x), into_new(pass, w->part[HR_UP], x)};
    project(pass, normed(x, w->norm, g), in, HR_COUNT(in));
    project_result(pass, g, w->part[HR_DOWN],
                   (hr_input){.rows = in[1].out, .gate = &in[0].out, .activation = g->activation},
                   x, out);
}

static void run_experts(hr_pass *pass, const hr_geometry *g, uint32_t layer, const hr_ffn_block *w,
                        hr_buffer x, const hr_buffer *out) {
    hr_projection in[2] = {into_new(pass, w->router, x)};
    if (w->shared_gate) in[1] = into_new(pass, w->shared_gate, x);
    hr_experts op = {.layer = layer,
                     .count = g->experts,
                     .input = normed(x, w->norm, g),
                     .activation = g->activation,
                     .gains = w->gains,
                     .routes = {hr_pass_buffer(pass, x.rows, g->experts_used),
                                hr_pass_buffer(pass, x.rows, g->experts_used)},
                     .shared = w->shared_gate ? w->part : NULL,
                     .shared_gate = in[1].out,
                     .scale = g->residual_scale,
                     .out = out ? *out : x,
                     .overwrite = out};
    hr_pass_enter(pass, HR_PHASE_ROUTE);
    hr_input to_route = w->router_norm ? normed(x, w->router_norm, g) : op.input;
    if (w->router_norm) in[0].scale = router_scale(g, w);
    pass->backend->project(pass, &to_route, in, w->shared_gate ? 2 : 1);
    pass->backend->route(pass, layer, in[0].out, g->renormalise, op.routes);
    hr_pass_enter(pass, HR_PHASE_EXPERTS);
    pass->backend->experts(pass, &op);
}

void hr_run_ffn(hr_pass *pass, const hr_geometry *g, uint32_t layer, const hr_ffn_block *w,
                hr_buffer x, const hr_buffer *out) {
    if (w->router)
        run_experts(pass, g, layer, w, x, out);
    else
        run_dense(pass, g, w, x, out);
}
