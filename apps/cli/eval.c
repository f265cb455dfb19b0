/* headrace eval: teacher-forced perplexity, and the distance from references.
 *
 * Logits pass through one row at a time: all of them together would dwarf the memory budget. The
 * model's go to a scratch file, and then each reference takes its turn with the whole budget. */
#include "attachments.h"
#include "corpus.h"
#include "dump.h"
#include "input.h"
#include "npy.h"
#include "terminal.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define BLANKS " \t\n\v\f\r"

typedef struct evaluation {
    const hr_settings *settings;
    hr_engine engine;
    hr_session *session;
    hr_attachments media;
    hr_token *ids;
    size_t count, chunk, vocabulary;
    hr_npy out, saved; /* --logits-out and --logits-ref */
    hr_npy scratch;
    hr_dump *dump;

    bool (*take_row)(struct evaluation *e, size_t index, const float *logits, hr_error *err);
    size_t first;     /* id of the feed under way */
    hr_work *work;    /* of the passes under way */
    hr_error row_err; /* why a callback stopped them */

    float *row; /* from a file */
    hr_tally *tally;
    json_t *report, *comparisons;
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
    hr_token *tokens = NULL, *opening = NULL;
    size_t opens = 0;
    bool ok = hr_cli_encode_text(&e->engine, e->settings, text, &tokens, &e->count, err) &&
              hr_cli_encode_text(&e->engine, e->settings, "", &opening, &opens, err);
    e->ids = hr_cli_alloc(e->count, sizeof *e->ids);
    for (size_t i = 0; ok && i < e->count; i++)
        e->ids[i] = opens && i % e->chunk == 0 ? *opening : tokens[i];
    hr_free(opening);
    hr_free(tokens);
    return ok && hr_attachments_mark(&e->media, hr_model_tokenizer(e->engine.model, NULL),
                                     e->count ? opens : 0, &e->ids, &e->count, err);
}

/* Lossy modes are what is measured, so a reference runs without them. So it does without the files
 * that belong to the model. */
static bool open_engine(evaluation *e, const char *name, bool reference, hr_error *err) {
    hr_settings settings = *e->settings;
    hr_model_options *o = &settings.options;
    o->draft = "off";
    o->draft_model = NULL;
    bool any_device = !o->device || strcasecmp(o->device, "auto") == 0;
    if (settings.eval.dump && any_device) o->device = "cpu"; /* a card cannot be watched */
    if (!e->media.count) o->media_reserved = hr_attachments_need(&settings);
    if (reference) {
        o->mmproj = NULL;
        if (o->kv && strcasecmp(o->kv, "f32") != 0) o->kv = NULL;
        o->route_bias = o->route_top_bias = 0;
        o->profile = o->pack = o->trace = o->norms = o->quantize = NULL;
    }
    return hr_engine_open(&e->engine, name, &settings, err);
}

static bool open_input(evaluation *e, hr_error *err) {
    const hr_settings *settings = e->settings;
    const char *path = settings->eval.tokens ? settings->eval.tokens : settings->file;
    char *text = hr_cli_read_text(path, err);
    bool ok = text && open_engine(e, settings->model, false, err);
    e->vocabulary = e->engine.info.vocabulary;
    ok = ok && hr_attachments_add_given(&e->media, e->engine.model, settings, err) &&
         (settings->eval.tokens ? parse_ids(e, text, err) : encode_ids(e, text, err)) &&
         hr_attachments_place(&e->media, e->engine.model, &e->ids, &e->count, err);
    free(text);
    return ok && (e->count || fail(err, "%s holds no tokens; give a longer input", path));
}

/* ---- Scores -------------------------------------------------------------------------------- */

/* Whether the id stands for a piece of a picture or a clip. */
static bool is_soft(const evaluation *e, size_t index) {
    return index < e->count && e->ids[index] < HR_NO_TOKEN;
}

static hr_token next_id(const evaluation *e, size_t index) {
    bool scored = ++index < e->count && index % e->chunk && !is_soft(e, index);
    return scored ? e->ids[index] : HR_NO_TOKEN;
}

/* The engine refuses NaN in its own logits, so only a file's can have it. */
static bool tally_saved_row(evaluation *e, size_t index, const float *logits, hr_error *err) {
    hr_error why;
    return hr_npy_read(&e->saved, e->row, err) &&
           (hr_tally_add(e->tally, logits, e->row, next_id(e, index), &why) ||
            fail(err, "%s: %s", e->saved.path, why.message));
}

static bool take_model_row(evaluation *e, size_t index, const float *logits, hr_error *err) {
    if (e->out.file && !hr_npy_write(&e->out, logits, err)) return false;
    if (e->scratch.file) return hr_npy_write(&e->scratch, logits, err);
    if (e->saved.file) return tally_saved_row(e, index, logits, err);
    return hr_tally_add(e->tally, logits, NULL, next_id(e, index), err);
}

static bool take_reference_row(evaluation *e, size_t index, const float *logits, hr_error *err) {
    return hr_npy_read(&e->scratch, e->row, err) &&
           hr_tally_add(e->tally, e->row, logits, next_id(e, index), err);
}

static json_t *describe_scores(const evaluation *e, bool compared) {
    hr_scores s = HR_INIT(hr_scores);
    hr_tally_get(e->tally, &s);
    json_t *scores = hr_cli_need(json_object());
    hr_report_count(scores, "ids", s.rows);
    hr_report_real(scores, "ppl", s.perplexity);
    hr_report_real(scores, "ppl_se", s.perplexity_error);
    if (!compared) return scores;
    hr_report_real(scores, "ref_ppl", s.reference_perplexity);
    hr_report_real(scores, "ref_ppl_se", s.reference_perplexity_error);
    hr_report_real(scores, "kl_mean", s.kl_mean);
    hr_report_real(scores, "kl_mean_se", s.kl_error);
    hr_report_real(scores, "kl_median", s.kl_median);
    hr_report_real(scores, "kl_p90", s.kl_p90);
    hr_report_real(scores, "kl_p99", s.kl_p99);
    hr_report_real(scores, "kl_max", s.kl_max);
    hr_report_real(scores, "top1", s.top1);
    return scores;
}

/* ---- Passes -------------------------------------------------------------------------------- */

static bool receive_row(void *user, size_t index, const float *logits) {
    evaluation *e = user;
    double start = hr_cli_now();
    index += e->first;
    bool ok = e->take_row(e, index, logits, &e->row_err);
    if (!e->engine.in_prompt) hr_terminal_progress("scoring", HR_UNIT_TOKENS, index + 1, e->count);
    e->work->seconds -= hr_cli_now() - start;
    return ok;
}

/* A picture's tokens may see one another both ways, so no feed ends among an item's. */
static size_t past_item(const evaluation *e, size_t end) {
    while (end && is_soft(e, end - 1) && is_soft(e, end))
        end++;
    return end;
}

/* Each of these reads from e->first up to `end`, and leaves e->first there. */
static bool prefill(evaluation *e, size_t end, hr_error *err) {
    size_t count = end - e->first;
    if (!count) return true;
    e->work = &e->engine.prefill;
    hr_engine_begin(&e->engine, e->work);
    bool ok = hr_session_score(e->session, e->ids + e->first, count, receive_row, e, err);
    hr_engine_end(&e->engine, e->work, count);
    e->first = end;
    return ok;
}

static bool decode(evaluation *e, size_t end, hr_error *err) {
    bool ok = true;
    size_t count = end - e->first;
    e->work = &e->engine.decode;
    hr_engine_begin(&e->engine, e->work);
    for (size_t next; ok && e->first < end; e->first = next) {
        const hr_token *ids = e->ids + e->first;
        next = past_item(e, e->first + 1);
        ok = is_soft(e, e->first)
                 ? hr_session_score(e->session, ids, next - e->first, receive_row, e, err)
                 : hr_session_feed(e->session, ids, 1, err) &&
                       receive_row(e, 0, hr_session_logits(e->session));
    }
    hr_engine_end(&e->engine, e->work, count);
    return ok;
}

/* Runs all ids through the open model, and hands each row of logits to take_row. */
static bool run_model(evaluation *e, hr_error *err) {
    const char *what =
        e->chunk < e->count ? "a chunk" : "the input (which -n N cuts, and --chunk N divides)";
    hr_tally_destroy(e->tally);
    bool ok = (e->tally = hr_tally_create((uint32_t)e->vocabulary, err)) &&
              hr_engine_load(&e->engine, what, smaller(e->chunk, e->count), err) &&
              (e->session = hr_session_create(e->engine.model, err)) &&
              hr_session_attach(e->session, e->media.items, e->media.count, err);
    for (e->first = 0; ok && e->first < e->count;) {
        size_t end = smaller(e->first + e->chunk, e->count);
        size_t prefilled = past_item(e, smaller(e->first + e->settings->eval.prefill, end));
        hr_session_rewind(e->session, 0);
        ok = prefill(e, prefilled, err) && decode(e, end, err);
    }
    if (e->row_err.status != HR_OK) *err = e->row_err;
    return ok;
}

static void close_model(evaluation *e) {
    hr_dump_close(e->dump);
    hr_session_destroy(e->session);
    e->dump = NULL;
    e->session = NULL;
    hr_engine_close(&e->engine);
}

static bool open_model(evaluation *e, const char *name, bool reference, hr_error *err) {
    close_model(e);
    if (!open_engine(e, name, reference, err)) return false;
    return e->engine.info.vocabulary == e->vocabulary ||
           fail(err, "%s has %" PRIu32 " tokens and %s has %zu; compare models of one vocabulary",
                name, e->engine.info.vocabulary, e->settings->model, e->vocabulary);
}

/* Finds a wrong reference before the long work. */
static bool prepare_references(evaluation *e, hr_error *err) {
    const hr_words *references = &e->settings->eval.references;
    for (size_t i = 0; i < references->count; i++)
        if (!open_model(e, references->list[i], true, err)) return false;
    return !references->count || (open_model(e, e->settings->model, false, err) &&
                                  hr_npy_create_scratch(&e->scratch, e->vocabulary, err));
}

static bool run_reference(evaluation *e, const char *name, hr_error *err) {
    e->take_row = take_reference_row;
    if (!hr_npy_rewind(&e->scratch, err) || !open_model(e, name, true, err) || !run_model(e, err))
        return false;
    json_t *scores = describe_scores(e, true);
    hr_report_text(scores, "reference", name);
    hr_report_append(e->comparisons, scores);
    hr_stats stats = HR_INIT(hr_stats);
    hr_model_get_stats(e->engine.model, &stats);
    hr_report_count(e->report, "peak_rss_bytes", stats.peak_rss_bytes);
    return true;
}

static bool evaluate(evaluation *e, hr_error *err) {
    const hr_words *references = &e->settings->eval.references;
    const char *out = e->settings->eval.logits_out, *saved = e->settings->eval.logits_ref;
    const char *dump = e->settings->eval.dump;
    e->row = hr_cli_alloc(e->vocabulary, sizeof *e->row);
    e->take_row = take_model_row;
    if ((saved && !hr_npy_open(&e->saved, saved, e->count, e->vocabulary, err)) ||
        (out && !hr_npy_create(&e->out, out, e->count, e->vocabulary, err)) ||
        !prepare_references(e, err) ||
        (dump && !(e->dump = hr_dump_start(dump, &e->engine, e->count, &e->row_err, err))) ||
        !run_model(e, err) || (dump && !hr_dump_finish(e->dump, err)))
        return false;
    e->report = hr_report_work(&e->engine);
    if (!references->count) hr_report_append(e->comparisons, describe_scores(e, saved));
    for (size_t i = 0; i < references->count; i++)
        if (!run_reference(e, references->list[i], err)) return false;
    return !out || hr_npy_finish(&e->out, err);
}

/* ---- The command --------------------------------------------------------------------------- */

static void print_scores(json_t *scores, const char *reference) {
    if (reference) printf("%-10s %s\n", "reference", reference);
    for (void *at = json_object_iter(scores); at; at = json_object_iter_next(scores, at))
        if (json_is_number(json_object_iter_value(at)))
            printf("%-10s %.7g\n", json_object_iter_key(at),
                   json_number_value(json_object_iter_value(at)));
}

static bool report_scores(evaluation *e, hr_error *err) {
    const hr_settings *settings = e->settings;
    for (size_t i = 0; !settings->json && i < json_array_size(e->comparisons); i++) {
        if (i) putchar('\n');
        print_scores(json_array_get(e->comparisons, i), settings->eval.references.list[i]);
    }
    if (json_object_update(e->report, json_array_get(e->comparisons, 0)) != 0) hr_cli_need(NULL);
    if (settings->eval.references.count)
        hr_report_set(e->report, "references", json_incref(e->comparisons));
    if (settings->stats) hr_report_print_stats(e->report);
    return !settings->json || hr_report_print_json(e->report, err);
}

bool hr_cli_eval(const hr_settings *settings, hr_error *err) {
    if (!settings->eval.tokens == !settings->file)
        return fail_usage(err, "give either --tokens FILE with ids or -f FILE with text");
    if (settings->eval.logits_ref && settings->eval.references.count)
        return fail_usage(err, "give --logits-ref or --reference, not both");
    if (settings->chunk && settings->media.count)
        return fail_usage(err, "--chunk would cut up pictures and sound; leave it out");
    evaluation e = {.settings = settings,
                    .chunk = settings->chunk ? settings->chunk : UNSET,
                    .comparisons = hr_cli_need(json_array())};
    bool ok = open_input(&e, err) && evaluate(&e, err) && report_scores(&e, err);
    close_model(&e);
    hr_npy_close(&e.out);
    hr_npy_close(&e.saved);
    hr_npy_close(&e.scratch);
    hr_tally_destroy(e.tally);
    json_decref(e.comparisons);
    json_decref(e.report);
    hr_attachments_remove(&e.media, 0, e.media.count);
    free(e.row);
    free(e.ids);
    return ok;
}
