/* What the commands that write a model share. */
#ifndef HR_CLI_WRITING_H
#define HR_CLI_WRITING_H

#include "cli.h"

#include <jansson.h>

/* The settings' options, with notes on stderr. */
hr_quantize_options hr_cli_quantize_options(const hr_settings *settings);

/* A new object that tells of the written model, and the same on stdout for people. Without
 * `parameters` the object tells of any file. */
json_t *hr_cli_report_written(const hr_settings *settings, uint64_t bytes, uint64_t parameters);
void hr_cli_print_written(const hr_settings *settings, const json_t *report);

#endif
