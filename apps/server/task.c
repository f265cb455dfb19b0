#include "task.h"

#include <math.h>
#include <stdlib.h>

void hr_recipe_destroy(hr_recipe *recipe) {
    if (!recipe) return;
    for (size_t i = 0; i < recipe->item_count; i++)
        hr_media_close(recipe->items[i]);
    free(recipe->biases);
    free((void *)recipe->reply.stops);
    free((char *)recipe->reply.tools);
    free((char *)recipe->reply.schema);
    free(recipe);
}

hr_task *hr_task_create(const hr_recipe *recipe, size_t choice) {
    hr_task *task = hr_cli_alloc(1, sizeof *task);
    task->recipe = recipe;
    task->choice = choice;
    task->outcome.size = sizeof task->outcome;
    task->pieces = hr_cli_need(evbuffer_new());
    pthread_mutex_init(&task->lock, NULL);
    return task;
}

void hr_task_destroy(hr_task *task) {
    if (!task->choice) hr_free((hr_token *)task->prompt.tokens);
    free(task->scores);
    evbuffer_free(task->pieces);
    pthread_mutex_destroy(&task->lock);
    free(task);
}

bool hr_task_open(hr_task *task) {
    const hr_recipe *recipe = task->recipe;
    hr_sampling sampling = recipe->sampling;
    sampling.seed += task->choice;
    task->sampler = hr_sampler_create(&sampling, recipe->vocabulary, &task->error);
    if (!task->sampler) return false;
    for (size_t i = 0; i < recipe->bias_count; i++)
        if (!hr_sampler_bias(task->sampler, recipe->biases[i].token, recipe->biases[i].value,
                             &task->error))
            return false;
    hr_reply_options options = recipe->reply;
    options.receive = hr_task_emit;
    options.user = task;
    options.prompt = task->prompt.tokens;
    options.prompt_count = task->prompt.count;
    task->reply = hr_reply_create(recipe->tokenizer, &options, &task->error);
    return task->reply != NULL;
}

void hr_task_close(hr_task *task) {
    hr_sampler_destroy(task->sampler);
    hr_reply_destroy(task->reply);
    task->sampler = NULL;
    task->reply = NULL;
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
    row->value = logits ? hr_logprobs(logits, task->recipe->vocabulary, token, row + 1,
                                      task->score_width - 1)
                        : NAN;
}

hr_sampler *hr_task_plain_sampler(const hr_task *task) {
    return task->scores || hr_reply_has_filter(task->reply) ? NULL : task->sampler;
}

static bool take_one(hr_task *task, const float *logits, hr_token sampled) {
    if (logits) {
        const float *allowed =
            hr_reply_filter(task->reply, logits, task->recipe->vocabulary, &task->error);
        if (!allowed) return false;
        sampled = hr_sample(task->sampler, allowed);
    }
    task->last = sampled;
    if (!task->generated++) task->first_token = hr_cli_now();
    if (task->scores && !hr_token_is_stop(task->recipe->tokenizer, task->last))
        hr_task_score(task, logits, task->last);
    return hr_reply_take(task->reply, task->last, &task->error);
}

bool hr_task_pick(void *user, const float *logits, hr_token *token) {
    hr_task *task = user;
    bool ok = !task->limit || take_one(task, logits, *token);
    if (ok && task->generated == task->limit) ok = hr_reply_cut(task->reply, &task->error);
    hr_reply_get_info(task->reply, &task->outcome);
    task->ended = !ok || task->outcome.ending;
    *token = task->last;
    return !task->ended;
}
