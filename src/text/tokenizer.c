/* A tokenizer's life, and what it knows of single tokens. */
#include <stdlib.h>

#include "base/machine.h"
#include "text/internal.h"

static bool load(hr_tokenizer *tokenizer, const hr_source *source, hr_error *err) {
    tokenizer->bos = HR_NO_TOKEN;
    tokenizer->path = strdup(hr_source_path(source));
    tokenizer->variables =
        json_pack("{s:n, s:n, s:b}", "tools", "documents", "add_generation_prompt", true);
    tokenizer->templates = json_object();
    if (!tokenizer->path || !tokenizer->variables || !tokenizer->templates)
        return hr_fail(err, HR_ERROR_MEMORY, "out of memory for the tokenizer");
    json_t *config;
    if (!hr_source_json(source, "tokenizer_config.json", &config, err)) return false;
    bool ok = (hr_source_format(source) == HR_FORMAT_GGUF
                   ? hr_load_gguf_vocabulary(tokenizer, source, err)
                   : hr_load_json_vocabulary(tokenizer, source, config, err)) &&
              hr_added_init(&tokenizer->added, &tokenizer->vocab, false, err) &&
              hr_added_init(&tokenizer->added_normalized, &tokenizer->vocab, true, err) &&
              hr_load_settings(tokenizer, source, config, err) &&
              hr_lexicon_init(&tokenizer->lexicon, &tokenizer->vocab, err) &&
              hr_load_templates(tokenizer, source, config, err);
    json_decref(config);
    return ok;
}

hr_tokenizer *hr_tokenizer_load(const hr_source *source, hr_error *err) {
    hr_tokenizer *tokenizer = hr_alloc(1, sizeof *tokenizer, err);
    if (tokenizer && !load(tokenizer, source, err)) {
        hr_tokenizer_close(tokenizer);
        tokenizer = NULL;
    }
    hr_trim_heap(); /* the tree of tokenizer.json was many times the size of what we keep */
    return tokenizer;
}

hr_tokenizer *hr_tokenizer_open(const char *path, hr_error *err) {
    hr_source *source = hr_source_open_metadata(path, err);
    if (!source) return NULL;
    hr_tokenizer *tokenizer = hr_tokenizer_load(source, err);
    hr_source_close(source);
    return tokenizer;
}

void hr_tokenizer_close(hr_tokenizer *tokenizer) {
    if (!tokenizer) return;
    hr_vocab_free(&tokenizer->vocab);
    hr_lexicon_free(&tokenizer->lexicon);
    hr_added_free(&tokenizer->added);
    hr_added_free(&tokenizer->added_normalized);
    hr_splitter_free(&tokenizer->splitter);
    json_decref(tokenizer->variables);
    json_decref(tokenizer->templates);
    free(tokenizer->path);
    free(tokenizer);
}

const char *hr_token_bytes(const hr_tokenizer *tokenizer, hr_token token, size_t *length) {
    const hr_vocab *vocab = &tokenizer->vocab;
    hr_span text = hr_vocab_has(vocab, token) ? hr_vocab_bytes(vocab, token) : hr_span_of("");
    *length = text.length;
    return text.bytes;
}

static bool has_flag(const hr_tokenizer *tokenizer, hr_token token, unsigned flag) {
    return hr_vocab_has(&tokenizer->vocab, token) && tokenizer->vocab.flags[token] & flag;
}

bool hr_token_is_control(const hr_tokenizer *tokenizer, hr_token token) {
    return has_flag(tokenizer, token, HR_TOKEN_CONTROL);
}

bool hr_token_is_stop(const hr_tokenizer *tokenizer, hr_token token) {
    return has_flag(tokenizer, token, HR_TOKEN_STOP);
}

void hr_sampling_defaults(const hr_tokenizer *tokenizer, hr_sampling *sampling) {
    hr_copy_sized(sampling, &tokenizer->sampling);
}
