/* A vocabulary from GGUF metadata. The file only names its pre-tokenizer. The names are those of
 * llama.cpp; the patterns are those that each model's makers publish in tokenizer.json. */
#include "text/internal.h"

#define CONTRACTION "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
#define LEAD "[^\\r\\n\\p{L}\\p{N}]?"
#define UPPER "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]"
#define LOWER "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]"
#define SPACES "\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"
#define WORDS(letters, digits)                                                                     \
    CONTRACTION "|" LEAD "[" letters "]+|" digits "| ?[^\\s" letters "\\p{N}]+[\\r\\n]*|" SPACES
#define CASED_WORDS(suffix, digits)                                                                \
    LEAD UPPER "*" LOWER "+" suffix "|" LEAD UPPER "+" LOWER "*" suffix "|" digits                 \
               "| ?[^\\s\\p{L}\\p{N}]+[\\r\\n/]*|" SPACES

enum { NFC = 1, IGNORE_MERGES = 2, BOS = 4 };
enum { TYPE_NORMAL = 1, TYPE_UNKNOWN, TYPE_CONTROL, TYPE_USER_DEFINED, TYPE_BYTE = 6 };

static const struct pre_tokenizer {
    const char *names[8];
    unsigned traits;
    const char *patterns[2];
} pre_tokenizers[] = {
    {{"qwen35"}, NFC, {WORDS("\\p{L}\\p{M}", "\\p{N}")}},
    {{"qwen2", "deepseek-r1-qwen"}, NFC, {WORDS("\\p{L}", "\\p{N}")}},
    {{"llama-bpe", "llama3", "llama-v3"}, IGNORE_MERGES | BOS, {WORDS("\\p{L}", "\\p{N}{1,3}")}},
    {{"dbrx", "smaug-bpe", "glm4"}, 0, {WORDS("\\p{L}", "\\p{N}{1,3}")}},
    {{"smollm", "refact", "starcoder", "command-r"}, 0, {"\\p{N}", HR_GPT2_PATTERN}},
    {{"gpt-2", "phi-2"}, 0, {HR_GPT2_PATTERN}},
    {{"olmo", "mpt"}, NFC, {HR_GPT2_PATTERN}},
    {{"gpt-4o", "llama4"}, 0, {CASED_WORDS(CONTRACTION "?", "\\p{N}{1,3}")}},
    {{"tekken"}, IGNORE_MERGES | BOS, {CASED_WORDS("", "\\p{N}")}},
};

static const struct pre_tokenizer *find_pre_tokenizer(hr_span name) {
    for (size_t i = 0; i < HR_COUNT(pre_tokenizers); i++)
        for (const char *const *known = pre_tokenizers[i].names; *known; known++)
            if (hr_span_is(name, *known)) return &pre_tokenizers[i];
    return NULL;
}

const char *hr_gguf_pre_tokenizer(const hr_tokenizer *tokenizer) {
    unsigned traits = (tokenizer->nfc ? NFC : 0) | (tokenizer->ignore_merges ? IGNORE_MERGES : 0);
    for (size_t i = 0; i < HR_COUNT(pre_tokenizers); i++) {
        const struct pre_tokenizer *pre = &pre_tokenizers[i];
        if ((pre->traits & ~(unsigned)BOS) == traits &&
            hr_splitter_is(&tokenizer->splitter, pre->patterns, HR_COUNT(pre->patterns)))
            return pre->names[0];
    }
    return NULL;
}

static hr_span pre_tokenizer_name(const hr_source *source) {
    hr_span name = hr_span_of("default"), architecture = hr_span_of("");
    hr_meta_string(source, "tokenizer.ggml.pre", &name);
    hr_meta_string(source, "general.architecture", &architecture);
    /* The converter takes Granite 3.1's for Refact's, but its tokenizer.json isolates no digits. */
    bool granite = hr_span_is(architecture, "granite") || hr_span_is(architecture, "granitemoe");
    return granite && hr_span_is(name, "refact") ? hr_span_of("gpt-2") : name;
}

static bool load_pre_tokenizer(hr_tokenizer *tokenizer, const hr_source *source, hr_error *err) {
    hr_span name = pre_tokenizer_name(source);
    const struct pre_tokenizer *pre = find_pre_tokenizer(name);
    if (!pre)
        return hr_fail(err, HR_ERROR_UNSUPPORTED,
                       "the pre-tokenizer \"%.*s\" (tokenizer.ggml.pre) is not supported; use the "
                       "model's Hugging Face folder, which describes its own",
                       HR_SHOWN(name));
    int64_t add_bos = pre->traits & BOS;
    hr_meta_int(source, "tokenizer.ggml.add_bos_token", &add_bos);
    tokenizer->add_bos = add_bos;
    tokenizer->nfc = pre->traits & NFC;
    tokenizer->ignore_merges = pre->traits & IGNORE_MERGES;
    for (size_t i = 0; i < HR_COUNT(pre->patterns) && pre->patterns[i]; i++)
        if (!hr_splitter_add(&tokenizer->splitter, hr_span_of(pre->patterns[i]), 0, err))
            return false;
    return true;
}

static bool fail_key(const char *key, hr_error *err) {
    return hr_fail(err, HR_ERROR_FORMAT,
                   "tokenizer.ggml.%s is missing or malformed; convert the model again", key);
}

static bool add_token(hr_vocab *vocab, hr_span spelling, int64_t type, hr_error *err) {
    switch (type == TYPE_BYTE && vocab->of_characters ? TYPE_NORMAL : type) {
    case TYPE_NORMAL: return hr_vocab_add(vocab, spelling, HR_TOKEN_PLAIN, err);
    case TYPE_UNKNOWN:
    case TYPE_CONTROL: return hr_vocab_add(vocab, spelling, HR_TOKEN_ADDED | HR_TOKEN_CONTROL, err);
    case TYPE_USER_DEFINED: return hr_vocab_add(vocab, spelling, HR_TOKEN_ADDED, err);
    default: return hr_vocab_add(vocab, hr_span_of(""), 0, err); /* padding has no text */
    }
}

static hr_merge_text next_merge(void *merges) {
    hr_span line = hr_span_of("");
    hr_meta_next_string(merges, &line);
    return hr_merge_of_line(line);
}

static bool load_vocab(hr_vocab *vocab, const hr_source *source, hr_error *err) {
    hr_meta_array tokens, types, merges = {0};
    if (!hr_meta_items(source, "tokenizer.ggml.tokens", &tokens)) return fail_key("tokens", err);
    bool typed = hr_meta_items(source, "tokenizer.ggml.token_type", &types);
    /* Writers leave an empty array out. */
    hr_meta_items(source, "tokenizer.ggml.merges", &merges);
    if (!hr_vocab_init(vocab, tokens.count, merges.count, err)) return false;

    hr_span text;
    while (tokens.count) {
        int64_t type = TYPE_NORMAL;
        if (!hr_meta_next_string(&tokens, &text)) return fail_key("tokens", err);
        if (typed && !hr_meta_next_int(&types, &type)) return fail_key("token_type", err);
        if (!add_token(vocab, text, type, err)) return false;
    }
    return hr_vocab_finish(vocab, next_merge, &merges, err);
}

static bool load(hr_tokenizer *tokenizer, const hr_source *source, hr_error *err) {
    hr_span model;
    if (!hr_meta_string(source, "tokenizer.ggml.model", &model) || hr_span_is(model, "none") ||
        hr_span_is(model, "no_vocab"))
        return hr_fail(err, HR_ERROR_UNSUPPORTED,
                       "the file holds no tokenizer, so the model takes token ids only");
    if (hr_span_is(model, "gemma4")) { /* it needs BOS, though early files say otherwise */
        tokenizer->vocab.of_characters = tokenizer->add_bos = true;
        return load_vocab(&tokenizer->vocab, source, err);
    }
    if (!hr_span_is(model, "gpt2"))
        return hr_fail(err, HR_ERROR_UNSUPPORTED,
                       "the tokenizer \"%.*s\" (tokenizer.ggml.model) is not supported; headrace "
                       "reads BPE (\"gpt2\" or \"gemma4\"), not SentencePiece or WordPiece",
                       HR_SHOWN(model));
    return load_pre_tokenizer(tokenizer, source, err) && load_vocab(&tokenizer->vocab, source, err);
}

bool hr_load_gguf_vocabulary(hr_tokenizer *tokenizer, const hr_source *source, hr_error *err) {
    if (load(tokenizer, source, err)) return true;
    hr_prefix_error(err, "%s", tokenizer->path);
    return false;
}
