/* A table that is far too big to hold, behind a small cache of its rows. It has a reader of its
 * own, so its rows are on their way while the experts stream. */
#ifndef HR_STORE_ROWS_H
#define HR_STORE_ROWS_H

#include "format/ngram.h"
#include "io/reader.h"

typedef struct hr_row_cache hr_row_cache;

/* The source and the table must outlive the cache. */
hr_row_cache *hr_row_cache_create(const hr_source *source, const hr_sharded_table *table,
                                  hr_reader_kind kind, bool buffered, hr_error *err);
void hr_row_cache_destroy(hr_row_cache *cache);

/* Both give 0 for NULL. */
size_t hr_row_cache_bytes(const hr_row_cache *cache);        /* the most memory that it will hold */
uint64_t hr_row_cache_disk_bytes(const hr_row_cache *cache); /* read so far */

/* Starts to read as many of the rows as can be on their way at once. Only a hint. */
void hr_row_cache_request(hr_row_cache *cache, const uint32_t *ids, size_t count);

/* Decodes the rows into `out`, one after the other. The ids must be in range. */
bool hr_row_cache_read(hr_row_cache *cache, const uint32_t *ids, size_t count, float *out,
                       hr_error *err);

#endif
