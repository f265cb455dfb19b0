/* The pre-tokenizer: regular expressions that cut text, one after another, into the pieces that
 * merges stay within. */
#ifndef HR_TEXT_SPLIT_H
#define HR_TEXT_SPLIT_H

#include "text/unicode.h"

/* The pattern of GPT-2, which tokenizer.json's ByteLevel step implies. */
#define HR_GPT2_PATTERN                                                                            \
    "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+"

enum { HR_MAX_SPLITS = 16 };

enum {
    HR_SPLIT_LITERAL = 1, /* the pattern is a plain string */
    HR_SPLIT_DROP_MATCHES = 2,
    HR_SPLIT_DROP_GAPS = 4,
};

typedef struct hr_splitter {
    struct hr_split_step {
        void *code;
        unsigned flags;
        uint64_t hash; /* of the pattern as it was given */
    } steps[HR_MAX_SPLITS];
    size_t count;
} hr_splitter;

bool hr_splitter_add(hr_splitter *splitter, hr_span pattern, unsigned flags, hr_error *err);
void hr_splitter_free(hr_splitter *splitter);

/* True if the steps are these patterns, with no flags. The list ends early at a NULL. */
bool hr_splitter_is(const hr_splitter *splitter, const char *const *patterns, size_t most);

/* Receives a piece, which is never empty. Returns false after setting the error. */
typedef bool hr_piece_fn(void *user, hr_span piece);

/* The text is valid UTF-8. */
bool hr_split(const hr_splitter *splitter, hr_span text, hr_piece_fn *receive, void *user,
              hr_error *err);

#endif
