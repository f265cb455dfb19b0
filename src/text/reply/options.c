/* What the caller asks of a reply: checked when it is made, and then enforced on the logits. */
#include <math.h>
#include <stdlib.h>

#include "text/internal.h"
#include "text/reply/reply.h"
#include "text/reply/schema.h"

enum { MAX_STOPS = 64, MAX_STOP_BYTES = 1024, MAX_JSON_BYTES = 1 << 20 };

/* ---- What may come next -------------------------------------------------------------------- */

static void set_logit(float *logits, uint32_t vocabulary, hr_token token, float logit) {
    if ((uint32_t)token < vocabulary) logits[token] = logit;
}

static void restore(hr_reply *reply, const float *logits, uint32_t vocabulary, hr_token token) {
    if ((uint32_t)token < vocabulary) reply->filtered[token] = logits[token];
}

/* Reasoning is free, but the turn cannot end before the form is met. */
static void filter_free(hr_reply *reply, const float *logits, uint32_t vocabulary) {
    const hr_lexicon *lexicon = &reply->tokenizer->lexicon;
    memcpy(reply->filtered, logits, vocabulary * sizeof *logits);
    if (!reply->may_call)
        set_logit(reply->filtered, vocabulary, reply->dialect.open_call, -INFINITY);
    for (size_t i = 0; reply->grammar && i < lexicon->stop_count; i++)
        set_logit(reply->filtered, vocabulary, lexicon->stops[i], -INFINITY);
}

static bool is_tempted(const hr_reply *reply) {
    return json_array_size(reply->tools) && !reply->may_call;
}

bool hr_reply_has_filter(const hr_reply *reply) {
    return reply->grammar || reply->reasoning_limit < UINT32_MAX || is_tempted(reply);
}

const float *hr_reply_filter(hr_reply *reply, const float *logits, uint32_t vocabulary,
                             hr_error *err) {
    bool reasoning = reply->part == HR_IN_REASONING;
    bool overdue = reasoning && reply->info.reasoning_tokens >= reply->reasoning_limit;
    if (reply->info.ending || !(reply->grammar || overdue || is_tempted(reply))) return logits;
    if (!hr_grow(&reply->filtered, &reply->filtered_capacity, vocabulary, sizeof *logits, err))
        return NULL;
    if (overdue) {
        hr_forbid(reply->filtered, vocabulary);
        set_logit(reply->filtered, vocabulary, reply->dialect.close_reasoning, 0);
    } else if (reasoning || !reply->grammar) {
        filter_free(reply, logits, vocabulary);
    } else {
        if (!hr_grammar_filter(reply->grammar, logits, reply->filtered, vocabulary, err))
            return NULL;
        if (reply->may_reason) restore(reply, logits, vocabulary, reply->dialect.open_reasoning);
    }
    return reply->filtered;
}

/* ---- Life ---------------------------------------------------------------------------------- */

static bool parse(const char *text, const char *what, json_t **json, hr_error *err) {
    if (!text) return true;
    if (strnlen(text, MAX_JSON_BYTES + 1) > MAX_JSON_BYTES)
        return hr_fail(err, HR_ERROR_ARGUMENT, "%s may have at most %s of JSON", what,
                       hr_size(MAX_JSON_BYTES).text);
    return (*json = hr_json_load(text, what, err));
}

static bool keep_stops(hr_reply *reply, const hr_reply_options *options, hr_error *err) {
    if (options->stop_count > MAX_STOPS)
        return hr_fail(err, HR_ERROR_ARGUMENT, "there may be at most %d stop strings", MAX_STOPS);
    reply->prose.stops = reply->stops = json_array();
    for (size_t i = 0; i < options->stop_count; i++) {
        hr_span stop = hr_span_of(options->stops[i]);
        if (!stop.length || stop.length > MAX_STOP_BYTES || !hr_utf8_check(stop, NULL))
            return hr_fail(err, HR_ERROR_ARGUMENT, "a stop string must be 1 to %d bytes of UTF-8",
                           MAX_STOP_BYTES);
        if (json_array_append_new(reply->stops, json_string(stop.bytes)))
            return hr_fail(err, HR_ERROR_MEMORY, "out of memory for stop strings");
    }
    return true;
}

static bool keep_tools(hr_reply *reply, const hr_reply_options *options, hr_error *err) {
    if (!parse(options->tools, "the tools", &reply->tools, err)) return false;
    if (reply->tools && !json_is_array(reply->tools))
        return hr_fail(err, HR_ERROR_ARGUMENT, "the tools must be a JSON array");
    reply->may_call =
        json_array_size(reply->tools) && options->tool_use != HR_TOOLS_NONE && !options->raw;
    return true;
}

static bool can_require(const hr_reply *reply, const char *tool, hr_error *err) {
    if (!reply->may_call)
        return hr_fail(err, HR_ERROR_ARGUMENT, "a call is required, but no tool may be called");
    return !tool || hr_find_function(reply->tools, hr_span_of(tool)) ||
           hr_fail(err, HR_ERROR_ARGUMENT, "the required tool %.80s is not among the tools", tool);
}

static bool make_grammar(hr_reply *reply, const hr_reply_options *options, hr_error *err) {
    bool required = options->tool || options->tool_use == HR_TOOLS_REQUIRED;
    if (!required && !options->schema) return true;
    hr_form form = {.tool = options->tool};
    if (reply->may_call) form.tools = reply->tools;
    if (required ? can_require(reply, options->tool, err)
                 : parse(options->schema, "the schema", &form.schema, err))
        reply->grammar = hr_grammar_create(reply->tokenizer, &reply->dialect, &form, err);
    json_decref(form.schema);
    return reply->grammar;
}

static void ignore(void *user, hr_piece piece, const char *text, size_t length) {
    (void)user, (void)piece, (void)text, (void)length;
}

hr_reply *hr_reply_create(const hr_tokenizer *tokenizer, const hr_reply_options *options,
                          hr_error *err) {
    hr_reply_options given = HR_INIT(hr_reply_options);
    if (!hr_take_sized(&given, options, "hr_reply_options", err)) return NULL;
    hr_reply *reply = hr_alloc(1, sizeof *reply, err);
    if (!reply) return NULL;
    *reply =
        (hr_reply){.tokenizer = tokenizer,
                   .dialect = hr_dialect_of(tokenizer, given.raw),
                   .single_call = given.single_call,
                   .reasoning_limit = given.reasoning_limit ? given.reasoning_limit : UINT32_MAX,
                   .info = HR_INIT(hr_reply_info),
                   .prose = {.receive = given.receive ? given.receive : ignore,
                             .user = given.user,
                             .framed = !given.raw,
                             .piece = HR_PIECE_TEXT,
                             .label = "",
                             .begun = true}};
    hr_reply_follow_prompt(reply, given.prompt, given.prompt_count);
    if (keep_stops(reply, &given, err) && keep_tools(reply, &given, err) &&
        make_grammar(reply, &given, err))
        return reply;
    hr_reply_destroy(reply);
    return NULL;
}

void hr_reply_destroy(hr_reply *reply) {
    if (!reply) return;
    json_decref(reply->tools);
    json_decref(reply->stops);
    free(reply->characters.bytes);
    free(reply->prose.held.bytes);
    free(reply->call.bytes);
    hr_grammar_destroy(reply->grammar);
    free(reply->filtered);
    free(reply->out.bytes);
    free(reply);
}
