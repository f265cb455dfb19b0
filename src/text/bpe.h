/* Byte-pair encoding of one piece of text, in n log n. */
#ifndef HR_TEXT_BPE_H
#define HR_TEXT_BPE_H

#include "text/vocab.h"

typedef struct hr_tokens {
    hr_token *ids;
    size_t count, capacity;
} hr_tokens;

bool hr_tokens_push(hr_tokens *tokens, hr_token token, hr_error *err);

/* Scratch that serves piece after piece. Start from zero. */
typedef struct hr_bpe {
    struct hr_symbol *symbols;
    uint64_t *heap;
    size_t symbol_capacity, heap_count, heap_capacity;
} hr_bpe;

/* Appends the piece's tokens. The piece is shorter than 2 GiB. */
bool hr_bpe_encode(hr_bpe *bpe, const hr_vocab *vocab, hr_span piece, hr_tokens *tokens,
                   hr_error *err);
void hr_bpe_free(hr_bpe *bpe);

#endif
