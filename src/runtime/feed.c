#include "runtime/feed.h"

#include <stdlib.h>
#include <string.h>

#include "runtime/sampler.h"

/* ---- Batches ------------------------------------------------------------------------------- */

static size_t behind(const hr_lane *lane) {
    return lane->end - HR_MIN(lane->step.session->state.length, lane->end);
}

static bool wants_logits(const hr_feed *f, const hr_lane *lane, size_t position) {
    if (!lane->step.count) return false;
    return position + 1 >= lane->step.session->length ||
           (f->receive && position >= lane->length_before);
}

/* A draft goes with the last token before it, as far as the batch has room. */
static void fill_batch(hr_feed *f, uint32_t capacity) {
    hr_batch batch = {
        .tokens = f->tokens, .runs = f->runs, .wanted = f->wanted, .inserts = f->inserts};
    EACH_LANE (lane, f) {
        hr_session *session = lane->step.session;
        uint32_t firm =
            hr_feed_whole_rows(f, lane, (uint32_t)HR_MIN(behind(lane), capacity - batch.rows));
        if (!firm) continue;
        lane->draft.count = HR_MIN(lane->draft.count, capacity - batch.rows - firm);
        hr_run run = {.state = &session->state,
                      .first_row = batch.rows,
                      .rows = firm + lane->draft.count,
                      .position = session->state.length,
                      .sequence = session->tokens,
                      .tentative = lane->draft.count};
        for (uint32_t at = run.position; at < run.position + run.rows; at++, batch.rows++) {
            f->tokens[batch.rows] = session->tokens[at];
            if (f->model->backend->tap || wants_logits(f, lane, at))
                f->wanted[batch.wanted_count++] = batch.rows;
        }
        hr_feed_insert(f, lane, &run, &batch);
        f->owners[batch.run_count] = lane;
        f->runs[batch.run_count++] = run;
    }
    f->pass.batch = batch;
}

/* Some rows of logits, and what the host has of them. A fetch spoils what was sifted. */
typedef struct head {
    hr_buffer made;
    const hr_logprob *sifted;
    const float *fetched;
} head;

static bool may_sift(const hr_feed *f) {
    EACH_LANE (lane, f)
        if (!lane->step.pick || !lane->step.sampler ||
            !hr_sampler_can_sift(lane->step.sampler, f->model->geometry->vocabulary))
            return false;
    return f->model->backend->sift;
}

/* NULL if the pass has failed. */
static const float *logits_at(hr_feed *f, head *h, uint32_t row) {
    if (!h->fetched) {
        h->sifted = NULL;
        h->fetched = f->model->backend->fetch(&f->pass, h->made);
        hr_pass_enter(&f->pass, HR_PHASE_OTHER);
    }
    return h->fetched ? h->fetched + (size_t)row * h->made.width : NULL;
}

/* If the caller picks the drafted token, it joins the session, and so the next row counts too. */
static void pick(hr_feed *f, hr_lane *lane, head *h, uint32_t row) {
    size_t sifted_row = (size_t)hr_sift_groups(h->made.width) * HR_SIFT_DEPTH;
    bool sampled = h->sifted && hr_sample_sifted(lane->step.sampler, h->sifted + row * sifted_row,
                                                 &lane->picked);
    const float *logits = sampled ? NULL : logits_at(f, h, row);
    if (!hr_pass_live(&f->pass)) return;
    double start = hr_now();
    lane->picking = lane->step.pick(lane->step.user, logits, &lane->picked) &&
                    lane->accepted < lane->draft.count &&
                    lane->picked == lane->draft.tokens[lane->accepted];
    lane->accepted += lane->picking;
    lane->step.session->length += lane->picking;
    double seconds = hr_now() - start; /* the caller's, and no phase's */
    f->picking_seconds += seconds;
    f->pass.stopwatch->since += seconds;
}

/* A card makes a token in the time that the host takes to copy a few rows of logits. So for a step
 * that picks, the session's copy stays on the card. */
static void keep_logits(hr_feed *f, const hr_lane *lane, head *h, uint32_t row) {
    hr_session *session = lane->step.session;
    hr_backend *backend = f->model->backend;
    hr_buffer own = hr_buffer_rows(h->made, row, 1);
    session->has_logits = true;
    session->logits_on_card = lane->picking && backend->card;
    if (session->logits_on_card)
        backend->copy(backend, session->card_logits, own.address, hr_buffer_bytes(own));
    else if (logits_at(f, h, row))
        memcpy(session->logits, logits_at(f, h, row), hr_buffer_bytes(own));
}

static void deliver(hr_feed *f, uint32_t batch_row, head *h, uint32_t row) {
    const hr_run *run = f->runs;
    while (batch_row >= run->first_row + run->rows)
        run++;
    hr_lane *lane = f->owners[run - f->runs];
    size_t position = run->position + batch_row - run->first_row;
    if (position + 1 == lane->step.session->length) {
        keep_logits(f, lane, h, row);
        if (lane->picking) pick(f, lane, h, row);
    }
    if (f->receive && position >= lane->length_before &&
        !f->receive(f->user, position - lane->length_before, logits_at(f, h, row)))
        hr_set_error(&f->pass.error, HR_ERROR_CANCELLED, "scoring was cancelled");
}

static bool report_layer(void *user, uint32_t layer) {
    const hr_feed *f = user;
    const hr_model *model = f->model;
    uint64_t done = f->done + (uint64_t)f->pass.batch.rows * (layer + 1) / model->geometry->layers;
    return model->progress(model->progress_user, HR_STAGE_PROMPT, done, f->total);
}

/* A tap wants every row to go through every layer, but not through the head. */
static bool for_tap_alone(const hr_feed *f, uint32_t first_row, uint32_t rows) {
    if (!f->model->backend->tap) return false;
    for (uint32_t i = 0; i < f->pass.batch.run_count; i++) {
        const hr_run *run = &f->runs[i];
        uint32_t end = HR_MIN(first_row + rows, run->first_row + run->rows);
        if (end > HR_MAX(first_row, run->first_row) &&
            wants_logits(f, f->owners[i], run->position + end - 1 - run->first_row))
            return false;
    }
    return true;
}

static void check_files(hr_feed *f, uint64_t *read_before) {
    const hr_reader *reader = f->model->store.reader;
    if (hr_reader_bytes(reader) != *read_before) hr_reader_unchanged(reader, &f->pass.error);
    *read_before = hr_reader_bytes(reader);
}

static void run_batch(hr_feed *f) {
    hr_model *model = f->model;
    hr_pass *pass = &f->pass;
    pass->used = 0;
    uint64_t read_before = hr_reader_bytes(model->store.reader);
    model->backend->begin(pass);
    hr_buffer hidden = hr_network_trunk(&model->network, pass);
    for (uint32_t first = 0; first < hidden.rows; first += HR_HEAD_ROWS) {
        size_t mark = pass->used;
        hr_buffer some = hr_buffer_rows(hidden, first, HR_MIN(hidden.rows - first, HR_HEAD_ROWS));
        if (for_tap_alone(f, first, some.rows)) continue;
        head h = {.made = hr_network_head(&model->network, pass, some)};
        if (may_sift(f))
            h.sifted = model->backend->sift(pass, h.made);
        else
            h.fetched = model->backend->fetch(pass, h.made);
        hr_pass_enter(pass, HR_PHASE_OTHER);
        check_files(f, &read_before);
        for (uint32_t i = 0; i < some.rows && hr_pass_live(pass); i++)
            deliver(f, f->wanted[first + i], &h, i);
        pass->used = mark;
    }
    model->backend->finish(pass);
    check_files(f, &read_before);
    for (uint32_t i = 0; i < pass->batch.run_count; i++) {
        const hr_run *run = &f->runs[i];
        run->state->torn = !hr_pass_live(pass);
        if (run->state->torn) continue;
        run->state->length += run->rows - run->tentative + f->owners[i]->accepted;
        f->done += run->rows - run->tentative;
    }
}

static bool run_batches(hr_feed *f, uint32_t capacity, bool drafts, hr_error *err) {
    hr_model *model = f->model;
    hr_pass *pass = &f->pass;
    *pass =
        (hr_pass){.backend = model->backend,
                  .workspace = model->workspace,
                  .stopwatch = &model->stopwatch,
                  .layer_done = model->progress && f->total > f->lane_count ? report_layer : NULL,
                  .user = f};
    if ((f->tokens = hr_alloc(capacity, sizeof *f->tokens, &pass->error)) &&
        (f->wanted = hr_alloc(capacity, sizeof *f->wanted, &pass->error)) &&
        (!f->passages ||
         ((f->ahead = hr_alloc(capacity, sizeof *f->ahead, &pass->error)) &&
          (f->inserts = hr_alloc(f->passages, sizeof *f->inserts, &pass->error)))) &&
        (f->runs = hr_alloc(f->lane_count, sizeof *f->runs, &pass->error)) &&
        (f->owners = hr_alloc(f->lane_count, sizeof(hr_lane *), &pass->error))) {
        if (drafts) hr_feed_draft(f);
        double start = hr_now();
        while (hr_pass_live(pass) && f->done < f->total) {
            fill_batch(f, capacity);
            run_batch(f);
        }
        if (drafts && hr_pass_live(pass)) hr_feed_learn(f, hr_now() - start - f->picking_seconds);
    }
    hr_pass_enter(pass, HR_PHASE_OTHER);
    free(f->tokens);
    free(f->wanted);
    free(f->ahead);
    free(f->inserts);
    free(f->runs);
    free(f->owners);
    if (!hr_pass_live(pass) && err) *err = pass->error;
    return hr_pass_live(pass);
}

/* A pass that reads a prompt is bound by arithmetic, so a draft in it would gain little. */
static bool may_draft(const hr_feed *f) {
    bool picks = false;
    EACH_LANE (lane, f) {
        if (behind(lane) != 1 || lane->passages.count) return false;
        picks |= lane->picking;
    }
    return picks && f->model->drafting.most;
}

static bool reserve_pages(const hr_feed *f, size_t extra, hr_error *err) {
    EACH_LANE (lane, f) {
        size_t length = HR_MIN(lane->step.session->length + extra, f->model->plan.context);
        if (!hr_session_reserve(lane->step.session, length, err)) return false;
    }
    return true;
}

/* Brings every session's state up to the end of its tokens, in batches of equal size. Pages come
 * first, and the batch makes do with what they leave. */
static bool catch_up(hr_feed *f, hr_error *err) {
    hr_model *model = f->model;
    EACH_LANE (lane, f)
        f->total += behind(lane);
    if (!f->total) return true;
    bool drafts = may_draft(f) && reserve_pages(f, model->drafting.most, NULL);
    size_t step_rows = f->lane_count * (1 + model->drafting.most);
    size_t rows = drafts ? step_rows : f->total;
    uint32_t capacity = (uint32_t)hr_div_up(rows, hr_div_up(rows, model->plan.batch));
    capacity = HR_MAX(capacity, f->least_rows);
    bool ok = reserve_pages(f, 0, err) &&
              hr_workspace_reserve(model, &capacity, f->least_rows, err) &&
              run_batches(f, capacity, drafts && capacity > f->lane_count, err);
    hr_workspace_trim(model, (uint32_t)HR_MAX(HR_LEAST_BATCH, step_rows));
    return ok;
}

/* ---- Feeding ------------------------------------------------------------------------------- */

static bool admit(const hr_feed *f, hr_lane *lane, hr_error *err) {
    const hr_step *step = &lane->step;
    for (const hr_lane *other = f->lanes; other < lane; other++)
        if (other->step.session == step->session || step->session->model != f->model)
            return hr_fail(err, HR_ERROR_ARGUMENT,
                           "sessions fed together must differ, and share a model");
    if (step->pick && !step->count)
        return hr_fail(err, HR_ERROR_ARGUMENT, "a step that picks a token must feed one first");
    lane->length_before = step->session->length;
    lane->picking = step->pick;
    return hr_session_append(step->session, step->tokens, step->count, err);
}

static bool run_feed(hr_feed *f, hr_error *err) {
    f->model = f->lanes->step.session->model;
    if (!hr_model_is_idle(f->model, err)) return false;
    EACH_LANE (lane, f) {
        if (admit(f, lane, err)) continue;
        while (lane-- > f->lanes)
            lane->step.session->length = lane->length_before;
        return false;
    }
    f->model->busy = true;
    f->model->stopwatch.since = hr_now();
    f->model->stopwatch.phase = HR_PHASE_OTHER;
    bool ok = hr_feed_open_media(f, err) && catch_up(f, err);
    hr_feed_close_media(f);
    f->model->busy = false;
    EACH_LANE (lane, f)
        if (!ok) hr_session_cut(lane->step.session, lane->length_before);
    return ok;
}

bool hr_sessions_step(const hr_step steps[], size_t count, hr_error *err) {
    if (!count) return true;
    hr_feed f = {.lanes = hr_alloc(count, sizeof(hr_lane), err), .lane_count = count};
    bool ok = f.lanes;
    for (size_t i = 0; ok && i < count; i++) {
        f.lanes[i].step.size = sizeof(hr_step);
        ok = hr_take_sized(&f.lanes[i].step, (const char *)steps + i * steps->size, "hr_step", err);
    }
    ok = ok && run_feed(&f, err);
    free(f.lanes);
    return ok;
}

bool hr_sessions_feed(hr_session *const sessions[], const hr_token *const tokens[],
                      const size_t counts[], size_t session_count, hr_error *err) {
    if (!session_count) return true;
    hr_feed f = {.lanes = hr_alloc(session_count, sizeof(hr_lane), err),
                 .lane_count = session_count};
    for (size_t i = 0; f.lanes && i < session_count; i++)
        f.lanes[i].step =
            (hr_step){.session = sessions[i], .tokens = tokens[i], .count = counts[i]};
    bool ok = f.lanes && run_feed(&f, err);
    free(f.lanes);
    return ok;
}

bool hr_session_score(hr_session *session, const hr_token *tokens, size_t count,
                      hr_logits_fn *receive, void *user, hr_error *err) {
    hr_lane lane = {.step = {.session = session, .tokens = tokens, .count = count}};
    hr_feed f = {.lanes = &lane, .lane_count = 1, .receive = receive, .user = user};
    return run_feed(&f, err);
}

bool hr_session_feed(hr_session *session, const hr_token *tokens, size_t count, hr_error *err) {
    return hr_session_score(session, tokens, count, NULL, NULL, err);
}
