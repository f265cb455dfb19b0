/* Spans of text, and UTF-8: checking, stepping, white space and normalisation. */
#ifndef HR_TEXT_UNICODE_H
#define HR_TEXT_UNICODE_H

#include <string.h>

#include "format/source.h"

static inline hr_span hr_span_of(const char *string) {
    return (hr_span){string, strlen(string)};
}

static inline hr_span hr_span_cut(hr_span span, size_t start, size_t end) {
    return (hr_span){span.bytes + start, end - start};
}

static inline bool hr_span_equal(hr_span a, hr_span b) {
    return a.length == b.length && (!a.length || !memcmp(a.bytes, b.bytes, a.length));
}

static inline bool hr_span_is(hr_span span, const char *string) {
    return hr_span_equal(span, hr_span_of(string));
}

/* Empty for anything but a string. */
static inline hr_span hr_json_span(const json_t *json) {
    return json_is_string(json) ? (hr_span){json_string_value(json), json_string_length(json)}
                                : hr_span_of("");
}

/* Byte order, which for UTF-8 is the order of code points. */
int hr_span_compare(hr_span a, hr_span b);

/* The arguments of "%.*s" for a name that may be of any length. */
#define HR_SHOWN(span) (int)HR_MIN((span).length, 80), (span).bytes

/* Fails with HR_ERROR_ARGUMENT and the offset of the first bad byte. */
bool hr_utf8_check(hr_span text, hr_error *err);

/* These return the character after or before *at, and step over it. The text must be valid. */
int32_t hr_utf8_next(hr_span text, size_t *at);
int32_t hr_utf8_previous(hr_span text, size_t *at);

/* Unicode's White_Space property. */
bool hr_is_space(int32_t character);

/* The result of hr_nfc and its scratch. Start from zero; it can be used again. */
typedef struct hr_nfc_buffer {
    char *bytes;
    int32_t *points;
    size_t length, byte_capacity, point_capacity;
} hr_nfc_buffer;

/* Replaces *text by its Normalization Form C, which lies in the buffer. */
bool hr_nfc(hr_span *text, hr_nfc_buffer *buffer, hr_error *err);
void hr_nfc_free(hr_nfc_buffer *buffer);

#endif
