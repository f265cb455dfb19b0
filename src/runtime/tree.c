#include "runtime/tree.h"

#include <assert.h>
#include <stdlib.h>

hr_match hr_tree_match(hr_tree *tree, const hr_token *tokens, uint32_t count) {
    bool recurrent = tree->backend->state.recurrent_bytes;
    hr_match match = {.node = &tree->root};
    for (hr_tree_node *at = &tree->root, *next; at; at = next) {
        uint32_t start = at->label.end;
        next = NULL;
        for (hr_tree_node *child = at->children; child; child = child->sibling) {
            uint32_t common = (uint32_t)hr_common_prefix(child->tokens, tokens + start,
                                                         HR_MIN(child->count, count - start));
            bool usable = !recurrent || (child->recurrent && common == child->count);
            /* Of equals, the one that is known to be shared. */
            if (usable && start + common + (common && child->label.shared) > match.length) {
                match.node = child;
                match.length = start + common;
            }
            match.seen = HR_MAX(match.seen, start + common);
            if (common == HR_PAGE_TOKENS) next = child;
        }
    }
    return match;
}

hr_tree_node *hr_tree_node_child(const hr_tree_node *parent, const hr_token *tokens,
                                 uint32_t count) {
    hr_tree_node *child = parent->children;
    while (child &&
           (child->count != count || hr_common_prefix(child->tokens, tokens, count) != count))
        child = child->sibling;
    return child;
}

hr_segment hr_tree_node_segment(hr_tree_node *node) {
    return (hr_segment){node->label.parent, node->tokens, node->count, &node->page,
                        node->recurrent};
}

hr_tree_node *hr_tree_node_create(const hr_tree *tree, uint32_t count, hr_page *page,
                                  hr_error *err) {
    hr_backend *backend = tree->backend;
    size_t snapshot = count < HR_PAGE_TOKENS ? backend->state.recurrent_bytes : 0;
    hr_tree_node *node = hr_alloc(1, sizeof *node, err);
    if (!node) return NULL;
    node->count = count;
    if ((!hr_pages_for(&backend->state, count) ||
         (node->page = page ? hr_page_share(page) : hr_page_create(backend, err))) &&
        (!snapshot || (node->recurrent = backend->acquire(backend, snapshot, err))))
        return node;
    hr_tree_node_destroy(tree, node);
    return NULL;
}

void hr_tree_node_destroy(const hr_tree *tree, hr_tree_node *node) {
    hr_backend *backend = tree->backend;
    hr_page_release(backend, node->page);
    backend->release(backend, node->recurrent, backend->state.recurrent_bytes);
    free(node);
}

static size_t bytes_of(const hr_tree *tree, const hr_tree_node *node) {
    const hr_state_layout *layout = &tree->backend->state;
    return (node->page ? hr_loan_bytes(layout->page_bytes) : 0) +
           (node->recurrent ? hr_loan_bytes(layout->recurrent_bytes) : 0);
}

void hr_tree_attach(hr_tree *tree, hr_tree_node *parent, hr_tree_node *node) {
    node->label.parent = parent->label.key;
    node->label.key = hr_key_after(parent->label.key, node->tokens, node->count);
    node->label.end = parent->label.end + node->count;
    node->parent = parent;
    node->sibling = parent->children;
    parent->children = node;
    tree->nodes++;
    tree->bytes += bytes_of(tree, node);
}

void hr_tree_remove(hr_tree *tree, hr_tree_node *node) {
    assert(!node->children);
    hr_tree_node **link = &node->parent->children;
    while (*link != node)
        link = &(*link)->sibling;
    *link = node->sibling;
    tree->nodes--;
    tree->bytes -= bytes_of(tree, node);
    hr_tree_node_destroy(tree, node);
}

void hr_tree_touch(hr_tree *tree, hr_tree_node *node) {
    uint64_t now = hr_shelf_now();
    tree->clock = HR_MAX(tree->clock + 1, now);
    node->unsaved = node->parent;
    for (; node; node = node->parent)
        node->label.used = tree->clock;
}

hr_tree_node *hr_tree_next(hr_tree_node *node) {
    if (node->children) return node->children;
    while (node && !node->sibling)
        node = node->parent;
    return node ? node->sibling : NULL;
}
