/* Python's methods of strings and mappings. As in Jinja's sandbox, none changes its object. */
#include "text/jinja/builtins.h"
#include "text/jinja/print.h"

static int64_t limit_argument(hr_call *call, size_t position, const char *name) {
    hr_value limit = hr_call_argument(call, position, name);
    return hr_is_nothing(limit) ? -1 : hr_need_integer(call->vm, limit);
}

static hr_text string_argument(hr_call *call, size_t position, const char *name) {
    return hr_need_string(call->vm, hr_call_argument(call, position, name));
}

hr_value hr_method_strip(hr_call *call) {
    bool spaces = hr_is_nothing(hr_call_argument(call, 0, "chars"));
    hr_text set = spaces ? (hr_text){0} : string_argument(call, 0, "chars");
    hr_text text = hr_print(call->vm, call->self);
    return hr_string(hr_text_strip(call->vm, text, spaces ? NULL : &set, (unsigned)call->variant));
}

hr_value hr_method_replace(hr_call *call) {
    hr_text text = hr_print(call->vm, call->self), old = string_argument(call, 0, "old");
    hr_text replacement = hr_print(call->vm, hr_call_argument(call, 1, "new"));
    int64_t limit = limit_argument(call, 2, "count");
    return hr_string(hr_text_replace(call->vm, text, old, replacement, limit));
}

hr_value hr_method_recase(hr_call *call) {
    hr_text text = hr_print(call->vm, call->self);
    return hr_string(hr_text_recase(call->vm, text, (hr_case)call->variant));
}

/* The argument is one string or a tuple of them. */
static hr_value has_affix(hr_call *call) {
    hr_value given = hr_call_argument(call, 0, "affix");
    hr_text text = call->self.text;
    for (size_t i = 0; i < (given.kind == HR_TUPLE ? given.count : 1); i++) {
        hr_value affix = given.kind == HR_TUPLE ? given.items[i] : given;
        size_t length = HR_MIN(hr_need_string(call->vm, affix).span.length, text.span.length);
        size_t start = call->variant == HR_LEFT ? 0 : text.span.length - length;
        if (hr_value_equal(call->vm, affix, hr_string(hr_text_cut(text, start, start + length))))
            return hr_boolean(true);
    }
    return hr_boolean(false);
}

static size_t first_space(hr_vm *vm, hr_span text) {
    size_t at = 0;
    for (size_t next = 0; at < text.length && !hr_text_is_space(hr_utf8_next(text, &next));)
        at = next;
    hr_vm_spend(vm, at);
    return at;
}

static hr_value split_at_spaces(hr_vm *vm, hr_text text, int64_t limit) {
    hr_value words = hr_value_of(HR_LIST);
    while ((text = hr_text_strip(vm, text, NULL, HR_LEFT)).span.length) {
        size_t end = (int64_t)words.count == limit ? text.span.length : first_space(vm, text.span);
        hr_list_push(vm, &words, hr_string(hr_text_cut(text, 0, end)));
        text = hr_text_cut(text, end, text.span.length);
    }
    return words;
}

static hr_value split(hr_call *call) {
    hr_vm *vm = call->vm;
    hr_text text = call->self.text;
    int64_t limit = limit_argument(call, 1, "maxsplit");
    if (hr_is_nothing(hr_call_argument(call, 0, "sep"))) return split_at_spaces(vm, text, limit);
    hr_text separator = string_argument(call, 0, "sep");
    if (!separator.span.length) hr_vm_fail(vm, "split is given an empty separator");
    hr_value parts = hr_value_of(HR_LIST);
    size_t done = 0;
    while ((int64_t)parts.count != limit) {
        size_t found = hr_text_find(vm, text, done, separator);
        if (found == HR_NOT_FOUND) break;
        hr_list_push(vm, &parts, hr_string(hr_text_cut(text, done, found)));
        done = found + separator.span.length;
    }
    hr_list_push(vm, &parts, hr_string(hr_text_cut(text, done, text.span.length)));
    return parts;
}

static hr_value find(hr_call *call) {
    hr_text text = call->self.text;
    size_t found = hr_text_find(call->vm, text, 0, string_argument(call, 0, "sub"));
    if (found == HR_NOT_FOUND) return hr_integer(-1);
    return hr_integer((int64_t)hr_text_characters(call->vm, hr_text_cut(text, 0, found)));
}

hr_value hr_join(hr_vm *vm, hr_value items, hr_text separator) {
    hr_vm_spend(vm, items.count);
    hr_text result = {0};
    for (size_t i = 0; i < items.count; i++) {
        if (i) hr_text_append(vm, &result, separator);
        hr_text_append(vm, &result, hr_print(vm, hr_sequence_at(items, i)));
    }
    return hr_string(result);
}

static hr_value join(hr_call *call) {
    hr_value items = hr_value_items(call->vm, hr_call_argument(call, 0, "iterable"));
    return hr_join(call->vm, items, call->self.text);
}

static hr_value format(hr_call *call) {
    hr_vm *vm = call->vm;
    hr_text text = call->self.text, result = {0};
    size_t done = 0, used = 0;
    hr_vm_scan(vm, text.span.length);
    for (size_t at = 0; at < text.span.length; at++) {
        const char *field = text.span.bytes + at;
        if (*field != '{' && *field != '}') continue;
        if (*field == '}' || at + 1 == text.span.length || field[1] != '}' || used == call->count)
            hr_vm_fail(vm, "format supports only {}, with one argument for each");
        hr_text_append(vm, &result, hr_text_cut(text, done, at++));
        hr_text_append(vm, &result, hr_print(vm, hr_call_argument(call, used++, "value")));
        done = at + 1;
    }
    hr_text_append(vm, &result, hr_text_cut(text, done, text.span.length));
    return hr_string(result);
}

static hr_value get(hr_call *call) {
    const hr_value *fallback = hr_call_find(call, 1, hr_span_of("default"));
    const hr_value *found =
        hr_dict_find(call->vm, call->self.dict, hr_call_argument(call, 0, "key"));
    if (found) return *found;
    return fallback ? *fallback : hr_value_of(HR_NONE);
}

static hr_value view(hr_call *call) {
    return hr_dict_view(call->vm, call->self.dict, (hr_view)call->variant);
}

static const hr_builtin string_methods[] = {
    {"strip", hr_method_strip, HR_LEFT | HR_RIGHT},
    {"lstrip", hr_method_strip, HR_LEFT},
    {"rstrip", hr_method_strip, HR_RIGHT},
    {"startswith", has_affix, HR_LEFT},
    {"endswith", has_affix, HR_RIGHT},
    {"split", split, 0},
    {"replace", hr_method_replace, 0},
    {"find", find, 0},
    {"join", join, 0},
    {"format", format, 0},
    {"lower", hr_method_recase, HR_LOWER},
    {"upper", hr_method_recase, HR_UPPER},
    {"capitalize", hr_method_recase, HR_CAPITALIZE},
    {"title", hr_method_recase, HR_TITLE},
    {0},
};

static const hr_builtin dict_methods[] = {
    {"get", get, 0},
    {"items", view, HR_PAIRS},
    {"keys", view, HR_KEYS},
    {"values", view, HR_VALUES},
    {0},
};

const hr_builtin *hr_find_method(hr_kind kind, hr_span name) {
    if (kind == HR_STRING) return hr_find_builtin(string_methods, name);
    return kind == HR_DICT ? hr_find_builtin(dict_methods, name) : NULL;
}
