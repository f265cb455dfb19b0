/* Conversations that clients send but templates were not written for. */
#ifndef HR_TEXT_ADAPT_H
#define HR_TEXT_ADAPT_H

#include "text/jinja/jinja.h"

/* As hr_jinja_render, and with the same bytes for a conversation that the template knows. Beyond
 * that, a system message keeps its place after other turns, a template without tools is told of
 * them in the system message, and continue_final_message leaves the last message open. */
bool hr_render_adapted(hr_span source, json_t *own, json_t *request, hr_rendering *out,
                       hr_error *err);

#endif
