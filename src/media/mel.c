#include "media/mel.h"

#include <kiss_fftr.h>
#include <math.h>

enum { FRAME = 320, HOP = 160, FFT = 512, LINES = FFT / 2 + 1 };
static const double FLOOR = 1e-3;

/* The first frame is centred on the first sample, and each needs one sample past its end. */
uint32_t hr_mel_frames(size_t samples) {
    return samples <= FRAME / 2 ? 0 : (uint32_t)((samples - FRAME / 2 - 1) / HOP + 1);
}

/* Bin b is a triangle that rises from corner b to corner b + 1 and falls to corner b + 2. So a line
 * of the spectrum lies on the rise of one bin, and on the fall of the one before. */
typedef struct slope {
    uint32_t bin;
    double height;
} slope;

static double corner(uint32_t index, uint32_t bins) {
    return 700 * (pow(1 + HR_MEL_RATE / 2.0 / 700, (double)index / (bins + 1)) - 1);
}

static void find_slopes(slope slopes[LINES], uint32_t bins) {
    for (uint32_t line = 0, bin = 0; line < LINES; line++) {
        double hertz = (double)line * HR_MEL_RATE / FFT;
        while (bin < bins && corner(bin + 1, bins) <= hertz)
            bin++;
        double low = corner(bin, bins);
        slopes[line] = (slope){bin, fmin((hertz - low) / (corner(bin + 1, bins) - low), 1)};
    }
}

bool hr_mel(const float *samples, size_t count, uint32_t bins, float *features, hr_error *err) {
    kiss_fftr_cfg fft = kiss_fftr_alloc(FFT, false, NULL, NULL);
    if (!fft)
        return hr_fail(err, HR_ERROR_MEMORY, "out of memory for a clip; close other programs");
    float hann[FRAME], frame[FFT] = {0};
    for (int i = 0; i < FRAME; i++)
        hann[i] = (float)(0.5 - 0.5 * cos(2 * M_PI * i / FRAME));
    slope slopes[LINES];
    find_slopes(slopes, bins);

    for (size_t f = 0, frames = hr_mel_frames(count); f < frames; f++, features += bins) {
        for (size_t i = f ? 0 : FRAME / 2; i < FRAME; i++)
            frame[i] = hann[i] * samples[f * HOP + i - FRAME / 2];
        kiss_fft_cpx spectrum[LINES];
        kiss_fftr(fft, frame, spectrum);

        double risen = 0; /* of the bin whose fall comes next */
        for (uint32_t bin = 0, line = 0; bin <= bins; bin++) {
            double rise = 0, fall = 0;
            for (; line < LINES && slopes[line].bin == bin; line++) {
                double real = spectrum[line].r, imaginary = spectrum[line].i;
                double magnitude = sqrt(real * real + imaginary * imaginary);
                rise += magnitude * slopes[line].height;
                fall += magnitude * (1 - slopes[line].height);
            }
            if (bin) features[bin - 1] = (float)log(risen + fall + FLOOR);
            risen = rise;
        }
    }
    kiss_fftr_free(fft);
    return true;
}
