#include "editor.h"

#include "history.h"
#include "input.h"
#include "terminal.h"

#include <errno.h>
#include <langinfo.h>
#include <locale.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define SEND_KEY "\036" /* no key that anybody types; Enter presses it to end the message */

enum { MAX_MESSAGE_MIB = 16 };

struct hr_editor {
    EditLine *line; /* NULL without a terminal */
    History *history;
    char *history_path; /* NULL if none is kept */
};

size_t hr_editor_command(const char *text) {
    size_t length = *text == '/' ? 1 + strspn(text + 1, "abcdefghijklmnopqrstuvwxyz?") : 0;
    return length > 1 && strchr(" \t", text[length]) ? length : 0;
}

/* ---- A terminal ---------------------------------------------------------------------------- */

static const char *prompt(EditLine *line) {
    (void)line;
    return "> ";
}

static unsigned char break_line(EditLine *line, wint_t key) {
    (void)key;
    return el_insertstr(line, "\n") ? CC_ERROR : CC_REFRESH;
}

static unsigned char enter(EditLine *line, wint_t key) {
    const LineInfo *text = el_line(line);
    if (text->cursor > text->buffer && text->cursor[-1] == '\\' && text->cursor == text->lastchar) {
        el_deletestr(line, 1);
        return break_line(line, key);
    }
    char start[16];
    snprintf(start, sizeof start, "%.*s", (int)(text->lastchar - text->buffer), text->buffer);
    struct pollfd input = {.fd = STDIN_FILENO, .events = POLLIN};
    if (poll(&input, 1, 0) > 0 && input.revents == POLLIN && !hr_editor_command(start))
        return break_line(line, key);
    el_push(line, SEND_KEY);
    return CC_NORM;
}

hr_editor *hr_editor_open(bool lasting) {
    hr_editor *editor = hr_cli_alloc(1, sizeof *editor);
    if (!isatty(STDIN_FILENO) || !isatty(STDERR_FILENO)) return editor;
    /* Models speak UTF-8, whatever the locale. */
    if (!setlocale(LC_CTYPE, "") || strcmp(nl_langinfo(CODESET), "UTF-8") != 0)
        setlocale(LC_CTYPE, "C.UTF-8");
    FILE *screen = isatty(STDOUT_FILENO) ? stdout : stderr;
    EditLine *line = editor->line = hr_cli_need(el_init("headrace", stdin, screen, stderr));
    editor->history_path = lasting ? hr_history_path() : NULL;
    editor->history = hr_history_load(editor->history_path);
    el_set(line, EL_HIST, history, editor->history);
    el_set(line, EL_EDITOR, "emacs");
    el_set(line, EL_PROMPT, prompt);
    el_set(line, EL_SIGNAL, 1); /* a signal finds the terminal's modes as they were */
    /* el_set would leak its copies of these names. */
    el_wset(line, EL_ADDFN, L"enter", L"Send the message, unless it goes on", enter);
    el_wset(line, EL_ADDFN, L"break-line", L"Start another line of the message", break_line);
    static const char *const keys[][2] = {{"\r", "enter"},
                                          {"\n", "enter"},
                                          {"\033\r", "break-line"},
                                          {"\033\n", "break-line"},
                                          {"\t", "ed-insert"},
                                          {SEND_KEY, "ed-newline"},
                                          {"^R", "em-inc-search-prev"},
                                          {"^W", "ed-delete-prev-word"}};
    for (size_t i = 0; i < COUNT(keys); i++)
        el_set(line, EL_BIND, keys[i][0], keys[i][1], NULL);
    return editor;
}

void hr_editor_close(hr_editor *editor) {
    if (!editor) return;
    if (editor->line) {
        el_end(editor->line);
        history_end(editor->history);
    }
    free(editor->history_path);
    free(editor);
}

bool hr_editor_is_interactive(const hr_editor *editor) {
    return editor->line;
}

static void remember(hr_editor *editor, const char *message) {
    HistEvent event;
    history(editor->history, &event, H_ENTER, message);
    hr_error err;
    if (!editor->history_path || hr_history_append(editor->history_path, message, &err)) return;
    hr_terminal_note("what you type will not be kept: %s", err.message);
    free(editor->history_path);
    editor->history_path = NULL;
}

static char *edit(hr_editor *editor) {
    int count;
    const char *typed = el_gets(editor->line, &count);
    if (!typed) {
        bool interrupted = count < 0 && errno == EINTR;
        fputc('\n', stderr);
        return interrupted ? hr_cli_alloc(1, 1) : NULL;
    }
    size_t length = strlen(typed);
    char *message = hr_cli_need(strndup(typed, length - (length && typed[length - 1] == '\n')));
    if (*message) remember(editor, message);
    return message;
}

/* ---- A pipe or a file ---------------------------------------------------------------------- */

static bool read_plain(char **message, hr_error *err) {
    char *text = hr_cli_alloc((MAX_MESSAGE_MIB << 20) + 1, 1); /* costs what is touched */
    size_t length = 0;
    int byte;
    while ((byte = getchar()) != EOF && length < MAX_MESSAGE_MIB << 20) {
        if (byte == '\n') {
            length -= length && text[length - 1] == '\r';
            if (!length || text[length - 1] != '\\') break;
            length--;
        }
        text[length++] = (char)byte;
    }
    size_t mark = length >= 3 && !memcmp(text, "\xef\xbb\xbf", 3) ? 3 : 0;
    bool ok = (!ferror(stdin) || fail_errno(err, "read", "standard input")) &&
              (byte == EOF || byte == '\n' ||
               fail(err, "a message is longer than %d MiB; shorten it", MAX_MESSAGE_MIB)) &&
              hr_cli_check_utf8(text, length, "a message", err);
    *message =
        ok && (length || byte != EOF) ? hr_cli_need(strndup(text + mark, length - mark)) : NULL;
    free(text);
    return ok;
}

bool hr_editor_read(hr_editor *editor, char **message, hr_error *err) {
    if (!editor->line) return read_plain(message, err);
    *message = edit(editor);
    return true;
}
