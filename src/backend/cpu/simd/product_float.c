/* Products with float weights. Each result is one vector of sums along its row, whatever the shape
 * of the register tile that it is computed in. */
#include "isa.h"
#include "quant/half.h"

enum { CHUNK_BYTES = 256 << 10 }; /* of weights, which stay in the second-level cache */

typedef struct tile {
    const uint8_t *rows[FLOAT_ROWS], *scales[FLOAT_ROWS]; /* past the end, the last row repeats */
    size_t result[FLOAT_ROWS];                            /* each row's place among the results */
    size_t cols;
    hr_type scale_type;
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
    const size_t span = type == HR_FP8 ? HR_FP8_TILE : t->cols;
    vf sums[FLOAT_INPUTS][FLOAT_ROWS] = {{{0}}};

    for (size_t at = 0; at < t->cols;) {
        size_t end = HR_MIN(at + span, t->cols);
        float scales[FLOAT_ROWS];
        UNROLL
        for (int r = 0; r < FLOAT_ROWS; r++)
            scales[r] = type == HR_FP8 ? tile_scale(t, r, at / HR_FP8_TILE) : 1;
        for (; at + LANES <= end; at += LANES) {
            add_columns(type, n, t, inputs, at, LANES, scales, sums);
            UNROLL
            for (int r = 0; n < FLOAT_INPUTS && r < FLOAT_ROWS; r++)
                prefetch(t->rows[r] + at * weight_bytes(type) + PREFETCH_LEAD);
        }
        if (at < end) add_columns(type, n, t, inputs, at, end % LANES, scales, sums);
        at = end;
    }
    UNROLL
    for (int k = 0; k < n * FLOAT_ROWS; k++) {
        size_t i = (size_t)k / FLOAT_ROWS, r = (size_t)k % FLOAT_ROWS;
        out[i * out_stride + t->result[r]] = v_sum(sums[i][r]);
    }
}

/* The job's rows from `first` to `end`, times n inputs. */
INLINE void sweep(hr_type type, int n, const hr_product *job, size_t first, size_t end,
                  size_t input) {
    const hr_matrix *matrix = job->matrix;
    size_t stride = hr_row_bytes(&matrix->layout, HR_CODES);
    size_t scale_stride = hr_row_bytes(&matrix->layout, HR_SCALES),
           spacing = hr_div_up(end - first, FLOAT_ROWS);
    tile t = {.cols = matrix->layout.cols, .scale_type = matrix->layout.scale_type};
    for (size_t step = 0; step < spacing; step++) {
        for (size_t r = 0; r < FLOAT_ROWS; r++) {
            t.result[r] = HR_MIN(first + r * spacing + step, end - 1);
            size_t row = job->first_row + t.result[r];
            t.rows[r] = matrix->plane[HR_CODES] + row * stride;
            if (type == HR_FP8)
                t.scales[r] = matrix->plane[HR_SCALES] + row / HR_FP8_TILE * scale_stride;
        }

        multiply(type, n, &t, job->inputs + input, job->out + input * job->out_stride,
                 job->out_stride);
    }
}

INLINE void product(hr_type type, const hr_product *job) {
    size_t stride = hr_row_bytes(&job->matrix->layout, HR_CODES), count = job->input_count;
    size_t chunk = count <= 2 ? job->rows : hr_round_up(hr_div_up(CHUNK_BYTES, stride), FLOAT_ROWS);
    for (size_t first = 0; first < job->rows; first += chunk) {
        size_t end = HR_MIN(job->rows, first + chunk);
        /* The odd inputs go first, because the narrow sweeps are the ones that prefetch. */
        size_t i = count % FLOAT_INPUTS % 2;
        if (i) sweep(type, 1, job, first, end, 0);
        for (; i < count % FLOAT_INPUTS; i += 2)
            sweep(type, 2, job, first, end, i);
        for (; i < count; i += FLOAT_INPUTS)
            sweep(type, FLOAT_INPUTS, job, first, end, i);
    }
}

static void float_product(const hr_kernels *kernels, const hr_product *job) {
    (void)kernels;
    switch (job->matrix->layout.type) {
    case HR_F32: product(HR_F32, job); break;
    case HR_F16: product(HR_F16, job); break;
    case HR_BF16: product(HR_BF16, job); break;
    default: product(HR_FP8, job); break;
    }
}

void ISA(float_products)(hr_kernels *kernels) {
    for (hr_type type = 0; hr_type_is_float(type); type++)
        kernels->product[type] = float_product;
}
