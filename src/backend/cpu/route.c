#include "backend/cpu/route.h"

enum { GUESS_ROWS = 128 }; /* of a prompt, so many show which experts it needs most */

/* Yields k distinct ids even from NaNs; the layer's check reports those. */
static void pick_largest(const float *logits, uint32_t count, uint32_t *ids, uint32_t k) {
    for (uint32_t id = 0; k && id < count; id++) {
        if (id >= k && !(logits[id] > logits[ids[k - 1]])) continue;
        uint32_t at = HR_MIN(id, k - 1);
        for (; at > 0 && logits[id] > logits[ids[at - 1]]; at--)
            ids[at] = ids[at - 1];
        ids[at] = id;
    }
}

/* How one layer's logits become ids. */
typedef struct picker {
    hr_buffer logits;
    hr_route_bias bias;
    const bool *kept; /* NULL without a bias */
} picker;

/* Picks ids[first..end) from the experts not yet picked. The absent ones lose the bias, rather than
 * the kept ones gaining it, so that a cache that keeps all changes no bit. */
static void pick_more(const picker *p, const float *logits, float bias, uint32_t *ids,
                      uint32_t first, uint32_t end) {
    float scores[HR_MAX_EXPERTS];
    for (uint32_t id = 0; id < p->logits.width; id++)
        scores[id] = p->kept[id] ? logits[id] : logits[id] - bias;
    for (uint32_t i = 0; i < first; i++)
        scores[ids[i]] = -INFINITY;
    pick_largest(scores, p->logits.width, ids + first, end - first);
}

static void pick(const picker *p, uint32_t row, uint32_t *ids, uint32_t k) {
    const float *logits = hr_row(p->logits, row);
    pick_largest(logits, p->logits.width, ids, p->kept ? 1 : k);
    if (!p->kept) return;
    uint32_t top = HR_MIN(p->bias.top_count, k);
    pick_more(p, logits, p->bias.top, ids, 1, top);
    pick_more(p, logits, p->bias.rest, ids, top, k);
}

/* A prompt reads most experts whatever it prefers, so a bias would cost quality and save little. */
static picker picker_for(const hr_pass *pass, uint32_t layer, hr_buffer logits) {
    const hr_cpu *cpu = hr_cpu_of(pass);
    picker p = {.logits = logits, .bias = cpu->store->bias};
    size_t count = (size_t)logits.rows * logits.width;
    if (!cpu->kernels.finite(hr_row(logits, 0), count))
        for (size_t i = 0; i < count; i++)
            hr_row(logits, 0)[i] = NAN; /* a NaN that loses every comparison would go unseen */
    else if (p.bias.rest > 0 && !hr_batch_holds_prompt(&pass->batch))
        p.kept = hr_cache_kept(cpu->store->cache, layer);
    return p;
}

/* ---- Routes -------------------------------------------------------------------------------- */

typedef struct route_job {
    picker picker;
    hr_routes routes;
    bool renormalise;
} route_job;

static void route_row(const void *job, uint32_t row) {
    const route_job *r = job;
    const float *logits = hr_row(r->picker.logits, row);
    uint32_t *ids = hr_route_ids(r->routes, row), k = r->routes.ids.width;
    float *weights = hr_row(r->routes.weights, row), sum = 0;
    pick(&r->picker, row, ids, k);
    for (uint32_t i = 0; i < (r->renormalise ? k : r->picker.logits.width); i++)
        sum += expf(logits[r->renormalise ? ids[i] : i] - logits[ids[0]]);
    for (uint32_t i = 0; i < k; i++)
        weights[i] = expf(logits[ids[i]] - logits[ids[0]]) / sum;
}

void hr_cpu_route(hr_pass *pass, uint32_t layer, hr_buffer logits, bool renormalise,
                  hr_routes routes) {
    if (!hr_pass_live(pass)) return;
    hr_cpu_rows(hr_cpu_of(pass), logits.rows, (size_t)logits.width * 4, route_row,
                &(route_job){picker_for(pass, layer, logits), routes, renormalise});
}

/* ---- Guesses ------------------------------------------------------------------------------- */

void hr_cpu_prepare_guess(hr_pass *pass, const hr_experts *op, hr_guess *guess) {
    const hr_store *store = hr_cpu_of(pass)->store;
    *guess = (hr_guess){.layer = op->layer + 1, .input = op->input};
    if (guess->layer >= HR_MAX_LAYERS || !store->routers[guess->layer].weight) return;
    guess->router = &store->routers[guess->layer];
    uint32_t rows = HR_MIN(op->input.rows.rows, GUESS_ROWS);
    guess->input.rows = hr_buffer_rows(op->input.rows, op->input.rows.rows - rows, rows);
    guess->input.norm = guess->router->norm;
    hr_operand_for(pass, &guess->operands, &hr_roughly(guess->router->weight)->layout, rows);
    guess->logits = hr_pass_buffer(pass, rows, op->count);
    guess->ids =
        hr_pass_take(pass, sizeof(uint32_t) * rows * 2 * op->routes.ids.width, sizeof(uint32_t));
}

void hr_cpu_guess(hr_pass *pass, const hr_guess *guess) {
    const hr_cpu *cpu = hr_cpu_of(pass);
    bool able = guess->router && guess->router->weight->home != HR_IN_VRAM;
    uint32_t width = able ? hr_cache_look_ahead(cpu->store->cache) : 0;
    if (!width) return;
    hr_phase phase = hr_pass_enter(pass, HR_PHASE_ROUTE);
    hr_cpu_fill(cpu, &guess->input, &guess->operands);
    hr_cpu_multiply(cpu,
                    &(hr_multiply){.matrix = hr_roughly(guess->router->weight),
                                   .operand = guess->operands.list,
                                   .out = guess->logits,
                                   .scale = guess->router->scale},
                    1);
    picker p = picker_for(pass, guess->layer, guess->logits);
    size_t rows = guess->logits.rows;
    for (uint32_t row = 0; row < rows; row++) {
        uint32_t ids[2 * HR_MAX_EXPERTS_USED] = {0};
        pick(&p, row, ids, width);
        for (size_t rank = 0; rank < width; rank++)
            guess->ids[rank * rows + row] = ids[rank];
    }
    hr_pass_enter(pass, HR_PHASE_DISK);
    hr_cache_guess(cpu->store->cache, guess->ids, width * rows);
    hr_pass_enter(pass, phase);
}
