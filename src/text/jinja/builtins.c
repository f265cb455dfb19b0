/* How arguments reach a callee, and the global functions. */
#include "text/jinja/builtins.h"

#include <time.h>

#include "text/jinja/print.h"

enum { CALL_STEPS = 8, MAX_RANGE = 100000 /* as in Jinja's sandbox */ };

const hr_builtin *hr_find_builtin(const hr_builtin *table, hr_span name) {
    for (; table->name && name.length; table++)
        if (*table->name == *name.bytes && hr_span_is(name, table->name)) return table;
    return NULL;
}

static const hr_value *take(hr_call *call, size_t index) {
    call->taken |= 1U << index;
    return &call->arguments[index].value;
}

const hr_value *hr_call_find(hr_call *call, size_t position, hr_span name) {
    if (position < call->count && !call->arguments[position].name.length)
        return take(call, position);
    for (size_t i = 0; i < call->count; i++)
        if (hr_span_equal(call->arguments[i].name, name)) return take(call, i);
    return NULL;
}

hr_value hr_call_argument(hr_call *call, size_t position, const char *name) {
    const hr_value *value = hr_call_find(call, position, hr_span_of(name));
    return value ? *value : hr_value_of(HR_UNDEFINED);
}

bool hr_call_flag(hr_call *call, size_t position, const char *name) {
    return hr_value_truth(hr_call_argument(call, position, name));
}

void hr_call_finish(const hr_call *call, hr_span callee) {
    for (size_t i = 0; i < call->count; i++)
        if (!(call->taken >> i & 1))
            hr_vm_fail(call->vm, "'%.*s' does not take its argument %zu", HR_SHOWN(callee), i + 1);
}

hr_value hr_call_builtin(const hr_builtin *builtin, hr_call call) {
    hr_vm_spend(call.vm, CALL_STEPS);
    hr_vm_enter(call.vm);
    call.variant = builtin->variant;
    hr_value result = builtin->run(&call);
    hr_call_finish(&call, hr_span_of(builtin->name));
    hr_vm_leave(call.vm);
    return result;
}

hr_value hr_call_named(const hr_builtin *table, hr_span name, hr_call call) {
    const hr_builtin *builtin = hr_find_builtin(table, name);
    if (!builtin)
        hr_vm_fail(call.vm, "the %s '%.*s' is not supported", table == hr_tests ? "test" : "filter",
                   HR_SHOWN(name));
    return hr_call_builtin(builtin, call);
}

/* Small enough that no arithmetic on a range overflows. */
static int64_t range_argument(hr_call *call, size_t position) {
    int64_t value = hr_need_integer(call->vm, hr_call_argument(call, position, "bound"));
    if (value < INT32_MIN || value > INT32_MAX) hr_vm_fail(call->vm, "a range is too large");
    return value;
}

static hr_value make_range(hr_call *call) {
    int64_t start = call->count > 1 ? range_argument(call, 0) : 0;
    int64_t stop = range_argument(call, call->count > 1);
    int64_t step = call->count > 2 ? range_argument(call, 2) : 1;
    if (!step) hr_vm_fail(call->vm, "a range has a step of zero");
    int64_t count = HR_MAX((stop - start + step - (step > 0 ? 1 : -1)) / step, 0);
    if (count > MAX_RANGE) hr_vm_fail(call->vm, "a range has more than %d items", MAX_RANGE);
    return (hr_value){HR_RANGE, .count = (size_t)count, .start = start, .step = step};
}

static hr_value make_mapping(hr_call *call) {
    hr_value result = hr_dict_new(call->vm, (hr_kind)call->variant);
    for (size_t i = 0; i < call->count; i++) {
        hr_span name = call->arguments[i].name;
        hr_value value = *take(call, i);
        if (name.length) {
            hr_dict_put(call->vm, result.dict, hr_name(name), value);
            continue;
        }
        const hr_dict *from = hr_need_dict(call->vm, value);
        for (size_t j = 0; j < from->count; j++)
            hr_dict_put(call->vm, result.dict, from->entries[j].key, from->entries[j].value);
    }
    return result;
}

static hr_value raise_exception(hr_call *call) {
    hr_span message = hr_print(call->vm, hr_call_argument(call, 0, "message")).span;
    hr_set_error(call->vm->err, HR_ERROR_TEMPLATE,
                 "the chat template refuses the conversation: %.*s",
                 (int)HR_MIN(message.length, 400), message.length ? message.bytes : "");
    hr_vm_abort(call->vm);
}

static hr_value strftime_now(hr_call *call) {
    enum { MAX_FORMAT = 128, MAX_RESULT = 512 };
    hr_span given = hr_need_string(call->vm, hr_call_argument(call, 0, "format")).span;
    if (!given.length) return hr_name(given);
    char format[MAX_FORMAT] = "", *result = hr_vm_alloc(call->vm, MAX_RESULT, 1);
    memcpy(format, given.bytes, HR_MIN(given.length, sizeof format - 1));
    time_t now = time(NULL);
    struct tm local;
    if (given.length >= sizeof format || !localtime_r(&now, &local) ||
        !strftime(result, MAX_RESULT, format, &local) || !hr_utf8_check(hr_span_of(result), NULL))
        hr_vm_fail(call->vm, "the date cannot be written in that format");
    return hr_name(hr_span_of(result));
}

const hr_builtin hr_functions[] = {
    {"range", make_range, 0},          {"namespace", make_mapping, HR_NAMESPACE},
    {"dict", make_mapping, HR_DICT},   {"raise_exception", raise_exception, 0},
    {"strftime_now", strftime_now, 0}, {0},
};
