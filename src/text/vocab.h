/* A BPE vocabulary and its merges, in flat arrays. Tokens are kept as the bytes that they stand
 * for, whichever way the file spells them. */
#ifndef HR_TEXT_VOCAB_H
#define HR_TEXT_VOCAB_H

#include "text/unicode.h"

enum {
    HR_MAX_TOKENS = 1 << 22,
    HR_MAX_MERGES = 1 << 23,
    HR_MAX_TOKEN_BYTES = 4096,
};

/* A token that is neither plain nor added is never the result of encoding. */
enum {
    HR_TOKEN_PLAIN = 1,       /* spelled in the vocabulary's alphabet; merges make it */
    HR_TOKEN_ADDED = 2,       /* spelled as it is; cut out of the text before anything else */
    HR_TOKEN_CONTROL = 4,     /* an added token that only trusted text can spell */
    HR_TOKEN_MARKER = 8,      /* an added token such as <think>, which a request cannot spell */
    HR_TOKEN_NORMALIZED = 16, /* an added token that is sought after normalisation */
    HR_TOKEN_STRIP_LEFT = 32, /* an added token that swallows the white space beside it */
    HR_TOKEN_STRIP_RIGHT = 64,
    HR_TOKEN_STOP = 128,
};

typedef struct hr_merge {
    hr_token left, right, result;
} hr_merge;

/* Open addressing, at most half full. A slot is zero, or holds an index plus one in its low
 * 24 bits and, above them, 8 bits of the key's hash that save most comparisons. */
typedef struct hr_slots {
    uint32_t *slots;
    size_t mask;
} hr_slots;

/* U+2581, which stands for a space among characters. */
#define HR_SPACE_MARK "\xE2\x96\x81"

typedef struct hr_vocab {
    /* Set before init. Merging starts from characters, not bytes, and one that is no token falls
     * back to its bytes' tokens, which are spelled like <0x0A>. */
    bool of_characters;
    uint32_t count, merge_count;
    char *bytes;
    size_t byte_capacity;
    uint32_t *starts; /* token i is bytes[starts[i]] up to bytes[starts[i + 1]] */
    uint8_t *flags;
    hr_merge *merges; /* in the order of rank */
    hr_slots by_bytes, by_pair;
    uint64_t seed;            /* of both hashes, so that no file can be made to collide */
    hr_token byte_token[256]; /* HR_NO_TOKEN for a byte that encoding drops */
} hr_vocab;

/* A merge as a file spells it. */
typedef struct hr_merge_text {
    hr_span left, right;
} hr_merge_text;

/* From "left right". */
hr_merge_text hr_merge_of_line(hr_span line);

/* Gives the merges in order; one that is malformed has an empty side. */
typedef hr_merge_text hr_next_merge_fn(void *user);

/* To build one: init, add every token in the order of ids, finish. */
bool hr_vocab_init(hr_vocab *vocab, size_t tokens, size_t merges, hr_error *err);
bool hr_vocab_add(hr_vocab *vocab, hr_span spelling, unsigned flags, hr_error *err);
bool hr_vocab_finish(hr_vocab *vocab, hr_next_merge_fn *next, void *user, hr_error *err);
void hr_vocab_free(hr_vocab *vocab);

static inline bool hr_vocab_has(const hr_vocab *vocab, int64_t id) {
    return id >= 0 && id < vocab->count;
}

static inline hr_span hr_vocab_bytes(const hr_vocab *vocab, hr_token token) {
    const uint32_t *start = &vocab->starts[token];
    return (hr_span){vocab->bytes + start[0], start[1] - start[0]};
}

/* The plain token with these bytes, else the added one, else HR_NO_TOKEN. */
hr_token hr_vocab_find(const hr_vocab *vocab, hr_span bytes);

/* The token that merging starts from for one character, or HR_NO_TOKEN. */
hr_token hr_vocab_character(const hr_vocab *vocab, hr_span character);

/* The merge of two neighbours, or NULL. */
const hr_merge *hr_vocab_merge(const hr_vocab *vocab, hr_token left, hr_token right);

#endif
