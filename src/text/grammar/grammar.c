/* The whole mask is made at each step, so the sampler sees exactly the model's distribution over
 * the allowed tokens. Two things make that cheap. Outside strings, a token's first two bytes rule
 * out nearly every group of the lexicon. Inside them, each tame token is allowed if it is short
 * enough, and only the few wild ones are run: once, while the paths stay the same. */
#include "text/grammar/grammar.h"

#include <math.h>
#include <stdlib.h>

#include "text/grammar/matcher.h"

enum { BLOCK = 16, MARKERS = 5 };

struct hr_grammar {
    const hr_vocab *vocab;
    const hr_lexicon *lexicon;
    hr_token markers[MARKERS]; /* the reply takes these as marks, so they are never text */
    hr_program program;
    hr_pc start;
    hr_matcher matcher;
    hr_paths now; /* at the start of the matcher's array */

    bool known;        /* the rest is true of `now` */
    uint8_t room;      /* tame tokens of up to so many characters are allowed */
    hr_token *allowed; /* and these */
    size_t allowed_count, allowed_capacity;
};

static bool is_marker(const hr_grammar *grammar, hr_token token) {
    for (size_t i = 0; i < MARKERS; i++)
        if (grammar->markers[i] == token) return true;
    return false;
}

static bool may_end(const hr_grammar *grammar) {
    for (uint32_t i = 0; i < grammar->now.end; i++)
        if (grammar->matcher.paths[i].pc == HR_DONE) return true;
    return false;
}

static hr_paths after(hr_grammar *grammar, hr_token token) {
    const hr_vocab *vocab = grammar->vocab;
    if (!hr_vocab_has(vocab, token)) return (hr_paths){0};
    if (vocab->flags[token] & HR_TOKEN_STOP) return may_end(grammar) ? grammar->now : (hr_paths){0};
    if (is_marker(grammar, token))
        return hr_match_step(&grammar->matcher, grammar->now, HR_FIRST_MARKER + token);
    if (!hr_is_spoken(vocab, token)) return (hr_paths){0};
    return hr_match_bytes(&grammar->matcher, grammar->now, hr_vocab_bytes(vocab, token));
}

static bool has_memory(const hr_grammar *grammar, hr_error *err) {
    return !grammar->matcher.failed ||
           hr_fail(err, HR_ERROR_MEMORY, "out of memory to follow the schema; make it simpler");
}

bool hr_grammar_take(hr_grammar *grammar, hr_token token, hr_error *err) {
    hr_paths next = after(grammar, token);
    if (!has_memory(grammar, err)) return false;
    if (!hr_paths_any(next))
        return hr_fail(err, HR_ERROR_ARGUMENT, "token %d does not fit the reply's form", token);
    hr_path *paths = grammar->matcher.paths;
    uint32_t count = next.end - next.start;
    grammar->known &=
        count == grammar->now.end && !memcmp(paths, paths + next.start, count * sizeof *paths);
    memmove(paths, paths + next.start, count * sizeof *paths);
    grammar->now = (hr_paths){0, count, next.frames};
    return true;
}

/* ---- The mask ------------------------------------------------------------------------------ */

static void allow(hr_grammar *grammar, hr_token token) {
    if (grammar->allowed_count < grammar->allowed_capacity ||
        hr_grow(&grammar->allowed, &grammar->allowed_capacity, grammar->allowed_count + 1,
                sizeof token, NULL))
        grammar->allowed[grammar->allowed_count++] = token;
    else
        grammar->matcher.failed = true;
}

/* `paths` follow the first `known` bytes of each of the tokens. */
static void try_tokens(hr_grammar *grammar, hr_paths paths, size_t known, const hr_token *tokens,
                       size_t count) {
    for (size_t i = 0; i < count && hr_paths_any(paths); i++) {
        hr_span text = hr_vocab_bytes(grammar->vocab, tokens[i]);
        text = hr_span_cut(text, known, text.length);
        if (hr_paths_any(hr_match_bytes(&grammar->matcher, paths, text)) &&
            !is_marker(grammar, tokens[i]))
            allow(grammar, tokens[i]);
    }
}

static void try_groups(hr_grammar *grammar, hr_paths paths) {
    const hr_lexicon *lexicon = grammar->lexicon;
    for (int first = 0; first < 256; first++) {
        const uint32_t *starts = &lexicon->starts[(size_t)first * HR_GROUPS_A_BYTE];
        hr_paths one = hr_match_step(&grammar->matcher, paths, first);
        for (int group = 0; group < HR_GROUPS_A_BYTE && hr_paths_any(one); group++) {
            size_t count = starts[group + 1] - starts[group];
            if (!count) continue;
            hr_paths two = group ? hr_match_step(&grammar->matcher, one, group - 1) : one;
            try_tokens(grammar, two, group ? 2 : 1, &lexicon->grouped[starts[group]], count);
        }
    }
}

static void find_allowed(hr_grammar *grammar) {
    const hr_lexicon *lexicon = grammar->lexicon;
    grammar->allowed_count = grammar->room = 0;
    hr_paths in_text = hr_match_select(&grammar->matcher, grammar->now, true);
    for (uint32_t i = in_text.start; i < in_text.end; i++) {
        const hr_path *path = &grammar->matcher.paths[i];
        uint32_t room = grammar->program.ops[path->pc].most - path->count;
        grammar->room = HR_MAX(grammar->room, HR_MIN(room, UINT8_MAX));
    }
    try_tokens(grammar, in_text, 0, lexicon->wild, lexicon->wild_count);
    try_groups(grammar, hr_match_select(&grammar->matcher, grammar->now, false));
    for (size_t i = 0; i < MARKERS; i++)
        if (hr_paths_any(after(grammar, grammar->markers[i]))) allow(grammar, grammar->markers[i]);
    for (size_t i = 0; i < lexicon->stop_count && may_end(grammar); i++)
        allow(grammar, lexicon->stops[i]);
    grammar->known = true;
}

/* Loops of a fixed length, which compilers turn into vector code even at -O2. */
static void filter_block(const uint8_t *restrict tame, uint8_t room, const float *restrict logits,
                         float *restrict filtered) {
    for (size_t i = 0; i < BLOCK; i++) {
        float logit = logits[i];
        filtered[i] = (uint8_t)(tame[i] - 1) < room ? logit : -INFINITY;
    }
}

static void filter_tame(const hr_grammar *grammar, const float *logits, float *filtered,
                        size_t count) {
    const uint8_t *tame = grammar->lexicon->tame;
    size_t at = 0, known = grammar->room ? HR_MIN(count, grammar->vocab->count) : 0;
    for (; at + BLOCK <= known; at += BLOCK)
        filter_block(tame + at, grammar->room, logits + at, filtered + at);
    for (; at < known; at++)
        filtered[at] = tame[at] && tame[at] <= grammar->room ? logits[at] : -INFINITY;
    hr_forbid(filtered + at, count - at);
}

void hr_forbid(float *logits, size_t count) {
    for (; count >= BLOCK; logits += BLOCK, count -= BLOCK)
        for (size_t i = 0; i < BLOCK; i++)
            logits[i] = -INFINITY;
    while (count)
        logits[--count] = -INFINITY;
}

bool hr_grammar_filter(hr_grammar *grammar, const float *logits, float *filtered, size_t count,
                       hr_error *err) {
    if (!grammar->known) find_allowed(grammar);
    if (!has_memory(grammar, err)) return false;
    if (!grammar->room && !grammar->allowed_count)
        return hr_fail(err, HR_ERROR_UNSUPPORTED, "the model has no token that fits the schema");
    filter_tame(grammar, logits, filtered, count);
    for (size_t i = 0; i < grammar->allowed_count; i++) {
        size_t token = (size_t)grammar->allowed[i];
        if (token < count) filtered[token] = logits[token];
    }
    return true;
}

/* ---- Life ---------------------------------------------------------------------------------- */

void hr_grammar_restart(hr_grammar *grammar) {
    grammar->now = hr_match_start(&grammar->matcher, grammar->start);
    grammar->known = false;
}

hr_grammar *hr_grammar_create(const hr_tokenizer *tokenizer, const hr_dialect *dialect,
                              const hr_form *form, hr_error *err) {
    hr_grammar *grammar = hr_alloc(1, sizeof *grammar, err);
    if (!grammar) return NULL;
    *grammar = (hr_grammar){.vocab = &tokenizer->vocab,
                            .lexicon = &tokenizer->lexicon,
                            .markers = {dialect->open_reasoning, dialect->close_reasoning,
                                        dialect->open_call, dialect->close_call, dialect->quote},
                            .matcher = {.program = &grammar->program}};
    hr_program_init(&grammar->program);
    grammar->start = hr_compile_form(&grammar->program, dialect, form);
    if (hr_program_failed(&grammar->program)) {
        if (err) *err = grammar->program.error;
        hr_grammar_destroy(grammar);
        return NULL;
    }
    hr_grammar_restart(grammar);
    return grammar;
}

void hr_grammar_destroy(hr_grammar *grammar) {
    if (!grammar) return;
    hr_program_free(&grammar->program);
    hr_matcher_free(&grammar->matcher);
    free(grammar->allowed);
    free(grammar);
}
