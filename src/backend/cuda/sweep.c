/* The courier in a long pass. A layer's experts go through spare slots, in waves. The next layer's
 * set out as soon as this one's kernels are launched, so the bus never rests. */
#include <string.h>

#include "backend/cuda/courier.h"

enum {
    WAVE_EXPERTS = 48,
    BUSY_PAIRS = 8, /* for each expert: a batch with so many needs nearly all of them */
};

typedef struct sweep {
    hr_courier *courier;
    hr_vram *vram;
    const hr_experts *op;
    hr_wave_fn *wave;
    void *user;
    hr_tile *tiles; /* on the card: where the next wave's go */
    uint32_t first[HR_MAX_EXPERTS + 1];

    /* The next wave. */
    hr_edit members[HR_MAX_EXPERTS]; /* by id */
    uint32_t member_count;
} sweep;

static void launch_wave(sweep *s) {
    hr_cuda *cuda = s->courier->cuda;
    uint32_t count = 0;
    for (const hr_edit *m = s->members; m < s->members + s->member_count; m++)
        count += (uint32_t)hr_div_up(s->first[m->index + 1] - s->first[m->index], HR_TILE_PAIRS);
    if (!count) return;
    hr_tile *staged = hr_cuda_stage(cuda, count * sizeof *staged), *tile = staged;
    for (const hr_edit *m = s->members; m < s->members + s->member_count; m++) {
        for (uint32_t at = s->first[m->index], end = s->first[m->index + 1]; at < end;
             at += HR_TILE_PAIRS)
            *tile++ = (hr_tile){m->spot, at, HR_MIN(end - at, HR_TILE_PAIRS)};
        if (!hr_vram_table(s->vram)[hr_courier_index(s->courier, s->op->layer, m->index)])
            hr_vram_put_back(s->vram, m->spot);
    }
    hr_cuda_send(cuda, s->tiles, staged, count * sizeof *staged);
    hr_cuda_follow_moves(cuda);
    s->wave(s->user, s->tiles, count);
    s->tiles += count;
    s->member_count = 0;
}

/* It stays if slots are to spare, and else only passes through. */
static void bring(sweep *s, const hr_expert *expert) {
    hr_courier *c = s->courier;
    uint32_t layer = s->op->layer;
    hr_spot spot;
    bool stays = hr_vram_price(s->vram, layer) < 0;
    while (!(spot = hr_vram_take(s->vram, layer))) {
        launch_wave(s);
        hr_queue_drain(&c->cuda->queue);
        hr_vram_turn(s->vram, true);
    }
    hr_vram_move_in(s->vram, layer, expert, spot);
    if (!hr_cache_is_whole(c->cache)) c->cuda->card.settle(&c->cuda->card, NULL);
    hr_cache_release(c->cache, expert->id);
    if (stays) hr_vram_admit(s->vram, hr_courier_index(c, layer, expert->id), spot);
    s->members[s->member_count++] = (hr_edit){expert->id, spot};
    if (s->member_count == WAVE_EXPERTS) launch_wave(s);
}

static void bring_early(hr_courier *c, hr_vram *vram, uint32_t layer) {
    for (uint32_t id = 0; id < c->geometry.experts && hr_vram_price(vram, layer) < 0; id++) {
        size_t index = hr_courier_index(c, layer, id);
        hr_expert expert;
        if (hr_vram_table(vram)[index] || !hr_cache_peek(c->cache, index, &expert)) continue;
        hr_spot spot = hr_vram_take(vram, layer);
        if (!spot) return;
        hr_vram_move_in(vram, layer, &expert, spot);
        hr_vram_admit(vram, index, spot);
        c->brought[id] = true;
    }
}

void hr_courier_sweep(hr_courier *courier, const hr_experts *op, hr_tile *tiles, hr_wave_fn *wave,
                      void *user) {
    hr_courier *c = courier;
    hr_pass *pass = c->pass;
    if (!hr_cuda_wait(pass)) return;
    sweep s = {c, c->cuda->store->vram, op, wave, user, .tiles = tiles};
    hr_wants wants;
    hr_courier_read_post(c, op, &wants);
    c->sweeping = true;
    hr_vram_turn(s.vram, true);
    for (uint32_t id = 0; id < op->count; id++)
        s.first[id + 1] = s.first[id] + c->posts[op->layer].counts[id];

    uint32_t early = 0;
    for (const uint32_t *id = wants.ids; id < wants.ids + wants.demand.count; id++) {
        hr_spot spot = hr_vram_table(s.vram)[hr_courier_index(c, op->layer, *id)];
        if (spot) s.members[s.member_count++] = (hr_edit){*id, spot};
        early += spot && c->brought[*id];
    }
    uint32_t hits = s.member_count - early;
    memset(c->brought, 0, op->count * sizeof *c->brought);
    launch_wave(&s);
    hr_vram_note(s.vram, &wants.demand, hits);
    hr_cache_count_hits(c->cache, early);

    /* A read may take the RAM of an expert that is still on its way up. */
    if (!hr_cache_is_whole(c->cache)) c->cuda->card.settle(&c->cuda->card, NULL);
    hr_phase phase = hr_pass_enter(pass, HR_PHASE_DISK);
    hr_cache_request(c->cache, &wants.demand);
    for (hr_expert expert; hr_cache_take(c->cache, true, &expert);)
        bring(&s, &expert);
    launch_wave(&s);
    bool ok = hr_cache_finish(c->cache, &pass->error);
    hr_pass_enter(pass, phase);

    /* The last layer sees only the rows that need logits. */
    bool busy = op->out.rows * op->routes.ids.width >= BUSY_PAIRS * op->count;
    if (!ok || op->layer + 2 >= c->cuda->geometry->layers) return;
    hr_vram_clear(s.vram, op->layer, (busy ? op->count : wants.demand.count) - hits);
    if (busy) bring_early(c, s.vram, op->layer + 1);
}
