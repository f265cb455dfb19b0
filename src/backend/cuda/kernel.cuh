/* What all kernels share. Each takes one struct, and calls `enter` before it touches any buffer.
 * Device functions are inline, or nvcc would leave the library a stub of each that calls exit. */
#ifndef HR_CUDA_KERNEL_CUH
#define HR_CUDA_KERNEL_CUH

#include <cuda_runtime.h>
#include <math.h>
#include <string.h>
#include <type_traits>

#include "backend/cuda/cuda.h"
#include "ptx.cuh"

#define UNROLL _Pragma("unroll")
#define ALWAYS_INLINE __attribute__((always_inline)) /* or its arguments go through memory */
#define ROLLED _Pragma("unroll 1")
#define EACH_THREAD(i, count) for (uint32_t i = threadIdx.x; i < (count); i += blockDim.x)

constexpr uint32_t WARP = 32, ALL_LANES = 0xffffffff, BLOCK = 256;

__host__ __device__ constexpr uint32_t div_up(uint32_t value, uint32_t unit) {
    return (value + unit - 1) / unit;
}

__host__ __device__ constexpr uint32_t round_up(uint32_t value, uint32_t unit) {
    return div_up(value, unit) * unit;
}

/* ---- On the host --------------------------------------------------------------------------- */

struct launch_shape {
    dim3 grid;
    uint32_t threads = BLOCK, shared_bytes = 0;
    bool asks = false; /* the host must answer it */
};

/* An argument must hold this in place of an array of structs, in which the __builtin_clear_padding
 * of GCC 12 clears more than the padding. */
template <typename T, size_t COUNT> struct several {
    T first;
    several<T, COUNT - 1> rest;

    __host__ __device__ T &operator[](size_t i) {
        return ((T *)this)[i];
    }
    __host__ __device__ const T &operator[](size_t i) const {
        return ((const T *)this)[i];
    }
};

template <typename T> struct several<T, 1> { T first; };

/* The queue compares arguments byte for byte. Stray padding would only cost it a graph. */
template <typename Parameter>
void launch(const hr_pass *pass, void (*kernel)(Parameter), launch_shape shape,
            std::decay_t<Parameter> argument) {
    if (!shape.grid.x || !shape.grid.y || !shape.grid.z) return;
    if (hr_cuda_of(pass)->unchecked.rows) hr_cuda_check_now(pass);
#if !defined(__clang__) && __GNUC__ >= 11
    __builtin_clear_padding(&argument);
#endif
    hr_launch header = {(const void *)kernel, {shape.grid.x, shape.grid.y, shape.grid.z},
                        shape.threads,        shape.shared_bytes,
                        sizeof argument,      shape.asks};
    hr_queue_launch(&hr_cuda_of(pass)->queue, &header, &argument);
}

template <typename T> T *take(hr_pass *pass, size_t count) {
    return (T *)hr_pass_take(pass, count * sizeof(T), HR_CARD_UNIT);
}

/* Gives an op's scratch back when the op returns. */
struct scratch_scope {
    hr_pass *pass;
    size_t mark;
    explicit scratch_scope(hr_pass *of) : pass(of), mark(of->used) {}
    scratch_scope(const scratch_scope &) = delete;
    ~scratch_scope() {
        pass->used = mark;
    }
};

/* ---- On the card --------------------------------------------------------------------------- */

__device__ inline void enter() {
    let_next_start();
    await_last();
}

__device__ inline uint32_t lane() {
    return threadIdx.x % WARP;
}

__device__ inline uint32_t warp() {
    return threadIdx.x / WARP;
}

__device__ inline float *row_of(const hr_buffer &buffer, size_t row) {
    return (float *)buffer.address + row * buffer.width;
}

/* Over each `team` of neighbouring lanes. */
template <typename T> __device__ inline T team_sum(T value, uint32_t team = WARP) {
    UNROLL
    for (uint32_t gap = WARP / 2; gap; gap /= 2)
        if (gap < team) value += __shfl_xor_sync(ALL_LANES, value, gap);
    return value;
}

template <typename T> __device__ inline T team_max(T value, uint32_t team = WARP) {
    UNROLL
    for (uint32_t gap = WARP / 2; gap; gap /= 2)
        if (gap < team) value = max(value, __shfl_xor_sync(ALL_LANES, value, gap));
    return value;
}

/* Each is a barrier too. */
template <bool MAX, typename T> __device__ inline T across_block(T value) {
    __shared__ T parts[WARP];
    value = MAX ? team_max(value) : team_sum(value);
    __syncthreads();
    if (lane() == 0) parts[warp()] = value;
    __syncthreads();
    value = lane() < blockDim.x / WARP ? parts[lane()] : MAX ? parts[0] : T(0);
    return MAX ? team_max(value) : team_sum(value);
}

template <typename T> __device__ inline T block_sum(T value) {
    return across_block<false>(value);
}

template <typename T> __device__ inline T block_max(T value) {
    return across_block<true>(value);
}

/* Magnitudes order as their bits do, and then a NaN is the largest and is not lost. */
__device__ inline uint32_t magnitude_bits(float x) {
    return __float_as_uint(x) & 0x7fffffff;
}

__device__ inline uint32_t magnitude_bits(float4 x) {
    return max(max(magnitude_bits(x.x), magnitude_bits(x.y)),
               max(magnitude_bits(x.z), magnitude_bits(x.w)));
}

__device__ inline bool is_finite(float x) {
    return magnitude_bits(x) < 0x7f800000;
}

/* The first fault of a pass stands. */
__device__ inline void report(volatile uint32_t *fault, uint32_t code) {
    if (!*fault) *fault = code;
}

/* NaN if the sum overflowed: dividing by infinity would turn a broken row into harmless zeros. */
__device__ inline float inverse_rms(float squares, uint32_t count, float epsilon) {
    return is_finite(squares) ? rsqrtf(squares / (float)count + epsilon) : NAN;
}

__device__ inline float block_inverse_rms(const float *x, uint32_t count, float epsilon) {
    float squares = 0;
    EACH_THREAD (i, count)
        squares += x[i] * x[i];
    return inverse_rms(block_sum(squares), count, epsilon);
}

__device__ inline float sigmoid(float x) {
    return __fdividef(1, 1 + __expf(-x));
}

__device__ inline float activate(float x, hr_activation kind) {
    constexpr float ROOT = 2 * 0.79788456F; /* of 8 / pi */
    return (kind == HR_SIGMOID ? 1 : x) *
           sigmoid(kind == HR_GELU ? x * (ROOT + ROOT * 0.044715F * x * x) : x);
}

__device__ inline uint32_t pack_halves(float low, float high) {
    __half2 pair = __floats2half2_rn(low, high);
    return *(uint32_t *)&pair;
}

__device__ inline float2 unpack_halves(uint32_t pair) {
    return __half22float2(*(__half2 *)&pair);
}

__device__ inline uint4 pack_halves(const float (&x)[8]) {
    return {pack_halves(x[0], x[1]), pack_halves(x[2], x[3]), pack_halves(x[4], x[5]),
            pack_halves(x[6], x[7])};
}

__device__ inline void unpack_halves(uint4 pairs, float (&x)[8]) {
    const uint32_t words[] = {pairs.x, pairs.y, pairs.z, pairs.w};
    UNROLL
    for (int i = 0; i < 4; i++) {
        float2 pair = unpack_halves(words[i]);
        x[2 * i] = pair.x;
        x[2 * i + 1] = pair.y;
    }
}

/* The levels of the lowest four nibbles. */
__device__ inline uint32_t look_up(const uint32_t (&levels)[4], uint32_t nibbles) {
    return pick_bytes(pick_bytes(levels[0], levels[1], nibbles & 0x7777),
                      pick_bytes(levels[2], levels[3], nibbles & 0x7777),
                      0x3210 | (nibbles & 0x8888) >> 1);
}

/* ---- Inputs of products -------------------------------------------------------------------- */

/* hr_input, less the norm's common factor: that can wait until the product is done. */
struct product_input {
    hr_buffer rows;
    const float *norm, *gate;
    float epsilon;
    hr_activation activation;

    /* Four times four values, `gap` apart, with zeros from `end` on. Returns their squares' sum. A
     * load that follows a branch waits for those before it, so all are started first. */
    __device__ float load(float4 (&x)[4], uint32_t row, uint32_t column, uint32_t gap,
                          uint32_t end) const {
        size_t start = (size_t)row * rows.width;
        const float *from = (const float *)rows.address + start,
                    *factors = gate ? gate + start : norm;
        float4 by[4];
        float squares = 0;
        if ((rows.width | end) % 4) {
            load_ragged(x, from, column, gap, end);
            if (factors) load_ragged(by, factors, column, gap, end);
        } else {
            UNROLL
            for (uint32_t i = 0, at = column; i < 4; i++, at += gap) {
                x[i] = at < end ? *(const float4 *)(from + at) : float4{};
                by[i] = at < end && factors ? *(const float4 *)(factors + at) : float4{};
            }
        }
        if (gate) {
            UNROLL
            for (float4 &four : by)
                four = {activate(four.x, activation), activate(four.y, activation),
                        activate(four.z, activation), activate(four.w, activation)};
        }
        if (!factors) return 0;
        UNROLL
        for (int i = 0; i < 4; i++) {
            squares += x[i].x * x[i].x + x[i].y * x[i].y + x[i].z * x[i].z + x[i].w * x[i].w;
            x[i] = {x[i].x * by[i].x, x[i].y * by[i].y, x[i].z * by[i].z, x[i].w * by[i].w};
        }
        return squares;
    }

    __device__ static void load_ragged(float4 (&x)[4], const float *from, uint32_t at, uint32_t gap,
                                       uint32_t end) {
        auto value = [&](uint32_t column) { return column < end ? from[column] : 0; };
        UNROLL
        for (uint32_t i = 0; i < 4; i++, at += gap)
            x[i] = {value(at), value(at + 1), value(at + 2), value(at + 3)};
    }

    __device__ float factor(float squares) const {
        return norm ? inverse_rms(squares, rows.width, epsilon) : 1;
    }
};

inline product_input input_of(const hr_input &input) {
    return {input.rows, hr_cuda_floats(input.norm),
            input.gate ? (const float *)input.gate->address : nullptr, input.epsilon,
            input.activation};
}

#endif
