#include <math.h>

#include "format/shape.h"

static bool has(const hr_settings *s, hr_trait trait) {
    return s->family->traits & trait;
}

static void read_trunk(hr_settings *s, hr_geometry *g) {
    uint32_t blocks =
        hr_setting_count(s, "block_count", "num_hidden_layers", HR_REQUIRED, HR_MAX_LAYERS);
    g->layers = blocks;
    if (!has(s, HR_HAS_TARGET) && hr_setting_number(s, "nextn_predict_layers", NULL, 0) != 0)
        g->layers -= hr_setting_count(s, "nextn_predict_layers", NULL, HR_REQUIRED, blocks - 1);
    g->width = hr_setting_count(s, "embedding_length", "hidden_size", HR_REQUIRED, HR_MAX_WIDTH);
    g->vocabulary =
        hr_setting_count(s, NULL, "vocab_size", s->config ? HR_REQUIRED : 1, HR_MAX_VOCABULARY);
    g->context = hr_setting_count(s, "context_length", "max_position_embeddings",
                                  s->config ? s->family->context : HR_REQUIRED, HR_MAX_CONTEXT);
    g->norm_epsilon =
        (float)hr_setting_real(s, "attention.layer_norm_rms_epsilon", "rms_norm_eps", HR_REQUIRED);
}

static void read_attention(hr_settings *s, hr_geometry *g) {
    hr_attention_shape *a = &g->attention;
    a->heads = hr_setting_count(s, "attention.head_count", "num_attention_heads", HR_REQUIRED,
                                HR_MAX_HEADS);
    a->kv_heads = hr_setting_count(s, "attention.head_count_kv", "num_key_value_heads", a->heads,
                                   HR_MAX_HEADS);
    if (a->heads % a->kv_heads)
        hr_settings_unsound(s, "%u heads cannot share %u key heads", a->heads, a->kv_heads);

    uint32_t usual = s->config && s->family->head_size ? s->family->head_size : g->width / a->heads;
    a->head_size = hr_setting_count(s, "attention.key_length", "head_dim", usual, HR_MAX_HEAD_SIZE);
    if (hr_setting_number(s, "attention.value_length", NULL, a->head_size) != a->head_size)
        hr_settings_refuse(s, "attention keys and values of different sizes");
    a->scale = (float)(1 / sqrt(a->head_size));
}

static void read_multipliers(hr_settings *s, hr_geometry *g) {
    g->embedding_scale = g->residual_scale = g->logit_scale = 1;
    if (!has(s, HR_HAS_MULTIPLIERS)) return;
    g->embedding_scale = (float)hr_setting_real(s, "embedding_scale", "embedding_multiplier", 1);
    g->residual_scale = (float)hr_setting_real(s, "residual_scale", "residual_multiplier", 1);
    g->logit_scale = (float)(1 / hr_setting_real(s, "logit_scale", "logits_scaling", 1));
    g->attention.scale = (float)hr_setting_real(s, "attention.scale", "attention_multiplier",
                                                s->config ? 1 : g->attention.scale);
    if (hr_setting_number(s, "rope.scaling.finetuned", NULL, true) == false)
        hr_settings_refuse(s, "attention without RoPE");
}

static void read_experts(hr_settings *s, hr_geometry *g) {
    const char *count =
        hr_setting_json(s, "num_local_experts") ? "num_local_experts" : "num_experts";
    g->experts = hr_setting_count(s, "expert_count", count, HR_REQUIRED, HR_MAX_EXPERTS);
    g->experts_used = hr_setting_count(s, "expert_used_count", "num_experts_per_tok", HR_REQUIRED,
                                       HR_MIN(g->experts, HR_MAX_EXPERTS_USED));
    g->renormalise =
        !has(s, HR_HAS_TOPK_SWITCH) ||
        hr_setting_number(s, "expert_weights_norm", "norm_topk_prob", !s->config) != false;
    if (has(s, HR_HAS_SHARED_EXPERT))
        g->shared_width =
            hr_setting_count(s, "expert_shared_feed_forward_length",
                             "shared_expert_intermediate_size", HR_REQUIRED, HR_MAX_FFN_WIDTH);
}

static void read_ffn(hr_settings *s, hr_geometry *g) {
    const char *gguf = "expert_feed_forward_length", *json = "moe_intermediate_size";
    if (!has(s, HR_HAS_EXPERTS) || !hr_setting_exists(s, gguf, json)) {
        gguf = "feed_forward_length";
        json = "intermediate_size";
    }
    g->ffn_width = hr_setting_count(s, gguf, json, HR_REQUIRED, HR_MAX_FFN_WIDTH);
    if (has(s, HR_HAS_EXPERTS))
        read_experts(s, g);
    else if (hr_setting_number(s, "expert_count", "num_local_experts", 0) != 0)
        hr_settings_refuse(s, "the %s architecture with experts", g->architecture);
}

static void read_delta(hr_settings *s, hr_delta_shape *d) {
    d->key_heads =
        hr_setting_count(s, "ssm.group_count", "linear_num_key_heads", HR_REQUIRED, HR_MAX_HEADS);
    d->value_heads = hr_setting_count(s, "ssm.time_step_rank", "linear_num_value_heads",
                                      HR_REQUIRED, HR_MAX_HEADS);
    d->key_size =
        hr_setting_count(s, "ssm.state_size", "linear_key_head_dim", HR_REQUIRED, HR_MAX_HEAD_SIZE);
    d->conv =
        hr_setting_count(s, "ssm.conv_kernel", "linear_conv_kernel_dim", HR_REQUIRED, HR_MAX_CONV);
    d->tiled_heads = !s->config;
    d->sigmoid_gate =
        has(s, HR_HAS_STREAMS) &&
        (!s->config || hr_span_is(hr_setting_text(s, NULL, "output_gate_type", ""), "sigmoid"));

    uint32_t heads = s->config ? 1 : d->value_heads; /* GGUF gives the size of all together */
    uint32_t size = hr_setting_count(s, "ssm.inner_size", "linear_value_head_dim", HR_REQUIRED,
                                     heads * HR_MAX_HEAD_SIZE);
    d->value_size = size / heads;
    if (size % heads || d->value_heads % d->key_heads)
        hr_settings_unsound(s, "the delta net's %u value heads fit neither its size nor %u keys",
                            d->value_heads, d->key_heads);
    if (d->conv < 2) hr_settings_refuse(s, "a delta net without a convolution");
}

static bool is_attention(const hr_settings *s, hr_span type) {
    return hr_span_is(type, "full_attention") || hr_span_is(type, "attention") ||
           (has(s, HR_HAS_STREAMS) &&
            (hr_span_is(type, "qwen_sparse_attention") || hr_span_is(type, "indexed_attention")));
}

static void read_layer_types(hr_settings *s, const json_t *types, hr_geometry *g) {
    if (json_array_size(types) != g->layers) {
        hr_settings_unsound(s, "layer_types lists %zu layers, but num_hidden_layers is %u",
                            json_array_size(types), g->layers);
        return;
    }
    for (size_t i = 0; i < g->layers; i++) {
        hr_span type = hr_json_span(json_array_get(types, i));
        if (has(s, HR_HAS_DELTA) && hr_span_is(type, "linear_attention"))
            g->mixer[i] = HR_MIXER_DELTA;
        else if (!is_attention(s, type))
            hr_settings_refuse(s, "the layer type \"%.*s\"", HR_SHOWN(type));
    }
}

/* Layers start out as HR_MIXER_ATTENTION. */
static void read_mixers(hr_settings *s, hr_geometry *g) {
    const json_t *types = hr_setting_json(s, "layer_types");
    if (types) read_layer_types(s, types, g);
    if (types || !has(s, HR_HAS_DELTA) || !s->config) return;
    uint32_t interval = hr_setting_count(s, NULL, "full_attention_interval", 4, HR_MAX_LAYERS);
    for (size_t i = 0; i < g->layers; i++)
        if ((i + 1) % interval) g->mixer[i] = HR_MIXER_DELTA;
}

/* Settings that no family's forward pass heeds: any other value would give wrong text in silence.
 */
static const struct {
    const char *gguf, *json;
    double value;
    const char *otherwise;
} assumptions[] = {
    {NULL, "attention_bias", false, "biases in attention (attention_bias)"},
    {NULL, "mlp_bias", false, "biases in the feed-forward block (mlp_bias)"},
    {NULL, "use_sliding_window", false, "sliding-window attention (use_sliding_window)"},
    {NULL, "decoder_sparse_step", 1, "dense layers between experts (decoder_sparse_step)"},
    {"attention.causal", "is_causal", true, "attention that is not causal"},
    {"attn_logit_softcapping", "attn_logit_softcapping", 0, "a cap on attention's scores"},
    {"expert_gating_func", NULL, 1, "a router without softmax"},
    {"expert_weights_scale", NULL, 1, "scaled expert weights"},
};

static void check_assumptions(hr_settings *s, const hr_geometry *g) {
    for (size_t i = 0; i < HR_COUNT(assumptions); i++) {
        double value = assumptions[i].value;
        if (hr_setting_number(s, assumptions[i].gguf, assumptions[i].json, value) != value)
            hr_settings_refuse(s, "%s", assumptions[i].otherwise);
    }
    if (has(s, HR_HAS_POST_NORMS)) return;
    static const char *const activations[] = {"hidden_act", "output_gate_type"};
    for (size_t i = 0; i < HR_COUNT(activations) - g->delta.sigmoid_gate; i++) {
        hr_span name = hr_setting_text(s, NULL, activations[i], "silu");
        if (!hr_span_is(name, "silu") && !hr_span_is(name, "swish"))
            hr_settings_refuse(s, "the activation \"%.*s\" (%s)", HR_SHOWN(name), activations[i]);
    }
    if (json_array_size(hr_setting_json(s, "mlp_only_layers")))
        hr_settings_refuse(s, "dense layers between experts (mlp_only_layers)");
    double window = hr_setting_number(s, "attention.sliding_window", NULL, 0);
    if (window > 0 && window < g->context) hr_settings_refuse(s, "sliding-window attention");
}

void hr_read_geometry(hr_settings *settings, hr_geometry *geometry) {
    *geometry = (hr_geometry){.architecture = settings->family->architecture};
    read_trunk(settings, geometry);
    if (has(settings, HR_HAS_POST_NORMS)) {
        hr_read_gemma(settings, geometry);
        check_assumptions(settings, geometry);
        return;
    }
    read_attention(settings, geometry);
    hr_read_rope(settings, geometry);
    read_multipliers(settings, geometry);
    read_ffn(settings, geometry);
    if (has(settings, HR_HAS_DELTA)) read_delta(settings, &geometry->delta);
    read_mixers(settings, geometry);
    check_assumptions(settings, geometry);
}
