/* From a JSON schema to ops. Every text that they accept fits the schema. The reverse holds up to
 * spelling: members come in the schema's order, and only those that it names, if it names any. */
#ifndef HR_GRAMMAR_COMPILE_H
#define HR_GRAMMAR_COMPILE_H

#include "text/grammar/spelling.h"

/* `place` is HR_NESTED for a text and HR_ARGUMENTS for a call. `schema` may be NULL. */
hr_pc hr_compile_schema(const hr_speller *speller, hr_place place, json_t *schema, bool strict,
                        hr_pc next);

#endif
