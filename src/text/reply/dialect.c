#include "text/reply/dialect.h"

static const struct {
    const char *open, *close, *label;
} reasonings[] = {
    {"<|channel>", "<channel|>", "thought"},
    {"<think>", "</think>", ""},
};

/* The first row whose sign is in a template, and whose markers are tokens, is the model's. */
static const struct {
    hr_syntax syntax;
    const char *sign, *open, *close, *quote;
} calls[] = {
    {HR_SYNTAX_GEMMA, "<|tool_call>", "<|tool_call>", "<tool_call|>", "<|\"|>"},
    {HR_SYNTAX_XML, "<function=", "<tool_call>", "</tool_call>", NULL},
    {HR_SYNTAX_JSON, "<tool_call>", "<tool_call>", "</tool_call>", NULL},
    {HR_SYNTAX_LIST, "<|tool_call|>", "<|tool_call|>", NULL, NULL},
};

static bool templates_spell(const hr_tokenizer *tokenizer, const char *text) {
    const char *name;
    json_t *source;
    json_object_foreach(tokenizer->templates, name, source) {
        if (strstr(json_string_value(source), text)) return true;
    }
    return false;
}

static bool find(const hr_tokenizer *tokenizer, const char *spelling, hr_token *token) {
    *token = spelling ? hr_vocab_find(&tokenizer->vocab, hr_span_of(spelling)) : HR_NO_TOKEN;
    return !spelling || *token != HR_NO_TOKEN;
}

hr_dialect hr_dialect_of(const hr_tokenizer *tokenizer, bool raw) {
    hr_dialect dialect = {HR_NO_TOKEN, HR_NO_TOKEN,    "",  HR_NO_TOKEN, HR_NO_TOKEN,
                          HR_NO_TOKEN, HR_SYNTAX_JSON, !raw};
    if (raw) return dialect;
    for (size_t i = 0; i < HR_COUNT(reasonings); i++) {
        hr_dialect found = dialect;
        if (!find(tokenizer, reasonings[i].open, &found.open_reasoning) ||
            !find(tokenizer, reasonings[i].close, &found.close_reasoning))
            continue;
        dialect = found;
        dialect.label = reasonings[i].label;
        break;
    }
    for (size_t i = 0; i < HR_COUNT(calls); i++) {
        hr_dialect found = dialect;
        found.syntax = calls[i].syntax;
        found.spelled = !calls[i].close;
        if (templates_spell(tokenizer, calls[i].sign) &&
            find(tokenizer, calls[i].open, &found.open_call) &&
            find(tokenizer, calls[i].close, &found.close_call) &&
            find(tokenizer, calls[i].quote, &found.quote))
            return found;
    }
    return dialect;
}
