#include <stdlib.h>

#include "backend/backend.h"

bool hr_state_init(hr_state *state, hr_backend *backend, hr_error *err) {
    *state = (hr_state){.backend = backend};
    if (!backend->state.recurrent_bytes) return true;
    state->recurrent = backend->acquire(backend, backend->state.recurrent_bytes, err);
    return state->recurrent;
}

static void keep_pages(hr_state *state, uint32_t length) {
    hr_backend *backend = state->backend;
    while (state->page_count > hr_div_up(length, HR_PAGE_TOKENS))
        backend->release(backend, state->pages[--state->page_count], backend->state.page_bytes);
}

void hr_state_free(hr_state *state) {
    hr_backend *backend = state->backend;
    keep_pages(state, 0);
    free(state->pages);
    backend->release(backend, state->recurrent, backend->state.recurrent_bytes);
    backend->release(backend, state->checkpoint, backend->state.recurrent_bytes);
}

bool hr_state_reserve(hr_state *state, uint32_t length, hr_error *err) {
    hr_backend *backend = state->backend;
    size_t count = backend->state.page_bytes ? hr_div_up(length, HR_PAGE_TOKENS) : 0;
    if (!hr_grow(&state->pages, &state->page_capacity, count, sizeof *state->pages, err))
        return false;
    for (; state->page_count < count; state->page_count++) {
        state->pages[state->page_count] = backend->acquire(backend, backend->state.page_bytes, err);
        if (!state->pages[state->page_count]) return false;
    }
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
