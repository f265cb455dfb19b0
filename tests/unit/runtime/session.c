/* Sessions through the public API: whatever way tokens get in, the logits have the same bits. */
#include <string.h>
#include <sys/mman.h>

#include "faulty_pread.h"
#include "headrace.h"
#include "unit.h"

enum { LENGTH = 300, MOST_VOCABULARY = 2048, SESSIONS = 3 };

typedef struct rig {
    hr_model *model;
    hr_model_info info;
    hr_token tokens[LENGTH];
    int progress_calls, cancel_call;
    hr_error err;
} rig;

static bool on_progress(void *user, hr_stage stage, uint64_t done, uint64_t total) {
    rig *r = user;
    (void)stage;
    assert_true(done <= total);
    return ++r->progress_calls != r->cancel_call;
}

static void open_rig(rig *r, const char *path) {
    *r = (rig){.info = HR_INIT(hr_model_info)};
    hr_model_options options = HR_INIT(hr_model_options);

    options.context = LENGTH;
    options.batch = 70;
    options.threads = 3;
    options.sessions = SESSIONS + 1;
    options.reader = "pread";
    options.progress = on_progress;
    options.progress_user = r;
    assert_ok(r->model = hr_model_open(path, &options, &r->err), r->err);
    hr_model_get_info(r->model, &r->info);
    assert_true(r->info.vocabulary <= MOST_VOCABULARY);
    uint64_t seed = 1;
    for (size_t i = 0; i < LENGTH; i++)
        r->tokens[i] = (hr_token)(random_bits(&seed) % r->info.vocabulary);
}

static hr_session *session_with(rig *r, size_t first, size_t count) {
    hr_session *session = hr_session_create(r->model, &r->err);
    assert_ok(session && hr_session_feed(session, r->tokens + first, count, &r->err), r->err);
    return session;
}

static void assert_holds(rig *r, const hr_session *session, size_t first, size_t count) {
    hr_session *fresh = session_with(r, first, count);
    assert_int_equal(hr_session_length(session), count);
    assert_memory_equal(hr_session_logits(session), hr_session_logits(fresh),
                        r->info.vocabulary * sizeof(float));
    hr_session_destroy(fresh);
}

static void feed_to(rig *r, hr_session *session, size_t length) {
    size_t held = hr_session_length(session);
    assert_ok(hr_session_feed(session, r->tokens + held, length - held, &r->err), r->err);
    assert_holds(r, session, 0, length);
}

static void sessions_share_passes(void **state) {
    static const size_t steps[][SESSIONS] = {{250, 3, 40}, {1, 1, 1}, {9, 0, 100}, {1, 1, 1}};
    rig r;
    open_rig(&r, *state);
    hr_session *sessions[SESSIONS];
    for (size_t i = 0; i < SESSIONS; i++)
        sessions[i] = session_with(&r, 0, 0);
    for (size_t step = 0; step < sizeof steps / sizeof *steps; step++) {
        const hr_token *tokens[SESSIONS];
        for (size_t i = 0; i < SESSIONS; i++)
            tokens[i] = r.tokens + 11 * i + hr_session_length(sessions[i]);
        assert_ok(hr_sessions_feed(sessions, tokens, steps[step], SESSIONS, &r.err), r.err);
        for (size_t i = 0; i < SESSIONS; i++)
            assert_holds(&r, sessions[i], 11 * i, hr_session_length(sessions[i]));
    }
    for (size_t i = 0; i < SESSIONS; i++)
        hr_session_destroy(sessions[i]);
    hr_stats stats = HR_INIT(hr_stats);
    hr_model_get_stats(r.model, &stats);
    assert_int_equal(stats.kv_bytes, 0);
    hr_model_close(r.model);
}

static void rewinding(void **state) {
    rig r;
    open_rig(&r, *state);
    hr_session *session = session_with(&r, 0, 100);
    assert_ok(hr_session_checkpoint(session, &r.err), r.err);
    static const size_t lengths[] = {100, 260, 99, 0};
    for (size_t i = 0; i < sizeof lengths / sizeof *lengths; i++) {
        size_t room = LENGTH - hr_session_length(session);
        assert_ok(hr_session_feed(session, r.tokens + 1, room - 1, &r.err),
                  r.err); /* a wrong turn */
        hr_session_rewind(session, lengths[i]);
        assert_ok(hr_session_feed(session, NULL, 0, &r.err), r.err);
        assert_null(hr_session_logits(session));
        feed_to(&r, session, 270);
    }
    hr_session_destroy(session);
    hr_model_close(r.model);
}

static void cancelling_loses_nothing(void **state) {
    rig r;
    open_rig(&r, *state);
    r.cancel_call = 2;
    assert_null(hr_session_create(r.model, &r.err));
    assert_int_equal(r.err.status, HR_ERROR_CANCELLED);
    for (int call = 1; call <= (int)r.info.layers + 1; call++) {
        hr_session *session = session_with(&r, 0, 20);
        r.cancel_call = r.progress_calls + call;
        assert_false(hr_session_feed(session, r.tokens + 5, 100, &r.err));
        assert_int_equal(r.err.status, HR_ERROR_CANCELLED);
        assert_int_equal(hr_session_length(session), 20);
        feed_to(&r, session, 30);
        hr_session_destroy(session);
    }
    hr_model_close(r.model);
}

static void a_failed_load_can_be_tried_again(void **state) {
    rig r;
    open_rig(&r, *state);
    for (int call = 1;; call += 17) {
        faults.fail_call = faults.calls + call;
        if (hr_model_load(r.model, &r.err)) break;
        assert_int_equal(r.err.status, HR_ERROR_IO);
    }
    assert_true(faults.fail_call > faults.calls);
    faults.fail_call = 0;
    hr_session *session = session_with(&r, 0, 20);
    feed_to(&r, session, 30);
    hr_session_destroy(session);
    hr_model_close(r.model);
}

static void bad_requests_change_nothing(void **state) {
    rig r;
    open_rig(&r, *state);
    hr_session *session = session_with(&r, 0, 1);
    assert_false(hr_session_feed(session, r.tokens, LENGTH, &r.err));
    assert_int_equal(r.err.status, HR_ERROR_CONTEXT);
    assert_false(hr_session_feed(session, (hr_token[]){1, -1}, 2, &r.err));
    assert_false(hr_session_feed(session, (hr_token[]){(hr_token)r.info.vocabulary}, 1, NULL));
    assert_false(hr_sessions_feed((hr_session *[]){session, session},
                                  (const hr_token *[]){r.tokens, r.tokens}, (size_t[]){1, 1}, 2,
                                  &r.err));
    assert_int_equal(r.err.status, HR_ERROR_ARGUMENT);
    assert_holds(&r, session, 0, 1);
    feed_to(&r, session, LENGTH);
    hr_session_destroy(session);
    hr_model_close(r.model);
}

static bool feed_from_inside(void *session, size_t index, const float *logits) {
    (void)index, (void)logits;
    return !hr_session_feed(session, &(hr_token){1}, 1, NULL);
}

static void a_callback_cannot_feed(void **state) {
    rig r;
    open_rig(&r, *state);
    hr_session *outer = session_with(&r, 0, 0), *inner = session_with(&r, 0, 0);
    assert_ok(hr_session_score(outer, r.tokens, 20, feed_from_inside, inner, &r.err), r.err);
    assert_int_equal(hr_session_length(inner), 0);
    assert_holds(&r, outer, 0, 20);
    hr_session_destroy(outer);
    hr_session_destroy(inner);
    hr_model_close(r.model);
}

static void no_option_is_silently_lost(void **state) {
    struct {
        hr_model_options known;
        uint64_t later;
    } options = {{.memory = 1}, 0};
    hr_error err;
    assert_null(hr_model_open(*state, &options.known, &err));
    assert_int_equal(err.status, HR_ERROR_ARGUMENT);
    options.known.size = sizeof options;
    assert_null(hr_model_open(*state, &options.known, &err));
    assert_int_equal(err.status, HR_ERROR_MEMORY);
    options.later = 1;
    assert_null(hr_model_open(*state, &options.known, &err));
    assert_int_equal(err.status, HR_ERROR_UNSUPPORTED);
}

static void an_automatic_budget_shrinks_with_free_memory(void **state) {
    const size_t ballast = (size_t)1 << 30;
    rig r;
    open_rig(&r, *state);
    if (r.info.budget < 4 * ballast) {
        hr_model_close(r.model);
        skip();
    }
    int held = memfd_create("ballast", 0); /* as if another program's: it is not in our RSS */
    assert_int_equal(posix_fallocate(held, 0, (off_t)ballast), 0);
    uint64_t planned = r.info.budget;
    assert_ok(hr_model_load(r.model, &r.err), r.err);
    close(held);
    hr_model_get_info(r.model, &r.info);
    assert_true(r.info.budget < planned - ballast / 4);
    hr_model_close(r.model);
}

static void an_older_callers_structs_are_respected(void **state) {
    struct {
        size_t size;
        uint64_t disk_bytes, past_the_end;
    } old = {2 * sizeof(uint64_t), 1, 7};
    hr_model *model = hr_model_open(*state, NULL, NULL);
    hr_model_get_stats(model, (hr_stats *)&old);
    assert_true(old.disk_bytes == 0 && old.past_the_end == 7);
    hr_model_close(model);
}

int main(void) {
    char *models[] = {FIXTURES "/models/qwen3_5_moe/model.gguf",
                      FIXTURES "/models/q4_k_m/model.gguf", FIXTURES "/models/granitemoe/hf"};
    const struct CMUnitTest once[] = {
        cmocka_unit_test_prestate(an_automatic_budget_shrinks_with_free_memory, models[0])};
    int failed = cmocka_run_group_tests(once, NULL, NULL);
    for (size_t i = 0; i < sizeof models / sizeof *models; i++) {
        const struct CMUnitTest tests[] = {
            cmocka_unit_test_prestate(sessions_share_passes, models[i]),
            cmocka_unit_test_prestate(rewinding, models[i]),
            cmocka_unit_test_prestate(a_callback_cannot_feed, models[i]),
            cmocka_unit_test_prestate(no_option_is_silently_lost, models[i]),
            cmocka_unit_test_prestate(cancelling_loses_nothing, models[i]),
            cmocka_unit_test_prestate(a_failed_load_can_be_tried_again, models[i]),
            cmocka_unit_test_prestate(bad_requests_change_nothing, models[i]),
            cmocka_unit_test_prestate(an_older_callers_structs_are_respected, models[i]),
        };
        failed += cmocka_run_group_tests_name(models[i], tests, NULL, NULL);
    }
    return failed != 0;
}
