/* Values as text, byte for byte as Python's str and json.dumps give them. */
#ifndef HR_JINJA_PRINT_H
#define HR_JINJA_PRINT_H

#include "text/jinja/value.h"

typedef struct hr_json_style {
    hr_text comma, colon, indent;
    bool indented, sort_keys, ensure_ascii;
} hr_json_style;

hr_text hr_print(hr_vm *vm, hr_value value);
hr_text hr_print_json(hr_vm *vm, hr_value value, const hr_json_style *style);

#endif
