/* The inside of a reply. */
#ifndef HR_REPLY_H
#define HR_REPLY_H

#include "text/grammar/grammar.h"
#include "text/reply/prose.h"

typedef enum hr_reply_part { HR_IN_TEXT, HR_IN_REASONING, HR_IN_CALL } hr_reply_part;

struct hr_reply {
    const hr_tokenizer *tokenizer;
    hr_dialect dialect;
    json_t *tools, *stops;
    bool may_call, single_call;
    uint32_t reasoning_limit;

    hr_reply_info info;
    hr_reply_part part;
    bool may_reason;      /* nothing has been said yet */
    hr_buffer characters; /* of the last token; between tokens, the start of one character */
    int utf8;             /* the state after those bytes */
    size_t letters;       /* how much of a spelled marker has come */
    hr_prose prose;

    hr_buffer call, out; /* the model's words, and what hr_scan_calls makes of them */
    size_t read, sent;   /* of each, so far */
    hr_span opener;      /* the marker that began it, as text */

    hr_grammar *grammar; /* NULL if the reply may have any form */
    float *filtered;
    size_t filtered_capacity;
};

void hr_reply_follow_prompt(hr_reply *reply, const hr_token *prompt, size_t count);

#endif
