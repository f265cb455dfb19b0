/* A whole model: the embedding, a family's layers, and the head. */
#ifndef HR_MODEL_NETWORK_H
#define HR_MODEL_NETWORK_H

#include "model/family.h"

typedef struct hr_network {
    const hr_geometry *geometry;
    const hr_family *family;
    uint8_t *layers;
    void *ends;
    const hr_weight *embedding, *norm, *head;
} hr_network;

/* Checks every tensor's shape and declares it to the store. Free the network even if this fails. */
bool hr_network_build(hr_network *network, const hr_catalogue *catalogue, hr_store *store,
                      hr_error *err);
void hr_network_free(hr_network *network);

/* Takes the pass's batch through all layers. Returns the hidden state of its wanted rows. */
hr_buffer hr_network_trunk(const hr_network *network, hr_pass *pass);

/* Logits for some rows of that hidden state, in a new buffer of the pass. */
hr_buffer hr_network_head(const hr_network *network, hr_pass *pass, hr_buffer hidden);

#endif
