/* The experts of one layer.
 *
 * The batch's (row, route) pairs are sorted by expert, so each expert is read once and multiplies
 * all its rows. Experts compute in waves, as the cache hands them over. Each pair's result has its
 * own place, and a row's are summed last, in the order of its routes: the bits never depend on
 * which expert arrived first.
 */
#include <string.h>

#include "backend/cpu/route.h"

enum {
    WAVE_EXPERTS = HR_MAX_MULTIPLIES / 2 - 1, /* and the shared one */
    SUM_COLUMNS = 512, /* so that even one row is summed by several threads */
};

/* What lies between the two halves of the experts that have one width. */
typedef struct hidden {
    hr_buffer gate, up;
    hr_operands operands;
    const hr_operand *inputs[HR_EXPERT_PARTS];
    const hr_operand *tapped;
    uint32_t used; /* rows that the present wave fills */
} hidden;

typedef struct layer_job {
    const hr_cpu *cpu;
    const hr_experts *op;
    uint32_t *start;         /* [experts + 1]: where each one's pairs begin, in sorted order */
    uint32_t *row_of;        /* [pairs], sorted */
    uint32_t *sorted_as;     /* [rows][routes] */
    uint32_t *chosen, *uses; /* the experts that have pairs, and how many */
    hr_buffer results;       /* [pairs], sorted; then the shared expert's [rows] */
    hr_operands operands;
    const hr_operand *tapped; /* the input as floats; NULL without a tap */
    hidden routed, shared;
    hr_guess guess;

    /* The present wave. */
    hr_expert experts[WAVE_EXPERTS];
    hr_multiply first_halves[HR_MAX_MULTIPLIES], second_halves[HR_MAX_MULTIPLIES / 2];
    size_t expert_count, member_count;
} layer_job;

static void take_hidden(hr_pass *pass, layer_job *job, hidden *h, uint32_t rows,
                        const hr_layout *gate, const hr_layout *up, const hr_layout *down) {
    h->inputs[HR_GATE] = hr_operand_for(pass, &job->operands, gate, job->op->out.rows);
    h->inputs[HR_UP] = hr_operand_for(pass, &job->operands, up, job->op->out.rows);
    h->inputs[HR_DOWN] = hr_operand_for(pass, &h->operands, down, rows);
    h->tapped = hr_operand_for_tap(pass, &h->operands, down->cols, rows);
    h->gate = hr_pass_buffer(pass, rows, gate->rows);
    h->up = hr_pass_buffer(pass, rows, up->rows);
}

static uint32_t *take_indices(hr_pass *pass, size_t count) {
    return hr_pass_take(pass, count * sizeof(uint32_t), sizeof(uint32_t));
}

static void take_scratch(hr_pass *pass, layer_job *job) {
    const hr_experts *op = job->op;
    const hr_cache *cache = job->cpu->store->cache;
    uint32_t rows = op->out.rows, pairs = rows * op->routes.ids.width;
    job->start = take_indices(pass, op->count + 1);
    job->chosen = take_indices(pass, op->count);
    job->uses = take_indices(pass, op->count);
    job->row_of = take_indices(pass, pairs);
    job->sorted_as = take_indices(pass, pairs);
    job->results = hr_pass_buffer(pass, pairs + (op->shared ? rows : 0), op->out.width);
    job->tapped = hr_operand_for_tap(pass, &job->operands, op->input.rows.width, rows);
    hr_cpu_prepare_guess(pass, op, &job->guess);
    /* A wave closes once it has `rows` pairs, or a few more for a small batch. */
    take_hidden(pass, job, &job->routed, HR_MIN(pairs, 2 * rows + HR_MAX_MULTIPLIES),
                hr_cache_layout(cache, op->layer, HR_GATE),
                hr_cache_layout(cache, op->layer, HR_UP),
                hr_cache_layout(cache, op->layer, HR_DOWN));
    if (op->shared)
        take_hidden(pass, job, &job->shared, rows, &op->shared[HR_GATE]->matrix.layout,
                    &op->shared[HR_UP]->matrix.layout, &op->shared[HR_DOWN]->matrix.layout);
}

/* A counting sort. Returns the number of experts chosen. */
static uint32_t sort_pairs(const layer_job *job) {
    const hr_experts *op = job->op;
    const uint32_t *ids = hr_route_ids(op->routes, 0);
    uint32_t routes = op->routes.ids.width, pairs = op->out.rows * routes;
    uint32_t chosen = 0;
    memset(job->start, 0, (op->count + 1) * sizeof *job->start);
    for (uint32_t pair = 0; pair < pairs; pair++)
        job->start[ids[pair]]++;
    for (uint32_t id = 0; id < op->count; id++) {
        job->chosen[chosen] = id;
        job->uses[chosen] = job->start[id];
        chosen += job->start[id] > 0;
        if (id) job->start[id] += job->start[id - 1];
    }
    job->start[op->count] = pairs; /* another device's come last */
    for (uint32_t pair = pairs; pair--;) {
        job->sorted_as[pair] = --job->start[ids[pair]];
        job->row_of[job->sorted_as[pair]] = pair / routes;
    }
    return chosen;
}

/* `gather` lists the member's rows, or is NULL for all. */
static void join_wave(layer_job *job, hidden *h, const hr_matrix *gate, const hr_matrix *up,
                      const hr_matrix *down, const uint32_t *gather, hr_buffer results) {
    size_t member = job->member_count++;
    job->first_halves[2 * member] =
        (hr_multiply){gate, h->inputs[HR_GATE], .gather = gather,
                      .out = hr_buffer_rows(h->gate, h->used, results.rows)};
    job->first_halves[2 * member + 1] =
        (hr_multiply){up, h->inputs[HR_UP], .gather = gather,
                      .out = hr_buffer_rows(h->up, h->used, results.rows)};
    job->second_halves[member] = (hr_multiply){down, h->inputs[HR_DOWN], h->used, .out = results};
    h->used += results.rows;
}

/* Adds the experts that are ready, waiting for one if the wave is empty. */
static void gather_wave(hr_pass *pass, layer_job *job) {
    hr_cache *cache = job->cpu->store->cache;
    uint32_t rows = job->op->out.rows;
    hr_phase phase = hr_pass_enter(pass, HR_PHASE_DISK);
    while (job->expert_count < WAVE_EXPERTS && job->routed.used + rows <= job->routed.gate.rows) {
        hr_expert *e = &job->experts[job->expert_count];
        if (!hr_cache_take(cache, job->member_count == 0, e)) break;
        uint32_t first = job->start[e->id], count = job->start[e->id + 1] - first;
        if (!count) continue;
        job->expert_count++;
        join_wave(job, &job->routed, &e->part[HR_GATE], &e->part[HR_UP], &e->part[HR_DOWN],
                  job->row_of + first, hr_buffer_rows(job->results, first, count));
    }
    hr_pass_enter(pass, phase);
}

static void activate(const layer_job *job, hidden *h) {
    if (!h->used) return;
    hr_input input = {.rows = hr_buffer_rows(h->up, 0, h->used),
                      .gate = &h->gate,
                      .activation = job->op->activation};
    hr_cpu_fill(job->cpu, &input, &h->operands);
    h->used = 0;
}

static void tap_wave(const layer_job *job) {
    const hr_tap *tap = job->cpu->backend.tap;
    const hr_multiply *downs = job->second_halves + job->member_count - job->expert_count;
    for (size_t i = 0; tap->expert_hidden && i < job->expert_count; i++)
        tap->expert_hidden(tap->user, job->op->layer, job->experts[i].id,
                           hr_operand_rows(job->routed.tapped, downs[i].first, downs[i].out.rows,
                                           job->routed.gate.width));
}

static void tap_layer(hr_pass *pass, const layer_job *job) {
    const hr_tap *tap = job->cpu->backend.tap;
    const hr_experts *op = job->op;
    uint32_t rows = op->out.rows, width = op->out.width, pairs = rows * op->routes.ids.width;
    for (size_t pair = 0; op->gains && pair < pairs; pair++) /* the sums are done with them */
        hr_row(op->routes.weights, 0)[pair] *=
            hr_floats(op->gains)[hr_route_ids(op->routes, 0)[pair]];
    hr_tapped_experts seen = {.layer = op->layer,
                              .routes = op->routes.ids.width,
                              .input = hr_operand_rows(job->tapped, 0, rows, op->input.rows.width),
                              .ids = hr_route_ids(op->routes, 0),
                              .weights = hr_row(op->routes.weights, 0),
                              .result_of = job->sorted_as,
                              .results = {hr_row(job->results, 0), width, pairs, width}};
    if (op->shared) {
        for (hr_expert_part part = HR_GATE; part < HR_EXPERT_PARTS; part++)
            hr_cpu_tap_product(job->cpu, op->shared[part],
                               part == HR_DOWN ? job->shared.tapped : job->tapped, rows);
        seen.shared_hidden = hr_operand_rows(job->shared.tapped, 0, rows, job->shared.gate.width);
        seen.shared_results = (hr_rows){hr_row(job->results, pairs), width, rows, width};
        seen.shared_gate = hr_row(op->shared_gate, 0);
    }
    if (tap->experts) tap->experts(tap->user, &seen, &pass->error);
}

static void run_wave(hr_pass *pass, layer_job *job) {
    hr_cpu_multiply(job->cpu, job->first_halves, 2 * job->member_count);
    hr_phase phase = hr_pass_enter(pass, HR_PHASE_DISK);
    hr_cache_poll(job->cpu->store->cache);
    hr_pass_enter(pass, phase);
    activate(job, &job->shared);
    activate(job, &job->routed);
    if (job->tapped) tap_wave(job);
    hr_cpu_multiply(job->cpu, job->second_halves, job->member_count);
    for (size_t i = 0; i < job->expert_count; i++)
        hr_cache_release(job->cpu->store->cache, job->experts[i].id);
    job->expert_count = job->member_count = 0;
}

static void sum_piece(const void *argument, uint32_t piece) {
    const layer_job *job = argument;
    const hr_experts *op = job->op;
    size_t pieces = hr_div_up(op->out.width, SUM_COLUMNS), routes = op->routes.ids.width;
    size_t row = piece / pieces, at = piece % pieces * SUM_COLUMNS;
    if (op->overwrite)
        memset(hr_row(op->out, row) + at, 0,
               HR_MIN(op->out.width - at, SUM_COLUMNS) * sizeof(float));
    for (size_t i = 0; i < routes + (op->shared != NULL); i++) {
        if (i < routes && hr_route_ids(op->routes, row)[i] == op->count) continue;
        size_t result = i < routes ? job->sorted_as[row * routes + i] : op->out.rows * routes + row;
        float weight = i < routes ? hr_row(op->routes.weights, row)[i]
                                  : hr_sigmoid(*hr_row(op->shared_gate, row));
        if (op->gains && i < routes)
            weight *= hr_floats(op->gains)[hr_route_ids(op->routes, row)[i]];
        job->cpu->kernels.mix(hr_row(op->out, row) + at, 1, hr_row(job->results, result) + at,
                              op->scale * weight, HR_MIN(op->out.width - at, SUM_COLUMNS));
    }
}

static bool prepare(hr_pass *pass, layer_job *job) {
    size_t mark = pass->used;
    take_scratch(pass, job);
    pass->used = mark;
    return hr_pass_live(pass) && job->op->out.rows;
}

static void run_waves(hr_pass *pass, layer_job *job) {
    const hr_experts *op = job->op;
    hr_cpu_guess(pass, &job->guess);
    hr_cpu_fill(job->cpu, &op->input, &job->operands);
    if (op->shared)
        join_wave(job, &job->shared, &op->shared[HR_GATE]->matrix, &op->shared[HR_UP]->matrix,
                  &op->shared[HR_DOWN]->matrix, NULL,
                  hr_buffer_rows(job->results, job->results.rows - op->out.rows, op->out.rows));
    for (gather_wave(pass, job); job->member_count; gather_wave(pass, job))
        run_wave(pass, job);
}

static void sum_rows(const layer_job *job) {
    const hr_experts *op = job->op;
    hr_cpu_rows(job->cpu, op->out.rows * (uint32_t)hr_div_up(op->out.width, SUM_COLUMNS),
                (size_t)SUM_COLUMNS * op->routes.ids.width, sum_piece, job);
}

void hr_cpu_experts(hr_pass *pass, const hr_experts *op) {
    layer_job job = {.cpu = hr_cpu_of(pass), .op = op};
    if (!prepare(pass, &job)) return;
    hr_cache *cache = job.cpu->store->cache;
    hr_demand demand = {op->layer, op->out.rows, sort_pairs(&job), job.chosen, job.uses};
    hr_phase phase = hr_pass_enter(pass, HR_PHASE_DISK);
    hr_cache_request(cache, &demand);
    hr_pass_enter(pass, phase);
    run_waves(pass, &job);
    if (hr_cache_finish(cache, &pass->error)) sum_rows(&job);
    if (job.tapped && hr_pass_live(pass)) tap_layer(pass, &job);
}

void hr_cpu_requested_experts(hr_pass *pass, const hr_experts *op) {
    layer_job job = {.cpu = hr_cpu_of(pass), .op = op};
    if (!prepare(pass, &job)) return;
    sort_pairs(&job);
    run_waves(pass, &job);
    sum_rows(&job);
}
