/* Each schema of a member or an item becomes a routine, once, which is what lets a schema refer to
 * itself. Within a routine, "$ref", "allOf" and "anyOf" are unfolded until plain keywords remain.
 */
#include "text/grammar/compile.h"

#include <math.h>
#include <stdlib.h>
#include <strings.h>

#include "text/grammar/keywords.h"
#include "text/internal.h"

enum { MAX_WORK = 1 << 18 };

typedef struct compiler {
    const hr_speller *speller;
    hr_program *program;
    json_t *root;
    json_t *routines; /* where each begins, by its schema's address */
    bool strict;
    int depth;
    size_t work;
} compiler;

/* What a value must satisfy. */
typedef struct demand {
    json_t *keywords;
    unsigned types;
    hr_place place;
} demand;

#define refuse(c, ...) hr_program_fail((c)->program, HR_ERROR_ARGUMENT, __VA_ARGS__)

static hr_pc call_value(compiler *c, json_t *schema, hr_place place, hr_pc next);

static json_t *get(demand d, const char *keyword) {
    return json_object_get(d.keywords, keyword);
}

static double get_number(demand d, const char *keyword, double otherwise) {
    return get(d, keyword) ? json_number_value(get(d, keyword)) : otherwise;
}

static uint32_t get_count(demand d, const char *keyword, uint32_t otherwise) {
    return (uint32_t)fmin(get_number(d, keyword, otherwise), HR_UNLIMITED);
}

/* ---- Numbers, strings and fixed values ----------------------------------------------------- */

static hr_range get_range(demand d) {
    hr_range range = {get_number(d, "minimum", -INFINITY), get_number(d, "maximum", INFINITY),
                      !(d.types & HR_JSON_FRACTION)};
    const json_t *above = get(d, "exclusiveMinimum"), *below = get(d, "exclusiveMaximum");
    if (above) range.least = fmax(range.least, nextafter(json_number_value(above), INFINITY));
    if (below) range.most = fmin(range.most, nextafter(json_number_value(below), -INFINITY));
    return range;
}

static hr_pc number(compiler *c, demand d) {
    hr_op op = {.kind = HR_OP_NUMBER, .next = HR_RETURN, .range = get_range(d)};
    return hr_range_is_empty(&op.range) ? HR_DEAD : hr_emit(c->program, op);
}

static hr_pc string(compiler *c, demand d) {
    uint32_t least = get_count(d, "minLength", 0), most = get_count(d, "maxLength", HR_UNLIMITED);
    return least > most ? HR_DEAD : hr_spell_string(c->speller, d.place, least, most, HR_RETURN);
}

static bool fits(compiler *c, demand d, const json_t *value) {
    static const char *const inner[] = {
        "items",    "prefixItems",         "minItems", "maxItems", "properties",
        "required", "additionalProperties"};
    unsigned type = hr_value_type(value);
    if (!(type & d.types) || (get(d, "const") && !json_equal(get(d, "const"), value))) return false;
    if (json_is_number(value)) {
        hr_range range = get_range(d);
        return json_number_value(value) >= range.least && json_number_value(value) <= range.most;
    }
    for (size_t i = 0; c->strict && type >= HR_JSON_ARRAY && i < HR_COUNT(inner); i++)
        if (get(d, inner[i]))
            return refuse(c, "\"%s\" cannot be enforced beside \"enum\" or \"const\"", inner[i]);
    hr_span text = hr_json_span(value);
    size_t length = 0;
    for (size_t i = 0; i < text.length; i++)
        length += (text.bytes[i] & 0xC0) != 0x80;
    return type != HR_JSON_STRING || (length >= get_count(d, "minLength", 0) &&
                                      length <= get_count(d, "maxLength", HR_UNLIMITED));
}

static hr_pc fixed(compiler *c, demand d, json_t *value, hr_pc others) {
    c->work += 1 + json_string_length(value) / 64;
    if (!fits(c, d, value)) return others;
    return hr_emit_fork(c->program, hr_spell_value(c->speller, d.place, value, HR_RETURN), others);
}

/* ---- Arrays -------------------------------------------------------------------------------- */

static hr_pc within(compiler *c, uint32_t least, uint32_t most, hr_pc next) {
    return hr_emit(c->program,
                   (hr_op){.kind = HR_OP_WITHIN, .next = next, .least = least, .most = most});
}

/* The first item of the loop is entered without a test of the count, so that pruning sees an array
 * that needs an impossible item. */
static hr_pc array(compiler *c, demand d) {
    const hr_speller *speller = c->speller;
    hr_program *program = c->program;
    uint32_t least = get_count(d, "minItems", 0), most = get_count(d, "maxItems", HR_UNLIMITED);
    uint32_t fixed_count = (uint32_t)json_array_size(get(d, "prefixItems"));
    if (least > most) return HR_DEAD;
    hr_pc close = hr_spell_closing(speller, "]", HR_RETURN), item = HR_DEAD;
    if (most > fixed_count) {
        item = hr_emit_label(program);
        hr_pc again = within(c, 0, most - fixed_count - 1, hr_spell_opening(speller, ",", item));
        hr_pc enough = within(c, least - HR_MIN(least, fixed_count), HR_UNLIMITED, close);
        hr_op count = {.kind = HR_OP_COUNT, .next = hr_emit_fork(program, enough, again)};
        hr_place_label(program, item,
                       call_value(c, get(d, "items"), HR_NESTED, hr_emit(program, count)));
    }
    for (uint32_t given = HR_MIN(fixed_count, most); given > 0; given--) {
        hr_pc after = hr_emit_fork(program, given >= least ? close : HR_DEAD,
                                   hr_spell_opening(speller, ",", item));
        item = call_value(c, json_array_get(get(d, "prefixItems"), given - 1), HR_NESTED, after);
    }
    hr_pc empty = least ? HR_DEAD : hr_emit_text(program, "]", HR_RETURN);
    return hr_spell_opening(speller, "[", hr_emit_fork(program, empty, item));
}

/* ---- Objects ------------------------------------------------------------------------------- */

typedef struct member {
    const char *name;
    json_t *schema;
    bool required;
} member;

static int compare_names(const void *a, const void *b) {
    return strcasecmp(((const member *)a)->name, ((const member *)b)->name);
}

/* In the order in which the model saw them: Gemma's template sorts. */
static member *list_members(compiler *c, demand d, size_t *count) {
    json_t *properties = get(d, "properties"), *required = get(d, "required"), *value;
    member *members = hr_alloc(json_object_size(properties) + json_array_size(required),
                               sizeof *members, &c->program->error);
    if (!members) return NULL;
    const char *name;
    json_object_foreach(properties, name, value) {
        members[(*count)++] = (member){name, value, false};
    }
    for (size_t i = 0; i < json_array_size(required); i++) {
        name = json_string_value(json_array_get(required, i));
        size_t at = 0;
        while (at < *count && strcmp(members[at].name, name) != 0)
            at++;
        if (at == *count) members[(*count)++] = (member){name, get(d, "additionalProperties"), 0};
        members[at].required = true;
        c->work += 1 + at / 64;
    }
    if (c->speller->quote != HR_NO_TOKEN) qsort(members, *count, sizeof *members, compare_names);
    return members;
}

static hr_pc one_member(compiler *c, const member *m, bool tags, hr_pc next) {
    hr_span name = hr_span_of(m->name);
    if (!tags) return hr_spell_key(c->speller, name, call_value(c, m->schema, HR_NESTED, next));
    next = hr_emit_text(c->program, "\n</parameter>\n", next);
    next = hr_emit_text(c->program, ">\n", call_value(c, m->schema, HR_PARAMETER, next));
    return hr_emit_text(c->program, "<parameter=", hr_spell_name(c->speller, name, next));
}

static hr_pc any_members(compiler *c, demand d, hr_pc close) {
    hr_pc first = hr_emit_label(c->program);
    hr_pc after = hr_emit_fork(c->program, close, hr_spell_opening(c->speller, ",", first));
    hr_pc value = call_value(c, get(d, "additionalProperties"), HR_NESTED, after);
    return hr_place_label(c->program, first, hr_spell_any_key(c->speller, value));
}

static hr_pc object(compiler *c, demand d) {
    hr_program *program = c->program;
    bool tags = d.place == HR_ARGUMENTS && c->speller->xml;
    size_t count = 0;
    member *members = hr_program_failed(program) ? NULL : list_members(c, d, &count);
    hr_pc close = tags ? HR_RETURN : hr_spell_closing(c->speller, "}", HR_RETURN);
    hr_pc choice = HR_DEAD; /* among the members that may come next */
    bool open =
        !count && (d.place != HR_ARGUMENTS || json_is_object(get(d, "additionalProperties")));
    if (open && !tags) choice = any_members(c, d, close);
    while (count-- > 0) {
        hr_pc more = tags ? choice : hr_spell_opening(c->speller, ",", choice);
        hr_pc pc = one_member(c, &members[count], tags, hr_emit_fork(program, close, more));
        if (members[count].required) close = choice = HR_DEAD;
        choice = hr_emit_fork(program, pc, choice);
    }
    free(members);
    if (tags) return hr_emit_fork(program, close, choice);
    hr_pc empty = close == HR_DEAD ? HR_DEAD : hr_emit_text(program, "}", HR_RETURN);
    return hr_spell_opening(c->speller, "{", hr_emit_fork(program, empty, choice));
}

/* ---- Schemas ------------------------------------------------------------------------------- */

static hr_pc plain(compiler *c, demand d) {
    hr_pc pc = HR_DEAD;
    json_t *values = get(d, "enum");
    if (d.place == HR_ARGUMENTS && (values || get(d, "const")))
        return refuse(c, "\"enum\" and \"const\" cannot be enforced on the arguments as a whole");
    for (size_t i = json_array_size(values); i-- > 0;)
        pc = fixed(c, d, json_array_get(values, i), pc);
    if (values) return pc;
    if (get(d, "const")) return fixed(c, d, get(d, "const"), pc);

    /* Without "type" these would allow any other type too, which their authors never mean. */
    if (d.types == HR_JSON_ANY && get(d, "properties")) d.types = HR_JSON_OBJECT;
    if (d.types == HR_JSON_ANY && get(d, "items")) d.types = HR_JSON_ARRAY;
    pc = fixed(c, d, json_null(), fixed(c, d, json_true(), fixed(c, d, json_false(), pc)));
    if (d.types & HR_JSON_INTEGER) pc = hr_emit_fork(c->program, number(c, d), pc);
    if (d.types & HR_JSON_STRING) pc = hr_emit_fork(c->program, string(c, d), pc);
    if (d.types & HR_JSON_ARRAY) pc = hr_emit_fork(c->program, array(c, d), pc);
    if (d.types & HR_JSON_OBJECT) pc = hr_emit_fork(c->program, object(c, d), pc);
    return pc;
}

static hr_pc also(compiler *c, demand d, json_t *schema);

/* Takes a keyword out of the demand; the root keeps its value alive. */
static json_t *take(demand d, const char *keyword) {
    json_t *value = get(d, keyword);
    json_object_del(d.keywords, keyword);
    return value;
}

/* The first of the list now. The rest stay in the demand, for the next round. */
static hr_pc all_of(compiler *c, demand d) {
    json_t *list = hr_json_copy(get(d, "allOf")), *first = json_array_get(list, 0);
    c->work += json_array_size(list);
    json_array_remove(list, 0);
    if (!hr_json_put(d.keywords, "allOf", list, &c->program->error)) return HR_DEAD;
    if (!json_array_size(list)) json_object_del(d.keywords, "allOf");
    return also(c, d, first);
}

static hr_pc unfold(compiler *c, demand d) {
    json_t *reference = take(d, "$ref");
    if (reference) {
        json_t *target = hr_schema_resolve(c->root, reference);
        if (target || !c->strict) return also(c, d, target);
        return refuse(c, "\"$ref\" must point within the schema, and \"%.*s\" does not",
                      HR_SHOWN(hr_json_span(reference)));
    }
    if (get(d, "allOf")) return all_of(c, d);
    json_t *list = take(d, "anyOf");
    if (!list) {
        list = take(d, "oneOf");
        if (!list) return plain(c, d);
        c->work += json_array_size(list) * 16;
        if (c->strict && !hr_keywords_exclusive(c->root, list, d.types))
            return refuse(c, "\"oneOf\" can be enforced only if its alternatives differ in type "
                             "or in a constant; use \"anyOf\"");
    }
    hr_pc pc = HR_DEAD;
    for (size_t i = json_array_size(list); i-- > 0;)
        pc = hr_emit_fork(c->program, also(c, d, json_array_get(list, i)), pc);
    return pc;
}

/* The values that satisfy both the demand and the schema. Ends with HR_RETURN. */
static hr_pc also(compiler *c, demand d, json_t *schema) {
    if (hr_program_failed(c->program) || json_is_false(schema)) return HR_DEAD;
    if (c->depth == HR_MAX_SCHEMA_DEPTH)
        return refuse(c, "schemas may nest %d deep, references included", HR_MAX_SCHEMA_DEPTH);
    if (++c->work > MAX_WORK) return refuse(c, "too many alternatives to enforce");
    unsigned types = hr_named_types(json_object_get(schema, "type"));
    if (c->strict && !types) return refuse(c, "\"type\" names no type of JSON");
    if (c->strict && schema && !json_is_object(schema) && !json_is_true(schema))
        return refuse(c, "a schema must be an object or a boolean");
    if (types) d.types &= types;
    d.keywords = hr_keywords_merge(d.keywords, schema, c->strict, &c->program->error);
    if (!d.keywords) return HR_DEAD;
    c->depth++;
    hr_pc pc = unfold(c, d);
    c->depth--;
    json_decref(d.keywords);
    return pc;
}

static hr_pc routine(compiler *c, json_t *schema, hr_place place) {
    const uintptr_t key[] = {(uintptr_t)schema, place};
    const json_t *known = json_object_getn(c->routines, (const char *)key, sizeof key);
    if (known) return (hr_pc)json_integer_value(known);
    hr_pc label = hr_emit_label(c->program);
    if (json_object_setn_new_nocheck(c->routines, (const char *)key, sizeof key,
                                     json_integer(label)))
        return hr_program_fail(c->program, HR_ERROR_MEMORY, "out of memory for a grammar");
    demand d = {.types = place == HR_ARGUMENTS ? HR_JSON_OBJECT : HR_JSON_ANY, .place = place};
    return hr_place_label(c->program, label, also(c, d, schema));
}

static hr_pc call_value(compiler *c, json_t *schema, hr_place place, hr_pc next) {
    hr_pc body = routine(c, schema, place);
    return hr_emit(c->program, (hr_op){.kind = HR_OP_CALL, .next = next, .other = body});
}

hr_pc hr_compile_schema(const hr_speller *speller, hr_place place, json_t *schema, bool strict,
                        hr_pc next) {
    compiler c = {speller, speller->program, schema, json_object(), .strict = strict};
    hr_pc pc = call_value(&c, schema, place, next);
    json_decref(c.routines);
    return pc;
}
