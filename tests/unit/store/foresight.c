/* Look-ahead's choice of width, against made-up disks with a lot of noise. */
#include "store/foresight.h"
#include "unit.h"

/* Milliseconds a miss, by width. */
static const double roomy[HR_WIDTHS] = {1.0, 0.7, 0.55, 0.4, 0.2};
static const double saturated[HR_WIDTHS] = {1.0, 1.25, 1.4, 1.6, 2.2};
static const double between[HR_WIDTHS] = {1.0, 0.8, 0.5, 0.75, 1.1};

/* The share of the layers that get `width`. */
static double run(hr_foresight *f, const double *costs, double slowness, int layers,
                  hr_width width) {
    uint64_t seed = f->random + 1;
    int count = 0;
    for (int i = 0; i < layers; i++) {
        hr_width chosen = hr_foresight_choose(f);
        size_t misses = random_bits(&seed) % 6;
        double noise = random_bits(&seed) % 100 ? 1 + 0.8 * random_float(&seed) : 20;
        hr_foresight_charge(f, chosen, 1e-3 * slowness * noise * costs[chosen] * (double)misses,
                            misses);
        count += chosen == width;
    }
    return (double)count / layers;
}

static void settles_on(hr_foresight *f, const double *costs, hr_width best) {
    run(f, costs, 1, 8000, best);
    assert_true(run(f, costs, 1, 4000, best) > 0.8);
}

static void it_backs_off_and_comes_back(void **state) {
    (void)state;
    hr_foresight f = HR_FORESIGHT_INIT;
    settles_on(&f, saturated, HR_NO_GUESS);
    settles_on(&f, roomy, HR_WIDE_GUESS);
    settles_on(&f, between, HR_SHORT_GUESS);
    settles_on(&f, saturated, HR_NO_GUESS);
}

/* The first reads fill new memory, which a virtual machine can make thirty times as slow. */
static void a_slow_start_misleads_nothing(void **state) {
    (void)state;
    for (uint64_t seed = 0; seed < 20; seed++) {
        hr_foresight f = HR_FORESIGHT_INIT;
        f.random = seed;
        run(&f, roomy, 30, 400, HR_NO_GUESS);
        assert_true(run(&f, roomy, 1, 4000, HR_NO_GUESS) < 0.25);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(it_backs_off_and_comes_back),
        cmocka_unit_test(a_slow_start_misleads_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
