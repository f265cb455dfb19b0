#include "format/json.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "format/file.h"

#define FLAGS (JSON_ALLOW_NUL | JSON_DECODE_ANY)
#define SPACE " \t\r\n"

/* jansson refuses NUL in a key, so a noncharacter takes its place while jansson reads. */
#define NUL_ESCAPE "\\u0000"
#define STAND_IN_ESCAPE "\\uFDD0"
#define STAND_IN "\xef\xb7\x90"

/* A tree is many times the size of its text. The largest tokenizers have 2 million values. */
enum { MAX_VALUES = 4 << 20, MAX_WALKED_VALUE = 4 << 20 };

/* ---- From Python's JSON to the standard's -------------------------------------------------- */

typedef struct rewrite {
    char *text; /* NULL while only measuring */
    size_t length;
    bool has_stand_ins;
} rewrite;

static void put(rewrite *out, const char *text, size_t length) {
    if (out->text) memcpy(out->text + out->length, text, length);
    out->length += length;
}

/* These two copy one token and return its length in the input. */
static size_t rewrite_string(const char *string, rewrite *out) {
    size_t length = 1, escape = strlen(NUL_ESCAPE);
    while (string[length] && string[length] != '"')
        length += string[length] == '\\' && string[length + 1] ? 2 : 1;
    length += string[length] == '"';
    bool is_key = string[length + strspn(string + length, SPACE)] == ':';
    for (size_t i = 0, step; i < length; i += step) {
        bool is_nul = is_key && strncmp(string + i, NUL_ESCAPE, escape) == 0;
        step = is_nul ? escape : HR_MIN(string[i] == '\\' ? 2U : 1U, length - i);
        put(out, is_nul ? STAND_IN_ESCAPE : string + i, step);
        out->has_stand_ins |= is_nul;
    }
    return length;
}

static bool overflows(const char *word, size_t length) {
    char *end;
    errno = 0;
    (void)strtoll(word, &end, 10);
    return errno == ERANGE && end == word + length;
}

static size_t rewrite_word(const char *word, rewrite *out) {
    static const char *const quoted[] = {"\"NaN\"", "\"Infinity\"", "\"-Infinity\""};
    size_t length = strcspn(word, SPACE "\"{}[],:");
    for (size_t i = 0; i < HR_COUNT(quoted); i++) {
        if (strlen(quoted[i]) != length + 2 || memcmp(word, quoted[i] + 1, length) != 0) continue;
        put(out, quoted[i], length + 2);
        return length;
    }
    put(out, word, HR_MAX(length, 1));
    if (length && overflows(word, length)) put(out, ".0", 2);
    return HR_MAX(length, 1);
}

static void rewrite_all(const char *text, size_t length, rewrite *out) {
    out->length = 0;
    for (size_t at = 0; at < length;)
        at += text[at] == '"' ? rewrite_string(text + at, out) : rewrite_word(text + at, out);
}

static bool set_with_nuls(json_t *object, const char *key, json_t *value) {
    char *real = hr_alloc(strlen(key), 1, NULL);
    if (!real) return false;
    size_t length = 0;
    while (*key) {
        bool is_nul = strncmp(key, STAND_IN, strlen(STAND_IN)) == 0;
        real[length++] = (char)(is_nul ? 0 : *key);
        key += is_nul ? strlen(STAND_IN) : 1;
    }
    bool ok = json_object_setn_nocheck(object, real, length, value) == 0;
    free(real);
    return ok;
}

/* False if memory runs out. jansson has bounded the depth. */
static bool restore_nuls(json_t *json) {
    for (size_t i = 0; i < json_array_size(json); i++)
        if (!restore_nuls(json_array_get(json, i))) return false;
    void *member = json_object_iter(json);
    for (size_t left = json_object_size(json); left; left--) { /* new keys go to the end */
        const char *key = json_object_iter_key(member);
        json_t *value = json_object_iter_value(member);
        member = json_object_iter_next(json, member);
        if (!restore_nuls(value)) return false;
        if (!strstr(key, STAND_IN)) continue;
        if (!set_with_nuls(json, key, value)) return false;
        json_object_del(json, key);
    }
    return true;
}

/* ---- Whole texts --------------------------------------------------------------------------- */

/* jansson gives no reason when an allocation fails. */
static bool lacked_memory(const json_error_t *why) {
    return !why->text[0] || json_error_code(why) == json_error_out_of_memory;
}

static void fail_memory(const char *path, hr_error *err) {
    hr_set_error(err, HR_ERROR_MEMORY, "out of memory reading %s; close other programs", path);
}

static json_t *parse_rewritten(const char *text, size_t length, const char *path, hr_error *err) {
    rewrite out = {0};
    rewrite_all(text, length, &out);
    out.text = hr_alloc(out.length, 1, err);
    if (!out.text) return NULL;
    rewrite_all(text, length, &out);
    json_error_t why;
    json_t *json = json_loadb(out.text, out.length, FLAGS, &why);
    free(out.text);
    if (json && (!out.has_stand_ins || restore_nuls(json))) return json;
    if (json || lacked_memory(&why))
        fail_memory(path, err);
    else
        hr_set_error(err, HR_ERROR_FORMAT,
                     "%s is not valid JSON at line %d: %s; mend it or download it again", path,
                     why.line, why.text);
    json_decref(json);
    return NULL;
}

json_t *hr_json_parse(const char *text, size_t length, const char *path, hr_error *err) {
    size_t values = 0;
    for (size_t i = 0; i < length; i++)
        values += text[i] == ',' || text[i] == '[' || text[i] == '{';
    if (values > MAX_VALUES) {
        hr_set_error(err, HR_ERROR_FORMAT, "%s holds more than %d values" HR_FETCH_AGAIN, path,
                     MAX_VALUES);
        return NULL;
    }
    json_t *json = json_loadb(text, length, FLAGS, NULL);
    return json ? json : parse_rewritten(text, length, path, err);
}

/* ---- Walks --------------------------------------------------------------------------------- */

static bool fail_walk(const hr_json_walk *walk, const char *why) {
    return hr_fail(walk->err, HR_ERROR_FORMAT, "%s is corrupt: bad JSON (%s)" HR_FETCH_AGAIN,
                   walk->path, why);
}

static bool accept(hr_json_walk *walk, char mark) {
    while (walk->at < walk->end && *walk->at && strchr(SPACE, *walk->at))
        walk->at++;
    bool found = walk->at < walk->end && *walk->at == mark;
    walk->at += found;
    return found;
}

json_t *hr_json_walk_value(hr_json_walk *walk) {
    json_error_t why;
    size_t window = HR_MIN((size_t)(walk->end - walk->at), MAX_WALKED_VALUE);
    json_t *value = json_loadb(walk->at, window, JSON_DECODE_ANY | JSON_DISABLE_EOF_CHECK, &why);
    if (value)
        walk->at += why.position;
    else if (lacked_memory(&why))
        fail_memory(walk->path, walk->err);
    else
        fail_walk(walk, why.text);
    return value;
}

bool hr_json_walk_object(hr_json_walk *walk, hr_json_member_fn *visit, void *user) {
    if (!accept(walk, '{')) return fail_walk(walk, "object expected");
    if (accept(walk, '}')) return true;
    do {
        json_t *key = hr_json_walk_value(walk);
        if (!key) return false;
        bool ok = json_is_string(key) && accept(walk, ':')
                      ? visit(user, json_string_value(key), walk)
                      : fail_walk(walk, "key and ':' expected");
        json_decref(key);
        if (!ok) return false;
    } while (accept(walk, ','));
    return accept(walk, '}') || fail_walk(walk, "'}' expected");
}
