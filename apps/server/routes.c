#include "routes.h"

#include "access.h"
#include "media.h"
#include "web.h"

#include <string.h>

#define PAGE_POLICY                                                                                \
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "              \
    "media-src data:; connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors "   \
    "'none'"

/* Returns the answer, or NULL if the request has a refusal. */
typedef json_t *query_fn(const hr_served *served, hr_request *request, const json_t *body);

/* One with neither `show` nor `query` generates. */
typedef struct route {
    const char *path; /* may follow "/v1"; if it ends in '/', anything may follow it */
    const hr_dialect *dialect;
    void (*show)(const hr_site *site, hr_client *client);
    query_fn *query;
    bool open;  /* needs no key */
    bool media; /* its body may use the room for pictures and clips */
} route;

static json_t *count_tokens(const hr_served *served, hr_request *request, const json_t *body) {
    hr_prompt prompt = HR_INIT(hr_prompt);
    hr_messages.read(request, body);
    bool ok = hr_prepare_conversation(served, request, &prompt);
    hr_free((hr_token *)prompt.tokens);
    return ok ? json_pack("{s:I}", "input_tokens", (json_int_t)prompt.count) : NULL;
}

static bool encode_text(const hr_served *served, const json_t *body, hr_prompt *prompt,
                        hr_refusal *no) {
    const json_t *text =
        hr_field_required(body, hr_field(body, "prompt") ? "prompt" : "content", JSON_STRING, no);
    unsigned flags = (hr_field_flag(body, "add_special", false, no) ? HR_ENCODE_BOS : 0) |
                     (hr_field_flag(body, "parse_special", false, no) ? HR_ENCODE_CONTROL : 0);
    if (no->status) return false;
    hr_error err;
    hr_token *tokens = NULL;
    bool ok = hr_encode(served->tokenizer, json_string_value(text), json_string_length(text), flags,
                        &tokens, &prompt->count, &err);
    prompt->tokens = tokens;
    return ok || hr_refuse_error(no, "content", &err);
}

static json_t *tokenize(const hr_served *served, hr_request *request, const json_t *body) {
    hr_prompt prompt = HR_INIT(hr_prompt);
    bool chat = hr_field(body, "messages");
    if (chat)
        hr_chat_completions.read(request, body);
    else
        hr_prepare_check_size(served, request->text_bytes, &request->refusal);
    if (!(chat ? hr_prepare_conversation(served, request, &prompt)
               : encode_text(served, body, &prompt, &request->refusal))) {
        hr_free((hr_token *)prompt.tokens);
        return NULL;
    }
    json_t *ids = json_array();
    for (size_t i = 0; i < prompt.count; i++)
        json_array_append_new(ids, json_integer(prompt.tokens[i]));
    hr_free((hr_token *)prompt.tokens);
    return json_pack("{s:o, s:I}", "tokens", ids, "count", (json_int_t)prompt.count);
}

static json_t *detokenize(const hr_served *served, hr_request *request, const json_t *body) {
    hr_refusal *no = &request->refusal;
    const json_t *ids = hr_field_required(body, "tokens", JSON_ARRAY, no);
    hr_prompt prompt = HR_INIT(hr_prompt);
    json_t *text = ids && hr_prepare_ids(served, ids, "tokens", &prompt, no)
                       ? hr_prompt_text(served, &prompt, no)
                       : NULL;
    hr_free((hr_token *)prompt.tokens);
    return text ? json_pack("{s:o}", "content", text) : NULL;
}

static const route routes[] = {
    {"/chat/completions", .dialect = &hr_chat_completions, .media = true},
    {"/completions", .dialect = &hr_completions},
    {"/responses", .dialect = &hr_responses, .media = true},
    {"/messages", .dialect = &hr_messages, .media = true},
    {"/messages/count_tokens", .dialect = &hr_messages, .query = count_tokens, .media = true},
    {"/tokenize", .query = tokenize, .media = true},
    {"/detokenize", .query = detokenize},
    {"/models", .show = hr_send_models},
    {"/models/", .show = hr_send_model},
    {"/health", .show = hr_send_health, .open = true},
    {"/metrics", .show = hr_send_metrics},
    {"/state", .show = hr_send_state},
};

static const route *find_route(const char *path) {
    if (!strncmp(path, "/v1/", 4)) path += 3;
    for (const route *r = routes; r < routes + COUNT(routes); r++) {
        size_t length = strlen(r->path);
        if (!strncmp(path, r->path, length) &&
            (!path[length] || !strcmp(path + length, "/") || r->path[length - 1] == '/'))
            return r;
    }
    return NULL;
}

static bool send_page(hr_client *client) {
    const hr_web_file *file = hr_web_files;
    while (file->path && strcmp(file->path, hr_client_path(client)) != 0)
        file++;
    if (!file->path || hr_client_method(client) != HR_GET) return false;
    hr_client_add_header(client, "Content-Security-Policy", PAGE_POLICY);
    hr_client_add_header(client, "Referrer-Policy", "no-referrer");
    hr_client_send(client, 200, file->type, file->bytes, file->size);
    return true;
}

static bool post(hr_site *site, hr_client *client, const route *r, hr_refusal *refusal) {
    if (site->stopping) return hr_refuse_as(refusal, 503, NULL, "the server is shutting down");
    struct evbuffer *text = hr_client_body(client);
    char *bytes = (char *)evbuffer_pullup(text, -1);
    size_t size = evbuffer_get_length(text);
    json_t *body =
        hr_prepare_check_size(&site->served, r->media ? hr_bytes_beside_base64(bytes, size) : size,
                              refusal)
            ? hr_parse_object(bytes, size, refusal)
            : NULL;
    evbuffer_drain(text, SIZE_MAX);
    if (!body) return false;
    hr_request request;
    hr_request_init(&request, body, &site->served.options->sampling);
    request.text_bytes = size;
    if (r->query) {
        json_t *result = r->query(&site->served, &request, body);
        if (result)
            hr_send_json(client, 200, result);
        else
            *refusal = request.refusal;
        hr_request_free(&request);
    } else {
        hr_tasks tasks;
        r->dialect->read(&request, body);
        hr_prepare_tasks(&site->served, &request, &tasks);
        hr_answer_start(&site->answers, client, r->dialect, &request, &tasks);
    }
    json_decref(body);
    return !refusal->status;
}

static bool answer(hr_site *site, hr_client *client, const route *r, hr_refusal *refusal) {
    const hr_server_options *options = site->served.options;
    hr_method method = hr_client_method(client);
    if (!hr_access_check_page(options, client, refusal)) return false;
    if (method == HR_OPTIONS) {
        hr_client_send(client, 204, "text/plain", "", 0);
        return true;
    }
    if (!r)
        return send_page(client) ||
               hr_refuse_as(refusal, 404, NULL, "there is no route %.100s", hr_client_path(client));
    if (!r->open && !hr_access_check_key(options, client, refusal)) return false;
    if (method != (r->show ? HR_GET : HR_POST)) {
        hr_client_add_header(client, "Allow", r->show ? "GET, HEAD" : "POST");
        return hr_refuse_as(refusal, 405, NULL, "this route takes %s", r->show ? "GET" : "POST");
    }
    if (!r->show) return post(site, client, r, refusal);
    r->show(site, client);
    return true;
}

void hr_route(void *user, hr_client *client) {
    const route *r = find_route(hr_client_path(client));
    hr_refusal refusal = {0};
    if (answer(user, client, r, &refusal)) return;
    const hr_dialect *dialect = r && r->dialect                                 ? r->dialect
                                : hr_client_header(client, "anthropic-version") ? &hr_messages
                                                                                : &hr_completions;
    hr_send_json(client, refusal.status, dialect->error(&refusal));
}
