/* Attention for a long run, on the tensor cores. The queries that share a KV head are numbered row
 * by row; a warp takes 16 of them through tiles of keys and values, which its block shares. */
#include "backend/cuda/heads.cuh"

namespace {

constexpr uint32_t TILE = 32, WARP_QUERIES = 16, MOST_WARPS = 4;
constexpr uint32_t PADDING = 8; /* halves, so that eight rows start in different banks */

/* Chunks first_chunk and on of each position's vector, as halves; zeros past the vector's end. */
__device__ inline void fetch_tile(const attention_job &job, const vector_format &f,
                                  const sight &seen, uint32_t start, uint32_t first_chunk,
                                  uint32_t chunks, __half *to) {
    uint32_t lanes = blockDim.x / TILE, at = threadIdx.x / lanes,
             present = div_up(job.cache.size, 8);
    const uint8_t *entry = job.cache.entry(seen.run, min(start + at, seen.end - 1), blockIdx.y);
    uint4 *row = (uint4 *)(to + at * (8 * chunks + PADDING));
#pragma unroll 4
    for (uint32_t i = threadIdx.x % lanes; i < chunks; i += lanes) {
        float x[8] = {};
        if (f.type == HR_KV_F16 && first_chunk + i < present) {
            copy_soon(row + i, entry + f.at + 16 * (first_chunk + i));
            continue;
        }
        if (first_chunk + i < present) f.load(entry, first_chunk + i, x);
        row[i] = pack_halves(x);
    }
}

/* The grid is queries, KV heads, and parts of WIDTH values. Later rows see more, and start first.
 */
template <uint32_t WIDTH>
__global__ void __launch_bounds__(MOST_WARPS *WARP)
    attend(const attention_job __grid_constant__ job) {
    enter();
    uint32_t size = job.cache.size, depth = round_up(size, 16), stride = depth + PADDING;
    uint32_t block_queries = blockDim.x / WARP * WARP_QUERIES, all = job.rows * job.group();
    uint32_t first = (gridDim.x - 1 - blockIdx.x) * block_queries;
    __half *queries = (__half *)dynamic_shared() + warp() * WARP_QUERIES * stride;
    __half *keys = (__half *)dynamic_shared() + block_queries * stride,
           *values = keys + TILE * stride;
    auto row_at = [&](uint32_t query) { return job.first_row + min(query, all - 1) / job.group(); };
    auto head_at = [&](uint32_t query) { return blockIdx.y * job.group() + query % job.group(); };

    /* A row that looks ahead sees no further than the rows after it. */
    sight seen = job.sight_of(row_at(first));
    seen.end = job.sight_of(row_at(first + block_queries - 1)).end;
    fetch_tile(job, job.cache.key, seen, seen.first, 0, depth / 8, keys);
    first += warp() * WARP_QUERIES;
#pragma unroll 4
    for (uint32_t i = 0; i < WARP_QUERIES; i++) {
        const float *q = job.query(row_at(first + i), head_at(first + i));
        for (uint32_t d = 2 * lane(); d < depth; d += 2 * WARP)
            *(uint32_t *)(queries + i * stride + d) =
                pack_halves(d < size ? q[d] : 0, d + 1 < size ? q[d + 1] : 0);
    }
    uint32_t starts[2], ends[2];
    UNROLL
    for (int r = 0; r < 2; r++) {
        sight own = job.sight_of(row_at(first + lane() / 4 + 8 * r));
        starts[r] = own.first, ends[r] = own.end;
    }

    float top[2] = {-1e30F, -1e30F}, sum[2] = {}, out[WIDTH / 8][4] = {};
    for (uint32_t start = seen.first; start < seen.end; start += TILE) {
        await_copies();
        __syncthreads();
        fetch_tile(job, job.cache.value, seen, start, blockIdx.z * WIDTH / 8, WIDTH / 8, values);
        float scores[TILE / 8][4] = {};
#pragma unroll 4
        for (uint32_t d = 0; d < depth; d += 16) {
            uint32_t a[4], b[4];
            load_matrices<false>(a, queries + lane() % 16 * stride + d + lane() / 16 * 8);
            UNROLL
            for (uint32_t n = 0; n < TILE / 8; n += 2) {
                load_matrices<false>(b, keys + (8 * n + lane() / 16 * 8 + lane() % 8) * stride + d +
                                            lane() / 8 % 2 * 8);
                multiply_tiles(scores[n], a, b[0], b[1]);
                multiply_tiles(scores[n + 1], a, b[2], b[3]);
            }
        }

        float fade[2];
        UNROLL
        for (int r = 0; r < 2; r++) {
            float new_top = top[r];
            UNROLL
            for (uint32_t i = 0; i < TILE / 4; i++) {
                uint32_t position = start + i / 2 * 8 + lane() % 4 * 2 + i % 2;
                float &score = scores[i / 2][2 * r + i % 2];
                if (position < starts[r] || position >= ends[r]) score = -INFINITY;
                new_top = fmaxf(new_top, score);
            }
            new_top = team_max(new_top, 4);
            fade[r] = __expf(top[r] - new_top);
            top[r] = new_top;
            sum[r] *= fade[r];
            UNROLL
            for (uint32_t i = 0; i < TILE / 4; i++) {
                float &score = scores[i / 2][2 * r + i % 2];
                sum[r] += score = __expf(score - new_top);
            }
        }
        UNROLL
        for (uint32_t i = 0; i < WIDTH / 2; i++)
            out[i / 4][i % 4] *= fade[i / 2 % 2];

        await_copies();
        __syncthreads();
        if (start + TILE < seen.end)
            fetch_tile(job, job.cache.key, seen, start + TILE, 0, depth / 8, keys);
        UNROLL
        for (uint32_t n = 0; n < TILE / 8; n += 2) {
            const uint32_t a[] = {pack_halves(scores[n][0], scores[n][1]),
                                  pack_halves(scores[n][2], scores[n][3]),
                                  pack_halves(scores[n + 1][0], scores[n + 1][1]),
                                  pack_halves(scores[n + 1][2], scores[n + 1][3])};
            UNROLL
            for (uint32_t d = 0; d < WIDTH / 8; d += 2) {
                uint32_t b[4];
                load_matrices<true>(b, values + (8 * n + lane() % 16) * (WIDTH + PADDING) + 8 * d +
                                           lane() / 16 * 8);
                multiply_tiles(out[d], a, b[0], b[1]);
                multiply_tiles(out[d + 1], a, b[2], b[3]);
            }
        }
    }

    UNROLL
    for (int r = 0; r < 2; r++) {
        uint32_t query = first + lane() / 4 + 8 * r, padded = round_up(size, 8);
        float total = team_sum(sum[r], 4), *partial = job.partial(row_at(query), head_at(query), 0);
        if (query >= all) continue;
        UNROLL
        for (uint32_t d = 0; d < WIDTH / 8; d++) {
            uint32_t at = blockIdx.z * WIDTH + 8 * d + lane() % 4 * 2;
            if (at < padded) *(float2 *)(partial + at) = {out[d][2 * r], out[d][2 * r + 1]};
        }
        if (blockIdx.z == 0 && lane() % 4 == 0) *(float2 *)(partial + padded) = {top[r], total};
    }
}

} // namespace

bool attend_tiles(const hr_pass *pass, attention_job job, uint32_t first_row, uint32_t rows) {
    uint32_t size = job.cache.size, width = size <= 64 ? 64 : size <= 128 ? 128 : 256;
    uint32_t stride = round_up(size, 16) + PADDING, warps = MOST_WARPS;
    auto bytes = [&] {
        return 2 * ((warps * WARP_QUERIES + TILE) * stride + TILE * (width + PADDING));
    };
    while (warps && bytes() > hr_cuda_of(pass)->most_shared_bytes)
        warps /= 2;
    if (!warps || job.chosen || !job.suits_halves()) return false;
    job.first_row = first_row;
    job.rows = rows;
    job.splits = 1;
    dim3 grid = {div_up(rows * job.group(), warps * WARP_QUERIES), job.cache.kv_heads,
                 div_up(size, width)};
    launch(pass,
           width == 64    ? attend<64>
           : width == 128 ? attend<128>
                          : attend<256>,
           {grid, warps * WARP, bytes()}, job);
    combine_partials(pass, job);
    return true;
}
