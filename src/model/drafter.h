/* A drafter guesses the token after next from a token and the hidden state that produced it. That
 * is the trunk's output as the head reads it or, for a family with its own last stage, the stream
 * before that stage. The back end keeps a sequence's last few for it. */
#ifndef HR_MODEL_DRAFTER_H
#define HR_MODEL_DRAFTER_H

#include "model/family.h"

struct hr_network;

typedef struct hr_draft_rows {
    hr_buffer hidden; /* for the next step */
    hr_input input;   /* of the head */
    const hr_weight *head;
} hr_draft_rows;

/* The first member of one heap block, which the network frees. */
typedef struct hr_drafter {
    /* One step, for runs of one row. A draft's first is at its state's length, and each further one
     * a position on. The buffers may be overwritten. */
    hr_draft_rows (*step)(const struct hr_network *network, hr_pass *pass, hr_buffer embedded,
                          hr_buffer hidden);
    /* NULL, or it has keys and values of its own, as one more attention layer past the trunk. It is
     * then shown every row that the trunk takes, to fill them. */
    void (*follow)(const struct hr_network *network, hr_pass *pass, hr_buffer embedded,
                   hr_buffer hidden);
} hr_drafter;

/* True if the catalogue has an MTP head of the network's shape. */
bool hr_mtp_fits(const struct hr_network *network, const hr_catalogue *catalogue);

/* Gives the network a drafter from the builder's catalogue, which may be the network's own. Fails
 * through the builder, naming the file, if that has none or one for another model. */
void hr_declare_mtp(struct hr_network *network, hr_builder *b);

/* The same, for a catalogue whose geometry has a target_width. */
void hr_declare_assistant(struct hr_network *network, hr_builder *b);

#endif
