/* Steps that bring their sampler, on a CPU that plays a card: sifting changes no reply. */
#include <string.h>

#include "backend/sift.h"
#include "runtime/session.h"
#include "unit.h"

enum { SESSIONS = 3, PROMPT = 12, LENGTH = 80, ROW = HR_LEAST_SIFT_GROUPS * HR_SIFT_DEPTH };

typedef struct reply {
    hr_session *session;
    hr_sampler *sampler;
    hr_token tokens[LENGTH];
    size_t count, sifted;
} reply;

/* Every fifth row seems to have a group of likely tokens that may go on, and must be fetched. */
static const hr_logprob *sift(hr_pass *pass, hr_buffer logits) {
    static hr_logprob likely[HR_HEAD_ROWS][ROW];
    static size_t rows;
    const float *all = pass->backend->fetch(pass, logits);
    for (size_t row = 0; row < logits.rows; row++) {
        hr_logprob *own = plain_sift(all + row * logits.width, logits.width);
        memcpy(likely[row], own, sizeof likely[row]);
        free(own);
        if (++rows % 5 == 0) likely[row][HR_SIFT_DEPTH - 1] = (hr_logprob){1e30F, 0};
    }
    return likely[0];
}

static bool pick(void *user, const float *logits, hr_token *token) {
    reply *r = user;
    if (logits) *token = hr_sample(r->sampler, logits);
    r->sifted += !logits;
    r->tokens[r->count++] = *token;
    return r->count < LENGTH;
}

/* The biases leave so few tokens that lookup is often right. */
static void begin_reply(reply *r, hr_model *model, uint32_t number) {
    hr_error err;
    hr_sampling sampling = {sizeof sampling, .temperature = (float)number, .top_k = 3,
                            .presence_penalty = 0.1F, .seed = number};
    uint32_t vocabulary = model->geometry->vocabulary;
    *r = (reply){hr_session_create(model, &err), hr_sampler_create(&sampling, vocabulary, &err),
                 .count = PROMPT};
    assert_ok(r->session && r->sampler, err);
    for (uint32_t token = 4; token < vocabulary; token++)
        assert_true(hr_sampler_bias(r->sampler, (hr_token)token, -100, NULL));
    for (size_t i = 0; i < PROMPT; i++)
        r->tokens[i] = (hr_token)((i + number) % 4);
}

static void generate(hr_model *model, reply replies[SESSIONS], bool promise) {
    hr_error err;
    for (uint32_t i = 0; i < SESSIONS; i++)
        begin_reply(&replies[i], model, i);
    for (size_t count = 1; count;) {
        hr_step steps[SESSIONS];
        count = 0;
        for (reply *r = replies; r < replies + SESSIONS; r++) {
            size_t fed = hr_session_length(r->session);
            if (r->count < LENGTH)
                steps[count++] = (hr_step){sizeof *steps,
                                           r->session,
                                           r->tokens + fed,
                                           r->count - fed,
                                           pick,
                                           r,
                                           promise ? r->sampler : NULL};
        }
        assert_ok(hr_sessions_step(steps, count, &err), err);
    }
    for (reply *r = replies; r < replies + SESSIONS; r++) {
        hr_session_destroy(r->session);
        hr_sampler_destroy(r->sampler);
    }
}

static void sifting_changes_no_reply(void **state) {
    hr_error err;
    hr_model_options options = {sizeof options, .context = LENGTH, .sessions = SESSIONS,
                                .threads = 1,   .device = "cpu",   .draft = *state};
    hr_model *model = hr_model_open(FIXTURES "/models/qwen3_5_moe/model.gguf", &options, &err);
    assert_ok(model && hr_model_load(model, &err), err);
    model->backend->card = &(hr_card){0};
    model->backend->sift = sift;
    reply plain[SESSIONS], sifting[SESSIONS];
    generate(model, plain, false);
    generate(model, sifting, true);
    for (size_t i = 0; i < SESSIONS; i++) {
        assert_memory_equal(sifting[i].tokens, plain[i].tokens, sizeof plain[i].tokens);
        assert_int_equal(plain[i].sifted, 0);
        assert_in_range(sifting[i].sifted, 1, LENGTH - PROMPT - 1);
    }
    assert_int_equal(model->drafting.accepted > 0, strcmp(*state, "off") != 0);
    hr_model_close(model);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_prestate(sifting_changes_no_reply, "off"),
        cmocka_unit_test_prestate(sifting_changes_no_reply, "lookup"),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
