#include "fields.h"

#include <ctype.h>
#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    MAX_DEPTH = 64,
    FREE_VALUES = 4096,
    BYTES_PER_CONTAINER = 16, /* an empty object takes 3 bytes of text and 200 of memory */
};

static void note(hr_refusal *refusal, hr_refusal what, const char *format, va_list args) {
    if (refusal->status) return;
    *refusal = what;
    vsnprintf(refusal->message, sizeof refusal->message, format, args);
}

bool hr_refuse(hr_refusal *refusal, const char *field, const char *format, ...) {
    va_list args;
    va_start(args, format);
    note(refusal, (hr_refusal){.status = 400, .field = field}, format, args);
    va_end(args);
    return false;
}

bool hr_refuse_as(hr_refusal *refusal, int status, const char *code, const char *format, ...) {
    va_list args;
    va_start(args, format);
    note(refusal, (hr_refusal){.status = status, .code = code}, format, args);
    va_end(args);
    return false;
}

/* A template's error names the model's file, and gives advice for the command line. */
bool hr_refuse_error(hr_refusal *refusal, const char *field, const hr_error *err) {
    const char *start = err->message, *end = start + strlen(start);
    if (err->status == HR_ERROR_TEMPLATE) {
        const char *cause = strstr(start, ": the "), *advice = strstr(start, "use --raw");
        if (cause) start = cause + 2;
        while (advice && advice > start && *advice != ';')
            advice--;
        if (advice > start) end = advice;
    }
    return hr_refuse(refusal, field, "%.*s", (int)(end - start), start);
}

const char *hr_refusal_type(const hr_refusal *refusal) {
    switch (refusal->status) {
    case 401: return "authentication_error";
    case 403: return "permission_error";
    case 404: return "not_found_error";
    case 413: return "request_too_large";
    case 429: return "rate_limit_error";
    case 500: return "api_error";
    case 503: return "overloaded_error";
    default: return "invalid_request_error";
    }
}

/* ---- Parsing ------------------------------------------------------------------------------- */

/* 'h' for the escape of a high surrogate, 'l' for a low one's, or else 0. */
static int surrogate_at(const char *at, const char *end) {
    if (end - at < 6 || at[0] != '\\' || at[1] != 'u' || tolower((unsigned char)at[2]) != 'd')
        return 0;
    int digit = tolower((unsigned char)at[3]);
    if (!isxdigit(digit) || digit < '8') return 0;
    return digit < 'c' ? 'h' : 'l';
}

/* JavaScript clients cut strings between the halves of a pair. Returns the closing quote. */
static char *mend_string(char *at, const char *end) {
    for (at++; at < end && *at != '"'; at++) {
        int half = surrogate_at(at, end);
        if (half == 'h' && surrogate_at(at + 6, end) == 'l')
            at += 6;
        else if (half)
            memcpy(at + 2, (char[]){'f', 'f', 'f', 'd'}, 4);
        if (*at == '\\' && at + 1 < end) at++;
    }
    return at;
}

/* Schemas bound their integers with 2^64 - 1, which jansson refuses. Returns the last byte. */
static char *mend_number(char *at, const char *end) {
    char *start = at;
    bool whole = true;
    for (; at < end && (isalnum((unsigned char)*at) || *at == '.' || *at == '+' || *at == '-');
         at++)
        whole = whole && isdigit((unsigned char)*at);
    static const char largest[] = "9223372036854775807";
    size_t digits = (size_t)(at - start), most = strlen(largest);
    if (whole && (digits > most || (digits == most && memcmp(start, largest, most) > 0)))
        memcpy(at - 2, (char[]){'e', '2'}, 2);
    return at - 1;
}

static bool survey(char *text, size_t length, hr_refusal *refusal) {
    size_t containers = 0;
    long depth = 0;
    for (char *at = text, *end = text + length; at < end; at++) {
        if (*at == '"') {
            at = mend_string(at, end);
            if (at == end) break;
        } else if (isdigit((unsigned char)*at)) {
            at = mend_number(at, end);
        } else if (*at == '{' || *at == '[') {
            if (++depth > MAX_DEPTH)
                return hr_refuse(refusal, NULL, "the JSON nests deeper than %d levels", MAX_DEPTH);
            containers++;
        } else if (*at == '}' || *at == ']') {
            depth--;
        }
    }
    return containers <= FREE_VALUES + length / BYTES_PER_CONTAINER ||
           hr_refuse(refusal, NULL, "the JSON has too many objects and arrays for its length");
}

json_t *hr_parse_object(char *text, size_t length, hr_refusal *refusal) {
    size_t mark = length >= 3 && !memcmp(text, "\xef\xbb\xbf", 3) ? 3 : 0;
    if (length && !survey(text, length, refusal)) return NULL;
    json_error_t failure;
    json_t *value = json_loadb(length ? text + mark : "", length - mark,
                               JSON_ALLOW_NUL | JSON_DECODE_ANY, &failure);
    if (json_is_object(value)) return value;
    if (value)
        hr_refuse(refusal, NULL, "the body must be a JSON object");
    else
        hr_refuse(refusal, NULL, "the body is not JSON: %s, at byte %d", failure.text,
                  failure.position);
    json_decref(value);
    return NULL;
}

/* ---- Fields -------------------------------------------------------------------------------- */

json_t *hr_field(const json_t *object, const char *name) {
    json_t *value = json_object_get(object, name);
    return json_is_null(value) ? NULL : value;
}

json_t *hr_field_of(const json_t *object, const char *name, json_type type, hr_refusal *refusal) {
    static const char *const names[] = {
        [JSON_OBJECT] = "an object", [JSON_ARRAY] = "an array", [JSON_STRING] = "a string"};
    json_t *value = hr_field(object, name);
    if (!value || json_typeof(value) == type) return value;
    hr_refuse(refusal, name, "%s must be %s", name, names[type]);
    return NULL;
}

json_t *hr_field_required(const json_t *object, const char *name, json_type type,
                          hr_refusal *refusal) {
    if (!hr_field(object, name)) hr_refuse(refusal, name, "%s is missing", name);
    return hr_field_of(object, name, type, refusal);
}

const char *hr_field_text(const json_t *object, const char *name, const char *absent,
                          hr_refusal *refusal) {
    const json_t *value = hr_field_of(object, name, JSON_STRING, refusal);
    return value ? json_string_value(value) : absent;
}

bool hr_field_flag(const json_t *object, const char *name, bool absent, hr_refusal *refusal) {
    const json_t *value = hr_field(object, name);
    if (json_is_boolean(value)) return json_is_true(value);
    if (value) hr_refuse(refusal, name, "%s must be true or false", name);
    return absent;
}

double hr_field_real(const json_t *object, const char *name, double least, double most,
                     double absent, hr_refusal *refusal) {
    const json_t *value = hr_field(object, name);
    double number = json_number_value(value);
    if (json_is_number(value) && number >= least && number <= most) return number;
    if (value) hr_refuse(refusal, name, "%s must be a number from %g to %g", name, least, most);
    return absent;
}

int64_t hr_field_integer(const json_t *object, const char *name, int64_t least, int64_t most,
                         int64_t absent, hr_refusal *refusal) {
    const json_t *value = hr_field(object, name);
    if (!value) return absent;
    double real = json_real_value(value);
    bool whole = json_is_real(value) && real == floor(real) && fabs(real) < 0x1p63;
    int64_t number = whole ? (int64_t)real : json_integer_value(value);
    if ((whole || json_is_integer(value)) && number >= least && number <= most) return number;
    if (most == INT64_MAX && least > INT64_MIN)
        hr_refuse(refusal, name, "%s must be a whole number, at least %" PRId64, name, least);
    else
        hr_refuse(refusal, name, "%s must be a whole number from %" PRId64 " to %" PRId64, name,
                  least, most);
    return absent;
}

bool hr_field_is(const json_t *object, const char *name, const char *text) {
    const json_t *value = json_object_get(object, name);
    return json_is_string(value) && json_string_length(value) == strlen(text) &&
           !strcmp(json_string_value(value), text);
}

/* ---- Writing ------------------------------------------------------------------------------- */

json_t *hr_json_text(const char *bytes, size_t length) {
    json_t *string = json_stringn(length ? bytes : "", length);
    if (string) return string;
    char *clean = hr_cli_alloc(length, 3);
    size_t filled = 0;
    for (size_t at = 0; at < length;) {
        int size = hr_cli_character(bytes + at, length - at);
        memcpy(clean + filled, size > 0 ? bytes + at : "\xef\xbf\xbd", size > 0 ? (size_t)size : 3);
        filled += size > 0 ? (size_t)size : 3;
        at += size ? (size_t)abs(size) : length - at;
    }
    string = json_stringn(clean, filled);
    free(clean);
    return string;
}

json_t *hr_json_string(const char *text) {
    return hr_json_text(text, strlen(text));
}

json_t *hr_json_with(json_t *object, json_t *more) {
    json_object_update(object, more);
    json_decref(more);
    return object;
}
