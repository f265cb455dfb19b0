/* RoPE's frequencies. They are rounded to f32 at the steps where transformers rounds them: at
 * position 100,000 the last bit of a frequency is a hundredth of a radian. */
#include <math.h>

#include "format/contents.h"
#include "format/shape.h"
#include "quant/half.h"

#define TURN (2 * M_PI)

static float inverse_frequency(const hr_attention_shape *a, double base, size_t pair) {
    return powf((float)base, (float)(2 * pair) / (float)a->rope_size);
}

static uint32_t original_context(hr_settings *s, const hr_geometry *g) {
    return hr_setting_count(s, "rope.scaling.original_context_length",
                            "original_max_position_embeddings", g->context, HR_MAX_CONTEXT);
}

/* Llama 3 slows the pairs that turn few times in the original context, and blends those between. */
static void scale_llama3(hr_settings *s, hr_geometry *g, float factor) {
    double low = hr_setting_real(s, NULL, "low_freq_factor", HR_REQUIRED);
    double high = hr_setting_real(s, NULL, "high_freq_factor", HR_REQUIRED);
    double context = original_context(s, g);
    for (size_t i = 0; i < g->attention.rope_size / 2; i++) {
        float *frequency = &g->attention.rope_frequency[i];
        float wavelength = 1 / *frequency * (float)TURN;
        if (wavelength > context / low) {
            *frequency /= factor;
        } else if (wavelength >= context / high) {
            float kept = (1 / wavelength * (float)context - (float)low) / (float)(high - low);
            *frequency = (1 - kept) * *frequency / factor + kept * *frequency;
        }
    }
}

static double yarn_gain(double factor, double weight) {
    return factor <= 1 ? 1 : 0.1 * weight * log(factor) + 1;
}

static float read_yarn_gain(hr_settings *s, double factor) {
    double above = hr_setting_number(s, NULL, "mscale", 0);
    double below = hr_setting_number(s, NULL, "mscale_all_dim", 0);
    double gain = above != 0 && below != 0 ? yarn_gain(factor, above) / yarn_gain(factor, below)
                                           : yarn_gain(factor, 1);
    return (float)hr_setting_real(s, "rope.scaling.yarn_attn_factor", "attention_factor", gain);
}

/* YaRN blends along the pairs' numbers: from the pair that turns beta_fast times in the original
 * context to the one that turns beta_slow times. */
static void scale_yarn(hr_settings *s, hr_geometry *g, double base, double factor) {
    hr_attention_shape *a = &g->attention;
    double context = original_context(s, g), pairs_per_log = a->rope_size / (2 * log(base));
    double fast = hr_setting_real(s, "rope.scaling.yarn_beta_fast", "beta_fast", 32);
    double slow = hr_setting_real(s, "rope.scaling.yarn_beta_slow", "beta_slow", 1);
    double first = pairs_per_log * log(context / (fast * TURN));
    double last = pairs_per_log * log(context / (slow * TURN));
    bool whole = hr_setting_number(s, NULL, "truncate", true) != false;
    first = fmax(whole ? floor(first) : first, 0);
    last = fmin(whole ? ceil(last) : last, a->rope_size - 1);
    float span = (float)(last == first ? 0.001 : last - first);

    for (size_t i = 0; i < a->rope_size / 2; i++) {
        float kept = 1 - fminf(fmaxf(((float)i - (float)first) / span, 0), 1);
        float slowed = 1 / ((float)factor * inverse_frequency(a, base, i));
        a->rope_frequency[i] = slowed * (1 - kept) + a->rope_frequency[i] * kept;
    }
    a->rope_gain = read_yarn_gain(s, factor);
    g->context = (uint32_t)fmax(g->context, fmin(context * factor, HR_MAX_CONTEXT));
    if (hr_setting_number(s, "rope.scaling.yarn_log_multiplier", NULL, 0) != 0)
        hr_settings_refuse(s, "YaRN with a log multiplier");
}

static double read_factor(hr_settings *s) {
    if (s->config) return hr_setting_real(s, NULL, "factor", HR_REQUIRED);
    const char *key = hr_setting_exists(s, "rope.scaling.factor", NULL) ? "rope.scaling.factor"
                                                                        : "rope.scale_linear";
    return hr_setting_number(s, key, NULL, 0) == 0 ? 1 : hr_setting_real(s, key, NULL, 1);
}

static void apply_scaling(hr_settings *s, hr_geometry *g, double base) {
    const char *key = json_object_get(s->section, "rope_type") ? "rope_type" : "type";
    if (s->config && !json_object_get(s->section, key)) return;
    hr_span type = hr_setting_text(s, "rope.scaling.type", key, "linear");
    if (hr_span_is(type, "linear")) {
        float factor = (float)read_factor(s);
        for (size_t i = 0; i < g->attention.rope_size / 2; i++)
            g->attention.rope_frequency[i] /= factor;
    } else if (hr_span_is(type, "yarn")) {
        scale_yarn(s, g, base, read_factor(s));
    } else if (hr_span_is(type, "llama3") && s->config) {
        scale_llama3(s, g, (float)read_factor(s));
    } else if (!hr_span_is(type, "default") && !hr_span_is(type, "none")) {
        hr_settings_refuse(s, "RoPE scaling of type \"%.*s\"", HR_SHOWN(type));
    }
}

/* A GGUF holds Llama 3's scaling as a divisor for each pair, and stops a pair with a huge one. */
static void apply_divisors(hr_settings *s, hr_attention_shape *a) {
    const hr_raw_tensor *tensor = hr_contents_find(s->source, "rope_freqs.weight");
    if (!tensor || s->failed) return;
    uint8_t divisors[sizeof a->rope_frequency];
    size_t pairs = a->rope_size / 2;
    if (tensor->type != HR_F32 || tensor->bytes != pairs * sizeof(float)) {
        hr_settings_unsound(s, "rope_freqs.weight is not %zu values of F32", pairs);
        return;
    }
    hr_input input;
    s->failed = !hr_input_open(&input, s->source->files[tensor->file].path, s->err);
    if (s->failed) return;
    s->failed = !hr_input_read(&input, tensor->offset, divisors, tensor->bytes, s->err);
    hr_input_close(&input);
    for (size_t i = 0; i < pairs && !s->failed; i++) {
        float divisor = hr_float_from_bits((uint32_t)hr_load_le(divisors + 4 * i, 4));
        a->rope_frequency[i] = divisor >= 1e30F ? 0 : a->rope_frequency[i] / divisor;
    }
}

static uint32_t read_size(hr_settings *s, uint32_t head_size) {
    double share = hr_setting_real(s, NULL, "partial_rotary_factor", s->family->rope_share);
    if (share > 1 || (share != 1 && !(s->family->traits & HR_HAS_DELTA)))
        hr_settings_refuse(s, "a partial_rotary_factor of %g", share);
    uint32_t usual = (uint32_t)(head_size * fmin(share, 1));
    uint32_t size = hr_setting_count(s, "rope.dimension_count", NULL, HR_MAX(usual, 1), head_size);
    if (size % 2) hr_settings_unsound(s, "RoPE would turn an odd number of values, %u", size);
    return size;
}

static void finish(hr_settings *s, hr_attention_shape *a) {
    for (size_t i = 0; i < a->rope_size / 2; i++)
        if (!isfinite(a->rope_frequency[i]))
            hr_settings_unsound(s, "the RoPE settings give a frequency that is not finite");
    a->rope_gain *= (float)hr_setting_real(s, "rope.scaling.attn_factor", NULL, 1);
    a->rope_adjacent = s->config ? hr_setting_number(s, NULL, "rope_traditional", false) != false
                                 : s->family->traits & HR_HAS_ADJACENT_GGUF;
}

void hr_read_rope(hr_settings *settings, hr_geometry *geometry) {
    hr_attention_shape *a = &geometry->attention;
    /* As in transformers, the older key wins: users add it by hand to lengthen the context. */
    const json_t *older = hr_setting_json(settings, "rope_scaling");
    const json_t *newer = hr_setting_json(settings, "rope_parameters");
    if ((older && !json_is_object(older)) || (newer && !json_is_object(newer)))
        hr_settings_unsound(settings, "rope_scaling or rope_parameters is not an object");
    if (json_object_get(newer, "full_attention"))
        hr_settings_refuse(settings, "RoPE parameters for each type of layer");

    settings->section = newer;
    double base = hr_setting_real(settings, "rope.freq_base", "rope_theta", 10000);
    a->rope_size = read_size(settings, a->head_size);
    if (json_object_size(older)) settings->section = older;
    if (json_object_get(older, "rope_theta"))
        base = hr_setting_real(settings, NULL, "rope_theta", HR_REQUIRED);
    if (json_object_get(older, "partial_rotary_factor"))
        a->rope_size = read_size(settings, a->head_size);

    a->rope_gain = 1;
    for (size_t i = 0; i < a->rope_size / 2; i++)
        a->rope_frequency[i] = 1 / inverse_frequency(a, base, i);
    apply_scaling(settings, geometry, base);
    settings->section = NULL;
    apply_divisors(settings, a);
    finish(settings, a);
}

/* "Proportional" RoPE pairs the two halves of the whole head, but turns only the first pairs. */
static void read_kind_in_config(hr_settings *s, hr_attention_shape *a, bool sliding) {
    const char *kind = sliding ? "sliding_attention" : "full_attention";
    const json_t *kinds = hr_setting_json(s, "rope_parameters");
    if (hr_setting_json(s, "rope_scaling")) hr_settings_refuse(s, "rope_scaling in this family");
    double base = sliding ? 1e4 : 1e6, share = sliding ? 1 : 0.25, factor = 1;
    if (kinds) {
        hr_settings only = *s; /* the kind's entry, with no setting from outside it */
        only.config = json_object_get(kinds, kind);
        if (!json_is_object(only.config)) {
            hr_settings_unsound(s, "rope_parameters has no entry for %s", kind);
            return;
        }
        hr_span type = hr_setting_text(&only, NULL, "rope_type", "default");
        base = hr_setting_real(&only, NULL, "rope_theta", HR_REQUIRED);
        share = hr_setting_real(&only, NULL, "partial_rotary_factor", 1);
        factor = hr_setting_real(&only, NULL, "factor", 1);
        bool plain = hr_span_is(type, "default");
        if (!plain && !hr_span_is(type, "proportional"))
            hr_settings_refuse(&only, "RoPE scaling of type \"%.*s\"", HR_SHOWN(type));
        if (share > 1 || (plain && (share != 1 || factor != 1)))
            hr_settings_refuse(&only, "a partial_rotary_factor of %g with a factor of %g in %s",
                               share, factor, kind);
        s->failed = only.failed;
    }
    for (size_t i = 0; i < (size_t)(fmin(share, 1) * a->rope_size / 2); i++)
        a->rope_frequency[i] = 1 / inverse_frequency(a, base, i) / (float)factor;
}

static void read_kind_in_gguf(hr_settings *s, hr_attention_shape *a, bool sliding) {
    const char *size = sliding ? "rope.dimension_count_swa" : "rope.dimension_count";
    hr_span type = hr_setting_text(s, "rope.scaling.type", NULL, "none");
    if (!hr_span_is(type, "none") || hr_setting_number(s, size, NULL, a->rope_size) != a->rope_size)
        hr_settings_refuse(s, "scaled or partial RoPE in this family");
    double base = hr_setting_real(s, sliding ? "rope.freq_base_swa" : "rope.freq_base", NULL,
                                  sliding ? 1e4 : HR_REQUIRED);
    for (size_t i = 0; i < a->rope_size / 2; i++)
        a->rope_frequency[i] = 1 / inverse_frequency(a, base, i);
    if (sliding) return;
    if (!hr_contents_find(s->source, "rope_freqs.weight"))
        hr_settings_unsound(s, "the tensor rope_freqs.weight is missing");
    apply_divisors(s, a);
}

void hr_read_rope_of_kind(hr_settings *settings, hr_attention_shape *shape, bool sliding) {
    shape->rope_size = shape->head_size;
    shape->rope_gain = 1;
    if (shape->rope_size % 2)
        hr_settings_unsound(settings, "RoPE would turn an odd number of values, %u",
                            shape->rope_size);
    (settings->config ? read_kind_in_config : read_kind_in_gguf)(settings, shape, sliding);
    finish(settings, shape);
}
