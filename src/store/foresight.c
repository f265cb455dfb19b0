#include "store/foresight.h"

#include <math.h>

enum {
    STRETCH = 4,        /* layers with one width: what one leaves the disk to do delays the next */
    TRIAL_ODDS = 10,    /* one stretch in so many is a trial */
    LEADER_MEMORY = 48, /* layers; short, for the disk and the text keep changing */
    RECORD_MEMORY = 128,
};

#define BASE_MISSES 0.5 /* for each layer, so that a cache that never misses has a cost too */
#define MOST_EXCESS 4.0 /* lest one hiccup of the disk outweigh all else */
#define CLEAR_LEAD 2.5  /* standard errors */

uint32_t hr_width_experts(hr_width width, uint32_t routes) {
    static const uint32_t quarters[HR_WIDTHS] = {0, 2, 3, 4, 6};
    return (uint32_t)hr_div_up((size_t)quarters[width] * routes, 4);
}

/* Trials fall at random: at a fixed step they could always meet the same layers. */
static unsigned draw(hr_foresight *f, unsigned count) {
    f->random = f->random * 6364136223846793005U + 1442695040888963407U;
    return (unsigned)(f->random >> 33) % count;
}

hr_width hr_foresight_choose(hr_foresight *f) {
    if (!f->layers_left) {
        f->layers_left = STRETCH;
        f->width =
            draw(f, TRIAL_ODDS) ? f->leader : (f->leader + 1 + draw(f, HR_WIDTHS - 1)) % HR_WIDTHS;
    }
    f->layers_left--;
    return f->width;
}

static double fade(double sum, double memory, double more) {
    return sum * (1 - 1 / memory) + more;
}

void hr_foresight_charge(hr_foresight *f, hr_width width, double seconds, size_t misses) {
    double weight = (double)misses + BASE_MISSES;
    if (width == f->leader) {
        f->seconds = fade(f->seconds, LEADER_MEMORY, seconds);
        f->misses = fade(f->misses, LEADER_MEMORY, weight);
        f->layers = fade(f->layers, LEADER_MEMORY, 1);
        return;
    }
    if (f->layers < STRETCH) return;
    double expected = weight * f->seconds / f->misses;
    double excess = (seconds - expected) / fmax(f->seconds / f->layers, 1e-6);
    excess = fmax(fmin(excess, MOST_EXCESS), -MOST_EXCESS);
    hr_record *record = &f->records[width];
    record->excess = fade(record->excess, RECORD_MEMORY, excess);
    record->squares = fade(record->squares, RECORD_MEMORY, excess * excess);
    if (-record->excess > CLEAR_LEAD * sqrt(record->squares))
        *f = (hr_foresight){.leader = width, .random = f->random};
}
