/* Biased routing, against the rule written out plainly in probabilities. */
#include <math.h>

#include "backend/backend.h"
#include "unit.h"

enum { ROUTES = 5, TOP = 3, MOST_EXPERTS = 64, ROWS = HR_DECODE_ROWS + 1 };

typedef struct rig {
    hr_source *source;
    hr_catalogue *catalogue;
    hr_store store;
    hr_backend *backend;
    uint32_t experts;
    float logits[ROWS * MOST_EXPERTS], weights[ROWS][ROUTES];
    uint32_t ids[ROWS][ROUTES];
} rig;

/* The cache keeps the odd experts of layer 0. */
static int open_rig(void **state) {
    static rig r;
    hr_error err;
    r.source = hr_source_open(FIXTURES "/models/qwen3_5_moe/model.gguf", &err);
    assert_ok(r.source && (r.catalogue = hr_catalogue_open(r.source, &err)), err);
    const hr_geometry *g = hr_catalogue_geometry(r.catalogue);
    r.experts = g->experts;
    assert_in_range(r.experts, ROUTES + 1, MOST_EXPERTS);
    assert_ok(hr_store_open(&r.store, r.source, r.catalogue, HR_READER_AUTO, false, &err), err);
    uint32_t odd[MOST_EXPERTS];
    for (uint32_t i = 0; i < r.experts / 2; i++)
        odd[i] = 2 * i + 1;
    assert_ok(hr_store_set_pool(&r.store, hr_cache_get_sizes(r.store.cache).full - 1, &err) &&
                  hr_cache_fill(r.store.cache, odd, r.experts / 2, false, &(hr_meter){0}, &err),
              err);
    r.backend = hr_cpu_backend(g, &r.store, &(hr_backend_options){.threads = 1}, &err);
    assert_ok(r.backend, err);
    *state = &r;
    return 0;
}

static int close_rig(void **state) {
    rig *r = *state;
    r->backend->destroy(r->backend);
    hr_store_close(&r->store);
    hr_catalogue_close(r->catalogue);
    hr_source_close(r->source);
    return 0;
}

static void route(rig *r, uint32_t rows, bool renormalise) {
    hr_pass pass = {.backend = r->backend,
                    .batch = {.runs = &(hr_run){.rows = rows}, .run_count = 1, .rows = rows},
                    .workspace = (uint8_t *)r};
    r->backend->route(
        &pass, 0, (hr_buffer){(uint8_t *)r->logits, rows, r->experts}, renormalise,
        (hr_routes){{(uint8_t *)r->ids, rows, ROUTES}, {(uint8_t *)r->weights, rows, ROUTES}});
}

static void check_row(const rig *r, size_t row, hr_route_bias bias, bool renormalise) {
    double p[MOST_EXPERTS] = {0}, all = 0, picked = 0;
    bool taken[MOST_EXPERTS] = {0};
    for (uint32_t id = 0; id < r->experts; id++)
        all += p[id] = exp((double)r->logits[row * r->experts + id]);
    for (size_t rank = 0; rank < ROUTES; rank++) {
        double bonus = exp(rank == 0 ? 0.0 : rank < TOP ? bias.top : bias.rest), most = 0;
        uint32_t best = 0;
        for (uint32_t id = 0; id < r->experts; id++) {
            double score = taken[id] ? 0 : p[id] * (id % 2 ? bonus : 1);
            if (score > most) best = id;
            most = fmax(most, score);
        }
        assert_int_equal(r->ids[row][rank], best);
        taken[best] = true;
        picked += p[best];
    }
    for (size_t rank = 0; rank < ROUTES; rank++)
        assert_true(fabs(r->weights[row][rank] -
                         p[r->ids[row][rank]] / (renormalise ? picked : all)) < 1e-6);
}

static void the_bias_sways_choices_but_not_weights_or_prompts(void **state) {
    rig *r = *state;
    uint64_t seed = 1;
    for (int round = 0; round < 48; round++) {
        for (size_t i = 0; i < HR_COUNT(r->logits); i++) /* coarse, so that some tie */
            r->logits[i] = roundf(12 * random_float(&seed)) / 4;
        hr_route_bias bias = {.rest = 0.85F * (float)(round % 4), .top_count = TOP};
        bias.top = round % 3 ? 0 : bias.rest / 2;
        r->store.bias = bias;
        bool prompt = round >= 40, renormalise = round / 4 % 2;
        route(r, prompt ? ROWS : ROWS - 1, renormalise);
        for (size_t row = 0; row < ROWS - 1; row++)
            check_row(r, row, prompt ? (hr_route_bias){0} : bias, renormalise);
    }
}

static void nans_give_distinct_routes(void **state) {
    rig *r = *state;
    r->store.bias = (hr_route_bias){.rest = 1, .top_count = TOP};
    r->logits[2] = NAN;
    route(r, 1, true);
    for (uint32_t rank = 0; rank < ROUTES; rank++) {
        assert_int_equal(r->ids[0][rank], rank);
        assert_true(isnan(r->weights[0][rank]));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_bias_sways_choices_but_not_weights_or_prompts),
        cmocka_unit_test(nans_give_distinct_routes),
    };
    return cmocka_run_group_tests(tests, open_rig, close_rig);
}
