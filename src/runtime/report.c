/* What a model tells about itself: its shape, its plan and its counters. */
#include "base/machine.h"
#include "runtime/model.h"
#include "store/lift.h"

typedef struct census {
    uint64_t bytes[HR_TYPE_COUNT];
    uint64_t parameters, one_expert_a_layer, ngram_bytes;
} census;

static void count(census *c, const hr_layout *layout, uint64_t copies) {
    c->bytes[layout->type] += copies * hr_layout_bytes(layout);
    c->parameters += copies * layout->rows * layout->cols;
}

static census take_census(const hr_model *model) {
    const hr_geometry *g = model->geometry;
    census c = {0};
    for (const hr_weight *weight = model->store.weights.first; weight; weight = weight->next)
        count(&c, &weight->tensor.layout, 1);
    for (const hr_weight *table = model->store.tables.first; table; table = table->next)
        count(&c, &table->tensor.layout, 1);
    const hr_sharded_table *ngrams = hr_catalogue_ngrams(model->catalogue);
    for (size_t i = 0; i < ngrams->count; i++) {
        count(&c, &ngrams->shards[i].tensor.layout, 1);
        c.ngram_bytes += hr_layout_bytes(&ngrams->shards[i].tensor.layout);
    }
    for (uint32_t layer = 0; g->experts && layer < g->layers; layer++)
        for (hr_expert_part part = 0; part < HR_EXPERT_PARTS; part++) {
            const hr_layout *layout = hr_cache_layout(model->store.cache, layer, part);
            count(&c, layout, g->experts);
            c.one_expert_a_layer += hr_layout_bytes(layout);
        }
    return c;
}

static void describe_card(const hr_model *model, hr_model_info *info) {
    const hr_store *store = &model->store;
    const hr_placement *p = &model->placement;
    info->device_note = model->card_absence.status ? model->card_absence.message : NULL;
    info->ram_dense_bytes =
        store->weights.bytes + (model->plan.holds_tables ? store->tables.bytes : 0);
    if (!store->card) return;
    info->card = store->card->name;
    info->vram_budget = p->plan.budget;
    info->least_vram = p->plan.least_budget;
    info->automatic_vram = p->plan.automatic;
    info->vram_process_bytes = p->needs.process;
    info->vram_dense_bytes = p->needs.weights + hr_weights_lifted_bytes(&store->tables);
    info->vram_cache_bytes = info->experts ? HR_MIN(p->plan.pool, p->needs.cache_full) : 0;
    if (p->plan.resident) info->cache_bytes = 0;
}

void hr_model_get_info(const hr_model *model, hr_model_info *info) {
    static const char *const formats[] = {"GGUF", "Hugging Face", "MLX"};
    const hr_geometry *g = model->geometry;
    const hr_plan *plan = &model->plan;
    census c = take_census(model);
    hr_model_info all = {
        .size = sizeof all,
        .architecture = g->architecture,
        .format = formats[hr_source_format(model->source)],
        .device = model->backend->device,
        .isa = model->backend->isa,
        .kv = model->kv_name,
        .reader = hr_reader_name(model->store.reader),
        .pack = hr_source_pack(model->source),
        .layers = g->layers,
        .width = g->width,
        .heads = g->attention.heads,
        .kv_heads = g->attention.kv_heads,
        .head_size = g->attention.head_size,
        .vocabulary = g->vocabulary,
        .ffn_width = g->ffn_width,
        .experts = g->experts,
        .experts_used = g->experts_used,
        .trained_context = g->context,
        .files = hr_source_file_count(model->source),
        .parameters = c.parameters,
        .dense_bytes = hr_weights_file_bytes(&model->store.weights),
        .table_bytes = c.ngram_bytes,
        .expert_bytes = c.one_expert_a_layer * g->experts,
        .token_expert_bytes = c.one_expert_a_layer * g->experts_used,
        .kv_bytes_per_token = model->backend->state.page_bytes / HR_PAGE_TOKENS,
        .state_bytes = hr_state_needs(model)->session,
        .batch_bytes = hr_workspace_bytes(model, plan->batch),
        .process_bytes = model->needs.process,
        .cache_bytes = HR_MIN(plan->pool, hr_cache_get_sizes(model->store.cache).full),
        .budget = plan->budget,
        .least_budget = plan->least_budget,
        .context = plan->context,
        .batch = plan->batch,
        .threads = model->threads,
        .automatic_budget = plan->automatic,
        .resident = plan->resident,
        .sees = hr_towers_have(&model->towers, HR_VISION, NULL),
        .hears = hr_towers_have(&model->towers, HR_AUDIO, NULL),
        .tower_bytes = hr_towers_file_bytes(&model->towers),
    };
    all.token_bytes = all.dense_bytes + all.token_expert_bytes;
    *(hr_holds_tables(model) ? &all.dense_bytes : &all.table_bytes) +=
        hr_weights_file_bytes(&model->store.tables);
    for (uint32_t layer = 0; layer < g->layers; layer++)
        all.attention_layers += g->mixer[layer] != HR_MIXER_DELTA;
    for (uint32_t file = 0; file < all.files; file++) {
        uint64_t bytes;
        hr_source_file(model->source, file, &bytes);
        all.file_bytes += bytes;
    }
    describe_card(model, &all);
    hr_copy_sized(info, &all);
}

const char *hr_model_weight_type(const hr_model *model, size_t index, uint64_t *bytes) {
    census c = take_census(model);
    for (hr_type type = 0; type < HR_TYPE_COUNT; type++) {
        if (!c.bytes[type] || index--) continue;
        if (bytes) *bytes = c.bytes[type];
        return hr_types[type].name;
    }
    return NULL;
}

/* All of it is taken when the model loads. */
static uint64_t vram_taken(const hr_model *model) {
    const hr_placement *p = &model->placement;
    return p->needs.process + p->needs.weights + hr_weights_lifted_bytes(&model->store.tables) +
           p->plan.pool;
}

void hr_model_get_stats(const hr_model *model, hr_stats *stats) {
    hr_cache_counts counts = hr_cache_get_counts(model->store.cache);
    hr_stats all = {.size = sizeof all,
                    .disk_bytes = hr_reader_bytes(model->store.reader) +
                                  hr_row_cache_disk_bytes(model->store.ngrams),
                    .expert_hits = counts.hits + hr_vram_hits(model->store.vram),
                    .vram_hits = hr_vram_hits(model->store.vram),
                    .peak_vram_bytes = model->store.lifted ? vram_taken(model) : 0,
                    .expert_misses = counts.misses,
                    .expert_guesses = counts.guesses,
                    .good_guesses = counts.good_guesses,
                    .media_encoded = model->towers.encoded,
                    .kv_bytes = model->kv_bytes,
                    .drafted = model->drafting.drafted,
                    .accepted = model->drafting.accepted,
                    .peak_rss_bytes = hr_peak_resident_bytes()};
    hr_copy_sized(stats, &all);
}

const char *hr_model_phase(const hr_model *model, size_t index, double *seconds) {
    static const char *const names[HR_PHASE_COUNT] = {
        [HR_PHASE_EMBED] = "embedding",     [HR_PHASE_PROJECT] = "projections",
        [HR_PHASE_ATTENTION] = "attention", [HR_PHASE_DELTA] = "delta_net",
        [HR_PHASE_ROUTE] = "routing",       [HR_PHASE_EXPERTS] = "experts",
        [HR_PHASE_HEAD] = "head",           [HR_PHASE_DRAFT] = "drafter",
        [HR_PHASE_DISK] = "disk",           [HR_PHASE_STREAMS] = "hyper_connections",
        [HR_PHASE_TOWERS] = "towers",       [HR_PHASE_CARD] = "card",
        [HR_PHASE_OTHER] = "other",
    };
    if (index >= HR_PHASE_COUNT) return NULL;
    if (seconds) *seconds = model->stopwatch.seconds[index];
    return names[index];
}
