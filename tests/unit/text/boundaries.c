/* Boundaries of prompts, under a template that keeps reasoning only since the last question. */
#include <string.h>

#include "text/internal.h"
#include "unit.h"

#define TEMPLATE                                                                                   \
    "{% set last = namespace(question=0) %}{% for turn in messages %}"                             \
    "{% if turn.role == 'user' %}{% set last.question = loop.index0 %}{% endif %}{% endfor %}"     \
    "{% for turn in messages %}<|im_start|>{{ turn.role }} "                                       \
    "{% if turn.role == 'assistant' and loop.index0 > last.question %}({{ turn.reasoning_content " \
    "}})"                                                                                          \
    "{% endif %}{{ turn.content }}<|im_end|>{% endfor %}<|im_start|>assistant ("

#define TURN(role, text)                                                                           \
    "{\"role\": \"" role "\", \"content\": \"" text "\", \"reasoning_content\": \"hm\"}"
#define OPENING TURN("system", "Be brief.") "," TURN("user", "Why?")
#define SYSTEM_TEXT "<|im_start|>system Be brief.<|im_end|><|im_start|>"
#define OPENING_TEXT SYSTEM_TEXT "user Why?<|im_end|><|im_start|>assistant "

static void assert_spells(const hr_tokenizer *tokenizer, const hr_token *tokens, size_t count,
                          const char *text) {
    for (size_t i = 0, length; i < count; i++, text += length) {
        const char *bytes = hr_token_bytes(tokenizer, tokens[i], &length);
        assert_true(length <= strlen(text));
        assert_memory_equal(bytes, text, length);
    }
    assert_string_equal(text, "");
}

static void check(const char *template, const char *messages, const char *system,
                  const char *stable) {
    hr_error err;
    hr_tokenizer *tokenizer = hr_tokenizer_open(FIXTURES "/models/qwen3_5_moe/hf", &err);
    hr_chat *chat = hr_chat_create(&err);
    assert_ok(tokenizer && chat && hr_chat_set(chat, "messages", messages, &err), err);
    json_object_set_new(tokenizer->templates, "default", json_string(template));
    hr_prompt prompt = HR_INIT(hr_prompt);
    hr_token *tokens = NULL;
    assert_ok(hr_chat_encode(chat, tokenizer, &tokens, &prompt.count, &err), err);
    prompt.tokens = tokens;
    hr_chat_find_boundaries(chat, tokenizer, &prompt);
    assert_spells(tokenizer, tokens, prompt.system_end, system);
    assert_spells(tokenizer, tokens, prompt.stable_end, stable);
    hr_free(tokens);
    hr_chat_destroy(chat);
    hr_tokenizer_close(tokenizer);
}

static void a_reply_loses_its_reasoning(void **state) {
    (void)state;
    check(TEMPLATE, "[" OPENING "]", SYSTEM_TEXT, OPENING_TEXT);
    check(TEMPLATE, "[" TURN("user", "Why?") "]", "",
          "<|im_start|>user Why?<|im_end|><|im_start|>assistant ");
}

static void so_does_every_round_of_calls(void **state) {
    (void)state;
    check(TEMPLATE, "[" OPENING "," TURN("assistant", "f") "," TURN("tool", "42") "]", SYSTEM_TEXT,
          OPENING_TEXT);
}

static void a_template_may_refuse_to_go_on(void **state) {
    (void)state;
    check("{{ raise_exception('no') if messages | length > 2 }}" TEMPLATE, "[" OPENING "]",
          SYSTEM_TEXT, "");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_reply_loses_its_reasoning),
        cmocka_unit_test(so_does_every_round_of_calls),
        cmocka_unit_test(a_template_may_refuse_to_go_on),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
