/* The instructions that CUDA C++ has no words for, each with what older cards do instead. */
#ifndef HR_CUDA_PTX_CUH
#define HR_CUDA_PTX_CUH

#include <cuda_fp16.h>
#include <stdint.h>

__device__ inline uint8_t *dynamic_shared() {
    extern __shared__ uint4 all_shared[];
    return (uint8_t *)all_shared;
}

/* From sm_90 on, kernels overlap: one lets the next start, and waits for the last to end before it
 * touches anything that kernels write. */
__device__ inline void let_next_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ inline void await_last() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/* Into the second-level cache. All `members` call it alike. */
__device__ inline void prefetch(const void *address, uint32_t bytes, uint32_t member,
                                uint32_t members) {
    size_t start = (size_t)address & ~(size_t)15;
#if __CUDA_ARCH__ >= 900
    (void)members;
    if (member == 0 && bytes >= 16)
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(bytes & ~15U));
#else
    for (uint32_t at = member * 64; at < bytes; at += members * 64)
        asm volatile("prefetch.global.L2 [%0];" ::"l"(start + at));
#endif
}

__device__ inline uint32_t shared_address(const void *pointer) {
    return (uint32_t)__cvta_generic_to_shared(pointer);
}

/* 16 bytes into shared memory. They are there after await_copies and a barrier. */
__device__ inline void copy_soon(void *to, const void *from) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from));
#else
    *(uint4 *)to = *(const uint4 *)from;
#endif
}

__device__ inline void await_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

/* Four matrices of 8 by 8 halves. Lane 8i + r names row r of matrix i, and lane 4r + c gets its
 * columns 2c and 2c + 1: or those of its transpose. */
template <bool TRANSPOSE> __device__ inline void load_matrices(uint32_t (&to)[4], const void *row) {
    if (TRANSPOSE)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                     : "r"(shared_address(row))
                     : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                     : "r"(shared_address(row))
                     : "memory");
}

/* c[16][8] += a[16][16] * b[16][8], on the tensor cores. Lane 4r + p holds pairs of neighbours:
 *     a: (r, 2p), (r + 8, 2p), (r, 2p + 8), (r + 8, 2p + 8)
 *     b: (2p, r), (2p + 8, r)
 *     c: (r, 2p), (r + 8, 2p) */
__device__ inline void multiply_tiles(float (&c)[4], const uint32_t (&a)[4], uint32_t b0,
                                      uint32_t b1) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
        "{%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
#pragma unroll
    for (int half = 0; half < 2; half++)
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, "
            "{%0, %1, %2, %3};"
            : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
            : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half ? b1 : b0));
#endif
}

__device__ inline uint32_t warp_max(uint32_t value) {
#if __CUDA_ARCH__ >= 800
    return __reduce_max_sync(0xffffffff, value);
#else
    for (int gap = 16; gap; gap /= 2)
        value = max(value, __shfl_xor_sync(0xffffffff, value, gap));
    return value;
#endif
}

/* __byte_perm, without its masking: a nibble of the selector that passes 7 gives its byte's sign,
 * as 0 or 255. */
__device__ inline uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t selector) {
    uint32_t result;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
    return result;
}

__device__ inline uint64_t nanoseconds() {
    uint64_t time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
}

#endif
