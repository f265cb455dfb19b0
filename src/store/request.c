/* The cache at work: requests, guesses and their reads. The numbered rules are cache.h's. */
#include <assert.h>
#include <string.h>

#include "store/pager.h"

static hr_entry *entry_at(const hr_cache *cache, uint32_t layer, uint32_t id) {
    return &cache->entries[(size_t)layer * cache->experts + id];
}

static hr_rack *rack_of(const hr_cache *cache, const hr_entry *e) {
    return cache->rack_of[(size_t)(e - cache->entries) / cache->experts];
}

static bool is_waiting(const hr_id_queue *queue) {
    return queue->taken < queue->put;
}

/* Keeps rule 1, after any change to an expert. */
static void review(hr_cache *cache, hr_entry *e) {
    bool held = e->presence == HR_LOADING || e->pinned || e->expected ||
                hr_policy_kept(cache->policy)[e - cache->entries];
    if (e->slot) hr_rack_set_spare(rack_of(cache, e), e->slot, !held);
}

static void set_pinned(hr_cache *cache, hr_entry *e, bool pinned) {
    assert(e->pinned != pinned);
    e->pinned = pinned;
    cache->pins = pinned ? cache->pins + 1 : cache->pins - 1;
    review(cache, e);
}

void hr_pager_evict(hr_cache *cache, const hr_rack *rack) {
    for (size_t index; hr_policy_evict(cache->policy, (uint32_t)(rack - cache->racks), &index);)
        review(cache, &cache->entries[index]);
}

/* ---- Reads --------------------------------------------------------------------------------- */

static bool start_load(hr_cache *cache, hr_entry *e) {
    hr_rack *rack = rack_of(cache, e);
    size_t used = rack->used;
    if (cache->loading == HR_MAX_LOADS || !hr_rack_take(rack, e)) return false;
    hr_load *load = cache->loads;
    while (load->expert)
        load++;
    load->expert = e;
    load->guess = e->early = !e->pinned;
    load->failed = false;
    load->reads_left = hr_rack_reads(rack, e, load->reads);
    for (size_t i = 0; i < load->reads_left; i++) {
        load->reads[i].owner = load;
        load->reads[i].fresh = rack->used > HR_MAX(used, rack->locked);
        hr_reader_submit(cache->reader, &load->reads[i]);
    }
    e->presence = HR_LOADING;
    cache->loading++;
    cache->awaited += e->pinned;
    return true;
}

/* A failed guess is no error. If it is wanted by now, it is read once more, on demand. */
static void end_load(hr_cache *cache, hr_load *load) {
    hr_entry *e = load->expert;
    load->expert = NULL;
    cache->loading--;
    cache->awaited -= e->pinned;
    e->presence = HR_CACHED;
    if (load->failed) hr_rack_vacate(rack_of(cache, e), e);
    review(cache, e);
    if (!e->pinned || (load->failed && cache->error.status)) return;
    hr_id_queue *queue = load->failed ? &cache->absent : &cache->ready;
    queue->ids[queue->put++] = (uint32_t)(e - entry_at(cache, cache->layer, 0));
}

/* Books one finished read. False if there was none. */
static bool collect(hr_cache *cache, bool wait) {
    const hr_read *read = hr_reader_collect(cache->reader, wait);
    if (!read) return false;
    hr_load *load = read->owner;
    load->failed |= !hr_reader_check(cache->reader, read, load->guess ? NULL : &cache->error);
    if (!--load->reads_left) end_load(cache, load);
    return true;
}

static void start_demanded(hr_cache *cache) {
    hr_id_queue *absent = &cache->absent;
    do
        while (is_waiting(absent) && !cache->error.status &&
               start_load(cache, entry_at(cache, cache->layer, absent->ids[absent->taken])))
            absent->taken++;
    while (collect(cache, false));
}

/* Keeps rule 2. */
static bool may_guess(const hr_cache *cache) {
    return is_waiting(&cache->guessed) && !is_waiting(&cache->absent) && !cache->error.status &&
           (!cache->awaited || (cache->eager && cache->loading < HR_BUSY_LOADS));
}

/* Those that linger in spare slots are held first, or the reads might take those very slots. */
static void start_guessed(hr_cache *cache) {
    hr_id_queue *guessed = &cache->guessed;
    for (size_t i = guessed->taken; i < guessed->put; i++) {
        hr_entry *e = entry_at(cache, cache->layer + 1, guessed->ids[i]);
        e->expected = true;
        review(cache, e);
    }
    for (; may_guess(cache); guessed->taken++) {
        hr_entry *e = entry_at(cache, cache->layer + 1, guessed->ids[guessed->taken]);
        if (e->presence != HR_ABSENT) continue;
        if (!start_load(cache, e)) break;
        cache->counts.guesses++;
    }
    start_demanded(cache); /* sets the reads off; whoever collects must restart a failed guess */
}

/* With `wait`, returns once an expert is ready or none is on its way. The time goes to the trial of
 * the layer that the reads are for. */
static void advance(hr_cache *cache, bool wait) {
    if (!cache->loading && !is_waiting(&cache->absent) && !may_guess(cache)) return;
    double start = hr_now(), guessing = 0;
    do {
        start_demanded(cache);
        if (!may_guess(cache)) continue;
        guessing -= hr_now();
        start_guessed(cache);
        guessing += hr_now();
    } while (wait && !is_waiting(&cache->ready) && !cache->error.status &&
             (cache->awaited || is_waiting(&cache->absent)) && collect(cache, true));
    cache->trial.seconds += hr_now() - start - guessing;
    cache->next_trial.seconds += guessing;
}

void hr_cache_poll(hr_cache *cache) {
    advance(cache, false);
}

/* ---- Guesses ------------------------------------------------------------------------------- */

uint32_t hr_cache_look_ahead(hr_cache *cache) {
    if (cache->look_ahead == HR_LOOK_NEVER || cache->layer + 1 == cache->layers) return 0;
    const hr_rack *next = cache->rack_of[cache->layer + 1];
    if (next->used == next->experts) return 0;
    /* A prompt needs most experts, so its guesses can hardly be wrong. */
    bool tried = cache->look_ahead == HR_LOOK_AUTO && cache->rows <= HR_DECODE_ROWS;
    hr_width width = tried ? hr_foresight_choose(&cache->foresight) : HR_PLAIN_GUESS;
    cache->next_trial = (hr_trial){tried, width, .seconds = width ? -hr_now() : 0};
    return HR_MIN(hr_width_experts(width, cache->routes), cache->experts);
}

void hr_cache_guess(hr_cache *cache, const uint32_t *ids, size_t count) {
    bool known[HR_MAX_EXPERTS];
    memcpy(known, hr_cache_kept(cache, cache->layer + 1), cache->experts * sizeof *known);
    for (size_t i = 0; i < count; i++) {
        known[ids[i]] |= entry_at(cache, cache->layer + 1, ids[i])->lifted;
        if (!known[ids[i]]) cache->guessed.ids[cache->guessed.put++] = ids[i];
        known[ids[i]] = true;
    }
    cache->next_trial.seconds += hr_now();
    advance(cache, false);
}

static void forget_guesses(hr_cache *cache) {
    for (size_t i = 0; i < cache->guessed.put; i++) {
        hr_entry *e = entry_at(cache, cache->layer + 1, cache->guessed.ids[i]);
        e->expected = false;
        review(cache, e);
    }
    cache->guessed.taken = cache->guessed.put = 0;
    cache->next_trial.open = false;
}

void hr_pager_rest(hr_cache *cache) {
    forget_guesses(cache);
    while (cache->loading)
        collect(cache, true);
}

/* ---- Requests ------------------------------------------------------------------------------ */

void hr_pager_open(hr_cache *cache, uint32_t layer, const uint32_t *ids, size_t count) {
    assert(!cache->pins);
    forget_guesses(cache);
    cache->layer = layer;
    cache->ready.taken = cache->ready.put = 0;
    cache->error.status = HR_OK;
    for (size_t i = 0; i < count; i++) {
        hr_entry *e = entry_at(cache, layer, ids[i]);
        if (e->lifted) continue;
        set_pinned(cache, e, true);
        cache->awaited += e->presence == HR_LOADING;
        if (e->presence == HR_CACHED) cache->ready.ids[cache->ready.put++] = ids[i];
        if (e->presence == HR_ABSENT) cache->absent.ids[cache->absent.put++] = ids[i];
    }
}

/* Returns the misses. */
static size_t count_demand(hr_cache *cache, const hr_demand *demand) {
    size_t misses = 0;
    for (size_t i = 0; i < demand->count; i++) {
        hr_entry *e = entry_at(cache, demand->layer, demand->ids[i]);
        e->uses += demand->uses[i];
        if (e->lifted) continue;
        bool missed = e->presence == HR_ABSENT || e->early;
        misses += missed;
        cache->counts.hits += !missed;
        cache->counts.good_guesses += e->presence != HR_ABSENT && e->early;
        e->early = false;
    }
    cache->counts.misses += misses;
    return misses;
}

void hr_cache_request(hr_cache *cache, const hr_demand *demand) {
    cache->trial = cache->next_trial;
    cache->trial.open &= demand->layer == cache->layer + 1;
    cache->trial.misses = count_demand(cache, demand);
    cache->rows = demand->rows;
    hr_pager_open(cache, demand->layer, demand->ids, demand->count);
    if (cache->trace) hr_trace_add(cache->trace, demand, &cache->error);
    hr_policy_observe(cache->policy, demand);
    for (size_t i = 0; i < demand->count; i++) {
        const hr_entry *e = entry_at(cache, demand->layer, demand->ids[i]);
        if (!e->lifted) hr_policy_keep(cache->policy, (size_t)(e - cache->entries), true);
    }
    hr_pager_evict(cache, cache->rack_of[demand->layer]);
    advance(cache, false);
}

bool hr_cache_take(hr_cache *cache, bool wait, hr_expert *expert) {
    advance(cache, wait);
    if (!is_waiting(&cache->ready) || cache->error.status) return false;
    expert->id = cache->ready.ids[cache->ready.taken++];
    hr_rack_view(cache->rack_of[cache->layer], entry_at(cache, cache->layer, expert->id), expert);
    return true;
}

void hr_cache_release(hr_cache *cache, uint32_t id) {
    set_pinned(cache, entry_at(cache, cache->layer, id), false);
}

bool hr_cache_finish(hr_cache *cache, hr_error *err) {
    while (cache->awaited)
        collect(cache, true);
    cache->absent.taken = cache->absent.put = 0;
    for (uint32_t id = 0; cache->pins; id++)
        if (entry_at(cache, cache->layer, id)->pinned) hr_cache_release(cache, id);
    if (cache->trial.open)
        hr_foresight_charge(&cache->foresight, cache->trial.width, cache->trial.seconds,
                            cache->trial.misses);
    cache->trial.open = false;
    if (cache->error.status && err) *err = cache->error;
    return !cache->error.status;
}

/* ---- Rule 7 -------------------------------------------------------------------------------- */

void hr_cache_lift(hr_cache *cache, size_t index) {
    hr_entry *e = &cache->entries[index];
    const hr_rack *rack = rack_of(cache, e);
    e->lifted = true;
    if (rack->limit < rack->experts) hr_policy_keep(cache->policy, index, false);
    review(cache, e);
}

bool hr_cache_lower(hr_cache *cache, size_t index, hr_expert *room) {
    hr_entry *e = &cache->entries[index];
    hr_rack *rack = rack_of(cache, e);
    e->lifted = false;
    if (!e->slot && !room) return false;
    hr_policy_keep(cache->policy, index, true);
    review(cache, e);
    hr_pager_evict(cache, rack);
    if (e->slot || !hr_policy_kept(cache->policy)[index] || !hr_rack_take(rack, e)) return false;
    e->presence = HR_CACHED;
    e->early = false;
    return hr_cache_peek(cache, index, room);
}
