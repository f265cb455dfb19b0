#include "runtime/soft.h"

#include <stdlib.h>
#include <string.h>

static hr_token soft_token(const hr_media *media, uint32_t part, uint32_t index) {
    const uint32_t place[] = {part, index};
    hr_key key = hr_key_extend((hr_key){media->hash[1], media->hash[0]}, place, sizeof place);
    return INT32_MIN + (hr_token)(key.low % INT32_MAX);
}

static bool check_items(const hr_model *model, hr_media *const items[], size_t count,
                        hr_error *err) {
    for (size_t i = 0; i < count; i++) {
        const hr_media_settings *made = &items[i]->settings, *own = &model->media;
        if (!hr_towers_have(&model->towers, hr_sense_of(items[i]), err)) return false;
        if (made->patch != own->patch || made->pool != own->pool || made->mel_bins != own->mel_bins)
            return hr_fail(err, HR_ERROR_ARGUMENT, "%s was opened for another model",
                           items[i]->name);
    }
    return true;
}

/* ---- Placing items in a prompt ------------------------------------------------------------- */

/* The soft tokens of all items of one sense, in order. */
typedef struct supply {
    hr_media *const *item, *const *end;
    hr_sense sense;
    hr_markers markers;
    bool whole; /* a placeholder stands for an item, not for one token */
    uint32_t part, index;
} supply;

static bool open_supply(supply *s, const hr_prompt *prompt, size_t *added, hr_error *err) {
    size_t items = 0, parts = 0, soft = 0, places = 0;
    bool marked = false;
    for (hr_media *const *item = s->item; item < s->end; item++) {
        if (hr_sense_of(*item) != s->sense) continue;
        items++;
        parts += (*item)->part_count;
        soft += (*item)->tokens;
    }
    for (size_t i = 0; i < prompt->count; i++) {
        if (prompt->tokens[i] != s->markers.placeholder) continue;
        places++;
        marked |= i && prompt->tokens[i - 1] == s->markers.begin;
    }
    s->whole = places == items && !(marked && places == soft);
    if (s->whole) *added += soft + 2 * parts - items;
    return s->whole || places == soft ||
           hr_fail(err, HR_ERROR_ARGUMENT,
                   "the prompt has %zu placeholders for %s (token %d), but %zu such items were "
                   "given, of %zu tokens in all",
                   places, s->sense == HR_VISION ? "pictures" : "sound", s->markers.placeholder,
                   items, soft);
}

/* Writes what the next placeholder becomes, and returns its end. */
static hr_token *take(supply *s, hr_token *out) {
    while (hr_sense_of(*s->item) != s->sense)
        s->item++;
    const hr_media *media = *s->item;
    do {
        if (s->whole && !s->index) *out++ = s->markers.begin;
        *out++ = soft_token(media, s->part, s->index++);
        if (s->index < hr_media_get_part(media, s->part).tokens) continue;
        if (s->whole) *out++ = s->markers.end;
        s->index = 0;
        s->part++;
    } while (s->whole && s->part < media->part_count);
    if (s->part == media->part_count) {
        s->part = 0;
        s->item++;
    }
    return out;
}

hr_token *hr_prompt_place_media(const hr_model *model, hr_prompt *prompt, hr_media *const items[],
                                size_t count, hr_error *err) {
    hr_prompt given = HR_INIT(hr_prompt);
    if (!hr_take_sized(&given, prompt, "hr_prompt", err) || !check_items(model, items, count, err))
        return NULL;
    supply supplies[HR_SENSES];
    size_t senses = count ? HR_SENSES : 0, length = given.count;
    for (hr_sense sense = 0; sense < senses; sense++) {
        supplies[sense] =
            (supply){items, items + count, sense, .markers = model->towers.rules.markers[sense]};
        if (!open_supply(&supplies[sense], &given, &length, err)) return NULL;
    }
    hr_token *tokens = hr_alloc(length + 1, sizeof *tokens, err), *out = tokens;
    if (!tokens) return NULL;

    hr_prompt placed = given;
    for (size_t i = 0; i < given.count; i++) {
        supply *s = supplies;
        while (s < supplies + senses && s->markers.placeholder != given.tokens[i])
            s++;
        if (s < supplies + senses)
            out = take(s, out);
        else
            *out++ = given.tokens[i];
        if (given.system_end == i + 1) placed.system_end = (size_t)(out - tokens);
        if (given.stable_end == i + 1) placed.stable_end = (size_t)(out - tokens);
    }
    placed.tokens = tokens;
    placed.count = (size_t)(out - tokens);
    hr_copy_sized(prompt, &placed);
    return tokens;
}

/* ---- Finding them again in a session -------------------------------------------------------- */

bool hr_session_attach(hr_session *session, hr_media *const items[], size_t count, hr_error *err) {
    if (!hr_model_is_idle(session->model, err) || !check_items(session->model, items, count, err))
        return false;
    hr_media **copy = count ? hr_alloc(count, sizeof(hr_media *), err) : NULL;
    if (count && !copy) return false;
    for (size_t i = 0; i < count; i++)
        copy[i] = hr_media_retain(items[i]);
    hr_session_detach(session);
    session->items = copy;
    session->item_count = count;
    return true;
}

static bool starts_at(const hr_session *session, const hr_passage *p) {
    for (uint32_t at = p->start; at < HR_MIN(p->end, session->length); at++)
        if (session->tokens[at] != soft_token(p->media, p->part, at - p->start)) return false;
    return true;
}

static bool identify(const hr_session *session, hr_passage *p, hr_error *err) {
    for (size_t i = 0; i < session->item_count; i++) {
        p->media = session->items[i];
        for (p->part = 0; p->part < p->media->part_count; p->part++) {
            p->end = p->start + hr_media_get_part(p->media, p->part).tokens;
            if (starts_at(session, p)) return true;
        }
    }
    return hr_fail(err, HR_ERROR_ARGUMENT,
                   "token id %d, at position %u, belongs to no picture or clip that the session "
                   "was given",
                   session->tokens[p->start], p->start);
}

bool hr_find_passages(const hr_session *session, hr_passages *passages, hr_error *err) {
    uint32_t known = session->state.length, at = known;
    while (at && at < session->length && hr_is_soft(session->tokens[at]) &&
           hr_is_soft(session->tokens[at - 1]))
        at--;
    while (at < session->length) {
        if (!hr_is_soft(session->tokens[at])) {
            at++;
            continue;
        }
        hr_passage p = {.start = at};
        if (!identify(session, &p, err) ||
            !hr_grow(&passages->list, &passages->capacity, passages->count + 1, sizeof p, err))
            return false;
        if (p.end > known) passages->list[passages->count++] = p;
        at = p.end;
    }
    return true;
}

bool hr_encode_passages(hr_model *model, hr_passages *passages, hr_error *err) {
    for (size_t i = 0; i < passages->count; i++) {
        hr_passage *p = &passages->list[i];
        const hr_encoded *encoding = hr_towers_encode(model, p->media, p->part, err);
        if (!encoding) return false;
        p->rows = encoding->rows;
    }
    return true;
}

bool hr_session_encode_media(hr_session *session, const hr_token *tokens, size_t count,
                             hr_error *err) {
    hr_model *model = session->model;
    if (!session->item_count) return true;
    if (!hr_model_is_idle(model, err) || !hr_session_append(session, tokens, count, err))
        return false;
    hr_passages passages = {0};
    bool ok = hr_find_passages(session, &passages, err);
    session->length -= count;
    model->stopwatch.since = hr_now();
    model->stopwatch.phase = HR_PHASE_OTHER;
    model->busy = true;
    ok = ok && hr_encode_passages(model, &passages, err);
    model->busy = false;
    if (passages.count) hr_towers_release(model);
    free(passages.list);
    return ok;
}
