#include "store/rack.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

/* ---- Shapes -------------------------------------------------------------------------------- */

static size_t range_bytes(const hr_slot_shape *shape, size_t range) {
    return hr_plane_bytes(&shape->layout[range / HR_PLANES], range % HR_PLANES);
}

static bool always_follows(const hr_entry *entries, size_t count, size_t range, size_t read,
                           size_t read_bytes) {
    for (const hr_entry *e = entries; e < entries + count; e++)
        if (e->place[range].file != e->place[read].file ||
            e->place[range].offset != e->place[read].offset + read_bytes)
            return false;
    return true;
}

static void plan_reads(hr_slot_shape *shape, const hr_entry *entries, size_t count) {
    for (size_t r = 0, read = 0; r < HR_RANGES; r++) {
        if (!range_bytes(shape, r)) continue;
        if (!always_follows(entries, count, r, read, shape->read_bytes[read])) read = r;
        shape->read_of[r] = read;
        shape->read_bytes[read] += range_bytes(shape, r);
    }
    for (size_t r = 0; r < HR_RANGES; r++) {
        shape->read_at[r] = shape->bytes;
        if (shape->read_bytes[r]) shape->bytes += hr_read_span(HR_SECTOR - 1, shape->read_bytes[r]);
    }
}

bool hr_rack_find(const hr_catalogue *catalogue, int layer, uint32_t first_file, hr_entry *entries,
                  hr_slot_shape *shape, hr_error *err) {
    uint32_t count = hr_catalogue_geometry(catalogue)->experts;
    memset(shape, 0, sizeof *shape);
    for (uint32_t id = 0; id < count; id++) {
        hr_tensor parts[HR_EXPERT_PARTS];
        if (!hr_catalogue_expert_parts(catalogue, layer, id, parts, err)) return false;
        for (size_t r = 0; r < HR_RANGES; r++) {
            shape->layout[r / HR_PLANES] = parts[r / HR_PLANES].layout;
            entries[id].place[r] = parts[r / HR_PLANES].place[r % HR_PLANES];
            entries[id].place[r].file += first_file;
        }
    }
    plan_reads(shape, entries, count);
    return true;
}

static uint8_t *memory_of(const hr_rack *rack, const hr_slot *slot) {
    return rack->memory + (size_t)(slot - rack->slots) * rack->shape.bytes;
}

size_t hr_rack_reads(const hr_rack *rack, const hr_entry *entry, hr_read reads[HR_RANGES]) {
    size_t count = 0;
    for (size_t r = 0; r < HR_RANGES; r++)
        if (rack->shape.read_bytes[r])
            reads[count++] =
                (hr_read){.file = entry->place[r].file,
                          .offset = entry->place[r].offset,
                          .bytes = rack->shape.read_bytes[r],
                          .buffer = memory_of(rack, entry->slot) + rack->shape.read_at[r]};
    return count;
}

void hr_rack_view(const hr_rack *rack, const hr_entry *entry, hr_expert *expert) {
    const hr_slot_shape *shape = &rack->shape;
    hr_matrix *parts = expert->part;
    expert->locked = entry->slot < rack->slots + rack->locked;
    for (size_t part = 0; part < HR_EXPERT_PARTS; part++) {
        parts[part] = (hr_matrix){.layout = shape->layout[part]};
        for (size_t p = 0; p < hr_types[shape->layout[part].type].planes; p++) {
            size_t r = part * HR_PLANES + p, read = shape->read_of[r];
            uint64_t first_sector = entry->place[read].offset / HR_SECTOR * HR_SECTOR;
            parts[part].plane[p] = memory_of(rack, entry->slot) + shape->read_at[read] +
                                   (entry->place[r].offset - first_sector);
        }
    }
}

/* ---- Locking, in stretches of whole slots: no move may span two ----------------------------- */

static size_t stretch_slots(const hr_rack *rack) {
    return hr_div_up(64 * HR_MIB, rack->shape.bytes);
}

static void unlock_past(hr_rack *rack, size_t slots) {
    while (rack->locked > slots) {
        rack->locked = (rack->locked - 1) / stretch_slots(rack) * stretch_slots(rack);
        rack->card->unlock(rack->card, memory_of(rack, rack->slots + rack->locked));
    }
}

void hr_rack_lock(hr_rack *rack, hr_card *card) {
    size_t stretch = stretch_slots(rack);
    size_t wanted = HR_MIN(hr_round_up(rack->used + stretch, stretch), rack->limit);
    if (rack->locked >= wanted) return;
    rack->card = card;
    hr_leftovers_drop(rack->leftovers);
    unlock_past(rack, rack->locked / stretch * stretch);
    for (size_t slots; (slots = HR_MIN(wanted - rack->locked, stretch)); rack->locked += slots)
        if (!card->lock(card, memory_of(rack, rack->slots + rack->locked),
                        slots * rack->shape.bytes))
            return;
}

/* ---- Slots --------------------------------------------------------------------------------- */

/* A rack is resident up to the end of the huge page that holds its last byte. */
size_t hr_rack_bytes(const hr_rack *rack, size_t slots) {
    return slots * rack->shape.bytes + HR_HUGE_PAGE;
}

static size_t mapped_bytes(const hr_rack *rack) {
    return rack->reserved * rack->shape.bytes + HR_PLANE_SLACK;
}

static void turn_out(hr_slot *slot) {
    if (!slot->holder) return;
    slot->holder->presence = HR_ABSENT;
    slot->holder->slot = NULL;
    slot->holder = NULL;
}

void hr_rack_free(hr_rack *rack) {
    unlock_past(rack, 0);
    while (rack->used)
        turn_out(&rack->slots[--rack->used]);
    hr_pages_unmap(rack->memory, mapped_bytes(rack));
    hr_leftovers_drop(rack->leftovers);
    free(rack->slots);
    *rack = (hr_rack){.shape = rack->shape,
                      .leftovers = rack->leftovers,
                      .experts = rack->experts,
                      .least = rack->least};
}

bool hr_rack_reserve(hr_rack *rack, size_t slots, hr_error *err) {
    hr_rack_free(rack);
    TAILQ_INIT(&rack->spares);
    rack->limit = rack->reserved = slots;
    return (rack->slots = hr_alloc(slots, sizeof *rack->slots, err)) &&
           (rack->memory = hr_pages_map(mapped_bytes(rack), err));
}

void hr_rack_set_spare(hr_rack *rack, hr_slot *slot, bool spare) {
    if (slot->spare == spare) return;
    slot->spare = spare;
    if (spare)
        TAILQ_INSERT_TAIL(&rack->spares, slot, link);
    else
        TAILQ_REMOVE(&rack->spares, slot, link);
}

void hr_rack_vacate(hr_rack *rack, hr_entry *entry) {
    hr_slot *slot = entry->slot;
    assert(!slot->spare);
    turn_out(slot);
    slot->spare = true;
    TAILQ_INSERT_HEAD(&rack->spares, slot, link);
}

static void move_in(hr_rack *rack, hr_slot *slot, hr_entry *entry) {
    hr_rack_set_spare(rack, slot, false);
    turn_out(slot);
    slot->holder = entry;
    entry->slot = slot;
}

bool hr_rack_take(hr_rack *rack, hr_entry *entry) {
    hr_slot *slot = TAILQ_FIRST(&rack->spares);
    if ((!slot || slot->holder) && rack->used < rack->limit) {
        hr_leftovers_drop(rack->leftovers);
        slot = &rack->slots[rack->used++];
    }
    if (slot) move_in(rack, slot, entry);
    return slot;
}

void hr_rack_shrink(hr_rack *rack) {
    unlock_past(rack, rack->limit);
    hr_slot *first = rack->slots + rack->limit, *end = rack->slots + rack->used;
    for (hr_slot *slot = first; slot < end; slot++) {
        if (slot->spare) turn_out(slot);
        hr_rack_set_spare(rack, slot, false);
    }
    for (hr_slot *slot = first; slot < end; slot++) {
        if (!slot->holder) continue;
        hr_slot *below = TAILQ_FIRST(&rack->spares);
        assert(below);
        memcpy(memory_of(rack, below), memory_of(rack, slot), rack->shape.bytes);
        move_in(rack, below, slot->holder);
        slot->holder = NULL;
    }
    rack->used = HR_MIN(rack->used, rack->limit);
    hr_pages_trim(rack->memory, mapped_bytes(rack), rack->limit * rack->shape.bytes);
}
