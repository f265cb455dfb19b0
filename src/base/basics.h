/* Small arithmetic. Kernels need no more of the base, and so do not depend on the public header. */
#ifndef HR_BASE_BASICS_H
#define HR_BASE_BASICS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define HR_COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define HR_MIN(a, b) ((a) < (b) ? (a) : (b))
#define HR_MAX(a, b) ((a) > (b) ? (a) : (b))
#define HR_KIB ((size_t)1 << 10)
#define HR_MIB ((size_t)1 << 20)
#define HR_GIB ((size_t)1 << 30)

static inline size_t hr_div_up(size_t value, size_t unit) {
    return (value + unit - 1) / unit;
}

static inline size_t hr_round_up(size_t value, size_t unit) {
    return hr_div_up(value, unit) * unit;
}

#endif
