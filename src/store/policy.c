/* An expert's worth is the chance that its layer's next row chooses it.
 *
 * That is estimated as a blend of how often it was chosen over several spans of time, from the last
 * token alone (recency) to thousands (frequency). Each layer learns its own blend, by moving weight
 * to the spans that foresaw what was then chosen. The expert to go is the one that promises the
 * fewest hits for the time that it would hold its slot: its worth over the layers until its turn.
 */
#include "store/policy.h"

#include <assert.h>
#include <math.h>
#include <stdlib.h>

static const float span_tokens[] = {1, 3, 12, 96, 2048};

enum {
    SPANS = HR_COUNT(span_tokens),
    PROMPT_TOKENS = 24, /* the most that one pass counts for, so that no prompt wipes the past */
    SEED_TOKENS = 64,   /* what a profile counts for */
    SPARE_SHARE = 12,   /* one slot in so many may be spare */
    UNKNOWN = -1,
};

#define LEARNING_RATE (1.0F / 48)
#define LEAST_WEIGHT 1e-4F /* is added at each step, so that a span can come back */
#define LEAST_RATE 1e-12F  /* likewise, to keep clear of denormal numbers, which are slow */

typedef struct history {
    float rate[SPANS]; /* choices a row */
} history;

typedef struct layer_state {
    uint32_t group;
    uint32_t kept;
    int coldest;             /* of the kept, or UNKNOWN */
    float tokens;            /* seen so far, up to the longest span */
    float weight[SPANS + 1]; /* the last is that of pure chance */
} layer_state;

typedef struct group_state {
    size_t experts, slots, kept;
} group_state;

struct hr_policy {
    hr_policy_kind kind;
    uint32_t layer_count, experts, routes;
    uint32_t layer, rows; /* of the last demand */
    uint64_t demands;
    layer_state *layers;
    group_state *groups;
    history *histories;
    double *worth;
    bool *kept;
};

hr_policy *hr_policy_create(uint32_t most_layers, uint32_t experts, uint32_t routes,
                            hr_error *err) {
    size_t count = (size_t)most_layers * experts;
    hr_policy *p = hr_alloc(1, sizeof *p, err);
    if (!p) return NULL;
    *p = (hr_policy){.experts = experts, .routes = routes, .rows = 1};
    if ((p->layers = hr_alloc(most_layers, sizeof *p->layers, err)) &&
        (p->groups = hr_alloc(most_layers, sizeof *p->groups, err)) &&
        (p->histories = hr_alloc(count, sizeof *p->histories, err)) &&
        (p->worth = hr_alloc(count, sizeof *p->worth, err)) &&
        (p->kept = hr_alloc(count, sizeof *p->kept, err)))
        return p;
    hr_policy_destroy(p);
    return NULL;
}

void hr_policy_destroy(hr_policy *policy) {
    if (!policy) return;
    free(policy->layers);
    free(policy->groups);
    free(policy->histories);
    free(policy->worth);
    free(policy->kept);
    free(policy);
}

void hr_policy_add_layer(hr_policy *policy, uint32_t group) {
    policy->layer = policy->layer_count++;
    layer_state *l = &policy->layers[policy->layer];
    *l = (layer_state){.group = group, .coldest = UNKNOWN};
    for (size_t s = 0; s <= SPANS; s++)
        l->weight[s] = 1.0F / (SPANS + 1);
    policy->groups[group].experts += policy->experts;
}

void hr_policy_set_kind(hr_policy *policy, hr_policy_kind kind) {
    policy->kind = kind;
}

void hr_policy_set_slots(hr_policy *policy, uint32_t group, size_t slots) {
    policy->groups[group].slots = slots;
}

const bool *hr_policy_kept(const hr_policy *policy) {
    return policy->kept;
}

void hr_policy_keep(hr_policy *policy, size_t index, bool kept) {
    layer_state *l = &policy->layers[index / policy->experts];
    int change = kept - policy->kept[index];
    policy->kept[index] = kept;
    l->kept += (uint32_t)change;
    l->coldest = UNKNOWN;
    policy->groups[l->group].kept += (size_t)change;
}

/* ---- Worth --------------------------------------------------------------------------------- */

static float pure_chance(const hr_policy *p) {
    return (float)p->routes / (float)p->experts;
}

static float blend(const hr_policy *p, const layer_state *l, const history *h) {
    float chance = l->weight[SPANS] * pure_chance(p);
    for (size_t s = 0; s < SPANS; s++)
        chance += l->weight[s] * h->rate[s];
    return chance;
}

/* One step of online expectation-maximisation: each choice is credited to the spans in the measure
 * that they foresaw it. */
static void learn(hr_policy *p, const hr_demand *d) {
    layer_state *l = &p->layers[d->layer];
    float credit[SPANS + 1] = {0};
    for (size_t i = 0; i < d->count; i++) {
        const history *h = &p->histories[(size_t)d->layer * p->experts + d->ids[i]];
        float share = (float)d->uses[i] / (float)(d->rows * p->routes) / blend(p, l, h);
        for (size_t s = 0; s <= SPANS; s++)
            credit[s] += share * l->weight[s] * (s < SPANS ? h->rate[s] : pure_chance(p));
    }
    for (size_t s = 0; s <= SPANS; s++)
        l->weight[s] += LEARNING_RATE * (credit[s] - l->weight[s]) + LEAST_WEIGHT;
}

/* A span that is longer than the past so far holds the plain mean of that past. */
static void remember(hr_policy *p, const hr_demand *d) {
    layer_state *l = &p->layers[d->layer];
    history *histories = &p->histories[(size_t)d->layer * p->experts];
    float tokens = (float)HR_MIN(d->rows, PROMPT_TOKENS), news[SPANS];
    l->tokens = fminf(l->tokens + tokens, span_tokens[SPANS - 1]);
    for (size_t s = 0; s < SPANS; s++)
        news[s] = tokens / fminf(l->tokens, span_tokens[s] + tokens - 1);
    for (size_t id = 0; id < p->experts; id++)
        for (size_t s = 0; s < SPANS; s++)
            histories[id].rate[s] = histories[id].rate[s] * (1 - news[s]) + LEAST_RATE;
    for (size_t i = 0; i < d->count; i++)
        for (size_t s = 0; s < SPANS; s++)
            histories[d->ids[i]].rate[s] += news[s] * (float)d->uses[i] / (float)d->rows;
    for (size_t id = 0; id < p->experts; id++)
        p->worth[(size_t)d->layer * p->experts + id] = blend(p, l, &histories[id]);
    l->coldest = UNKNOWN;
}

/* A layer that passes leave out, as a resting drafter's, must not hold on to its slots. */
static void age_skipped_layers(hr_policy *p, uint32_t next) {
    if (next == p->layer) return;
    for (uint32_t l = (p->layer + 1) % p->layer_count; l != next; l = (l + 1) % p->layer_count)
        remember(p, &(hr_demand){.layer = l, .rows = 1});
}

void hr_policy_observe(hr_policy *policy, const hr_demand *demand) {
    assert(demand->rows && demand->layer < policy->layer_count);
    if (policy->kind == HR_POLICY_LEARN) {
        age_skipped_layers(policy, demand->layer);
        if (demand->rows <= HR_DECODE_ROWS) learn(policy, demand);
        remember(policy, demand);
    }
    policy->layer = demand->layer;
    policy->rows = demand->rows;
    policy->demands++;
    double *worth = &policy->worth[(size_t)demand->layer * policy->experts];
    for (size_t i = 0; policy->kind == HR_POLICY_LRU && i < demand->count; i++)
        worth[demand->ids[i]] = (double)policy->demands + 1;
    policy->layers[demand->layer].coldest = UNKNOWN;
}

void hr_policy_note(hr_policy *policy, const hr_demand *demand) {
    hr_policy_observe(policy, demand);
    for (size_t i = 0; i < demand->count; i++)
        hr_policy_keep(policy, (size_t)demand->layer * policy->experts + demand->ids[i], true);
}

double hr_policy_worth(const hr_policy *policy, size_t index) {
    return policy->worth[index];
}

/* A profile gives an order but no rates, so these fall evenly from twice the mean to none. */
void hr_policy_seed(hr_policy *policy, size_t index, float standing) {
    float rate = fminf(2 * standing * pure_chance(policy), 1);
    for (size_t s = 0; s < SPANS; s++)
        policy->histories[index].rate[s] = rate;
    policy->worth[index] = rate;
    policy->layers[index / policy->experts].tokens = SEED_TOKENS;
    hr_policy_keep(policy, index, true);
}

/* ---- Eviction ------------------------------------------------------------------------------ */

/* A pass can use spare slots for one layer's misses and the next one's guesses. */
static size_t room(const hr_policy *p, const group_state *g) {
    if (g->slots >= g->experts) return g->experts;
    size_t useful = HR_MIN((size_t)2 * p->rows * p->routes, p->experts);
    size_t spare = HR_MAX(HR_MIN(useful, g->slots / SPARE_SHARE), p->routes);
    return g->slots - HR_MIN(spare, g->slots);
}

static size_t coldest_of(hr_policy *p, uint32_t layer) {
    layer_state *l = &p->layers[layer];
    size_t first = (size_t)layer * p->experts;
    if (l->coldest != UNKNOWN) return first + (size_t)l->coldest;
    double least = INFINITY;
    for (size_t id = 0; id < p->experts; id++) {
        if (!p->kept[first + id] || p->worth[first + id] >= least) continue;
        least = p->worth[first + id];
        l->coldest = (int)id;
    }
    return first + (size_t)l->coldest;
}

bool hr_policy_coldest(hr_policy *policy, uint32_t group, size_t *index) {
    bool by_turn = policy->kind == HR_POLICY_LEARN && policy->demands;
    double least = INFINITY;
    for (uint32_t wait = policy->layer_count; wait; wait--) {
        uint32_t layer = (policy->layer + wait) % policy->layer_count;
        if (policy->layers[layer].group != group || !policy->layers[layer].kept) continue;
        size_t candidate = coldest_of(policy, layer);
        double promise = policy->worth[candidate] / (by_turn ? wait : 1);
        if (promise >= least) continue;
        least = promise;
        *index = candidate;
    }
    return policy->groups[group].kept;
}

bool hr_policy_evict(hr_policy *policy, uint32_t group, size_t *index) {
    if (policy->groups[group].kept <= room(policy, &policy->groups[group]) ||
        !hr_policy_coldest(policy, group, index))
        return false;
    hr_policy_keep(policy, *index, false);
    return true;
}
