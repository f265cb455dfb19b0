#include "format/contents.h"

#include <stdlib.h>
#include <string.h>

bool hr_shape_count(const hr_shape *shape, uint64_t *count) {
    *count = 1;
    for (size_t i = 0; i < shape->rank; i++)
        if (__builtin_mul_overflow(*count, shape->size[i], count)) return false;
    return *count <= (uint64_t)1 << 56;
}

bool hr_contents_add_tensor(hr_source *source, const hr_input *input, hr_span name,
                            hr_raw_tensor tensor, hr_error *err) {
    if (name.length > HR_MAX_NAME || source->tensor_count == HR_MAX_TENSORS)
        return hr_fail(err, HR_ERROR_FORMAT,
                       "%s passes the limit of %d tensors, or of %d bytes a name" HR_FETCH_AGAIN,
                       input->path, HR_MAX_TENSORS, HR_MAX_NAME);
    if (!hr_grow(&source->tensors, &source->tensor_capacity, source->tensor_count + 1,
                 sizeof tensor, err))
        return false;
    tensor.name = hr_copy_text(name.bytes, name.length, err);
    if (!tensor.name) return false;
    tensor.file = (uint16_t)source->file_count;
    source->tensors[source->tensor_count++] = tensor;
    return true;
}

static int by_offset(const void *left, const void *right) {
    const hr_raw_tensor *a = left, *b = right;
    if (a->offset != b->offset) return a->offset < b->offset ? -1 : 1;
    return (a->bytes > b->bytes) - (a->bytes < b->bytes);
}

static int by_name(const void *left, const void *right) {
    return strcmp(((const hr_raw_tensor *)left)->name, ((const hr_raw_tensor *)right)->name);
}

/* A dense-only GGUF lists its experts, at offsets past its end. */
static bool is_left_to_pack(hr_source *source, hr_raw_tensor *tensor, const hr_input *input,
                            uint64_t data_at) {
    if (source->format != HR_FORMAT_GGUF || !hr_ends_with(tensor->name, "_exps.weight") ||
        data_at > input->bytes || tensor->offset < input->bytes - data_at ||
        tensor->offset > INT64_MAX)
        return false;
    tensor->offset += data_at;
    hr_input_cut(input, tensor->offset + tensor->bytes, &source->lacking);
    return true;
}

/* With overlaps ruled out, no model needs more memory than its files have bytes. */
static bool place_tensors(hr_source *source, hr_raw_tensor *tensors, size_t count,
                          const hr_input *input, uint64_t data_at, hr_error *err) {
    qsort(tensors, count, sizeof *tensors, by_offset);
    uint64_t end = data_at;
    for (hr_raw_tensor *tensor = tensors; tensor < tensors + count; tensor++) {
        if (is_left_to_pack(source, tensor, input, data_at)) continue;
        if (__builtin_add_overflow(tensor->offset, data_at, &tensor->offset) ||
            tensor->offset < end || __builtin_add_overflow(tensor->offset, tensor->bytes, &end))
            return hr_fail(err, HR_ERROR_FORMAT,
                           "%s is corrupt: tensor %s overlaps %s" HR_FETCH_AGAIN, input->path,
                           tensor->name, tensor > tensors ? tensor[-1].name : "the header");
    }
    return end <= input->bytes || hr_input_cut(input, end, err);
}

bool hr_contents_add_file(hr_source *source, const hr_input *input, uint64_t data_at,
                          hr_error *err) {
    if (source->file_count == HR_MAX_FILES)
        return hr_fail(err, HR_ERROR_UNSUPPORTED, "%s has more than %d shards; merge some of them",
                       source->path, HR_MAX_FILES);
    size_t first = source->tensor_count;
    while (first && source->tensors[first - 1].file == source->file_count)
        first--;
    size_t count = source->tensor_count - first;
    if (count && !place_tensors(source, source->tensors + first, count, input, data_at, err))
        return false;

    hr_weight_file file = {.bytes = input->bytes};
    if (!hr_grow(&source->files, &source->file_capacity, source->file_count + 1, sizeof file, err))
        return false;
    file.path = hr_copy_text(input->path, strlen(input->path), err);
    if (!file.path) return false;
    source->files[source->file_count++] = file;
    return true;
}

bool hr_contents_sort(hr_source *source, hr_error *err) {
    if (!source->tensor_count) return true;
    qsort(source->tensors, source->tensor_count, sizeof *source->tensors, by_name);
    for (size_t i = 1; i < source->tensor_count; i++) {
        const hr_raw_tensor *a = &source->tensors[i - 1], *b = a + 1;
        if (by_name(a, b) == 0)
            return hr_fail(err, HR_ERROR_FORMAT,
                           "tensor %s is listed twice, in %s and in %s; keep the files of one "
                           "model only, or download it again",
                           a->name, source->files[a->file].path, source->files[b->file].path);
    }
    return true;
}

static int name_against_tensor(const void *name, const void *tensor) {
    return strcmp(name, ((const hr_raw_tensor *)tensor)->name);
}

const hr_raw_tensor *hr_contents_find(const hr_source *source, const char *name) {
    if (!source->tensor_count) return NULL;
    return bsearch(name, source->tensors, source->tensor_count, sizeof *source->tensors,
                   name_against_tensor);
}

bool hr_contents_read(const hr_source *source, const hr_raw_tensor *tensor, void *out,
                      hr_error *err) {
    hr_input input;
    if (!hr_input_open(&input, source->files[tensor->file].path, err)) return false;
    bool ok = hr_input_read(&input, tensor->offset, out, tensor->bytes, err);
    hr_input_close(&input);
    return ok;
}
