/* Stands in for the C library's pread in a test program, and misbehaves on request. */
#ifndef HR_TESTS_FAULTY_PREAD_H
#define HR_TESTS_FAULTY_PREAD_H

#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <sys/uio.h>
#include <unistd.h>

static struct {
    atomic_int calls;
    atomic_int fail_call;      /* gives EIO, counting from 1 */
    atomic_bool stumble;       /* most calls are interrupted or short */
    atomic_bool refuse_direct; /* with EINVAL, as some file systems do */
    atomic_bool stall;         /* calls wait until this is cleared */
} faults;

static ssize_t fail_with(int error) {
    errno = error;
    return -1;
}

/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name) */
ssize_t pread(int fd, void *buffer, size_t bytes, off_t offset) {
    while (faults.stall)
        usleep(100);
    int call = ++faults.calls, direct = fcntl(fd, F_GETFL) & O_DIRECT;
    if (call == faults.fail_call) return fail_with(EIO);
    if (faults.refuse_direct && direct) return fail_with(EINVAL);
    if (faults.stumble && call % 3 == 0) return fail_with(EINTR);
    ssize_t got = preadv(fd, &(struct iovec){buffer, bytes}, 1, offset);
    return faults.stumble && call % 3 == 1 && got > 1 ? got / 2 + call % 2 : got;
}

#endif
