/* Most keys are written by listening to the reader of config.json, which names each setting both
 * ways. What is left here is where the two formats disagree. */
#include "format/convert.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "format/shape.h"

enum {
    CONVERTIBLE = HR_HAS_DENSE_FFN | HR_HAS_EXPERTS | HR_HAS_SHARED_EXPERT | HR_HAS_DELTA |
                  HR_HAS_QK_NORM | HR_HAS_MULTIPLIERS | HR_HAS_OFFSET_NORMS | HR_HAS_ADJACENT_GGUF |
                  HR_HAS_TOPK_SWITCH,
};

bool hr_check_convertible(const hr_settings *settings, hr_error *err) {
    return !(settings->family->traits & ~(unsigned)CONVERTIBLE) ||
           hr_fail(err, HR_ERROR_UNSUPPORTED,
                   "%s is a %s folder, which cannot be written as GGUF; start from a GGUF file of "
                   "the model, such as its BF16 one",
                   hr_source_path(settings->source), settings->family->model_type);
}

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
    hr_geometry geometry;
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

/* A GGUF holds Llama 3's scaling as a divisor for each pair. */
static void set_divisors(const converter *c, float *divisors) {
    const hr_attention_shape *a = &c->geometry.attention;
    for (size_t i = 0; i < a->rope_size / 2; i++)
        divisors[i] =
            1 / powf(c->rope_base, (float)(2 * i) / (float)a->rope_size) / a->rope_frequency[i];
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
    hr_gguf_remove(c->keys, key_of(c, "rope.scaling.attn_factor"));
    if (c->geometry.attention.rope_adjacent && !(s->family->traits & HR_HAS_ADJACENT_GGUF))
        hr_settings_refuse(s, "rope_traditional in a family whose GGUF files cannot say so");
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
    const hr_geometry *g = &c->geometry;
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

void hr_convert_settings(hr_settings *settings, hr_listing *listing, hr_gguf_writer *keys) {
    converter c = {.settings = settings, .keys = keys};
    const hr_geometry *g = &c.geometry;
    const hr_family *family = settings->family;
    hr_gguf_put_text(keys, "general.architecture", family->architecture,
                     strlen(family->architecture));
    hr_gguf_put_text(keys, "general.type", "model", strlen("model"));
    settings->echo = echo;
    settings->echo_user = &c;
    hr_read_geometry(settings, &c.geometry);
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
    convert_rope(&c, listing->rope_divisors);
}
