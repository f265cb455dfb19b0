/* Arithmetic, comparisons and subscripts. */
#ifndef HR_JINJA_OPERATORS_H
#define HR_JINJA_OPERATORS_H

#include "text/jinja/value.h"

typedef enum hr_operator {
    HR_ADD,
    HR_SUBTRACT,
    HR_MULTIPLY,
    HR_DIVIDE,
    HR_FLOOR_DIVIDE,
    HR_MODULO,
    HR_SIGN, /* -b and +b, with a as -1 and 1 */
    HR_JOIN, /* ~ */
    HR_EQUAL,
    HR_UNEQUAL,
    HR_LESS,
    HR_AT_MOST,
    HR_GREATER,
    HR_AT_LEAST,
    HR_IN,
} hr_operator;

hr_value hr_operate(hr_vm *vm, hr_operator op, hr_value a, hr_value b);

/* As in Jinja, a.name prefers a method to a key of that name, and a[key] the other way round.
 * What is absent is undefined; looking inside the undefined fails. */
hr_value hr_get_attribute(hr_vm *vm, hr_value object, hr_span name);
hr_value hr_get_item(hr_vm *vm, hr_value object, hr_value key);

/* object[start:stop:step], where none stands for a bound that is left out. */
hr_value hr_get_slice(hr_vm *vm, hr_value object, hr_value start, hr_value stop, hr_value step);

#endif
