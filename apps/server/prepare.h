/* From a request to tasks: all that can be wrong with it is found here, before any header goes. */
#ifndef HR_SERVER_PREPARE_H
#define HR_SERVER_PREPARE_H

#include "request.h"
#include "server.h"
#include "task.h"

/* What the event loop knows of the model. */
typedef struct hr_served {
    const hr_server_options *options;
    const hr_model *model; /* for the calls that any thread may make */
    const hr_tokenizer *tokenizer;
    uint32_t vocabulary, context;
} hr_served;

typedef struct hr_tasks {
    hr_task *list[HR_MAX_CHOICES]; /* each prompt's choices in turn */
    size_t count;
    hr_recipe *recipe; /* which points into the request */
} hr_tasks;

/* The room for pictures and clips is for them alone: text costs many times its size. */
bool hr_prepare_check_size(const hr_served *served, size_t text_bytes, hr_refusal *refusal);

/* On failure the request has its refusal, and there is a recipe but no task. */
bool hr_prepare_tasks(const hr_served *served, hr_request *request, hr_tasks *tasks);

/* The tokens of the request's conversation, however many. Release them with hr_free. */
bool hr_prepare_conversation(const hr_served *served, hr_request *request, hr_prompt *prompt);

/* The tokens of an array of ids, to release with hr_free; and their text, a new string. */
bool hr_prepare_ids(const hr_served *served, const json_t *ids, const char *field,
                    hr_prompt *prompt, hr_refusal *refusal);
json_t *hr_prompt_text(const hr_served *served, const hr_prompt *prompt, hr_refusal *refusal);

#endif
