/* The store owns every large allocation, so that one ledger can keep the budget. */
#ifndef HR_STORE_STORE_H
#define HR_STORE_STORE_H

#include "store/cache.h"
#include "store/plan.h"
#include "store/rows.h"
#include "store/table.h"
#include "store/vram.h"

/* What look-ahead runs to guess at a layer's experts. */
typedef struct hr_router {
    const hr_weight *weight, *norm; /* the norm may be NULL */
    float scale; /* of the logits, which a bias must meet as routing gives them */
} hr_router;

/* What routing adds to the logits of the experts that the cache keeps. The first route is always
 * the model's own; the others of the first `top_count` get `top`, and all later ones `rest`. */
typedef struct hr_route_bias {
    float rest, top;
    uint32_t top_count;
} hr_route_bias;

typedef struct hr_store {
    hr_reader *reader;
    uint32_t files; /* that the reader has */
    hr_weights weights;
    hr_weights tables; /* loaded only if the plan has room for them */
    hr_cache *cache;
    hr_row_cache *ngrams;             /* NULL in a model without that table */
    hr_router routers[HR_MAX_LAYERS]; /* of the trunk, from its second layer on */
    hr_route_bias bias;
    size_t pool, lent; /* the cache has the difference, and never less than its minimum */

    /* With a card: its pool, and where its part of `weights` and `tables` lies. */
    hr_card *card;
    hr_vram *vram;
    uint8_t *lifted;

    /* If set, repays some loan that can be spared when a new one finds no room. False if none. */
    bool (*reclaim)(void *user);
    void *reclaim_user;
    bool modest; /* the present loan would rather fail than reclaim */

    /* Likewise, for loans that are not worth an expert's place; if `urgent`, for dearer ones. */
    bool (*shed)(void *user, bool urgent);
    void *shed_user;
} hr_store;

/* Adds all of a source's files to a reader. */
bool hr_read_from(hr_reader *reader, const hr_source *source, hr_error *err);

/* Opens the files and finds the experts. Close the store even if this fails. */
bool hr_store_open(hr_store *store, const hr_source *source, const hr_catalogue *catalogue,
                   hr_reader_kind reader, bool buffered, hr_error *err);
void hr_store_close(hr_store *store);

/* Opens the files of a further source, which the reader numbers from *first. */
bool hr_store_add_files(hr_store *store, const hr_source *source, uint32_t *first, hr_error *err);

bool hr_store_guesses_with(const hr_store *store, const hr_weight *weight);

/* Before loading. Look-ahead reads the sketches. They are made even if it is off, so that it never
 * changes the cache's size, which biased routing follows. */
void hr_store_sketch_routers(hr_store *store, const char *isa);

/* Sets the pool of a store that has lent nothing, and empties the cache. */
bool hr_store_set_pool(hr_store *store, size_t bytes, hr_error *err);

/* Gives back the weights and the cache of a store that has lent nothing. */
void hr_store_unload(hr_store *store);

size_t hr_store_lendable(const hr_store *store);

/* What a loan of `bytes` takes from the pool. */
size_t hr_loan_bytes(size_t bytes);

/* Zeroed, sector-aligned memory at the expert cache's expense. Not during an expert request. */
void *hr_store_borrow(hr_store *store, size_t bytes, hr_error *err);
void hr_store_repay(hr_store *store, void *memory, size_t bytes);

/* The same from the card's pool, but not zeroed. Repay it with hr_vram_repay. */
uint8_t *hr_store_borrow_vram(hr_store *store, size_t bytes, hr_error *err);

/* Loads weights on the same terms, and unloads them. */
bool hr_store_borrow_weights(hr_store *store, hr_weights *weights, hr_error *err);
void hr_store_repay_weights(hr_store *store, hr_weights *weights);

/* Sheds loans until all experts would fit beside `more` bytes, or none is left to shed. */
void hr_store_shed(hr_store *store, size_t more);

#endif
