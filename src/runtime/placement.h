/* A model on a card: which weights go there, the plan for its memory, and loading it. */
#ifndef HR_RUNTIME_PLACEMENT_H
#define HR_RUNTIME_PLACEMENT_H

#include "store/store.h"

typedef struct hr_placement {
    hr_needs needs; /* sessions and batches are the card's */
    hr_plan plan;
} hr_placement;

/* Gives the store the back end's card, and plans. `needs` comes as the CPU's would, and is left as
 * what remains for RAM. */
bool hr_plan_card(hr_model *model, const hr_model_options *options, hr_needs *needs, hr_error *err);

/* Sends all of a list to the card, as far as its weights can do without RAM. */
void hr_prefer_card(hr_weights *weights);

/* Once RAM has its weights and its pool. */
bool hr_load_card(hr_model *model, hr_meter *meter, hr_error *err);

#endif
