/* headrace run: one reply, printed as it grows. */
#include "attachments.h"
#include "input.h"
#include "report.h"
#include "terminal.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct reply {
    const hr_settings *settings;
    hr_engine engine;
    const hr_tokenizer *tokenizer;
    hr_sampler *sampler;
    hr_reply *reader; /* makes whole characters of the tokens */
    hr_session *session;
    hr_attachments media;
    hr_ids prompt;

    hr_token *tokens;
    size_t count;
    char *text;
    size_t length, capacity, printed;
    const char *ending; /* "stop", "length" or "context"; NULL until then */
    double first_token_seconds;
    hr_error *err;
    bool failed; /* inside a pick */
} reply;

/* ---- Text ---------------------------------------------------------------------------------- */

static void append(void *user, hr_piece piece, const char *bytes, size_t length) {
    (void)piece;
    reply *r = user;
    if (r->length + length > r->capacity) {
        r->capacity = 2 * (r->length + length);
        r->text = hr_cli_need(realloc(r->text, r->capacity));
    }
    memcpy(r->text + r->length, bytes, length);
    r->length += length;
}

static bool print_new_text(reply *r, hr_error *err) {
    if (r->settings->json || r->printed == r->length) return true;
    size_t from = r->printed;
    r->printed = r->length;
    return hr_terminal_write(r->text + from, r->length - from, err);
}

/* ---- Generation ---------------------------------------------------------------------------- */

static bool pick(void *user, const float *logits, hr_token *token) {
    reply *r = user;
    double start = hr_cli_now();
    hr_engine_sample(&r->engine, r->sampler, logits, token);
    if (!r->count) r->first_token_seconds = hr_cli_now() - r->settings->start;
    bool stops = hr_token_is_stop(r->tokenizer, *token);
    if (stops && !r->settings->ignore_eos) {
        r->ending = "stop";
    } else {
        r->tokens[r->count++] = *token;
        if (r->count == r->settings->max_tokens)
            r->ending = "length";
        else if (r->prompt.count + r->count > r->engine.info.context)
            r->ending = "context";
        r->failed =
            !(stops || hr_reply_take(r->reader, *token, r->err)) || !print_new_text(r, r->err);
    }
    r->engine.decode.seconds -= hr_cli_now() - start;
    return !r->ending && !r->failed;
}

static bool decode(reply *r, hr_error *err) {
    hr_token last = 0;
    hr_step step = {sizeof step, r->session, &last, 1, pick, r, r->sampler};
    bool ok = true;
    r->err = err;
    hr_engine_begin(&r->engine, &r->engine.decode);
    if (!r->ending) pick(r, hr_session_logits(r->session), &last);
    while (ok && !r->ending && !r->failed) {
        last = r->tokens[r->count - 1];
        ok = hr_sessions_step(&step, 1, err);
    }
    hr_engine_end(&r->engine, &r->engine.decode, hr_session_length(r->session) - r->prompt.count);
    ok = ok && !r->failed && hr_reply_cut(r->reader, err) && print_new_text(r, err);
    hr_terminal_end_line();
    return ok;
}

static bool prefill(reply *r, hr_error *err) {
    if (!hr_engine_load(&r->engine, "the prompt", r->prompt.count, err)) return false;
    r->session = hr_session_create(r->engine.model, err);
    if (!r->session || !hr_session_attach(r->session, r->media.items, r->media.count, err))
        return false;
    r->tokens = hr_cli_alloc(r->engine.info.context - r->prompt.count + 1, sizeof *r->tokens);
    if (r->settings->max_tokens == 0) r->ending = "length";
    hr_engine_begin(&r->engine, &r->engine.prefill);
    bool ok = hr_session_feed(r->session, r->prompt.tokens, r->prompt.count, err);
    hr_engine_end(&r->engine, &r->engine.prefill, r->prompt.count);
    return ok;
}

/* ---- The command --------------------------------------------------------------------------- */

static bool encode_raw(reply *r, const char *text, hr_error *err) {
    hr_ids *prompt = &r->prompt, opening = {0};
    bool ok = hr_encode(r->tokenizer, "", 0, HR_ENCODE_BOS, &opening.tokens, &opening.count, err) &&
              hr_encode(r->tokenizer, text, strlen(text), HR_ENCODE_BOS, &prompt->tokens,
                        &prompt->count, err) &&
              hr_attachments_mark(&r->media, r->tokenizer, opening.count, &prompt->tokens,
                                  &prompt->count, err);
    hr_free(opening.tokens);
    return ok;
}

/* What can go wrong with the user's input does so here, before any weight is read; only damage deep
 * inside a picture or a clip is found later. */
static bool prepare(reply *r, const char *text, hr_error *err) {
    const hr_settings *settings = r->settings;
    if (!*text && !settings->raw && !settings->media.count)
        return fail_usage(err, "the prompt is empty; give it with -p TEXT, -f FILE or on stdin");
    hr_settings opening = *settings;
    opening.options.media_reserved = hr_attachments_need(settings);
    if (!hr_engine_open(&r->engine, settings->model, &opening, err) ||
        !hr_attachments_add_given(&r->media, r->engine.model, settings, err))
        return false;
    r->tokenizer = hr_model_tokenizer(r->engine.model, err);
    if (!r->tokenizer || !hr_engine_admit_text(&r->engine, text, err)) return false;
    hr_sampling sampling = hr_cli_choose_sampling(r->tokenizer, &settings->sampling);
    r->sampler = hr_sampler_create(&sampling, r->engine.info.vocabulary, err);
    hr_reply_options reading = {.size = sizeof reading, .receive = append, .user = r, .raw = true};
    r->reader = r->sampler ? hr_reply_create(r->tokenizer, &reading, err) : NULL;
    if (!r->reader) return false;
    bool ok = settings->raw ? encode_raw(r, text, err)
                            : hr_cli_encode_chat(settings, r->tokenizer, text, &r->prompt, err);
    ok = ok &&
         hr_attachments_place(&r->media, r->engine.model, &r->prompt.tokens, &r->prompt.count, err);
    return ok && (r->prompt.count || fail_usage(err, "the prompt is empty; give some text"));
}

static bool report_reply(const reply *r, hr_error *err) {
    if (!strcmp(r->ending, "context"))
        hr_terminal_note("the reply stops here, for the context of %" PRIu32 " tokens is full",
                         r->engine.info.context);
    json_t *report = hr_report_work(&r->engine);
    if (r->engine.samples) hr_report_real(report, "first_token_seconds", r->first_token_seconds);
    if (r->settings->stats) hr_report_print_stats(report);
    bool ok = true;
    if (r->settings->json) {
        hr_report_count(report, "seed", r->settings->sampling.seed);
        hr_report_text(report, "finish", r->ending);
        hr_report_set(report, "tokens", hr_report_ids(r->tokens, r->count));
        hr_report_set(report, "text", json_stringn(r->text ? r->text : "", r->length));
        ok = hr_report_print_json(report, err);
    }
    json_decref(report);
    return ok;
}

bool hr_cli_run(const hr_settings *settings, hr_error *err) {
    char *text = hr_cli_read_prompt(settings, !settings->raw, err);
    if (!text) return false;
    reply r = {.settings = settings};
    bool ok = prepare(&r, text, err);
    free(text);
    ok = ok && prefill(&r, err) && decode(&r, err) && report_reply(&r, err);
    free(r.text);
    free(r.tokens);
    hr_free(r.prompt.tokens);
    hr_sampler_destroy(r.sampler);
    hr_reply_destroy(r.reader);
    if (r.session) hr_session_destroy(r.session);
    hr_attachments_remove(&r.media, 0, r.media.count);
    hr_engine_close(&r.engine);
    return ok;
}
