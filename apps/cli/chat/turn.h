/* The model's side of a conversation: reading what is new in it, and replying. */
#ifndef HR_CLI_CHAT_TURN_H
#define HR_CLI_CHAT_TURN_H

#include "attachments.h"

#include <jansson.h>

typedef struct hr_conversation {
    const hr_settings *settings;
    hr_engine engine;
    const hr_tokenizer *tokenizer;
    hr_prefix_cache *cache;
    hr_session *session;
    json_t *messages;
    json_t *unsent;       /* the parts that name the next message's pictures and clips */
    hr_attachments media; /* those of the messages, and then those */
    json_t *turns;        /* a report of each reply so far */
} hr_conversation;

/* How many of `media` belong to the messages. */
static inline size_t hr_conversation_sent(const hr_conversation *c) {
    return c->media.count - json_array_size(c->unsent);
}

/* Lays the messages out, ready for a reply. Release prompt->tokens with hr_free. */
bool hr_conversation_prompt(const hr_conversation *c, const json_t *messages, hr_prompt *prompt,
                            hr_error *err);

/* Prints a reply to the messages, and adds it to them. Ctrl-C ends it early, and is no failure. */
bool hr_conversation_reply(hr_conversation *c, hr_error *err);

#endif
