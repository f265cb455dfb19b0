/* From a decoder's rows to patches: turned upright and resized on the way, so that the whole
 * picture need never be in memory. */
#ifndef HR_MEDIA_PICTURE_H
#define HR_MEDIA_PICTURE_H

#include "media/codec.h"

/* True if the stored rows are the upright picture's columns. */
static inline bool hr_picture_is_sideways(const hr_media *media) {
    return media->orientation >= 5;
}

/* Completes a probed item, for at most `budget` tokens. Refuses one past the limits. */
bool hr_picture_plan(hr_media *media, uint32_t budget, hr_error *err);
bool hr_picture_decode(const hr_media *media, float *features, uint8_t *scratch, hr_error *err);

/* Takes the next stored row, which it may overwrite: red, green, blue and, with 4 channels, alpha.
 * What is transparent is laid on white. */
void hr_resizer_take(hr_resizer *resizer, uint8_t *row, uint32_t channels);

#endif
