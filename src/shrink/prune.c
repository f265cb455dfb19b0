/* Pruning: calibrate, keep each layer's best experts, and heal if asked. */
#include <stdlib.h>
#include <strings.h>

#include "shrink/calibrate.h"
#include "shrink/corpus.h"
#include "shrink/heal.h"
#include "shrink/rewrite.h"

typedef struct pruning {
    const char *path;
    const hr_model_options *model_options;
    hr_prune_options options;
    hr_ranking ranking;
    hr_rewriter *rewriter;
    hr_output *output;
    hr_calibration calibration;
    hr_type *types;
    uint32_t *kept;
} pruning;

static bool choose_ranking(pruning *p, hr_error *err) {
    static const char *const names[] = {[HR_BY_CONTRIBUTION] = "contribution",
                                        [HR_BY_FREQUENCY] = "frequency",
                                        [HR_BY_CHANCE] = "chance"};
    const char *name = p->options.rank;
    for (p->ranking = 0; p->ranking < HR_COUNT(names); p->ranking++)
        if (!name || strcasecmp(name, names[p->ranking]) == 0) return true;
    return hr_fail(err, HR_ERROR_ARGUMENT,
                   "--rank cannot be \"%s\"; use contribution, frequency or chance", name);
}

static bool check_request(const pruning *p, hr_error *err) {
    const hr_geometry *g = hr_rewriter_geometry(p->rewriter);
    uint32_t keep = p->options.keep;
    if (!g->experts)
        return hr_fail(err, HR_ERROR_UNSUPPORTED,
                       "%s is a dense model, with no experts to prune; quantize it instead",
                       p->path);
    if (keep < g->experts_used || keep > g->experts)
        return hr_fail(err, HR_ERROR_ARGUMENT, "--keep %u is %s; give a number from %u to %u", keep,
                       keep > g->experts
                           ? "more experts than a layer has"
                           : "below the model's top-k, the experts that each token uses",
                       g->experts_used, g->experts);
    const hr_corpus *corpus = p->options.corpus;
    if (!p->options.heal) return hr_corpus_take(&(hr_corpus){0}, corpus, err);
    return hr_heal_check(g, p->path, corpus, err) &&
           hr_heal_admit(p->path, p->model_options, corpus, err);
}

static bool choose_types(pruning *p, hr_error *err) {
    const hr_listing *listing = hr_rewriter_listing(p->rewriter);
    if (!(p->types = hr_alloc(listing->count, sizeof *p->types, err))) return false;
    for (size_t i = 0; i < listing->count; i++)
        p->types[i] = hr_kept_type(&listing->tensors[i]);
    if (p->options.heal) hr_heal_types(listing, p->types);
    return true;
}

static bool choose_experts(pruning *p, hr_error *err) {
    const hr_prune_options *o = &p->options;
    p->calibration.experts = hr_rewriter_geometry(p->rewriter)->experts;
    return (p->ranking == HR_BY_CHANCE ||
            hr_calibrate(p->path, p->model_options, o->corpus, &p->calibration, err)) &&
           (p->kept = hr_choose_experts(&p->calibration, p->ranking, o->seed,
                                        hr_rewriter_layers(p->rewriter), o->keep, err));
}

static bool prune(pruning *p, hr_error *err) {
    const hr_prune_options *o = &p->options;
    hr_recipe recipe = {.types = p->types, .keep = o->keep};
    if (!hr_output_reserve(p->output, hr_rewriter_bytes(p->rewriter, &recipe), err) ||
        !choose_experts(p, err))
        return false;
    recipe.kept = p->kept;
    if (!hr_rewriter_write(p->rewriter, &recipe, p->output, err) ||
        (o->heal && !hr_heal(p->path, p->model_options, o->corpus, p->output, o->healing, err)) ||
        !hr_output_finish(p->output, err))
        return false;
    hr_report_unreached(&p->calibration, o->unreached, o->user);
    return true;
}

bool hr_prune(const char *model, const char *path, const hr_model_options *model_options,
              const hr_prune_options *options, hr_error *err) {
    pruning p = {model, model_options, .options = HR_INIT(hr_prune_options)};
    bool ok =
        hr_take_sized(&p.options, options, "hr_prune_options", err) && choose_ranking(&p, err) &&
        (p.rewriter = hr_rewriter_open(model, model_options, err)) && check_request(&p, err) &&
        (p.output = hr_rewriter_create_output(p.rewriter, path, p.options.replace, err)) &&
        choose_types(&p, err) && prune(&p, err);
    hr_output_close(p.output);
    hr_rewriter_close(p.rewriter);
    free(p.calibration.use);
    free(p.types);
    free(p.kept);
    return ok;
}
