#include "shrink/shadow.h"

#include <string.h>

#include "base/pages.h"

static void sum_output(const hr_tapped_experts *layer, size_t row, float *out) {
    const float *shared = hr_rows_at(layer->shared_results, row);
    float weight = hr_tapped_shared_weight(layer, row);
    hr_tapped_routed(layer, row, out);
    for (size_t i = 0; i < layer->results.width; i++)
        out[i] += weight * shared[i];
}

static bool note_pairs(void *user, const hr_tapped_experts *small, hr_error *err) {
    const hr_shadow *s = user;
    size_t rows = s->pairs.width, width = small->results.width, hidden = small->shared_hidden.width;
    float *a = hr_host_floats(s->pairs), *r = a + hidden * rows;
    float *wanted = hr_host_floats(s->outputs), *got = wanted + width;
    (void)err;
    for (size_t row = 0; row < rows; row++) {
        float weight = hr_tapped_shared_weight(small, row);
        for (size_t i = 0; i < hidden; i++)
            a[i * rows + row] = weight * hr_rows_at(small->shared_hidden, row)[i];
        sum_output(s->full, s->first_row + row, wanted);
        sum_output(small, row, got);
        for (size_t i = 0; i < width; i++)
            r[i * rows + row] = wanted[i] - got[i];
    }
    return true;
}

void hr_shadow_compare(hr_shadow *shadow, hr_pass *pass, const hr_tapped_experts *full,
                       uint32_t first_row, hr_sums *sums) {
    const hr_geometry *g = shadow->model->geometry;
    uint32_t rows = pass->batch.rows;
    shadow->full = full;
    shadow->first_row = first_row;
    shadow->outputs = hr_pass_buffer(pass, 2, g->width);
    shadow->pairs = hr_pass_buffer(pass, g->shared_width + g->width, rows);

    size_t mark = pass->used;
    hr_buffer x = hr_pass_buffer(pass, rows, g->width), out = hr_pass_buffer(pass, rows, g->width);
    for (uint32_t row = 0; hr_pass_live(pass) && row < rows; row++)
        memcpy(hr_buffer_rows(x, row, 1).address, hr_rows_at(full->input, first_row + row),
               g->width * sizeof(float));
    hr_run_ffn(pass, g, full->layer, &shadow->blocks[full->layer], x, &out);
    pass->backend->check(pass, out, (int)full->layer);
    pass->used = mark;
    hr_sums_add(pass, sums, shadow->pairs);
}

bool hr_shadow_open(hr_shadow *shadow, const hr_corpus *corpus, const char *path,
                    const hr_model_options *options, hr_error *err) {
    hr_model_options ours = HR_INIT(hr_model_options);
    if (options && !hr_take_sized(&ours, options, "hr_model_options", err)) return false;
    ours.device = "cpu";
    ours.look_ahead = "off";
    ours.norms = NULL;
    shadow->tap = (hr_tap){.experts = note_pairs, .user = shadow};
    hr_model *model = shadow->model = hr_corpus_open_tapped(corpus, path, &ours, &shadow->tap, err);
    if (!model) return false;

    hr_builder b = {.catalogue = model->catalogue,
                    .geometry = model->geometry,
                    .store = &model->store,
                    .weights = &shadow->weights,
                    .unnormed = true};
    for (b.layer = 0; b.layer < (int)model->geometry->layers; b.layer++)
        shadow->blocks[b.layer] = hr_declare_ffn(&b);
    if (b.error.status != HR_OK && err) *err = b.error;
    return b.error.status == HR_OK;
}

void hr_shadow_close(hr_shadow *shadow) {
    hr_model_close(shadow->model);
    hr_weights_free(&shadow->weights);
}

size_t hr_shadow_bytes(const hr_shadow *shadow) {
    return hr_round_up(shadow->weights.bytes, HR_HUGE_PAGE) + shadow->model->needs.cache_least +
           shadow->model->threads * HR_THREAD_MARGIN;
}

bool hr_shadow_load(hr_shadow *shadow, hr_error *err) {
    hr_store *store = &shadow->model->store;
    return hr_weights_load(&shadow->weights, store->reader, &(hr_meter){0}, err) &&
           hr_store_set_pool(store, shadow->model->needs.cache_least, err);
}
