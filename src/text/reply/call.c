#include "text/reply/call.h"

#include "text/reply/schema.h"

static void write_name(hr_scan *scan, hr_span name) {
    hr_buffer_put(scan->out, HR_OUT_CALL);
    hr_buffer_add(scan->out, name);
    hr_buffer_put(scan->out, HR_OUT_ARGUMENTS);
}

/* A model that ends its turn after a whole call may leave out the marker. */
static bool is_closed(hr_scan *scan) {
    return hr_scan_peek_past_blanks(scan) >= HR_MARK_CLOSE;
}

static bool arguments(hr_scan *scan) {
    return hr_scan_peek_past_blanks(scan) == '{' && hr_scan_value(scan, true);
}

/* ---- Gemma --------------------------------------------------------------------------------- */

static bool gemma_call(hr_scan *scan) {
    hr_span name;
    if (!hr_scan_word(scan, "call:") || !hr_scan_until(scan, "{\n", &name)) return false;
    write_name(scan, name);
    return arguments(scan);
}

/* ---- JSON ---------------------------------------------------------------------------------- */

static bool quoted(hr_scan *scan, hr_span *text) {
    const char *quote = hr_scan_peek_past_blanks(scan) == '\'' ? "'" : "\"";
    return hr_scan_word(scan, quote) && hr_scan_until(scan, quote, text) &&
           hr_scan_word(scan, quote);
}

static bool skip_value(hr_scan *scan) {
    size_t written = scan->out->length;
    bool ok = hr_scan_value(scan, true);
    scan->out->length = written;
    return ok;
}

/* Arguments that come before the name are passed over, and read when the object ends. */
static bool json_call(hr_scan *scan) {
    bool named = false, written = false;
    size_t early = 0;
    if (!hr_scan_word(scan, "{")) return false;
    do {
        hr_span key, name;
        if (!quoted(scan, &key) || !hr_scan_word(scan, ":")) return false;
        bool has_arguments = hr_span_is(key, "arguments") || hr_span_is(key, "parameters");
        if (!named && hr_span_is(key, "name")) {
            if (!quoted(scan, &name)) return false;
            write_name(scan, name);
            named = true;
        } else if (named && has_arguments && !written) {
            if (!arguments(scan)) return false;
            written = true;
        } else {
            if (has_arguments) early = scan->at;
            if (!skip_value(scan)) return false;
        }
    } while (hr_scan_word(scan, ","));
    if (!named || !hr_scan_word(scan, "}")) return false;
    if (written) return true;
    hr_scan again = *scan;
    again.at = early;
    if (early) return arguments(&again);
    hr_buffer_add(scan->out, hr_span_of("{}"));
    return true;
}

static bool json_calls(hr_scan *scan) {
    if (!hr_scan_word(scan, "[")) return json_call(scan);
    while (json_call(scan)) {
        if (!hr_scan_word(scan, ",")) return hr_scan_word(scan, "]");
        hr_buffer_put(scan->out, HR_OUT_END);
    }
    return false;
}

/* ---- XML ----------------------------------------------------------------------------------- */

/* Nothing in a value is escaped, so a closing tag counts only if the call goes on after it. */
static bool ends_value(hr_scan *ahead) {
    if (hr_scan_word(ahead, "</function>")) return is_closed(ahead);
    return hr_scan_word(ahead, "</parameter>") &&
           (hr_scan_word(ahead, "<parameter=") || hr_scan_word(ahead, "</function>") ||
            is_closed(ahead));
}

/* As much as is certain of a value, less the one line break that frames it on each side. */
static bool value_text(hr_scan *scan, hr_span *text) {
    scan->at += hr_scan_peek(scan) == '\n';
    size_t start = scan->at;
    for (int byte; (byte = hr_scan_peek(scan)) >= 0; scan->at++) {
        if (byte != '<') continue;
        hr_scan ahead = *scan;
        bool ends = ends_value(&ahead);
        scan->starved = !ends && ahead.starved;
        if (ends || ahead.starved) break;
    }
    *text = hr_span_cut(scan->input, start, scan->at);
    text->length -= text->length && text->bytes[text->length - 1] == '\n';
    return !scan->starved;
}

static unsigned written_type(hr_span json) {
    switch (json.bytes[0]) {
    case '{': return HR_JSON_OBJECT;
    case '[': return HR_JSON_ARRAY;
    case '"': return HR_JSON_STRING;
    case 'n': return HR_JSON_NULL;
    case 't':
    case 'f': return HR_JSON_BOOLEAN;
    default: return memchr(json.bytes, '.', json.length) ? HR_JSON_FRACTION : HR_JSON_INTEGER;
    }
}

/* Writes the value before scan->at as JSON, unless it is none or is better taken as a string. */
static bool write_typed(const hr_scan *scan, hr_span text, unsigned types) {
    hr_scan value = *scan;
    value.at = (size_t)(text.bytes - scan->input.bytes);
    value.input.length = scan->at + 1; /* the tag's '<' ends a number */
    hr_buffer *out = scan->out;
    size_t start = out->length;
    if (hr_scan_value(&value, false) && hr_scan_peek_past_blanks(&value) == '<' &&
        value.at == scan->at && !out->failed) {
        unsigned type = written_type(hr_span_cut(hr_buffer_span(out), start, out->length));
        if (type != HR_JSON_STRING && (types & type || !(types & HR_JSON_STRING))) return true;
    }
    out->length = start;
    return false;
}

/* A value that can only be a string streams; any other waits for its end. */
static bool parameter(hr_scan *scan, unsigned types) {
    hr_span text;
    bool whole = value_text(scan, &text);
    if (types != HR_JSON_STRING && (!whole || write_typed(scan, text, types))) return whole;
    hr_buffer_put(scan->out, '"');
    hr_scan_write_text(scan, text);
    if (whole) hr_buffer_put(scan->out, '"');
    return whole;
}

static bool tag_name(hr_scan *scan, hr_span *name) {
    return hr_scan_until(scan, ">\n", name) && hr_scan_word(scan, ">");
}

static bool xml_call(hr_scan *scan, const json_t *tools) {
    hr_span name;
    if (!hr_scan_word(scan, "<function=") || !tag_name(scan, &name)) return false;
    const json_t *schema = json_object_get(hr_find_function(tools, name), "parameters");
    write_name(scan, name);
    hr_buffer_put(scan->out, '{');
    for (bool first = true; hr_scan_word(scan, "<parameter="); first = false) {
        if (!tag_name(scan, &name)) return false;
        if (!first) hr_buffer_put(scan->out, ',');
        hr_scan_write_string(scan, name);
        hr_buffer_put(scan->out, ':');
        if (!parameter(scan, hr_schema_types(schema, hr_schema_member(schema, schema, name))))
            return false;
        hr_scan_word(scan, "</parameter>");
    }
    if (!hr_scan_word(scan, "</function>") && !is_closed(scan)) return false;
    hr_buffer_put(scan->out, '}');
    return true;
}

bool hr_scan_calls(hr_scan *scan, hr_syntax syntax, const json_t *tools) {
    int first = hr_scan_peek_past_blanks(scan); /* a model may fall back on JSON */
    bool whole = first == '{' || first == '[' ? json_calls(scan)
                 : syntax == HR_SYNTAX_GEMMA  ? gemma_call(scan)
                                              : xml_call(scan, tools);
    if (!whole || !is_closed(scan)) return false;
    hr_buffer_put(scan->out, HR_OUT_END);
    return true;
}
