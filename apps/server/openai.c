/* OpenAI's chat completions and completions, which differ only inside a choice. */
#include "answer.h"

#include <math.h>
#include <string.h>

#define IMPOSSIBLE (-9999.0) /* JSON has no infinity */

json_t *hr_openai_error(const hr_refusal *refusal) {
    return json_pack("{s:{s:o, s:s, s:s?, s:s?}}", "error", "message",
                     hr_json_string(refusal->message), "type", hr_refusal_type(refusal), "param",
                     refusal->field, "code", refusal->code);
}

/* ---- Log-probabilities --------------------------------------------------------------------- */

static json_t *value_of(hr_logprob score) {
    return isnan(score.value) ? json_null() : json_real(fmax(score.value, IMPOSSIBLE));
}

static json_t *text_of(const hr_task *task, hr_logprob score) {
    size_t length;
    const char *bytes = hr_token_bytes(task->recipe->tokenizer, score.token, &length);
    return hr_json_text(bytes, length);
}

static json_t *describe_score(const hr_task *task, hr_logprob score) {
    size_t length;
    const char *bytes = hr_token_bytes(task->recipe->tokenizer, score.token, &length);
    json_t *list = json_array();
    for (size_t i = 0; i < length; i++)
        json_array_append_new(list, json_integer((unsigned char)bytes[i]));
    return json_pack("{s:o, s:o, s:o}", "token", text_of(task, score), "logprob", value_of(score),
                     "bytes", list);
}

json_t *hr_openai_logprobs(hr_choice *choice) {
    const hr_task *task = choice->task;
    json_t *list = json_array();
    for (; choice->written < choice->scored; choice->written++) {
        const hr_logprob *row = task->scores + choice->written * task->score_width;
        json_t *entry = describe_score(task, *row), *best = json_array();
        for (size_t i = 1; i < task->score_width; i++)
            json_array_append_new(best, describe_score(task, row[i]));
        json_object_set_new(entry, "top_logprobs", best);
        json_array_append_new(list, entry);
    }
    return list;
}

static json_t *chat_logprobs(hr_choice *choice) {
    return json_pack("{s:o, s:n}", "content", hr_openai_logprobs(choice), "refusal");
}

static json_t *plain_logprobs(hr_choice *choice) {
    const hr_task *task = choice->task;
    json_t *tokens = json_array(), *values = json_array(), *tops = json_array();
    json_t *offsets = json_array();
    for (; choice->written < choice->scored; choice->written++) {
        const hr_logprob *row = task->scores + choice->written * task->score_width;
        json_t *best = isnan(row->value) ? json_null() : json_object();
        for (size_t i = task->score_width - 1; json_is_object(best) && i > 0; i--) {
            json_t *text = text_of(task, row[i]); /* of tokens that look alike, the best stays */
            json_object_set_new(best, json_string_value(text), value_of(row[i]));
            json_decref(text);
        }
        json_array_append_new(tokens, text_of(task, *row));
        json_array_append_new(values, value_of(*row));
        json_array_append_new(tops, best);
        json_array_append_new(offsets, json_integer((json_int_t)choice->text_offset));
        size_t length;
        const char *bytes = hr_token_bytes(task->recipe->tokenizer, row->token, &length);
        for (size_t i = 0; i < length && !hr_token_is_control(task->recipe->tokenizer, row->token);
             i++)
            choice->text_offset += (bytes[i] & 0xc0) != 0x80; /* in characters */
    }
    return json_pack("{s:o, s:o, s:o, s:o}", "tokens", tokens, "token_logprobs", values,
                     "top_logprobs", tops, "text_offset", offsets);
}

/* ---- Both ---------------------------------------------------------------------------------- */

static bool is_chat(const hr_answer *answer) {
    return answer->dialect == &hr_chat_completions;
}

static json_t *describe_usage(const hr_answer *answer) {
    hr_usage usage = hr_answer_usage(answer);
    return json_pack("{s:I, s:I, s:I, s:{s:I}, s:{s:I}}", "prompt_tokens", usage.prompt,
                     "completion_tokens", usage.generated, "total_tokens",
                     usage.prompt + usage.generated, "prompt_tokens_details", "cached_tokens",
                     usage.cached, "completion_tokens_details", "reasoning_tokens",
                     usage.reasoning);
}

static json_t *envelope(const hr_answer *answer, json_t *choices, bool usage) {
    const char *object = !is_chat(answer)         ? "text_completion"
                         : answer->request.stream ? "chat.completion.chunk"
                                                  : "chat.completion";
    return json_pack("{s:s+, s:s, s:I, s:O, s:o, s:o*}", "id",
                     is_chat(answer) ? "chatcmpl-" : "cmpl-", answer->id, "object", object,
                     "created", answer->created, "model", answer->request.model, "choices", choices,
                     "usage", usage ? describe_usage(answer) : NULL);
}

static json_t *describe_choice(hr_answer *answer, hr_choice *choice, json_t *content) {
    hr_ending ending = choice->ended ? choice->task->outcome.ending : HR_ENDING_NONE;
    static const char *const reasons[] = {[HR_ENDING_TURN] = "stop",
                                          [HR_ENDING_CALLS] = "tool_calls",
                                          [HR_ENDING_STOP] = "stop",
                                          [HR_ENDING_CUT] = "length"};
    bool chat = is_chat(answer), stream = answer->request.stream;
    json_t *logprobs = NULL;
    if (answer->request.logprobs && (choice->written < choice->scored || !stream))
        logprobs = chat ? chat_logprobs(choice) : plain_logprobs(choice);
    const char *field = !chat ? "text" : stream ? "delta" : "message";
    return json_pack("{s:I, s:o, s:o?, s:s?}", "index", (json_int_t)choice->index, field, content,
                     "logprobs", logprobs, "finish_reason", reasons[ending]);
}

static void send_chunk(hr_answer *answer, hr_choice *choice, json_t *content) {
    json_t *choices = json_pack("[o]", describe_choice(answer, choice, content));
    hr_answer_event(answer, NULL, envelope(answer, choices, false));
}

static void send_nothing(hr_answer *answer, hr_choice *choice) {
    send_chunk(answer, choice, is_chat(answer) ? json_object() : json_string(""));
}

static void keep_waiting(hr_answer *answer) {
    hr_choice *choice = answer->choices;
    while (choice->ended)
        choice++;
    send_nothing(answer, choice);
}

static void end_stream(hr_answer *answer) {
    if (answer->request.stream_usage)
        hr_answer_event(answer, NULL, envelope(answer, json_array(), true));
    evbuffer_add_printf(answer->out, "data: [DONE]\n\n");
}

static void give_up(hr_answer *answer, const hr_refusal *refusal) {
    hr_answer_event(answer, NULL, hr_openai_error(refusal));
}

/* All of a choice's text of one kind, or NULL if there is none. */
static json_t *gather(const hr_choice *choice, hr_piece kind) {
    struct evbuffer *all = hr_cli_need(evbuffer_new());
    for (size_t i = 0; i < choice->part_count; i++)
        if (choice->parts[i].kind == kind) evbuffer_add_buffer(all, choice->parts[i].text);
    json_t *text = evbuffer_get_length(all) ? hr_part_text(&(hr_part){.text = all}) : NULL;
    evbuffer_free(all);
    return text;
}

static json_t *describe_call(const hr_part *part, json_t *arguments) {
    return json_pack("{s:s+, s:s, s:{s:O, s:o}}", "id", "call_", part->id, "type", "function",
                     "function", "name", part->name, "arguments", arguments);
}

static json_t *describe_message(const hr_choice *choice) {
    json_t *calls = NULL, *text = gather(choice, HR_PIECE_TEXT);
    for (size_t i = 0; i < choice->part_count; i++) {
        const hr_part *part = &choice->parts[i];
        if (part->kind != HR_PIECE_CALL || part->unfinished) continue;
        if (!calls) calls = json_array();
        json_array_append_new(calls, describe_call(part, hr_part_text(part)));
    }
    return json_pack("{s:s, s:o?, s:o*, s:o*}", "role", "assistant", "content",
                     text || calls ? text : json_string(""), "reasoning_content",
                     gather(choice, HR_PIECE_REASONING), "tool_calls", calls);
}

static json_t *describe_whole(hr_answer *answer) {
    json_t *choices = json_array();
    for (size_t i = 0; i < answer->choice_count; i++) {
        hr_choice *choice = &answer->choices[i];
        json_t *content =
            is_chat(answer) ? describe_message(choice) : gather(choice, HR_PIECE_TEXT);
        json_array_append_new(choices,
                              describe_choice(answer, choice, content ? content : json_string("")));
    }
    return envelope(answer, choices, true);
}

/* ---- Chat completions ---------------------------------------------------------------------- */

static void read_message(hr_request *request, const json_t *given) {
    hr_refusal *no = &request->refusal;
    json_t *message = hr_field_is(given, "role", "tool")
                          ? hr_conversation_add_result(
                                request, hr_field_of(given, "tool_call_id", JSON_STRING, no))
                          : hr_conversation_add(request, hr_field_text(given, "role", "", no));
    hr_conversation_add_text(request, message, "content", hr_field(given, "content"));
    json_t *name = hr_field_of(given, "name", JSON_STRING, no);
    if (name) json_object_set(message, "name", name);
    if (!hr_field_is(given, "role", "assistant")) {
        if (!hr_field(given, "content")) hr_refuse(no, "content", "a message's content is missing");
        return;
    }
    json_t *reasoning = hr_field_of(given, "reasoning_content", JSON_STRING, no);
    if (!reasoning) reasoning = hr_field_of(given, "reasoning", JSON_STRING, no);
    hr_conversation_add_text(request, message, "reasoning_content", reasoning);
    const json_t *calls = hr_field_of(given, "tool_calls", JSON_ARRAY, no);
    for (size_t i = 0; i < json_array_size(calls); i++) {
        const json_t *call = json_array_get(calls, i);
        const json_t *function = hr_field_required(call, "function", JSON_OBJECT, no);
        hr_conversation_add_call(request, message, hr_field_of(call, "id", JSON_STRING, no),
                                 hr_field_required(function, "name", JSON_STRING, no),
                                 hr_field(function, "arguments"));
    }
}

static void read_chat(hr_request *request, const json_t *body) {
    hr_refusal *no = &request->refusal;
    const json_t *messages = hr_field_required(body, "messages", JSON_ARRAY, no);
    for (size_t i = 0; i < json_array_size(messages) && !no->status; i++)
        read_message(request, json_array_get(messages, i));
    const json_t *tools = hr_field_of(body, "tools", JSON_ARRAY, no);
    for (size_t i = 0; i < json_array_size(tools) && !no->status; i++) {
        json_t *function = hr_field_required(json_array_get(tools, i), "function", JSON_OBJECT, no);
        hr_conversation_add_tool(request, json_incref(function));
    }
}

static void begin_chat(hr_answer *answer) {
    for (size_t i = 0; i < answer->choice_count; i++)
        send_chunk(answer, &answer->choices[i],
                   json_pack("{s:s, s:s}", "role", "assistant", "content", ""));
}

static void send_call(hr_answer *answer, hr_choice *choice, const hr_part *part, json_t *call) {
    json_object_set_new(call, "index", json_integer((json_int_t)part->call_index));
    send_chunk(answer, choice, json_pack("{s:[o]}", "tool_calls", call));
}

static void open_chat_part(hr_answer *answer, hr_choice *choice, const hr_part *part) {
    if (part->kind == HR_PIECE_CALL)
        send_call(answer, choice, part, describe_call(part, json_string("")));
}

static void grow_chat_part(hr_answer *answer, hr_choice *choice, const hr_part *part,
                           json_t *text) {
    const char *field = part->kind == HR_PIECE_TEXT ? "content" : "reasoning_content";
    if (part->kind == HR_PIECE_CALL)
        send_call(answer, choice, part, json_pack("{s:{s:O}}", "function", "arguments", text));
    else
        send_chunk(answer, choice, json_pack("{s:O}", field, text));
}

const hr_dialect hr_chat_completions = {.read = read_chat,
                                        .error = hr_openai_error,
                                        .whole = describe_whole,
                                        .begin = begin_chat,
                                        .wait = keep_waiting,
                                        .open = open_chat_part,
                                        .grow = grow_chat_part,
                                        .finish = send_nothing,
                                        .end = end_stream,
                                        .give_up = give_up};

/* ---- Completions --------------------------------------------------------------------------- */

static void read_prompts(hr_request *request, const json_t *body) {
    hr_refusal *no = &request->refusal;
    json_t *prompt = hr_field(body, "prompt"), *first = json_array_get(prompt, 0);
    if (!prompt) hr_refuse(no, "prompt", "prompt is missing");
    request->prompts =
        first && !json_is_number(first) ? json_copy(prompt) : json_pack("[O?]", prompt);
    request->echo = hr_field_flag(body, "echo", false, no);
    const json_t *suffix = hr_field_of(body, "suffix", JSON_STRING, no);
    if (json_string_length(suffix)) request->suffix = suffix;
}

static void grow_text(hr_answer *answer, hr_choice *choice, const hr_part *part, json_t *text) {
    (void)part;
    send_chunk(answer, choice, json_incref(text));
}

const hr_dialect hr_completions = {.read = read_prompts,
                                   .error = hr_openai_error,
                                   .whole = describe_whole,
                                   .begin = keep_waiting,
                                   .wait = keep_waiting,
                                   .grow = grow_text,
                                   .finish = send_nothing,
                                   .end = end_stream,
                                   .give_up = give_up};
