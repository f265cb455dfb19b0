#include "text/grammar/spelling.h"

#include <stdlib.h>

#include "text/reply/value.h"

enum { MAX_WORD = 64 };

static bool is_gemma(const hr_speller *speller) {
    return speller->quote != HR_NO_TOKEN;
}

static hr_pc space(const hr_speller *speller, hr_pc next) {
    return is_gemma(speller) ? next : hr_emit_space(speller->program, next);
}

hr_pc hr_spell_opening(const hr_speller *speller, const char *sign, hr_pc next) {
    return hr_emit_text(speller->program, sign, space(speller, next));
}

hr_pc hr_spell_closing(const hr_speller *speller, const char *sign, hr_pc next) {
    return space(speller, hr_emit_text(speller->program, sign, next));
}

hr_pc hr_spell_colon(const hr_speller *speller, hr_pc next) {
    if (!is_gemma(speller)) next = hr_emit_optional(speller->program, " ", next);
    return hr_emit_text(speller->program, ":", next);
}

static hr_pc quote(const hr_speller *speller, hr_pc next) {
    return is_gemma(speller) ? hr_emit_marker(speller->program, speller->quote, next)
                             : hr_emit_text(speller->program, "\"", next);
}

hr_pc hr_spell_string(const hr_speller *speller, hr_place place, uint32_t least, uint32_t most,
                      hr_pc next) {
    hr_op op = {.kind = HR_OP_TAGGED, .next = next, .least = least, .most = most};
    if (place == HR_PARAMETER) return hr_emit(speller->program, op);
    op.kind = is_gemma(speller) ? HR_OP_RAW : HR_OP_ESCAPED;
    op.next = quote(speller, next);
    return quote(speller, hr_emit(speller->program, op));
}

static hr_pc fixed_string(const hr_speller *speller, hr_span text, hr_pc next) {
    if (is_gemma(speller))
        return quote(speller, hr_emit_span(speller->program, text, quote(speller, next)));
    hr_buffer json = {0};
    hr_scan_write_string(&(hr_scan){.out = &json}, text);
    next = json.failed
               ? hr_program_fail(speller->program, HR_ERROR_MEMORY, "out of memory for a grammar")
               : hr_emit_span(speller->program, hr_buffer_span(&json), next);
    free(json.bytes);
    return next;
}

static bool is_bare(hr_span name, const char *forbidden) {
    for (size_t i = 0; i < name.length; i++)
        if ((uint8_t)name.bytes[i] < ' ' || strchr(forbidden, name.bytes[i])) return false;
    return name.length && name.bytes[0] != ' ' && name.bytes[name.length - 1] != ' ';
}

hr_pc hr_spell_name(const hr_speller *speller, hr_span name, hr_pc next) {
    if (is_bare(name, "\"\\<>{")) return hr_emit_span(speller->program, name, next);
    return hr_program_fail(speller->program, HR_ERROR_ARGUMENT,
                           "a call cannot spell the name \"%.*s\"", HR_SHOWN(name));
}

hr_pc hr_spell_key(const hr_speller *speller, hr_span name, hr_pc next) {
    next = hr_spell_colon(speller, next);
    return is_gemma(speller) && is_bare(name, ":,{}[]\"'")
               ? hr_emit_span(speller->program, name, next)
               : fixed_string(speller, name, next);
}

hr_pc hr_spell_any_key(const hr_speller *speller, hr_pc next) {
    next = hr_spell_colon(speller, next);
    if (!is_gemma(speller)) return hr_spell_string(speller, HR_NESTED, 0, HR_UNLIMITED, next);
    return hr_emit(speller->program,
                   (hr_op){.kind = HR_OP_WORD, .next = next, .least = 1, .most = MAX_WORD});
}

/* With the fewest digits that give the number back. Qwen3.5 writes constants as Python does. */
static hr_pc scalar(const hr_speller *speller, hr_place place, const json_t *value, hr_pc next) {
    char text[32];
    size_t length = 0;
    for (int digits = 15; digits <= 17; digits++) {
        length =
            json_dumpb(value, text, sizeof text, JSON_ENCODE_ANY | JSON_REAL_PRECISION(digits));
        json_t *back = json_loadb(text, length, JSON_DECODE_ANY, NULL);
        if (!back)
            return hr_program_fail(speller->program, HR_ERROR_MEMORY,
                                   "out of memory for a grammar");
        bool same = json_equal(back, value);
        json_decref(back);
        if (same) break;
    }
    hr_pc json = hr_emit_span(speller->program, (hr_span){text, length}, next);
    if (place != HR_PARAMETER || json_is_number(value)) return json;
    const char *python = json_is_null(value) ? "None" : json_is_true(value) ? "True" : "False";
    return hr_emit_fork(speller->program, json, hr_emit_text(speller->program, python, next));
}

static hr_pc spell(const hr_speller *speller, hr_place place, json_t *value, hr_pc next, int depth);

/* An object can only be walked forwards, so each member ends at a label for the one after it. */
static hr_pc container(const hr_speller *speller, json_t *value, hr_pc next, int depth) {
    hr_program *program = speller->program;
    bool object = json_is_object(value);
    hr_pc first = hr_emit_label(program), label = first;
    void *member = json_object_iter(value);
    size_t count = object ? json_object_size(value) : json_array_size(value);
    for (size_t i = 0; i < count && !hr_program_failed(program); i++) {
        hr_pc after = hr_emit_label(program);
        json_t *item = object ? json_object_iter_value(member) : json_array_get(value, i);
        hr_pc pc = spell(speller, HR_NESTED, item, after, depth + 1);
        if (object) pc = hr_spell_key(speller, hr_span_of(json_object_iter_key(member)), pc);
        hr_place_label(program, label, i ? hr_spell_opening(speller, ",", pc) : pc);
        member = json_object_iter_next(value, member);
        label = after;
    }
    const char *close = object ? "}" : "]";
    hr_place_label(program, label,
                   count ? hr_spell_closing(speller, close, next)
                         : hr_emit_text(program, close, next));
    return hr_spell_opening(speller, object ? "{" : "[", first);
}

static hr_pc spell(const hr_speller *speller, hr_place place, json_t *value, hr_pc next,
                   int depth) {
    if (depth == HR_MAX_VALUE_DEPTH)
        return hr_program_fail(speller->program, HR_ERROR_ARGUMENT,
                               "a fixed value may nest %d deep", HR_MAX_VALUE_DEPTH);
    if (json_is_object(value) || json_is_array(value))
        return container(speller, value, next, depth);
    if (!json_is_string(value)) return scalar(speller, place, value, next);
    return place == HR_PARAMETER ? hr_emit_span(speller->program, hr_json_span(value), next)
                                 : fixed_string(speller, hr_json_span(value), next);
}

hr_pc hr_spell_value(const hr_speller *speller, hr_place place, json_t *value, hr_pc next) {
    return spell(speller, place, value, next, 0);
}
