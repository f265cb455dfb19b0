/* What every room uses: errors, checked allocation and the clock. */
#ifndef HR_BASE_H
#define HR_BASE_H

#include "base/basics.h"
#include "headrace.h"

#define HR_PRINTF(format_at) __attribute__((format(printf, format_at, (format_at) + 1)))

/* Fills *err, if there is one. Control characters become '?': names come from untrusted files. */
void hr_set_error(hr_error *err, hr_status status, const char *format, ...) HR_PRINTF(3);

/* Puts "<text>: " in front of the message in *err. */
void hr_prefix_error(hr_error *err, const char *format, ...) HR_PRINTF(2);

/* For `return hr_fail(err, status, format, ...)`. A macro, so that analysers see the false. */
#define hr_fail(...) (hr_set_error(__VA_ARGS__), false)

/* Zeroed heap memory, or NULL and an error. Release it with free. */
void *hr_alloc(size_t count, size_t size, hr_error *err);

/* Makes room for `needed` items in a heap array, doubling it. `array` is the address of the
 * array's pointer. New items are not zeroed. A failure leaves the array as it was. */
bool hr_grow(void *array, size_t *capacity, size_t needed, size_t size, hr_error *err);

/* Copies a public struct between versions: as much as both sides have, leaving `size` alone. */
void hr_copy_sized(void *to, const void *from);

/* Copies in a caller's settings. Refuses a struct whose `size` was never set, and one from a later
 * release that sets a field unknown here: ignoring either could lose a limit. */
bool hr_take_sized(void *to, const void *from, const char *type, hr_error *err);

/* A byte count for messages, rounded up and spelled as --mem takes it: hr_size(n).text. */
typedef struct hr_size_text {
    char text[24];
} hr_size_text;
hr_size_text hr_size(uint64_t bytes);

/* Ascending. `values` may be NULL if there are none. */
void hr_sort_doubles(double *values, size_t count);

/* Seconds on a monotonic clock. */
double hr_now(void);

#endif
