/* Private to the cache: what cache.c, which sizes it, shares with request.c, which runs it. */
#ifndef HR_STORE_PAGER_H
#define HR_STORE_PAGER_H

#include "store/foresight.h"
#include "store/rack.h"
#include "store/trace.h"

/* Experts being read at once: at most, and enough for a disk's full speed. */
enum { HR_MAX_LOADS = 128, HR_BUSY_LOADS = 4 };

typedef struct hr_load {
    hr_entry *expert; /* NULL while idle */
    size_t reads_left;
    bool guess, failed;
    hr_read reads[HR_RANGES];
} hr_load;

typedef struct hr_id_queue {
    uint32_t ids[HR_MAX_EXPERTS];
    size_t taken, put;
} hr_id_queue;

/* What one layer's reads cost with one width of guess. */
typedef struct hr_trial {
    bool open;
    hr_width width;
    double seconds;
    size_t misses;
} hr_trial;

struct hr_cache {
    hr_reader *reader;
    hr_policy *policy;
    hr_trace *trace;
    uint32_t layers, experts, routes;
    hr_entry *entries; /* [layers][experts] */
    hr_rack *racks, *rack_of[HR_MAX_LAYERS + 1];
    uint32_t rack_count;
    hr_cache_sizes sizes;
    hr_cache_counts counts;
    hr_load loads[HR_MAX_LOADS];
    size_t loading;
    hr_leftovers leftovers;

    /* The open request, or else the last. */
    uint32_t layer, rows;
    hr_id_queue absent, ready;
    size_t awaited; /* loads that are pinned */
    size_t pins;
    hr_error error;

    /* The guess at layer + 1. */
    hr_look_ahead look_ahead;
    bool eager;
    hr_id_queue guessed;
    hr_foresight foresight;
    hr_trial trial, next_trial;
};

/* Lets go of the experts that the policy gives up from a rack. */
void hr_pager_evict(hr_cache *cache, const hr_rack *rack);

/* Outside a request: waits for the guesses, and forgets them. */
void hr_pager_rest(hr_cache *cache);

/* A request that the policy and the counters do not see. */
void hr_pager_open(hr_cache *cache, uint32_t layer, const uint32_t *ids, size_t count);

#endif
