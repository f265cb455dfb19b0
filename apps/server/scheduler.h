/* The thread that runs the model: a bounded queue of tasks, and continuous batching. */
#ifndef HR_SERVER_SCHEDULER_H
#define HR_SERVER_SCHEDULER_H

#include "server.h"
#include "task.h"

typedef struct hr_scheduler hr_scheduler;

typedef enum hr_phase { HR_LOADING, HR_READY, HR_ENDED } hr_phase;

typedef struct hr_pace {
    uint64_t tokens;
    double seconds;
    double recent_tokens, recent_seconds; /* sums that fade */
} hr_pace;

/* The scheduler and its model at one moment. */
typedef struct hr_reading {
    hr_phase phase;
    hr_model_info info;
    hr_stats stats;
    hr_prefix_stats cache;
    size_t running, queued;
    uint64_t replies, cached_tokens;
    hr_pace prefill, decode;
    uint64_t prompt_done, prompt_total; /* of the prompts being read */
} hr_reading;

/* The thread writes to the pipe `bell` when its phase changes or a task has news. */
hr_scheduler *hr_scheduler_create(hr_model *model, const hr_server_options *options, int bell);
void hr_scheduler_start(hr_scheduler *scheduler);

/* For the model's progress callback. */
bool hr_scheduler_progress(hr_scheduler *scheduler, hr_stage stage, uint64_t done, uint64_t total);

/* Queues all of the tasks, or none if there is no room. */
bool hr_scheduler_submit(hr_scheduler *scheduler, hr_task *const tasks[], size_t count);

/* A task that waits is done at once, and one that runs after the present pass. */
void hr_scheduler_cancel(hr_scheduler *scheduler, hr_task *task);

/* `tiers` is NULL, or has a byte for each expert of each layer. */
hr_reading hr_scheduler_read(hr_scheduler *scheduler, uint8_t *tiers);

/* Has the thread finish the tasks that it has, save the cache, and end. */
void hr_scheduler_close(hr_scheduler *scheduler);

/* Waits for that and frees the scheduler. Fails if the model did not load. */
bool hr_scheduler_join(hr_scheduler *scheduler, hr_error *err);

#endif
