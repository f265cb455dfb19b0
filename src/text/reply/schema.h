/* What both the reader of calls and the grammar need to know of tools and JSON schemas. */
#ifndef HR_REPLY_SCHEMA_H
#define HR_REPLY_SCHEMA_H

#include "text/unicode.h"

enum { HR_MAX_SCHEMA_DEPTH = 64 };

enum {
    HR_JSON_NULL = 1,
    HR_JSON_BOOLEAN = 2,
    HR_JSON_INTEGER = 4,
    HR_JSON_FRACTION = 8,
    HR_JSON_STRING = 16,
    HR_JSON_ARRAY = 32,
    HR_JSON_OBJECT = 64,
    HR_JSON_ANY = 127,
};

unsigned hr_value_type(const json_t *value);

/* What the keyword "type" allows, which may be NULL. None, if it names an unknown type. */
unsigned hr_named_types(const json_t *type);

/* The types that a value of this schema may have; more, if the schema is too intricate. */
unsigned hr_schema_types(const json_t *root, const json_t *schema);

/* What a "$ref" such as "#/$defs/a" points at, or NULL. */
json_t *hr_schema_resolve(const json_t *root, const json_t *reference);

/* The schema of an object's member, or NULL. */
const json_t *hr_schema_member(const json_t *root, const json_t *schema, hr_span name);

/* The object with a tool's "name" and "parameters". */
json_t *hr_tool_function(const json_t *tool);
json_t *hr_find_function(const json_t *tools, hr_span name);

#endif
