/* The one request that every route builds. */
#ifndef HR_SERVER_REQUEST_H
#define HR_SERVER_REQUEST_H

#include "fields.h"

enum { HR_MAX_STOPS = 64, HR_MAX_TOP_LOGPROBS = 20, HR_MAX_CHOICES = 64 };

typedef struct hr_request {
    hr_refusal refusal;

    /* What to continue: a conversation in the shape that templates take, or else plain prompts. */
    json_t *messages, *tools, *variables;
    json_t *prompts;   /* each a string or an array of ids */
    json_t *media;     /* what hr_read_media_part made of each picture and clip, in order */
    size_t text_bytes; /* of the body, less those of `media` */
    const json_t *suffix;
    bool echo, may_continue, thinks_only_if_asked;

    /* How. These point into the body, which lasts until the tasks are made. */
    hr_sampling sampling;
    const json_t *biases;
    uint32_t choices;
    int64_t max_tokens;
    bool ignore_eos, logprobs;
    uint32_t top_logprobs, reasoning_limit;
    hr_tool_use tool_use;
    bool single_call;
    json_t *tool, *schema;

    /* What the answer needs. */
    bool stream, stream_usage;
    json_t *model, *stops;
    json_t *dialect; /* an object, for whatever the dialect wants to remember */
} hr_request;

/* Reads the options, under any API's names for them, so that none works on one route only. */
void hr_request_init(hr_request *request, const json_t *body, const hr_sampling *defaults);
void hr_request_free(hr_request *request);

/* ---- The conversation (conversation.c) ----------------------------------------------------- */

/* Starts a message. Until hr_conversation_finish, its texts are arrays of strings and marks. */
json_t *hr_conversation_add(hr_request *request, const char *role);

/* The last message if it has this role, or else a new one. */
json_t *hr_conversation_join(hr_request *request, const char *role);

/* Adds to "content" or "reasoning_content" a string, a part with text, or an array of those.
 * The content may also have pictures and clips. */
void hr_conversation_add_text(hr_request *request, json_t *message, const char *field,
                              json_t *content);

/* The arguments are an object, or a string that spells one. */
void hr_conversation_add_call(hr_request *request, json_t *message, json_t *id, json_t *name,
                              json_t *arguments);
json_t *hr_conversation_add_result(hr_request *request, json_t *call_id);

/* Takes over `function`, an object with a name and perhaps a description and parameters. */
void hr_conversation_add_tool(hr_request *request, json_t *function);

/* The same from a flat declaration, whose schema is the member named `schema`. */
json_t *hr_conversation_function(hr_request *request, const json_t *tool, const char *schema);

void hr_conversation_finish(hr_request *request);

#endif
