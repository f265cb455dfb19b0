/* Encodes a matrix of any type into one of GGUF's, with the least weighted squared error found.
 * Every instruction set gives the same bytes, and a row's do not depend on the other rows. */
#ifndef HR_QUANT_ENCODE_H
#define HR_QUANT_ENCODE_H

#include "base/pool.h"
#include "quant/types.h"

typedef struct hr_encoding {
    hr_matrix from;
    hr_type type;            /* its block divides the columns */
    const float *importance; /* of each column, or NULL */
    uint8_t *to;             /* all rows */
} hr_encoding;

/* Encodes some of the rows. False if a value is NaN, or too large for the type. */
typedef bool hr_encoder(const hr_encoding *encoding, size_t first, size_t count);

/* The fastest one up to an instruction set, as --isa names it; NULL allows any. */
hr_encoder *hr_find_encoder(const char *isa);

bool hr_can_encode(hr_type type);

/* Encodes all rows on a pool's threads, one of which runs aside(user, 0) first, if that is given.
 */
bool hr_encode_matrix(hr_pool *pool, hr_encoder *encoder, const hr_encoding *encoding,
                      hr_task_fn *aside, const void *user);

/* Ends the message about a tensor that could not be encoded. */
#define HR_UNENCODABLE "holds NaN, infinity or a value too large for %s; download the model again"

#endif
