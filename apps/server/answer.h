/* The answer to one request: its tasks' pieces gathered into parts, and written in a dialect. */
#ifndef HR_SERVER_ANSWER_H
#define HR_SERVER_ANSWER_H

#include "http.h"
#include "prepare.h"
#include "scheduler.h"

enum { HR_ID_BYTES = 25 };

/* A run of reasoning, a run of text, or a call. */
typedef struct hr_part {
    hr_piece kind;
    size_t index;      /* among the choice's parts */
    size_t call_index; /* among its calls */
    size_t first_score;
    char id[HR_ID_BYTES];
    json_t *name;
    struct evbuffer *text; /* a call's arguments */
    bool unfinished;       /* a call that never ended: clients must not make it */
} hr_part;

typedef struct hr_choice {
    hr_task *task;
    size_t index, prompt_tokens;
    hr_part *parts;
    size_t part_count, call_count;
    bool open, ended;                    /* its last part; itself */
    size_t scored, written, text_offset; /* scores that are there, and how far they are written */
} hr_choice;

typedef struct hr_answer hr_answer;

/* One API. The hooks of a stream come in the order here, and each may be NULL. */
typedef struct hr_dialect {
    void (*read)(hr_request *request, const json_t *body);
    json_t *(*error)(const hr_refusal *refusal);
    json_t *(*whole)(hr_answer *answer);
    bool streams_overflow; /* a prompt that is too long fails inside a stream, not before it */

    void (*begin)(hr_answer *answer);
    void (*wait)(hr_answer *answer); /* an event that says nothing, at any time */
    void (*open)(hr_answer *answer, hr_choice *choice, const hr_part *part);
    void (*grow)(hr_answer *answer, hr_choice *choice, const hr_part *part, json_t *text);
    void (*close)(hr_answer *answer, hr_choice *choice, const hr_part *part);
    void (*finish)(hr_answer *answer, hr_choice *choice);
    void (*end)(hr_answer *answer);
    void (*give_up)(hr_answer *answer, const hr_refusal *refusal); /* in place of the rest */
} hr_dialect;

extern const hr_dialect hr_chat_completions, hr_completions, hr_responses, hr_messages;

typedef struct hr_answers {
    LIST_HEAD(, hr_answer) list;
    struct event_base *base;
    hr_scheduler *scheduler;
    const hr_server_options *options;
} hr_answers;

struct hr_answer {
    LIST_ENTRY(hr_answer) link;
    hr_answers *all;
    const hr_dialect *dialect;
    hr_request request;
    hr_recipe *recipe;
    hr_client *client; /* NULL once it has left or been answered; the tasks may still run */
    hr_choice *choices;
    size_t choice_count;
    char id[HR_ID_BYTES];
    json_int_t created, events;
    bool started; /* the headers have gone */
    struct evbuffer *out;
    struct event *silence;
};

/* Takes over the request and its tasks, or its refusal, and sees to the client from here on. */
void hr_answer_start(hr_answers *all, hr_client *client, const hr_dialect *dialect,
                     hr_request *request, const hr_tasks *tasks);

/* Writes what the tasks have made, and frees the answers that are over. */
void hr_answers_advance(hr_answers *all);

/* Ends every answer with an error. */
void hr_answers_abandon(hr_answers *all, const hr_refusal *refusal);

/* Both take over the JSON. The first answers a client at once. */
void hr_send_json(hr_client *client, int status, json_t *body);
void hr_answer_event(hr_answer *answer, const char *name, json_t *data); /* `name` may be NULL */

/* ---- For dialects -------------------------------------------------------------------------- */

typedef struct hr_usage {
    json_int_t prompt, cached, generated, reasoning;
} hr_usage;

/* While tasks run, only the prompt's tokens are counted. */
hr_usage hr_answer_usage(const hr_answer *answer);

/* New values. The second is of a finished call. */
json_t *hr_part_text(const hr_part *part);
json_t *hr_part_arguments(const hr_part *part);

/* What OpenAI's three APIs share (openai.c). */
json_t *hr_openai_error(const hr_refusal *refusal);
json_t *hr_openai_logprobs(hr_choice *choice); /* a list of those not yet written */

#endif
