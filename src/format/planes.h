/* Private to this room: gathers a stored tensor, and its scales and biases, into one matrix. */
#ifndef HR_FORMAT_PLANES_H
#define HR_FORMAT_PLANES_H

#include "format/catalogue.h"
#include "format/contents.h"

/* The tensor should hold `count` matrices of rows x cols. Gives the one numbered `index`. */
typedef struct hr_stack {
    uint32_t count, rows, cols, index;
} hr_stack;

bool hr_gather_planes(const hr_source *source, const hr_raw_tensor *stored, hr_stack stack,
                      hr_tensor *out, hr_error *err);

#endif
