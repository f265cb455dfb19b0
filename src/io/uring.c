#include "io/engine.h"

#ifdef HR_HAVE_URING

#include <errno.h>
#include <liburing.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { PAUSE_MICROSECONDS = 100 };

typedef struct uring_engine {
    hr_io_engine engine;
    struct io_uring ring;
    hr_transfer *queued[HR_IO_DEPTH]; /* started, and not yet accepted by the kernel */
    unsigned taken, put;
    unsigned accepted; /* and not yet finished */
    bool broken;       /* nothing is submitted again, for the ring holds stale entries */
} uring_engine;

static void start(hr_io_engine *engine, hr_transfer *transfer) {
    uring_engine *uring = (uring_engine *)engine;
    uring->queued[uring->put++ % HR_IO_DEPTH] = transfer;
    if (uring->broken) return;
    struct io_uring_sqe *entry = io_uring_get_sqe(&uring->ring); /* the ring holds HR_IO_DEPTH */
    io_uring_prep_read(entry, transfer->fd, transfer->buffer, (unsigned)transfer->bytes,
                       transfer->offset);
    io_uring_sqe_set_data(entry, transfer);
    if (transfer->read->fresh) io_uring_sqe_set_flags(entry, IOSQE_ASYNC); /* to a kernel thread */
}

/* A shortage may pass when a transfer ends. With none to end, a refusal is taken for good. */
static void submit(uring_engine *uring) {
    int count = io_uring_submit(&uring->ring);
    if (count > 0) {
        uring->taken += (unsigned)count;
        uring->accepted += (unsigned)count;
    } else if (count != -EINTR && !uring->accepted) {
        uring->broken = true;
        uring->engine.name[0] = "pread after io_uring failed, direct";
        uring->engine.name[1] = "pread after io_uring failed, buffered";
    }
}

static hr_transfer *read_plainly(hr_transfer *t) {
    t->result = pread(t->fd, t->buffer, t->bytes, (off_t)t->offset);
    if (t->result < 0) t->result = -errno;
    return t;
}

static hr_transfer *finish(hr_io_engine *engine, bool wait) {
    uring_engine *uring = (uring_engine *)engine;
    struct io_uring_cqe *entry;
    for (;;) {
        if (uring->taken != uring->put && !uring->broken) submit(uring);
        if (uring->broken) return read_plainly(uring->queued[uring->taken++ % HR_IO_DEPTH]);
        if (io_uring_peek_cqe(&uring->ring, &entry) == 0) break;
        if (!wait) return NULL;
        /* What the kernel has accepted finishes even if it will not let us wait. */
        if (uring->accepted && io_uring_wait_cqe(&uring->ring, &entry) != 0)
            usleep(PAUSE_MICROSECONDS);
    }
    hr_transfer *transfer = io_uring_cqe_get_data(entry);
    transfer->result = entry->res;
    io_uring_cqe_seen(&uring->ring, entry);
    uring->accepted--;
    return transfer;
}

static void destroy(hr_io_engine *engine) {
    io_uring_queue_exit(&((uring_engine *)engine)->ring);
    free(engine);
}

/* Returns 0 or -errno. A sandbox may allow a ring and forbid its use, so this tries it once. */
static int open_ring(struct io_uring *ring) {
    int result = io_uring_queue_init(HR_IO_DEPTH, ring, 0);
    if (result < 0) return result;
    io_uring_prep_nop(io_uring_get_sqe(ring));
    result = ring->features & IORING_FEAT_RW_CUR_POS ? io_uring_submit_and_wait(ring, 1)
                                                     : -ENOSYS; /* before 5.6: no plain read */
    if (result < 0) {
        io_uring_queue_exit(ring);
        return result;
    }
    io_uring_cq_advance(ring, 1);
    return 0;
}

hr_io_engine *hr_uring_engine(hr_error *err) {
    uring_engine *uring = hr_alloc(1, sizeof *uring, err);
    if (!uring) return NULL;
    int result = open_ring(&uring->ring);
    if (result < 0) {
        hr_set_error(err, HR_ERROR_UNSUPPORTED, "io_uring is refused here (%s); use --reader pread",
                     strerror(-result));
        free(uring);
        return NULL;
    }
    uring->engine =
        (hr_io_engine){{"io_uring, direct", "io_uring, buffered"}, start, finish, destroy};
    return &uring->engine;
}

#else

hr_io_engine *hr_uring_engine(hr_error *err) {
    hr_set_error(err, HR_ERROR_UNSUPPORTED, "this build has no io_uring; use --reader pread");
    return NULL;
}

#endif
