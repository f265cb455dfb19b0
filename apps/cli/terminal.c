#include "terminal.h"

#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#define ERASE_LINE "\r\033[K"
#define QUIET_SECONDS 0.5 /* work that ends sooner gets no bar */
#define REDRAW_SECONDS 0.1

enum { BAR_CELLS = 20, LABEL_COLUMNS = 24, MOST_UNFINISHED = 8 };

static bool stdout_is_terminal, stderr_takes_bars;

/* Shared with the signal handler. */
static atomic_bool bar_is_shown, line_is_open, interrupted;
static _Atomic(const char *) unfinished_files[MOST_UNFINISHED];

static struct {
    const char *label; /* NULL between bars */
    double start, next_draw;
    uint64_t done_at_start;
} bar;

static void put_now(int descriptor, const char *text) {
    ssize_t ignored = write(descriptor, text, strlen(text));
    (void)ignored;
}

/* Dying of the signal, not exiting, tells a calling shell to stop its loop as well. */
static void tidy_and_die(int number) {
    for (size_t i = 0; i < MOST_UNFINISHED; i++) {
        const char *path = unfinished_files[i];
        if (path) unlink(path);
    }
    if (bar_is_shown) put_now(STDERR_FILENO, ERASE_LINE);
    if (line_is_open && stdout_is_terminal) put_now(STDOUT_FILENO, "\n");
    signal(number, SIG_DFL);
    raise(number);
}

void hr_terminal_start(void) {
    const char *kind = hr_cli_variable("TERM");
    stdout_is_terminal = isatty(STDOUT_FILENO);
    stderr_takes_bars = isatty(STDERR_FILENO) && !(kind && !strcmp(kind, "dumb"));
    static const int endings[] = {SIGINT, SIGTERM, SIGHUP};
    for (size_t i = 0; i < COUNT(endings); i++)
        if (signal(endings[i], tidy_and_die) == SIG_IGN) signal(endings[i], SIG_IGN); /* nohup */
    signal(SIGXFSZ, SIG_IGN); /* the write fails instead, and its error names the file */
}

static void note_interrupt(int number) {
    (void)number;
    interrupted = true;
}

void hr_terminal_catch_interrupts(void) {
    sigaction(SIGINT, &(struct sigaction){.sa_handler = note_interrupt, .sa_flags = SA_RESTART},
              NULL);
}

bool hr_terminal_interrupted(void) {
    return interrupted;
}

void hr_terminal_forget_interrupt(void) {
    interrupted = false;
}

static void replace_unfinished(const char *old, const char *new) {
    for (size_t i = 0; i < MOST_UNFINISHED; i++) {
        const char *expected = old;
        if (atomic_compare_exchange_strong(&unfinished_files[i], &expected, new)) return;
    }
}

void hr_terminal_remove_on_signal(const char *path) {
    replace_unfinished(NULL, path);
}

void hr_terminal_forget_file(const char *path) {
    replace_unfinished(path, NULL);
}

/* ---- Untrusted text ------------------------------------------------------------------------ */

static bool is_control(const char *character) {
    unsigned char lead = (unsigned char)character[0];
    return lead < ' ' || lead == 0x7f || (lead == 0xc2 && (unsigned char)character[1] < 0xa0);
}

/* Prints '?' for each broken character, and each control character but those in `allowed`. */
static void put_harmless(FILE *stream, const char *text, size_t length, const char *allowed) {
    for (size_t at = 0; at < length;) {
        int size = hr_cli_character(text + at, length - at);
        if (size > 0 && (!is_control(text + at) || (text[at] && strchr(allowed, text[at]))))
            fwrite(text + at, 1, (size_t)size, stream);
        else if (text[at] != '\r')
            fputc('?', stream);
        at += size > 0 ? (size_t)size : 1;
    }
}

void hr_terminal_note(const char *format, ...) {
    char line[2048];
    va_list args;
    va_start(args, format);
    vsnprintf(line, sizeof line, format, args);
    va_end(args);
    hr_terminal_clear_progress();
    fputs("headrace: ", stderr);
    put_harmless(stderr, line, strlen(line), "");
    fputc('\n', stderr);
}

bool hr_terminal_write(const char *text, size_t length, hr_error *err) {
    if (!length) return true;
    if (stdout_is_terminal)
        put_harmless(stdout, text, length, "\n\t");
    else
        fwrite(text, 1, length, stdout);
    line_is_open = text[length - 1] != '\n';
    return hr_terminal_flush(err);
}

void hr_terminal_aside(const char *text, size_t length) {
    bool dims = stderr_takes_bars && !hr_cli_variable("NO_COLOR");
    if (dims) fputs("\033[2m", stderr);
    put_harmless(stderr, text, length, "\n\t");
    if (dims) fputs("\033[22m", stderr);
    fflush(stderr);
}

void hr_terminal_end_line(void) {
    if (line_is_open) putchar('\n');
    line_is_open = false;
    fflush(stdout);
}

bool hr_terminal_flush(hr_error *err) {
    if (fflush(stdout) == 0 && !ferror(stdout)) return true;
    return fail_errno(err, "write to", "standard output");
}

/* ---- Progress ------------------------------------------------------------------------------ */

static size_t terminal_columns(void) {
    struct winsize size;
    return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col ? size.ws_col : 80;
}

static void describe_pace(char *text, size_t size, hr_unit unit, double rate, double left) {
    if (rate <= 0) return;
    int seconds = left / rate < 1e6 ? (int)(left / rate + 0.5) : 1000000;
    if (unit == HR_UNIT_BYTES)
        snprintf(text, size, "%s/s, %d:%02d left", hr_cli_size(rate).text, seconds / 60,
                 seconds % 60);
    else
        snprintf(text, size, "%.1f %s/s, %d:%02d left", rate,
                 unit == HR_UNIT_TOKENS ? "tok" : "layers", seconds / 60, seconds % 60);
}

static void draw_bar(hr_unit unit, uint64_t done, uint64_t total, double seconds) {
    double share = (double)done / (double)total;
    char cells[BAR_CELLS + 1] = "", pace[64] = "", line[160];
    memset(cells, '=', (size_t)(share * BAR_CELLS));
    describe_pace(pace, sizeof pace, unit, ((double)done - (double)bar.done_at_start) / seconds,
                  (double)(total - done));
    size_t length = strlen(bar.label); /* a file's name differs from its siblings' at the end */
    const char *label = bar.label + (length > LABEL_COLUMNS ? length - LABEL_COLUMNS : 0);
    snprintf(line, sizeof line, "%s [%-*s] %2d%% %s", label, BAR_CELLS, cells, (int)(share * 100),
             pace);
    bar_is_shown = true;
    fputc('\r', stderr);
    put_harmless(stderr, line, strnlen(line, terminal_columns() - 1), ""); /* it must not wrap */
    fputs("\033[K", stderr);
    fflush(stderr);
}

void hr_terminal_progress(const char *label, hr_unit unit, uint64_t done, uint64_t total) {
    if (!stderr_takes_bars) return;
    if (done >= total) {
        hr_terminal_clear_progress();
        return;
    }
    double now = hr_cli_now();
    if (label != bar.label) {
        hr_terminal_clear_progress();
        bar.label = label;
        bar.start = now;
        bar.next_draw = now + QUIET_SECONDS;
        bar.done_at_start = done;
    }
    if (now < bar.next_draw) return;
    bar.next_draw = now + REDRAW_SECONDS;
    draw_bar(unit, done, total, now - bar.start);
}

void hr_terminal_clear_progress(void) {
    if (bar_is_shown) put_now(STDERR_FILENO, ERASE_LINE);
    bar_is_shown = false;
    bar.label = NULL;
}
