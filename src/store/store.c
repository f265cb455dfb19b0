#include "store/store.h"

#include <assert.h>
#include <stdio.h>
#include <unistd.h>

#include "base/pages.h"
#include "store/lift.h"

bool hr_read_from(hr_reader *reader, const hr_source *source, hr_error *err) {
    for (uint32_t file = 0; file < hr_source_file_count(source); file++)
        if (!hr_reader_add_file(reader, hr_source_file(source, file, NULL), err)) return false;
    return true;
}

bool hr_store_add_files(hr_store *store, const hr_source *source, uint32_t *first, hr_error *err) {
    *first = store->files;
    store->files += hr_source_file_count(source);
    return hr_read_from(store->reader, source, err);
}

bool hr_store_open(hr_store *store, const hr_source *source, const hr_catalogue *catalogue,
                   hr_reader_kind reader, bool buffered, hr_error *err) {
    *store = (hr_store){.reader = hr_reader_create(reader, buffered, err)};
    uint32_t first;
    if (!store->reader || !hr_store_add_files(store, source, &first, err)) return false;
    const hr_sharded_table *ngrams = hr_catalogue_ngrams(catalogue);
    if (ngrams->count &&
        !(store->ngrams = hr_row_cache_create(source, ngrams, reader, buffered, err)))
        return false;
    store->cache = hr_cache_create(catalogue, store->reader, err);
    return store->cache;
}

static void leave_card(hr_store *store) {
    if (!store->vram) return;
    hr_vram_unload(store->vram);
    hr_weights_lower(&store->weights);
    hr_weights_lower(&store->tables);
    if (store->weights.arena) store->card->unlock(store->card, store->weights.arena);
    if (store->lifted) store->card->free(store->card, store->lifted);
    store->lifted = NULL;
}

void hr_store_close(hr_store *store) {
    leave_card(store);
    hr_vram_destroy(store->vram);
    hr_cache_destroy(store->cache);
    hr_row_cache_destroy(store->ngrams);
    hr_weights_free(&store->weights);
    hr_weights_free(&store->tables);
    hr_reader_destroy(store->reader);
}

bool hr_store_guesses_with(const hr_store *store, const hr_weight *weight) {
    return weight->layer >= 0 && weight->layer < HR_MAX_LAYERS &&
           store->routers[weight->layer].weight == weight;
}

void hr_store_sketch_routers(hr_store *store, const char *isa) {
    snprintf(store->weights.isa, sizeof store->weights.isa, "%s", isa ? isa : "auto");
    for (hr_weight *w = store->weights.first; w; w = w->next)
        if (hr_store_guesses_with(store, w)) hr_weights_sketch(&store->weights, w);
}

bool hr_store_set_pool(hr_store *store, size_t bytes, hr_error *err) {
    assert(!store->lent);
    store->pool = bytes;
    return hr_cache_reserve(store->cache, bytes, err);
}

void hr_store_unload(hr_store *store) {
    leave_card(store);
    hr_weights_unload(&store->weights);
    hr_weights_unload(&store->tables);
    hr_cache_resize(store->cache, hr_cache_get_sizes(store->cache).least);
}

size_t hr_store_lendable(const hr_store *store) {
    return store->pool - store->lent - hr_cache_get_sizes(store->cache).least;
}

size_t hr_loan_bytes(size_t bytes) {
    return hr_round_up(bytes, (size_t)sysconf(_SC_PAGESIZE));
}

static void set_lent(hr_store *store, size_t bytes) {
    store->lent = bytes;
    hr_cache_resize(store->cache, store->pool - bytes);
}

static bool displaces_experts(const hr_store *store, size_t more) {
    if (store->vram) return !hr_vram_holds_all(store->vram);
    return store->lent + hr_cache_get_sizes(store->cache).full + more > store->pool;
}

void hr_store_shed(hr_store *store, size_t more) {
    while (store->shed && displaces_experts(store, more) && store->shed(store->shed_user, false))
        ;
}

/* What `reclaim` repays are states, which lie on the card if there is one. */
static bool reclaim_any(hr_store *store, bool states) {
    return (states && store->reclaim && store->reclaim(store->reclaim_user)) ||
           (store->shed && store->shed(store->shed_user, true));
}

static bool make_room(hr_store *store, size_t bytes, hr_error *err) {
    hr_store_shed(store, bytes);
    while (bytes > hr_store_lendable(store) && !store->modest && reclaim_any(store, !store->card))
        ;
    return bytes <= hr_store_lendable(store) ||
           hr_fail(err, HR_ERROR_MEMORY,
                   "the memory budget has no room for another %s; raise --mem or end a session",
                   hr_size(bytes).text);
}

void *hr_store_borrow(hr_store *store, size_t bytes, hr_error *err) {
    bytes = hr_loan_bytes(bytes);
    if (!make_room(store, bytes, err)) return NULL;
    void *memory = hr_leftovers_map(hr_cache_leftovers(store->cache), bytes, err);
    if (memory) set_lent(store, store->lent + bytes);
    return memory;
}

/* Room that the cache waits for stays empty until the next miss, and a server's next session would
 * sooner have it. So it stays resident, and the process keeps its size between requests. */
void hr_store_repay(hr_store *store, void *memory, size_t bytes) {
    if (!memory) return;
    if (store->pool - store->lent < hr_cache_get_sizes(store->cache).full)
        hr_leftovers_add(hr_cache_leftovers(store->cache), memory, bytes);
    else
        hr_pages_unmap(memory, bytes);
    set_lent(store, store->lent - hr_loan_bytes(bytes));
}

uint8_t *hr_store_borrow_vram(hr_store *store, size_t bytes, hr_error *err) {
    uint8_t *memory;
    while (!(memory = hr_vram_lend(store->vram, bytes)) && !store->modest &&
           reclaim_any(store, true))
        ;
    if (!memory)
        hr_set_error(err, HR_ERROR_MEMORY,
                     "the card's budget has no room for another %s; raise --vram or end a session",
                     hr_size(bytes).text);
    return memory;
}

bool hr_store_borrow_weights(hr_store *store, hr_weights *weights, hr_error *err) {
    size_t bytes = hr_loan_bytes(weights->bytes);
    if (!make_room(store, bytes, err)) return false;
    hr_leftovers_drop(hr_cache_leftovers(store->cache));
    set_lent(store, store->lent + bytes);
    if (hr_weights_load(weights, store->reader, &(hr_meter){0}, err)) return true;
    set_lent(store, store->lent - bytes);
    return false;
}

void hr_store_repay_weights(hr_store *store, hr_weights *weights) {
    hr_weights_unload(weights);
    set_lent(store, store->lent - hr_loan_bytes(weights->bytes));
}
