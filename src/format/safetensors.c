#include "format/safetensors.h"

#include <stdlib.h>
#include <string.h>

#include "format/json.h"

enum { LENGTH_BYTES = 8 };

/* A vision tower or a table of indices may lie beside the weights, in a type that is never used. */
static const struct dtype {
    const char *name;
    uint16_t bits, type;
} dtypes[] = {
    {"BF16", 16, HR_BF16},     {"F16", 16, HR_F16},          {"F32", 32, HR_F32},
    {"F8_E4M3", 8, HR_FP8},    {"U32", 32, HR_RAW_U32},      {"U8", 8, HR_RAW_U8},
    {"F64", 64, HR_RAW_OTHER}, {"F8_E5M2", 8, HR_RAW_OTHER}, {"F8_E8M0", 8, HR_RAW_OTHER},
    {"I8", 8, HR_RAW_OTHER},   {"I16", 16, HR_RAW_OTHER},    {"I32", 32, HR_RAW_OTHER},
    {"I64", 64, HR_RAW_OTHER}, {"U16", 16, HR_RAW_OTHER},    {"U64", 64, HR_RAW_OTHER},
    {"BOOL", 8, HR_RAW_OTHER},
};

typedef struct reader {
    hr_source *source;
    hr_input input;
    hr_error *err;
} reader;

static const struct dtype *find_dtype(const char *name) {
    for (size_t i = 0; i < HR_COUNT(dtypes); i++)
        if (strcmp(dtypes[i].name, name) == 0) return &dtypes[i];
    return NULL;
}

static bool get_item(const json_t *array, size_t i, uint64_t most, uint64_t *out) {
    const json_t *item = json_array_get(array, i);
    *out = (uint64_t)json_integer_value(item);
    return json_is_integer(item) && *out <= most;
}

static bool get_shape(const json_t *array, hr_shape *shape) {
    if (!json_is_array(array) || json_array_size(array) > HR_MAX_RANK) return false;
    shape->rank = (uint32_t)json_array_size(array);
    for (size_t i = 0; i < shape->rank; i++) {
        uint64_t size;
        if (!get_item(array, i, UINT32_MAX, &size)) return false;
        shape->size[i] = (uint32_t)size;
    }
    return true;
}

static bool get_extent(const json_t *entry, unsigned bits, hr_raw_tensor *tensor) {
    const json_t *offsets = json_object_get(entry, "data_offsets");
    uint64_t end, count;
    if (!get_shape(json_object_get(entry, "shape"), &tensor->shape) ||
        !hr_shape_count(&tensor->shape, &count) ||
        !get_item(offsets, 0, INT64_MAX, &tensor->offset) || !get_item(offsets, 1, INT64_MAX, &end))
        return false;
    tensor->bytes = count * bits / 8;
    return tensor->offset + tensor->bytes == end;
}

static bool add_tensor(reader *r, const char *name, const json_t *entry) {
    const char *type_name = json_string_value(json_object_get(entry, "dtype"));
    const struct dtype *dtype = type_name ? find_dtype(type_name) : NULL;
    if (type_name && !dtype)
        return hr_fail(r->err, HR_ERROR_UNSUPPORTED,
                       "%s: tensor %.255s has the unknown type %.40s" HR_OTHER_RELEASE,
                       r->input.path, name, type_name);
    hr_raw_tensor tensor = {0};
    if (!dtype || !get_extent(entry, dtype->bits, &tensor))
        return hr_fail(r->err, HR_ERROR_FORMAT,
                       "%s is corrupt: the type, shape and offsets of tensor %.255s do not "
                       "agree" HR_FETCH_AGAIN,
                       r->input.path, name);
    tensor.type = dtype->type;
    tensor.type_name = dtype->name;
    return hr_contents_add_tensor(r->source, &r->input, (hr_span){name, strlen(name)}, tensor,
                                  r->err);
}

static bool visit_entry(void *user, const char *name, hr_json_walk *walk) {
    reader *r = user;
    json_t *entry = hr_json_walk_value(walk);
    if (!entry) return false;
    bool ok = true;
    if (strcmp(name, "__metadata__") == 0) {
        const char *writer = json_string_value(json_object_get(entry, "format"));
        if (writer && strcmp(writer, "mlx") == 0) r->source->format = HR_FORMAT_MLX;
    } else {
        ok = add_tensor(r, name, entry);
    }
    json_decref(entry);
    return ok;
}

static bool read_header(reader *r) {
    uint8_t start[LENGTH_BYTES + 1];
    if (!hr_input_read(&r->input, 0, start, sizeof start, r->err)) return false;
    uint64_t length = hr_load_le(start, LENGTH_BYTES), data_at = LENGTH_BYTES + length;
    if (length > HR_MAX_HEADER || start[LENGTH_BYTES] != '{')
        return hr_fail(r->err, HR_ERROR_FORMAT,
                       "%s is corrupt: it has no safetensors header of at most %s" HR_FETCH_AGAIN,
                       r->input.path, hr_size(HR_MAX_HEADER).text);
    if (data_at > r->input.bytes) return hr_input_cut(&r->input, data_at, r->err);

    char *header = hr_alloc(length, 1, r->err);
    if (!header) return false;
    hr_json_walk walk = {header, header + length, r->input.path, r->err};
    bool ok = hr_input_read(&r->input, LENGTH_BYTES, header, length, r->err) &&
              hr_json_walk_object(&walk, visit_entry, r);
    /* Only padding may follow. Anything else means a wrong length, which shifts every tensor. */
    for (; ok && walk.at < walk.end; walk.at++)
        if (!strchr(" \t\r\n", *walk.at))
            ok = hr_fail(r->err, HR_ERROR_FORMAT,
                         "%s is corrupt: its header has the wrong length" HR_FETCH_AGAIN,
                         r->input.path);
    free(header);
    return ok && hr_contents_add_file(r->source, &r->input, data_at, r->err);
}

bool hr_safetensors_read(hr_source *source, const char *path, hr_error *err) {
    reader r = {.source = source, .err = err};
    if (!hr_input_open(&r.input, path, err)) return false;
    bool ok = read_header(&r);
    hr_input_close(&r.input);
    return ok;
}
