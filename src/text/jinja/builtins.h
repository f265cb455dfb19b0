/* Filters, tests, methods and global functions: four tables of one kind of row. */
#ifndef HR_JINJA_BUILTINS_H
#define HR_JINJA_BUILTINS_H

#include "text/jinja/value.h"

enum { HR_MAX_ARGUMENTS = 32 };

typedef struct hr_argument {
    hr_span name; /* empty for one that is given by position */
    hr_value value;
} hr_argument;

typedef struct hr_call {
    hr_vm *vm;
    hr_value self; /* what is filtered or tested, or whose method is called */
    const hr_argument *arguments;
    size_t count;
    uint32_t taken; /* a bit for each argument that the callee asked for */
    int variant;    /* from the row, for functions that serve several */
} hr_call;

typedef struct hr_builtin {
    const char *name; /* NULL ends a table */
    hr_value (*run)(hr_call *call);
    int variant;
} hr_builtin;

extern const hr_builtin hr_filters[], hr_tests[], hr_functions[];

/* These two give NULL for an unknown name. */
const hr_builtin *hr_find_builtin(const hr_builtin *table, hr_span name);
const hr_builtin *hr_find_method(hr_kind kind, hr_span name);

/* The argument at a position or else of a name, or NULL. */
const hr_value *hr_call_find(hr_call *call, size_t position, hr_span name);

/* As hr_call_find, but an absent argument is undefined. */
hr_value hr_call_argument(hr_call *call, size_t position, const char *name);
bool hr_call_flag(hr_call *call, size_t position, const char *name);

/* Fails if an argument was never asked for, so that no option is silently ignored. */
void hr_call_finish(const hr_call *call, hr_span callee);

hr_value hr_call_builtin(const hr_builtin *builtin, hr_call call);

/* Calls a filter or a test by name; fails if there is none. */
hr_value hr_call_named(const hr_builtin *table, hr_span name, hr_call call);

/* Methods that are filters too. They take any value as the text that it prints. */
hr_value hr_method_strip(hr_call *call);
hr_value hr_method_replace(hr_call *call);
hr_value hr_method_recase(hr_call *call);

/* The items as text, with a separator between them. */
hr_value hr_join(hr_vm *vm, hr_value items, hr_text separator);

#endif
