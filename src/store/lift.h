/* Resident weights on their way into a card's memory. */
#ifndef HR_STORE_LIFT_H
#define HR_STORE_LIFT_H

#include "store/card.h"
#include "store/weights.h"

enum { HR_LIFT_BUFFER = 16 << 20 }; /* the RAM that a lift takes while it lasts */

/* What a plane of that size takes of a card's memory. */
size_t hr_lifted_span(size_t bytes);

size_t hr_weight_lifted_bytes(const hr_weight *weight);

/* Of those whose home is not RAM alone. */
size_t hr_weights_lifted_bytes(const hr_weights *weights);

/* Puts those into `memory`: from RAM if they are loaded, else from their files. */
bool hr_weights_lift(hr_weights *weights, hr_card *card, uint8_t *memory, hr_reader *reader,
                     hr_meter *meter, hr_error *err);

/* Forgets where they were put. */
void hr_weights_lower(hr_weights *weights);

#endif
