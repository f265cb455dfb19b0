/* The public face of a tap: what each token meets in each layer of experts. */
#include <stdlib.h>

#include "runtime/model.h"

struct hr_watch {
    hr_model *model;
    hr_tap tap;
    hr_watch_fn *receive;
    void *user;
    float output[];
};

static bool show_layer(void *user, const hr_tapped_experts *layer, hr_error *err) {
    hr_watch *watch = user;
    if (layer->layer >= watch->model->geometry->layers) return true; /* a drafter's */
    for (size_t row = 0; row < layer->input.count; row++) {
        hr_tapped_routed(layer, row, watch->output);
        hr_layer_view view = {.size = sizeof view,
                              .layer = layer->layer,
                              .width = layer->input.width,
                              .routes = layer->routes,
                              .shared_width = layer->shared_hidden.width,
                              .input = hr_rows_at(layer->input, row),
                              .experts = layer->ids + row * layer->routes,
                              .weights = layer->weights + row * layer->routes,
                              .output = watch->output};
        if (view.shared_width) {
            view.shared_hidden = hr_rows_at(layer->shared_hidden, row);
            view.shared_gate = hr_tapped_shared_weight(layer, row);
        }
        if (!watch->receive(watch->user, &view))
            return hr_fail(err, HR_ERROR_CANCELLED, "watching the experts was cancelled");
    }
    return true;
}

static void set_tap(hr_model *model, const hr_tap *tap) {
    hr_workspace_trim(model, 0); /* it was measured for passes of the other kind */
    model->backend->tap = tap;
}

static bool can_watch(const hr_model *model, hr_error *err) {
    if (!model->geometry->experts)
        return hr_fail(err, HR_ERROR_UNSUPPORTED, "%s is a dense model, with no experts to watch",
                       hr_source_path(model->source));
    if (model->store.card)
        return hr_fail(err, HR_ERROR_UNSUPPORTED, "only the CPU can be watched; use --device cpu");
    return !(model->busy || model->backend->tap) ||
           hr_fail(err, HR_ERROR_ARGUMENT,
                   "a model takes one watch at a time, and none from inside a callback");
}

hr_watch *hr_watch_start(hr_model *model, hr_watch_fn *receive, void *user, hr_error *err) {
    if (!can_watch(model, err)) return NULL;
    hr_watch *watch = hr_alloc(1, sizeof *watch + model->geometry->width * sizeof(float), err);
    if (!watch) return NULL;
    *watch = (hr_watch){model, {.experts = show_layer, .user = watch}, receive, user};
    set_tap(model, &watch->tap);
    return watch;
}

void hr_watch_stop(hr_watch *watch) {
    if (watch) set_tap(watch->model, NULL);
    free(watch);
}
