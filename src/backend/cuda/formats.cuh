/* Every weight type, as kernels read it. src/quant defines the formats.
 *
 * A piece is 32 values of a row: two groups of 16 that lie GAP groups apart, so that one load
 * brings both. Each group has signed bytes, a scale and a minimum, which includes any zero point.
 * A piece is named by which eight pieces it is among, and its place there. Float types are read 8
 * values at a time. Loads may run a few bytes past a plane.
 */
#ifndef HR_CUDA_FORMATS_CUH
#define HR_CUDA_FORMATS_CUH

#include "backend/cuda/kernel.cuh"

using matrix = hr_cuda_matrix;

constexpr uint32_t GROUP = 16, PIECE = 32;

struct piece {
    uint32_t code[2][4];
    float scale[2], min[2];
};

template <typename Format> __device__ inline uint32_t group_of(uint32_t index, uint32_t which) {
    return index / Format::GAP * 2 * Format::GAP + index % Format::GAP + which * Format::GAP;
}

/* ---- Loads --------------------------------------------------------------------------------- */

/* An address that is some words past one of unknown alignment, which its loads then share. */
struct skewed {
    const uint32_t *words;
    uint32_t shift;

    __device__ skewed(const uint8_t *from, uint32_t offset)
        : words((const uint32_t *)(from - (size_t)from % 4) + offset / 4),
          shift(8 * (uint32_t)(size_t)from) {}
};

template <int ALIGNMENT, int WORDS>
__device__ inline void load_words(uint32_t (&to)[WORDS], skewed from) {
    uint32_t around[WORDS + 1];
    UNROLL
    for (int i = 0; i <= WORDS; i++)
        around[i] = __ldg(from.words + i);
    UNROLL
    for (int i = 0; i < WORDS; i++)
        to[i] = __funnelshift_r(around[i], around[i + 1], from.shift);
}

template <int ALIGNMENT, int WORDS>
__device__ inline void load_words(uint32_t (&to)[WORDS], const uint8_t *from) {
    if constexpr (ALIGNMENT % 16 == 0 && WORDS == 4) {
        uint4 all = __ldg((const uint4 *)from);
        to[0] = all.x, to[1] = all.y, to[2] = all.z, to[3] = all.w;
    } else if constexpr (ALIGNMENT % 8 == 0 && WORDS % 2 == 0) {
        UNROLL
        for (int i = 0; i < WORDS; i += 2) {
            uint2 two = __ldg((const uint2 *)from + i / 2);
            to[i] = two.x, to[i + 1] = two.y;
        }
    } else if constexpr (ALIGNMENT % 4 == 0) {
        UNROLL
        for (int i = 0; i < WORDS; i++)
            to[i] = __ldg((const uint32_t *)from + i);
    } else {
        load_words<ALIGNMENT>(to, skewed(from, 0));
    }
}

template <int ALIGNMENT> __device__ inline uint32_t load_word(const uint8_t *from) {
    uint32_t word[1];
    load_words<ALIGNMENT>(word, from);
    return word[0];
}

__device__ inline uint32_t load_u16(const uint8_t *from) {
    return __ldg((const uint16_t *)from);
}

__device__ inline float load_half(const uint8_t *from) {
    return unpack_halves(load_u16(from)).x;
}

__device__ inline float load_scale(const matrix &m, hr_plane plane, size_t index) {
    if (m.scale_type == HR_F32) return __ldg((const float *)m.plane[plane] + index);
    uint32_t bits = load_u16(m.plane[plane] + 2 * index);
    return m.scale_type == HR_F16 ? unpack_halves(bits).x : __uint_as_float(bits << 16);
}

__device__ inline const uint8_t *codes_of(const matrix &m, uint32_t row) {
    return m.plane[HR_CODES] + (size_t)row * m.row_bytes;
}

/* ---- Bits ---------------------------------------------------------------------------------- */

constexpr uint32_t EACH_BYTE = 0x01010101;

/* The lowest four fields, each into a byte. */
template <int BITS> __device__ inline uint32_t spread(uint32_t fields) {
    if constexpr (BITS == 1) return (fields & 15) * 0x00204081 & EACH_BYTE;
    constexpr uint32_t PAIR = (1U << 2 * BITS) - 1, FIRSTS = ((1U << BITS) - 1) * 0x00010001;
    uint32_t pairs = (fields & PAIR) | (fields >> 2 * BITS & PAIR) << 16;
    return (pairs & FIRSTS) | (pairs >> BITS & FIRSTS) << 8;
}

/* No magnitude is 0, so nothing carries. */
__device__ inline uint32_t with_signs(uint32_t magnitudes, uint32_t signs) {
    uint32_t ones = spread<1>(signs);
    return (magnitudes ^ ones * 255) + ones;
}

/* Seven stored signs, and an eighth that makes their parity even. */
__device__ inline uint32_t even_signs(uint32_t bits) {
    return (bits & 127) | (__popc(bits & 127) & 1) << 7;
}

template <int ALIGNMENT, typename Address>
__device__ inline void load_nibbles(piece &p, Address from) {
    uint32_t words[4];
    load_words<ALIGNMENT>(words, from);
    UNROLL
    for (int i = 0; i < 4; i++) {
        p.code[0][i] = words[i] & 15 * EACH_BYTE;
        p.code[1][i] = words[i] >> 4 & 15 * EACH_BYTE;
    }
}

template <int ALIGNMENT>
__device__ inline void load_levels(piece &p, const matrix &m, const uint8_t *from) {
    uint32_t words[4], levels[4];
    load_words<ALIGNMENT>(words, from);
    load_words<16>(levels, m.table);
    UNROLL
    for (int i = 0; i < 4; i++) {
        uint32_t first = look_up(levels, words[i]), second = look_up(levels, words[i] >> 16);
        p.code[0][i] = pick_bytes(first, second, 0x6420);
        p.code[1][i] = pick_bytes(first, second, 0x7531);
    }
}

/* Adds BITS bits of each byte, from `shift` on for the first group and STEP further for the second,
 * above the codes' lowest PLACE. */
template <int ALIGNMENT, int BITS, int STEP, int PLACE, typename Address>
__device__ inline void add_stripes(piece &p, Address from, uint32_t shift) {
    uint32_t words[4];
    load_words<ALIGNMENT>(words, from);
    UNROLL
    for (int i = 0; i < 8; i++) {
        uint32_t turned = __funnelshift_r(words[i % 4], words[i % 4], shift + i / 4 * STEP - PLACE);
        uint32_t bits = turned & ((1 << BITS) - 1) * EACH_BYTE << PLACE;
        p.code[i / 4][i % 4] = PLACE ? p.code[i / 4][i % 4] | bits : bits;
    }
}

/* 32 fields, lowest bit first. */
template <int ALIGNMENT, int BITS>
__device__ inline void load_fields(piece &p, const uint8_t *from) {
    uint32_t words[BITS];
    load_words<ALIGNMENT>(words, from);
    UNROLL
    for (int i = 0; i < 8; i++) {
        int at = 4 * BITS * i / 32, shift = 4 * BITS * i % 32;
        if constexpr (BITS == 8)
            p.code[i / 4][i % 4] = words[i];
        else
            p.code[i / 4][i % 4] =
                spread<BITS>(__funnelshift_r(words[at], words[(at + 1) % BITS], shift));
    }
}

__device__ inline void set_scales(piece &p, float first, float second, float zero_point = 0) {
    p.scale[0] = first, p.min[0] = -zero_point * first;
    p.scale[1] = second, p.min[1] = -zero_point * second;
}

__device__ inline void set_factors(piece &p, float scale, float min) {
    p.scale[0] = p.scale[1] = scale;
    p.min[0] = p.min[1] = min;
}

/* 2^(x - 128): half of an E8M0 scale, since the levels of FP4 are doubled. */
__device__ inline float half_e8m0(uint32_t x) {
    return __uint_as_float(x < 2 ? 0x00200000U << x : (x - 1) << 23);
}

/* ---- Formats. `load` gets the piece's block, and its number in that. ------------------------ */

template <uint32_t BYTES_, uint32_t PIECES, uint32_t GAP_, bool HAS_MIN_, typename Format>
struct gguf_format {
    static constexpr bool IS_FLOAT = false, HAS_MIN = HAS_MIN_;
    static constexpr uint32_t BYTES = BYTES_, GAP = GAP_;
    __device__ static piece load_piece(const matrix &m, uint32_t row, uint32_t eight, uint32_t q) {
        piece p;
        Format::load(p, m, codes_of(m, row) + q / PIECES * BYTES + eight * (8 / PIECES * BYTES),
                     q % PIECES);
        return p;
    }
};

#define GGUF_FORMAT(name, bytes, pieces, gap, has_min)                                             \
    struct name : gguf_format<bytes, pieces, gap, has_min, name> {                                 \
        __device__ static void load(piece &p, const matrix &m, const uint8_t *block, uint32_t q);  \
    };                                                                                             \
    __device__ inline void name::load(piece &p, [[maybe_unused]] const matrix &m,                  \
                                      const uint8_t *block, [[maybe_unused]] uint32_t q)

GGUF_FORMAT(q4_0, 18, 1, 1, true) {
    load_nibbles<BYTES>(p, block + 2);
    set_scales(p, load_half(block), load_half(block), 8);
}

GGUF_FORMAT(q4_1, 20, 1, 1, true) {
    load_nibbles<BYTES>(p, block + 4);
    set_factors(p, load_half(block), load_half(block + 2));
}

template <int ALIGNMENT> __device__ inline void load_five_bits(piece &p, const uint8_t *from) {
    uint32_t fifths = load_word<ALIGNMENT>(from);
    load_nibbles<ALIGNMENT>(p, from + 4);
    UNROLL
    for (int i = 0; i < 8; i++)
        p.code[i / 4][i % 4] |= spread<1>(fifths >> 4 * i) << 4;
}

GGUF_FORMAT(q5_0, 22, 1, 1, true) {
    load_five_bits<2>(p, block + 2);
    set_scales(p, load_half(block), load_half(block), 16);
}

GGUF_FORMAT(q5_1, 24, 1, 1, true) {
    load_five_bits<4>(p, block + 4);
    set_factors(p, load_half(block), load_half(block + 2));
}

GGUF_FORMAT(q8_0, 34, 1, 1, false) {
    load_fields<BYTES, 8>(p, block + 2);
    set_factors(p, load_half(block), 0);
}

GGUF_FORMAT(q8_1, 36, 1, 1, false) {
    load_fields<BYTES, 8>(p, block + 4);
    set_factors(p, load_half(block), 0);
}

GGUF_FORMAT(q2_0, 18, 2, 1, true) {
    load_fields<BYTES, 2>(p, block + 2 + 8 * q);
    set_scales(p, load_half(block), load_half(block), 1);
}

GGUF_FORMAT(iq4_nl, 18, 1, 1, false) {
    load_levels<BYTES>(p, m, block + 2);
    set_factors(p, load_half(block), 0);
}

GGUF_FORMAT(mxfp4, 17, 1, 1, false) {
    load_levels<BYTES>(p, m, block + 1);
    set_factors(p, half_e8m0(__ldg(block)), 0);
}

GGUF_FORMAT(q2_k, 84, 8, 2, true) {
    add_stripes<BYTES, 2, 2, 0>(p, block + 16 + q / 4 * 32 + q % 2 * 16, q / 2 % 2 * 4);
    float2 d = unpack_halves(load_word<BYTES>(block + 80));
    uint32_t scales = load_word<BYTES>(block + q / 2 * 4) >> q % 2 * 8;
    UNROLL
    for (int i = 0; i < 2; i++) {
        p.scale[i] = d.x * (float)(scales >> 16 * i & 15);
        p.min[i] = -d.y * (float)(scales >> (16 * i + 4) & 15);
    }
}

GGUF_FORMAT(q3_k, 110, 8, 2, true) {
    add_stripes<BYTES, 2, 2, 0>(p, skewed(block, 32 + q / 4 * 32 + q % 2 * 16), q / 2 % 2 * 4);
    add_stripes<BYTES, 1, 1, 2>(p, skewed(block, q % 2 * 16), q / 2 * 2);
    uint32_t low = load_word<BYTES>(block + 96 + q / 2 % 2 * 4) >> (q % 2 * 8 + q / 4 * 4);
    uint32_t high = load_word<BYTES>(block + 104) >> (q % 2 * 8 + q / 2 * 2);
    uint32_t scales = (low & 0x000f000f) | (high & 0x00030003) << 4;
    float d = load_half(block + 108);
    set_scales(p, d * (float)((int)(scales & 63) - 32), d * (float)((int)(scales >> 16) - 32), 4);
}

__device__ inline void load_scales_and_mins(piece &p, const uint8_t *block, uint32_t q) {
    uint32_t head[4], shift = q / 2 % 2 * 16;
    load_words<16>(head, block);
    uint32_t scales = head[1] >> shift, mins = head[2] >> shift, nibbles = head[3] >> shift;
    scales = q < 4 ? scales & 0x3f3f : (nibbles & 0x0f0f) | (scales >> 2 & 0x3030);
    mins = q < 4 ? mins & 0x3f3f : (nibbles >> 4 & 0x0f0f) | (mins >> 2 & 0x3030);
    float2 d = unpack_halves(head[0]);
    p.scale[0] = d.x * (float)(scales & 255), p.min[0] = -d.y * (float)(mins & 255);
    p.scale[1] = d.x * (float)(scales >> 8), p.min[1] = -d.y * (float)(mins >> 8);
}

GGUF_FORMAT(q4_k, 144, 8, 2, true) {
    load_nibbles<BYTES>(p, block + 16 + 16 * q);
    load_scales_and_mins(p, block, q);
}

GGUF_FORMAT(q5_k, 176, 8, 2, true) {
    load_nibbles<BYTES>(p, block + 48 + 16 * q);
    add_stripes<BYTES, 1, 1, 4>(p, block + 16 + q % 2 * 16, q / 2 * 2);
    load_scales_and_mins(p, block, q);
}

GGUF_FORMAT(q6_k, 210, 8, 4, true) {
    load_nibbles<BYTES>(p, skewed(block, 16 * q));
    add_stripes<BYTES, 2, 4, 4>(p, skewed(block, 128 + q / 4 * 32 + q % 2 * 16), q / 2 % 2 * 2);
    const int8_t *scales = (const int8_t *)block + 192 + q / 4 * 8 + q % 4;
    float d = load_half(block + 208);
    set_scales(p, d * (float)__ldg(scales), d * (float)__ldg(scales + 4), 32);
}

GGUF_FORMAT(q8_k, 292, 8, 1, false) {
    load_fields<BYTES, 8>(p, block + 4 + 32 * q);
    set_factors(p, __ldg((const float *)block), 0);
}

GGUF_FORMAT(iq4_xs, 136, 8, 1, false) {
    uint32_t head[2];
    load_words<BYTES>(head, block);
    load_levels<BYTES>(p, m, block + 8 + 16 * q);
    int scale = (int)((head[1] >> 4 * q & 15) | (head[0] >> (16 + 2 * q) & 3) << 4) - 32;
    set_factors(p, unpack_halves(head[0]).x * (float)scale, 0);
}

/* In the grid types a piece is four runs of 8 values, and a stored scale s stands for 2s + 1. */
__device__ inline void set_grid_scales(piece &p, float d, uint32_t first, uint32_t second,
                                       float zero_point = 0) {
    set_scales(p, d * (float)(2 * first + 1), d * (float)(2 * second + 1), zero_point);
}

__device__ inline void set_run(piece &p, int run, uint2 magnitudes, uint32_t signs) {
    p.code[run / 2][run % 2 * 2] = with_signs(magnitudes.x, signs);
    p.code[run / 2][run % 2 * 2 + 1] = with_signs(magnitudes.y, signs >> 4);
}

__device__ inline uint2 wide_entry(const matrix &m, uint32_t index) {
    return __ldg((const uint2 *)m.table + index);
}

__device__ inline uint2 two_entries(const matrix &m, uint32_t first, uint32_t second) {
    return {__ldg((const uint32_t *)m.table + first), __ldg((const uint32_t *)m.table + second)};
}

/* Its codes are the values plus 9. */
__device__ inline void set_iq1_run(piece &p, int run, uint2 entry, bool lowered) {
    p.code[run / 2][run % 2 * 2] = entry.x + (lowered ? 0 : 2 * EACH_BYTE);
    p.code[run / 2][run % 2 * 2 + 1] = entry.y + (lowered ? 0 : 2 * EACH_BYTE);
}

GGUF_FORMAT(iq1_s, 50, 8, 1, true) {
    uint32_t low = load_word<BYTES>(block + 2 + 4 * q), word = load_u16(block + 34 + 2 * q);
    UNROLL
    for (int r = 0; r < 4; r++)
        set_iq1_run(p, r, wide_entry(m, (low >> 8 * r & 255) | (word >> 3 * r & 7) << 8),
                    word >> 15);
    set_grid_scales(p, load_half(block) / 8, word >> 12 & 7, word >> 12 & 7, 9);
}

GGUF_FORMAT(iq1_m, 56, 8, 1, true) {
    uint32_t low = load_word<BYTES>(block + 4 * q), high = load_u16(block + 32 + 2 * q), tail[2];
    load_words<BYTES>(tail, block + 48);
    UNROLL
    for (int r = 0; r < 4; r++)
        set_iq1_run(p, r, wide_entry(m, (low >> 8 * r & 255) | (high >> 4 * r & 7) << 8),
                    high >> (4 * r + 3) & 1);
    uint32_t d = (tail[0] >> 12 & 15) | (tail[0] >> 24 & 0xf0) | (tail[1] >> 4 & 0xf00) |
                 (tail[1] >> 16 & 0xf000);
    uint32_t scales = (q < 4 ? tail[0] : tail[1]) >> (q / 2 % 2 * 16 + q % 2 * 6);
    set_grid_scales(p, unpack_halves(d).x / 8, scales & 7, scales >> 3 & 7, 9);
}

GGUF_FORMAT(iq2_xxs, 66, 8, 1, false) {
    uint32_t words[2];
    load_words<BYTES>(words, block + 2 + 8 * q);
    UNROLL
    for (int r = 0; r < 4; r++)
        set_run(p, r, wide_entry(m, words[0] >> 8 * r & 255), even_signs(words[1] >> 7 * r));
    set_grid_scales(p, load_half(block) / 8, words[1] >> 28, words[1] >> 28);
}

GGUF_FORMAT(iq2_xs, 74, 8, 1, false) {
    uint32_t words[2], scales = __ldg(block + 66 + q);
    load_words<BYTES>(words, block + 2 + 8 * q);
    UNROLL
    for (int r = 0; r < 4; r++) {
        uint32_t word = words[r / 2] >> r % 2 * 16;
        set_run(p, r, wide_entry(m, word & 511), even_signs(word >> 9));
    }
    set_grid_scales(p, load_half(block) / 8, scales & 15, scales >> 4);
}

GGUF_FORMAT(iq2_s, 82, 8, 1, false) {
    uint32_t low = load_word<BYTES>(block + 2 + 4 * q), high = __ldg(block + 66 + q);
    uint32_t signs = load_word<BYTES>(block + 34 + 4 * q), scales = __ldg(block + 74 + q);
    UNROLL
    for (int r = 0; r < 4; r++)
        set_run(p, r, wide_entry(m, (low >> 8 * r & 255) | (high >> 2 * r & 3) << 8),
                signs >> 8 * r);
    set_grid_scales(p, load_half(block) / 8, scales & 15, scales >> 4);
}

GGUF_FORMAT(iq3_xxs, 98, 8, 1, false) {
    uint32_t indices[2], word = load_word<BYTES>(block + 66 + 4 * q);
    load_words<BYTES>(indices, block + 2 + 8 * q);
    UNROLL
    for (int r = 0; r < 4; r++) {
        uint32_t pair = indices[r / 2] >> r % 2 * 16;
        set_run(p, r, two_entries(m, pair & 255, pair >> 8 & 255), even_signs(word >> 7 * r));
    }
    set_grid_scales(p, load_half(block) / 4, word >> 28, word >> 28);
}

GGUF_FORMAT(iq3_s, 110, 8, 1, false) {
    uint32_t indices[2], high = __ldg(block + 66 + q), signs = load_word<BYTES>(block + 74 + 4 * q);
    uint32_t scale = __ldg(block + 106 + q / 2) >> q % 2 * 4 & 15;
    load_words<BYTES>(indices, block + 2 + 8 * q);
    UNROLL
    for (int r = 0; r < 4; r++) {
        uint32_t pair = indices[r / 2] >> r % 2 * 16, bits = high >> 2 * r;
        set_run(p, r,
                two_entries(m, (pair & 255) | (bits & 1) << 8, (pair >> 8 & 255) | (bits & 2) << 7),
                signs >> 8 * r);
    }
    set_grid_scales(p, load_half(block), scale, scale);
}

#undef GGUF_FORMAT

template <int BITS> struct mlx {
    static constexpr bool IS_FLOAT = false, HAS_MIN = true;
    static constexpr uint32_t GAP = 1;
    __device__ static piece load_piece(const matrix &m, uint32_t row, uint32_t eight, uint32_t q) {
        piece p;
        uint32_t index = 8 * eight + q;
        load_fields<4 * BITS, BITS>(p, codes_of(m, row) + index * 4 * BITS);
        size_t block = (size_t)row * (m.cols >> m.block_shift) + (index * PIECE >> m.block_shift);
        float scale = load_scale(m, HR_SCALES, block), bias = load_scale(m, HR_BIASES, block);
        UNROLL
        for (int i = 0; i < (BITS == 8 ? 8 : 0); i++)
            p.code[i / 4][i % 4] ^= 128 * EACH_BYTE;
        set_factors(p, scale, BITS == 8 ? bias + 128 * scale : bias);
        return p;
    }
};

struct mlx_mxfp4 {
    static constexpr bool IS_FLOAT = false, HAS_MIN = false;
    static constexpr uint32_t GAP = 1;
    __device__ static piece load_piece(const matrix &m, uint32_t row, uint32_t eight, uint32_t q) {
        piece p;
        uint32_t index = 8 * eight + q;
        uint32_t words[4], levels[4];
        load_words<16>(words, codes_of(m, row) + 16 * index);
        load_words<16>(levels, m.table);
        UNROLL
        for (int i = 0; i < 8; i++)
            p.code[i / 4][i % 4] = look_up(levels, words[i / 2] >> i % 2 * 16);
        const uint8_t *scales = m.plane[HR_SCALES] + (size_t)row * (m.cols / PIECE);
        set_factors(p, half_e8m0(__ldg(scales + index)), 0);
        return p;
    }
};

/* A RAGGED one's rows are no multiple of 8 long, so nothing is aligned. */
template <hr_type TYPE, bool RAGGED> struct floats {
    static constexpr bool IS_FLOAT = true;
    static constexpr uint32_t GAP = 1, BYTES = TYPE == HR_F32 ? 4 : TYPE == HR_FP8 ? 1 : 2;
    using word =
        std::conditional_t<BYTES == 4, uint32_t, std::conditional_t<BYTES == 2, uint16_t, uint8_t>>;

    /* E4M3 is a half with one exponent bit and seven of fraction fewer, and no infinity. */
    __device__ static float widen(uint32_t bits) {
        if (TYPE == HR_F32) return __uint_as_float(bits);
        if (TYPE == HR_BF16) return __uint_as_float(bits << 16);
        if (TYPE == HR_F16) return unpack_halves(bits).x;
        return (bits & 127) == 127 ? NAN : unpack_halves((bits & 128) << 8 | (bits & 127) << 7).x;
    }

    /* From a multiple of 8 below m.cols; zeros past that. */
    __device__ static void load_eight(const matrix &m, uint32_t row, uint32_t column,
                                      float (&x)[8]) {
        const uint8_t *from = codes_of(m, row) + column * BYTES;
        if constexpr (!RAGGED) {
            constexpr int WORDS = BYTES == 1 ? 2 : 4, VALUES = 4 * WORDS / BYTES;
            UNROLL
            for (int first = 0; first < 8; first += VALUES) {
                uint32_t words[WORDS];
                load_words<4 * WORDS>(words, from + first * BYTES);
                UNROLL
                for (int i = 0; i < VALUES; i++)
                    x[first + i] = widen(words[i * BYTES / 4] >> i * BYTES % 4 * 8);
            }
        } else {
            UNROLL
            for (uint32_t i = 0; i < 8; i++)
                x[i] = column + i < m.cols ? widen(__ldg((const word *)from + i)) : 0;
        }
        if constexpr (TYPE == HR_FP8) {
            size_t tile = row / HR_FP8_TILE * div_up(m.cols, HR_FP8_TILE) + column / HR_FP8_TILE;
            float scale = 256 * load_scale(m, HR_SCALES, tile);
            UNROLL
            for (int i = 0; i < 8; i++)
                x[i] *= scale;
        }
    }
};

/* Calls work(format), with an empty object of the type's format. */
#pragma nv_exec_check_disable
template <typename Work>
__host__ __device__ ALWAYS_INLINE inline void with_format(const matrix &m, Work work) {
    // clang-format off
    switch (m.type) {
    case HR_F32: return m.cols % 8 ? work(floats<HR_F32, true>()) : work(floats<HR_F32, false>());
    case HR_F16: return m.cols % 8 ? work(floats<HR_F16, true>()) : work(floats<HR_F16, false>());
    case HR_BF16: return m.cols % 8 ? work(floats<HR_BF16, true>()) : work(floats<HR_BF16, false>());
    case HR_FP8: return m.cols % 8 ? work(floats<HR_FP8, true>()) : work(floats<HR_FP8, false>());
    case HR_Q4_0: return work(q4_0());
    case HR_Q4_1: return work(q4_1());
    case HR_Q5_0: return work(q5_0());
    case HR_Q5_1: return work(q5_1());
    case HR_Q8_0: return work(q8_0());
    case HR_Q8_1: return work(q8_1());
    case HR_Q2_0: return work(q2_0());
    case HR_IQ4_NL: return work(iq4_nl());
    case HR_MXFP4: return work(mxfp4());
    case HR_Q2_K: return work(q2_k());
    case HR_Q3_K: return work(q3_k());
    case HR_Q4_K: return work(q4_k());
    case HR_Q5_K: return work(q5_k());
    case HR_Q6_K: return work(q6_k());
    case HR_Q8_K: return work(q8_k());
    case HR_IQ4_XS: return work(iq4_xs());
    case HR_IQ1_S: return work(iq1_s());
    case HR_IQ1_M: return work(iq1_m());
    case HR_IQ2_XXS: return work(iq2_xxs());
    case HR_IQ2_XS: return work(iq2_xs());
    case HR_IQ2_S: return work(iq2_s());
    case HR_IQ3_XXS: return work(iq3_xxs());
    case HR_IQ3_S: return work(iq3_s());
    case HR_MLX2_32: case HR_MLX2_64: case HR_MLX2_128: return work(mlx<2>());
    case HR_MLX3_32: case HR_MLX3_64: case HR_MLX3_128: return work(mlx<3>());
    case HR_MLX4_32: case HR_MLX4_64: case HR_MLX4_128: return work(mlx<4>());
    case HR_MLX5_32: case HR_MLX5_64: case HR_MLX5_128: return work(mlx<5>());
    case HR_MLX6_32: case HR_MLX6_64: case HR_MLX6_128: return work(mlx<6>());
    case HR_MLX8_32: case HR_MLX8_64: case HR_MLX8_128: return work(mlx<8>());
    case HR_MLX_MXFP4: return work(mlx_mxfp4());
    }
    // clang-format on
}

__host__ __device__ inline bool is_float(const matrix &m) {
    return m.type <= HR_FP8;
}

/* An expert's matrix, in its slot. */
__device__ inline matrix in_slot(matrix m, const uint8_t *slot) {
    UNROLL
    for (int plane = 0; plane < HR_PLANES; plane++)
        m.plane[plane] = slot + (size_t)m.plane[plane];
    return m;
}

#endif
