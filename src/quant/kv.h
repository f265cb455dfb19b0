/* How attention stores a head's key or value: as floats, or as a scale and a code for each value.
 *
 * A vector is rotated before it is coded, which spreads its outliers and leaves values that are
 * nearly normal. Dot products do not change, so attention rotates the query too, and turns only its
 * result back. The narrow types are TurboQuant (arXiv 2504.19874): each code is the nearest of the
 * Lloyd-Max levels of a normal distribution.
 */
#ifndef HR_QUANT_KV_H
#define HR_QUANT_KV_H

#include "base/basics.h"

typedef enum hr_kv_type {
    HR_KV_F16,
    HR_KV_F32,
    HR_KV_Q8,
    HR_KV_TQ4,
    HR_KV_TQ3,
    HR_KV_TQ2,
    HR_KV_TYPES
} hr_kv_type;

typedef struct hr_kv_types {
    hr_kv_type keys, values;
} hr_kv_types;

typedef struct hr_kv_info {
    const char *name;
    uint8_t bits;
    int8_t levels[16]; /* ascending, of a type narrower than a byte */
    float top_level;   /* in standard deviations */
} hr_kv_info;

extern const hr_kv_info hr_kv_infos[HR_KV_TYPES];

static inline bool hr_kv_is_coded(hr_kv_type type) {
    return type >= HR_KV_Q8;
}

static inline int hr_kv_level(hr_kv_type type, uint8_t code) {
    return type == HR_KV_Q8 ? (int8_t)code : hr_kv_infos[type].levels[code];
}

/* Only a rotation that mixes the whole of a long vector makes its values normal. */
static inline bool hr_kv_suits(hr_kv_type type, size_t size) {
    return type < HR_KV_TQ4 || (size >= 16 && (size & (size - 1)) == 0);
}

/* The flips are the high halves of this generator's numbers. Saved states depend on them. */
#define HR_KV_SIGN_SEED 0x9e3779b97f4a7c15U
#define HR_KV_SIGN_FACTOR 6364136223846793005U
#define HR_KV_SIGN_STEP 1442695040888963407U

/* Fixed sign flips, then a Hadamard transform of each group; that is the largest power of two that
 * divides the size. */
void hr_kv_rotate(float *x, size_t size);
void hr_kv_rotate_back(float *x, size_t size);

/* Codes a rotated vector. Returns what multiplies its levels, which keeps a NaN. */
float hr_kv_encode(hr_kv_type type, const float *x, size_t size, uint8_t *codes);

#endif
