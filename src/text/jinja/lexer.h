/* Template source to a list of lexemes, with all white-space control already applied. */
#ifndef HR_JINJA_LEXER_H
#define HR_JINJA_LEXER_H

#include "text/jinja/value.h"

typedef enum hr_lexeme_kind {
    HR_LEX_END,
    HR_LEX_DATA,    /* text outside tags */
    HR_LEX_LITERAL, /* a string or a number */
    HR_LEX_NAME,
    HR_LEX_SYMBOL, /* an operator or a bracket; the ends of tags are "{{", "}}", "{%" and "%}" */
} hr_lexeme_kind;

typedef struct hr_lexeme {
    hr_lexeme_kind kind;
    unsigned line;
    hr_span spelling;
    hr_value value;         /* of data and literals */
    struct hr_lexeme *next; /* the last lexeme is HR_LEX_END, and follows itself */
} hr_lexeme;

const hr_lexeme *hr_lex(hr_vm *vm, hr_span source);

/* Reads a decimal integer or float, in any locale. Undefined if the text is neither. */
hr_value hr_lex_number(hr_vm *vm, hr_span text);

#endif
