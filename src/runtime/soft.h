/* Soft tokens: the ids that stand for pictures and sound in a token list.
 *
 * Each has 31 bits of its own from the hash of its item, so a list says which items it means, and
 * all that compares or stores tokens needs to know no more. */
#ifndef HR_RUNTIME_SOFT_H
#define HR_RUNTIME_SOFT_H

#include "runtime/session.h"

static inline bool hr_is_soft(hr_token token) {
    return token < HR_NO_TOKEN;
}

/* One part of an item, where it lies in a session. */
typedef struct hr_passage {
    const hr_media *media;
    uint32_t part, start, end; /* the end may be past the session's */
    hr_buffer rows;            /* once it is encoded */
} hr_passage;

typedef struct hr_passages {
    hr_passage *list; /* in order; release it with free */
    size_t count, capacity;
} hr_passages;

/* Lists the passages that reach past the session's state. Fails if one's item is not attached. */
bool hr_find_passages(const hr_session *session, hr_passages *passages, hr_error *err);

/* Gives them their rows, valid until hr_towers_release. */
bool hr_encode_passages(hr_model *model, hr_passages *passages, hr_error *err);

#endif
