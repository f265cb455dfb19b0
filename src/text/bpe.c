/* The piece is a linked list of symbols. A heap holds the merges that neighbours allow, keyed by
 * rank and then position. An entry that a later merge made stale is dropped when it surfaces. */
#include "text/bpe.h"

#include <stdlib.h>

enum { NONE = -1 };

typedef struct hr_symbol {
    hr_token token; /* HR_NO_TOKEN once merged into its left neighbour */
    int32_t previous, next;
} symbol;

bool hr_tokens_push(hr_tokens *tokens, hr_token token, hr_error *err) {
    if (!hr_grow(&tokens->ids, &tokens->capacity, tokens->count + 1, sizeof token, err))
        return false;
    tokens->ids[tokens->count++] = token;
    return true;
}

static void sift_up(uint64_t *heap, size_t at, uint64_t key) {
    for (; at && heap[(at - 1) / 2] > key; at = (at - 1) / 2)
        heap[at] = heap[(at - 1) / 2];
    heap[at] = key;
}

/* Walks the hole down to a leaf and fills it from there: the last key seldom rises far. */
static uint64_t pop(hr_bpe *bpe) {
    uint64_t *heap = bpe->heap, least = heap[0];
    size_t count = --bpe->heap_count, at = 0;
    for (size_t child = 1; child < count; at = child, child = 2 * at + 1) {
        child += heap[child + 1] < heap[child];
        heap[at] = heap[child];
    }
    sift_up(heap, at, heap[count]);
    return least;
}

/* Queues the merge of a symbol with its right neighbour, if there is one. */
static bool offer(hr_bpe *bpe, const hr_vocab *vocab, int32_t at, hr_error *err) {
    if (at == NONE || bpe->symbols[at].next == NONE) return true;
    const symbol *left = &bpe->symbols[at];
    const hr_merge *merge = hr_vocab_merge(vocab, left->token, bpe->symbols[left->next].token);
    if (!merge) return true;
    if (!hr_grow(&bpe->heap, &bpe->heap_capacity, bpe->heap_count + 1, sizeof *bpe->heap, err))
        return false;
    sift_up(bpe->heap, bpe->heap_count++, (uint64_t)(merge - vocab->merges) << 32 | (uint32_t)at);
    return true;
}

static bool apply(symbol *symbols, int32_t at, const hr_merge *merge) {
    symbol *left = &symbols[at];
    if (left->token != merge->left || left->next == NONE) return false;
    symbol *right = &symbols[left->next];
    if (right->token != merge->right) return false;
    left->token = merge->result;
    left->next = right->next;
    right->token = HR_NO_TOKEN;
    if (left->next != NONE) symbols[left->next].previous = at;
    return true;
}

/* The token that the piece starts with at *at, which moves past it. */
static hr_token next_symbol(const hr_vocab *vocab, hr_span piece, size_t *at) {
    size_t start = (*at)++, end = start;
    uint8_t byte = (uint8_t)piece.bytes[start];
    if (!vocab->of_characters || (byte & 0xC0) == 0x80) return vocab->byte_token[byte];
    hr_utf8_next(piece, &end);
    hr_token whole = hr_vocab_character(vocab, hr_span_cut(piece, start, end));
    if (whole == HR_NO_TOKEN) return vocab->byte_token[byte];
    *at = end;
    return whole;
}

bool hr_bpe_encode(hr_bpe *bpe, const hr_vocab *vocab, hr_span piece, hr_tokens *tokens,
                   hr_error *err) {
    if (!hr_grow(&bpe->symbols, &bpe->symbol_capacity, piece.length, sizeof(symbol), err))
        return false;
    symbol *symbols = bpe->symbols;
    int32_t count = 0;
    for (size_t at = 0; at < piece.length;) {
        hr_token token = next_symbol(vocab, piece, &at);
        if (token == HR_NO_TOKEN) continue;
        symbols[count] = (symbol){token, count - 1, count + 1};
        count++;
    }
    if (!count) return true;
    symbols[count - 1].next = NONE;

    for (int32_t at = 0; at < count; at++)
        if (!offer(bpe, vocab, at, err)) return false;
    while (bpe->heap_count) {
        uint64_t key = pop(bpe);
        int32_t at = (int32_t)(key & UINT32_MAX);
        if (!apply(symbols, at, &vocab->merges[key >> 32])) continue;
        if (!offer(bpe, vocab, symbols[at].previous, err) || !offer(bpe, vocab, at, err))
            return false;
    }
    for (int32_t at = 0; at != NONE; at = symbols[at].next)
        if (!hr_tokens_push(tokens, symbols[at].token, err)) return false;
    return true;
}

void hr_bpe_free(hr_bpe *bpe) {
    free(bpe->symbols);
    free(bpe->heap);
}
