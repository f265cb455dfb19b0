/* The vocabulary, arranged so that a grammar can judge most tokens without looking at them. */
#ifndef HR_GRAMMAR_LEXICON_H
#define HR_GRAMMAR_LEXICON_H

#include "text/vocab.h"

/* A group has the tokens that share their first two bytes, or the token of one byte. */
enum { HR_GROUPS_A_BYTE = 257, HR_GROUPS = 256 * HR_GROUPS_A_BYTE };

/* A tame token is whole characters that neither end nor escape anything in a string, in any
 * syntax: no quote, backslash, '>' or control character. Control tokens are in no group. */
typedef struct hr_lexicon {
    uint8_t *tame;     /* by token: its characters, or 0 if it is not tame */
    hr_token *grouped; /* group g is grouped[starts[g]] up to grouped[starts[g + 1]] */
    uint32_t *starts;
    hr_token *wild, *stops; /* the grouped tokens that are not tame; those that end a turn */
    size_t wild_count, stop_count;
} hr_lexicon;

bool hr_lexicon_init(hr_lexicon *lexicon, const hr_vocab *vocab, hr_error *err);
void hr_lexicon_free(hr_lexicon *lexicon);

static inline bool hr_is_spoken(const hr_vocab *vocab, hr_token token) {
    return !(vocab->flags[token] & (HR_TOKEN_CONTROL | HR_TOKEN_STOP)) &&
           hr_vocab_bytes(vocab, token).length;
}

#endif
