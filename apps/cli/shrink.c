/* headrace shrink: makes the best model of a given size. */
#include "corpus.h"
#include "hub/hub.h"
#include "writing.h"

#include <stdio.h>
#include <stdlib.h>

/* The file is there whether or not this machine can run it, so a failure here is no failure. */
static double expected_speed(const hr_settings *settings) {
    hr_engine engine;
    hr_error ignored;
    hr_speed speed = HR_INIT(hr_speed);
    if (hr_engine_open(&engine, settings->output, settings, &ignored))
        hr_model_measure_speed(engine.model, &speed, &ignored);
    hr_engine_close(&engine);
    return speed.expected;
}

static bool report(const hr_settings *settings, const hr_shrink_result *result, hr_error *err) {
    double speed = expected_speed(settings);
    json_t *object = hr_cli_report_written(settings, result->bytes, result->parameters);
    hr_report_count(object, "experts", result->experts);
    hr_report_real(object, "kl_mean", result->kl_mean);
    hr_report_real(object, "top1", result->top1);
    if (speed > 0) hr_report_real(object, "expected_tok_s", speed);
    bool ok = !settings->json || hr_report_print_json(object, err);
    if (!settings->json) {
        hr_cli_print_written(settings, object);
        printf("KL %.4g and top-1 agreement %.1f%%, on %u held-out tokens\n", result->kl_mean,
               100 * result->top1, result->held_out);
        if (speed > 0) printf("expect about %.3g tokens a second on this machine\n", speed);
    }
    json_decref(object);
    return ok;
}

bool hr_cli_shrink(const hr_settings *settings, hr_error *err) {
    if (!settings->target_bytes) return fail_usage(err, "give the size to reach, as in --to 8G");
    char *path = hr_hub_locate(settings->model, settings, err);
    if (!path) return false;
    hr_corpus corpus = {0};
    hr_model_options engine = hr_engine_options(settings);
    hr_shrink_options options = {.size = sizeof options,
                                 .bytes = settings->target_bytes,
                                 .corpus = &corpus,
                                 .replace = settings->force,
                                 .note = hr_cli_quantize_options(settings).note};
    hr_shrink_result result = HR_INIT(hr_shrink_result);
    bool ok = hr_cli_corpus_open(&corpus, path, settings, err) &&
              hr_shrink(path, settings->output, &engine, &options, &result, err) &&
              report(settings, &result, err);
    hr_cli_corpus_close(&corpus);
    free(path);
    return ok;
}
