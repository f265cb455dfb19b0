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
        hr_tile tile =
            pairs ? list.tiles[index]
                  : hr_tile{0, index * TILE_INPUTS, min(rows - index * TILE_INPUTS, TILE_INPUTS)};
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

constexpr uint32_t FILL_GAP = 4 * WARP, FILL_STEP = 4 * FILL_GAP;

/* A warp for each row. */
__global__ void __launch_bounds__(BLOCK) fill(const fill_job __grid_constant__ job) {
    enter();
    tile_view tile(job.list, blockIdx.y, job.input.rows.rows);
    uint32_t member = blockIdx.x * (BLOCK / WARP) + warp();
    if (member >= tile.count) return;
    uint32_t row = tile[member], bits = 0;
    float squares = 0;
    float4 x[4];
    for (uint32_t at = 4 * lane(); at < job.to.stride; at += FILL_STEP) {
        squares += job.input.load(x, row, at, FILL_GAP, job.input.rows.width);
        UNROLL
        for (const float4 &four : x)
            bits = max(bits, magnitude_bits(four));
    }
    constexpr float TOP = 1024;
    float largest = __uint_as_float(warp_max(bits)), gain = largest > 1e-30F ? TOP / largest : 0;
    float factor = job.input.factor(team_sum(squares));
    if (lane() == 0) job.to.scales[row] = largest / TOP * factor;
    uint2 *out = (uint2 *)(job.to.values + (size_t)row * job.to.stride);
    for (uint32_t at = 4 * lane(); at < job.to.stride; at += FILL_STEP) {
        if (job.to.stride > FILL_STEP) job.input.load(x, row, at, FILL_GAP, job.input.rows.width);
        UNROLL
        for (uint32_t i = 0; i < 4; i++)
            if (at + i * FILL_GAP < job.to.stride)
                out[at / 4 + i * WARP] = {pack_halves(x[i].x * gain, x[i].y * gain),
                                          pack_halves(x[i].z * gain, x[i].w * gain)};
    }
}

/* ---- A piece as halves --------------------------------------------------------------------- */

template <typename Format, bool IS_FLOAT = Format::IS_FLOAT> struct fragment {
    uint32_t code[2][4];
    __half2 scale[2], min[2];

    __device__ void load(const matrix &m, uint32_t row, uint32_t index) {
        if (index >= m.cols / PIECE) index = 0;
        piece p = Format::load_piece(m, row, index / 8, index % 8);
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
        uint32_t bits =
            pick_bytes(code[j / 2][j % 2 * 2 + i / 2], 0x64646464, i % 2 ? 0x4342 : 0x4140);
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

/* Matrices of one format. */
struct tensor_job {
    operand input;
    several<product, HR_MAX_PROJECTIONS> works;
    uint32_t end_blocks[HR_MAX_PROJECTIONS];
    tile_list list;
};

/* Whatever a format's gap, two inputs' four pieces then lie in different banks. */
__device__ inline uint32_t place_of(uint32_t input, uint32_t load) {
    return input * STEP_LOADS + (load ^ load / 8 * 6 ^ input % 2);
}

__device__ inline void store_sums(const product &work, const float (&sums)[TILE_INPUTS / 8][2][4],
                                  const uint32_t *members, const float *scales, uint32_t count,
                                  uint32_t row) {
    constexpr uint32_t OWN = TILE_INPUTS / 4;
    const hr_buffer out = work.out;
    if (row >= out.width) return;
    auto input_at = [](uint32_t i) { return i / 2 * 8 + lane() % 4 * 2 + i % 2; };
    auto sum_at = [&](uint32_t i, uint32_t r) {
        return scales[input_at(i)] * sums[i / 2][r / 2][r % 2 * 2 + i % 2];
    };
    if (out.width % 4) {
        UNROLL
        for (uint32_t i = 0; i < 4 * OWN; i++) {
            float *to = row_of(out, members[input_at(i / 4)]) + row + i % 4;
            if (input_at(i / 4) < count && row + i % 4 < out.width)
                *to = (work.add ? *to : 0) + sum_at(i / 4, i % 4);
        }
        return;
    }
    float4 old[OWN] = {};
    if (work.add) {
        UNROLL
        for (uint32_t i = 0; i < OWN; i++)
            old[i] = *(const float4 *)(row_of(out, members[input_at(i)]) + row);
    }
    UNROLL
    for (uint32_t i = 0; i < OWN; i++)
        if (input_at(i) < count)
            *(float4 *)(row_of(out, members[input_at(i)]) +
                        row) = {old[i].x + sum_at(i, 0), old[i].y + sum_at(i, 1),
                                old[i].z + sum_at(i, 2), old[i].w + sum_at(i, 3)};
}

/* A lane has four neighbouring rows, as two tiles of the tensor cores. Past the last column the
 * inputs are zeros, and any weights will do. */
template <typename Format>
__global__ void __launch_bounds__(THREADS, 3)
    project_tensors(const tensor_job __grid_constant__ job) {
    __shared__ uint4 inputs[2][TILE_INPUTS * STEP_LOADS];
    __shared__ uint32_t members[TILE_INPUTS];
    __shared__ float scales[TILE_INPUTS];
    enter();
    tile_view tile(job.list, blockIdx.y, job.input.rows);
    if (!tile.count) return;
    uint32_t which = 0;
    while (blockIdx.x >= job.end_blocks[which])
        which++;
    const product &work = job.works[which];
    uint32_t first_row = (blockIdx.x - (which ? job.end_blocks[which - 1] : 0)) * TILE_ROWS;
    matrix m = work.matrix;
    if (tile.spot) m = in_slot(m, job.list.pool + (size_t)tile.spot * HR_CARD_UNIT);
    if (first_row + warp() * WARP < m.rows && (tile.spot || blockIdx.y == 0))
        prefetch(codes_of(m, first_row + warp() * WARP),
                 min(min(m.rows - first_row - warp() * WARP, WARP) * m.row_bytes, 64U << 10),
                 lane(), WARP);

    /* Eight threads fetch an input's step, and each works for four inputs. */
    uint32_t sources[4], used = round_up(tile.count, 32);
    UNROLL
    for (uint32_t n = 0; n < 4; n++) {
        uint32_t input = 16 * n + threadIdx.x / 8, member = tile[min(input, tile.count - 1)];
        uint32_t source = member / job.list.routes;
        sources[n] = source * (job.input.stride / 8) + threadIdx.x % 8;
        if (threadIdx.x % 8) continue;
        members[input] = member;
        scales[input] = work.scale * job.input.scales[source];
    }
    uint4 *places[] = {inputs[0] + place_of(threadIdx.x / 8, threadIdx.x % 8),
                       inputs[0] + place_of(threadIdx.x / 8, threadIdx.x % 8 + 8)};
    auto fetch = [&](uint32_t step) {
        const uint4 *from = (const uint4 *)job.input.values + step * STEP_LOADS;
        UNROLL
        for (uint32_t i = 0; i < 8; i++)
            if (i < 4 || used > 32)
                copy_soon(places[i % 2] + (step % 2 * TILE_INPUTS + i / 2 * 16) * STEP_LOADS,
                          from + sources[i / 2] + i % 2 * 8);
    };

    uint32_t row = first_row + threadIdx.x / 4 * 4, steps = job.input.stride / STEP;
    float sums[TILE_INPUTS / 8][2][4] = {};
    fetch(0);
    ROLLED
    for (uint32_t step = 0; step < steps; step++) {
        await_copies();
        __syncthreads();
        if (step + 1 < steps) fetch(step + 1);
        if (first_row + warp() * WARP >= m.rows) continue;
        fragment<Format> weights[4];
        UNROLL
        for (uint32_t r = 0; r < 4; r++)
            weights[r].load(m, min(row + r, m.rows - 1), 4 * step + lane() % 4);
        UNROLL
        for (int j = 0; j < 4; j++) {
            uint32_t a[2][2][4];
            UNROLL
            for (int i = 0; i < 16; i++)
                a[i / 8][i / 4 % 2][i % 4] = weights[i / 8 * 2 + i % 2].pair(j, i / 2 % 4);
            const uint4 *own =
                inputs[step % 2] +
                place_of(lane() / 4, 2 * group_of<Format>(lane() % 4, j / 2) + j % 2);
            UNROLL
            for (uint32_t n = 0; n < TILE_INPUTS / 8; n++) {
                if (n == 4 && used == 32) break;
                uint4 b = own[8 * n * STEP_LOADS];
                multiply_tiles(sums[n][0], a[0][0], b.x, b.y);
                multiply_tiles(sums[n][1], a[1][0], b.x, b.y);
                multiply_tiles(sums[n][0], a[0][1], b.z, b.w);
                multiply_tiles(sums[n][1], a[1][1], b.z, b.w);
            }
        }
    }

    store_sums(work, sums, members, scales, tile.count, row);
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
    launch(pass, fill, {{TILE_INPUTS / (BLOCK / WARP), tiles_of(list, to.rows)}},
           {input, to, list});
}

void multiply_tensors(const hr_pass *pass, const operand &input, const product *works, size_t count,
                      const tile_list &list) {
    for (size_t first = 0, done = 0; first < count; first++) {
        tensor_job job = {input, {}, {}, list};
        uint32_t joined = 0, blocks = 0;
        for (size_t i = first; i < count; i++) {
            if (done >> i & 1 || works[i].matrix.type != works[first].matrix.type) continue;
            done |= 1U << i;
            job.works[joined] = works[i];
            job.end_blocks[joined++] = blocks += div_up(works[i].matrix.rows, TILE_ROWS);
        }
        with_format(works[first].matrix, [&](auto format) {
            launch(pass, project_tensors<decltype(format)>,
                   {{blocks, tiles_of(list, input.rows)}, THREADS}, job);
        });
    }
}
