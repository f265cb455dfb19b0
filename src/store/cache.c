#include "store/cache.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

#include "base/pages.h"

enum {
    RANGES = HR_EXPERT_PARTS * HR_PLANES,
    MAX_LOADS = 64, /* experts being read at once */
};

typedef enum state { ABSENT, LOADING, CACHED } state;

typedef struct entry {
    TAILQ_ENTRY(entry) recency; /* listed while CACHED and not pinned */
    hr_place place[RANGES];
    uint32_t slot, last_request;
    uint8_t state;
    bool pinned;
} entry;

/* The layers whose experts have the same types share a shelf of equal slots. Slots fill from the
 * bottom with no holes, so that a shelf shrinks by whole huge pages. */
typedef struct shelf {
    hr_layout layout[HR_EXPERT_PARTS];
    size_t range_bytes[RANGES], range_at[RANGES], slot_bytes;
    size_t experts, least;        /* the most and the fewest slots that make sense */
    size_t used, limit, reserved; /* used <= limit <= reserved */
    uint8_t *slots;
    entry **holder;                  /* of each used slot */
    TAILQ_HEAD(entries, entry) cold; /* least recently used first */
} shelf;

typedef struct load {
    entry *expert; /* NULL while idle */
    unsigned reads_left;
    bool failed;
    hr_read reads[RANGES];
} load;

typedef struct id_queue {
    uint32_t ids[HR_MAX_EXPERTS];
    size_t taken, put;
} id_queue;

struct hr_cache {
    hr_reader *reader;
    uint32_t layers, experts;
    entry *entries; /* [layers][experts] */
    shelf *shelves, *shelf_of[HR_MAX_LAYERS];
    size_t shelf_count;
    hr_cache_sizes sizes;
    hr_cache_counts counts;
    uint32_t requests; /* so far; it may wrap */

    /* The open request. */
    uint32_t layer;
    id_queue absent, ready;
    load loads[MAX_LOADS];
    size_t loading, pins;
    hr_error error;
};

/* ---- Finding the experts ------------------------------------------------------------------- */

static shelf *shelf_for(hr_cache *cache, const hr_layout layout[HR_EXPERT_PARTS]) {
    for (size_t i = 0; i < cache->shelf_count; i++)
        if (memcmp(cache->shelves[i].layout, layout, sizeof cache->shelves->layout) == 0)
            return &cache->shelves[i];
    shelf *s = &cache->shelves[cache->shelf_count++];
    memcpy(s->layout, layout, sizeof s->layout);
    for (size_t r = 0; r < RANGES; r++) {
        s->range_bytes[r] = hr_plane_bytes(&layout[r / HR_PLANES], r % HR_PLANES);
        s->range_at[r] = s->slot_bytes;
        if (s->range_bytes[r]) s->slot_bytes += hr_read_span(HR_SECTOR - 1, s->range_bytes[r]);
    }
    return s;
}

static bool find_layer(hr_cache *cache, const hr_catalogue *catalogue, uint32_t layer,
                       hr_error *err) {
    static const char *const names[] = {"ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"};
    const hr_geometry *g = hr_catalogue_geometry(catalogue);
    hr_layout layout[HR_EXPERT_PARTS];
    for (uint32_t id = 0; id < cache->experts; id++) {
        entry *e = &cache->entries[(size_t)layer * cache->experts + id];
        for (size_t part = 0; part < HR_EXPERT_PARTS; part++) {
            uint32_t rows = part == HR_DOWN ? g->width : g->ffn_width;
            uint32_t cols = part == HR_DOWN ? g->ffn_width : g->width;
            hr_tensor t;
            if (!hr_catalogue_expert(catalogue, (int)layer, names[part], id, rows, cols, &t, err))
                return false;
            layout[part] = t.layout;
            memcpy(&e->place[part * HR_PLANES], t.place, sizeof t.place);
            cache->sizes.files += hr_layout_bytes(&t.layout);
        }
    }
    shelf *s = cache->shelf_of[layer] = shelf_for(cache, layout);
    s->experts += cache->experts;
    s->least = g->experts_used;
    return true;
}

/* A shelf is resident up to the end of the huge page that holds its last byte. */
static size_t shelf_bytes(const shelf *s, size_t slots) {
    return slots * s->slot_bytes + HR_HUGE_PAGE;
}

static bool find_experts(hr_cache *cache, const hr_catalogue *catalogue, hr_error *err) {
    size_t count = (size_t)cache->layers * cache->experts;
    if (!(cache->entries = hr_alloc(count, sizeof(entry), err))) return false;
    if (!(cache->shelves = hr_alloc(cache->layers, sizeof(shelf), err))) return false;
    for (uint32_t layer = 0; layer < cache->layers; layer++)
        if (!find_layer(cache, catalogue, layer, err)) return false;
    for (shelf *s = cache->shelves; s < cache->shelves + cache->shelf_count; s++) {
        if (!(s->holder = hr_alloc(s->experts, sizeof(entry *), err))) return false;
        cache->sizes.least += shelf_bytes(s, s->least);
        cache->sizes.full += shelf_bytes(s, s->experts);
    }
    return true;
}

hr_cache *hr_cache_create(const hr_catalogue *catalogue, hr_reader *reader, hr_error *err) {
    const hr_geometry *g = hr_catalogue_geometry(catalogue);
    hr_cache *cache = hr_alloc(1, sizeof *cache, err);
    if (!cache) return NULL;
    cache->reader = reader;
    cache->layers = g->experts ? g->layers : 0;
    cache->experts = g->experts;
    if (find_experts(cache, catalogue, err)) return cache;
    hr_cache_destroy(cache);
    return NULL;
}

static size_t mapped_bytes(const shelf *s) {
    return s->reserved * s->slot_bytes + HR_PLANE_SLACK;
}

void hr_cache_destroy(hr_cache *cache) {
    if (!cache) return;
    for (size_t i = 0; i < cache->shelf_count; i++) {
        hr_pages_unmap(cache->shelves[i].slots, mapped_bytes(&cache->shelves[i]));
        free(cache->shelves[i].holder);
    }
    free(cache->shelves);
    free(cache->entries);
    free(cache);
}

hr_cache_sizes hr_cache_get_sizes(const hr_cache *cache) {
    return cache->sizes;
}

hr_cache_counts hr_cache_get_counts(const hr_cache *cache) {
    return cache->counts;
}

const hr_layout *hr_cache_layout(const hr_cache *cache, uint32_t layer, hr_expert_part part) {
    return &cache->shelf_of[layer]->layout[part];
}

/* ---- Slots --------------------------------------------------------------------------------- */

static uint8_t *slot_at(const shelf *s, size_t slot) {
    return s->slots + slot * s->slot_bytes;
}

/* Past its minimum, every shelf gets the same share of its experts. */
static size_t slots_within(const hr_cache *cache, const shelf *s, size_t bytes) {
    const hr_cache_sizes *sizes = &cache->sizes;
    assert(bytes >= sizes->least);
    if (bytes >= sizes->full) return s->experts;
    double share = (double)(bytes - sizes->least) / (double)(sizes->full - sizes->least);
    return s->least + (size_t)(share * (double)(s->experts - s->least));
}

static void unlist(shelf *s, entry *e) {
    TAILQ_REMOVE(&s->cold, e, recency);
}

/* Frees the slot of the least recently used expert, unless its layer has not come round again: then
 * the cache is smaller than one pass, and that expert is among the next that could hit. Evicting it
 * would never hit at all, so the most recent one goes. */
static uint32_t evict(const hr_cache *cache, shelf *s) {
    entry *victim = TAILQ_FIRST(&s->cold);
    if (cache->requests - victim->last_request < cache->layers)
        victim = TAILQ_LAST(&s->cold, entries);
    unlist(s, victim);
    victim->state = ABSENT;
    return victim->slot;
}

/* Moves the experts that lie above the holes down into them. Nothing may be pinned. */
static void close_holes(shelf *s, size_t keep) {
    for (size_t hole = 0, top = s->used; hole < keep; hole++) {
        if (s->holder[hole]->state == CACHED) continue;
        while (s->holder[--top]->state != CACHED) {
        }
        memcpy(slot_at(s, hole), slot_at(s, top), s->slot_bytes);
        s->holder[hole] = s->holder[top];
        s->holder[hole]->slot = (uint32_t)hole;
    }
    s->used = keep;
    hr_pages_trim(s->slots, mapped_bytes(s), keep * s->slot_bytes);
}

bool hr_cache_reserve(hr_cache *cache, size_t bytes, hr_error *err) {
    for (shelf *s = cache->shelves; s < cache->shelves + cache->shelf_count; s++) {
        while (s->used)
            s->holder[--s->used]->state = ABSENT;
        TAILQ_INIT(&s->cold);
        hr_pages_unmap(s->slots, mapped_bytes(s));
        s->limit = s->reserved = slots_within(cache, s, bytes);
        if (!(s->slots = hr_pages_map(mapped_bytes(s), err))) return false;
    }
    return true;
}

void hr_cache_resize(hr_cache *cache, size_t bytes) {
    assert(!cache->pins);
    for (shelf *s = cache->shelves; s < cache->shelves + cache->shelf_count; s++) {
        size_t slots = slots_within(cache, s, bytes);
        s->limit = HR_MIN(slots, s->reserved);
        if (s->used <= s->limit) continue;
        for (size_t i = s->limit; i < s->used; i++)
            evict(cache, s);
        close_holes(s, s->limit);
    }
}

/* ---- Requests ------------------------------------------------------------------------------ */

static entry *requested(const hr_cache *cache, uint32_t id) {
    return &cache->entries[(size_t)cache->layer * cache->experts + id];
}

static void set_pinned(hr_cache *cache, entry *e, bool pinned) {
    assert(e->pinned != pinned);
    e->pinned = pinned;
    cache->pins = pinned ? cache->pins + 1 : cache->pins - 1;
}

static void start_load(hr_cache *cache, shelf *s, entry *e) {
    e->slot = s->used < s->limit ? (uint32_t)s->used++ : evict(cache, s);
    e->state = LOADING;
    s->holder[e->slot] = e;
    set_pinned(cache, e, true);
    load *l = cache->loads;
    while (l->expert)
        l++;
    l->expert = e;
    l->failed = false;
    cache->loading++;
    for (size_t r = 0; r < RANGES; r++) {
        if (!s->range_bytes[r]) continue;
        l->reads[r] = (hr_read){.file = e->place[r].file,
                                .offset = e->place[r].offset,
                                .bytes = s->range_bytes[r],
                                .buffer = slot_at(s, e->slot) + s->range_at[r],
                                .owner = l};
        l->reads_left++;
        hr_reader_submit(cache->reader, &l->reads[r]);
    }
}

static void start_loads(hr_cache *cache) {
    shelf *s = cache->shelf_of[cache->layer];
    id_queue *absent = &cache->absent;
    while (absent->taken < absent->put && cache->loading < MAX_LOADS && !cache->error.status &&
           (s->used < s->limit || !TAILQ_EMPTY(&s->cold)))
        start_load(cache, s, requested(cache, absent->ids[absent->taken++]));
}

/* Books one finished read. False if there was none. */
static bool collect(hr_cache *cache, bool wait) {
    const hr_read *read = hr_reader_collect(cache->reader, wait);
    if (!read) return false;
    load *l = read->owner;
    l->failed |= !hr_reader_check(cache->reader, read, &cache->error);
    if (--l->reads_left) return true;
    entry *e = l->expert;
    l->expert = NULL;
    cache->loading--;
    e->state = l->failed ? ABSENT : CACHED;
    if (l->failed)
        set_pinned(cache, e, false); /* its slot is a hole until the request is finished */
    else
        cache->ready.ids[cache->ready.put++] = (uint32_t)(e - requested(cache, 0));
    return true;
}

static void advance(hr_cache *cache) {
    do
        start_loads(cache);
    while (collect(cache, false));
}

void hr_cache_request(hr_cache *cache, uint32_t layer, const uint32_t *ids, size_t count) {
    assert(!cache->pins);
    cache->layer = layer;
    cache->requests++;
    cache->absent.taken = cache->absent.put = cache->ready.taken = cache->ready.put = 0;
    cache->error.status = HR_OK;
    for (size_t i = 0; i < count; i++) {
        entry *e = requested(cache, ids[i]);
        id_queue *queue = e->state == CACHED ? &cache->ready : &cache->absent;
        queue->ids[queue->put++] = ids[i];
        if (e->state != CACHED) continue;
        unlist(cache->shelf_of[layer], e);
        set_pinned(cache, e, true);
    }
    cache->counts.hits += cache->ready.put;
    cache->counts.misses += cache->absent.put;
    advance(cache);
}

bool hr_cache_take(hr_cache *cache, bool wait, hr_expert *expert) {
    id_queue *ready = &cache->ready;
    advance(cache);
    while (wait && ready->taken == ready->put && collect(cache, true))
        advance(cache);
    if (ready->taken == ready->put || cache->error.status) return false;

    expert->id = ready->ids[ready->taken++];
    const shelf *s = cache->shelf_of[cache->layer];
    const entry *e = requested(cache, expert->id);
    for (size_t r = 0; r < RANGES; r++) {
        hr_matrix *part = &expert->part[r / HR_PLANES];
        part->layout = s->layout[r / HR_PLANES];
        part->plane[r % HR_PLANES] = s->range_bytes[r] ? slot_at(s, e->slot) + s->range_at[r] +
                                                             e->place[r].offset % HR_SECTOR
                                                       : NULL;
    }
    return true;
}

void hr_cache_release(hr_cache *cache, uint32_t id) {
    entry *e = requested(cache, id);
    set_pinned(cache, e, false);
    e->last_request = cache->requests;
    TAILQ_INSERT_TAIL(&cache->shelf_of[cache->layer]->cold, e, recency);
}

bool hr_cache_finish(hr_cache *cache, hr_error *err) {
    while (collect(cache, true)) {
    }
    for (size_t i = 0; cache->pins && i < cache->ready.put; i++)
        if (requested(cache, cache->ready.ids[i])->pinned)
            hr_cache_release(cache, cache->ready.ids[i]);
    if (!cache->error.status) return true;

    shelf *s = cache->shelf_of[cache->layer];
    size_t cached = 0;
    for (size_t slot = 0; slot < s->used; slot++)
        cached += s->holder[slot]->state == CACHED;
    close_holes(s, cached);
    if (err) *err = cache->error;
    return false;
}

bool hr_cache_fill(hr_cache *cache, hr_meter *meter, hr_error *err) {
    uint32_t ids[HR_MAX_EXPERTS];
    for (uint32_t id = 0; id < HR_MAX_EXPERTS; id++)
        ids[id] = id;
    hr_cache_counts counts = cache->counts;
    bool ok = true;
    for (uint32_t layer = 0; ok && layer < cache->layers; layer++) {
        hr_cache_request(cache, layer, ids, cache->experts);
        for (hr_expert e; ok && hr_cache_take(cache, true, &e);) {
            hr_cache_release(cache, e.id);
            size_t bytes = 0;
            for (size_t part = 0; part < HR_EXPERT_PARTS; part++)
                bytes += hr_layout_bytes(&e.part[part].layout);
            ok = hr_meter_add(meter, bytes, err);
        }
        ok = hr_cache_finish(cache, err) && ok;
    }
    cache->counts = counts;
    return ok;
}
