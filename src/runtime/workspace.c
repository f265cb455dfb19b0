/* The scratch memory of passes. A large one is borrowed for a prompt and given back after it. */
#include "runtime/model.h"

/* No cached conversation is given up for a larger batch than this. */
enum { MODEST_BATCH = 128 };

size_t hr_workspace_bytes(const hr_model *model, uint32_t rows) {
    hr_pass dry = {.backend = model->backend, .batch = {.rows = rows, .wanted_count = rows}};
    dry.batch.two_way = model->towers.rules.two_way;
    hr_buffer hidden = hr_network_trunk(&model->network, &dry);
    hr_network_head(&model->network, &dry, hr_buffer_rows(hidden, 0, HR_MIN(rows, HR_HEAD_ROWS)));
    dry.used = 0;
    dry.batch.rows = dry.batch.wanted_count = HR_MIN(rows, HR_HEAD_ROWS);
    if (model->network.drafter) hr_network_draft(&model->network, &dry, (hr_shortlist){0});
    return hr_loan_bytes(dry.peak);
}

void hr_workspace_trim(hr_model *model, uint32_t rows) {
    if (model->workspace_rows <= rows) return;
    model->backend->release(model->backend, model->workspace, model->workspace_bytes);
    model->workspace = NULL;
    model->workspace_bytes = model->workspace_rows = 0;
}

bool hr_workspace_reserve(hr_model *model, uint32_t *rows, uint32_t least, hr_error *err) {
    if (*rows <= model->workspace_rows) return true;
    hr_workspace_trim(model, 0);
    for (;; *rows = HR_MAX(*rows / 2, least)) {
        size_t bytes = hr_workspace_bytes(model, *rows);
        model->store.modest = *rows > HR_MAX(MODEST_BATCH, least);
        model->workspace =
            model->backend->acquire(model->backend, bytes, *rows > least ? NULL : err);
        model->store.modest = false;
        if (model->workspace) {
            model->workspace_bytes = bytes;
            model->workspace_rows = *rows;
            return true;
        }
        if (*rows == least) return false;
    }
}
