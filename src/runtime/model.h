/* An open model, as its sessions see it. */
#ifndef HR_RUNTIME_MODEL_H
#define HR_RUNTIME_MODEL_H

#include "model/network.h"
#include "runtime/drafting.h"
#include "runtime/options.h"
#include "runtime/placement.h"
#include "runtime/saved.h"
#include "runtime/streaming.h"
#include "runtime/towers.h"

/* What the plan leaves for each thread's stack. */
#define HR_THREAD_MARGIN (384 * HR_KIB)

struct hr_model {
    hr_source *source;
    hr_catalogue *catalogue;
    const hr_geometry *geometry;
    hr_tokenizer *tokenizer;
    hr_error tokenizer_error; /* why there is none */
    struct hr_recast *recast; /* NULL unless it is quantised as it loads */
    hr_store store;
    hr_streaming streaming;
    hr_network network;
    hr_backend *backend;
    hr_kv_types kv;
    char kv_name[8];
    uint32_t threads;
    hr_reader_kind reader;
    bool buffered;
    hr_progress_fn *progress;
    void *progress_user;
    hr_key settings; /* all but the weights that decides the bits of a state */
    hr_key stamps;   /* the sizes, inodes and times of its files */
    hr_key identity; /* both */

    hr_needs needs;
    hr_plan plan;
    hr_placement placement; /* only with a card */
    hr_error card_absence;  /* why there is none, if one would have helped */
    bool loaded;
    bool busy; /* inside a feed, whose callbacks must leave the workspace alone */

    uint8_t *workspace;
    size_t workspace_bytes;
    uint32_t workspace_rows; /* the largest batch that it is known to hold */
    hr_stopwatch stopwatch;
    uint64_t kv_bytes;
    hr_drafting drafting;
    hr_towers towers;
    hr_media_settings media; /* fixed once the model is open */
};

/* Of the memory that sessions and batches take. */
static inline const hr_needs *hr_state_needs(const hr_model *model) {
    return model->store.card ? &model->placement.needs : &model->needs;
}

static inline const hr_plan *hr_state_plan(const hr_model *model) {
    return model->store.card ? &model->placement.plan : &model->plan;
}

/* In either memory. If not, they are read by row. */
static inline bool hr_holds_tables(const hr_model *model) {
    return model->plan.holds_tables || model->placement.plan.holds_tables;
}

/* The workspace that a batch of so many rows needs, however many of them want logits. */
size_t hr_workspace_bytes(const hr_model *model, uint32_t rows);

/* Makes the workspace hold a batch of *rows, lowering that as far as `least` if need be. */
bool hr_workspace_reserve(hr_model *model, uint32_t *rows, uint32_t least, hr_error *err);

/* Gives the workspace back to the expert cache, if it holds batches of more than `rows`. */
void hr_workspace_trim(hr_model *model, uint32_t rows);

#endif
