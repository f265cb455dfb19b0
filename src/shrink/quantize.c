#include <stdlib.h>

#include "format/mix.h"
#include "shrink/calibrate.h"
#include "shrink/heal.h"
#include "shrink/quantize.h"

void hr_warn_of_requantizing(const hr_listing *listing, const hr_type *types, hr_note_fn *note,
                             void *user) {
    for (size_t i = 0; note && i < listing->count; i++) {
        hr_type stored = listing->tensors[i].first.layout.type;
        if (hr_type_is_wide_float(stored) || types[i] == stored || hr_type_is_float(types[i]))
            continue;
        note(user, "warning: the model is quantised already, and quantising it again adds the two "
                   "errors; start from its F16 or BF16 release if you can");
        return;
    }
}

uint64_t hr_count_parameters(const hr_listing *listing, uint32_t keep) {
    uint64_t count = 0;
    for (const hr_listed *t = listing->tensors; t < listing->tensors + listing->count; t++) {
        uint64_t items = keep && t->kind == HR_KIND_EXPERTS ? keep : t->items;
        count += items * (keep && t->kind == HR_KIND_ROUTER ? keep : t->rows) * t->cols;
    }
    return count;
}

typedef struct job {
    const char *model;
    const hr_model_options *engine;
    hr_calibration calibration;
    hr_rewriter *rewriter;
    hr_type *types;
    hr_output *output;
    hr_imatrix *imatrix;
} job;

/* The matrix lies beside the output, and never gets a name. */
static bool collect_imatrix(job *j, const char *output, const hr_corpus *corpus, hr_error *err) {
    hr_calibration *c = &j->calibration;
    return (c->imatrix = hr_output_create(output, true, err)) &&
           hr_calibrate(j->model, j->engine, corpus, c, err) &&
           (j->imatrix = hr_rewriter_open_imatrix(j->rewriter, hr_output_draft(c->imatrix), err));
}

static bool quantize(job *j, const char *output, const hr_quantize_options *o,
                     hr_quantize_result *result, hr_error *err) {
    const hr_listing *listing = hr_rewriter_listing(j->rewriter);
    if (!(j->types = hr_alloc(listing->count, sizeof *j->types, err)) ||
        !hr_choose_types(listing, o, j->types, err) ||
        (o->heal && !(hr_heal_check(hr_rewriter_geometry(j->rewriter), j->model, o->corpus, err) &&
                      hr_heal_admit(j->model, j->engine, o->corpus, err))) ||
        !(j->output = hr_rewriter_create_output(j->rewriter, output, o->replace, err)))
        return false;
    if (o->imatrix && !(hr_output_spare(j->output, o->imatrix, err) &&
                        (j->imatrix = hr_rewriter_open_imatrix(j->rewriter, o->imatrix, err))))
        return false;
    hr_warn_of_requantizing(listing, j->types, o->note, o->note_user);
    if (o->heal) hr_heal_types(listing, j->types);
    hr_recipe recipe = {.types = j->types, .mix = o->type};
    if (!hr_output_reserve(j->output, hr_rewriter_bytes(j->rewriter, &recipe), err) ||
        (o->corpus && !o->imatrix && !collect_imatrix(j, output, o->corpus, err)))
        return false;
    recipe.imatrix = j->imatrix;
    if (!hr_rewriter_write(j->rewriter, &recipe, j->output, err) ||
        (o->heal && !hr_heal(j->model, j->engine, o->corpus, j->output, o->healing, err)))
        return false;
    result->bytes = hr_output_bytes(j->output);
    result->parameters = hr_count_parameters(listing, 0);
    return hr_output_finish(j->output, err);
}

bool hr_quantize(const char *model, const char *output, const hr_model_options *engine,
                 const hr_quantize_options *options, hr_quantize_result *result, hr_error *err) {
    hr_quantize_options o = HR_INIT(hr_quantize_options);
    hr_quantize_result complete = HR_INIT(hr_quantize_result);
    if (options && !hr_take_sized(&o, options, "hr_quantize_options", err)) return false;
    job j = {model, engine, .rewriter = hr_rewriter_open(model, engine, err)};
    bool ok = j.rewriter && quantize(&j, output, &o, &complete, err);
    hr_imatrix_close(j.imatrix);
    hr_output_close(j.calibration.imatrix);
    free(j.calibration.use);
    hr_output_close(j.output);
    free(j.types);
    hr_rewriter_close(j.rewriter);
    if (ok && result) hr_copy_sized(result, &complete);
    return ok;
}
