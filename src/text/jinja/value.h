/* The values of a template, which behave as Python's do. Only a namespace can change. */
#ifndef HR_JINJA_VALUE_H
#define HR_JINJA_VALUE_H

#include "text/jinja/text.h"

typedef enum hr_kind {
    HR_UNDEFINED,
    HR_NONE,
    HR_BOOLEAN,
    HR_INTEGER,
    HR_FLOAT,
    HR_STRING,
    HR_LIST,
    HR_TUPLE,
    HR_RANGE,
    HR_DICT,
    HR_NAMESPACE,
    HR_LOOP,
    HR_MACRO,
    HR_FUNCTION, /* a global function, or a method that is named but not called */
} hr_kind;

/* Zero is undefined. */
typedef struct hr_value {
    hr_kind kind;
    union {
        hr_text text;
        hr_span name;    /* of what is undefined, for messages */
        int64_t integer; /* or boolean */
        double real;
        struct {
            size_t count; /* of a list, a tuple or a range */
            union {
                struct {
                    const struct hr_value *items;
                    struct hr_list_block *block; /* as in hr_text */
                };
                struct {
                    int64_t start, step;
                };
            };
        };
        struct hr_dict *dict; /* or namespace */
        const struct hr_loop *loop;
        const struct hr_node *macro;
        const struct hr_builtin *function;
    };
} hr_value;

typedef struct hr_entry {
    hr_value key, value;
} hr_entry;

/* Entries keep the order of insertion. Zero is the empty dictionary. */
typedef struct hr_dict {
    hr_entry *entries;
    uint32_t *slots; /* twice `capacity`; each holds an index plus one, or zero */
    size_t count, capacity;
} hr_dict;

typedef struct hr_loop {
    hr_value items;
    size_t index;
} hr_loop;

static inline hr_value hr_value_of(hr_kind kind) { /* undefined, none, or an empty sequence */
    return (hr_value){.kind = kind};
}
static inline hr_value hr_boolean(bool truth) {
    return (hr_value){HR_BOOLEAN, .integer = truth};
}
static inline hr_value hr_integer(int64_t integer) {
    return (hr_value){HR_INTEGER, .integer = integer};
}
static inline hr_value hr_real(double real) {
    return (hr_value){HR_FLOAT, .real = real};
}
static inline hr_value hr_string(hr_text text) {
    return (hr_value){HR_STRING, .text = text};
}
static inline hr_value hr_name(hr_span name) {
    return hr_string(hr_text_untrusted(name));
}

static inline bool hr_is_nothing(hr_value value) {
    return value.kind == HR_UNDEFINED || value.kind == HR_NONE;
}
static inline bool hr_is_whole(hr_value value) {
    return value.kind == HR_BOOLEAN || value.kind == HR_INTEGER;
}
static inline bool hr_is_number(hr_value value) {
    return hr_is_whole(value) || value.kind == HR_FLOAT;
}
static inline bool hr_is_sequence(hr_value value) {
    return value.kind >= HR_LIST && value.kind <= HR_RANGE;
}
static inline double hr_as_real(hr_value number) {
    return number.kind == HR_FLOAT ? number.real : (double)number.integer;
}

/* Fails with "<wanted> is needed, not <what the value is>". */
_Noreturn void hr_value_reject(hr_vm *vm, hr_value value, const char *wanted);
hr_text hr_need_string(hr_vm *vm, hr_value value);
int64_t hr_need_integer(hr_vm *vm, hr_value value);
const hr_dict *hr_need_dict(hr_vm *vm, hr_value value);

bool hr_value_truth(hr_value value);
bool hr_value_equal(hr_vm *vm, hr_value a, hr_value b);
int hr_value_compare(hr_vm *vm, hr_value a, hr_value b);

/* What a loop over the value visits, as a sequence. */
hr_value hr_value_items(hr_vm *vm, hr_value value);
hr_value hr_sequence_at(hr_value sequence, size_t index);

/* Like hr_text_append: it changes *list alone, in amortised constant time. */
void hr_list_push(hr_vm *vm, hr_value *list, hr_value item);
void hr_list_extend(hr_vm *vm, hr_value *list, hr_value sequence);

hr_value hr_dict_new(hr_vm *vm, hr_kind kind);
const hr_value *hr_dict_find(hr_vm *vm, const hr_dict *dict, hr_value key); /* or NULL */
void hr_dict_put(hr_vm *vm, hr_dict *dict, hr_value key, hr_value value);

typedef enum hr_view { HR_KEYS, HR_VALUES, HR_PAIRS } hr_view;
hr_value hr_dict_view(hr_vm *vm, const hr_dict *dict, hr_view view);

/* A list of the items in the order of their keys. The sort is stable. */
hr_value hr_list_sorted(hr_vm *vm, hr_value items, hr_value keys, bool reverse);

#endif
