/* Matrices times a few vectors.
 *
 * A block stages its inputs in shared memory, a chunk of columns at a time: as floats for float
 * weights, else as int8 in groups of 16. Each warp then takes some rows, two for each team of
 * lanes.
 *
 * Most of these products last a few microseconds, which goes on instructions that wait for one
 * another rather than on bytes. So there is one wide block for each multiprocessor, and whatever
 * needs a division is worked out by the host.
 */
#ifndef HR_CUDA_VECTORS_CUH
#define HR_CUDA_VECTORS_CUH

#include "backend/cuda/formats.cuh"

constexpr uint32_t CHUNK_STEP = 8 * PIECE; /* chunks and slices keep blocks whole */
constexpr uint32_t WIDE_WARPS = 20, WIDE_THREADS = WIDE_WARPS * WARP;

/* A matrix, and how its columns are cut up. */
struct cut {
    matrix m;
    uint32_t chunk;
    uint32_t staged_bytes; /* of one input */
    uint32_t team_shift;   /* 3 to 5 */

    __host__ __device__ uint32_t step() const {
        return 2 * WARP >> team_shift; /* rows that a warp takes at once */
    }
};

/* So many lanes share a row that each has at least `loads`, if it can. */
inline uint32_t team_shift_for(const matrix &m, uint32_t columns, uint32_t loads) {
    uint32_t shift = 3, all = columns / (is_float(m) ? 8 : PIECE);
    while (shift < 5 && (3 * loads << shift) <= 2 * all)
        shift++;
    return shift;
}

/* The widest chunk of which one input fits in so many bytes. */
inline cut cut_within(const matrix &m, uint32_t bytes) {
    uint32_t step_bytes = CHUNK_STEP / GROUP * (is_float(m) ? 4 * GROUP : GROUP + 8);
    uint32_t steps = HR_MIN(bytes / step_bytes, div_up(m.cols, CHUNK_STEP));
    return {m, steps * CHUNK_STEP, steps * step_bytes,
            team_shift_for(m, HR_MIN(steps * CHUNK_STEP, m.cols), 2)};
}

/* One input's chunk: the floats; or each group's codes, and then its scale and its scaled sum. */
struct staged_input {
    uint8_t *memory;
    uint32_t chunk;

    __device__ staged_input(uint8_t *all, const cut &c, uint32_t input)
        : memory(all + input * c.staged_bytes), chunk(c.chunk) {}
    __device__ float4 *values() const {
        return (float4 *)memory;
    }
    /* Whatever a format's gap, eight neighbouring lanes then read different banks. */
    __device__ uint4 &codes(uint32_t step, uint32_t group) const {
        return ((uint4 *)memory)[16 * step + (group ^ group / 8 * 7)];
    }
    __device__ float2 &factors(uint32_t step, uint32_t group) const {
        return ((float2 *)(memory + chunk))[16 * step + group];
    }
};

__device__ inline void stage_group(staged_input to, uint32_t group, const float4 (&x)[4]) {
    constexpr float ROUNDER = 0x1.8p23F; /* adding it leaves the nearest integer in the low bits */
    float largest = __uint_as_float(max(max(magnitude_bits(x[0]), magnitude_bits(x[1])),
                                        max(magnitude_bits(x[2]), magnitude_bits(x[3]))));
    float gain = largest > 1e-30F ? __fdividef(127, largest) : 0, scale = largest * (1.0F / 127);
    auto code = [&](float value) { return __float_as_uint(fmaf(value, gain, ROUNDER)); };
    uint32_t words[4];
    int sum = 0;
    UNROLL
    for (int i = 0; i < 4; i++) {
        words[i] = pick_bytes(pick_bytes(code(x[i].x), code(x[i].y), 0x40),
                              pick_bytes(code(x[i].z), code(x[i].w), 0x40), 0x5410);
        sum = __dp4a((int)words[i], (int)EACH_BYTE, sum);
    }
    to.codes(group / 16, group % 16) = {words[0], words[1], words[2], words[3]};
    to.factors(group / 16, group % 16) = {scale, scale * (float)sum};
}

/* Stages a chunk, from column `origin`, of INPUTS rows; past the last row it repeats that. Returns
 * the member's part of the sum of squares of input member % INPUTS. */
template <int INPUTS>
__device__ inline float stage(const product_input &input, uint32_t row, uint32_t origin,
                              const cut &c, uint8_t *memory, uint32_t member, uint32_t members) {
    uint32_t end = min(origin + c.chunk, c.m.cols);
    staged_input to(memory, c, member % INPUTS);
    row = min(row + member % INPUTS, input.rows.rows - 1);
    float squares = 0;
    ROLLED
    for (uint32_t group = member / INPUTS; origin + group * GROUP < end;
         group += members / INPUTS) {
        float4 x[4];
        squares += input.load(x, row, origin + group * GROUP, 4, end);
        if (!is_float(c.m)) {
            stage_group(to, group, x);
            continue;
        }
        UNROLL
        for (int i = 0; i < 4; i++)
            to.values()[4 * group + i] = x[i];
    }
    return squares;
}

/* A warp's part of a product. */
struct warp_task {
    uint32_t row, rows;
    uint32_t first, end; /* columns */
    uint32_t origin;     /* the column at which the chunk starts */
};

__device__ inline void prefetch_rows(const matrix &m, uint32_t row, uint32_t rows) {
    constexpr uint32_t MOST_BYTES = 12 << 10;
    prefetch(codes_of(m, row), min(rows * m.row_bytes, MOST_BYTES), lane(), WARP);
}

/* Sums are [row][input]. A lane keeps its place among eight pieces, and so all that follows from
 * it.
 */
template <typename Format, int INPUTS>
__device__ ALWAYS_INLINE inline void dot_pieces(const cut &c, const uint32_t (&rows)[2],
                                                const warp_task &t, uint8_t *memory,
                                                float (&sums)[2 * INPUTS]) {
    uint32_t q = lane() % 8, stride = 1U << c.team_shift >> 3;
    ROLLED
    for (uint32_t eight = t.first / CHUNK_STEP + (lane() / 8 & (stride - 1));
         (8 * eight + q) * PIECE < t.end; eight += stride) {
        piece p[] = {Format::load_piece(c.m, rows[0], eight, q),
                     Format::load_piece(c.m, rows[1], eight, q)};
        UNROLL
        for (int i = 0; i < 2 * INPUTS; i++) {
            staged_input own(memory, c, i / 2);
            uint32_t which = i % 2, step = eight - t.origin / CHUNK_STEP;
            uint4 codes = own.codes(step, group_of<Format>(q, which));
            float2 factors = own.factors(step, group_of<Format>(q, which));
            UNROLL
            for (int r = 0; r < 2; r++) {
                const uint32_t(&w)[4] = p[r].code[which];
                int dot = __dp4a((int)w[0], (int)codes.x, __dp4a((int)w[1], (int)codes.y, 0));
                dot = __dp4a((int)w[2], (int)codes.z, __dp4a((int)w[3], (int)codes.w, dot));
                sums[r * INPUTS + i / 2] += p[r].scale[which] * factors.x * (float)dot;
                if (Format::HAS_MIN) sums[r * INPUTS + i / 2] += p[r].min[which] * factors.y;
            }
        }
    }
}

template <typename Format, int INPUTS>
__device__ ALWAYS_INLINE inline void dot_floats(const cut &c, const uint32_t (&rows)[2],
                                                const warp_task &t, uint8_t *memory,
                                                float (&sums)[2 * INPUTS]) {
    uint32_t team = 1U << c.team_shift;
    ROLLED
    for (uint32_t at = t.first + 8 * (lane() & (team - 1)); at < t.end; at += 8 * team) {
        float w[2][8];
        Format::load_eight(c.m, rows[0], at, w[0]);
        Format::load_eight(c.m, rows[1], at, w[1]);
        UNROLL
        for (int i = 0; i < 2 * INPUTS; i++) {
            float4 v = staged_input(memory, c, i / 2).values()[(at - t.origin) / 4 + i % 2];
            UNROLL
            for (int r = 0; r < 2; r++) {
                const float *u = w[r] + i % 2 * 4;
                sums[r * INPUTS + i / 2] += u[0] * v.x + u[1] * v.y + u[2] * v.z + u[3] * v.w;
            }
        }
    }
}

/* Sums COUNT values over a team. At first each lane hands half of its values on and keeps the rest,
 * so it ends with one total, in sums[0]. Returns which. */
template <uint32_t COUNT>
__device__ inline uint32_t fold(float (&sums)[COUNT], uint32_t team_shift) {
    uint32_t index = 0;
    UNROLL
    for (uint32_t bit = 0; bit < 5; bit++) {
        uint32_t half = COUNT >> (bit + 1);
        bool upper = lane() >> bit & 1;
        index += upper ? half : 0;
        UNROLL
        for (uint32_t i = 0; i < COUNT / 2; i++)
            if (i < half)
                sums[i] = (upper ? sums[i + half] : sums[i]) +
                          __shfl_xor_sync(ALL_LANES, upper ? sums[i] : sums[i + half], 1 << bit);
        if (half) continue;
        float other = __shfl_xor_sync(ALL_LANES, sums[0], 1 << bit);
        sums[0] += bit < 3 || bit < team_shift ? other : 0;
    }
    return index;
}

/* Sets totals[row][input], counting from the task's first row; after the first chunk, adds. */
template <int INPUTS>
__device__ ALWAYS_INLINE inline void multiply_rows(const cut &c, const warp_task &t,
                                                   uint8_t *memory, float *totals) {
    with_format(c.m, [&](auto format) ALWAYS_INLINE {
        using Format = decltype(format);
        ROLLED
        for (uint32_t done = 0; done < t.rows; done += c.step()) {
            if (uint32_t ahead = done + 2 * c.step(); ahead < t.rows)
                prefetch_rows(c.m, t.row + ahead, min(t.rows - ahead, c.step()));
            uint32_t own = done + 2 * (lane() >> c.team_shift);
            const uint32_t rows[] = {t.row + min(own, t.rows - 1),
                                     t.row + min(own + 1, t.rows - 1)};
            float sums[2 * INPUTS] = {};
            if constexpr (Format::IS_FLOAT)
                dot_floats<Format, INPUTS>(c, rows, t, memory, sums);
            else
                dot_pieces<Format, INPUTS>(c, rows, t, memory, sums);
            uint32_t at = own * INPUTS + fold(sums, c.team_shift);
            if ((lane() & ((1U << c.team_shift) - 1)) < 2 * INPUTS && at < t.rows * INPUTS)
                totals[at] = t.origin ? totals[at] + sums[0] : sums[0];
        }
    });
}

/* Each warp's part of each input's sum of squares. */
template <int INPUTS> struct square_sums {
    alignas(16) float parts[INPUTS][WIDE_WARPS];

    /* By every warp, before a barrier. */
    __device__ void put(float squares) {
        UNROLL
        for (uint32_t gap = INPUTS; gap < WARP; gap *= 2)
            squares += __shfl_xor_sync(ALL_LANES, squares, gap);
        if (lane() < INPUTS) parts[lane()][warp()] = squares;
    }
    __device__ float of(uint32_t input) const {
        float sum = 0;
        UNROLL
        for (uint32_t i = 0; i < WIDE_WARPS; i++)
            sum += parts[input][i];
        return sum;
    }
};

#endif
