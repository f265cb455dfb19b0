/* The expert cache: a read-only pager whose pages are experts.
 *
 * A pass requests the experts that a layer's router chose, takes each as it becomes ready, and
 * releases it when done. Hits are ready at once, so they compute while the misses load. A request
 * may name more experts than there are slots: each release lets another miss start.
 *
 * An expert is ABSENT, LOADING or CACHED, and pinned from request (or from the start of its read)
 * to release.
 *   1. A pinned expert keeps its slot. Only LOADING experts have reads in flight.
 *   2. An expert whose read failed goes back to ABSENT; nobody sees its bytes.
 *   3. Outside a request nothing is pinned, the reader is idle, and the cache may be resized.
 *   4. The cache's resident bytes never exceed what hr_cache_resize was last given.
 */
#ifndef HR_STORE_CACHE_H
#define HR_STORE_CACHE_H

#include "store/weights.h"

typedef struct hr_cache hr_cache;
typedef enum hr_expert_part { HR_GATE, HR_UP, HR_DOWN, HR_EXPERT_PARTS } hr_expert_part;

typedef struct hr_expert {
    uint32_t id;
    hr_matrix part[HR_EXPERT_PARTS];
} hr_expert;

typedef struct hr_cache_sizes {
    size_t least;   /* bytes of the smallest cache that works */
    size_t full;    /* bytes of one that holds every expert */
    uint64_t files; /* bytes of all experts on disk */
} hr_cache_sizes;

typedef struct hr_cache_counts {
    uint64_t hits, misses;
} hr_cache_counts;

/* Finds every expert in the catalogue. A dense model gets a cache of none. */
hr_cache *hr_cache_create(const hr_catalogue *catalogue, hr_reader *reader, hr_error *err);
void hr_cache_destroy(hr_cache *cache);

hr_cache_sizes hr_cache_get_sizes(const hr_cache *cache);
hr_cache_counts hr_cache_get_counts(const hr_cache *cache);
const hr_layout *hr_cache_layout(const hr_cache *cache, uint32_t layer, hr_expert_part part);

/* Takes address space for a cache of up to `bytes`, and empties it. */
bool hr_cache_reserve(hr_cache *cache, size_t bytes, hr_error *err);

/* `bytes` is at least sizes.least. Shrinking drops the coldest experts and frees their memory. */
void hr_cache_resize(hr_cache *cache, size_t bytes);

/* Reads every expert, without counting misses. For a cache of sizes.full. */
bool hr_cache_fill(hr_cache *cache, hr_meter *meter, hr_error *err);

/* Opens a request for distinct experts of one layer, and starts reading those that are absent. */
void hr_cache_request(hr_cache *cache, uint32_t layer, const uint32_t *ids, size_t count);

/* Hands over a ready expert. False if none is left, if a read failed or, without `wait`, if none
 * is ready yet. Wait only after releasing all others: a miss may need their slots. */
bool hr_cache_take(hr_cache *cache, bool wait, hr_expert *expert);
void hr_cache_release(hr_cache *cache, uint32_t id);

/* Closes the request, however far it got. Fails if one of its reads did. */
bool hr_cache_finish(hr_cache *cache, hr_error *err);

#endif
