#include "text/split.h"

#include <stdlib.h>
#include <xxhash.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

/* PCRE2's \s also takes U+180E; that of Oniguruma, which the patterns are written for, does not. */
#define SPACES "\\t-\\r\\x{85}\\p{Z}"

enum {
    MAX_PATTERN_BYTES = 1 << 16,
    FREE_EFFORT = 1 << 12,     /* backtracking steps that any search may take */
    EFFORT_PER_BYTE = 1 << 10, /* what the searches that need more may take together */
};

typedef struct splitting {
    const hr_splitter *splitter;
    hr_piece_fn *receive;
    void *user;
    hr_error *err;
    pcre2_match_data *match;
    pcre2_match_context *limits;
    uint64_t effort_left;
} splitting;

static const char *spaces_for(char escape, bool in_class) {
    if (escape == 's') return in_class ? SPACES : "[" SPACES "]";
    return escape == 'S' && !in_class ? "[^" SPACES "]" : NULL;
}

/* Spells out \s and \S. `out` has sizeof SPACES bytes for each of the pattern's. */
static hr_span spell_out_spaces(hr_span pattern, char *out) {
    char *end = out;
    bool in_class = false;
    for (size_t i = 0; i < pattern.length; i++) {
        char c = pattern.bytes[i];
        if (c == '\\' && i + 1 < pattern.length) {
            char escape[] = {c, pattern.bytes[++i]};
            const char *spaces = spaces_for(escape[1], in_class);
            end = spaces ? stpcpy(end, spaces) : mempcpy(end, escape, sizeof escape);
            continue;
        }
        if (c == '[' || c == ']') in_class = c == '[';
        *end++ = c;
    }
    return (hr_span){out, (size_t)(end - out)};
}

static bool fail_pattern(int code, hr_error *err) {
    if (code == PCRE2_ERROR_NOMEMORY || code == PCRE2_ERROR_HEAP_FAILED)
        return hr_fail(err, HR_ERROR_MEMORY, "out of memory in the pre-tokenizer");
    PCRE2_UCHAR cause[128];
    pcre2_get_error_message(code, cause, sizeof cause);
    return hr_fail(err, HR_ERROR_UNSUPPORTED, "the pre-tokenizer's pattern cannot be used: %s",
                   (const char *)cause);
}

bool hr_splitter_add(hr_splitter *splitter, hr_span pattern, unsigned flags, hr_error *err) {
    if (splitter->count == HR_MAX_SPLITS || pattern.length > MAX_PATTERN_BYTES)
        return hr_fail(err, HR_ERROR_UNSUPPORTED,
                       "the pre-tokenizer is past the limit of %d patterns of %d bytes",
                       HR_MAX_SPLITS, MAX_PATTERN_BYTES);
    char *spelled = hr_alloc(pattern.length, sizeof SPACES, err);
    if (!spelled) return false;
    uint64_t hash = XXH3_64bits(pattern.bytes, pattern.length);
    uint32_t options = PCRE2_UTF | PCRE2_LITERAL;
    if (!(flags & HR_SPLIT_LITERAL)) {
        pattern = spell_out_spaces(pattern, spelled);
        options = PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C;
    }
    int failure;
    size_t offset;
    pcre2_code *code =
        pcre2_compile((PCRE2_SPTR)pattern.bytes, pattern.length, options, &failure, &offset, NULL);
    free(spelled);
    if (!code) return fail_pattern(failure, err);
    pcre2_jit_compile(code, PCRE2_JIT_COMPLETE); /* where this fails, PCRE2 interprets */
    splitter->steps[splitter->count++] = (struct hr_split_step){code, flags, hash};
    return true;
}

bool hr_splitter_is(const hr_splitter *splitter, const char *const *patterns, size_t most) {
    size_t i = 0;
    for (; i < most && patterns[i]; i++)
        if (i == splitter->count || splitter->steps[i].flags ||
            splitter->steps[i].hash != XXH3_64bits(patterns[i], strlen(patterns[i])))
            return false;
    return i == splitter->count;
}

void hr_splitter_free(hr_splitter *splitter) {
    for (size_t i = 0; i < splitter->count; i++)
        pcre2_code_free(splitter->steps[i].code);
}

/* A long run of spaces backtracks over its length, a hostile pattern without end. So a search
 * starts with a small limit, and pays for each larger one out of the text's allowance. */
static int search(splitting *s, const pcre2_code *code, hr_span text, size_t from) {
    for (uint64_t effort = FREE_EFFORT;; effort *= 8) {
        pcre2_set_match_limit(s->limits, (uint32_t)HR_MIN(effort, UINT32_MAX));
        int result = pcre2_match(code, (PCRE2_SPTR)text.bytes, text.length, from,
                                 PCRE2_NO_UTF_CHECK, s->match, s->limits);
        if (result != PCRE2_ERROR_MATCHLIMIT || effort > s->effort_left) return result;
        s->effort_left -= effort;
    }
}

static bool split_from_step(splitting *s, size_t index, hr_span text) {
    if (!text.length) return true;
    if (index == s->splitter->count) return s->receive(s->user, text);
    const struct hr_split_step *step = &s->splitter->steps[index];
    bool gaps = !(step->flags & HR_SPLIT_DROP_GAPS);
    bool matches = !(step->flags & HR_SPLIT_DROP_MATCHES);
    size_t done = 0;
    for (size_t from = 0; from < text.length;) {
        int result = search(s, step->code, text, from);
        if (result == PCRE2_ERROR_NOMATCH) break;
        if (result < 0) return fail_pattern(result, s->err);
        const size_t *found = pcre2_get_ovector_pointer(s->match);
        size_t start = found[0], end = found[1];
        if (gaps && !split_from_step(s, index + 1, hr_span_cut(text, done, start))) return false;
        if (matches && !split_from_step(s, index + 1, hr_span_cut(text, start, end))) return false;
        from = done = end;
        if (start == end && from < text.length) hr_utf8_next(text, &from);
    }
    return !gaps || split_from_step(s, index + 1, hr_span_cut(text, done, text.length));
}

bool hr_split(const hr_splitter *splitter, hr_span text, hr_piece_fn *receive, void *user,
              hr_error *err) {
    splitting s = {splitter,
                   receive,
                   user,
                   err,
                   .match = pcre2_match_data_create(1, NULL),
                   .limits = pcre2_match_context_create(NULL),
                   .effort_left = (uint64_t)text.length * EFFORT_PER_BYTE};
    bool ok = s.match && s.limits ? split_from_step(&s, 0, text)
                                  : fail_pattern(PCRE2_ERROR_NOMEMORY, err);
    pcre2_match_data_free(s.match);
    pcre2_match_context_free(s.limits);
    return ok;
}
