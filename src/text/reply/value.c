#include "text/reply/value.h"

#include <ctype.h>
#include <stdio.h>

int hr_scan_peek(hr_scan *scan) {
    if (scan->at < scan->input.length) return (uint8_t)scan->input.bytes[scan->at];
    scan->starved = true;
    return -1;
}

int hr_scan_peek_past_blanks(hr_scan *scan) {
    while (hr_is_blank(hr_scan_peek(scan)))
        scan->at++;
    return hr_scan_peek(scan);
}

bool hr_scan_word(hr_scan *scan, const char *word) {
    hr_scan_peek_past_blanks(scan);
    size_t start = scan->at;
    for (; *word && hr_scan_peek(scan) == (uint8_t)*word; word++)
        scan->at++;
    if (*word) scan->at = start;
    return !*word;
}

bool hr_scan_until(hr_scan *scan, const char *ends, hr_span *text) {
    int byte = hr_scan_peek_past_blanks(scan);
    size_t start = scan->at, end = start;
    for (; byte > 0 && byte < HR_MARK_QUOTE && !strchr(ends, byte); byte = hr_scan_peek(scan)) {
        scan->at++;
        if (!hr_is_blank(byte)) end = scan->at;
    }
    *text = hr_span_cut(scan->input, start, end);
    return byte > 0 && text->length;
}

/* ---- Strings ------------------------------------------------------------------------------- */

static void write_byte(const hr_scan *scan, int byte) {
    static const char special[] = "\"\\\n\r\t", letters[] = "\"\\nrt";
    char escape[8];
    const char *found = byte && byte <= '\\' ? strchr(special, byte) : NULL;
    if (found) {
        hr_buffer_add(scan->out, (hr_span){(char[]){'\\', letters[found - special]}, 2});
    } else if (byte < ' ') {
        snprintf(escape, sizeof escape, "\\u%04x", (uint8_t)byte);
        hr_buffer_add(scan->out, hr_span_of(escape));
    } else if (byte < HR_MARK_QUOTE) {
        hr_buffer_put(scan->out, byte);
    } else if (byte != HR_MARK_END) {
        hr_scan_write_text(scan, byte == HR_MARK_CLOSE ? scan->close : hr_span_of("<|\"|>"));
    }
}

void hr_scan_write_text(const hr_scan *scan, hr_span text) {
    for (size_t i = 0; i < text.length; i++)
        write_byte(scan, (uint8_t)text.bytes[i]);
}

void hr_scan_write_string(const hr_scan *scan, hr_span text) {
    hr_buffer_put(scan->out, '"');
    hr_scan_write_text(scan, text);
    hr_buffer_put(scan->out, '"');
}

/* Steps over \uXXXX and returns the number; else returns -1. */
static int code_unit(hr_scan *scan) {
    size_t start = scan->at;
    int unit = 0;
    for (int i = 0; i < 6; i++, scan->at++) {
        int byte = hr_scan_peek(scan);
        if (i < 2 ? byte != "\\u"[i] : byte > 'f' || !isxdigit(byte)) {
            scan->at = start;
            return -1;
        }
        if (i >= 2) unit = unit * 16 + (byte <= '9' ? byte - '0' : (byte | 0x20) - 'a' + 10);
    }
    return unit;
}

/* Half a surrogate pair is replaced; a backslash that begins no escape stands for itself. */
static bool escape(hr_scan *scan) {
    size_t start = scan->at;
    int unit = code_unit(scan);
    if (unit >= 0) {
        bool whole =
            unit >> 11 != 0xD800 >> 11 || (unit < 0xDC00 && (code_unit(scan) & ~0x3FF) == 0xDC00);
        if (scan->starved) return false;
        if (!whole) scan->at = start + 6;
        hr_buffer_add(scan->out, whole ? hr_span_cut(scan->input, start, scan->at)
                                       : hr_span_of(HR_REPLACEMENT));
        return true;
    }
    if (scan->starved) return false;
    scan->at++;
    int letter = hr_scan_peek(scan);
    bool known = letter > 0 && strchr("\"\\/bfnrt", letter);
    if (letter != '\'') hr_buffer_put(scan->out, '\\');
    hr_buffer_put(scan->out, known || letter == '\'' ? letter : '\\');
    scan->at += known || letter == '\'';
    return true;
}

static bool is_quote(int byte) {
    return byte == '"' || byte == '\'' || byte == HR_MARK_QUOTE;
}

static bool string(hr_scan *scan) {
    int quote = hr_scan_peek(scan);
    scan->at++;
    hr_buffer_put(scan->out, '"');
    for (int byte; (byte = hr_scan_peek(scan)) != quote;) {
        if (byte < 0) return false;
        if (byte == '\\' && quote != HR_MARK_QUOTE) {
            if (!escape(scan)) return false;
        } else {
            write_byte(scan, byte);
            scan->at++;
        }
    }
    scan->at++;
    hr_buffer_put(scan->out, '"');
    return true;
}

/* ---- Other values -------------------------------------------------------------------------- */

static bool skip_digits(hr_span word, size_t *at) {
    size_t start = *at;
    while (*at < word.length && word.bytes[*at] >= '0' && word.bytes[*at] <= '9')
        ++*at;
    return *at > start;
}

static bool skip_one(hr_span word, size_t *at, const char *choices) {
    bool found = *at < word.length && strchr(choices, word.bytes[*at]);
    *at += found;
    return found;
}

static bool is_number(hr_span word) {
    size_t at = 0;
    skip_one(word, &at, "-");
    if (!skip_one(word, &at, "0") && !skip_digits(word, &at)) return false;
    if (skip_one(word, &at, ".") && !skip_digits(word, &at)) return false;
    if (skip_one(word, &at, "eE")) {
        skip_one(word, &at, "+-");
        if (!skip_digits(word, &at)) return false;
    }
    return at == word.length;
}

static bool scalar(hr_scan *scan, bool bare) {
    static const char *const constants[][2] = {
        {"true", "True"}, {"false", "False"}, {"null", "None"}};
    hr_span word;
    if (!hr_scan_until(scan, ",]}<", &word)) return false;
    bool known = is_number(word);
    for (size_t i = 0; i < HR_COUNT(constants) && !known; i++) {
        known = hr_span_is(word, constants[i][0]) || hr_span_is(word, constants[i][1]);
        if (known) word = hr_span_of(constants[i][0]);
    }
    if (known)
        hr_buffer_add(scan->out, word);
    else if (bare)
        hr_scan_write_string(scan, word);
    return known || bare;
}

static bool key(hr_scan *scan) {
    hr_span word;
    if (is_quote(hr_scan_peek(scan))) {
        if (!string(scan)) return false;
    } else {
        if (!hr_scan_until(scan, ":,{}[]", &word)) return false;
        hr_scan_write_string(scan, word);
    }
    hr_buffer_put(scan->out, ':');
    return hr_scan_word(scan, ":");
}

static bool value(hr_scan *scan, bool bare, int depth) {
    int open = hr_scan_peek_past_blanks(scan);
    if (is_quote(open)) return string(scan);
    if (open != '{' && open != '[') return scalar(scan, bare);
    if (depth == HR_MAX_VALUE_DEPTH) return false;
    const char *close = open == '{' ? "}" : "]";
    scan->at++;
    hr_buffer_put(scan->out, open);
    for (bool first = true; !hr_scan_word(scan, close); first = false) {
        if (!first && !hr_scan_word(scan, ",")) return false;
        if (!first && hr_scan_word(scan, close)) break;
        if (scan->starved) return false;
        if (!first) hr_buffer_put(scan->out, ',');
        if ((open == '{' && !key(scan)) || !value(scan, bare, depth + 1)) return false;
    }
    hr_buffer_put(scan->out, *close);
    return true;
}

bool hr_scan_value(hr_scan *scan, bool bare) {
    return value(scan, bare, 0);
}
