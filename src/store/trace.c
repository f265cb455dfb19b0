#include "store/trace.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

struct hr_trace {
    const char *path;
    FILE *file;
};

hr_trace *hr_trace_create(const char *path, uint32_t layers, uint32_t experts, uint32_t routes,
                          hr_error *err) {
    hr_trace *trace = hr_alloc(1, sizeof *trace, err);
    if (!trace) return NULL;
    *trace = (hr_trace){path, fopen(path, "wxe")};
    if (!trace->file) {
        hr_set_error(err, HR_ERROR_IO, "cannot create the trace %s: %m%s", path,
                     errno == EEXIST ? "; remove it, or name another file" : "");
        free(trace);
        return NULL;
    }
    fprintf(trace->file, HR_TRACE_HEADING " %u %u %u\n", layers, experts, routes);
    return trace;
}

void hr_trace_close(hr_trace *trace) {
    if (trace) fclose(trace->file);
    free(trace);
}

bool hr_trace_add(hr_trace *trace, const hr_demand *demand, hr_error *err) {
    fprintf(trace->file, "%u %u %u", demand->layer, demand->rows, demand->count);
    for (size_t i = 0; i < demand->count; i++)
        fprintf(trace->file, " %u:%u", demand->ids[i], demand->uses[i]);
    fputc('\n', trace->file);
    return (fflush(trace->file) == 0 && !ferror(trace->file)) ||
           hr_fail(err, HR_ERROR_IO, "cannot write the trace %s: %m", trace->path);
}
