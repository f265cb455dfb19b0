/* The inside of a tokenizer, for the files that fill it and those that use it. */
#ifndef HR_TEXT_INTERNAL_H
#define HR_TEXT_INTERNAL_H

#include "text/added.h"
#include "text/bpe.h"
#include "text/grammar/lexicon.h"
#include "text/split.h"
#include "text/tokenizer.h"

/* Constant once loaded, which is what lets threads share it. */
struct hr_tokenizer {
    hr_vocab vocab;
    hr_lexicon lexicon;
    hr_added added, added_normalized;
    hr_splitter splitter;
    bool nfc;
    bool ignore_merges; /* a piece that is a token stays whole, whatever the merges say */
    bool add_bos;
    hr_token bos; /* or HR_NO_TOKEN */
    hr_sampling sampling;

    json_t *variables;       /* what every template is given: bos_token, eos_token and defaults */
    json_t *templates;       /* sources by name: "default", "tool_use" */
    char *path;              /* of the model, for messages */
    hr_error template_error; /* why the templates could not be read, unless HR_OK */
};

/* Each fills the vocabulary, the pre-tokenizer and the rule for BOS. `config` is a folder's
 * tokenizer_config.json, or NULL. */
bool hr_load_gguf_vocabulary(hr_tokenizer *tokenizer, const hr_source *source, hr_error *err);
bool hr_load_json_vocabulary(hr_tokenizer *tokenizer, const hr_source *source, const json_t *config,
                             hr_error *err);

/* The name by which a GGUF would ask for the tokenizer's way of cutting text, or NULL. */
const char *hr_gguf_pre_tokenizer(const hr_tokenizer *tokenizer);

/* Fills the special and stop tokens and the sampling defaults. */
bool hr_load_settings(hr_tokenizer *tokenizer, const hr_source *source, const json_t *config,
                      hr_error *err);

/* Fills the templates, or template_error. Fails only for want of memory. */
bool hr_load_templates(hr_tokenizer *tokenizer, const hr_source *source, const json_t *config,
                       hr_error *err);

/* With `bos`, the tokens of a model that uses BOS begin with it, once. */
bool hr_encode_input(const hr_tokenizer *tokenizer, const hr_input *input, bool bos,
                     hr_token **tokens, size_t *count, hr_error *err);

static inline bool hr_text_lacks_memory(hr_error *err) {
    return hr_fail(err, HR_ERROR_MEMORY, "out of memory for text; close other programs");
}

/* A caller's JSON. If memory runs out, jansson gives no reason. */
static inline json_t *hr_json_load(const char *text, const char *what, hr_error *err) {
    json_error_t why;
    json_t *json = json_loads(text, JSON_DECODE_ANY | JSON_ALLOW_NUL, &why);
    if (json) return json;
    if (*why.text)
        hr_set_error(err, HR_ERROR_ARGUMENT, "%s must be JSON: %s", what, why.text);
    else
        hr_text_lacks_memory(err);
    return NULL;
}

/* NULL if memory runs out, where json_copy would leave members out. */
static inline json_t *hr_json_copy(json_t *json) {
    json_t *copy = json_copy(json);
    if (json_object_size(copy) == json_object_size(json) &&
        json_array_size(copy) == json_array_size(json))
        return copy;
    json_decref(copy);
    return NULL;
}

/* Stores `value`, which may be the NULL of a failed allocation, and takes its reference. */
static inline bool hr_json_put(json_t *object, const char *key, json_t *value, hr_error *err) {
    return !json_object_set_new(object, key, value) || hr_text_lacks_memory(err);
}

#endif
