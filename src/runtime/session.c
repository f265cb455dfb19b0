/* Sessions, and the cutting of their new tokens into batches.
 *
 * A session's token list is the truth, and its state a cache of a prefix of that list. Every feed
 * brings the state up to the end of the list, so a rewind or a failure only has to cut both back.
 */
#include <stdlib.h>
#include <string.h>

#include "runtime/model.h"

struct hr_session {
    hr_model *model;
    hr_state state;
    hr_token *tokens;
    size_t length, capacity;
    float *logits;
    bool has_logits, wants_logits;
    size_t pages_counted; /* in the model's kv_bytes */
};

/* One call of the API. */
typedef struct feed {
    hr_model *model;
    hr_session *const *sessions;
    size_t session_count;
    hr_logits_fn *receive; /* with one session only */
    void *user;
    size_t first_scored;
    uint64_t done, total; /* tokens */

    /* The present batch. */
    hr_pass pass;
    hr_token *tokens;
    uint32_t *wanted;
    hr_run *runs;
    hr_session **owners; /* of the runs */
} feed;

static size_t logits_bytes(const hr_model *model) {
    return model->geometry->vocabulary * sizeof(float);
}

static void count_pages(hr_session *session, size_t pages) {
    hr_model *model = session->model;
    model->kv_bytes += (pages - session->pages_counted) * model->backend->state.page_bytes;
    session->pages_counted = pages;
}

static bool is_idle(const hr_model *model, hr_error *err) {
    return !model->busy ||
           hr_fail(err, HR_ERROR_ARGUMENT, "a model cannot be used from inside its own callback");
}

hr_session *hr_session_create(hr_model *model, hr_error *err) {
    if (!is_idle(model, err) || !hr_model_load(model, err)) return NULL;
    hr_session *session = hr_alloc(1, sizeof *session, err);
    if (!session) return NULL;
    session->model = model;
    hr_workspace_trim(model, HR_LEAST_BATCH);
    if (hr_state_init(&session->state, model->backend, err) &&
        (session->logits = hr_store_borrow(&model->store, logits_bytes(model), err)))
        return session;
    hr_session_destroy(session);
    return NULL;
}

void hr_session_destroy(hr_session *session) {
    if (!session) return;
    count_pages(session, 0);
    hr_state_free(&session->state);
    hr_store_repay(&session->model->store, session->logits, logits_bytes(session->model));
    free(session->tokens);
    free(session);
}

const float *hr_session_logits(const hr_session *session) {
    return session->has_logits ? session->logits : NULL;
}

size_t hr_session_length(const hr_session *session) {
    return session->length;
}

static void cut_back(hr_session *session, size_t length) {
    session->length = length;
    session->has_logits = false;
    hr_state_rewind(&session->state, (uint32_t)length);
    count_pages(session, session->state.page_count);
}

void hr_session_rewind(hr_session *session, size_t length) {
    if (length < session->length) cut_back(session, length);
}

/* ---- Batches ------------------------------------------------------------------------------- */

static size_t behind(const hr_session *session) {
    return session->length - session->state.length;
}

static bool wants_logits(const feed *f, const hr_session *session, size_t position) {
    if (!session->wants_logits) return false;
    return position + 1 == session->length || (f->receive && position >= f->first_scored);
}

static void fill_batch(feed *f, uint32_t capacity) {
    hr_batch batch = {.tokens = f->tokens, .runs = f->runs, .wanted = f->wanted};
    for (size_t i = 0; i < f->session_count && batch.rows < capacity; i++) {
        hr_session *session = f->sessions[i];
        uint32_t rows = (uint32_t)HR_MIN(behind(session), capacity - batch.rows);
        uint32_t position = session->state.length;
        if (!rows) continue;
        f->owners[batch.run_count] = session;
        f->runs[batch.run_count++] =
            (hr_run){&session->state, batch.rows, rows, position, session->tokens};
        for (uint32_t end = position + rows; position < end; position++, batch.rows++) {
            f->tokens[batch.rows] = session->tokens[position];
            if (wants_logits(f, session, position)) f->wanted[batch.wanted_count++] = batch.rows;
        }
    }
    f->pass.batch = batch;
}

static void deliver(feed *f, uint32_t row, const float *logits) {
    const hr_run *run = f->runs;
    while (row >= run->first_row + run->rows)
        run++;
    hr_session *session = f->owners[run - f->runs];
    size_t position = run->position + row - run->first_row;
    if (position + 1 == session->length) {
        memcpy(session->logits, logits, logits_bytes(f->model));
        session->has_logits = true;
    }
    if (f->receive && !f->receive(f->user, position - f->first_scored, logits))
        hr_set_error(&f->pass.error, HR_ERROR_CANCELLED, "scoring was cancelled");
}

static bool report_layer(void *user, uint32_t layer) {
    const feed *f = user;
    const hr_model *model = f->model;
    uint64_t done = f->done + (uint64_t)f->pass.batch.rows * (layer + 1) / model->geometry->layers;
    return model->progress(model->progress_user, HR_STAGE_PROMPT, done, f->total);
}

static bool run_batch(feed *f) {
    hr_model *model = f->model;
    hr_pass *pass = &f->pass;
    pass->used = 0;
    uint64_t read_before = hr_reader_bytes(model->store.reader);
    hr_buffer hidden = hr_network_trunk(&model->network, pass);
    if (hr_reader_bytes(model->store.reader) != read_before)
        hr_reader_unchanged(model->store.reader, &pass->error);
    for (uint32_t first = 0; first < hidden.rows; first += HR_HEAD_ROWS) {
        size_t mark = pass->used;
        hr_buffer some = hr_buffer_rows(hidden, first, HR_MIN(hidden.rows - first, HR_HEAD_ROWS));
        const float *logits =
            model->backend->fetch(pass, hr_network_head(&model->network, pass, some));
        hr_pass_enter(pass, HR_PHASE_OTHER);
        for (uint32_t i = 0; i < some.rows && hr_pass_live(pass); i++)
            deliver(f, f->wanted[first + i], logits + (size_t)i * model->geometry->vocabulary);
        pass->used = mark;
    }
    bool ok = hr_pass_live(pass);
    for (const hr_run *run = f->runs; run < f->runs + pass->batch.run_count; run++) {
        if (ok) run->state->length += run->rows;
        run->state->torn = !ok;
    }
    f->done += pass->batch.rows;
    return ok;
}

/* Pages come first, and the batch makes do with what they leave. */
static bool reserve_pages(const feed *f, hr_error *err) {
    for (size_t i = 0; i < f->session_count; i++) {
        hr_session *session = f->sessions[i];
        bool ok = hr_state_reserve(&session->state, (uint32_t)session->length, NULL);
        if (!ok) {
            hr_workspace_trim(f->model, 0);
            ok = hr_state_reserve(&session->state, (uint32_t)session->length, err);
        }
        count_pages(session, session->state.page_count);
        if (!ok) return false;
    }
    return true;
}

static bool run_batches(feed *f, uint32_t capacity, hr_error *err) {
    hr_model *model = f->model;
    bool ok = (f->tokens = hr_alloc(capacity, sizeof *f->tokens, err)) &&
              (f->wanted = hr_alloc(capacity, sizeof *f->wanted, err)) &&
              (f->runs = hr_alloc(f->session_count, sizeof *f->runs, err)) &&
              (f->owners = hr_alloc(f->session_count, sizeof(hr_session *), err));
    f->pass = (hr_pass){.backend = model->backend,
                        .workspace = model->workspace,
                        .stopwatch = &model->stopwatch,
                        .layer_done =
                            model->progress && f->total > f->session_count ? report_layer : NULL,
                        .user = f};
    while (ok && f->done < f->total) {
        fill_batch(f, capacity);
        ok = run_batch(f);
        if (!ok && err) *err = f->pass.error;
    }
    hr_pass_enter(&f->pass, HR_PHASE_OTHER);
    free(f->tokens);
    free(f->wanted);
    free(f->runs);
    free(f->owners);
    return ok;
}

/* Brings every session's state up to the end of its tokens, in batches of equal size. */
static bool catch_up(feed *f, hr_error *err) {
    hr_model *model = f->model;
    model->stopwatch.since = hr_now();
    model->stopwatch.phase = HR_PHASE_OTHER;
    for (size_t i = 0; i < f->session_count; i++)
        f->total += behind(f->sessions[i]);
    if (!f->total) return true;
    uint32_t capacity = (uint32_t)hr_div_up(f->total, hr_div_up(f->total, model->plan.batch));
    bool ok = reserve_pages(f, err) && hr_workspace_reserve(model, &capacity, err) &&
              run_batches(f, capacity, err);
    hr_workspace_trim(model, (uint32_t)HR_MAX(HR_LEAST_BATCH, f->session_count));
    return ok;
}

/* ---- Feeding ------------------------------------------------------------------------------- */

static bool refuse_length(const hr_model *model, size_t length, hr_error *err) {
    const hr_needs *needs = &model->needs;
    const char *advice = needs->context                                 ? ", or raise --ctx"
                         : model->plan.context < needs->trained_context ? ", or raise --mem"
                                                                        : "";
    return hr_fail(err, HR_ERROR_CONTEXT,
                   "%zu tokens do not fit the context of %u; shorten the text%s", length,
                   model->plan.context, advice);
}

static bool admit(const feed *f, size_t index, const hr_token *tokens, size_t count,
                  hr_error *err) {
    hr_session *session = f->sessions[index];
    for (size_t i = 0; i < index; i++)
        if (f->sessions[i] == session || session->model != f->model)
            return hr_fail(err, HR_ERROR_ARGUMENT,
                           "sessions fed together must differ, and share a model");
    if (count > f->model->plan.context - session->length)
        return refuse_length(f->model, session->length + count, err);
    uint32_t vocabulary = f->model->geometry->vocabulary;
    for (size_t i = 0; i < count; i++)
        if ((uint32_t)tokens[i] >= vocabulary)
            return hr_fail(err, HR_ERROR_ARGUMENT,
                           "token id %d is outside the model's vocabulary of %u", tokens[i],
                           vocabulary);
    return hr_grow(&session->tokens, &session->capacity, session->length + count, sizeof *tokens,
                   err);
}

static bool run_feed(feed *f, const hr_token *const tokens[], const size_t counts[],
                     hr_error *err) {
    bool ok = is_idle(f->model, err);
    for (size_t i = 0; ok && i < f->session_count; i++)
        ok = admit(f, i, tokens[i], counts[i], err);
    if (!ok) return false;
    for (size_t i = 0; i < f->session_count; i++) {
        hr_session *session = f->sessions[i];
        if (counts[i])
            memcpy(session->tokens + session->length, tokens[i], counts[i] * sizeof(hr_token));
        session->length += counts[i];
        session->wants_logits = counts[i] > 0;
    }
    f->model->busy = true;
    ok = catch_up(f, err);
    f->model->busy = false;
    if (ok) return true;
    for (size_t i = 0; i < f->session_count; i++)
        cut_back(f->sessions[i], f->sessions[i]->length - counts[i]);
    return false;
}

bool hr_sessions_feed(hr_session *const sessions[], const hr_token *const tokens[],
                      const size_t counts[], size_t session_count, hr_error *err) {
    if (!session_count) return true;
    feed f = {.model = sessions[0]->model, .sessions = sessions, .session_count = session_count};
    return run_feed(&f, tokens, counts, err);
}

bool hr_session_feed(hr_session *session, const hr_token *tokens, size_t count, hr_error *err) {
    return hr_sessions_feed(&session, &tokens, &count, 1, err);
}

bool hr_sessions_step(const hr_step steps[], size_t count, hr_error *err) {
    if (!count) return true;
    hr_session *sessions[1024];
    const hr_token *tokens[1024];
    size_t counts[1024];
    if (count > HR_COUNT(counts)) return hr_fail(err, HR_ERROR_ARGUMENT, "too many sessions");
    for (size_t i = 0; i < count; i++) {
        sessions[i] = steps[i].session;
        tokens[i] = steps[i].tokens;
        counts[i] = steps[i].count;
    }
    if (!hr_sessions_feed(sessions, tokens, counts, count, err)) return false;
    hr_token picked;
    for (size_t i = 0; i < count; i++)
        if (steps[i].pick && sessions[i]->has_logits)
            steps[i].pick(steps[i].user, sessions[i]->logits, &picked);
    return true;
}

bool hr_session_score(hr_session *session, const hr_token *tokens, size_t count,
                      hr_logits_fn *receive, void *user, hr_error *err) {
    feed f = {.model = session->model,
              .sessions = &session,
              .session_count = 1,
              .receive = receive,
              .user = user,
              .first_scored = session->length};
    return run_feed(&f, &tokens, &count, err);
}

bool hr_session_checkpoint(hr_session *session, hr_error *err) {
    return hr_session_feed(session, NULL, 0, err) && hr_state_checkpoint(&session->state, err);
}
