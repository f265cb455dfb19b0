#include "support.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

void hr_cli_set_error(hr_error *err, hr_status status, const char *format, ...) {
    hr_error next = {.status = status}; /* the old message may be an argument */
    va_list args;
    va_start(args, format);
    vsnprintf(next.message, sizeof next.message, format, args);
    va_end(args);
    *err = next;
}

void hr_cli_set_errno(hr_error *err, const char *verb, const char *path) {
    int cause = errno;
    const char *advice = cause == ENOSPC || cause == EDQUOT ? "; free some space and try again"
                         : cause == ENOENT                  ? "; check the path"
                                                            : "";
    hr_cli_set_error(err, HR_ERROR_IO, "cannot %s %s: %s%s", verb, path, strerror(cause), advice);
}

void *hr_cli_need(void *memory) {
    if (memory) return memory;
    fputs("headrace: out of memory; close other programs or lower --mem\n", stderr);
    exit(EXIT_FAILURE);
}

void *hr_cli_alloc(size_t count, size_t size) {
    return hr_cli_need(calloc(count ? count : 1, size));
}

char *hr_cli_format(const char *format, ...) {
    char *text;
    va_list args;
    va_start(args, format);
    if (vasprintf(&text, format, args) < 0) text = NULL;
    va_end(args);
    return hr_cli_need(text);
}

bool hr_cli_replace_file(const char *path, bool (*write)(FILE *stream, void *user), void *user,
                         hr_error *err) {
    char *unfinished = hr_cli_format("%s.XXXXXX", path);
    int descriptor = mkstemp(unfinished);
    FILE *stream = descriptor < 0 ? NULL : hr_cli_need(fdopen(descriptor, "w"));
    bool ok = (stream && write(stream, user) && !fflush(stream) && !fsync(descriptor) &&
               !rename(unfinished, path)) ||
              fail_errno(err, "write", path);
    if (stream) fclose(stream);
    if (stream && !ok) unlink(unfinished);
    free(unfinished);
    return ok;
}

const char *hr_cli_variable(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

double hr_cli_now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

hr_cli_size_text hr_cli_size(double bytes) {
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB"};
    size_t unit = 0;
    for (; bytes >= 1024 && unit + 1 < COUNT(units); unit++)
        bytes /= 1024;
    int decimals = unit == 0 || bytes >= 100 ? 0 : bytes >= 10 ? 1 : 2;
    hr_cli_size_text size;
    snprintf(size.text, sizeof size.text, "%.*f %s", decimals, bytes, units[unit]);
    return size;
}

static int compare_doubles(const void *left, const void *right) {
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

double hr_cli_quantile(double *values, size_t count, double share) {
    qsort(values, count, sizeof *values, compare_doubles);
    double position = share * (double)(count - 1);
    size_t below = (size_t)position;
    if (position == (double)below) return values[below];
    return values[below] + (position - (double)below) * (values[below + 1] - values[below]);
}

int hr_cli_character(const char *text, size_t length) {
    const unsigned char *bytes = (const unsigned char *)text;
    unsigned lead = bytes[0];
    if (lead < 0x80) return 1;
    if (lead < 0xc2 || lead > 0xf4) return -1;
    int size = lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4;
    /* The second byte's range rules out long forms, surrogates and what lies past U+10FFFF. */
    unsigned least = lead == 0xe0 ? 0xa0 : lead == 0xf0 ? 0x90 : 0x80;
    unsigned most = lead == 0xed ? 0x9f : lead == 0xf4 ? 0x8f : 0xbf;
    for (int i = 1; i < size; i++, least = 0x80, most = 0xbf) {
        if ((size_t)i == length) return 0;
        if (bytes[i] < least || bytes[i] > most) return -i;
    }
    return size;
}
