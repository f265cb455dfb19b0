/* Weight types: one table row each, and the plain code that every fast kernel is tested against.
 *
 * A float type stores values. Every other type stores blocks of small integers, and all of those
 * unpack to the one form hr_block, so that one definition of arithmetic serves them all.
 */
#ifndef HR_QUANT_TYPES_H
#define HR_QUANT_TYPES_H

#include "base/basics.h"

// clang-format off
typedef enum hr_type {
    HR_F32, HR_F16, HR_BF16,
    HR_FP8, /* E4M3, with one scale for each tile of HR_FP8_TILE rows and columns */
    HR_Q4_0, HR_Q4_1, HR_Q5_0, HR_Q5_1, HR_Q8_0, HR_Q8_1, HR_Q2_0, HR_IQ4_NL, HR_MXFP4,
    HR_Q2_K, HR_Q3_K, HR_Q4_K, HR_Q5_K, HR_Q6_K, HR_Q8_K, HR_IQ4_XS,
    HR_IQ1_S, HR_IQ1_M, HR_IQ2_XXS, HR_IQ2_XS, HR_IQ2_S, HR_IQ3_XXS, HR_IQ3_S,
    /* MLX: bits, then the values that share a scale and a bias */
    HR_MLX2_32, HR_MLX2_64, HR_MLX2_128, HR_MLX3_32, HR_MLX3_64, HR_MLX3_128,
    HR_MLX4_32, HR_MLX4_64, HR_MLX4_128, HR_MLX5_32, HR_MLX5_64, HR_MLX5_128,
    HR_MLX6_32, HR_MLX6_64, HR_MLX6_128, HR_MLX8_32, HR_MLX8_64, HR_MLX8_128,
    HR_MLX_MXFP4,
    HR_TYPE_COUNT
} hr_type;
// clang-format on

enum { HR_MAX_BLOCK = 256, HR_GROUP = 16, HR_FP8_TILE = 128 };

/* A matrix lies in up to three planes, each row-major. GGUF's types and floats use the first. */
typedef enum hr_plane { HR_CODES, HR_SCALES, HR_BIASES, HR_PLANES } hr_plane;

typedef struct hr_layout {
    hr_type type;
    hr_type scale_type;  /* HR_F32, HR_F16 or HR_BF16: of MLX's scales and biases, FP8's scales */
    uint32_t rows, cols; /* cols is a multiple of the type's block */
} hr_layout;

typedef struct hr_matrix {
    hr_layout layout;
    const uint8_t *plane[HR_PLANES]; /* at any alignment */
} hr_matrix;

/* Value e of a block is (d * scale[g]) * code[e], plus m * min[g] if the type has_min, where
 * g = e / HR_GROUP. A type without scales or minimums for groups sets them to 1. */
typedef struct hr_block {
    float d, m;
    int16_t scale[HR_MAX_BLOCK / HR_GROUP], min[HR_MAX_BLOCK / HR_GROUP];
    int16_t code[HR_MAX_BLOCK]; /* signed: the format's zero point is taken out */
} hr_block;

typedef struct hr_type_info {
    const char *name;
    int gguf_id;    /* -1 if GGUF has no such type */
    uint16_t block; /* values that share d and m; 1 for the float types */
    uint16_t bytes; /* of one block in the plane HR_CODES */
    uint8_t planes;
    bool has_min;
    /* Reads block number `index` of a row. NULL for the float types. */
    void (*unpack)(const hr_matrix *matrix, size_t row, size_t index, hr_block *out);
} hr_type_info;

extern const hr_type_info hr_types[HR_TYPE_COUNT];

static inline bool hr_type_is_float(hr_type type) {
    return type <= HR_FP8;
}

/* Any but FP8, which needs its scales. */
static inline bool hr_type_is_wide_float(hr_type type) {
    return type <= HR_BF16;
}

/* Bytes from one row of a plane to the next; 0 for a plane that the type lacks. FP8's scale plane
 * has one row for each HR_FP8_TILE rows of the matrix. */
size_t hr_row_bytes(const hr_layout *layout, hr_plane plane);
size_t hr_plane_bytes(const hr_layout *layout, hr_plane plane);
size_t hr_layout_bytes(const hr_layout *layout);

/* Writes layout.cols floats. */
void hr_decode_row(const hr_matrix *matrix, size_t row, float *out);

#endif
