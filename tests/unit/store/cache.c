/* Random requests, guesses, resizes and read errors, with every expert's bytes checked against the
 * file. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "faulty_pread.h"
#include "store/store.h"
#include "unit.h"

typedef struct rig {
    hr_source *source;
    hr_catalogue *catalogue;
    const hr_geometry *g;
    hr_store store;
    uint64_t seed, guess_seed;
    uint32_t layer; /* of the last request */
} rig;

static void check_plane(const rig *r, const hr_tensor *tensor, hr_plane p, const uint8_t *got) {
    uint64_t file_bytes;
    size_t bytes = hr_plane_bytes(&tensor->layout, p);
    FILE *file = fopen(hr_source_file(r->source, tensor->place[p].file, &file_bytes), "rb");
    uint8_t *want = malloc(bytes);
    assert_int_equal(fseek(file, (long)tensor->place[p].offset, SEEK_SET), 0);
    assert_int_equal(fread(want, 1, bytes, file), bytes);
    assert_memory_equal(got, want, bytes);
    free(want);
    fclose(file);
}

static void check_expert(const rig *r, uint32_t layer, const hr_expert *expert) {
    static const char *const names[] = {"ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"};
    for (size_t part = 0; part < HR_EXPERT_PARTS; part++) {
        const hr_matrix *matrix = &expert->part[part];
        hr_tensor tensor;
        assert_true(hr_catalogue_expert(r->catalogue, (int)layer, names[part], expert->id,
                                        matrix->layout.rows, matrix->layout.cols, &tensor, NULL));
        for (hr_plane p = 0; p < hr_types[tensor.layout.type].planes; p++)
            check_plane(r, &tensor, p, matrix->plane[p]);
    }
}

static void request(hr_cache *cache, uint32_t layer, const uint32_t *ids, size_t count) {
    uint32_t uses[HR_MAX_EXPERTS];
    for (size_t i = 0; i < count; i++)
        uses[i] = 1;
    hr_cache_request(cache, &(hr_demand){layer, 1, (uint32_t)count, ids, uses});
}

static void guess(rig *r, size_t count) {
    uint32_t ids[HR_MAX_EXPERTS];
    for (size_t i = 0; i < count; i++)
        ids[i] = random_bits(&r->guess_seed) % r->g->experts;
    if (hr_cache_look_ahead(r->store.cache)) hr_cache_guess(r->store.cache, ids, count);
}

/* Returns whether the request succeeded. */
static bool random_request(rig *r, bool abandon) {
    hr_cache *cache = r->store.cache;
    uint32_t step = random_bits(&r->seed) % 4 ? 1 : random_bits(&r->seed) % 8;
    uint32_t layer = r->layer = (r->layer + step) % r->g->layers, ids[HR_MAX_EXPERTS];
    size_t count = 0, taken = 0;
    for (uint32_t id = 0, odds = 1 + random_bits(&r->seed) % 4; id < r->g->experts; id++)
        if (random_bits(&r->seed) % odds == 0) ids[count++] = id;
    request(cache, layer, ids, count);
    guess(r, r->g->experts);
    hr_expert held[2];
    while (hr_cache_take(cache, true, &held[0]) && !abandon) {
        size_t n = 1 + hr_cache_take(cache, false, &held[1]);
        for (size_t i = 0; i < n; i++, taken++) {
            check_expert(r, layer, &held[i]);
            hr_cache_release(cache, held[i].id);
        }
    }
    bool ok = hr_cache_finish(cache, NULL);
    if (ok && !abandon) assert_int_equal(taken, count);
    return ok;
}

static rig open_rig(const char *path) {
    hr_error err;
    rig r = {.source = hr_source_open(path, &err), .seed = 1};
    assert_ok(r.source && (r.catalogue = hr_catalogue_open(r.source, &err)), err);
    assert_ok(hr_store_open(&r.store, r.source, r.catalogue, HR_READER_PREAD, false, &err), err);
    r.g = hr_catalogue_geometry(r.catalogue);
    assert_ok(hr_store_set_pool(&r.store, hr_cache_get_sizes(r.store.cache).full, &err), err);
    return r;
}

static void close_rig(rig *r) {
    hr_store_close(&r->store);
    hr_catalogue_close(r->catalogue);
    hr_source_close(r->source);
}

static void a_cache_smaller_than_a_pass_still_hits(void **state) {
    rig r = open_rig(*state);
    hr_cache *cache = r.store.cache;
    hr_cache_sizes sizes = hr_cache_get_sizes(cache);
    hr_cache_resize(cache, sizes.full - (sizes.full - sizes.least) / 4);
    for (int pass = 0; pass < 10; pass++)
        for (uint32_t layer = 0; layer < r.g->layers; layer++) {
            uint32_t ids[HR_MAX_EXPERTS];
            for (uint32_t id = 0; id < HR_MAX_EXPERTS; id++)
                ids[id] = id;
            request(cache, layer, ids, r.g->experts);
            for (hr_expert expert; hr_cache_take(cache, true, &expert);)
                hr_cache_release(cache, expert.id);
            assert_true(hr_cache_finish(cache, NULL));
        }
    hr_cache_counts counts = hr_cache_get_counts(cache);
    assert_true(counts.hits > counts.misses);
    close_rig(&r);
}

static void experts_are_always_the_files(void **state) {
    hr_error err;
    rig r = open_rig(*state);
    int failures = 0;
    for (int round = 0; round < 100; round++) {
        size_t loan = hr_store_lendable(&r.store) >> round % 4;
        void *lent = hr_store_borrow(&r.store, loan, &err);
        assert_ok(lent, err);
        assert_null(hr_store_borrow(&r.store, hr_store_lendable(&r.store) + 1, NULL));
        faults.fail_call = round % 3 ? 0 : faults.calls + 1 + (int)(random_bits(&r.seed) % 9);
        failures += !random_request(&r, round % 7 == 0);
        faults.fail_call = 0;
        assert_true(random_request(&r, false));
        hr_store_repay(&r.store, lent, loan);
        assert_true(random_request(&r, false));
    }
    hr_cache_counts counts = hr_cache_get_counts(r.store.cache);
    assert_true(failures > 5 && counts.hits > 50 &&
                counts.misses > 2ULL * r.g->layers * r.g->experts);
    close_rig(&r);
}

static void squeeze(rig *r, hr_look_ahead look_ahead) {
    hr_cache_sizes sizes = hr_cache_get_sizes(r->store.cache);
    hr_cache_configure(r->store.cache, HR_POLICY_LEARN, look_ahead);
    hr_cache_resize(r->store.cache, (sizes.least + sizes.full) / 2);
}

static void guesses_neither_change_nor_push_out_what_is_kept(void **state) {
    rig guessing = open_rig(*state), plain = open_rig(*state);
    squeeze(&guessing, HR_LOOK_ALWAYS);
    squeeze(&plain, HR_LOOK_NEVER);
    size_t count = (size_t)plain.g->layers * plain.g->experts;
    const bool *kept = hr_cache_kept(guessing.store.cache, 0);
    for (int round = 0; round < 200; round++) {
        assert_true(random_request(&guessing, false) && random_request(&plain, false));
        assert_memory_equal(kept, hr_cache_kept(plain.store.cache, 0), count);
        for (uint64_t i = 0, uses; i < count; i++)
            assert_true(!kept[i] || hr_cache_holds(guessing.store.cache, i, &uses));
    }
    hr_cache_counts counts = hr_cache_get_counts(guessing.store.cache);
    assert_true(counts.good_guesses > 20 && counts.guesses > counts.good_guesses + 20);
    close_rig(&guessing);
    close_rig(&plain);
}

static void demanded_reads_go_first_and_a_failed_guess_is_no_error(void **state) {
    rig r = open_rig(*state);
    hr_cache *cache = r.store.cache;
    squeeze(&r, HR_LOOK_ALWAYS);
    hr_cache_make_eager(cache);
    hr_expert expert;
    const uint32_t ids[] = {1, 3, 4, 5};
    faults.stall = true;
    request(cache, 0, ids, HR_COUNT(ids));
    assert_true(hr_cache_look_ahead(cache));
    hr_cache_guess(cache, (uint32_t[]){2}, 1);
    hr_cache_poll(cache);
    uint64_t early = hr_cache_get_counts(cache).guesses;
    faults.stall = false;
    assert_true(hr_cache_finish(cache, NULL));
    assert_int_equal(early, 0);

    request(cache, 0, ids, 1);
    faults.fail_call = faults.calls + 1;
    assert_true(hr_cache_look_ahead(cache));
    hr_cache_guess(cache, (uint32_t[]){2}, 1);
    assert_true(hr_cache_take(cache, true, &expert) && hr_cache_finish(cache, NULL));
    assert_int_equal(hr_cache_get_counts(cache).guesses, 1);

    request(cache, 1, (uint32_t[]){2}, 1);
    assert_true(hr_cache_take(cache, true, &expert));
    check_expert(&r, 1, &expert);
    assert_true(hr_cache_finish(cache, NULL));
    assert_int_equal(faults.calls, faults.fail_call - 1 + 2 * HR_EXPERT_PARTS);
    faults.fail_call = 0;
    close_rig(&r);
}

static void a_guess_joins_a_lone_read_if_eager(void **state) {
    for (int eager = 0; eager < 2; eager++) {
        rig r = open_rig(*state);
        hr_cache *cache = r.store.cache;
        squeeze(&r, HR_LOOK_ALWAYS);
        if (eager) hr_cache_make_eager(cache);
        faults.stall = true;
        request(cache, 0, (uint32_t[]){1}, 1);
        assert_true(hr_cache_look_ahead(cache));
        hr_cache_guess(cache, (uint32_t[]){2}, 1);
        faults.stall = false;
        assert_int_equal(hr_cache_get_counts(cache).guesses, eager);
        assert_true(hr_cache_finish(cache, NULL));
        close_rig(&r);
    }
}

enum { LOAN = 5000 };

static bool is_resident(void *page) {
    unsigned char status = 0;
    return !mincore(page, 1, &status) && (status & 1);
}

static uint8_t *use_and_repay(hr_store *store) {
    uint8_t *loan = hr_store_borrow(store, LOAN, NULL);
    assert_non_null(loan);
    assert_memory_equal(loan, (uint8_t[LOAN]){0}, LOAN);
    hr_store_repay(store, memset(loan, 1, LOAN), LOAN);
    return loan;
}

static void repaid_memory_stays_until_its_room_is_needed(void **state) {
    rig r = open_rig(*state);
    uint8_t *loan = use_and_repay(&r.store);
    assert_true(is_resident(loan));
    assert_ptr_equal(use_and_repay(&r.store), loan);
    request(r.store.cache, 0, (uint32_t[]){1}, 1);
    assert_false(is_resident(loan));
    assert_true(hr_cache_finish(r.store.cache, NULL));

    loan = use_and_repay(&r.store);
    size_t more = hr_loan_bytes(LOAN) + 1;
    void *larger = hr_store_borrow(&r.store, more, NULL);
    assert_non_null(larger);
    assert_false(is_resident(loan));
    hr_store_repay(&r.store, larger, more);

    assert_true(hr_store_set_pool(&r.store, r.store.pool + HR_MIB, NULL));
    assert_false(is_resident(larger));
    assert_false(is_resident(use_and_repay(&r.store))); /* no expert wants that room */
    close_rig(&r);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_prestate(repaid_memory_stays_until_its_room_is_needed,
                                  FIXTURES "/models/qwen3_5_moe/model.gguf"),
        cmocka_unit_test_prestate(a_cache_smaller_than_a_pass_still_hits,
                                  FIXTURES "/models/qwen3_5_moe/model.gguf"),
        cmocka_unit_test_prestate(guesses_neither_change_nor_push_out_what_is_kept,
                                  FIXTURES "/models/qwen3_5_moe/model.gguf"),
        cmocka_unit_test_prestate(demanded_reads_go_first_and_a_failed_guess_is_no_error,
                                  FIXTURES "/models/qwen3_5_moe/model.gguf"),
        cmocka_unit_test_prestate(a_guess_joins_a_lone_read_if_eager,
                                  FIXTURES "/models/qwen3_5_moe/model.gguf"),
        cmocka_unit_test_prestate(experts_are_always_the_files, FIXTURES "/models/mlx_mixed/mlx"),
        cmocka_unit_test_prestate(experts_are_always_the_files,
                                  FIXTURES "/models/qwen3_moe/model-00001-of-00003.gguf"),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
