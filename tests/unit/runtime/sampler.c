/* The sampler against a plain version that sorts the whole vocabulary. */
#include "unit.h"

#include "backend/sift.h"
#include "runtime/sampler.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_VOCABULARY = 3001, DRAWS = 20000 };

typedef struct entry {
    double weight;
    float logit;
    hr_token token;
} entry;

static int likeliest_first(const void *left, const void *right) {
    const entry *a = left, *b = right;
    if (a->logit != b->logit) return a->logit < b->logit ? 1 : -1;
    return a->token - b->token;
}

static double total_weight(const entry *entries, size_t count) {
    double total = 0;
    for (size_t i = 0; i < count; i++)
        total += entries[i].weight;
    return total;
}

static void plain_distribution(const hr_sampling *s, const float *logits, size_t count,
                               double *probabilities) {
    static entry entries[MAX_VOCABULARY];
    memset(probabilities, 0, count * sizeof *probabilities);
    for (size_t i = 0; i < count; i++)
        entries[i] = (entry){0, logits[i], (hr_token)i};
    qsort(entries, count, sizeof *entries, likeliest_first);
    if (s->temperature == 0) {
        probabilities[entries[0].token] = 1;
        return;
    }
    if (s->top_k) count = HR_MIN(count, s->top_k);
    for (size_t i = 0; i < count; i++)
        entries[i].weight = exp(((double)entries[i].logit - entries[0].logit) / s->temperature);
    double nucleus = s->top_p > 0 ? s->top_p * total_weight(entries, count) : INFINITY, mass = 0;
    size_t kept = 0;
    while (kept < count && mass < nucleus && entries[kept].weight >= s->min_p)
        mass += entries[kept++].weight;
    for (size_t i = 0; i < kept; i++)
        probabilities[entries[i].token] = entries[i].weight / mass;
}

static void plain_penalties(const hr_sampling *s, const hr_token *history, size_t length,
                            float *logits, size_t count) {
    size_t first = s->penalty_window && length > s->penalty_window ? length - s->penalty_window : 0;
    for (size_t token = 0; token < count; token++) {
        float times = 0, *logit = &logits[token];
        for (size_t i = first; i < length; i++)
            times += history[i] == (hr_token)token;
        if (times == 0) continue;
        if (s->repeat_penalty != 0)
            *logit = *logit < 0 ? *logit * s->repeat_penalty : *logit / s->repeat_penalty;
        *logit = *logit - s->presence_penalty - s->frequency_penalty * times;
    }
}

static hr_sampler *create(hr_sampling sampling, size_t vocabulary) {
    hr_error err;
    sampling.size = sizeof sampling;
    hr_sampler *sampler = hr_sampler_create(&sampling, (uint32_t)vocabulary, &err);
    assert_ok(sampler, err);
    return sampler;
}

/* Exactly as long as the vocabulary, so that a sanitizer sees a read past it. */
static float *random_logits(size_t count, float spread, uint64_t *seed) {
    float *logits = malloc(count * sizeof *logits);
    for (size_t i = 0; i < count; i++)
        logits[i] = spread * (random_float(seed) + random_float(seed) + random_float(seed));
    return logits;
}

/* Pearson's test, with rare tokens pooled. The bound lies over five deviations out. */
static void check_counts(const unsigned *counts, const double *probabilities, size_t vocabulary) {
    double chi_square = 0, cells = 1, expected = 0, seen = 0;
    for (size_t token = 0; token < vocabulary; token++) {
        if (probabilities[token] == 0) assert_int_equal(counts[token], 0);
        expected += probabilities[token] * DRAWS;
        seen += counts[token];
        if (expected < 10) continue;
        chi_square += (seen - expected) * (seen - expected) / expected;
        cells++;
        expected = seen = 0;
    }
    assert_true(chi_square < cells + 6 * sqrt(2 * cells));
}

static void check_distribution(hr_sampling sampling, const float *logits, size_t vocabulary) {
    static double probabilities[MAX_VOCABULARY];
    unsigned counts[MAX_VOCABULARY] = {0};
    hr_sampler *sampler = create(sampling, vocabulary);
    for (int i = 0; i < DRAWS; i++) {
        hr_token token = hr_sample(sampler, logits);
        assert_in_range(token, 0, vocabulary - 1);
        counts[token]++;
    }
    hr_sampler_destroy(sampler);
    plain_distribution(&sampling, logits, vocabulary, probabilities);
    check_counts(counts, probabilities, vocabulary);
}

static void draws_follow_the_plain_distribution(void **state) {
    (void)state;
    static const hr_sampling cases[] = {
        {.temperature = 0, .top_k = 5, .top_p = 0.5F},
        {.temperature = 1},
        {.temperature = 0.3F},
        {.temperature = 4, .top_k = 1},
        {.temperature = 1.5F, .top_k = 20},
        {.temperature = 9, .top_k = 130},
        {.temperature = 1, .top_p = 0.9F},
        {.temperature = 2, .top_p = 0.05F},
        {.temperature = 1, .top_p = 1e-9F},
        {.temperature = 1.2F, .min_p = 0.1F},
        {.temperature = 1, .min_p = 1},
        {.temperature = 3, .top_k = 12, .top_p = 0.6F},
        {.temperature = 2, .top_p = 0.7F, .min_p = 0.3F},
        {.temperature = 0.7F, .top_k = 40, .top_p = 0.95F, .min_p = 0.05F},
    };
    static const size_t sizes[] = {1, 7, 64, 333};
    uint64_t seed = 1;
    for (size_t i = 0; i < HR_COUNT(sizes); i++) {
        for (size_t j = 0; j < HR_COUNT(cases); j++) {
            float *logits = random_logits(sizes[i], 2, &seed);
            hr_sampling sampling = cases[j];
            sampling.seed = seed;
            check_distribution(sampling, logits, sizes[i]);
            free(logits);
        }
    }
}

static void top_k_takes_lower_ids_among_equals_in_any_order(void **state) {
    (void)state;
    float logits[201];
    for (int slope = -1; slope <= 1; slope++) {
        for (size_t i = 0; i < HR_COUNT(logits); i++)
            logits[i] = (float)slope * floorf((float)i / 7);
        check_distribution((hr_sampling){.temperature = 5, .top_k = 10}, logits, HR_COUNT(logits));
        check_distribution((hr_sampling){.temperature = 0}, logits, HR_COUNT(logits));
    }
}

static void check_penalised_run(hr_sampling sampling, size_t vocabulary, uint64_t *seed) {
    static double probabilities[MAX_VOCABULARY];
    hr_token history[100];
    float *logits = random_logits(vocabulary, 2, seed), copy[MAX_VOCABULARY];
    hr_sampler *sampler = create(sampling, vocabulary);
    for (size_t step = 0; step < HR_COUNT(history); step++) {
        memcpy(copy, logits, vocabulary * sizeof *logits);
        history[step] = hr_sample(sampler, logits);
        assert_memory_equal(copy, logits, vocabulary * sizeof *logits);
        plain_penalties(&sampling, history, step, copy, vocabulary);
        plain_distribution(&sampling, copy, vocabulary, probabilities);
        assert_true(probabilities[history[step]] > 0);
    }
    hr_sampler_destroy(sampler);
    free(logits);
}

static void penalties_come_first_and_leave_the_logits_alone(void **state) {
    (void)state;
    static const hr_sampling cases[] = {
        {.repeat_penalty = 1.3F},
        {.repeat_penalty = 4, .penalty_window = 6},
        {.presence_penalty = 1.5F, .penalty_window = 1},
        {.frequency_penalty = 0.4F},
        {.frequency_penalty = 0.7F, .presence_penalty = -0.2F, .penalty_window = 17},
        {.temperature = 2, .top_k = 3, .repeat_penalty = 1.2F, .frequency_penalty = 0.5F},
        {.temperature = 0.5F, .top_p = 0.3F, .presence_penalty = 2, .penalty_window = 9},
    };
    uint64_t seed = 2;
    for (size_t i = 0; i < HR_COUNT(cases); i++) {
        check_penalised_run(cases[i], 5, &seed);
        check_penalised_run(cases[i], MAX_VOCABULARY, &seed);
    }
}

static void the_seed_decides_the_tokens(void **state) {
    (void)state;
    uint64_t seed = 3;
    float *logits = random_logits(1000, 1, &seed);
    hr_token runs[3][32];
    for (size_t run = 0; run < HR_COUNT(runs); run++) {
        hr_sampling sampling = {.temperature = 1, .top_p = 0.8F, .seed = run / 2};
        hr_sampler *sampler = create(sampling, 1000);
        for (size_t i = 0; i < HR_COUNT(runs[0]); i++)
            runs[run][i] = hr_sample(sampler, logits);
        hr_sampler_destroy(sampler);
    }
    assert_memory_equal(runs[0], runs[1], sizeof runs[0]);
    assert_memory_not_equal(runs[0], runs[2], sizeof runs[0]);
    free(logits);
}

static void extreme_logits_give_the_only_sensible_token(void **state) {
    (void)state;
    static const struct {
        float logits[4];
        hr_token token;
    } cases[] = {
        {{-INFINITY, -INFINITY, -5, -INFINITY}, 2},
        {{NAN, 1, NAN, -INFINITY}, 1},
        {{0, 1, 2, INFINITY}, 3},
        {{-3e38F, 3e38F, 0, 1}, 1},
        {{-INFINITY, NAN, -INFINITY, NAN}, 0},
    };
    static const float temperatures[] = {0, 1e-44F, 1, 1000};
    for (size_t i = 0; i < HR_COUNT(cases) * HR_COUNT(temperatures) * 4; i++) {
        size_t row = i % HR_COUNT(cases), setting = i / HR_COUNT(cases);
        hr_sampling sampling = {.temperature = temperatures[setting / 4], .top_k = setting % 4};
        hr_sampler *sampler = create(sampling, 4);
        for (int draw = 0; draw < 20; draw++)
            assert_int_equal(hr_sample(sampler, cases[row].logits), cases[row].token);
        hr_sampler_destroy(sampler);
    }
}

static void values_out_of_range_are_refused_by_name(void **state) {
    (void)state;
    static const struct {
        hr_sampling sampling;
        uint32_t vocabulary;
        const char *name;
    } cases[] = {
        {{.temperature = -1}, 9, "temperature"},
        {{.temperature = NAN}, 9, "temperature"},
        {{.top_p = 1.5F}, 9, "top-p"},
        {{.min_p = -0.1F}, 9, "min-p"},
        {{.repeat_penalty = -2}, 9, "repeat"},
        {{.presence_penalty = INFINITY}, 9, "presence"},
        {{.frequency_penalty = NAN}, 9, "frequency"},
        {{.penalty_window = UINT32_MAX}, 9, "window"},
        {{.temperature = 1}, 0, "vocabulary"},
    };
    for (size_t i = 0; i < HR_COUNT(cases); i++) {
        hr_error err;
        hr_sampling sampling = cases[i].sampling;
        sampling.size = sizeof sampling;
        assert_null(hr_sampler_create(&sampling, cases[i].vocabulary, &err));
        assert_int_equal(err.status, HR_ERROR_ARGUMENT);
        assert_non_null(strstr(err.message, cases[i].name));
    }
}

static void biases_add_up_and_come_before_the_penalties(void **state) {
    (void)state;
    static const float logits[] = {0, 5, 1, 2};
    hr_sampler *sampler = create((hr_sampling){.repeat_penalty = 4}, 4);
    assert_true(hr_sampler_bias(sampler, 1, -100, NULL));
    assert_true(hr_sampler_bias(sampler, 2, 3, NULL) && hr_sampler_bias(sampler, 2, 3, NULL));
    assert_false(hr_sampler_bias(sampler, 4, 1, NULL) || hr_sampler_bias(sampler, -1, 1, NULL) ||
                 hr_sampler_bias(sampler, 0, NAN, NULL));
    assert_int_equal(hr_sample(sampler, logits), 2);
    assert_int_equal(hr_sample(sampler, logits), 3); /* (1 + 6) / 4 is less than 2 */
    hr_sampler_destroy(sampler);
}

static void logprobs_are_a_plain_log_softmax(void **state) {
    (void)state;
    static float logits[MAX_VOCABULARY];
    static entry sorted[MAX_VOCABULARY];
    double total = 0;
    for (size_t i = 0; i < MAX_VOCABULARY; i++) {
        logits[i] = (float)(i * 7919 % 1009) / 50 + 70;
        sorted[i] = (entry){0, logits[i], (hr_token)i};
        total += exp((double)logits[i]);
    }
    qsort(sorted, MAX_VOCABULARY, sizeof *sorted, likeliest_first);
    hr_logprob best[20];
    float value = hr_logprobs(logits, MAX_VOCABULARY, 17, best, HR_COUNT(best));
    assert_true(fabs(value - (logits[17] - log(total))) < 1e-5);
    for (size_t i = 0; i < HR_COUNT(best); i++) {
        assert_int_equal(best[i].token, sorted[i].token);
        assert_true(fabs(best[i].value - (sorted[i].logit - log(total))) < 1e-5);
    }
}

/* Every fifth row crowds its likeliest tokens into one group, and every seventh has many ties. */
static size_t count_sifted(hr_sampling sampling, size_t vocabulary, size_t rows) {
    hr_sampler *plain = create(sampling, vocabulary), *sifting = create(sampling, vocabulary);
    assert_true(hr_sampler_bias(plain, 5, -3, NULL) && hr_sampler_bias(sifting, 5, -3, NULL));
    assert_true(hr_sampler_can_sift(sifting, vocabulary));
    assert_false(hr_sampler_can_sift(sifting, vocabulary + 1));
    uint64_t seed = 1;
    size_t decided = 0;
    for (size_t row = 0; row < rows; row++) {
        float *logits = random_logits(vocabulary, 1, &seed);
        for (size_t i = 0; i < vocabulary; i++) {
            logits[i] += row % 5 == 0 && i % hr_sift_groups(vocabulary) == 5 ? 3.0F : 0;
            if (row % 7 == 0) logits[i] = roundf(logits[i]);
        }
        hr_logprob *likely = plain_sift(logits, vocabulary);
        hr_token token;
        if (hr_sample_sifted(sifting, likely, &token))
            decided++;
        else
            token = hr_sample(sifting, logits);
        assert_int_equal(token, hr_sample(plain, logits));
        free(likely);
        free(logits);
    }
    hr_sampler_destroy(plain);
    hr_sampler_destroy(sifting);
    return decided;
}

static void sifted_logits_give_the_same_tokens(void **state) {
    (void)state;
    hr_sampling wide = {.temperature = 1, .top_k = 40, .top_p = 0.9F, .seed = 3};
    hr_sampling penalised = {.temperature = 2,
                             .top_k = 4,
                             .repeat_penalty = 1.5F,
                             .presence_penalty = 1,
                             .penalty_window = 150};
    assert_in_range(count_sifted(wide, MAX_VOCABULARY, 300), 200, 240);
    assert_in_range(count_sifted(penalised, MAX_VOCABULARY, 300), 230, 299);
    assert_in_range(count_sifted((hr_sampling){.frequency_penalty = 2}, MAX_VOCABULARY, 300), 230,
                    300);
    assert_int_equal(count_sifted(wide, 90, 300), 300);
}

static void a_sampler_that_may_need_any_token_does_not_sift(void **state) {
    static const hr_sampling cases[] = {{.temperature = 1},        {.temperature = 1, .top_k = 500},
                                        {.repeat_penalty = 0.9F},  {.presence_penalty = -1},
                                        {.frequency_penalty = -1}, {.seed = 1}};
    (void)state;
    for (size_t i = 0; i < HR_COUNT(cases); i++) {
        hr_sampler *sampler = create(cases[i], MAX_VOCABULARY);
        if (cases[i].seed) assert_true(hr_sampler_bias(sampler, 1, 1, NULL));
        assert_false(hr_sampler_can_sift(sampler, MAX_VOCABULARY));
        hr_sampler_destroy(sampler);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(draws_follow_the_plain_distribution),
        cmocka_unit_test(top_k_takes_lower_ids_among_equals_in_any_order),
        cmocka_unit_test(penalties_come_first_and_leave_the_logits_alone),
        cmocka_unit_test(the_seed_decides_the_tokens),
        cmocka_unit_test(extreme_logits_give_the_only_sensible_token),
        cmocka_unit_test(values_out_of_range_are_refused_by_name),
        cmocka_unit_test(biases_add_up_and_come_before_the_penalties),
        cmocka_unit_test(logprobs_are_a_plain_log_softmax),
        cmocka_unit_test(sifted_logits_give_the_same_tokens),
        cmocka_unit_test(a_sampler_that_may_need_any_token_does_not_sift),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
