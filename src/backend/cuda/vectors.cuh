/* Matrices times a few vectors, which is bound by reading the matrices.
 *
 * A block stages its inputs in shared memory, a chunk of columns at a time: as floats for float
 * weights, else as int8 in groups of 16. Each warp then takes some rows, two for each team of lanes.
 */
#ifndef HR_CUDA_VECTORS_CUH
#define HR_CUDA_VECTORS_CUH

#include "backend/cuda/formats.cuh"

constexpr uint32_t CHUNK_STEP = HR_MAX_BLOCK; /* chunks and slices keep blocks whole */

/* Of one input. */
__host__ __device__ inline uint32_t staged_bytes(const matrix &m, uint32_t columns) {
    return round_up(columns, CHUNK_STEP) / GROUP * (is_float(m) ? 4 * GROUP : GROUP + 8);
}

/* The widest chunk of which one input fits in so many bytes. */
inline uint32_t chunk_within(const matrix &m, uint32_t bytes) {
    return HR_MIN(bytes / staged_bytes(m, CHUNK_STEP), div_up(m.cols, CHUNK_STEP)) * CHUNK_STEP;
}

/* So many lanes share a row that each has about two loads. */
inline uint32_t team_for(const matrix &m, uint32_t columns) {
    uint32_t team = 4;
    while (team < WARP && 3 * team <= columns / (is_float(m) ? 8 : PIECE))
        team *= 2;
    return team;
}

/* One input's chunk: the floats; or each group's codes, and then its scale and its scaled sum. */
struct staged_input {
    uint8_t *memory;
    uint32_t chunk;

    __device__ float *values() const {
        return (float *)memory;
    }
    /* Whatever a format's gap, eight neighbouring lanes then read different banks. */
    __device__ uint4 &codes(uint32_t group) const {
        return ((uint4 *)memory)[group ^ (group >> 3 & 1) * 7];
    }
    __device__ float2 &factors(uint32_t group) const {
        return ((float2 *)(memory + chunk))[group];
    }
};

/* By four neighbouring lanes; the whole warp calls it. */
__device__ inline void stage_group(staged_input to, uint32_t column, float4 x, bool inside) {
    float largest = __uint_as_float(team_max(magnitude_bits(x), 4));
    float gain = largest > 1e-30F ? __fdividef(127, largest) : 0;
    uint32_t codes = pick_bytes(
        pick_bytes(__float2int_rn(x.x * gain), __float2int_rn(x.y * gain), 0x40),
        pick_bytes(__float2int_rn(x.z * gain), __float2int_rn(x.w * gain), 0x40), 0x5410);
    int sum = team_sum(__dp4a((int)codes, (int)EACH_BYTE, 0), 4);
    if (!inside) return;
    ((uint32_t *)&to.codes(column / GROUP))[column % GROUP / 4] = codes;
    if (column % GROUP == 0)
        to.factors(column / GROUP) = {largest * (1.0F / 127), largest * (1.0F / 127) * (float)sum};
}

/* Stages a chunk, from column `first`, of INPUTS rows; past the last row it repeats that. The
 * `members` are whole warps. */
template <int INPUTS>
__device__ inline void stage(const product_input &input, uint32_t row, uint32_t first,
                             const matrix &m, staged_input to, uint32_t member, uint32_t members,
                             float (&squares)[INPUTS]) {
    uint32_t columns = min(to.chunk, m.cols - first), stride = staged_bytes(m, to.chunk);
    if (m.cols % 8) {
        for (uint32_t at = member; at < round_up(columns, 8); at += members) {
            UNROLL
            for (int i = 0; i < INPUTS; i++)
                to.values()[i * stride / 4 + at] =
                    at < columns ? input.value(min(row + i, input.rows.rows - 1), first + at,
                                               squares[i])
                                 : 0;
        }
        return;
    }
    constexpr int LOADS = 4, SPREAD = LOADS / INPUTS;
    float parts[LOADS] = {};
    for (uint32_t start = 4 * member; start - 4 * lane() < columns; start += 4 * members * SPREAD) {
        float4 x[LOADS];
        auto place_of = [&](int i) {
            return uint2{min(row + i % INPUTS, input.rows.rows - 1), first + start + i / INPUTS * 4 * members};
        };
        input.load(x, place_of, first + columns, parts);
        UNROLL
        for (int i = 0; i < LOADS; i++) {
            uint32_t at = start + i / INPUTS * 4 * members;
            staged_input own = {to.memory + i % INPUTS * stride, to.chunk};
            if (at - 4 * lane() >= columns) break;
            if (!is_float(m))
                stage_group(own, at, x[i], at < columns);
            else if (at < columns)
                *(float4 *)(own.values() + at) = x[i];
        }
    }
    UNROLL
    for (int i = 0; i < LOADS; i++)
        squares[i % INPUTS] += parts[i];
}

/* A warp's part of a product. */
struct warp_task {
    uint32_t row, rows;  /* at least one */
    uint32_t first, end; /* columns */
    uint32_t origin;     /* the column at which the chunk starts */
    uint32_t team;
};

__device__ inline void prefetch_rows(const matrix &m, uint32_t row, uint32_t rows) {
    constexpr uint32_t MOST_BYTES = 8 << 10;
    prefetch(codes_of(m, row), min(rows * m.row_bytes, MOST_BYTES), lane(), WARP);
}

template <typename Format, int INPUTS>
__device__ inline void dot_pieces(const matrix &m, const uint32_t (&rows)[2], const warp_task &t,
                                  staged_input x, float (&sums)[2][INPUTS]) {
    ROLLED
    for (uint32_t at = t.first / PIECE + (lane() & (t.team - 1)); at < t.end / PIECE; at += t.team) {
        piece p[] = {Format::load_piece(m, rows[0], at), Format::load_piece(m, rows[1], at)};
        UNROLL
        for (int i = 0; i < 2 * INPUTS; i++) {
            staged_input own = {x.memory + i / 2 * (x.chunk + x.chunk / 2), x.chunk};
            uint32_t which = i % 2, group = group_of<Format>(at - t.origin / PIECE, which);
            uint4 codes = own.codes(group);
            float2 factors = own.factors(group);
            UNROLL
            for (int r = 0; r < 2; r++) {
                const uint32_t(&w)[4] = p[r].code[which];
                int dot = __dp4a((int)w[0], (int)codes.x, __dp4a((int)w[1], (int)codes.y, 0));
                dot = __dp4a((int)w[2], (int)codes.z, __dp4a((int)w[3], (int)codes.w, dot));
                sums[r][i / 2] += p[r].scale[which] * factors.x * (float)dot;
                if (Format::HAS_MIN) sums[r][i / 2] += p[r].min[which] * factors.y;
            }
        }
    }
}

template <typename Format, int INPUTS>
__device__ inline void dot_floats(const matrix &m, const uint32_t (&rows)[2], const warp_task &t,
                                  staged_input x, float (&sums)[2][INPUTS]) {
    ROLLED
    for (uint32_t at = t.first + 8 * (lane() & (t.team - 1)); at < t.end; at += 8 * t.team) {
        float w[2][8];
        Format::load_eight(m, rows[0], at, w[0]);
        Format::load_eight(m, rows[1], at, w[1]);
        UNROLL
        for (int i = 0; i < 2 * INPUTS; i++) {
            float4 v = ((const float4 *)(x.values() + i / 2 * x.chunk + at - t.origin))[i % 2];
            UNROLL
            for (int r = 0; r < 2; r++) {
                const float *u = w[r] + i % 2 * 4;
                sums[r][i / 2] += u[0] * v.x + u[1] * v.y + u[2] * v.z + u[3] * v.w;
            }
        }
    }
}

/* Sets totals[row][input], counting from the task's first row; after the first chunk, adds. */
template <int INPUTS>
__device__ inline void multiply_rows(const matrix &m, const warp_task &t, staged_input x,
                                     float *totals) {
    uint32_t shift = __popc(t.team - 1), step = 2 * WARP >> shift;
    ROLLED
    for (uint32_t done = 0; done < t.rows; done += step) {
        if (done + step < t.rows) prefetch_rows(m, t.row + done + step, min(t.rows - done - step, step));
        uint32_t own = done + 2 * (lane() >> shift);
        const uint32_t rows[] = {t.row + min(own, t.rows - 1), t.row + min(own + 1, t.rows - 1)};
        float sums[2][INPUTS] = {};
        with_format(m, [&](auto format) {
            using Format = decltype(format);
            if constexpr (Format::IS_FLOAT)
                dot_floats<Format>(m, rows, t, x, sums);
            else
                dot_pieces<Format>(m, rows, t, x, sums);
        });
        UNROLL
        for (int i = 0; i < 2 * INPUTS; i++) {
            float sum = team_sum(sums[i / INPUTS][i % INPUTS], t.team);
            float *total = totals + own * INPUTS + i;
            if ((lane() & (t.team - 1)) == 0 && own + i / INPUTS < t.rows)
                *total = t.origin ? *total + sum : sum;
        }
    }
}

#endif
