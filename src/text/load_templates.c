/* Finds the source of the chat templates. They are parsed only when a chat needs one. */
#include <stdlib.h>

#include "text/internal.h"

static bool keep(json_t *templates, const char *name, hr_span text, hr_error *err) {
    return hr_json_put(templates, name, json_stringn_nocheck(text.bytes, text.length), err);
}

static bool keep_key(json_t *templates, const char *name, const hr_source *source, const char *key,
                     hr_error *err) {
    hr_span text;
    return !hr_meta_string(source, key, &text) || keep(templates, name, text, err);
}

static bool keep_file(json_t *templates, const char *name, const hr_source *source,
                      const char *file, hr_error *err) {
    char *text;
    size_t length;
    if (!hr_source_text(source, file, &text, &length, err)) return false;
    bool ok = !text || keep(templates, name, (hr_span){text, length}, err);
    free(text);
    return ok;
}

/* chat_template is one template, or a list of objects with a name and a template. */
static bool keep_json(json_t *templates, const json_t *config, hr_error *err) {
    const json_t *value = json_object_get(config, "chat_template");
    if (json_is_string(value)) return keep(templates, "default", hr_json_span(value), err);
    for (size_t i = 0; i < json_array_size(value); i++) {
        const json_t *item = json_array_get(value, i), *text = json_object_get(item, "template");
        const char *name = json_string_value(json_object_get(item, "name"));
        if (name && json_is_string(text) && !keep(templates, name, hr_json_span(text), err))
            return false;
    }
    return true;
}

static bool find(json_t *templates, const hr_source *source, const json_t *config, hr_error *err) {
    if (!keep_key(templates, "default", source, "tokenizer.chat_template", err) ||
        !keep_key(templates, "tool_use", source, "tokenizer.chat_template.tool_use", err) ||
        !keep_file(templates, "default", source, "chat_template.jinja", err) ||
        !keep_file(templates, "tool_use", source, "additional_chat_templates/tool_use.jinja", err))
        return false;
    if (json_object_get(templates, "default")) return true;
    json_t *file;
    if (!hr_source_json(source, "chat_template.json", &file, err)) return false;
    bool ok = keep_json(templates, json_object_get(file, "chat_template") ? file : config, err);
    json_decref(file);
    return ok;
}

bool hr_load_templates(hr_tokenizer *tokenizer, const hr_source *source, const json_t *config,
                       hr_error *err) {
    hr_error *failure = &tokenizer->template_error;
    if (find(tokenizer->templates, source, config, failure)) return true;
    return failure->status != HR_ERROR_MEMORY ||
           hr_fail(err, HR_ERROR_MEMORY, "%s", failure->message);
}
