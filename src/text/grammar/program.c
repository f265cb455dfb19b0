#include "text/grammar/program.h"

#include <stdlib.h>

enum { MAX_TEXT_BYTES = 1 << 20 };

void hr_program_init(hr_program *program) {
    *program = (hr_program){0};
    hr_emit(program, (hr_op){.kind = HR_OP_DEAD});
    hr_emit(program, (hr_op){.kind = HR_OP_RETURN});
    hr_emit(program, (hr_op){.kind = HR_OP_DONE});
}

void hr_program_free(hr_program *program) {
    free(program->ops);
    free(program->text.bytes);
}

hr_pc hr_emit(hr_program *program, hr_op op) {
    if (program->count == HR_MAX_OPS || program->text.length > MAX_TEXT_BYTES)
        return hr_program_fail(program, HR_ERROR_ARGUMENT,
                               "too large to enforce: the grammar may have %d states", HR_MAX_OPS);
    if (hr_program_failed(program) ||
        !hr_grow(&program->ops, &program->capacity, program->count + 1, sizeof op, &program->error))
        return HR_DEAD;
    program->ops[program->count] = op;
    return (hr_pc)program->count++;
}

hr_pc hr_emit_fork(hr_program *program, hr_pc one, hr_pc other) {
    if (one == HR_DEAD || other == HR_DEAD) return one | other;
    return hr_emit(program, (hr_op){.kind = HR_OP_FORK, .next = one, .other = other});
}

hr_pc hr_emit_span(hr_program *program, hr_span text, hr_pc next) {
    if (!text.length || next == HR_DEAD || hr_program_failed(program)) return next;
    hr_op op = {.kind = HR_OP_TEXT, .next = next};
    op.start = (uint32_t)program->text.length;
    op.length = (uint32_t)text.length;
    hr_buffer_add(&program->text, text);
    if (!program->text.failed) return hr_emit(program, op);
    return hr_program_fail(program, HR_ERROR_MEMORY, "out of memory for a grammar");
}

hr_pc hr_emit_text(hr_program *program, const char *text, hr_pc next) {
    return hr_emit_span(program, hr_span_of(text), next);
}

hr_pc hr_emit_optional(hr_program *program, const char *text, hr_pc next) {
    return hr_emit_fork(program, hr_emit_text(program, text, next), next);
}

hr_pc hr_emit_marker(hr_program *program, hr_token marker, hr_pc next) {
    return hr_emit(program, (hr_op){.kind = HR_OP_MARKER, .next = next, .marker = marker});
}

hr_pc hr_emit_space(hr_program *program, hr_pc next) {
    return hr_emit(program, (hr_op){.kind = HR_OP_SPACE, .next = next});
}

hr_pc hr_emit_label(hr_program *program) {
    return hr_emit(program, (hr_op){.kind = HR_OP_FORK});
}

hr_pc hr_place_label(hr_program *program, hr_pc label, hr_pc place) {
    if (label != HR_DEAD) program->ops[label].other = place;
    return label;
}

/* Marks the ops from which an end can be reached, until no more are found. Ops mostly follow those
 * that they lead to, so it takes about a round for each level of nesting. */
void hr_program_prune(hr_program *program) {
    if (hr_program_failed(program)) return;
    bool *live = hr_alloc(program->count, sizeof *live, &program->error);
    if (!live) return;
    live[HR_RETURN] = live[HR_DONE] = true;
    for (bool more = true; more;) {
        more = false;
        for (size_t pc = 0; pc < program->count; pc++) {
            const hr_op *op = &program->ops[pc];
            bool next = live[op->next], other = live[op->other];
            if (!live[pc] && (op->kind == HR_OP_CALL ? next && other : next || other))
                more = live[pc] = true;
        }
    }
    for (size_t pc = 0; pc < program->count; pc++)
        if (!live[pc]) program->ops[pc].kind = HR_OP_DEAD;
    free(live);
}
