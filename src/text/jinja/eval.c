#include "text/jinja/eval.h"

#include "text/jinja/builtins.h"
#include "text/jinja/print.h"

enum { MAX_LOCALS = 4096 };

typedef enum flow { PROCEED, BREAK, CONTINUE } flow;

/* Local variables form a stack: a loop's pass, a macro's call and a captured block each push a
 * scope and drop it at their end. So a variable that is set in a loop lasts for one pass. */
typedef struct scope {
    size_t visible; /* the first local that can be read: a macro sees none of its caller's */
    size_t start;   /* the first local of the innermost scope */
    bool is_local;
} scope;

typedef struct evaluator {
    hr_vm *vm;
    hr_dict *globals;
    hr_argument *locals;
    size_t local_count;
    scope scope;
    hr_text out;
} evaluator;

static hr_value evaluate(evaluator *e, const hr_node *node);
static flow execute(evaluator *e, const hr_node *statements);

/* ---- Variables ----------------------------------------------------------------------------- */

/* Returns the scope to hand to close_scope. */
static scope open_scope(evaluator *e) {
    scope outer = e->scope;
    e->scope = (scope){outer.visible, e->local_count, true};
    return outer;
}

static void close_scope(evaluator *e, scope outer) {
    e->local_count = e->scope.start;
    e->scope = outer;
}

static hr_value *find_local(evaluator *e, size_t lowest, hr_span name) {
    hr_vm_scan(e->vm, (e->local_count - lowest) * (4 + name.length / 4));
    for (size_t i = e->local_count; i > lowest; i--)
        if (hr_span_equal(e->locals[i - 1].name, name)) return &e->locals[i - 1].value;
    return NULL;
}

static hr_value look_up(evaluator *e, hr_span name) {
    const hr_value *value = find_local(e, e->scope.visible, name);
    if (!value) value = hr_dict_find(e->vm, e->globals, hr_name(name));
    if (value) return *value;
    const hr_builtin *function = hr_find_builtin(hr_functions, name);
    return function ? (hr_value){HR_FUNCTION, .function = function}
                    : (hr_value){HR_UNDEFINED, .name = name};
}

static void bind(evaluator *e, hr_span name, hr_value value) {
    hr_value *local = find_local(e, e->scope.start, name);
    if (local)
        *local = value;
    else if (!e->scope.is_local)
        hr_dict_put(e->vm, e->globals, hr_name(name), value);
    else if (e->local_count < MAX_LOCALS)
        e->locals[e->local_count++] = (hr_argument){name, value};
    else
        hr_vm_fail(e->vm, "it has more than %d local variables", MAX_LOCALS);
}

static void assign(evaluator *e, const hr_node *target, hr_value value) {
    if (target->kind == HR_NODE_NAME) {
        bind(e, target->name, value);
    } else if (target->kind == HR_NODE_ATTRIBUTE) {
        hr_value object = evaluate(e, target->a);
        if (object.kind != HR_NAMESPACE) hr_value_reject(e->vm, object, "a namespace");
        hr_dict_put(e->vm, object.dict, hr_name(target->name), value);
    } else {
        hr_value items = hr_value_items(e->vm, value);
        const hr_node *part = target->a;
        size_t i = 0;
        for (; part && i < items.count; part = part->next)
            assign(e, part, hr_sequence_at(items, i++));
        if (part || i < items.count) hr_vm_fail(e->vm, "the names and values differ in number");
    }
}

/* ---- Expressions --------------------------------------------------------------------------- */

static hr_value capture(evaluator *e, const hr_node *statements) {
    hr_text before = e->out;
    e->out = (hr_text){0};
    scope outer = open_scope(e);
    execute(e, statements);
    close_scope(e, outer);
    hr_value captured = hr_string(e->out);
    e->out = before;
    return captured;
}

static hr_value call_macro(evaluator *e, const hr_node *macro, hr_call *call) {
    scope outer = open_scope(e);
    e->scope.visible = e->scope.start;
    size_t position = 0;
    for (const hr_node *parameter = macro->a; parameter; parameter = parameter->next) {
        const hr_value *given = hr_call_find(call, position++, parameter->name);
        hr_value value = given ? *given : (hr_value){HR_UNDEFINED, .name = parameter->name};
        bind(e, parameter->name, !given && parameter->a ? evaluate(e, parameter->a) : value);
    }
    hr_call_finish(call, macro->name);
    hr_value result = capture(e, macro->b);
    close_scope(e, outer);
    return result;
}

static hr_value call_value(evaluator *e, hr_value callee, hr_call *call) {
    if (callee.kind == HR_MACRO) return call_macro(e, callee.macro, call);
    /* A method that was taken from its object has lost it, and only a function needs none. */
    if (callee.kind != HR_FUNCTION ||
        hr_find_builtin(hr_functions, hr_span_of(callee.function->name)) != callee.function)
        hr_value_reject(e->vm, callee, "a macro or a global function");
    return hr_call_builtin(callee.function, *call);
}

/* Calls, filters and tests. Not inlined, to keep the arguments out of every other frame. */
static __attribute__((noinline)) hr_value apply(evaluator *e, const hr_node *node) {
    bool is_method = node->kind == HR_NODE_CALL && node->a->kind == HR_NODE_ATTRIBUTE;
    hr_argument arguments[HR_MAX_ARGUMENTS];
    hr_call call = {e->vm, evaluate(e, is_method ? node->a->a : node->a), .arguments = arguments};
    for (const hr_node *argument = node->b; argument; argument = argument->next) {
        if (call.count == HR_MAX_ARGUMENTS)
            hr_vm_fail(e->vm, "a call has more than %d arguments", HR_MAX_ARGUMENTS);
        arguments[call.count++] = (hr_argument){argument->name, evaluate(e, argument->a)};
    }
    e->vm->line = node->line;
    if (node->kind != HR_NODE_CALL)
        return hr_call_named(node->kind == HR_NODE_TEST ? hr_tests : hr_filters, node->name, call);
    if (!is_method) return call_value(e, call.self, &call);
    const hr_builtin *method = hr_find_method(call.self.kind, node->a->name);
    if (method) return hr_call_builtin(method, call);
    return call_value(e, hr_get_attribute(e->vm, call.self, node->a->name), &call);
}

static hr_value build_sequence(evaluator *e, hr_kind kind, const hr_node *item) {
    hr_value sequence = hr_value_of(kind);
    for (; item; item = item->next)
        hr_list_push(e->vm, &sequence, evaluate(e, item));
    return sequence;
}

static hr_value build_dict(evaluator *e, const hr_node *key) {
    hr_value result = hr_dict_new(e->vm, HR_DICT);
    for (; key; key = key->next->next) {
        hr_value name = evaluate(e, key);
        hr_dict_put(e->vm, result.dict, name, evaluate(e, key->next));
    }
    return result;
}

static hr_value slice(evaluator *e, hr_value object, const hr_node *bound) {
    hr_value start = evaluate(e, bound), stop = evaluate(e, bound->next);
    return hr_get_slice(e->vm, object, start, stop, evaluate(e, bound->next->next));
}

/* The kinds that begin by evaluating node->a. */
static hr_value continue_from(evaluator *e, const hr_node *node, hr_value a) {
    switch (node->kind) {
    case HR_NODE_ATTRIBUTE: return hr_get_attribute(e->vm, a, node->name);
    case HR_NODE_ITEM: return hr_get_item(e->vm, a, evaluate(e, node->b));
    case HR_NODE_SLICE: return slice(e, a, node->b);
    case HR_NODE_NOT: return hr_boolean(!hr_value_truth(a));
    case HR_NODE_AND: return hr_value_truth(a) ? evaluate(e, node->b) : a;
    case HR_NODE_OR: return hr_value_truth(a) ? a : evaluate(e, node->b);
    case HR_NODE_CHOICE: return evaluate(e, hr_value_truth(a) ? node->b : node->c);
    default: return hr_operate(e->vm, node->op, a, evaluate(e, node->b));
    }
}

static hr_value evaluate_node(evaluator *e, const hr_node *node) {
    switch (node->kind) {
    case HR_NODE_LITERAL: return *node->value;
    case HR_NODE_NAME: return look_up(e, node->name);
    case HR_NODE_LIST: return build_sequence(e, HR_LIST, node->a);
    case HR_NODE_TUPLE: return build_sequence(e, HR_TUPLE, node->a);
    case HR_NODE_DICT: return build_dict(e, node->a);
    case HR_NODE_CAPTURE: return capture(e, node->a);
    case HR_NODE_CALL:
    case HR_NODE_FILTER:
    case HR_NODE_TEST: return apply(e, node);
    default: return continue_from(e, node, evaluate(e, node->a));
    }
}

static hr_value evaluate(evaluator *e, const hr_node *node) {
    e->vm->line = node->line;
    hr_vm_enter(e->vm);
    hr_value value = evaluate_node(e, node);
    hr_vm_leave(e->vm);
    return value;
}

/* ---- Statements ---------------------------------------------------------------------------- */

/* Follows a chain of elif without nesting. */
static flow execute_if(evaluator *e, const hr_node *node) {
    while (!hr_value_truth(evaluate(e, node->a))) {
        node = node->c;
        if (!node || node->kind != HR_NODE_IF || node->next) return execute(e, node);
    }
    return execute(e, node->b);
}

static hr_value loop_items(evaluator *e, const hr_node *target) {
    const hr_node *condition = target->next->next;
    hr_value items = hr_value_items(e->vm, evaluate(e, target->next));
    if (!condition) return items;
    hr_value kept = hr_value_of(HR_LIST);
    scope outer = open_scope(e);
    for (size_t i = 0; i < items.count; i++) {
        hr_value item = hr_sequence_at(items, i);
        assign(e, target, item);
        if (hr_value_truth(evaluate(e, condition))) hr_list_push(e->vm, &kept, item);
    }
    close_scope(e, outer);
    return kept;
}

static void execute_for(evaluator *e, const hr_node *node) {
    hr_loop *loop = hr_vm_alloc(e->vm, 1, sizeof *loop);
    loop->items = loop_items(e, node->a);
    flow result = PROCEED;
    for (size_t i = 0; i < loop->items.count && result != BREAK; i++) {
        loop->index = i;
        scope outer = open_scope(e);
        bind(e, hr_span_of("loop"), (hr_value){HR_LOOP, .loop = loop});
        assign(e, node->a, hr_sequence_at(loop->items, i));
        result = execute(e, node->b);
        close_scope(e, outer);
    }
    if (!loop->items.count) hr_text_append(e->vm, &e->out, capture(e, node->c).text);
}

static flow execute_node(evaluator *e, const hr_node *node) {
    switch (node->kind) {
    case HR_NODE_BREAK: return BREAK;
    case HR_NODE_CONTINUE: return CONTINUE;
    case HR_NODE_IF: return execute_if(e, node);
    case HR_NODE_FOR: execute_for(e, node); break;
    case HR_NODE_SET: assign(e, node->a, evaluate(e, node->b)); break;
    case HR_NODE_MACRO: bind(e, node->name, (hr_value){HR_MACRO, .macro = node}); break;
    default: hr_text_append(e->vm, &e->out, hr_print(e->vm, evaluate(e, node->a)));
    }
    return PROCEED;
}

static flow execute(evaluator *e, const hr_node *statements) {
    hr_vm_enter(e->vm);
    flow result = PROCEED;
    for (const hr_node *node = statements; node && result == PROCEED; node = node->next)
        result = execute_node(e, node);
    hr_vm_leave(e->vm);
    return result;
}

hr_text hr_execute(hr_vm *vm, const hr_node *statements, hr_dict *globals) {
    evaluator e = {vm, globals, .locals = hr_vm_alloc(vm, MAX_LOCALS, sizeof(hr_argument))};
    execute(&e, statements);
    return e.out;
}
