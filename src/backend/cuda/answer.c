/* The courier's answer to one layer of a short pass. The card is waiting: orders go first, the
 * CPU's sums next, and the books are done last. */
#include <math.h>
#include <stdatomic.h>
#include <string.h>

#include "backend/cpu/cpu.h"
#include "backend/cuda/courier.h"

#define CPU_OVERHEAD 6e-6 /* seconds, for its barriers and the way of its sums */

typedef struct answer {
    hr_courier *courier;
    hr_vram *vram;
    const hr_experts *op;
    const hr_post *post;
    uint32_t ticket, pairs;
    hr_wants wants;

    /* The experts that are not on the card, the worthiest first once they are sorted. */
    uint32_t lacking[HR_MOST_PAIRS], lacking_count;
    uint32_t pulled[HR_MOST_PULLS], pulled_count; /* these leave that list */
    bool reads_disk;
} answer;

static size_t index_of(const answer *a, uint32_t id) {
    return hr_courier_index(a->courier, a->op->layer, id);
}

/* False if the card has failed. */
static bool await_post(const answer *a) {
    enum { SPINS_A_QUERY = 1 << 12 };
    hr_queue *queue = &a->courier->cuda->queue;
    const _Atomic uint32_t *ticket = (const _Atomic uint32_t *)&a->post->ticket;
    for (uint32_t spins = 1; !queue->error.status; spins++) {
        if (atomic_load_explicit(ticket, memory_order_acquire) == a->ticket) return true;
        hr_relax();
        if (spins % SPINS_A_QUERY) continue;
        cudaError_t status = cudaStreamQuery(queue->stream);
        if (status != cudaErrorNotReady) hr_queue_ok(queue, status);
    }
    return false;
}

/* ---- Orders -------------------------------------------------------------------------------- */

/* The card's table may be a few edits behind ours, so its post says what it lacks. */
static void list_lacking(answer *a) {
    hr_spot *spots = a->courier->orders->spots;
    for (uint32_t pair = 0; pair < a->pairs; pair++) {
        uint32_t id = a->post->ids[pair], at = 0;
        spots[pair] = a->post->spots[pair];
        if (!spots[pair]) spots[pair] = hr_vram_table(a->vram)[index_of(a, id)];
        while (at < a->lacking_count && a->lacking[at] != id)
            at++;
        if (spots[pair] || at < a->lacking_count) continue;
        double worth = hr_vram_worth(a->vram, index_of(a, id));
        for (; at && hr_vram_worth(a->vram, index_of(a, a->lacking[at - 1])) < worth; at--)
            a->lacking[at] = a->lacking[at - 1];
        a->lacking[at] = id;
        a->lacking_count++;
    }
}

/* As many as make the bus and the CPU finish together. */
static uint32_t pulls_wanted(const answer *a, double now) {
    const hr_courier *c = a->courier;
    uint32_t most = HR_MIN(a->lacking_count, HR_MOST_PULLS), best = 0;
    /* What is pulled stays pinned, and a read needs a slot. */
    if (!hr_cache_is_whole(c->cache)) most = HR_MIN(most, c->geometry.routes - 1);
    if (c->misses != HR_MISSES_AUTO) return c->misses == HR_MISSES_COPY ? most : 0;
    double bytes = (double)hr_vram_shape_of(a->vram, a->op->layer)->bytes, least = INFINITY;
    for (uint32_t pulls = 0; pulls <= most; pulls++) {
        uint32_t left = a->lacking_count - pulls;
        double bus = pulls ? fmax(c->bus_free_at - now, 0) + pulls * bytes * c->bus_cost : 0;
        double seconds = fmax(bus, left ? CPU_OVERHEAD + left * bytes * c->cpu_cost : 0);
        if (seconds > least) continue;
        least = seconds;
        best = pulls;
    }
    return best;
}

static bool order_pull(answer *a, uint32_t id, const hr_expert *expert) {
    hr_orders *orders = a->courier->orders;
    hr_pull *pull = &orders->pulls[a->pulled_count];
    uintptr_t bits = 0;
    for (size_t i = 0; i < HR_EXPERT_PLANES; i++)
        bits |= (uintptr_t)(pull->from[i] = expert->part[i / HR_PLANES].plane[i % HR_PLANES]);
    if (!expert->locked || bits % 4 || !(pull->to = hr_vram_take(a->vram, a->op->layer)))
        return false;
    for (uint32_t pair = 0; pair < a->pairs; pair++)
        if (a->post->ids[pair] == id) orders->spots[pair] = pull->to;
    a->pulled[a->pulled_count++] = id;
    return true;
}

static void send_orders(answer *a) {
    hr_courier *c = a->courier;
    list_lacking(a);
    double now = hr_now();
    uint32_t wanted = hr_pass_live(c->pass) ? pulls_wanted(a, now) : 0, left = 0;
    for (uint32_t i = 0; i < a->lacking_count; i++) {
        hr_expert expert;
        uint32_t id = a->lacking[i];
        bool in_ram = hr_cache_peek(c->cache, index_of(a, id), &expert);
        a->reads_disk |= !in_ram;
        if (!in_ram || a->pulled_count == wanted || !order_pull(a, id, &expert))
            a->lacking[left++] = id;
    }
    a->lacking_count = left;
    uint64_t edits = hr_vram_edits(a->vram, c->orders->edits);
    atomic_store_explicit((_Atomic uint64_t *)&c->orders->heading,
                          a->ticket | (uint64_t)a->pulled_count << 32 | edits << 48,
                          memory_order_release);
    if (a->pulled_count)
        c->bus_free_at =
            fmax(c->bus_free_at, now) +
            c->bus_cost * a->pulled_count * (double)hr_vram_shape_of(a->vram, a->op->layer)->bytes;
}

/* ---- The CPU's share ----------------------------------------------------------------------- */

static void compute(hr_pass *pass, hr_pass *on_cpu, void *user) {
    const hr_courier *c = hr_cuda_of(pass)->courier;
    hr_experts op = *(const hr_experts *)user;
    const hr_post *post = &c->posts[op.layer];
    op.input.rows.rows = op.out.rows = HR_MIN(op.out.rows, HR_FEW_ROWS);
    op.input.rows.address = (uint8_t *)c->rows;
    op.out.address = (uint8_t *)c->sums;
    op.overwrite = true;
    op.shared = NULL;
    op.routes.weights.address = (uint8_t *)post->weights;
    op.routes.ids = hr_pass_buffer(on_cpu, op.out.rows, op.routes.ids.width);
    uint32_t *ids = (uint32_t *)op.routes.ids.address;
    for (uint32_t pair = 0; ids && pair < op.out.rows * op.routes.ids.width; pair++)
        ids[pair] = c->orders->spots[pair] ? op.count : post->ids[pair];
    hr_cpu_requested_experts(on_cpu, &op);
}

void hr_courier_measure(hr_pass *pass, const hr_experts *op) {
    hr_cuda_on_cpu(pass, compute, (void *)op);
}

/* One stall must not put the CPU out of work, or it would never be timed again. */
static void send_sums(const answer *a) {
    hr_courier *c = a->courier;
    hr_phase phase = hr_pass_enter(c->pass, HR_PHASE_EXPERTS);
    double start = hr_now();
    hr_cuda_on_cpu(c->pass, compute, (void *)a->op);
    atomic_store_explicit((_Atomic uint32_t *)&c->orders->sums_ticket, a->ticket,
                          memory_order_release);
    double bytes = (double)hr_vram_shape_of(a->vram, a->op->layer)->bytes * a->lacking_count;
    if (a->lacking_count && !a->reads_disk)
        c->cpu_cost += (fmin((hr_now() - start) / bytes, 2 * c->cpu_cost) - c->cpu_cost) / 32;
    hr_pass_enter(c->pass, phase);
}

/* ---- The books ----------------------------------------------------------------------------- */

/* An eviction may have to write to RAM, which must wait for the end of the pass. */
static void settle_pulls(answer *a) {
    hr_courier *c = a->courier;
    bool whole = hr_cache_is_whole(c->cache);
    for (uint32_t i = 0; i < a->pulled_count; i++) {
        hr_spot spot = c->orders->pulls[i].to;
        if (whole || hr_vram_price(a->vram, a->op->layer) < 0) {
            hr_vram_admit(a->vram, index_of(a, a->pulled[i]), spot);
        } else {
            hr_vram_put_back(a->vram, spot);
            a->lacking[a->lacking_count++] = a->pulled[i];
        }
    }
    if (whole) hr_vram_clear(a->vram, a->op->layer, 0);
}

void hr_courier_answer(void *courier) {
    hr_courier *c = courier;
    answer a;
    a.courier = c;
    a.vram = c->cuda->store->vram;
    a.op = &c->asked[c->answered_count++];
    a.post = &c->posts[a.op->layer];
    a.ticket = c->cuda->serial + a.op->layer;
    a.pairs = a.op->out.rows * a.op->routes.ids.width;
    a.lacking_count = a.pulled_count = a.reads_disk = 0;
    hr_phase phase = hr_pass_enter(c->pass, HR_PHASE_CARD);
    /* Waking takes longer than an expert, so threads that slept would never seem worth asking. */
    if (c->misses != HR_MISSES_COPY) hr_pool_rouse(((hr_cpu *)c->cuda->cpu)->pool);
    bool posted = await_post(&a);
    if (!posted) atomic_store((_Atomic uint32_t *)&c->orders->abandoned, true);
    hr_courier_close_request(c, c->pass);
    hr_vram_turn(a.vram, false);
    if (posted && a.post->misses) send_orders(&a);
    if (posted) {
        hr_courier_read_post(c, a.op, &a.wants);
        size_t hits = 0;
        for (uint32_t i = 0; i < a.wants.demand.count; i++)
            hits += hr_vram_table(a.vram)[index_of(&a, a.wants.ids[i])] != 0;
        hr_cache_request(c->cache, &a.wants.demand);
        c->open = true;
        /* With no sums to make, the CPU may still look ahead. The card then runs on, and a later
         * layer's rows may replace these: that can only change a guess. */
        if (a.lacking_count || (a.post->misses && !hr_cache_is_whole(c->cache))) send_sums(&a);
        hr_vram_note(a.vram, &a.wants.demand, hits);
        settle_pulls(&a);
        /* Each layer with misses hands the edits over, and makes fewer than there is room for. */
        if (a.post->misses) hr_courier_land(c, false);
        hr_courier_promote(c, a.op->layer, a.lacking, a.lacking_count);
    }
    hr_pass_enter(c->pass, phase);
}
