/* The ops for all that follows a reply's reasoning: a text that fits a schema, or calls. */
#ifndef HR_GRAMMAR_FORM_H
#define HR_GRAMMAR_FORM_H

#include "text/grammar/program.h"
#include "text/reply/dialect.h"

/* With both a schema and tools, the model chooses. */
typedef struct hr_form {
    json_t *schema;
    json_t *tools;
    const char *tool; /* the only one of them that may be called, or NULL */
} hr_form;

/* Leaves the program pruned, or failed. */
hr_pc hr_compile_form(hr_program *program, const hr_dialect *dialect, const hr_form *form);

#endif
