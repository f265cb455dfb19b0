/* Makes the header of a GGUF file. The caller writes the tensors' bytes after it, in the order in
 * which they were added, and pads each with hr_output_pad(output, HR_GGUF_ALIGNMENT, err).
 *
 * Start from a zeroed writer. The first failure is kept, and hr_gguf_write_header reports it. */
#ifndef HR_FORMAT_GGUF_WRITER_H
#define HR_FORMAT_GGUF_WRITER_H

#include "format/source.h"
#include "io/output.h"
#include "quant/types.h"

enum { HR_GGUF_ALIGNMENT = 32 };

typedef struct hr_gguf_part {
    uint8_t *bytes;
    size_t length, capacity;
} hr_gguf_part;

typedef struct hr_gguf_writer {
    hr_gguf_part *pairs; /* each a key, a kind and a value */
    size_t pair_count, pair_capacity;
    hr_gguf_part tensors;
    uint64_t tensor_count, data_bytes;
    hr_error error;
} hr_gguf_writer;

void hr_gguf_writer_free(hr_gguf_writer *writer);

/* Each sets a key, in place of any value that it had. */
void hr_gguf_put_u32(hr_gguf_writer *writer, const char *key, uint32_t value);
void hr_gguf_put_f32(hr_gguf_writer *writer, const char *key, float value);
void hr_gguf_put_bool(hr_gguf_writer *writer, const char *key, bool value);
void hr_gguf_put_text(hr_gguf_writer *writer, const char *key, const char *text, size_t length);

/* Begins an array. Exactly `count` items of that kind must follow before any other key. */
void hr_gguf_put_array(hr_gguf_writer *writer, const char *key, hr_gguf_kind kind, size_t count);
void hr_gguf_add_int(hr_gguf_writer *writer, hr_gguf_kind kind, int64_t value); /* or a boolean */
void hr_gguf_add_f32(hr_gguf_writer *writer, float value);
void hr_gguf_add_text(hr_gguf_writer *writer, const char *text, size_t length);

void hr_gguf_remove(hr_gguf_writer *writer, const char *key);

/* Copies a GGUF's keys, but for those that tell how its own files are laid out. */
void hr_gguf_copy_keys(hr_gguf_writer *writer, const hr_source *source);

/* The shape's last index is the fastest, and a multiple of the type's block. */
void hr_gguf_add_tensor(hr_gguf_writer *writer, const char *name, hr_type type,
                        const hr_shape *shape);
void hr_gguf_clear_tensors(hr_gguf_writer *writer);

/* Of the whole file, every tensor padded. */
uint64_t hr_gguf_file_bytes(const hr_gguf_writer *writer);

/* Reserves room for the whole file, and writes what comes before the first tensor. */
bool hr_gguf_write_header(const hr_gguf_writer *writer, hr_output *output, hr_error *err);

#endif
