/* The cache's making and sizing. Its requests are in request.c. */
#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "store/pager.h"

static size_t expert_bytes(const hr_rack *s) {
    size_t bytes = 0;
    for (size_t part = 0; part < HR_EXPERT_PARTS; part++)
        bytes += hr_layout_bytes(&s->shape.layout[part]);
    return bytes;
}

static hr_rack *rack_for(hr_cache *cache, const hr_slot_shape *shape) {
    for (hr_rack *s = cache->racks; s < cache->racks + cache->rack_count; s++)
        if (memcmp(&s->shape, shape, sizeof *shape) == 0) return s;
    hr_rack *s = &cache->racks[cache->rack_count++];
    *s = (hr_rack){.shape = *shape, .leftovers = &cache->leftovers, .least = cache->routes};
    cache->sizes.least += hr_rack_bytes(s, s->least);
    cache->sizes.full += hr_rack_bytes(s, 0);
    return s;
}

bool hr_cache_add_layer(hr_cache *cache, const hr_catalogue *catalogue, int layer,
                        uint32_t first_file, hr_error *err) {
    assert(hr_catalogue_geometry(catalogue)->experts == cache->experts);
    hr_entry *entries = &cache->entries[(size_t)cache->layers * cache->experts];
    hr_slot_shape shape;
    if (!hr_rack_find(catalogue, layer, first_file, entries, &shape, err)) return false;
    hr_rack *s = cache->rack_of[cache->layers++] = rack_for(cache, &shape);
    s->experts += cache->experts;
    cache->sizes.full += cache->experts * shape.bytes;
    cache->sizes.files += cache->experts * expert_bytes(s);
    hr_policy_add_layer(cache->policy, (uint32_t)(s - cache->racks));
    return true;
}

hr_cache *hr_cache_create(const hr_catalogue *catalogue, hr_reader *reader, hr_error *err) {
    const hr_geometry *g = hr_catalogue_geometry(catalogue);
    hr_cache *cache = hr_alloc(1, sizeof *cache, err);
    if (!cache) return NULL;
    cache->reader = reader;
    cache->foresight = HR_FORESIGHT_INIT;
    cache->experts = g->experts;
    cache->routes = g->experts_used;
    uint32_t most_layers = g->layers + 1;
    bool ok =
        (cache->entries = hr_alloc((size_t)most_layers * g->experts, sizeof(hr_entry), err)) &&
        (cache->racks = hr_alloc(most_layers, sizeof(hr_rack), err)) &&
        (cache->policy = hr_policy_create(most_layers, g->experts, g->experts_used, err));
    for (int layer = 0; ok && g->experts && layer < (int)g->layers; layer++)
        ok = hr_cache_add_layer(cache, catalogue, layer, 0, err);
    if (ok) return cache;
    hr_cache_destroy(cache);
    return NULL;
}

void hr_cache_destroy(hr_cache *cache) {
    if (!cache) return;
    hr_pager_rest(cache);
    for (size_t i = 0; i < cache->rack_count; i++)
        hr_rack_free(&cache->racks[i]);
    hr_policy_destroy(cache->policy);
    hr_trace_close(cache->trace);
    free(cache->racks);
    free(cache->entries);
    free(cache);
}

void hr_cache_configure(hr_cache *cache, hr_policy_kind policy, hr_look_ahead look_ahead) {
    hr_policy_set_kind(cache->policy, policy);
    cache->look_ahead = look_ahead;
}

bool hr_cache_trace(hr_cache *cache, const char *path, hr_error *err) {
    if (!cache->trace)
        cache->trace = hr_trace_create(path, cache->layers, cache->experts, cache->routes, err);
    return cache->trace;
}

bool hr_cache_traces(const hr_cache *cache) {
    return cache->trace;
}

hr_cache_geometry hr_cache_get_geometry(const hr_cache *cache) {
    return (hr_cache_geometry){cache->layers, cache->experts, cache->routes};
}

hr_cache_sizes hr_cache_get_sizes(const hr_cache *cache) {
    return cache->sizes;
}

hr_cache_counts hr_cache_get_counts(const hr_cache *cache) {
    return cache->counts;
}

const hr_layout *hr_cache_layout(const hr_cache *cache, uint32_t layer, hr_expert_part part) {
    return &cache->rack_of[layer]->shape.layout[part];
}

const bool *hr_cache_kept(const hr_cache *cache, uint32_t layer) {
    return hr_policy_kept(cache->policy) + (size_t)layer * cache->experts;
}

bool hr_cache_holds(const hr_cache *cache, size_t index, uint64_t *uses) {
    *uses = cache->entries[index].uses;
    return cache->entries[index].presence == HR_CACHED;
}

/* ---- Size ---------------------------------------------------------------------------------- */

/* Past its minimum, every rack gets the same share of its experts. */
static size_t slots_within(const hr_cache *cache, const hr_rack *s, size_t bytes) {
    const hr_cache_sizes *sizes = &cache->sizes;
    assert(bytes >= sizes->least);
    if (bytes >= sizes->full) return s->experts;
    double share = (double)(bytes - sizes->least) / (double)(sizes->full - sizes->least);
    return s->least + (size_t)(share * (double)(s->experts - s->least));
}

static void keep_within(hr_cache *cache, const hr_rack *s, size_t slots) {
    hr_policy_set_slots(cache->policy, (uint32_t)(s - cache->racks), slots);
    hr_pager_evict(cache, s);
}

hr_leftovers *hr_cache_leftovers(hr_cache *cache) {
    return &cache->leftovers;
}

bool hr_cache_reserve(hr_cache *cache, size_t bytes, hr_error *err) {
    hr_pager_rest(cache);
    for (hr_rack *s = cache->racks; s < cache->racks + cache->rack_count; s++) {
        keep_within(cache, s, 0);
        if (!hr_rack_reserve(s, slots_within(cache, s, bytes), err)) return false;
        keep_within(cache, s, s->limit);
    }
    return true;
}

void hr_cache_resize(hr_cache *cache, size_t bytes) {
    assert(!cache->pins);
    for (hr_rack *s = cache->racks; s < cache->racks + cache->rack_count; s++) {
        size_t slots = slots_within(cache, s, bytes);
        s->limit = HR_MIN(slots, s->reserved);
        keep_within(cache, s, s->limit);
        if (HR_MAX(s->used, s->locked) <= s->limit) continue;
        hr_pager_rest(cache);
        hr_rack_shrink(s);
    }
}

/* ---- Filling ------------------------------------------------------------------------------- */

bool hr_cache_visit(hr_cache *cache, uint32_t layer, const bool *chosen, hr_visit_fn *visit,
                    void *user, hr_error *err) {
    uint32_t ids[HR_MAX_EXPERTS], count = 0;
    for (uint32_t id = 0; id < cache->experts; id++)
        if (chosen[id]) ids[count++] = id;
    hr_pager_open(cache, layer, ids, count);
    bool ok = true;
    for (hr_expert e; ok && hr_cache_take(cache, true, &e);) {
        ok = visit(user, layer, &e, err);
        hr_cache_release(cache, e.id);
    }
    return hr_cache_finish(cache, err) && ok;
}

static bool count_bytes(void *meter, uint32_t layer, const hr_expert *expert, hr_error *err) {
    (void)layer;
    return hr_meter_add(meter, hr_expert_bytes(expert), err);
}

bool hr_cache_fill(hr_cache *cache, const uint32_t *ranked, size_t count, bool any, hr_meter *meter,
                   hr_error *err) {
    size_t all = (size_t)cache->layers * cache->experts;
    for (size_t index = 0; index < all; index++) {
        const hr_rack *s = cache->rack_of[index / cache->experts];
        if (any || s->limit == s->experts) hr_policy_seed(cache->policy, index, 0);
    }
    for (size_t rank = 0; rank < count; rank++)
        hr_policy_seed(cache->policy, ranked[rank], 1 - (float)rank / (float)count);
    for (size_t index = 0; index < all; index++)
        if (cache->entries[index].lifted) hr_policy_keep(cache->policy, index, false);
    for (size_t i = 0; i < cache->rack_count; i++)
        hr_pager_evict(cache, &cache->racks[i]);

    meter->total = meter->done;
    for (size_t index = 0; index < all; index++)
        if (hr_policy_kept(cache->policy)[index])
            meter->total += expert_bytes(cache->rack_of[index / cache->experts]);
    bool ok = meter->done < meter->total || hr_meter_add(meter, 0, err);
    for (uint32_t layer = 0; ok && layer < cache->layers; layer++)
        ok = hr_cache_visit(cache, layer, hr_cache_kept(cache, layer), count_bytes, meter, err);
    return ok;
}

/* ---- Beneath a card ------------------------------------------------------------------------ */

void hr_cache_make_eager(hr_cache *cache) {
    cache->eager = true;
}

void hr_cache_lock(hr_cache *cache, hr_card *card) {
    for (size_t i = 0; i < cache->rack_count; i++)
        hr_rack_lock(&cache->racks[i], card);
}

bool hr_cache_is_whole(const hr_cache *cache) {
    for (size_t i = 0; i < cache->rack_count; i++)
        if (cache->racks[i].used < cache->racks[i].experts) return false;
    return true;
}

bool hr_cache_peek(const hr_cache *cache, size_t index, hr_expert *expert) {
    if (cache->entries[index].presence != HR_CACHED) return false;
    expert->id = (uint32_t)(index % cache->experts);
    hr_rack_view(cache->rack_of[index / cache->experts], &cache->entries[index], expert);
    return true;
}

void hr_cache_count_hits(hr_cache *cache, size_t hits) {
    cache->counts.hits += hits;
}

void hr_cache_count_uses(hr_cache *cache, size_t index, uint32_t uses) {
    cache->entries[index].uses += uses;
}
