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

/* Stores `value`, which may be the NULL of a failed allocation, and takes its reference. */
static inline bool hr_json_put(json_t *object, const char *key, json_t *value, hr_error *err) {
    return !json_object_set_new(object, key, value) ||
           hr_fail(err, HR_ERROR_MEMORY, "out of memory for text; close other programs");
}

#endif
