/* Pictures and sound in requests. They come as base64 only: the server fetches nothing. */
#ifndef HR_SERVER_MEDIA_H
#define HR_SERVER_MEDIA_H

#include "fields.h"

/* How items are named in messages, which tells their faults from the model's. */
#define HR_ITEM_NAME "attachment "

/* The bytes of a body that are not in long runs of base64. */
size_t hr_bytes_beside_base64(const char *text, size_t length);

/* Reads a part of a message in any API's form, as {"type", "data", "tokens"}; a new object. NULL,
 * without a refusal, if it is no picture and no clip. */
json_t *hr_read_media_part(const json_t *part, hr_refusal *refusal);

/* Opens the index-th such part of a request. */
hr_media *hr_open_media_part(const hr_model *model, const json_t *part, size_t index,
                             uint32_t image_tokens, hr_refusal *refusal);

#endif
