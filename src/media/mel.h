/* Log-mel features of mono sound at 16 kHz: Hann frames of 20 ms every 10 ms, their magnitudes,
 * triangles on HTK's mel scale up to 8 kHz, and a logarithm. */
#ifndef HR_MEDIA_MEL_H
#define HR_MEDIA_MEL_H

#include "base/base.h"

enum { HR_MEL_RATE = 16000 };

uint32_t hr_mel_frames(size_t samples);

/* Writes [hr_mel_frames(count)][bins]. */
bool hr_mel(const float *samples, size_t count, uint32_t bins, float *features, hr_error *err);

#endif
