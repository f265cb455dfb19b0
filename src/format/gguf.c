/* Reads and checks the headers of a GGUF file and its shards. */
#include "format/gguf.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { READ_STEP = 64 << 10, DEFAULT_ALIGNMENT = 32, MAX_GGUF_RANK = 4 };

/* A header does not state its length, so it is read in steps as the parser moves. */
typedef struct parser {
    hr_input input;
    hr_metadata metadata; /* its bytes are the file's first `held`, and move as they grow */
    size_t at, held, capacity, pair_capacity;
    hr_error *err;
} parser;

static bool corrupt(const parser *p, const char *what) {
    return hr_fail(p->err, HR_ERROR_FORMAT, "%s is corrupt near byte %zu: %s" HR_FETCH_AGAIN,
                   p->input.path, p->at, what);
}

/* Checks that `count` items of `size` bytes can follow, before anything is spent on them. */
static bool check_room(const parser *p, uint64_t count, size_t size) {
    if (count > (HR_MAX_HEADER - p->at) / size)
        return corrupt(p, "the header claims to be longer than the limit of 64M");
    uint64_t end = p->at + count * size;
    return end <= p->input.bytes || hr_input_cut(&p->input, end, p->err);
}

static bool skip(parser *p, uint64_t count, size_t size) {
    if (!check_room(p, count, size)) return false;
    p->at += count * size;
    if (p->at <= p->held) return true;
    size_t end = HR_MIN(hr_round_up(p->at, READ_STEP), p->input.bytes), start = p->held;
    if (!hr_grow(&p->metadata.bytes, &p->capacity, end, 1, p->err)) return false;
    p->held = end;
    return hr_input_read(&p->input, start, p->metadata.bytes + start, end - start, p->err);
}

static bool take(parser *p, size_t bytes, uint64_t *out) {
    if (!skip(p, 1, bytes)) return false;
    *out = hr_load_le(p->metadata.bytes + p->at - bytes, bytes);
    return true;
}

static bool skip_string(parser *p) {
    uint64_t length;
    return take(p, 8, &length) && skip(p, length, 1);
}

static bool skip_value(parser *p) {
    uint64_t kind, count = 1;
    if (!take(p, 4, &kind)) return false;
    if (kind == HR_GGUF_ARRAY && !(take(p, 4, &kind) && take(p, 8, &count))) return false;
    size_t size = hr_gguf_scalar_bytes((uint32_t)kind);
    if (size) return skip(p, count, size);
    if (kind != HR_GGUF_STRING) return corrupt(p, "a value of unknown kind, or a nested array");
    if (!check_room(p, count, 8)) return false;
    for (; count; count--)
        if (!skip_string(p)) return false;
    return true;
}

static bool read_pairs(parser *p) {
    hr_metadata *metadata = &p->metadata;
    uint64_t count;
    if (!take(p, 8, &count)) return false;
    if (count > HR_MAX_KEYS) return corrupt(p, "it claims more than 65536 keys");
    for (; metadata->count < count; metadata->count++) {
        if (!hr_grow(&metadata->pairs, &p->pair_capacity, metadata->count + 1,
                     sizeof *metadata->pairs, p->err))
            return false;
        metadata->pairs[metadata->count] = (uint32_t)p->at;
        if (!skip_string(p) || !skip_value(p)) return false;
    }
    return true;
}

/* Says what the user more likely has, for a file without the magic number. */
static const char *advice_for(const char *path, uint64_t magic) {
    if (hr_ends_with(path, ".safetensors") || hr_ends_with(path, ".json"))
        return "give the folder that holds it, with config.json and the tokenizer";
    if (!hr_ends_with(path, ".gguf") && (magic & 0xffff) == ('P' | 'K' << 8))
        return "it is a PyTorch checkpoint or an archive, so get the model as safetensors or GGUF";
    return "give a .gguf file or a model folder, or download it again";
}

static bool read_preamble(parser *p) {
    const char *path = p->input.path;
    uint64_t magic, version;
    if (!take(p, 4, &magic)) return false;
    if (memcmp(p->metadata.bytes, "GGUF", 4) != 0)
        return hr_fail(p->err, HR_ERROR_FORMAT, "%s is not a GGUF file; %s", path,
                       advice_for(path, magic));
    if (!take(p, 4, &version)) return false;
    if (version == 2 << 24 || version == 3 << 24)
        return hr_fail(p->err, HR_ERROR_UNSUPPORTED,
                       "%s is a big-endian GGUF file; get the little-endian one", path);
    if (version != 2 && version != 3)
        return hr_fail(p->err, HR_ERROR_UNSUPPORTED,
                       "%s has GGUF version %" PRIu64 ", not 2 or 3" HR_FETCH_AGAIN, path, version);
    return true;
}

static bool read_shape(parser *p, hr_shape *shape) {
    uint64_t rank, size;
    if (!take(p, 4, &rank)) return false;
    if (rank > MAX_GGUF_RANK) return corrupt(p, "a tensor has more than 4 dimensions");
    shape->rank = (uint32_t)rank;
    while (rank--) {
        if (!take(p, 8, &size)) return false;
        if (size > UINT32_MAX) return corrupt(p, "a tensor has an impossible shape");
        shape->size[rank] = (uint32_t)size;
    }
    return true;
}

static bool set_type(const parser *p, hr_span name, uint64_t id, hr_raw_tensor *tensor) {
    const hr_type_info *type = hr_types;
    while (type < hr_types + HR_TYPE_COUNT && type->gguf_id != (int64_t)id)
        type++;
    int shown = (int)HR_MIN(name.length, HR_MAX_NAME);
    if (type == hr_types + HR_TYPE_COUNT)
        return hr_fail(p->err, HR_ERROR_UNSUPPORTED,
                       "%s: tensor %.*s has the unknown type %" PRIu64
                       "; use another quantisation of this model, such as Q4_K_M",
                       p->input.path, shown, name.bytes, id);
    const hr_shape *shape = &tensor->shape;
    uint64_t count, row = shape->rank ? shape->size[shape->rank - 1] : 1;
    if (!hr_shape_count(shape, &count) || row % type->block)
        return hr_fail(p->err, HR_ERROR_FORMAT,
                       "%s is corrupt: tensor %.*s has a shape that %s cannot hold" HR_FETCH_AGAIN,
                       p->input.path, shown, name.bytes, type->name);
    tensor->type = (uint16_t)(type - hr_types);
    tensor->type_name = type->name;
    tensor->bytes = count / type->block * type->bytes;
    return true;
}

static bool read_tensor(parser *p, hr_source *source, uint64_t alignment) {
    hr_raw_tensor tensor = {0};
    uint64_t length, id;
    if (!take(p, 8, &length)) return false;
    size_t name_at = p->at;
    if (!skip(p, length, 1) || !read_shape(p, &tensor.shape) || !take(p, 4, &id) ||
        !take(p, 8, &tensor.offset))
        return false;
    if (tensor.offset % alignment) return corrupt(p, "a tensor's offset is not aligned");
    hr_span name = {(const char *)p->metadata.bytes + name_at, length};
    return set_type(p, name, id, &tensor) &&
           hr_contents_add_tensor(source, &p->input, name, tensor, p->err);
}

static bool read_tensors(parser *p, hr_source *source, uint64_t count) {
    int64_t alignment = DEFAULT_ALIGNMENT;
    hr_metadata_int(&p->metadata, "general.alignment", &alignment);
    if (alignment < 1 || alignment > INT32_MAX || alignment & (alignment - 1))
        return corrupt(p, "general.alignment is no power of two");
    if (count > HR_MAX_TENSORS) return corrupt(p, "it claims more than 1048576 tensors");
    for (; count; count--)
        if (!read_tensor(p, source, (uint64_t)alignment)) return false;
    return hr_contents_add_file(source, &p->input, hr_round_up(p->at, (size_t)alignment), p->err);
}

/* Checks that the file is shard `number` (from 0) of `count`, as its name says. */
static bool check_split(const parser *p, uint32_t number, uint32_t count) {
    int64_t stated_number = 0, stated_count = 1;
    hr_metadata_int(&p->metadata, "split.no", &stated_number);
    hr_metadata_int(&p->metadata, "split.count", &stated_count);
    stated_count = HR_MAX(stated_count, 1); /* merging shards leaves a 0 */
    if (stated_number == number && stated_count == count) return true;
    return hr_fail(p->err, HR_ERROR_FORMAT,
                   "%s is shard %" PRIu64 " of %" PRId64 ", but its name says otherwise; shards "
                   "must keep names like NAME-00001-of-00003.gguf",
                   p->input.path, (uint64_t)stated_number + 1, stated_count);
}

static bool read_shard(hr_source *source, const char *path, uint32_t number, uint32_t count,
                       hr_error *err) {
    parser p = {.err = err};
    if (!hr_input_open(&p.input, path, err)) return false;
    uint64_t tensors;
    bool ok = read_preamble(&p) && take(&p, 8, &tensors) && read_pairs(&p) &&
              (!count || check_split(&p, number, count)) &&
              (source->metadata_only || read_tensors(&p, source, tensors));
    hr_input_close(&p.input);
    if (number == 0)
        source->metadata = p.metadata;
    else
        hr_metadata_free(&p.metadata);
    return ok;
}

/* `path` is any shard's, and is changed into each one's in turn. */
static bool read_shards(hr_source *source, char *path, const hr_shard_name *name, hr_error *err) {
    for (uint32_t i = 0; i < (source->metadata_only ? 1 : name->count); i++) {
        char digits[16];
        snprintf(digits, sizeof digits, "%0*u", HR_SHARD_DIGITS, i + 1);
        memcpy(path + name->number_at, digits, HR_SHARD_DIGITS);
        if (hr_path_is_absent(path))
            return hr_fail(err, HR_ERROR_IO,
                           "shard %u of %u is missing: %s; download it into the same folder", i + 1,
                           name->count, path);
        if (!read_shard(source, path, i, name->count, err)) return false;
    }
    int64_t total;
    if (!source->metadata_only && hr_meta_int(source, "split.tensors.count", &total) &&
        total != (int64_t)source->tensor_count)
        return hr_fail(err, HR_ERROR_FORMAT,
                       "the shards of %s hold %zu tensors, not %" PRId64
                       "; download them all from the same release",
                       source->path, source->tensor_count, total);
    return true;
}

bool hr_gguf_read(hr_source *source, const char *path, hr_error *err) {
    source->format = HR_FORMAT_GGUF;
    hr_shard_name name;
    if (!hr_ends_with(path, ".gguf") || !hr_parse_shard_name(path, &name) || name.count < 2)
        return read_shard(source, path, 0, 1, err);
    char *sibling = hr_copy_text(path, strlen(path), err);
    bool ok = sibling && read_shards(source, sibling, &name, err);
    free(sibling);
    return ok;
}

bool hr_gguf_read_alone(hr_source *source, const char *path, hr_error *err) {
    return read_shard(source, path, 0, 0, err);
}
