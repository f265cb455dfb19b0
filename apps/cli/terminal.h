/* What reaches the user's eyes: notes, progress bars and untrusted text; and Ctrl-C.
 *
 * Nothing here changes the terminal's modes or its cursor, so even SIGKILL leaves it usable. */
#ifndef HR_CLI_TERMINAL_H
#define HR_CLI_TERMINAL_H

#include "support.h"

/* From here on, a signal that ends the program first tidies the terminal's last line. */
void hr_terminal_start(void);

/* From here on, Ctrl-C only raises a flag. */
void hr_terminal_catch_interrupts(void);
bool hr_terminal_interrupted(void);
void hr_terminal_forget_interrupt(void);

/* Names an unfinished file, of at most 8, that such a signal must remove until it is forgotten. */
void hr_terminal_remove_on_signal(const char *path);
void hr_terminal_forget_file(const char *path);

/* Prints one line on stderr, after the program's name, with control characters made harmless. */
void hr_terminal_note(const char *format, ...) PRINTF(1);

/* Prints whole UTF-8 characters on stdout at once. A terminal gets no control sequences. */
bool hr_terminal_write(const char *text, size_t length, hr_error *err);

/* Prints on stderr what is not the result, such as reasoning: dimmed, if a terminal can. */
void hr_terminal_aside(const char *text, size_t length);

/* Ends the line that hr_terminal_write left open, if it did. */
void hr_terminal_end_line(void);

/* Flushes stdout. Fails if anything printed so far was lost. */
bool hr_terminal_flush(hr_error *err);

typedef enum hr_unit { HR_UNIT_BYTES, HR_UNIT_TOKENS, HR_UNIT_LAYERS } hr_unit;

/* Shows a bar on stderr, if that is a terminal and the work takes long. A new label starts a new
 * bar, and done == total clears it. */
void hr_terminal_progress(const char *label, hr_unit unit, uint64_t done, uint64_t total);
void hr_terminal_clear_progress(void);

#endif
