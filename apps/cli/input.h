/* The user's text: read, cleaned and turned into tokens. */
#ifndef HR_CLI_INPUT_H
#define HR_CLI_INPUT_H

#include "cli.h"

typedef struct hr_ids {
    hr_token *tokens; /* release with hr_free */
    size_t count;
} hr_ids;

/* Reads a file, or stdin for "-", as UTF-8 with LF line ends and no NUL. Free the result. */
char *hr_cli_read_text(const char *path, hr_error *err);

/* Refuses what is not UTF-8, and NUL. `name` is for the message. */
bool hr_cli_check_utf8(const char *text, size_t length, const char *name, hr_error *err);

bool hr_cli_check_prompt_flags(const hr_settings *settings, bool templated, hr_error *err);

/* The text of -p, -f or stdin, once the flags that shape it are seen to agree. Free the result. */
char *hr_cli_read_prompt(const hr_settings *settings, bool templated, hr_error *err);

/* An empty conversation that obeys --think and --no-think. */
hr_chat *hr_cli_create_chat(const hr_settings *settings, hr_error *err);

/* Lays the text out as the user's turn, after placeholders for --image and --audio. */
bool hr_cli_encode_chat(const hr_settings *settings, const hr_tokenizer *tokenizer,
                        const char *text, hr_ids *ids, hr_error *err);

#endif
