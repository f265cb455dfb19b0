/* Gemma 4's audio tower: two convolutions that leave a quarter of the frames, then a conformer. */
#include <math.h>

#include "model/tower.h"

enum { FILTER_AREA = 9, VALUES_AT_ONCE = 256 };

/* The reference gives config.json's epsilon to the norms around convolutions, and to the last. */
static const float EPSILON = 1e-6F;

typedef struct ffn {
    const hr_weight *before, *after;
    hr_linear_weights up, down;
} ffn;

typedef struct layer {
    ffn first, second;
    const hr_weight *before_attention, *q_gains, *after_attention;
    hr_linear_weights q, k, v, distances, out;
    const hr_weight *before_convolution, *filters, *after_filters;
    hr_linear_weights widen, mix;
    const hr_weight *last_norm;
} layer;

typedef struct ends {
    const hr_weight *filters[2], *norms[2];
    hr_linear_weights input, output, projection;
} ends;

static uint32_t halved(uint32_t count) {
    return (count + 1) / 2;
}

/* ---- Declaring ----------------------------------------------------------------------------- */

static void declare_input(hr_tower_builder *b, void *weights) {
    const hr_tower_shape *t = b->shape;
    ends *w = weights;
    w->filters[0] = hr_tower_weight(b, "conv1d.0", t->channels[0], FILTER_AREA, HR_AS_FLOATS);
    w->norms[0] = hr_tower_vector(b, "conv1d.0.norm", t->channels[0]);
    w->filters[1] =
        hr_tower_weight(b, "conv1d.1", t->channels[1], t->channels[0] * FILTER_AREA, HR_AS_FLOATS);
    w->norms[1] = hr_tower_vector(b, "conv1d.1.norm", t->channels[1]);
    w->input = hr_tower_linear(b, "input_projection", t->width,
                               halved(halved(t->mel_bins)) * t->channels[1]);
}

static ffn declare_ffn(hr_tower_builder *b, bool second) {
    const hr_tower_shape *t = b->shape;
    ffn w = {.before = hr_tower_vector(b, second ? "ffn_norm_1" : "ffn_norm", t->width)};
    w.up = hr_tower_linear(b, second ? "ffn_up_1" : "ffn_up", t->ffn_width, t->width);
    w.down = hr_tower_linear(b, second ? "ffn_down_1" : "ffn_down", t->width, t->ffn_width);
    w.after = hr_tower_vector(b, second ? "ffn_post_norm_1" : "ffn_post_norm", t->width);
    return w;
}

static void declare_layer(hr_tower_builder *b, void *weights) {
    const hr_tower_shape *t = b->shape;
    uint32_t width = t->width, heads = t->heads * t->head_size;
    layer *w = weights;
    w->first = declare_ffn(b, false);
    w->before_attention = hr_tower_vector(b, "attn_pre_norm", width);
    w->q = hr_tower_linear(b, "attn_q", heads, width);
    w->k = hr_tower_linear(b, "attn_k", heads, width);
    w->v = hr_tower_linear(b, "attn_v", heads, width);
    w->distances = hr_tower_linear(b, "attn_k_rel", heads, width);
    w->q_gains = hr_tower_vector(b, "per_dim_scale", t->head_size);
    w->out = hr_tower_linear(b, "attn_out", width, heads);
    w->after_attention = hr_tower_vector(b, "attn_post_norm", width);
    w->before_convolution = hr_tower_vector(b, "conv_norm", width);
    w->widen = hr_tower_linear(b, "conv_pw1", 2 * width, width);
    w->filters = hr_tower_weight(b, "conv_dw", width, t->taps, HR_AS_TRANSPOSED);
    w->after_filters = hr_tower_vector(b, "norm_conv", width);
    w->mix = hr_tower_linear(b, "conv_pw2", width, width);
    w->second = declare_ffn(b, true);
    w->last_norm = hr_tower_vector(b, "ln2", width);
}

static void declare_output(hr_tower_builder *b, void *weights) {
    const hr_tower_shape *t = b->shape;
    ends *w = weights;
    w->output = hr_tower_linear(b, "pre_encode.out", t->out_width, t->width);
    w->projection = hr_tower_linear(b, "projection", t->text_width, t->out_width);
}

/* ---- Running ------------------------------------------------------------------------------- */

/* Sines, then cosines, of wavelengths from 1 to 10,000. The reference pads with zeros. */
static float sinusoid(int32_t position, uint32_t index, uint32_t width) {
    uint32_t half = HR_MAX(width / 2, 1);
    double angle = position * pow(1e4, -(double)(index % half) / HR_MAX(half - 1, 1));
    return position < 0 ? 0 : (float)(index < half ? sin(angle) : cos(angle));
}

static hr_buffer upload_distances(hr_pass *pass, const hr_tower_shape *t) {
    hr_buffer rows = hr_pass_buffer(pass, t->reach, t->width);
    uint32_t count = rows.rows * rows.width;
    for (uint32_t at = 0; hr_pass_live(pass) && at < count; at += VALUES_AT_ONCE) {
        float values[VALUES_AT_ONCE];
        uint32_t n = HR_MIN(count - at, VALUES_AT_ONCE);
        for (uint32_t i = at; i < at + n; i++)
            values[i - at] = sinusoid(t->nearest + (int32_t)(i / t->width), i % t->width, t->width);
        pass->backend->upload(pass->backend, rows.address + at * sizeof *values, values,
                              n * sizeof *values);
    }
    return rows;
}

static hr_tower_rows enter(hr_pass *pass, const hr_tower_shape *t, const void *weights,
                           hr_features features) {
    const ends *w = weights;
    hr_tower_rows out = {.x = hr_pass_buffer(pass, halved(halved(features.rows)), t->width)};
    out.distances = upload_distances(pass, t);
    size_t mark = pass->used;
    hr_buffer rows = hr_pass_buffer(pass, features.rows, t->mel_bins);
    if (hr_pass_live(pass))
        pass->backend->upload(pass->backend, rows.address, features.values,
                              (size_t)rows.rows * rows.width * sizeof(float));
    for (uint32_t i = 0, bins = halved(t->mel_bins); i < 2; i++, bins = halved(bins)) {
        hr_buffer fewer = hr_pass_buffer(pass, halved(rows.rows), bins * t->channels[i]);
        pass->backend->towers->subsample(
            pass, &(hr_subsampling){t, w->filters[i], w->norms[i], rows, fewer});
        rows = fewer;
    }
    hr_run_linear(pass, (hr_linear){&w->input, rows, .out = out.x});
    pass->used = mark;
    return out;
}

static void feed(hr_pass *pass, const hr_tower_shape *t, const ffn *w, hr_buffer x) {
    size_t mark = pass->used;
    hr_buffer up = hr_run_linear(pass, (hr_linear){&w->up, x, EPSILON, .norm = w->before});
    hr_buffer y = hr_run_linear(pass, (hr_linear){&w->down, up, .silu = true});
    pass->backend->norm(pass, &(hr_norm){y, w->after, EPSILON, false, 1, NULL, y});
    pass->backend->towers->add(pass, x, y, t->ffn_share);
    pass->used = mark;
}

static void attend(hr_pass *pass, const hr_tower_shape *t, const layer *w, hr_tower_rows rows) {
    size_t mark = pass->used;
    hr_buffer x = rows.x;
    hr_recent_attention op = {t, w->q_gains, (float)(1 / (sqrt(t->head_size) * M_LN2)),
                              .k_scale = (float)log2(1 + M_E)};
    op.distances = hr_run_linear(pass, (hr_linear){&w->distances, .rows = rows.distances});
    op.q = hr_run_linear(pass, (hr_linear){&w->q, x, EPSILON, .norm = w->before_attention});
    op.k = hr_run_linear(pass, (hr_linear){&w->k, x, EPSILON, .norm = w->before_attention});
    op.v = hr_run_linear(pass, (hr_linear){&w->v, x, EPSILON, .norm = w->before_attention});
    pass->backend->towers->attend_recent(pass, &op);
    hr_buffer y = hr_run_linear(pass, (hr_linear){&w->out, .rows = op.q});
    pass->backend->norm(pass, &(hr_norm){y, w->after_attention, EPSILON, true, 1, NULL, x});
    pass->used = mark;
}

static void convolve(hr_pass *pass, const hr_tower_shape *t, const layer *w, hr_buffer x) {
    size_t mark = pass->used;
    hr_buffer wide =
        hr_run_linear(pass, (hr_linear){&w->widen, x, t->epsilon, .norm = w->before_convolution});
    hr_buffer filtered = hr_pass_buffer(pass, x.rows, x.width);
    pass->backend->towers->convolve_gated(pass, w->filters, wide, filtered);
    hr_buffer y = hr_run_linear(
        pass, (hr_linear){&w->mix, filtered, t->epsilon, w->after_filters, .silu = true});
    pass->backend->towers->add(pass, x, y, 1);
    pass->used = mark;
}

static void run_layer(hr_pass *pass, const hr_tower_shape *t, const void *weights,
                      hr_tower_rows rows) {
    const layer *w = weights;
    feed(pass, t, &w->first, rows.x);
    attend(pass, t, w, rows);
    convolve(pass, t, w, rows.x);
    feed(pass, t, &w->second, rows.x);
    pass->backend->norm(pass, &(hr_norm){rows.x, w->last_norm, EPSILON, false, 1, NULL, rows.x});
}

static hr_buffer leave(hr_pass *pass, const hr_tower_shape *t, const void *weights,
                       hr_tower_rows rows) {
    const ends *w = weights;
    hr_buffer y = hr_run_linear(pass, (hr_linear){&w->output, .rows = rows.x});
    return hr_run_linear(pass, (hr_linear){&w->projection, y, .epsilon = t->epsilon});
}

const hr_tower_kind hr_audio_tower = {.ends_bytes = sizeof(ends),
                                      .layer_bytes = sizeof(layer),
                                      .declare_input = declare_input,
                                      .declare_layer = declare_layer,
                                      .declare_output = declare_output,
                                      .enter = enter,
                                      .layer = run_layer,
                                      .leave = leave};
