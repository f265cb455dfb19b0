/* The prefixes that are cached in memory, as a tree of segments.
 *
 * A node of HR_PAGE_TOKENS tokens is a full page, and may have children. A shorter one ends a
 * sequence; in a model with recurrent state it holds the snapshot, and it may then have no tokens.
 * Pages are shared with sessions, never copied. No node is less recent than its children.
 */
#ifndef HR_RUNTIME_TREE_H
#define HR_RUNTIME_TREE_H

#include "runtime/shelf.h"

typedef struct hr_tree_node {
    struct hr_tree_node *parent, *children, *sibling;
    hr_label label;
    bool unsaved; /* the cache directory has not heard of its last use */
    hr_page *page;
    uint8_t *recurrent;
    uint32_t count;
    hr_token tokens[HR_PAGE_TOKENS];
} hr_tree_node;

typedef struct hr_tree {
    hr_backend *backend;
    hr_tree_node root;
    size_t nodes, bytes;
    uint64_t clock;
} hr_tree;

/* What the tree has of a list of tokens. */
typedef struct hr_match {
    hr_tree_node *node; /* where a session can start: the root if nowhere */
    uint32_t length;    /* that it starts with; it may end inside the node */
    uint32_t seen;      /* tokens that an earlier sequence began with too */
} hr_match;

hr_match hr_tree_match(hr_tree *tree, const hr_token *tokens, uint32_t count);

hr_tree_node *hr_tree_node_child(const hr_tree_node *parent, const hr_token *tokens,
                                 uint32_t count);
hr_segment hr_tree_node_segment(hr_tree_node *node);

/* A node for `count` tokens that is not yet in the tree, with room for a snapshot if it is to hold
 * one. It shares `page`; without one it gets its own. */
hr_tree_node *hr_tree_node_create(const hr_tree *tree, uint32_t count, hr_page *page,
                                  hr_error *err);
void hr_tree_node_destroy(const hr_tree *tree, hr_tree_node *node);

void hr_tree_attach(hr_tree *tree, hr_tree_node *parent, hr_tree_node *node);

/* Destroys a node without children. */
void hr_tree_remove(hr_tree *tree, hr_tree_node *node);

/* Makes a node the most recent. */
void hr_tree_touch(hr_tree *tree, hr_tree_node *node);

/* Visits every node, parents first: start with the root, and stop at NULL. */
hr_tree_node *hr_tree_next(hr_tree_node *node);

#endif
