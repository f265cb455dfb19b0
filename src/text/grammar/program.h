/* A grammar as a program: a network of ops, some of which consume input and some of which branch.
 * It is built from the end backwards, so each function takes the op that follows and returns the
 * op that begins. After hr_program_prune, every path that can be entered can be finished. */
#ifndef HR_GRAMMAR_PROGRAM_H
#define HR_GRAMMAR_PROGRAM_H

#include "text/grammar/number.h"
#include "text/reply/buffer.h"
#include "text/vocab.h"

enum { HR_MAX_OPS = 1 << 16 };

#define HR_UNLIMITED UINT32_MAX

typedef uint32_t hr_pc;
enum { HR_DEAD, HR_RETURN, HR_DONE }; /* every program's first ops */

typedef enum hr_op_kind {
    HR_OP_DEAD,
    HR_OP_RETURN,
    HR_OP_DONE,   /* only a stop token may follow */
    HR_OP_FORK,   /* to `next` and to `other` */
    HR_OP_CALL,   /* runs `other` with a count of zero */
    HR_OP_COUNT,  /* adds one to the count */
    HR_OP_WITHIN, /* lets a count from `least` to `most` pass */
    HR_OP_TEXT,
    HR_OP_MARKER,
    HR_OP_SPACE, /* nothing, a space, or a line break and indentation */
    HR_OP_NUMBER,
    /* From `least` to `most` characters: */
    HR_OP_ESCAPED, /* as JSON has them between quotes */
    HR_OP_RAW,     /* any */
    HR_OP_TAGGED,  /* any that do not spell </parameter> */
    HR_OP_WORD,    /* letters, digits and underscores */
} hr_op_kind;

typedef struct hr_op {
    hr_op_kind kind;
    hr_pc next, other;
    union {
        struct {
            uint32_t least, most;
        };
        struct {
            uint32_t start, length; /* in the program's text */
        };
        hr_token marker;
        hr_range range;
    };
} hr_op;

/* The first failure stays in `error`, and from then on every new op is HR_DEAD. */
typedef struct hr_program {
    hr_op *ops;
    size_t count, capacity;
    hr_buffer text;
    hr_error error;
} hr_program;

#define hr_program_failed(program) ((program)->error.status != HR_OK)
#define hr_program_fail(program, ...)                                                              \
    (hr_set_error(hr_program_failed(program) ? NULL : &(program)->error, __VA_ARGS__), HR_DEAD)

void hr_program_init(hr_program *program);
void hr_program_free(hr_program *program);
void hr_program_prune(hr_program *program);

hr_pc hr_emit(hr_program *program, hr_op op);
hr_pc hr_emit_fork(hr_program *program, hr_pc one, hr_pc other);
hr_pc hr_emit_span(hr_program *program, hr_span text, hr_pc next);
hr_pc hr_emit_text(hr_program *program, const char *text, hr_pc next);
hr_pc hr_emit_optional(hr_program *program, const char *text, hr_pc next);
hr_pc hr_emit_marker(hr_program *program, hr_token marker, hr_pc next);
hr_pc hr_emit_space(hr_program *program, hr_pc next);

/* For a loop: a label can be jumped to before the place that it stands for exists. */
hr_pc hr_emit_label(hr_program *program);
hr_pc hr_place_label(hr_program *program, hr_pc label, hr_pc place);

#endif
