#include "text/unicode.h"

#include <stdlib.h>
#include <utf8proc.h>

enum {
    LONGEST_DECOMPOSITION = 4,
    COMBINING_CLASSES = 256,
    HANGUL_TRAILING_BASE = 0x11A7,
    NFC_OPTIONS = UTF8PROC_STABLE | UTF8PROC_COMPOSE,
};

int hr_span_compare(hr_span a, hr_span b) {
    size_t common = HR_MIN(a.length, b.length);
    int order = common ? memcmp(a.bytes, b.bytes, common) : 0;
    return order ? order : (a.length > b.length) - (a.length < b.length);
}

/* Returns the character's length, or a negative number. */
static ptrdiff_t decode(hr_span text, size_t at, int32_t *character) {
    const uint8_t *bytes = (const uint8_t *)text.bytes + at;
    *character = *bytes;
    return *bytes < 0x80 ? 1 : utf8proc_iterate(bytes, (ptrdiff_t)(text.length - at), character);
}

bool hr_utf8_check(hr_span text, hr_error *err) {
    for (size_t at = 0; at < text.length;) {
        int32_t character;
        ptrdiff_t length = decode(text, at, &character);
        if (length < 0)
            return hr_fail(err, HR_ERROR_ARGUMENT,
                           "the text is not valid UTF-8 at byte %zu (0x%02x); convert it to UTF-8",
                           at, (uint8_t)text.bytes[at]);
        at += (size_t)length;
    }
    return true;
}

int32_t hr_utf8_next(hr_span text, size_t *at) {
    int32_t character;
    ptrdiff_t length = decode(text, *at, &character);
    *at += length < 0 ? 1 : (size_t)length;
    return character;
}

int32_t hr_utf8_previous(hr_span text, size_t *at) {
    do
        --*at;
    while (*at && (text.bytes[*at] & 0xC0) == 0x80);
    size_t start = *at;
    return hr_utf8_next(text, &start);
}

bool hr_is_space(int32_t character) {
    if (character < 0x80) return character == ' ' || (character >= '\t' && character <= '\r');
    utf8proc_category_t category = utf8proc_category(character);
    return character == 0x85 ||
           (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

static int combining_class(int32_t character) {
    return utf8proc_get_property(character)->combining_class;
}

/* A stable counting sort: utf8proc's own ordering is quadratic in a run of marks. */
static void sort_marks(int32_t *marks, size_t count, int32_t *spare) {
    size_t starts[COMBINING_CLASSES + 1] = {0};
    for (size_t i = 0; i < count; i++)
        starts[combining_class(marks[i]) + 1]++;
    for (size_t i = 1; i < COMBINING_CLASSES; i++)
        starts[i] += starts[i - 1];
    for (size_t i = 0; i < count; i++)
        spare[starts[combining_class(marks[i])]++] = marks[i];
    memcpy(marks, spare, count * sizeof *marks);
}

static bool order_marks(hr_nfc_buffer *buffer, size_t count, hr_error *err) {
    for (size_t start = 0, end = 0; start < count; start = ++end) {
        while (end < count && combining_class(buffer->points[end]))
            end++;
        if (end - start < 2) continue;
        if (!hr_grow(&buffer->points, &buffer->point_capacity, count + end - start,
                     sizeof *buffer->points, err))
            return false;
        sort_marks(buffer->points + start, end - start, buffer->points + count);
    }
    return true;
}

static bool append(hr_nfc_buffer *buffer, const void *bytes, size_t length, hr_error *err) {
    if (!hr_grow(&buffer->bytes, &buffer->byte_capacity, buffer->length + length, 1, err))
        return false;
    memcpy(buffer->bytes + buffer->length, bytes, length);
    buffer->length += length;
    return true;
}

/* Normalises from *at to the next character that cannot join what precedes it. U+11A7 is one,
 * although utf8proc 2.8 lets a Hangul syllable swallow it. */
static bool normalise_run(hr_span text, size_t *at, hr_nfc_buffer *buffer, hr_error *err) {
    size_t count = 0;
    for (size_t next = *at; next < text.length; *at = next) {
        int32_t character = hr_utf8_next(text, &next);
        if (count && (character < 0x80 || character == HANGUL_TRAILING_BASE)) break;
        if (!hr_grow(&buffer->points, &buffer->point_capacity, count + LONGEST_DECOMPOSITION + 1,
                     sizeof *buffer->points, err))
            return false;
        count += (size_t)utf8proc_decompose_char(character, buffer->points + count,
                                                 LONGEST_DECOMPOSITION, (int)NFC_OPTIONS, NULL);
    }
    if (!order_marks(buffer, count, err)) return false;
    ptrdiff_t length = utf8proc_reencode(buffer->points, (ptrdiff_t)count, (int)NFC_OPTIONS);
    return append(buffer, buffer->points, (size_t)length, err);
}

bool hr_nfc(hr_span *text, hr_nfc_buffer *buffer, hr_error *err) {
    buffer->length = 0;
    for (size_t at = 0; at < text->length;) {
        size_t end = at;
        while (end < text->length && (uint8_t)text->bytes[end] < 0x80)
            end++;
        if (end - at == text->length) return true;
        if (end - at > 1) { /* the last ASCII character may take an accent */
            if (!append(buffer, text->bytes + at, end - 1 - at, err)) return false;
            at = end - 1;
        }
        if (!normalise_run(*text, &at, buffer, err)) return false;
    }
    if (buffer->length) *text = (hr_span){buffer->bytes, buffer->length};
    return true;
}

void hr_nfc_free(hr_nfc_buffer *buffer) {
    free(buffer->bytes);
    free(buffer->points);
}
