/* Decides how far down its ranking look-ahead guesses, by trying.
 *
 * A wider guess catches more misses, and wastes more of the disk; any guess costs a router's time.
 * What pays depends on the model, the cache and the disk, so a few layers get another width than
 * the best one so far, and each width is charged what its layers then lost, for each miss.
 */
#ifndef HR_STORE_FORESIGHT_H
#define HR_STORE_FORESIGHT_H

#include "base/basics.h"

/* A width counts halves of a row's routes. */
enum { HR_NO_GUESS = 0, HR_PLAIN_GUESS = 2, HR_GUESS_WIDTHS = 4 };

/* Starts zeroed. */
typedef struct hr_foresight {
    double seconds[HR_GUESS_WIDTHS], misses[HR_GUESS_WIDTHS]; /* decayed sums */
    uint64_t choices, random;
} hr_foresight;

unsigned hr_foresight_choose(hr_foresight *f);

/* `seconds` went to guessing a layer's experts, to starting their reads and to waiting for them.
 * `misses` counts those that had to be read, early or not. */
void hr_foresight_charge(hr_foresight *f, unsigned width, double seconds, size_t misses);

#endif
