/* Reads byte ranges of a set of files, many at a time, past the page cache.
 * One thread submits and collects. Short and interrupted reads are retried inside. */
#ifndef HR_IO_READER_H
#define HR_IO_READER_H

#include "base/base.h"

enum { HR_SECTOR = 4096 }; /* what direct I/O aligns to, on any disk */

typedef struct hr_reader hr_reader;
typedef enum hr_reader_kind { HR_READER_AUTO, HR_READER_URING, HR_READER_PREAD } hr_reader_kind;

/* Belongs to the reader from submit to collect. Whole sectors are read: `buffer` is aligned to one
 * and holds hr_read_span bytes, and the wanted ones land at hr_read_data. */
typedef struct hr_read {
    uint32_t file;
    uint64_t offset;
    size_t bytes;
    uint8_t *buffer;
    bool fresh;  /* the buffer's pages are untouched: making them should not hold up the caller */
    void *owner; /* the caller's */

    size_t done;
    int error; /* errno, or ENODATA if the file ended early */
    struct hr_read *next;
} hr_read;

static inline size_t hr_read_span(uint64_t offset, size_t bytes) {
    return hr_round_up(offset % HR_SECTOR + bytes, HR_SECTOR);
}

static inline uint8_t *hr_read_data(const hr_read *read) {
    return read->buffer + read->offset % HR_SECTOR;
}

/* Falls back to the pread pool where io_uring is refused, unless it was asked for by name. */
hr_reader *hr_reader_create(hr_reader_kind kind, bool buffered, hr_error *err);

/* No read may be outstanding. */
void hr_reader_destroy(hr_reader *reader);

/* Files are numbered from 0 in this order. One that refuses direct I/O is read through the page
 * cache, which is then told to drop what was read. `path` must outlive the reader. */
bool hr_reader_add_file(hr_reader *reader, const char *path, hr_error *err);

/* Adds a file, one at most, whose bytes `make` supplies at the moment when a read is submitted. */
typedef bool hr_make_fn(void *user, uint64_t offset, size_t bytes, uint8_t *out, hr_error *err);
bool hr_reader_add_maker(hr_reader *reader, hr_make_fn *make, void *user, hr_error *err);

/* The read starts, at the latest, in the next call of collect. Reads start in submitted order. */
void hr_reader_submit(hr_reader *reader, hr_read *read);

/* A finished read. NULL if none is outstanding or, without `wait`, if none has finished. */
hr_read *hr_reader_collect(hr_reader *reader, bool wait);

/* True if a collected read succeeded; else an error that names the file. */
bool hr_reader_check(const hr_reader *reader, const hr_read *read, hr_error *err);

/* Submits the reads and waits for all. Other reads stay for their owner to collect. */
bool hr_reader_read_all(hr_reader *reader, hr_read *reads, size_t count, hr_error *err);

/* Fails if a file was written to since it was added: what was read may be of two models. */
bool hr_reader_unchanged(const hr_reader *reader, hr_error *err);

const char *hr_reader_name(const hr_reader *reader);
uint64_t hr_reader_bytes(const hr_reader *reader); /* read so far */

#endif
