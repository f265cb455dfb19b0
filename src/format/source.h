/* A model as it lies on disk: a GGUF file with its shards, or a Hugging Face or MLX folder.
 * The source knows files, metadata and raw tensors, and nothing of architectures. */
#ifndef HR_FORMAT_SOURCE_H
#define HR_FORMAT_SOURCE_H

#include <jansson.h>

#include "io/output.h"

typedef struct hr_source hr_source;
typedef enum hr_format { HR_FORMAT_GGUF, HR_FORMAT_HF, HR_FORMAT_MLX } hr_format;

enum { HR_MAX_NAME = 255, HR_MAX_RANK = 6 }; /* of a tensor */

typedef struct hr_shape {
    uint32_t rank, size[HR_MAX_RANK]; /* the last index is the fastest, in GGUF files too */
} hr_shape;

// clang-format off
typedef enum hr_gguf_kind {
    HR_GGUF_U8, HR_GGUF_I8, HR_GGUF_U16, HR_GGUF_I16, HR_GGUF_U32, HR_GGUF_I32, HR_GGUF_F32,
    HR_GGUF_BOOL, HR_GGUF_STRING, HR_GGUF_ARRAY, HR_GGUF_U64, HR_GGUF_I64, HR_GGUF_F64,
    HR_GGUF_KINDS
} hr_gguf_kind;
// clang-format on

/* Reads and checks every header. Keeps no file open. */
hr_source *hr_source_open(const char *path, hr_error *err);

/* The same, with this pack of experts in place of any that lies beside the model; "off" for none.
 */
hr_source *hr_source_open_packed(const char *path, const char *pack, hr_error *err);

/* For the tokenizer alone: reads metadata, and neither needs nor checks any weights. */
hr_source *hr_source_open_metadata(const char *path, hr_error *err);
void hr_source_close(hr_source *source);

/* What a user may add before the catalogue is made: a GGUF file, which may be one shard of any set,
 * whose n-gram table takes the place of the model's; and whether the norms have had 1 added. */
typedef enum hr_norms { HR_NORMS_AUTO, HR_NORMS_RAW, HR_NORMS_SHIFTED } hr_norms;
bool hr_source_add_table(hr_source *source, const char *path, hr_error *err);
void hr_source_set_norms(hr_source *source, hr_norms norms);

hr_format hr_source_format(const hr_source *source);
const char *hr_source_path(const hr_source *source); /* as the user gave it */

/* The files that hold weights. A pack is the last. */
uint32_t hr_source_file_count(const hr_source *source);
const char *hr_source_file(const hr_source *source, uint32_t file, uint64_t *bytes);
const char *hr_source_pack(const hr_source *source); /* its path, or NULL */

/* An output that will replace none of the source's files. */
hr_output *hr_source_output(const hr_source *source, const char *path, bool replace, hr_error *err);

/* Offers the files beside the source's first that `filter` passes, in the order of their names,
 * until one is taken. False if none is. Shards often have a folder to themselves, so for a split
 * model those of the folder above follow. */
struct dirent;
bool hr_look_beside(const hr_source *source, int (*filter)(const struct dirent *entry),
                    bool (*take)(void *user, const char *path), void *user);

/* A file in the model's folder, less any byte order mark. If there is no such file, or the model
 * is a GGUF, these succeed and give NULL. Release the results with free and json_decref. */
bool hr_source_text(const hr_source *source, const char *name, char **text, size_t *length,
                    hr_error *err);
bool hr_source_json(const hr_source *source, const char *name, json_t **json, hr_error *err);

/* GGUF metadata. Each getter returns false, and leaves its output alone, if the key is absent or
 * holds another kind of value. A folder has no keys. Results live as long as the source. */
typedef struct hr_span {
    const char *bytes; /* not terminated */
    size_t length;
} hr_span;

typedef struct hr_meta_array {
    uint32_t item_type;
    size_t count; /* items not yet read; the file really holds them all */
    const uint8_t *next;
} hr_meta_array;

bool hr_meta_int(const hr_source *source, const char *key, int64_t *out);  /* or a boolean */
bool hr_meta_float(const hr_source *source, const char *key, double *out); /* or an integer */
bool hr_meta_string(const hr_source *source, const char *key, hr_span *out);
bool hr_meta_items(const hr_source *source, const char *key, hr_meta_array *out);

/* These take an array's next item. False at its end, or if its items are of another kind. */
bool hr_meta_next_int(hr_meta_array *array, int64_t *out);
bool hr_meta_next_string(hr_meta_array *array, hr_span *out);

#endif
