/* Conversations that clients send but templates were not written for. */
#ifndef HR_TEXT_ADAPT_H
#define HR_TEXT_ADAPT_H

#include "text/jinja/jinja.h"

/* As hr_jinja_render, and with the same bytes for a conversation that the template knows. Beyond
 * that, a system message keeps its place after other turns, a template without tools is told of
 * them in the system message, continue_final_message leaves the last message open, and the pictures
 * and clips of system messages and of tools' results go to the user's turn that follows. */
bool hr_render_adapted(hr_span source, json_t *own, json_t *request, hr_rendering *out,
                       hr_error *err);

/* A message's content is a string, or an array of parts. */
bool hr_is_media_part(const json_t *part);
json_t *hr_text_part(json_t *string); /* which it takes over */

/* The content as a new array of parts; an empty one without a message. */
json_t *hr_content_parts(const json_t *message);

#endif
