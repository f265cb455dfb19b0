/* Lexemes to a tree. */
#ifndef HR_JINJA_PARSER_H
#define HR_JINJA_PARSER_H

#include "text/jinja/operators.h"

/* The comments name the fields that each kind uses. A list is a chain of `next`. */
typedef enum hr_node_kind {
    HR_NODE_LITERAL,   /* value */
    HR_NODE_NAME,      /* name */
    HR_NODE_LIST,      /* [a...] */
    HR_NODE_TUPLE,     /* (a...) */
    HR_NODE_DICT,      /* {a...}, keys and values by turns */
    HR_NODE_ATTRIBUTE, /* a.name */
    HR_NODE_ITEM,      /* a[b] */
    HR_NODE_SLICE,     /* a[b...], three bounds */
    HR_NODE_CALL,      /* a(b...) */
    HR_NODE_FILTER,    /* a | name(b...) */
    HR_NODE_TEST,      /* a is name(b...) */
    HR_NODE_ARGUMENT,  /* name=a; a call may lack the name, and a macro the default */
    HR_NODE_NOT,       /* not a */
    HR_NODE_AND,       /* a and b */
    HR_NODE_OR,        /* a or b */
    HR_NODE_BINARY,    /* a op b */
    HR_NODE_CHOICE,    /* b if a else c */
    HR_NODE_CAPTURE,   /* the output of the statements a... */

    HR_NODE_PRINT,    /* {{ a }} */
    HR_NODE_IF,       /* if a: b... else: c... */
    HR_NODE_FOR,      /* for a in a->next if a->next->next: b... else: c... */
    HR_NODE_SET,      /* set a = b */
    HR_NODE_MACRO,    /* macro name(a...): b... */
    HR_NODE_BREAK,    /* break */
    HR_NODE_CONTINUE, /* continue */
} hr_node_kind;

typedef struct hr_node {
    hr_node_kind kind;
    hr_operator op;
    unsigned line;
    hr_span name;
    const hr_value *value;
    struct hr_node *a, *b, *c, *next;
} hr_node;

/* Returns the template's statements. */
const hr_node *hr_parse(hr_vm *vm, hr_span source);

#endif
