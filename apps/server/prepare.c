#include "prepare.h"

#include "media.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    MAX_BIASES = 4096,
    BODY_BYTES_PER_SCORE = 32, /* as JSON, a score takes as much as so many bytes of a prompt */
};

static char *spell(const json_t *value) {
    return hr_cli_need(json_dumps(value, JSON_COMPACT | JSON_ENCODE_ANY));
}

static bool check_length(const hr_served *served, size_t count, hr_refusal *refusal) {
    if (!count) return hr_refuse(refusal, "prompt", "the prompt is empty");
    if (count <= served->context) return true;
    hr_refuse_as(refusal, 400, "context_length_exceeded",
                 "This model's maximum context length is %u tokens, but the prompt has %zu tokens; "
                 "shorten it",
                 served->context, count);
    refusal->prompt_tokens = count;
    refusal->context = served->context;
    return false;
}

bool hr_prepare_check_size(const hr_served *served, size_t text_bytes, hr_refusal *refusal) {
    uint64_t most = served->options->max_body;
    return text_bytes <= most ||
           hr_refuse_as(
               refusal, 413, NULL,
               "apart from pictures and sound, the body is larger than %s; raise --max-body",
               hr_cli_size((double)most).text);
}

/* ---- Conversations ------------------------------------------------------------------------- */

static bool set_variable(hr_chat *chat, const char *name, const json_t *value, hr_error *err) {
    char *text = spell(value);
    bool ok = hr_chat_set(chat, name, text, err);
    free(text);
    return ok;
}

static bool fill_chat(const hr_served *served, const hr_request *request, hr_chat *chat,
                      hr_error *err) {
    const hr_server_options *options = served->options;
    bool ok = !(options->think || options->no_think || request->thinks_only_if_asked) ||
              set_variable(chat, "enable_thinking", json_boolean(options->think), err);
    const char *name;
    json_t *value;
    json_object_foreach(request->variables, name, value) {
        ok = ok && set_variable(chat, name, value, err);
    }
    return ok && set_variable(chat, "messages", request->messages, err) &&
           (!json_array_size(request->tools) || set_variable(chat, "tools", request->tools, err));
}

/* Templates that take a reasoning effort each know other levels, so the nearest are tried. */
static bool encode_chat(hr_chat *chat, const hr_tokenizer *tokenizer, const json_t *variables,
                        hr_token **tokens, size_t *count, hr_error *err) {
    static const char *const levels[] = {"minimal", "low", "medium", "high", "xhigh", "max"};
    if (hr_chat_encode(chat, tokenizer, tokens, count, err)) return true;
    size_t asked = 0;
    while (asked < COUNT(levels) && !hr_field_is(variables, "reasoning_effort", levels[asked]))
        asked++;
    if (asked == COUNT(levels) || err->status != HR_ERROR_TEMPLATE) return false;
    for (size_t step = 2; step < 2 * COUNT(levels); step++) {
        size_t level = step % 2 ? asked - step / 2 : asked + step / 2;
        if (level >= COUNT(levels)) continue;
        char quoted[16];
        snprintf(quoted, sizeof quoted, "\"%s\"", levels[level]);
        if (hr_chat_set(chat, "reasoning_effort", quoted, NULL) &&
            hr_chat_encode(chat, tokenizer, tokens, count, NULL))
            return true;
    }
    return false;
}

/* Stops as soon as they cannot fit, for opening a long clip takes time. */
static bool open_media(const hr_served *served, hr_request *request, hr_recipe *recipe) {
    hr_refusal *no = &request->refusal;
    if (json_array_size(request->media) > COUNT(recipe->items))
        return hr_refuse(no, "content", "a request may have at most %d pictures and clips",
                         HR_MEDIA_MAX_ITEMS);
    for (size_t i = 0, tokens = 0; i < json_array_size(request->media); i++) {
        hr_media *item = hr_open_media_part(served->model, json_array_get(request->media, i), i,
                                            served->options->image_tokens, no);
        if (!item) return false;
        recipe->items[recipe->item_count++] = item;
        hr_media_info info = HR_INIT(hr_media_info);
        hr_media_get_info(item, &info);
        if (!check_length(served, tokens += info.tokens, no)) return false;
    }
    return true;
}

/* The recipe gets the pictures and clips. */
static bool lay_out(const hr_served *served, hr_request *request, bool to_run, hr_recipe *recipe,
                    hr_prompt *prompt) {
    hr_prepare_check_size(served, request->text_bytes, &request->refusal);
    if (!request->refusal.status) hr_conversation_finish(request);
    if (request->refusal.status || !open_media(served, request, recipe)) return false;
    hr_error err;
    hr_token *tokens = NULL;
    hr_chat *chat = hr_cli_need(hr_chat_create(&err));
    bool ok =
        fill_chat(served, request, chat, &err) &&
        encode_chat(chat, served->tokenizer, request->variables, &tokens, &prompt->count, &err);
    prompt->tokens = tokens;
    if (ok && to_run && prompt->count <= served->context)
        hr_chat_find_boundaries(chat, served->tokenizer, prompt);
    hr_chat_destroy(chat);
    if (ok && recipe->item_count) {
        ok = hr_prompt_place_media(served->model, prompt, recipe->items, recipe->item_count, &err);
        if (ok) hr_free(tokens);
    }
    return ok || hr_refuse_error(&request->refusal, "messages", &err);
}

bool hr_prepare_conversation(const hr_served *served, hr_request *request, hr_prompt *prompt) {
    hr_recipe *recipe = hr_cli_alloc(1, sizeof *recipe);
    bool ok = lay_out(served, request, false, recipe, prompt);
    hr_recipe_destroy(recipe);
    return ok;
}

/* ---- Plain prompts ------------------------------------------------------------------------- */

bool hr_prepare_ids(const hr_served *served, const json_t *ids, const char *field,
                    hr_prompt *prompt, hr_refusal *refusal) {
    prompt->count = json_array_size(ids);
    hr_token *tokens = hr_cli_alloc(prompt->count, sizeof *tokens);
    prompt->tokens = tokens;
    for (size_t i = 0; i < prompt->count; i++) {
        const json_t *id = json_array_get(ids, i);
        if (!json_is_integer(id) || (uint64_t)json_integer_value(id) >= served->vocabulary)
            return hr_refuse(refusal, field, "a token id must be a whole number from 0 to %u",
                             served->vocabulary - 1);
        tokens[i] = (hr_token)json_integer_value(id);
    }
    return true;
}

json_t *hr_prompt_text(const hr_served *served, const hr_prompt *prompt, hr_refusal *refusal) {
    size_t total = 0, length;
    for (size_t i = 0; i < prompt->count; i++, total += length)
        hr_token_bytes(served->tokenizer, prompt->tokens[i], &length);
    if (total > served->options->max_body) {
        hr_refuse(refusal, NULL, "the text of these tokens is too long; raise --max-body");
        return NULL;
    }
    char *bytes = hr_cli_alloc(total, 1), *end = bytes;
    for (size_t i = 0; i < prompt->count; i++) {
        const char *piece = hr_token_bytes(served->tokenizer, prompt->tokens[i], &length);
        if (length) end = mempcpy(end, piece, length);
    }
    json_t *text = hr_json_text(bytes, total);
    free(bytes);
    return text;
}

/* Appends the tokens of a text, and returns how many they are: 0 after a failure too. */
static size_t append_text(const hr_served *served, const char *text, size_t length, unsigned flags,
                          hr_prompt *prompt, hr_refusal *refusal) {
    hr_token *more;
    size_t count;
    hr_error err;
    if (!hr_encode(served->tokenizer, text, length, flags, &more, &count, &err))
        return hr_refuse_error(refusal, "prompt", &err);
    hr_token *all = hr_cli_need(
        reallocarray((hr_token *)prompt->tokens, prompt->count + count + 1, sizeof *all));
    if (count) memcpy(all + prompt->count, more, count * sizeof *all);
    prompt->tokens = all;
    prompt->count += count;
    hr_free(more);
    return count;
}

static bool append_infill_marker(const hr_served *served, const char *part, hr_prompt *prompt,
                                 hr_refusal *refusal) {
    for (int bars = 0; bars < 2; bars++) {
        char marker[32];
        int length = snprintf(marker, sizeof marker, bars ? "<|fim_%s|>" : "<fim_%s>", part);
        size_t added =
            append_text(served, marker, (size_t)length, HR_ENCODE_CONTROL, prompt, refusal);
        if (added == 1) return true;
        prompt->count -= added;
    }
    return hr_refuse(refusal, "suffix", "this model has no tokens to fill in before a suffix");
}

static bool encode_plain(const hr_served *served, hr_request *request, const json_t *given,
                         hr_prompt *prompt) {
    hr_refusal *no = &request->refusal;
    const json_t *suffix = request->suffix;
    if (json_is_array(given) && !suffix) return hr_prepare_ids(served, given, "prompt", prompt, no);
    if (!json_is_string(given))
        return hr_refuse(no, "prompt", "prompt must be a string%s",
                         suffix ? "" : ", an array of token ids, or an array of either");
    if (suffix) {
        append_text(served, "", 0, HR_ENCODE_BOS, prompt, no);
        append_infill_marker(served, "prefix", prompt, no);
    }
    append_text(served, json_string_value(given), json_string_length(given),
                suffix ? 0 : HR_ENCODE_BOS, prompt, no);
    if (suffix && append_infill_marker(served, "suffix", prompt, no)) {
        append_text(served, json_string_value(suffix), json_string_length(suffix), 0, prompt, no);
        append_infill_marker(served, "middle", prompt, no);
    }
    return !no->status;
}

/* ---- Tasks --------------------------------------------------------------------------------- */

static void add_bias(hr_recipe *recipe, hr_token token, double value) {
    recipe->biases =
        hr_cli_need(reallocarray(recipe->biases, recipe->bias_count + 1, sizeof(hr_bias)));
    recipe->biases[recipe->bias_count++] = (hr_bias){token, (float)value};
}

static bool add_biases(hr_recipe *recipe, hr_request *request) {
    hr_refusal *no = &request->refusal;
    if (json_object_size(request->biases) > MAX_BIASES)
        return hr_refuse(no, "logit_bias", "logit_bias may name at most %d tokens", MAX_BIASES);
    const char *key;
    json_t *bias;
    json_object_foreach((json_t *)request->biases, key, bias) {
        if (!*key || strlen(key) > 9 || key[strspn(key, "0123456789")] || !json_is_number(bias))
            return hr_refuse(no, "logit_bias", "logit_bias must map token ids to numbers");
        add_bias(recipe, (hr_token)strtol(key, NULL, 10), json_number_value(bias));
    }
    for (hr_token token = 0; request->ignore_eos && token < (hr_token)recipe->vocabulary; token++)
        if (hr_token_is_stop(recipe->tokenizer, token)) add_bias(recipe, token, -1000);
    return true;
}

static hr_recipe *make_recipe(const hr_served *served, const hr_request *request) {
    size_t stop_count = json_array_size(request->stops);
    const char **stops = hr_cli_alloc(stop_count, sizeof *stops);
    for (size_t i = 0; i < stop_count; i++)
        stops[i] = json_string_value(json_array_get(request->stops, i));
    hr_recipe *recipe = hr_cli_alloc(1, sizeof *recipe);
    recipe->tokenizer = served->tokenizer;
    recipe->vocabulary = served->vocabulary;
    recipe->sampling = request->sampling;
    recipe->reply =
        (hr_reply_options){.size = sizeof recipe->reply,
                           .raw = request->prompts != NULL,
                           .stops = stops,
                           .stop_count = stop_count,
                           .tools = json_array_size(request->tools) ? spell(request->tools) : NULL,
                           .tool_use = request->tool_use,
                           .tool = json_string_value(request->tool),
                           .single_call = request->single_call,
                           .schema = request->schema ? spell(request->schema) : NULL,
                           .reasoning_limit = request->reasoning_limit};
    return recipe;
}

static bool try_recipe(hr_task *task, hr_refusal *refusal) {
    bool ok = hr_task_open(task);
    hr_task_close(task);
    return ok || hr_refuse_error(refusal, NULL, &task->error);
}

/* The token limit is lowered to what the context, and the room for scores, can hold. */
static bool set_limits(const hr_served *served, hr_request *request, size_t total, hr_task *task) {
    size_t count = task->prompt.count, room = count < served->context ? served->context - count : 1;
    task->limited_by_context = (uint64_t)request->max_tokens > room;
    task->limit = task->limited_by_context ? room : (size_t)request->max_tokens;
    if (!request->logprobs) return true;

    task->scores_prompt = request->echo;
    task->score_width = 1 + request->top_logprobs;
    size_t rows = served->options->max_body / BODY_BYTES_PER_SCORE / task->score_width / total;
    size_t echoed = request->echo ? count : 0;
    if (rows <= echoed)
        return hr_refuse(&request->refusal, "logprobs",
                         "that is too many log-probabilities; ask for fewer, or raise --max-body");
    if (task->limit > rows - echoed) {
        task->limit = rows - echoed;
        task->limited_by_context = false;
    }
    task->scores = hr_cli_alloc((echoed + task->limit) * task->score_width, sizeof *task->scores);
    return true;
}

static bool echo_prompt(const hr_served *served, json_t *given, hr_task *task,
                        hr_refusal *refusal) {
    json_t *text =
        json_is_string(given) ? json_incref(given) : hr_prompt_text(served, &task->prompt, refusal);
    if (!text) return false;
    hr_task_emit(task, HR_PIECE_TEXT, json_string_value(text), json_string_length(text));
    json_decref(text);
    return true;
}

static bool add_task(const hr_served *served, hr_request *request, size_t total, hr_tasks *tasks) {
    size_t index = tasks->count++, choice = index % request->choices;
    json_t *given = json_array_get(request->prompts, index / request->choices);
    hr_task *task = tasks->list[index] = hr_task_create(tasks->recipe, choice);
    task->streamed = request->stream;
    task->prompt = choice ? tasks->list[index - 1]->prompt : (hr_prompt)HR_INIT(hr_prompt);
    if (!choice && !(given ? encode_plain(served, request, given, &task->prompt)
                           : lay_out(served, request, true, tasks->recipe, &task->prompt)))
        return false;
    return check_length(served, task->prompt.count, &request->refusal) &&
           (!request->echo || echo_prompt(served, given, task, &request->refusal)) &&
           set_limits(served, request, total, task) &&
           (index || try_recipe(task, &request->refusal));
}

bool hr_prepare_tasks(const hr_served *served, hr_request *request, hr_tasks *tasks) {
    const hr_server_options *options = served->options;
    size_t total = (request->prompts ? json_array_size(request->prompts) : 1) * request->choices;
    size_t most = options->parallel + options->queue;
    if (most > HR_MAX_CHOICES) most = HR_MAX_CHOICES;
    if (total > most)
        hr_refuse(&request->refusal, "n", "a request may ask for %zu replies at most", most);
    *tasks = (hr_tasks){.recipe = make_recipe(served, request)};
    bool ok = !request->refusal.status && add_biases(tasks->recipe, request);
    while (ok && tasks->count < total)
        ok = add_task(served, request, total, tasks);
    while (!ok && tasks->count)
        hr_task_destroy(tasks->list[--tasks->count]);
    /* The request may wait long, and its conversation is now tokens. */
    json_array_clear(request->messages);
    json_array_clear(request->media);
    json_array_clear(request->tools);
    json_array_clear(request->prompts);
    json_object_clear(request->variables);
    return ok;
}
