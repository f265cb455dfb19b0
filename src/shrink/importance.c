#include "shrink/importance.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/pages.h"
#include "runtime/model.h"

typedef struct tally {
    const hr_weight *weight; /* NULL for experts */
    uint32_t items, cols;
    uint64_t *counts;
    float *sums;
} tally;

enum { EXPERT_INPUTS, EXPERT_HIDDEN, PER_LAYER };

struct hr_importance {
    const hr_model *model;
    tally *tallies; /* PER_LAYER for each layer with experts, then one for each resident matrix */
    size_t count, capacity, first_resident;
    uint8_t *memory;
    size_t bytes;
};

static size_t tally_bytes(const tally *t) {
    return hr_round_up(t->items * (sizeof *t->counts + t->cols * sizeof *t->sums),
                       sizeof *t->counts);
}

static bool add_tally(hr_importance *m, const hr_weight *weight, uint32_t items, uint32_t cols,
                      hr_error *err) {
    if (!hr_grow(&m->tallies, &m->capacity, m->count + 1, sizeof(tally), err)) return false;
    m->tallies[m->count] = (tally){.weight = weight, .items = items, .cols = cols};
    m->bytes += tally_bytes(&m->tallies[m->count++]);
    return true;
}

static bool list_tallies(hr_importance *m, hr_error *err) {
    const hr_geometry *g = m->model->geometry;
    for (uint32_t layer = 0; g->experts && layer < g->layers; layer++)
        if (!add_tally(m, NULL, g->experts, g->width, err) ||
            !add_tally(m, NULL, g->experts, g->ffn_width, err))
            return false;
    m->first_resident = m->count;
    for (const hr_weight *w = m->model->store.weights.first; w; w = w->next)
        if (w->use == HR_AS_STORED && w->layer != HR_NO_LAYER && w->layer < (int)g->layers &&
            !add_tally(m, w, 1, w->matrix.layout.cols, err))
            return false;
    return true;
}

hr_importance *hr_importance_create(hr_model *model, hr_error *err) {
    hr_importance *m = hr_alloc(1, sizeof *m, err);
    if (!m) return NULL;
    m->model = model;
    if (!list_tallies(m, err) || !hr_model_set_aside(model, m->bytes, err) ||
        !(m->memory = hr_pages_map(m->bytes, err))) {
        hr_importance_destroy(m);
        return NULL;
    }
    uint8_t *at = m->memory;
    for (tally *t = m->tallies; t < m->tallies + m->count; at += tally_bytes(t++)) {
        t->counts = (uint64_t *)at;
        t->sums = (float *)(t->counts + t->items);
    }
    return m;
}

void hr_importance_destroy(hr_importance *importance) {
    if (!importance) return;
    if (importance->memory) hr_pages_unmap(importance->memory, importance->bytes);
    free(importance->tallies);
    free(importance);
}

/* ---- Adding -------------------------------------------------------------------------------- */

static void add_row(const tally *t, size_t item, const float *x) {
    float *sums = t->sums + item * t->cols;
    for (size_t i = 0; i < t->cols; i++)
        sums[i] += x[i] * x[i];
    t->counts[item]++;
}

static void add_rows(const tally *t, size_t item, hr_rows rows) {
    for (size_t row = 0; row < rows.count; row++)
        add_row(t, item, hr_rows_at(rows, row));
}

void hr_importance_add_product(hr_importance *importance, const hr_weight *weight, hr_rows input) {
    for (size_t i = importance->first_resident; i < importance->count; i++)
        if (importance->tallies[i].weight == weight) add_rows(&importance->tallies[i], 0, input);
}

void hr_importance_add_hidden(hr_importance *importance, uint32_t layer, uint32_t expert,
                              hr_rows hidden) {
    if (layer < importance->model->geometry->layers)
        add_rows(&importance->tallies[layer * PER_LAYER + EXPERT_HIDDEN], expert, hidden);
}

void hr_importance_add_experts(hr_importance *importance, const hr_tapped_experts *layer) {
    if (layer->layer >= importance->model->geometry->layers) return;
    for (size_t pair = 0; pair < layer->results.count; pair++)
        add_row(&importance->tallies[layer->layer * PER_LAYER + EXPERT_INPUTS], layer->ids[pair],
                hr_rows_at(layer->input, pair / layer->routes));
}

/* ---- Writing ------------------------------------------------------------------------------- */

/* A folder groups a delta net's value heads by their key head, and a GGUF deals them out. */
static bool tile_value_heads(const tally *t, const hr_delta_shape *shape, hr_error *err) {
    if (shape->tiled_heads || strcmp(t->weight->name, "ssm_out") != 0) return true;
    uint32_t keys = shape->key_heads, ratio = shape->value_heads / keys, size = shape->value_size;
    float *grouped = hr_alloc(t->cols, sizeof *grouped, err);
    if (!grouped) return false;
    memcpy(grouped, t->sums, t->cols * sizeof *grouped);
    for (uint32_t i = 0; i < t->cols; i++)
        t->sums[i] = grouped[(i / size % keys * ratio + i / size / keys) * size + i % size];
    free(grouped);
    return true;
}

static hr_imatrix_entry entry_of(const tally *t, int layer, const char *stem) {
    hr_imatrix_entry entry = {
        .items = t->items, .cols = t->cols, .sums = t->sums, .counts = t->counts};
    snprintf(entry.name, sizeof entry.name, "blk.%d.%s.weight", layer, stem);
    return entry;
}

bool hr_importance_write(hr_importance *importance, const hr_corpus *corpus, bool legacy,
                         hr_output *output, hr_error *err) {
    const hr_model *model = importance->model;
    hr_imatrix_entry *entries = hr_alloc(2 * importance->count, sizeof *entries, err),
                     *end = entries;
    bool ok = entries;
    for (size_t i = 0; ok && i < importance->count; i++) {
        const tally *t = &importance->tallies[i];
        int layer = t->weight ? t->weight->layer : (int)(i / PER_LAYER);
        if (t->weight) {
            ok = tile_value_heads(t, &model->geometry->delta, err);
            if (*t->counts) *end++ = entry_of(t, layer, t->weight->name);
        } else if (i % PER_LAYER == EXPERT_HIDDEN) {
            *end++ = entry_of(t, layer, "ffn_down_exps");
        } else if (hr_imatrix_fuses_experts(model->source, layer)) {
            *end++ = entry_of(t, layer, "ffn_gate_up_exps");
        } else {
            *end++ = entry_of(t, layer, "ffn_gate_exps");
            *end++ = entry_of(t, layer, "ffn_up_exps");
        }
    }
    hr_imatrix_contents contents = {entries, (size_t)(end - entries), corpus->name,
                                    (uint32_t)hr_div_up(corpus->count, corpus->chunk),
                                    corpus->chunk};
    ok = ok && hr_imatrix_write(&contents, legacy, output, err);
    free(entries);
    return ok;
}
