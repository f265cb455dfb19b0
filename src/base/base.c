#include "base/base.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

const char *hr_version(void) {
    return HR_VERSION;
}

static void keep_to_one_line(char *message) {
    for (; *message; message++)
        if ((unsigned char)*message < ' ' || *message == '\x7f') *message = '?';
}

void hr_set_error(hr_error *err, hr_status status, const char *format, ...) {
    if (!err) return;
    va_list args;
    va_start(args, format);
    vsnprintf(err->message, sizeof err->message, format, args);
    va_end(args);
    keep_to_one_line(err->message);
    err->status = status;
}

void hr_prefix_error(hr_error *err, const char *format, ...) {
    if (!err) return;
    hr_error cause = *err;
    char prefix[sizeof err->message / 2];
    va_list args;
    va_start(args, format);
    vsnprintf(prefix, sizeof prefix, format, args);
    va_end(args);
    hr_set_error(err, cause.status, "%s: %s", prefix, cause.message);
}

static void fail_allocation(size_t count, size_t size, hr_error *err) {
    hr_set_error(err, HR_ERROR_MEMORY,
                 "out of memory for %zu items of %zu bytes; close other programs or lower --mem",
                 count, size);
}

void *hr_alloc(size_t count, size_t size, hr_error *err) {
    void *memory = calloc(HR_MAX(count, 1), HR_MAX(size, 1));
    if (!memory) fail_allocation(count, size, err);
    return memory;
}

bool hr_grow(void *array, size_t *capacity, size_t needed, size_t size, hr_error *err) {
    if (needed <= *capacity) return true;
    size_t count = HR_MAX(HR_MAX(needed, 8), *capacity * 2);
    void *items;
    memcpy(&items, array, sizeof items);
    items = reallocarray(items, count, size);
    if (!items) {
        fail_allocation(count, size, err);
        return false;
    }
    memcpy(array, &items, sizeof items);
    *capacity = count;
    return true;
}

void hr_free(void *memory) {
    free(memory);
}

void hr_copy_sized(void *to, const void *from) {
    size_t common = HR_MIN(*(const size_t *)to, *(const size_t *)from), head = sizeof(size_t);
    if (common > head) memcpy((char *)to + head, (const char *)from + head, common - head);
}

bool hr_take_sized(void *to, const void *from, const char *type, hr_error *err) {
    enum { MOST_BYTES = 4096 };
    size_t size = *(const size_t *)from;
    if (size <= sizeof size || size > MOST_BYTES)
        return hr_fail(err, HR_ERROR_ARGUMENT, "%s has no valid size; start from HR_INIT(%s)", type,
                       type);
    for (size_t at = *(const size_t *)to; at < size; at++)
        if (((const uint8_t *)from)[at])
            return hr_fail(err, HR_ERROR_UNSUPPORTED,
                           "%s sets a field that headrace %s lacks; upgrade the library", type,
                           HR_VERSION);
    hr_copy_sized(to, from);
    return true;
}

hr_size_text hr_size(uint64_t bytes) {
    hr_size_text size;
    if (bytes >= HR_GIB)
        snprintf(size.text, sizeof size.text, "%gG", ceil((double)bytes / HR_GIB * 100) / 100);
    else if (bytes >= HR_MIB)
        snprintf(size.text, sizeof size.text, "%zuM", hr_div_up(bytes, HR_MIB));
    else
        snprintf(size.text, sizeof size.text, "%zuK", hr_div_up(bytes, HR_KIB));
    return size;
}

static int ascending(const void *left, const void *right) {
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

void hr_sort_doubles(double *values, size_t count) {
    if (count) qsort(values, count, sizeof *values, ascending);
}

double hr_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}
