/* All that a model remembers of one sequence, in a back end's memory and in its own layout.
 *
 * Keys and values are stored by position, so they can be cut anywhere. Recurrent state, which
 * includes the rings of sliding layers, stands at one position and cannot step back: it returns to
 * a checkpoint, or to the start. The one exception is a draft: to forget tentative rows of the last
 * run, it is enough to lower the length.
 */
#ifndef HR_BACKEND_STATE_H
#define HR_BACKEND_STATE_H

#include "format/geometry.h"

struct hr_backend;

enum { HR_MAX_DRAFT = 15, HR_RING_SLACK = HR_MAX_DRAFT + 1 };

typedef struct hr_state_layout {
    size_t page_bytes; /* HR_PAGE_TOKENS keys and values of every attention layer */
    size_t recurrent_bytes;
    size_t offset[HR_MAX_LAYERS]; /* of each layer in a page, or in the recurrent state */
} hr_state_layout;

/* Rings, by position, that every back end keeps in the recurrent state: a sliding layer's keys and
 * values (no pages if it keeps them all), a drafter's hidden rows, and the n-gram convolution's
 * inputs. Each has room for rows to be forgotten. */
uint32_t hr_ring_pages(const hr_geometry *g, uint32_t layer);
uint32_t hr_hidden_ring_rows(uint32_t draft);
size_t hr_hidden_ring_bytes(uint32_t draft, uint32_t width);
uint32_t hr_ngram_ring_rows(const hr_ngram_shape *shape);
size_t hr_ngram_ring_bytes(const hr_geometry *g);

/* A page that has several owners is read-only: a state copies it before it writes. That makes
 * sharing safe whatever a page holds, provided that a row writes only to the page of its own
 * position, and nothing there depends on a later token. */
typedef struct hr_page {
    uint8_t *memory;
    size_t owners;
} hr_page;

hr_page *hr_page_create(struct hr_backend *backend, hr_error *err);
hr_page *hr_page_share(hr_page *page);
void hr_page_release(struct hr_backend *backend, hr_page *page);

size_t hr_pages_for(const hr_state_layout *layout, uint32_t tokens);

typedef struct hr_state {
    struct hr_backend *backend;
    uint32_t length; /* tokens that the state stands after */
    hr_page **shares;
    uint8_t **pages; /* their memory, as ops want it */
    size_t page_count, share_capacity, page_capacity;
    uint8_t *recurrent;
    bool torn; /* a pass failed half way, so `recurrent` stands nowhere */
    uint8_t *checkpoint;
    uint32_t checkpoint_length; /* 0 if there is none */
} hr_state;

bool hr_state_init(hr_state *state, struct hr_backend *backend, hr_error *err);
void hr_state_free(hr_state *state);

/* Makes room for `length` tokens, in pages that it may write to. */
bool hr_state_reserve(hr_state *state, uint32_t length, hr_error *err);

/* Makes an empty state stand after `length` tokens, with shares of the pages and a copy of the
 * recurrent state. */
bool hr_state_adopt(hr_state *state, uint32_t length, hr_page *const pages[],
                    const uint8_t *recurrent, hr_error *err);

bool hr_state_checkpoint(hr_state *state, hr_error *err);

/* Goes back to the longest length it can reach that is at most `length`, and mends a torn state. */
void hr_state_rewind(hr_state *state, uint32_t length);

#endif
