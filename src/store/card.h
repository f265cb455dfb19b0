/* A graphics card as the store sees it: memory, and a bus to it. A back end supplies the functions.
 *
 * Moves run in order, beside the card's arithmetic. A failure is kept, and fails the next settle.
 */
#ifndef HR_STORE_CARD_H
#define HR_STORE_CARD_H

#include "base/base.h"

enum { HR_CARD_UNIT = 256 }; /* what all of its memory is aligned to */

typedef struct hr_card hr_card;

struct hr_card {
    const char *name;
    uint64_t available; /* to this process, the overhead included */
    uint64_t overhead;  /* the driver's context, code and graphs */
    size_t host_bytes;  /* the RAM that the back end will take; dry runs raise it */

    uint8_t *(*allocate)(hr_card *card, size_t bytes, hr_error *err);
    void (*free)(hr_card *card, uint8_t *memory);

    /* In any direction. Both ends must stay as they are until it has settled. */
    void (*move)(hr_card *card, void *to, const void *from, size_t bytes);
    bool (*settle)(hr_card *card, hr_error *err);

    /* Locked RAM moves faster, and the card can read it by itself. Neither during a pass. */
    bool (*lock)(hr_card *card, void *memory, size_t bytes);
    void (*unlock)(hr_card *card, void *memory);
};

#endif
