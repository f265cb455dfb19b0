/* A reply is in one of three parts at a time: reasoning, text or a call. Markers move it between
 * them; all other tokens become whole characters and go to the part that it is in. */
#include <math.h>
#include <stdlib.h>

#include "text/grammar/grammar.h"
#include "text/reply/call.h"
#include "text/reply/prose.h"
#include "text/reply/schema.h"

enum {
    MAX_STOPS = 64,
    MAX_STOP_BYTES = 1024,
    MAX_JSON_BYTES = 1 << 20,
    REREAD_SHARE = 256, /* a call is read again when it has grown by this part: linear time */
};

typedef enum part { IN_TEXT, IN_REASONING, IN_CALL } part;

struct hr_reply {
    const hr_tokenizer *tokenizer;
    hr_dialect dialect;
    json_t *tools, *stops;
    bool may_call, single_call;
    uint32_t reasoning_limit;

    hr_reply_info info;
    part part;
    bool may_reason;      /* nothing has been said yet */
    hr_buffer characters; /* of the last token; between tokens, the start of one character */
    int utf8;             /* the state after those bytes */
    hr_prose prose;

    hr_buffer call, out; /* the model's words, and what hr_scan_calls makes of them */
    size_t read, sent;   /* of each, so far */

    hr_grammar *grammar; /* NULL if the reply may have any form */
    float *filtered;
    size_t filtered_capacity;
};

static bool has_memory(const hr_reply *reply, hr_error *err) {
    return !(reply->characters.failed || reply->prose.held.failed || reply->call.failed ||
             reply->out.failed) ||
           hr_fail(err, HR_ERROR_MEMORY, "out of memory for a reply; close other programs");
}

static hr_span spelling(const hr_reply *reply, hr_token token) {
    hr_span text;
    text.bytes = hr_token_bytes(reply->tokenizer, token, &text.length);
    return text;
}

static hr_span visible(const hr_reply *reply, hr_token token) {
    return hr_token_is_control(reply->tokenizer, token) ? hr_span_of("") : spelling(reply, token);
}

/* ---- Calls --------------------------------------------------------------------------------- */

static void send_calls(hr_reply *reply) {
    const hr_buffer *out = &reply->out;
    while (reply->sent < out->length && !reply->info.ending) {
        size_t start = reply->sent, end = start + 1;
        uint8_t first = (uint8_t)out->bytes[start];
        while (end < out->length && (uint8_t)out->bytes[end] < HR_OUT_CALL)
            end++;
        reply->sent = end;
        start += first >= HR_OUT_CALL;
        hr_piece piece = first == HR_OUT_CALL  ? HR_PIECE_CALL
                         : first == HR_OUT_END ? HR_PIECE_CALL_END
                                               : HR_PIECE_ARGUMENTS;
        if (end > start || piece == HR_PIECE_CALL_END)
            reply->prose.receive(reply->prose.user, piece, out->bytes + start, end - start);
        if (piece != HR_PIECE_CALL_END) continue;
        reply->info.calls++;
        if (reply->single_call) reply->info.ending = HR_ENDING_CALLS;
    }
}

/* What never got as far as a name was no call, and is shown as it came. */
static void show_as_text(hr_reply *reply) {
    hr_prose_add(&reply->prose, visible(reply, reply->dialect.open_call));
    hr_span call = hr_buffer_span(&reply->call);
    for (size_t start = 0, at = 0; at < call.length; at++) {
        uint8_t byte = (uint8_t)call.bytes[at];
        if (byte < HR_MARK_QUOTE) continue;
        hr_prose_add(&reply->prose, hr_span_cut(call, start, at));
        hr_token marker = byte == HR_MARK_QUOTE ? reply->dialect.quote : reply->dialect.close_call;
        if (byte != HR_MARK_END) hr_prose_add(&reply->prose, visible(reply, marker));
        start = at + 1;
    }
}

/* `mark` is HR_MARK_CLOSE, HR_MARK_END or 0. */
static void read_call(hr_reply *reply, int mark) {
    if (mark) hr_buffer_put(&reply->call, mark);
    hr_scan scan = {.input = hr_buffer_span(&reply->call),
                    .close = spelling(reply, reply->dialect.close_call),
                    .out = &reply->out};
    reply->out.length = 0;
    reply->read = scan.input.length;
    bool whole = hr_scan_calls(&scan, reply->dialect.syntax, reply->tools);
    send_calls(reply);
    bool within_string = !whole && scan.starved && mark == HR_MARK_CLOSE;
    if (!mark || within_string) return;
    if (!reply->sent) show_as_text(reply);
    reply->part = IN_TEXT;
}

/* ---- Tokens -------------------------------------------------------------------------------- */

static void add_characters(hr_reply *reply, hr_span text) {
    if (reply->part != IN_CALL) {
        hr_prose_add(&reply->prose, text);
        return;
    }
    hr_buffer_add(&reply->call, text);
    if (reply->call.length > reply->read + reply->read / REREAD_SHARE) read_call(reply, 0);
}

/* The longest start of a character that goes no further becomes one U+FFFD, as Unicode advises. */
static void add_bytes(hr_reply *reply, hr_span bytes) {
    hr_buffer *text = &reply->characters;
    size_t whole = 0;
    for (size_t i = 0; i < bytes.length;) {
        int state = hr_utf8_step(reply->utf8, (uint8_t)bytes.bytes[i]);
        if (state < 0) {
            text->length = whole;
            hr_buffer_add(text, hr_span_of(HR_REPLACEMENT));
        } else {
            hr_buffer_put(text, bytes.bytes[i]);
        }
        i += state >= 0 || !reply->utf8;
        reply->utf8 = HR_MAX(state, 0);
        if (!reply->utf8) whole = text->length;
    }
    if (!whole) return;
    add_characters(reply, (hr_span){text->bytes, whole});
    text->length -= whole;
    memmove(text->bytes, text->bytes + whole, text->length);
}

static void end_character(hr_reply *reply) {
    if (reply->utf8) add_characters(reply, hr_span_of(HR_REPLACEMENT));
    reply->characters.length = 0;
    reply->utf8 = 0;
}

static void enter(hr_reply *reply, part next) {
    end_character(reply);
    bool reasoning = next == IN_REASONING;
    hr_prose_turn(&reply->prose, reasoning ? HR_PIECE_REASONING : HR_PIECE_TEXT,
                  reasoning ? reply->dialect.label : "");
    reply->part = next;
    reply->may_reason = false;
    reply->call.length = reply->read = reply->sent = 0;
}

static void take_in_call(hr_reply *reply, hr_token token) {
    if (token != reply->dialect.close_call && token != reply->dialect.quote) {
        add_bytes(reply, visible(reply, token));
        return;
    }
    end_character(reply);
    if (token == reply->dialect.quote)
        hr_buffer_put(&reply->call, HR_MARK_QUOTE);
    else
        read_call(reply, HR_MARK_CLOSE);
}

/* Once there is text, <think> is the model speaking of it; Gemma's marker is never text. */
static void take_in_prose(hr_reply *reply, hr_token token) {
    const hr_dialect *dialect = &reply->dialect;
    bool reasoning = reply->part == IN_REASONING;
    if (token == dialect->open_call && reply->may_call) {
        enter(reply, IN_CALL);
    } else if (token == dialect->close_reasoning && (reasoning || !reply->prose.begun)) {
        enter(reply, IN_TEXT);
    } else if (token == dialect->open_reasoning && (reply->may_reason || *dialect->label)) {
        enter(reply, IN_REASONING);
    } else {
        hr_span bytes = visible(reply, token);
        for (size_t i = 0; i < bytes.length && reply->may_reason; i++)
            reply->may_reason = hr_is_blank(bytes.bytes[i]);
        add_bytes(reply, bytes);
    }
    reply->info.reasoning_tokens +=
        reply->part == IN_REASONING || (reasoning && reply->part == IN_TEXT);
}

static void end(hr_reply *reply, hr_ending ending) {
    end_character(reply);
    if (reply->part == IN_CALL) read_call(reply, ending == HR_ENDING_CUT ? 0 : HR_MARK_END);
    hr_prose_end(&reply->prose);
    if (reply->info.ending) return;
    reply->info.ending = ending == HR_ENDING_TURN && reply->info.calls ? HR_ENDING_CALLS : ending;
}

static bool settle(hr_reply *reply, hr_error *err) {
    if (reply->prose.stopped) reply->info.ending = HR_ENDING_STOP;
    reply->info.stop = reply->prose.stop;
    return has_memory(reply, err);
}

/* The grammar sees all but the reasoning, which a call may end. */
static bool check_form(hr_reply *reply, hr_token token, hr_error *err) {
    if (!reply->grammar) return true;
    if (reply->may_reason && token == reply->dialect.open_reasoning) {
        hr_grammar_restart(reply->grammar);
        return true;
    }
    bool leaves = (token == reply->dialect.open_call && reply->may_call) ||
                  hr_token_is_stop(reply->tokenizer, token);
    return (reply->part == IN_REASONING && !leaves) || hr_grammar_take(reply->grammar, token, err);
}

bool hr_reply_take(hr_reply *reply, hr_token token, hr_error *err) {
    if (token < 0) return hr_fail(err, HR_ERROR_ARGUMENT, "%d is no token", token);
    if (reply->info.ending) return true;
    if (!check_form(reply, token, err)) return false;
    if (hr_token_is_stop(reply->tokenizer, token))
        end(reply, HR_ENDING_TURN);
    else if (reply->part == IN_CALL)
        take_in_call(reply, token);
    else
        take_in_prose(reply, token);
    return settle(reply, err);
}

bool hr_reply_cut(hr_reply *reply, hr_error *err) {
    if (!reply->info.ending) end(reply, HR_ENDING_CUT);
    return settle(reply, err);
}

void hr_reply_get_info(const hr_reply *reply, hr_reply_info *info) {
    hr_copy_sized(info, &reply->info);
}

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

const float *hr_reply_filter(hr_reply *reply, const float *logits, uint32_t vocabulary,
                             hr_error *err) {
    bool reasoning = reply->part == IN_REASONING;
    bool overdue = reasoning && reply->info.reasoning_tokens >= reply->reasoning_limit;
    bool tempted = json_array_size(reply->tools) && !reply->may_call;
    if (reply->info.ending || !(reply->grammar || overdue || tempted)) return logits;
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

/* The last marker of the prompt's last turn says where the reply begins. */
static void follow_prompt(hr_reply *reply, const hr_token *prompt, size_t count) {
    const hr_dialect *dialect = &reply->dialect;
    reply->may_reason = dialect->open_reasoning != HR_NO_TOKEN;
    for (size_t at = count; at-- > 0 && reply->may_reason;) {
        if (prompt[at] == dialect->open_reasoning) {
            enter(reply, IN_REASONING);
            if (at + 1 < count) reply->prose.label = "";
        } else if (prompt[at] == dialect->close_reasoning) {
            reply->may_reason = false;
        } else if (hr_token_is_control(reply->tokenizer, prompt[at])) {
            break;
        }
    }
}

static bool parse(const char *text, const char *what, json_t **json, hr_error *err) {
    if (!text) return true;
    if (strnlen(text, MAX_JSON_BYTES + 1) > MAX_JSON_BYTES)
        return hr_fail(err, HR_ERROR_ARGUMENT, "%s may have at most %s of JSON", what,
                       hr_size(MAX_JSON_BYTES).text);
    json_error_t failure;
    *json = json_loads(text, JSON_DECODE_ANY | JSON_ALLOW_NUL, &failure);
    return *json || hr_fail(err, HR_ERROR_ARGUMENT, "%s must be JSON: %s", what, failure.text);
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
    reply->may_call = json_array_size(reply->tools) && options->tool_use != HR_TOOLS_NONE;
    return true;
}

static bool can_require(const hr_reply *reply, const char *tool, hr_error *err) {
    if (!reply->may_call)
        return hr_fail(err, HR_ERROR_ARGUMENT, "a call is required, but no tool may be called");
    if (tool && !hr_find_function(reply->tools, hr_span_of(tool)))
        return hr_fail(err, HR_ERROR_ARGUMENT, "the required tool %.80s is not among the tools",
                       tool);
    return reply->dialect.open_call != HR_NO_TOKEN ||
           hr_fail(err, HR_ERROR_ARGUMENT,
                   "a call is required, but the model's template has no known way to write one");
}

static bool make_grammar(hr_reply *reply, const hr_reply_options *options, hr_error *err) {
    bool required = options->tool || options->tool_use == HR_TOOLS_REQUIRED;
    if (!required && !options->schema) return true;
    hr_form form = {.tool = options->tool};
    if (reply->may_call && reply->dialect.open_call != HR_NO_TOKEN) form.tools = reply->tools;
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
    follow_prompt(reply, given.prompt, given.prompt_count);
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
