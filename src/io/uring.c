#include "io/engine.h"

#ifdef HR_HAVE_URING

#include <errno.h>
#include <liburing.h>
#include <stdlib.h>
#include <string.h>

typedef struct uring_engine {
    hr_io_engine engine;
    struct io_uring ring;
} uring_engine;

static void start(hr_io_engine *engine, hr_transfer *transfer) {
    struct io_uring *ring = &((uring_engine *)engine)->ring;
    struct io_uring_sqe *entry = io_uring_get_sqe(ring); /* the ring holds HR_IO_DEPTH */
    io_uring_prep_read(entry, transfer->fd, transfer->buffer, (unsigned)transfer->bytes,
                       transfer->offset);
    io_uring_sqe_set_data(entry, transfer);
}

/* A working ring fails only for a signal or a passing shortage, so a failed call is made again. */
static hr_transfer *finish(hr_io_engine *engine, bool wait) {
    struct io_uring *ring = &((uring_engine *)engine)->ring;
    if (io_uring_sq_ready(ring)) io_uring_submit(ring);
    struct io_uring_cqe *entry;
    while (io_uring_peek_cqe(ring, &entry) != 0) {
        if (!wait) return NULL;
        io_uring_submit_and_wait(ring, 1);
    }
    hr_transfer *transfer = io_uring_cqe_get_data(entry);
    transfer->result = entry->res;
    io_uring_cqe_seen(ring, entry);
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
