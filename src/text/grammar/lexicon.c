#include "text/grammar/lexicon.h"

#include <stdlib.h>

#include "text/reply/buffer.h"

static size_t group_of(hr_span text) {
    const uint8_t *bytes = (const uint8_t *)text.bytes;
    return (size_t)bytes[0] * HR_GROUPS_A_BYTE + (text.length > 1 ? bytes[1] + 1 : 0);
}

static uint8_t tame_characters(hr_span text) {
    size_t characters = 0;
    int state = 0;
    for (size_t i = 0; i < text.length; i++) {
        uint8_t byte = (uint8_t)text.bytes[i];
        state = hr_utf8_step(state, byte);
        if (state < 0 || byte < ' ' || byte == '"' || byte == '\\' || byte == '>') return 0;
        characters += !state;
    }
    return state || characters > UINT8_MAX ? 0 : (uint8_t)characters;
}

/* A counting sort. Each start begins as its group's end and walks down. */
bool hr_lexicon_init(hr_lexicon *lexicon, const hr_vocab *vocab, hr_error *err) {
    *lexicon = (hr_lexicon){.tame = hr_alloc(vocab->count, sizeof *lexicon->tame, err),
                            .grouped = hr_alloc(vocab->count, sizeof *lexicon->grouped, err),
                            .starts = hr_alloc(HR_GROUPS + 1, sizeof *lexicon->starts, err)};
    if (!lexicon->tame || !lexicon->grouped || !lexicon->starts) return false;
    size_t wild = 0, stops = 0;
    for (hr_token token = 0; hr_vocab_has(vocab, token); token++) {
        stops += (vocab->flags[token] & HR_TOKEN_STOP) != 0;
        if (!hr_is_spoken(vocab, token)) continue;
        lexicon->starts[group_of(hr_vocab_bytes(vocab, token))]++;
        lexicon->tame[token] = tame_characters(hr_vocab_bytes(vocab, token));
        wild += !lexicon->tame[token];
    }
    for (size_t group = 0; group < HR_GROUPS; group++)
        lexicon->starts[group + 1] += lexicon->starts[group];

    lexicon->wild = hr_alloc(wild, sizeof *lexicon->wild, err);
    lexicon->stops = hr_alloc(stops, sizeof *lexicon->stops, err);
    if (!lexicon->wild || !lexicon->stops) return false;
    for (hr_token token = 0; hr_vocab_has(vocab, token); token++) {
        if (vocab->flags[token] & HR_TOKEN_STOP) lexicon->stops[lexicon->stop_count++] = token;
        if (!hr_is_spoken(vocab, token)) continue;
        lexicon->grouped[--lexicon->starts[group_of(hr_vocab_bytes(vocab, token))]] = token;
        if (!lexicon->tame[token]) lexicon->wild[lexicon->wild_count++] = token;
    }
    return true;
}

void hr_lexicon_free(hr_lexicon *lexicon) {
    free(lexicon->tame);
    free(lexicon->grouped);
    free(lexicon->starts);
    free(lexicon->wild);
    free(lexicon->stops);
}
