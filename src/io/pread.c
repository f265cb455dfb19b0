/* The engine that works everywhere: threads that each block in pread. */
#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/pool.h"
#include "io/engine.h"

enum { THREADS = 16 };

typedef struct queue {
    hr_transfer *items[HR_IO_DEPTH];
    unsigned taken, put;
    pthread_cond_t filled;
} queue;

typedef struct pread_engine {
    hr_io_engine engine;
    pthread_mutex_t lock; /* over both queues and `stopping` */
    queue started, finished;
    bool stopping;
    unsigned thread_count;
    pthread_t threads[THREADS];
} pread_engine;

static void put(pread_engine *pool, queue *q, hr_transfer *transfer) {
    pthread_mutex_lock(&pool->lock);
    q->items[q->put++ % HR_IO_DEPTH] = transfer;
    pthread_mutex_unlock(&pool->lock);
    pthread_cond_signal(&q->filled);
}

static hr_transfer *take(pread_engine *pool, queue *q, bool wait) {
    pthread_mutex_lock(&pool->lock);
    while (wait && q->taken == q->put && !pool->stopping)
        pthread_cond_wait(&q->filled, &pool->lock);
    hr_transfer *transfer = q->taken == q->put ? NULL : q->items[q->taken++ % HR_IO_DEPTH];
    pthread_mutex_unlock(&pool->lock);
    return transfer;
}

static void *serve(void *argument) {
    pread_engine *pool = argument;
    for (hr_transfer *t; (t = take(pool, &pool->started, true));) {
        t->result = pread(t->fd, t->buffer, t->bytes, (off_t)t->offset);
        if (t->result < 0) t->result = -errno;
        put(pool, &pool->finished, t);
    }
    return NULL;
}

static void start(hr_io_engine *engine, hr_transfer *transfer) {
    pread_engine *pool = (pread_engine *)engine;
    put(pool, &pool->started, transfer);
}

static hr_transfer *finish(hr_io_engine *engine, bool wait) {
    pread_engine *pool = (pread_engine *)engine;
    return take(pool, &pool->finished, wait);
}

static void destroy(hr_io_engine *engine) {
    pread_engine *pool = (pread_engine *)engine;
    pthread_mutex_lock(&pool->lock);
    pool->stopping = true;
    pthread_mutex_unlock(&pool->lock);
    pthread_cond_broadcast(&pool->started.filled);
    for (unsigned i = 0; i < pool->thread_count; i++)
        pthread_join(pool->threads[i], NULL);
    pthread_cond_destroy(&pool->started.filled);
    pthread_cond_destroy(&pool->finished.filled);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}

hr_io_engine *hr_pread_engine(hr_error *err) {
    pread_engine *pool = hr_alloc(1, sizeof *pool, err);
    if (!pool) return NULL;
    pool->engine = (hr_io_engine){{"pread, direct", "pread, buffered"}, start, finish, destroy};
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->started.filled, NULL);
    pthread_cond_init(&pool->finished.filled, NULL);
    for (; pool->thread_count < THREADS; pool->thread_count++) {
        if (hr_thread_start(&pool->threads[pool->thread_count], serve, pool, err)) continue;
        destroy(&pool->engine);
        return NULL;
    }
    return &pool->engine;
}
