/* Private to this room: the GGUF reader. */
#ifndef HR_FORMAT_GGUF_H
#define HR_FORMAT_GGUF_H

#include "format/contents.h"

/* Bytes of a number or a boolean; 0 for every other kind, known or not. */
size_t hr_gguf_scalar_bytes(uint32_t kind);

/* As hr_meta_int, for a header that belongs to no source yet. */
bool hr_metadata_int(const hr_metadata *metadata, const char *key, int64_t *out);
bool hr_metadata_has(const hr_metadata *metadata, const char *key);
void hr_metadata_free(hr_metadata *metadata);

/* Fills the source from the file at `path` and the shards beside it. */
bool hr_gguf_read(hr_source *source, const char *path, hr_error *err);
bool hr_gguf_read_alone(hr_source *source, const char *path, hr_error *err); /* even a shard */

#endif
