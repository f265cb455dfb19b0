/* Reads the user's messages: with line editing and history from a terminal, else line by line.
 *
 * A line that ends with a backslash goes on in the next. In a terminal so does one that ends with
 * Alt-Enter, or that more input follows at once, as in a paste.
 */
#ifndef HR_CLI_CHAT_EDITOR_H
#define HR_CLI_CHAT_EDITOR_H

#include "support.h"

typedef struct hr_editor hr_editor;

/* With `lasting`, the history of a terminal outlives the run. */
hr_editor *hr_editor_open(bool lasting);
void hr_editor_close(hr_editor *editor);
bool hr_editor_is_interactive(const hr_editor *editor);

/* Sets *message, which is to be freed, or to NULL at the end of the input. Ctrl-C gives "". */
bool hr_editor_read(hr_editor *editor, char **message, hr_error *err);

/* The length of the command, such as "/save", that starts the text; 0 if there is none. */
size_t hr_editor_command(const char *text);

#endif
