#include "text/jinja/lexer.h"

#include <errno.h>
#include <locale.h>
#include <stdlib.h>
#include <utf8proc.h>

#define MAX_SOURCE_BYTES HR_MIB
#define DIGITS "0123456789"
#define NAME_LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_" DIGITS

typedef struct lexer {
    hr_vm *vm;
    hr_text source; /* trusted, and terminated so that looking ahead needs no bounds */
    size_t at;
    hr_lexeme **tail;
} lexer;

static const char *here(const lexer *l) {
    return l->source.span.bytes + l->at;
}

static hr_text rest(const lexer *l) {
    return hr_text_cut(l->source, l->at, l->source.span.length);
}

static bool sees(const lexer *l, const char *string) {
    return !strncmp(here(l), string, strlen(string));
}

static bool is_among(char c, const char *set) {
    return c && strchr(set, c);
}

static hr_text advance(lexer *l, size_t length) {
    for (size_t i = 0; i < length; i++)
        l->vm->line += here(l)[i] == '\n';
    l->at += length;
    return hr_text_cut(l->source, l->at - length, l->at);
}

static void skip_space(lexer *l) {
    hr_text text = rest(l);
    advance(l, text.span.length - hr_text_strip(l->vm, text, NULL, HR_LEFT).span.length);
}

static hr_lexeme *emit(lexer *l, hr_lexeme_kind kind, hr_span spelling) {
    hr_lexeme *lexeme = hr_vm_alloc(l->vm, 1, sizeof *lexeme);
    *lexeme = (hr_lexeme){kind, l->vm->line, spelling, .next = lexeme};
    *l->tail = lexeme;
    l->tail = &lexeme->next;
    return lexeme;
}

hr_value hr_lex_number(hr_vm *vm, hr_span text) {
    char copy[64] = "", *end;
    hr_vm_spend(vm, 16);
    if (!text.length || text.length >= sizeof copy) return hr_value_of(HR_UNDEFINED);
    memcpy(copy, text.bytes, text.length);
    if (strspn(copy, DIGITS "+-.eE") != text.length) return hr_value_of(HR_UNDEFINED);
    errno = 0;
    hr_value number = hr_integer(strtoll(copy, &end, 10));
    if (*end) {
        locale_t plain = newlocale(LC_ALL_MASK, "C", NULL);
        if (!plain) hr_vm_fail(vm, "there is no memory to read a number");
        errno = 0;
        number = hr_real(strtod_l(copy, &end, plain));
        freelocale(plain);
    }
    return *end || errno ? hr_value_of(HR_UNDEFINED) : number;
}

static void lex_number(lexer *l) {
    const char *start = here(l), *end = start + strspn(start, DIGITS);
    bool is_index = start[-1] == '.'; /* as in rows.0.1 */
    if (!is_index && *end == '.' && is_among(end[1], DIGITS)) end += 1 + strspn(end + 1, DIGITS);
    if (is_among(*end, "eE")) {
        const char *power = end + 1 + is_among(end[1], "+-");
        if (is_among(*power, DIGITS)) end = power + strspn(power, DIGITS);
    }
    hr_lexeme *lexeme = emit(l, HR_LEX_LITERAL, advance(l, (size_t)(end - start)).span);
    lexeme->value = hr_lex_number(l->vm, lexeme->spelling);
    if (!hr_is_number(lexeme->value)) hr_vm_fail(l->vm, "a number is out of range");
}

/* The digits of an escape: exactly `most` hexadecimal ones, or up to that many octal ones. */
static int32_t lex_code(lexer *l, int base, size_t most) {
    char digits[9] = "";
    size_t count = 0;
    for (; count < most; count++) {
        if (!is_among(here(l)[count], base == 8 ? "01234567" : DIGITS "abcdefABCDEF")) break;
        digits[count] = here(l)[count];
    }
    int64_t code = strtoll(digits, NULL, base);
    if ((base == 16 && count < most) || code > 0x10FFFF || !utf8proc_codepoint_valid((int32_t)code))
        hr_vm_fail(l->vm, "a string has a bad escape");
    advance(l, count);
    return (int32_t)code;
}

/* What follows a backslash, by Python's rules: an unknown escape keeps its backslash. */
static hr_text lex_escape(lexer *l) {
    static const char letters[] = "nrtabfv\\'\"", meanings[] = "\n\r\t\a\b\f\v\\'\"";
    char c = *here(l);
    int32_t character = '\\';
    if (is_among(c, "01234567")) {
        character = lex_code(l, 8, 3);
    } else if (c == 'x') {
        advance(l, 1);
        character = lex_code(l, 16, 2);
    } else if (c == 'u' || c == 'U') {
        advance(l, 1);
        character = lex_code(l, 16, c == 'u' ? 4 : 8);
    } else if (is_among(c, letters)) {
        advance(l, 1);
        character = (uint8_t)meanings[strchr(letters, c) - letters];
    } else if (c == '\n') {
        return hr_text_cut(advance(l, 1), 0, 0);
    }
    uint8_t *bytes = hr_vm_alloc(l->vm, 4, 1);
    return hr_text_trusted(l->vm, (hr_span){(char *)bytes, utf8proc_encode_char(character, bytes)});
}

static void lex_string(lexer *l) {
    hr_lexeme *lexeme = emit(l, HR_LEX_LITERAL, advance(l, 1).span);
    const char stops[] = {*lexeme->spelling.bytes, '\\', '\0'};
    hr_text text = {0};
    for (;;) {
        hr_text_append(l->vm, &text, advance(l, strcspn(here(l), stops)));
        if (!*here(l)) {
            l->vm->line = lexeme->line;
            hr_vm_fail(l->vm, "a string is not closed");
        }
        if (*advance(l, 1).span.bytes != '\\') break;
        hr_text_append(l->vm, &text, lex_escape(l));
    }
    lexeme->value = hr_string(text);
}

static size_t symbol_length(lexer *l) {
    if (sees(l, "//") || (is_among(*here(l), "=!<>") && here(l)[1] == '=')) return 2;
    if (!is_among(*here(l), "+-*/%~()[]{}<>=.:|,"))
        hr_vm_fail(l->vm, *here(l) ? "a tag holds a stray character" : "a tag is not closed");
    return 1;
}

/* After a tag, "-" drops all white space, and trim_blocks one newline unless "+" keeps it. */
static void trim_after(lexer *l, char sign, bool is_block) {
    if (sign == '-')
        skip_space(l);
    else if (is_block && sign != '+' && *here(l) == '\n')
        advance(l, 1);
}

static bool lex_close(lexer *l, bool is_block) {
    const char *close = is_block ? "%}" : "}}";
    char sign = *here(l);
    bool has_sign = sign == '-' || (sign == '+' && is_block);
    if (strncmp(here(l) + has_sign, close, 2) != 0) return false;
    emit(l, HR_LEX_SYMBOL, hr_span_of(close));
    advance(l, has_sign + 2U);
    trim_after(l, sign, is_block);
    return true;
}

static void lex_tag(lexer *l, bool is_block) {
    emit(l, HR_LEX_SYMBOL, hr_span_of(is_block ? "{%" : "{{"));
    int braces = 0; /* inside a dictionary, "}}" closes no tag */
    for (skip_space(l); braces > 0 || !lex_close(l, is_block); skip_space(l)) {
        char c = *here(l);
        braces += (c == '{') - (c == '}');
        if (is_among(c, DIGITS))
            lex_number(l);
        else if (is_among(c, NAME_LETTERS))
            emit(l, HR_LEX_NAME, advance(l, strspn(here(l), NAME_LETTERS)).span);
        else if (is_among(c, "'\""))
            lex_string(l);
        else
            emit(l, HR_LEX_SYMBOL, advance(l, symbol_length(l)).span);
    }
}

static void skip_comment(lexer *l) {
    const char *start = here(l), *end = strstr(start, "#}");
    if (!end) hr_vm_fail(l->vm, "a comment is not closed");
    advance(l, (size_t)(end - start) + 2);
    trim_after(l, end > start ? end[-1] : *end, true);
}

/* lstrip_blocks: drops the white space between the start of a line and a block tag. */
static hr_text drop_indentation(lexer *l, hr_text data) {
    size_t length = data.span.length, start = l->at - length;
    const char *newline = memrchr(data.span.bytes, '\n', length);
    if (!newline && start && l->source.span.bytes[start - 1] != '\n') return data;
    size_t line = newline ? (size_t)(newline - data.span.bytes) + 1 : 0;
    bool blank = !hr_text_strip(l->vm, hr_text_cut(data, line, length), NULL, HR_LEFT).span.length;
    return blank ? hr_text_cut(data, 0, line) : data;
}

/* Reads up to the next tag and through it. */
static void lex_data_and_tag(lexer *l) {
    const char *tag = strchrnul(here(l), '{');
    while (*tag && !is_among(tag[1], "{%#"))
        tag = strchrnul(tag + 1, '{');
    hr_text data = advance(l, (size_t)(tag - here(l)));
    if (*tag && tag[2] == '-')
        data = hr_text_strip(l->vm, data, NULL, HR_RIGHT);
    else if (*tag && tag[2] != '+' && tag[1] != '{')
        data = drop_indentation(l, data);
    if (data.span.length) emit(l, HR_LEX_DATA, data.span)->value = hr_string(data);
    if (!*tag) return;
    advance(l, 2U + is_among(tag[2], "+-"));
    if (tag[1] == '#')
        skip_comment(l);
    else
        lex_tag(l, tag[1] == '%');
}

/* As Jinja does, makes every line end in LF and drops the last one. */
static hr_text clean_source(hr_vm *vm, hr_span source) {
    if (source.length > MAX_SOURCE_BYTES)
        hr_vm_fail(vm, "it is longer than %s", hr_size(MAX_SOURCE_BYTES).text);
    if (!hr_utf8_check(source, NULL) || memchr(source.bytes, '\0', source.length))
        hr_vm_fail(vm, "it is not UTF-8 text");
    char *bytes = hr_vm_alloc(vm, source.length + 1, 1), previous = '\0';
    size_t length = 0;
    for (size_t i = 0; i < source.length; previous = source.bytes[i++]) {
        char c = source.bytes[i];
        if (c != '\n' || previous != '\r') bytes[length++] = (char)(c == '\r' ? '\n' : c);
    }
    if (length && bytes[length - 1] == '\n') bytes[--length] = '\0';
    return hr_text_trusted(vm, (hr_span){bytes, length});
}

const hr_lexeme *hr_lex(hr_vm *vm, hr_span source) {
    hr_lexeme *first;
    lexer l = {vm, clean_source(vm, source), .tail = &first};
    while (*here(&l))
        lex_data_and_tag(&l);
    emit(&l, HR_LEX_END, hr_span_of("the end"));
    return first;
}
