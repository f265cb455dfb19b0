/* headrace pull: downloads a model and prints its path. */
#include "hub/hub.h"
#include "report.h"
#include "terminal.h"

#include <stdlib.h>
#include <string.h>

bool hr_cli_pull(const hr_settings *settings, hr_error *err) {
    char *path = hr_hub_pull(settings->model, settings, err);
    if (!path) return false;
    json_t *report = hr_cli_need(json_object());
    hr_report_text(report, "path", path);
    bool ok = settings->json ? hr_report_print_json(report, err)
                             : hr_terminal_write(path, strlen(path), err);
    hr_terminal_end_line();
    json_decref(report);
    free(path);
    return ok;
}
