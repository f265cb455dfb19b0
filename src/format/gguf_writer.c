#include "format/gguf_writer.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "format/file.h"
#include "format/gguf.h"
#include "quant/half.h"

enum { VERSION = 3, PREAMBLE_BYTES = 24 };

static bool is_sound(const hr_gguf_writer *writer) {
    return writer->error.status == HR_OK;
}

static void append(hr_gguf_writer *writer, hr_gguf_part *part, const void *bytes, size_t count) {
    if (!count || !is_sound(writer) ||
        !hr_grow(&part->bytes, &part->capacity, part->length + count, 1, &writer->error))
        return;
    memcpy(part->bytes + part->length, bytes, count);
    part->length += count;
}

static void append_int(hr_gguf_writer *writer, hr_gguf_part *part, uint64_t value, size_t count) {
    uint8_t bytes[sizeof value];
    hr_store_le(bytes, value, count);
    append(writer, part, bytes, count);
}

static void append_text(hr_gguf_writer *writer, hr_gguf_part *part, const char *text,
                        size_t length) {
    append_int(writer, part, length, 8);
    append(writer, part, text, length);
}

void hr_gguf_writer_free(hr_gguf_writer *writer) {
    for (size_t i = 0; i < writer->pair_count; i++)
        free(writer->pairs[i].bytes);
    free(writer->pairs);
    free(writer->tensors.bytes);
    *writer = (hr_gguf_writer){0};
}

/* ---- Keys ---------------------------------------------------------------------------------- */

static bool has_key(const uint8_t *pair, const char *key) {
    return hr_load_le(pair, 8) == strlen(key) && memcmp(pair + 8, key, strlen(key)) == 0;
}

void hr_gguf_remove(hr_gguf_writer *writer, const char *key) {
    if (!is_sound(writer)) return;
    size_t kept = 0;
    for (size_t i = 0; i < writer->pair_count; i++) {
        if (has_key(writer->pairs[i].bytes, key))
            free(writer->pairs[i].bytes);
        else
            writer->pairs[kept++] = writer->pairs[i];
    }
    writer->pair_count = kept;
}

/* NULL only after a failure, when nothing more is appended. */
static hr_gguf_part *last_pair(hr_gguf_writer *writer) {
    return is_sound(writer) ? &writer->pairs[writer->pair_count - 1] : NULL;
}

static void add_pair(hr_gguf_writer *writer) {
    if (is_sound(writer) && hr_grow(&writer->pairs, &writer->pair_capacity, writer->pair_count + 1,
                                    sizeof *writer->pairs, &writer->error))
        writer->pairs[writer->pair_count++] = (hr_gguf_part){0};
}

static void begin_pair(hr_gguf_writer *writer, const char *key, hr_gguf_kind kind) {
    hr_gguf_remove(writer, key);
    add_pair(writer);
    append_text(writer, last_pair(writer), key, strlen(key));
    hr_gguf_add_int(writer, HR_GGUF_U32, kind);
}

void hr_gguf_add_int(hr_gguf_writer *writer, hr_gguf_kind kind, int64_t value) {
    append_int(writer, last_pair(writer), (uint64_t)value, hr_gguf_scalar_bytes(kind));
}

void hr_gguf_add_f32(hr_gguf_writer *writer, float value) {
    hr_gguf_add_int(writer, HR_GGUF_U32, hr_float_bits(value));
}

void hr_gguf_add_text(hr_gguf_writer *writer, const char *text, size_t length) {
    append_text(writer, last_pair(writer), text, length);
}

void hr_gguf_put_u32(hr_gguf_writer *writer, const char *key, uint32_t value) {
    begin_pair(writer, key, HR_GGUF_U32);
    hr_gguf_add_int(writer, HR_GGUF_U32, value);
}

void hr_gguf_put_f32(hr_gguf_writer *writer, const char *key, float value) {
    begin_pair(writer, key, HR_GGUF_F32);
    hr_gguf_add_f32(writer, value);
}

void hr_gguf_put_bool(hr_gguf_writer *writer, const char *key, bool value) {
    begin_pair(writer, key, HR_GGUF_BOOL);
    hr_gguf_add_int(writer, HR_GGUF_BOOL, value);
}

void hr_gguf_put_text(hr_gguf_writer *writer, const char *key, const char *text, size_t length) {
    begin_pair(writer, key, HR_GGUF_STRING);
    hr_gguf_add_text(writer, text, length);
}

void hr_gguf_put_array(hr_gguf_writer *writer, const char *key, hr_gguf_kind kind, size_t count) {
    begin_pair(writer, key, HR_GGUF_ARRAY);
    hr_gguf_add_int(writer, HR_GGUF_U32, kind);
    hr_gguf_add_int(writer, HR_GGUF_U64, (int64_t)count);
}

/* The reader has checked that the pair lies inside the header. */
static size_t pair_length(const uint8_t *pair) {
    const uint8_t *at = pair + 8 + hr_load_le(pair, 8) + 4;
    uint32_t kind = (uint32_t)hr_load_le(at - 4, 4);
    uint64_t count = 1;
    if (kind == HR_GGUF_ARRAY) {
        kind = (uint32_t)hr_load_le(at, 4);
        count = hr_load_le(at + 4, 8);
        at += 12;
    }
    for (; kind == HR_GGUF_STRING && count; count--)
        at += 8 + hr_load_le(at, 8);
    return (size_t)(at - pair) + count * hr_gguf_scalar_bytes(kind);
}

void hr_gguf_copy_keys(hr_gguf_writer *writer, const hr_source *source) {
    static const char *const layout_keys[] = {"general.alignment", "split.no", "split.count",
                                              "split.tensors.count"};
    for (size_t i = 0; i < source->metadata.count; i++) {
        const uint8_t *pair = source->metadata.bytes + source->metadata.pairs[i];
        add_pair(writer);
        append(writer, last_pair(writer), pair, pair_length(pair));
    }
    for (size_t i = 0; i < HR_COUNT(layout_keys); i++)
        hr_gguf_remove(writer, layout_keys[i]);
}

/* ---- Tensors and the whole ----------------------------------------------------------------- */

void hr_gguf_add_tensor(hr_gguf_writer *writer, const char *name, hr_type type,
                        const hr_shape *shape) {
    const hr_type_info *info = &hr_types[type];
    assert(info->gguf_id >= 0);
    hr_gguf_part *part = &writer->tensors;
    uint64_t values = 1;
    append_text(writer, part, name, strlen(name));
    append_int(writer, part, shape->rank, 4);
    for (size_t i = shape->rank; i--; values *= shape->size[i])
        append_int(writer, part, shape->size[i], 8);
    append_int(writer, part, (uint64_t)info->gguf_id, 4);
    append_int(writer, part, writer->data_bytes, 8);
    writer->data_bytes += hr_round_up(values / info->block * info->bytes, HR_GGUF_ALIGNMENT);
    writer->tensor_count++;
}

void hr_gguf_clear_tensors(hr_gguf_writer *writer) {
    writer->tensors.length = 0;
    writer->tensor_count = writer->data_bytes = 0;
}

uint64_t hr_gguf_file_bytes(const hr_gguf_writer *writer) {
    size_t header = PREAMBLE_BYTES + writer->tensors.length;
    for (size_t i = 0; i < writer->pair_count; i++)
        header += writer->pairs[i].length;
    return hr_round_up(header, HR_GGUF_ALIGNMENT) + writer->data_bytes;
}

bool hr_gguf_write_header(const hr_gguf_writer *writer, hr_output *output, hr_error *err) {
    if (!is_sound(writer)) return hr_fail(err, writer->error.status, "%s", writer->error.message);
    uint8_t preamble[PREAMBLE_BYTES] = {'G', 'G', 'U', 'F', VERSION};
    hr_store_le(preamble + 8, writer->tensor_count, 8);
    hr_store_le(preamble + 16, writer->pair_count, 8);
    bool ok = hr_output_reserve(output, hr_gguf_file_bytes(writer), err) &&
              hr_output_write(output, preamble, sizeof preamble, err);
    for (size_t i = 0; ok && i < writer->pair_count; i++)
        ok = hr_output_write(output, writer->pairs[i].bytes, writer->pairs[i].length, err);
    return ok &&
           (!writer->tensor_count ||
            hr_output_write(output, writer->tensors.bytes, writer->tensors.length, err)) &&
           hr_output_pad(output, HR_GGUF_ALIGNMENT, err);
}
