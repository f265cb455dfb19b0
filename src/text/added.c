#include "text/added.h"

#include <stdlib.h>

typedef struct hr_added_token {
    hr_span spelling;
    hr_token id;
    unsigned flags;
} added_token;

static int compare_tokens(const void *a, const void *b) {
    const added_token *left = a, *right = b;
    int order = hr_span_compare(left->spelling, right->spelling);
    return order ? order : left->id - right->id;
}

bool hr_added_init(hr_added *added, const hr_vocab *vocab, bool normalized, hr_error *err) {
    size_t capacity = 0;
    for (hr_token id = 0; hr_vocab_has(vocab, id); id++) {
        unsigned flags = vocab->flags[id];
        if (!(flags & HR_TOKEN_ADDED) || (bool)(flags & HR_TOKEN_NORMALIZED) != normalized)
            continue;
        if (!hr_grow(&added->tokens, &capacity, added->count + 1, sizeof(added_token), err))
            return false;
        hr_span spelling = hr_vocab_bytes(vocab, id);
        added->tokens[added->count++] = (added_token){spelling, id, flags};
        added->begins[(uint8_t)spelling.bytes[0]] = true;
    }
    if (added->count) qsort(added->tokens, added->count, sizeof(added_token), compare_tokens);
    return true;
}

void hr_added_free(hr_added *added) {
    free(added->tokens);
}

/* Among tokens that share `depth` bytes, the first whose next byte is at least `byte`. */
static size_t lower_bound(const added_token *tokens, size_t low, size_t high, size_t depth,
                          unsigned byte) {
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        hr_span spelling = tokens[middle].spelling;
        if (spelling.length > depth && (uint8_t)spelling.bytes[depth] >= byte)
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

static bool is_trusted(const hr_input *input, size_t at) {
    return input->trusted && input->trusted[at];
}

/* The longest token that may begin here. Otherwise NULL, and *skip bytes begin none: as in the
 * reference, nothing is sought inside an untrusted spelling of a guarded token. */
static const added_token *longest_at(const hr_added *added, const hr_input *input, size_t start,
                                     size_t *skip) {
    const added_token *longest = NULL;
    bool all_trusted = true, none_trusted = true;
    size_t low = 0, high = added->count;
    for (size_t depth = 0; low < high && start + depth < input->text.length; depth++) {
        unsigned byte = (uint8_t)input->text.bytes[start + depth];
        low = lower_bound(added->tokens, low, high, depth, byte);
        high = lower_bound(added->tokens, low, high, depth, byte + 1);
        all_trusted &= is_trusted(input, start + depth);
        none_trusted &= !is_trusted(input, start + depth);
        if (low == high || added->tokens[low].spelling.length != depth + 1) continue;
        if (all_trusted || !(added->tokens[low].flags & input->guarded)) {
            longest = &added->tokens[low];
        } else if (none_trusted) {
            longest = NULL;
            *skip = depth + 1;
        }
    }
    return longest;
}

static hr_added_match match_of(const added_token *token, hr_span text, size_t from, size_t start) {
    hr_added_match match = {start, start + token->spelling.length, token->id};
    if (token->flags & HR_TOKEN_STRIP_LEFT)
        for (size_t at = start; at > from && hr_is_space(hr_utf8_previous(text, &at));)
            match.start = at;
    if (token->flags & HR_TOKEN_STRIP_RIGHT)
        for (size_t at = match.end; at < text.length && hr_is_space(hr_utf8_next(text, &at));)
            match.end = at;
    return match;
}

hr_added_match hr_added_find(const hr_added *added, const hr_input *input, size_t from) {
    hr_span text = input->text;
    for (size_t at = from, skip; added->count && at < text.length; at += skip) {
        skip = 1;
        if (!added->begins[(uint8_t)text.bytes[at]]) continue;
        const added_token *token = longest_at(added, input, at, &skip);
        if (token) return match_of(token, text, from, at);
    }
    return (hr_added_match){text.length, text.length, HR_NO_TOKEN};
}
