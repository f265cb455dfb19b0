/* GGUF's types with blocks of 256 and no grid. src/quant says what the bytes mean. */
#include "backend/cpu/simd/unpack.h"

INLINE void set_d_and_min(sink *s, vu word) {
    set_d(s, low_half_to_float(word));
    set_m(s, -low_half_to_float(word >> 16));
}

INLINE void unpack_q2_k(sink *s, const tile *t) {
    set_d_and_min(s, read_word(t, 80));
    quad scales = read_quad(t, 0);
    UNROLL
    for (int k = 0; k < 4; k++) {
        set_scales(s, k, bits(scales.v[k], 0, 4, 0));
        set_mins(s, k, bits(scales.v[k], 4, 4, 0));
    }
    UNROLL
    for (int k = 0; k < 4; k++) {
        quad packed = read_quad(t, 16 + 16 * k);
        UNROLL
        for (int j = 0; j < 4; j++)
            put(s, k / 2 * 8 + 2 * j + k % 2, QUAD(i, bits(packed.v[i], 2 * j, 2, 0)));
    }
}

INLINE void unpack_q3_k(sink *s, const tile *t) {
    quad head = read_quad(t, 96);
    set_d(s, low_half_to_float(head.v[3]));
    UNROLL
    for (int k = 0; k < 4; k++)
        set_scales(
            s, k,
            add_to_bytes(bits(head.v[k % 2], k / 2 * 4, 4, 0) | bits(head.v[2], 2 * k, 2, 4), -32));
    UNROLL
    for (int half = 0; half < 2; half++) {
        quad third = read_quad(t, 16 * half);
        UNROLL
        for (int h = 0; h < 2; h++) {
            quad packed = read_quad(t, 32 + 32 * h + 16 * half);
            UNROLL
            for (int j = 0; j < 4; j++)
                put(s, 8 * h + 2 * j + half,
                    QUAD(i, bits(packed.v[i], 2 * j, 2, 0) | bits(third.v[i], 4 * h + j, 1, 2)));
        }
    }
}

/* The first 16 bytes of Q4_K and Q5_K: eight scales and eight minimums of 6 bits. */
INLINE void unpack_six_bit_head(sink *s, const tile *t) {
    quad head = read_quad(t, 0);
    set_d_and_min(s, head.v[0]);
    set_scales(s, 0, bits(head.v[1], 0, 6, 0));
    set_scales(s, 1, bits(head.v[3], 0, 4, 0) | bits(head.v[1], 6, 2, 4));
    set_mins(s, 0, bits(head.v[2], 0, 6, 0));
    set_mins(s, 1, bits(head.v[3], 4, 4, 0) | bits(head.v[2], 6, 2, 4));
}

INLINE void unpack_q4_k(sink *s, const tile *t) {
    unpack_six_bit_head(s, t);
    UNROLL
    for (int k = 0; k < 8; k++) {
        quad packed = read_quad(t, 16 + 16 * k);
        put(s, k / 2 * 4 + k % 2, nibbles(packed, 0));
        put(s, k / 2 * 4 + k % 2 + 2, nibbles(packed, 1));
    }
}

INLINE void unpack_q5_k(sink *s, const tile *t) {
    unpack_six_bit_head(s, t);
    UNROLL
    for (int half = 0; half < 2; half++) {
        quad fifth = read_quad(t, 16 + 16 * half);
        UNROLL
        for (int k = 0; k < 4; k++) {
            quad packed = read_quad(t, 48 + 32 * k + 16 * half);
            UNROLL
            for (int b = 2 * k; b < 2 * k + 2; b++)
                put(s, 2 * b + half,
                    QUAD(i, bits(packed.v[i], b % 2 * 4, 4, 0) | bits(fifth.v[i], b, 1, 4)));
        }
    }
}

INLINE void unpack_q6_k(sink *s, const tile *t) {
    set_d(s, low_half_to_float(read_quad(t, 194).v[3] >> 16));
    quad scales = read_quad(t, 192);
    UNROLL
    for (int k = 0; k < 4; k++)
        set_scales(s, k, scales.v[k]);
    UNROLL
    for (int k = 0; k < 4; k++) {
        int h = k / 2, half = k % 2;
        quad high = read_quad(t, 128 + 16 * k);
        UNROLL
        for (int side = 0; side < 2; side++) {
            quad low = read_quad(t, 64 * h + 32 * side + 16 * half);
            UNROLL
            for (int j = side; j < 4; j += 2)
                put(s, 8 * h + 2 * j + half,
                    QUAD(i, bits(low.v[i], j / 2 * 4, 4, 0) | bits(high.v[i], 2 * j, 2, 4)));
        }
    }
}

INLINE void unpack_q8_k(sink *s, const tile *t) {
    set_d(s, (vf)read_word(t, 0));
    put_bytes(s, t, 4);
}

INLINE void unpack_iq4_xs(sink *s, const tile *t) {
    quad head = read_quad(t, 0);
    set_d(s, low_half_to_float(head.v[0]));
    UNROLL
    for (int k = 0; k < 2; k++) {
        vu low = fields_to_bytes(head.v[1] >> 16 * k, 4);
        vu high = fields_to_bytes(head.v[0] >> (16 + 8 * k), 2);
        set_scales(s, k, add_to_bytes(low | high << 4, -32));
    }
    UNROLL
    for (int b = 0; b < 8; b++)
        put_levels(s, 2 * b, read_quad(t, 8 + 16 * b), level_table(hr_iq4_levels, 128));
}

INTEGER_PRODUCT(q2_k, unpack_q2_k, .block = 256, .bytes = 84, .group = 16, .top = 3,
                .has_min = true)
INTEGER_PRODUCT(q3_k, unpack_q3_k, .block = 256, .bytes = 110, .group = 16, .top = 7, .zero = 4)
INTEGER_PRODUCT(q4_k, unpack_q4_k, .block = 256, .bytes = 144, .group = 32, .top = 15,
                .has_min = true)
INTEGER_PRODUCT(q5_k, unpack_q5_k, .block = 256, .bytes = 176, .group = 32, .top = 31,
                .has_min = true)
INTEGER_PRODUCT(q6_k, unpack_q6_k, .block = 256, .bytes = 210, .group = 16, .top = 63, .zero = 32)
INTEGER_PRODUCT(q8_k, unpack_q8_k, .block = 256, .bytes = 292, .top = 255, .zero = 128)
INTEGER_PRODUCT(iq4_xs, unpack_iq4_xs, .block = 256, .bytes = 136, .group = 32, .top = 255,
                .zero = 128)

void ISA(k_products)(hr_kernels *kernels) {
    install(kernels, HR_Q2_K, &q2_k);
    install(kernels, HR_Q3_K, &q3_k);
    install(kernels, HR_Q4_K, &q4_k);
    install(kernels, HR_Q5_K, &q5_k);
    install(kernels, HR_Q6_K, &q6_k);
    install(kernels, HR_Q8_K, &q8_k);
    install(kernels, HR_IQ4_XS, &iq4_xs);
}
