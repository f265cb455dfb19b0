#include "writing.h"

#include "report.h"
#include "terminal.h"

#include <stdio.h>
#include <sys/resource.h>

static void show_note(void *user, const char *line) {
    (void)user;
    hr_terminal_note("%s", line);
}

hr_quantize_options hr_cli_quantize_options(const hr_settings *settings) {
    hr_quantize_options options = settings->quantize;
    options.size = sizeof options;
    options.replace = settings->force;
    options.note = show_note;
    return options;
}

json_t *hr_cli_report_written(const hr_settings *settings, uint64_t bytes, uint64_t parameters) {
    struct rusage usage = {0};
    getrusage(RUSAGE_SELF, &usage);
    json_t *report = hr_cli_need(json_object());
    hr_report_count(report, "bytes", bytes);
    if (parameters) {
        hr_report_count(report, "parameters", parameters);
        hr_report_real(report, "bits_per_weight", 8 * (double)bytes / (double)parameters);
    }
    hr_report_real(report, "seconds", hr_cli_now() - settings->start);
    hr_report_count(report, "peak_rss_bytes", (uint64_t)usage.ru_maxrss * 1024);
    return report;
}

void hr_cli_print_written(const hr_settings *settings, const json_t *report) {
    printf("wrote %s: %s, %.2f bits a weight, in %.1f s\n", settings->output,
           hr_cli_size(hr_report_get(report, "bytes")).text,
           hr_report_get(report, "bits_per_weight"), hr_report_get(report, "seconds"));
}
