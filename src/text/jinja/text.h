/* Immutable UTF-8 strings that remember, byte by byte, whether the template wrote them. */
#ifndef HR_JINJA_TEXT_H
#define HR_JINJA_TEXT_H

#include "text/jinja/vm.h"

/* Zero is the empty string. */
typedef struct hr_text {
    hr_span span;
    const uint8_t *trusted;      /* one flag a byte; NULL trusts none */
    struct hr_text_block *block; /* where the bytes lie, if more may be added behind them */
} hr_text;

#define HR_NOT_FOUND SIZE_MAX

/* These two keep pointing at the bytes that they are given. */
static inline hr_text hr_text_untrusted(hr_span span) {
    return (hr_text){.span = span};
}
hr_text hr_text_trusted(hr_vm *vm, hr_span span);

/* Changes *text alone, never a copy of it. A series of appends takes linear time and memory. */
void hr_text_append(hr_vm *vm, hr_text *text, hr_text more);

/* Appends a copy of bytes that the engine made, which are never trusted. */
void hr_text_put(hr_vm *vm, hr_text *text, const char *string);
void hr_text_printf(hr_vm *vm, hr_text *text, const char *format, ...) HR_PRINTF(3);

/* Offsets are in bytes. */
hr_text hr_text_cut(hr_text text, size_t start, size_t end);
size_t hr_text_find(hr_vm *vm, hr_text text, size_t from, hr_text needle);

/* Between bytes and characters. */
size_t hr_text_characters(hr_vm *vm, hr_text text);
size_t hr_text_offset(hr_vm *vm, hr_text text, size_t characters);

/* As Python's str.isspace. */
bool hr_text_is_space(int32_t character);

/* Strips the characters of a set, or white space if that is NULL. */
enum { HR_LEFT = 1, HR_RIGHT = 2 };
hr_text hr_text_strip(hr_vm *vm, hr_text text, const hr_text *set, unsigned sides);

/* A negative limit replaces all. */
hr_text hr_text_replace(hr_vm *vm, hr_text text, hr_text old, hr_text replacement, int64_t limit);

typedef enum hr_case { HR_LOWER, HR_UPPER, HR_CAPITALIZE, HR_TITLE } hr_case;
hr_text hr_text_recase(hr_vm *vm, hr_text text, hr_case style);

#endif
