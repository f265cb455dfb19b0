/* Private to this room: the GGUF reader. */
#ifndef HR_FORMAT_GGUF_H
#define HR_FORMAT_GGUF_H

#include "format/contents.h"

// clang-format off
typedef enum hr_gguf_kind {
    HR_GGUF_U8, HR_GGUF_I8, HR_GGUF_U16, HR_GGUF_I16, HR_GGUF_U32, HR_GGUF_I32, HR_GGUF_F32,
    HR_GGUF_BOOL, HR_GGUF_STRING, HR_GGUF_ARRAY, HR_GGUF_U64, HR_GGUF_I64, HR_GGUF_F64,
    HR_GGUF_KINDS
} hr_gguf_kind;
// clang-format on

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
