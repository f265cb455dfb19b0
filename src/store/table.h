/* A lookup table, such as the embedding, whose rows are read as they are needed if memory is short.
 */
#ifndef HR_STORE_TABLE_H
#define HR_STORE_TABLE_H

#include "store/weights.h"

/* A table is a weight that need not be loaded. */
static inline bool hr_table_on_disk(const hr_weight *table) {
    return !table->matrix.plane[HR_CODES];
}

/* The scratch that hr_table_read_rows needs for `count` rows; it stops growing at a few dozen. */
size_t hr_table_scratch(const hr_weight *table, size_t count);

/* Reads and decodes rows ids[0..count) into `out`, one after the other. The ids must be in range,
 * and `scratch` aligned to HR_SECTOR. */
bool hr_table_read_rows(const hr_weight *table, hr_reader *reader, const hr_token *ids,
                        size_t count, uint8_t *scratch, float *out, hr_error *err);

#endif
