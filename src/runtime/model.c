/* Opening a model: headers, then the plan, and only then the weights. */
#include "runtime/model.h"

#include <stdlib.h>

#include "base/machine.h"
#include "store/recast.h"
#include "text/tokenizer.h"

/* What the plan leaves for memory that no ledger sees: code that is not yet paged in, the heap and
 * the caller's own buffers. */
#define PROCESS_MARGIN (32 * HR_MIB)

/* Starting a card takes longer than the CPU needs for a long reply of so small a model. */
#define TINY_MODEL (64 * HR_MIB)

/* Of RAM. A driver that has been started keeps its part, even if the card then proves too full. */
#define LEAST_FOR_A_CARD (768 * HR_MIB)

/* A second row shares the dense weights with the first, but few of its experts. */
static double row_share(const hr_model *model) {
    if (model->store.card && model->placement.plan.resident) return 0.2;
    if (!model->geometry->experts) return 0.3;
    return model->plan.resident ? 0.45 : 0.8;
}

static size_t batch_bytes(void *model, uint32_t rows) {
    return hr_workspace_bytes(model, rows);
}

static void measure_needs(hr_model *model, const hr_model_options *o, uint64_t peak_before) {
    uint64_t peak = hr_peak_resident_bytes();
    const hr_state_layout *state = &model->backend->state;
    hr_cache_sizes cache = hr_cache_get_sizes(model->store.cache);
    /* Biased routing follows the cache's size, which must then be the same in every run. */
    uint64_t held = o->route_bias > 0 ? hr_steady_resident_bytes() : hr_resident_bytes();
    uint64_t for_media = model->media.patch || model->media.mel_bins ? o->media_reserved : 0;
    model->needs = (hr_needs){
        .process = held + PROCESS_MARGIN + model->threads * HR_THREAD_MARGIN +
                   HR_MIN(o->reserved, (uint64_t)1 << 60) + HR_MIN(for_media, (uint64_t)1 << 60),
        .weights =
            hr_loan_bytes(model->store.weights.bytes) + hr_row_cache_bytes(model->store.ngrams),
        .tables = hr_loan_bytes(model->store.tables.bytes),
        .opening_peak = peak > peak_before ? peak : 0,
        .cache_least = cache.least,
        .cache_full = cache.full,
        .session = 2 * hr_loan_bytes(state->recurrent_bytes) + /* with a checkpoint */
                   hr_loan_bytes(model->geometry->vocabulary * sizeof(float)),
        .page = hr_loan_bytes(state->page_bytes),
        .batch_bytes = batch_bytes,
        .user = model,
        .trained_context = HR_MIN(model->geometry->context, HR_MAX_CONTEXT),
        .sessions = HR_MAX(o->sessions, 1),
        .context = o->context,
        .batch = o->batch,
    };
}

static uint64_t automatic_budget(void) {
    return hr_automatic_budget(hr_available_memory(""), hr_resident_bytes());
}

static bool is_tiny(const hr_model *model) {
    const hr_store *store = &model->store;
    return hr_weights_file_bytes(&store->weights) + hr_cache_get_sizes(store->cache).files <
           TINY_MODEL;
}

static bool would_help(hr_model *model, const hr_model_options *o) {
    return (o->vram || !is_tiny(model)) &&
           (!o->memory || o->memory >= LEAST_FOR_A_CARD ||
            hr_fail(&model->card_absence, HR_ERROR_MEMORY,
                    "a graphics card's driver needs --mem %s", hr_size(LEAST_FOR_A_CARD).text));
}

static bool open_backend(hr_model *model, const hr_model_options *o, hr_device chosen,
                         hr_error *err) {
    static const char *const ways[] = {"auto", "cpu", "copy", NULL};
    const hr_drafter *drafter = model->network.drafter;
    int misses;
    if (!hr_choose("--misses", o->misses, ways, "auto, cpu or copy", &misses, err)) return false;
    hr_backend_options options = {.isa = o->isa,
                                  .threads = model->threads,
                                  .kv = model->kv,
                                  .draft = model->drafting.most,
                                  .hidden_width = hr_network_hidden_width(&model->network),
                                  .draft_layer = drafter && drafter->follow,
                                  .misses = (hr_misses)misses,
                                  .graphs = !o->no_graphs};
    if (chosen == HR_ON_CUDA || (chosen == HR_ON_ANY && would_help(model, o)))
        model->backend = hr_cuda_backend(model->geometry, &model->store, &options,
                                         chosen == HR_ON_CUDA ? err : &model->card_absence);
    if (!model->backend && chosen != HR_ON_CUDA)
        model->backend = hr_cpu_backend(model->geometry, &model->store, &options, err);
    return model->backend;
}

static bool open_store(hr_model *model, const hr_model_options *o, hr_error *err) {
    if ((o->quantize && !(model->recast = hr_recast_create(model->source, model->catalogue, o,
                                                           model->threads, err))) ||
        !hr_store_open(&model->store, model->source, model->catalogue, model->reader, o->buffered,
                       err))
        return false;
    if (!model->recast) return true;
    model->store.files++;
    return hr_recast_serve(model->recast, model->store.reader, err);
}

/* An expert that streamed would be quantised anew at every miss. */
static bool check_recast(const hr_model *model, hr_error *err) {
    if (model->recast && !hr_recast_is_used(model->recast))
        return hr_fail(err, HR_ERROR_UNSUPPORTED,
                       "--quantize needs a block type, and a model of F32, F16 or BF16 matrices; "
                       "run %s without it",
                       hr_source_path(model->source));
    return !model->recast || !model->geometry->experts || model->plan.resident ||
           hr_fail(err, HR_ERROR_MEMORY,
                   "--quantize needs room for all experts, %s; raise --mem, or write a file with "
                   "`headrace quantize` and run that",
                   hr_size(model->needs.cache_full).text);
}

static bool open_model(hr_model *model, const char *path, const hr_model_options *o,
                       hr_device chosen, hr_error *err) {
    uint64_t peak_before = hr_peak_resident_bytes();
    if (!hr_take_options(model, o, err) ||
        !(model->source = hr_source_open_packed(path, o->pack, err)) ||
        !hr_amend_source(model->source, o, err) ||
        !(model->catalogue = hr_catalogue_open(model->source, err)))
        return false;
    model->geometry = hr_catalogue_geometry(model->catalogue);
    if (!open_store(model, o, err) ||
        !hr_streaming_open(&model->streaming, &model->store, model->geometry, o, err) ||
        !hr_network_build(&model->network, model->catalogue, &model->store, err) ||
        !hr_drafting_open(model, o->draft_model, err) || !open_backend(model, o, chosen, err))
        return false;
    model->tokenizer = hr_tokenizer_load(model->source, &model->tokenizer_error);
    if (!hr_towers_open(model, o->mmproj, err)) return false;

    hr_store_sketch_routers(&model->store, o->isa);
    measure_needs(model, o, peak_before);
    return (!model->backend->card || hr_plan_card(model, o, &model->needs, err)) &&
           hr_make_plan(&model->needs, o->memory ? o->memory : automatic_budget(), !o->memory,
                        &model->plan, err) &&
           check_recast(model, err) && hr_model_identify(model, o, err);
}

/* A card that is too full is no reason to fail, and nor is the RAM that its driver takes. A budget
 * that the user gave it is. */
static hr_model *open_on(const char *path, const hr_model_options *o, hr_device chosen,
                         hr_error *err) {
    hr_error failure = {0};
    hr_model *model = hr_alloc(1, sizeof *model, err);
    if (!model || open_model(model, path, o, chosen, &failure)) return model;
    bool by_card = chosen == HR_ON_ANY && model->store.card && failure.status == HR_ERROR_MEMORY &&
                   (!o->vram || model->placement.plan.automatic);
    hr_model_close(model);
    if (!by_card && err) *err = failure;
    model = by_card ? open_on(path, o, HR_ON_CPU, err) : NULL;
    if (model) model->card_absence = failure;
    return model;
}

hr_model *hr_model_open(const char *path, const hr_model_options *options, hr_error *err) {
    hr_model_options complete = HR_INIT(hr_model_options);
    hr_device chosen;
    if (options && !hr_take_sized(&complete, options, "hr_model_options", err)) return NULL;
    return hr_choose_device(&complete, &chosen, err) ? open_on(path, &complete, chosen, err) : NULL;
}

/* Another program may have taken memory since the plan was made. An automatic budget follows. */
static bool follow_available_memory(hr_model *model, hr_error *err) {
    if (!model->plan.automatic) return true;
    uint64_t budget = automatic_budget();
    hr_plan smaller;
    if (budget >= model->plan.budget) return true;
    if (!hr_make_plan(&model->needs, budget, true, &smaller, err)) return false;
    model->plan = smaller;
    return true;
}

static uint64_t bytes_to_load(const hr_model *model) {
    const hr_store *store = &model->store;
    return hr_weights_file_bytes(&store->weights) +
           (hr_holds_tables(model) ? hr_weights_file_bytes(&store->tables) : 0) +
           (model->plan.resident       ? hr_cache_get_sizes(store->cache).files
            : model->streaming.profile ? model->plan.pool
                                       : 0);
}

static bool load(hr_model *model, hr_error *err) {
    hr_store *store = &model->store;
    if (!follow_available_memory(model, err)) return false;
    hr_meter meter = {model->progress, model->progress_user, 0, bytes_to_load(model)};
    if (!hr_weights_load(&store->weights, store->reader, &meter, err) ||
        !follow_available_memory(model, err))
        return false;
    meter.total = bytes_to_load(model);
    if ((model->plan.holds_tables &&
         !hr_weights_load(&store->tables, store->reader, &meter, err)) ||
        !hr_store_set_pool(store, model->plan.pool, err))
        return false;
    return store->card
               ? hr_load_card(model, &meter, err)
               : hr_streaming_start(&model->streaming, store, model->plan.resident, &meter, err);
}

bool hr_model_load(hr_model *model, hr_error *err) {
    if (model->loaded) return true;
    model->loaded = load(model, err) && hr_reader_unchanged(model->store.reader, err);
    if (!model->loaded) hr_store_unload(&model->store);
    hr_forecast_init(&model->drafting.forecast, row_share(model));
    return model->loaded;
}

void hr_model_close(hr_model *model) {
    if (!model) return;
    hr_towers_close(model);
    hr_workspace_trim(model, 0);
    hr_network_free(&model->network);
    hr_store_close(&model->store);
    if (model->backend) model->backend->destroy(model->backend);
    hr_recast_destroy(model->recast);
    hr_streaming_free(&model->streaming);
    hr_drafting_close(&model->drafting);
    hr_tokenizer_close(model->tokenizer);
    hr_catalogue_close(model->catalogue);
    hr_source_close(model->source);
    free(model);
}

const hr_tokenizer *hr_model_tokenizer(const hr_model *model, hr_error *err) {
    if (!model->tokenizer && err) *err = model->tokenizer_error;
    return model->tokenizer;
}
