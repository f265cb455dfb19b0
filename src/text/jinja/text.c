#include "text/jinja/text.h"

#include <stdarg.h>
#include <stdio.h>
#include <utf8proc.h>

/* The first `used` bytes never change, so the one string that ends there may grow in place. */
typedef struct hr_text_block {
    size_t used, capacity;
    char bytes[]; /* `capacity` bytes, then as many flags */
} block;

hr_text hr_text_trusted(hr_vm *vm, hr_span span) {
    return (hr_text){span, .trusted = memset(hr_vm_alloc(vm, span.length, 1), 1, span.length)};
}

static void copy_into(block *to, hr_text text) {
    if (!text.span.length) return;
    memcpy(to->bytes + to->used, text.span.bytes, text.span.length);
    if (text.trusted) memcpy(to->bytes + to->capacity + to->used, text.trusted, text.span.length);
    to->used += text.span.length;
}

static void append_copy(hr_vm *vm, hr_text *text, hr_text more) {
    block *b = text->block;
    size_t length = text->span.length + more.span.length;
    if (!b || text->span.bytes + text->span.length != b->bytes + b->used ||
        more.span.length > b->capacity - b->used) {
        size_t capacity = length + length / 2 + 16;
        b = hr_vm_alloc(vm, sizeof(block) + 2 * capacity, 1);
        b->capacity = capacity;
        copy_into(b, *text);
        *text = (hr_text){{b->bytes, 0}, (uint8_t *)b->bytes + capacity, b};
    }
    copy_into(b, more);
    text->span.length = length;
}

void hr_text_append(hr_vm *vm, hr_text *text, hr_text more) {
    if (!text->span.length)
        *text = more;
    else if (more.span.length)
        append_copy(vm, text, more);
}

void hr_text_put(hr_vm *vm, hr_text *text, const char *string) {
    append_copy(vm, text, hr_text_untrusted(hr_span_of(string)));
}

void hr_text_printf(hr_vm *vm, hr_text *text, const char *format, ...) {
    char string[64];
    va_list args;
    va_start(args, format);
    vsnprintf(string, sizeof string, format, args);
    va_end(args);
    hr_text_put(vm, text, string);
}

hr_text hr_text_cut(hr_text text, size_t start, size_t end) {
    if (start >= end) return hr_text_untrusted(hr_span_of(""));
    text.span = hr_span_cut(text.span, start, end);
    if (text.trusted) text.trusted += start;
    return text;
}

size_t hr_text_find(hr_vm *vm, hr_text text, size_t from, hr_text needle) {
    size_t left = text.span.length - from, length = needle.span.length;
    if (!length) return from;
    if (length > left) return HR_NOT_FOUND;
    const char *start = text.span.bytes + from;
    const char *found = memmem(start, left, needle.span.bytes, length);
    hr_vm_scan(vm, found ? (size_t)(found - start) + length : left);
    return found ? (size_t)(found - text.span.bytes) : HR_NOT_FOUND;
}

static bool begins_character(char byte) {
    return (byte & 0xC0) != 0x80;
}

size_t hr_text_characters(hr_vm *vm, hr_text text) {
    hr_vm_scan(vm, text.span.length);
    size_t count = 0;
    for (size_t at = 0; at < text.span.length; at++)
        count += begins_character(text.span.bytes[at]);
    return count;
}

size_t hr_text_offset(hr_vm *vm, hr_text text, size_t characters) {
    size_t at = 0;
    for (; at < text.span.length; at++)
        if (begins_character(text.span.bytes[at]) && !characters--) break;
    hr_vm_scan(vm, at);
    return at;
}

bool hr_text_is_space(int32_t character) {
    return hr_is_space(character) || (character >= 0x1C && character <= 0x1F);
}

static bool is_stripped(hr_vm *vm, hr_text character, const hr_text *set) {
    size_t at = 0;
    hr_vm_spend(vm, 1);
    return set ? hr_text_find(vm, *set, 0, character) != HR_NOT_FOUND
               : hr_text_is_space(hr_utf8_next(character.span, &at));
}

hr_text hr_text_strip(hr_vm *vm, hr_text text, const hr_text *set, unsigned sides) {
    size_t start = 0, end = text.span.length;
    for (size_t at = start; sides & HR_LEFT && start < end; start = at) {
        hr_utf8_next(text.span, &at);
        if (!is_stripped(vm, hr_text_cut(text, start, at), set)) break;
    }
    for (size_t at = end; sides & HR_RIGHT && start < end; end = at) {
        hr_utf8_previous(text.span, &at);
        if (!is_stripped(vm, hr_text_cut(text, at, end), set)) break;
    }
    return hr_text_cut(text, start, end);
}

hr_text hr_text_replace(hr_vm *vm, hr_text text, hr_text old, hr_text replacement, int64_t limit) {
    if (!old.span.length) hr_vm_fail(vm, "replacing the empty string is not supported");
    hr_text result = {0};
    size_t done = 0;
    for (int64_t count = 0; count != limit; count++) {
        size_t found = hr_text_find(vm, text, done, old);
        if (found == HR_NOT_FOUND) break;
        hr_text_append(vm, &result, hr_text_cut(text, done, found));
        hr_text_append(vm, &result, replacement);
        done = found + old.span.length;
    }
    hr_text_append(vm, &result, hr_text_cut(text, done, text.span.length));
    return result;
}

hr_text hr_text_recase(hr_vm *vm, hr_text text, hr_case style) {
    static const uint8_t trusted[4] = {1, 1, 1, 1};
    hr_vm_spend(vm, text.span.length);
    hr_text result = {0};
    bool upper = style != HR_LOWER;
    for (size_t at = 0; at < text.span.length;) {
        hr_text letter = {.trusted = text.trusted && text.trusted[at] ? trusted : NULL};
        int32_t character = hr_utf8_next(text.span, &at);
        int32_t big = utf8proc_toupper(character), small = utf8proc_tolower(character);
        uint8_t bytes[4];
        letter.span = (hr_span){(char *)bytes, utf8proc_encode_char(upper ? big : small, bytes)};
        append_copy(vm, &result, letter);
        upper = style == HR_UPPER || (style == HR_TITLE && big == small);
    }
    return result;
}
