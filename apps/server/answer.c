#include "answer.h"

#include "media.h"
#include "terminal.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

/* Clients give up on silence. A stream gets an empty event; a plain answer, once an early status
 * is worth less than a live client, its headers and then white space. */
static const struct timeval stream_silence = {.tv_sec = 4}, plain_silence = {.tv_sec = 60};

static void make_id(char id[HR_ID_BYTES]) {
    uint32_t random[3] = {0};
    if (getentropy(random, sizeof random) < 0) random[0] = (uint32_t)(uint64_t)(hr_cli_now() * 1e9);
    snprintf(id, HR_ID_BYTES, "%08x%08x%08x", random[0], random[1], random[2]);
}

/* ---- Writing ------------------------------------------------------------------------------- */

static int add_bytes(const char *bytes, size_t length, void *buffer) {
    return evbuffer_add(buffer, bytes, length);
}

static void add_json(struct evbuffer *buffer, json_t *value) {
    if (json_dump_callback(value, add_bytes, buffer, JSON_COMPACT)) hr_cli_need(NULL);
    json_decref(value);
}

void hr_send_json(hr_client *client, int status, json_t *body) {
    struct evbuffer *text = hr_cli_need(evbuffer_new());
    add_json(text, body);
    if (status == 429 || status == 503) hr_client_add_header(client, "Retry-After", "5");
    hr_client_send(client, status, "application/json", evbuffer_pullup(text, -1),
                   evbuffer_get_length(text));
    evbuffer_free(text);
}

void hr_answer_event(hr_answer *answer, const char *name, json_t *data) {
    if (name) evbuffer_add_printf(answer->out, "event: %s\n", name);
    evbuffer_add_printf(answer->out, "data: ");
    add_json(answer->out, data);
    evbuffer_add_printf(answer->out, "\n\n");
    answer->events++;
}

static void flush(hr_answer *answer) {
    if (!evbuffer_get_length(answer->out)) return;
    if (!answer->started)
        hr_client_start(answer->client,
                        answer->request.stream ? "text/event-stream" : "application/json");
    answer->started = true;
    hr_client_write(answer->client, answer->out);
    event_add(answer->silence, &stream_silence);
}

static void on_silence(evutil_socket_t unused, short what, void *user) {
    (void)unused, (void)what;
    hr_answer *answer = user;
    if (answer->request.stream)
        answer->dialect->wait(answer);
    else
        evbuffer_add(answer->out, " ", 1);
    flush(answer);
}

/* Also when the client leaves. */
static void let_go(void *user) {
    hr_answer *answer = user;
    answer->client = NULL;
    event_del(answer->silence);
    for (size_t i = 0; i < answer->choice_count; i++)
        hr_scheduler_cancel(answer->all->scheduler, answer->choices[i].task);
}

/* Ends the answer well, or else with the refusal. */
static void conclude(hr_answer *answer, const hr_refusal *refusal) {
    const hr_dialect *dialect = answer->dialect;
    if (answer->request.stream && refusal) dialect->give_up(answer, refusal);
    if (answer->request.stream && !refusal) dialect->end(answer);
    if (!answer->request.stream) {
        json_t *body = refusal ? dialect->error(refusal) : dialect->whole(answer);
        if (answer->started)
            add_json(answer->out, body);
        else
            hr_send_json(answer->client, refusal ? refusal->status : 200, body);
    }
    flush(answer);
    if (answer->started) hr_client_end(answer->client);
    let_go(answer);
}

/* ---- Parts --------------------------------------------------------------------------------- */

json_t *hr_part_text(const hr_part *part) {
    return hr_json_text((char *)evbuffer_pullup(part->text, -1), evbuffer_get_length(part->text));
}

json_t *hr_part_arguments(const hr_part *part) {
    size_t length = evbuffer_get_length(part->text);
    char *copy = hr_cli_alloc(length, 1);
    evbuffer_copyout(part->text, copy, length);
    json_t *object = hr_parse_object(copy, length, &(hr_refusal){0});
    free(copy);
    return object ? object : json_pack("{s:o}", "arguments", hr_part_text(part));
}

static void close_part(hr_answer *answer, hr_choice *choice) {
    if (choice->open && answer->request.stream && answer->dialect->close)
        answer->dialect->close(answer, choice, &choice->parts[choice->part_count - 1]);
    choice->open = false;
}

static hr_part *open_part(hr_answer *answer, hr_choice *choice, hr_piece kind, json_t *name) {
    close_part(answer, choice);
    choice->parts =
        hr_cli_need(reallocarray(choice->parts, choice->part_count + 1, sizeof(hr_part)));
    hr_part *part = &choice->parts[choice->part_count];
    *part = (hr_part){.kind = kind,
                      .index = choice->part_count++,
                      .call_index = choice->call_count,
                      .first_score = choice->scored - (choice->scored > 0),
                      .name = json_incref(name),
                      .text = hr_cli_need(evbuffer_new()),
                      .unfinished = kind == HR_PIECE_CALL};
    make_id(part->id);
    choice->call_count += kind == HR_PIECE_CALL;
    choice->open = true;
    if (answer->request.stream && answer->dialect->open)
        answer->dialect->open(answer, choice, part);
    return part;
}

static void take_piece(hr_answer *answer, hr_choice *choice, hr_piece piece, json_t *text) {
    hr_part *part = choice->open ? &choice->parts[choice->part_count - 1] : NULL;
    if (piece == HR_PIECE_CALL) {
        open_part(answer, choice, piece, text);
    } else if (piece == HR_PIECE_CALL_END && part) {
        part->unfinished = false;
        close_part(answer, choice);
    } else if (json_string_length(text)) {
        hr_piece kind = piece == HR_PIECE_ARGUMENTS ? HR_PIECE_CALL : piece;
        if (!part || part->kind != kind) part = open_part(answer, choice, kind, NULL);
        evbuffer_add(part->text, json_string_value(text), json_string_length(text));
        if (answer->request.stream) answer->dialect->grow(answer, choice, part, text);
    }
}

static void advance_choice(hr_answer *answer, hr_choice *choice) {
    hr_task *task = choice->task;
    bool done = task->done; /* read first, so that no piece comes after */
    if (choice->ended || !(done || answer->request.stream)) return;
    struct evbuffer *pieces = hr_cli_need(evbuffer_new());
    hr_task_collect(task, pieces);
    for (hr_piece_header header; evbuffer_remove(pieces, &header, sizeof header) > 0;) {
        json_t *text =
            hr_json_text((char *)evbuffer_pullup(pieces, (ev_ssize_t)header.length), header.length);
        evbuffer_drain(pieces, header.length);
        choice->scored = header.scored;
        take_piece(answer, choice, header.piece, text);
        json_decref(text);
    }
    evbuffer_free(pieces);
    if (!done) return;
    if (task->error.status) {
        hr_status cause = task->error.status;
        bool theirs = cause == HR_ERROR_CONTEXT ||
                      !strncmp(task->error.message, HR_ITEM_NAME, strlen(HR_ITEM_NAME));
        int status = cause == HR_ERROR_MEMORY ? 503 : theirs ? 400 : 500;
        hr_refuse_as(&answer->request.refusal, status,
                     cause == HR_ERROR_CONTEXT ? "context_length_exceeded" : NULL, "%s",
                     task->error.message);
        return;
    }
    choice->scored = task->scored;
    choice->ended = true;
    close_part(answer, choice);
    if (answer->request.stream && answer->dialect->finish) answer->dialect->finish(answer, choice);
}

hr_usage hr_answer_usage(const hr_answer *answer) {
    hr_usage usage = {0};
    for (size_t i = 0; i < answer->choice_count; i++) {
        const hr_task *task = answer->choices[i].task;
        if (!task->choice) usage.prompt += (json_int_t)answer->choices[i].prompt_tokens;
        if (!answer->choices[i].ended) continue;
        if (!task->choice) usage.cached += (json_int_t)task->prompt.cached;
        usage.generated += (json_int_t)task->generated;
        usage.reasoning += task->outcome.reasoning_tokens;
    }
    return usage;
}

/* ---- Life ---------------------------------------------------------------------------------- */

static void log_task(const hr_task *task, bool quiet) {
    if (task->error.status) hr_terminal_note("a reply failed: %s", task->error.message);
    if (quiet || task->error.status || task->started == 0) return;
    double decoding = task->generated > 1 ? task->finished - task->first_token : 0;
    hr_terminal_note("%zu prompt tokens (%zu cached) in %.1f s, %zu generated at %.1f tok/s%s",
                     task->prompt.count, task->prompt.cached,
                     task->finished - task->started - decoding, task->generated,
                     decoding > 0 ? (double)(task->generated - 1) / decoding : 0,
                     task->ended ? "" : ", cancelled");
}

static void destroy(hr_answer *answer) {
    for (size_t i = 0; i < answer->choice_count; i++) {
        hr_choice *choice = &answer->choices[i];
        for (size_t k = 0; k < choice->part_count; k++) {
            json_decref(choice->parts[k].name);
            evbuffer_free(choice->parts[k].text);
        }
        free(choice->parts);
        log_task(choice->task, answer->all->options->quiet);
        hr_task_destroy(choice->task);
    }
    LIST_REMOVE(answer, link);
    hr_recipe_destroy(answer->recipe);
    hr_request_free(&answer->request);
    evbuffer_free(answer->out);
    event_free(answer->silence);
    free(answer->choices);
    free(answer);
}

static void advance(hr_answer *answer) {
    const hr_refusal *refusal = &answer->request.refusal;
    bool ended = true, done = true;
    for (size_t i = 0; answer->client && i < answer->choice_count; i++) {
        advance_choice(answer, &answer->choices[i]);
        ended &= answer->choices[i].ended;
    }
    if (answer->client && (ended || refusal->status))
        conclude(answer, refusal->status ? refusal : NULL);
    if (answer->client) flush(answer);
    for (size_t i = 0; i < answer->choice_count; i++)
        done &= answer->choices[i].task->done;
    if (done && !answer->client) destroy(answer);
}

void hr_answer_start(hr_answers *all, hr_client *client, const hr_dialect *dialect,
                     hr_request *request, const hr_tasks *tasks) {
    hr_answer *answer = hr_cli_alloc(1, sizeof *answer);
    *answer = (hr_answer){.all = all,
                          .dialect = dialect,
                          .request = *request,
                          .recipe = tasks->recipe,
                          .client = client,
                          .choices = hr_cli_alloc(tasks->count, sizeof(hr_choice)),
                          .choice_count = tasks->count,
                          .created = time(NULL),
                          .out = hr_cli_need(evbuffer_new()),
                          .silence = hr_cli_need(evtimer_new(all->base, on_silence, answer))};
    LIST_INSERT_HEAD(&all->list, answer, link);
    make_id(answer->id);
    request = &answer->request;
    if (!request->model) request->model = hr_json_string(all->options->name);
    for (size_t i = 0; i < tasks->count; i++)
        answer->choices[i] = (hr_choice){
            .task = tasks->list[i], .index = i, .prompt_tokens = tasks->list[i]->prompt.count};

    if (!hr_scheduler_submit(all->scheduler, tasks->list, tasks->count)) {
        hr_refuse_as(&request->refusal, 429, "rate_limit_exceeded", "the queue is full; try again");
        for (size_t i = 0; i < tasks->count; i++)
            tasks->list[i]->done = true;
    }
    if (request->refusal.status && !(request->refusal.context && dialect->streams_overflow))
        request->stream = false;
    hr_client_watch(client, let_go, answer);
    event_add(answer->silence, &plain_silence);
    if (request->stream) dialect->begin(answer);
    advance(answer);
}

void hr_answers_advance(hr_answers *all) {
    for (hr_answer *answer = LIST_FIRST(&all->list), *next; answer; answer = next) {
        next = LIST_NEXT(answer, link);
        advance(answer);
    }
}

void hr_answers_abandon(hr_answers *all, const hr_refusal *refusal) {
    hr_answer *answer;
    LIST_FOREACH(answer, &all->list, link) {
        if (answer->client) conclude(answer, refusal);
    }
    hr_answers_advance(all);
}
