#include "text/vocab.h"

#include <stdlib.h>
#include <xxhash.h>

#define MAX_VOCAB_BYTES (256 * HR_MIB)

static bool init_slots(hr_slots *table, size_t entries, hr_error *err) {
    size_t count = 2;
    while (count < 2 * entries)
        count *= 2;
    table->mask = count - 1;
    table->slots = hr_alloc(count, sizeof *table->slots, err);
    return table->slots;
}

bool hr_vocab_init(hr_vocab *vocab, size_t tokens, size_t merges, hr_error *err) {
    if (!tokens) return hr_fail(err, HR_ERROR_FORMAT, "the vocabulary is empty");
    if (tokens > HR_MAX_TOKENS || merges > HR_MAX_MERGES)
        return hr_fail(err, HR_ERROR_UNSUPPORTED,
                       "%zu tokens and %zu merges are past the limits of %d and %d", tokens, merges,
                       HR_MAX_TOKENS, HR_MAX_MERGES);
    vocab->seed = (uint64_t)(hr_now() * 1e9) ^ (uintptr_t)vocab;
    return (vocab->starts = hr_alloc(tokens + 1, sizeof *vocab->starts, err)) &&
           (vocab->flags = hr_alloc(tokens, sizeof *vocab->flags, err)) &&
           (vocab->merges = hr_alloc(merges, sizeof *vocab->merges, err)) &&
           init_slots(&vocab->by_bytes, tokens, err) && init_slots(&vocab->by_pair, merges, err);
}

void hr_vocab_free(hr_vocab *vocab) {
    free(vocab->bytes);
    free(vocab->starts);
    free(vocab->flags);
    free(vocab->merges);
    free(vocab->by_bytes.slots);
    free(vocab->by_pair.slots);
}

/* In the byte-level alphabet the printable bytes of Latin-1 stand for themselves, and U+0100
 * onward stand for the other 68 in order. Returns -1 for any other character. */
static int byte_of_letter(unsigned letter) {
    if ((letter > 32 && letter < 127) || (letter > 160 && letter < 256 && letter != 173))
        return (int)letter;
    if (letter < 256 || letter > 256 + 67) return -1;
    int rank = (int)letter - 256;
    if (rank == 67) return 173;
    return rank <= 32 ? rank : rank - 33 + 127;
}

/* Appends the bytes that a spelling stands for. False if it strays from the alphabet. */
static bool unspell(hr_span spelling, char *bytes, size_t *length) {
    const uint8_t *at = (const uint8_t *)spelling.bytes, *end = at + spelling.length;
    while (at < end) {
        unsigned letter = *at++;
        if (letter >= 0x80) {
            if (letter < 0xC2 || letter > 0xC5 || at == end || (*at & 0xC0) != 0x80) return false;
            letter = (letter & 0x1F) << 6 | (*at++ & 0x3F);
        }
        int byte = byte_of_letter(letter);
        if (byte < 0) return false;
        bytes[(*length)++] = (char)byte;
    }
    return true;
}

/* No file says which added tokens frame a conversation, but they all look like tags. */
static bool looks_like_marker(hr_span text) {
    char first = text.bytes[0], last = text.bytes[text.length - 1];
    return (first == '<' && last == '>') || (first == '[' && last == ']');
}

static unsigned added_flags(hr_span spelling, unsigned flags) {
    if (!spelling.length || !hr_utf8_check(spelling, NULL)) return 0;
    if (looks_like_marker(spelling)) flags |= HR_TOKEN_MARKER;
    /* Who wrote a byte is known only before normalisation. */
    return flags & (HR_TOKEN_CONTROL | HR_TOKEN_MARKER) ? flags & ~HR_TOKEN_NORMALIZED : flags;
}

bool hr_vocab_add(hr_vocab *vocab, hr_span spelling, unsigned flags, hr_error *err) {
    size_t start = vocab->starts[vocab->count], end = start;
    if (spelling.length > HR_MAX_TOKEN_BYTES || start > MAX_VOCAB_BYTES)
        return hr_fail(err, HR_ERROR_UNSUPPORTED,
                       "token %u is past the limit of %d bytes a token or %s in all", vocab->count,
                       HR_MAX_TOKEN_BYTES, hr_size(MAX_VOCAB_BYTES).text);
    if (!hr_grow(&vocab->bytes, &vocab->byte_capacity, start + spelling.length + 1, 1, err))
        return false;
    if (!(flags & HR_TOKEN_PLAIN) || !unspell(spelling, vocab->bytes, &end)) {
        if (spelling.length) memcpy(vocab->bytes + start, spelling.bytes, spelling.length);
        end = start + spelling.length;
        flags = flags & HR_TOKEN_ADDED ? added_flags(spelling, flags) : 0;
    }
    vocab->flags[vocab->count++] = (uint8_t)flags;
    vocab->starts[vocab->count] = (uint32_t)end;
    return true;
}

/* The slot that holds these bytes, or the empty one where they belong. */
static uint32_t *bytes_slot(const hr_vocab *vocab, hr_span bytes) {
    for (size_t i = XXH3_64bits_withSeed(bytes.bytes, bytes.length, vocab->seed);; i++) {
        uint32_t *slot = &vocab->by_bytes.slots[i & vocab->by_bytes.mask];
        if (!*slot || hr_span_equal(hr_vocab_bytes(vocab, (hr_token)*slot - 1), bytes)) return slot;
    }
}

static uint32_t *pair_slot(const hr_vocab *vocab, hr_token left, hr_token right) {
    uint64_t pair = (uint64_t)left << 32 | (uint32_t)right;
    for (size_t i = XXH3_64bits_withSeed(&pair, sizeof pair, vocab->seed);; i++) {
        uint32_t *slot = &vocab->by_pair.slots[i & vocab->by_pair.mask];
        if (!*slot) return slot;
        const hr_merge *merge = &vocab->merges[*slot - 1];
        if (merge->left == left && merge->right == right) return slot;
    }
}

hr_token hr_vocab_find(const hr_vocab *vocab, hr_span bytes) {
    return (hr_token)*bytes_slot(vocab, bytes) - 1;
}

const hr_merge *hr_vocab_merge(const hr_vocab *vocab, hr_token left, hr_token right) {
    uint32_t slot = *pair_slot(vocab, left, right);
    return slot ? &vocab->merges[slot - 1] : NULL;
}

static void index_kind(hr_vocab *vocab, unsigned kind) {
    for (uint32_t id = 0; id < vocab->count; id++) {
        if (!(vocab->flags[id] & kind)) continue;
        uint32_t *slot = bytes_slot(vocab, hr_vocab_bytes(vocab, (hr_token)id));
        if (!*slot) *slot = id + 1;
    }
}

/* Merging serves untrusted text, so it must never arrive at a control token or a marker. */
static bool is_guarded(const hr_vocab *vocab, hr_token token) {
    return vocab->flags[token] & (HR_TOKEN_CONTROL | HR_TOKEN_MARKER);
}

void hr_vocab_index(hr_vocab *vocab) {
    index_kind(vocab, HR_TOKEN_PLAIN);
    index_kind(vocab, HR_TOKEN_ADDED);
    for (int value = 0; value < 256; value++) {
        char byte = (char)value;
        hr_token token = hr_vocab_find(vocab, (hr_span){&byte, 1});
        vocab->byte_token[value] = token < 0 || is_guarded(vocab, token) ? HR_NO_TOKEN : token;
    }
}

static bool resolve_merge(const hr_vocab *vocab, hr_span left, hr_span right, hr_merge *merge) {
    char bytes[HR_MAX_TOKEN_BYTES];
    size_t middle = 0;
    if (left.length + right.length > sizeof bytes || !unspell(left, bytes, &middle)) return false;
    size_t end = middle;
    if (!unspell(right, bytes, &end) || !middle || end == middle) return false;
    merge->left = hr_vocab_find(vocab, (hr_span){bytes, middle});
    merge->right = hr_vocab_find(vocab, (hr_span){bytes + middle, end - middle});
    merge->result = hr_vocab_find(vocab, (hr_span){bytes, end});
    return merge->left >= 0 && merge->right >= 0 && merge->result >= 0;
}

bool hr_vocab_add_merge(hr_vocab *vocab, hr_span left, hr_span right, hr_error *err) {
    hr_merge merge;
    if (!resolve_merge(vocab, left, right, &merge))
        return hr_fail(err, HR_ERROR_FORMAT,
                       "the merge \"%.*s %.*s\" needs a token that the vocabulary lacks; download "
                       "the model again",
                       HR_SHOWN(left), HR_SHOWN(right));
    if (is_guarded(vocab, merge.result)) return true;
    vocab->merges[vocab->merge_count++] = merge;
    *pair_slot(vocab, merge.left, merge.right) = vocab->merge_count;
    return true;
}

bool hr_vocab_add_merge_line(hr_vocab *vocab, hr_span line, hr_error *err) {
    const char *space = memchr(line.bytes, ' ', line.length);
    size_t middle = space ? (size_t)(space - line.bytes) : line.length;
    return hr_vocab_add_merge(vocab, hr_span_cut(line, 0, middle),
                              hr_span_cut(line, middle + (space != NULL), line.length), err);
}
