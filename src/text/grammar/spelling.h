/* The ops that spell punctuation, keys and fixed values in each syntax. */
#ifndef HR_GRAMMAR_SPELLING_H
#define HR_GRAMMAR_SPELLING_H

#include "text/grammar/program.h"

/* Where a value stands. In XML, arguments are tags and a parameter's string has no quotes. */
typedef enum hr_place { HR_NESTED, HR_ARGUMENTS, HR_PARAMETER } hr_place;

typedef struct hr_speller {
    hr_program *program;
    hr_token quote; /* for Gemma's syntax; else HR_NO_TOKEN */
    bool xml;
} hr_speller;

/* "{", "[" and ","; "}" and "]"; ":". Each comes with the white space that the syntax allows. */
hr_pc hr_spell_opening(const hr_speller *speller, const char *sign, hr_pc next);
hr_pc hr_spell_closing(const hr_speller *speller, const char *sign, hr_pc next);
hr_pc hr_spell_colon(const hr_speller *speller, hr_pc next);

hr_pc hr_spell_string(const hr_speller *speller, hr_place place, uint32_t least, uint32_t most,
                      hr_pc next);
hr_pc hr_spell_value(const hr_speller *speller, hr_place place, json_t *value, hr_pc next);

/* Both include the colon. */
hr_pc hr_spell_key(const hr_speller *speller, hr_span name, hr_pc next);
hr_pc hr_spell_any_key(const hr_speller *speller, hr_pc next);

/* The name of a tool or a parameter, which nothing can quote. */
hr_pc hr_spell_name(const hr_speller *speller, hr_span name, hr_pc next);

#endif
