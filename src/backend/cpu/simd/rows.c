/* The kernels that work along a row of floats, and the table of all. */
#include "backend/cpu/simd/math.h"
#include "quant/half.h"

/* Runs a statement for each vector of a row: `at` is its start and `count` its length. The last
 * may be short, and takes the same arithmetic, so a value's place never changes its bits. */
#define FOR_VECTORS(n, ...)                                                                        \
    do {                                                                                           \
        size_t at = 0;                                                                             \
        for (const size_t count = LANES; at + count <= (n); at += count) {                         \
            __VA_ARGS__;                                                                           \
        }                                                                                          \
        if (at < (n)) {                                                                            \
            const size_t count = (n) % LANES;                                                      \
            __VA_ARGS__;                                                                           \
        }                                                                                          \
    } while (0)
#define IN(row) load_some((row) + at, count)
#define OUT(row, value) store_some((row) + at, value, count)

static float dot(const float *x, const float *y, size_t n) {
    vf sums[4] = {{0}};
    for (; n >= (size_t)4 * LANES; n -= (size_t)4 * LANES) {
        UNROLL
        for (size_t i = 0; i < 4; i++, x += LANES, y += LANES)
            sums[i] = v_fma(load(x), load(y), sums[i]);
    }
    vf sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    FOR_VECTORS(n, sum = v_fma(IN(x), IN(y), sum));
    return v_sum(sum);
}

static void scale(float *out, const float *x, float by, const float *weight, size_t n) {
    if (weight)
        FOR_VECTORS(n, OUT(out, IN(x) * by * IN(weight)));
    else
        FOR_VECTORS(n, OUT(out, IN(x) * by));
}

static void mix(float *y, float a, const float *x, float b, size_t n) {
    FOR_VECTORS(n, OUT(y, v_fma(IN(x), splat(b), IN(y) * a)));
}

INLINE vf silu(vf x) {
    return x * sigmoid(x);
}

static void silu_gate(float *out, const float *gate, const float *x, size_t n) {
    FOR_VECTORS(n, OUT(out, silu(IN(gate)) * IN(x)));
}

INLINE vf gelu(vf x) {
    return x *
           sigmoid(x * v_fma(x * x, splat(2 * 0.79788456F * 0.044715F), splat(2 * 0.79788456F)));
}

static void gelu_gate(float *out, const float *gate, const float *x, size_t n) {
    FOR_VECTORS(n, OUT(out, gelu(IN(gate)) * IN(x)));
}

static void soft_cap(float *out, const float *x, float limit, size_t n) {
    FOR_VECTORS(n, OUT(out, v_fma(sigmoid(IN(x) * (2 / limit)), splat(2 * limit), splat(-limit))));
}

static void sigmoid_gate(float *out, const float *gate, const float *x, size_t n) {
    FOR_VECTORS(n, OUT(out, sigmoid(IN(gate)) * IN(x)));
}

INLINE vf clamped(vf x, float low, float high) {
    return choose(x > high, splat(high), choose(x < low, splat(low), x));
}

static void clamp(float *x, float low, float high, size_t n) {
    FOR_VECTORS(n, OUT(x, clamped(IN(x), low, high)));
}

static void to_halves(uint16_t *out, const float *x, size_t n) {
    uint16_t halves[LANES];
    FOR_VECTORS(n, store_f16(halves, IN(x)), memcpy(out + at, halves, count * sizeof *out));
}

INLINE vi magnitude_bits(vf x) {
    return (vi)x & 0x7fffffff;
}

static bool all_finite(const float *x, size_t n) {
    vi largest = {0};
    FOR_VECTORS(n, largest = v_max_int(largest, magnitude_bits(IN(x))));
    return v_largest_int(largest) < 0x7f800000;
}

INLINE vf weighted_taps(const float *const *x, const float *weights, size_t stride, size_t taps,
                        size_t at, size_t count) {
    vf sum = {0};
    for (size_t j = 0; j < taps; j++)
        sum = v_fma(IN(x[j]), IN(weights + j * stride), sum);
    return sum;
}

/* Two sweeps: with short chains, the processor overlaps more vectors. */
static void convolve(float *out, const float *const *x, const float *weights, size_t stride,
                     size_t taps, size_t n) {
    FOR_VECTORS(n, OUT(out, weighted_taps(x, weights, stride, taps, at, count)));
    FOR_VECTORS(n, OUT(out, silu(IN(out))));
}

static void quantise_block(size_t block, bytes16 order, const float *x, uint8_t *out) {
    vi largest_bits = {0};
    for (size_t at = 0; at < block; at += LANES)
        largest_bits = v_max_int(largest_bits, magnitude_bits(load(x + at)));
    float largest = hr_float_from_bits((uint32_t)v_largest_int(largest_bits));
    hr_record *record = (hr_record *)out;
    if (!(largest >= HR_LEAST_MAGNITUDE && largest <= HR_MOST_MAGNITUDE)) {
        memset(out, 0, hr_record_head(block) + block);
        record->scale = largest / 127;
        return;
    }
    float by = 127 / largest;
    int32_t total = 0;
    hr_group_sums *sums = (hr_group_sums *)(record + 1);
    for (size_t group = 0; group < block / 32; group++) {
        int32_t sum[2];
        UNROLL
        for (size_t half = 0; half < 2; half++) {
            size_t at = 32 * group + 16 * half;
            vi values[16 / LANES];
            UNROLL
            for (size_t i = 0; i < 16 / LANES; i++)
                values[i] = v_round(load(x + at + i * LANES) * by);
            bytes16 packed = shuffle16(pack16(values), order);
            memcpy(out + hr_record_head(block) + at, &packed, sizeof packed);
            sum[half] = sum16(packed);
            if (block == HR_MAX_BLOCK) sums->of16[2 * group + half] = (int16_t)sum[half];
        }
        if (block == HR_MAX_BLOCK) sums->of32[group] = (int16_t)(sum[0] + sum[1]);
        total += sum[0] + sum[1];
    }
    if (block == HR_MAX_BLOCK) memset(sums->padding, 0, sizeof sums->padding);
    *record = (hr_record){largest / 127, total};
}

static void quantise(hr_form form, const float *x, size_t n, uint8_t *records) {
    static const bytes16 orders[] = {
        [1] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15},
        [2] = {0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15},
        [4] = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15},
    };
    size_t record_bytes = hr_record_head(form.block) + form.block;
    for (size_t at = 0; at < n; at += form.block, records += record_bytes)
        quantise_block(form.block, orders[form.interleave], x + at, records);
}

void ISA(kernels)(hr_kernels *kernels) {
    kernels->quantise = quantise;
    kernels->dot = dot;
    kernels->scale = scale;
    kernels->mix = mix;
    kernels->silu_gate = silu_gate;
    kernels->gelu_gate = gelu_gate;
    kernels->soft_cap = soft_cap;
    kernels->sigmoid_gate = sigmoid_gate;
    kernels->clamp = clamp;
    kernels->to_halves = to_halves;
    kernels->finite = all_finite;
    kernels->convolve = convolve;
    ISA(small_products)(kernels);
    ISA(k_products)(kernels);
    ISA(grid_products)(kernels);
    ISA(mlx_products)(kernels);
    ISA(float_products)(kernels);
    ISA(attention)(kernels);
    ISA(sparse)(kernels);
    ISA(delta)(kernels);
    ISA(strips)(kernels);
}
