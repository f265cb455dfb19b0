#include "task.h"

#include <math.h>
#include <stdlib.h>

hr_task *hr_task_create(void) {
    hr_task *task = hr_cli_alloc(1, sizeof *task);
    task->outcome.size = sizeof task->outcome;
    task->pieces = hr_cli_need(evbuffer_new());
    pthread_mutex_init(&task->lock, NULL);
    return task;
}

void hr_task_destroy(hr_task *task) {
    if (task->owns_prompt) hr_free((hr_token *)task->prompt.tokens);
    hr_sampler_destroy(task->sampler);
    hr_reply_destroy(task->reply);
    free(task->scores);
    evbuffer_free(task->pieces);
    pthread_mutex_destroy(&task->lock);
    free(task);
}

void hr_task_emit(void *user, hr_piece piece, const char *text, size_t length) {
    hr_task *task = user;
    hr_piece_header header = {piece, length, task->scored};
    pthread_mutex_lock(&task->lock);
    if (evbuffer_add(task->pieces, &header, sizeof header) ||
        (length && evbuffer_add(task->pieces, text, length)))
        hr_cli_need(NULL);
    pthread_mutex_unlock(&task->lock);
}

void hr_task_collect(hr_task *task, struct evbuffer *into) {
    pthread_mutex_lock(&task->lock);
    evbuffer_add_buffer(into, task->pieces);
    pthread_mutex_unlock(&task->lock);
}

void hr_task_score(hr_task *task, const float *logits, hr_token token) {
    hr_logprob *row = task->scores + task->scored++ * task->score_width;
    row->token = token;
    row->value =
        logits ? hr_logprobs(logits, task->vocabulary, token, row + 1, task->score_width - 1) : NAN;
}

static bool take_one(hr_task *task, const float *logits) {
    const float *allowed = hr_reply_filter(task->reply, logits, task->vocabulary, &task->error);
    if (!allowed) return false;
    task->last = hr_sample(task->sampler, allowed);
    if (!task->generated++) task->first_token = hr_cli_now();
    if (task->scores && !hr_token_is_stop(task->tokenizer, task->last))
        hr_task_score(task, logits, task->last);
    return hr_reply_take(task->reply, task->last, &task->error);
}

bool hr_task_pick(void *user, const float *logits, hr_token *token) {
    hr_task *task = user;
    bool ok = !task->limit || take_one(task, logits);
    if (ok && task->generated == task->limit) ok = hr_reply_cut(task->reply, &task->error);
    hr_reply_get_info(task->reply, &task->outcome);
    task->ended = !ok || task->outcome.ending;
    *token = task->last;
    return !task->ended;
}
