/* Gemma 4's vision tower: layers like the text model's over a grid of patches, with no mask. */
#include "model/tower.h"

enum {
    COLOURS = 3,
    /* A picture can have 10,080 patches, whose wide rows are better not all held at once. */
    FFN_ROWS = 1296,
    PLACES_AT_ONCE = 64,
};

typedef struct layer {
    const hr_weight *before_attention, *q_norm, *k_norm, *after_attention, *before_ffn, *after_ffn;
    hr_linear_weights q, k, v, out, gate, up, down;
} layer;

typedef struct ends {
    hr_linear_weights patches, projection;
    const hr_weight *positions, *bias, *scale;
} ends;

static uint32_t patch_values(const hr_tower_shape *t) {
    return t->patch * t->patch * COLOURS;
}

static void declare_input(hr_tower_builder *b, void *weights) {
    const hr_tower_shape *t = b->shape;
    ends *w = weights;
    w->patches = hr_tower_linear(b, "patch_embd", t->width, patch_values(t));
    hr_weights *stage = b->weights;
    b->weights = b->table;
    w->positions = hr_tower_weight(b, "position_embd", 2 * t->positions, t->width, HR_AS_STORED);
    b->weights = stage;
}

static void declare_layer(hr_tower_builder *b, void *weights) {
    const hr_tower_shape *t = b->shape;
    layer *w = weights;
    w->before_attention = hr_tower_vector(b, "ln1", t->width);
    w->q = hr_tower_linear(b, "attn_q", t->heads * t->head_size, t->width);
    w->k = hr_tower_linear(b, "attn_k", t->kv_heads * t->head_size, t->width);
    w->v = hr_tower_linear(b, "attn_v", t->kv_heads * t->head_size, t->width);
    w->q_norm = hr_tower_vector(b, "attn_q_norm", t->head_size);
    w->k_norm = hr_tower_vector(b, "attn_k_norm", t->head_size);
    w->out = hr_tower_linear(b, "attn_out", t->width, t->heads * t->head_size);
    w->after_attention = hr_tower_vector(b, "attn_post_norm", t->width);
    w->before_ffn = hr_tower_vector(b, "ln2", t->width);
    w->gate = hr_tower_linear(b, "ffn_gate", t->ffn_width, t->width);
    w->up = hr_tower_linear(b, "ffn_up", t->ffn_width, t->width);
    w->down = hr_tower_linear(b, "ffn_down", t->width, t->ffn_width);
    w->after_ffn = hr_tower_vector(b, "ffn_post_norm", t->width);
}

static void declare_output(hr_tower_builder *b, void *weights) {
    const hr_tower_shape *t = b->shape;
    ends *w = weights;
    w->projection = hr_tower_linear(b, "projection", t->text_width, t->width);
    if (!hr_tower_has(b->source, (hr_tower_name){HR_VISION, HR_NO_LAYER, "std_bias", NULL})) return;
    w->bias = hr_tower_vector(b, "std_bias", t->width);
    w->scale = hr_tower_vector(b, "std_scale", t->width);
}

/* Brings the pixels to between -1 and 1, in the order of the weights. */
static hr_buffer upload_patches(hr_pass *pass, const hr_tower_shape *t, hr_features features) {
    hr_buffer patches = hr_pass_buffer(pass, features.rows, patch_values(t));
    size_t pixels = (size_t)t->patch * t->patch;
    for (uint32_t row = 0; hr_pass_live(pass) && row < patches.rows; row++) {
        const float *given = features.values + (size_t)row * patches.width;
        float values[HR_MAX_PATCH * HR_MAX_PATCH * COLOURS];
        for (size_t i = 0; i < patches.width; i++)
            values[t->planar ? i % COLOURS * pixels + i / COLOURS : i] = 2 * given[i] - 1;
        pass->backend->upload(pass->backend, hr_buffer_rows(patches, row, 1).address, values,
                              patches.width * sizeof *values);
    }
    return patches;
}

static hr_buffer read_positions(hr_pass *pass, const hr_weight *table, uint32_t first,
                                uint32_t count) {
    hr_buffer rows = hr_pass_buffer(pass, count, table->matrix.layout.cols);
    hr_token ids[PLACES_AT_ONCE];
    pass->batch.tokens = ids;
    for (uint32_t at = 0; at < count; at += PLACES_AT_ONCE) {
        for (uint32_t i = 0; i < PLACES_AT_ONCE; i++)
            ids[i] = (hr_token)(first + at + i);
        pass->backend->embed(pass, table, 1,
                             hr_buffer_rows(rows, at, HR_MIN(count - at, PLACES_AT_ONCE)));
    }
    pass->batch.tokens = NULL;
    return rows;
}

static hr_tower_rows enter(hr_pass *pass, const hr_tower_shape *t, const void *weights,
                           hr_features features) {
    const ends *w = weights;
    hr_buffer x = hr_pass_buffer(pass, features.rows, t->width);
    size_t mark = pass->used;
    hr_run_linear(pass, (hr_linear){&w->patches, upload_patches(pass, t, features), .out = x});
    hr_buffer across = read_positions(pass, w->positions, 0, features.columns);
    hr_buffer down = read_positions(pass, w->positions, t->positions, x.rows / features.columns);
    pass->backend->towers->add_positions(pass, x, across, down);
    pass->used = mark;
    return (hr_tower_rows){.x = x, .columns = features.columns};
}

static hr_buffer project_normed(hr_pass *pass, const hr_tower_shape *t,
                                const hr_linear_weights *weights, const hr_weight *norm,
                                hr_buffer x) {
    return hr_run_linear(pass, (hr_linear){weights, x, t->epsilon, .norm = norm});
}

static void add_normed(hr_pass *pass, const hr_tower_shape *t, hr_buffer x, hr_buffer y,
                       const hr_weight *norm) {
    pass->backend->norm(pass, &(hr_norm){y, norm, t->epsilon, true, 1, NULL, x});
}

static void attend(hr_pass *pass, const hr_tower_shape *t, const layer *w, hr_tower_rows rows) {
    hr_grid_attention op = {t, rows.columns, w->q_norm, .k_norm = w->k_norm};
    op.q = project_normed(pass, t, &w->q, w->before_attention, rows.x);
    size_t mark = pass->used;
    op.k = project_normed(pass, t, &w->k, w->before_attention, rows.x);
    op.v = project_normed(pass, t, &w->v, w->before_attention, rows.x);
    pass->backend->towers->attend_grid(pass, &op);
    pass->used = mark;
    hr_buffer y = hr_run_linear(pass, (hr_linear){&w->out, .rows = op.q});
    add_normed(pass, t, rows.x, y, w->after_attention);
}

static void feed(hr_pass *pass, const hr_tower_shape *t, const layer *w, hr_buffer x) {
    hr_buffer gate = project_normed(pass, t, &w->gate, w->before_ffn, x);
    hr_buffer up = project_normed(pass, t, &w->up, w->before_ffn, x);
    add_normed(pass, t, x, hr_run_linear(pass, (hr_linear){&w->down, up, .gate = &gate}),
               w->after_ffn);
}

static void run_layer(hr_pass *pass, const hr_tower_shape *t, const void *weights,
                      hr_tower_rows rows) {
    size_t mark = pass->used;
    attend(pass, t, weights, rows);
    uint32_t all = rows.x.rows, step = (uint32_t)hr_div_up(all, hr_div_up(all, FFN_ROWS));
    for (uint32_t first = 0; first < all; first += step) {
        pass->used = mark;
        feed(pass, t, weights, hr_buffer_rows(rows.x, first, HR_MIN(all - first, step)));
    }
}

static hr_buffer leave(hr_pass *pass, const hr_tower_shape *t, const void *weights,
                       hr_tower_rows rows) {
    const ends *w = weights;
    hr_buffer pooled = hr_pass_buffer(pass, rows.x.rows / (t->pool * t->pool), t->width);
    pass->backend->towers->pool(
        pass, &(hr_pooling){rows.columns, t->pool, w->bias, w->scale, rows.x, pooled});
    return project_normed(pass, t, &w->projection, NULL, pooled);
}

const hr_tower_kind hr_vision_tower = {.ends_bytes = sizeof(ends),
                                       .layer_bytes = sizeof(layer),
                                       .declare_input = declare_input,
                                       .declare_layer = declare_layer,
                                       .declare_output = declare_output,
                                       .enter = enter,
                                       .layer = run_layer,
                                       .leave = leave};
