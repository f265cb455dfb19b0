/* The prefix cache: which states are kept, for how long, and how a session starts from one. */
#include <stdlib.h>
#include <string.h>

#include "runtime/soft.h"
#include "runtime/tree.h"

#define MOST_BY_DEFAULT (8 * HR_GIB)

enum {
    MAX_NODES = 8192, /* they are on the heap, which the plan has only a margin for */
    NEAR_TOKENS = 16, /* reading so few again is cheaper than another snapshot */
    STOPS = 5,
    RESTORE_TRIES = 4,
};

struct hr_prefix_cache {
    hr_model *model;
    hr_tree tree;
    hr_shelf shelf;
    size_t limit;
    bool automatic;
    const hr_tree_node *held; /* being built upon, so not to be evicted */
    uint64_t prompt_tokens, cached_tokens, restored_tokens;
};

static bool is_recurrent(const hr_prefix_cache *cache) {
    return cache->tree.backend->state.recurrent_bytes;
}

/* ---- Saving and evicting ------------------------------------------------------------------- */

static size_t depth_of(const hr_tree_node *node) {
    return node->parent ? node->parent->label.end / HR_PAGE_TOKENS + 1 : 0;
}

static bool save(hr_prefix_cache *cache, hr_tree_node *last, hr_error *err) {
    if (!last->unsaved || !cache->shelf.path) return true;
    size_t count = depth_of(last), i = count;
    hr_label *labels = hr_alloc(count, sizeof *labels, err);
    hr_segment *segments = labels ? hr_alloc(count, sizeof *segments, err) : NULL;
    for (hr_tree_node *node = last; segments && i--; node = node->parent) {
        labels[i] = node->label;
        segments[i] = hr_tree_node_segment(node);
    }
    last->unsaved = !(segments && hr_shelf_store(&cache->shelf, labels, segments, count, err));
    free(labels);
    free(segments);
    return !last->unsaved;
}

/* Removes a leaf, and the pages that are of no use without it. */
static void prune(hr_prefix_cache *cache, hr_tree_node *node) {
    do {
        hr_tree_node *parent = node->parent;
        hr_tree_remove(&cache->tree, node);
        node = parent;
    } while (is_recurrent(cache) && node->parent && !node->children && node != cache->held);
}

static bool evict(void *user) {
    hr_prefix_cache *cache = user;
    hr_tree_node *oldest = NULL;
    for (hr_tree_node *node = &cache->tree.root; (node = hr_tree_next(node));)
        if (!node->children && node != cache->held &&
            (!oldest || node->label.used < oldest->label.used))
            oldest = node;
    if (!oldest) return false;
    save(cache, oldest, NULL); /* a disk that fails says so in the next flush */
    prune(cache, oldest);
    return true;
}

/* Reading a long conversation again costs far more than the experts that it displaces, so an
 * automatic limit stretches to the longest, with its snapshots and a side request. */
static size_t allowance(hr_prefix_cache *cache) {
    if (!cache->automatic) return cache->limit;
    const hr_state_layout *layout = &cache->tree.backend->state;
    size_t pages = 0;
    for (hr_tree_node *node = &cache->tree.root; (node = hr_tree_next(node));)
        pages = HR_MAX(pages, depth_of(node));
    size_t longest = (pages + pages / 4 + 2 * (size_t)STOPS) * hr_loan_bytes(layout->page_bytes) +
                     (STOPS + 2) * hr_loan_bytes(layout->recurrent_bytes);
    return HR_MAX(cache->limit, longest);
}

static void trim(hr_prefix_cache *cache) {
    cache->held = NULL;
    while ((cache->tree.bytes > allowance(cache) || cache->tree.nodes > MAX_NODES) && evict(cache))
        ;
}

/* The most recent go first, in case the process has little time left. */
bool hr_prefix_cache_flush(hr_prefix_cache *cache, hr_error *err) {
    if (!hr_model_is_idle(cache->model, err)) return false;
    while (cache->shelf.path) {
        hr_tree_node *newest = NULL;
        for (hr_tree_node *node = &cache->tree.root; (node = hr_tree_next(node));)
            if (node->unsaved && (!newest || node->label.used >= newest->label.used)) newest = node;
        if (!newest) break;
        if (!save(cache, newest, err)) return false;
    }
    return true;
}

/* ---- Remembering --------------------------------------------------------------------------- */

/* Without recurrent state a page serves every length, so an end that another continues can go. */
static void drop_shorter(hr_prefix_cache *cache, hr_tree_node *node) {
    for (hr_tree_node *other = node->parent->children, *next; other; other = next) {
        next = other->sibling;
        if (other->count < node->count &&
            hr_common_prefix(other->tokens, node->tokens, other->count) == other->count) {
            node->label.shared |= other->label.shared;
            hr_tree_remove(&cache->tree, other);
        }
    }
}

static hr_tree_node *add_segment(hr_prefix_cache *cache, hr_tree_node *parent,
                                 const hr_session *session, uint32_t count, hr_error *err) {
    const hr_state *state = &session->state;
    size_t page = parent->label.end / HR_PAGE_TOKENS;
    const hr_token *tokens = session->tokens + parent->label.end;
    hr_tree_node *node = hr_tree_node_child(parent, tokens, count);
    if (node) return node;
    cache->held = parent;
    node = hr_tree_node_create(&cache->tree, count,
                               page < state->page_count ? state->shares[page] : NULL, err);
    if (!node) return NULL;
    memcpy(node->tokens, tokens, count * sizeof *tokens);
    if (node->recurrent)
        state->backend->copy(state->backend, node->recurrent, state->recurrent,
                             state->backend->state.recurrent_bytes);
    hr_tree_attach(&cache->tree, parent, node);
    if (!is_recurrent(cache)) drop_shorter(cache, node);
    return node;
}

/* Ends the building of a path, which may have stopped short at `last`. */
static void finish_path(hr_prefix_cache *cache, hr_tree_node *last) {
    cache->held = NULL;
    if (!is_recurrent(cache) || last->recurrent)
        hr_tree_touch(&cache->tree, last);
    else if (last->parent && !last->children)
        prune(cache, last);
}

static bool is_usable(const hr_prefix_cache *cache, const hr_session *session, hr_error *err) {
    return hr_model_is_idle(cache->model, err) &&
           (session->model == cache->model ||
            hr_fail(err, HR_ERROR_ARGUMENT, "the session and the prefix cache must share a model"));
}

static bool remember(hr_prefix_cache *cache, const hr_session *session, bool shared,
                     hr_error *err) {
    uint32_t length = session->state.length;
    if (!length) return true;
    hr_tree_node *at = &cache->tree.root, *next = at;
    while (next && (at->label.end < length || (is_recurrent(cache) && !at->recurrent))) {
        next = add_segment(cache, at, session, HR_MIN(length - at->label.end, HR_PAGE_TOKENS), err);
        if (next) at = next;
    }
    if (next) next->label.shared |= shared;
    finish_path(cache, at);
    trim(cache);
    return next;
}

bool hr_prefix_cache_remember(hr_prefix_cache *cache, hr_session *session, hr_error *err) {
    return is_usable(cache, session, err) && remember(cache, session, false, err);
}

/* ---- Resuming ------------------------------------------------------------------------------ */

static hr_tree_node *read_segment(hr_prefix_cache *cache, hr_tree_node *parent, hr_label label,
                                  hr_error *err) {
    for (hr_tree_node *child = parent->children; child; child = child->sibling)
        if (hr_key_equal(child->label.key, label.key)) return child;
    cache->held = parent;
    hr_tree_node *node =
        hr_tree_node_create(&cache->tree, label.end - parent->label.end, NULL, err);
    if (!node) return NULL;
    node->label = label;
    hr_segment segment = hr_tree_node_segment(node);
    if (!hr_shelf_read(&cache->shelf, &node->label, &segment, err)) {
        hr_tree_node_destroy(&cache->tree, node);
        return NULL;
    }
    hr_tree_attach(&cache->tree, parent, node);
    cache->restored_tokens += node->count;
    return node;
}

/* Reads into the tree the pages of `tokens` that lead to the segment `last`, and that segment. */
static bool restore(hr_prefix_cache *cache, const hr_token *tokens, hr_label last, hr_error *err) {
    hr_tree_node *at = &cache->tree.root, *next = at;
    while (next && !hr_key_equal(at->label.key, last.key)) {
        hr_label label = last;
        if (!hr_key_equal(at->label.key, last.parent))
            label = (hr_label){
                .parent = at->label.key,
                .key = hr_key_after(at->label.key, tokens + at->label.end, HR_PAGE_TOKENS),
                .end = at->label.end + HR_PAGE_TOKENS};
        next = read_segment(cache, at, label, err);
        if (next) at = next;
    }
    finish_path(cache, at);
    return next;
}

/* How much of the tokens a session holds itself, in a state that it can go on from. */
static uint32_t own_prefix(const hr_session *session, const hr_token *tokens, uint32_t count) {
    uint32_t held = session->state.length;
    uint32_t common = (uint32_t)hr_common_prefix(session->tokens, tokens, HR_MIN(held, count));
    return session->state.recurrent && common < held ? 0 : common;
}

static hr_match look_up(hr_prefix_cache *cache, const hr_token *tokens, uint32_t count,
                        uint32_t own) {
    for (int tries = RESTORE_TRIES;; tries--) {
        hr_match match = hr_tree_match(&cache->tree, tokens, count);
        hr_label last;
        hr_error failure;
        if (tries <= 0 ||
            hr_shelf_find(&cache->shelf, tokens, count, &last) <= HR_MAX(match.length, own))
            return match;
        /* A damaged file is gone now, and an earlier snapshot may serve. */
        if (restore(cache, tokens, last, &failure) || failure.status != HR_ERROR_FORMAT) tries = 0;
    }
}

static bool adopt(hr_session *session, const hr_token *tokens, hr_match match, hr_error *err) {
    hr_state *state = &session->state;
    size_t pages = hr_pages_for(&state->backend->state, match.length);
    hr_page **shares = hr_alloc(pages + 1, sizeof(hr_page *), err);
    if (!shares) return false;
    for (const hr_tree_node *node = match.node; node->parent; node = node->parent)
        shares[depth_of(node) - 1] = node->page;
    hr_session_cut(session, 0);
    bool ok = hr_session_append(session, tokens, match.length, err) &&
              hr_state_adopt(state, match.length, shares, match.node->recurrent, err);
    free(shares);
    hr_session_cut(session, state->length);
    return ok;
}

/* The node that restores the system prompt, if an earlier prompt left one. */
static hr_tree_node *system_node(hr_prefix_cache *cache, const hr_prompt *prompt) {
    if (!prompt->system_end || prompt->system_end > prompt->count) return NULL;
    hr_match match = hr_tree_match(&cache->tree, prompt->tokens, (uint32_t)prompt->system_end);
    return match.length == prompt->system_end ? match.node : NULL;
}

/* Of the snapshots along a prompt, the next turn needs those at its boundaries and the one that it
 * starts from. The others belong to past turns, and are the first to go. */
static void rerank(hr_prefix_cache *cache, const hr_prompt *prompt, hr_match match) {
    hr_tree_node *system = system_node(cache, prompt);
    if (system) system->label.shared = true;
    for (hr_tree_node *page = match.node->parent; page; page = page->parent)
        for (hr_tree_node *node = page->children; node; node = node->sibling) {
            const hr_token *tokens = prompt->tokens + page->label.end;
            if (!node->recurrent || node == match.node || node->label.end > match.length ||
                hr_common_prefix(node->tokens, tokens, node->count) < node->count)
                continue;
            if (node->label.shared || node->label.end == prompt->stable_end) {
                hr_tree_touch(&cache->tree, node);
            } else if (node->label.used) {
                node->label.used = 0;
                node->unsaved = true;
            }
        }
    if (system) hr_tree_touch(&cache->tree, system);
    hr_tree_touch(&cache->tree, match.node);
}

bool hr_prefix_cache_resume(hr_prefix_cache *cache, hr_session *session, hr_prompt *prompt,
                            hr_error *err) {
    hr_prompt p = HR_INIT(hr_prompt);
    if (!is_usable(cache, session, err) || !hr_take_sized(&p, prompt, "hr_prompt", err))
        return false;
    /* The last token must be fed, to get its logits. */
    uint32_t most = (uint32_t)HR_MIN(HR_MAX(p.count, 1) - 1, cache->model->plan.context);
    uint32_t own = own_prefix(session, p.tokens, most);
    hr_session_cut(session, own);
    hr_match match = look_up(cache, p.tokens, most, own);
    bool ok = match.length <= own || adopt(session, p.tokens, match, err);
    rerank(cache, &p, match);
    trim(cache);
    p.cached = session->length;
    /* Prompts that part at the same place, time after time, differ in a date or a name. */
    size_t nearest = p.system_end <= match.seen ? HR_MAX(p.cached, p.system_end) : p.cached;
    p.fork = match.seen >= nearest + HR_PAGE_TOKENS ? match.seen : 0;
    cache->prompt_tokens += p.count;
    cache->cached_tokens += p.cached;
    hr_copy_sized(prompt, &p);
    return ok;
}

/* Another question may follow the same picture or clip. */
static size_t media_end(const hr_prompt *p) {
    size_t end = p->count;
    while (end > p->cached && !hr_is_soft(p->tokens[end - 1]))
        end--;
    return end;
}

size_t hr_prefix_cache_next(hr_prefix_cache *cache, hr_session *session, const hr_prompt *prompt) {
    hr_prompt p = HR_INIT(hr_prompt);
    hr_copy_sized(&p, prompt);
    size_t at = session->length, end = p.count;
    if (at >= end) return 0;
    if (!is_recurrent(cache) || !is_usable(cache, session, NULL)) return end - at;
    /* The same prompt may come again, and its last token must be left to feed. */
    bool near = p.stable_end && p.stable_end < end && end - p.stable_end <= NEAR_TOKENS;
    const size_t stops[STOPS] = {p.system_end, p.fork, p.stable_end, media_end(&p),
                                 near ? 0 : end - 1};
    for (size_t i = 0; i < STOPS; i++) {
        if (stops[i] == at && at > p.cached) remember(cache, session, at < p.system_end, NULL);
        if (stops[i] > at) end = HR_MIN(end, stops[i]);
    }
    return end - at;
}

/* ---- The cache ----------------------------------------------------------------------------- */

/* What the experts have no use for, or else a quarter of their room. */
static size_t default_limit(const hr_model *model) {
    const hr_needs *needs = hr_state_needs(model);
    size_t pool = hr_state_plan(model)->pool, spare = pool - HR_MIN(pool, needs->cache_full);
    return HR_MIN(HR_MAX(spare / 2, (pool - needs->cache_least) / 4), MOST_BY_DEFAULT);
}

hr_prefix_cache *hr_prefix_cache_create(hr_model *model, const hr_prefix_options *options,
                                        hr_error *err) {
    hr_prefix_options o = HR_INIT(hr_prefix_options);
    if (options && !hr_take_sized(&o, options, "hr_prefix_options", err)) return NULL;
    if (!hr_model_is_idle(model, err)) return NULL;
    if (model->store.reclaim) {
        hr_set_error(err, HR_ERROR_ARGUMENT, "a model has one prefix cache at most");
        return NULL;
    }
    hr_prefix_cache *cache = hr_alloc(1, sizeof *cache, err);
    if (!cache) return NULL;
    cache->model = model;
    if (!hr_shelf_open(&cache->shelf, model, o.directory, o.quota, err) ||
        !hr_model_load(model, err)) {
        hr_prefix_cache_destroy(cache);
        return NULL;
    }
    cache->tree = (hr_tree){.backend = model->backend, .root.label.key = cache->shelf.identity};
    cache->automatic = !o.memory;
    cache->limit = o.memory ? o.memory : default_limit(model);
    model->store.reclaim = evict;
    model->store.reclaim_user = cache;
    return cache;
}

void hr_prefix_cache_destroy(hr_prefix_cache *cache) {
    if (!cache) return;
    cache->model->store.reclaim = NULL;
    for (hr_tree_node *node = &cache->tree.root; cache->tree.nodes;) {
        while (node->children)
            node = node->children;
        hr_tree_node *parent = node->parent;
        hr_tree_remove(&cache->tree, node);
        node = parent;
    }
    hr_shelf_close(&cache->shelf);
    free(cache);
}

void hr_prefix_cache_get_stats(const hr_prefix_cache *cache, hr_prefix_stats *stats) {
    hr_prefix_stats all = {.size = sizeof all,
                           .prompt_tokens = cache->prompt_tokens,
                           .cached_tokens = cache->cached_tokens,
                           .restored_tokens = cache->restored_tokens,
                           .memory_bytes = cache->tree.bytes,
                           .disk_bytes = cache->shelf.bytes,
                           .quota = cache->shelf.quota};
    hr_copy_sized(stats, &all);
}
