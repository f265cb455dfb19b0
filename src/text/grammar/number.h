/* A JSON number, a byte at a time. A byte is taken only if the number can still end in range. */
#ifndef HR_GRAMMAR_NUMBER_H
#define HR_GRAMMAR_NUMBER_H

#include "base/basics.h"

/* Both ends are included, and may be infinite. */
typedef struct hr_range {
    double least, most;
    bool integer;
} hr_range;

/* Starts from zero. */
typedef struct hr_number {
    uint64_t digits; /* so far, as an integer */
    uint8_t phase, count, decimals, negative;
    uint32_t unused; /* no padding, so that numbers compare as bytes */
} hr_number;

bool hr_range_is_empty(const hr_range *range);
bool hr_number_step(hr_number *number, const hr_range *range, int byte);
bool hr_number_is_whole(const hr_number *number, const hr_range *range);

#endif
