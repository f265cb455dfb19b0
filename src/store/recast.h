/* Quantises a float model's matrices as they load.
 *
 * The catalogue gives each such matrix its new type and a place in a file that does not exist, and
 * the reader has that file's bytes made when they are read. Nothing else needs to know. */
#ifndef HR_STORE_RECAST_H
#define HR_STORE_RECAST_H

#include "format/catalogue.h"
#include "io/reader.h"

typedef struct hr_recast hr_recast;

/* Comes before any look-up. Heeds quantize, isa and buffered. Destroy it after the catalogue's last
 * look-up and the reader's last read. */
hr_recast *hr_recast_create(const hr_source *source, hr_catalogue *catalogue,
                            const hr_model_options *options, uint32_t threads, hr_error *err);
void hr_recast_destroy(hr_recast *recast);

/* Adds the made file to a reader that has the source's files and no others. */
bool hr_recast_serve(hr_recast *recast, hr_reader *reader, hr_error *err);

/* False if no look-up so far has met a matrix to quantise. */
bool hr_recast_is_used(const hr_recast *recast);

#endif
