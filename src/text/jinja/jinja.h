/* The part of Jinja that chat templates use, set up as transformers sets it up. Time, depth and
 * memory are bounded, and the output tells which of its bytes the template itself wrote. */
#ifndef HR_JINJA_H
#define HR_JINJA_H

#include "format/source.h"

typedef struct hr_rendering {
    char *bytes; /* terminated; release with free, which releases `trusted` too */
    size_t length;
    const uint8_t *trusted; /* one flag a byte */
} hr_rendering;

/* Both JSON objects hold variables, and either may be NULL. The strings of `own` are trusted as
 * the template's text is. Those of `request`, which wins a clash, are not, except for the
 * standard names of roles under a key "role". */
bool hr_jinja_render(hr_span source, json_t *own, json_t *request, hr_rendering *out,
                     hr_error *err);

#endif
