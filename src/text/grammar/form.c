#include "text/grammar/form.h"

#include "text/grammar/compile.h"
#include "text/reply/schema.h"

/* From the tool's name to the end of its arguments. */
static hr_pc named_call(const hr_speller *speller, const json_t *function, hr_pc next) {
    hr_program *program = speller->program;
    hr_span name = hr_json_span(json_object_get(function, "name"));
    json_t *schema = json_object_get(function, "parameters");
    next = hr_compile_schema(speller, HR_ARGUMENTS, json_is_null(schema) ? NULL : schema,
                             json_is_true(json_object_get(function, "strict")), next);
    if (hr_program_failed(program)) {
        hr_prefix_error(&program->error, "the tool %.*s", HR_SHOWN(name));
    } else if (speller->xml) {
        next = hr_emit_text(program, ">\n", next);
    } else if (speller->quote == HR_NO_TOKEN) {
        next =
            hr_spell_opening(speller, "\",", hr_spell_key(speller, hr_span_of("arguments"), next));
    }
    return hr_spell_name(speller, name, next);
}

static hr_pc any_call(const hr_speller *speller, const hr_form *form, hr_pc next) {
    hr_program *program = speller->program;
    hr_pc pc = HR_DEAD;
    for (size_t i = json_array_size(form->tools); i-- > 0 && !hr_program_failed(program);) {
        const json_t *function = hr_tool_function(json_array_get(form->tools, i));
        if (!form->tool || hr_span_is(hr_json_span(json_object_get(function, "name")), form->tool))
            pc = hr_emit_fork(program, named_call(speller, function, next), pc);
    }
    return pc;
}

static hr_pc json_call(const hr_speller *speller, const hr_form *form, hr_pc next) {
    next = any_call(speller, form, hr_spell_closing(speller, "}", next));
    next = hr_spell_key(speller, hr_span_of("name"), hr_emit_text(speller->program, "\"", next));
    return hr_spell_opening(speller, "{", next);
}

static hr_pc list_of_calls(const hr_speller *speller, const hr_form *form) {
    hr_program *program = speller->program;
    hr_pc call = hr_emit_label(program), close = hr_spell_closing(speller, "]", HR_DONE);
    hr_pc after = hr_emit_fork(program, close, hr_spell_opening(speller, ",", call));
    hr_place_label(program, call, json_call(speller, form, after));
    return hr_emit_space(program, hr_spell_opening(speller, "[", call));
}

static hr_pc marker(hr_program *program, hr_token token, const char *spelling, hr_pc next) {
    return token == HR_NO_TOKEN ? hr_emit_text(program, spelling, next)
                                : hr_emit_marker(program, token, next);
}

static hr_pc calls(hr_program *program, const hr_dialect *dialect, const hr_form *form) {
    hr_speller speller = {program, dialect->quote, dialect->syntax == HR_SYNTAX_XML};
    if (dialect->syntax == HR_SYNTAX_LIST)
        return hr_emit_marker(program, dialect->open_call, list_of_calls(&speller, form));

    hr_pc call = hr_emit_label(program);
    hr_pc pc = hr_emit_fork(program, HR_DONE, hr_emit_optional(program, "\n", call));
    pc = marker(program, dialect->close_call, HR_CLOSE_CALL, pc);
    if (dialect->syntax == HR_SYNTAX_GEMMA) {
        pc = hr_emit_text(program, "call:", any_call(&speller, form, pc));
    } else if (speller.xml) {
        pc = any_call(&speller, form, hr_emit_text(program, "</function>\n", pc));
        pc = hr_emit_text(program, "\n<function=", pc);
    } else {
        pc = hr_emit_space(program, json_call(&speller, form, hr_emit_space(program, pc)));
    }
    return hr_place_label(program, call, marker(program, dialect->open_call, HR_OPEN_CALL, pc));
}

hr_pc hr_compile_form(hr_program *program, const hr_dialect *dialect, const hr_form *form) {
    hr_pc pc = HR_DEAD;
    if (form->schema) {
        hr_speller speller = {program, HR_NO_TOKEN, false};
        pc = hr_compile_schema(&speller, HR_NESTED, form->schema, true, HR_DONE);
        if (hr_program_failed(program)) hr_prefix_error(&program->error, "the schema");
    }
    if (form->tools) pc = hr_emit_fork(program, pc, calls(program, dialect, form));

    hr_pc after_line = hr_emit_optional(program, "\n", pc); /* a blank line follows reasoning */
    pc = hr_emit_fork(program, pc, hr_emit_text(program, "\n", after_line));
    hr_program_prune(program);
    if (hr_program_failed(program) || program->ops[pc].kind != HR_OP_DEAD) return pc;
    return hr_program_fail(program, HR_ERROR_ARGUMENT, "no value fits the schema");
}
