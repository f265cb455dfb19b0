#include "text/save_gguf.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <sys/stat.h>

#include "text/internal.h"

enum { TYPE_NORMAL = 1, TYPE_CONTROL = 3, TYPE_USER_DEFINED, TYPE_UNUSED, TYPE_BYTE };
enum { SPELLED_BYTES = 3 * HR_MAX_TOKEN_BYTES + 1 };

static char *spell_characters(hr_span text, char *out) {
    for (size_t i = 0; i < text.length; i++)
        out = text.bytes[i] == ' ' ? stpcpy(out, HR_SPACE_MARK) : mempcpy(out, text.bytes + i, 1);
    return out;
}

/* Returns the end. */
static char *spell(const hr_vocab *vocab, hr_token token, char *out) {
    hr_span text = hr_vocab_bytes(vocab, token);
    if (!(vocab->flags[token] & HR_TOKEN_PLAIN)) return mempcpy(out, text.bytes, text.length);
    if (vocab->of_characters) return spell_characters(text, out);
    for (size_t i = 0; i < text.length; i++) {
        unsigned letter = (uint8_t)text.bytes[i]; /* the inverse of vocab.c's byte_of_letter */
        if (letter <= 32)
            letter += 256;
        else if (letter >= 127 && letter <= 160)
            letter += 256 + 33 - 127;
        else if (letter == 173)
            letter = 256 + 67;
        if (letter >= 0x80) *out++ = (char)(0xC0 | letter >> 6);
        *out++ = (char)(letter >= 0x80 ? 0x80 | (letter & 0x3F) : letter);
    }
    return out;
}

/* llama.cpp finds Gemma's thoughts and calls in the text, from which it drops control tokens. */
static bool must_show(const hr_vocab *vocab, hr_span text) {
    static const char *const names[] = {"<|channel>",   "<channel|>",       "<|tool_call>",
                                        "<tool_call|>", "<|tool_response>", "<tool_response|>",
                                        "<|\"|>"};
    for (size_t i = 0; vocab->of_characters && i < HR_COUNT(names); i++)
        if (hr_span_equal(text, hr_span_of(names[i]))) return true;
    return false;
}

static int type_of(const hr_vocab *vocab, hr_token token) {
    if (!hr_vocab_has(vocab, token)) return TYPE_UNUSED;
    unsigned flags = vocab->flags[token];
    hr_span text = hr_vocab_bytes(vocab, token);
    if (flags & HR_TOKEN_PLAIN) return TYPE_NORMAL;
    if (flags & HR_TOKEN_CONTROL && !must_show(vocab, text)) return TYPE_CONTROL;
    if (flags & HR_TOKEN_ADDED) return TYPE_USER_DEFINED;
    return text.length == 1 && vocab->byte_token[(uint8_t)*text.bytes] == token ? TYPE_BYTE
                                                                                : TYPE_UNUSED;
}

static size_t name_token(const hr_vocab *vocab, hr_token token, char *out) {
    int type = type_of(vocab, token);
    if (type == TYPE_UNUSED) return (size_t)snprintf(out, SPELLED_BYTES, "[PAD%d]", token);
    if (type != TYPE_BYTE) return (size_t)(spell(vocab, token, out) - out);
    return (size_t)snprintf(out, SPELLED_BYTES, "<0x%02X>",
                            (uint8_t)*hr_vocab_bytes(vocab, token).bytes);
}

/* llama.cpp wants a token for each row of the embedding. */
static void save_vocab(const hr_vocab *vocab, uint32_t rows, hr_gguf_writer *keys) {
    char text[2 * SPELLED_BYTES];
    rows = HR_MAX(rows, vocab->count);
    hr_gguf_put_array(keys, "tokenizer.ggml.tokens", HR_GGUF_STRING, rows);
    for (hr_token token = 0; token < (hr_token)rows; token++)
        hr_gguf_add_text(keys, text, name_token(vocab, token, text));
    hr_gguf_put_array(keys, "tokenizer.ggml.token_type", HR_GGUF_I32, rows);
    for (hr_token token = 0; token < (hr_token)rows; token++)
        hr_gguf_add_int(keys, HR_GGUF_I32, type_of(vocab, token));
    hr_gguf_put_array(keys, "tokenizer.ggml.merges", HR_GGUF_STRING, vocab->merge_count);
    for (size_t i = 0; i < vocab->merge_count; i++) {
        char *end = spell(vocab, vocab->merges[i].left, text);
        *end++ = ' ';
        end = spell(vocab, vocab->merges[i].right, end);
        hr_gguf_add_text(keys, text, (size_t)(end - text));
    }
}

static hr_token special(const hr_tokenizer *tokenizer, const char *variable) {
    const json_t *text = json_object_get(tokenizer->variables, variable);
    return text ? hr_vocab_find(&tokenizer->vocab, hr_json_span(text)) : HR_NO_TOKEN;
}

static void save_id(hr_gguf_writer *keys, const char *name, hr_token token) {
    char key[64];
    snprintf(key, sizeof key, "tokenizer.ggml.%s_token_id", name);
    if (token != HR_NO_TOKEN) hr_gguf_put_u32(keys, key, (uint32_t)token);
}

/* A GGUF has room for three stop tokens. */
static void save_specials(const hr_tokenizer *tokenizer, hr_gguf_writer *keys) {
    static const char *const stops[] = {"eos", "eot", "eom"};
    hr_token eos = special(tokenizer, "eos_token");
    save_id(keys, "bos", tokenizer->bos);
    save_id(keys, "eos", eos);
    save_id(keys, "unknown", special(tokenizer, "unk_token"));
    save_id(keys, "padding", special(tokenizer, "pad_token"));
    size_t used = eos != HR_NO_TOKEN;
    for (hr_token id = 0; hr_vocab_has(&tokenizer->vocab, id) && used < HR_COUNT(stops); id++)
        if (id != eos && hr_token_is_stop(tokenizer, id)) save_id(keys, stops[used++], id);
    hr_gguf_put_bool(keys, "tokenizer.ggml.add_bos_token",
                     tokenizer->add_bos || tokenizer->vocab.of_characters);
}

static void save_template(const hr_tokenizer *tokenizer, const char *name, const char *key,
                          hr_gguf_writer *keys) {
    hr_span text = hr_json_span(json_object_get(tokenizer->templates, name));
    if (text.length) hr_gguf_put_text(keys, key, text.bytes, text.length);
}

static void save_sampling(const hr_sampling *s, hr_gguf_writer *keys) {
    hr_gguf_put_f32(keys, "general.sampling.temp", s->temperature);
    hr_gguf_put_f32(keys, "general.sampling.top_p", s->top_p > 0 ? s->top_p : 1);
    hr_gguf_put_f32(keys, "general.sampling.min_p", s->min_p);
    hr_gguf_put_u32(keys, "general.sampling.top_k", s->top_k);
    if (s->repeat_penalty > 0)
        hr_gguf_put_f32(keys, "general.sampling.penalty_repeat", s->repeat_penalty);
}

static bool save_kind(const hr_tokenizer *tokenizer, hr_gguf_writer *keys, hr_error *err) {
    const char *model = tokenizer->vocab.of_characters ? "gemma4" : "gpt2";
    hr_gguf_put_text(keys, "tokenizer.ggml.model", model, strlen(model));
    if (tokenizer->vocab.of_characters) {
        hr_gguf_put_bool(keys, "tokenizer.ggml.add_space_prefix", false);
        return true;
    }
    const char *pre = hr_gguf_pre_tokenizer(tokenizer);
    if (!pre)
        return hr_fail(err, HR_ERROR_UNSUPPORTED,
                       "%s/tokenizer.json has a pre-tokenizer that GGUF has no known name for; "
                       "start from a GGUF file of the model",
                       tokenizer->path);
    hr_gguf_put_text(keys, "tokenizer.ggml.pre", pre, strlen(pre));
    return true;
}

static bool save(const hr_tokenizer *tokenizer, uint32_t rows, hr_gguf_writer *keys,
                 hr_error *err) {
    if (!save_kind(tokenizer, keys, err)) return false;
    if (tokenizer->template_error.status != HR_OK)
        return hr_fail(err, tokenizer->template_error.status, "%s",
                       tokenizer->template_error.message);
    save_vocab(&tokenizer->vocab, rows, keys);
    save_specials(tokenizer, keys);
    save_template(tokenizer, "default", "tokenizer.chat_template", keys);
    save_template(tokenizer, "tool_use", "tokenizer.chat_template.tool_use", keys);
    save_sampling(&tokenizer->sampling, keys);
    return true;
}

/* Qwen names its BOS only in config.json, and llama.cpp would assume token 11. */
static bool save_configured_bos(const hr_source *source, const hr_vocab *vocab,
                                hr_gguf_writer *keys, hr_error *err) {
    json_t *config;
    if (!hr_source_json(source, "config.json", &config, err)) return false;
    const json_t *text = json_object_get(config, "text_config");
    const json_t *id = json_object_get(text ? text : config, "bos_token_id");
    if (json_is_integer(id) && hr_vocab_has(vocab, json_integer_value(id)))
        save_id(keys, "bos", (hr_token)json_integer_value(id));
    json_decref(config);
    return true;
}

bool hr_save_tokenizer(const hr_source *source, uint32_t rows, hr_gguf_writer *keys,
                       hr_error *err) {
    char path[PATH_MAX];
    struct stat status;
    snprintf(path, sizeof path, "%s/tokenizer.json", hr_source_path(source));
    if (lstat(path, &status) != 0 && errno == ENOENT) {
        hr_gguf_put_text(keys, "tokenizer.ggml.model", "none", strlen("none"));
        return true;
    }
    hr_tokenizer *tokenizer = hr_tokenizer_load(source, err);
    bool ok = tokenizer && save(tokenizer, rows, keys, err) &&
              (tokenizer->bos != HR_NO_TOKEN ||
               save_configured_bos(source, &tokenizer->vocab, keys, err));
    hr_tokenizer_close(tokenizer);
    return ok;
}
