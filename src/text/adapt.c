/* Each adaptation changes a copy of the conversation, perhaps planting a random mark in a message,
 * and finds the mark in the rendering to finish its work there. */
#include "text/adapt.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "text/internal.h"

/* Qwen's templates take a user's turn in this wrapping for no new question, and so keep the
 * reasoning before it: the prompt's beginning stays as it was. */
#define OPEN "<tool_response>"
#define CLOSE "</tool_response>"

/* Granite 3 writes this and a list of calls, but its template has no place for past ones. */
#define CALL_TOKEN "<|tool_call|>"

#define TOOLS_INTRODUCTION                                                                         \
    "You can call these functions. To call one, write\n<tool_call>\n"                              \
    "{\"name\": \"its name\", \"arguments\": {\"parameter\": \"value\"}}\n</tool_call>\n"          \
    "and wait for the result."

enum { ROLE_DISTANCE = 32 /* most bytes between a turn's role and its content */ };

typedef struct adapter {
    hr_span source;
    json_t *own, *variables, *messages; /* the last two are ours to change */
    char opening[48], closing[48], ending[32], calling[32];
    hr_error *err;
} adapter;

static bool mentions(hr_span text, const char *word) {
    return memmem(text.bytes, text.length, word, strlen(word)) != NULL;
}

static bool has_role(const json_t *message, const char *role) {
    return hr_span_is(hr_json_span(json_object_get(message, "role")), role);
}

static bool wrap_content(json_t *message, const char *before, const char *after, hr_error *err) {
    hr_span text = hr_json_span(json_object_get(message, "content"));
    return hr_json_put(message, "content",
                       json_pack("s+%+", before, text.bytes, text.length, after), err);
}

/* ---- Pictures and sound -------------------------------------------------------------------- */

bool hr_is_media_part(const json_t *part) {
    hr_span type = hr_json_span(json_object_get(part, "type"));
    return hr_span_is(type, "image") || hr_span_is(type, "audio");
}

json_t *hr_text_part(json_t *string) {
    return json_pack("{s:s, s:o}", "type", "text", "text", string);
}

json_t *hr_content_parts(const json_t *message) {
    json_t *content = json_object_get(message, "content");
    if (json_is_array(content)) return json_copy(content);
    return json_string_length(content) ? json_pack("[o]", hr_text_part(json_incref(content)))
                                       : json_array();
}

/* Moves a message's media to `moved`, and leaves it a string. */
static bool take_media(json_t *message, json_t *moved, hr_error *err) {
    json_t *parts = hr_content_parts(message);
    size_t before = json_array_size(moved);
    for (size_t i = 0; i < json_array_size(parts); i++)
        if (hr_is_media_part(json_array_get(parts, i)))
            json_array_append(moved, json_array_get(parts, i));
    bool had_media = json_array_size(moved) > before;
    bool ok = !had_media || hr_json_put(message, "content", json_string(""), err);
    for (size_t i = 0; ok && had_media && i < json_array_size(parts); i++) {
        const char *text = json_string_value(json_object_get(json_array_get(parts, i), "text"));
        ok = !text || wrap_content(message, "", text, err);
    }
    json_decref(parts);
    return ok;
}

/* Gemma's template would drop these. A placeholder that is lost here is missed when items are
 * placed. */
static bool move_media(const adapter *a) {
    json_t *moved = json_array();
    bool ok = true;
    for (size_t i = 0; ok && i < json_array_size(a->messages); i++) {
        json_t *message = json_array_get(a->messages, i),
               *next = json_array_get(a->messages, i + 1);
        if (has_role(message, "system") || has_role(message, "tool"))
            ok = take_media(message, moved, a->err);
        if (!json_array_size(moved) || has_role(next, "tool")) continue;
        if (!has_role(next, "user"))
            json_array_insert_new(a->messages, i + 1, json_pack("{s:s}", "role", "user"));
        next = json_array_get(a->messages, i + 1);
        json_t *own = hr_content_parts(next);
        json_array_extend(moved, own);
        json_decref(own);
        ok = ok && hr_json_put(next, "content", json_copy(moved), a->err);
        json_array_clear(moved);
    }
    json_decref(moved);
    return ok;
}

/* ---- Tools --------------------------------------------------------------------------------- */

/* Release it with free. If memory runs out, json_dumps may leave a key out and not fail. */
static char *dump(const json_t *value) {
    size_t length = json_dumpb(value, NULL, 0, JSON_ENCODE_ANY);
    char *text = length ? hr_alloc(length + 1, 1, NULL) : NULL;
    if (text && json_dumpb(value, text, length, JSON_ENCODE_ANY)) return text;
    free(text);
    return NULL;
}

/* Adds a line of JSON to a message's content. */
static bool append_json(json_t *message, const char *before, const json_t *value, const char *after,
                        hr_error *err) {
    char *text = dump(value);
    bool first = !json_string_length(json_object_get(message, "content"));
    json_t *line = json_pack("s+++", first ? "" : "\n", before, text, after);
    bool ok =
        line ? wrap_content(message, "", json_string_value(line), err) : hr_text_lacks_memory(err);
    json_decref(line);
    free(text);
    return ok;
}

static bool describe_tools(adapter *a) {
    const json_t *tools = json_object_get(a->variables, "tools");
    if (!json_array_size(tools) || mentions(a->source, "tools")) return true;
    if (!has_role(json_array_get(a->messages, 0), "system") &&
        json_array_insert_new(a->messages, 0, json_pack("{s:s}", "role", "system")))
        return hr_text_lacks_memory(a->err);
    json_t *system = json_array_get(a->messages, 0);
    const char *gap = json_string_length(json_object_get(system, "content")) ? "\n\n" : "";
    return wrap_content(system, "", gap, a->err) &&
           wrap_content(system, "", TOOLS_INTRODUCTION, a->err) &&
           append_json(system, "", tools, "", a->err);
}

static bool spell_calls_of(const adapter *a, json_t *message, const json_t *calls) {
    bool listed = mentions(a->source, CALL_TOKEN), ok = true;
    json_t *list = json_array();
    for (size_t i = 0; ok && i < json_array_size(calls); i++) {
        json_t *call = json_array_get(calls, i), *inner = json_object_get(call, "function");
        ok = listed ? !json_array_append(list, inner ? inner : call) || hr_text_lacks_memory(a->err)
                    : append_json(message, "<tool_call>\n", inner ? inner : call, "\n</tool_call>",
                                  a->err);
    }
    ok = ok && (!listed || append_json(message, a->calling, list, "", a->err));
    json_decref(list);
    return ok;
}

static bool spell_calls(const adapter *a) {
    if (mentions(a->source, "tool_calls")) return true;
    for (size_t i = 0; i < json_array_size(a->messages); i++) {
        json_t *message = json_array_get(a->messages, i);
        const json_t *calls = json_object_get(message, "tool_calls");
        if (json_array_size(calls) && !spell_calls_of(a, message, calls)) return false;
    }
    return true;
}

/* ---- Late system messages ------------------------------------------------------------------ */

static bool try_late_system(const adapter *a, bool *known) {
    json_t *trial = json_pack("{s:[{s:s, s:s}, {s:s, s:s}]}", "messages", "role", "user", "content",
                              a->opening, "role", "system", "content", a->closing);
    hr_rendering out = {0};
    hr_error failure = {.status = HR_ERROR_MEMORY};
    bool ok = trial && hr_jinja_render(a->source, a->own, trial, &out, &failure);
    const char *first = ok ? strstr(out.bytes, a->opening) : NULL;
    *known = first && strstr(first, a->closing);
    json_decref(trial);
    free(out.bytes);
    return ok || failure.status != HR_ERROR_MEMORY || hr_text_lacks_memory(a->err);
}

/* A template that refuses them, drops them or moves them gets them as the user's turns. */
static bool disguise_late_system(adapter *a) {
    bool tried = false, known = false;
    for (size_t i = 1; i < json_array_size(a->messages); i++) {
        json_t *message = json_array_get(a->messages, i);
        if (!has_role(message, "system") || !json_is_string(json_object_get(message, "content")))
            continue;
        if (!tried && !try_late_system(a, &known)) return false;
        if (known) return true;
        tried = true;
        if (!hr_json_put(message, "role", json_string("user"), a->err) ||
            !wrap_content(message, a->opening, a->closing, a->err))
            return false;
    }
    return true;
}

/* Where the template wrote "user" shortly before `end`, or else `end`. */
static size_t find_role(const char *bytes, const uint8_t *trusted, size_t end) {
    for (size_t back = 4; back <= HR_MIN(end, ROLE_DISTANCE); back++)
        if (!memcmp(bytes + end - back, "user", 4) && !memchr(trusted + end - back, 0, back))
            return end - back;
    return end;
}

/* Takes the marks out and gives the turns their role back, in place: the text only shrinks. */
static void unmask(const adapter *a, hr_rendering *out) {
    char *bytes = out->bytes;
    uint8_t *trusted = (uint8_t *)out->trusted;
    size_t kept = 0, opening = strlen(a->opening), closing = strlen(a->closing);
    for (size_t at = 0; at < out->length;) {
        if (!strncmp(bytes + at, a->calling, strlen(a->calling))) {
            at += strlen(a->calling);
            for (const char *letter = CALL_TOKEN; *letter; trusted[kept++] = 1)
                bytes[kept] = *letter++;
        } else if (!strncmp(bytes + at, a->closing, closing)) {
            at += closing;
        } else if (!strncmp(bytes + at, a->opening, opening)) {
            at += opening;
            size_t role = find_role(bytes, trusted, kept);
            if (role == kept) continue;
            memmove(bytes + role + 2, bytes + role, kept - role);
            memcpy(bytes + role, (char[]){'s', 'y', 's', 't', 'e', 'm'}, 6);
            memset(trusted + kept, 1, 2);
            kept += 2;
        } else {
            trusted[kept] = trusted[at];
            bytes[kept++] = bytes[at++];
        }
    }
    bytes[out->length = kept] = '\0';
}

/* ---- An open last message ------------------------------------------------------------------ */

static bool mark_ending(adapter *a) {
    json_t *last = json_array_get(a->messages, json_array_size(a->messages) - 1);
    if (!json_is_string(json_object_get(last, "content")))
        return hr_fail(a->err, HR_ERROR_ARGUMENT, "only a last message of text can be continued");
    return wrap_content(last, "", a->ending, a->err) && wrap_content(last, "", " ", a->err) &&
           hr_json_put(a->variables, "add_generation_prompt", json_false(), a->err);
}

/* As in transformers, a template that trims the space after the mark trims those before it. */
static bool cut_at_ending(const adapter *a, hr_rendering *out) {
    const char *mark = memmem(out->bytes, out->length, a->ending, strlen(a->ending));
    if (!mark)
        return hr_fail(a->err, HR_ERROR_TEMPLATE,
                       "the chat template drops the message that is to be continued");
    hr_span kept = {out->bytes, (size_t)(mark - out->bytes)};
    if (mark[strlen(a->ending)] != ' ')
        for (size_t at = kept.length;
             at && !out->trusted[at - 1] && hr_is_space(hr_utf8_previous(kept, &at));)
            kept.length = at;
    out->bytes[out->length = kept.length] = '\0';
    return true;
}

/* ---- Together ------------------------------------------------------------------------------ */

static bool copy_conversation(adapter *a, json_t *request) {
    const json_t *messages = json_object_get(request, "messages");
    a->variables = hr_json_copy(request);
    a->messages = json_array();
    bool ok = hr_json_put(a->variables, "messages", a->messages, a->err);
    for (size_t i = 0; ok && i < json_array_size(messages); i++)
        ok = !json_array_append_new(a->messages, hr_json_copy(json_array_get(messages, i))) ||
             hr_text_lacks_memory(a->err);
    return ok;
}

static void choose_marks(adapter *a) {
    uint64_t secret;
    if (getentropy(&secret, sizeof secret) < 0) secret = (uint64_t)(hr_now() * 1e9);
    snprintf(a->opening, sizeof a->opening, OPEN "%016" PRIx64, secret);
    snprintf(a->closing, sizeof a->closing, "z%016" PRIx64 CLOSE, secret);
    snprintf(a->calling, sizeof a->calling, "x%016" PRIx64, secret);
    snprintf(a->ending, sizeof a->ending, "y%016" PRIx64, secret);
}

bool hr_render_adapted(hr_span source, json_t *own, json_t *request, hr_rendering *out,
                       hr_error *err) {
    *out = (hr_rendering){0};
    if (!json_is_array(json_object_get(request, "messages")))
        return hr_jinja_render(source, own, request, out, err);
    adapter a = {.source = source, .own = own, .err = err};
    choose_marks(&a);
    bool open = json_is_true(json_object_get(request, "continue_final_message"));
    bool ok = copy_conversation(&a, request) && move_media(&a) && describe_tools(&a) &&
              spell_calls(&a) && (!open || mark_ending(&a)) && disguise_late_system(&a) &&
              hr_jinja_render(source, own, a.variables, out, err);
    json_decref(a.variables);
    if (ok && mentions((hr_span){out->bytes, out->length}, a.calling + 1)) unmask(&a, out);
    if (ok && (!open || cut_at_ending(&a, out))) return true;
    free(out->bytes);
    *out = (hr_rendering){0};
    return false;
}
