/* Gemma 4's geometry. Its layers are of two kinds, sliding and global, each with its own heads. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "format/contents.h"
#include "format/shape.h"

enum { MAX_WINDOW = 1 << 20, MAX_LAYER_INPUT = 1 << 12 };

/* What transformers assumes where config.json is silent. */
enum { USUAL_PERIOD = 6, USUAL_WINDOW = 512, USUAL_KV_HEADS = 4, USUAL_LAYER_INPUT = 256 };
enum { USUAL_SLIDING_HEAD = 256, USUAL_GLOBAL_HEAD = 512 };

/* From 0 to `most`. */
static uint32_t count_or_zero(hr_settings *s, const char *gguf, const char *json, uint32_t usual,
                              uint32_t most) {
    if (hr_setting_number(s, gguf, json, usual) == 0) return 0;
    return hr_setting_count(s, gguf, json, usual, most);
}

static bool is_on(hr_settings *s, const char *json) {
    return hr_setting_number(s, NULL, json, false) != false;
}

/* A GGUF's value for one layer, whether it lists one for each or one for all. */
static uint32_t of_layer(hr_settings *s, const hr_geometry *g, const char *gguf, uint32_t layer,
                         uint32_t least, uint32_t most) {
    char key[HR_MAX_NAME];
    snprintf(key, sizeof key, "%s.%s", g->architecture, gguf);
    hr_meta_array items;
    int64_t value = -1;
    if (!hr_meta_items(s->source, key, &items))
        hr_meta_int(s->source, key, &value);
    else if (items.count == g->layers)
        for (uint32_t i = 0; i <= layer; i++)
            hr_meta_next_int(&items, &value);
    if (value >= least && value <= most) return (uint32_t)value;
    hr_settings_unsound(s, "%s gives no number from %u to %u for each of the %u layers", key, least,
                        most, g->layers);
    return least;
}

static bool is_sliding(hr_settings *s, const hr_geometry *g, uint32_t layer) {
    if (!s->config) return of_layer(s, g, "attention.sliding_window_pattern", layer, 0, 1);
    const json_t *types = hr_setting_json(s, "layer_types");
    if (!types) {
        if (hr_setting_number(s, NULL, "sliding_window_pattern", USUAL_PERIOD) != USUAL_PERIOD)
            hr_settings_unsound(s, "sliding_window_pattern needs layer_types beside it");
        return (layer + 1) % USUAL_PERIOD && layer + 1 < g->layers;
    }
    if (json_array_size(types) != g->layers)
        hr_settings_unsound(s, "layer_types lists %zu layers, but num_hidden_layers is %u",
                            json_array_size(types), g->layers);
    hr_span type = hr_json_span(json_array_get(types, layer));
    if (hr_span_is(type, "sliding_attention")) return true;
    if (!hr_span_is(type, "full_attention"))
        hr_settings_refuse(s, "the layer type \"%.*s\"", HR_SHOWN(type));
    return false;
}

static void read_kinds(hr_settings *s, hr_geometry *g) {
    for (uint32_t layer = 0; layer < g->layers; layer++)
        g->mixer[layer] = is_sliding(s, g, layer) ? HR_MIXER_SLIDING : HR_MIXER_ATTENTION;
    if (g->mixer[g->layers - 1] == HR_MIXER_SLIDING)
        hr_settings_refuse(s, "a sliding window in the last layer");
    if (g->target_width) {
        g->borrowing_layers = g->layers;
        return;
    }
    g->borrowing_layers =
        count_or_zero(s, "attention.shared_kv_layers", "num_kv_shared_layers", 0, g->layers - 1);
    for (uint32_t layer = g->layers - g->borrowing_layers; layer < g->layers; layer++)
        if (hr_lender(g, layer) == layer)
            hr_settings_unsound(s, "layer %u shares the keys of its kind, but no layer makes them",
                                layer);
}

/* ---- Heads --------------------------------------------------------------------------------- */

typedef struct heads {
    uint32_t count, size; /* of keys and values */
} heads;

static heads heads_in_gguf(hr_settings *s, const hr_geometry *g, uint32_t layer) {
    bool sliding = g->mixer[layer] == HR_MIXER_SLIDING;
    const char *keys = sliding ? "attention.key_length_swa" : "attention.key_length";
    const char *values = sliding ? "attention.value_length_swa" : "attention.value_length";
    heads out = {of_layer(s, g, "attention.head_count_kv", layer, 1, HR_MAX_HEADS),
                 hr_setting_count(s, keys, NULL, HR_REQUIRED, HR_MAX_HEAD_SIZE)};
    if (hr_setting_number(s, values, NULL, out.size) != out.size)
        hr_settings_refuse(s, "attention keys and values of different sizes");
    return out;
}

/* A layer's entry in per_layer_config, where its number may have zeros in front; or NULL. */
static const json_t *overrides_of(hr_settings *s, const hr_geometry *g, uint32_t layer) {
    json_t *all = json_object_get(s->config, "per_layer_config"), *entry, *value;
    const json_t *found = NULL;
    const char *number, *key;
    if (!json_is_object(all)) hr_settings_unsound(s, "per_layer_config is not an object");
    json_object_foreach(all, number, entry) {
        char *end;
        unsigned long index = strtoul(number, &end, 10);
        if (end == number || *end || index >= g->layers || !json_is_object(entry))
            hr_settings_unsound(s, "per_layer_config has \"%.40s\", which is no layer's", number);
        if (index != layer) continue;
        found = entry;
        json_object_foreach(entry, key, value) {
            if (strcmp(key, "head_dim") != 0 && strcmp(key, "num_key_value_heads") != 0)
                hr_settings_refuse(s, "a %.40s for each layer (per_layer_config)", key);
        }
    }
    return found;
}

/* Releases have keys of their own for the global layers; transformers saves per_layer_config. */
static heads heads_in_config(hr_settings *s, const hr_geometry *g, uint32_t layer) {
    bool listed = hr_setting_json(s, "per_layer_config");
    s->section = listed ? overrides_of(s, g, layer) : NULL;
    heads out = {hr_setting_count(s, NULL, "num_key_value_heads", USUAL_KV_HEADS, HR_MAX_HEADS),
                 hr_setting_count(s, NULL, "head_dim", USUAL_SLIDING_HEAD, HR_MAX_HEAD_SIZE)};
    s->section = NULL;
    if (listed || g->mixer[layer] == HR_MIXER_SLIDING) return out;
    out.size = hr_setting_count(s, NULL, "global_head_dim", USUAL_GLOBAL_HEAD, HR_MAX_HEAD_SIZE);
    if (is_on(s, "attention_k_eq_v"))
        out.count =
            hr_setting_count(s, NULL, "num_global_key_value_heads", out.count, HR_MAX_HEADS);
    return out;
}

static void read_attention(hr_settings *s, hr_geometry *g) {
    uint32_t queries = hr_setting_count(s, "attention.head_count", "num_attention_heads",
                                        HR_REQUIRED, HR_MAX_HEADS);
    for (uint32_t layer = 0; layer < g->layers; layer++) {
        bool sliding = g->mixer[layer] == HR_MIXER_SLIDING;
        hr_attention_shape *a = sliding ? &g->sliding : &g->attention;
        heads kv = s->config ? heads_in_config(s, g, layer) : heads_in_gguf(s, g, layer);
        g->keys_are_values[layer] = !sliding && is_on(s, "attention_k_eq_v");
        if (a->heads && (a->kv_heads != kv.count || a->head_size != kv.size))
            hr_settings_refuse(s, "different heads in layers of one kind");
        if (a->heads) continue;
        if (queries % kv.count)
            hr_settings_unsound(s, "%u heads cannot share %u key heads", queries, kv.count);
        *a = (hr_attention_shape){
            .heads = queries, .kv_heads = kv.count, .head_size = kv.size, .scale = 1};
        hr_read_rope_of_kind(s, a, sliding);
    }
    g->sliding.window = hr_setting_count(s, "attention.sliding_window", "sliding_window",
                                         s->config ? USUAL_WINDOW : HR_REQUIRED, MAX_WINDOW);
    hr_span both_ways = hr_setting_text(s, NULL, "use_bidirectional_attention", "vision");
    if (!hr_span_is(both_ways, "vision"))
        hr_settings_refuse(s, "attention that is not causal (use_bidirectional_attention)");
}

/* ---- The rest ------------------------------------------------------------------------------ */

static void read_ffn(hr_settings *s, hr_geometry *g) {
    hr_span name = hr_setting_text(s, NULL, "hidden_activation", "gelu_pytorch_tanh");
    if (!hr_span_is(name, "gelu_pytorch_tanh") && !hr_span_is(name, "gelu_new"))
        hr_settings_refuse(s, "the activation \"%.*s\" (hidden_activation)", HR_SHOWN(name));
    g->activation = HR_GELU;
    for (uint32_t layer = 0; layer < g->layers; layer++) {
        bool wide = is_on(s, "use_double_wide_mlp") && hr_borrows(g, layer);
        g->dense_width[layer] =
            s->config ? hr_setting_count(s, NULL, "intermediate_size", HR_REQUIRED,
                                         HR_MAX_FFN_WIDTH / 2) *
                            (wide ? 2 : 1)
                      : of_layer(s, g, "feed_forward_length", layer, 1, HR_MAX_FFN_WIDTH);
    }
    g->ffn_width = g->dense_width[0];
    if (hr_setting_number(s, "expert_count", "enable_moe_block", 0) == 0) return;
    g->experts = hr_setting_count(s, "expert_count", "num_experts", HR_REQUIRED, HR_MAX_EXPERTS);
    g->experts_used = hr_setting_count(s, "expert_used_count", "top_k_experts", HR_REQUIRED,
                                       HR_MIN(g->experts, HR_MAX_EXPERTS_USED));
    const char *width = hr_setting_json(s, "expert_intermediate_size") ? "expert_intermediate_size"
                                                                       : "moe_intermediate_size";
    g->ffn_width =
        hr_setting_count(s, "expert_feed_forward_length", width, HR_REQUIRED, HR_MAX_FFN_WIDTH);
    g->renormalise = true;
}

static void read_ends(hr_settings *s, hr_geometry *g) {
    g->embedding_scale = (float)sqrt(g->width);
    g->residual_scale = g->logit_scale = 1;
    const char *cap = "final_logit_softcapping";
    if (hr_setting_exists(s, cap, cap) && (s->config || hr_setting_number(s, cap, NULL, 0) != 0))
        g->logit_cap = (float)hr_setting_real(s, cap, cap, HR_REQUIRED);
    g->layer_input_width =
        count_or_zero(s, "embedding_length_per_layer_input", "hidden_size_per_layer_input",
                      s->config ? USUAL_LAYER_INPUT : 0, MAX_LAYER_INPUT);
    if (g->layer_input_width &&
        hr_setting_number(s, NULL, "vocab_size_per_layer_input", g->vocabulary) != g->vocabulary)
        hr_settings_refuse(s, "a vocab_size_per_layer_input that differs from vocab_size");
}

void hr_read_gemma(hr_settings *settings, hr_geometry *geometry) {
    if (settings->family->traits & HR_HAS_TARGET) {
        settings->section = settings->source->config;
        geometry->target_width = hr_setting_count(
            settings, "embedding_length_out", "backbone_hidden_size", HR_REQUIRED, HR_MAX_WIDTH);
        settings->section = NULL;
    }
    read_kinds(settings, geometry);
    read_attention(settings, geometry);
    read_ffn(settings, geometry);
    read_ends(settings, geometry);
    if (geometry->target_width && (geometry->experts || geometry->layer_input_width))
        hr_settings_refuse(settings, "a drafter with experts or per-layer embeddings");
}
