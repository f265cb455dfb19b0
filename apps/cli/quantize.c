/* headrace quantize: writes a model as GGUF, in other types. */
#include "corpus.h"
#include "hub/hub.h"
#include "writing.h"

#include <stdlib.h>

bool hr_cli_quantize(const hr_settings *settings, hr_error *err) {
    hr_quantize_options options = hr_cli_quantize_options(settings);
    if (!options.type && !options.expert_type && !options.tensor_types)
        return fail_usage(err, "--type is missing; try --type Q4_K_M");
    char *path = hr_hub_locate(settings->model, settings, err);
    if (!path) return false;
    hr_model_options engine = hr_engine_options(settings);
    hr_quantize_result result = HR_INIT(hr_quantize_result);
    hr_healing healing = HR_INIT(hr_healing);
    hr_corpus corpus = {0};
    options.corpus = settings->file || settings->heal ? &corpus : NULL;
    options.heal = settings->heal;
    options.healing = &healing;
    bool ok = (!options.corpus || hr_cli_corpus_open(&corpus, path, settings, err)) &&
              hr_quantize(path, settings->output, &engine, &options, &result, err);
    hr_cli_corpus_close(&corpus);
    free(path);
    if (!ok) return false;
    json_t *report = hr_cli_report_written(settings, result.bytes, result.parameters);
    if (settings->heal) hr_cli_report_healing(report, &healing);
    if (settings->json)
        ok = hr_report_print_json(report, err);
    else
        hr_cli_print_written(settings, report);
    json_decref(report);
    return ok;
}
