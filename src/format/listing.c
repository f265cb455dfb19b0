#include "format/listing.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "format/contents.h"
#include "format/convert.h"

#define WEIGHT ".weight"

typedef struct lister {
    hr_listing *listing;
    const hr_source *source;
    const hr_geometry *geometry;
    hr_settings settings;
    hr_error *err;
} lister;

/* ---- What a tensor is ---------------------------------------------------------------------- */

static bool is_precise(const hr_listed *t) {
    static const char *const marks[] = {"norm", "conv1d", "ffn_gate_inp", "_inject", "indexer."};
    for (size_t i = 0; i < HR_COUNT(marks); i++)
        if (strstr(t->stem, marks[i])) return true;
    return t->rows == 1 || !hr_ends_with(t->name, WEIGHT);
}

static hr_kind kind_of(const hr_geometry *g, const hr_listed *t) {
    bool routed = g->experts && t->shape.rank && t->shape.size[0] == g->experts;
    if (routed && strstr(t->stem, "_exps"))
        return t->shape.rank == 3 ? HR_KIND_EXPERTS : HR_KIND_ROUTER;
    if (routed && strcmp(t->stem, "ffn_gate_inp") == 0) return HR_KIND_ROUTER;
    if (is_precise(t)) return HR_KIND_PRECISE;
    if (strcmp(t->stem, g->tied_head ? "token_embd" : "output") == 0) return HR_KIND_HEAD;
    return strstr(t->stem, "token_embd") ? HR_KIND_EMBEDDING : HR_KIND_MATRIX;
}

void hr_describe_tensor(const hr_geometry *g, const char *name, hr_shape shape, hr_listed *t) {
    *t = (hr_listed){.layer = HR_NO_LAYER, .items = 1, .shape = shape};
    snprintf(t->name, sizeof t->name, "%s", name);
    if (strncmp(name, "blk.", strlen("blk.")) == 0) {
        char *end;
        unsigned long layer = strtoul(name + strlen("blk."), &end, 10);
        if (*end == '.' && layer < HR_MAX_LAYERS) {
            t->layer = (int)layer;
            name = end + 1;
        }
    }
    size_t length = strlen(name) - (hr_ends_with(name, WEIGHT) ? strlen(WEIGHT) : 0);
    snprintf(t->stem, sizeof t->stem, "%.*s", (int)length, name);

    uint64_t values;
    hr_shape_count(&shape, &values);
    t->cols = shape.rank ? shape.size[shape.rank - 1] : 1;
    t->rows = values && values / t->cols <= UINT32_MAX ? (uint32_t)(values / t->cols) : 0;
    t->kind = kind_of(g, t);
    if (t->kind == HR_KIND_EXPERTS) t->items = g->experts;
    t->rows /= t->items;
    if (t->kind == HR_KIND_ROUTER && shape.rank == 1) {
        t->rows = t->cols;
        t->cols = 1;
    }
}

static bool add(lister *l, const hr_listed *t) {
    hr_listing *listing = l->listing;
    if (!t->rows || t->cols % hr_types[t->first.layout.type].block ||
        (t->kind == HR_KIND_ROUTER && t->rows != l->geometry->experts))
        return hr_fail(l->err, HR_ERROR_FORMAT,
                       "%s: tensor %s has an impossible shape" HR_FETCH_AGAIN, l->source->path,
                       t->name);
    if (!hr_grow(&listing->tensors, &listing->capacity, listing->count + 1, sizeof *t, l->err))
        return false;
    listing->tensors[listing->count++] = *t;
    listing->layers = HR_MAX(listing->layers, (uint32_t)(t->layer + 1));
    return true;
}

/* ---- A GGUF -------------------------------------------------------------------------------- */

static int by_place(const void *left, const void *right) {
    const hr_place *a = ((const hr_listed *)left)->first.place;
    const hr_place *b = ((const hr_listed *)right)->first.place;
    if (a->file != b->file) return a->file < b->file ? -1 : 1;
    return (a->offset > b->offset) - (a->offset < b->offset);
}

/* Every tensor is kept, known or not, in the order of the files. */
static bool list_gguf(lister *l) {
    for (size_t i = 0; i < l->source->tensor_count; i++) {
        const hr_raw_tensor *raw = &l->source->tensors[i];
        hr_listed t;
        hr_describe_tensor(l->geometry, raw->name, raw->shape, &t);
        t.first = (hr_tensor){.layout = {raw->type, HR_F32, t.rows, t.cols},
                              .place = {{raw->file, raw->offset}}};
        if (!add(l, &t)) return false;
    }
    qsort(l->listing->tensors, l->listing->count, sizeof(hr_listed), by_place);
    return true;
}

/* ---- A folder ------------------------------------------------------------------------------ */

static bool is_fused(hr_role role) {
    return role == HR_ROLE_FIRST_HALF || role == HR_ROLE_SECOND_HALF;
}

/* The row that gives a name's spelling in the files that we write. */
static const hr_naming *gguf_naming(const hr_family *family, const char *name) {
    for (const hr_naming *row = hr_namings; row->name; row++)
        if (row->gguf && !(row->needs & ~family->traits) && !is_fused(row->role) &&
            strcmp(row->name, name) == 0)
            return row;
    return NULL;
}

/* A packed row's length does not tell its bits; config.json does, by the module's path. */
static uint32_t mlx_bits(const hr_source *source, const hr_raw_tensor *raw) {
    const json_t *usual = json_object_get(source->config, "quantization");
    size_t length = strlen(raw->name) - (hr_ends_with(raw->name, WEIGHT) ? strlen(WEIGHT) : 0);
    const json_t *bits = json_object_get(json_object_getn(usual, raw->name, length), "bits");
    json_int_t count = json_integer_value(bits ? bits : json_object_get(usual, "bits"));
    return count >= 2 && count <= 8 ? (uint32_t)count : 4;
}

/* Of one of two matrices that a folder may store as one. */
static uint32_t rows_of_part(const hr_geometry *g, const hr_naming *naming) {
    bool top = naming->role == HR_ROLE_TOP;
    if (strstr(naming->name, "indexer")) return (top ? g->index.heads : 1) * g->index.head_size;
    return top ? g->stream_rank : g->streams;
}

static hr_shape folder_shape(const lister *l, const hr_raw_tensor *raw, const hr_naming *naming) {
    hr_role role = naming->role;
    uint64_t values;
    hr_shape_count(&raw->shape, &values);
    uint32_t last = 1;
    for (size_t i = 0; i < raw->shape.rank; i++)
        if (raw->shape.size[i] > 1) last = raw->shape.size[i];
    uint32_t rows = (uint32_t)(values / last), experts = l->geometry->experts;
    uint32_t cols = raw->type == HR_RAW_U32 ? last * 32 / mlx_bits(l->source, raw) : last;
    if (role == HR_ROLE_ONE_EXPERT) return (hr_shape){3, {experts, rows, cols}};
    if (role == HR_ROLE_STACK || is_fused(role))
        return (hr_shape){3, {experts, rows / experts / (is_fused(role) ? 2 : 1), cols}};
    if (role == HR_ROLE_TOP || role == HR_ROLE_BOTTOM) rows = rows_of_part(l->geometry, naming);
    return rows > 1 ? (hr_shape){2, {rows, cols}} : (hr_shape){1, {cols}};
}

static bool list_if_stored(lister *l, int layer, const hr_naming *naming) {
    const hr_catalogue *catalogue = l->listing->catalogue;
    const hr_naming *found;
    const hr_raw_tensor *raw = hr_catalogue_stored(catalogue, layer, naming->name, &found);
    bool of_head =
        strncmp(naming->name, "nextn.", strlen("nextn.")) == 0; /* whose "norm" is another */
    if (!raw || (of_head && layer != (int)l->geometry->layers)) return true;
    char name[HR_MAX_NAME + 1];
    bool bare = naming->role == HR_ROLE_LOG_DECAY || hr_ends_with(naming->gguf, ".bias") ||
                hr_ends_with(naming->gguf, ".scale");
    int at = layer == HR_NO_LAYER ? 0 : snprintf(name, sizeof name, "blk.%d.", layer);
    snprintf(name + at, sizeof name - (size_t)at, "%s%s", naming->gguf, bare ? "" : WEIGHT);

    hr_listed t;
    hr_describe_tensor(l->geometry, name, folder_shape(l, raw, found), &t);
    hr_set_orders(l->settings.family, l->geometry, &t);
    t.catalogue_name = naming->name;
    return (t.kind == HR_KIND_EXPERTS ? hr_catalogue_expert(catalogue, layer, naming->name, 0,
                                                            t.rows, t.cols, &t.first, l->err)
                                      : hr_catalogue_tensor(catalogue, layer, naming->name, t.rows,
                                                            t.cols, &t.first, l->err)) &&
           add(l, &t);
}

static bool list_divisors(lister *l) {
    hr_listed t;
    hr_describe_tensor(l->geometry, "rope_freqs" WEIGHT,
                       (hr_shape){1, {l->geometry->attention.rope_size / 2}}, &t);
    t.first.layout = (hr_layout){HR_F32, HR_F32, t.rows, t.cols};
    t.computed = true;
    return add(l, &t);
}

/* A table that the user named stays in its own file. */
static bool list_table(lister *l) {
    const hr_sharded_table *table = hr_catalogue_ngrams(l->listing->catalogue);
    if (!table->count || l->source->table.name) return true;
    hr_listed t;
    hr_describe_tensor(l->geometry, HR_GGUF_TABLE,
                       (hr_shape){2, {table->rows, l->geometry->ngram.row_size}}, &t);
    t.first = table->shards->tensor;
    t.table = table;
    return add(l, &t);
}

/* The layer after the trunk's last is the draft head's. With streams, that has a file of its own.
 */
static bool list_folder(lister *l, hr_gguf_writer *keys) {
    if (!hr_settings_open(&l->settings, l->source, l->err)) return false;
    int last = (int)l->geometry->layers - (l->geometry->streams ? 1 : 0);
    for (int layer = HR_NO_LAYER; layer <= last; layer++)
        for (const hr_naming *row = hr_namings; row->name; row++)
            if (row == gguf_naming(l->settings.family, row->name) && !list_if_stored(l, layer, row))
                return false;
    hr_convert_settings(&l->settings, l->listing, keys);
    return !l->settings.failed && (l->listing->rope_divisors[0] == 0 || list_divisors(l)) &&
           list_table(l);
}

/* ---- Either -------------------------------------------------------------------------------- */

bool hr_listing_make(hr_listing *listing, const hr_source *source, const hr_catalogue *catalogue,
                     hr_gguf_writer *keys, hr_error *err) {
    const hr_geometry *geometry = hr_catalogue_geometry(catalogue);
    *listing = (hr_listing){.catalogue = catalogue, .layers = geometry->layers};
    lister l = {.listing = listing, .source = source, .geometry = geometry, .err = err};
    if (source->format != HR_FORMAT_GGUF) return list_folder(&l, keys);
    hr_gguf_copy_keys(keys, source);
    return list_gguf(&l);
}

void hr_listing_free(hr_listing *listing) {
    free(listing->tensors);
}

bool hr_listing_item(const hr_listing *listing, const hr_listed *tensor, uint32_t item,
                     hr_tensor *out, hr_error *err) {
    if (item && tensor->catalogue_name)
        return hr_catalogue_expert(listing->catalogue, tensor->layer, tensor->catalogue_name, item,
                                   tensor->rows, tensor->cols, out, err);
    *out = tensor->first;
    out->place[HR_CODES].offset += item * hr_plane_bytes(&out->layout, HR_CODES);
    return true;
}
