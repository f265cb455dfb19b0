/* Each pass decodes a token for every task that has read its prompt, and reads a chunk of the
 * others' prompts. A row's bits do not depend on its company, so neither does a reply. */
#include "scheduler.h"

#include "terminal.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CHUNK_SECONDS 5.0        /* at most so long before a newcomer or a departure is seen */
#define SHARED_CHUNK_SECONDS 0.5 /* while others wait for their next token */
#define PUBLISH_SECONDS 0.1
#define RING_SECONDS 0.02 /* the event loop takes a core from the pass whenever it wakes */
#define FADING 0.9

enum {
    LEAST_CHUNK = 256,
    LEAST_SHARED_CHUNK = 32,
    WORTH_WAITING = 256, /* tokens that another task is about to read for this one */
    IDLE_SECONDS = 3,    /* a pause so long is used to save */
};

struct hr_scheduler {
    const hr_server_options *options;
    int bell;
    pthread_t thread;

    /* The thread's own. */
    hr_model *model;
    hr_prefix_cache *cache;
    hr_task **running; /* `now.running` of them */
    hr_step *steps;
    hr_reading now;
    double published_at, rung_at;
    bool unsaved;
    double save_by; /* if there is no pause before */
    hr_error failure;

    pthread_mutex_t lock; /* of the rest */
    pthread_cond_t stirred;
    TAILQ_HEAD(, hr_task) queue;
    size_t queued, admitted;
    bool closing;
    hr_reading published;
    uint8_t *tiers;
};

/* ---- Telling the event loop ---------------------------------------------------------------- */

/* A pipe that is full has rung already. */
static void strike(int bell) {
    (void)!write(bell, "", 1);
}

static void ring(hr_scheduler *s) {
    strike(s->bell);
    s->rung_at = hr_cli_now();
}

static void publish(hr_scheduler *s, uint64_t done_in_pass) {
    hr_model_get_stats(s->model, &s->now.stats);
    if (s->cache) hr_prefix_cache_get_stats(s->cache, &s->now.cache);
    pthread_mutex_lock(&s->lock);
    s->published = s->now;
    s->published.prompt_done += done_in_pass;
    if (s->cache) hr_model_get_experts(s->model, s->tiers, NULL);
    pthread_mutex_unlock(&s->lock);
    s->published_at = hr_cli_now();
}

static void enter(hr_scheduler *s, hr_phase phase) {
    s->now.phase = phase;
    hr_model_get_info(s->model, &s->now.info);
    publish(s, 0);
    ring(s);
}

/* A pass is never cancelled: that would cost a recurrent model all that it has read. */
bool hr_scheduler_progress(hr_scheduler *s, hr_stage stage, uint64_t done, uint64_t total) {
    if (stage == HR_STAGE_TOWER) return true;
    if (stage == HR_STAGE_PROMPT) {
        uint64_t left = s->now.prompt_total - s->now.prompt_done;
        if (hr_cli_now() > s->published_at + PUBLISH_SECONDS) publish(s, done < left ? done : left);
        return true;
    }
    hr_terminal_progress("loading", HR_UNIT_BYTES, done, total);
    pthread_mutex_lock(&s->lock);
    bool closing = s->closing;
    pthread_mutex_unlock(&s->lock);
    return !closing;
}

/* ---- Coming and going ---------------------------------------------------------------------- */

static size_t unread(const hr_task *task) {
    size_t read = hr_session_length(task->session);
    return read < task->prompt.count ? task->prompt.count - read : 0;
}

static size_t tokens_in_common(const hr_task *a, const hr_task *b) {
    size_t count = 0;
    while (count < a->prompt.count && count < b->prompt.count &&
           a->prompt.tokens[count] == b->prompt.tokens[count])
        count++;
    return count;
}

static bool should_wait(const hr_scheduler *s, const hr_task *task) {
    for (size_t i = 0; i < s->now.running; i++) {
        const hr_task *other = s->running[i];
        if (!unread(other)) continue;
        size_t common = tokens_in_common(task, other);
        if (common >= other->prompt.cached + WORTH_WAITING &&
            common > hr_session_length(other->session))
            return true;
    }
    return false;
}

static hr_task *take_next(hr_scheduler *s) {
    if (s->now.running == s->options->parallel) return NULL;
    pthread_mutex_lock(&s->lock);
    hr_task *task = TAILQ_FIRST(&s->queue);
    while (task && should_wait(s, task))
        task = TAILQ_NEXT(task, link);
    if (task) {
        TAILQ_REMOVE(&s->queue, task, link);
        task->started = hr_cli_now();
        s->queued--;
        s->admitted++;
    }
    pthread_mutex_unlock(&s->lock);
    return task;
}

static bool begin_task(hr_scheduler *s, hr_task *task) {
    /* A recurrent model's snapshots are in the cache already; pages alone must be put there. */
    for (size_t i = 0; s->now.info.attention_layers == s->now.info.layers && i < s->now.running;
         i++)
        if (tokens_in_common(task, s->running[i]) >= WORTH_WAITING)
            hr_prefix_cache_remember(s->cache, s->running[i]->session, NULL);
    task->session = hr_session_create(s->model, &task->error);
    if (!task->session || !hr_task_open(task) ||
        !hr_session_attach(task->session, task->recipe->items, task->recipe->item_count,
                           &task->error))
        return false;
    if (task->scores_prompt) return true;
    if (!hr_prefix_cache_resume(s->cache, task->session, &task->prompt, &task->error)) return false;
    s->now.cached_tokens += task->prompt.cached;
    return true;
}

/* The task belongs to the event loop after this. */
static void end_task(hr_scheduler *s, hr_task *task) {
    if (task->session) {
        if (!task->error.status) hr_prefix_cache_remember(s->cache, task->session, NULL);
        hr_session_destroy(task->session);
        if (!s->unsaved) s->save_by = hr_cli_now() + s->options->cache_delay;
        s->unsaved = s->options->cache.directory != NULL;
    }
    hr_task_close(task);
    s->now.replies++;
    publish(s, 0);
    task->finished = hr_cli_now();
    pthread_mutex_lock(&s->lock);
    s->admitted--;
    pthread_mutex_unlock(&s->lock);
    task->done = true;
    ring(s);
}

static void change_company(hr_scheduler *s) {
    size_t count = s->now.running;
    s->now.running = s->now.prompt_done = s->now.prompt_total = 0;
    for (size_t i = 0; i < count; i++) {
        hr_task *task = s->running[i];
        if (task->ended || task->cancelled || task->error.status)
            end_task(s, task);
        else
            s->running[s->now.running++] = task;
    }
    for (hr_task *task; (task = take_next(s));) {
        if (begin_task(s, task))
            s->running[s->now.running++] = task;
        else
            end_task(s, task);
    }
}

/* ---- A pass -------------------------------------------------------------------------------- */

/* A streamed model reads nearly every expert for a chunk of any size, so its chunks are large. */
static size_t chunk_size(const hr_scheduler *s, bool shared) {
    const hr_pace *pace = &s->now.prefill;
    size_t batch = s->now.info.batch, least = shared ? LEAST_SHARED_CHUNK : LEAST_CHUNK;
    if (!s->now.info.resident) least = shared ? batch / 4 + 1 : batch;
    double rate = pace->tokens ? pace->recent_tokens / pace->recent_seconds : 0;
    size_t timely = (size_t)(rate * (shared ? SHARED_CHUNK_SECONDS : CHUNK_SECONDS));
    size_t size = timely > least ? timely : least;
    return size < batch ? size : batch;
}

static int nearest_to_decoding(const void *left, const void *right) {
    size_t a = unread(*(hr_task *const *)left), b = unread(*(hr_task *const *)right);
    return (a > b) - (a < b);
}

static void add_pace(hr_pace *pace, uint64_t tokens, double seconds) {
    pace->tokens += tokens;
    pace->seconds += seconds;
    pace->recent_tokens = FADING * pace->recent_tokens + (double)tokens;
    pace->recent_seconds = FADING * pace->recent_seconds + seconds;
}

typedef struct scoring {
    hr_task *task;
    size_t first;
} scoring;

static bool score_token(void *user, size_t index, const float *logits) {
    const scoring *s = user;
    size_t next = s->first + index + 1;
    if (next < s->task->prompt.count) hr_task_score(s->task, logits, s->task->prompt.tokens[next]);
    return true;
}

/* A prompt whose every token needs logits has its passes to itself. */
static void score_chunk(hr_task *task, size_t count) {
    scoring s = {task, hr_session_length(task->session)};
    if (!s.first) hr_task_score(task, NULL, task->prompt.tokens[0]);
    if (hr_session_score(task->session, task->prompt.tokens + s.first, count, score_token, &s,
                         &task->error) &&
        !unread(task))
        hr_task_pick(task, hr_session_logits(task->session), &(hr_token){0});
}

/* Returns the number of steps. The shortest prompts go first, so none waits long behind another. */
static size_t plan_pass(hr_scheduler *s, size_t *prompt_tokens) {
    qsort(s->running, s->now.running, sizeof(hr_task *), nearest_to_decoding);
    size_t count = 0, room = chunk_size(s, !unread(s->running[0]));
    for (size_t i = 0; i < s->now.running; i++) {
        hr_task *task = s->running[i];
        hr_step step = {sizeof step,
                        task->session,
                        &task->last,
                        1,
                        hr_task_pick,
                        task,
                        hr_task_plain_sampler(task)};
        size_t left = unread(task);
        if (left) {
            s->now.prompt_total += task->prompt.count;
            s->now.prompt_done += task->prompt.count - left;
            if (!room) continue;
            step.tokens = task->prompt.tokens + task->prompt.count - left;
            step.count = task->scores_prompt
                             ? left
                             : hr_prefix_cache_next(s->cache, task->session, &task->prompt);
            if (step.count > room) step.count = room;
            if (step.count < left) step.pick = NULL;
            if (!hr_session_encode_media(task->session, step.tokens, step.count, &task->error))
                continue; /* a corrupt file must not fail the others' step */
            room -= step.count;
            *prompt_tokens += step.count;
        }
        if (left && task->scores_prompt)
            score_chunk(task, step.count);
        else
            s->steps[count++] = step;
    }
    return count;
}

static uint64_t count_generated(const hr_scheduler *s) {
    uint64_t total = 0;
    for (size_t i = 0; i < s->now.running; i++)
        total += s->running[i]->generated;
    return total;
}

static void run_pass(hr_scheduler *s) {
    double start = hr_cli_now();
    uint64_t before = count_generated(s);
    size_t prompt_tokens = 0, count = plan_pass(s, &prompt_tokens);
    hr_error err;
    bool ok = hr_sessions_step(s->steps, count, &err), heard = false;
    for (size_t i = 0; i < count; i++) {
        hr_task *task = s->steps[i].user;
        if (!ok) task->error = err;
        heard |= task->streamed && task->generated;
    }
    double end = hr_cli_now();
    uint64_t generated = count_generated(s) - before;
    if (prompt_tokens) {
        add_pace(&s->now.prefill, prompt_tokens, end - start);
        s->now.decode.tokens += generated;
    } else {
        add_pace(&s->now.decode, generated, end - start);
    }
    if (heard && (prompt_tokens || end > s->rung_at + RING_SECONDS)) ring(s);
    if (end > s->published_at + PUBLISH_SECONDS) publish(s, prompt_tokens);
}

/* ---- The thread ---------------------------------------------------------------------------- */

static void save(hr_scheduler *s) {
    hr_error err;
    if (s->unsaved && !hr_prefix_cache_flush(s->cache, &err)) hr_terminal_note("%s", err.message);
    s->unsaved = false;
    publish(s, 0);
}

/* Sleeps until there is a task, and saves in a pause between two. False if there will be none. */
static bool await_task(hr_scheduler *s) {
    struct timespec pause;
    clock_gettime(CLOCK_REALTIME, &pause);
    pause.tv_sec += s->options->cache_delay < IDLE_SECONDS ? s->options->cache_delay : IDLE_SECONDS;
    pthread_mutex_lock(&s->lock);
    while (!s->queued && !s->closing) {
        if (!s->unsaved) {
            pthread_cond_wait(&s->stirred, &s->lock);
        } else if (pthread_cond_timedwait(&s->stirred, &s->lock, &pause)) {
            pthread_mutex_unlock(&s->lock);
            save(s);
            pthread_mutex_lock(&s->lock);
        }
    }
    bool more = s->queued;
    pthread_mutex_unlock(&s->lock);
    return more;
}

static void *run(void *user) {
    hr_scheduler *s = user;
    s->cache = hr_prefix_cache_create(s->model, &s->options->cache, &s->failure);
    hr_terminal_clear_progress();
    if (s->cache) {
        s->failure.status = HR_OK;
        enter(s, HR_READY);
        while (s->now.running || await_task(s)) {
            change_company(s);
            if (s->unsaved && hr_cli_now() >= s->save_by) save(s);
            if (s->now.running) run_pass(s);
        }
        save(s);
    }
    enter(s, HR_ENDED);
    hr_prefix_cache_destroy(s->cache);
    return NULL;
}

/* ---- For the event loop -------------------------------------------------------------------- */

hr_scheduler *hr_scheduler_create(hr_model *model, const hr_server_options *options, int bell) {
    hr_scheduler *s = hr_cli_alloc(1, sizeof *s);
    s->options = options;
    s->bell = bell;
    s->model = model;
    s->running = hr_cli_alloc(options->parallel, sizeof(hr_task *));
    s->steps = hr_cli_alloc(options->parallel, sizeof *s->steps);
    s->now = (hr_reading){.info = HR_INIT(hr_model_info),
                          .stats = HR_INIT(hr_stats),
                          .cache = HR_INIT(hr_prefix_stats)};
    hr_model_get_info(model, &s->now.info);
    s->published = s->now;
    s->tiers = hr_cli_alloc(s->now.info.layers, s->now.info.experts + 1);
    TAILQ_INIT(&s->queue);
    pthread_mutex_init(&s->lock, NULL);
    pthread_cond_init(&s->stirred, NULL);
    return s;
}

void hr_scheduler_start(hr_scheduler *s) {
    if (pthread_create(&s->thread, NULL, run, s)) hr_cli_need(NULL);
}

bool hr_scheduler_submit(hr_scheduler *s, hr_task *const tasks[], size_t count) {
    pthread_mutex_lock(&s->lock);
    bool fits = s->admitted + s->queued + count <= s->options->parallel + s->options->queue;
    for (size_t i = 0; fits && i < count; i++, s->queued++)
        TAILQ_INSERT_TAIL(&s->queue, tasks[i], link);
    pthread_cond_signal(&s->stirred);
    pthread_mutex_unlock(&s->lock);
    return fits;
}

void hr_scheduler_cancel(hr_scheduler *s, hr_task *task) {
    task->cancelled = true;
    pthread_mutex_lock(&s->lock);
    if (task->started == 0 && !task->done) {
        TAILQ_REMOVE(&s->queue, task, link);
        s->queued--;
        task->done = true;
        strike(s->bell);
    }
    pthread_mutex_unlock(&s->lock);
}

hr_reading hr_scheduler_read(hr_scheduler *s, uint8_t *tiers) {
    pthread_mutex_lock(&s->lock);
    hr_reading reading = s->published;
    reading.running = s->admitted;
    reading.queued = s->queued;
    if (tiers) memcpy(tiers, s->tiers, (size_t)reading.info.layers * reading.info.experts);
    pthread_mutex_unlock(&s->lock);
    return reading;
}

void hr_scheduler_close(hr_scheduler *s) {
    pthread_mutex_lock(&s->lock);
    s->closing = true;
    pthread_cond_signal(&s->stirred);
    pthread_mutex_unlock(&s->lock);
}

bool hr_scheduler_join(hr_scheduler *s, hr_error *err) {
    pthread_join(s->thread, NULL);
    bool ok = s->failure.status == HR_OK || s->failure.status == HR_ERROR_CANCELLED;
    if (!ok) *err = s->failure;
    pthread_mutex_destroy(&s->lock);
    pthread_cond_destroy(&s->stirred);
    free(s->running);
    free(s->steps);
    free(s->tiers);
    free(s);
    return ok;
}
