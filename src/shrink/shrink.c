/* Shrinking to a size: calibrate, make a few plans that fill the size, write and measure each, and
 * keep the one nearest to the model. */
#include <libgen.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "shrink/allot.h"
#include "shrink/calibrate.h"
#include "shrink/corpus.h"
#include "shrink/heal.h"
#include "shrink/quantize.h"

enum {
    LEAST_TOKENS = 64,
    MOST_HELD_OUT = 2048, /* their logits wait on disk */
    PRUNING_STEPS = 8,
};

/* While experts can have so many bits, dropping some of them is not tried. */
#define AMPLE_BITS 4.0

typedef struct job {
    const char *model, *path;
    const hr_model_options *engine;
    hr_shrink_options options;
    hr_corpus learned, held_out;
    hr_rewriter *rewriter;
    const hr_listing *listing;
    const hr_geometry *geometry;
    hr_calibration calibration;
    hr_imatrix *imatrix;
    hr_costs *costs;
    hr_baseline *baseline;

    hr_type *types, *tried; /* of the present plan, and of the one before it */
    unsigned plans, chosen;
    hr_output *best;
    hr_shrink_result result;
    hr_error *err;
} job;

static void HR_PRINTF(2) say(const job *j, const char *format, ...) {
    char line[512];
    va_list args;
    va_start(args, format);
    vsnprintf(line, sizeof line, format, args);
    va_end(args);
    if (j->options.note) j->options.note(j->options.note_user, line);
}

/* ---- Plans. `keep` is 0 for all experts. ---------------------------------------------------- */

static bool heals(const job *j, uint32_t keep) {
    return keep && hr_heal_check(j->geometry, j->model, &j->learned, NULL);
}

static uint64_t plan_bytes(const job *j, uint32_t keep) {
    return hr_rewriter_bytes(j->rewriter, &(hr_recipe){.types = j->types, .keep = keep});
}

static bool fill_size(const job *j, uint32_t keep) {
    if (heals(j, keep)) hr_heal_types(j->listing, j->types);
    uint64_t bytes = plan_bytes(j, keep);
    if (bytes > j->options.bytes) return false;
    hr_allot_more(j->listing, j->costs, keep, j->options.bytes - bytes, j->types);
    return true;
}

static bool plan_freely(const job *j, uint32_t keep) {
    hr_allot_least(j->listing, j->types);
    return fill_size(j, keep);
}

/* Gives no tensor more bytes than it has. */
static bool use_one_type(const job *j, const char *name) {
    if (!hr_choose_types(j->listing, &(hr_quantize_options){.type = name}, j->types, NULL))
        return false;
    for (size_t i = 0; i < j->listing->count; i++)
        if (!isfinite(j->costs[i].of[j->types[i]]))
            j->types[i] = hr_kept_type(&j->listing->tensors[i]);
    return true;
}

/* The largest single type that fits, with the bytes that it leaves over spent on top. */
static bool plan_evenly(const job *j) {
    static const char *const names[] = {"Q8_0", "Q6_K", "Q5_K", "Q4_K", "IQ4_XS", "Q3_K", "Q2_K"};
    for (size_t i = 0; i < HR_COUNT(names); i++)
        if (use_one_type(j, names[i]) && fill_size(j, 0)) return true;
    return false;
}

static double expert_bits(const job *j) {
    double bits = 0, values = 0;
    for (size_t i = 0; i < j->listing->count; i++) {
        const hr_listed *t = &j->listing->tensors[i];
        if (t->kind != HR_KIND_EXPERTS) continue;
        bits += 8 * (double)hr_tensor_bytes(t, j->types[i], 0);
        values += (double)t->items * t->rows * t->cols;
    }
    return bits / values;
}

static void tell_plan(const job *j, uint32_t keep) {
    uint64_t total = plan_bytes(j, keep), bytes[HR_TYPE_COUNT] = {0};
    for (size_t i = 0; i < j->listing->count; i++)
        bytes[j->types[i]] += hr_tensor_bytes(&j->listing->tensors[i], j->types[i], keep);
    char experts[64] = "", shares[384] = "";
    if (j->geometry->experts)
        snprintf(experts, sizeof experts, ", %u of %u experts%s",
                 keep ? keep : j->geometry->experts, j->geometry->experts,
                 heals(j, keep) ? ", healed" : "");
    for (hr_type type = 0; type < HR_TYPE_COUNT; type++)
        if (bytes[type] >= total / 100)
            snprintf(shares + strlen(shares), sizeof shares - strlen(shares), ", %.0f%% %s",
                     100 * (double)bytes[type] / (double)total, hr_types[type].name);
    say(j, "plan %u: %s%s%s", j->plans, hr_size(total).text, experts, shares);
}

/* ---- Trials -------------------------------------------------------------------------------- */

static bool write_plan(job *j, uint32_t keep, hr_output *output) {
    uint32_t *kept = NULL;
    if (keep && !(kept = hr_choose_experts(&j->calibration, HR_BY_CONTRIBUTION, 0,
                                           j->listing->layers, keep, j->err)))
        return false;
    hr_recipe recipe = {.types = j->types, .keep = keep, .kept = kept, .imatrix = j->imatrix};
    bool ok = hr_rewriter_write(j->rewriter, &recipe, output, j->err);
    free(kept);
    return ok &&
           (!heals(j, keep) || hr_heal(j->model, j->engine, &j->learned, output, NULL, j->err));
}

static bool score(job *j, const hr_output *output, hr_scores *scores) {
    hr_model_options engine = HR_INIT(hr_model_options);
    if (j->engine && !hr_take_sized(&engine, j->engine, "hr_model_options", j->err)) return false;
    engine.norms = NULL; /* that told how to read the input */
    hr_model *model = hr_corpus_open_model(&j->held_out, hr_output_draft(output), &engine, j->err);
    bool ok = model && hr_baseline_compare(j->baseline, model, scores, j->err);
    hr_model_close(model);
    return ok;
}

/* Writes the present plan without a name, and keeps it if it is the best so far. */
static bool try_plan(job *j, uint32_t keep) {
    size_t bytes = j->listing->count * sizeof *j->types;
    if (j->plans && !keep && memcmp(j->types, j->tried, bytes) == 0) return true;
    memcpy(j->tried, j->types, bytes);
    if (!j->plans++)
        hr_warn_of_requantizing(j->listing, j->types, j->options.note, j->options.note_user);
    tell_plan(j, keep);
    hr_scores scores = HR_INIT(hr_scores);
    hr_output *output = hr_output_create(j->path, j->options.replace, j->err);
    bool ok = output && write_plan(j, keep, output) && score(j, output, &scores);
    if (ok) say(j, "plan %u has a KL of %.4g", j->plans, scores.kl_mean);
    if (ok && (!j->best || scores.kl_mean < j->result.kl_mean)) {
        j->result = (hr_shrink_result){.size = sizeof j->result,
                                       .bytes = hr_output_bytes(output),
                                       .parameters = hr_count_parameters(j->listing, keep),
                                       .kl_mean = scores.kl_mean,
                                       .top1 = scores.top1,
                                       .experts = keep ? keep : j->geometry->experts,
                                       .held_out = (uint32_t)j->held_out.count};
        j->chosen = j->plans;
        hr_output *beaten = j->best;
        j->best = output;
        output = beaten;
    }
    hr_output_close(output);
    return ok;
}

/* Takes experts away for as long as that helps. */
static bool try_pruning(job *j) {
    const hr_geometry *g = j->geometry;
    uint32_t step = HR_MAX(g->experts / PRUNING_STEPS, 1);
    for (uint32_t keep = g->experts; keep > g->experts_used;) {
        keep -= HR_MIN(step, keep - g->experts_used);
        if (!plan_freely(j, keep)) continue;
        if (!try_plan(j, keep)) return false;
        if (j->chosen != j->plans) break;
    }
    return true;
}

static bool try_plans(job *j) {
    bool whole = plan_freely(j, 0);
    bool tight = j->geometry->experts && (!whole || expert_bits(j) < AMPLE_BITS);
    return (!whole || (try_plan(j, 0) && (!plan_evenly(j) || try_plan(j, 0)))) &&
           (!tight || try_pruning(j));
}

/* ---- Before any trial ---------------------------------------------------------------------- */

static bool split_corpus(job *j) {
    if (!hr_corpus_take(&j->learned, j->options.corpus, j->err)) return false;
    if (j->learned.count < LEAST_TOKENS)
        return hr_fail(j->err, HR_ERROR_ARGUMENT,
                       "the calibration text has %zu tokens; give at least %d, and better 20,000",
                       j->learned.count, LEAST_TOKENS);
    j->held_out = j->learned;
    j->held_out.count = HR_MIN(j->learned.count / HR_HOLD_ONE_IN, MOST_HELD_OUT);
    j->learned.count -= j->held_out.count;
    j->held_out.tokens += j->learned.count;
    return true;
}

/* The smallest plan needs no measurement. The output is opened only to be refused early. */
static bool check_request(job *j) {
    const hr_geometry *g = j->geometry;
    uint32_t keep = g->experts > g->experts_used ? g->experts_used : 0;
    hr_allot_least(j->listing, j->types);
    if (heals(j, keep)) hr_heal_types(j->listing, j->types);
    uint64_t least = plan_bytes(j, keep);
    if (least > j->options.bytes)
        return hr_fail(j->err, HR_ERROR_ARGUMENT,
                       "%s cannot be made that small; use --to %s or more", j->model,
                       hr_size(least).text);
    uint64_t largest = HR_MIN(j->options.bytes, hr_rewriter_bytes(j->rewriter, &(hr_recipe){0}));
    hr_output *output = hr_rewriter_create_output(j->rewriter, j->path, j->options.replace, j->err);
    bool ok = output && hr_output_reserve(output, 2 * largest, j->err); /* two plans at a time */
    hr_output_close(output);
    return ok;
}

static bool calibrate(job *j) {
    hr_calibration *c = &j->calibration;
    return (c->imatrix = hr_output_create(j->path, true, j->err)) &&
           hr_calibrate(j->model, j->engine, &j->learned, c, j->err) &&
           (j->imatrix =
                hr_rewriter_open_imatrix(j->rewriter, hr_output_draft(c->imatrix), j->err)) &&
           (j->costs = hr_measure_costs(j->rewriter, j->imatrix, j->err));
}

static bool record_baseline(job *j) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s", j->path);
    hr_model *model = hr_corpus_open_model(&j->held_out, j->model, j->engine, j->err);
    if (model) j->baseline = hr_baseline_record(model, &j->held_out, dirname(path), j->err);
    hr_model_close(model);
    return j->baseline;
}

static bool shrink(job *j) {
    if (!split_corpus(j) || !(j->rewriter = hr_rewriter_open(j->model, j->engine, j->err)))
        return false;
    j->listing = hr_rewriter_listing(j->rewriter);
    j->geometry = hr_rewriter_geometry(j->rewriter);
    if (!(j->types = hr_alloc(2 * j->listing->count, sizeof *j->types, j->err))) return false;
    j->tried = j->types + j->listing->count;
    if (!check_request(j) || !calibrate(j) || !record_baseline(j) || !try_plans(j)) return false;
    if (j->plans > 1) say(j, "keeping plan %u", j->chosen);
    return hr_output_finish(j->best, j->err);
}

bool hr_shrink(const char *model, const char *path, const hr_model_options *engine,
               const hr_shrink_options *options, hr_shrink_result *result, hr_error *err) {
    job j = {model, path, engine, .options = HR_INIT(hr_shrink_options), .err = err};
    bool ok = hr_take_sized(&j.options, options, "hr_shrink_options", err) && shrink(&j);
    if (ok && result) hr_copy_sized(result, &j.result);
    hr_output_close(j.best);
    hr_baseline_destroy(j.baseline);
    hr_imatrix_close(j.imatrix);
    hr_output_close(j.calibration.imatrix);
    hr_rewriter_close(j.rewriter);
    free(j.calibration.use);
    free(j.costs);
    free(j.types);
    return ok;
}
