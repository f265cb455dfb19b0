#include "base/pool.h"

#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

/* Attention's frames reach 800 KiB, and the program's thread-local variables come out of a stack
 * too. */
enum { CACHE_LINE = 64, STACK_BYTES = 1984 << 10 };

/* Longer than the serial gaps inside a token, shorter than most waits for the disk. */
#define SPIN_SECONDS 200e-6

/* A counter that threads wait on: they spin briefly, then sleep. */
typedef struct counter {
    _Alignas(CACHE_LINE) atomic_uint value;
    atomic_uint sleepers;
    pthread_mutex_t lock;
    pthread_cond_t changed;
} counter;

typedef struct lane {
    /* The end of the run in the high half, its next task in the low one. One word, so that a
     * thread that arrives late from an old job either fails or claims a task of the new one. */
    _Alignas(CACHE_LINE) _Atomic uint64_t tasks;
    hr_pool *pool;
    pthread_t thread;
} lane;

struct hr_pool {
    /* Written before the lanes are filled, and read only by a thread that holds a task. */
    hr_task_fn *task;
    const void *job;
    uint32_t threads, started;
    atomic_bool stopping;
    counter jobs;     /* rises with each job */
    counter finished; /* rises with each task */
    lane lanes[];
};

static void counter_init(counter *c) {
    pthread_mutex_init(&c->lock, NULL);
    pthread_cond_init(&c->changed, NULL);
}

static void counter_destroy(counter *c) {
    pthread_mutex_destroy(&c->lock);
    pthread_cond_destroy(&c->changed);
}

static void counter_add(counter *c, unsigned amount) {
    atomic_fetch_add(&c->value, amount);
    if (!atomic_load(&c->sleepers)) return;
    pthread_mutex_lock(&c->lock);
    pthread_cond_broadcast(&c->changed);
    pthread_mutex_unlock(&c->lock);
}

/* Returns the counter's value once it differs from `seen`. */
static unsigned counter_await(counter *c, unsigned seen) {
    unsigned value;
    double deadline = 0;
    for (unsigned spins = 1; (value = atomic_load(&c->value)) == seen; spins++) {
        hr_relax();
        if (spins % 64) continue;
        if (deadline == 0) deadline = hr_now() + SPIN_SECONDS;
        if (hr_now() < deadline) continue;
        pthread_mutex_lock(&c->lock);
        atomic_fetch_add(&c->sleepers, 1);
        while (atomic_load(&c->value) == seen)
            pthread_cond_wait(&c->changed, &c->lock);
        atomic_fetch_sub(&c->sleepers, 1);
        pthread_mutex_unlock(&c->lock);
    }
    return value;
}

static bool has_task(uint64_t tasks) {
    return (uint32_t)tasks < tasks >> 32;
}

static void work(hr_pool *pool, uint32_t own_lane) {
    for (uint32_t i = 0; i < pool->threads; i++) {
        _Atomic uint64_t *tasks = &pool->lanes[(own_lane + i) % pool->threads].tasks;
        unsigned done = 0;
        while (has_task(atomic_load_explicit(tasks, memory_order_relaxed))) {
            uint64_t claim = atomic_fetch_add(tasks, 1);
            if (!has_task(claim)) break;
            pool->task(pool->job, (uint32_t)claim);
            done++;
        }
        if (done)
            counter_add(&pool->finished, done); /* at once: the other lanes are cache misses */
    }
}

static void *worker(void *argument) {
    lane *own = argument;
    hr_pool *pool = own->pool;
    for (unsigned seen = 0;;) {
        seen = counter_await(&pool->jobs, seen);
        if (atomic_load(&pool->stopping)) return NULL;
        work(pool, (uint32_t)(own - pool->lanes));
    }
}

void hr_pool_run(hr_pool *pool, uint32_t count, hr_task_fn *task, const void *job) {
    if (count <= 1 || pool->threads == 1) {
        for (uint32_t i = 0; i < count; i++)
            task(job, i);
        return;
    }
    pool->task = task;
    pool->job = job;
    unsigned finished = atomic_load(&pool->finished.value), goal = finished + count;
    for (uint64_t i = 0, first = 0; i < pool->threads; i++) {
        uint64_t end = hr_div_up(count * (i + 1), pool->threads);
        atomic_store_explicit(&pool->lanes[i].tasks, end << 32 | first, memory_order_release);
        first = end;
    }
    counter_add(&pool->jobs, 1);
    work(pool, 0);
    while (finished != goal)
        finished = counter_await(&pool->finished, finished);
}

void hr_pool_rouse(hr_pool *pool) {
    counter_add(&pool->jobs, 1);
}

bool hr_thread_start(pthread_t *thread, void *(*main)(void *), void *argument, hr_error *err) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES); /* too small to become a huge page */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(thread, &attributes, main, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    if (!error) return true;
    return hr_fail(err, HR_ERROR_MEMORY, "cannot start a thread (%s); lower --threads",
                   strerror(error));
}

hr_pool *hr_pool_create(uint32_t threads, hr_error *err) {
    size_t bytes = sizeof(hr_pool) + threads * sizeof(lane);
    hr_pool *pool = aligned_alloc(CACHE_LINE, bytes);
    if (!pool) {
        hr_set_error(err, HR_ERROR_MEMORY, "out of memory for %u threads", threads);
        return NULL;
    }
    memset(pool, 0, bytes);
    pool->threads = threads;
    counter_init(&pool->jobs);
    counter_init(&pool->finished);
    for (pool->started = 1; pool->started < threads; pool->started++) {
        lane *next = &pool->lanes[pool->started];
        next->pool = pool;
        if (!hr_thread_start(&next->thread, worker, next, err)) {
            hr_pool_destroy(pool);
            return NULL;
        }
    }
    return pool;
}

void hr_pool_destroy(hr_pool *pool) {
    if (!pool) return;
    atomic_store(&pool->stopping, true);
    counter_add(&pool->jobs, 1);
    for (uint32_t i = 1; i < pool->started; i++)
        pthread_join(pool->lanes[i].thread, NULL);
    counter_destroy(&pool->jobs);
    counter_destroy(&pool->finished);
    free(pool);
}
