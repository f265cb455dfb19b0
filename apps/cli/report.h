/* What --json and --stats print. */
#ifndef HR_CLI_REPORT_H
#define HR_CLI_REPORT_H

#include "engine.h"

#include <jansson.h>

/* Each sets a member of an object. The first takes over `value`; NaN and infinity become null. */
void hr_report_set(json_t *object, const char *name, json_t *value);
void hr_report_count(json_t *object, const char *name, uint64_t count);
void hr_report_real(json_t *object, const char *name, double value);
void hr_report_text(json_t *object, const char *name, const char *text);

/* Appends to an array, taking over `value`. */
void hr_report_append(json_t *array, json_t *value);

/* A new array of token ids. */
json_t *hr_report_ids(const hr_token *tokens, size_t count);

/* A new object with the measurements that run, eval and bench share. Call it while the sessions
 * live, for it counts their keys and values. */
json_t *hr_report_work(const hr_engine *engine);

/* Prints such an object for people, on stderr. */
void hr_report_print_stats(const json_t *report);

/* Prints any object on one line of stdout. */
bool hr_report_print_json(const json_t *report, hr_error *err);

/* A numeric member, or 0. */
double hr_report_get(const json_t *object, const char *name);

#endif
