/* Reasoning and text on their way out. White space is held back while it may frame a marker, and
 * text while it may begin a stop string. */
#ifndef HR_REPLY_PROSE_H
#define HR_REPLY_PROSE_H

#include "text/reply/buffer.h"

typedef struct hr_prose {
    hr_reply_fn *receive;
    void *user;
    const json_t *stops; /* an array of strings, none of them empty */
    bool framed;         /* markers may come */

    hr_piece piece;
    const char *label; /* to drop, if the part begins with it */
    bool begun;        /* white space is no longer dropped */
    hr_buffer held;
    bool stopped;
    uint32_t stop;
} hr_prose;

/* Takes whole characters. */
void hr_prose_add(hr_prose *prose, hr_span text);

/* At a marker: hands over what is held, less its final white space, and begins another part. */
void hr_prose_turn(hr_prose *prose, hr_piece piece, const char *label);

void hr_prose_end(hr_prose *prose);

#endif
