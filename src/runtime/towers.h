/* A model's towers, and what they have encoded.
 *
 * All their memory is borrowed. Weights stay for as long as they displace no expert; otherwise a
 * tower runs with one stage in memory at a time. The latest encodings stay, by their content, until
 * some loan finds no other room. */
#ifndef HR_RUNTIME_TOWERS_H
#define HR_RUNTIME_TOWERS_H

#include "media/media.h"
#include "model/tower.h"

typedef struct hr_encoded {
    uint64_t hash[2];
    uint32_t part;
    hr_buffer rows;
    bool held;               /* by the present feed */
    struct hr_encoded *next; /* less recently used */
} hr_encoded;

typedef struct hr_towers {
    hr_source *source; /* NULL if they are the model's own, or absent */
    hr_tower list[HR_SENSES];
    hr_error absence[HR_SENSES]; /* why there is none */
    hr_media_rules rules;

    hr_encoded *encodings;
    uint64_t encoded; /* runs of a tower */

    /* The features of a clip whose later windows are still to come. */
    hr_media *decoded;
    float *features;
    bool running;
} hr_towers;

static inline hr_sense hr_sense_of(const hr_media *media) {
    return media->kind == HR_MEDIA_IMAGE ? HR_VISION : HR_AUDIO;
}

/* Finds the towers and reads no weights. Only a fault in a file that `path` names is a failure. */
bool hr_towers_open(hr_model *model, const char *path, hr_error *err);
void hr_towers_close(hr_model *model);

/* Fails, with the reason, if the model has no such tower. */
bool hr_towers_have(const hr_towers *towers, hr_sense sense, hr_error *err);
uint64_t hr_towers_file_bytes(const hr_towers *towers);

/* ---- encode.c ------------------------------------------------------------------------------ */

/* The rows for one part of an item, valid until hr_towers_release. Not during a pass. */
const hr_encoded *hr_towers_encode(hr_model *model, const hr_media *media, uint32_t part,
                                   hr_error *err);
void hr_towers_release(hr_model *model);

/* The store's `shed`. */
bool hr_towers_shed(void *model, bool urgent);

#endif
