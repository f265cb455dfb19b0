/* A session's token list is the truth, and its state a cache of a prefix of that list. Every feed
 * brings the state up to the end of the list, so a rewind or a failure only has to cut both back.
 */
#ifndef HR_RUNTIME_SESSION_H
#define HR_RUNTIME_SESSION_H

#include "runtime/model.h"

struct hr_session {
    hr_model *model;
    hr_state state;
    hr_token *tokens;
    size_t length, capacity;
    float *logits;
    bool has_logits;
    /* With a card they are kept there, and fetched if anybody asks after the pass. */
    uint8_t *card_logits;
    bool logits_on_card;
    size_t pages_counted; /* in the model's kv_bytes */
    hr_media **items;     /* that its soft tokens may stand for */
    size_t item_count;
};

/* Fails inside one of the model's own callbacks. */
bool hr_model_is_idle(const hr_model *model, hr_error *err);

/* Whether a session of the model may hold this id. */
bool hr_model_knows(const hr_model *model, hr_token token);

/* Adds to the token list alone, with room for a draft after it. */
bool hr_session_append(hr_session *session, const hr_token *tokens, size_t count, hr_error *err);

void hr_session_detach(hr_session *session);

/* Cuts the token list and the state back, and mends a torn state. */
void hr_session_cut(hr_session *session, size_t length);

/* Gives the state pages for `length` tokens. */
bool hr_session_reserve(hr_session *session, size_t length, hr_error *err);

#endif
