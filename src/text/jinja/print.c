#include "text/jinja/print.h"

#include <ctype.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <utf8proc.h>

/* Python's repr and JSON have the same shape, so one printer writes both. */
typedef struct printer {
    hr_vm *vm;
    hr_text out;
    bool json;
    hr_json_style style;
    unsigned level;
} printer;

static void put(printer *p, const char *string) {
    hr_text_put(p->vm, &p->out, string);
}

/* The fewest digits that read back as the same positive number. Returns the power of ten of the
 * first. Taking only the digits keeps the locale's decimal point out. */
static int shortest_digits(double real, char *digits) {
    char text[40];
    for (int precision = 0; precision < 17; precision++) {
        snprintf(text, sizeof text, "%.*e", precision, real);
        if (strtod(text, NULL) == real) break;
    }
    const char *at = text;
    for (; *at != 'e'; at++)
        if (isdigit((unsigned char)*at)) *digits++ = *at;
    *digits = '\0';
    return (int)strtol(at + 1, NULL, 10);
}

static void print_real(printer *p, double real) {
    static const char zeros[] = "0000000000000000";
    if (!isfinite(real)) hr_vm_fail(p->vm, "a float is out of range");
    hr_vm_spend(p->vm, 256);
    char digits[24] = "";
    int exponent = shortest_digits(fabs(real), digits), count = (int)strlen(digits);
    int whole = exponent + 1;
    if (signbit(real)) put(p, "-");
    if (exponent < -4 || exponent >= 16)
        hr_text_printf(p->vm, &p->out, "%c%s%se%+03d", digits[0], count > 1 ? "." : "", digits + 1,
                       exponent);
    else if (whole <= 0)
        hr_text_printf(p->vm, &p->out, "0.%.*s%s", -whole, zeros, digits);
    else if (whole >= count)
        hr_text_printf(p->vm, &p->out, "%s%.*s.0", digits, whole - count, zeros);
    else
        hr_text_printf(p->vm, &p->out, "%.*s.%s", whole, digits, digits + whole);
}

static bool needs_escape(const printer *p, int32_t character, char quote) {
    if (character < ' ' || character == quote || character == '\\') return true;
    if (character < 0x7F) return false;
    if (p->json) return p->style.ensure_ascii;
    utf8proc_category_t category = utf8proc_category(character);
    return category == UTF8PROC_CATEGORY_CN || category >= UTF8PROC_CATEGORY_ZS;
}

static void print_escape(printer *p, uint32_t character) {
    const char *plain = p->json ? "\n\r\t\\\"\b\f" : "\n\r\t\\'";
    const char *letters = p->json ? "nrt\\\"bf" : "nrt\\'";
    const char *known = character && character < 0x80 ? strchr(plain, (int)character) : NULL;
    if (known)
        hr_text_printf(p->vm, &p->out, "\\%c", letters[known - plain]);
    else if (character > 0xFFFF && p->json)
        hr_text_printf(p->vm, &p->out, "\\u%04x\\u%04x", 0xD7C0 + (character >> 10),
                       0xDC00 + (character & 0x3FF));
    else if (character > 0xFFFF)
        hr_text_printf(p->vm, &p->out, "\\U%08x", character);
    else
        hr_text_printf(p->vm, &p->out, p->json || character > 0xFF ? "\\u%04x" : "\\x%02x",
                       character);
}

static bool contains(hr_span text, char byte) {
    return text.length && memchr(text.bytes, byte, text.length);
}

static void print_quoted(printer *p, hr_text text) {
    hr_span span = text.span;
    const char *quote = p->json || (contains(span, '\'') && !contains(span, '"')) ? "\"" : "'";
    put(p, quote);
    size_t done = 0;
    for (size_t at = 0, next = 0; at < span.length; at = next) {
        int32_t character = hr_utf8_next(span, &next);
        if (!needs_escape(p, character, *quote)) continue;
        hr_text_append(p->vm, &p->out, hr_text_cut(text, done, at));
        print_escape(p, (uint32_t)character);
        done = next;
    }
    hr_text_append(p->vm, &p->out, hr_text_cut(text, done, span.length));
    put(p, quote);
}

static void new_line(printer *p) {
    if (!p->style.indented) return;
    put(p, "\n");
    hr_vm_scan(p->vm, p->level);
    for (unsigned i = 0; i < p->level; i++)
        hr_text_append(p->vm, &p->out, p->style.indent);
}

static void print_value(printer *p, hr_value value);

static void print_pair(printer *p, hr_value pair) {
    hr_value key = hr_sequence_at(pair, 0);
    bool quoted = p->json && key.kind != HR_STRING;
    if (quoted) put(p, "\"");
    print_value(p, key);
    if (quoted) put(p, "\"");
    hr_text_append(p->vm, &p->out, p->style.colon);
    print_value(p, hr_sequence_at(pair, 1));
}

static void print_items(printer *p, const char *open, hr_value items, const char *close,
                        void (*print_item)(printer *, hr_value)) {
    hr_vm_enter(p->vm);
    put(p, open);
    p->level++;
    for (size_t i = 0; i < items.count; i++) {
        if (i) hr_text_append(p->vm, &p->out, p->style.comma);
        new_line(p);
        print_item(p, hr_sequence_at(items, i));
    }
    p->level--;
    if (items.count) new_line(p);
    put(p, close);
    hr_vm_leave(p->vm);
}

static void print_dict(printer *p, const hr_dict *dict) {
    hr_value pairs = hr_dict_view(p->vm, dict, HR_PAIRS);
    if (p->style.sort_keys) pairs = hr_list_sorted(p->vm, pairs, pairs, false);
    print_items(p, "{", pairs, "}", print_pair);
}

static void print_value(printer *p, hr_value value) {
    static const char *const booleans[2][2] = {{"False", "True"}, {"false", "true"}};
    if (value.kind == HR_TUPLE && p->json) value.kind = HR_LIST;
    switch (value.kind) {
    case HR_NONE: put(p, p->json ? "null" : "None"); break;
    case HR_BOOLEAN: put(p, booleans[p->json][value.integer]); break;
    case HR_INTEGER: hr_text_printf(p->vm, &p->out, "%" PRId64, value.integer); break;
    case HR_FLOAT: print_real(p, value.real); break;
    case HR_STRING: print_quoted(p, value.text); break;
    case HR_LIST: print_items(p, "[", value, "]", print_value); break;
    case HR_TUPLE: print_items(p, "(", value, value.count == 1 ? ",)" : ")", print_value); break;
    case HR_DICT: print_dict(p, value.dict); break;
    default: hr_value_reject(p->vm, value, "printable data");
    }
}

hr_text hr_print(hr_vm *vm, hr_value value) {
    if (value.kind == HR_STRING) return value.text;
    printer p = {vm, .style = {hr_text_untrusted(hr_span_of(", ")),
                               .colon = hr_text_untrusted(hr_span_of(": "))}};
    if (value.kind != HR_UNDEFINED) print_value(&p, value);
    return p.out;
}

hr_text hr_print_json(hr_vm *vm, hr_value value, const hr_json_style *style) {
    printer p = {vm, .json = true, .style = *style};
    print_value(&p, value);
    return p.out;
}
