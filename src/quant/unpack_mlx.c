/* MLX's types: a row is one stream of codes, lowest bit first. Scales and biases lie apart. */
#include "quant/grids.h"
#include "quant/unpack.h"

void hr_unpack_mlx(const hr_matrix *matrix, size_t row, size_t index, hr_block *out) {
    const hr_type_info *type = &hr_types[matrix->layout.type];
    const uint8_t *stream = begin_block(matrix, row, index, out);
    size_t number = block_number(matrix, row, index);
    out->d = load_float(matrix->layout.scale_type, matrix->plane[HR_SCALES], number);
    out->m = load_float(matrix->layout.scale_type, matrix->plane[HR_BIASES], number);

    unsigned bits = 8U * type->bytes / type->block, window = 0, held = 0;
    for (size_t e = 0; e < type->block; e++) {
        if (held < bits) {
            window |= (unsigned)*stream++ << held;
            held += 8;
        }
        out->code[e] = (int16_t)(window & ((1U << bits) - 1));
        window >>= bits;
        held -= bits;
    }
}

void hr_unpack_mlx_mxfp4(const hr_matrix *matrix, size_t row, size_t index, hr_block *out) {
    const uint8_t *stream = begin_block(matrix, row, index, out);
    out->d = half_e8m0(matrix->plane[HR_SCALES][block_number(matrix, row, index)]);
    for (size_t e = 0; e < hr_types[HR_MLX_MXFP4].block; e++)
        out->code[e] = (int16_t)hr_fp4_levels[field(stream, 4, e)];
}
