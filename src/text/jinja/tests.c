/* What may follow "is". */
#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"

#define KIND(kind) (1 << HR_##kind)
#define CONTAINERS                                                                                 \
    (KIND(UNDEFINED) | KIND(STRING) | KIND(LIST) | KIND(TUPLE) | KIND(RANGE) | KIND(DICT))

static hr_value has_kind(hr_call *call) {
    return hr_boolean(call->variant >> call->self.kind & 1);
}

static hr_value is_constant(hr_call *call) {
    return hr_boolean(call->self.kind == HR_BOOLEAN && call->self.integer == call->variant);
}

/* Identity is well defined only for none, true and false, which is how templates use it. */
static hr_value is_same(hr_call *call) {
    hr_value other = hr_call_argument(call, 0, "other");
    return hr_boolean(call->self.kind == other.kind && hr_value_equal(call->vm, call->self, other));
}

static hr_value leaves_remainder(hr_call *call, hr_value divisor, int remainder) {
    hr_value rest = hr_operate(call->vm, HR_MODULO, call->self, divisor);
    return hr_boolean(hr_as_real(rest) == remainder);
}

static hr_value has_parity(hr_call *call) {
    return leaves_remainder(call, hr_integer(2), call->variant);
}

static hr_value is_divisible(hr_call *call) {
    return leaves_remainder(call, hr_call_argument(call, 0, "num"), 0);
}

static hr_value compares(hr_call *call) {
    hr_value other = hr_call_argument(call, 0, "other");
    return hr_operate(call->vm, (hr_operator)call->variant, call->self, other);
}

const hr_builtin hr_tests[] = {
    {"defined", has_kind, ~KIND(UNDEFINED)},
    {"undefined", has_kind, KIND(UNDEFINED)},
    {"none", has_kind, KIND(NONE)},
    {"string", has_kind, KIND(STRING)},
    {"mapping", has_kind, KIND(DICT)},
    {"iterable", has_kind, CONTAINERS},
    {"sequence", has_kind, CONTAINERS},
    {"boolean", has_kind, KIND(BOOLEAN)},
    {"integer", has_kind, KIND(INTEGER)},
    {"float", has_kind, KIND(FLOAT)},
    {"number", has_kind, KIND(BOOLEAN) | KIND(INTEGER) | KIND(FLOAT)},
    {"true", is_constant, true},
    {"false", is_constant, false},
    {"sameas", is_same, 0},
    {"even", has_parity, 0},
    {"odd", has_parity, 1},
    {"divisibleby", is_divisible, 0},
    {"in", compares, HR_IN},
    {"equalto", compares, HR_EQUAL},
    {"eq", compares, HR_EQUAL},
    {"==", compares, HR_EQUAL},
    {"ne", compares, HR_UNEQUAL},
    {"!=", compares, HR_UNEQUAL},
    {"lt", compares, HR_LESS},
    {"le", compares, HR_AT_MOST},
    {"gt", compares, HR_GREATER},
    {"ge", compares, HR_AT_LEAST},
    {0},
};
