/* The engine's door: JSON comes in, and text goes out. */
#include "text/jinja/jinja.h"

#include "text/jinja/eval.h"

enum { VALUE_WEIGHT = 16 }; /* for the limits, every value counts as so many bytes of input */

typedef struct job {
    hr_span source;
    json_t *own, *request;
    hr_rendering *out;
} job;

/* Some templates build a control token around the role: '<|' + message.role + '|>'. */
static bool is_standard_role(hr_span key, const json_t *json) {
    static const char *const roles[] = {"system", "developer", "user", "assistant", "tool"};
    if (!hr_span_is(key, "role")) return false;
    for (size_t i = 0; i < HR_COUNT(roles); i++)
        if (hr_span_is(hr_json_span(json), roles[i])) return true;
    return false;
}

static hr_value import_string(hr_vm *vm, hr_span span, bool trusted) {
    hr_vm_allow(vm, span.length);
    return hr_string(trusted ? hr_text_trusted(vm, span) : hr_text_untrusted(span));
}

static hr_value import_value(hr_vm *vm, json_t *json, bool trusted);

static void import_members(hr_vm *vm, hr_dict *dict, json_t *object, bool trusted) {
    hr_span key;
    json_t *member;
    json_object_keylen_foreach(object, key.bytes, key.length, member) {
        hr_value value = import_value(vm, member, trusted || is_standard_role(key, member));
        hr_dict_put(vm, dict, import_string(vm, key, trusted), value);
    }
}

static hr_value import_value(hr_vm *vm, json_t *json, bool trusted) {
    hr_vm_allow(vm, VALUE_WEIGHT);
    if (json_is_null(json)) return hr_value_of(HR_NONE);
    if (json_is_boolean(json)) return hr_boolean(json_is_true(json));
    if (json_is_integer(json)) return hr_integer(json_integer_value(json));
    if (json_is_real(json)) return hr_real(json_real_value(json));
    if (json_is_string(json)) return import_string(vm, hr_json_span(json), trusted);
    hr_vm_enter(vm);
    hr_value value = json_is_object(json) ? hr_dict_new(vm, HR_DICT) : hr_value_of(HR_LIST);
    if (json_is_object(json)) import_members(vm, value.dict, json, trusted);
    for (size_t i = 0; i < json_array_size(json); i++)
        hr_list_push(vm, &value, import_value(vm, json_array_get(json, i), trusted));
    hr_vm_leave(vm);
    return value;
}

static void hand_over(hr_vm *vm, hr_text text, hr_rendering *out) {
    size_t length = text.span.length;
    char *bytes = hr_alloc(length + 1, 2, vm->err);
    if (!bytes) hr_vm_abort(vm);
    uint8_t *trusted = (uint8_t *)bytes + length + 1;
    if (length) memcpy(bytes, text.span.bytes, length);
    if (text.trusted) memcpy(trusted, text.trusted, length);
    *out = (hr_rendering){bytes, length, trusted};
}

static void render(hr_vm *vm, void *user) {
    const job *j = user;
    hr_dict globals = {0};
    import_members(vm, &globals, j->own, true);
    import_members(vm, &globals, j->request, false);
    hand_over(vm, hr_execute(vm, hr_parse(vm, j->source), &globals), j->out);
}

bool hr_jinja_render(hr_span source, json_t *own, json_t *request, hr_rendering *out,
                     hr_error *err) {
    *out = (hr_rendering){0};
    return hr_vm_run(render, &(job){source, own, request, out}, err);
}
