#include "quant/kv.h"

#include <math.h>
#include <string.h>

/* The levels are scaled to fill a byte, so that integer products can take them. */
const hr_kv_info hr_kv_infos[HR_KV_TYPES] = {
    {"f16", 16, {0}, 0},
    {"f32", 32, {0}, 0},
    {"q8", 8, {0}, 0},
    {"tq4", 4, {-127, -96, -75, -58, -44, -31, -18, -6, 6, 18, 31, 44, 58, 75, 96, 127}, 2.7326F},
    {"tq3", 3, {-127, -79, -45, -14, 14, 45, 79, 127}, 2.1519F},
    {"tq2", 2, {-127, -38, 38, 127}, 1.5104F},
};

static size_t group_of(size_t size) {
    return size & -size;
}

static void flip_and_shrink(float *x, size_t size) {
    float gain = 1 / sqrtf((float)group_of(size));
    const float gains[] = {gain, -gain};
    uint64_t bits = HR_KV_SIGN_SEED;
    for (size_t i = 0; i < size; i++) {
        if (i % 32 == 0) bits = bits * HR_KV_SIGN_FACTOR + HR_KV_SIGN_STEP;
        x[i] *= gains[bits >> (32 + i % 32) & 1];
    }
}

static void hadamard(float *x, size_t size) {
    typedef float four __attribute__((vector_size(16), aligned(4), may_alias));
    for (size_t gap = 1; gap < group_of(size); gap *= 2)
        for (size_t i = 0; i < size; i = (i + (gap < 4 ? 1 : 4) + gap) & ~gap) {
            if (gap < 4) {
                float a = x[i], b = x[i + gap];
                x[i] = a + b;
                x[i + gap] = a - b;
            } else {
                four a = *(four *)(x + i), b = *(four *)(x + i + gap);
                *(four *)(x + i) = a + b;
                *(four *)(x + i + gap) = a - b;
            }
        }
}

void hr_kv_rotate(float *x, size_t size) {
    flip_and_shrink(x, size);
    hadamard(x, size);
}

void hr_kv_rotate_back(float *x, size_t size) {
    hadamard(x, size);
    flip_and_shrink(x, size);
}

static uint8_t nearest_code(const hr_kv_info *info, float level) {
    unsigned code = 0;
    for (unsigned step = 1U << (info->bits - 1); step; step /= 2)
        code +=
            step * (2 * level > (float)(info->levels[code + step - 1] + info->levels[code + step]));
    return (uint8_t)code;
}

float hr_kv_encode(hr_kv_type type, const float *x, size_t size, uint8_t *codes) {
    float squares = 0, largest = 0;
    for (size_t i = 0; i < size; i++) {
        squares += x[i] * x[i];
        largest = HR_MAX(largest, fabsf(x[i]));
    }
    memset(codes, 0, size);
    if (!isfinite(squares)) return NAN;
    if (squares < 1e-30F) return 0;

    float gain =
        127 /
        (type == HR_KV_Q8 ? largest : hr_kv_infos[type].top_level * sqrtf(squares / (float)size));
    int level_squares = 0;
    for (size_t i = 0; i < size; i++) {
        codes[i] = type == HR_KV_Q8 ? (uint8_t)lrintf(x[i] * gain)
                                    : nearest_code(&hr_kv_infos[type], x[i] * gain);
        level_squares += hr_kv_level(type, codes[i]) * hr_kv_level(type, codes[i]);
    }
    /* Rounding to levels shortens a vector, and would so flatten every softmax. */
    return sqrtf(squares / (float)level_squares);
}
