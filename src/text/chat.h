/* Chats given as JSON, for callers that have more than roles and text: tools, calls, parts. */
#ifndef HR_TEXT_CHAT_H
#define HR_TEXT_CHAT_H

#include "text/jinja/jinja.h"

/* `variables` is an object with "messages" and any others, all untrusted. As in transformers,
 * tools and documents default to none; add_generation_prompt defaults to true. */
bool hr_chat_render(const hr_tokenizer *tokenizer, json_t *variables, hr_rendering *out,
                    hr_error *err);
bool hr_chat_encode_json(const hr_tokenizer *tokenizer, json_t *variables, hr_token **tokens,
                         size_t *count, hr_error *err);

/* Those of a conversation, which still owns them. */
json_t *hr_chat_variables(const hr_chat *chat);

#endif
