/* headrace eval: teacher-forced perplexity, and the distance from reference logits.
 *
 * Logits pass through one row at a time: all of them together would dwarf the memory budget. */
#include "input.h"
#include "npy.h"
#include "report.h"
#include "terminal.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#define BLANKS " \t\n\v\f\r"

typedef struct evaluation {
    const hr_settings *settings;
    hr_engine engine;
    hr_session *session;
    hr_token *ids;
    size_t count, vocabulary;
    hr_npy out, reference;

    bool (*take_row)(struct evaluation *e, size_t index, const float *logits, hr_error *err);
    hr_work *work;    /* of the passes under way */
    hr_error row_err; /* why take_row stopped them */

    float *reference_row;
    double *divergences; /* KL(reference || model) in nats, by row */
    double surprise;     /* the sum of -log p(next id) */
    size_t agreements;   /* rows with the same likeliest token */
} evaluation;

/* ---- Ids ----------------------------------------------------------------------------------- */

static bool parse_ids(evaluation *e, const char *text, hr_error *err) {
    const char *path = e->settings->eval.tokens;
    e->ids = hr_cli_alloc(strlen(text) / 2 + 1, sizeof *e->ids);
    for (text += strspn(text, BLANKS); *text && e->count < e->settings->max_tokens;
         text += strspn(text, BLANKS)) {
        size_t length = strcspn(text, BLANKS);
        int shown = length < 24 ? (int)length : 24;
        if (strspn(text, "0123456789") != length)
            return fail(err,
                        "%s: '%.*s' is not a token id; give whole numbers and white space only",
                        path, shown, text);
        unsigned long long id = strtoull(text, NULL, 10);
        if (id >= e->vocabulary)
            return fail(err, "%s: id %.*s is outside the vocabulary of %zu; use this model's ids",
                        path, shown, text, e->vocabulary);
        e->ids[e->count++] = (hr_token)id;
        text += length;
    }
    return true;
}

static bool encode_ids(evaluation *e, const char *text, hr_error *err) {
    const hr_tokenizer *tokenizer = hr_model_tokenizer(e->engine.model, err);
    hr_ids all;
    if (!tokenizer || !hr_engine_admit_text(&e->engine, text, err) ||
        !hr_encode(tokenizer, text, strlen(text), HR_ENCODE_BOS, &all.tokens, &all.count, err))
        return false;
    e->count = all.count < e->settings->max_tokens ? all.count : e->settings->max_tokens;
    e->ids = hr_cli_alloc(e->count, sizeof *e->ids);
    if (e->count) memcpy(e->ids, all.tokens, e->count * sizeof *e->ids);
    hr_free(all.tokens);
    return true;
}

static bool open_input(evaluation *e, hr_error *err) {
    const hr_settings *settings = e->settings;
    const char *path = settings->eval.tokens ? settings->eval.tokens : settings->file;
    char *text = hr_cli_read_text(path, err);
    bool ok = text && hr_engine_open(&e->engine, settings->model, settings, err);
    e->vocabulary = e->engine.info.vocabulary;
    ok = ok && (settings->eval.tokens ? parse_ids(e, text, err) : encode_ids(e, text, err));
    free(text);
    return ok && (e->count || fail(err, "%s holds no tokens; give a longer input", path));
}

/* ---- Scores -------------------------------------------------------------------------------- */

typedef struct softmax {
    size_t best;
    double log_total; /* log p(i) = logit i - log_total */
} softmax;

static softmax normalise(const float *logits, size_t count) {
    size_t best = 0;
    for (size_t i = 1; i < count; i++)
        if (logits[i] > logits[best]) best = i;
    double top = logits[best], total = 0;
    for (size_t i = 0; i < count; i++)
        total += exp(logits[i] - top);
    return (softmax){best, top + log(total)};
}

static bool compare_row(evaluation *e, size_t index, const float *logits, softmax ours,
                        hr_error *err) {
    if (!hr_npy_read(&e->reference, e->reference_row, err)) return false;
    softmax theirs = normalise(e->reference_row, e->vocabulary);
    if (!isfinite(theirs.log_total))
        return fail(err, "%s: row %zu holds NaN or infinity; compute it again", e->reference.path,
                    index);
    double divergence = 0;
    for (size_t i = 0; i < e->vocabulary; i++) {
        double log_p = e->reference_row[i] - theirs.log_total, p = exp(log_p);
        if (p > 0) divergence += p * (log_p - (logits[i] - ours.log_total));
    }
    e->divergences[index] = fmax(divergence, 0); /* rounding can leave it just below */
    e->agreements += ours.best == theirs.best;
    return true;
}

static bool score_row(evaluation *e, size_t index, const float *logits, hr_error *err) {
    softmax ours = normalise(logits, e->vocabulary);
    if (index + 1 < e->count) e->surprise += ours.log_total - logits[e->ids[index + 1]];
    return (!e->reference.file || compare_row(e, index, logits, ours, err)) &&
           (!e->out.file || hr_npy_write(&e->out, logits, err));
}

static bool save_reference_row(evaluation *e, size_t index, const float *logits, hr_error *err) {
    (void)index;
    return hr_npy_write(&e->reference, logits, err);
}

/* ---- Passes -------------------------------------------------------------------------------- */

static bool receive_row(void *user, size_t index, const float *logits) {
    evaluation *e = user;
    double start = hr_cli_now();
    bool ok = e->take_row(e, index, logits, &e->row_err);
    if (!e->engine.in_prompt) hr_terminal_progress("scoring", HR_UNIT_TOKENS, index + 1, e->count);
    e->work->seconds -= hr_cli_now() - start;
    return ok;
}

static bool prefill(evaluation *e, size_t count, hr_error *err) {
    if (!count) return true;
    e->work = &e->engine.prefill;
    hr_engine_begin(&e->engine, e->work);
    bool ok = hr_session_score(e->session, e->ids, count, receive_row, e, err);
    hr_engine_end(&e->engine, e->work, count);
    return ok;
}

static bool decode(evaluation *e, size_t first, hr_error *err) {
    bool ok = true;
    e->work = &e->engine.decode;
    hr_engine_begin(&e->engine, e->work);
    for (size_t i = first; ok && i < e->count; i++)
        ok = hr_session_feed(e->session, &e->ids[i], 1, err) &&
             receive_row(e, i, hr_session_logits(e->session));
    hr_engine_end(&e->engine, e->work, e->count - first);
    return ok;
}

/* Runs all ids through the open model, and hands each row of logits to take_row. */
static bool run_model(evaluation *e, hr_error *err) {
    if (!hr_engine_load(&e->engine, "the input (which -n N cuts)", e->count, err)) return false;
    e->session = hr_session_create(e->engine.model, err);
    if (!e->session) return false;
    size_t first = e->settings->eval.prefill < e->count ? e->settings->eval.prefill : e->count;
    if (prefill(e, first, err) && decode(e, first, err)) return true;
    if (e->row_err.status != HR_OK) *err = e->row_err;
    return false;
}

static void close_model(evaluation *e) {
    if (e->session) hr_session_destroy(e->session);
    e->session = NULL;
    hr_engine_close(&e->engine);
}

/* The two models take turns, so that each has the whole budget. */
static bool run_reference(evaluation *e, hr_error *err) {
    const hr_settings *settings = e->settings;
    close_model(e);
    if (!hr_engine_open(&e->engine, settings->eval.reference, settings, err)) return false;
    if (e->engine.info.vocabulary != e->vocabulary)
        return fail(
            err, "%s has %" PRIu32 " tokens and %s has %zu; compare models of one vocabulary",
            settings->eval.reference, e->engine.info.vocabulary, settings->model, e->vocabulary);
    e->take_row = save_reference_row;
    if (!hr_npy_create_scratch(&e->reference, e->vocabulary, err) || !run_model(e, err) ||
        !hr_npy_rewind(&e->reference, err))
        return false;
    close_model(e);
    return hr_engine_open(&e->engine, settings->model, settings, err);
}

static bool evaluate(evaluation *e, hr_error *err) {
    const char *out = e->settings->eval.logits_out, *saved = e->settings->eval.logits_ref;
    if (saved && !hr_npy_open(&e->reference, saved, e->count, e->vocabulary, err)) return false;
    if (out && !hr_npy_create(&e->out, out, e->count, e->vocabulary, err)) return false;
    if (e->settings->eval.reference && !run_reference(e, err)) return false;
    e->reference_row = hr_cli_alloc(e->vocabulary, sizeof *e->reference_row);
    e->divergences = hr_cli_alloc(e->count, sizeof *e->divergences);
    e->take_row = score_row;
    return run_model(e, err) && (!out || hr_npy_finish(&e->out, err));
}

/* ---- The command --------------------------------------------------------------------------- */

static json_t *describe_scores(evaluation *e) {
    json_t *scores = hr_cli_need(json_object());
    double rows = (double)e->count, sum = 0;
    hr_report_count(scores, "ids", e->count);
    hr_report_real(scores, "ppl", e->count > 1 ? exp(e->surprise / (rows - 1)) : NAN);
    if (!e->reference.file) return scores;
    for (size_t i = 0; i < e->count; i++)
        sum += e->divergences[i];
    hr_report_real(scores, "kl_mean", sum / rows);
    hr_report_real(scores, "kl_median", hr_cli_quantile(e->divergences, e->count, 0.5));
    hr_report_real(scores, "kl_p90", hr_cli_quantile(e->divergences, e->count, 0.9));
    hr_report_real(scores, "kl_max", e->divergences[e->count - 1]);
    hr_report_real(scores, "top1", (double)e->agreements / rows);
    return scores;
}

static bool report_scores(evaluation *e, hr_error *err) {
    json_t *report = hr_report_work(&e->engine), *scores = describe_scores(e);
    for (void *at = json_object_iter(scores); at; at = json_object_iter_next(scores, at)) {
        json_t *value = json_object_iter_value(at);
        hr_report_set(report, json_object_iter_key(at), json_incref(value));
        if (!e->settings->json && json_is_number(value))
            printf("%-10s %.7g\n", json_object_iter_key(at), json_number_value(value));
    }
    if (e->settings->stats) hr_report_print_stats(report);
    bool ok = !e->settings->json || hr_report_print_json(report, err);
    json_decref(scores);
    json_decref(report);
    return ok;
}

bool hr_cli_eval(const hr_settings *settings, hr_error *err) {
    if (!settings->eval.tokens == !settings->file)
        return fail_usage(err, "give either --tokens FILE with ids or -f FILE with text");
    if (settings->eval.logits_ref && settings->eval.reference)
        return fail_usage(err, "give --logits-ref or --reference, not both");
    evaluation e = {.settings = settings};
    bool ok = open_input(&e, err) && evaluate(&e, err) && report_scores(&e, err);
    close_model(&e);
    hr_npy_close(&e.out);
    hr_npy_close(&e.reference);
    free(e.reference_row);
    free(e.divergences);
    free(e.ids);
    return ok;
}
