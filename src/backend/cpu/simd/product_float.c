/* Products with float weights. Each result is one vector of sums along its row, whatever the shape
 * of the register tile that it is computed in. */
#include "isa.h"
#include "quant/half.h"

typedef struct tile {
    const uint8_t *rows[FLOAT_ROWS], *scales[FLOAT_ROWS]; /* past the end, the last row repeats */
    size_t cols, row_count;
    hr_type scale_type;
    const uint8_t *ahead;
} tile;

INLINE size_t weight_bytes(hr_type type) {
    return type == HR_F32 ? 4 : type == HR_FP8 ? 1 : 2;
}

INLINE vf load_weights(hr_type type, const uint8_t *p) {
    switch (type) {
    case HR_F32: return load(p);
    case HR_F16: return load_f16(p);
    case HR_BF16: return load_bf16(p);
    default: return load_e4m3(p);
    }
}

/* With the 256 that load_e4m3 leaves out. */
INLINE float tile_scale(const tile *t, int row, size_t index) {
    if (t->scale_type == HR_F32) {
        float scale;
        memcpy(&scale, t->scales[row] + index * sizeof scale, sizeof scale);
        return 256 * scale;
    }
    uint16_t half;
    memcpy(&half, t->scales[row] + index * sizeof half, sizeof half);
    return 256 * (t->scale_type == HR_F16 ? hr_from_f16(half) : hr_from_bf16(half));
}

/* `count` columns from `at`. Fewer than LANES read past the row's end, and discard it. */
INLINE void add_columns(hr_type type, int n, const tile *t, const uint8_t *const *inputs, size_t at,
                        size_t count, const float *scales, vf sums[][FLOAT_ROWS]) {
    vf x[FLOAT_INPUTS];
    UNROLL
    for (int i = 0; i < n; i++) {
        x[i] = load_some((const float *)inputs[i] + at, count);
        KEEP(x[i]);
    }
    UNROLL
    for (int r = 0; r < FLOAT_ROWS; r++) {
        vf w = load_weights(type, t->rows[r] + at * weight_bytes(type));
        if (type == HR_FP8) w *= scales[r];
        if (count < LANES) w = choose(lane_numbers() < (int)count, w, splat(0));
        UNROLL
        for (int i = 0; i < n; i++)
            sums[i][r] = v_fma(w, x[i], sums[i][r]);
    }
}

INLINE void multiply(hr_type type, int n, const tile *t, const uint8_t *const *inputs, float *out,
                     size_t out_stride) {
    const size_t step_bytes = (size_t)FLOAT_ROWS * LANES * weight_bytes(type);
    const size_t span = type == HR_FP8 ? HR_FP8_TILE : t->cols;
    vf sums[FLOAT_INPUTS][FLOAT_ROWS] = {{{0}}};
    const uint8_t *ahead = t->ahead;
    for (size_t at = 0; at < t->cols;) {
        size_t end = HR_MIN(at + span, t->cols);
        float scales[FLOAT_ROWS];
        UNROLL
        for (int r = 0; r < FLOAT_ROWS; r++)
            scales[r] = type == HR_FP8 ? tile_scale(t, r, at / HR_FP8_TILE) : 1;
        for (; at + LANES <= end; at += LANES, ahead += step_bytes) {
            add_columns(type, n, t, inputs, at, LANES, scales, sums);
            UNROLL
            for (size_t line = 0; line < step_bytes; line += 64)
                prefetch(ahead + line);
        }
        if (at < end) add_columns(type, n, t, inputs, at, end % LANES, scales, sums);
        at = end;
    }
    UNROLL
    for (int k = 0; k < n * FLOAT_ROWS; k++) {
        size_t i = (size_t)k / FLOAT_ROWS, r = (size_t)k % FLOAT_ROWS;
        if (r < t->row_count) out[i * out_stride + r] = v_sum(sums[i][r]);
    }
}

INLINE void product(hr_type type, const hr_product *job) {
    const hr_matrix *matrix = job->matrix;
    size_t stride = hr_row_bytes(&matrix->layout, HR_CODES);
    size_t scale_stride = hr_row_bytes(&matrix->layout, HR_SCALES);
    tile t = {.cols = matrix->layout.cols, .scale_type = matrix->layout.scale_type};
    for (size_t done = 0; done < job->rows; done += FLOAT_ROWS) {
        t.row_count = HR_MIN(job->rows - done, FLOAT_ROWS);
        for (size_t r = 0; r < FLOAT_ROWS; r++) {
            size_t row = job->first_row + done + HR_MIN(r, t.row_count - 1);
            t.rows[r] = matrix->plane[HR_CODES] + row * stride;
            if (type == HR_FP8)
                t.scales[r] = matrix->plane[HR_SCALES] + row / HR_FP8_TILE * scale_stride;
        }
        t.ahead = t.rows[0] + FLOAT_ROWS * stride;
        size_t i = 0, step = job->out_stride;
        for (; i + FLOAT_INPUTS <= job->input_count; i += FLOAT_INPUTS)
            multiply(type, FLOAT_INPUTS, &t, job->inputs + i, job->out + i * step + done, step);
        for (; i + 2 <= job->input_count; i += 2)
            multiply(type, 2, &t, job->inputs + i, job->out + i * step + done, step);
        if (i < job->input_count)
            multiply(type, 1, &t, job->inputs + i, job->out + i * step + done, step);
    }
}

static void f32(const hr_product *job) {
    product(HR_F32, job);
}

static void f16(const hr_product *job) {
    product(HR_F16, job);
}

static void bf16(const hr_product *job) {
    product(HR_BF16, job);
}

static void fp8(const hr_product *job) {
    product(HR_FP8, job);
}

void ISA(float_products)(hr_kernels *kernels) {
    kernels->product[HR_F32] = f32;
    kernels->product[HR_F16] = f16;
    kernels->product[HR_BF16] = bf16;
    kernels->product[HR_FP8] = fp8;
}
