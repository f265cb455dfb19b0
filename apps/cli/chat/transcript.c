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

static bool is_message(const json_t *message) {
    const json_t *reasoning = json_object_get(message, "reasoning_content");
    return (says(message, "role", "system") || says(message, "role", "user") ||
            says(message, "role", "assistant")) &&
           json_is_string(json_object_get(message, "content")) &&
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

bool hr_transcript_save(json_t *messages, const char *path, hr_error *err) {
    if (!may_replace(path, err)) return false;
    json_t *file = hr_cli_need(
        json_pack("{s:s, s:i, s:O}", "format", FORMAT, "version", VERSION, "messages", messages));
    char *unfinished = hr_cli_format("%s.XXXXXX", path);
    int descriptor = mkstemp(unfinished);
    FILE *stream = descriptor < 0 ? NULL : hr_cli_need(fdopen(descriptor, "w"));
    bool ok = (stream && !json_dumpf(file, stream, JSON_INDENT(2)) && fputc('\n', stream) != EOF &&
               !fflush(stream) && !fsync(descriptor) && !rename(unfinished, path)) ||
              fail_errno(err, "write", path);
    if (stream) fclose(stream);
    if (stream && !ok) unlink(unfinished);
    free(unfinished);
    json_decref(file);
    return ok;
}
