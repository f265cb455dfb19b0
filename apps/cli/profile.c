/* headrace profile: which experts a text uses, as a file for --profile and as a histogram. */
#include "corpus.h"
#include "terminal.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { DEFAULT_CHUNK = 512, BANDS = 10, BAR_WIDTH = 50 };

typedef struct profiling {
    const hr_settings *settings;
    hr_engine engine;
    hr_corpus corpus;
} profiling;

/* What would refuse the file at the end should do so before the work. */
static bool check(const profiling *p, hr_error *err) {
    const hr_settings *settings = p->settings;
    if (!p->engine.info.experts)
        return fail(err, "%s is dense, so it has no experts to profile", settings->model);
    if (!settings->force && access(settings->output, F_OK) == 0)
        return fail(err, "%s exists; give -o another name, or replace it with --force",
                    settings->output);
    return true;
}

static bool ignore_logits(void *user, size_t index, const float *logits) {
    (void)user, (void)index, (void)logits;
    return true;
}

/* Scored, not fed: without logits to give, the last layer would route nothing. */
static bool read_text(profiling *p, hr_error *err) {
    size_t chunk = p->settings->chunk ? p->settings->chunk : DEFAULT_CHUNK;
    if (chunk > p->corpus.count) chunk = p->corpus.count;
    if (!hr_engine_load(&p->engine, "a chunk (--chunk)", chunk, err)) return false;
    hr_session *session = hr_session_create(p->engine.model, err);
    bool ok = session;
    for (size_t at = 0, count = p->corpus.count; ok && at < count; at += chunk) {
        hr_session_rewind(session, 0);
        ok = hr_session_score(session, p->corpus.tokens + at,
                              count - at < chunk ? count - at : chunk, ignore_logits, NULL, err);
    }
    hr_session_destroy(session);
    return ok;
}

static int descending(const void *left, const void *right) {
    uint64_t a = *(const uint64_t *)left, b = *(const uint64_t *)right;
    return (a < b) - (a > b);
}

/* The share of all choices that each tenth of the experts took, the hottest first. */
static size_t measure_bands(const hr_engine *engine, double shares[BANDS]) {
    size_t count = (size_t)engine->info.layers * engine->info.experts, unused = 0;
    uint64_t *uses = hr_cli_alloc(count, sizeof *uses);
    hr_model_get_experts(engine->model, NULL, uses);
    qsort(uses, count, sizeof *uses, descending);
    double total = 0;
    for (size_t i = 0; i < count; i++)
        total += (double)uses[i];
    for (size_t i = 0; i < count; i++) {
        shares[i * BANDS / count] += (double)uses[i] / total;
        unused += !uses[i];
    }
    free(uses);
    return unused;
}

static void print_bands(const double shares[BANDS]) {
    printf("%-14s%9s%9s\n", "hottest", "choices", "in all");
    double sum = 0;
    for (int band = 0; band < BANDS; band++) {
        sum += shares[band];
        printf("%3d%% to %3d%%  %8.1f%%%8.1f%%  ", 100 * band / BANDS, 100 * (band + 1) / BANDS,
               100 * shares[band], 100 * sum);
        for (int i = 0; i < (int)(BAR_WIDTH * shares[band] / shares[0]); i++)
            putchar('#');
        putchar('\n');
    }
}

static bool report_profile(const profiling *p, hr_error *err) {
    double shares[BANDS] = {0};
    size_t unused = measure_bands(&p->engine, shares);
    if (!p->settings->json) {
        print_bands(shares);
        printf("%s: %zu tokens, which left %zu experts unused\n", p->settings->output,
               p->corpus.count, unused);
        return true;
    }
    json_t *report = hr_cli_need(json_object()), *histogram = hr_cli_need(json_array());
    for (size_t band = 0; band < BANDS; band++)
        hr_report_append(histogram, json_real(shares[band]));
    hr_report_text(report, "output", p->settings->output);
    hr_report_count(report, "tokens", p->corpus.count);
    hr_report_count(report, "unused_experts", unused);
    hr_report_set(report, "histogram", histogram);
    bool ok = hr_report_print_json(report, err);
    json_decref(report);
    return ok;
}

bool hr_cli_profile(const hr_settings *settings, hr_error *err) {
    profiling p = {.settings = settings};
    hr_settings own = *settings;
    own.options.draft = "off";
    bool ok = hr_cli_corpus_open(&p.corpus, settings->model, &own, err) &&
              hr_engine_open(&p.engine, settings->model, &own, err) && check(&p, err) &&
              read_text(&p, err) &&
              hr_model_save_profile(p.engine.model, settings->output, settings->force, err) &&
              report_profile(&p, err);
    hr_engine_close(&p.engine);
    hr_cli_corpus_close(&p.corpus);
    return ok;
}
