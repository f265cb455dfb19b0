/* Drafts leave no trace: a caller that picks a given text sees the very logits that scoring it
 * gives, whether the guesses are right, wrong or mixed. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/session.h"
#include "unit.h"

#define GEMMA FIXTURES "/models/gemma4"

enum { LENGTH = 290, PROMPT = 30, SESSIONS = 3 }; /* past a page, and up to the context's end */

typedef struct reader {
    hr_token text[LENGTH];
    float *logits; /* after each token */
    size_t vocabulary, picked;
    uint64_t seed;
} reader;

static hr_model *open_model(const char *path, const char *draft, uint32_t most, uint32_t batch) {
    hr_model_options options = {.size = sizeof options,
                                .context = LENGTH,
                                .sessions = SESSIONS,
                                .threads = 1,
                                .batch = batch,
                                .draft = draft,
                                .draft_max = most};
    hr_error err;
    hr_model *model = hr_model_open(path, &options, &err);
    assert_ok(model, err);
    return model;
}

static bool keep_logits(void *user, size_t index, const float *logits) {
    reader *r = user;
    memcpy(r->logits + index * r->vocabulary, logits, r->vocabulary * sizeof *logits);
    return true;
}

/* A refrain of which one token in `rarity` is changed, among so few ids that lookup always guesses.
 */
static void write_text(reader *r, hr_model *plain, uint64_t rarity) {
    hr_model_info info = HR_INIT(hr_model_info);
    hr_model_get_info(plain, &info);
    *r = (reader){.vocabulary = info.vocabulary, .seed = rarity};
    r->logits = calloc(LENGTH * r->vocabulary, sizeof(float));
    for (size_t i = 0; i < LENGTH; i++) {
        bool is_new = i < 11 || random_bits(&r->seed) % rarity == 0;
        r->text[i] = is_new ? (hr_token)(random_bits(&r->seed) % 12) : r->text[i - 11];
    }
    hr_error err;
    hr_session *session = hr_session_create(plain, &err);
    assert_ok(session && hr_session_score(session, r->text, LENGTH, keep_logits, r, &err), err);
    hr_session_destroy(session);
}

/* Now and then it breaks off, as a reply does that ends inside a draft. */
static bool pick(void *user, const float *logits, hr_token *token) {
    reader *r = user;
    assert_memory_equal(logits, r->logits + r->picked * r->vocabulary,
                        r->vocabulary * sizeof *logits);
    *token = ++r->picked < LENGTH ? r->text[r->picked] : 0;
    return random_bits(&r->seed) % 20;
}

static void read_along(hr_model *model, reader readers[SESSIONS]) {
    hr_error err;
    hr_session *sessions[SESSIONS];
    for (size_t i = 0; i < SESSIONS; i++) {
        readers[i].picked = PROMPT;
        sessions[i] = hr_session_create(model, &err);
        assert_ok(sessions[i] && hr_session_feed(sessions[i], readers[i].text, PROMPT, &err), err);
    }
    for (size_t count = 1, round = 0; count; round++) {
        hr_step steps[SESSIONS];
        count = 0;
        for (reader *r = readers; r < readers + SESSIONS; r++) {
            hr_session *session = sessions[r - readers];
            assert_int_equal(hr_session_length(session), r->picked);
            if (round == 9) assert_ok(hr_session_checkpoint(session, &err), err);
            if (round == 14) hr_session_rewind(session, r->picked -= 2);
            if (r->picked < LENGTH)
                steps[count++] =
                    (hr_step){sizeof *steps, session, r->text + r->picked, 1, pick, r, NULL};
        }
        assert_ok(hr_sessions_step(steps, count, &err), err);
    }
    for (size_t i = 0; i < SESSIONS; i++)
        hr_session_destroy(sessions[i]);
}

static void drafts_leave_no_trace(void **state) {
    static const struct {
        const char *mode;
        uint32_t most, batch;
    } cases[] = {{"lookup", HR_MAX_DRAFT, 0}, {"lookup", 4, 7}, {"auto", 0, 0}};
    static const uint64_t rarities[SESSIONS] = {1, 6, 100};
    reader readers[SESSIONS];
    hr_model *model = open_model(*state, "off", 0, 0);
    for (size_t i = 0; i < SESSIONS; i++)
        write_text(&readers[i], model, rarities[i]);
    hr_model_close(model);
    for (size_t i = 0; i < HR_COUNT(cases); i++) {
        model = open_model(*state, cases[i].mode, cases[i].most, cases[i].batch);
        read_along(model, readers);
        hr_stats stats = HR_INIT(hr_stats);
        hr_model_get_stats(model, &stats);
        /* How much "auto" drafts depends on the clock; pick() has checked its logits. */
        if (strcmp(cases[i].mode, "auto") != 0)
            assert_in_range(stats.accepted, 1, stats.drafted - 1);
        hr_model_close(model);
    }
    for (size_t i = 0; i < SESSIONS; i++)
        free(readers[i].logits);
}

static bool pick_nothing(void *user, const float *logits, hr_token *token) {
    (void)user;
    (void)logits;
    *token = 0;
    return false;
}

/* Each line has a token and mostly the two guesses after it. Every fifth is fed with the one
 * before. */
static void assert_guesses(hr_model *model, const char *reference) {
    FILE *lines = fopen(reference, "r");
    hr_error err;
    hr_session *session = hr_session_create(model, &err);
    hr_token tokens[2];
    size_t count = 0, line = 0;
    for (char text[64], *rest; fgets(text, sizeof text, lines); line++) {
        tokens[count++] = (hr_token)strtol(text, &rest, 10);
        if (line % 5 == 3) continue;
        hr_step step = {sizeof step, session, tokens, count, pick_nothing, NULL, NULL};
        assert_ok(hr_sessions_step(&step, 1, &err), err);
        for (size_t i = 0; count == 1 && *rest != '\n' && i < 2; i++)
            assert_int_equal(session->tokens[session->length + i], strtol(rest, &rest, 10));
        count = 0;
    }
    assert_true(line > 0);
    fclose(lines);
    hr_session_destroy(session);
}

static void the_mtp_head_guesses_as_the_reference_does(void **state) {
#define QWEN35 FIXTURES "/models/qwen3_5_moe/"
#define FLASH FIXTURES "/models/qwen4_exp/"
    static const char *const files[][3] = {
        {QWEN35 "hf", NULL, QWEN35 "drafts.txt"},
        {QWEN35 "model.gguf", NULL, QWEN35 "drafts.txt"},
        {QWEN35 "hf", QWEN35 "model.gguf", QWEN35 "drafts.txt"},
        {FLASH "hf", NULL, FLASH "drafts.txt"},
        {FLASH "model.gguf", FLASH "hf", FLASH "drafts.txt"},
        {FLASH "model.gguf", FLASH "mtp.gguf", FLASH "drafts.txt"},
    };
    (void)state;
    for (size_t i = 0; i < HR_COUNT(files); i++) {
        hr_model_options options = {sizeof options, .kv = "f32", .draft = "mtp",
                                    .draft_model = files[i][1]};
        hr_error err;
        hr_model *model = hr_model_open(files[i][0], &options, &err);
        assert_ok(model, err);
        assert_guesses(model, files[i][2]);
        hr_model_close(model);
    }
}

static void the_assistant_guesses_as_transformers_does(void **state) {
    static const char *const files[][3] = {
        {GEMMA "/hf", GEMMA "/assistant/hf", GEMMA "/drafts.txt"},
        {GEMMA "/model.gguf", GEMMA "/assistant/model.gguf", GEMMA "/drafts.txt"},
        {GEMMA "_moe/model.gguf", GEMMA "_moe/assistant/hf", GEMMA "_moe/drafts.txt"},
    };
    (void)state;
    for (size_t i = 0; i < HR_COUNT(files); i++) {
        hr_model_options options = {sizeof options, .kv = "f32", .draft = "mtp", .threads = 1,
                                    .draft_model = files[i][1]};
        hr_error err;
        hr_model *model = hr_model_open(files[i][0], &options, &err);
        assert_ok(model, err);
        assert_guesses(model, files[i][2]);
        hr_model_close(model);
    }
}

static void the_forecast_learns_costs_and_chances(void **state) {
    (void)state;
    hr_forecast forecast;
    hr_forecast_init(&forecast, 0.25);
    assert_float_equal(hr_forecast_cost(&forecast, 1), 4, 1e-6);
    for (uint32_t i = 0; i < 200; i++) {
        uint32_t rows = 1 + i % 5;
        hr_forecast_timing(&forecast, rows, 0.01 + 0.04 * rows);
        hr_forecast_outcome(&forecast, hr_grade_of_match(100), i % 4 == 0);
    }
    assert_float_equal(hr_forecast_cost(&forecast, 1), 1.25, 0.15);
    assert_float_equal(hr_forecast_chance(&forecast, hr_grade_of_match(30)), 0.25, 0.03);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_forecast_learns_costs_and_chances),
        cmocka_unit_test(the_mtp_head_guesses_as_the_reference_does),
        cmocka_unit_test_prestate(drafts_leave_no_trace, FIXTURES "/models/qwen3_5_moe/model.gguf"),
        cmocka_unit_test_prestate(drafts_leave_no_trace, FIXTURES "/models/granitemoe/hf"),
        cmocka_unit_test_prestate(drafts_leave_no_trace, FIXTURES "/models/qwen4_exp/hf"),
        cmocka_unit_test_prestate(drafts_leave_no_trace, FIXTURES "/models/gemma4/model.gguf"),
        cmocka_unit_test(the_assistant_guesses_as_transformers_does),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
