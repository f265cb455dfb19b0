#include "runtime/streaming.h"

#include <stdlib.h>
#include <string.h>

#include "format/profile.h"
#include "runtime/model.h"

enum { MAX_BIAS = 100, DEFAULT_PROTECTED = 3 };

static bool take_bias(hr_route_bias *bias, const hr_model_options *o, hr_error *err) {
    if (!(o->route_bias >= 0 && o->route_bias <= MAX_BIAS))
        return hr_fail(err, HR_ERROR_ARGUMENT, "--route-bias is from 0 to %d", MAX_BIAS);
    if (!(o->route_top_bias >= 0 && o->route_top_bias <= o->route_bias))
        return hr_fail(err, HR_ERROR_ARGUMENT, "--route-top-bias is from 0 to --route-bias");
    *bias = (hr_route_bias){.rest = o->route_bias,
                            .top = o->route_top_bias,
                            .top_count = o->route_top ? o->route_top : DEFAULT_PROTECTED};
    return true;
}

bool hr_streaming_open(hr_streaming *streaming, hr_store *store, const hr_geometry *g,
                       const hr_model_options *options, hr_error *err) {
    static const char *const policies[] = {"learn", "lru", NULL};
    static const char *const modes[] = {"auto", "on", "off", NULL};
    int policy, mode;
    if (!hr_choose("--evict", options->evict, policies, "learn or lru", &policy, err) ||
        !hr_choose("--look-ahead", options->look_ahead, modes, "auto, on or off", &mode, err) ||
        !take_bias(&store->bias, options, err))
        return false;
    hr_cache_configure(store->cache, (hr_policy_kind)policy, (hr_look_ahead)mode);
    if (!g->experts && (options->profile || options->trace))
        return hr_fail(err, HR_ERROR_UNSUPPORTED,
                       "this model is dense, so it has no experts to %s; leave that flag out",
                       options->profile ? "--profile" : "--trace");
    if (options->trace) {
        size_t bytes = strlen(options->trace) + 1;
        if (!(streaming->trace_path = hr_alloc(bytes, 1, err))) return false;
        memcpy(streaming->trace_path, options->trace, bytes);
    }
    if (!options->profile) return true;
    streaming->profiled = (size_t)g->layers * g->experts;
    streaming->profile = hr_profile_read(options->profile, g, err);
    return streaming->profile;
}

void hr_streaming_free(hr_streaming *streaming) {
    free(streaming->profile);
    free(streaming->trace_path);
}

bool hr_streaming_start(const hr_streaming *streaming, hr_store *store, bool resident,
                        hr_meter *meter, hr_error *err) {
    if (streaming->trace_path && !hr_cache_trace(store->cache, streaming->trace_path, err))
        return false;
    if (!resident && !streaming->profile) return hr_meter_add(meter, 0, err);
    return hr_cache_fill(store->cache, streaming->profile, streaming->profiled, resident, meter,
                         err);
}
