/* A row has one slot, which its id decides, and is kept there as the file has it: the ids are
 * hashes already, and a row of 90 bytes would be 640 as floats. */
#include "store/rows.h"

#include <stdlib.h>
#include <string.h>

#include "base/pages.h"

enum { CACHE_BYTES = 4 << 20, FLIGHTS = 64 };
#define NO_ROW UINT32_MAX

/* A row on its way, with a read for each plane. */
typedef struct flight {
    uint32_t id, pending;
    bool early; /* it set out before the present call */
    const hr_read *failed;
    hr_read reads[HR_PLANES];
} flight;

struct hr_row_cache {
    const hr_sharded_table *table;
    hr_reader *reader;
    uint32_t *file_of; /* the reader's number for a file of the source, plus 1 */
    size_t slots, slot_bytes, span, bytes;
    uint8_t *memory; /* a span for each read, then the tags, then the slots */
    uint32_t *tags;  /* a slot's row, plus 1 */
    flight flights[FLIGHTS];
};

static size_t planes_of(const hr_shard *shard) {
    /* An FP8 table has one scale, which the catalogue has read. */
    hr_type type = shard->tensor.layout.type;
    return type == HR_FP8 ? 1 : hr_types[type].planes;
}

static bool add_shard(hr_row_cache *cache, const hr_source *source, const hr_shard *shard,
                      uint32_t *files, hr_error *err) {
    size_t row_bytes = 0;
    for (hr_plane p = 0; p < planes_of(shard); p++) {
        uint32_t file = shard->tensor.place[p].file;
        size_t bytes = hr_row_bytes(&shard->tensor.layout, p);
        row_bytes += bytes;
        cache->span = HR_MAX(cache->span, hr_read_span(HR_SECTOR - 1, bytes));
        if (cache->file_of[file]) continue;
        if (!hr_reader_add_file(cache->reader, hr_source_file(source, file, NULL), err))
            return false;
        cache->file_of[file] = ++*files;
    }
    cache->slot_bytes = HR_MAX(cache->slot_bytes, row_bytes);
    return true;
}

static bool set_up(hr_row_cache *cache, const hr_source *source, hr_error *err) {
    uint32_t files = 0;
    if (!(cache->file_of = hr_alloc(hr_source_file_count(source), sizeof(uint32_t), err)))
        return false;
    for (size_t i = 0; i < cache->table->count; i++)
        if (!add_shard(cache, source, &cache->table->shards[i], &files, err)) return false;
    size_t buffers = cache->span * FLIGHTS * HR_PLANES, each = cache->slot_bytes + sizeof(uint32_t);
    cache->slots = HR_MIN(CACHE_BYTES / each, cache->table->rows);
    cache->bytes = hr_round_up(buffers + cache->slots * each, HR_SECTOR);
    if (!(cache->memory = hr_pages_map(cache->bytes, err))) return false;
    cache->tags = (uint32_t *)(cache->memory + buffers);
    return true;
}

hr_row_cache *hr_row_cache_create(const hr_source *source, const hr_sharded_table *table,
                                  hr_reader_kind kind, bool buffered, hr_error *err) {
    hr_row_cache *cache = hr_alloc(1, sizeof *cache, err);
    if (!cache) return NULL;
    cache->table = table;
    if ((cache->reader = hr_reader_create(kind, buffered, err)) && set_up(cache, source, err))
        return cache;
    hr_row_cache_destroy(cache);
    return NULL;
}

void hr_row_cache_destroy(hr_row_cache *cache) {
    if (!cache) return;
    while (cache->reader && hr_reader_collect(cache->reader, true)) {
    }
    hr_reader_destroy(cache->reader);
    hr_pages_unmap(cache->memory, cache->bytes);
    free(cache->file_of);
    free(cache);
}

size_t hr_row_cache_bytes(const hr_row_cache *cache) {
    return cache ? cache->bytes : 0;
}

uint64_t hr_row_cache_disk_bytes(const hr_row_cache *cache) {
    return cache ? hr_reader_bytes(cache->reader) : 0;
}

static const hr_shard *shard_of(const hr_sharded_table *table, uint32_t id) {
    const hr_shard *low = table->shards;
    for (size_t count = table->count; count > 1; count -= count / 2)
        if (low[count / 2].first_row <= id) low += count / 2;
    return low;
}

static uint8_t *slot_of(const hr_row_cache *cache, uint32_t id) {
    return (uint8_t *)(cache->tags + cache->slots) + id % cache->slots * cache->slot_bytes;
}

static bool holds(const hr_row_cache *cache, uint32_t id) {
    return cache->tags[id % cache->slots] == id + 1;
}

/* False if the row is neither here nor on its way, and no flight is free. */
static bool summon(hr_row_cache *cache, uint32_t id) {
    if (holds(cache, id)) return true;
    flight *f = NULL;
    for (flight *other = cache->flights + FLIGHTS; other-- > cache->flights;) {
        if (other->pending && other->id == id) return true;
        if (!other->pending) f = other;
    }
    if (!f) return false;
    const hr_shard *shard = shard_of(cache->table, id);
    *f = (flight){.id = id, .pending = (uint32_t)planes_of(shard)};
    for (hr_plane p = 0; p < planes_of(shard); p++) {
        hr_place place = shard->tensor.place[p];
        size_t bytes = hr_row_bytes(&shard->tensor.layout, p);
        size_t buffer = (size_t)p * FLIGHTS + (size_t)(f - cache->flights);
        f->reads[p] = (hr_read){.file = cache->file_of[place.file] - 1,
                                .offset = place.offset + (id - shard->first_row) * bytes,
                                .bytes = bytes,
                                .buffer = cache->memory + buffer * cache->span,
                                .owner = f};
        hr_reader_submit(cache->reader, &f->reads[p]);
    }
    return true;
}

/* Takes in one read. Only a fresh failure of row `needed` counts: any other row is tried again in
 * its turn. */
static bool land(hr_row_cache *cache, const hr_read *read, uint32_t needed, hr_error *err) {
    if (!read) return true;
    flight *f = read->owner;
    if (read->error) f->failed = read;
    if (--f->pending) return true;
    if (f->failed)
        return f->early || f->id != needed || hr_reader_check(cache->reader, f->failed, err);
    uint8_t *slot = slot_of(cache, f->id);
    for (size_t p = 0; p < HR_PLANES && f->reads[p].bytes; slot += f->reads[p++].bytes)
        memcpy(slot, hr_read_data(&f->reads[p]), f->reads[p].bytes);
    cache->tags[f->id % cache->slots] = f->id + 1;
    return true;
}

void hr_row_cache_request(hr_row_cache *cache, const uint32_t *ids, size_t count) {
    for (size_t i = 0; i < count && summon(cache, ids[i]); i++) {
    }
    land(cache, hr_reader_collect(cache->reader, false), NO_ROW, NULL); /* starts them */
}

static void decode(const hr_row_cache *cache, uint32_t id, float *out) {
    const hr_shard *shard = shard_of(cache->table, id);
    hr_matrix row = {shard->tensor.layout, {[HR_SCALES] = (const uint8_t *)cache->table->scales}};
    const uint8_t *at = slot_of(cache, id);
    for (hr_plane p = 0; p < planes_of(shard); at += hr_row_bytes(&row.layout, p++))
        row.plane[p] = at;
    hr_decode_row(&row, 0, out);
}

bool hr_row_cache_read(hr_row_cache *cache, const uint32_t *ids, size_t count, float *out,
                       hr_error *err) {
    size_t cols = cache->table->shards->tensor.layout.cols;
    for (flight *f = cache->flights; f < cache->flights + FLIGHTS; f++)
        f->early = true;
    for (size_t i = 0, ahead = 0; i < count; i++) {
        while (!holds(cache, ids[i])) {
            summon(cache, ids[i]);
            for (ahead = HR_MAX(ahead, i); ahead < count && summon(cache, ids[ahead]); ahead++) {
            }
            if (!land(cache, hr_reader_collect(cache->reader, true), ids[i], err)) return false;
        }
        decode(cache, ids[i], out + i * cols);
    }
    return hr_reader_unchanged(cache->reader, err);
}
