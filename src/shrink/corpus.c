#include "shrink/corpus.h"

#include <stdlib.h>
#include <string.h>

#include "runtime/model.h"

enum { DEFAULT_CHUNK = 512, MOST_LANES = 16 };

bool hr_corpus_take(hr_corpus *to, const hr_corpus *from, hr_error *err) {
    *to = (hr_corpus)HR_INIT(hr_corpus);
    if (from && !hr_take_sized(to, from, "hr_corpus", err)) return false;
    if (!to->name) to->name = "the calibration text";
    if (!to->chunk) to->chunk = DEFAULT_CHUNK;
    to->chunk = (uint32_t)HR_MIN(to->chunk, to->count);
    return (to->tokens && to->count) ||
           hr_fail(err, HR_ERROR_ARGUMENT,
                   "%s is empty; give some text like what the model will see", to->name);
}

hr_token hr_corpus_next(const hr_corpus *corpus, size_t index) {
    return ++index < corpus->count && index % corpus->chunk ? corpus->tokens[index] : HR_NO_TOKEN;
}

/* ---- The model ----------------------------------------------------------------------------- */

hr_model *hr_corpus_open_model(const hr_corpus *corpus, const char *path,
                               const hr_model_options *options, hr_error *err) {
    hr_model_options ours = HR_INIT(hr_model_options);
    if (options && !hr_take_sized(&ours, options, "hr_model_options", err)) return NULL;
    if (!hr_keep_to_cpu(&ours, "reading a corpus", err)) return NULL;
    ours.context = corpus->chunk;
    ours.sessions = 1;
    ours.draft = "off";
    ours.draft_model = NULL;
    ours.route_bias = ours.route_top_bias = 0;
    ours.profile = ours.trace = NULL;
    return hr_model_open(path, &ours, err);
}

hr_model *hr_corpus_open_tapped(const hr_corpus *corpus, const char *path,
                                const hr_model_options *options, const hr_tap *tap, hr_error *err) {
    hr_model_options ours = HR_INIT(hr_model_options);
    if (options && !hr_take_sized(&ours, options, "hr_model_options", err)) return NULL;
    uint64_t budget = ours.memory;
    if (budget) ours.memory = INT64_MAX;
    hr_model *model = hr_corpus_open_model(corpus, path, &ours, err);
    if (!model) return NULL;
    model->backend->tap = tap;
    if (budget) model->plan.budget = budget;
    hr_model_set_aside(model, 0, NULL);
    return model;
}

bool hr_model_set_aside(hr_model *model, size_t bytes, hr_error *err) {
    model->needs.process += hr_loan_bytes(bytes);
    return hr_make_plan(&model->needs, model->plan.budget, model->plan.automatic, &model->plan,
                        err);
}

size_t hr_model_spare(const hr_model *model) {
    return model->plan.budget - HR_MIN(model->plan.least_budget, model->plan.budget);
}

/* ---- Reading ------------------------------------------------------------------------------- */

typedef struct reading {
    const hr_corpus *corpus;
    hr_model *model;
    hr_logits_fn *receive;
    void *user;
    hr_progress_fn *progress; /* the model's own, for which report_progress stands in */
    void *progress_user;

    hr_token opening; /* what a chunk must begin with, or HR_NO_TOKEN */
    hr_session *sessions[MOST_LANES];
    size_t lanes;
    hr_token *tokens; /* a chunk for each lane */
    size_t done;
} reading;

static bool report_progress(void *user, hr_stage stage, uint64_t done, uint64_t total) {
    const reading *r = user;
    if (stage != HR_STAGE_PROMPT) return r->progress(r->progress_user, stage, done, total);
    return r->progress(r->progress_user, HR_STAGE_CORPUS, r->done + done, r->corpus->count);
}

static bool pass_on(void *user, size_t index, const float *logits) {
    const reading *r = user;
    return r->receive(r->user, r->done + index, logits);
}

static bool find_opening(reading *r, hr_error *err) {
    hr_token *tokens = NULL;
    size_t count = 0;
    if (r->model->tokenizer &&
        !hr_encode(r->model->tokenizer, "", 0, HR_ENCODE_BOS, &tokens, &count, err))
        return false;
    r->opening = count ? *tokens : HR_NO_TOKEN;
    hr_free(tokens);
    return true;
}

/* A batch of a streamed model reads nearly every expert, however few rows it has. */
static size_t count_lanes(const reading *r) {
    const hr_model *model = r->model;
    uint32_t chunk = r->corpus->chunk;
    if (r->receive || model->plan.resident) return 1;
    size_t each = model->needs.session + hr_div_up(chunk, HR_PAGE_TOKENS) * model->needs.page;
    size_t lanes = HR_MIN(model->plan.batch / chunk, hr_store_lendable(&model->store) / 4 / each);
    return HR_MAX(HR_MIN(lanes, MOST_LANES), 1);
}

static bool open_lanes(reading *r, hr_error *err) {
    for (size_t lanes = count_lanes(r); r->lanes < lanes; r->lanes++)
        if (!(r->sessions[r->lanes] = hr_session_create(r->model, err))) return false;
    return (r->tokens = hr_alloc(r->lanes * r->corpus->chunk, sizeof *r->tokens, err));
}

static bool read_chunks(reading *r, hr_error *err) {
    const hr_corpus *corpus = r->corpus;
    size_t count = HR_MIN(corpus->count - r->done, r->lanes * corpus->chunk);
    memcpy(r->tokens, corpus->tokens + r->done, count * sizeof *r->tokens);
    const hr_token *chunks[MOST_LANES];
    size_t counts[MOST_LANES], lanes = 0;
    for (size_t at = 0; at < count; at += corpus->chunk, lanes++) {
        if (r->opening != HR_NO_TOKEN) r->tokens[at] = r->opening;
        chunks[lanes] = r->tokens + at;
        counts[lanes] = HR_MIN(count - at, corpus->chunk);
        hr_session_rewind(r->sessions[lanes], 0);
    }
    bool ok = r->receive ? hr_session_score(*r->sessions, r->tokens, count, pass_on, r, err)
                         : hr_sessions_feed(r->sessions, chunks, counts, lanes, err);
    r->done += count;
    return ok;
}

bool hr_corpus_run(const hr_corpus *corpus, hr_model *model, hr_logits_fn *receive, void *user,
                   hr_error *err) {
    reading r = {corpus,
                 model,
                 receive,
                 user,
                 .progress = model->progress,
                 .progress_user = model->progress_user};
    if (r.progress) model->progress = report_progress;
    model->progress_user = &r;
    bool ok = find_opening(&r, err) && hr_model_load(model, err) && open_lanes(&r, err);
    while (ok && r.done < corpus->count)
        ok = read_chunks(&r, err);
    model->progress = r.progress;
    model->progress_user = r.progress_user;
    while (r.lanes)
        hr_session_destroy(r.sessions[--r.lanes]);
    free(r.tokens);
    return ok;
}
