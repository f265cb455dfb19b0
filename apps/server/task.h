/* One reply in the making: the only thing that passes between the two threads.
 *
 * The event loop makes a task and frees it. From hr_scheduler_submit until `done` is set, it may
 * only cancel the task, collect its pieces and read the scores that they announce. */
#ifndef HR_SERVER_TASK_H
#define HR_SERVER_TASK_H

#include "support.h"

#include <event2/buffer.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/queue.h>

/* In a buffer of pieces, the text follows this. */
typedef struct hr_piece_header {
    hr_piece piece;
    size_t length;
    size_t scored; /* the tokens whose scores may be read by now */
} hr_piece_header;

typedef struct hr_bias {
    hr_token token;
    float value;
} hr_bias;

/* What the tasks of a request share. Their samplers and grammars take megabytes each, so they are
 * made from this only once they run. */
typedef struct hr_recipe {
    const hr_tokenizer *tokenizer;
    uint32_t vocabulary;
    hr_sampling sampling;
    hr_bias *biases;
    size_t bias_count;
    hr_media *items[HR_MEDIA_MAX_ITEMS];
    size_t item_count;
    hr_reply_options reply; /* with its own tools, schema and list of stops */
} hr_recipe;

void hr_recipe_destroy(hr_recipe *recipe);

typedef struct hr_task {
    TAILQ_ENTRY(hr_task) link;
    const hr_recipe *recipe;
    size_t choice;    /* among those of its prompt */
    hr_prompt prompt; /* whose tokens belong to the first choice */
    size_t limit;
    bool limited_by_context, streamed, scores_prompt;

    /* For each token, itself and then the likeliest `score_width - 1`. NULL if not asked for. */
    hr_logprob *scores;
    size_t score_width, scored;

    hr_session *session;
    hr_sampler *sampler;
    hr_reply *reply;
    hr_token last;
    bool ended;

    size_t generated;
    hr_reply_info outcome;
    hr_error error;
    double started, first_token, finished; /* by hr_cli_now */

    pthread_mutex_t lock; /* of the pieces */
    struct evbuffer *pieces;
    atomic_bool cancelled, done;
} hr_task;

hr_task *hr_task_create(const hr_recipe *recipe, size_t choice);
void hr_task_destroy(hr_task *task);

/* Makes the sampler and the reply, or else sets the task's error. Close it either way. */
bool hr_task_open(hr_task *task);
void hr_task_close(hr_task *task);

/* The `user` of each is the task. */
hr_reply_fn hr_task_emit;
hr_pick_fn hr_task_pick;

/* Its sampler, if nothing else needs to see the logits. */
hr_sampler *hr_task_plain_sampler(const hr_task *task);

/* Records the log-probabilities of a token that follows `logits`, or of a first one if NULL. */
void hr_task_score(hr_task *task, const float *logits, hr_token token);

/* Moves the pieces so far to `into`. */
void hr_task_collect(hr_task *task, struct evbuffer *into);

#endif
