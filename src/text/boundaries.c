/* Where later prompts will part from this one. Templates differ too much for rules, so the template
 * is asked: it lays out conversations that go on differently, and the tokens are compared. */
#include <stdlib.h>
#include <string.h>

#include "text/chat.h"
#include "text/internal.h"

enum {
    LEAST_SYSTEM = 8, /* fewer tokens are only the header of the first turn */
    HEADER_TOKENS = 8,
};

static bool is_instruction(const json_t *message) {
    const char *role = json_string_value(json_object_get(message, "role"));
    return role && (strcmp(role, "system") == 0 || strcmp(role, "developer") == 0);
}

/* The tokens that the prompt shares with its first `kept` messages, perhaps a reply, and a
 * question. A template that refuses these shares none. */
static size_t shared_with(json_t *variables, size_t kept, bool reply, const hr_tokenizer *tokenizer,
                          const hr_prompt *prompt) {
    static const char odd_text[] = "\u00a4";
    json_t *probe = hr_json_copy(variables), *messages = json_array();
    for (size_t i = 0; i < kept; i++)
        json_array_append(messages, json_array_get(json_object_get(variables, "messages"), i));
    for (int turn = !reply; turn < 2; turn++)
        json_array_append_new(messages, json_pack("{s:s, s:s}", "role", turn ? "user" : "assistant",
                                                  "content", odd_text));
    hr_token *tokens = NULL;
    size_t count = 0, common = 0;
    if (!json_object_set_new(probe, "messages", messages))
        hr_chat_encode_json(tokenizer, probe, &tokens, &count, NULL);
    while (common < HR_MIN(count, prompt->count) && tokens[common] == prompt->tokens[common])
        common++;
    free(tokens);
    json_decref(probe);
    return common;
}

/* The line break that ends a turn's header can merge with the text after it. Nothing merges with a
 * control token. */
static size_t before_header(const hr_tokenizer *tokenizer, const hr_token *tokens, size_t end) {
    for (size_t at = end; at && end - at < HEADER_TOKENS; at--)
        if (hr_token_is_control(tokenizer, tokens[at - 1])) return at;
    return end;
}

void hr_chat_find_boundaries(const hr_chat *chat, const hr_tokenizer *tokenizer,
                             hr_prompt *prompt) {
    hr_prompt p = HR_INIT(hr_prompt);
    hr_copy_sized(&p, prompt);
    json_t *variables = hr_chat_variables(chat);
    const json_t *messages = json_object_get(variables, "messages");
    size_t instructions = 0;
    while (is_instruction(json_array_get(messages, instructions)))
        instructions++;
    size_t system = shared_with(variables, instructions, false, tokenizer, &p);
    system = before_header(tokenizer, p.tokens, system);
    p.system_end = system < LEAST_SYSTEM ? 0 : system;
    p.stable_end = shared_with(variables, json_array_size(messages), true, tokenizer, &p);
    hr_copy_sized(prompt, &p);
}
