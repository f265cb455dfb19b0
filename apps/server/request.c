#include "request.h"

#include <string.h>
#include <unistd.h>

enum { MAX_STOP_BYTES = 1024, MAX_MODEL_BYTES = 512 };

/* The first of two names that the object has. */
static const char *either(const json_t *object, const char *name, const char *other) {
    return hr_field(object, name) ? name : other;
}

static void read_sampling(hr_request *request, const json_t *body) {
    hr_refusal *no = &request->refusal;
    hr_sampling *s = &request->sampling;
    int64_t seed = hr_field_integer(body, "seed", INT64_MIN, INT64_MAX, -1, no);
    s->seed = (uint64_t)seed;
    if (seed == -1 && getentropy(&s->seed, sizeof s->seed) < 0)
        s->seed = (uint64_t)(hr_cli_now() * 1e9);
    s->temperature = (float)hr_field_real(body, "temperature", 0, 1000, s->temperature, no);
    int64_t top_k = hr_field_integer(body, "top_k", -1, INT32_MAX, s->top_k, no);
    s->top_k = top_k < 0 ? 0 : (uint32_t)top_k;
    s->top_p = (float)hr_field_real(body, "top_p", 0, 1, s->top_p, no);
    if (s->top_p == 0 && hr_field(body, "top_p")) s->top_k = 1; /* the sampler's 0 keeps all */
    s->min_p = (float)hr_field_real(body, "min_p", 0, 1, s->min_p, no);
    s->repeat_penalty = (float)hr_field_real(
        body, either(body, "repeat_penalty", "repetition_penalty"), 0, 1000, s->repeat_penalty, no);
    s->presence_penalty =
        (float)hr_field_real(body, "presence_penalty", -1000, 1000, s->presence_penalty, no);
    s->frequency_penalty =
        (float)hr_field_real(body, "frequency_penalty", -1000, 1000, s->frequency_penalty, no);
    request->biases = hr_field_of(body, "logit_bias", JSON_OBJECT, no);

    if (json_is_number(hr_field(body, "logprobs"))) {
        request->logprobs = true;
        request->top_logprobs = hr_field_integer(body, "logprobs", 0, HR_MAX_TOP_LOGPROBS, 0, no);
    } else {
        request->top_logprobs =
            hr_field_integer(body, "top_logprobs", 0, HR_MAX_TOP_LOGPROBS, 0, no);
        request->logprobs = hr_field_flag(body, "logprobs", request->top_logprobs > 0, no);
    }
}

static void read_stops(hr_request *request, const json_t *body) {
    const char *name = either(body, "stop", "stop_sequences");
    json_t *given = hr_field(body, name);
    size_t count = json_is_array(given) ? json_array_size(given) : given != NULL;
    for (size_t i = 0; i < count; i++) {
        json_t *stop = json_is_array(given) ? json_array_get(given, i) : given;
        size_t length = json_string_length(stop);
        if (!json_is_string(stop) || count > HR_MAX_STOPS || length > MAX_STOP_BYTES ||
            strlen(json_string_value(stop)) < length) {
            hr_refuse(&request->refusal, name,
                      "%s must be at most %d strings, of at most %d bytes and without NUL", name,
                      HR_MAX_STOPS, MAX_STOP_BYTES);
            return;
        }
        if (length) json_array_append(request->stops, stop);
    }
}

static void read_length(hr_request *request, const json_t *body) {
    const char *name =
        either(body, "max_completion_tokens", either(body, "max_output_tokens", "max_tokens"));
    request->max_tokens = hr_field_integer(body, name, 0, INT64_MAX, INT64_MAX, &request->refusal);
    request->choices = hr_field_integer(body, "n", 1, HR_MAX_CHOICES, 1, &request->refusal);
    request->ignore_eos = hr_field_flag(body, "ignore_eos", false, &request->refusal);
    read_stops(request, body);
}

static void read_reasoning(hr_request *request, const json_t *body) {
    hr_refusal *no = &request->refusal;
    json_t *effort = hr_field_of(body, "reasoning_effort", JSON_STRING, no);
    if (!effort) effort = hr_field_of(hr_field(body, "reasoning"), "effort", JSON_STRING, no);
    json_t *think = effort ? json_boolean(strcmp(json_string_value(effort), "none")) : NULL;
    /* Anthropic's effort says how hard, but not whether. */
    if (!effort) effort = hr_field_of(hr_field(body, "output_config"), "effort", JSON_STRING, no);

    const json_t *thinking = hr_field_of(body, "thinking", JSON_OBJECT, no);
    if (thinking) think = json_boolean(!hr_field_is(thinking, "type", "disabled"));
    request->reasoning_limit = hr_field_integer(thinking, "budget_tokens", 1, INT32_MAX, 0, no);

    if (think) json_object_set(request->variables, "enable_thinking", think);
    if (effort && !json_is_false(think))
        json_object_set(request->variables, "reasoning_effort", effort);
    json_object_update(request->variables,
                       hr_field_of(body, "chat_template_kwargs", JSON_OBJECT, no));
}

static void read_format(hr_request *request, const json_t *body) {
    hr_refusal *no = &request->refusal;
    const json_t *format = hr_field_of(body, "response_format", JSON_OBJECT, no);
    if (!format) format = hr_field_of(hr_field(body, "text"), "format", JSON_OBJECT, no);
    if (!format) format = hr_field_of(hr_field(body, "output_config"), "format", JSON_OBJECT, no);
    if (!format) format = hr_field_of(body, "output_format", JSON_OBJECT, no);
    if (!format || hr_field_is(format, "type", "text")) return;

    const json_t *inner = hr_field_of(format, "json_schema", JSON_OBJECT, no);
    if (hr_field_is(format, "type", "json_schema") ||
        (hr_field_is(format, "type", "json_object") && hr_field(format, "schema")))
        request->schema =
            json_incref(hr_field_required(inner ? inner : format, "schema", JSON_OBJECT, no));
    else if (hr_field_is(format, "type", "json_object"))
        request->schema = json_pack("{s:s}", "type", "object");
    else
        hr_refuse(no, "response_format",
                  "the type of a reply's format must be text, json_object or json_schema");
}

static void read_tool_choice(hr_request *request, const json_t *body) {
    hr_refusal *no = &request->refusal;
    const json_t *choice = hr_field(body, "tool_choice"), *function = hr_field(choice, "function");
    request->single_call = !hr_field_flag(body, "parallel_tool_calls", true, no) ||
                           hr_field_flag(choice, "disable_parallel_tool_use", false, no);
    const char *kind = json_is_string(choice) ? json_string_value(choice)
                       : choice               ? hr_field_text(choice, "type", "", no)
                                              : "auto";
    if (!strcmp(kind, "auto")) return;
    request->tool_use = strcmp(kind, "none") ? HR_TOOLS_REQUIRED : HR_TOOLS_NONE;
    if (!strcmp(kind, "function") || !strcmp(kind, "tool") || !strcmp(kind, "custom"))
        request->tool =
            json_incref(hr_field_required(function ? function : choice, "name", JSON_STRING, no));
    else if (strcmp(kind, "none") != 0 && strcmp(kind, "required") != 0 && strcmp(kind, "any") != 0)
        hr_refuse(no, "tool_choice", "tool_choice must be auto, none, required, or name one tool");
}

void hr_request_init(hr_request *request, const json_t *body, const hr_sampling *defaults) {
    *request = (hr_request){.messages = json_array(),
                            .tools = json_array(),
                            .media = json_array(),
                            .variables = json_object(),
                            .stops = json_array(),
                            .dialect = json_object(),
                            .sampling = *defaults};
    hr_refusal *no = &request->refusal;
    json_t *model = hr_field_of(body, "model", JSON_STRING, no);
    if (json_string_length(model) <= MAX_MODEL_BYTES) request->model = json_incref(model);
    request->stream = hr_field_flag(body, "stream", false, no);
    request->stream_usage = hr_field_flag(hr_field_of(body, "stream_options", JSON_OBJECT, no),
                                          "include_usage", false, no);
    request->may_continue = hr_field_flag(body, "continue_final_message", true, no);
    read_sampling(request, body);
    read_length(request, body);
    read_reasoning(request, body);
    read_format(request, body);
    read_tool_choice(request, body);
}

void hr_request_free(hr_request *request) {
    json_t *owned[] = {request->messages, request->tools,  request->variables, request->prompts,
                       request->tool,     request->schema, request->model,     request->stops,
                       request->dialect,  request->media};
    for (size_t i = 0; i < COUNT(owned); i++)
        json_decref(owned[i]);
}
