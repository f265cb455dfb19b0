#include "shrink/calibrate.h"

#include <math.h>
#include <stdlib.h>
#include <xxhash.h>

#include "runtime/model.h"
#include "shrink/importance.h"

/* ---- Reading the text ---------------------------------------------------------------------- */

typedef struct listener {
    hr_calibration *calibration;
    hr_importance *importance; /* or NULL */
} listener;

static void hear_product(void *user, const hr_weight *weight, hr_rows input) {
    hr_importance_add_product(((listener *)user)->importance, weight, input);
}

static void hear_hidden(void *user, uint32_t layer, uint32_t expert, hr_rows hidden) {
    hr_importance_add_hidden(((listener *)user)->importance, layer, expert, hidden);
}

static double norm(const float *x, size_t n) {
    double squares = 0;
    for (size_t i = 0; i < n; i++)
        squares += (double)x[i] * x[i];
    return sqrt(squares);
}

static bool hear_experts(void *user, const hr_tapped_experts *layer, hr_error *err) {
    const listener *l = user;
    const hr_calibration *c = l->calibration;
    (void)err;
    if (l->importance) hr_importance_add_experts(l->importance, layer);
    for (size_t pair = 0; layer->layer < c->layers && pair < layer->results.count; pair++) {
        hr_expert_use *use = &c->use[layer->layer * c->experts + layer->ids[pair]];
        const float *result = hr_rows_at(layer->results, layer->result_of[pair]);
        use->tokens++;
        use->contribution += fabsf(layer->weights[pair]) * norm(result, layer->results.width);
    }
    return true;
}

static bool listen(listener *l, hr_model *model, const hr_corpus *corpus, hr_error *err) {
    hr_calibration *c = l->calibration;
    c->layers = model->geometry->layers;
    c->experts = model->geometry->experts;
    if (c->experts && !(c->use = hr_alloc((size_t)c->layers * c->experts, sizeof *c->use, err)))
        return false;
    if (!c->imatrix)
        return hr_model_set_aside(model, 0, err) && hr_corpus_run(corpus, model, NULL, NULL, err);
    return (l->importance = hr_importance_create(model, err)) &&
           hr_corpus_run(corpus, model, NULL, NULL, err) &&
           hr_importance_write(l->importance, corpus, c->legacy, c->imatrix, err);
}

static bool spare_inputs(const hr_output *output, const hr_source *source, hr_error *err) {
    bool ok = hr_output_spare(output, hr_source_path(source), err);
    for (uint32_t i = 0; ok && i < hr_source_file_count(source); i++)
        ok = hr_output_spare(output, hr_source_file(source, i, NULL), err);
    return ok;
}

bool hr_calibrate(const char *path, const hr_model_options *options, const hr_corpus *corpus,
                  hr_calibration *calibration, hr_error *err) {
    hr_corpus text;
    calibration->use = NULL;
    if (!hr_corpus_take(&text, corpus, err)) return false;
    listener l = {calibration, NULL};
    hr_tap tap = {hear_product, hear_hidden, hear_experts, &l};
    if (!calibration->imatrix) tap = (hr_tap){.experts = hear_experts, .user = &l};
    hr_model *model = hr_corpus_open_tapped(&text, path, options, &tap, err);
    bool ok = model &&
              (!calibration->imatrix || spare_inputs(calibration->imatrix, model->source, err)) &&
              listen(&l, model, &text, err);
    hr_importance_destroy(l.importance);
    hr_model_close(model);
    return ok;
}

void hr_report_unreached(const hr_calibration *calibration, hr_expert_fn *report, void *user) {
    uint32_t experts = calibration->experts;
    for (uint32_t i = 0; report && i < calibration->layers * experts; i++)
        if (!calibration->use[i].tokens) report(user, i / experts, i % experts);
}

bool hr_collect_imatrix(const char *model, const char *path, const hr_model_options *model_options,
                        const hr_imatrix_options *options, hr_error *err) {
    hr_imatrix_options o = HR_INIT(hr_imatrix_options);
    if (!hr_take_sized(&o, options, "hr_imatrix_options", err)) return false;
    hr_calibration c = {.imatrix = hr_output_create(path, o.replace, err), .legacy = o.legacy};
    bool ok = c.imatrix && hr_calibrate(model, model_options, o.corpus, &c, err) &&
              hr_output_finish(c.imatrix, err);
    if (ok) hr_report_unreached(&c, o.unreached, o.user);
    hr_output_close(c.imatrix);
    free(c.use);
    return ok;
}

/* ---- Ranking ------------------------------------------------------------------------------- */

static double merit(const hr_calibration *c, hr_ranking ranking, uint64_t seed, uint32_t layer,
                    uint32_t expert) {
    uint32_t index = layer * c->experts + expert;
    if (ranking == HR_BY_CHANCE) return (double)XXH64(&index, sizeof index, seed);
    if (layer >= c->layers) return 0;
    return ranking == HR_BY_FREQUENCY ? (double)c->use[index].tokens : c->use[index].contribution;
}

uint32_t *hr_choose_experts(const hr_calibration *calibration, hr_ranking ranking, uint64_t seed,
                            uint32_t layers, uint32_t keep, hr_error *err) {
    uint32_t experts = calibration->experts;
    uint32_t *kept = hr_alloc((size_t)layers * keep, sizeof *kept, err), *next = kept;
    for (uint32_t layer = 0; kept && layer < layers; layer++) {
        double merits[HR_MAX_EXPERTS];
        for (uint32_t id = 0; id < experts; id++)
            merits[id] = merit(calibration, ranking, seed, layer, id);
        for (uint32_t id = 0; id < experts; id++) {
            uint32_t ahead = 0;
            for (uint32_t other = 0; other < experts; other++)
                ahead += other < id ? merits[other] >= merits[id] : merits[other] > merits[id];
            if (ahead < keep) *next++ = id;
        }
    }
    return kept;
}
