/* Which experts the cache keeps. The policy sees demands and sizes, but neither bytes nor clocks,
 * so the same demands always keep the same experts: biased routing is repeatable, and a trace can
 * be replayed without a model.
 *
 * An expert's index is layer * experts + id. The layers of a group compete for the same slots.
 */
#ifndef HR_STORE_POLICY_H
#define HR_STORE_POLICY_H

#include "base/base.h"

enum { HR_DECODE_ROWS = 16 }; /* more rows than this are taken for a prompt */

typedef struct hr_policy hr_policy;
typedef enum hr_policy_kind { HR_POLICY_LEARN, HR_POLICY_LRU } hr_policy_kind;

/* What the rows of one pass want of one layer. */
typedef struct hr_demand {
    uint32_t layer, rows;
    uint32_t count;
    const uint32_t *ids;  /* ascending */
    const uint32_t *uses; /* for each, the rows that chose it */
} hr_demand;

/* A row chooses `routes` of a layer's `experts`. There is room for `most_layers`, and none yet. */
hr_policy *hr_policy_create(uint32_t most_layers, uint32_t experts, uint32_t routes, hr_error *err);
void hr_policy_destroy(hr_policy *policy);

/* Both before the first demand. Passes visit layers in the order added; group < most_layers. */
void hr_policy_add_layer(hr_policy *policy, uint32_t group);
void hr_policy_set_kind(hr_policy *policy, hr_policy_kind kind);

/* After any of these three, evict until nothing is left to. */
void hr_policy_set_slots(hr_policy *policy, uint32_t group, size_t slots);
void hr_policy_note(hr_policy *policy, const hr_demand *demand);
/* Keeps an expert before any demand. `standing` runs from 1 for the hottest to 0. */
void hr_policy_seed(hr_policy *policy, size_t index, float standing);

/* Names an expert that the group no longer keeps; it may be one that was just demanded. False once
 * the kept ones fit. Unless the group has a slot for every expert, some slots are left spare, for
 * experts that only pass through and for guesses: at least a row's routes. */
bool hr_policy_evict(hr_policy *policy, uint32_t group, size_t *index);

/* For a caller that decides for itself what is kept. To observe is to note and keep nothing. */
void hr_policy_observe(hr_policy *policy, const hr_demand *demand);
void hr_policy_keep(hr_policy *policy, size_t index, bool kept);
double hr_policy_worth(const hr_policy *policy, size_t index);
/* The kept expert that would go first. False if the group keeps none. */
bool hr_policy_coldest(hr_policy *policy, uint32_t group, size_t *index);

/* By index. It lives as long as the policy. */
const bool *hr_policy_kept(const hr_policy *policy);

#endif
