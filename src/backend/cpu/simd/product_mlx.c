/* MLX's types: a stream of bits, with scales and biases in planes of their own. */
#include "backend/cpu/simd/unpack.h"

/* Two words of 4-bit codes are a unit, for an input with an interleave of 2. */
INLINE quad interleaved_nibbles(quad packed, int half) {
    return QUAD(i, bits(packed.v[2 * half + i / 2], i % 2 * 4, 4, 0));
}

/* Codes 4 * index and the next three of a stream that may cross from one word into the next. */
INLINE vu from_stream(const quad words[2], int width, int index) {
    int word = 4 * width * index / 32, from = 4 * width * index % 32;
    vu field = words[word / 4].v[word % 4] >> from;
    if (from + 4 * width > 32) field |= words[(word + 1) / 4].v[(word + 1) % 4] << (32 - from);
    return fields_to_bytes(field, width);
}

INLINE void unpack_affine(sink *s, const tile *t) {
    int width = 8 * s->f.bytes / s->f.block;
    set_d(s, t->factors->d);
    set_m(s, t->factors->m);
    if (width == 8) {
        put_bytes(s, t, 0);
        return;
    }
    UNROLL
    for (int unit = 0; unit < s->f.block / 16; unit++) {
        int at = unit / 2 * 4 * width; /* 32 codes fill whole words */
        quad words[2] = {read_quad(t, at), read_quad(t, at + 16)};
        if (width == 2)
            put_crumbs(s, unit, read_quad(t, unit / 4 * 16).v[unit % 4]);
        else if (width == 4)
            put(s, unit, interleaved_nibbles(words[0], unit % 2));
        else
            put(s, unit, QUAD(i, from_stream(words, width, unit % 2 * 4 + i)));
    }
}

INLINE void unpack_mxfp4(sink *s, const tile *t) {
    set_d(s, t->factors->d);
    quad packed = read_quad(t, 0);
    UNROLL
    for (int unit = 0; unit < 2; unit++)
        put(s, unit,
            look_up(level_table(hr_fp4_levels, FP4_ZERO), interleaved_nibbles(packed, unit)));
}

#define AFFINE_PRODUCT(width, size)                                                                \
    INTEGER_PRODUCT(mlx##width##_##size, unpack_affine, .block = (size),                           \
                    .bytes = (width) * (size) / 8, .top = (1 << (width)) - 1, .has_min = true)
#define AFFINE_ENTRY(width, size) install(kernels, HR_MLX##width##_##size, &mlx##width##_##size);
#define EACH_GROUP(DO, width) DO(width, 32) DO(width, 64) DO(width, 128)
#define EACH_AFFINE(DO)                                                                            \
    EACH_GROUP(DO, 2)                                                                              \
    EACH_GROUP(DO, 3) EACH_GROUP(DO, 4) EACH_GROUP(DO, 5) EACH_GROUP(DO, 6) EACH_GROUP(DO, 8)

EACH_AFFINE(AFFINE_PRODUCT)
INTEGER_PRODUCT(mxfp4, unpack_mxfp4, .block = 32, .bytes = 16, .top = 2 * FP4_ZERO,
                .zero = FP4_ZERO)

void ISA(mlx_products)(hr_kernels *kernels) {
    EACH_AFFINE(AFFINE_ENTRY)
    install(kernels, HR_MLX_MXFP4, &mxfp4);
}
