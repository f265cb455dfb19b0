/* A conversation, and its way through the model's template to tokens. */
#include "text/chat.h"

#include <stdlib.h>

#include "text/adapt.h"
#include "text/internal.h"

struct hr_chat {
    json_t *variables;
};

hr_chat *hr_chat_create(hr_error *err) {
    hr_chat *chat = hr_alloc(1, sizeof *chat, err);
    if (!chat) return NULL;
    chat->variables = json_object();
    if (hr_json_put(chat->variables, "messages", json_array(), err)) return chat;
    hr_chat_destroy(chat);
    return NULL;
}

void hr_chat_destroy(hr_chat *chat) {
    if (!chat) return;
    json_decref(chat->variables);
    free(chat);
}

json_t *hr_chat_variables(const hr_chat *chat) {
    return chat->variables;
}

static bool out_of_memory(hr_error *err) {
    return hr_fail(err, HR_ERROR_MEMORY, "out of memory for a message; close other programs");
}

static bool add_message(hr_chat *chat, const char *role, json_t *content, hr_error *err) {
    json_t *message = json_pack("{s:s, s:o}", "role", role, "content", content);
    return !json_array_append_new(json_object_get(chat->variables, "messages"), message) ||
           out_of_memory(err);
}

/* The last message, if it has this role. */
static json_t *last_of_role(const hr_chat *chat, const char *role) {
    const json_t *messages = json_object_get(chat->variables, "messages");
    json_t *last = json_array_get(messages, json_array_size(messages) - 1);
    return hr_span_is(hr_json_span(json_object_get(last, "role")), role) ? last : NULL;
}

bool hr_chat_add(hr_chat *chat, const char *role, const char *text, size_t length, hr_error *err) {
    if (!hr_utf8_check(hr_span_of(role), err) || !hr_utf8_check((hr_span){text, length}, err))
        return false;
    json_t *string = json_stringn(length ? text : "", length);
    json_t *parts = json_object_get(last_of_role(chat, role), "content");
    if (!hr_is_media_part(json_array_get(parts, json_array_size(parts) - 1)))
        return add_message(chat, role, string, err);
    return !json_array_append_new(parts, hr_text_part(string)) || out_of_memory(err);
}

bool hr_chat_add_media(hr_chat *chat, const char *role, hr_media_kind kind, hr_error *err) {
    if (!hr_utf8_check(hr_span_of(role), err)) return false;
    if (kind != HR_MEDIA_IMAGE && kind != HR_MEDIA_AUDIO)
        return hr_fail(err, HR_ERROR_ARGUMENT, "the kind must be HR_MEDIA_IMAGE or HR_MEDIA_AUDIO");
    json_t *last = last_of_role(chat, role), *parts = hr_content_parts(last);
    if (json_array_append_new(
            parts, json_pack("{s:s}", "type", kind == HR_MEDIA_IMAGE ? "image" : "audio"))) {
        json_decref(parts);
        return out_of_memory(err);
    }
    return last ? hr_json_put(last, "content", parts, err) : add_message(chat, role, parts, err);
}

bool hr_chat_set(hr_chat *chat, const char *name, const char *json, hr_error *err) {
    if (!hr_utf8_check(hr_span_of(name), err)) return false;
    json_t *value = hr_json_load(json, name, err);
    if (!value) return false;
    if (strcmp(name, "messages") != 0 || json_is_array(value))
        return hr_json_put(chat->variables, name, value, err);
    json_decref(value);
    return hr_fail(err, HR_ERROR_ARGUMENT, "the value of messages must be a JSON array");
}

static const json_t *choose_template(const hr_tokenizer *tokenizer, const json_t *variables) {
    const json_t *for_tools = json_object_get(tokenizer->templates, "tool_use");
    if (for_tools && json_is_array(json_object_get(variables, "tools"))) return for_tools;
    return json_object_get(tokenizer->templates, "default");
}

static bool render(const hr_tokenizer *tokenizer, json_t *variables, hr_rendering *out,
                   hr_error *err) {
    const json_t *source = choose_template(tokenizer, variables);
    if (!json_string_length(source))
        return hr_fail(err, HR_ERROR_TEMPLATE,
                       "the model has no chat template; use --raw to continue plain text");
    return hr_render_adapted(hr_json_span(source), tokenizer->variables, variables, out, err);
}

bool hr_chat_render(const hr_tokenizer *tokenizer, json_t *variables, hr_rendering *out,
                    hr_error *err) {
    *out = (hr_rendering){0};
    if (tokenizer->template_error.status != HR_OK)
        return hr_fail(err, HR_ERROR_TEMPLATE, "%s; or use --raw to do without a chat template",
                       tokenizer->template_error.message);
    if (render(tokenizer, variables, out, err)) return true;
    hr_prefix_error(err, "%s", tokenizer->path);
    return false;
}

bool hr_chat_encode_json(const hr_tokenizer *tokenizer, json_t *variables, hr_token **tokens,
                         size_t *count, hr_error *err) {
    *tokens = NULL;
    *count = 0;
    hr_rendering prompt;
    if (!hr_chat_render(tokenizer, variables, &prompt, err)) return false;
    hr_input input = {.text = {prompt.bytes, prompt.length},
                      .trusted = prompt.trusted,
                      .guarded = HR_TOKEN_CONTROL | HR_TOKEN_MARKER};
    bool ok = hr_encode_input(tokenizer, &input, true, tokens, count, err);
    free(prompt.bytes);
    return ok;
}

bool hr_chat_encode(const hr_chat *chat, const hr_tokenizer *tokenizer, hr_token **tokens,
                    size_t *count, hr_error *err) {
    return hr_chat_encode_json(tokenizer, chat->variables, tokens, count, err);
}
