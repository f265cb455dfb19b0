#include "runtime/session.h"

#include <stdlib.h>
#include <string.h>

#include "runtime/soft.h"

static size_t logits_bytes(const hr_model *model) {
    return model->geometry->vocabulary * sizeof(float);
}

static void count_pages(hr_session *session, size_t pages) {
    hr_model *model = session->model;
    model->kv_bytes += (pages - session->pages_counted) * model->backend->state.page_bytes;
    session->pages_counted = pages;
}

bool hr_model_is_idle(const hr_model *model, hr_error *err) {
    return !model->busy ||
           hr_fail(err, HR_ERROR_ARGUMENT, "a model cannot be used from inside its own callback");
}

bool hr_model_knows(const hr_model *model, hr_token token) {
    return hr_is_soft(token) ? model->media.patch || model->media.mel_bins
                             : (uint32_t)token < model->geometry->vocabulary;
}

hr_session *hr_session_create(hr_model *model, hr_error *err) {
    if (!hr_model_is_idle(model, err) || !hr_model_load(model, err)) return NULL;
    hr_session *session = hr_alloc(1, sizeof *session, err);
    if (!session) return NULL;
    session->model = model;
    hr_workspace_trim(model, HR_LEAST_BATCH);
    if (hr_state_init(&session->state, model->backend, err) &&
        (session->logits = hr_store_borrow(&model->store, logits_bytes(model), err)) &&
        (!model->backend->card || (session->card_logits = model->backend->acquire(
                                       model->backend, logits_bytes(model), err))))
        return session;
    hr_session_destroy(session);
    return NULL;
}

void hr_session_detach(hr_session *session) {
    while (session->item_count)
        hr_media_close(session->items[--session->item_count]);
    free(session->items);
    session->items = NULL;
}

void hr_session_destroy(hr_session *session) {
    if (!session) return;
    hr_session_detach(session);
    count_pages(session, 0);
    hr_state_free(&session->state);
    hr_store_repay(&session->model->store, session->logits, logits_bytes(session->model));
    hr_backend *backend = session->model->backend;
    backend->release(backend, session->card_logits, logits_bytes(session->model));
    free(session->tokens);
    free(session);
}

const float *hr_session_logits(const hr_session *session) {
    hr_backend *backend = session->model->backend;
    if (!session->has_logits) return NULL;
    if (session->logits_on_card && session->model->busy)
        return NULL; /* it would spoil the pass's */
    if (session->logits_on_card &&
        !backend->download(backend, session->logits, session->card_logits,
                           logits_bytes(session->model), NULL))
        return NULL;
    ((hr_session *)session)->logits_on_card = false;
    return session->logits;
}

size_t hr_session_length(const hr_session *session) {
    return session->length;
}

void hr_session_cut(hr_session *session, size_t length) {
    session->length = length;
    session->has_logits = false;
    hr_state_rewind(&session->state, (uint32_t)length);
    count_pages(session, session->state.page_count);
}

void hr_session_rewind(hr_session *session, size_t length) {
    if (length < session->length) hr_session_cut(session, length);
}

bool hr_session_reserve(hr_session *session, size_t length, hr_error *err) {
    bool ok = hr_state_reserve(&session->state, (uint32_t)length, NULL);
    if (!ok) {
        hr_workspace_trim(session->model, 0);
        ok = hr_state_reserve(&session->state, (uint32_t)length, err);
    }
    count_pages(session, session->state.page_count);
    return ok;
}

static bool refuse_length(const hr_model *model, size_t length, hr_error *err) {
    const hr_needs *needs = hr_state_needs(model);
    const char *more = needs->of_card ? ", or raise --vram" : ", or raise --mem";
    const char *advice = needs->context                                 ? ", or raise --ctx"
                         : model->plan.context < needs->trained_context ? more
                                                                        : "";
    return hr_fail(err, HR_ERROR_CONTEXT,
                   "%zu tokens do not fit the context of %u; shorten the text%s", length,
                   model->plan.context, advice);
}

bool hr_session_append(hr_session *session, const hr_token *tokens, size_t count, hr_error *err) {
    const hr_model *model = session->model;
    if (count > model->plan.context - session->length)
        return refuse_length(model, session->length + count, err);
    for (size_t i = 0; i < count; i++)
        if (!hr_model_knows(model, tokens[i]))
            return hr_fail(err, HR_ERROR_ARGUMENT,
                           "token id %d is outside the model's vocabulary of %u", tokens[i],
                           model->geometry->vocabulary);
    if (!hr_grow(&session->tokens, &session->capacity, session->length + count + HR_MAX_DRAFT,
                 sizeof *tokens, err))
        return false;
    if (count) memcpy(session->tokens + session->length, tokens, count * sizeof *tokens);
    session->length += count;
    return true;
}

bool hr_session_checkpoint(hr_session *session, hr_error *err) {
    return hr_session_feed(session, NULL, 0, err) && hr_state_checkpoint(&session->state, err);
}
