/* headrace quantize: writes a model as GGUF, in other types. */
#include "hub/hub.h"
#include "report.h"
#include "writing.h"

#include <stdlib.h>

bool hr_cli_quantize(const hr_settings *settings, hr_error *err) {
    hr_quantize_options options = hr_cli_quantize_options(settings);
    if (!options.type && !options.expert_type && !options.tensor_types)
        return fail_usage(err, "--type is missing; try --type Q4_K_M");
    char *path = hr_hub_locate(settings->model, settings->revision, err);
    if (!path) return false;
    hr_model_options engine = hr_cli_writing_options(settings);
    hr_quantize_result result = HR_INIT(hr_quantize_result);
    bool ok = hr_quantize(path, settings->output, &engine, &options, &result, err);
    free(path);
    if (!ok) return false;
    json_t *report = hr_cli_report_written(settings, result.bytes, result.parameters);
    if (settings->json)
        ok = hr_report_print_json(report, err);
    else
        hr_cli_print_written(settings, report);
    json_decref(report);
    return ok;
}
