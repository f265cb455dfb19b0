/* Decides how far down its ranking look-ahead guesses, by trying.
 *
 * A wider guess catches more misses, and wastes more of the disk; any guess costs a router's time.
 * What pays depends on the model, the cache and the disk. So now and then a few layers get another
 * width than the leading one, and a width that clearly loses less time takes the lead.
 */
#ifndef HR_STORE_FORESIGHT_H
#define HR_STORE_FORESIGHT_H

#include "base/basics.h"

/* In order. The plain guess names as many experts as a row has routes. */
typedef enum hr_width {
    HR_NO_GUESS,
    HR_HALF_GUESS,
    HR_SHORT_GUESS,
    HR_PLAIN_GUESS,
    HR_WIDE_GUESS,
    HR_WIDTHS
} hr_width;

/* Decayed sums over the layers of one width, of their cost less the leader's, relative to that. */
typedef struct hr_record {
    double excess, squares;
} hr_record;

typedef struct hr_foresight {
    hr_width leader, width;
    unsigned layers_left;           /* of the stretch that has that width */
    double seconds, misses, layers; /* decayed sums over the leader's last layers */
    hr_record records[HR_WIDTHS];
    uint64_t random;
} hr_foresight;

#define HR_FORESIGHT_INIT ((hr_foresight){.leader = HR_PLAIN_GUESS})

/* The experts that a row guesses at; at most twice its routes. */
uint32_t hr_width_experts(hr_width width, uint32_t routes);

hr_width hr_foresight_choose(hr_foresight *f);

/* `seconds` went to guessing a layer's experts, to starting their reads and to waiting for them.
 * `misses` counts those that had to be read, early or not. */
void hr_foresight_charge(hr_foresight *f, hr_width width, double seconds, size_t misses);

#endif
