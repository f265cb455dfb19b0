/* Qwen3.8-Flash-Next: Qwen3.5's delta nets and experts, with sparse attention, around a residual of
 * several streams. A hyper-connection mixes each block's input from the streams, in place of a
 * norm, and shares its result out among them. One early layer adds features of hashed n-grams. */
#include <stdio.h>

#include "model/blocks.h"

typedef struct connection {
    const hr_weight *norm, *down, *up, *inject;
} connection;

typedef struct ngram_block {
    const hr_weight *key, *value, *key_norm, *query_norm, *conv_norm, *conv;
} ngram_block;

typedef struct layer {
    ngram_block ngrams;
    connection around_mixer, around_ffn;
    union {
        hr_attention_block attention;
        hr_delta_block delta;
    };
    hr_ffn_block ffn;
} layer;

/* ---- Hyper-connections --------------------------------------------------------------------- */

static const hr_weight *declare_part(hr_builder *b, const char *stem, const char *part,
                                     uint32_t rows, uint32_t cols, hr_weight_use use) {
    char name[64];
    snprintf(name, sizeof name, "%s_%s", stem, part);
    return hr_declare(b, name, rows, cols, use);
}

static connection declare_connection(hr_builder *b, const char *stem, bool injects) {
    const hr_geometry *g = b->geometry;
    uint32_t wide = g->streams * g->width;
    connection w = {0};
    w.norm = declare_part(b, stem, "norm", 1, wide, HR_AS_FLOATS);
    w.down = declare_part(b, stem, "down", g->stream_rank, wide, HR_AS_STORED);
    if (injects) w.inject = declare_part(b, stem, "inject", g->streams, wide, HR_AS_STORED);
    w.up = declare_part(b, stem, "up", wide, g->stream_rank, HR_AS_STORED);
    return w;
}

/* The result's `out` is a block's input, and its `shares` take the block's result back. */
static hr_hyper mix_streams(hr_pass *pass, const hr_geometry *g, const connection *w, hr_buffer x) {
    hr_hyper op = {w->norm, w->down, w->up, w->inject, g->norm_epsilon, .streams = x};
    op.out = hr_pass_buffer(pass, x.rows, g->width);
    op.shares = hr_pass_buffer(pass, x.rows, g->streams);
    hr_pass_enter(pass, HR_PHASE_STREAMS);
    pass->backend->mix_streams(pass, &op);
    return op;
}

static void spread(hr_pass *pass, hr_buffer rows, const hr_buffer *shares, hr_buffer x) {
    hr_pass_enter(pass, HR_PHASE_STREAMS);
    pass->backend->spread(pass, rows, shares, x);
}

/* ---- N-grams ------------------------------------------------------------------------------- */

static bool has_ngrams(const hr_geometry *g, uint32_t index) {
    return g->ngram.order && g->ngram.layer == index;
}

static ngram_block declare_ngrams(hr_builder *b) {
    const hr_geometry *g = b->geometry;
    uint32_t wide = g->streams * g->width, found = g->ngram.heads * g->ngram.row_size;
    ngram_block w;
    w.key = hr_declare_matrix(b, "ple_key", wide, found);
    w.value = hr_declare_matrix(b, "ple_value", g->width, found);
    w.key_norm = hr_declare_vector(b, "ple_norm_key", wide);
    w.query_norm = hr_declare_vector(b, "ple_norm_query", wide);
    w.conv_norm = hr_declare_vector(b, "ple_norm_conv", wide);
    w.conv = hr_declare(b, "ple_conv1d", wide, g->ngram.conv, HR_AS_TRANSPOSED);
    return w;
}

static void add_ngrams(hr_pass *pass, const hr_geometry *g, const ngram_block *w, hr_buffer x) {
    size_t mark = pass->used;
    hr_input found = {.rows = hr_pass_buffer(pass, x.rows, g->ngram.heads * g->ngram.row_size)};
    hr_pass_enter(pass, HR_PHASE_DISK);
    pass->backend->read_ngrams(pass, &g->ngram, found.rows);

    hr_ngram_features op = {&g->ngram, w->key_norm,     w->query_norm, w->conv_norm,
                            w->conv,   g->norm_epsilon, .streams = x};
    op.key = hr_pass_buffer(pass, x.rows, x.width);
    op.value = hr_pass_buffer(pass, x.rows, g->width);
    hr_projection in[] = {{w->key, op.key, 1, false}, {w->value, op.value, 1, false}};
    hr_pass_enter(pass, HR_PHASE_EMBED);
    pass->backend->project(pass, &found, in, HR_COUNT(in));
    pass->backend->add_ngrams(pass, &op);
    pass->used = mark;
}

/* ---- Layers -------------------------------------------------------------------------------- */

static void declare(hr_builder *b, void *weights) {
    layer *w = weights;
    b->unnormed = true;
    if (has_ngrams(b->geometry, (uint32_t)b->layer)) w->ngrams = declare_ngrams(b);
    w->around_mixer = declare_connection(b, "hc_attn", true);
    if (b->geometry->mixer[b->layer] == HR_MIXER_DELTA)
        w->delta = hr_declare_delta(b);
    else
        w->attention = hr_declare_attention(b, HR_QK_NORM | HR_OUTPUT_GATE | HR_INDEXED);
    w->around_ffn = declare_connection(b, "hc_ffn", true);
    w->ffn = hr_declare_ffn(b);
}

static void mix(hr_pass *pass, const hr_geometry *g, uint32_t index, const void *weights,
                hr_buffer x) {
    const layer *w = weights;
    if (has_ngrams(g, index)) add_ngrams(pass, g, &w->ngrams, x);
    hr_hyper in = mix_streams(pass, g, &w->around_mixer, x);
    hr_buffer result = hr_pass_buffer(pass, x.rows, g->width);
    if (g->mixer[index] == HR_MIXER_DELTA)
        hr_run_delta(pass, g, index, &w->delta, in.out, &result);
    else
        hr_run_attention(pass, g, index, &w->attention, in.out, &result);
    spread(pass, result, &in.shares, x);
}

static void feed(hr_pass *pass, const hr_geometry *g, uint32_t index, const void *weights,
                 hr_buffer x) {
    const layer *w = weights;
    hr_hyper in = mix_streams(pass, g, &w->around_ffn, x);
    hr_buffer result = hr_pass_buffer(pass, x.rows, g->width);
    hr_run_ffn(pass, g, index, &w->ffn, in.out, &result);
    spread(pass, result, &in.shares, x);
}

/* ---- The ends ------------------------------------------------------------------------------ */

static void declare_ends(hr_builder *b, void *ends) {
    *(connection *)ends = declare_connection(b, "output_hc", false);
}

static hr_buffer enter(hr_pass *pass, const hr_geometry *g, const void *ends, hr_buffer embedded) {
    (void)ends;
    if (g->ngram.order) pass->backend->request_ngrams(pass, &g->ngram);
    hr_buffer x = hr_pass_buffer(pass, embedded.rows, g->streams * g->width);
    spread(pass, embedded, NULL, x);
    return x;
}

static hr_buffer leave(hr_pass *pass, const hr_geometry *g, const void *ends, hr_buffer x) {
    return mix_streams(pass, g, ends, x).out;
}

/* ---- The MTP head -------------------------------------------------------------------------- */

/* A GGUF has one matrix, `from_both`, with the columns of the other two. */
typedef struct mtp_stages {
    connection last; /* first, so that the trunk's last stage serves the head too */
    const hr_weight *token_norm, *hidden_norm, *from_token, *from_hidden, *from_both;
} mtp_stages;

static void declare_mtp(hr_builder *b, void *stages) {
    mtp_stages *w = stages;
    uint32_t width = b->geometry->width;
    w->token_norm = hr_declare_vector(b, "nextn.enorm", width);
    w->hidden_norm = hr_declare_vector(b, "nextn.hnorm", b->geometry->streams * width);
    if (hr_catalogue_has(b->catalogue, b->layer, "nextn.eh_proj")) {
        w->from_both = hr_declare_matrix(b, "nextn.eh_proj", width, 2 * width);
    } else {
        w->from_token = hr_declare_matrix(b, "nextn.e_proj", width, width);
        w->from_hidden = hr_declare_matrix(b, "nextn.h_proj", width, width);
    }
    /* A file with nothing but the head may name its last stage as a trunk's. */
    int own = b->layer;
    bool named_as_trunk = !hr_catalogue_has(b->catalogue, own, "nextn.hc_head_up") &&
                          !hr_catalogue_has(b->catalogue, 0, "hc_attn_up");
    if (named_as_trunk) b->layer = HR_NO_LAYER;
    w->last = declare_connection(b, named_as_trunk ? "output_hc" : "nextn.hc_head", false);
    b->layer = own;
}

static hr_buffer stream_by_stream(const hr_geometry *g, hr_buffer x) {
    return (hr_buffer){x.address, x.rows * g->streams, g->width};
}

/* One norm spans all the streams, as in vLLM and mlx-vlm. Each is then projected by itself. */
static hr_buffer fuse(hr_pass *pass, const hr_geometry *g, const void *stages, hr_buffer embedded,
                      hr_buffer hidden) {
    const mtp_stages *w = stages;
    size_t mark = pass->used;
    hr_input token = {.rows = hr_run_norm(pass, g, w->token_norm, embedded)};
    hr_input input = {.rows = stream_by_stream(g, hr_run_norm(pass, g, w->hidden_norm, hidden))};
    hr_projection last = {w->from_hidden, stream_by_stream(g, hidden), 1, true};
    if (w->from_both) {
        hr_buffer both = hr_pass_buffer(pass, input.rows.rows, 2 * g->width);
        spread(pass, token.rows, NULL, hidden);
        pass->backend->columns(pass, both, 0, last.out, 0, g->width);
        pass->backend->columns(pass, both, g->width, input.rows, 0, g->width);
        input.rows = both;
        last = (hr_projection){w->from_both, last.out, 1, false};
    } else {
        pass->backend->project(pass, &token, &(hr_projection){w->from_token, embedded, 1, false},
                               1);
        spread(pass, embedded, NULL, hidden);
    }
    pass->backend->project(pass, &input, &last, 1);
    pass->used = mark;
    return hidden;
}

static const hr_mtp_stages mtp = {sizeof(mtp_stages), declare_mtp, fuse, leave};

const hr_family hr_qwen4exp_family = {.layer_bytes = sizeof(layer),
                                      .declare = declare,
                                      .mix = mix,
                                      .feed = feed,
                                      .ends_bytes = sizeof(connection),
                                      .declare_ends = declare_ends,
                                      .enter = enter,
                                      .leave = leave,
                                      .mtp = &mtp};
