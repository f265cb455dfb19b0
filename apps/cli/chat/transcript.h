/* A conversation's messages, as a JSON array in the form that chat templates take, and its file. */
#ifndef HR_CLI_CHAT_TRANSCRIPT_H
#define HR_CLI_CHAT_TRANSCRIPT_H

#include "cli.h"

#include <jansson.h>

json_t *hr_transcript_message(const char *role, const char *text);
bool hr_transcript_ends_with(const json_t *messages, const char *role);

/* Removes the last message, if it has that role. */
bool hr_transcript_drop(json_t *messages, const char *role);

/* A part of a message's content, which names a picture or a clip. NULL unless the path is UTF-8. */
json_t *hr_transcript_file_part(hr_media_file file);

/* The index-th of those in the messages. Past the last, its path is NULL. */
hr_media_file hr_transcript_file(const json_t *messages, size_t index);

/* Replaces no file but a saved conversation. */
bool hr_transcript_save(json_t *messages, const char *path, hr_error *err);
json_t *hr_transcript_load(const char *path, hr_error *err);

#endif
