/* A reply is in one of three parts at a time: reasoning, text or a call. Markers move it between
 * them; all other tokens become whole characters and go to the part that it is in. */
#include "text/reply/reply.h"

#include "text/reply/call.h"

enum { REREAD_SHARE = 256 }; /* a call is read again when it has grown by this part: linear time */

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

static hr_span closer(const hr_reply *reply) {
    return reply->dialect.spelled ? hr_span_of(HR_CLOSE_CALL)
                                  : spelling(reply, reply->dialect.close_call);
}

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
    hr_prose_add(&reply->prose, reply->opener);
    hr_span call = hr_buffer_span(&reply->call);
    for (size_t start = 0, at = 0; at < call.length; at++) {
        uint8_t byte = (uint8_t)call.bytes[at];
        if (byte < HR_MARK_QUOTE) continue;
        hr_prose_add(&reply->prose, hr_span_cut(call, start, at));
        if (byte == HR_MARK_QUOTE)
            hr_prose_add(&reply->prose, spelling(reply, reply->dialect.quote));
        if (byte == HR_MARK_CLOSE) hr_prose_add(&reply->prose, closer(reply));
        start = at + 1;
    }
}

/* `mark` is HR_MARK_CLOSE, HR_MARK_END or 0. */
static void read_call(hr_reply *reply, int mark) {
    if (mark) hr_buffer_put(&reply->call, mark);
    hr_scan scan = {
        .input = hr_buffer_span(&reply->call), .close = closer(reply), .out = &reply->out};
    reply->out.length = 0;
    reply->read = scan.input.length;
    bool whole = hr_scan_calls(&scan, reply->dialect.syntax, reply->tools);
    send_calls(reply);
    bool within_string = !whole && scan.starved && mark == HR_MARK_CLOSE;
    if (!mark || within_string) return;
    if (!reply->sent) show_as_text(reply);
    reply->part = HR_IN_TEXT;
}

/* ---- Tokens -------------------------------------------------------------------------------- */

static void enter(hr_reply *reply, hr_reply_part next) {
    bool reasoning = next == HR_IN_REASONING;
    hr_prose_turn(&reply->prose, reasoning ? HR_PIECE_REASONING : HR_PIECE_TEXT,
                  reasoning ? reply->dialect.label : "");
    reply->part = next;
    reply->may_reason = false;
    reply->call.length = reply->read = reply->sent = 0;
}

static void open_call(hr_reply *reply, hr_span opener) {
    enter(reply, HR_IN_CALL);
    reply->opener = opener;
}

static void add_to_part(hr_reply *reply, hr_span text) {
    if (reply->info.ending) return;
    if (reply->part != HR_IN_CALL) {
        hr_prose_add(&reply->prose, text);
        return;
    }
    hr_buffer_add(&reply->call, text);
    if (reply->call.length > reply->read + reply->read / REREAD_SHARE) read_call(reply, 0);
}

static hr_span awaited_word(const hr_reply *reply) {
    return hr_span_of(reply->part == HR_IN_CALL ? HR_CLOSE_CALL : HR_OPEN_CALL);
}

static void give_up_word(hr_reply *reply) {
    if (reply->letters) add_to_part(reply, hr_span_cut(awaited_word(reply), 0, reply->letters));
    reply->letters = 0;
}

/* Looks for markers that are spelled out. Each has a '<' only at its start. */
static void add_characters(hr_reply *reply, hr_span text) {
    bool watching = reply->dialect.spelled && reply->may_call && reply->part != HR_IN_REASONING;
    size_t start = 0;
    for (size_t at = 0; watching && at < text.length && !reply->info.ending; at++) {
        hr_span word = awaited_word(reply);
        if (text.bytes[at] != word.bytes[reply->letters]) give_up_word(reply);
        if (text.bytes[at] != word.bytes[reply->letters]) continue;
        add_to_part(reply, hr_span_cut(text, start, at));
        start = at + 1;
        if (++reply->letters < word.length) continue;
        reply->letters = 0;
        if (reply->part == HR_IN_CALL)
            read_call(reply, HR_MARK_CLOSE);
        else if (!reply->prose.stopped)
            open_call(reply, word);
    }
    add_to_part(reply, hr_span_cut(text, start, text.length));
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

/* Before a marker or the end, what was waiting for more bytes gets none. */
static void end_bytes(hr_reply *reply) {
    give_up_word(reply);
    if (reply->utf8) add_to_part(reply, hr_span_of(HR_REPLACEMENT));
    reply->characters.length = 0;
    reply->utf8 = 0;
}

static void turn(hr_reply *reply, hr_reply_part next) {
    end_bytes(reply);
    enter(reply, next);
}

static void take_in_call(hr_reply *reply, hr_token token) {
    if (token != reply->dialect.close_call && token != reply->dialect.quote) {
        add_bytes(reply, visible(reply, token));
        return;
    }
    end_bytes(reply);
    if (token == reply->dialect.quote)
        hr_buffer_put(&reply->call, HR_MARK_QUOTE);
    else
        read_call(reply, HR_MARK_CLOSE);
}

/* Once there is text, <think> is the model speaking of it; Gemma's markers are never text. */
static void take_in_prose(hr_reply *reply, hr_token token) {
    const hr_dialect *dialect = &reply->dialect;
    bool reasoning = reply->part == HR_IN_REASONING, anywhere = *dialect->label;
    if (token == dialect->open_call && reply->may_call) {
        end_bytes(reply);
        open_call(reply, visible(reply, token));
    } else if (token == dialect->close_reasoning &&
               (reasoning || anywhere || !reply->prose.begun)) {
        turn(reply, HR_IN_TEXT);
    } else if (token == dialect->open_reasoning && (reply->may_reason || anywhere)) {
        turn(reply, HR_IN_REASONING);
    } else {
        hr_span bytes = visible(reply, token);
        for (size_t i = 0; i < bytes.length && reply->may_reason; i++)
            reply->may_reason = hr_is_blank(bytes.bytes[i]);
        add_bytes(reply, bytes);
    }
    reply->info.reasoning_tokens +=
        reply->part == HR_IN_REASONING || (reasoning && reply->part == HR_IN_TEXT);
}

static void end(hr_reply *reply, hr_ending ending) {
    end_bytes(reply);
    if (reply->part == HR_IN_CALL) read_call(reply, ending == HR_ENDING_CUT ? 0 : HR_MARK_END);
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
    return (reply->part == HR_IN_REASONING && !leaves) ||
           hr_grammar_take(reply->grammar, token, err);
}

/* The last marker of the prompt's last turn says where the reply begins. */
void hr_reply_follow_prompt(hr_reply *reply, const hr_token *prompt, size_t count) {
    const hr_dialect *dialect = &reply->dialect;
    reply->may_reason = dialect->open_reasoning != HR_NO_TOKEN;
    for (size_t at = count; at-- > 0 && reply->may_reason;) {
        if (prompt[at] == dialect->open_reasoning) {
            enter(reply, HR_IN_REASONING);
            if (at + 1 < count) reply->prose.label = "";
        } else if (prompt[at] == dialect->close_reasoning) {
            reply->may_reason = false;
        } else if (hr_token_is_control(reply->tokenizer, prompt[at])) {
            break;
        }
    }
}

bool hr_reply_take(hr_reply *reply, hr_token token, hr_error *err) {
    if (token < 0) return hr_fail(err, HR_ERROR_ARGUMENT, "%d is no token", token);
    if (reply->info.ending) return true;
    if (!check_form(reply, token, err)) return false;
    if (hr_token_is_stop(reply->tokenizer, token))
        end(reply, HR_ENDING_TURN);
    else if (reply->part == HR_IN_CALL)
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
