/* A matrix times many rows, on the tensor cores.
 *
 * Weights never pass through shared memory. The order of a dot product's terms is free, so each
 * lane unpacks whole pieces straight into its fragments, and reads the same columns of the inputs.
 */
#include "backend/cuda/formats.cuh"
#include "backend/cuda/products.cuh"

namespace {

constexpr uint32_t THREADS = 128, TILE_ROWS = THREADS, TILE_INPUTS = HR_TILE_PAIRS;
constexpr uint32_t STEP = 4 * PIECE; /* columns: a piece for each of four lanes */
constexpr uint32_t STEP_LOADS = STEP / 8;

/* The rows of a tile: numbers of pairs, or plain ones. */
struct tile_view {
    const uint32_t *pairs;
    uint32_t first, count;
    hr_spot spot;

    __device__ tile_view(const tile_list &list, uint32_t index, uint32_t rows) : pairs(list.pairs) {
        hr_tile tile = pairs ? list.tiles[index]
                             : hr_tile{0, index * TILE_INPUTS,
                                       min(rows - index * TILE_INPUTS, TILE_INPUTS)};
        first = tile.first, count = tile.count, spot = tile.spot;
    }
    __device__ uint32_t operator[](uint32_t i) const {
        return pairs ? pairs[first + i] : first + i;
    }
};

/* ---- The operand --------------------------------------------------------------------------- */

struct fill_job {
    product_input input;
    operand to;
    tile_list list;
};

__device__ float4 values_at(const product_input &input, uint32_t row, uint32_t at, float &squares) {
    uint32_t width = input.rows.width;
    if (width % 4 == 0) return at < width ? input.four_values(row, at, squares) : float4{};
    float x[4];
    UNROLL
    for (uint32_t i = 0; i < 4; i++)
        x[i] = at + i < width ? input.value(row, at + i, squares) : 0;
    return {x[0], x[1], x[2], x[3]};
}

/* A warp for each row. */
__global__ void __launch_bounds__(BLOCK) fill(const fill_job __grid_constant__ job) {
    enter();
    tile_view tile(job.list, blockIdx.y, job.input.rows.rows);
    uint32_t member = blockIdx.x * (BLOCK / WARP) + warp();
    if (member >= tile.count) return;
    uint32_t row = tile[member], bits = 0;
    float squares = 0, again = 0;
#pragma unroll 4
    for (uint32_t at = 4 * lane(); at < job.input.rows.width; at += 4 * WARP) {
        float4 x = values_at(job.input, row, at, squares);
        bits = max(max(bits, max(magnitude_bits(x.x), magnitude_bits(x.y))),
                   max(magnitude_bits(x.z), magnitude_bits(x.w)));
    }
    constexpr float TOP = 1024;
    float largest = __uint_as_float(team_max(bits)), gain = largest > 1e-30F ? TOP / largest : 0;
    float factor = job.input.factor(team_sum(squares));
    if (lane() == 0) job.to.scales[row] = largest / TOP * factor;
    uint2 *out = (uint2 *)(job.to.values + (size_t)row * job.to.stride);
#pragma unroll 4
    for (uint32_t at = 4 * lane(); at < job.to.stride; at += 4 * WARP) {
        float4 x = values_at(job.input, row, at, again);
        out[at / 4] = {pack_halves(x.x * gain, x.y * gain), pack_halves(x.z * gain, x.w * gain)};
    }
}

/* ---- A piece as halves --------------------------------------------------------------------- */

template <typename Format, bool IS_FLOAT = Format::IS_FLOAT> struct fragment {
    uint32_t code[2][4];
    __half2 scale[2], min[2];

    __device__ void load(const matrix &m, uint32_t row, uint32_t index) {
        bool inside = index < m.cols / PIECE;
        piece p = Format::load_piece(m, row, inside ? index : 0);
        UNROLL
        for (int g = 0; g < 2; g++) {
            UNROLL
            for (int i = 0; i < 4; i++)
                code[g][i] = p.code[g][i] ^ 128 * EACH_BYTE;
            scale[g] = __float2half2_rn(p.scale[g]);
            min[g] = __float2half2_rn(p.min[g]);
        }
    }

    /* Pair i of eighth j. A byte under the exponent of 1024 is that plus the byte. */
    __device__ uint32_t pair(int j, int i) const {
        uint32_t bits = pick_bytes(code[j / 2][j % 2 * 2 + i / 2], 0x64646464, i % 2 ? 0x4342 : 0x4140);
        __half2 x = __hsub2(*(__half2 *)&bits, __float2half2_rn(1024 + 128));
        x = Format::HAS_MIN ? __hfma2(x, scale[j / 2], min[j / 2]) : __hmul2(x, scale[j / 2]);
        return *(uint32_t *)&x;
    }
};

template <typename Format> struct fragment<Format, true> {
    uint4 eighths[4];

    __device__ void load(const matrix &m, uint32_t row, uint32_t index) {
        UNROLL
        for (uint32_t j = 0; j < 4; j++) {
            float x[8];
            uint32_t column = index * PIECE + 8 * j;
            Format::load_eight(m, row, column < m.cols ? column : 0, x);
            eighths[j] = pack_halves(x);
        }
    }

    __device__ uint32_t pair(int j, int i) const {
        return i == 0 ? eighths[j].x : i == 1 ? eighths[j].y : i == 2 ? eighths[j].z : eighths[j].w;
    }
};

/* ---- The product --------------------------------------------------------------------------- */

struct tensor_job {
    operand input;
    product work;
    tile_list list;
};

/* Load 4j + p of a step is eighth j of piece p. Neighbouring inputs swap halves of the banks. */
__device__ inline uint32_t place_of(uint32_t input, uint32_t load) {
    return input * STEP_LOADS + (load ^ input % 2 * 4);
}

__device__ inline void store_four(const product &work, uint32_t input, uint32_t row, float4 x) {
    float *out = row_of(work.out, input) + row;
    if (work.out.width % 4 == 0) {
        if (row >= work.matrix.rows) return;
        float4 old = work.add ? *(float4 *)out : float4{};
        *(float4 *)out = {old.x + x.x, old.y + x.y, old.z + x.z, old.w + x.w};
        return;
    }
    const float values[] = {x.x, x.y, x.z, x.w};
    UNROLL
    for (uint32_t i = 0; i < 4; i++)
        if (row + i < work.matrix.rows) out[i] = (work.add ? out[i] : 0) + values[i];
}

/* A lane has four neighbouring rows, as two tiles of the tensor cores. Past the last column the
 * inputs are zeros, and any weights will do. */
template <typename Format>
__global__ void __launch_bounds__(THREADS, 3) project_tensors(const tensor_job __grid_constant__ job) {
    __shared__ uint4 inputs[2][TILE_INPUTS * STEP_LOADS];
    __shared__ uint32_t members[TILE_INPUTS], sources[TILE_INPUTS];
    enter();
    tile_view tile(job.list, blockIdx.y, job.input.rows);
    if (!tile.count) return;
    matrix m = job.work.matrix;
    if (tile.spot) m = in_slot(m, job.list.pool + (size_t)tile.spot * HR_CARD_UNIT);
    prefetch(codes_of(m, min(blockIdx.x * TILE_ROWS + threadIdx.x, m.rows - 1)),
             tile.spot || blockIdx.y == 0 ? min(m.row_bytes, 2048U) : 0, 0, 1);
    if (threadIdx.x < TILE_INPUTS) {
        members[threadIdx.x] = tile[min(threadIdx.x, tile.count - 1)];
        sources[threadIdx.x] = members[threadIdx.x] / job.list.routes;
    }
    __syncthreads();

    uint32_t load = threadIdx.x % STEP_LOADS, used = round_up(tile.count, 8);
    const __half *own_column =
        job.input.values + group_of<Format>(load % 4, load / 8) * GROUP + load / 4 % 2 * 8;
    auto fetch = [&](uint32_t step) {
        UNROLL
        for (uint32_t i = threadIdx.x / STEP_LOADS, n = 0; n < 8; n++, i += 8)
            if (8 * n < used)
                copy_soon(&inputs[step % 2][place_of(i, load)],
                          own_column + (size_t)sources[i] * job.input.stride + step * STEP);
    };

    uint32_t row = blockIdx.x * TILE_ROWS + threadIdx.x / 4 * 4, steps = job.input.stride / STEP;
    float sums[TILE_INPUTS / 8][2][4] = {};
    fetch(0);
    ROLLED
    for (uint32_t step = 0; step < steps; step++) {
        fragment<Format> weights[4];
        UNROLL
        for (uint32_t r = 0; r < 4; r++)
            weights[r].load(m, min(row + r, m.rows - 1), 4 * step + lane() % 4);
        await_copies();
        __syncthreads();
        if (step + 1 < steps) fetch(step + 1);
        UNROLL
        for (int j = 0; j < 4; j++) {
            uint32_t a[2][2][4];
            UNROLL
            for (int i = 0; i < 16; i++)
                a[i / 8][i / 4 % 2][i % 4] = weights[i / 8 * 2 + i % 2].pair(j, i / 2 % 4);
            UNROLL
            for (uint32_t n = 0; n < TILE_INPUTS / 8; n++) {
                if (n % 4 == 0 && 8 * n >= used) break;
                uint4 b = inputs[step % 2][place_of(8 * n + lane() / 4, 4 * j + lane() % 4)];
                multiply_tiles(sums[n][0], a[0][0], b.x, b.y);
                multiply_tiles(sums[n][1], a[1][0], b.x, b.y);
                multiply_tiles(sums[n][0], a[0][1], b.z, b.w);
                multiply_tiles(sums[n][1], a[1][1], b.z, b.w);
            }
        }
    }

    UNROLL
    for (uint32_t i = 0; i < TILE_INPUTS / 4; i++) {
        uint32_t input = i / 2 * 8 + lane() % 4 * 2 + i % 2;
        if (input >= tile.count) continue;
        const float(&s)[2][4] = sums[i / 2];
        float by = job.work.scale * job.input.scales[sources[input]];
        store_four(job.work, members[input], row,
                   {s[0][i % 2] * by, s[0][2 + i % 2] * by, s[1][i % 2] * by, s[1][2 + i % 2] * by});
    }
}

uint32_t tiles_of(const tile_list &list, uint32_t rows) {
    return list.pairs ? list.count : div_up(rows, TILE_INPUTS);
}

} // namespace

operand take_operand(hr_pass *pass, uint32_t rows, uint32_t width) {
    uint32_t stride = round_up(width, STEP);
    __half *values = take<__half>(pass, (size_t)rows * stride);
    return {values, take<float>(pass, rows), rows, stride};
}

void fill_operand(const hr_pass *pass, const product_input &input, const operand &to,
                  const tile_list &list) {
    launch(pass, fill, {{TILE_INPUTS / (BLOCK / WARP), tiles_of(list, to.rows)}}, {input, to, list});
}

void multiply_tensors(const hr_pass *pass, const operand &input, const product &work,
                      const tile_list &list) {
    dim3 grid = {div_up(work.matrix.rows, TILE_ROWS), tiles_of(list, input.rows)};
    with_format(work.matrix.type, [&](auto format) {
        launch(pass, project_tensors<decltype(format)>, {grid, THREADS}, {input, work, list});
    });
}
