/* Untrusted JSON: parsing it within limits, reading its fields, and saying what is wrong. */
#ifndef HR_SERVER_FIELDS_H
#define HR_SERVER_FIELDS_H

#include "support.h"

#include <jansson.h>

/* The first fault that was found. Later ones leave it alone, so a reader may check once, last. */
typedef struct hr_refusal {
    int status;       /* of HTTP; 0 while all is well */
    const char *code; /* as OpenAI's, or NULL */
    const char *field;
    char message[1100];
    size_t prompt_tokens, context; /* only of a prompt that does not fit */
} hr_refusal;

/* All three return false. The first and last have the status 400. */
bool hr_refuse(hr_refusal *refusal, const char *field, const char *format, ...) PRINTF(3);
bool hr_refuse_as(hr_refusal *refusal, int status, const char *code, const char *format, ...)
    PRINTF(4);
bool hr_refuse_error(hr_refusal *refusal, const char *field, const hr_error *err);

/* The name that both OpenAI and Anthropic give to such a fault. */
const char *hr_refusal_type(const hr_refusal *refusal);

/* Parses an object. The text is changed: half a surrogate pair becomes U+FFFD, and an integer past
 * 64 bits a real. */
json_t *hr_parse_object(char *text, size_t length, hr_refusal *refusal);

/* A member, or NULL if it is absent or null. Each typed reader refuses another type, and then
 * answers as for an absent member. */
json_t *hr_field(const json_t *object, const char *name);
json_t *hr_field_of(const json_t *object, const char *name, json_type type, hr_refusal *refusal);
json_t *hr_field_required(const json_t *object, const char *name, json_type type,
                          hr_refusal *refusal);
const char *hr_field_text(const json_t *object, const char *name, const char *absent,
                          hr_refusal *refusal);
bool hr_field_flag(const json_t *object, const char *name, bool absent, hr_refusal *refusal);
double hr_field_real(const json_t *object, const char *name, double least, double most,
                     double absent, hr_refusal *refusal);
int64_t hr_field_integer(const json_t *object, const char *name, int64_t least, int64_t most,
                         int64_t absent, hr_refusal *refusal);

/* Whether the member is that string. */
bool hr_field_is(const json_t *object, const char *name, const char *text);

/* A new string, with U+FFFD for bytes that are not UTF-8. */
json_t *hr_json_text(const char *bytes, size_t length);
json_t *hr_json_string(const char *text);

/* Adds the members of `more` to the object, releases `more`, and returns the object. */
json_t *hr_json_with(json_t *object, json_t *more);

#endif
