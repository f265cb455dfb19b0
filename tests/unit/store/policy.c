/* The policy on made-up texts, each of which only one kind of memory can foresee. */
#include <string.h>

#include "store/policy.h"
#include "unit.h"

enum { LAYERS = 6, EXPERTS = 64, ROUTES = 4, ALL = LAYERS * EXPERTS };

typedef struct text {
    uint64_t seed;
    uint32_t token;
    uint32_t (*choose)(struct text *t, uint32_t route); /* an id that is route modulo ROUTES */
} text;

/* A few favourites, among choices that say nothing of the future. */
static uint32_t by_habit(text *t, uint32_t route) {
    uint32_t bits = random_bits(&t->seed);
    return route + ROUTES * (bits % 2 ? bits / 2 % 3 : bits / 2 % (EXPERTS / ROUTES));
}

/* No favourites, but each expert serves for some tokens on end. */
static uint32_t by_topic(text *t, uint32_t route) {
    return route + ROUTES * ((t->token + route) / 5 % (EXPERTS / ROUTES));
}

static hr_policy *make_policy(hr_policy_kind kind, size_t slots) {
    hr_policy *policy = hr_policy_create(LAYERS, EXPERTS, ROUTES, NULL);
    hr_policy_set_kind(policy, kind);
    for (size_t layer = 0; layer < LAYERS; layer++)
        hr_policy_add_layer(policy, 0);
    hr_policy_set_slots(policy, 0, slots);
    return policy;
}

static size_t count_kept(const hr_policy *policy, size_t first, size_t end) {
    size_t count = 0;
    for (size_t i = first; i < end; i++)
        count += hr_policy_kept(policy)[i];
    return count;
}

static void note(hr_policy *policy, const hr_demand *demand) {
    hr_policy_note(policy, demand);
    for (size_t index; hr_policy_evict(policy, 0, &index);)
        assert_false(hr_policy_kept(policy)[index]);
}

static double hit_rate(hr_policy *policy, text *t, uint32_t tokens, uint32_t layers) {
    size_t hits = 0;
    for (uint32_t end = t->token + tokens; t->token < end; t->token++)
        for (uint32_t layer = 0; layer < layers; layer++) {
            uint32_t ids[ROUTES], uses[ROUTES];
            for (uint32_t route = 0; route < ROUTES; route++) {
                ids[route] = t->choose(t, route);
                uses[route] = 1;
                hits += hr_policy_kept(policy)[layer * EXPERTS + ids[route]];
            }
            note(policy, &(hr_demand){layer, 1, ROUTES, ids, uses});
        }
    return (double)hits / (tokens * layers * ROUTES);
}

static double fresh_hit_rate(hr_policy_kind kind, size_t slots, text t) {
    hr_policy *policy = make_policy(kind, slots);
    double rate = hit_rate(policy, &t, 400, LAYERS);
    assert_true(count_kept(policy, 0, ALL) <= slots - ROUTES);
    hr_policy_destroy(policy);
    return rate;
}

static void habits_are_learnt(void **state) {
    (void)state;
    text t = {.seed = 1, .choose = by_habit}; /* its 12 favourites of a layer take 59% */
    assert_true(fresh_hit_rate(HR_POLICY_LEARN, 80, t) > 0.52);
    assert_true(fresh_hit_rate(HR_POLICY_LRU, 80, t) < 0.45);
}

static void topics_are_followed(void **state) {
    (void)state;
    text t = {.choose = by_topic}; /* four choices in five repeat the last token's */
    assert_true(fresh_hit_rate(HR_POLICY_LEARN, 40, t) > 0.77);
}

static void a_cache_smaller_than_a_token_still_hits(void **state) {
    (void)state;
    text t = {.choose = by_topic};
    assert_true(fresh_hit_rate(HR_POLICY_LEARN, 16, t) > 0.3);
    assert_true(fresh_hit_rate(HR_POLICY_LRU, 16, t) == 0);
}

static double loss_to_a_prompt(hr_policy_kind kind) {
    hr_policy *policy = make_policy(kind, 80);
    text t = {.seed = 1, .choose = by_habit};
    hit_rate(policy, &t, 200, LAYERS);
    bool before[ALL];
    memcpy(before, hr_policy_kept(policy), sizeof before);
    uint32_t ids[EXPERTS], uses[EXPERTS];
    for (uint32_t id = 0; id < EXPERTS; id++) {
        ids[id] = id;
        uses[id] = 4096 * ROUTES / EXPERTS;
    }
    for (uint32_t layer = 0; layer < LAYERS; layer++)
        note(policy, &(hr_demand){layer, 4096, EXPERTS, ids, uses});
    size_t kept = 0, lost = 0;
    for (size_t i = 0; i < ALL; i++) {
        kept += before[i];
        lost += before[i] && !hr_policy_kept(policy)[i];
    }
    hr_policy_destroy(policy);
    return (double)lost / (double)kept;
}

static void the_hot_set_survives_a_prompt(void **state) {
    (void)state;
    assert_true(loss_to_a_prompt(HR_POLICY_LEARN) < 0.3);
    assert_true(loss_to_a_prompt(HR_POLICY_LRU) > 0.7);
}

static void a_resting_layer_gives_up_its_slots(void **state) {
    (void)state;
    hr_policy *policy = make_policy(HR_POLICY_LEARN, 80);
    text t = {.seed = 1, .choose = by_habit};
    hit_rate(policy, &t, 50, LAYERS);
    assert_true(count_kept(policy, ALL - EXPERTS, ALL) > 5);
    hit_rate(policy, &t, 1000, LAYERS - 1);
    assert_int_equal(count_kept(policy, ALL - EXPERTS, ALL), 0);
    hr_policy_destroy(policy);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(habits_are_learnt),
        cmocka_unit_test(topics_are_followed),
        cmocka_unit_test(a_cache_smaller_than_a_token_still_hits),
        cmocka_unit_test(the_hot_set_survives_a_prompt),
        cmocka_unit_test(a_resting_layer_gives_up_its_slots),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
