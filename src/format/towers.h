/* Gemma 4's towers, in a model's folder or in an mmproj GGUF: their shapes and their tensors.
 *
 * Tensors go by mmproj's names, less "v.", "a.", "blk.N." and ".weight". */
#ifndef HR_FORMAT_TOWERS_H
#define HR_FORMAT_TOWERS_H

#include "format/catalogue.h"

typedef enum hr_sense { HR_VISION, HR_AUDIO, HR_SENSES } hr_sense;

enum { HR_MAX_PATCH = 64, HR_MAX_REACH = 64 };

typedef struct hr_tower_shape {
    hr_sense sense;
    uint32_t layers; /* 0 if there is no such tower */
    uint32_t width, ffn_width, heads, kv_heads, head_size;
    uint32_t out_width, text_width; /* before and after the last projection */
    float epsilon;

    uint32_t patch, pool; /* pixels along a patch's side, and patches along a token's */
    uint32_t positions;   /* in the table of each axis */
    uint32_t budget;      /* tokens that a picture usually gets */
    float rope_base;
    bool planar; /* a patch's values go [colour][row][column], not [row][column][colour] */

    uint32_t mel_bins, channels[2], taps;
    bool channels_last; /* a filter goes [time][bin][channel], not [channel][time][bin] */
    uint32_t reach;     /* frames that a query sees, its own included */
    int32_t nearest;    /* the relative position of its own */
    float score_cap, ffn_share;
} hr_tower_shape;

/* Fails only for a tower that is there but unsound or unsupported. */
bool hr_tower_read_shape(const hr_source *source, hr_sense sense, hr_tower_shape *shape,
                         hr_error *err);

/* `ending` is NULL, or names what lies beside a matrix: "bias" or "input_min", for instance. */
typedef struct hr_tower_name {
    hr_sense sense;
    int layer;
    const char *name, *ending;
} hr_tower_name;

bool hr_tower_has(const hr_source *source, hr_tower_name name);

/* A filter is one row. The position table has the rows for x, then those for y. */
bool hr_tower_tensor(const hr_source *source, hr_tower_name name, uint32_t rows, uint32_t cols,
                     hr_tensor *out, hr_error *err);

/* How the text model takes media. The caller fills in what a GGUF does not say. */
typedef struct hr_markers {
    hr_token begin, placeholder, end;
} hr_markers;

typedef struct hr_media_rules {
    hr_markers markers[HR_SENSES];
    hr_token padding; /* whose rows of the embedding tables a soft token gets */
    bool two_way;     /* in sliding layers, a picture's tokens see the later ones too */
} hr_media_rules;

/* Overwrites those of the rules that a folder's config.json states. */
bool hr_read_media_rules(const hr_source *source, hr_media_rules *rules, hr_error *err);

#endif
