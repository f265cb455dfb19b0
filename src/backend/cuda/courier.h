/* The courier gets the card the experts that it lacks, or their results.
 *
 * In a short pass the card posts each layer's routes. If all hit, it goes on. If not, it waits for
 * orders: which experts to pull out of RAM, and into which slots. The CPU computes the others
 * meanwhile, and the card adds their sum last. The mail lies in locked RAM, and each letter is
 * valid once it bears the ticket of its pass and layer.
 *
 * In a long pass the host waits for each layer's routes, and sweeps the experts through the slots.
 */
#ifndef HR_CUDA_COURIER_H
#define HR_CUDA_COURIER_H

#include "backend/cuda/cuda.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
    HR_MOST_PAIRS = HR_FEW_ROWS * HR_MAX_EXPERTS_USED,
    HR_MOST_PULLS = 32,
    HR_EXPERT_PLANES = (int)HR_EXPERT_PARTS * (int)HR_PLANES,
    HR_TILE_PAIRS = 64,
};

/* From the card. A pair is row * routes + route. */
typedef struct hr_post {
    uint32_t ticket, misses;
    uint32_t ids[HR_MOST_PAIRS];
    float weights[HR_MOST_PAIRS];
    hr_spot spots[HR_MOST_PAIRS];
    uint32_t counts[HR_MAX_EXPERTS]; /* of a long pass: each expert's pairs */
} hr_post;

typedef struct hr_pull {
    const uint8_t *from[HR_EXPERT_PLANES]; /* at multiples of 4 */
    hr_spot to;
} hr_pull;

typedef struct hr_orders {
    uint64_t heading;             /* the ticket; then 16 bits each for the pulls and the edits */
    hr_spot spots[HR_MOST_PAIRS]; /* 0 for the CPU's */
    hr_pull pulls[HR_MOST_PULLS];
    hr_edit edits[HR_MOST_EDITS];
    uint32_t sums_ticket;
    uint32_t abandoned; /* no letter will come any more */
} hr_orders;

/* Pairs of one expert, as a stretch of the pairs sorted by expert. */
typedef struct hr_tile {
    hr_spot spot;
    uint32_t first, count;
} hr_tile;

enum { HR_MOST_ARRIVALS = 4, HR_MOST_WISHES = 512 };

typedef struct hr_courier {
    hr_cuda *cuda;
    hr_cache *cache;
    hr_cache_geometry geometry;
    hr_misses misses;
    hr_spot *table; /* on the card */
    hr_post *posts; /* by layer */
    hr_orders *orders;
    float *rows, *sums; /* the input of a layer with misses, and the CPU's part of its output */

    hr_pass *pass;
    bool silent;   /* in this pass the card holds every expert, and posts only for the record */
    bool sweeping; /* its table is out of date */
    bool open;     /* the RAM cache has a request, which pins what the card is pulling */
    double began;
    hr_experts asked[HR_MAX_LAYERS + 1]; /* the ops of this pass that post */
    uint32_t asked_count, answered_count;
    bool brought[HR_MAX_EXPERTS]; /* early, for the next layer of a sweep */

    /* Seconds a byte. */
    double bus_cost, cpu_cost;
    double bus_free_at;

    /* Experts on their way up in the background; and those to bring between passes. */
    hr_edit arrivals[HR_MOST_ARRIVALS];
    cudaEvent_t arrived;
    uint32_t arrival_count, wishes[HR_MOST_WISHES], wish_count;
    double credit; /* seconds that may go to wishes */
} hr_courier;

hr_courier *hr_courier_create(hr_cuda *cuda, hr_misses misses, hr_error *err);
void hr_courier_destroy(hr_courier *courier);

void hr_courier_begin(hr_courier *courier, hr_pass *pass);
void hr_courier_rest(hr_courier *courier, hr_pass *pass); /* whenever the card is idle */
void hr_courier_finish(hr_courier *courier);

/* The experts that a routing bias prefers: those of the tiers above the slowest in use. */
void hr_courier_favour(const hr_courier *courier, bool *favoured);

/* Before the kernels of an op that posts. In a dry run it measures the CPU's workspace. */
void hr_courier_expect(hr_courier *courier, hr_pass *pass, const hr_experts *op);

/* Launches the kernels for some tiles, which are on the card. */
typedef void hr_wave_fn(void *user, const hr_tile *tiles, uint32_t count);

/* Takes a long pass through a layer whose counts are being posted. `tiles` has room for all. */
void hr_courier_sweep(hr_courier *courier, const hr_experts *op, hr_tile *tiles, hr_wave_fn *wave,
                      void *user);

/* ---- Among its own files ------------------------------------------------------------------- */

typedef struct hr_wants {
    hr_demand demand;
    uint32_t ids[HR_MAX_EXPERTS], uses[HR_MAX_EXPERTS];
} hr_wants;

void hr_courier_read_post(const hr_courier *courier, const hr_experts *op, hr_wants *wants);
void hr_courier_answer(void *courier);
void hr_courier_measure(hr_pass *pass, const hr_experts *op);
void hr_courier_close_request(hr_courier *courier, hr_pass *pass);

/* Experts that the card wanted and did not get move up: now if RAM is whole, else between passes.
 */
void hr_courier_promote(hr_courier *courier, uint32_t layer, const uint32_t *ids, size_t count);
void hr_courier_land(hr_courier *courier, bool wait);

static inline size_t hr_courier_index(const hr_courier *courier, uint32_t layer, uint32_t id) {
    return (size_t)layer * courier->geometry.experts + id;
}

#ifdef __cplusplus
}
#endif

#endif
