/* The numbered rules are vram.h's. */
#include "store/vram.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

#include "store/lift.h"

enum { NOBODY = -1, SPARE_ROUTES = 3 }; /* a layer's copies, and those of the two before it */

typedef struct slot {
    TAILQ_ENTRY(slot) link; /* while it is spare */
    struct bank *bank;
    hr_spot spot;
    int32_t holder;
    uint32_t loans;    /* that overlap it */
    uint64_t freed_at; /* the count of handovers */
} slot;

/* The slots of one shape. */
typedef struct bank {
    hr_vram_shape shape;
    size_t slots, spare_count; /* under no loan */
    TAILQ_HEAD(, slot) spares; /* the longest spare first */
} bank;

typedef struct loan {
    size_t start, end;
} loan;

struct hr_vram {
    hr_card *card;
    hr_cache *cache;
    hr_policy *policy;
    hr_cache_geometry geometry;
    hr_cache_sizes sizes;
    bank *banks, *bank_of[HR_MAX_LAYERS + 1];
    size_t bank_count;

    uint8_t *memory;
    size_t bytes;
    slot *slots; /* by address */
    size_t slot_count;
    loan *loans; /* the highest first */
    size_t loan_count, loan_capacity;

    hr_spot *table;
    size_t held;
    hr_edit edits[HR_MOST_EDITS];
    size_t edit_count;
    uint64_t handovers, finished; /* rule 1 */
    uint64_t hits;
};

static size_t expert_count(const hr_vram *v) {
    return (size_t)v->geometry.layers * v->geometry.experts;
}

static size_t least_slots(const hr_vram *v) {
    return (size_t)SPARE_ROUTES * v->geometry.routes;
}

static uint32_t group_of(const hr_vram *v, const bank *b) {
    return (uint32_t)(b - v->banks);
}

/* ---- Making -------------------------------------------------------------------------------- */

static bank *bank_for(hr_vram *v, uint32_t layer) {
    hr_vram_shape shape = {0};
    for (hr_expert_part part = 0; part < HR_EXPERT_PARTS; part++) {
        shape.layout[part] = *hr_cache_layout(v->cache, layer, part);
        for (hr_plane plane = 0; plane < HR_PLANES; plane++) {
            shape.at[part][plane] = shape.bytes;
            shape.bytes += hr_lifted_span(hr_plane_bytes(&shape.layout[part], plane));
        }
    }
    for (bank *b = v->banks; b < v->banks + v->bank_count; b++)
        if (memcmp(b->shape.layout, shape.layout, sizeof shape.layout) == 0) return b;
    v->banks[v->bank_count].shape = shape;
    v->sizes.least += least_slots(v) * shape.bytes;
    return &v->banks[v->bank_count++];
}

hr_vram *hr_vram_create(hr_card *card, hr_cache *cache, hr_error *err) {
    hr_vram *v = hr_alloc(1, sizeof *v, err);
    if (!v) return NULL;
    hr_cache_geometry g = hr_cache_get_geometry(cache);
    *v = (hr_vram){card, cache, .geometry = g, .sizes.least = HR_CARD_UNIT};
    if (!(v->policy = hr_policy_create(g.layers, g.experts, g.routes, err)) ||
        !(v->banks = hr_alloc(g.layers, sizeof *v->banks, err)) ||
        !(v->table = hr_alloc(expert_count(v), sizeof *v->table, err))) {
        hr_vram_destroy(v);
        return NULL;
    }
    for (uint32_t layer = 0; layer < g.layers; layer++) {
        const bank *b = v->bank_of[layer] = bank_for(v, layer);
        hr_policy_add_layer(v->policy, group_of(v, b));
        v->sizes.full += g.experts * b->shape.bytes;
    }
    v->sizes.full += v->sizes.least;
    return v;
}

void hr_vram_destroy(hr_vram *vram) {
    if (!vram) return;
    hr_vram_unload(vram);
    hr_policy_destroy(vram->policy);
    free(vram->banks);
    free(vram->table);
    free(vram->loans);
    free(vram);
}

hr_cache_sizes hr_vram_get_sizes(const hr_vram *vram) {
    return vram->sizes;
}

const hr_vram_shape *hr_vram_shape_of(const hr_vram *vram, uint32_t layer) {
    return &vram->bank_of[layer]->shape;
}

/* ---- Slots --------------------------------------------------------------------------------- */

static size_t start_of(const slot *s) {
    return (size_t)s->spot * HR_CARD_UNIT;
}

/* The first that ends after `offset`. */
static slot *slot_from(const hr_vram *v, size_t offset) {
    size_t low = 0, high = v->slot_count;
    while (low < high) {
        const slot *middle = &v->slots[(low + high) / 2];
        if (start_of(middle) + middle->bank->shape.bytes > offset)
            high = (low + high) / 2;
        else
            low = (low + high) / 2 + 1;
    }
    return &v->slots[low];
}

static slot *slot_at(const hr_vram *v, hr_spot spot) {
    return slot_from(v, (size_t)spot * HR_CARD_UNIT);
}

static void make_spare(hr_vram *v, slot *s) {
    s->holder = NOBODY;
    s->freed_at = v->handovers;
    if (s->loans) return;
    TAILQ_INSERT_TAIL(&s->bank->spares, s, link);
    s->bank->spare_count++;
}

static void unlist(slot *s) {
    TAILQ_REMOVE(&s->bank->spares, s, link);
    s->bank->spare_count--;
}

static bool deal(hr_vram *v, bank *b, size_t *end) {
    if (*end + b->shape.bytes > v->bytes) return false;
    slot *s = &v->slots[v->slot_count++];
    *s = (slot){.bank = b, .spot = (hr_spot)(*end / HR_CARD_UNIT)};
    *end += b->shape.bytes;
    b->slots++;
    make_spare(v, s);
    return true;
}

bool hr_vram_reserve(hr_vram *vram, size_t bytes, hr_error *err) {
    hr_vram *v = vram;
    assert(!v->memory && bytes >= v->sizes.least);
    v->bytes = bytes / HR_CARD_UNIT * HR_CARD_UNIT;
    size_t least = v->bank_count * least_slots(v), end = HR_CARD_UNIT;
    if (!(v->slots = hr_alloc(least + expert_count(v), sizeof *v->slots, err)) ||
        !(v->memory = v->card->allocate(v->card, v->bytes, err))) {
        hr_vram_unload(v);
        return false;
    }
    for (bank *b = v->banks; b < v->banks + v->bank_count; b++) {
        *b = (bank){.shape = b->shape};
        TAILQ_INIT(&b->spares);
    }
    for (size_t i = 0; i < least; i++)
        deal(v, &v->banks[i % v->bank_count], &end);
    for (size_t i = 0; i < expert_count(v) && deal(v, v->bank_of[i % v->geometry.layers], &end);)
        i++;
    hr_vram_turn(v, true);
    return true;
}

static void set_spot(hr_vram *v, size_t index, hr_spot spot) {
    v->held += (size_t)(spot != 0) - (v->table[index] != 0);
    v->table[index] = spot;
    hr_policy_keep(v->policy, index, spot);
    if (v->edit_count < HR_MOST_EDITS) v->edits[v->edit_count] = (hr_edit){(uint32_t)index, spot};
    v->edit_count++;
}

void hr_vram_unload(hr_vram *vram) {
    assert(!vram->loan_count);
    for (size_t index = 0; vram->held; index++) {
        if (!vram->table[index]) continue;
        set_spot(vram, index, 0);
        hr_cache_lower(vram->cache, index, NULL);
    }
    if (vram->memory) vram->card->free(vram->card, vram->memory);
    free(vram->slots);
    vram->memory = NULL;
    vram->slots = NULL;
    vram->slot_count = 0;
}

/* ---- The table ----------------------------------------------------------------------------- */

uint8_t *hr_vram_address(const hr_vram *vram, hr_spot spot) {
    return vram->memory + (size_t)spot * HR_CARD_UNIT;
}

const hr_spot *hr_vram_table(const hr_vram *vram) {
    return vram->table;
}

bool hr_vram_holds_all(const hr_vram *vram) {
    return vram->held == expert_count(vram);
}

bool hr_vram_could_hold_all(const hr_vram *vram) {
    size_t slots = 0;
    for (size_t i = 0; i < vram->bank_count; i++)
        slots += vram->banks[i].slots - least_slots(vram);
    return slots == expert_count(vram);
}

size_t hr_vram_edits(hr_vram *vram, hr_edit *edits) {
    size_t count = vram->edit_count;
    /* An expert may come and go between two handovers, and edits are applied in no order. */
    for (size_t i = 0; edits && count <= HR_MOST_EDITS && i < count; i++)
        edits[i] = (hr_edit){vram->edits[i].index, vram->table[vram->edits[i].index]};
    vram->edit_count = 0;
    vram->handovers++;
    return count;
}

void hr_vram_turn(hr_vram *vram, bool idle) {
    vram->handovers += idle;
    vram->finished = vram->handovers;
}

/* ---- Traffic ------------------------------------------------------------------------------- */

void hr_vram_note(hr_vram *vram, const hr_demand *demand, size_t hits) {
    hr_policy_observe(vram->policy, demand);
    vram->hits += hits;
}

void hr_vram_count_hits(hr_vram *vram, size_t hits) {
    vram->hits += hits;
}

uint64_t hr_vram_hits(const hr_vram *vram) {
    return vram ? vram->hits : 0;
}

double hr_vram_worth(const hr_vram *vram, size_t index) {
    return hr_policy_worth(vram->policy, index);
}

double hr_vram_price(hr_vram *vram, uint32_t layer) {
    const bank *b = vram->bank_of[layer];
    size_t index;
    if (b->spare_count > least_slots(vram)) return -1;
    return hr_policy_coldest(vram->policy, group_of(vram, b), &index) ? hr_vram_worth(vram, index)
                                                                      : 1;
}

hr_spot hr_vram_take(hr_vram *vram, uint32_t layer) {
    slot *s = TAILQ_FIRST(&vram->bank_of[layer]->spares);
    if (!s || s->freed_at >= vram->finished) return 0;
    unlist(s);
    return s->spot;
}

void hr_vram_admit(hr_vram *vram, size_t index, hr_spot spot) {
    assert(!vram->table[index]);
    slot_at(vram, spot)->holder = (int32_t)index;
    set_spot(vram, index, spot);
    hr_cache_lift(vram->cache, index);
}

void hr_vram_put_back(hr_vram *vram, hr_spot spot) {
    make_spare(vram, slot_at(vram, spot));
}

static void move(hr_vram *v, const bank *b, const hr_expert *in_ram, hr_spot spot, bool up) {
    for (hr_expert_part part = 0; part < HR_EXPERT_PARTS; part++)
        for (hr_plane plane = 0; plane < hr_types[b->shape.layout[part].type].planes; plane++) {
            uint8_t *above = hr_vram_address(v, spot) + b->shape.at[part][plane];
            uint8_t *below = (uint8_t *)in_ram->part[part].plane[plane];
            v->card->move(v->card, up ? above : below, up ? below : above,
                          hr_plane_bytes(&b->shape.layout[part], plane));
        }
}

void hr_vram_move_in(hr_vram *vram, uint32_t layer, const hr_expert *expert, hr_spot spot) {
    move(vram, vram->bank_of[layer], expert, spot, true);
}

/* If the way back fails, so does every later pass, and nobody reads what RAM got. */
static bool evict(hr_vram *v, const bank *b) {
    size_t index;
    if (!hr_policy_coldest(v->policy, group_of(v, b), &index)) return false;
    slot *s = slot_at(v, v->table[index]);
    hr_expert room = {0};
    if (hr_cache_lower(v->cache, index, hr_cache_is_whole(v->cache) ? NULL : &room)) {
        move(v, b, &room, s->spot, false);
        v->card->settle(v->card, NULL);
    }
    set_spot(v, index, 0);
    make_spare(v, s);
    return true;
}

void hr_vram_clear(hr_vram *vram, uint32_t layer, size_t more) {
    const bank *b = vram->bank_of[layer];
    size_t wanted = least_slots(vram) + HR_MIN(more, b->slots / 3);
    while (b->spare_count < wanted && evict(vram, b)) {
    }
}

/* ---- Filling ------------------------------------------------------------------------------- */

typedef struct filling {
    hr_vram *vram;
    hr_meter *meter;
} filling;

static bool fill_one(void *user, uint32_t layer, const hr_expert *expert, hr_error *err) {
    const filling *f = user;
    hr_vram *v = f->vram;
    hr_spot spot = hr_vram_take(v, layer);
    hr_vram_move_in(v, layer, expert, spot);
    hr_vram_admit(v, (size_t)layer * v->geometry.experts + expert->id, spot);
    return v->card->settle(v->card, err) &&
           (!f->meter || hr_meter_add(f->meter, hr_expert_bytes(expert), err));
}

bool hr_vram_fill(hr_vram *vram, const uint32_t *ranked, size_t count, hr_meter *meter,
                  hr_error *err) {
    hr_vram *v = vram;
    hr_cache_geometry g = v->geometry;
    size_t promised[HR_MAX_LAYERS + 1] = {0};
    bool *chosen = hr_alloc(expert_count(v), sizeof *chosen, err), ok = chosen;
    for (size_t i = 0; ok && i < count + expert_count(v); i++) {
        size_t turn = i - count;
        size_t index = i < count ? ranked[i] : turn % g.layers * g.experts + turn / g.layers;
        const bank *b = v->bank_of[index / g.experts];
        if (chosen[index] || promised[group_of(v, b)] + least_slots(v) >= b->slots) continue;
        promised[group_of(v, b)]++;
        chosen[index] = true;
    }
    for (size_t rank = 0; ok && rank < count; rank++) {
        hr_policy_seed(v->policy, ranked[rank], 1 - (float)rank / (float)count);
        hr_policy_keep(v->policy, ranked[rank], false);
    }
    for (uint32_t layer = 0; ok && layer < g.layers; layer++)
        ok = hr_cache_visit(v->cache, layer, chosen + (size_t)layer * g.experts, fill_one,
                            &(filling){v, meter}, err);
    free(chosen);
    return ok;
}

/* ---- Loans --------------------------------------------------------------------------------- */

/* Its expert takes the place of the coldest, unless it is the coldest. */
static void move_out(hr_vram *v, slot *s) {
    bank *b = s->bank;
    while (s->holder != NOBODY && b->spare_count <= least_slots(v))
        evict(v, b);
    if (s->holder == NOBODY) return;
    slot *to = TAILQ_FIRST(&b->spares);
    unlist(to);
    v->card->move(v->card, hr_vram_address(v, to->spot), hr_vram_address(v, s->spot),
                  b->shape.bytes);
    to->holder = s->holder;
    s->holder = NOBODY;
    set_spot(v, (size_t)to->holder, to->spot);
}

static size_t top_of_gap(const hr_vram *v, size_t above) {
    return above ? v->loans[above - 1].start : v->bytes;
}

/* The tightest gap between loans, so that pages do not split the place of a larger state; else the
 * room below them all. A gap goes by the number of loans above it. */
static size_t best_gap(const hr_vram *v, size_t bytes) {
    size_t best = v->loan_count, least = SIZE_MAX;
    for (size_t at = 0; at < v->loan_count; at++) {
        size_t gap = top_of_gap(v, at) - v->loans[at].end;
        if (gap < bytes || gap >= least) continue;
        least = gap;
        best = at;
    }
    return best;
}

uint8_t *hr_vram_lend(hr_vram *vram, size_t bytes) {
    hr_vram *v = vram;
    bytes = hr_round_up(HR_MAX(bytes, 1), HR_CARD_UNIT);
    size_t at = best_gap(v, bytes), top = top_of_gap(v, at);
    if (top - v->sizes.least < bytes ||
        !hr_grow(&v->loans, &v->loan_capacity, v->loan_count + 1, sizeof *v->loans, NULL))
        return NULL;
    memmove(v->loans + at + 1, v->loans + at, (v->loan_count++ - at) * sizeof *v->loans);
    v->loans[at] = (loan){top - bytes, top};

    slot *first = slot_from(v, top - bytes), *end = first;
    for (; end < v->slots + v->slot_count && start_of(end) < top; end++) {
        if (end->loans++) continue;
        end->bank->slots--;
        if (end->holder == NOBODY) unlist(end);
    }
    for (slot *s = first; s < end; s++)
        move_out(v, s);
    for (const bank *b = v->banks; b < v->banks + v->bank_count; b++)
        while (b->spare_count < least_slots(v) && evict(v, b)) {
        }
    v->card->settle(v->card, NULL);
    return v->memory + top - bytes;
}

void hr_vram_repay(hr_vram *vram, const uint8_t *memory) {
    hr_vram *v = vram;
    loan *l = v->loans;
    while (v->memory + l->start != memory)
        l++;
    for (slot *s = slot_from(v, l->start); s < v->slots + v->slot_count && start_of(s) < l->end;
         s++) {
        if (--s->loans) continue;
        s->bank->slots++;
        make_spare(v, s);
    }
    memmove(l, l + 1, (size_t)(v->loans + --v->loan_count - l) * sizeof *l);
}
