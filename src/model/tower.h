/* A tower turns the features of a picture, or of a window of sound, into rows that take the place
 * of token embeddings. It runs in stages (its input, each layer, its output), and needs only the
 * weights of one stage in memory at a time. */
#ifndef HR_MODEL_TOWER_H
#define HR_MODEL_TOWER_H

#include "backend/towers.h"

typedef struct hr_features {
    const float *values; /* the host's; a dry run needs none */
    uint32_t rows;       /* patches or frames */
    uint32_t columns;    /* of a picture's patches */
} hr_features;

typedef struct hr_tower {
    hr_tower_shape shape;
    const struct hr_tower_kind *kind;
    hr_weights *stages; /* shape.layers + 2 of them */
    hr_weights table;   /* never loaded: a picture reads few of its rows */
    uint8_t *layers;
    void *ends;
} hr_tower;

static inline uint32_t hr_tower_stages(const hr_tower *tower) {
    return tower->stages ? tower->shape.layers + 2 : 0;
}

/* Checks the tensors that the tower's shape calls for. Free the tower even if this fails. */
bool hr_tower_build(hr_tower *tower, const hr_source *source, uint32_t first_file, hr_error *err);
void hr_tower_free(hr_tower *tower);

/* Must load the stage's weights, or leave an error in the pass. */
typedef void hr_stage_fn(hr_pass *pass, uint32_t stage);

/* Returns a row for each soft token, in a buffer of the pass. */
hr_buffer hr_tower_run(const hr_tower *tower, hr_pass *pass, hr_features features,
                       hr_stage_fn *prepare);

/* ---- For the two kinds ---------------------------------------------------------------------- */

/* As hr_builder: it keeps the first failure, and returns NULL from then on. */
typedef struct hr_tower_builder {
    const hr_source *source;
    const hr_tower_shape *shape;
    hr_weights *weights, *table;
    uint32_t first_file;
    int layer;
    hr_error error;
} hr_tower_builder;

/* What a tower's input stage leaves for the others. */
typedef struct hr_tower_rows {
    hr_buffer x;
    hr_buffer distances; /* between frames, as sines and cosines */
    uint32_t columns;
} hr_tower_rows;

typedef struct hr_tower_kind {
    size_t ends_bytes, layer_bytes;
    void (*declare_input)(hr_tower_builder *b, void *ends);
    void (*declare_layer)(hr_tower_builder *b, void *layer);
    void (*declare_output)(hr_tower_builder *b, void *ends);
    hr_tower_rows (*enter)(hr_pass *pass, const hr_tower_shape *t, const void *ends,
                           hr_features features);
    void (*layer)(hr_pass *pass, const hr_tower_shape *t, const void *layer, hr_tower_rows rows);
    hr_buffer (*leave)(hr_pass *pass, const hr_tower_shape *t, const void *ends,
                       hr_tower_rows rows);
} hr_tower_kind;

extern const hr_tower_kind hr_vision_tower, hr_audio_tower;

const hr_weight *hr_tower_weight(hr_tower_builder *b, const char *name, uint32_t rows,
                                 uint32_t cols, hr_weight_use use);
const hr_weight *hr_tower_vector(hr_tower_builder *b, const char *name, uint32_t size);

/* With the bias and the bounds that the file has. */
hr_linear_weights hr_tower_linear(hr_tower_builder *b, const char *name, uint32_t rows,
                                  uint32_t cols);

/* Runs the op, into a new buffer unless it names one, and returns that. */
hr_buffer hr_run_linear(hr_pass *pass, hr_linear op);

#endif
