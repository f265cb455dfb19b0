/* Recursive descent, with Jinja's precedence. */
#include "text/jinja/parser.h"

#include "text/jinja/lexer.h"

typedef struct parser {
    hr_vm *vm;
    const hr_lexeme *at;
    bool in_loop;  /* break has a loop to leave */
    bool in_scope; /* inside a loop, a macro or a captured block */
} parser;

enum { COMPARISON, SUM, JOIN, PRODUCT, UNARY };

static const struct infix {
    const char *spelling;
    int level;
    hr_operator op;
} infixes[] = {
    {"==", COMPARISON, HR_EQUAL},     {"!=", COMPARISON, HR_UNEQUAL},
    {"<", COMPARISON, HR_LESS},       {"<=", COMPARISON, HR_AT_MOST},
    {">", COMPARISON, HR_GREATER},    {">=", COMPARISON, HR_AT_LEAST},
    {"in", COMPARISON, HR_IN},        {"+", SUM, HR_ADD},
    {"-", SUM, HR_SUBTRACT},          {"~", JOIN, HR_JOIN},
    {"*", PRODUCT, HR_MULTIPLY},      {"/", PRODUCT, HR_DIVIDE},
    {"//", PRODUCT, HR_FLOOR_DIVIDE}, {"%", PRODUCT, HR_MODULO},
};

static bool is(const hr_lexeme *lexeme, const char *spelling) {
    return lexeme->kind >= HR_LEX_NAME && hr_span_is(lexeme->spelling, spelling);
}

static const hr_lexeme *take(parser *p) {
    const hr_lexeme *taken = p->at;
    p->at = taken->next;
    p->vm->line = taken->line;
    return taken;
}

static bool accept(parser *p, const char *spelling) {
    if (!is(p->at, spelling)) return false;
    take(p);
    return true;
}

static _Noreturn void fail_expecting(parser *p, const char *wanted) {
    const hr_lexeme *found = take(p);
    hr_vm_fail(p->vm, "expected %s but found %.*s", wanted, HR_SHOWN(found->spelling));
}

static void expect(parser *p, const char *spelling) {
    if (!accept(p, spelling)) fail_expecting(p, spelling);
}

static hr_node *make(parser *p, hr_node_kind kind, hr_node *a, hr_node *b) {
    hr_node *node = hr_vm_alloc(p->vm, 1, sizeof *node);
    *node = (hr_node){kind, .line = p->vm->line, .a = a, .b = b};
    return node;
}

/* Takes the next lexeme as the node's name. */
static hr_node *make_named(parser *p, hr_node_kind kind, hr_node *a) {
    if (p->at->kind != HR_LEX_NAME) fail_expecting(p, "a name");
    hr_span name = take(p)->spelling;
    hr_node *node = make(p, kind, a, NULL);
    node->name = name;
    return node;
}

static hr_node *make_literal(parser *p, hr_value value) {
    hr_node *node = make(p, HR_NODE_LITERAL, NULL, NULL);
    node->value = memcpy(hr_vm_alloc(p->vm, 1, sizeof value), &value, sizeof value);
    return node;
}

static hr_node *make_binary(parser *p, hr_operator op, hr_node *a, hr_node *b) {
    hr_node *node = make(p, HR_NODE_BINARY, a, b);
    node->op = op;
    return node;
}

static hr_node *nested(parser *p, hr_node *(*parse)(parser *)) {
    hr_vm_enter(p->vm);
    hr_node *node = parse(p);
    hr_vm_leave(p->vm);
    return node;
}

/* ---- Expressions --------------------------------------------------------------------------- */

static hr_node *parse_expression(parser *p);

/* Items between commas, through the closing bracket. */
static hr_node *parse_list(parser *p, hr_node *(*parse_item)(parser *), const char *close) {
    hr_node *first = NULL, **tail = &first;
    while (!accept(p, close)) {
        for (*tail = parse_item(p); *tail;)
            tail = &(*tail)->next;
        if (!is(p->at, close)) expect(p, ",");
    }
    return first;
}

/* One item, or a tuple if a comma follows it. The closing lexeme is taken. */
static hr_node *parse_tuple(parser *p, hr_node *(*parse_item)(parser *), const char *close) {
    hr_node *first = parse_item(p);
    if (!accept(p, ",")) {
        expect(p, close);
        return first;
    }
    first->next = parse_list(p, parse_item, close);
    return make(p, HR_NODE_TUPLE, first, NULL);
}

static hr_node *parse_pair(parser *p) {
    hr_node *key = parse_expression(p);
    expect(p, ":");
    key->next = parse_expression(p);
    return key;
}

static hr_node *parse_argument(parser *p) {
    bool named = p->at->kind == HR_LEX_NAME && is(p->at->next, "=");
    if (!named) return make(p, HR_NODE_ARGUMENT, parse_expression(p), NULL);
    hr_node *argument = make_named(p, HR_NODE_ARGUMENT, NULL);
    take(p);
    argument->a = parse_expression(p);
    return argument;
}

static hr_node *parse_literal(parser *p) {
    hr_value value = take(p)->value;
    while (value.kind == HR_STRING && p->at->value.kind == HR_STRING)
        hr_text_append(p->vm, &value.text, take(p)->value.text);
    return make_literal(p, value);
}

static hr_node *parse_primary(parser *p) {
    if (p->at->kind == HR_LEX_LITERAL) return parse_literal(p);
    if (accept(p, "true") || accept(p, "True")) return make_literal(p, hr_boolean(true));
    if (accept(p, "false") || accept(p, "False")) return make_literal(p, hr_boolean(false));
    if (accept(p, "none") || accept(p, "None")) return make_literal(p, hr_value_of(HR_NONE));
    if (p->at->kind == HR_LEX_NAME) return make_named(p, HR_NODE_NAME, NULL);
    if (accept(p, "[")) return make(p, HR_NODE_LIST, parse_list(p, parse_expression, "]"), NULL);
    if (accept(p, "{")) return make(p, HR_NODE_DICT, parse_list(p, parse_pair, "}"), NULL);
    if (!accept(p, "(")) fail_expecting(p, "a value");
    if (accept(p, ")")) return make(p, HR_NODE_TUPLE, NULL, NULL);
    return parse_tuple(p, parse_expression, ")");
}

static hr_node *parse_bound(parser *p) {
    bool absent = is(p->at, ":") || is(p->at, "]");
    return absent ? make_literal(p, hr_value_of(HR_NONE)) : parse_expression(p);
}

static hr_node *parse_subscript(parser *p, hr_node *object) {
    hr_node *node = make(p, HR_NODE_ITEM, object, parse_bound(p));
    if (accept(p, ":")) {
        node->kind = HR_NODE_SLICE;
        node->b->next = parse_bound(p);
        accept(p, ":");
        node->b->next->next = parse_bound(p);
    }
    expect(p, "]");
    return node;
}

static hr_node *parse_postfix(parser *p) {
    for (hr_node *node = parse_primary(p);;) {
        if (accept(p, "["))
            node = parse_subscript(p, node);
        else if (accept(p, "("))
            node = make(p, HR_NODE_CALL, node, parse_list(p, parse_argument, ")"));
        else if (!accept(p, "."))
            return node;
        else if (p->at->value.kind == HR_INTEGER)
            node = make(p, HR_NODE_ITEM, node, parse_literal(p));
        else
            node = make_named(p, HR_NODE_ATTRIBUTE, node);
    }
}

static hr_node *parse_application(parser *p, hr_node_kind kind, hr_node *subject) {
    hr_node *node = make_named(p, kind, subject);
    if (accept(p, "(")) node->b = parse_list(p, parse_argument, ")");
    return node;
}

/* A test may take one argument without brackets: x is divisibleby 3. */
static bool begins_test_argument(const hr_lexeme *at) {
    if (at->kind == HR_LEX_NAME)
        return !is(at, "and") && !is(at, "or") && !is(at, "if") && !is(at, "else");
    return at->kind == HR_LEX_LITERAL || is(at, "[") || is(at, "{");
}

static hr_node *parse_test(parser *p, hr_node *subject) {
    bool negated = accept(p, "not");
    hr_node *node = parse_application(p, HR_NODE_TEST, subject);
    if (!node->b && begins_test_argument(p->at))
        node->b = make(p, HR_NODE_ARGUMENT, parse_postfix(p), NULL);
    return negated ? make(p, HR_NODE_NOT, node, NULL) : node;
}

static hr_node *parse_filters(parser *p, hr_node *node) {
    for (;;) {
        if (accept(p, "|"))
            node = parse_application(p, HR_NODE_FILTER, node);
        else if (accept(p, "is"))
            node = parse_test(p, node);
        else
            return node;
    }
}

static hr_node *parse_signed(parser *p) {
    bool minus = accept(p, "-");
    if (!minus && !accept(p, "+")) return parse_postfix(p);
    return make_binary(p, HR_SIGN, make_literal(p, hr_integer(minus ? -1 : 1)),
                       nested(p, parse_signed));
}

static const struct infix *accept_infix(parser *p, int level) {
    for (size_t i = 0; i < HR_COUNT(infixes); i++)
        if (infixes[i].level == level && accept(p, infixes[i].spelling)) return &infixes[i];
    return NULL;
}

static hr_node *parse_arithmetic(parser *p, int level) {
    if (level == UNARY) return parse_filters(p, parse_signed(p));
    hr_node *node = parse_arithmetic(p, level + 1);
    for (const struct infix *infix; (infix = accept_infix(p, level));)
        node = make_binary(p, infix->op, node, parse_arithmetic(p, level + 1));
    return node;
}

/* Comparisons do not chain: a < b < c is refused rather than misread. */
static hr_node *parse_comparison(parser *p) {
    if (accept(p, "not")) return make(p, HR_NODE_NOT, nested(p, parse_comparison), NULL);
    hr_node *node = parse_arithmetic(p, SUM);
    bool negated = is(p->at->next, "in") && accept(p, "not");
    const struct infix *infix = accept_infix(p, COMPARISON);
    if (infix) node = make_binary(p, infix->op, node, parse_arithmetic(p, SUM));
    return negated ? make(p, HR_NODE_NOT, node, NULL) : node;
}

static hr_node *parse_and(parser *p) {
    hr_node *node = parse_comparison(p);
    while (accept(p, "and"))
        node = make(p, HR_NODE_AND, node, parse_comparison(p));
    return node;
}

static hr_node *parse_or(parser *p) {
    hr_node *node = parse_and(p);
    while (accept(p, "or"))
        node = make(p, HR_NODE_OR, node, parse_and(p));
    return node;
}

static hr_node *parse_expression(parser *p) {
    hr_vm_enter(p->vm);
    hr_node *node = parse_or(p);
    while (accept(p, "if")) {
        node = make(p, HR_NODE_CHOICE, parse_or(p), node);
        node->c =
            accept(p, "else") ? parse_expression(p) : make_literal(p, hr_value_of(HR_UNDEFINED));
    }
    hr_vm_leave(p->vm);
    return node;
}

/* ---- Statements ---------------------------------------------------------------------------- */

static hr_node *parse_statements(parser *p);

static bool accept_tag(parser *p, const char *name) {
    return is(p->at->next, name) && accept(p, "{%") && accept(p, name);
}

static void expect_end(parser *p, const char *name) {
    accept(p, "{%");
    expect(p, name);
    expect(p, "%}");
}

/* The rest of an opening tag, and the statements of a body with variables of its own. */
static hr_node *parse_scope(parser *p, bool is_loop) {
    expect(p, "%}");
    parser inner = {p->vm, p->at, is_loop, .in_scope = true};
    hr_node *body = parse_statements(&inner);
    p->at = inner.at;
    return body;
}

static hr_node *parse_if(parser *p) {
    hr_node *first, **tail = &first;
    do {
        *tail = make(p, HR_NODE_IF, parse_tuple(p, parse_expression, "%}"), NULL);
        (*tail)->b = parse_statements(p);
        tail = &(*tail)->c;
    } while (accept_tag(p, "elif"));
    if (accept_tag(p, "else")) {
        expect(p, "%}");
        *tail = parse_statements(p);
    }
    expect_end(p, "endif");
    return first;
}

/* What can be assigned to: a name, a namespace's attribute, or a tuple of them. */
static hr_node *parse_target(parser *p) {
    if (accept(p, "(")) {
        hr_vm_enter(p->vm);
        hr_node *tuple = parse_tuple(p, parse_target, ")");
        hr_vm_leave(p->vm);
        return tuple;
    }
    hr_node *name = make_named(p, HR_NODE_NAME, NULL);
    return accept(p, ".") ? make_named(p, HR_NODE_ATTRIBUTE, name) : name;
}

static hr_node *parse_for(parser *p) {
    hr_node *node = make(p, HR_NODE_FOR, parse_tuple(p, parse_target, "in"), NULL);
    node->a->next = parse_or(p);
    if (accept(p, "if")) node->a->next->next = parse_expression(p);
    node->b = parse_scope(p, true);
    if (accept_tag(p, "else")) node->c = parse_scope(p, false);
    expect_end(p, "endfor");
    return node;
}

/* A block whose output becomes a value, through any filters of its opening tag. */
static hr_node *parse_capture(parser *p, bool filtered, const char *end) {
    hr_node *capture = make(p, HR_NODE_CAPTURE, NULL, NULL), *value = capture;
    if (filtered) value = parse_application(p, HR_NODE_FILTER, capture);
    value = parse_filters(p, value);
    capture->a = parse_scope(p, false);
    expect_end(p, end);
    return value;
}

static hr_node *parse_set(parser *p) {
    if (is(p->at->next, "%}") || is(p->at->next, "|")) {
        hr_node *name = make_named(p, HR_NODE_NAME, NULL);
        return make(p, HR_NODE_SET, name, parse_capture(p, false, "endset"));
    }
    hr_node *target = parse_tuple(p, parse_target, "=");
    return make(p, HR_NODE_SET, target, parse_tuple(p, parse_expression, "%}"));
}

static hr_node *parse_parameter(parser *p) {
    hr_node *parameter = make_named(p, HR_NODE_ARGUMENT, NULL);
    if (accept(p, "=")) parameter->a = parse_expression(p);
    return parameter;
}

/* A macro sees its own variables and the template's, so it needs no closure. */
static hr_node *parse_macro(parser *p) {
    if (p->in_scope) hr_vm_fail(p->vm, "a macro inside a loop or a macro is not supported");
    hr_node *node = make_named(p, HR_NODE_MACRO, NULL);
    expect(p, "(");
    node->a = parse_list(p, parse_parameter, ")");
    node->b = parse_scope(p, false);
    expect_end(p, "endmacro");
    return node;
}

static hr_node *parse_jump(parser *p, hr_node_kind kind) {
    if (!p->in_loop) hr_vm_fail(p->vm, "break or continue is outside a loop");
    expect(p, "%}");
    return make(p, kind, NULL, NULL);
}

static hr_node *make_print(parser *p, hr_node *value) {
    return make(p, HR_NODE_PRINT, value, NULL);
}

static hr_node *parse_statement(parser *p) {
    if (p->at->kind == HR_LEX_DATA) return make_print(p, make_literal(p, take(p)->value));
    if (accept(p, "{{")) return make_print(p, parse_tuple(p, parse_expression, "}}"));
    expect(p, "{%");
    if (accept(p, "if")) return parse_if(p);
    if (accept(p, "for")) return parse_for(p);
    if (accept(p, "set")) return parse_set(p);
    if (accept(p, "macro")) return parse_macro(p);
    if (accept(p, "break")) return parse_jump(p, HR_NODE_BREAK);
    if (accept(p, "continue")) return parse_jump(p, HR_NODE_CONTINUE);
    if (accept(p, "filter")) return make_print(p, parse_capture(p, true, "endfilter"));
    if (accept(p, "generation")) return make_print(p, parse_capture(p, false, "endgeneration"));
    const hr_lexeme *tag = take(p);
    hr_vm_fail(p->vm, "the tag '%.*s' is not supported", HR_SHOWN(tag->spelling));
}

static bool ends_statements(const hr_lexeme *at) {
    if (!is(at, "{%")) return at->kind == HR_LEX_END;
    hr_span tag = at->next->spelling;
    return is(at->next, "else") || is(at->next, "elif") ||
           (tag.length > 3 && hr_span_is(hr_span_cut(tag, 0, 3), "end"));
}

static hr_node *parse_statements(parser *p) {
    hr_node *first = NULL;
    for (hr_node **tail = &first; !ends_statements(p->at); tail = &(*tail)->next)
        *tail = nested(p, parse_statement);
    return first;
}

const hr_node *hr_parse(hr_vm *vm, hr_span source) {
    parser p = {vm, .at = hr_lex(vm, source)};
    hr_node *statements = parse_statements(&p);
    if (accept(&p, "{%")) fail_expecting(&p, "a tag that opens a block");
    return statements;
}
