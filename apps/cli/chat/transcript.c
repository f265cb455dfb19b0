#include "transcript.h"

#include "input.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define FORMAT "headrace conversation"

enum { VERSION = 1 };

json_t *hr_transcript_message(const char *role, const char *text) {
    return hr_cli_need(json_pack("{s:s, s:s}", "role", role, "content", text));
}

static bool says(const json_t *object, const char *name, const char *text) {
    const char *value = json_string_value(json_object_get(object, name));
    return value && !strcmp(value, text);
}

bool hr_transcript_ends_with(const json_t *messages, const char *role) {
    return says(json_array_get(messages, json_array_size(messages) - 1), "role", role);
}

bool hr_transcript_drop(json_t *messages, const char *role) {
    return hr_transcript_ends_with(messages, role) &&
           !json_array_remove(messages, json_array_size(messages) - 1);
}

json_t *hr_transcript_file_part(hr_media_file file) {
    return json_pack("{s:s, s:s}", "type", file.kind == HR_MEDIA_IMAGE ? "image" : "audio", "path",
                     file.path);
}

static hr_media_file file_of(const json_t *part) {
    hr_media_kind kind = says(part, "type", "image")   ? HR_MEDIA_IMAGE
                         : says(part, "type", "audio") ? HR_MEDIA_AUDIO
                                                       : HR_MEDIA_ANY;
    return (hr_media_file){kind ? json_string_value(json_object_get(part, "path")) : NULL, kind};
}

hr_media_file hr_transcript_file(const json_t *messages, size_t index) {
    for (size_t m = 0; m < json_array_size(messages); m++) {
        const json_t *parts = json_object_get(json_array_get(messages, m), "content");
        for (size_t p = 0; p < json_array_size(parts); p++) {
            hr_media_file file = file_of(json_array_get(parts, p));
            if (file.path && !index--) return file;
        }
    }
    return (hr_media_file){0};
}

static bool is_content(const json_t *content) {
    for (size_t i = 0; i < json_array_size(content); i++) {
        const json_t *part = json_array_get(content, i);
        bool is_text = says(part, "type", "text") && json_is_string(json_object_get(part, "text"));
        if (!is_text && !file_of(part).path) return false;
    }
    return json_is_string(content) || json_array_size(content);
}

static bool is_message(const json_t *message) {
    const json_t *reasoning = json_object_get(message, "reasoning_content");
    return (says(message, "role", "system") || says(message, "role", "user") ||
            says(message, "role", "assistant")) &&
           is_content(json_object_get(message, "content")) &&
           (!reasoning || json_is_string(reasoning));
}

static bool check(const json_t *file, const char *path, hr_error *err) {
    const json_t *messages = json_object_get(file, "messages");
    if (!says(file, "format", FORMAT) || !json_is_array(messages))
        return fail(err,
                    "%s is not a saved conversation: it needs \"format\": \"" FORMAT
                    "\" and an array of \"messages\"",
                    path);
    if (json_number_value(json_object_get(file, "version")) != VERSION)
        return fail(err, "%s lacks \"version\": %d, the only one that this headrace reads", path,
                    VERSION);
    for (size_t i = 0; i < json_array_size(messages); i++)
        if (!is_message(json_array_get(messages, i)))
            return fail(err,
                        "message %zu of %s needs the role system, user or assistant, and text as "
                        "its content",
                        i + 1, path);
    return true;
}

json_t *hr_transcript_load(const char *path, hr_error *err) {
    struct stat status;
    if (!stat(path, &status) && !S_ISREG(status.st_mode)) {
        hr_cli_set_error(err, HR_ERROR_IO, "%s is not a file", path);
        return NULL;
    }
    char *text = hr_cli_read_text(path, err);
    if (!text) return NULL;
    json_error_t failure;
    json_t *file = json_loads(text, JSON_ALLOW_NUL | JSON_REJECT_DUPLICATES, &failure);
    free(text);
    if (!file)
        hr_cli_set_error(err, HR_ERROR_FORMAT, "%s is not a saved conversation (line %d: %s)", path,
                         failure.line, failure.text);
    json_t *messages =
        file && check(file, path, err) ? json_incref(json_object_get(file, "messages")) : NULL;
    json_decref(file);
    return messages;
}

static bool may_replace(const char *path, hr_error *err) {
    if (access(path, F_OK)) return true;
    json_t *old = hr_transcript_load(path, err);
    json_decref(old);
    return old || fail(err, "%s exists and is not a saved conversation; choose another name", path);
}

static bool write_json(FILE *stream, void *file) {
    return !json_dumpf(file, stream, JSON_INDENT(2)) && fputc('\n', stream) != EOF;
}

bool hr_transcript_save(json_t *messages, const char *path, hr_error *err) {
    if (!may_replace(path, err)) return false;
    json_t *file = hr_cli_need(
        json_pack("{s:s, s:i, s:O}", "format", FORMAT, "version", VERSION, "messages", messages));
    bool ok = hr_cli_replace_file(path, write_json, file, err);
    json_decref(file);
    return ok;
}
