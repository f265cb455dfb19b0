/* A log of the demands on the cache, for bench/replay.c. docs/streaming.md has the format. */
#ifndef HR_STORE_TRACE_H
#define HR_STORE_TRACE_H

#include "store/policy.h"

#define HR_TRACE_HEADING "headrace-trace 1"

typedef struct hr_trace hr_trace;

/* Refuses a path that exists. `path` must outlive the trace. */
hr_trace *hr_trace_create(const char *path, uint32_t layers, uint32_t experts, uint32_t routes,
                          hr_error *err);
void hr_trace_close(hr_trace *trace);

/* Each line reaches the file at once, so a killed server leaves a trace that can be replayed. */
bool hr_trace_add(hr_trace *trace, const hr_demand *demand, hr_error *err);

#endif
