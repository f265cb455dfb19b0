#include "format/towers.h"

#include <stdio.h>
#include <string.h>

#include "format/planes.h"
#include "format/shape.h"

enum { MAX_POOL = 8, MAX_CHANNELS = 512, MAX_POSITIONS = 1 << 20 };
enum { USUAL_BUDGET = 280, MAX_BUDGET = 1120 };

/* ---- Names --------------------------------------------------------------------------------- */

typedef struct naming {
    const char *gguf, *folder;
} naming;

static const naming vision_names[] = {
    {"patch_embd", "patch_embedder.input_proj"},
    {"position_embd", "patch_embedder.position_embedding_table"},
    {"ln1", "input_layernorm"},
    {"attn_q", "self_attn.q_proj"},
    {"attn_k", "self_attn.k_proj"},
    {"attn_v", "self_attn.v_proj"},
    {"attn_q_norm", "self_attn.q_norm"},
    {"attn_k_norm", "self_attn.k_norm"},
    {"attn_out", "self_attn.o_proj"},
    {"attn_post_norm", "post_attention_layernorm"},
    {"ln2", "pre_feedforward_layernorm"},
    {"ffn_gate", "mlp.gate_proj"},
    {"ffn_up", "mlp.up_proj"},
    {"ffn_down", "mlp.down_proj"},
    {"ffn_post_norm", "post_feedforward_layernorm"},
    {0},
};

static const naming audio_names[] = {
    {"conv1d.0", "subsample_conv_projection.layer0.conv"},
    {"conv1d.0.norm", "subsample_conv_projection.layer0.norm"},
    {"conv1d.1", "subsample_conv_projection.layer1.conv"},
    {"conv1d.1.norm", "subsample_conv_projection.layer1.norm"},
    {"input_projection", "subsample_conv_projection.input_proj_linear"},
    {"pre_encode.out", "output_proj"},
    {"ffn_norm", "feed_forward1.pre_layer_norm"},
    {"ffn_up", "feed_forward1.ffw_layer_1"},
    {"ffn_down", "feed_forward1.ffw_layer_2"},
    {"ffn_post_norm", "feed_forward1.post_layer_norm"},
    {"attn_pre_norm", "norm_pre_attn"},
    {"attn_q", "self_attn.q_proj"},
    {"attn_k", "self_attn.k_proj"},
    {"attn_v", "self_attn.v_proj"},
    {"attn_k_rel", "self_attn.relative_k_proj"},
    {"per_dim_scale", "self_attn.per_dim_scale"},
    {"attn_out", "self_attn.post"},
    {"attn_post_norm", "norm_post_attn"},
    {"conv_norm", "lconv1d.pre_layer_norm"},
    {"conv_pw1", "lconv1d.linear_start"},
    {"conv_dw", "lconv1d.depthwise_conv1d"},
    {"norm_conv", "lconv1d.conv_norm"},
    {"conv_pw2", "lconv1d.linear_end"},
    {"ffn_norm_1", "feed_forward2.pre_layer_norm"},
    {"ffn_up_1", "feed_forward2.ffw_layer_1"},
    {"ffn_down_1", "feed_forward2.ffw_layer_2"},
    {"ffn_post_norm_1", "feed_forward2.post_layer_norm"},
    {"ln2", "norm_out"},
    {0},
};

/* In the pairs, a GGUF's spelling comes first. "projection" lies outside the tower. */
static const struct spelling {
    const char *noun, *projector;
    const char *tower[2], *layers[2], *projection[2];
    const naming *names;
} spellings[HR_SENSES] = {
    {"vision",
     "gemma4v",
     {"v.", "vision_tower."},
     {"blk", "encoder.layers"},
     {"mm.input_projection", "embed_vision.embedding_projection"},
     vision_names},
    {"audio",
     "gemma4a",
     {"a.", "audio_tower."},
     {"blk", "layers"},
     {"mm.a.input_projection", "embed_audio.embedding_projection"},
     audio_names},
};

typedef struct stem {
    char text[HR_MAX_NAME / 2];
} stem;

static stem stem_of(const hr_source *source, hr_tower_name n) {
    const struct spelling *s = &spellings[n.sense];
    bool folder = source->config;
    const char *name = n.name;
    for (const naming *row = s->names; folder && row->gguf; row++)
        if (strcmp(row->gguf, n.name) == 0) name = row->folder;
    stem out;
    if (strcmp(name, "projection") == 0)
        snprintf(out.text, sizeof out.text, "%s", s->projection[folder]);
    else if (n.layer == HR_NO_LAYER)
        snprintf(out.text, sizeof out.text, "%s%s", s->tower[folder], name);
    else
        snprintf(out.text, sizeof out.text, "%s%s.%d.%s", s->tower[folder], s->layers[folder],
                 n.layer, name);
    return out;
}

static const hr_raw_tensor *find(const hr_source *source, hr_tower_name n, hr_error *err) {
    static const char *const prefixes[] = {"", "model."};
    static const char *const endings[] = {".weight", ".linear.weight", ""};
    stem middle = stem_of(source, n);
    for (size_t i = 0; i < HR_COUNT(prefixes) * HR_COUNT(endings); i++) {
        char name[HR_MAX_NAME];
        snprintf(name, sizeof name, "%s%s%s%s", prefixes[i % 2], middle.text,
                 n.ending ? "." : endings[i / 2], n.ending ? n.ending : "");
        const hr_raw_tensor *tensor = hr_contents_find(source, name);
        if (tensor) return tensor;
    }
    hr_set_error(err, HR_ERROR_FORMAT, "%s lacks the tensor %s.%s" HR_FETCH_AGAIN, source->path,
                 middle.text, n.ending ? n.ending : "weight");
    return NULL;
}

bool hr_tower_has(const hr_source *source, hr_tower_name name) {
    return find(source, name, NULL);
}

bool hr_tower_tensor(const hr_source *source, hr_tower_name name, uint32_t rows, uint32_t cols,
                     hr_tensor *out, hr_error *err) {
    const hr_raw_tensor *stored = find(source, name, err);
    if (!stored) return false;
    hr_raw_tensor flat = *stored;
    uint64_t count;
    if (flat.shape.rank > 2 && hr_shape_count(&flat.shape, &count) &&
        count == (uint64_t)rows * cols)
        flat.shape = (hr_shape){2, {rows, cols}};
    if (!hr_gather_planes(source, &flat, (hr_stack){1, rows, cols, 0}, out, err)) return false;
    if (source->config && strcmp(name.name, "per_dim_scale") == 0) out->fix = HR_FIX_SOFTPLUS;
    return true;
}

/* ---- Shapes -------------------------------------------------------------------------------- */

typedef struct reader {
    hr_settings settings;
    hr_family keys; /* only its architecture, with which a GGUF's keys begin */
    hr_tower_shape *shape;
} reader;

/* A GGUF states little, so sizes come from the tensors. Declaring them checks that all agree. */
static uint32_t size_of(reader *r, int layer, const char *name, size_t axis, uint32_t most) {
    hr_settings *s = &r->settings;
    if (s->failed) return 1;
    const hr_raw_tensor *tensor =
        find(s->source, (hr_tower_name){r->shape->sense, layer, name, NULL}, s->err);
    s->failed = !tensor;
    if (!tensor) return 1;
    uint32_t size = axis < tensor->shape.rank ? tensor->shape.size[axis] : 1;
    if (size >= 1 && size <= most) return size;
    hr_settings_refuse(s, "a size of %u in the tensor %.100s", size, tensor->name);
    return 1;
}

static uint32_t heads_of(reader *r, const char *name) {
    uint32_t rows = size_of(r, 0, name, 0, HR_MAX_WIDTH);
    return HR_MAX(rows / r->shape->head_size, 1);
}

static void expect_text(hr_settings *s, const char *json, const char *only) {
    hr_span text = hr_setting_text(s, NULL, json, only);
    if (!hr_span_is(text, only))
        hr_settings_refuse(s, "a tower with %s %.*s", json, HR_SHOWN(text));
}

/* The processor's settings are in one of two files. */
static uint32_t read_budget(hr_settings *s) {
    json_t *whole = NULL, *own = NULL;
    if (!s->failed)
        s->failed = !hr_source_json(s->source, "processor_config.json", &whole, s->err) ||
                    !hr_source_json(s->source, "preprocessor_config.json", &own, s->err);
    const json_t *nested = json_object_get(whole, "image_processor");
    const json_t *stated = json_object_get(nested ? nested : own, "max_soft_tokens");
    json_int_t budget = stated && !json_is_null(stated) ? json_integer_value(stated) : USUAL_BUDGET;
    json_decref(whole);
    json_decref(own);
    if (budget >= 1 && budget <= MAX_BUDGET) return (uint32_t)budget;
    hr_set_error(
        s->err, HR_ERROR_FORMAT,
        "%s: in %sprocessor_config.json, max_soft_tokens is not a whole number from 1 to %d",
        s->source->path, nested ? "" : "pre", MAX_BUDGET);
    s->failed = true;
    return USUAL_BUDGET;
}

static void read_vision(reader *r) {
    hr_settings *s = &r->settings;
    hr_tower_shape *t = r->shape;
    t->layers = hr_setting_count(s, "block_count", "num_hidden_layers", 16, HR_MAX_LAYERS);
    t->head_size = size_of(r, 0, "attn_q_norm", 0, HR_MAX_HEAD_SIZE);
    t->width = t->out_width = size_of(r, 0, "ln1", 0, HR_MAX_WIDTH);
    t->epsilon = (float)hr_setting_real(s, "attention.layer_norm_epsilon", "rms_norm_eps", 1e-6);
    t->patch = hr_setting_count(s, "patch_size", "patch_size", 16, HR_MAX_PATCH);
    t->pool = hr_setting_count(s, "projector.scale_factor", "pooling_kernel_size", 3, MAX_POOL);
    t->positions = size_of(r, HR_NO_LAYER, "position_embd", 1, MAX_POSITIONS);
    t->planar = !s->config;
    t->budget = read_budget(s);
    expect_text(s, "hidden_activation", "gelu_pytorch_tanh");
    if (t->head_size % 4) hr_settings_refuse(s, "a tower with heads of %u values", t->head_size);
    s->section = hr_setting_json(s, "rope_parameters");
    t->rope_base = (float)hr_setting_real(s, NULL, "rope_theta", 100);
    s->section = NULL;
}

static void read_audio(reader *r) {
    hr_settings *s = &r->settings;
    hr_tower_shape *t = r->shape;
    t->layers = hr_setting_count(s, "block_count", "num_hidden_layers", 12, HR_MAX_LAYERS);
    t->head_size = size_of(r, 0, "per_dim_scale", 0, HR_MAX_HEAD_SIZE);
    t->width = size_of(r, 0, "ln2", 0, HR_MAX_WIDTH);
    t->out_width = size_of(r, HR_NO_LAYER, "pre_encode.out", 0, HR_MAX_WIDTH);
    /* Early converters wrote a wrong epsilon. */
    t->epsilon = (float)hr_setting_real(s, NULL, "rms_norm_eps", 1e-6);
    t->channels[0] = size_of(r, HR_NO_LAYER, "conv1d.0", 0, MAX_CHANNELS);
    t->channels[1] = size_of(r, HR_NO_LAYER, "conv1d.1", 0, MAX_CHANNELS);
    t->channels_last = size_of(r, HR_NO_LAYER, "conv1d.0", 3, 3) == 1;
    t->mel_bins = t->channels[0]; /* as transformers has it, which sizes the projection by them */
    t->taps = size_of(r, 0, "conv_dw", 1, HR_MAX_CONV) * size_of(r, 0, "conv_dw", 2, HR_MAX_CONV);
    t->score_cap = (float)hr_setting_real(s, NULL, "attention_logit_cap", 50);
    t->ffn_share = (float)hr_setting_real(s, NULL, "residual_weight", 0.5);
    t->reach = hr_setting_count(s, NULL, "attention_context_left", 13, HR_MAX_REACH + 1) - 1;
    uint32_t chunk = hr_setting_count(s, NULL, "attention_chunk_size", 12, HR_MAX_WIDTH);
    t->nearest = (int32_t)((chunk + t->reach) / 2) - (int32_t)t->reach;
    expect_text(s, "hidden_act", "silu");
    if (!t->reach || hr_setting_number(s, NULL, "attention_context_right", 0) != 0)
        hr_settings_refuse(s, "an audio tower that does not look backwards alone");
    if (hr_setting_real(s, NULL, "gradient_clipping", 1e10) < 1e9)
        hr_settings_refuse(s, "an audio tower with a small gradient_clipping");
}

/* Points the settings at the tower's own. False if the source has no such tower. */
static bool find_tower(reader *r) {
    hr_settings *s = &r->settings;
    const struct spelling *spelling = &spellings[r->shape->sense];
    if (s->source->config) {
        bool sees = r->shape->sense == HR_VISION;
        s->config = json_object_get(s->source->config, sees ? "vision_config" : "audio_config");
        return json_is_object(s->config) &&
               hr_tower_has(s->source,
                            (hr_tower_name){r->shape->sense, HR_NO_LAYER, "projection", NULL});
    }
    hr_span projector = hr_setting_text(s, "projector_type", NULL, "");
    if (projector.length && !hr_span_is(projector, spelling->projector))
        hr_settings_refuse(s, "the %s projector \"%.*s\"", spelling->noun, HR_SHOWN(projector));
    return projector.length && !s->failed;
}

bool hr_tower_read_shape(const hr_source *source, hr_sense sense, hr_tower_shape *shape,
                         hr_error *err) {
    *shape = (hr_tower_shape){.sense = sense};
    reader r = {{.source = source, .family = &r.keys, .err = err},
                {.architecture = sense == HR_VISION ? "clip.vision" : "clip.audio"},
                shape};
    if (!find_tower(&r)) return !r.settings.failed;
    (sense == HR_VISION ? read_vision : read_audio)(&r);
    shape->ffn_width = size_of(&r, 0, "ffn_up", 0, HR_MAX_FFN_WIDTH);
    shape->text_width = size_of(&r, HR_NO_LAYER, "projection", 0, HR_MAX_WIDTH);
    shape->heads = heads_of(&r, "attn_q");
    shape->kv_heads = sense == HR_VISION ? heads_of(&r, "attn_k") : shape->heads;
    if (shape->heads % shape->kv_heads)
        hr_settings_refuse(&r.settings, "a tower whose %u heads share %u key heads", shape->heads,
                           shape->kv_heads);
    hr_tower_name beyond = {sense, (int)shape->layers, "ln2", NULL};
    if (hr_tower_has(source, beyond))
        hr_settings_unsound(&r.settings, "the %s tower has more than its %u layers",
                            spellings[sense].noun, shape->layers);
    if (r.settings.failed) shape->layers = 0;
    return !r.settings.failed;
}

/* ---- The text model's side ----------------------------------------------------------------- */

static void read_token(hr_settings *s, const char *json, hr_token *token) {
    double id = hr_setting_number(s, NULL, json, *token);
    if (id >= 0 && id < HR_MAX_VOCABULARY)
        *token = (hr_token)id;
    else
        hr_settings_unsound(s, "%s is %g, which is no token's id", json, id);
}

bool hr_read_media_rules(const hr_source *source, hr_media_rules *rules, hr_error *err) {
    if (!source->config) return true;
    hr_settings s;
    if (!hr_settings_open(&s, source, err)) return false;
    rules->two_way = hr_setting_exists(&s, NULL, "use_bidirectional_attention");
    read_token(&s, "pad_token_id", &rules->padding);
    s.section = source->config;
    hr_markers *image = &rules->markers[HR_VISION], *audio = &rules->markers[HR_AUDIO];
    read_token(&s, "boi_token_id", &image->begin);
    read_token(&s, "image_token_id", &image->placeholder);
    read_token(&s, "eoi_token_id", &image->end);
    read_token(&s, "boa_token_id", &audio->begin);
    read_token(&s, "audio_token_id", &audio->placeholder);
    read_token(&s, "eoa_token_index", &audio->end);
    read_token(&s, "eoa_token_id", &audio->end);
    return !s.failed;
}
