/* Special tokens, stop tokens and sampling defaults. A GGUF file has no JSON beside it and a folder
 * has no keys, so each rule simply asks both. */
#include <math.h>

#include "text/internal.h"

enum { BOS, EOS };

static const struct special {
    const char *variable, *gguf_key;
} specials[] = {
    [BOS] = {"bos_token", "tokenizer.ggml.bos_token_id"},
    [EOS] = {"eos_token", "tokenizer.ggml.eos_token_id"},
    {"unk_token", "tokenizer.ggml.unknown_token_id"},
    {"pad_token", "tokenizer.ggml.padding_token_id"},
};

static const char *const stop_keys[] = {
    "tokenizer.ggml.eos_token_id",
    "tokenizer.ggml.eot_token_id",
    "tokenizer.ggml.eom_token_id",
};

/* Files often name only one of the tokens that end a turn. */
static const char *const stop_names[] = {
    "<|im_end|>", "<|endoftext|>", "<|end_of_text|>",  "<|eot_id|>", "<|eom_id|>", "<end_of_turn>",
    "<eos>",      "<turn|>",       "<|tool_response>", "<|return|>", "<|call|>",
};

/* The first row whose prefix begins the architecture's name applies. */
static const struct family {
    const char *prefix;
    float temperature, top_p;
    uint32_t top_k;
} families[] = {
    {"qwen35", 1.0F, 0.95F, 20}, {"qwen3_5", 1.0F, 0.95F, 20}, {"qwen4", 1.0F, 0.95F, 20},
    {"qwen3", 0.6F, 0.95F, 20},  {"gemma", 1.0F, 0.95F, 64},   {"", 0.7F, 0.95F, 40},
};

typedef struct files {
    const hr_source *source;
    const json_t *tokenizer_config;
    json_t *config, *generation, *special_map;
} files;

/* A folder gives a special token as its spelling, or as an object with that as content. */
static hr_token find_special(const hr_vocab *vocab, const files *f, const struct special *special) {
    int64_t id;
    if (hr_meta_int(f->source, special->gguf_key, &id))
        return hr_vocab_has(vocab, id) ? (hr_token)id : HR_NO_TOKEN;
    const json_t *name = json_object_get(f->tokenizer_config, special->variable);
    if (!name) name = json_object_get(f->special_map, special->variable);
    if (json_is_object(name)) name = json_object_get(name, "content");
    return json_is_string(name) ? hr_vocab_find(vocab, hr_json_span(name)) : HR_NO_TOKEN;
}

static void add_stop(hr_vocab *vocab, int64_t id) {
    if (hr_vocab_has(vocab, id)) vocab->flags[id] |= HR_TOKEN_STOP;
}

static void add_json_stops(hr_vocab *vocab, const json_t *ids) {
    double id = json_is_number(ids) ? json_number_value(ids) : HR_NO_TOKEN;
    if (id >= 0 && id < HR_MAX_TOKENS) add_stop(vocab, (int64_t)id);
    for (size_t i = 0; i < json_array_size(ids); i++)
        add_json_stops(vocab, json_array_get(ids, i));
}

static void load_stops(hr_vocab *vocab, const files *f) {
    const json_t *configs[] = {f->generation, f->config, json_object_get(f->config, "text_config")};
    for (size_t i = 0; i < HR_COUNT(configs); i++)
        add_json_stops(vocab, json_object_get(configs[i], "eos_token_id"));
    int64_t id;
    for (size_t i = 0; i < HR_COUNT(stop_keys); i++)
        if (hr_meta_int(f->source, stop_keys[i], &id)) add_stop(vocab, id);
    for (size_t i = 0; i < HR_COUNT(stop_names); i++)
        add_stop(vocab, hr_vocab_find(vocab, hr_span_of(stop_names[i])));
    add_stop(vocab, find_special(vocab, f, &specials[EOS]));
}

static bool load_specials(hr_tokenizer *tokenizer, const files *f, hr_error *err) {
    const hr_vocab *vocab = &tokenizer->vocab;
    if (tokenizer->bos == HR_NO_TOKEN) tokenizer->bos = find_special(vocab, f, &specials[BOS]);
    if (tokenizer->bos == HR_NO_TOKEN) tokenizer->add_bos = false;
    for (size_t i = 0; i < HR_COUNT(specials); i++) {
        hr_token token = find_special(vocab, f, &specials[i]);
        if (token == HR_NO_TOKEN) continue;
        hr_span text = hr_vocab_bytes(vocab, token);
        if (hr_utf8_check(text, NULL) && !hr_json_put(tokenizer->variables, specials[i].variable,
                                                      json_stringn(text.bytes, text.length), err))
            return false;
    }
    return true;
}

static const struct family *find_family(const files *f) {
    hr_span name = hr_json_span(json_object_get(f->config, "model_type"));
    hr_meta_string(f->source, "general.architecture", &name);
    for (const struct family *family = families;; family++) {
        size_t length = HR_MIN(strlen(family->prefix), name.length);
        if (hr_span_is(hr_span_cut(name, 0, length), family->prefix)) return family;
    }
}

/* Files say "off" with -1. A value that makes no sense gives way to the fallback. */
static float setting(const files *f, const char *json_key, const char *gguf_key, double most,
                     float fallback) {
    const json_t *json = json_key ? json_object_get(f->generation, json_key) : NULL;
    double value = json_is_number(json) ? json_number_value(json) : NAN;
    if (gguf_key) hr_meta_float(f->source, gguf_key, &value);
    if (value == -1) return 0;
    return value >= 0 && value <= most ? (float)value : fallback;
}

static hr_sampling load_sampling(const files *f) {
    const struct family *family = find_family(f);
    hr_sampling s = HR_INIT(hr_sampling);
    s.temperature = setting(f, "temperature", "general.sampling.temp", 100, family->temperature);
    s.top_p = setting(f, "top_p", "general.sampling.top_p", 1, family->top_p);
    s.min_p = setting(f, "min_p", "general.sampling.min_p", 1, 0);
    s.top_k = (uint32_t)setting(f, "top_k", "general.sampling.top_k", HR_MAX_TOKENS,
                                (float)family->top_k);
    s.repeat_penalty = setting(f, "repetition_penalty", "general.sampling.penalty_repeat", 100, 1);
    s.presence_penalty = setting(f, "presence_penalty", NULL, 100, 0);
    s.frequency_penalty = setting(f, "frequency_penalty", NULL, 100, 0);
    s.penalty_window = (uint32_t)setting(f, NULL, "general.sampling.penalty_last_n", 1e9, 0);
    if (json_is_false(json_object_get(f->generation, "do_sample"))) s.temperature = 0;
    return s;
}

/* Ignoring "temperature": "0.5" would change the replies without a word. */
static bool check_numbers(const files *f, hr_error *err) {
    static const char *const keys[] = {
        "eos_token_id",     "temperature",      "top_p", "top_k", "min_p", "repetition_penalty",
        "presence_penalty", "frequency_penalty"};
    for (size_t i = 0; i < HR_COUNT(keys); i++) {
        const json_t *value = json_object_get(f->generation, keys[i]);
        if (json_is_string(value) || json_is_string(json_array_get(value, 0)))
            return hr_fail(err, HR_ERROR_FORMAT,
                           "%s/generation_config.json: %s must be a number, without quotes",
                           hr_source_path(f->source), keys[i]);
    }
    return true;
}

bool hr_load_settings(hr_tokenizer *tokenizer, const hr_source *source, const json_t *config,
                      hr_error *err) {
    files f = {.source = source, .tokenizer_config = config};
    bool ok = hr_source_json(source, "config.json", &f.config, err) &&
              hr_source_json(source, "generation_config.json", &f.generation, err) &&
              hr_source_json(source, "special_tokens_map.json", &f.special_map, err) &&
              check_numbers(&f, err) && load_specials(tokenizer, &f, err);
    if (ok) {
        load_stops(&tokenizer->vocab, &f);
        tokenizer->sampling = load_sampling(&f);
    }
    json_decref(f.config);
    json_decref(f.generation);
    json_decref(f.special_map);
    return ok;
}
