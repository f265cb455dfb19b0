/* Reads values out of a GGUF header that gguf.c has checked. */
#include <stdlib.h>
#include <string.h>

#include "format/gguf.h"
#include "quant/half.h"

size_t hr_gguf_scalar_bytes(uint32_t kind) {
    static const uint8_t bytes[HR_GGUF_KINDS] = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};
    return kind < HR_GGUF_KINDS ? bytes[kind] : 0;
}

/* Gives the key's value as an array of one item, or of none if there is no such key. */
static hr_meta_array find(const hr_metadata *metadata, const char *key) {
    size_t length = strlen(key);
    for (size_t i = 0; i < metadata->count; i++) {
        const uint8_t *pair = metadata->bytes + metadata->pairs[i];
        if (hr_load_le(pair, 8) != length || memcmp(pair + 8, key, length) != 0) continue;
        const uint8_t *kind = pair + 8 + length;
        return (hr_meta_array){(uint32_t)hr_load_le(kind, 4), 1, kind + 4};
    }
    return (hr_meta_array){0};
}

bool hr_meta_next_int(hr_meta_array *array, int64_t *out) {
    uint32_t kind = array->item_type;
    size_t bytes = hr_gguf_scalar_bytes(kind);
    if (!array->count || !bytes || kind == HR_GGUF_F32 || kind == HR_GGUF_F64) return false;
    uint64_t bits = hr_load_le(array->next, bytes), sign = (uint64_t)1 << (8 * bytes - 1);
    bool is_signed = kind == HR_GGUF_I8 || kind == HR_GGUF_I16 || kind == HR_GGUF_I32;
    *out = (int64_t)(is_signed ? (bits ^ sign) - sign : bits);
    array->next += bytes;
    array->count--;
    return true;
}

bool hr_meta_next_string(hr_meta_array *array, hr_span *out) {
    if (!array->count || array->item_type != HR_GGUF_STRING) return false;
    *out = (hr_span){(const char *)array->next + 8, hr_load_le(array->next, 8)};
    array->next += 8 + out->length;
    array->count--;
    return true;
}

bool hr_metadata_int(const hr_metadata *metadata, const char *key, int64_t *out) {
    hr_meta_array value = find(metadata, key);
    return hr_meta_next_int(&value, out);
}

bool hr_metadata_has(const hr_metadata *metadata, const char *key) {
    return find(metadata, key).count;
}

void hr_metadata_free(hr_metadata *metadata) {
    free(metadata->bytes);
    free(metadata->pairs);
}

bool hr_meta_int(const hr_source *source, const char *key, int64_t *out) {
    return hr_metadata_int(&source->metadata, key, out);
}

bool hr_meta_float(const hr_source *source, const char *key, double *out) {
    hr_meta_array value = find(&source->metadata, key);
    int64_t whole;
    if (value.item_type == HR_GGUF_F32) {
        *out = hr_float_from_bits((uint32_t)hr_load_le(value.next, 4));
    } else if (value.item_type == HR_GGUF_F64) {
        uint64_t bits = hr_load_le(value.next, 8);
        memcpy(out, &bits, sizeof *out);
    } else {
        if (!hr_meta_next_int(&value, &whole)) return false;
        *out = (double)whole;
    }
    return true;
}

bool hr_meta_string(const hr_source *source, const char *key, hr_span *out) {
    hr_meta_array value = find(&source->metadata, key);
    return hr_meta_next_string(&value, out);
}

bool hr_meta_items(const hr_source *source, const char *key, hr_meta_array *out) {
    hr_meta_array value = find(&source->metadata, key);
    if (value.item_type != HR_GGUF_ARRAY) return false;
    *out = (hr_meta_array){(uint32_t)hr_load_le(value.next, 4), hr_load_le(value.next + 4, 8),
                           value.next + 12};
    return true;
}
