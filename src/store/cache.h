/* The expert cache: a read-only pager whose pages are experts.
 *
 * A pass requests the experts that a layer's router chose, takes each as it becomes ready, and
 * releases it when done. Hits are ready at once, so they compute while the misses load. A request
 * may name more experts than there are slots: each release lets another miss start. Meanwhile the
 * pass may guess at the next layer's experts, which then load while the layers between compute.
 *
 * An expert is ABSENT, LOADING or CACHED. It is pinned from request to release, expected from a
 * guess to the next request, and kept for as long as the policy says.
 *   1. An expert that is loading, pinned, expected or kept holds on to its slot; all other slots
 *      are spare. A read takes only a spare slot, so a guess never pushes out a kept expert.
 *   2. No guess starts while a demanded read waits to start, or is in flight. An eager cache
 *      lets guesses join those in flight, until the disk is busy.
 *   3. What is kept depends on requests and sizes alone, never on guesses or on timing.
 *   4. An expert whose read failed goes back to ABSENT; nobody sees its bytes.
 *   5. Outside a request nothing is pinned and the cache may be resized. Guesses may be in flight.
 *   6. The cache's resident bytes never exceed what hr_cache_resize was last given.
 *   7. An expert that is lifted, into a card's memory, is neither requested nor guessed. It is kept
 *      only by a cache that has a slot for every expert.
 */
#ifndef HR_STORE_CACHE_H
#define HR_STORE_CACHE_H

#include "store/card.h"
#include "store/policy.h"
#include "store/weights.h"

typedef struct hr_cache hr_cache;

typedef struct hr_expert {
    uint32_t id;
    hr_matrix part[HR_EXPERT_PARTS];
    bool locked; /* a card can read it */
} hr_expert;

static inline size_t hr_expert_bytes(const hr_expert *expert) {
    return hr_layout_bytes(&expert->part[HR_GATE].layout) +
           hr_layout_bytes(&expert->part[HR_UP].layout) +
           hr_layout_bytes(&expert->part[HR_DOWN].layout);
}

typedef struct hr_cache_geometry {
    uint32_t layers, experts, routes; /* a drafter's layer included */
} hr_cache_geometry;

typedef struct hr_cache_sizes {
    size_t least;   /* bytes of the smallest cache that works */
    size_t full;    /* bytes of one that holds every expert */
    uint64_t files; /* bytes of all experts on disk */
} hr_cache_sizes;

typedef struct hr_cache_counts {
    uint64_t hits, misses;          /* an expert that a guess brought is a miss */
    uint64_t guesses, good_guesses; /* experts read early, and those that were then requested */
} hr_cache_counts;

typedef enum hr_look_ahead { HR_LOOK_AUTO, HR_LOOK_ALWAYS, HR_LOOK_NEVER } hr_look_ahead;

/* Finds every expert in the catalogue. A dense model gets a cache of none. */
hr_cache *hr_cache_create(const hr_catalogue *catalogue, hr_reader *reader, hr_error *err);
void hr_cache_destroy(hr_cache *cache);

/* These two come before hr_cache_reserve. The first appends one layer past the trunk, for a
 * drafter. Its catalogue has as many experts, and its file 0 is the reader's `first_file`. */
bool hr_cache_add_layer(hr_cache *cache, const hr_catalogue *catalogue, int layer,
                        uint32_t first_file, hr_error *err);
void hr_cache_configure(hr_cache *cache, hr_policy_kind policy, hr_look_ahead look_ahead);

/* Logs requests from now on, unless it does already. `path` must outlive the cache. */
bool hr_cache_trace(hr_cache *cache, const char *path, hr_error *err);

bool hr_cache_traces(const hr_cache *cache);
hr_cache_geometry hr_cache_get_geometry(const hr_cache *cache);
hr_cache_sizes hr_cache_get_sizes(const hr_cache *cache);
hr_cache_counts hr_cache_get_counts(const hr_cache *cache);
const hr_layout *hr_cache_layout(const hr_cache *cache, uint32_t layer, hr_expert_part part);

/* Which of a layer's experts are kept. */
const bool *hr_cache_kept(const hr_cache *cache, uint32_t layer);

/* True if expert number layer * experts + id is in memory. Gives the rows that have chosen it. */
bool hr_cache_holds(const hr_cache *cache, size_t index, uint64_t *uses);

/* Takes address space for a cache of up to `bytes`, and empties it. */
bool hr_cache_reserve(hr_cache *cache, size_t bytes, hr_error *err);

/* `bytes` is at least sizes.least. Shrinking drops the coldest experts and frees their memory. */
void hr_cache_resize(hr_cache *cache, size_t bytes);

/* Mappings that lie in room which the cache has yet to fill. It drops them before it grows. */
struct hr_leftovers *hr_cache_leftovers(hr_cache *cache);

/* Reads as many of the `ranked` experts (layer * experts + id, hottest first) as fit, without
 * counting misses; into a cache of sizes.full, or with `any`, others too. Corrects the meter's
 * total. */
bool hr_cache_fill(hr_cache *cache, const uint32_t *ranked, size_t count, bool any, hr_meter *meter,
                   hr_error *err);

/* Shows each of a layer's `chosen` experts to `visit`, likewise without counting. */
typedef bool hr_visit_fn(void *user, uint32_t layer, const hr_expert *expert, hr_error *err);
bool hr_cache_visit(hr_cache *cache, uint32_t layer, const bool *chosen, hr_visit_fn *visit,
                    void *user, hr_error *err);

/* Opens a request, and starts reading the experts that are absent. */
void hr_cache_request(hr_cache *cache, const hr_demand *demand);

/* Once in a request: how many of the next layer's experts are worth guessing for each row, at most
 * twice its routes. Unless that is 0, guess at once; the likeliest first, repeats allowed. */
uint32_t hr_cache_look_ahead(hr_cache *cache);
void hr_cache_guess(hr_cache *cache, const uint32_t *ids, size_t count);

/* Books finished reads and starts waiting ones. Nothing else does between two takes. */
void hr_cache_poll(hr_cache *cache);

/* Hands over a ready expert. False if none is left, if a read failed or, without `wait`, if none
 * is ready yet. Wait only after releasing all others: a miss may need their slots. */
bool hr_cache_take(hr_cache *cache, bool wait, hr_expert *expert);
void hr_cache_release(hr_cache *cache, uint32_t id);

/* Closes the request, however far it got. Fails if one of its reads did. */
bool hr_cache_finish(hr_cache *cache, hr_error *err);

/* ---- Beneath a card ------------------------------------------------------------------------ */

/* Lets guesses join demanded reads (rule 2). A card is too quick to hide a read, so its disk had
 * better never rest. The CPU fares better without: a guess can hold up the read that it joins. */
void hr_cache_make_eager(hr_cache *cache);

/* Locks the slots in use, and some more. The card must outlive the cache. Not during a pass. */
void hr_cache_lock(hr_cache *cache, hr_card *card);

/* Every expert has its slot, so no slot is ever written again. */
bool hr_cache_is_whole(const hr_cache *cache);

/* An expert that is in memory. Unless the cache is whole, the next request may overwrite it. */
bool hr_cache_peek(const hr_cache *cache, size_t index, hr_expert *expert);

/* For what never comes to a request: the rows that chose an expert, and peeks that were used. */
void hr_cache_count_hits(hr_cache *cache, size_t hits);
void hr_cache_count_uses(hr_cache *cache, size_t index, uint32_t uses);

/* Rule 7. If an expert that is lowered is absent and worth keeping, and there is `room` to say
 * where, it gets a slot and the result is true: the caller then writes it, before any other call.
 */
void hr_cache_lift(hr_cache *cache, size_t index);
bool hr_cache_lower(hr_cache *cache, size_t index, hr_expert *room);

#endif
