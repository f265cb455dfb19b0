#include "shrink/heal.h"

#include <stdlib.h>
#include <string.h>

#include "base/pages.h"
#include "quant/encode.h"
#include "shrink/shadow.h"

enum { MOST_ROWS = 1024 }; /* of the shadow's pass */
enum { FITTED, HELD_OUT, PARTS };

typedef struct healer {
    hr_model *full;
    hr_tap tap;
    hr_shadow shadow;
    hr_output *output;
    hr_corpus text[PARTS];
    hr_token *tokens;

    uint8_t *memory; /* the sums of `at_once` layers, then the workspace */
    size_t bytes;
    uint8_t *workspace;
    uint32_t rows, at_once;

    uint32_t first_layer, part; /* of the present reading */
    hr_sums sums[HR_MAX_LAYERS][PARTS];
    uint32_t healed;
    double shares; /* the sum over layers of the share of error removed */
} healer;

/* ---- Sums ---------------------------------------------------------------------------------- */

/* Pieces are held out all along the text, which may well be one subject after another. */
static bool deal_text(healer *h, const hr_corpus *corpus, hr_error *err) {
    size_t piece = HR_MIN(corpus->chunk, corpus->count / HR_HOLD_ONE_IN);
    hr_token *next = h->tokens = hr_alloc(corpus->count, sizeof *next, err);
    for (size_t part = 0; next && part < PARTS; part++) {
        hr_token *first = next;
        for (size_t i = 0; i < corpus->count; i++)
            if ((i / piece % HR_HOLD_ONE_IN == HR_HOLD_ONE_IN / 2) == (part == HELD_OUT))
                *next++ = corpus->tokens[i];
        h->text[part] =
            (hr_corpus){.tokens = first, .count = (size_t)(next - first), .chunk = (uint32_t)piece};
    }
    return next;
}

static hr_pass new_pass(const healer *h, uint32_t rows) {
    return (hr_pass){
        .backend = h->shadow.model->backend, .batch = {.rows = rows}, .workspace = h->workspace};
}

static bool end_pass(const hr_pass *pass, hr_error *err) {
    if (!hr_pass_live(pass) && err) *err = pass->error;
    return hr_pass_live(pass);
}

static bool compare_layer(void *user, const hr_tapped_experts *full, hr_error *err) {
    healer *h = user;
    if (full->layer < h->first_layer ||
        full->layer >= HR_MIN(h->first_layer + h->at_once, h->full->geometry->layers))
        return true;
    for (uint32_t row = 0; row < full->input.count; row += h->rows) {
        hr_pass pass = new_pass(h, HR_MIN(full->input.count - row, h->rows));
        hr_shadow_compare(&h->shadow, &pass, full, row, &h->sums[full->layer][h->part]);
        if (!end_pass(&pass, err)) return false;
    }
    return true;
}

/* ---- Fits ---------------------------------------------------------------------------------- */

/* Encodes the matrix plus the change, and leaves in `change` what rounding has made of that. */
static bool encode_changed(const hr_matrix *old, float *change, float *row, uint8_t *encoded) {
    hr_layout layout = old->layout;
    hr_matrix sum = {{HR_F32, HR_F32, 1, layout.cols}, {NULL}}, changed = {layout, {encoded}};
    hr_encoder *encode = hr_find_encoder("scalar");
    for (size_t r = 0; r < layout.rows; r++, change += layout.cols) {
        hr_decode_row(old, r, row);
        for (size_t i = 0; i < layout.cols; i++)
            change[i] += row[i];
        sum.plane[HR_CODES] = (const uint8_t *)change;
        if (!encode(&(hr_encoding){sum, layout.type, NULL,
                                   encoded + r * hr_row_bytes(&layout, HR_CODES)},
                    0, 1))
            return false;
        hr_decode_row(&changed, r, change);
        for (size_t i = 0; i < layout.cols; i++)
            change[i] -= row[i];
    }
    return true;
}

/* Keeps the fit only if, as it will be stored, it helps on the text that it has not seen. */
static void heal_layer(healer *h, hr_pass *pass, uint32_t layer) {
    const hr_weight *down = h->shadow.blocks[layer].part[HR_DOWN];
    const hr_layout *layout = &down->matrix.layout;
    const hr_sums *sums = h->sums[layer];
    hr_buffer change = hr_pass_buffer(pass, layout->rows, layout->cols),
              row = hr_pass_buffer(pass, 1, layout->cols);
    uint8_t *encoded = hr_pass_take(pass, hr_layout_bytes(layout), 1);
    if (hr_ridge_fit(pass, &sums[FITTED], &sums[HELD_OUT], change) <= 0 ||
        !encode_changed(&down->matrix, hr_host_floats(change), hr_host_floats(row), encoded))
        return;
    double gain = hr_ridge_gain(pass, &sums[HELD_OUT], change);
    if (!(gain > 0)) return;
    hr_output_patch(h->output, down->tensor.place[HR_CODES].offset, encoded,
                    hr_layout_bytes(layout), &pass->error);
    h->healed++;
    h->shares += gain / sums[HELD_OUT].error;
}

/* ---- The whole ----------------------------------------------------------------------------- */

static size_t workspace_bytes(healer *h, uint32_t rows) {
    size_t peak = 0;
    for (uint32_t layer = 0; layer < h->full->geometry->layers; layer++) {
        hr_pass comparing = new_pass(h, rows), fitting = comparing;
        hr_shadow_compare(&h->shadow, &comparing, &(hr_tapped_experts){.layer = layer}, 0,
                          h->sums[layer]);
        heal_layer(h, &fitting, layer);
        peak = HR_MAX(peak, HR_MAX(comparing.peak, fitting.peak));
    }
    return peak + HR_PLANE_SLACK;
}

static size_t sums_bytes(const hr_geometry *g) {
    return hr_loan_bytes(hr_sums_bytes(g->shared_width, g->width));
}

/* A budget without room for all layers' sums costs a reading of the text for each group of them. */
static bool plan_memory(healer *h, hr_error *err) {
    const hr_geometry *g = h->full->geometry;
    size_t shadow = hr_shadow_bytes(&h->shadow), each = PARTS * sums_bytes(g);
    size_t spare = hr_model_spare(h->full) - HR_MIN(shadow, hr_model_spare(h->full));
    for (uint32_t layer = 0; layer < g->layers; layer++)
        for (size_t part = 0; part < PARTS; part++)
            h->sums[layer][part] = (hr_sums){.inputs = g->shared_width, .outputs = g->width};
    for (h->rows = MOST_ROWS; h->rows > HR_LEAST_BATCH && workspace_bytes(h, h->rows) > spare / 4;)
        h->rows /= 2;
    h->at_once = (uint32_t)HR_MAX(HR_MIN(spare / 2 / each, g->layers), 1);
    h->bytes = h->at_once * each + workspace_bytes(h, h->rows);
    if (!hr_model_set_aside(h->full, shadow + h->bytes, err) ||
        !(h->memory = hr_pages_map(h->bytes, err)))
        return false;
    h->workspace = h->memory + h->at_once * each;
    return true;
}

static bool heal_group(healer *h, hr_error *err) {
    const hr_geometry *g = h->full->geometry;
    uint32_t end = HR_MIN(h->first_layer + h->at_once, g->layers);
    uint8_t *next = memset(h->memory, 0, (size_t)(h->workspace - h->memory));
    for (h->part = 0; h->part < PARTS; h->part++) {
        for (uint32_t layer = h->first_layer; layer < end; layer++, next += sums_bytes(g))
            h->sums[layer][h->part].values = (float *)next;
        if (!hr_corpus_run(&h->text[h->part], h->full, NULL, NULL, err)) return false;
    }
    for (uint32_t layer = h->first_layer; layer < end; layer++) {
        hr_pass pass = new_pass(h, 0);
        heal_layer(h, &pass, layer);
        if (!end_pass(&pass, err)) return false;
        if (h->full->progress &&
            !h->full->progress(h->full->progress_user, HR_STAGE_FIT, layer + 1, g->layers))
            return hr_fail(err, HR_ERROR_CANCELLED, "healing was cancelled");
    }
    return true;
}

static void close_healer(healer *h) {
    if (!h) return;
    hr_model_close(h->full);
    hr_shadow_close(&h->shadow);
    if (h->memory) hr_pages_unmap(h->memory, h->bytes);
    free(h->tokens);
    free(h);
}

/* The shadow opens first, so that the full model's plan counts its headers. */
static healer *open_healer(const char *full, const char *shrunk, const hr_model_options *options,
                           const hr_corpus *corpus, hr_error *err) {
    hr_corpus text;
    healer *h = hr_alloc(1, sizeof *h, err);
    if (!h) return NULL;
    h->tap = (hr_tap){.experts = compare_layer, .user = h};
    if (hr_corpus_take(&text, corpus, err) && deal_text(h, &text, err) &&
        hr_shadow_open(&h->shadow, h->text, shrunk, options, err) &&
        (h->full = hr_corpus_open_tapped(h->text, full, options, &h->tap, err)) &&
        plan_memory(h, err))
        return h;
    close_healer(h);
    return NULL;
}

bool hr_heal_admit(const char *path, const hr_model_options *options, const hr_corpus *corpus,
                   hr_error *err) {
    healer *h = open_healer(path, path, options, corpus, err);
    bool ok = h;
    close_healer(h);
    return ok;
}

bool hr_heal(const char *path, const hr_model_options *options, const hr_corpus *corpus,
             hr_output *output, hr_healing *result, hr_error *err) {
    healer *h = open_healer(path, hr_output_draft(output), options, corpus, err);
    if (!h) return false;
    uint32_t layers = h->full->geometry->layers;
    h->output = output;
    bool ok = hr_shadow_load(&h->shadow, err);
    for (; ok && h->first_layer < layers; h->first_layer += h->at_once)
        ok = heal_group(h, err);
    if (ok && result)
        hr_copy_sized(result,
                      &(hr_healing){sizeof(hr_healing), layers, h->healed, h->shares / layers});
    close_healer(h);
    return ok;
}
