/* CUDA C++ as plain C++, as far as the kernels use it. A block's threads are fibres of one thread
 * of the host, which take turns at barriers and shuffles: see fibres.cpp. */
#ifndef HR_EMULATOR_RUNTIME_H
#define HR_EMULATOR_RUNTIME_H

#include <cmath>
#include <cstdint>
#include <cstring>
#include <initializer_list>

#include "cuda_runtime_api.h"

#define __host__
#define __device__
#define __global__
#define __shared__ static
#define __launch_bounds__(...)
#define __grid_constant__ &/* so that any kernel can be called with its argument's address */

struct alignas(8) uint2 {
    uint32_t x, y;
};
struct alignas(16) uint4 {
    uint32_t x, y, z, w;
};
struct alignas(8) float2 {
    float x, y;
};
struct alignas(16) float4 {
    float x, y, z, w;
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

enum { LANE_WORDS = 6 };
using offers = uint32_t[32][LANE_WORDS];

void run_grid(const void *kernel, const void *argument, dim3 grid, dim3 block, size_t shared_bytes);
uint8_t *shared_memory();

/* Waits for the warp. What each lane offered is valid until the next exchange. */
const offers &exchange(const void *offer, size_t bytes);

} // namespace emulator

int __syncthreads_or(int vote);

inline void __syncthreads() {
    __syncthreads_or(0);
}

inline void __syncwarp() {
    emulator::exchange("", 0);
}

template <typename To, typename From> To same_bits(const From &from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

template <typename T> T __shfl_sync(uint32_t, T value, uint32_t from) {
    return same_bits<T>(emulator::exchange(&value, sizeof value)[from % 32]);
}

template <typename T> T __shfl_xor_sync(uint32_t lanes, T value, uint32_t gap) {
    return __shfl_sync(lanes, value, threadIdx.x ^ gap);
}

inline uint32_t __ballot_sync(uint32_t, uint32_t vote) {
    uint32_t votes = 0, lane = 0;
    for (const auto &offer : emulator::exchange(&vote, sizeof vote))
        votes |= (uint32_t)(offer[0] != 0) << lane++;
    return votes;
}

inline void __threadfence() {
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
}

#define __threadfence_system __threadfence
#define __trap __builtin_trap
#define __popc __builtin_popcount
#define __ffs __builtin_ffs
#define __expf expf
#define __float_as_uint same_bits<uint32_t, float>
#define __uint_as_float same_bits<float, uint32_t>
#define __ldcv __ldg

template <typename T> T __ldg(const T *from) {
    return *from;
}

template <typename T> T min(T a, T b) {
    return b < a ? b : a;
}

template <typename T> T max(T a, T b) {
    return a < b || a != a ? b : a;
}

inline uint32_t atomicAdd(uint32_t *to, uint32_t value) {
    return (*to += value) - value;
}

inline float rsqrtf(float x) {
    return 1 / sqrtf(x);
}

inline float __fdividef(float a, float b) {
    return a / b;
}

inline int __float2int_rn(float x) {
    return x == x ? (int)lrintf(x) : 0;
}

inline uint32_t __funnelshift_r(uint32_t low, uint32_t high, uint32_t shift) {
    return (uint32_t)(((uint64_t)high << 32 | low) >> shift % 32);
}

inline int __dp4a(int a, int b, int sum) {
    for (int shift = 0; shift < 32; shift += 8)
        sum += (int8_t)(a >> shift) * (int8_t)(b >> shift);
    return sum;
}

#endif
