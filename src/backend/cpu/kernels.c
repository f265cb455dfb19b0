/* Chooses the instruction set at run time. */
#include "backend/cpu/kernels.h"
#include "base/machine.h"

#include <stdio.h>
#include <strings.h>

static bool always(void) {
    return true;
}

#if defined(__x86_64__)

#include <cpuid.h>

static bool has_avx2(void) {
    unsigned a, b, c, d;
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
           __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
}

static bool has_avx512(void) {
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512vnni");
}

static bool has_amx(void) {
    enum { TILE_AND_INT8 = 3 << 24 };
    unsigned a, b, c, d;
    return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d & TILE_AND_INT8) == TILE_AND_INT8 &&
           hr_request_amx();
}

#endif

/* Each level needs the one before it, and overwrites the kernels that it does better. */
static const struct level {
    const char *name;
    bool (*present)(void);
    void (*fill)(hr_kernels *kernels);
} levels[] = {
    {"scalar", always, hr_scalar_kernels},
#if defined(__x86_64__)
    {"avx2", has_avx2, hr_avx2_kernels},
    {"avx512", has_avx512, hr_avx512_kernels},
    {"amx", has_amx, hr_amx_kernels},
#elif defined(__aarch64__)
    {"neon", hr_has_dot_product, hr_neon_kernels},
#endif
};

const char *hr_isa_name(size_t index) {
    return index < HR_COUNT(levels) ? levels[index].name : NULL;
}

static bool refuse(const char *name, hr_error *err) {
    char known[80] = "auto";
    for (size_t i = 0, at = 4; i < HR_COUNT(levels); i++)
        at += (size_t)snprintf(known + at, sizeof known - at, ", %s", levels[i].name);
    return hr_fail(err, HR_ERROR_ARGUMENT, "unknown instruction set \"%s\"; --isa takes %s", name,
                   known);
}

bool hr_kernels_init(hr_kernels *kernels, const char *most, hr_error *err) {
    size_t count = HR_COUNT(levels);
    if (most && strcasecmp(most, "auto") != 0) {
        while (count && strcasecmp(most, levels[count - 1].name) != 0)
            count--;
        if (!count) return refuse(most, err);
    }
    for (size_t i = 0; i < count && levels[i].present(); i++) {
        levels[i].fill(kernels);
        kernels->name = levels[i].name;
    }
    return true;
}

hr_form hr_input_form(hr_type type) {
    hr_form form = {hr_types[type].block, 1};
    if (type == HR_MLX_MXFP4 || (type >= HR_MLX4_32 && type <= HR_MLX4_128)) form.interleave = 2;
    if (type == HR_Q2_0 || (type >= HR_MLX2_32 && type <= HR_MLX2_128)) form.interleave = 4;
    return form;
}
