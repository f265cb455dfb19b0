#include "text/jinja/operators.h"

#include <math.h>

#include "text/jinja/builtins.h"
#include "text/jinja/print.h"

/* ---- Arithmetic ---------------------------------------------------------------------------- */

/* False on overflow. Division rounds down, as in Python. */
static bool integer_arithmetic(hr_operator op, int64_t a, int64_t b, int64_t *result) {
    if (op == HR_ADD) return !__builtin_add_overflow(a, b, result);
    if (op == HR_SUBTRACT) return !__builtin_sub_overflow(a, b, result);
    if (op == HR_MULTIPLY) return !__builtin_mul_overflow(a, b, result);
    if (!b || (a == INT64_MIN && b == -1)) return false;
    bool rounded_up = a % b && (a < 0) != (b < 0);
    *result = op == HR_MODULO ? a % b + (rounded_up ? b : 0) : a / b - rounded_up;
    return true;
}

static double real_arithmetic(hr_operator op, double a, double b) {
    if (op == HR_ADD) return a + b;
    if (op == HR_SUBTRACT) return a - b;
    if (op == HR_MULTIPLY) return a * b;
    if (op == HR_DIVIDE) return a / b;
    double rest = fmod(a, b);
    if (rest != 0 && (rest < 0) != (b < 0)) rest += b;
    return op == HR_MODULO ? copysign(rest, b) : round((a - rest) / b);
}

static hr_value arithmetic(hr_vm *vm, hr_operator op, hr_value a, hr_value b) {
    if (!hr_is_number(a) || !hr_is_number(b))
        hr_value_reject(vm, hr_is_number(a) ? b : a, "a number");
    if (hr_is_whole(a) && hr_is_whole(b) && op != HR_DIVIDE) {
        int64_t result;
        if (integer_arithmetic(op, a.integer, b.integer, &result)) return hr_integer(result);
    } else {
        double result = real_arithmetic(op, hr_as_real(a), hr_as_real(b));
        if (isfinite(result)) return hr_real(result);
    }
    hr_vm_fail(vm, "a number overflows, or is divided by zero");
}

static bool can_join(hr_value value) {
    return value.kind == HR_STRING || value.kind == HR_LIST || value.kind == HR_TUPLE;
}

static hr_value join(hr_vm *vm, hr_value a, hr_value b) {
    if (a.kind == HR_STRING)
        hr_text_append(vm, &a.text, hr_need_string(vm, b));
    else if (a.kind == b.kind)
        hr_list_extend(vm, &a, b);
    else
        hr_value_reject(vm, b, "a sequence of the same kind");
    return a;
}

static hr_value repeat(hr_vm *vm, hr_value value, int64_t times) {
    hr_value result = hr_value_of(value.kind);
    hr_vm_spend(vm, (uint64_t)HR_MAX(times, 0));
    for (int64_t i = 0; i < times; i++)
        result = join(vm, result, value);
    return result;
}

static bool contains(hr_vm *vm, hr_value container, hr_value item) {
    if (container.kind == HR_STRING)
        return hr_text_find(vm, container.text, 0, hr_need_string(vm, item)) != HR_NOT_FOUND;
    if (container.kind == HR_DICT) return hr_dict_find(vm, container.dict, item);
    hr_value items = hr_value_items(vm, container);
    for (size_t i = 0; i < items.count; i++)
        if (hr_value_equal(vm, hr_sequence_at(items, i), item)) return true;
    return false;
}

hr_value hr_operate(hr_vm *vm, hr_operator op, hr_value a, hr_value b) {
    switch (op) {
    case HR_SIGN: return arithmetic(vm, HR_MULTIPLY, a, b);
    case HR_JOIN: return join(vm, hr_string(hr_print(vm, a)), hr_string(hr_print(vm, b)));
    case HR_EQUAL: return hr_boolean(hr_value_equal(vm, a, b));
    case HR_UNEQUAL: return hr_boolean(!hr_value_equal(vm, a, b));
    case HR_LESS: return hr_boolean(hr_value_compare(vm, a, b) < 0);
    case HR_AT_MOST: return hr_boolean(hr_value_compare(vm, a, b) <= 0);
    case HR_GREATER: return hr_boolean(hr_value_compare(vm, a, b) > 0);
    case HR_AT_LEAST: return hr_boolean(hr_value_compare(vm, a, b) >= 0);
    case HR_IN: return hr_boolean(contains(vm, b, a));
    default: break;
    }
    if (op == HR_ADD && can_join(a)) return join(vm, a, b);
    if (op == HR_MULTIPLY && can_join(a)) return repeat(vm, a, hr_need_integer(vm, b));
    if (op == HR_MULTIPLY && can_join(b)) return repeat(vm, b, hr_need_integer(vm, a));
    return arithmetic(vm, op, a, b);
}

/* ---- Subscripts ---------------------------------------------------------------------------- */

static hr_value missing(hr_span name) {
    return (hr_value){HR_UNDEFINED, .name = name};
}

static hr_value loop_attribute(const hr_loop *loop, hr_span name) {
    int64_t index = (int64_t)loop->index, count = (int64_t)loop->items.count;
    if (hr_span_is(name, "index0")) return hr_integer(index);
    if (hr_span_is(name, "first")) return hr_boolean(index == 0);
    if (hr_span_is(name, "last")) return hr_boolean(index == count - 1);
    if (hr_span_is(name, "index")) return hr_integer(index + 1);
    if (hr_span_is(name, "length")) return hr_integer(count);
    if (hr_span_is(name, "revindex")) return hr_integer(count - index);
    if (hr_span_is(name, "revindex0")) return hr_integer(count - index - 1);
    if (hr_span_is(name, "previtem") && index > 0)
        return hr_sequence_at(loop->items, loop->index - 1);
    if (hr_span_is(name, "nextitem") && index < count - 1)
        return hr_sequence_at(loop->items, loop->index + 1);
    return missing(name);
}

hr_value hr_get_attribute(hr_vm *vm, hr_value object, hr_span name) {
    if (object.kind == HR_UNDEFINED) hr_value_reject(vm, object, "a value with attributes");
    if (object.kind == HR_LOOP) return loop_attribute(object.loop, name);
    const hr_builtin *method = hr_find_method(object.kind, name);
    if (method) return (hr_value){HR_FUNCTION, .function = method};
    if (object.kind != HR_DICT && object.kind != HR_NAMESPACE) return missing(name);
    const hr_value *found = hr_dict_find(vm, object.dict, hr_name(name));
    return found ? *found : missing(name);
}

/* Counts in characters. */
static hr_value substring(hr_vm *vm, hr_text text, int64_t start, int64_t stop) {
    return hr_string(hr_text_cut(text, hr_text_offset(vm, text, (size_t)start),
                                 hr_text_offset(vm, text, (size_t)stop)));
}

static int64_t length_of(hr_vm *vm, hr_value object) {
    return (int64_t)(object.kind == HR_STRING ? hr_text_characters(vm, object.text) : object.count);
}

hr_value hr_get_item(hr_vm *vm, hr_value object, hr_value key) {
    if (object.kind == HR_UNDEFINED) hr_value_reject(vm, object, "a value with items");
    const hr_value *found = object.kind == HR_DICT ? hr_dict_find(vm, object.dict, key) : NULL;
    if (found) return *found;
    if (key.kind == HR_STRING) return hr_get_attribute(vm, object, key.text.span);
    if (!hr_is_whole(key) || (object.kind != HR_STRING && !hr_is_sequence(object)))
        return hr_value_of(HR_UNDEFINED);
    int64_t length = length_of(vm, object), index = key.integer + (key.integer < 0 ? length : 0);
    if (index < 0 || index >= length) return hr_value_of(HR_UNDEFINED);
    return object.kind == HR_STRING ? substring(vm, object.text, index, index + 1)
                                    : hr_sequence_at(object, (size_t)index);
}

static int64_t slice_bound(hr_vm *vm, hr_value bound, int64_t length, bool backward, bool is_stop) {
    int64_t lowest = backward ? -1 : 0, highest = length + lowest;
    if (bound.kind == HR_NONE) return is_stop == backward ? lowest : highest;
    int64_t index = hr_need_integer(vm, bound);
    return index < 0 ? HR_MAX(index + length, lowest) : HR_MIN(index, highest);
}

hr_value hr_get_slice(hr_vm *vm, hr_value object, hr_value start, hr_value stop, hr_value step) {
    bool is_string = object.kind == HR_STRING;
    if (!is_string && !hr_is_sequence(object)) hr_value_reject(vm, object, "a string or a list");
    int64_t length = length_of(vm, object);
    int64_t stride = step.kind == HR_NONE ? 1 : hr_need_integer(vm, step);
    if (!stride) hr_vm_fail(vm, "a slice has a step of zero");
    stride = HR_MAX(HR_MIN(stride, length + 1), -length - 1);
    int64_t at = slice_bound(vm, start, length, stride < 0, false);
    int64_t end = slice_bound(vm, stop, length, stride < 0, true);
    if (stride == 1 && is_string) return substring(vm, object.text, at, end);
    if (stride == 1 && object.kind != HR_RANGE && at < end) {
        object.items += at;
        object.count = (size_t)(end - at);
        return object;
    }
    hr_value items = hr_value_items(vm, object);
    hr_value result = hr_value_of(object.kind == HR_RANGE ? HR_LIST : object.kind);
    for (; stride < 0 ? at > end : at < end; at += stride) {
        hr_value item = hr_sequence_at(items, (size_t)at);
        if (is_string)
            hr_text_append(vm, &result.text, item.text);
        else
            hr_list_push(vm, &result, item);
    }
    return result;
}
