/* A vocabulary from tokenizer.json. A step that we cannot follow exactly is refused by name. */
#include <stdlib.h>

#include "text/internal.h"

enum { MAX_UNUSED_IDS = 1 << 16 };

typedef struct entry {
    hr_span spelling;
    unsigned flags;
} entry;

typedef struct entries {
    entry *by_id;
    size_t count, limit;
} entries;

typedef struct merge_list {
    const json_t *merges;
    size_t next;
} merge_list;

typedef struct loader {
    hr_tokenizer *tokenizer;
    hr_error *err;
    bool byte_level; /* that step of the pre-tokenizer has passed */
} loader;

static hr_span string_at(const json_t *object, const char *key) {
    return hr_json_span(json_object_get(object, key));
}

static bool flag_at(const json_t *object, const char *key) {
    return json_is_true(json_object_get(object, key));
}

static bool has_type(const json_t *step, const char *type) {
    return hr_span_is(string_at(step, "type"), type);
}

static bool refuse(const char *part, hr_span name, hr_error *err) {
    return hr_fail(err, HR_ERROR_UNSUPPORTED,
                   "the %s \"%.*s\" is not supported; headrace reads BPE, not "
                   "SentencePiece or WordPiece",
                   part, HR_SHOWN(name));
}

static bool refuse_option(const char *option, hr_error *err) {
    return hr_fail(err, HR_ERROR_UNSUPPORTED, "%s is not supported; try a GGUF file of the model",
                   option);
}

static bool fail_malformed(const char *part, hr_error *err) {
    return hr_fail(err, HR_ERROR_FORMAT, "%s is missing or malformed; download the model again",
                   part);
}

/* Visits a step, or the steps of a Sequence, which lists them under `key`. */
static bool each_step(loader *l, const json_t *step, const char *key,
                      bool (*visit)(loader *, const json_t *)) {
    if (!step || json_is_null(step)) return true;
    if (!has_type(step, "Sequence")) return visit(l, step);
    const json_t *steps = json_object_get(step, key);
    for (size_t i = 0; i < json_array_size(steps); i++)
        if (!each_step(l, json_array_get(steps, i), key, visit)) return false;
    return true;
}

static bool is_about_spaces(const json_t *step) {
    return hr_span_is(string_at(json_object_get(step, "pattern"), "String"), " ");
}

static bool load_normalizer(loader *l, const json_t *step) {
    if (has_type(step, "Replace") && is_about_spaces(step) &&
        hr_span_is(string_at(step, "content"), HR_SPACE_MARK)) {
        l->tokenizer->vocab.of_characters = true;
        return true;
    }
    l->tokenizer->nfc = true;
    return has_type(step, "NFC") || refuse("normalizer", string_at(step, "type"), l->err);
}

static bool load_split(hr_splitter *splitter, const json_t *step, hr_error *err) {
    const json_t *pattern = json_object_get(step, "pattern");
    const json_t *regex = json_object_get(pattern, "Regex");
    const json_t *text = regex ? regex : json_object_get(pattern, "String");
    if (!json_is_string(text)) return fail_malformed("the pattern of a Split", err);
    unsigned flags = regex ? 0 : HR_SPLIT_LITERAL;
    hr_span behavior = string_at(step, "behavior");
    if (hr_span_is(behavior, "Removed"))
        flags |= flag_at(step, "invert") ? HR_SPLIT_DROP_GAPS : HR_SPLIT_DROP_MATCHES;
    else if (!hr_span_is(behavior, "Isolated"))
        return refuse_option("a Split that is neither Isolated nor Removed", err);
    return hr_splitter_add(splitter, hr_json_span(text), flags, err);
}

static bool load_pre_tokenizer(loader *l, const json_t *step) {
    hr_splitter *splitter = &l->tokenizer->splitter;
    if (l->tokenizer->vocab.of_characters) /* Gemma splits at spaces, of which none are left */
        return (has_type(step, "Split") && is_about_spaces(step) && !flag_at(step, "invert")) ||
               refuse("pre-tokenizer", string_at(step, "type"), l->err);
    if (l->byte_level) return refuse_option("a pre-tokenizer after ByteLevel", l->err);
    if (has_type(step, "Split")) return load_split(splitter, step, l->err);
    if (has_type(step, "Digits")) {
        const char *digits = flag_at(step, "individual_digits") ? "\\p{N}" : "\\p{N}+";
        return hr_splitter_add(splitter, hr_span_of(digits), 0, l->err);
    }
    if (!has_type(step, "ByteLevel"))
        return refuse("pre-tokenizer", string_at(step, "type"), l->err);
    if (flag_at(step, "add_prefix_space")) return refuse_option("add_prefix_space", l->err);
    l->byte_level = true;
    return json_is_false(json_object_get(step, "use_regex")) ||
           hr_splitter_add(splitter, hr_span_of(HR_GPT2_PATTERN), 0, l->err);
}

/* Only a token in front of the text matters: one behind it would end the prompt. */
static bool load_post_processor(loader *l, const json_t *step) {
    if (has_type(step, "ByteLevel")) return true;
    if (!has_type(step, "TemplateProcessing"))
        return refuse("post-processor", string_at(step, "type"), l->err);
    const json_t *first = json_array_get(json_object_get(step, "single"), 0);
    const json_t *special = json_object_get(first, "SpecialToken");
    if (!special) return true;
    l->tokenizer->bos = hr_vocab_find(&l->tokenizer->vocab, string_at(special, "id"));
    l->tokenizer->add_bos = true;
    return true;
}

static bool check_model(const json_t *model, hr_error *err) {
    if (!json_is_object(model)) return fail_malformed("model", err);
    if (json_object_get(model, "type") && !has_type(model, "BPE"))
        return refuse("model", string_at(model, "type"), err);
    if (string_at(model, "continuing_subword_prefix").length ||
        string_at(model, "end_of_word_suffix").length)
        return refuse_option("BPE with a prefix or suffix on words", err);
    if (!json_is_object(json_object_get(model, "vocab"))) return fail_malformed("vocab", err);
    return json_is_array(json_object_get(model, "merges")) || fail_malformed("merges", err);
}

static bool place(entries *all, json_int_t id, entry token, hr_error *err) {
    if (id < 0 || (uint64_t)id >= all->limit)
        return hr_fail(
            err, HR_ERROR_FORMAT,
            "the token \"%.*s\" has no id within the vocabulary; download the model again",
            HR_SHOWN(token.spelling));
    all->by_id[id] = token;
    all->count = HR_MAX(all->count, (size_t)id + 1);
    return true;
}

static json_int_t id_of(const json_t *json) {
    return json_is_integer(json) ? json_integer_value(json) : -1;
}

static bool place_added(entries *all, json_int_t id, const json_t *token, hr_error *err) {
    if (flag_at(token, "single_word")) return refuse_option("a single_word token", err);
    unsigned flags = HR_TOKEN_ADDED;
    if (flag_at(token, "special")) flags |= HR_TOKEN_CONTROL;
    if (flag_at(token, "normalized")) flags |= HR_TOKEN_NORMALIZED;
    if (flag_at(token, "lstrip")) flags |= HR_TOKEN_STRIP_LEFT;
    if (flag_at(token, "rstrip")) flags |= HR_TOKEN_STRIP_RIGHT;
    return place(all, id, (entry){string_at(token, "content"), flags}, err);
}

/* `extra` is added_tokens_decoder of tokenizer_config.json, which may know of further tokens. */
static bool place_all(entries *all, json_t *plain, const json_t *added, json_t *extra,
                      hr_error *err) {
    const char *key;
    size_t length;
    json_t *value;
    json_object_keylen_foreach(plain, key, length, value) {
        if (!place(all, id_of(value), (entry){{key, length}, HR_TOKEN_PLAIN}, err)) return false;
    }
    for (size_t i = 0; i < json_array_size(added); i++) {
        const json_t *token = json_array_get(added, i);
        if (!place_added(all, id_of(json_object_get(token, "id")), token, err)) return false;
    }
    json_object_foreach(extra, key, value) {
        size_t id = strtoul(key, NULL, 10);
        if (id >= all->limit || all->by_id[id].flags) continue;
        if (!place_added(all, (json_int_t)id, value, err)) return false;
    }
    return true;
}

static hr_merge_text next_merge(void *user) {
    merge_list *list = user;
    const json_t *merge = json_array_get(list->merges, list->next++);
    if (!json_is_array(merge)) return hr_merge_of_line(hr_json_span(merge));
    return (hr_merge_text){hr_json_span(json_array_get(merge, 0)),
                           hr_json_span(json_array_get(merge, 1))};
}

static bool load_vocab(hr_vocab *vocab, const json_t *root, const json_t *config, hr_error *err) {
    const json_t *model = json_object_get(root, "model");
    const json_t *merges = json_object_get(model, "merges");
    const json_t *added = json_object_get(root, "added_tokens");
    json_t *plain = json_object_get(model, "vocab");
    entries all = {.limit = json_object_size(plain) + json_array_size(added) + MAX_UNUSED_IDS};
    all.by_id = hr_alloc(all.limit, sizeof(entry), err);
    bool ok = all.by_id &&
              place_all(&all, plain, added, json_object_get(config, "added_tokens_decoder"), err) &&
              hr_vocab_init(vocab, all.count, json_array_size(merges), err);
    for (size_t id = 0; ok && id < all.count; id++)
        ok = hr_vocab_add(vocab, all.by_id[id].spelling, all.by_id[id].flags, err);
    free(all.by_id);
    return ok && hr_vocab_finish(vocab, next_merge, &(merge_list){merges, 0}, err);
}

/* Without an unknown token, the reference drops the bytes that the vocabulary lacks. */
static bool check_unknown_bytes(const hr_vocab *vocab, const json_t *model, hr_error *err) {
    if (!string_at(model, "unk_token").length && !flag_at(model, "byte_fallback")) return true;
    for (size_t byte = 0; byte < HR_COUNT(vocab->byte_token); byte++) {
        bool in_utf8 = byte < 0xC0 || (byte > 0xC1 && byte < 0xF5);
        if (in_utf8 && vocab->byte_token[byte] == HR_NO_TOKEN)
            return refuse_option("a fallback for bytes that have no token", err);
    }
    return true;
}

static bool load(hr_tokenizer *tokenizer, const json_t *root, const json_t *config, hr_error *err) {
    loader l = {.tokenizer = tokenizer, .err = err};
    const json_t *model = json_object_get(root, "model");
    if (!check_model(model, err) ||
        !each_step(&l, json_object_get(root, "normalizer"), "normalizers", load_normalizer) ||
        !each_step(&l, json_object_get(root, "pre_tokenizer"), "pretokenizers", load_pre_tokenizer))
        return false;
    if (!l.byte_level && !(tokenizer->vocab.of_characters && flag_at(model, "byte_fallback")))
        return refuse("model", hr_span_of("BPE without ByteLevel"), err);
    tokenizer->ignore_merges = flag_at(model, "ignore_merges");
    return load_vocab(&tokenizer->vocab, root, config, err) &&
           check_unknown_bytes(&tokenizer->vocab, model, err) &&
           each_step(&l, json_object_get(root, "post_processor"), "processors",
                     load_post_processor);
}

bool hr_load_json_vocabulary(hr_tokenizer *tokenizer, const hr_source *source, const json_t *config,
                             hr_error *err) {
    json_t *root;
    if (!hr_source_json(source, "tokenizer.json", &root, err)) return false;
    if (!root)
        return hr_fail(err, HR_ERROR_IO,
                       "%s has no tokenizer.json; download that file from the model's repository",
                       tokenizer->path);
    bool ok = load(tokenizer, root, config, err);
    json_decref(root);
    if (!ok) hr_prefix_error(err, "%s/tokenizer.json", tokenizer->path);
    return ok;
}
