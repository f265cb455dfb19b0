/* Holds a reply to a form, a token at a time. */
#ifndef HR_GRAMMAR_H
#define HR_GRAMMAR_H

#include "text/grammar/form.h"

typedef struct hr_grammar hr_grammar;

/* Keeps no pointer into the dialect or the form. */
hr_grammar *hr_grammar_create(const hr_tokenizer *tokenizer, const hr_dialect *dialect,
                              const hr_form *form, hr_error *err);
void hr_grammar_destroy(hr_grammar *grammar);
void hr_grammar_restart(hr_grammar *grammar);

/* Fails, and changes nothing, for a token that is not allowed. */
bool hr_grammar_take(hr_grammar *grammar, hr_token token, hr_error *err);

/* Writes the logit of each token that is allowed, and -infinity for the others. */
bool hr_grammar_filter(hr_grammar *grammar, const float *logits, float *filtered, size_t count,
                       hr_error *err);

/* Sets them to -infinity. */
void hr_forbid(float *logits, size_t count);

#endif
