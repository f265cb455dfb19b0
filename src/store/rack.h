/* Private to the cache: the memory that holds experts.
 *
 * The layers whose experts have the same types share a rack of equal slots. Slots fill from the
 * bottom with no holes, so that a rack shrinks by whole huge pages. A spare slot may be taken for
 * another expert at any time, but until then its holder is as good as any other.
 */
#ifndef HR_STORE_RACK_H
#define HR_STORE_RACK_H

#include <sys/queue.h>

#include "base/pages.h"
#include "store/cache.h"

enum { HR_RANGES = HR_EXPERT_PARTS * HR_PLANES };

typedef enum hr_presence { HR_ABSENT, HR_LOADING, HR_CACHED } hr_presence;

typedef struct hr_entry {
    hr_place place[HR_RANGES];
    struct hr_slot *slot; /* NULL while absent */
    uint64_t uses;
    uint8_t presence;
    bool pinned;   /* by the open request */
    bool expected; /* by the last guess */
    bool early;    /* a guess read it, and nobody has asked for it since */
    bool lifted;
} hr_entry;

typedef struct hr_slot {
    TAILQ_ENTRY(hr_slot) link;
    hr_entry *holder; /* NULL after a failed read */
    bool spare;
} hr_slot;

/* How an expert lies in its slot. Ranges that follow one another in a file share a read. */
typedef struct hr_slot_shape {
    hr_layout layout[HR_EXPERT_PARTS];
    size_t read_bytes[HR_RANGES]; /* 0 for a range that is empty or part of an earlier read */
    size_t read_at[HR_RANGES];
    size_t read_of[HR_RANGES]; /* the range whose read brings this one */
    size_t bytes;
} hr_slot_shape;

typedef struct hr_rack {
    hr_slot_shape shape;
    hr_leftovers *leftovers;      /* the cache's */
    size_t experts, least;        /* the most and the fewest slots that make sense */
    size_t used, limit, reserved; /* used <= limit <= reserved */
    uint8_t *memory;
    hr_card *card;
    size_t locked; /* the first slots; they are resident, used or not */
    hr_slot *slots;
    TAILQ_HEAD(, hr_slot) spares; /* the first goes first */
} hr_rack;

/* Fills in the places of a layer's entries, and the shape of their slots. The catalogue's file 0 is
 * the reader's `first_file`. */
bool hr_rack_find(const hr_catalogue *catalogue, int layer, uint32_t first_file, hr_entry *entries,
                  hr_slot_shape *shape, hr_error *err);

/* The most that is resident of a rack with so many slots. */
size_t hr_rack_bytes(const hr_rack *rack, size_t slots);

/* Both empty the rack. No read may be in flight. */
bool hr_rack_reserve(hr_rack *rack, size_t slots, hr_error *err);
void hr_rack_free(hr_rack *rack);

/* Gives up spare slots, of which there must be enough, until `limit` are used. Moves experts, so
 * none may be pinned or loading. */
void hr_rack_shrink(hr_rack *rack);

void hr_rack_lock(hr_rack *rack, hr_card *card);

/* Gives an absent expert a new or a spare slot. False if there is none. */
bool hr_rack_take(hr_rack *rack, hr_entry *entry);
void hr_rack_set_spare(hr_rack *rack, hr_slot *slot, bool spare);

/* Makes an expert absent. Its slot is the next to be taken. */
void hr_rack_vacate(hr_rack *rack, hr_entry *entry);

/* For an expert with a slot: the reads that bring it, and its matrices once they have. */
size_t hr_rack_reads(const hr_rack *rack, const hr_entry *entry, hr_read reads[HR_RANGES]);
void hr_rack_view(const hr_rack *rack, const hr_entry *entry, hr_expert *expert);

#endif
