/* The courier's life, its records, and the experts that move up at leisure. */
#include "backend/cuda/courier.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define FIRST_CPU_RATE 6e9 /* bytes a second and thread, until it is measured */
#define WISH_SHARE 0.1     /* of the time, for exchanges that nothing overlaps */

static size_t expert_count(const hr_courier *c) {
    return (size_t)c->geometry.layers * c->geometry.experts;
}

static hr_vram *vram_of(const hr_courier *c) {
    return c->cuda->store->vram;
}

/* ---- Life ---------------------------------------------------------------------------------- */

static bool time_bus(hr_courier *c, hr_error *err) {
    enum { BYTES = 2 << 20, TRIES = 4 };
    hr_card *card = &c->cuda->card;
    uint8_t *there = card->allocate(card, BYTES, err);
    bool ok = there;
    c->bus_cost = INFINITY;
    for (int i = 0; ok && i < TRIES; i++) {
        double start = hr_now();
        card->move(card, there, c->cuda->stage, BYTES);
        ok = card->settle(card, err);
        c->bus_cost = fmin(c->bus_cost, (hr_now() - start) / BYTES);
    }
    card->free(card, there);
    return ok;
}

hr_courier *hr_courier_create(hr_cuda *cuda, hr_misses misses, hr_error *err) {
    hr_courier *c = hr_alloc(1, sizeof *c, err);
    if (!c) return NULL;
    c->cuda = cuda;
    c->cache = cuda->store->cache;
    c->geometry = hr_cache_get_geometry(c->cache);
    c->misses = cuda->reads_ram ? misses : HR_MISSES_CPU;
    c->cpu_cost = 1 / (FIRST_CPU_RATE * cuda->threads);
    cuda->queue.answer = hr_courier_answer;
    cuda->queue.user = c;
    size_t floats = (size_t)HR_FEW_ROWS * cuda->geometry->width;
    hr_queue_ok(&cuda->queue, cudaEventCreateWithFlags(&c->arrived, cudaEventDisableTiming));
    if ((c->table =
             (hr_spot *)cuda->card.allocate(&cuda->card, expert_count(c) * sizeof(hr_spot), err)) &&
        (c->posts = hr_cuda_locked(cuda, c->geometry.layers * sizeof *c->posts, err)) &&
        (c->orders = hr_cuda_locked(cuda, sizeof *c->orders, err)) &&
        (c->rows = hr_cuda_locked(cuda, 2 * floats * sizeof(float), err)) && time_bus(c, err)) {
        c->sums = c->rows + floats;
        c->sweeping = true;
        return c;
    }
    hr_courier_destroy(c);
    return NULL;
}

void hr_courier_destroy(hr_courier *courier) {
    if (!courier) return;
    if (courier->arrived) cudaEventDestroy(courier->arrived);
    cudaFree(courier->table);
    cudaFreeHost(courier->posts);
    cudaFreeHost(courier->orders);
    cudaFreeHost(courier->rows);
    free(courier);
}

/* ---- Moving up ----------------------------------------------------------------------------- */

void hr_courier_land(hr_courier *courier, bool wait) {
    hr_courier *c = courier;
    if (!c->arrival_count) return;
    if (wait)
        c->cuda->card.settle(&c->cuda->card, NULL);
    else if (cudaEventQuery(c->arrived) != cudaSuccess)
        return;
    while (c->arrival_count) {
        hr_edit arrival = c->arrivals[--c->arrival_count];
        if (hr_vram_table(vram_of(c))[arrival.index]) {
            hr_vram_put_back(vram_of(c), arrival.spot);
            continue;
        }
        hr_vram_admit(vram_of(c), arrival.index, arrival.spot);
        hr_vram_clear(vram_of(c), arrival.index / c->geometry.experts, 0);
    }
}

/* The bus is idle while the card runs the dense half of the next layer. */
static void start_arrivals(hr_courier *c, uint32_t layer, const uint32_t *ids, size_t count) {
    enum { IDLE_MICROSECONDS = 25 };
    hr_vram *vram = vram_of(c);
    double now = hr_now(), seconds = (double)hr_vram_shape_of(vram, layer)->bytes * c->bus_cost;
    size_t before = c->arrival_count;
    for (size_t i = 0; i < count && c->arrival_count < HR_MOST_ARRIVALS; i++) {
        size_t index = hr_courier_index(c, layer, ids[i]);
        hr_expert expert;
        if (c->bus_free_at > now + IDLE_MICROSECONDS * 1e-6) break;
        if (hr_vram_worth(vram, index) <= hr_vram_price(vram, layer) ||
            !hr_cache_peek(c->cache, index, &expert) || !expert.locked)
            continue;
        hr_spot spot = hr_vram_take(vram, layer);
        if (!spot) break;
        hr_vram_move_in(vram, layer, &expert, spot);
        c->arrivals[c->arrival_count++] = (hr_edit){(uint32_t)index, spot};
        c->bus_free_at = fmax(c->bus_free_at, now) + seconds;
    }
    if (c->arrival_count > before)
        hr_queue_ok(&c->cuda->queue, cudaEventRecord(c->arrived, c->cuda->moves));
}

void hr_courier_promote(hr_courier *courier, uint32_t layer, const uint32_t *ids, size_t count) {
    if (hr_cache_is_whole(courier->cache)) {
        start_arrivals(courier, layer, ids, count);
        return;
    }
    for (size_t i = 0; i < count && courier->wish_count < HR_MOST_WISHES; i++)
        courier->wishes[courier->wish_count++] = (uint32_t)hr_courier_index(courier, layer, ids[i]);
}

/* An exchange costs two crossings, so it must be clearly worth while. */
static void grant_wish(hr_courier *c, size_t index) {
    hr_vram *vram = vram_of(c);
    uint32_t layer = (uint32_t)(index / c->geometry.experts);
    if (hr_vram_table(vram)[index]) return;
    double price = hr_vram_price(vram, layer), start = hr_now();
    if (price >= 0 && (c->credit <= 0 || hr_vram_worth(vram, index) < 2 * price)) return;
    hr_vram_clear(vram, layer, 1);
    hr_vram_turn(vram, true);
    hr_expert expert;
    hr_spot spot = hr_cache_peek(c->cache, index, &expert) ? hr_vram_take(vram, layer) : 0;
    if (!spot) return;
    hr_vram_move_in(vram, layer, &expert, spot);
    c->cuda->card.settle(&c->cuda->card, NULL);
    hr_vram_admit(vram, index, spot);
    if (price >= 0) c->credit -= hr_now() - start;
}

/* ---- Passes -------------------------------------------------------------------------------- */

/* It stands still while the disk is awaited, which no exchange can shorten. */
static double busy_clock(const hr_courier *c) {
    return hr_now() - (c->pass->stopwatch ? c->pass->stopwatch->seconds[HR_PHASE_DISK] : 0);
}

static void send_table(hr_courier *c) {
    if (!hr_vram_edits(vram_of(c), NULL) && !c->sweeping) return;
    if (c->sweeping) hr_cuda_follow_moves(c->cuda);
    hr_cuda_upload(&c->cuda->backend, c->table, hr_vram_table(vram_of(c)),
                   expert_count(c) * sizeof(hr_spot));
    c->sweeping = false;
}

void hr_courier_begin(hr_courier *courier, hr_pass *pass) {
    hr_courier *c = courier;
    c->pass = pass;
    c->began = busy_clock(c);
    c->silent = hr_vram_holds_all(vram_of(c)) && !hr_cache_traces(c->cache);
    c->asked_count = c->answered_count = 0;
    memset(c->brought, 0, c->geometry.experts * sizeof *c->brought);
    if (!c->silent) hr_cache_lock(c->cache, &c->cuda->card);
    send_table(c);
    hr_vram_turn(vram_of(c), true);
}

void hr_courier_expect(hr_courier *courier, hr_pass *pass, const hr_experts *op) {
    if (!pass->workspace) hr_courier_measure(pass, op);
    if (!hr_pass_live(pass)) return;
    if (courier->sweeping) send_table(courier);
    courier->asked[courier->asked_count++] = *op;
}

void hr_courier_read_post(const hr_courier *courier, const hr_experts *op, hr_wants *wants) {
    const hr_post *post = &courier->posts[op->layer];
    uint32_t count = 0, rows = op->out.rows;
    if (rows <= HR_FEW_ROWS) {
        memset(wants->uses, 0, op->count * sizeof *wants->uses);
        for (uint32_t pair = 0; pair < rows * op->routes.ids.width; pair++)
            wants->uses[post->ids[pair]]++;
    }
    const uint32_t *counts = rows <= HR_FEW_ROWS ? wants->uses : post->counts;
    for (uint32_t id = 0; id < op->count; id++) {
        if (!counts[id]) continue;
        wants->ids[count] = id;
        wants->uses[count++] = counts[id];
    }
    wants->demand = (hr_demand){op->layer, rows, count, wants->ids, wants->uses};
}

void hr_courier_close_request(hr_courier *courier, hr_pass *pass) {
    if (courier->open) hr_cache_finish(courier->cache, hr_pass_live(pass) ? &pass->error : NULL);
    courier->open = false;
}

void hr_courier_rest(hr_courier *courier, hr_pass *pass) {
    hr_courier *c = courier;
    hr_courier_close_request(c, pass);
    for (; c->answered_count < c->asked_count; c->answered_count++) {
        const hr_experts *op = &c->asked[c->answered_count];
        hr_wants wants;
        if (c->cuda->queue.error.status) continue;
        hr_courier_read_post(c, op, &wants);
        hr_vram_count_hits(vram_of(c), wants.demand.count);
        for (size_t i = 0; i < wants.demand.count; i++)
            hr_cache_count_uses(c->cache, hr_courier_index(c, op->layer, wants.ids[i]),
                                wants.uses[i]);
    }
}

void hr_courier_finish(hr_courier *courier) {
    hr_courier *c = courier;
    if (c->sweeping) c->cuda->card.settle(&c->cuda->card, NULL);
    hr_courier_land(c, true);
    /* Experts that made way for a loan come back even if nobody asks, or every layer would post. */
    if (!hr_vram_holds_all(vram_of(c)) && hr_vram_could_hold_all(vram_of(c)))
        for (size_t index = 0; index < expert_count(c); index++)
            grant_wish(c, index);
    if (!c->wish_count) return;
    c->credit = fmin(c->credit, 0) + WISH_SHARE * (busy_clock(c) - c->began);
    /* The first layers' wishes would always come first. */
    size_t first = c->cuda->serial / 7 % c->wish_count;
    for (size_t i = 0; i < c->wish_count; i++)
        grant_wish(c, c->wishes[(first + i) % c->wish_count]);
    c->wish_count = 0;
}

void hr_courier_favour(const hr_courier *courier, bool *favoured) {
    const hr_spot *table = hr_vram_table(vram_of(courier));
    const bool *kept = hr_cache_kept(courier->cache, 0);
    bool disk = !hr_cache_is_whole(courier->cache);
    for (size_t index = 0; index < expert_count(courier); index++)
        favoured[index] = table[index] || (disk && kept[index]);
}
