/* Halves, and what src/backend/cuda/ptx/ptx.cuh has instructions for. */
#ifndef HR_EMULATOR_PTX_CUH
#define HR_EMULATOR_PTX_CUH

#include <sched.h>

#include "cuda_runtime.h"
#include "quant/half.h"

using __half = uint16_t;

struct alignas(4) __half2 {
    __half x, y;
};

#define __float2half_rn hr_to_f16
#define __half2float hr_from_f16

inline __half2 __floats2half2_rn(float x, float y) {
    return {hr_to_f16(x), hr_to_f16(y)};
}

inline __half2 __float2half2_rn(float x) {
    return __floats2half2_rn(x, x);
}

inline float2 __half22float2(__half2 pair) {
    return {hr_from_f16(pair.x), hr_from_f16(pair.y)};
}

[[gnu::noinline]] inline __half2 __hfma2(__half2 a, __half2 b, __half2 c) {
    float2 x = __half22float2(a), y = __half22float2(b), z = __half22float2(c);
    return __floats2half2_rn(x.x * y.x + z.x, x.y * y.y + z.y);
}

inline __half2 __hmul2(__half2 a, __half2 b) {
    return __hfma2(a, b, {});
}

inline __half2 __hsub2(__half2 a, __half2 b) {
    return __hfma2(b, {0xbc00, 0xbc00}, a);
}

inline uint8_t *dynamic_shared() {
    return emulator::shared_memory();
}

inline void let_next_start() {}
inline void await_last() {}
inline void prefetch(const void *, uint32_t, uint32_t, uint32_t) {}
inline void await_copies() {}

inline void copy_soon(void *to, const void *from) {
    *(uint4 *)to = *(const uint4 *)from;
}

template <bool TRANSPOSE> [[gnu::noinline]] void load_matrices(uint32_t (&to)[4], const void *row) {
    const emulator::offers &rows = emulator::exchange((const uint4 *)row, sizeof(uint4));
    uint32_t r = threadIdx.x % 32 / 4, c = threadIdx.x % 4;
    for (uint32_t i = 0; i < 4; i++) {
        auto turned = [&](uint32_t j) {
            return rows[8 * i + 2 * c + j][r / 2] >> r % 2 * 16 & 0xffff;
        };
        to[i] = TRANSPOSE ? turned(0) | turned(1) << 16 : rows[8 * i + r][c];
    }
}

[[gnu::noinline]] inline void multiply_tiles(float (&c)[4], const uint32_t (&a)[4], uint32_t b0,
                                             uint32_t b1) {
    const uint32_t own[] = {a[0], a[1], a[2], a[3], b0, b1};
    const emulator::offers &all = emulator::exchange(own, sizeof own);
    for (uint32_t i = 0; i < 4; i++) {
        uint32_t row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2 + i % 2;
        for (uint32_t k = 0; k < 8; k++) {
            float2 x = __half22float2(same_bits<__half2>(all[4 * row + k % 4][k / 4 * 2 + i / 2]));
            float2 y = __half22float2(same_bits<__half2>(all[4 * column + k % 4][4 + k / 4]));
            c[i] += x.x * y.x + x.y * y.y;
        }
    }
}

inline uint32_t warp_max(uint32_t value) {
    for (const auto &offer : emulator::exchange(&value, sizeof value))
        value = max(value, offer[0]);
    return value;
}

inline uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t selector) {
    uint32_t result = 0;
    for (int i = 0; i < 4; i++, selector >>= 4) {
        int8_t byte = (int8_t)(((uint64_t)high << 32 | low) >> (selector & 7) * 8);
        result |= (uint32_t)(uint8_t)(selector & 8 ? byte >> 7 : byte) << 8 * i;
    }
    return result;
}

/* Only a kernel that waits for the host asks. */
inline uint64_t nanoseconds() {
    sched_yield();
    return 0;
}

#endif
