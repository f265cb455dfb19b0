/* A whole model: the embedding, a family's layers, and the head. */
#ifndef HR_MODEL_NETWORK_H
#define HR_MODEL_NETWORK_H

#include "model/drafter.h"

typedef struct hr_network {
    const hr_geometry *geometry;
    const hr_family *family;
    uint8_t *layers;
    void *ends;
    const hr_weight *embedding, *norm, *head;
    hr_drafter *drafter; /* or NULL */
} hr_network;

/* Checks every tensor's shape and declares it to the store. Free the network even if this fails. */
bool hr_network_build(hr_network *network, const hr_catalogue *catalogue, hr_store *store,
                      hr_error *err);
void hr_network_free(hr_network *network);

/* Takes the pass's batch through all layers. Returns the hidden state of its wanted rows. */
hr_buffer hr_network_trunk(const hr_network *network, hr_pass *pass);

/* Logits for some rows of that hidden state, in a new buffer of the pass. */
hr_buffer hr_network_head(const hr_network *network, hr_pass *pass, hr_buffer hidden);

/* The width of the hidden rows that the back end must keep for the drafter; 0 without one. */
uint32_t hr_network_hidden_width(const hr_network *network);

/* One step of the drafter, for runs of one row. It fills in the shortlist's input and head. */
void hr_network_draft(const hr_network *network, hr_pass *pass, hr_shortlist shortlist);

#endif
