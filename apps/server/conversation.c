/* Gathers any API's messages and tools into the shape that chat templates take. */
#include "media.h"
#include "request.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_TOOLS = 1024, MAX_NAME_BYTES = 256 };

static json_t *last_of(const json_t *array) {
    return json_array_get(array, json_array_size(array) - 1);
}

static json_t *list_in(json_t *message, const char *field) {
    if (!json_object_get(message, field)) json_object_set_new(message, field, json_array());
    return json_object_get(message, field);
}

json_t *hr_conversation_add(hr_request *request, const char *role) {
    if (!strcmp(role, "developer")) role = "system";
    /* Templates know of one system message at the start. */
    json_t *first = json_array_get(request->messages, 0);
    if (!strcmp(role, "system") && json_array_size(request->messages) == 1 &&
        hr_field_is(first, "role", role)) {
        json_t *content = list_in(first, "content");
        if (json_array_size(content)) json_array_append_new(content, json_string("\n\n"));
        return first;
    }
    if (strcmp(role, "system") != 0 && strcmp(role, "user") != 0 && strcmp(role, "tool") != 0 &&
        strcmp(role, "assistant") != 0)
        hr_refuse(&request->refusal, "role",
                  "a message's role must be system, developer, user, assistant or tool");
    json_array_append_new(request->messages, json_pack("{s:s, s:[]}", "role", role, "content"));
    return last_of(request->messages);
}

json_t *hr_conversation_join(hr_request *request, const char *role) {
    json_t *last = last_of(request->messages);
    return hr_field_is(last, "role", role) ? last : hr_conversation_add(request, role);
}

static json_t *text_of_part(json_t *part, hr_refusal *refusal) {
    static const char *const others[] = {"video", "file", "document"};
    if (json_is_string(part)) return part;
    const char *type = hr_field_text(part, "type", "text", refusal);
    if (json_is_object(part) && strstr(type, "text"))
        return hr_field_required(part, "text", JSON_STRING, refusal);
    if (!strcmp(type, "refusal")) return hr_field_required(part, "refusal", JSON_STRING, refusal);
    if (!strcmp(type, "tool_reference"))
        return hr_field_required(part, "tool_name", JSON_STRING, refusal);
    for (size_t i = 0; i < COUNT(others); i++)
        if (strstr(type, others[i]))
            hr_refuse(refusal, "content", "%s input is not supported; send text, pictures or sound",
                      others[i]);
    hr_refuse(refusal, "content", "content must be a string, or an array of parts with text");
    return NULL;
}

/* Templates know only the marks {"type": "image"} and {"type": "audio"}. */
static bool add_media(hr_request *request, json_t *message, const json_t *part) {
    json_t *media = hr_read_media_part(part, &request->refusal);
    if (!media) return false;
    request->text_bytes -= json_string_length(json_object_get(media, "data"));
    json_array_append_new(list_in(message, "content"),
                          json_pack("{s:O}", "type", json_object_get(media, "type")));
    json_array_append_new(request->media, media);
    return true;
}

void hr_conversation_add_text(hr_request *request, json_t *message, const char *field,
                              json_t *content) {
    size_t count = json_is_array(content) ? json_array_size(content) : content != NULL;
    for (size_t i = 0; i < count; i++) {
        json_t *part = json_is_array(content) ? json_array_get(content, i) : content;
        if (!strcmp(field, "content") && add_media(request, message, part)) continue;
        json_t *text = text_of_part(part, &request->refusal);
        if (json_string_length(text)) json_array_append(list_in(message, field), text);
    }
}

/* A call that was cut short comes back in every later request, so it must not be refused. */
static json_t *parse_arguments(json_t *spelled) {
    size_t length = json_string_length(spelled);
    if (!length) return json_object();
    char *copy = memcpy(hr_cli_alloc(length, 1), json_string_value(spelled), length);
    json_t *object = hr_parse_object(copy, length, &(hr_refusal){0});
    free(copy);
    return object ? object : json_pack("{s:O}", "arguments", spelled);
}

void hr_conversation_add_call(hr_request *request, json_t *message, json_t *id, json_t *name,
                              json_t *arguments) {
    if (arguments && !json_is_object(arguments) && !json_is_string(arguments))
        hr_refuse(&request->refusal, "arguments",
                  "a call's arguments must be an object, or a string that spells one");
    json_t *object =
        json_is_object(arguments) ? json_incref(arguments) : parse_arguments(arguments);
    json_array_append_new(list_in(message, "tool_calls"),
                          json_pack("{s:O*, s:s, s:{s:O*, s:o}}", "id", id, "type", "function",
                                    "function", "name", name, "arguments", object));
}

json_t *hr_conversation_add_result(hr_request *request, json_t *call_id) {
    json_t *message = hr_conversation_add(request, "tool");
    if (call_id) json_object_set(message, "tool_call_id", call_id);
    return message;
}

void hr_conversation_add_tool(hr_request *request, json_t *function) {
    hr_refusal *no = &request->refusal;
    const json_t *name = hr_field_required(function, "name", JSON_STRING, no);
    if (!json_string_length(name) || json_string_length(name) > MAX_NAME_BYTES)
        hr_refuse(no, "tools", "a tool's name must have 1 to %d bytes", MAX_NAME_BYTES);
    if (json_array_size(request->tools) == MAX_TOOLS)
        hr_refuse(no, "tools", "a request may have at most %d tools", MAX_TOOLS);
    hr_field_of(function, "description", JSON_STRING, no);
    hr_field_of(function, "parameters", JSON_OBJECT, no);
    json_array_append_new(request->tools,
                          json_pack("{s:s, s:o}", "type", "function", "function", function));
}

json_t *hr_conversation_function(hr_request *request, const json_t *tool, const char *schema) {
    json_t *strict = hr_field_flag(tool, "strict", false, &request->refusal) ? json_true() : NULL;
    return json_pack("{s:O*, s:O*, s:O*, s:O*}", "name", hr_field(tool, "name"), "description",
                     hr_field(tool, "description"), "parameters",
                     hr_field_of(tool, schema, JSON_OBJECT, &request->refusal), "strict", strict);
}

/* Joins the strings from *at to the next mark, and leaves *at there. */
static json_t *join_run(const json_t *parts, size_t *at) {
    size_t length = 0, first = *at;
    while (json_is_string(json_array_get(parts, *at)))
        length += json_string_length(json_array_get(parts, (*at)++));
    char *text = hr_cli_alloc(length, 1), *end = text;
    for (size_t i = first; i < *at; i++) {
        const json_t *part = json_array_get(parts, i);
        end = mempcpy(end, json_string_value(part), json_string_length(part));
    }
    json_t *joined = json_stringn_nocheck(text, length);
    free(text);
    return joined;
}

/* Leaves one string or, where there are marks, parts as templates take them. */
static void join_text(json_t *message, const char *field) {
    const json_t *given = json_object_get(message, field);
    if (!given) return;
    size_t at = 0, count = json_array_size(given);
    json_t *joined = join_run(given, &at);
    if (at < count) {
        json_decref(joined);
        joined = json_array();
        for (at = 0; at < count;)
            json_array_append_new(
                joined, json_is_string(json_array_get(given, at))
                            ? json_pack("{s:s, s:o}", "type", "text", "text", join_run(given, &at))
                            : json_incref(json_array_get(given, at++)));
    }
    json_object_set_new(message, field, joined);
}

void hr_conversation_finish(hr_request *request) {
    hr_refusal *no = &request->refusal;
    json_t *messages = request->messages;
    for (size_t i = 0; i < json_array_size(messages); i++) {
        join_text(json_array_get(messages, i), "content");
        join_text(json_array_get(messages, i), "reasoning_content");
    }
    const json_t *last = last_of(messages);
    bool open = request->may_continue && hr_field_is(last, "role", "assistant") &&
                !hr_field(last, "tool_calls");
    if (open && hr_field_is(last, "content", "")) {
        json_array_remove(messages, json_array_size(messages) - 1);
        open = false;
    }
    json_object_set_new(request->variables, "continue_final_message", json_boolean(open));
    if (open && request->schema)
        hr_refuse(no, "messages",
                  "a reply in a JSON format cannot continue an assistant's message");
    if (!json_array_size(messages)) hr_refuse(no, "messages", "there must be at least one message");
    if (!request->max_tokens) hr_refuse(no, "max_tokens", "the token limit must be at least 1");
}
