/* Private to this room: what a source holds. The readers fill it, and the catalogue looks in it. */
#ifndef HR_FORMAT_CONTENTS_H
#define HR_FORMAT_CONTENTS_H

#include "format/file.h"
#include "format/source.h"
#include "quant/types.h"

enum {
    HR_MAX_FILES = 4096,
    HR_MAX_TENSORS = 1 << 20,
    HR_MAX_KEYS = 1 << 16,
};

#define HR_GGUF_TABLE "per_layer_token_embd.weight"

/* Element types of safetensors that are no weight type by themselves. They continue hr_type. */
enum { HR_RAW_U8 = HR_TYPE_COUNT, HR_RAW_U32, HR_RAW_OTHER };

/* A tensor as its file lists it. It lies inside the file and overlaps no other. */
typedef struct hr_raw_tensor {
    char *name;
    const char *type_name;
    uint64_t offset, bytes;
    hr_shape shape;
    uint16_t type; /* hr_type or HR_RAW_* */
    uint16_t file;
} hr_raw_tensor;

typedef struct hr_weight_file {
    char *path;
    uint64_t bytes;
} hr_weight_file;

/* A GGUF header up to its last key. Every value has been checked to lie inside `bytes`. */
typedef struct hr_metadata {
    uint8_t *bytes;
    uint32_t *pairs; /* where each key begins */
    size_t count;
} hr_metadata;

struct hr_source {
    char *path;
    hr_format format;
    bool metadata_only;
    hr_metadata metadata; /* of a GGUF */
    json_t *config;       /* of a folder: an object */
    hr_weight_file *files;
    size_t file_count, file_capacity;
    struct hr_pack *pack;   /* or NULL */
    hr_error lacking;       /* set if a file ends before experts that only a pack can then hold */
    hr_raw_tensor *tensors; /* sorted by name once the source is open */
    size_t tensor_count, tensor_capacity;
    hr_raw_tensor table; /* from hr_source_add_table; else without a name */
    hr_norms norms;
};

/* A reader adds a file's tensors, with offsets that count from `data_at`, and then the file. */
bool hr_contents_add_tensor(hr_source *source, const hr_input *input, hr_span name,
                            hr_raw_tensor tensor, hr_error *err);
bool hr_contents_add_file(hr_source *source, const hr_input *input, uint64_t data_at,
                          hr_error *err);
bool hr_contents_sort(hr_source *source, hr_error *err);

const hr_raw_tensor *hr_contents_find(const hr_source *source, const char *name);

/* Reads a small tensor whole. */
bool hr_contents_read(const hr_source *source, const hr_raw_tensor *tensor, void *out,
                      hr_error *err);

/* False if the count passes 2^56, so that what remains can be turned into bits. */
bool hr_shape_count(const hr_shape *shape, uint64_t *count);

#endif
