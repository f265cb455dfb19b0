/* Walks the tree. */
#ifndef HR_JINJA_EVAL_H
#define HR_JINJA_EVAL_H

#include "text/jinja/parser.h"

/* Returns the output. What the template sets at its top level goes into `globals`. */
hr_text hr_execute(hr_vm *vm, const hr_node *statements, hr_dict *globals);

#endif
