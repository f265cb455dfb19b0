#include "format/ngram.h"

#include <stdio.h>
#include <string.h>

#include "format/planes.h"
#include "format/shape.h"

enum { MOST_PADDING = 1 << 12 }; /* rows past the last that the hash can give */

void hr_ngram_rows(const hr_ngram_shape *shape, const hr_token *sequence, uint32_t position,
                   uint32_t *ids) {
    uint64_t hash = (uint64_t)sequence[position] * shape->multipliers[0];
    uint32_t each = shape->heads / (shape->order - 1);
    bool cut = false;
    for (uint32_t back = 1, head = 0; back < shape->order; back++) {
        cut = cut || back > position || sequence[position - back] == shape->boundary;
        hash ^= (uint64_t)(cut ? shape->boundary : sequence[position - back]) *
                shape->multipliers[back];
        for (; head < back * each; head++)
            ids[head] = shape->offsets[head] + (uint32_t)(hash % shape->sizes[head]);
    }
}

typedef struct reader {
    hr_settings *s;
    const hr_geometry *g;
    hr_ngram_shape *shape;
    hr_sharded_table *table;
    const char *layers; /* in front of a layer's number */
} reader;

typedef struct name {
    char text[2 * HR_MAX_NAME];
} name;

static name in_module(const reader *r, const char *member) {
    name out;
    snprintf(out.text, sizeof out.text, "%s%u.ple.ple_embedding.%s", r->layers, r->shape->layer,
             member);
    return out;
}

/* ---- Settings ------------------------------------------------------------------------------ */

/* False if no layer has a table. config.json counts layers from 1. */
static bool read_layer(const reader *r) {
    const json_t *list = hr_setting_json(r->s, "ple_layer_ids");
    hr_meta_array items = {0};
    int64_t layer = json_integer_value(json_array_get(list, 0)) - 1;
    bool listed = list ? json_is_array(list) : hr_setting_items(r->s, "ple.layers", &items);
    size_t count = list ? json_array_size(list) : items.count;
    hr_meta_next_int(&items, &layer);
    const char *key = r->s->config ? "ple_layer_ids" : "ple.layers";
    if (!hr_setting_exists(r->s, key, key) || (listed && !count)) return false;
    if (count > 1)
        hr_settings_refuse(r->s, "n-gram tables in %zu layers (%s)", count, key);
    else if (layer < 0 || layer >= r->g->layers || r->g->mixer[layer] != HR_MIXER_DELTA)
        hr_settings_unsound(r->s, "%s does not list a layer with a delta net", key);
    r->shape->layer = (uint32_t)layer;
    return !r->s->failed;
}

static hr_token read_boundary(const reader *r) {
    const json_t *list = hr_setting_json(r->s, "eos_token_id");
    double id = -1;
    if (!json_is_array(list))
        id = hr_setting_number(r->s, "ple.eos_token_id", "eos_token_id", id);
    else if (json_is_integer(json_array_get(list, 0)))
        id = json_number_value(json_array_get(list, 0));
    if (id >= 0 && id < HR_MAX_VOCABULARY) return (hr_token)id;
    hr_settings_unsound(r->s, "eos_token_id, at which n-grams end, is missing or is no token");
    return 0;
}

static void read_sizes(const reader *r) {
    hr_settings *s = r->s;
    hr_ngram_shape *shape = r->shape;
    bool folder = s->config;
    shape->order =
        hr_setting_count(s, "ple.ngram_size", "ngram_size", folder ? 3 : HR_REQUIRED, HR_MAX_NGRAM);
    if (shape->order < 2) hr_settings_unsound(s, "ngram_size is less than 2");
    uint32_t orders = HR_MAX(shape->order, 2) - 1;
    shape->heads = orders * hr_setting_count(s, "ple.heads_per_ngram", "heads_per_ngram",
                                             folder ? 8 : HR_REQUIRED, HR_MAX_NGRAM_HEADS / orders);
    shape->conv = hr_setting_count(s, "ple.conv_kernel", "ple_conv_kernel_size",
                                   folder ? 4 : HR_REQUIRED, HR_MAX_CONV);
    uint32_t together = folder ? shape->heads : 1; /* config.json gives the size of all heads */
    uint32_t size =
        hr_setting_count(s, "embedding_length_per_layer_input", "ple_embed_dim",
                         folder ? r->g->width : HR_REQUIRED, together * HR_MAX_NGRAM_ROW);
    if (size % together)
        hr_settings_unsound(s, "ple_embed_dim is no multiple of %u heads", together);
    shape->row_size = size / together;
    shape->boundary = read_boundary(r);
}

/* ---- The hash's constants ------------------------------------------------------------------ */

typedef struct constants {
    uint64_t multipliers[HR_MAX_NGRAM], sizes[HR_MAX_NGRAM_HEADS], offsets[HR_MAX_NGRAM_HEADS];
} constants;

/* Output `index`, from 1, of Steele, Lea and Flood's SplitMix64. */
static uint64_t split_mix(uint64_t seed, uint64_t index) {
    uint64_t x = seed + index * 0x9e3779b97f4a7c15U;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9U;
    x = (x ^ x >> 27) * 0x94d049bb133111ebU;
    return x ^ x >> 31;
}

static uint64_t prime_from(uint64_t n) {
    n = HR_MAX(n, 2);
    for (uint64_t divisor = 2; divisor * divisor <= n; divisor++)
        if (n % divisor == 0) {
            n++;
            divisor = 1;
        }
    return n;
}

/* What transformers makes of config.json. Some exports store no constants, and rely on that. */
static void derive(const reader *r, constants *c) {
    uint64_t seed = hr_setting_number(r->s, NULL, "seed", 1) == 0
                        ? 0
                        : hr_setting_count(r->s, NULL, "seed", 1234, UINT32_MAX);
    for (uint32_t i = 0; i < r->shape->order; i++)
        c->multipliers[i] = 2 * (split_mix(seed, i + 2) % (INT64_MAX / r->g->vocabulary / 2)) + 1;
    uint64_t size = hr_setting_count(r->s, NULL, "ngram_vocab_size_base", 20000000, INT32_MAX);
    for (uint32_t head = 0; head < r->shape->heads; head++, size++) {
        c->sizes[head] = size = prime_from(size);
        c->offsets[head] = head ? c->offsets[head - 1] + c->sizes[head - 1] : 0;
    }
}

/* They need 45 bits, so they never pass through a float. */
static void read_integers(const reader *r, const char *key, const char *member, uint64_t *out,
                          size_t count) {
    hr_settings *s = r->s;
    if (!s->config) {
        hr_meta_array items;
        bool ok = hr_setting_items(s, key, &items) && items.count == count;
        for (size_t i = 0; ok && i < count; i++)
            ok = hr_meta_next_int(&items, (int64_t *)&out[i]);
        if (!ok) hr_settings_unsound(s, "%s is not a list of %zu integers", key, count);
        return;
    }
    const hr_raw_tensor *tensor = hr_contents_find(s->source, in_module(r, member).text);
    if (!tensor || s->failed) return;
    uint8_t bytes[HR_MAX_NGRAM_HEADS * sizeof *out] = {0};
    if (strcmp(tensor->type_name, "I64") != 0 || tensor->bytes != count * sizeof *out)
        hr_settings_unsound(s, "the n-gram settings imply that %s is %zu values of I64", member,
                            count);
    else
        s->failed = !hr_contents_read(s->source, tensor, bytes, s->err);
    for (size_t i = 0; i < count && !s->failed; i++)
        out[i] = hr_load_le(bytes + i * sizeof *out, sizeof *out);
}

/* Returns the number of rows that the hash can give. */
static uint32_t read_constants(const reader *r) {
    hr_ngram_shape *shape = r->shape;
    constants c = {0};
    if (r->s->config) derive(r, &c);
    read_integers(r, "ple.layer_multipliers", "layer_multipliers", c.multipliers, shape->order);
    read_integers(r, "ple.head_vocab_sizes", "ngram_heads_vocab_sizes", c.sizes, shape->heads);
    read_integers(r, "ple.head_offsets", "ngram_heads_offsets", c.offsets, shape->heads);
    memcpy(shape->multipliers, c.multipliers, sizeof c.multipliers);
    uint32_t rows = 0;
    for (uint32_t head = 0; head < shape->heads; head++) {
        if (!c.sizes[head] || c.sizes[head] > INT32_MAX ||
            c.offsets[head] > INT32_MAX - c.sizes[head])
            hr_settings_unsound(r->s, "n-gram head %u has no rows, or rows past 2^31", head);
        shape->sizes[head] = (uint32_t)c.sizes[head];
        shape->offsets[head] = (uint32_t)c.offsets[head];
        rows = HR_MAX(rows, shape->offsets[head] + shape->sizes[head]);
    }
    return rows;
}

/* ---- The table ----------------------------------------------------------------------------- */

/* An FP8 release scales the whole table by one number. */
static bool read_scale(const reader *r) {
    name wanted = in_module(r, "ngram_embedding.weight_scale");
    const hr_raw_tensor *tensor = hr_contents_find(r->s->source, wanted.text);
    uint8_t bytes[sizeof(float)];
    if (!tensor || !hr_type_is_wide_float(tensor->type) ||
        tensor->bytes != hr_types[tensor->type].bytes)
        return hr_fail(r->s->err, HR_ERROR_FORMAT,
                       "%s has a table in FP8, but no single float in %s" HR_FETCH_AGAIN,
                       r->s->source->path, wanted.text);
    if (!hr_contents_read(r->s->source, tensor, bytes, r->s->err)) return false;
    for (size_t i = 0; i < HR_COUNT(r->table->scales); i++)
        hr_decode_row(&(hr_matrix){{tensor->type, HR_F32, 1, 1}, {bytes}}, 0, &r->table->scales[i]);
    return true;
}

static bool add_shard(const reader *r, const hr_raw_tensor *stored, uint32_t needed) {
    hr_sharded_table *table = r->table;
    uint32_t rows = stored->shape.size[0], cols = r->shape->row_size;
    const char *path = r->s->source->files[stored->file].path;
    if (stored->shape.rank != 2 || !rows || rows > needed + MOST_PADDING - table->rows ||
        (stored->type != HR_RAW_U32 && stored->shape.size[1] != cols))
        return hr_fail(r->s->err, HR_ERROR_FORMAT,
                       "%s: tensor %s does not fit this model's n-gram table of %u rows of %u; get "
                       "the table that belongs to the model",
                       path, stored->name, needed, cols);
    if (!hr_grow(&table->shards, &table->capacity, table->count + 1, sizeof(hr_shard), r->s->err))
        return false;
    hr_shard *shard = &table->shards[table->count++];
    *shard = (hr_shard){
        {{HR_FP8, HR_F32, rows, cols}, {{stored->file, stored->offset}}, HR_FIX_NONE}, table->rows};
    table->rows += rows;
    if (stored->type == HR_FP8) return table->scales[0] != 0 || read_scale(r);
    return hr_gather_planes(r->s->source, stored, (hr_stack){1, rows, cols, 0}, &shard->tensor,
                            r->s->err);
}

static name shard_name(const reader *r, const char *stem, size_t number) {
    char member[64];
    snprintf(member, sizeof member, "ngram_embedding.%s%zu.weight", stem, number);
    return in_module(r, member);
}

static bool find_shards(const reader *r, uint32_t needed) {
    /* As released, as mlx-vlm saves them, and as mlx-lm does. */
    static const char *const stems[] = {"shard_", "shards.", ""};
    const hr_source *source = r->s->source;
    const char *stem = stems[0];
    for (size_t i = 0; i < HR_COUNT(stems); i++)
        for (size_t number = 0; number < 2; number++)
            if (hr_contents_find(source, shard_name(r, stems[i], number).text)) stem = stems[i];
    while (r->table->rows < needed) {
        name wanted = shard_name(r, stem, r->table->count);
        const hr_raw_tensor *stored = hr_contents_find(source, wanted.text);
        if (!stored)
            return hr_fail(r->s->err, HR_ERROR_FORMAT,
                           "%s lacks %s, a shard of the n-gram table; download the whole model, or "
                           "name a GGUF with the table in --table",
                           source->path, wanted.text);
        if (!add_shard(r, stored, needed)) return false;
    }
    return true;
}

static bool find_table(const reader *r, uint32_t needed) {
    const hr_source *source = r->s->source;
    const hr_raw_tensor *whole = source->table.name ? &source->table : NULL;
    if (!whole) whole = hr_contents_find(source, HR_GGUF_TABLE);
    if (!whole) whole = hr_contents_find(source, in_module(r, "ngram_embedding.weight").text);
    if (!whole && r->s->config) return find_shards(r, needed);
    if (!whole)
        return hr_fail(r->s->err, HR_ERROR_FORMAT,
                       "%s lacks the n-gram table, " HR_GGUF_TABLE
                       "; name the GGUF that holds it in --table",
                       source->path);
    return add_shard(r, whole, needed) &&
           (r->table->rows >= needed ||
            hr_fail(r->s->err, HR_ERROR_FORMAT,
                    "%s: the n-gram table %s has %u rows, and this model needs %u; get the table "
                    "that belongs to the model",
                    source->files[whole->file].path, whole->name, r->table->rows, needed));
}

bool hr_read_ngrams(hr_settings *settings, const char *layers, hr_geometry *geometry,
                    hr_sharded_table *table) {
    reader r = {settings, geometry, &geometry->ngram, table, layers};
    if (!read_layer(&r)) return !settings->failed;
    read_sizes(&r);
    uint32_t needed = settings->failed ? 0 : read_constants(&r);
    return !settings->failed && find_table(&r, needed);
}
