#include <assert.h>
#include <stdlib.h>

#include "backend/backend.h"

/* A layer that lends has no ring: its borrowers come to a batch's first rows after its last. */
uint32_t hr_ring_pages(const hr_geometry *g, uint32_t layer) {
    if (g->mixer[layer] != HR_MIXER_SLIDING) return 0;
    for (uint32_t other = layer + 1; other < g->layers; other++)
        if (hr_lender(g, other) == layer) return 0;
    return (uint32_t)hr_div_up(g->sliding.window + HR_RING_SLACK, HR_PAGE_TOKENS);
}

/* A draft's rows, the one that it follows, and the one before. */
uint32_t hr_hidden_ring_rows(uint32_t draft) {
    return draft + 2;
}

size_t hr_hidden_ring_bytes(uint32_t draft, uint32_t width) {
    return hr_round_up(sizeof(float) * hr_hidden_ring_rows(draft) * width, 64);
}

uint32_t hr_ngram_ring_rows(const hr_ngram_shape *shape) {
    return (shape->conv - 1) * shape->order + HR_RING_SLACK;
}

size_t hr_ngram_ring_bytes(const hr_geometry *g) {
    if (!g->ngram.order) return 0;
    return hr_round_up(sizeof(float) * hr_ngram_ring_rows(&g->ngram) * g->streams * g->width, 64);
}

hr_page *hr_page_create(hr_backend *backend, hr_error *err) {
    hr_page *page = hr_alloc(1, sizeof *page, err);
    if (page && (page->memory = backend->acquire(backend, backend->state.page_bytes, err)))
        return hr_page_share(page);
    free(page);
    return NULL;
}

hr_page *hr_page_share(hr_page *page) {
    page->owners++;
    return page;
}

void hr_page_release(hr_backend *backend, hr_page *page) {
    if (!page || --page->owners) return;
    backend->release(backend, page->memory, backend->state.page_bytes);
    free(page);
}

size_t hr_pages_for(const hr_state_layout *layout, uint32_t tokens) {
    return layout->page_bytes ? hr_div_up(tokens, HR_PAGE_TOKENS) : 0;
}

bool hr_state_init(hr_state *state, hr_backend *backend, hr_error *err) {
    *state = (hr_state){.backend = backend};
    if (!backend->state.recurrent_bytes) return true;
    state->recurrent = backend->acquire(backend, backend->state.recurrent_bytes, err);
    return state->recurrent;
}

static void keep_pages(hr_state *state, uint32_t length) {
    while (state->page_count > hr_div_up(length, HR_PAGE_TOKENS))
        hr_page_release(state->backend, state->shares[--state->page_count]);
}

void hr_state_free(hr_state *state) {
    hr_backend *backend = state->backend;
    keep_pages(state, 0);
    free(state->shares);
    free(state->pages);
    backend->release(backend, state->recurrent, backend->state.recurrent_bytes);
    backend->release(backend, state->checkpoint, backend->state.recurrent_bytes);
}

static bool grow_table(hr_state *state, size_t count, hr_error *err) {
    return hr_grow(&state->shares, &state->share_capacity, count, sizeof(hr_page *), err) &&
           hr_grow(&state->pages, &state->page_capacity, count, sizeof *state->pages, err);
}

static void set_page(hr_state *state, size_t index, hr_page *page) {
    state->shares[index] = page;
    state->pages[index] = page->memory;
}

static bool unshare(hr_state *state, size_t index, hr_error *err) {
    hr_backend *backend = state->backend;
    hr_page *shared = state->shares[index];
    if (shared->owners == 1) return true;
    hr_page *own = hr_page_create(backend, err);
    if (!own) return shared->owners == 1; /* the search for memory may have evicted the others */
    backend->copy(backend, own->memory, shared->memory, backend->state.page_bytes);
    hr_page_release(backend, shared);
    set_page(state, index, own);
    return true;
}

bool hr_state_reserve(hr_state *state, uint32_t length, hr_error *err) {
    size_t count = hr_pages_for(&state->backend->state, length);
    size_t next = state->length / HR_PAGE_TOKENS;
    if (!grow_table(state, count, err) ||
        (length > state->length && next < state->page_count && !unshare(state, next, err)))
        return false;
    while (state->page_count < count) {
        hr_page *page = hr_page_create(state->backend, err);
        if (!page) return false;
        set_page(state, state->page_count++, page);
    }
    return true;
}

bool hr_state_adopt(hr_state *state, uint32_t length, hr_page *const pages[],
                    const uint8_t *recurrent, hr_error *err) {
    hr_backend *backend = state->backend;
    size_t count = hr_pages_for(&backend->state, length);
    assert(!state->length && !state->page_count);
    if (!grow_table(state, count, err)) return false;
    for (; state->page_count < count; state->page_count++)
        set_page(state, state->page_count, hr_page_share(pages[state->page_count]));
    if (state->recurrent)
        backend->copy(backend, state->recurrent, recurrent, backend->state.recurrent_bytes);
    state->length = length;
    return true;
}

bool hr_state_checkpoint(hr_state *state, hr_error *err) {
    hr_backend *backend = state->backend;
    size_t bytes = backend->state.recurrent_bytes;
    if (!bytes) return true;
    if (!state->checkpoint) state->checkpoint = backend->acquire(backend, bytes, err);
    if (!state->checkpoint) return false;
    backend->copy(backend, state->checkpoint, state->recurrent, bytes);
    state->checkpoint_length = state->length;
    return true;
}

void hr_state_rewind(hr_state *state, uint32_t length) {
    hr_backend *backend = state->backend;
    length = HR_MIN(length, state->length);
    if (state->checkpoint_length > length) state->checkpoint_length = 0;
    if (state->recurrent && (length < state->length || state->torn)) {
        length = state->checkpoint_length;
        backend->copy(backend, state->recurrent, length ? state->checkpoint : NULL,
                      backend->state.recurrent_bytes);
    }
    state->length = length;
    state->torn = false;
    keep_pages(state, length);
}
