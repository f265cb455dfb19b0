/* Products of floats with many inputs. A lane holds one row of the weights and an input's value is
 * broadcast, so nothing is summed across lanes and nothing converted in the inner loop. */
#include "isa.h"

enum { LEAD = 12 * HR_TILE_STEP }; /* columns; the inputs come from beyond the second-level cache */

/* Rows that the matrix lacks are repeats of its last. */
INLINE quad load_rows(const hr_matrix *matrix, size_t row, size_t offset) {
    size_t stride = hr_row_bytes(&matrix->layout, HR_CODES), last = matrix->layout.rows - 1;
    const uint8_t *start = matrix->plane[HR_CODES] + offset;
    if (row + LANES - 1 <= last) return load_columns(start + row * stride, stride);
    uint8_t copy[LANES][16];
    for (size_t i = 0; i < LANES; i++)
        memcpy(copy[i], start + HR_MIN(row + i, last) * stride, sizeof copy[i]);
    return load_columns(copy[0], sizeof copy[0]);
}

INLINE vf widen(hr_type type, vu word, bool high) {
    if (type == HR_BF16) return (vf)(high ? word & 0xffff0000 : word << 16);
    return low_half_to_float(high ? word >> 16 : word);
}

INLINE void transpose(hr_type type, const hr_matrix *matrix, size_t first_row, float *strip) {
    const size_t per_word = type == HR_F32 ? 1 : 2;
    hr_matrix local = *matrix; /* which the stores cannot touch */
    for (size_t lane = 0; lane < HR_STRIP; lane += LANES)
        for (size_t column = 0; column < local.layout.cols; column += 4 * per_word) {
            quad words = load_rows(&local, first_row + lane, column * 4 / per_word);
            UNROLL
            for (size_t i = 0; i < 4 * per_word; i++)
                store(strip + (column + i) * HR_STRIP + lane,
                      type == HR_F32 ? (vf)words.v[i] : widen(type, words.v[i / 2], i % 2));
        }
}

static void to_strip(const hr_matrix *matrix, size_t first_row, float *strip) {
    size_t cols = matrix->layout.cols;
    switch (matrix->layout.type) {
    case HR_F32: transpose(HR_F32, matrix, first_row, strip); break;
    case HR_F16: transpose(HR_F16, matrix, first_row, strip); break;
    default: transpose(HR_BF16, matrix, first_row, strip); break;
    }
    memset(strip + cols * HR_STRIP, 0,
           (hr_round_up(cols, HR_TILE_STEP) - cols) * HR_STRIP * sizeof *strip);
}

INLINE void multiply_part(const hr_tile_job *job, size_t input, size_t column) {
    vf sums[TILE_INPUTS][TILE_VECTORS];
    size_t stride = job->out_stride;
    float *out = job->out + input * stride + column;
    UNROLL
    for (size_t k = 0; k < (size_t)TILE_INPUTS * TILE_VECTORS; k++) {
        float *sum = out + k / TILE_VECTORS * stride + k % TILE_VECTORS * LANES;
        sums[k / TILE_VECTORS][k % TILE_VECTORS] = job->continues ? load(sum) : splat(0);
        prefetch(sum);
    }

    const float *x = job->inputs + hr_tile_index(input, 0), *w = job->strip + column;
    for (size_t left = job->depth; left; left -= HR_TILE_STEP) {
        UNROLL
        for (size_t step = 0; step < HR_TILE_STEP; step++, w += HR_STRIP) {
            vf weights[TILE_VECTORS];
            if (step < TILE_INPUTS) prefetch(x + hr_tile_index(step, LEAD));
            UNROLL
            for (size_t v = 0; v < TILE_VECTORS; v++)
                weights[v] = load(w + v * LANES);
            UNROLL
            for (size_t i = 0; i < TILE_INPUTS; i++) {
                vf value = splat(x[i * HR_TILE_STEP + step]);
                UNROLL
                for (size_t v = 0; v < TILE_VECTORS; v++)
                    sums[i][v] = v_fma(value, weights[v], sums[i][v]);
            }
        }
        x += hr_tile_index(0, HR_TILE_STEP);
    }

    UNROLL
    for (size_t k = 0; k < (size_t)TILE_INPUTS * TILE_VECTORS; k++)
        store(out + k / TILE_VECTORS * stride + k % TILE_VECTORS * LANES,
              sums[k / TILE_VECTORS][k % TILE_VECTORS]);
}

static void multiply_tile(const hr_tile_job *job) {
    for (size_t column = 0; column < HR_STRIP; column += (size_t)TILE_VECTORS * LANES)
        for (size_t input = 0; input < HR_TILE_INPUTS; input += TILE_INPUTS)
            multiply_part(job, input, column);
}

void ISA(strips)(hr_kernels *kernels) {
    kernels->to_strip = to_strip;
    kernels->multiply_tile = multiply_tile;
}
