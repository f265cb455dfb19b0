/* headrace pack: a second copy of the experts, each in one piece. */
#include "report.h"

#include <stdio.h>

static bool report_pack(const hr_settings *settings, const hr_model_info *info, hr_error *err) {
    if (!settings->json) {
        printf("%s: %s of experts\n", settings->output,
               hr_cli_size((double)info->expert_bytes).text);
        return true;
    }
    json_t *report = hr_cli_need(json_object());
    hr_report_text(report, "output", settings->output);
    hr_report_count(report, "expert_bytes", info->expert_bytes);
    bool ok = hr_report_print_json(report, err);
    json_decref(report);
    return ok;
}

bool hr_cli_pack(const hr_settings *settings, hr_error *err) {
    hr_settings own = *settings;
    own.options.pack = "off"; /* the one beside the model may be the one to replace */
    hr_engine engine;
    bool ok = hr_engine_open(&engine, settings->model, &own, err) &&
              hr_model_save_pack(engine.model, settings->output, settings->force, err) &&
              report_pack(settings, &engine.info, err);
    hr_engine_close(&engine);
    return ok;
}
