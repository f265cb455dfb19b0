/* Baselines, tallies and watches through the public API. tests/test_pruning.py has the numbers. */
#include <math.h>
#include <string.h>
#include <unistd.h>

#include "headrace.h"
#include "unit.h"

#define MOE FIXTURES "/models/qwen3_5_moe/model.gguf"
#define DENSE FIXTURES "/models/llama/model.gguf"

enum { LENGTH = 50, CHUNK = 20, VOCABULARY = 271 };

static hr_token tokens[LENGTH];
static const hr_corpus corpus = {sizeof corpus, tokens, LENGTH, CHUNK, NULL};
static hr_error err;

static hr_model *open_model(const char *path) {
    hr_model *model =
        hr_model_open(path, &(hr_model_options){sizeof(hr_model_options), .threads = 2}, &err);
    assert_ok(model, err);
    return model;
}

static void a_baseline_scores_as_tokens_fed_by_hand(void **state) {
    (void)state;
    hr_model *reference = open_model(DENSE), *model = open_model(MOE);
    hr_session *theirs = hr_session_create(reference, &err), *ours = hr_session_create(model, &err);
    hr_tally *tally = hr_tally_create(VOCABULARY, &err);
    for (size_t i = 0; i < LENGTH; i++) {
        hr_session_rewind(ours, i % CHUNK);
        hr_session_rewind(theirs, i % CHUNK);
        hr_token next = i + 1 < LENGTH && (i + 1) % CHUNK ? tokens[i + 1] : HR_NO_TOKEN;
        assert_ok(
            hr_session_feed(ours, tokens + i, 1, &err) &&
                hr_session_feed(theirs, tokens + i, 1, &err) &&
                hr_tally_add(tally, hr_session_logits(ours), hr_session_logits(theirs), next, &err),
            err);
    }
    hr_scores expected = HR_INIT(hr_scores), found = expected;
    hr_tally_get(tally, &expected);
    hr_tally_destroy(tally);
    hr_session_destroy(ours);
    hr_session_destroy(theirs);

    hr_baseline *baseline = hr_baseline_record(reference, &corpus, ".", &err);
    assert_ok(baseline && hr_baseline_compare(baseline, reference, &found, &err), err);
    assert_true(found.kl_max == 0 && found.top1 == 1);
    hr_model_close(reference);
    assert_ok(hr_baseline_compare(baseline, model, &found, &err), err);
    assert_true(found.kl_mean > 0);
    assert_memory_equal(&found, &expected, sizeof found);
    hr_baseline_destroy(baseline);
    hr_model_close(model);
}

static void a_refused_row_leaves_the_tally_alone(void **state) {
    (void)state;
    hr_tally *tally = hr_tally_create(2, &err);
    hr_scores scores = HR_INIT(hr_scores);
    const float even[] = {3, 3}, broken[] = {0, NAN};
    assert_false(hr_tally_add(tally, even, NULL, 2, &err));
    assert_false(hr_tally_add(tally, even, broken, 0, &err));
    assert_true(hr_tally_add(tally, even, NULL, 1, &err));
    hr_tally_get(tally, &scores);
    assert_true(scores.rows == 1 && fabs(scores.perplexity - 2) < 1e-12 && isnan(scores.kl_median));
    hr_tally_destroy(tally);
}

static bool count_down(void *user, const hr_layer_view *view) {
    (void)view;
    return --*(int *)user != 0;
}

static void a_watch_sees_every_token_and_can_cancel(void **state) {
    (void)state;
    hr_model *model = open_model(MOE);
    hr_session *watched = hr_session_create(model, &err), *plain = hr_session_create(model, &err);
    assert_ok(hr_session_feed(plain, tokens, LENGTH, &err), err);
    int left = 70;
    hr_watch *watch = hr_watch_start(model, count_down, &left, &err);
    assert_null(hr_watch_start(model, count_down, &left, &err));
    assert_false(hr_session_feed(watched, tokens, LENGTH, &err));
    assert_int_equal(err.status, HR_ERROR_CANCELLED);
    assert_ok(hr_session_feed(watched, tokens, LENGTH, &err), err);
    assert_int_equal(-left, 4 * LENGTH);
    assert_memory_equal(hr_session_logits(watched), hr_session_logits(plain),
                        VOCABULARY * sizeof(float));
    hr_watch_stop(watch);
    hr_session_destroy(watched);
    hr_session_destroy(plain);
    hr_model_close(model);
}

static bool cancel_at(void *user, hr_stage stage, uint64_t done, uint64_t total) {
    assert_true(done <= total);
    return stage != *(hr_stage *)user;
}

static void pruning_cancelled_at_any_stage_leaves_no_file(void **state) {
    (void)state;
    hr_stage stages[] = {HR_STAGE_LOAD, HR_STAGE_CORPUS, HR_STAGE_WRITE, HR_STAGE_FIT};
    hr_prune_options options = {sizeof options, &corpus, .keep = 4, .heal = true};
    for (size_t i = 0; i < sizeof stages / sizeof *stages; i++) {
        hr_model_options engine = {sizeof engine, .threads = 2, .progress = cancel_at,
                                   .progress_user = &stages[i]};
        assert_false(hr_prune(MOE, "cancelled.gguf", &engine, &options, &err));
        assert_int_equal(err.status, HR_ERROR_CANCELLED);
        assert_int_equal(access("cancelled.gguf", F_OK), -1);
    }
    options.corpus = NULL;
    assert_false(hr_prune(MOE, "cancelled.gguf", NULL, &options, &err));
    assert_non_null(strstr(err.message, "is empty"));
}

int main(void) {
    uint64_t seed = 1;
    for (size_t i = 0; i < LENGTH; i++)
        tokens[i] = (hr_token)(random_bits(&seed) % VOCABULARY);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_baseline_scores_as_tokens_fed_by_hand),
        cmocka_unit_test(a_refused_row_leaves_the_tally_alone),
        cmocka_unit_test(a_watch_sees_every_token_and_can_cancel),
        cmocka_unit_test(pruning_cancelled_at_any_stage_leaves_no_file),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
