/* The keywords of JSON Schema (2020-12): which are enforced, and how two schemas combine.
 * Each function fails with the name of the keyword that stands in its way. */
#ifndef HR_GRAMMAR_KEYWORDS_H
#define HR_GRAMMAR_KEYWORDS_H

#include "text/reply/schema.h"

enum { HR_MAX_SCHEMA_LIST = 1000 }; /* properties, values or alternatives in one keyword */

/* Returns a new object with the keywords that constrain a value, from `base`, which is an earlier
 * result or NULL, and from `schema`. Unless `strict`, what cannot be enforced is left out. */
json_t *hr_keywords_merge(json_t *base, json_t *schema, bool strict, hr_error *err);

/* Whether no value can fit two of these alternatives, so that "oneOf" means what "anyOf" does. */
bool hr_keywords_exclusive(const json_t *root, const json_t *alternatives, unsigned types);

#endif
