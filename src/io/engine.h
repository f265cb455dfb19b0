/* What carries out reads for the reader. An engine makes one attempt at a transfer; retrying,
 * queueing and errors are the reader's. */
#ifndef HR_IO_ENGINE_H
#define HR_IO_ENGINE_H

#include <sys/types.h>

#include "io/reader.h"

enum { HR_IO_DEPTH = 512 }; /* most transfers that an engine holds */

typedef struct hr_transfer {
    hr_read *read;
    int fd;
    uint64_t offset;
    size_t bytes;
    uint8_t *buffer;
    ssize_t result; /* bytes, or -errno */
} hr_transfer;

typedef struct hr_io_engine hr_io_engine;
struct hr_io_engine {
    const char *name[2]; /* when direct, and when buffered */
    void (*start)(hr_io_engine *engine, hr_transfer *transfer);
    /* Called only while a transfer is held. NULL only without `wait`. */
    hr_transfer *(*finish)(hr_io_engine *engine, bool wait);
    void (*destroy)(hr_io_engine *engine);
};

hr_io_engine *hr_uring_engine(hr_error *err);
hr_io_engine *hr_pread_engine(hr_error *err);

#endif
