/* A conversation's messages, as a JSON array in the form that chat templates take, and its file. */
#ifndef HR_CLI_CHAT_TRANSCRIPT_H
#define HR_CLI_CHAT_TRANSCRIPT_H

#include "support.h"

#include <jansson.h>

json_t *hr_transcript_message(const char *role, const char *text);
bool hr_transcript_ends_with(const json_t *messages, const char *role);

/* Removes the last message, if it has that role. */
bool hr_transcript_drop(json_t *messages, const char *role);

/* Replaces no file but a saved conversation. */
bool hr_transcript_save(json_t *messages, const char *path, hr_error *err);
json_t *hr_transcript_load(const char *path, hr_error *err);

#endif
