#include "quant/types.h"

#include "quant/unpack.h"

#define MLX(bits, group)                                                                           \
    [HR_MLX##bits##_##                                                                             \
        group] = {"MLX" #bits "_" #group, -1, group, (bits) * (group) / 8, 3, true, hr_unpack_mlx}

// clang-format off
const hr_type_info hr_types[HR_TYPE_COUNT] = {
    /*                name        id block bytes planes has_min */
    [HR_F32]       = {"F32",       0,   1,   4, 1, false, NULL},
    [HR_F16]       = {"F16",       1,   1,   2, 1, false, NULL},
    [HR_BF16]      = {"BF16",     30,   1,   2, 1, false, NULL},
    [HR_FP8]       = {"FP8",      -1,   1,   1, 2, false, NULL},
    [HR_Q4_0]      = {"Q4_0",      2,  32,  18, 1, false, hr_unpack_q4_0},
    [HR_Q4_1]      = {"Q4_1",      3,  32,  20, 1, true,  hr_unpack_q4_1},
    [HR_Q5_0]      = {"Q5_0",      6,  32,  22, 1, false, hr_unpack_q5_0},
    [HR_Q5_1]      = {"Q5_1",      7,  32,  24, 1, true,  hr_unpack_q5_1},
    [HR_Q8_0]      = {"Q8_0",      8,  32,  34, 1, false, hr_unpack_q8_0},
    [HR_Q8_1]      = {"Q8_1",      9,  32,  36, 1, false, hr_unpack_q8_1},
    [HR_Q2_0]      = {"Q2_0",     42,  64,  18, 1, false, hr_unpack_q2_0},
    [HR_IQ4_NL]    = {"IQ4_NL",   20,  32,  18, 1, false, hr_unpack_iq4_nl},
    [HR_MXFP4]     = {"MXFP4",    39,  32,  17, 1, false, hr_unpack_mxfp4},
    [HR_Q2_K]      = {"Q2_K",     10, 256,  84, 1, true,  hr_unpack_q2_k},
    [HR_Q3_K]      = {"Q3_K",     11, 256, 110, 1, false, hr_unpack_q3_k},
    [HR_Q4_K]      = {"Q4_K",     12, 256, 144, 1, true,  hr_unpack_q4_k},
    [HR_Q5_K]      = {"Q5_K",     13, 256, 176, 1, true,  hr_unpack_q5_k},
    [HR_Q6_K]      = {"Q6_K",     14, 256, 210, 1, false, hr_unpack_q6_k},
    [HR_Q8_K]      = {"Q8_K",     15, 256, 292, 1, false, hr_unpack_q8_k},
    [HR_IQ4_XS]    = {"IQ4_XS",   23, 256, 136, 1, false, hr_unpack_iq4_xs},
    [HR_IQ1_S]     = {"IQ1_S",    19, 256,  50, 1, false, hr_unpack_iq1_s},
    [HR_IQ1_M]     = {"IQ1_M",    29, 256,  56, 1, false, hr_unpack_iq1_m},
    [HR_IQ2_XXS]   = {"IQ2_XXS",  16, 256,  66, 1, false, hr_unpack_iq2_xxs},
    [HR_IQ2_XS]    = {"IQ2_XS",   17, 256,  74, 1, false, hr_unpack_iq2_xs},
    [HR_IQ2_S]     = {"IQ2_S",    22, 256,  82, 1, false, hr_unpack_iq2_s},
    [HR_IQ3_XXS]   = {"IQ3_XXS",  18, 256,  98, 1, false, hr_unpack_iq3_xxs},
    [HR_IQ3_S]     = {"IQ3_S",    21, 256, 110, 1, false, hr_unpack_iq3_s},
    [HR_MLX_MXFP4] = {"MLX_MXFP4",-1,  32,  16, 2, false, hr_unpack_mlx_mxfp4},
    MLX(2, 32), MLX(2, 64), MLX(2, 128),
    MLX(3, 32), MLX(3, 64), MLX(3, 128),
    MLX(4, 32), MLX(4, 64), MLX(4, 128),
    MLX(5, 32), MLX(5, 64), MLX(5, 128),
    MLX(6, 32), MLX(6, 64), MLX(6, 128),
    MLX(8, 32), MLX(8, 64), MLX(8, 128),
};
// clang-format on

size_t hr_row_bytes(const hr_layout *layout, hr_plane plane) {
    const hr_type_info *type = &hr_types[layout->type];
    size_t blocks = layout->cols / type->block;
    if (plane >= type->planes) return 0;
    if (plane == HR_CODES) return blocks * type->bytes;
    if (layout->type == HR_MLX_MXFP4) return blocks;
    if (layout->type == HR_FP8) blocks = hr_div_up(layout->cols, HR_FP8_TILE);
    return blocks * hr_types[layout->scale_type].bytes;
}

size_t hr_plane_bytes(const hr_layout *layout, hr_plane plane) {
    bool tiled = layout->type == HR_FP8 && plane == HR_SCALES;
    return hr_row_bytes(layout, plane) * hr_div_up(layout->rows, tiled ? HR_FP8_TILE : 1);
}

size_t hr_layout_bytes(const hr_layout *layout) {
    return hr_plane_bytes(layout, HR_CODES) + hr_plane_bytes(layout, HR_SCALES) +
           hr_plane_bytes(layout, HR_BIASES);
}

/* E4M3 is a half with one exponent bit and seven of fraction fewer, and no infinity. */
static float from_e4m3(uint8_t byte) {
    unsigned sign = (byte & 0x80U) << 8, rest = byte & 0x7fU;
    return hr_from_f16((uint16_t)(sign | (rest == 0x7f ? 0x7e00 : rest << 7))) * 0x1p8F;
}

static void decode_floats(const hr_matrix *matrix, size_t row, float *out) {
    const hr_layout *layout = &matrix->layout;
    const uint8_t *values = matrix->plane[HR_CODES] + row * hr_row_bytes(layout, HR_CODES);
    if (layout->type != HR_FP8) {
        for (size_t i = 0; i < layout->cols; i++)
            out[i] = load_float(layout->type, values, i);
        return;
    }
    const uint8_t *scales =
        matrix->plane[HR_SCALES] + row / HR_FP8_TILE * hr_row_bytes(layout, HR_SCALES);
    for (size_t i = 0; i < layout->cols; i++)
        out[i] = from_e4m3(values[i]) * load_float(layout->scale_type, scales, i / HR_FP8_TILE);
}

static void decode_blocks(const hr_matrix *matrix, size_t row, float *out) {
    const hr_type_info *type = &hr_types[matrix->layout.type];
    size_t blocks = matrix->layout.cols / type->block;
    for (size_t index = 0; index < blocks; index++) {
        hr_block block;
        type->unpack(matrix, row, index, &block);
        for (size_t e = 0; e < type->block; e++) {
            size_t g = e / HR_GROUP;
            float value = block.d * (float)block.scale[g] * (float)block.code[e];
            *out++ = type->has_min ? value + block.m * (float)block.min[g] : value;
        }
    }
}

void hr_decode_row(const hr_matrix *matrix, size_t row, float *out) {
    if (hr_type_is_float(matrix->layout.type))
        decode_floats(matrix, row, out);
    else
        decode_blocks(matrix, row, out);
}
