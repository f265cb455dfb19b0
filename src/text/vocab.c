#include "text/vocab.h"

#include <stdlib.h>
#include <xxhash.h>

#define MAX_VOCAB_BYTES (256 * HR_MIB)

enum {
    INDEX_BITS = 24,
    INDEX_MASK = (1 << INDEX_BITS) - 1,
    BATCH = 32, /* loading waits on cache misses, so it prefetches for so many keys at a time */
};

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
    vocab->merge_count = (uint32_t)merges;
    for (size_t byte = 0; byte < HR_COUNT(vocab->byte_token); byte++)
        vocab->byte_token[byte] = HR_NO_TOKEN;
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

static bool unspell_characters(hr_span spelling, char *bytes, size_t *length) {
    size_t count = 0;
    for (size_t i = 0; i < spelling.length; i++) {
        if (spelling.bytes[i] == ' ') return false;
        bool space = spelling.length - i >= 3 && !memcmp(spelling.bytes + i, HR_SPACE_MARK, 3);
        bytes[count++] = (char)(space ? ' ' : spelling.bytes[i]);
        if (space) i += 2;
    }
    *length = count;
    return true;
}

/* The byte of a token like <0x0A>, or -1. */
static int fallback_byte(hr_span spelling) {
    const char *s = spelling.bytes;
    if (spelling.length != 6 || memcmp(s, "<0x", 3) != 0 || s[5] != '>') return -1;
    char digits[] = {s[3], s[4], 0};
    return strspn(digits, "0123456789ABCDEF") == 2 ? (int)strtol(digits, NULL, 16) : -1;
}

/* Writes the bytes that a spelling stands for. False if it strays from the alphabet. */
static bool unspell(const hr_vocab *vocab, hr_span spelling, char *bytes, size_t *length) {
    if (vocab->of_characters) return unspell_characters(spelling, bytes, length);
    const uint8_t *at = (const uint8_t *)spelling.bytes;
    size_t count = 0;
    for (size_t i = 0; i < spelling.length; i++) {
        unsigned letter = at[i];
        if (letter >= 0x80) {
            if (letter < 0xC2 || letter > 0xC5 || ++i == spelling.length || (at[i] & 0xC0) != 0x80)
                return false;
            letter = (letter & 0x1F) << 6 | (at[i] & 0x3F);
        }
        int byte = byte_of_letter(letter);
        if (byte < 0) return false;
        bytes[count++] = (char)byte;
    }
    *length = count;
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
    size_t start = vocab->starts[vocab->count], length = spelling.length;
    if (spelling.length > HR_MAX_TOKEN_BYTES || start > MAX_VOCAB_BYTES)
        return hr_fail(err, HR_ERROR_UNSUPPORTED,
                       "token %u is past the limit of %d bytes a token or %s in all", vocab->count,
                       HR_MAX_TOKEN_BYTES, hr_size(MAX_VOCAB_BYTES).text);
    if (!hr_grow(&vocab->bytes, &vocab->byte_capacity, start + spelling.length + 1, 1, err))
        return false;
    int byte = vocab->of_characters && flags & HR_TOKEN_PLAIN ? fallback_byte(spelling) : -1;
    if (byte >= 0) {
        vocab->byte_token[byte] = (hr_token)vocab->count;
        vocab->bytes[start] = (char)byte;
        length = 1;
        flags = 0;
    } else if (!(flags & HR_TOKEN_PLAIN) ||
               !unspell(vocab, spelling, vocab->bytes + start, &length)) {
        if (spelling.length) memcpy(vocab->bytes + start, spelling.bytes, spelling.length);
        flags = flags & HR_TOKEN_ADDED ? added_flags(spelling, flags) : 0;
    }
    vocab->flags[vocab->count++] = (uint8_t)flags;
    vocab->starts[vocab->count] = (uint32_t)(start + length);
    return true;
}

/* ---- The two hash tables ------------------------------------------------------------------- */

static uint32_t *slot_at(const hr_slots *table, uint64_t hash) {
    return &table->slots[hash & table->mask];
}

static uint32_t slot_value(uint64_t hash, uint32_t index) {
    return (uint32_t)(hash >> 56) << INDEX_BITS | (index + 1);
}

static int32_t index_in(uint32_t slot) { /* -1 if it is empty */
    return (int32_t)(slot & INDEX_MASK) - 1;
}

static bool may_hold(uint32_t slot, uint64_t hash) {
    return slot >> INDEX_BITS == hash >> 56;
}

static uint64_t hash_bytes(const hr_vocab *vocab, hr_span bytes) {
    return XXH3_64bits_withSeed(bytes.bytes, bytes.length, vocab->seed);
}

static uint64_t hash_pair(const hr_vocab *vocab, hr_token left, hr_token right) {
    uint64_t pair = (uint64_t)left << 32 | (uint32_t)right;
    return XXH3_64bits_withSeed(&pair, sizeof pair, vocab->seed);
}

/* The slot that holds the key, or the empty one where it belongs. */
static uint32_t *bytes_slot(const hr_vocab *vocab, hr_span bytes, uint64_t hash) {
    for (uint64_t i = hash;; i++) {
        uint32_t *slot = slot_at(&vocab->by_bytes, i);
        if (!*slot) return slot;
        if (may_hold(*slot, hash) && hr_span_equal(hr_vocab_bytes(vocab, index_in(*slot)), bytes))
            return slot;
    }
}

static uint32_t *pair_slot(const hr_vocab *vocab, hr_token left, hr_token right, uint64_t hash) {
    for (uint64_t i = hash;; i++) {
        uint32_t *slot = slot_at(&vocab->by_pair, i);
        if (!*slot) return slot;
        const hr_merge *merge = &vocab->merges[index_in(*slot)];
        if (may_hold(*slot, hash) && merge->left == left && merge->right == right) return slot;
    }
}

hr_token hr_vocab_find(const hr_vocab *vocab, hr_span bytes) {
    return index_in(*bytes_slot(vocab, bytes, hash_bytes(vocab, bytes)));
}

const hr_merge *hr_vocab_merge(const hr_vocab *vocab, hr_token left, hr_token right) {
    uint32_t slot = *pair_slot(vocab, left, right, hash_pair(vocab, left, right));
    return slot ? &vocab->merges[index_in(slot)] : NULL;
}

/* ---- Filling them -------------------------------------------------------------------------- */

static void index_tokens(hr_vocab *vocab, unsigned kind) {
    for (hr_token id = 0; hr_vocab_has(vocab, id); id++) {
        if (!(vocab->flags[id] & kind)) continue;
        if (hr_vocab_has(vocab, id + BATCH))
            __builtin_prefetch(
                slot_at(&vocab->by_bytes, hash_bytes(vocab, hr_vocab_bytes(vocab, id + BATCH))));
        hr_span bytes = hr_vocab_bytes(vocab, id);
        uint64_t hash = hash_bytes(vocab, bytes);
        uint32_t *slot = bytes_slot(vocab, bytes, hash);
        if (!*slot) *slot = slot_value(hash, (uint32_t)id);
    }
}

/* Merging serves untrusted text, so it must never arrive at a control token or a marker. */
static bool is_guarded(const hr_vocab *vocab, hr_token token) {
    return vocab->flags[token] & (HR_TOKEN_CONTROL | HR_TOKEN_MARKER);
}

static void index_merges(hr_vocab *vocab) {
    for (uint32_t rank = 0; rank < vocab->merge_count; rank++) {
        const hr_merge *merge = &vocab->merges[rank];
        if (rank + BATCH < vocab->merge_count)
            __builtin_prefetch(
                slot_at(&vocab->by_pair, hash_pair(vocab, merge[BATCH].left, merge[BATCH].right)));
        uint64_t hash = hash_pair(vocab, merge->left, merge->right);
        if (!is_guarded(vocab, merge->result))
            *pair_slot(vocab, merge->left, merge->right, hash) = slot_value(hash, rank);
    }
}

/* A merge on its way from text to ids. */
typedef struct pending {
    hr_merge_text text;
    hr_span keys[3]; /* the bytes of left, right and result; all empty if the text is malformed */
    uint64_t hashes[3];
} pending;

/* Writes up to HR_MAX_TOKEN_BYTES at `bytes`, and returns the end of what it keeps there. */
static char *prepare(const hr_vocab *vocab, pending *merge, char *bytes) {
    hr_merge_text text = merge->text;
    size_t middle = 0, right = 0;
    if (text.left.length + text.right.length > HR_MAX_TOKEN_BYTES ||
        !unspell(vocab, text.left, bytes, &middle) ||
        !unspell(vocab, text.right, bytes + middle, &right))
        middle = right = 0;
    merge->keys[0] = (hr_span){bytes, middle};
    merge->keys[1] = (hr_span){bytes + middle, right};
    merge->keys[2] = (hr_span){bytes, middle + right};
    for (size_t i = 0; i < 3; i++) {
        merge->hashes[i] = hash_bytes(vocab, merge->keys[i]);
        __builtin_prefetch(slot_at(&vocab->by_bytes, merge->hashes[i]));
    }
    return bytes + middle + right;
}

static bool resolve(const hr_vocab *vocab, const pending *merge, hr_merge *out, hr_error *err) {
    hr_token ids[3];
    for (size_t i = 0; i < 3; i++) {
        ids[i] = index_in(*bytes_slot(vocab, merge->keys[i], merge->hashes[i]));
        if (ids[i] == HR_NO_TOKEN || !merge->keys[i].length)
            return hr_fail(err, HR_ERROR_FORMAT,
                           "the merge \"%.*s %.*s\" needs a token that the vocabulary lacks; "
                           "download the model again",
                           HR_SHOWN(merge->text.left), HR_SHOWN(merge->text.right));
    }
    *out = (hr_merge){ids[0], ids[1], ids[2]};
    return true;
}

static bool read_merges(hr_vocab *vocab, hr_next_merge_fn *next, void *user, hr_error *err) {
    char bytes[2 * HR_MAX_TOKEN_BYTES];
    pending batch[BATCH];
    for (size_t done = 0, count; done < vocab->merge_count; done += count) {
        size_t most = HR_MIN(BATCH, vocab->merge_count - done);
        char *end = bytes;
        for (count = 0; count < most && end <= bytes + HR_MAX_TOKEN_BYTES; count++) {
            batch[count].text = next(user);
            end = prepare(vocab, &batch[count], end);
        }
        for (size_t i = 0; i < count; i++)
            if (!resolve(vocab, &batch[i], &vocab->merges[done + i], err)) return false;
    }
    return true;
}

bool hr_vocab_finish(hr_vocab *vocab, hr_next_merge_fn *next, void *user, hr_error *err) {
    index_tokens(vocab, HR_TOKEN_PLAIN);
    index_tokens(vocab, HR_TOKEN_ADDED);
    for (int value = 0; !vocab->of_characters && value < 256; value++) {
        char byte = (char)value;
        hr_token token = hr_vocab_find(vocab, (hr_span){&byte, 1});
        vocab->byte_token[value] = token < 0 || is_guarded(vocab, token) ? HR_NO_TOKEN : token;
    }
    if (!read_merges(vocab, next, user, err)) return false;
    index_merges(vocab);
    return true;
}

hr_token hr_vocab_character(const hr_vocab *vocab, hr_span character) {
    hr_token token =
        hr_vocab_find(vocab, hr_span_is(character, HR_SPACE_MARK) ? hr_span_of(" ") : character);
    return token < 0 || is_guarded(vocab, token) ? HR_NO_TOKEN : token;
}

hr_merge_text hr_merge_of_line(hr_span line) {
    const char *space = memchr(line.bytes, ' ', line.length);
    size_t middle = space ? (size_t)(space - line.bytes) : line.length;
    return (hr_merge_text){hr_span_cut(line, 0, middle),
                           hr_span_cut(line, middle + (space != NULL), line.length)};
}
