/* The pool in a card's memory: slots for the hottest experts, and loans at their expense.
 *
 * Slots of all shapes are dealt over the pool in turn, so a loan, wherever it lies, takes from each
 * shape alike. The card has a copy of the table that says where each expert is. While a pass runs,
 * that copy follows by edits, which the card sees some time after they were made.
 *
 * A slot is HELD by an expert, SPARE, TAKEN by the caller, or under a loan.
 *   1. A spare slot is taken only after the card has seen the edit that freed it, and has finished
 *      the layer in which it did.
 *   2. An expert that is held here is lifted in the RAM cache, which need not keep it.
 *   3. Loans begin and end while the card is idle, and never cover the first few slots of a shape.
 */
#ifndef HR_STORE_VRAM_H
#define HR_STORE_VRAM_H

#include "store/cache.h"

typedef struct hr_vram hr_vram;

/* A slot's offset in the pool, in HR_CARD_UNITs; 0 for none. */
typedef uint32_t hr_spot;

/* An expert's index is layer * experts + id. */
typedef struct hr_edit {
    uint32_t index;
    hr_spot spot;
} hr_edit;

enum { HR_MOST_EDITS = 256 };

/* How an expert lies in a slot. */
typedef struct hr_vram_shape {
    hr_layout layout[HR_EXPERT_PARTS];
    size_t at[HR_EXPERT_PARTS][HR_PLANES];
    size_t bytes;
} hr_vram_shape;

/* The cache has all its layers by now. */
hr_vram *hr_vram_create(hr_card *card, hr_cache *cache, hr_error *err);
void hr_vram_destroy(hr_vram *vram);

hr_cache_sizes hr_vram_get_sizes(const hr_vram *vram);
const hr_vram_shape *hr_vram_shape_of(const hr_vram *vram, uint32_t layer);

/* Takes a pool of at least sizes.least from the card, and gives it back. No loan may be open. */
bool hr_vram_reserve(hr_vram *vram, size_t bytes, hr_error *err);
void hr_vram_unload(hr_vram *vram);

/* Brings in as many experts as fit: the `ranked` ones or, if that is NULL, any. */
bool hr_vram_fill(hr_vram *vram, const uint32_t *ranked, size_t count, hr_meter *meter,
                  hr_error *err);

/* NULL if there is no room. The memory is not zeroed. */
uint8_t *hr_vram_lend(hr_vram *vram, size_t bytes);
void hr_vram_repay(hr_vram *vram, const uint8_t *memory);

/* ---- The table ----------------------------------------------------------------------------- */

uint8_t *hr_vram_address(const hr_vram *vram, hr_spot spot);
const hr_spot *hr_vram_table(const hr_vram *vram); /* by index */
bool hr_vram_holds_all(const hr_vram *vram);
bool hr_vram_could_hold_all(const hr_vram *vram); /* beside the present loans */

/* Hands over the edits since the last call. If there are more than HR_MOST_EDITS, or if `edits` is
 * NULL, only counts them: the caller sends the whole table. */
size_t hr_vram_edits(hr_vram *vram, hr_edit *edits);

/* The card has finished with every layer for which edits were handed over. If it is `idle`, it will
 * also see the later ones before it looks at the table again. */
void hr_vram_turn(hr_vram *vram, bool idle);

/* ---- Traffic ------------------------------------------------------------------------------- */

/* Learns from a demand, and counts its `hits`. */
void hr_vram_note(hr_vram *vram, const hr_demand *demand, size_t hits);
void hr_vram_count_hits(hr_vram *vram, size_t hits);
uint64_t hr_vram_hits(const hr_vram *vram);

/* The chance that an expert is chosen next, and the same for the one that would make way for it:
 * below 0 while more slots are spare than decoding needs. */
double hr_vram_worth(const hr_vram *vram, size_t index);
double hr_vram_price(hr_vram *vram, uint32_t layer);

/* A slot for an expert of that layer, or 0. It ends up admitted or put back. */
hr_spot hr_vram_take(hr_vram *vram, uint32_t layer);
void hr_vram_admit(hr_vram *vram, size_t index, hr_spot spot);
void hr_vram_put_back(hr_vram *vram, hr_spot spot);

/* Starts to move an expert from RAM into a slot. */
void hr_vram_move_in(hr_vram *vram, uint32_t layer, const hr_expert *expert, hr_spot spot);

/* Evicts until `more` slots are spare beyond those that decoding needs, or a third of all. Unless
 * RAM holds every expert, the evicted go back there, so the RAM cache must have no open request. */
void hr_vram_clear(hr_vram *vram, uint32_t layer, size_t more);

#endif
