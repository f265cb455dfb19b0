#include "turn.h"

#include "input.h"
#include "report.h"
#include "terminal.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct text {
    FILE *stream;
    char *bytes;
    size_t length;
} text;

typedef struct turn {
    hr_conversation *c;
    hr_prompt prompt;
    hr_sampler *sampler;
    hr_reply *reply;
    text reasoning, answer;
    bool in_reasoning;
    hr_work prefill, decode;
    hr_token last;
    uint32_t count;
    const char *ending; /* "stop", "length", "context" or "interrupted"; NULL until then */
    bool failed;        /* inside a callback */
    hr_error *err;
} turn;

bool hr_conversation_prompt(const hr_conversation *c, const json_t *messages, hr_prompt *prompt,
                            hr_error *err) {
    *prompt = (hr_prompt)HR_INIT(hr_prompt);
    char *json = hr_cli_need(json_dumps(messages, JSON_COMPACT));
    hr_chat *chat = hr_cli_create_chat(c->settings, err);
    hr_token *tokens = NULL;
    bool ok = chat && hr_engine_admit_text(&c->engine, json, err) &&
              hr_chat_set(chat, "messages", json, err) &&
              hr_chat_encode(chat, c->tokenizer, &tokens, &prompt->count, err);
    prompt->tokens = tokens;
    if (ok) hr_chat_find_boundaries(chat, c->tokenizer, prompt);
    if (ok && hr_conversation_sent(c)) {
        ok = hr_prompt_place_media(c->engine.model, prompt, c->media.items, hr_conversation_sent(c),
                                   err);
        if (ok) hr_free(tokens);
    }
    hr_chat_destroy(chat);
    free(json);
    return ok;
}

/* ---- Reading ------------------------------------------------------------------------------- */

static bool check_length(const turn *t) {
    const hr_model_info *info = &t->c->engine.info;
    if (!t->prompt.count) return fail(t->err, "the chat template made an empty prompt");
    if (t->prompt.count <= info->context) return true;
    return fail(t->err,
                "the conversation would have %zu tokens, but the context holds %" PRIu32
                "; write less, /undo or /clear%s",
                t->prompt.count, info->context,
                info->context < info->trained_context ? ", or /save and raise --ctx or --mem" : "");
}

/* Ctrl-C inside a pass loses recurrent state as far back as the last checkpoint. */
static bool read_prompt(turn *t) {
    hr_conversation *c = t->c;
    const hr_prompt *prompt = &t->prompt;
    hr_engine_begin(&c->engine, &t->prefill);
    bool ok = hr_session_attach(c->session, c->media.items, hr_conversation_sent(c), t->err) &&
              hr_prefix_cache_resume(c->cache, c->session, &t->prompt, t->err);
    for (size_t count; ok && (count = hr_prefix_cache_next(c->cache, c->session, prompt));) {
        size_t held = hr_session_length(c->session), batch = c->engine.info.batch;
        c->engine.prompt_done = held - prompt->cached;
        c->engine.prompt_total = prompt->count - prompt->cached;
        ok = hr_session_feed(c->session, prompt->tokens + held, count < batch ? count : batch,
                             t->err);
        if (ok && count > batch) hr_session_checkpoint(c->session, NULL);
    }
    c->engine.prompt_done = c->engine.prompt_total = 0;
    hr_terminal_clear_progress();
    hr_engine_end(&c->engine, &t->prefill, hr_session_length(c->session) - prompt->cached);
    if (ok || t->err->status != HR_ERROR_CANCELLED) return ok;
    t->ending = "interrupted";
    return true;
}

/* ---- Replying ------------------------------------------------------------------------------ */

static void receive(void *user, hr_piece piece, const char *bytes, size_t length) {
    turn *t = user;
    bool reasoning = piece == HR_PIECE_REASONING;
    if (!reasoning && piece != HR_PIECE_TEXT) return; /* no tools are offered */
    fwrite(bytes, 1, length, reasoning ? t->reasoning.stream : t->answer.stream);
    if (t->c->settings->json || t->failed) return;
    if (t->in_reasoning && !reasoning) hr_terminal_aside("\n\n", 2);
    t->in_reasoning = reasoning;
    if (reasoning)
        hr_terminal_aside(bytes, length);
    else
        t->failed = !hr_terminal_write(bytes, length, t->err);
}

static bool pick(void *user, const float *logits, hr_token *token) {
    turn *t = user;
    hr_conversation *c = t->c;
    double start = hr_cli_now();
    hr_engine_sample(&c->engine, t->sampler, logits, token);
    t->last = *token;
    if (!hr_reply_take(t->reply, *token, t->err)) t->failed = true;
    hr_reply_info info = HR_INIT(hr_reply_info);
    hr_reply_get_info(t->reply, &info);
    if (info.ending)
        t->ending = "stop";
    else if (++t->count == c->settings->max_tokens)
        t->ending = "length";
    else if (t->prompt.count + t->count > c->engine.info.context)
        t->ending = "context";
    else if (hr_terminal_interrupted())
        t->ending = "interrupted";
    t->decode.seconds -= hr_cli_now() - start;
    return !t->ending && !t->failed;
}

static bool generate(turn *t) {
    hr_conversation *c = t->c;
    if (!t->ending && !c->settings->max_tokens) t->ending = "length";
    if (t->ending) return true;
    hr_token next = 0;
    hr_step step = {sizeof step, c->session, &next, 1, pick, t, t->sampler};
    bool ok = true;
    hr_engine_begin(&c->engine, &t->decode);
    pick(t, hr_session_logits(c->session), &next);
    while (ok && !t->ending && !t->failed) {
        next = t->last;
        ok = hr_sessions_step(&step, 1, t->err);
    }
    hr_engine_end(&c->engine, &t->decode, hr_session_length(c->session) - t->prompt.count);
    ok = ok && !t->failed && hr_reply_cut(t->reply, t->err) && !t->failed;
    if (t->in_reasoning) hr_terminal_aside("\n", 1);
    hr_terminal_end_line();
    return ok;
}

/* ---- A turn -------------------------------------------------------------------------------- */

/* Each reply has a seed of its own, so that /retry gives another. */
static bool prepare(turn *t) {
    const hr_conversation *c = t->c;
    if (!hr_conversation_prompt(c, c->messages, &t->prompt, t->err) || !check_length(t))
        return false;
    hr_sampling sampling = hr_cli_choose_sampling(c->tokenizer, &c->settings->sampling);
    sampling.seed += json_array_size(c->turns);
    hr_reply_options options = {.size = sizeof options,
                                .receive = receive,
                                .user = t,
                                .prompt = t->prompt.tokens,
                                .prompt_count = t->prompt.count};
    return (t->sampler = hr_sampler_create(&sampling, c->engine.info.vocabulary, t->err)) &&
           (t->reply = hr_reply_create(c->tokenizer, &options, t->err));
}

static void record(const turn *t) {
    json_t *answer = hr_cli_need(json_stringn(t->answer.bytes, t->answer.length));
    json_t *reasoning = hr_cli_need(json_stringn(t->reasoning.bytes, t->reasoning.length));
    if (t->answer.length || t->reasoning.length || strcmp(t->ending, "interrupted") != 0)
        hr_report_append(t->c->messages,
                         json_pack("{s:s, s:O, s:O*}", "role", "assistant", "content", answer,
                                   "reasoning_content", t->reasoning.length ? reasoning : NULL));
    json_t *report = hr_cli_need(
        json_pack("{s:o, s:o, s:s}", "text", answer, "reasoning", reasoning, "finish", t->ending));
    hr_report_count(report, "prompt_tokens", t->prompt.count);
    hr_report_count(report, "cached_tokens", t->prompt.cached);
    hr_report_count(report, "reply_tokens", t->count);
    hr_report_real(report, "prefill_seconds", t->prefill.seconds);
    hr_report_real(report, "decode_tok_s", hr_work_rate(&t->decode));
    hr_report_append(t->c->turns, report);
}

static void print_speed(const turn *t) {
    const char *why = !strcmp(t->ending, "length")        ? "; cut by --max-tokens"
                      : !strcmp(t->ending, "context")     ? "; the context is full"
                      : !strcmp(t->ending, "interrupted") ? "; stopped"
                                                          : "";
    char *line = hr_cli_format(
        "[%" PRIu32 " tokens, %.1f tok/s; read %" PRIu64 " in %.2f s, %zu cached%s]\n", t->count,
        hr_work_rate(&t->decode), t->prefill.tokens, t->prefill.seconds, t->prompt.cached, why);
    hr_terminal_aside(line, strlen(line));
    free(line);
}

bool hr_conversation_reply(hr_conversation *c, hr_error *err) {
    turn t = {.c = c, .err = err};
    text *texts[] = {&t.reasoning, &t.answer};
    for (size_t i = 0; i < COUNT(texts); i++)
        texts[i]->stream = hr_cli_need(open_memstream(&texts[i]->bytes, &texts[i]->length));
    bool ok = prepare(&t) && read_prompt(&t) && generate(&t);
    for (size_t i = 0; i < COUNT(texts); i++)
        if (fclose(texts[i]->stream)) hr_cli_need(NULL);
    if (ok) {
        record(&t);
        print_speed(&t);
    }
    hr_error failure;
    hr_prefix_cache_remember(c->cache, c->session, NULL);
    if (!hr_prefix_cache_flush(c->cache, &failure)) hr_terminal_note("%s", failure.message);
    free(t.reasoning.bytes);
    free(t.answer.bytes);
    hr_free((void *)t.prompt.tokens);
    hr_sampler_destroy(t.sampler);
    hr_reply_destroy(t.reply);
    return ok;
}
