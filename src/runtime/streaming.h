/* The options that steer the expert cache, from opening a model to loading it. */
#ifndef HR_RUNTIME_STREAMING_H
#define HR_RUNTIME_STREAMING_H

#include "store/store.h"

typedef struct hr_streaming {
    uint32_t *profile; /* every expert, hottest first; or NULL */
    size_t profiled;
    char *trace_path;
} hr_streaming;

/* Checks the options and hands them to an open store. Free the result even if this fails. */
bool hr_streaming_open(hr_streaming *streaming, hr_store *store, const hr_geometry *g,
                       const hr_model_options *options, hr_error *err);

/* After the store is closed. */
void hr_streaming_free(hr_streaming *streaming);

/* Reads the experts that a store with its pool starts with. */
bool hr_streaming_start(const hr_streaming *streaming, hr_store *store, bool resident,
                        hr_meter *meter, hr_error *err);

#endif
