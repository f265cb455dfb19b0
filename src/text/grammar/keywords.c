#include "text/grammar/keywords.h"

#include "text/internal.h"

enum {
    NUMBER = HR_JSON_INTEGER | HR_JSON_FRACTION,
    SCHEMA = HR_JSON_OBJECT | HR_JSON_BOOLEAN,
    MAX_EXCLUSIVE = 64,
    MAX_TAG_CANDIDATES = 16,
};

/* With the types that the keyword's own value may have; none if it cannot be enforced. Any other
 * keyword only annotates, as "format" and "description" do. "type" is the caller's. */
static const struct keyword {
    const char *name;
    unsigned types;
} keywords[] = {
    {"$ref", HR_JSON_STRING},
    {"allOf", HR_JSON_ARRAY},
    {"anyOf", HR_JSON_ARRAY},
    {"oneOf", HR_JSON_ARRAY},
    {"const", HR_JSON_ANY},
    {"enum", HR_JSON_ARRAY},
    {"minimum", NUMBER},
    {"maximum", NUMBER},
    {"exclusiveMinimum", NUMBER},
    {"exclusiveMaximum", NUMBER},
    {"minLength", HR_JSON_INTEGER},
    {"maxLength", HR_JSON_INTEGER},
    {"items", SCHEMA},
    {"prefixItems", HR_JSON_ARRAY},
    {"minItems", HR_JSON_INTEGER},
    {"maxItems", HR_JSON_INTEGER},
    {"properties", HR_JSON_OBJECT},
    {"required", HR_JSON_ARRAY},
    {"additionalProperties", SCHEMA},
    {"$dynamicRef", 0},
    {"$recursiveRef", 0},
    {"contains", 0},
    {"dependencies", 0},
    {"dependentRequired", 0},
    {"dependentSchemas", 0},
    {"if", 0},
    {"maxProperties", 0},
    {"minProperties", 0},
    {"multipleOf", 0},
    {"not", 0},
    {"pattern", 0},
    {"patternProperties", 0},
    {"propertyNames", 0},
    {"unevaluatedItems", 0},
    {"unevaluatedProperties", 0},
    {"uniqueItems", 0},
};

/* Generators of schemas write these, and they rule nothing out. */
static bool is_idle(const char *name, const json_t *value) {
    if (!strcmp(name, "uniqueItems")) return json_is_false(value);
    return !strcmp(name, "propertyNames") && json_object_size(value) == 1 &&
           hr_named_types(json_object_get(value, "type")) == HR_JSON_STRING;
}

static bool check(const struct keyword *keyword, const json_t *value, hr_error *err) {
    const char *name = keyword->name;
    if (!keyword->types)
        return hr_fail(err, HR_ERROR_ARGUMENT, "the keyword \"%s\" cannot be enforced", name);
    bool sound = keyword->types & hr_value_type(value);
    if (keyword->types == HR_JSON_INTEGER) sound &= json_number_value(value) >= 0;
    if (HR_MAX(json_array_size(value), json_object_size(value)) > HR_MAX_SCHEMA_LIST &&
        keyword->types != SCHEMA)
        return hr_fail(err, HR_ERROR_ARGUMENT, "\"%s\" may have at most %d entries", name,
                       HR_MAX_SCHEMA_LIST);
    for (size_t i = 0; !strcmp(name, "required") && i < json_array_size(value); i++)
        sound &= json_is_string(json_array_get(value, i));
    return sound || hr_fail(err, HR_ERROR_ARGUMENT, "\"%s\" has the wrong kind of value", name);
}

/* One keyword speaks of what another leaves over, and means something else beside a stranger. */
static bool would_shift(const json_t *a, const json_t *b, const char *rest, const char *named) {
    const json_t *others = json_object_get(a, rest), *theirs = json_object_get(b, named);
    return others && !json_is_true(others) && theirs && theirs != json_object_get(a, named);
}

static const char *shifted_keyword(const json_t *a, const json_t *b) {
    static const char *const pairs[][2] = {{"additionalProperties", "properties"},
                                           {"items", "prefixItems"}};
    for (size_t i = 0; i < HR_COUNT(pairs); i++)
        if (would_shift(a, b, pairs[i][0], pairs[i][1]) ||
            would_shift(b, a, pairs[i][0], pairs[i][1]))
            return pairs[i][0];
    return NULL;
}

static bool refuse_pair(const char *name, hr_error *err) {
    return hr_fail(err, HR_ERROR_ARGUMENT,
                   "\"%s\" cannot be enforced in two schemas that apply to the same value", name);
}

/* Lists of names join. Of other values that differ, a lenient merge keeps the later. */
static bool combine(json_t *merged, const char *name, json_t *value, bool strict, hr_error *err) {
    json_t *old = json_object_get(merged, name);
    bool lists = !strcmp(name, "required");
    if (!old || (!lists && strcmp(name, "properties") != 0)) {
        bool same = !old || old == value || json_equal(old, value);
        if (strict && !same) return refuse_pair(name, err);
        return hr_json_put(merged, name, json_incref(value), err);
    }
    json_t *both = hr_json_copy(old);
    if (both && (lists ? json_array_extend(both, value) : json_object_update(both, value))) {
        json_decref(both);
        both = NULL;
    }
    bool apart = json_object_size(both) == json_object_size(old) + json_object_size(value);
    return hr_json_put(merged, name, both, err) && (apart || !strict || refuse_pair(name, err));
}

json_t *hr_keywords_merge(json_t *base, json_t *schema, bool strict, hr_error *err) {
    json_t *merged = base ? hr_json_copy(base) : json_object();
    const char *shifted = strict ? shifted_keyword(base, schema) : NULL;
    bool ok = merged ? !shifted || refuse_pair(shifted, err)
                     : hr_fail(err, HR_ERROR_MEMORY, "out of memory for a schema");
    for (size_t i = 0; ok && i < HR_COUNT(keywords); i++) {
        json_t *value = json_object_get(schema, keywords[i].name);
        if (!value || is_idle(keywords[i].name, value)) continue;
        if (check(&keywords[i], value, strict ? err : NULL))
            ok = combine(merged, keywords[i].name, value, strict, err);
        else
            ok = !strict;
    }
    if (ok) return merged;
    json_decref(merged);
    return NULL;
}

/* ---- Alternatives that exclude each other -------------------------------------------------- */

static const json_t *only_value(const json_t *schema) {
    const json_t *values = json_object_get(schema, "enum");
    return json_array_size(values) == 1 ? json_array_get(values, 0)
                                        : json_object_get(schema, "const");
}

static bool values_differ(const json_t *a, const json_t *b) {
    a = only_value(a), b = only_value(b);
    if (json_is_number(a) && json_is_number(b)) return json_number_value(a) != json_number_value(b);
    return a && b && hr_value_type(a) < HR_JSON_ARRAY && !json_equal(a, b);
}

/* Some member that `a` requires has one value there, and another in `b`. */
static bool tags_differ(const json_t *a, const json_t *b) {
    const json_t *required = json_object_get(a, "required");
    for (size_t i = 0; i < HR_MIN(json_array_size(required), MAX_TAG_CANDIDATES); i++) {
        const char *name = json_string_value(json_array_get(required, i));
        if (values_differ(json_object_get(json_object_get(a, "properties"), name),
                          json_object_get(json_object_get(b, "properties"), name)))
            return true;
    }
    return false;
}

bool hr_keywords_exclusive(const json_t *root, const json_t *alternatives, unsigned types) {
    const json_t *schemas[MAX_EXCLUSIVE];
    unsigned allowed[MAX_EXCLUSIVE];
    if (json_array_size(alternatives) > MAX_EXCLUSIVE) return false;
    for (size_t i = 0; i < json_array_size(alternatives); i++) {
        const json_t *schema = json_array_get(alternatives, i);
        const json_t *target = hr_schema_resolve(root, json_object_get(schema, "$ref"));
        allowed[i] = types & hr_schema_types(root, schema);
        schemas[i] = target ? target : schema;
        for (size_t j = 0; j < i; j++) {
            unsigned shared = allowed[i] & allowed[j];
            if (shared && !values_differ(schemas[i], schemas[j]) &&
                !(shared == HR_JSON_OBJECT &&
                  (tags_differ(schemas[i], schemas[j]) || tags_differ(schemas[j], schemas[i]))))
                return false;
        }
    }
    return true;
}
