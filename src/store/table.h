/* A lookup table, such as the embedding, whose rows are read as they are needed. */
#ifndef HR_STORE_TABLE_H
#define HR_STORE_TABLE_H

#include "store/weights.h"

typedef struct hr_table {
    hr_tensor tensor;
    const hr_weight *resident; /* set if the table is in memory anyway, as a tied head is */
} hr_table;

/* The scratch that hr_table_rows needs for `count` rows; it stops growing at a few dozen. */
size_t hr_table_scratch(const hr_table *table, size_t count);

/* Decodes rows ids[0..count) into `out`, one after the other. The ids must be in range, `scratch`
 * aligned to HR_SECTOR, and the reader idle. */
bool hr_table_rows(const hr_table *table, hr_reader *reader, const hr_token *ids, size_t count,
                   uint8_t *scratch, float *out, hr_error *err);

#endif
