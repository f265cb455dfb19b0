/* How fast a model will decode, from a short measurement of this machine. No weight is read. */
#include <math.h>
#include <unistd.h>

#include "base/pages.h"
#include "runtime/model.h"

/* Rough values; docs/performance.md shows how near they come. */
#define PRODUCTS_SHARE 0.85 /* of a token's time, when nothing streams */
#define MISS_EXPONENT 3.0   /* a cache that lacks a share s of the experts misses s^3 of the time */
#define EXPOSED 0.7         /* of reading or computing, whichever is shorter; the rest overlaps */

#define CARD_LAYER 28e-6 /* seconds that a layer's small kernels take on a card */

#define SLIGHT 0.02 /* a type with less of a token's bytes is not worth timing */

/* Reads of an expert's size, scattered over the largest file, as many at once as a layer misses.
 * The median round counts, for one stall can outlast all the others. */
static bool measure_disk(hr_model *model, uint8_t *memory, size_t bytes, double *rate,
                         hr_error *err) {
    enum { READ_BYTES = 640 << 10, DEPTH = 8, ROUNDS = 64, LEAST_ROUNDS = 9 };
    uint32_t file = 0;
    uint64_t size = 0;
    for (uint32_t i = 0; i < hr_source_file_count(model->source); i++) {
        uint64_t file_bytes;
        hr_source_file(model->source, i, &file_bytes);
        if (file_bytes > size) file = i;
        size = HR_MAX(size, file_bytes);
    }
    size_t each = HR_MIN(HR_MIN(size, READ_BYTES), bytes / DEPTH / HR_SECTOR * HR_SECTOR),
           round = 0;
    double start = hr_now(), seconds[ROUNDS];
    for (; round < LEAST_ROUNDS || (round < ROUNDS && hr_now() - start < 0.25); round++) {
        hr_read reads[DEPTH];
        for (size_t i = 0; i < DEPTH; i++) {
            uint64_t offset = (size - each) / DEPTH / ROUNDS * (i * ROUNDS + round);
            reads[i] = (hr_read){.file = file,
                                 .offset = offset - offset % HR_SECTOR,
                                 .bytes = each,
                                 .buffer = memory + i * hr_round_up(each, HR_SECTOR)};
        }
        double before = hr_now();
        if (!hr_reader_read_all(model->store.reader, reads, DEPTH, err)) return false;
        seconds[round] = hr_now() - before;
    }
    hr_sort_doubles(seconds, round);
    *rate = (double)(DEPTH * each) / seconds[round / 2];
    return true;
}

/* Far more than the caches hold, unless the model is smaller and would enjoy them too. */
static size_t sample_bytes(const hr_model *model) {
    long last_level = sysconf(_SC_LEVEL3_CACHE_SIZE);
    size_t weights =
        hr_weights_file_bytes(&model->store.weights) + hr_cache_get_sizes(model->store.cache).files;
    return HR_MIN(HR_MAX(HR_GIB / 2, 8 * (size_t)HR_MAX(last_level, 0)),
                  hr_round_up(weights + 1, 8 * HR_MIB));
}

/* Raises *ram to the best rate that it sees. */
static double product_seconds(hr_model *model, uint8_t *memory, size_t room, uint64_t token_bytes,
                              double *ram) {
    const hr_geometry *g = model->geometry;
    double bytes[HR_TYPE_COUNT] = {0}, seconds = 0;
    for (const hr_weight *weight = model->store.weights.first; weight; weight = weight->next)
        bytes[weight->tensor.layout.type] += (double)hr_layout_bytes(&weight->tensor.layout);
    for (uint32_t layer = 0; g->experts && layer < g->layers; layer++)
        for (hr_expert_part part = 0; part < HR_EXPERT_PARTS; part++) {
            const hr_layout *layout = hr_cache_layout(model->store.cache, layer, part);
            bytes[layout->type] += (double)hr_layout_bytes(layout) * g->experts_used;
        }
    for (hr_type type = 0; type < HR_TYPE_COUNT; type++) {
        bool timed = type != HR_F32 && bytes[type] > SLIGHT * (double)token_bytes;
        double rate = timed ? model->backend->bandwidth(model->backend, type, memory, room) : *ram;
        seconds += bytes[type] / rate;
        *ram = fmax(*ram, rate);
    }
    return seconds;
}

static double miss_rate(uint64_t held, uint64_t all) {
    return held < all ? pow(1 - (double)held / (double)all, MISS_EXPONENT) : 0;
}

/* A copy reads and writes each byte. The best of a few tries counts. */
static double move_rate(hr_card *card, uint8_t *to, const uint8_t *from, size_t bytes) {
    enum { TRIES = 4, MOVES = 4 };
    double best = 0;
    for (int i = 0; i < TRIES; i++) {
        double start = hr_now();
        for (int move = 0; move < MOVES; move++)
            card->move(card, to, from, bytes);
        card->settle(card, NULL);
        best = fmax(best, (double)(MOVES * bytes) / (hr_now() - start));
    }
    return best;
}

static bool measure_card(hr_model *model, uint8_t *memory, size_t room, hr_speed *speed,
                         hr_error *err) {
    hr_card *card = model->store.card;
    const hr_placement *p = &model->placement;
    size_t spare =
        model->loaded ? (p->plan.pool - p->needs.cache_least) / 2 : p->plan.pool + p->needs.weights;
    size_t half = HR_MIN(spare, HR_GIB) / 2;
    uint8_t *there = model->loaded ? model->backend->acquire(model->backend, 2 * half, err)
                                   : card->allocate(card, 2 * half, err);
    if (!there) return false;
    speed->vram = 2 * move_rate(card, there, there + half, half);
    room = HR_MIN(HR_MIN(room, half), 32 * HR_MIB);
    card->lock(card, memory, room);
    speed->bus = move_rate(card, there, memory, room);
    card->unlock(card, memory);
    if (model->loaded)
        model->backend->release(model->backend, there, 2 * half);
    else
        card->free(card, there);
    return card->settle(card, err);
}

/* What the card lacks comes half by the bus and half by the CPU, and they rarely end together. */
static double card_seconds(const hr_model *model, const hr_model_info *info,
                           const hr_speed *speed) {
    double lacking = miss_rate(info->vram_cache_bytes, info->expert_bytes);
    double seconds =
        (double)info->token_bytes / speed->vram + CARD_LAYER * info->layers +
        lacking * (double)info->token_expert_bytes / (EXPOSED * (speed->bus + speed->ram));
    for (const hr_weight *weight = model->store.weights.first; weight; weight = weight->next)
        if (weight->home == HR_IN_RAM)
            seconds += (double)hr_layout_bytes(&weight->tensor.layout) / speed->ram;
    return seconds;
}

static bool measure(hr_model *model, uint8_t *memory, size_t room, hr_speed *speed, hr_error *err) {
    hr_model_info info = HR_INIT(hr_model_info);
    hr_model_get_info(model, &info);
    speed->ram = model->backend->bandwidth(model->backend, HR_F32, memory, room);
    if (!measure_disk(model, memory, room, &speed->disk, err)) return false;
    if (info.card && !measure_card(model, memory, room, speed, err)) return false;
    if (!info.resident)
        speed->hit_rate -= miss_rate(info.cache_bytes + info.vram_cache_bytes, info.expert_bytes);
    double reading = (1 - speed->hit_rate) * (double)info.token_expert_bytes / speed->disk;
    double computing =
        info.card
            ? card_seconds(model, &info, speed)
            : product_seconds(model, memory, room, info.token_bytes, &speed->ram) / PRODUCTS_SHARE;
    speed->limit = (info.card ? speed->vram : speed->ram) / (double)info.token_bytes;
    speed->expected = 1 / (fmax(reading, computing) + EXPOSED * fmin(reading, computing));
    return true;
}

bool hr_model_measure_speed(hr_model *model, hr_speed *speed, hr_error *err) {
    hr_store *store = &model->store;
    size_t room =
        model->loaded ? hr_store_lendable(store) : model->plan.pool + model->needs.weights;
    room = HR_MAX(HR_MIN(room / HR_MIB * HR_MIB, sample_bytes(model)), 2 * HR_MIB);
    uint8_t *memory = model->loaded ? hr_store_borrow(store, room, err) : hr_pages_map(room, err);
    if (!memory) return false;
    hr_speed all = {.size = sizeof all, .hit_rate = 1};
    bool ok = measure(model, memory, room, &all, err);
    if (model->loaded)
        hr_store_repay(store, memory, room);
    else
        hr_pages_unmap(memory, room);
    if (ok) hr_copy_sized(speed, &all);
    return ok;
}
