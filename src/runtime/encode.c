/* Running a tower inside the budget, and keeping what it made. */
#include <stdlib.h>
#include <string.h>

#include "runtime/model.h"
#include "store/lift.h"

/* Of encodings that no feed holds: about twenty pictures, or four minutes of sound. */
#define MOST_KEPT (64 * HR_MIB)

/* ---- Giving back --------------------------------------------------------------------------- */

static void unload_stage(hr_model *model, hr_weights *weights, uint8_t *lifted) {
    model->backend->release(model->backend, lifted, hr_weights_lifted_bytes(weights));
    hr_weights_lower(weights);
    if (weights->arena) hr_store_repay_weights(&model->store, weights);
}

static bool drop_stage(hr_model *model) {
    for (hr_sense sense = 0; sense < HR_SENSES; sense++) {
        hr_tower *tower = &model->towers.list[sense];
        for (uint32_t stage = hr_tower_stages(tower); stage--;)
            if (tower->stages[stage].arena) {
                unload_stage(model, &tower->stages[stage], tower->stages[stage].lifted);
                return true;
            }
    }
    return false;
}

static bool drop_features(hr_model *model) {
    hr_towers *towers = &model->towers;
    if (!towers->decoded || towers->running) return false;
    hr_store_repay(&model->store, towers->features, towers->decoded->feature_count * sizeof(float));
    hr_media_close(towers->decoded);
    towers->decoded = NULL;
    return true;
}

static void drop_encoding(hr_model *model, hr_encoded **link) {
    hr_encoded *encoding = *link;
    *link = encoding->next;
    model->backend->release(model->backend, encoding->rows.address,
                            hr_buffer_bytes(encoding->rows));
    free(encoding);
}

static bool drop_oldest(hr_model *model) {
    hr_encoded **oldest = NULL;
    for (hr_encoded **link = &model->towers.encodings; *link; link = &(*link)->next)
        if (!(*link)->held) oldest = link;
    if (oldest) drop_encoding(model, oldest);
    return oldest;
}

/* Nothing is borrowed while a stage runs, so any of them may go. */
bool hr_towers_shed(void *model, bool urgent) {
    return drop_stage(model) || (urgent && (drop_features(model) || drop_oldest(model)));
}

void hr_towers_release(hr_model *model) {
    size_t kept = 0, most = HR_MIN(MOST_KEPT, hr_state_plan(model)->pool / 8);
    for (hr_encoded **link = &model->towers.encodings; *link;) {
        /* Those that were held are the first, and may be needed again by the very next feed. */
        kept += hr_buffer_bytes((*link)->rows);
        if (kept > most && !(*link)->held && link != &model->towers.encodings) {
            drop_encoding(model, link);
            continue;
        }
        (*link)->held = false;
        link = &(*link)->next;
    }
}

/* ---- Encoding ------------------------------------------------------------------------------ */

static bool decode(hr_model *model, const hr_media *media, hr_error *err) {
    hr_towers *towers = &model->towers;
    if (towers->decoded && memcmp(towers->decoded->hash, media->hash, sizeof media->hash) == 0)
        return true;
    drop_features(model);
    size_t bytes = media->feature_count * sizeof(float), spare = HR_MAX(media->scratch_bytes, 1);
    float *features = hr_store_borrow(&model->store, bytes, err);
    void *scratch = features ? hr_store_borrow(&model->store, spare, err) : NULL;
    if (!scratch) hr_prefix_error(err, "decoding %s", media->name);
    bool ok = scratch && hr_media_decode(media, features, scratch, err);
    hr_store_repay(&model->store, scratch, spare);
    if (!ok) {
        hr_store_repay(&model->store, features, bytes);
        return false;
    }
    towers->decoded = hr_media_retain(media);
    towers->features = features;
    return true;
}

typedef struct run {
    hr_model *model;
    const hr_tower *tower;
} run;

static bool report(const run *r, uint32_t stage, hr_error *err) {
    const hr_model *model = r->model;
    return !model->progress ||
           model->progress(model->progress_user, HR_STAGE_TOWER, stage,
                           hr_tower_stages(r->tower)) ||
           hr_fail(err, HR_ERROR_CANCELLED, "it was cancelled");
}

static void load_stage(hr_pass *pass, uint32_t stage) {
    const run *r = pass->user;
    hr_weights *weights = &r->tower->stages[stage];
    if (!report(r, stage, &pass->error) || weights->arena) return;
    pass->backend->finish(pass);
    if (!hr_pass_live(pass)) return;
    hr_pass_enter(pass, HR_PHASE_DISK);
    hr_store *store = &r->model->store;
    /* The card's loan comes first: a stage that is in RAM could be dropped to make room for it. */
    uint8_t *lifted = NULL;
    if (store->card && !(lifted = pass->backend->acquire(
                             pass->backend, hr_weights_lifted_bytes(weights), &pass->error)))
        return;
    if (!hr_store_borrow_weights(store, weights, &pass->error) ||
        (lifted && !hr_weights_lift(weights, store->card, lifted, store->reader, &(hr_meter){0},
                                    &pass->error)))
        unload_stage(r->model, weights, lifted);
}

static void check_result(hr_pass *pass, hr_buffer rows) {
    if (!hr_pass_live(pass)) return;
    pass->backend->check(pass, rows, HR_NO_LAYER);
    pass->backend->finish(pass);
    if (pass->error.status == HR_ERROR_NUMERIC)
        hr_set_error(&pass->error, HR_ERROR_NUMERIC,
                     "NaN or infinity in the tower: its weights are probably corrupt; download "
                     "them again");
}

/* Names what to raise --mem by, which would otherwise take a try for each loan. */
static void explain_need(const run *r, size_t workspace, hr_error *err) {
    size_t largest = 0;
    for (uint32_t stage = 0; stage < hr_tower_stages(r->tower); stage++)
        largest = HR_MAX(largest, r->tower->stages[stage].bytes);
    hr_set_error(err, HR_ERROR_MEMORY, "the tower needs %s of the memory budget; raise --mem",
                 hr_size(hr_loan_bytes(workspace) + hr_loan_bytes(largest)).text);
}

static bool run_tower(run *r, hr_features features, hr_buffer out, hr_error *err) {
    hr_model *model = r->model;
    hr_backend *backend = model->backend;
    hr_pass pass = {.backend = backend, .user = r};
    hr_tower_run(r->tower, &pass, features, load_stage);
    size_t bytes = pass.peak;

    pass.used = 0;
    pass.stopwatch = &model->stopwatch;
    pass.workspace = backend->acquire(backend, bytes, &pass.error);
    hr_pass_hold_phase(&pass, HR_PHASE_TOWERS);
    hr_buffer rows = hr_tower_run(r->tower, &pass, features, load_stage);
    check_result(&pass, rows);
    backend->columns(&pass, out, 0, rows, 0, out.width);
    backend->release(backend, pass.workspace, bytes);
    hr_store_shed(&model->store, 0);
    hr_pass_release_phase(&pass);

    if (pass.error.status == HR_ERROR_MEMORY && !backend->card) explain_need(r, bytes, &pass.error);
    if (pass.error.status != HR_OK && err) *err = pass.error;
    return pass.error.status == HR_OK && hr_reader_unchanged(model->store.reader, err) &&
           report(r, hr_tower_stages(r->tower), err);
}

static bool check_grid(const hr_tower_shape *shape, const hr_media *media, hr_error *err) {
    return shape->sense != HR_VISION ||
           HR_MAX(media->patch_columns, media->patch_rows) <= shape->positions ||
           hr_fail(err, HR_ERROR_UNSUPPORTED,
                   "the tower takes %u patches along a side, and this has %u by %u; crop it",
                   shape->positions, media->patch_columns, media->patch_rows);
}

static bool encode(hr_model *model, const hr_media *media, hr_encoded *out, hr_error *err) {
    hr_towers *towers = &model->towers;
    hr_media_part part = hr_media_get_part(media, out->part);
    run r = {model, &towers->list[hr_sense_of(media)]};
    hr_workspace_trim(model, 0);
    if (!decode(model, media, err)) return false;

    towers->running = true;
    out->rows = (hr_buffer){NULL, part.tokens, model->geometry->width};
    hr_features features = {towers->features + part.offset, part.rows, media->patch_columns};
    bool ok = check_grid(&r.tower->shape, media, err) &&
              (out->rows.address =
                   model->backend->acquire(model->backend, hr_buffer_bytes(out->rows), err)) &&
              run_tower(&r, features, out->rows, err);
    towers->running = false;
    towers->encoded += ok;
    if (!ok) hr_prefix_error(err, "encoding %s", media->name);
    if (!ok || out->part + 1 == media->part_count) drop_features(model);
    return ok;
}

const hr_encoded *hr_towers_encode(hr_model *model, const hr_media *media, uint32_t part,
                                   hr_error *err) {
    hr_encoded **first = &model->towers.encodings, **link = first;
    while (*link &&
           ((*link)->part != part || memcmp((*link)->hash, media->hash, sizeof media->hash) != 0))
        link = &(*link)->next;
    hr_encoded *encoding = *link;
    if (encoding) {
        *link = encoding->next;
    } else {
        if (!(encoding = hr_alloc(1, sizeof *encoding, err))) return NULL;
        *encoding = (hr_encoded){{media->hash[0], media->hash[1]}, .part = part};
        if (!encode(model, media, encoding, err)) {
            drop_encoding(model, &encoding);
            return NULL;
        }
    }
    encoding->held = true;
    encoding->next = *first;
    return *first = encoding;
}
