/* A fork-join pool for jobs of microseconds.
 *
 * Each thread starts on its own run of consecutive tasks, so that it streams through memory, and
 * then helps with the others'. A job ends when its tasks are done, not when all threads have
 * reported, so a thread that has lost its core holds nothing up unless it is inside a task.
 */
#ifndef HR_BASE_POOL_H
#define HR_BASE_POOL_H

#include <pthread.h>

#include "base/base.h"

enum { HR_MAX_THREADS = 1024 };

typedef struct hr_pool hr_pool;
typedef void hr_task_fn(const void *job, uint32_t task);

/* `threads` counts the caller. */
hr_pool *hr_pool_create(uint32_t threads, hr_error *err);
void hr_pool_destroy(hr_pool *pool);

/* Runs task(job, 0) to task(job, count - 1), in any order, and returns when all are done. */
void hr_pool_run(hr_pool *pool, uint32_t count, hr_task_fn *task, const void *job);

/* A job is near: threads that are about to sleep spin on, and those that sleep wake. */
void hr_pool_rouse(hr_pool *pool);

/* For each turn of a loop that spins. */
static inline void hr_relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

/* Starts a thread that takes no signals: they belong to the program. */
bool hr_thread_start(pthread_t *thread, void *(*main)(void *), void *argument, hr_error *err);

#endif
