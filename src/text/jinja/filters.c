/* What may follow "|". Where Jinja gives a generator, these give a list. */
#include <math.h>

#include "text/jinja/builtins.h"
#include "text/jinja/lexer.h"
#include "text/jinja/operators.h"
#include "text/jinja/print.h"

#define BY_NAME_ONLY SIZE_MAX

enum { REJECT = 1, BY_ATTRIBUTE = 2 };

/* ---- Single values ------------------------------------------------------------------------- */

static hr_value to_string(hr_call *call) {
    return hr_string(hr_print(call->vm, call->self));
}

static hr_value or_default(hr_call *call) {
    const hr_value *fallback = hr_call_find(call, 0, hr_span_of("default_value"));
    bool present = hr_call_flag(call, 1, "boolean") ? hr_value_truth(call->self)
                                                    : call->self.kind != HR_UNDEFINED;
    if (present) return call->self;
    return fallback ? *fallback : hr_value_of(HR_STRING);
}

static hr_value to_number(hr_call *call) {
    const hr_value *fallback = hr_call_find(call, 0, hr_span_of("default"));
    hr_value value = call->self;
    if (value.kind == HR_UNDEFINED) hr_value_reject(call->vm, value, "a number");
    if (value.kind == HR_STRING)
        value = hr_lex_number(call->vm,
                              hr_text_strip(call->vm, value.text, NULL, HR_LEFT | HR_RIGHT).span);
    if (!hr_is_number(value) && fallback) return *fallback;
    if (!hr_is_number(value)) value = hr_integer(0);
    if (call->variant == HR_FLOAT) return hr_real(hr_as_real(value));
    if (hr_is_whole(value)) return hr_integer(value.integer);
    if (fabs(value.real) >= 0x1p63) hr_vm_fail(call->vm, "a number overflows");
    return hr_integer((int64_t)value.real);
}

static hr_value absolute(hr_call *call) {
    bool negative = hr_value_compare(call->vm, call->self, hr_integer(0)) < 0;
    return hr_operate(call->vm, HR_SIGN, hr_integer(negative ? -1 : 1), call->self);
}

/* A width in spaces, or the very string to indent by. */
static hr_text indentation(hr_vm *vm, hr_value width) {
    if (width.kind == HR_STRING) return width.text;
    return hr_operate(vm, HR_MULTIPLY, hr_name(hr_span_of(" ")), width).text;
}

static hr_value indent(hr_call *call) {
    hr_vm *vm = call->vm;
    hr_value width = hr_call_argument(call, 0, "width");
    hr_text margin = indentation(vm, hr_is_nothing(width) ? hr_integer(4) : width);
    hr_text text = hr_need_string(vm, call->self), result = {0};
    if (hr_call_flag(call, 1, "first")) result = margin;
    bool blank = hr_call_flag(call, 2, "blank");
    size_t done = 0, found;
    while ((found = hr_text_find(vm, text, done, hr_text_untrusted(hr_span_of("\n")))) !=
           HR_NOT_FOUND) {
        hr_text_append(vm, &result, hr_text_cut(text, done, found + 1));
        done = found + 1;
        if (blank || (done < text.span.length && text.span.bytes[done] != '\n'))
            hr_text_append(vm, &result, margin);
    }
    hr_text_append(vm, &result, hr_text_cut(text, done, text.span.length));
    return hr_string(result);
}

/* The arguments are in the order that transformers gives them, which is not Jinja's. */
static hr_value to_json(hr_call *call) {
    hr_value width = hr_call_argument(call, 1, "indent");
    hr_value separators = hr_call_argument(call, 2, "separators");
    hr_json_style style = {
        .comma = hr_text_untrusted(hr_span_of(hr_is_nothing(width) ? ", " : ",")),
        .colon = hr_text_untrusted(hr_span_of(": ")),
        .indented = !hr_is_nothing(width),
    };
    style.ensure_ascii = hr_call_flag(call, 0, "ensure_ascii");
    style.sort_keys = hr_call_flag(call, 3, "sort_keys");
    if (style.indented) style.indent = indentation(call->vm, width);
    if (!hr_is_nothing(separators)) {
        style.comma = hr_need_string(call->vm, hr_get_item(call->vm, separators, hr_integer(0)));
        style.colon = hr_need_string(call->vm, hr_get_item(call->vm, separators, hr_integer(1)));
    }
    return hr_string(hr_print_json(call->vm, call->self, &style));
}

/* ---- Collections --------------------------------------------------------------------------- */

static hr_value length(hr_call *call) {
    hr_value self = call->self;
    if (self.kind == HR_STRING) return hr_integer((int64_t)hr_text_characters(call->vm, self.text));
    if (self.kind == HR_DICT) return hr_integer((int64_t)self.dict->count);
    return hr_integer((int64_t)hr_value_items(call->vm, self).count);
}

static hr_value to_list(hr_call *call) {
    if (call->self.kind == HR_LIST) return call->self;
    hr_value list = hr_value_of(HR_LIST);
    hr_list_extend(call->vm, &list, hr_value_items(call->vm, call->self));
    return list;
}

static hr_value pairs(hr_call *call) {
    if (call->self.kind == HR_UNDEFINED) return hr_value_of(HR_LIST);
    return hr_dict_view(call->vm, hr_need_dict(call->vm, call->self), HR_PAIRS);
}

/* A string is indexed as it is, and a mapping as the list of its keys. */
static hr_value indexable(hr_call *call) {
    return call->self.kind == HR_STRING ? call->self : hr_value_items(call->vm, call->self);
}

static hr_value end_item(hr_call *call) {
    return hr_get_item(call->vm, indexable(call), hr_integer(call->variant));
}

static hr_value reverse(hr_call *call) {
    hr_value none = hr_value_of(HR_NONE);
    return hr_get_slice(call->vm, indexable(call), none, none, hr_integer(-1));
}

/* Follows a path such as "function.name" or "0". No path gives the item itself. */
static hr_value follow(hr_vm *vm, hr_value item, hr_value path) {
    if (hr_is_nothing(path)) return item;
    if (path.kind != HR_STRING) return hr_get_item(vm, item, path);
    for (size_t start = 0, end; start < path.text.span.length; start = end + 1) {
        end = hr_text_find(vm, path.text, start, hr_text_untrusted(hr_span_of(".")));
        end = HR_MIN(end, path.text.span.length);
        hr_span part = hr_span_cut(path.text.span, start, end);
        hr_value index = hr_lex_number(vm, part);
        item = hr_get_item(vm, item, index.kind == HR_INTEGER ? index : hr_name(part));
    }
    return item;
}

/* What lies at the end of a path in each item. */
static hr_value keys_of(hr_vm *vm, hr_value items, hr_value path, bool case_sensitive) {
    hr_value keys = hr_value_of(HR_LIST);
    for (size_t i = 0; i < items.count; i++) {
        hr_value key = follow(vm, hr_sequence_at(items, i), path);
        if (key.kind == HR_STRING && !case_sensitive)
            key.text = hr_text_recase(vm, key.text, HR_LOWER);
        hr_list_push(vm, &keys, key);
    }
    return keys;
}

/* The keys that the arguments case_sensitive and attribute ask for, from a position on. */
static hr_value keys_asked(hr_call *call, hr_value items, size_t position) {
    bool case_sensitive = hr_call_flag(call, position, "case_sensitive");
    hr_value path = hr_call_argument(call, position + 1, "attribute");
    return keys_of(call->vm, items, path, case_sensitive);
}

static hr_value join(hr_call *call) {
    hr_vm *vm = call->vm;
    hr_value path = hr_call_argument(call, 1, "attribute");
    hr_value items = keys_of(vm, hr_value_items(vm, call->self), path, true);
    return hr_join(vm, items, hr_print(vm, hr_call_argument(call, 0, "d")));
}

static hr_value sort(hr_call *call) {
    hr_value items = hr_value_items(call->vm, call->self), keys = keys_asked(call, items, 1);
    return hr_list_sorted(call->vm, items, keys, hr_call_flag(call, 0, "reverse"));
}

static hr_value sort_pairs(hr_call *call) {
    hr_vm *vm = call->vm;
    hr_value items = hr_dict_view(vm, hr_need_dict(vm, call->self), HR_PAIRS);
    bool by_value =
        hr_value_equal(vm, hr_call_argument(call, 1, "by"), hr_name(hr_span_of("value")));
    hr_value keys =
        keys_of(vm, items, hr_integer(by_value), hr_call_flag(call, 0, "case_sensitive"));
    return hr_list_sorted(vm, items, keys, hr_call_flag(call, 2, "reverse"));
}

static hr_value extreme(hr_call *call) {
    hr_value items = hr_value_items(call->vm, call->self);
    hr_value sorted = hr_list_sorted(call->vm, items, keys_asked(call, items, 0), call->variant);
    return hr_get_item(call->vm, sorted, hr_integer(0));
}

static hr_value unique(hr_call *call) {
    hr_value items = hr_value_items(call->vm, call->self), keys = keys_asked(call, items, 0);
    hr_dict seen = {0};
    for (size_t i = 0; i < keys.count; i++)
        if (!hr_dict_find(call->vm, &seen, keys.items[i]))
            hr_dict_put(call->vm, &seen, keys.items[i], hr_sequence_at(items, i));
    return hr_dict_view(call->vm, &seen, HR_VALUES);
}

/* Applies the filter or test that the argument at `position` names, with those after it. */
static hr_value forward(hr_call *call, const hr_builtin *table, size_t position, hr_value item) {
    hr_text name = hr_need_string(call->vm, hr_call_argument(call, position, "name"));
    size_t used = HR_MIN(position + 1, call->count);
    hr_call inner = {call->vm, item, call->arguments + used, .count = call->count - used};
    return hr_call_named(table, name.span, inner);
}

/* As in Jinja, map and select take any false value as an empty list. */
static hr_value items_or_nothing(hr_call *call) {
    call->taken = UINT32_MAX; /* the callee checks them */
    return hr_value_truth(call->self) ? hr_value_items(call->vm, call->self) : hr_value_of(HR_LIST);
}

static hr_value map(hr_call *call) {
    hr_value items = items_or_nothing(call), result = hr_value_of(HR_LIST);
    hr_value path = hr_call_argument(call, BY_NAME_ONLY, "attribute");
    hr_value fallback = hr_call_argument(call, BY_NAME_ONLY, "default");
    bool by_filter = call->count && !call->arguments[0].name.length;
    for (size_t i = 0; i < items.count; i++) {
        hr_value item = hr_sequence_at(items, i);
        item = by_filter ? forward(call, hr_filters, 0, item) : follow(call->vm, item, path);
        if (item.kind == HR_UNDEFINED && !hr_is_nothing(fallback)) item = fallback;
        hr_list_push(call->vm, &result, item);
    }
    return result;
}

static hr_value select_items(hr_call *call) {
    hr_value items = items_or_nothing(call), result = hr_value_of(HR_LIST);
    size_t test_at = call->variant & BY_ATTRIBUTE ? 1 : 0;
    hr_value path = test_at ? hr_call_argument(call, 0, "attribute") : hr_value_of(HR_NONE);
    hr_vm_spend(call->vm, items.count);
    for (size_t i = 0; i < items.count; i++) {
        hr_value item = hr_sequence_at(items, i), verdict = follow(call->vm, item, path);
        if (call->count > test_at) verdict = forward(call, hr_tests, test_at, verdict);
        if (hr_value_truth(verdict) != (call->variant & REJECT))
            hr_list_push(call->vm, &result, item);
    }
    return result;
}

const hr_builtin hr_filters[] = {
    {"trim", hr_method_strip, HR_LEFT | HR_RIGHT},
    {"length", length, 0},
    {"count", length, 0},
    {"tojson", to_json, 0},
    {"string", to_string, 0},
    {"safe", to_string, 0},
    {"default", or_default, 0},
    {"d", or_default, 0},
    {"int", to_number, HR_INTEGER},
    {"float", to_number, HR_FLOAT},
    {"abs", absolute, 0},
    {"lower", hr_method_recase, HR_LOWER},
    {"upper", hr_method_recase, HR_UPPER},
    {"capitalize", hr_method_recase, HR_CAPITALIZE},
    {"title", hr_method_recase, HR_TITLE},
    {"replace", hr_method_replace, 0},
    {"indent", indent, 0},
    {"list", to_list, 0},
    {"items", pairs, 0},
    {"first", end_item, 0},
    {"last", end_item, -1},
    {"reverse", reverse, 0},
    {"join", join, 0},
    {"sort", sort, 0},
    {"dictsort", sort_pairs, 0},
    {"min", extreme, false},
    {"max", extreme, true},
    {"unique", unique, 0},
    {"map", map, 0},
    {"select", select_items, 0},
    {"reject", select_items, REJECT},
    {"selectattr", select_items, BY_ATTRIBUTE},
    {"rejectattr", select_items, REJECT | BY_ATTRIBUTE},
    {0},
};
