/* GGUF's types with blocks of 32 and 64. src/quant says what the bytes mean. */
#include "backend/cpu/simd/unpack.h"

/* d, then m if the type has one. Returns the offset of what follows. */
INLINE int unpack_factors(sink *s, const tile *t) {
    vu word = read_word(t, 0);
    set_d(s, low_half_to_float(word));
    if (s->f.has_min) set_m(s, low_half_to_float(word >> 16));
    return s->f.has_min ? 4 : 2;
}

INLINE void unpack_q4(sink *s, const tile *t) {
    quad packed = read_quad(t, unpack_factors(s, t));
    put(s, 0, nibbles(packed, 0));
    put(s, 1, nibbles(packed, 1));
}

INLINE void unpack_q5(sink *s, const tile *t) {
    int at = unpack_factors(s, t);
    vu fifth = read_word(t, at);
    quad packed = read_quad(t, at + 4);
    UNROLL
    for (int unit = 0; unit < 2; unit++)
        put(s, unit,
            QUAD(i, bits(packed.v[i], 4 * unit, 4, 0) |
                        (bits_to_masks(fifth, 4 * unit + i) & 16 * EACH_BYTE)));
}

INLINE void unpack_q8(sink *s, const tile *t) {
    set_d(s, read_half(t, 0));
    put_bytes(s, t, s->f.bytes - 32);
}

INLINE void unpack_q2_0(sink *s, const tile *t) {
    quad packed = read_quad(t, unpack_factors(s, t));
    UNROLL
    for (int unit = 0; unit < 4; unit++)
        put_crumbs(s, unit, packed.v[unit]);
}

INLINE void unpack_iq4_nl(sink *s, const tile *t) {
    put_levels(s, 0, read_quad(t, unpack_factors(s, t)), level_table(hr_iq4_levels, 128));
}

INLINE void unpack_mxfp4(sink *s, const tile *t) {
    set_d(s, power_of_two(read_word(t, 0)));
    put_levels(s, 0, read_quad(t, 1), level_table(hr_fp4_levels, FP4_ZERO));
}

INTEGER_PRODUCT(q4_0, unpack_q4, .block = 32, .bytes = 18, .top = 15, .zero = 8)
INTEGER_PRODUCT(q4_1, unpack_q4, .block = 32, .bytes = 20, .top = 15, .has_min = true)
INTEGER_PRODUCT(q5_0, unpack_q5, .block = 32, .bytes = 22, .top = 31, .zero = 16)
INTEGER_PRODUCT(q5_1, unpack_q5, .block = 32, .bytes = 24, .top = 31, .has_min = true)
INTEGER_PRODUCT(q8_0, unpack_q8, .block = 32, .bytes = 34, .top = 255, .zero = 128)
INTEGER_PRODUCT(q8_1, unpack_q8, .block = 32, .bytes = 36, .top = 255, .zero = 128)
INTEGER_PRODUCT(q2_0, unpack_q2_0, .block = 64, .bytes = 18, .top = 3, .zero = 1)
INTEGER_PRODUCT(iq4_nl, unpack_iq4_nl, .block = 32, .bytes = 18, .top = 255, .zero = 128)
INTEGER_PRODUCT(mxfp4, unpack_mxfp4, .block = 32, .bytes = 17, .top = 2 * FP4_ZERO,
                .zero = FP4_ZERO)

void ISA(small_products)(hr_kernels *kernels) {
    install(kernels, HR_Q4_0, &q4_0);
    install(kernels, HR_Q4_1, &q4_1);
    install(kernels, HR_Q5_0, &q5_0);
    install(kernels, HR_Q5_1, &q5_1);
    install(kernels, HR_Q8_0, &q8_0);
    install(kernels, HR_Q8_1, &q8_1);
    install(kernels, HR_Q2_0, &q2_0);
    install(kernels, HR_IQ4_NL, &iq4_nl);
    install(kernels, HR_MXFP4, &mxfp4);
}
