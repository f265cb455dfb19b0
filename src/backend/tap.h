/* Taps: how calibration, healing and dumps look inside a pass, whatever the family.
 *
 * A back end with a tap copies what it is about to multiply into floats that the host can read, and
 * calls the tap on the thread that runs the pass. The rows are valid during the call only. A tap
 * changes no result, and a back end without one does no work and takes no memory for it.
 */
#ifndef HR_BACKEND_TAP_H
#define HR_BACKEND_TAP_H

#include "store/weights.h"

typedef struct hr_rows {
    const float *values;
    size_t stride; /* floats from one row to the next */
    uint32_t count, width;
} hr_rows;

static inline const float *hr_rows_at(hr_rows rows, size_t row) {
    return rows.values + row * rows.stride;
}

/* A layer's experts, once they have run. A pair is row * routes + route. */
typedef struct hr_tapped_experts {
    uint32_t layer, routes;
    hr_rows input;
    const uint32_t *ids;       /* [pairs] */
    const float *weights;      /* [pairs] */
    const uint32_t *result_of; /* [pairs]: the row of `results` */
    hr_rows results;           /* the experts' outputs, not yet weighted */

    /* Without a shared expert these are empty. */
    hr_rows shared_hidden, shared_results;
    const float *shared_gate; /* [rows], before the sigmoid */
} hr_tapped_experts;

/* Any of the functions may be NULL. */
typedef struct hr_tap {
    /* The input of a resident matrix. */
    void (*product)(void *user, const hr_weight *weight, hr_rows input);
    /* The input of a routed expert's down matrix: all its rows of the batch, in their order. */
    void (*expert_hidden)(void *user, uint32_t layer, uint32_t expert, hr_rows hidden);
    /* Returning false, with an error, fails the pass. */
    bool (*experts)(void *user, const hr_tapped_experts *layer, hr_error *err);
    void *user;
} hr_tap;

/* Writes the weighted sum of one row's routed experts. */
void hr_tapped_routed(const hr_tapped_experts *layer, size_t row, float *out);

/* The weight of one row's shared expert. */
float hr_tapped_shared_weight(const hr_tapped_experts *layer, size_t row);

#endif
