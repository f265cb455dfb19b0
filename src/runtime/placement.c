#include "runtime/model.h"
#include "store/lift.h"

enum {
    /* A model that must leave weights in RAM anyway leaves room for so much. */
    ROOMY_CONTEXT = 8192,
    ROOMY_BATCH = 512,
};

#define WORTH_LEAVING (4 * HR_MIB) /* a smaller matrix costs more in round trips than it saves */
#define PASSAGE (256 * HR_MIB)     /* of RAM, for experts that only pass through it */

/* ---- Planning ------------------------------------------------------------------------------ */

void hr_prefer_card(hr_weights *weights) {
    for (hr_weight *w = weights->first; w; w = w->next)
        hr_weights_set_home(weights, w, w->use == HR_AS_STORED ? HR_IN_VRAM : HR_IN_BOTH);
}

/* The last matrix of at least that size goes back to RAM. False if there is none. */
static bool leave_one(hr_model *model, size_t least) {
    hr_weights *weights = &model->store.weights;
    hr_weight *last = NULL;
    for (hr_weight *w = weights->first; w; w = w->next)
        if (w->home == HR_IN_VRAM && hr_weight_lifted_bytes(w) >= least) last = w;
    if (!last) return false;
    hr_weights_set_home(weights, last, HR_IN_RAM);
    model->placement.needs.weights = hr_weights_lifted_bytes(weights);
    return true;
}

static bool fits(const hr_model *model, uint64_t budget, bool roomy) {
    hr_needs needs = model->placement.needs;
    hr_plan plan;
    if (roomy && !needs.context) needs.context = HR_MIN(needs.trained_context, ROOMY_CONTEXT);
    if (roomy) needs.process += hr_workspace_bytes(model, needs.batch ? needs.batch : ROOMY_BATCH);
    return hr_make_plan(&needs, budget, false, &plan, NULL);
}

static bool plan_vram(hr_model *model, uint64_t asked, hr_error *err) {
    hr_placement *p = &model->placement;
    uint64_t available = model->store.card->available;
    available -= HR_MIN(available / 32, 512 * HR_MIB); /* the desktop's needs vary */
    bool automatic = !asked || asked > available;
    uint64_t budget = automatic ? available : asked;
    bool split = !fits(model, budget, false);
    while (split && !fits(model, budget, true) && leave_one(model, WORTH_LEAVING)) {
    }
    while (!fits(model, budget, false) && leave_one(model, 0)) {
    }
    if (!hr_make_plan(&p->needs, budget, automatic, &p->plan, err)) return false;

    /* A large card is shared more easily if we take only what could be of use. */
    size_t session = p->needs.session + hr_div_up(p->plan.context, HR_PAGE_TOKENS) * p->needs.page;
    size_t useful = p->needs.cache_full + 2 * session * p->needs.sessions +
                    hr_workspace_bytes(model, p->plan.batch) + HR_GIB;
    p->plan.pool = HR_MIN(p->plan.pool, useful);
    return true;
}

static size_t nothing(void *user, uint32_t rows) {
    (void)user, (void)rows;
    return 0;
}

/* What the card's pool leaves to RAM's, with a tenth to spare for exchanges. */
static size_t experts_left(const hr_placement *p, const hr_needs *ram) {
    size_t room = p->plan.pool - HR_MIN(p->plan.pool, p->needs.sessions * p->needs.session);
    double left = p->plan.resident ? 0 : 1.1 - (double)room / (double)p->needs.cache_full;
    size_t missing = ram->cache_full - ram->cache_least;
    return ram->cache_least + HR_MIN((size_t)(HR_MAX(left, 0) * (double)missing), missing);
}

/* Look-ahead runs on the CPU. */
static void keep_routers(hr_store *store) {
    for (hr_weight *w = store->weights.first; w; w = w->next)
        if (hr_store_guesses_with(store, w) && w->home == HR_IN_VRAM)
            hr_weights_set_home(&store->weights, w, HR_IN_BOTH);
}

bool hr_plan_card(hr_model *model, const hr_model_options *options, hr_needs *needs,
                  hr_error *err) {
    hr_store *store = &model->store;
    hr_placement *p = &model->placement;
    const hr_state_layout *state = &model->backend->state;
    store->card = model->backend->card;
    if (!(store->vram = hr_vram_create(store->card, store->cache, err))) return false;
    hr_prefer_card(&store->weights);
    hr_cache_sizes sizes = hr_vram_get_sizes(store->vram);
    p->needs = *needs;
    p->needs.process = store->card->overhead;
    p->needs.weights = hr_weights_lifted_bytes(&store->weights);
    p->needs.opening_peak = 0;
    p->needs.cache_least = sizes.least;
    p->needs.cache_full = sizes.full;
    p->needs.session =
        2 * state->recurrent_bytes + hr_loan_bytes(model->geometry->vocabulary * sizeof(float));
    p->needs.page = state->page_bytes;
    p->needs.of_card = true;
    if (!plan_vram(model, options->vram, err)) return false;
    if (p->plan.holds_tables) hr_prefer_card(&store->tables);
    if (!p->plan.resident) keep_routers(store);
    hr_cache_make_eager(store->cache);

    needs->process += store->card->host_bytes + HR_LIFT_BUFFER;
    needs->weights = hr_loan_bytes(store->weights.bytes) + hr_row_cache_bytes(store->ngrams);
    needs->tables = hr_loan_bytes(store->tables.bytes);
    needs->cache_full = experts_left(p, needs);
    needs->session = hr_loan_bytes(model->geometry->vocabulary * sizeof(float));
    needs->page = 0;
    needs->batch_bytes = nothing;
    needs->trained_context = p->plan.context;
    needs->batch = p->plan.batch;
    return true;
}

/* ---- Loading ------------------------------------------------------------------------------- */

static bool load_weights(hr_model *model, hr_meter *meter, hr_error *err) {
    hr_store *store = &model->store;
    size_t bytes = hr_weights_lifted_bytes(&store->weights);
    store->card->lock(store->card, store->weights.arena, store->weights.bytes);
    store->lifted =
        store->card->allocate(store->card, bytes + hr_weights_lifted_bytes(&store->tables), err);
    return store->lifted &&
           hr_weights_lift(&store->weights, store->card, store->lifted, store->reader, meter,
                           err) &&
           hr_weights_lift(&store->tables, store->card, store->lifted + bytes, store->reader, meter,
                           err) &&
           hr_vram_reserve(store->vram, model->placement.plan.pool, err);
}

/* If RAM can hold every expert and the card cannot, they are read once and stay. Otherwise the
 * card's go through a small part of the cache, and RAM gets only the rest. */
static bool load_experts(hr_model *model, hr_meter *meter, hr_error *err) {
    hr_store *store = &model->store;
    const hr_streaming *s = &model->streaming;
    hr_cache_sizes sizes = hr_cache_get_sizes(store->cache);
    bool on_card = model->placement.plan.resident, resident = model->plan.resident;
    if (!on_card && store->pool >= sizes.full + model->needs.sessions * model->needs.session) {
        if (!hr_streaming_start(s, store, true, meter, err)) return false;
        hr_cache_lock(store->cache, store->card);
        return hr_vram_fill(store->vram, s->profile, s->profiled, NULL, err);
    }
    hr_cache_resize(store->cache, HR_MIN(store->pool, sizes.least + PASSAGE));
    hr_cache_lock(store->cache, store->card);
    bool ok = (!resident && !s->profile) ||
              hr_vram_fill(store->vram, s->profile, s->profiled, meter, err);
    hr_cache_resize(store->cache, store->pool);
    ok = ok && hr_streaming_start(s, store, resident && !on_card, meter, err);
    if (ok && !on_card) hr_cache_lock(store->cache, store->card);
    return ok;
}

bool hr_load_card(hr_model *model, hr_meter *meter, hr_error *err) {
    return load_weights(model, meter, err) && load_experts(model, meter, err);
}
