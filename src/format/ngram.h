/* The table of hashed n-grams: which rows a token reads, and where they lie. */
#ifndef HR_FORMAT_NGRAM_H
#define HR_FORMAT_NGRAM_H

#include "format/catalogue.h"

enum { HR_MAX_NGRAM_ROW = 1024 }; /* values */

/* Writes a row's id for each head, from the token at `position` and those before it. */
void hr_ngram_rows(const hr_ngram_shape *shape, const hr_token *sequence, uint32_t position,
                   uint32_t *ids);

typedef struct hr_shard {
    hr_tensor tensor;
    uint32_t first_row;
} hr_shard;

/* The shards follow one another, and hold every row that the hash can give. */
typedef struct hr_sharded_table {
    hr_shard *shards;
    size_t count, capacity;
    uint32_t rows;
    float scales[HR_MAX_NGRAM_ROW / HR_FP8_TILE]; /* the plane HR_SCALES of any FP8 row */
} hr_sharded_table;

/* It has no shards in a model without a table. */
const hr_sharded_table *hr_catalogue_ngrams(const hr_catalogue *catalogue);

#endif
