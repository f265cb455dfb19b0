/* cmocka, with the headers that it needs first, and seeded random numbers. */
#ifndef HR_TESTS_UNIT_H
#define HR_TESTS_UNIT_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

/* Fails with the library's own message. */
#define assert_ok(call, err)                                                                       \
    do {                                                                                           \
        if (!(call)) fail_msg("%s", (err).message);                                                \
    } while (0)

/* The high half of Knuth's MMIX generator. */
static inline uint32_t random_bits(uint64_t *seed) {
    *seed = *seed * 6364136223846793005U + 1442695040888963407U;
    return (uint32_t)(*seed >> 32);
}

/* Uniform in [-1, 1). */
static inline float random_float(uint64_t *seed) {
    return (float)(random_bits(seed) >> 8) * 0x1p-23F - 1;
}

#endif
