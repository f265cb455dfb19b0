/* Private to the rewriter: some rows of one item, on their way from the model's files. */
#ifndef HR_SHRINK_SLICE_H
#define HR_SHRINK_SLICE_H

#include "base/pool.h"
#include "format/listing.h"
#include "io/reader.h"

/* A slice has at most so many values, and is read into a buffer of so many bytes. */
#define HR_SLICE_VALUES (2 * HR_MIB)
#define HR_SLICE_BYTES (HR_SLICE_VALUES * sizeof(float) + (size_t)HR_PLANES * 2 * HR_SECTOR)

typedef struct hr_slice {
    const hr_listed *tensor;
    uint32_t item;
    uint32_t first, count; /* in a GGUF's order of rows */
    const uint32_t *pick;  /* if not NULL, row r is the stored row pick[r] */
    uint8_t *buffer;

    hr_matrix stored; /* a run of stored rows that holds them all */
    uint32_t stored_first;
    hr_read reads[HR_PLANES];
    size_t waiting;
} hr_slice;

/* Lowers the count to what fits, and starts reading. The slice must stay in place until it came. */
bool hr_slice_start(hr_slice *slice, const hr_listing *listing, hr_reader *reader, hr_error *err);

/* Waits for the slice. Other slices may be on their way, and no other reads. */
bool hr_slice_await(hr_slice *slice, hr_reader *reader, hr_error *err);

/* True if `stored` is the very rows, as a GGUF would have them. */
bool hr_slice_is_plain(const hr_slice *slice);

/* Writes count x cols floats. */
void hr_slice_decode(const hr_slice *slice, hr_pool *pool, float *out);

#endif
