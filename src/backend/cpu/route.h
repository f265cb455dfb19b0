/* Routing, and guessing at the next layer's. */
#ifndef HR_CPU_ROUTE_H
#define HR_CPU_ROUTE_H

#include "backend/cpu/cpu.h"

static inline uint32_t *hr_route_ids(hr_routes routes, size_t row) {
    return (uint32_t *)routes.ids.address + row * routes.ids.width;
}

/* The next layer's router, put to the rows that the present layer's experts read. */
typedef struct hr_guess {
    const hr_router *router; /* NULL if no layer follows */
    uint32_t layer;
    hr_input input;
    hr_operands operands;
    hr_buffer logits;
    uint32_t *ids; /* [ranks][rows] */
} hr_guess;

/* Takes the scratch, in a dry run too. */
void hr_cpu_prepare_guess(hr_pass *pass, const hr_experts *op, hr_guess *guess);

/* During the op's request. Does nothing if the cache wants no guess. */
void hr_cpu_guess(hr_pass *pass, const hr_guess *guess);

#endif
