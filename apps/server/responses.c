/* OpenAI's Responses. Nothing is stored, so each request brings the whole conversation.
 *
 * Models know only functions. A tool in a namespace gets a joined name, and a custom tool becomes a
 * function of one string; the answer undoes both. */
#include "answer.h"

#include <stdio.h>
#include <string.h>

/* ---- The request --------------------------------------------------------------------------- */

static json_t *joined_name(hr_request *request, const json_t *named, const char *space) {
    const json_t *name = hr_field_required(named, "name", JSON_STRING, &request->refusal);
    const char *gap = !*space || space[strlen(space) - 1] == '_' ? "" : "__";
    return json_pack("s++", space, gap, name ? json_string_value(name) : "");
}

static void read_tool(hr_request *request, const json_t *tool, const char *space) {
    hr_refusal *no = &request->refusal;
    bool custom = hr_field_is(tool, "type", "custom");
    if (!hr_field_required(tool, "type", JSON_STRING, no)) return;
    if (!custom && !hr_field_is(tool, "type", "function")) return; /* one that OpenAI would host */
    json_t *function = hr_conversation_function(request, tool, "parameters");
    json_t *name = joined_name(request, tool, space);
    json_object_set_new(function, "name", name);
    if (custom) {
        const char *grammar = hr_field_text(hr_field(tool, "format"), "definition", "", no);
        json_object_set_new(function, "parameters",
                            json_pack("{s:s, s:{s:{s:s, s:s+}}, s:[s]}", "type", "object",
                                      "properties", "input", "type", "string", "description",
                                      *grammar ? "Text in this grammar:\n" : "Plain text.", grammar,
                                      "required", "input"));
    }
    json_object_set_new(json_object_get(request->dialect, "origins"), json_string_value(name),
                        json_pack("{s:O*, s:s*, s:b}", "name", hr_field(tool, "name"), "namespace",
                                  *space ? space : NULL, "custom", custom));
    hr_conversation_add_tool(request, function);
}

static void read_tools(hr_request *request, const json_t *tools) {
    hr_refusal *no = &request->refusal;
    for (size_t i = 0; i < json_array_size(tools) && !no->status; i++) {
        const json_t *tool = json_array_get(tools, i);
        read_tool(request, tool, "");
        if (!hr_field_is(tool, "type", "namespace")) continue;
        const json_t *inner = hr_field_required(tool, "tools", JSON_ARRAY, no);
        for (size_t k = 0; k < json_array_size(inner) && !no->status; k++)
            read_tool(request, json_array_get(inner, k), hr_field_text(tool, "name", "", no));
    }
}

static void read_call(hr_request *request, const json_t *item, json_t *arguments) {
    hr_refusal *no = &request->refusal;
    json_t *name = joined_name(request, item, hr_field_text(item, "namespace", "", no));
    hr_conversation_add_call(request, hr_conversation_join(request, "assistant"),
                             hr_field_of(item, "call_id", JSON_STRING, no), name, arguments);
    json_decref(name);
}

/* A turn of the assistant comes as several items: reasoning, a message, and calls. */
static void read_item(hr_request *request, const json_t *item) {
    hr_refusal *no = &request->refusal;
    const char *type = hr_field_text(item, "type", "message", no);
    if (!strcmp(type, "message")) {
        const char *role = hr_field_text(item, "role", "", no);
        json_t *message = strcmp(role, "assistant") ? hr_conversation_add(request, role)
                                                    : hr_conversation_join(request, role);
        if (!hr_field(item, "content")) hr_refuse(no, "content", "a message's content is missing");
        hr_conversation_add_text(request, message, "content", hr_field(item, "content"));
    } else if (!strcmp(type, "reasoning")) {
        json_t *content = hr_field(item, "content");
        hr_conversation_add_text(request, hr_conversation_join(request, "assistant"),
                                 "reasoning_content",
                                 json_array_size(content) ? content : hr_field(item, "summary"));
    } else if (!strcmp(type, "function_call")) {
        read_call(request, item, hr_field(item, "arguments"));
    } else if (!strcmp(type, "custom_tool_call")) {
        json_t *arguments =
            json_pack("{s:O*}", "input", hr_field_of(item, "input", JSON_STRING, no));
        read_call(request, item, arguments);
        json_decref(arguments);
    } else if (!strcmp(type, "function_call_output") || !strcmp(type, "custom_tool_call_output")) {
        json_t *message =
            hr_conversation_add_result(request, hr_field_of(item, "call_id", JSON_STRING, no));
        hr_conversation_add_text(request, message, "content", hr_field(item, "output"));
    } else if (strcmp(type, "web_search_call") != 0) { /* which holds nothing for the model */
        hr_refuse(no, "input", "input items of the type %.60s are not supported", type);
    }
}

static void read_request(hr_request *request, const json_t *body) {
    static const char *const stored[] = {"previous_response_id", "conversation"};
    hr_refusal *no = &request->refusal;
    for (size_t i = 0; i < COUNT(stored); i++)
        if (hr_field(body, stored[i]))
            hr_refuse(no, stored[i], "%s is not supported; send the whole conversation as input",
                      stored[i]);
    if (request->choices > 1) hr_refuse(no, "n", "n must be 1 on this route");
    const json_t *include = hr_field_of(body, "include", JSON_ARRAY, no);
    for (size_t i = 0; i < json_array_size(include); i++) {
        const char *wanted = json_string_value(json_array_get(include, i));
        request->logprobs |= wanted && !strcmp(wanted, "message.output_text.logprobs");
    }

    json_t *instructions = hr_field(body, "instructions"), *input = hr_field(body, "input");
    if (instructions)
        hr_conversation_add_text(request, hr_conversation_add(request, "system"), "content",
                                 instructions);
    if (json_is_string(input))
        hr_conversation_add_text(request, hr_conversation_add(request, "user"), "content", input);
    else if (!json_is_array(input))
        hr_refuse(no, "input", "input must be a string, or an array of items");
    for (size_t i = 0; i < json_array_size(input) && !no->status; i++)
        read_item(request, json_array_get(input, i));

    json_t *tools = hr_field_of(body, "tools", JSON_ARRAY, no),
           *choice = hr_field(body, "tool_choice");
    json_object_set_new(request->dialect, "origins", json_object());
    json_object_set_new(request->dialect, "echo",
                        json_pack("{s:o, s:o, s:b}", "tools",
                                  tools ? json_incref(tools) : json_array(), "tool_choice",
                                  choice ? json_incref(choice) : json_string("auto"),
                                  "parallel_tool_calls", !request->single_call));
    read_tools(request, tools);
    if (request->tool && hr_field(choice, "namespace")) {
        json_decref(request->tool);
        request->tool = joined_name(request, choice, hr_field_text(choice, "namespace", "", no));
    }
}

/* ---- Items --------------------------------------------------------------------------------- */

static const json_t *origin_of(const hr_answer *answer, const hr_part *part) {
    const json_t *origins = json_object_get(answer->request.dialect, "origins");
    return json_object_get(origins, json_string_value(part->name));
}

static bool is_custom(const hr_answer *answer, const hr_part *part) {
    return json_is_true(json_object_get(origin_of(answer, part), "custom"));
}

static json_t *item_id(const hr_part *part) {
    const char *prefix = part->kind == HR_PIECE_CALL   ? "fc_"
                         : part->kind == HR_PIECE_TEXT ? "msg_"
                                                       : "rs_";
    return json_pack("s+", prefix, part->id);
}

static json_t *custom_input(const hr_part *part) {
    json_t *arguments = hr_part_arguments(part), *input = json_object_get(arguments, "input");
    input = json_is_string(input) ? json_incref(input) : hr_part_text(part);
    json_decref(arguments);
    return input;
}

/* The scores of a whole part, which its deltas may have written before. */
static json_t *logprobs_of(const hr_choice *choice, const hr_part *part) {
    hr_choice again = *choice;
    again.written = part->first_score;
    if (part->index + 1 < choice->part_count) again.scored = part[1].first_score;
    return hr_openai_logprobs(&again);
}

static json_t *describe_content(const hr_choice *choice, const hr_part *part, bool done) {
    json_t *text = done ? hr_part_text(part) : json_string("");
    if (part->kind == HR_PIECE_REASONING)
        return json_pack("{s:s, s:o}", "type", "reasoning_text", "text", text);
    return json_pack("{s:s, s:o, s:[], s:o}", "type", "output_text", "text", text, "annotations",
                     "logprobs", done ? logprobs_of(choice, part) : json_array());
}

static json_t *describe_item(const hr_answer *answer, const hr_part *part, bool done) {
    json_t *item =
        json_pack("{s:o, s:s}", "id", item_id(part), "status", done ? "completed" : "in_progress");
    if (part->kind != HR_PIECE_CALL) {
        json_t *content = json_array();
        if (done) json_array_append_new(content, describe_content(answer->choices, part, true));
        json_object_set_new(item, "content", content);
        return hr_json_with(item,
                            part->kind == HR_PIECE_TEXT
                                ? json_pack("{s:s, s:s}", "type", "message", "role", "assistant")
                                : json_pack("{s:s, s:[]}", "type", "reasoning", "summary"));
    }
    const json_t *origin = origin_of(answer, part);
    bool custom = is_custom(answer, part);
    json_t *value = !done ? json_string("") : custom ? custom_input(part) : hr_part_text(part);
    return hr_json_with(
        item, json_pack("{s:s, s:s+, s:O, s:O*, s:o}", "type",
                        custom ? "custom_tool_call" : "function_call", "call_id", "call_", part->id,
                        "name", origin ? hr_field(origin, "name") : part->name, "namespace",
                        hr_field(origin, "namespace"), custom ? "input" : "arguments", value));
}

static json_t *describe_response(const hr_answer *answer, const char *status) {
    json_t *response = json_pack("{s:s+, s:s, s:I, s:O, s:s, s:[], s:n, s:n, s:n}", "id", "resp_",
                                 answer->id, "object", "response", "created_at", answer->created,
                                 "model", answer->request.model, "status", status, "output",
                                 "error", "incomplete_details", "usage");
    json_object_update(response, json_object_get(answer->request.dialect, "echo"));
    return response;
}

static json_t *describe_whole(hr_answer *answer) {
    const hr_choice *choice = answer->choices;
    bool cut = choice->task->outcome.ending == HR_ENDING_CUT;
    json_t *response = describe_response(answer, cut ? "incomplete" : "completed");
    for (size_t i = 0; i < choice->part_count; i++)
        if (!choice->parts[i].unfinished)
            json_array_append_new(json_object_get(response, "output"),
                                  describe_item(answer, &choice->parts[i], true));
    if (cut)
        json_object_set_new(response, "incomplete_details",
                            json_pack("{s:s}", "reason", "max_output_tokens"));
    hr_usage usage = hr_answer_usage(answer);
    json_object_set_new(response, "usage",
                        json_pack("{s:I, s:{s:I, s:i}, s:I, s:{s:I}, s:I}", "input_tokens",
                                  usage.prompt, "input_tokens_details", "cached_tokens",
                                  usage.cached, "cache_write_tokens", 0, "output_tokens",
                                  usage.generated, "output_tokens_details", "reasoning_tokens",
                                  usage.reasoning, "total_tokens", usage.prompt + usage.generated));
    return response;
}

/* ---- The stream ---------------------------------------------------------------------------- */

static void send_event(hr_answer *answer, const char *name, json_t *fields) {
    char type[64];
    snprintf(type, sizeof type, "response.%s", name);
    json_t *event = json_pack("{s:s, s:I}", "type", type, "sequence_number", answer->events);
    hr_answer_event(answer, type, hr_json_with(event, fields));
}

static void send_response(hr_answer *answer, const char *name, json_t *response) {
    send_event(answer, name, json_pack("{s:o}", "response", response));
}

static void send_item(hr_answer *answer, const hr_part *part, bool done) {
    send_event(answer, done ? "output_item.done" : "output_item.added",
               json_pack("{s:I, s:o}", "output_index", (json_int_t)part->index, "item",
                         describe_item(answer, part, done)));
}

static void send_inside(hr_answer *answer, const hr_part *part, const char *name, json_t *fields) {
    json_t *place = json_pack("{s:o, s:I, s:o*}", "item_id", item_id(part), "output_index",
                              (json_int_t)part->index, "content_index",
                              part->kind == HR_PIECE_CALL ? NULL : json_integer(0));
    send_event(answer, name, hr_json_with(place, fields));
}

static void keep_waiting(hr_answer *answer) {
    send_response(answer, "in_progress", describe_response(answer, "in_progress"));
}

static void begin_stream(hr_answer *answer) {
    send_response(answer, "created", describe_response(answer, "in_progress"));
    if (!answer->request.refusal.status) keep_waiting(answer);
}

static void open_item(hr_answer *answer, hr_choice *choice, const hr_part *part) {
    choice->written = part->first_score;
    send_item(answer, part, false);
    if (part->kind == HR_PIECE_TEXT)
        send_inside(answer, part, "content_part.added",
                    json_pack("{s:o}", "part", describe_content(choice, part, false)));
}

static void grow_item(hr_answer *answer, hr_choice *choice, const hr_part *part, json_t *text) {
    if (part->kind == HR_PIECE_TEXT)
        send_inside(answer, part, "output_text.delta",
                    json_pack("{s:O, s:o}", "delta", text, "logprobs", hr_openai_logprobs(choice)));
    else if (part->kind == HR_PIECE_REASONING)
        send_inside(answer, part, "reasoning_text.delta", json_pack("{s:O}", "delta", text));
    else if (!is_custom(answer, part))
        send_inside(answer, part, "function_call_arguments.delta",
                    json_pack("{s:O}", "delta", text));
}

static void close_item(hr_answer *answer, hr_choice *choice, const hr_part *part) {
    if (part->unfinished) return; /* Codex makes any call that is done, whatever its status */
    if (part->kind == HR_PIECE_TEXT) {
        send_inside(answer, part, "output_text.done",
                    json_pack("{s:o, s:o}", "text", hr_part_text(part), "logprobs",
                              logprobs_of(choice, part)));
        send_inside(answer, part, "content_part.done",
                    json_pack("{s:o}", "part", describe_content(choice, part, true)));
    } else if (part->kind == HR_PIECE_REASONING) {
        send_inside(answer, part, "reasoning_text.done",
                    json_pack("{s:o}", "text", hr_part_text(part)));
    } else if (is_custom(answer, part)) {
        send_inside(answer, part, "custom_tool_call_input.delta",
                    json_pack("{s:o}", "delta", custom_input(part)));
        send_inside(answer, part, "custom_tool_call_input.done",
                    json_pack("{s:o}", "input", custom_input(part)));
    } else {
        const json_t *origin = origin_of(answer, part);
        send_inside(answer, part, "function_call_arguments.done",
                    json_pack("{s:O, s:o}", "name", origin ? hr_field(origin, "name") : part->name,
                              "arguments", hr_part_text(part)));
    }
    send_item(answer, part, true);
}

static void end_stream(hr_answer *answer) {
    json_t *response = describe_whole(answer);
    send_response(answer, json_string_value(json_object_get(response, "status")), response);
}

static void give_up(hr_answer *answer, const hr_refusal *refusal) {
    json_t *response = describe_response(answer, "failed");
    json_object_set_new(response, "error",
                        json_pack("{s:s, s:o}", "code",
                                  refusal->code ? refusal->code : "server_error", "message",
                                  hr_json_string(refusal->message)));
    send_response(answer, "failed", response);
}

const hr_dialect hr_responses = {.read = read_request,
                                 .error = hr_openai_error,
                                 .whole = describe_whole,
                                 .streams_overflow = true,
                                 .begin = begin_stream,
                                 .wait = keep_waiting,
                                 .open = open_item,
                                 .grow = grow_item,
                                 .close = close_item,
                                 .end = end_stream,
                                 .give_up = give_up};
