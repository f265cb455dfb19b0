/* Small things that every command uses. */
#ifndef HR_CLI_SUPPORT_H
#define HR_CLI_SUPPORT_H

#include <headrace.h>
#include <stdio.h>

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define PRINTF(format_at) __attribute__((format(printf, format_at, (format_at) + 1)))

static inline size_t smaller(size_t a, size_t b) {
    return a < b ? a : b;
}

void hr_cli_set_error(hr_error *err, hr_status status, const char *format, ...) PRINTF(3);

/* For `return fail(err, format, ...)`. A failure exits with 1, and wrong usage with 2. */
#define fail(err, ...) (hr_cli_set_error(err, HR_ERROR_IO, __VA_ARGS__), false)
#define fail_usage(err, ...) (hr_cli_set_error(err, HR_ERROR_ARGUMENT, __VA_ARGS__), false)

/* Fails with "cannot <verb> <path>" and what errno says. */
void hr_cli_set_errno(hr_error *err, const char *verb, const char *path);
#define fail_errno(err, verb, path) (hr_cli_set_errno(err, verb, path), false)

/* Passes on what an allocator returned, and ends the program with a message if that is NULL. */
void *hr_cli_need(void *memory) __attribute__((returns_nonnull));

/* Zeroed memory and formatted text, both to be freed. */
void *hr_cli_alloc(size_t count, size_t size) __attribute__((returns_nonnull));
char *hr_cli_format(const char *format, ...) PRINTF(1) __attribute__((returns_nonnull));

/* Writes a file that appears whole or not at all, and that only its owner can read. */
bool hr_cli_replace_file(const char *path, bool (*write)(FILE *stream, void *user), void *user,
                         hr_error *err);

/* An environment variable, or NULL if it is unset or empty. */
const char *hr_cli_variable(const char *name);

/* Seconds on a monotonic clock. */
double hr_cli_now(void);

/* A byte count for people: hr_cli_size(n).text. */
typedef struct hr_cli_size_text {
    char text[24];
} hr_cli_size_text;
hr_cli_size_text hr_cli_size(double bytes);

/* Sorts the values, and interpolates between the two that lie around `share` of them. */
double hr_cli_quantile(double *values, size_t count, double share);

/* The length of the UTF-8 character that starts the text; 0 if the text ends inside one; or minus
 * the number of bytes that one U+FFFD should replace. */
int hr_cli_character(const char *text, size_t length);

#endif
