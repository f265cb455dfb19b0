/* Most keys are written by listening to the reader of config.json, which names each setting both
 * ways. What is left here is where the two formats disagree. */
#include "format/convert.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "format/shape.h"

/* ---- Orders -------------------------------------------------------------------------------- */

static bool is(const hr_listed *tensor, const char *stem) {
    return strcmp(tensor->stem, stem) == 0;
}

/* A folder groups the value heads by their key head, and a GGUF deals them out in turn. */
static void order_value_heads(const hr_delta_shape *d, hr_listed *t) {
    hr_order heads = {0, d->key_heads, d->value_heads / d->key_heads, 1}, values = heads;
    if (heads.inner == 1) return;
    values.run = d->value_size;
    if (is(t, "ssm_alpha") || is(t, "ssm_beta")) t->row_order = heads;
    if (is(t, "ssm_a") || is(t, "ssm_dt.bias")) t->col_order = heads;
    if (is(t, "attn_gate")) t->row_order = values;
    if (is(t, "ssm_out")) t->col_order = values;
    values.first = 2 * d->key_heads * d->key_size;
    if (is(t, "attn_qkv") || is(t, "ssm_conv1d")) t->row_order = values;
}

void hr_set_orders(const hr_family *family, const hr_geometry *geometry, hr_listed *tensor) {
    const hr_attention_shape *a = &geometry->attention;
    if (family->traits & HR_HAS_DELTA) order_value_heads(&geometry->delta, tensor);
    if (family->traits & HR_HAS_ADJACENT_GGUF && !a->rope_adjacent &&
        (is(tensor, "attn_q") || is(tensor, "attn_k")))
        tensor->row_order = (hr_order){0, 2, a->head_size / 2, 1};
}

/* ---- Keys ---------------------------------------------------------------------------------- */

typedef struct converter {
    hr_settings *settings;
    hr_gguf_writer *keys;
    const hr_geometry *geometry;
    float rope_base;
    char key[128];
} converter;

static const char *key_of(converter *c, const char *name) {
    snprintf(c->key, sizeof c->key, "%s.%s", c->settings->family->architecture, name);
    return c->key;
}

static void put_count(converter *c, const char *name, uint32_t value) {
    hr_gguf_put_u32(c->keys, key_of(c, name), value);
}

static void echo(void *user, const char *gguf, double value, bool whole) {
    converter *c = user;
    if (whole)
        put_count(c, gguf, (uint32_t)value);
    else
        hr_gguf_put_f32(c->keys, key_of(c, gguf), (float)value);
    if (strcmp(gguf, "rope.freq_base") == 0) c->rope_base = (float)value;
}

/* A GGUF holds Llama 3's scaling as a divisor for each pair, and stops a pair with a huge one. */
static void set_divisors(const converter *c, float *divisors) {
    const hr_attention_shape *a = &c->geometry->attention;
    for (size_t i = 0; i < a->rope_size / 2; i++)
        divisors[i] = a->rope_frequency[i] == 0
                          ? 1e30F
                          : 1 / powf(c->rope_base, (float)(2 * i) / (float)a->rope_size) /
                                a->rope_frequency[i];
}

static void convert_rope(converter *c, float *divisors) {
    hr_settings *s = c->settings;
    const json_t *scaling = hr_setting_json(s, "rope_scaling");
    if (!json_object_size(scaling)) scaling = hr_setting_json(s, "rope_parameters");
    const json_t *base = json_object_get(scaling, "rope_theta");
    if (base) echo(c, "rope.freq_base", json_number_value(base), false);

    const json_t *name = json_object_get(scaling, "rope_type");
    hr_span type = hr_json_span(name ? name : json_object_get(scaling, "type"));
    if (hr_span_is(type, "linear") || hr_span_is(type, "yarn")) {
        const char *spelled = hr_span_is(type, "yarn") ? "yarn" : "linear";
        hr_gguf_put_text(c->keys, key_of(c, "rope.scaling.type"), spelled, strlen(spelled));
        echo(c, "rope.scaling.factor", json_number_value(json_object_get(scaling, "factor")),
             false);
    } else {
        hr_gguf_remove(c->keys, key_of(c, "rope.scaling.original_context_length"));
    }
    if (hr_span_is(type, "llama3")) set_divisors(c, divisors);
}

/* llama.cpp wants the sections of RoPE for images even where there is only text. */
static void convert_sections(converter *c) {
    static const int64_t usual[] = {11, 11, 10, 0};
    const json_t *sections =
        json_object_get(hr_setting_json(c->settings, "rope_parameters"), "mrope_section");
    hr_gguf_put_array(c->keys, key_of(c, "rope.dimension_sections"), HR_GGUF_I32, HR_COUNT(usual));
    for (size_t i = 0; i < HR_COUNT(usual); i++)
        hr_gguf_add_int(c->keys, HR_GGUF_I32,
                        sections ? json_integer_value(json_array_get(sections, i)) : usual[i]);
}

static void convert_delta(converter *c, uint32_t layers) {
    const hr_geometry *g = c->geometry;
    put_count(c, "ssm.inner_size", g->delta.value_heads * g->delta.value_size);
    uint32_t interval = 1;
    while (interval <= g->layers && g->mixer[interval - 1] == HR_MIXER_DELTA)
        interval++;
    put_count(c, "full_attention_interval", interval);
    hr_gguf_put_array(c->keys, key_of(c, "attention.recurrent_layers"), HR_GGUF_BOOL, layers);
    for (size_t i = 0; i < layers; i++)
        hr_gguf_add_int(c->keys, HR_GGUF_BOOL, i < g->layers && g->mixer[i] == HR_MIXER_DELTA);
    convert_sections(c);
}

/* One number if all layers agree, and else a list. */
static void put_for_layers(converter *c, const char *name, const uint32_t *values) {
    uint32_t layers = c->geometry->layers;
    if (memcmp(values, values + 1, (layers - 1) * sizeof *values) == 0) {
        put_count(c, name, *values);
        return;
    }
    hr_gguf_put_array(c->keys, key_of(c, name), HR_GGUF_I32, layers);
    for (size_t i = 0; i < layers; i++)
        hr_gguf_add_int(c->keys, HR_GGUF_I32, values[i]);
}

/* ---- Flash-Next ---------------------------------------------------------------------------- */

static void put_for_heads(converter *c, const char *name, const uint32_t *values) {
    hr_gguf_put_array(c->keys, key_of(c, name), HR_GGUF_U64, c->geometry->ngram.heads);
    for (size_t i = 0; i < c->geometry->ngram.heads; i++)
        hr_gguf_add_int(c->keys, HR_GGUF_U64, values[i]);
}

static void convert_ngrams(converter *c, const hr_ngram_shape *n) {
    hr_gguf_put_array(c->keys, key_of(c, "ple.layers"), HR_GGUF_I32, 1);
    hr_gguf_add_int(c->keys, HR_GGUF_I32, n->layer);
    put_count(c, "ple.ngram_size", n->order);
    put_count(c, "ple.heads_per_ngram", n->heads / (n->order - 1));
    put_count(c, "ple.conv_kernel", n->conv);
    put_count(c, "ple.eos_token_id", (uint32_t)n->boundary);
    put_count(c, "embedding_length_per_layer_input", n->row_size);
    put_for_heads(c, "ple.head_offsets", n->offsets);
    put_for_heads(c, "ple.head_vocab_sizes", n->sizes);
    hr_gguf_put_array(c->keys, key_of(c, "ple.layer_multipliers"), HR_GGUF_U64, n->order);
    for (size_t i = 0; i < n->order; i++)
        hr_gguf_add_int(c->keys, HR_GGUF_U64, (int64_t)n->multipliers[i]);
}

static void convert_streams(converter *c) {
    const hr_geometry *g = c->geometry;
    put_count(c, "hyper_connection.count", g->streams);
    put_count(c, "hyper_connection.low_rank", g->stream_rank);
    put_count(c, "attention.indexer.head_count", g->index.heads);
    put_count(c, "attention.indexer.key_length", g->index.head_size);
    put_count(c, "attention.indexer.top_k", g->index.kept_blocks * g->index.block);
    uint32_t blocks[HR_MAX_LAYERS] = {0};
    for (size_t i = 0; i < g->layers; i++)
        blocks[i] = g->mixer[i] == HR_MIXER_DELTA ? 0 : g->index.block;
    put_for_layers(c, "attention.compress_ratios", blocks);
    hr_gguf_put_bool(c->keys, key_of(c, "expert_weights_norm"), g->renormalise);
    if (g->ngram.order) convert_ngrams(c, &g->ngram);
    if (!g->delta.sigmoid_gate)
        hr_settings_refuse(c->settings, "an output_gate_type that GGUF files cannot state");
}

/* ---- Gemma --------------------------------------------------------------------------------- */

static double rope_base_of(const converter *c, const char *kind, double usual) {
    const json_t *own = json_object_get(hr_setting_json(c->settings, "rope_parameters"), kind);
    return own ? json_number_value(json_object_get(own, "rope_theta")) : usual;
}

static void convert_gemma(converter *c, float *divisors) {
    const hr_geometry *g = c->geometry;
    const hr_attention_shape *sliding = g->sliding.heads ? &g->sliding : &g->attention;
    uint32_t kv_heads[HR_MAX_LAYERS] = {0};
    hr_gguf_put_array(c->keys, key_of(c, "attention.sliding_window_pattern"), HR_GGUF_BOOL,
                      g->layers);
    for (uint32_t i = 0; i < g->layers; i++) {
        hr_gguf_add_int(c->keys, HR_GGUF_BOOL, g->mixer[i] == HR_MIXER_SLIDING);
        kv_heads[i] = hr_attention_of(g, i)->kv_heads;
    }
    put_for_layers(c, "attention.head_count_kv", kv_heads);
    put_for_layers(c, "feed_forward_length", g->dense_width);
    put_count(c, "attention.key_length", g->attention.head_size);
    put_count(c, "attention.key_length_swa", sliding->head_size);
    put_count(c, "attention.value_length_swa", sliding->head_size);
    put_count(c, "attention.shared_kv_layers", g->borrowing_layers);
    put_count(c, "embedding_length_per_layer_input", g->layer_input_width);
    put_count(c, "rope.dimension_count", g->attention.rope_size);
    put_count(c, "rope.dimension_count_swa", sliding->rope_size);
    echo(c, "rope.freq_base_swa", rope_base_of(c, "sliding_attention", 1e4), false);
    echo(c, "rope.freq_base", rope_base_of(c, "full_attention", 1e6), false);
    set_divisors(c, divisors);
    const float *turns = g->sliding.rope_frequency;
    if (g->sliding.heads && (turns[0] != 1 || turns[sliding->rope_size / 2 - 1] == 0))
        hr_settings_refuse(c->settings, "scaled RoPE in sliding layers, which GGUF cannot state,");
}

/* ---- Any family ---------------------------------------------------------------------------- */

void hr_convert_settings(hr_settings *settings, hr_listing *listing, hr_gguf_writer *keys) {
    const hr_geometry *g = hr_catalogue_geometry(listing->catalogue);
    converter c = {.settings = settings, .keys = keys, .geometry = g};
    const hr_family *family = settings->family;
    hr_gguf_put_text(keys, "general.architecture", family->architecture,
                     strlen(family->architecture));
    hr_gguf_put_text(keys, "general.type", "model", strlen("model"));
    settings->echo = echo;
    settings->echo_user = &c;
    hr_read_geometry(settings, &(hr_geometry){0});
    settings->echo = NULL;
    settings->echo_user = NULL;

    put_count(&c, "block_count", listing->layers);
    if (listing->layers > g->layers)
        put_count(&c, "nextn_predict_layers", listing->layers - g->layers);
    put_count(&c, "vocab_size", g->vocabulary);
    put_count(&c, "attention.value_length", g->attention.head_size);
    if (family->traits & HR_HAS_TOPK_SWITCH)
        hr_gguf_put_bool(keys, key_of(&c, "expert_weights_norm"), g->renormalise);
    if (family->traits & HR_HAS_DELTA) convert_delta(&c, listing->layers);
    if (family->traits & HR_HAS_STREAMS) convert_streams(&c);
    (family->traits & HR_HAS_POST_NORMS ? convert_gemma : convert_rope)(&c, listing->rope_divisors);
    hr_gguf_remove(keys, key_of(&c, "rope.scaling.attn_factor"));
    if (g->attention.rope_adjacent && !(family->traits & HR_HAS_ADJACENT_GGUF))
        hr_settings_refuse(settings, "rope_traditional in a family whose GGUF files cannot say so");
}
