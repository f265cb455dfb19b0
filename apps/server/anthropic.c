/* Anthropic's Messages. */
#include "answer.h"

#include <string.h>

#define BILLING_HEADER "x-anthropic-billing-header:"
#define SIGNATURE "aGVhZHJhY2U=" /* clients keep only signed thinking; nothing checks it */

/* ---- The request --------------------------------------------------------------------------- */

/* Claude Code opens with a line that changes in every request, and would spoil all reuse. */
static void read_system(hr_request *request, json_t *system) {
    json_t *message = hr_conversation_add(request, "system");
    hr_conversation_add_text(request, message, "content", system);
    json_t *parts = json_object_get(message, "content"), *first = json_array_get(parts, 0);
    const char *text = json_string_value(first);
    if (text && !strncmp(text, BILLING_HEADER, strlen(BILLING_HEADER))) {
        size_t line = strcspn(text, "\n");
        line += strspn(text + line, "\n");
        json_array_set_new(parts, 0, json_stringn(text + line, json_string_length(first) - line));
        if (!json_string_length(json_array_get(parts, 0))) json_array_remove(parts, 0);
    }
    if (!json_array_size(parts)) json_array_clear(request->messages);
}

static void read_block(hr_request *request, const char *role, json_t *block) {
    hr_refusal *no = &request->refusal;
    if (hr_field_is(block, "type", "tool_result")) {
        json_t *message =
            hr_conversation_add_result(request, hr_field_of(block, "tool_use_id", JSON_STRING, no));
        if (hr_field_flag(block, "is_error", false, no))
            json_array_append_new(json_object_get(message, "content"), json_string("Error: "));
        hr_conversation_add_text(request, message, "content", hr_field(block, "content"));
    } else if (hr_field_is(block, "type", "tool_use")) {
        hr_conversation_add_call(request, hr_conversation_join(request, "assistant"),
                                 hr_field_of(block, "id", JSON_STRING, no),
                                 hr_field_required(block, "name", JSON_STRING, no),
                                 hr_field_of(block, "input", JSON_OBJECT, no));
    } else if (hr_field_is(block, "type", "thinking")) {
        hr_conversation_add_text(request, hr_conversation_join(request, "assistant"),
                                 "reasoning_content",
                                 hr_field_of(block, "thinking", JSON_STRING, no));
    } else if (!hr_field_is(block, "type", "redacted_thinking")) {
        hr_conversation_add_text(request, hr_conversation_join(request, role), "content", block);
    }
}

static void read_message(hr_request *request, const json_t *given) {
    hr_refusal *no = &request->refusal;
    const char *role = hr_field_text(given, "role", "", no);
    json_t *content = hr_field(given, "content");
    if (strcmp(role, "user") != 0 && strcmp(role, "assistant") != 0 && strcmp(role, "system") != 0)
        hr_refuse(no, "role", "a message's role must be user, assistant or system");
    if (!content) hr_refuse(no, "content", "a message's content is missing");
    if (!hr_field_is(json_array_get(content, 0), "type", "tool_result"))
        hr_conversation_add(request, role);
    if (!json_is_array(content)) read_block(request, role, content);
    for (size_t i = 0; i < json_array_size(content); i++)
        read_block(request, role, json_array_get(content, i));
}

static void read_request(hr_request *request, const json_t *body) {
    hr_refusal *no = &request->refusal;
    if (request->choices > 1) hr_refuse(no, "n", "n must be 1 on this route");
    request->logprobs = false;
    request->thinks_only_if_asked = true;
    read_system(request, hr_field(body, "system"));
    const json_t *messages = hr_field_required(body, "messages", JSON_ARRAY, no);
    if (!json_array_size(messages)) hr_refuse(no, "messages", "there must be at least one message");
    for (size_t i = 0; i < json_array_size(messages) && !no->status; i++)
        read_message(request, json_array_get(messages, i));
    const json_t *tools = hr_field_of(body, "tools", JSON_ARRAY, no);
    for (size_t i = 0; i < json_array_size(tools) && !no->status; i++) {
        const json_t *tool = json_array_get(tools, i);
        if (!hr_field(tool, "type") || hr_field(tool, "input_schema")) /* not one that they host */
            hr_conversation_add_tool(request,
                                     hr_conversation_function(request, tool, "input_schema"));
    }
}

/* ---- The answer ---------------------------------------------------------------------------- */

static json_t *describe_error(const hr_refusal *refusal) {
    json_t *message = refusal->context
                          ? json_sprintf("prompt is too long: %zu tokens > %zu maximum",
                                         refusal->prompt_tokens, refusal->context)
                          : hr_json_string(refusal->message);
    return json_pack("{s:s, s:{s:s, s:o}}", "type", "error", "error", "type",
                     hr_refusal_type(refusal), "message", message);
}

static json_t *describe_usage(const hr_answer *answer) {
    hr_usage usage = hr_answer_usage(answer);
    return json_pack("{s:I, s:I, s:i, s:I}", "input_tokens", usage.prompt - usage.cached,
                     "cache_read_input_tokens", usage.cached, "cache_creation_input_tokens", 0,
                     "output_tokens", usage.generated);
}

static json_t *describe_ending(const hr_answer *answer) {
    const hr_task *task = answer->choices->task;
    static const char *const reasons[] = {[HR_ENDING_TURN] = "end_turn",
                                          [HR_ENDING_CALLS] = "tool_use",
                                          [HR_ENDING_STOP] = "stop_sequence",
                                          [HR_ENDING_CUT] = "max_tokens"};
    hr_ending ending = task->outcome.ending;
    bool full = ending == HR_ENDING_CUT && task->limited_by_context;
    json_t *stop =
        ending == HR_ENDING_STOP ? json_array_get(answer->request.stops, task->outcome.stop) : NULL;
    return json_pack("{s:s, s:O?}", "stop_reason",
                     full ? "model_context_window_exceeded" : reasons[ending], "stop_sequence",
                     stop);
}

static json_t *describe_block(const hr_part *part, bool done) {
    if (part->kind == HR_PIECE_CALL)
        return json_pack("{s:s, s:s+, s:O, s:o}", "type", "tool_use", "id", "toolu_", part->id,
                         "name", part->name, "input",
                         done ? hr_part_arguments(part) : json_object());
    json_t *text = done ? hr_part_text(part) : json_string("");
    if (part->kind == HR_PIECE_TEXT) return json_pack("{s:s, s:o}", "type", "text", "text", text);
    return json_pack("{s:s, s:o, s:s}", "type", "thinking", "thinking", text, "signature",
                     done ? SIGNATURE : "");
}

static json_t *describe_message(const hr_answer *answer) {
    return json_pack("{s:s+, s:s, s:s, s:O, s:[], s:n, s:n, s:o}", "id", "msg_", answer->id, "type",
                     "message", "role", "assistant", "model", answer->request.model, "content",
                     "stop_reason", "stop_sequence", "usage", describe_usage(answer));
}

static json_t *describe_whole(hr_answer *answer) {
    const hr_choice *choice = answer->choices;
    json_t *message = describe_message(answer);
    for (size_t i = 0; i < choice->part_count; i++)
        if (!choice->parts[i].unfinished)
            json_array_append_new(json_object_get(message, "content"),
                                  describe_block(&choice->parts[i], true));
    return hr_json_with(message, describe_ending(answer));
}

/* ---- The stream ---------------------------------------------------------------------------- */

static void send_event(hr_answer *answer, const char *type, json_t *fields) {
    hr_answer_event(answer, type, hr_json_with(json_pack("{s:s}", "type", type), fields));
}

static void send_delta(hr_answer *answer, const hr_part *part, const char *type, const char *field,
                       json_t *text) {
    send_event(answer, "content_block_delta",
               json_pack("{s:I, s:{s:s, s:o}}", "index", (json_int_t)part->index, "delta", "type",
                         type, field, text));
}

static void begin_stream(hr_answer *answer) {
    send_event(answer, "message_start", json_pack("{s:o}", "message", describe_message(answer)));
}

static void keep_waiting(hr_answer *answer) {
    send_event(answer, "ping", NULL);
}

static void open_block(hr_answer *answer, hr_choice *choice, const hr_part *part) {
    (void)choice;
    send_event(answer, "content_block_start",
               json_pack("{s:I, s:o}", "index", (json_int_t)part->index, "content_block",
                         describe_block(part, false)));
}

static void grow_block(hr_answer *answer, hr_choice *choice, const hr_part *part, json_t *text) {
    (void)choice;
    json_incref(text);
    if (part->kind == HR_PIECE_CALL)
        send_delta(answer, part, "input_json_delta", "partial_json", text);
    else if (part->kind == HR_PIECE_TEXT)
        send_delta(answer, part, "text_delta", "text", text);
    else
        send_delta(answer, part, "thinking_delta", "thinking", text);
}

static void close_block(hr_answer *answer, hr_choice *choice, const hr_part *part) {
    (void)choice;
    if (part->kind == HR_PIECE_REASONING)
        send_delta(answer, part, "signature_delta", "signature", json_string(SIGNATURE));
    send_event(answer, "content_block_stop", json_pack("{s:I}", "index", (json_int_t)part->index));
}

static void end_stream(hr_answer *answer) {
    send_event(
        answer, "message_delta",
        json_pack("{s:o, s:o}", "delta", describe_ending(answer), "usage", describe_usage(answer)));
    send_event(answer, "message_stop", NULL);
}

static void give_up(hr_answer *answer, const hr_refusal *refusal) {
    hr_answer_event(answer, "error", describe_error(refusal));
}

const hr_dialect hr_messages = {.read = read_request,
                                .error = describe_error,
                                .whole = describe_whole,
                                .begin = begin_stream,
                                .wait = keep_waiting,
                                .open = open_block,
                                .grow = grow_block,
                                .close = close_block,
                                .end = end_stream,
                                .give_up = give_up};
