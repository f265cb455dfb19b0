/* From a decoder's samples to features: mixed to one channel, resampled and cut into windows on the
 * way, so that only one window of sound is ever in memory. */
#ifndef HR_MEDIA_SOUND_H
#define HR_MEDIA_SOUND_H

#include "media/codec.h"

/* The most values, of all channels together, that a decoder hands over at once. */
enum { HR_SOUND_BLOCK = 4096 };

/* Refuses a rate or a length past the limits. A probe that has to count can stop early by it. */
bool hr_sound_check(const hr_media *media, hr_error *err);

/* Completes a probed item. */
bool hr_sound_plan(hr_media *media, hr_error *err);
hr_media_part hr_sound_window(const hr_media *media, uint32_t index);
bool hr_sound_decode(const hr_media *media, float *features, uint8_t *scratch, hr_error *err);

/* Takes the next `count` samples of each channel, interleaved, and overwrites them. */
bool hr_listener_take(hr_listener *listener, float *samples, size_t count, uint32_t channels,
                      hr_error *err);

#endif
