/* The ops of the towers that encode pictures and sound. They keep the rules of backend.h, but have
 * no batch and no state: the rows are all the patches of one picture, or frames of one window. */
#ifndef HR_BACKEND_TOWERS_H
#define HR_BACKEND_TOWERS_H

#include "backend/backend.h"
#include "format/towers.h"

/* One value each, or NULL for no bound. */
typedef struct hr_bounds {
    const hr_weight *low, *high;
} hr_bounds;

typedef struct hr_linear_weights {
    const hr_weight *matrix, *bias; /* the bias may be NULL */
    hr_bounds input, output;
} hr_linear_weights;

/* out = clamp(matrix * clamp(u) + bias), where u is the rows after the steps that are asked for. */
typedef struct hr_linear {
    const hr_linear_weights *weights;
    hr_buffer rows;
    float epsilon;         /* first their RMS norm, unless this is 0, */
    const hr_weight *norm; /* with this weight, unless it is NULL; */
    bool silu;             /* then their SiLU; */
    const hr_buffer *gate; /* then times the GELU of this */
    hr_buffer out;
} hr_linear;

/* Every patch attends to all. Heads are normed, values without a weight, and RoPE turns the first
 * half of a head by the patch's column and the second by its row. */
typedef struct hr_grid_attention {
    const hr_tower_shape *shape;
    uint32_t columns;
    const hr_weight *q_norm, *k_norm;
    hr_buffer q, k, v; /* overwritten; the result replaces q */
} hr_grid_attention;

/* out = (sqrt(width) * the mean of each square of patches - bias) * scale */
typedef struct hr_pooling {
    uint32_t columns, side;
    const hr_weight *bias, *scale; /* both or neither */
    hr_buffer rows, out;
} hr_pooling;

/* Filters of 3 by 3 over time and bins, at stride 2 and padded with zeros; then a layer norm over
 * the channels, and ReLU. A row is one time: [bin][channel]. */
typedef struct hr_subsampling {
    const hr_tower_shape *shape;
    const hr_weight *filters, *norm;
    hr_buffer rows, out;
} hr_subsampling;

/* A frame attends to the last `reach`. With r the row of `distances` for how far back a key is,
 *     score = cap * tanh((q * q_gains * q_scale) . (k * k_scale + r) / cap) */
typedef struct hr_recent_attention {
    const hr_tower_shape *shape;
    const hr_weight *q_gains; /* one head's */
    float q_scale, k_scale;
    hr_buffer distances;
    hr_buffer q, k, v; /* the result replaces q */
} hr_recent_attention;

typedef struct hr_tower_ops {
    void (*linear)(hr_pass *pass, const hr_linear *op);
    void (*add)(hr_pass *pass, hr_buffer to, hr_buffer rows, float scale);

    /* Each patch gains the row of `across` for its column and the row of `down` for its row. */
    void (*add_positions)(hr_pass *pass, hr_buffer patches, hr_buffer across, hr_buffer down);
    void (*attend_grid)(hr_pass *pass, const hr_grid_attention *op);
    void (*pool)(hr_pass *pass, const hr_pooling *op);

    void (*subsample)(hr_pass *pass, const hr_subsampling *op);
    void (*attend_recent)(hr_pass *pass, const hr_recent_attention *op);
    /* A causal convolution of each channel, with filters [taps, channels], over the first half of
     * each row times the sigmoid of its second. Overwrites the rows. */
    void (*convolve_gated)(hr_pass *pass, const hr_weight *filters, hr_buffer rows, hr_buffer out);
} hr_tower_ops;

#endif
