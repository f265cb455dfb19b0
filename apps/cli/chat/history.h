/* What was typed in earlier runs: $XDG_STATE_HOME/headrace/history, which only its owner can read.
 */
#ifndef HR_CLI_CHAT_HISTORY_H
#define HR_CLI_CHAT_HISTORY_H

#include "support.h"

#include <histedit.h>

/* The file's path, to be freed; NULL if there is no home to keep it in. */
char *hr_history_path(void);

/* The entries of the file, if `path` is not NULL and there is one. */
History *hr_history_load(const char *path);

/* Adds to the file as it is now, so that two chats at once keep each other's lines. */
bool hr_history_append(const char *path, const char *line, hr_error *err);

#endif
