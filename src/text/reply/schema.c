#include "text/reply/schema.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>

enum { MAX_VISITS = 2048, MAX_STEP_BYTES = 256 };

unsigned hr_value_type(const json_t *value) {
    double number = json_number_value(value);
    if (json_is_number(value)) return floor(number) == number ? HR_JSON_INTEGER : HR_JSON_FRACTION;
    if (json_is_boolean(value)) return HR_JSON_BOOLEAN;
    if (json_is_string(value)) return HR_JSON_STRING;
    if (json_is_array(value)) return HR_JSON_ARRAY;
    return json_is_object(value) ? HR_JSON_OBJECT : HR_JSON_NULL;
}

static unsigned named_type(const json_t *name) {
    static const char *const names[] = {"null",   "boolean", "integer", "number",
                                        "string", "array",   "object"};
    for (unsigned i = 0; i < HR_COUNT(names); i++)
        if (hr_span_is(hr_json_span(name), names[i]))
            return 1U << i | (1U << i == HR_JSON_FRACTION ? HR_JSON_INTEGER : 0);
    return 0;
}

unsigned hr_named_types(const json_t *type) {
    if (!json_is_array(type)) return type ? named_type(type) : HR_JSON_ANY;
    unsigned types = 0;
    for (size_t i = 0; i < json_array_size(type); i++) {
        unsigned one = named_type(json_array_get(type, i));
        if (!one) return 0;
        types |= one;
    }
    return types;
}

static unsigned types_within(const json_t *root, const json_t *schema, int *visits) {
    if (!json_is_object(schema) || ++*visits > MAX_VISITS) return HR_JSON_ANY;
    unsigned types = hr_named_types(json_object_get(schema, "type"));
    types &= types_within(root, hr_schema_resolve(root, json_object_get(schema, "$ref")), visits);
    const json_t *constant = json_object_get(schema, "const");
    if (constant) types &= hr_value_type(constant);

    static const char *const lists[] = {"enum", "allOf", "anyOf", "oneOf"};
    for (size_t k = 0; k < HR_COUNT(lists); k++) {
        const json_t *list = json_object_get(schema, lists[k]);
        unsigned any = 0, all = HR_JSON_ANY;
        for (size_t i = 0; i < json_array_size(list); i++) {
            if (++*visits > MAX_VISITS) return types;
            const json_t *item = json_array_get(list, i);
            unsigned one = k == 0 ? hr_value_type(item) : types_within(root, item, visits);
            any |= one;
            all &= one;
        }
        if (list) types &= k == 1 ? all : any;
    }
    return types;
}

unsigned hr_schema_types(const json_t *root, const json_t *schema) {
    return types_within(root, schema, &(int){0});
}

/* One step of a JSON pointer in a URI's fragment (RFC 6901). */
static bool read_step(const char **path, char *step) {
    const char *at = *path;
    size_t length = 0;
    for (; *at && *at != '/' && length + 1 < MAX_STEP_BYTES; at++) {
        char byte = *at;
        if (byte == '~' && (at[1] == '0' || at[1] == '1')) {
            byte = *++at == '0' ? '~' : '/';
        } else if (byte == '%' && isxdigit((uint8_t)at[1]) && isxdigit((uint8_t)at[2])) {
            byte = (char)strtol((char[]){at[1], at[2], 0}, NULL, 16);
            at += 2;
        }
        step[length++] = byte;
    }
    step[length] = 0;
    *path = at;
    return !*at || *at == '/';
}

json_t *hr_schema_resolve(const json_t *root, const json_t *reference) {
    const char *path = json_string_value(reference);
    if (!path || *path++ != '#') return NULL;
    json_t *found = (json_t *)root;
    while (found && *path) {
        char step[MAX_STEP_BYTES], *end;
        if (*path++ != '/' || !read_step(&path, step)) return NULL;
        size_t index = strtoul(step, &end, 10);
        found = json_is_array(found) && *step && !*end ? json_array_get(found, index)
                                                       : json_object_get(found, step);
    }
    return found;
}

static const json_t *member_within(const json_t *root, const json_t *schema, hr_span name,
                                   int *visits) {
    if (!json_is_object(schema) || ++*visits > MAX_VISITS) return NULL;
    const json_t *found =
        json_object_getn(json_object_get(schema, "properties"), name.bytes, name.length);
    const json_t *target = hr_schema_resolve(root, json_object_get(schema, "$ref"));
    if (!found) found = member_within(root, target, name, visits);
    static const char *const lists[] = {"allOf", "anyOf", "oneOf"};
    for (size_t k = 0; k < HR_COUNT(lists); k++) {
        const json_t *list = json_object_get(schema, lists[k]);
        for (size_t i = 0; !found && i < json_array_size(list) && ++*visits < MAX_VISITS; i++)
            found = member_within(root, json_array_get(list, i), name, visits);
    }
    const json_t *others = json_object_get(schema, "additionalProperties");
    return found || !json_is_object(others) ? found : others;
}

const json_t *hr_schema_member(const json_t *root, const json_t *schema, hr_span name) {
    return member_within(root, schema, name, &(int){0});
}

json_t *hr_tool_function(const json_t *tool) {
    json_t *function = json_object_get(tool, "function");
    return function ? function : (json_t *)tool;
}

json_t *hr_find_function(const json_t *tools, hr_span name) {
    for (size_t i = 0; i < json_array_size(tools); i++) {
        json_t *function = hr_tool_function(json_array_get(tools, i));
        if (hr_span_equal(hr_json_span(json_object_get(function, "name")), name)) return function;
    }
    return NULL;
}
