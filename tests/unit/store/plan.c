#include <string.h>

#include "store/plan.h"
#include "unit.h"

static size_t batch_bytes(void *user, uint32_t rows) {
    (void)user;
    return 4 * HR_MIB + (size_t)rows * 150000;
}

/* About those of a 35B model. */
static const hr_needs typical = {.process = 60 * HR_MIB,
                                 .weights = 1300 * HR_MIB,
                                 .tables = 400 * HR_MIB,
                                 .cache_least = 34 * HR_MIB,
                                 .cache_full = 18 * HR_GIB,
                                 .session = 64 * HR_MIB,
                                 .page = 5 * HR_MIB,
                                 .batch_bytes = batch_bytes,
                                 .trained_context = 262144,
                                 .sessions = 1};

static void every_plan_keeps_its_promise(void **state) {
    (void)state;
    uint64_t seed = 1;
    int accepted = 0;
    for (int round = 0; round < 5000; round++) {
        hr_needs needs = typical;
        needs.sessions += random_bits(&seed) % 3;
        needs.context = round % 2 ? random_bits(&seed) % 100000 : 0;
        needs.batch = round % 3 ? 0 : random_bits(&seed) % 5000;
        uint64_t budget = HR_GIB + (random_bits(&seed) % (24 * 1024) >> round % 5) * HR_MIB;
        hr_plan plan;
        if (!hr_make_plan(&needs, budget, false, &plan, NULL)) {
            assert_true(plan.least_budget > budget);
            budget = plan.least_budget;
            assert_true(hr_make_plan(&needs, budget, false, &plan, NULL));
        } else {
            accepted++;
        }
        size_t pages = hr_div_up(plan.context, HR_PAGE_TOKENS);
        size_t sessions = needs.sessions * (needs.session + pages * needs.page);
        assert_int_equal(needs.process + needs.weights + plan.pool +
                             (plan.holds_tables ? needs.tables : 0),
                         budget);
        assert_true(needs.cache_least + sessions +
                        batch_bytes(NULL, HR_MIN(plan.batch, HR_LEAST_BATCH)) <=
                    plan.pool);
        assert_true(needs.cache_least + needs.session + batch_bytes(NULL, plan.batch) <= plan.pool);
        assert_true(needs.context ? plan.context == needs.context : plan.context <= 262144);
        if (plan.resident) assert_true(needs.cache_full + needs.session <= plan.pool);
    }
    assert_in_range(accepted, 1000, 4900);
}

static void a_refusal_names_the_smallest_budget(void **state) {
    (void)state;
    hr_plan plan;
    hr_error err;
    assert_false(hr_make_plan(&typical, HR_GIB, false, &plan, &err));
    assert_int_equal(err.status, HR_ERROR_MEMORY);
    assert_non_null(strstr(err.message, "--mem 1.48G"));
}

static void an_earlier_peak_counts(void **state) {
    (void)state;
    hr_needs needs = typical;
    needs.opening_peak = 3 * HR_GIB;
    hr_plan plan;
    assert_false(hr_make_plan(&needs, 2 * HR_GIB, false, &plan, NULL));
    assert_true(plan.least_budget >= 3 * HR_GIB);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(every_plan_keeps_its_promise),
                                       cmocka_unit_test(a_refusal_names_the_smallest_budget),
                                       cmocka_unit_test(an_earlier_peak_counts)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
