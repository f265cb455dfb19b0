/* Finds added tokens in text, and decides which of them the text's author may spell. */
#ifndef HR_TEXT_ADDED_H
#define HR_TEXT_ADDED_H

#include "text/vocab.h"

/* Text and where it came from. A token with a flag in `guarded` needs every byte trusted. */
typedef struct hr_input {
    hr_span text;
    const uint8_t *trusted; /* one flag a byte; NULL trusts none */
    unsigned guarded;
} hr_input;

typedef struct hr_added {
    struct hr_added_token *tokens; /* sorted by spelling */
    size_t count;
    bool begins[256];
} hr_added;

typedef struct hr_added_match {
    size_t start, end; /* with any white space that the token swallows */
    hr_token token;
} hr_added_match;

/* Collects the tokens that are sought after normalisation, or the others. */
bool hr_added_init(hr_added *added, const hr_vocab *vocab, bool normalized, hr_error *err);
void hr_added_free(hr_added *added);

/* The leftmost, longest token from an offset on; else HR_NO_TOKEN at the end of the text. */
hr_added_match hr_added_find(const hr_added *added, const hr_input *input, size_t from);

#endif
