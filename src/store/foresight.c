#include "store/foresight.h"

enum {
    FIRST_TRIALS = 192, /* layers that get any width, before one is trusted */
    TRIAL_ODDS = 12,    /* then one layer in so many does */
    MEMORY = 4096,      /* layers, after which a charge has faded */
};

#define BASE_MISSES 0.25 /* for each layer, so that a cache that never misses has a cost too */

/* Trials fall at random: at a fixed step they could always meet the same layers. */
static unsigned draw(hr_foresight *f, unsigned count) {
    f->random = f->random * 6364136223846793005U + 1442695040888963407U;
    return (unsigned)(f->random >> 33) % count;
}

unsigned hr_foresight_choose(hr_foresight *f) {
    if (f->choices++ < FIRST_TRIALS || !draw(f, TRIAL_ODDS)) return draw(f, HR_GUESS_WIDTHS);
    unsigned best = HR_NO_GUESS;
    for (unsigned width = 1; width < HR_GUESS_WIDTHS; width++)
        if (f->seconds[width] * f->misses[best] < f->seconds[best] * f->misses[width]) best = width;
    return best;
}

/* All widths fade together, so that they are compared over the same stretch of time. */
void hr_foresight_charge(hr_foresight *f, unsigned width, double seconds, size_t misses) {
    for (unsigned i = 0; i < HR_GUESS_WIDTHS; i++) {
        f->seconds[i] *= 1 - 1.0 / MEMORY;
        f->misses[i] *= 1 - 1.0 / MEMORY;
    }
    f->seconds[width] += seconds;
    f->misses[width] += (double)misses + BASE_MISSES;
}
