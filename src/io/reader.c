#include "io/reader.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "io/engine.h"

#define MAX_TRANSFER (64 * HR_MIB)

typedef struct file {
    const char *path;
    int buffered_fd;
    int direct_fd; /* -1 if the file would not open so */
    bool direct;
    bool made; /* it has no path and no descriptors */
    struct stat opened;
} file;

struct hr_reader {
    hr_io_engine *engine;
    bool buffered;
    file *files;
    size_t file_count, file_capacity;
    hr_read *waiting, **waiting_end; /* for a transfer; only while none is idle */
    hr_read *overtaken;              /* finished while hr_reader_read_all waited for its own */
    hr_transfer transfers[HR_IO_DEPTH];
    hr_transfer *idle[HR_IO_DEPTH];
    size_t idle_count;
    uint64_t bytes;
    hr_make_fn *make;
    void *make_user;
    hr_error make_error; /* of the last read that it failed */
};

hr_reader *hr_reader_create(hr_reader_kind kind, bool buffered, hr_error *err) {
    hr_reader *reader = hr_alloc(1, sizeof *reader, err);
    if (!reader) return NULL;
    if (kind != HR_READER_PREAD)
        reader->engine = hr_uring_engine(kind == HR_READER_URING ? err : NULL);
    if (kind != HR_READER_URING && !reader->engine) reader->engine = hr_pread_engine(err);
    if (!reader->engine) {
        free(reader);
        return NULL;
    }
    reader->buffered = buffered;
    reader->waiting_end = &reader->waiting;
    for (size_t i = 0; i < HR_IO_DEPTH; i++)
        reader->idle[reader->idle_count++] = &reader->transfers[i];
    return reader;
}

void hr_reader_destroy(hr_reader *reader) {
    if (!reader) return;
    reader->engine->destroy(reader->engine);
    for (size_t i = 0; i < reader->file_count; i++) {
        if (!reader->files[i].made) close(reader->files[i].buffered_fd);
        if (reader->files[i].direct_fd >= 0) close(reader->files[i].direct_fd);
    }
    free(reader->files);
    free(reader);
}

bool hr_reader_add_file(hr_reader *reader, const char *path, hr_error *err) {
    if (!hr_grow(&reader->files, &reader->file_capacity, reader->file_count + 1, sizeof(file), err))
        return false;
    file f = {.path = path, .buffered_fd = open(path, O_RDONLY | O_CLOEXEC)};
    if (f.buffered_fd < 0)
        return hr_fail(err, HR_ERROR_IO, "cannot open %s: %s", path, strerror(errno));
    fstat(f.buffered_fd, &f.opened);
    posix_fadvise(f.buffered_fd, 0, 0, POSIX_FADV_RANDOM); /* no read-ahead */
    f.direct_fd = reader->buffered ? -1 : open(path, O_RDONLY | O_CLOEXEC | O_DIRECT);
    f.direct = f.direct_fd >= 0;
    reader->files[reader->file_count++] = f;
    return true;
}

bool hr_reader_add_maker(hr_reader *reader, hr_make_fn *make, void *user, hr_error *err) {
    if (!hr_grow(&reader->files, &reader->file_capacity, reader->file_count + 1, sizeof(file), err))
        return false;
    reader->files[reader->file_count++] = (file){.direct_fd = -1, .direct = true, .made = true};
    reader->make = make;
    reader->make_user = user;
    return true;
}

/* True if the read is of the made file, and so is over. */
static bool make_read(hr_reader *reader, hr_read *read) {
    if (!reader->files[read->file].made) return false;
    bool ok = reader->make(reader->make_user, read->offset, read->bytes, hr_read_data(read),
                           &reader->make_error);
    read->error = ok ? 0 : EIO;
    return true;
}

static uint64_t first_sector(const hr_read *read) {
    return read->offset - read->offset % HR_SECTOR;
}

/* Starts, or resumes, a read. What is left of a read that stopped inside a sector is not aligned.
 */
static void start(hr_reader *reader, hr_transfer *transfer, hr_read *read) {
    const file *f = &reader->files[read->file];
    size_t left = hr_read_span(read->offset, read->bytes) - read->done;
    *transfer = (hr_transfer){
        .read = read,
        .fd = f->direct && read->done % HR_SECTOR == 0 ? f->direct_fd : f->buffered_fd,
        .offset = first_sector(read) + read->done,
        .bytes = HR_MIN(left, MAX_TRANSFER),
        .buffer = read->buffer + read->done,
    };
    reader->engine->start(reader->engine, transfer);
}

void hr_reader_submit(hr_reader *reader, hr_read *read) {
    read->done = 0;
    read->error = 0;
    read->next = NULL;
    if (make_read(reader, read)) {
        read->next = reader->overtaken;
        reader->overtaken = read;
    } else if (reader->idle_count) {
        start(reader, reader->idle[--reader->idle_count], read);
    } else {
        *reader->waiting_end = read;
        reader->waiting_end = &read->next;
    }
}

/* Books the result of a transfer. True if its read is over, well or badly. */
static bool settle(hr_reader *reader, const hr_transfer *transfer) {
    hr_read *read = transfer->read;
    file *f = &reader->files[read->file];
    if (transfer->result == -EINTR || transfer->result == -EAGAIN) return false;
    if (transfer->result == -EINVAL && transfer->fd == f->direct_fd) {
        f->direct = false; /* some file systems open for direct I/O and then refuse it */
        return false;
    }
    if (transfer->result <= 0) {
        read->error = transfer->result ? (int)-transfer->result : ENODATA;
        return true;
    }
    if (transfer->fd == f->buffered_fd)
        posix_fadvise(transfer->fd, (off_t)transfer->offset, transfer->result, POSIX_FADV_DONTNEED);
    reader->bytes += (size_t)transfer->result;
    read->done += (size_t)transfer->result;
    return read->done >= read->offset % HR_SECTOR + read->bytes;
}

static void recycle(hr_reader *reader, hr_transfer *transfer) {
    hr_read *next = reader->waiting;
    if (!next) {
        reader->idle[reader->idle_count++] = transfer;
        return;
    }
    reader->waiting = next->next;
    if (!reader->waiting) reader->waiting_end = &reader->waiting;
    start(reader, transfer, next);
}

static hr_read *next_finished(hr_reader *reader, bool wait) {
    while (reader->idle_count < HR_IO_DEPTH) {
        hr_transfer *transfer = reader->engine->finish(reader->engine, wait);
        if (!transfer) break;
        hr_read *read = transfer->read;
        if (settle(reader, transfer)) {
            recycle(reader, transfer);
            return read;
        }
        start(reader, transfer, read);
    }
    return NULL;
}

hr_read *hr_reader_collect(hr_reader *reader, bool wait) {
    hr_read *read = reader->overtaken;
    if (!read) return next_finished(reader, wait);
    reader->overtaken = read->next;
    return read;
}

bool hr_reader_check(const hr_reader *reader, const hr_read *read, hr_error *err) {
    if (!read->error) return true;
    if (reader->files[read->file].made)
        return hr_fail(err, reader->make_error.status, "%s", reader->make_error.message);
    const char *path = reader->files[read->file].path;
    unsigned long long at = first_sector(read) + read->done;
    if (read->error == ENODATA)
        return hr_fail(err, HR_ERROR_IO,
                       "%s has no data at byte %llu: it was cut while in use; download it again",
                       path, at);
    return hr_fail(err, HR_ERROR_IO, "cannot read %s at byte %llu (%s); check the disk", path, at,
                   strerror(read->error));
}

bool hr_reader_read_all(hr_reader *reader, hr_read *reads, size_t count, hr_error *err) {
    bool ok = true;
    size_t left = 0;
    for (hr_read *read = reads; read < reads + count; read++) {
        if (make_read(reader, read)) {
            ok = ok && hr_reader_check(reader, read, err);
        } else {
            hr_reader_submit(reader, read);
            left++;
        }
    }
    while (left) {
        hr_read *read = next_finished(reader, true);
        if ((uintptr_t)read - (uintptr_t)reads < count * sizeof *reads) {
            ok = ok && hr_reader_check(reader, read, err);
            left--;
        } else {
            read->next = reader->overtaken;
            reader->overtaken = read;
        }
    }
    return ok;
}

bool hr_reader_unchanged(const hr_reader *reader, hr_error *err) {
    for (size_t i = 0; i < reader->file_count; i++) {
        const file *f = &reader->files[i];
        struct stat now;
        if (f->made) continue;
        if (fstat(f->buffered_fd, &now) != 0 || now.st_size != f->opened.st_size ||
            now.st_mtim.tv_sec != f->opened.st_mtim.tv_sec ||
            now.st_mtim.tv_nsec != f->opened.st_mtim.tv_nsec)
            return hr_fail(err, HR_ERROR_IO,
                           "%s was changed or cut while in use; open the model again", f->path);
    }
    return true;
}

const char *hr_reader_name(const hr_reader *reader) {
    bool buffered = false;
    for (size_t i = 0; i < reader->file_count; i++)
        buffered |= !reader->files[i].direct;
    return reader->engine->name[buffered];
}

uint64_t hr_reader_bytes(const hr_reader *reader) {
    return reader->bytes;
}
