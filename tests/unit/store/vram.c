/* The card's pool, on a card that is plain memory: under seeded traffic and loans, every slot holds
 * its expert's bytes, and so does RAM after an expert has gone back. */
#include <stdlib.h>
#include <string.h>

#include "store/store.h"
#include "unit.h"

enum { STEPS = 4000, MOST_LOANS = 6, SCRIBBLE = 0x5a };

static uint8_t *allocate(hr_card *card, size_t bytes, hr_error *err) {
    (void)card;
    return hr_alloc(bytes, 1, err);
}

static void free_memory(hr_card *card, uint8_t *memory) {
    (void)card;
    free(memory);
}

static void move(hr_card *card, void *to, const void *from, size_t bytes) {
    (void)card;
    memcpy(to, from, bytes);
}

static bool settle(hr_card *card, hr_error *err) {
    (void)card, (void)err;
    return true;
}

typedef struct rig {
    hr_source *source;
    hr_catalogue *catalogue;
    hr_card card;
    hr_store store, whole; /* the second has every expert as the file does */
    hr_cache_geometry geometry;
    hr_cache_sizes sizes;
    hr_error err;
} rig;

static int open_rig(void **state) {
    static rig r;
    r = (rig){.card = {.allocate = allocate, .free = free_memory, .move = move, .settle = settle}};
    r.source = hr_source_open(FIXTURES "/models/qwen3_5_moe/model.gguf", &r.err);
    assert_ok(r.source && (r.catalogue = hr_catalogue_open(r.source, &r.err)) &&
                  hr_store_open(&r.store, r.source, r.catalogue, HR_READER_AUTO, false, &r.err) &&
                  hr_store_open(&r.whole, r.source, r.catalogue, HR_READER_AUTO, false, &r.err),
              r.err);
    hr_cache_sizes ram = hr_cache_get_sizes(r.store.cache);
    r.store.card = &r.card;
    assert_ok(hr_store_set_pool(&r.whole, ram.full, &r.err) &&
                  hr_cache_fill(r.whole.cache, NULL, 0, true, &(hr_meter){0}, &r.err) &&
                  hr_store_set_pool(&r.store, (ram.least + ram.full) / 2, &r.err) &&
                  (r.store.vram = hr_vram_create(&r.card, r.store.cache, &r.err)),
              r.err);
    r.geometry = hr_cache_get_geometry(r.store.cache);
    r.sizes = hr_vram_get_sizes(r.store.vram);
    *state = &r;
    return 0;
}

static int close_rig(void **state) {
    rig *r = *state;
    hr_store_close(&r->store);
    hr_store_close(&r->whole);
    hr_catalogue_close(r->catalogue);
    hr_source_close(r->source);
    return 0;
}

static void check_experts(const rig *r) {
    for (size_t index = 0; index < (size_t)r->geometry.layers * r->geometry.experts; index++) {
        hr_expert truth, in_ram;
        hr_spot spot = hr_vram_table(r->store.vram)[index];
        const hr_vram_shape *shape = hr_vram_shape_of(r->store.vram, index / r->geometry.experts);
        bool cached = hr_cache_peek(r->store.cache, index, &in_ram);
        assert_true(hr_cache_peek(r->whole.cache, index, &truth));
        for (hr_expert_part part = 0; part < HR_EXPERT_PARTS; part++) {
            const uint8_t *bytes = truth.part[part].plane[HR_CODES];
            size_t size = hr_layout_bytes(&shape->layout[part]);
            if (cached) assert_false(memcmp(in_ram.part[part].plane[HR_CODES], bytes, size));
            if (spot)
                assert_false(memcmp(
                    hr_vram_address(r->store.vram, spot) + shape->at[part][HR_CODES], bytes, size));
        }
    }
}

static void bring(rig *r, uint32_t layer, uint32_t id) {
    hr_vram *vram = r->store.vram;
    hr_demand demand = {layer, 1, 1, &id, &(uint32_t){1}};
    hr_expert expert;
    hr_vram_note(vram, &demand, 0);
    hr_vram_turn(vram, true);
    hr_cache_request(r->store.cache, &demand);
    if (hr_cache_take(r->store.cache, true, &expert)) {
        hr_spot spot = hr_vram_take(vram, layer);
        assert_true(spot);
        hr_vram_move_in(vram, layer, &expert, spot);
        hr_vram_admit(vram, (size_t)layer * r->geometry.experts + id, spot);
    }
    assert_ok(hr_cache_finish(r->store.cache, &r->err), r->err);
    hr_vram_clear(vram, layer, 0);
}

static void experts_survive_traffic_and_loans(void **state) {
    rig *r = *state;
    size_t room = (r->sizes.full - r->sizes.least) / 2;
    uint8_t *loans[MOST_LOANS] = {0};
    uint64_t seed = 1, granted = 0;
    assert_ok(hr_vram_reserve(r->store.vram, r->sizes.least + room, &r->err), r->err);
    for (size_t step = 0; step < STEPS; step++) {
        bring(r, random_bits(&seed) % r->geometry.layers, random_bits(&seed) % r->geometry.experts);
        if (step % 16) continue;
        uint8_t **loan = &loans[random_bits(&seed) % MOST_LOANS];
        size_t bytes = 1 + random_bits(&seed) % (room / 3);
        if (*loan) hr_vram_repay(r->store.vram, *loan);
        if ((*loan = hr_vram_lend(r->store.vram, bytes)))
            granted += memset(*loan, SCRIBBLE, bytes) != NULL;
        check_experts(r);
    }
    assert_true(granted > STEPS / 32);
    for (size_t i = 0; i < MOST_LOANS; i++)
        if (loans[i]) hr_vram_repay(r->store.vram, loans[i]);
}

static void a_slot_cools_until_the_card_has_seen_it_freed(void **state) {
    rig *r = *state;
    hr_vram *vram = r->store.vram;
    assert_ok(hr_vram_reserve(vram, r->sizes.least, &r->err), r->err);
    hr_spot last = 0;
    for (hr_spot spot; (spot = hr_vram_take(vram, 0));)
        last = spot;
    hr_vram_put_back(vram, last);
    hr_vram_turn(vram, false);
    assert_int_equal(hr_vram_take(vram, 0), 0);
    hr_vram_edits(vram, NULL);
    assert_int_equal(hr_vram_take(vram, 0), 0);
    hr_vram_turn(vram, false);
    assert_int_equal(hr_vram_take(vram, 0), last);
}

static void a_page_does_not_split_the_place_of_a_state(void **state) {
    enum { PAGE = 1024, STATE = 8 * PAGE };
    rig *r = *state;
    hr_vram *vram = r->store.vram;
    assert_ok(hr_vram_reserve(vram, r->sizes.least + STATE + (size_t)3 * PAGE, &r->err), r->err);
    uint8_t *loans[] = {hr_vram_lend(vram, STATE), hr_vram_lend(vram, PAGE),
                        hr_vram_lend(vram, PAGE), hr_vram_lend(vram, PAGE)};
    assert_null(hr_vram_lend(vram, 1));
    hr_vram_repay(vram, loans[0]);
    hr_vram_repay(vram, loans[2]);
    assert_ptr_equal(hr_vram_lend(vram, PAGE), loans[2]);
    assert_ptr_equal(hr_vram_lend(vram, STATE), loans[0]);
    for (size_t i = 0; i < HR_COUNT(loans); i++)
        hr_vram_repay(vram, loans[i]);
}

static void a_full_pool_holds_all_until_it_lends(void **state) {
    rig *r = *state;
    hr_vram *vram = r->store.vram;
    assert_ok(hr_vram_reserve(vram, r->sizes.full, &r->err) &&
                  hr_vram_fill(vram, NULL, 0, NULL, &r->err),
              r->err);
    assert_true(hr_vram_holds_all(vram));
    check_experts(r);
    uint8_t *loan = hr_vram_lend(vram, 1);
    assert_false(hr_vram_holds_all(vram) || hr_vram_could_hold_all(vram));
    hr_vram_repay(vram, loan);
    assert_true(!hr_vram_holds_all(vram) && hr_vram_could_hold_all(vram));
}

int main(void) {
#define TEST(name) cmocka_unit_test_setup_teardown(name, open_rig, close_rig)
    const struct CMUnitTest tests[] = {
        TEST(experts_survive_traffic_and_loans),
        TEST(a_slot_cools_until_the_card_has_seen_it_freed),
        TEST(a_page_does_not_split_the_place_of_a_state),
        TEST(a_full_pool_holds_all_until_it_lends),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
