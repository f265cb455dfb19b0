/* The delta net in chunks, on the tensor cores (Yang and others, arXiv 2412.06464).
 *
 * With S the matrix before a chunk, g each row's decay since then, and D[i][j] = g[i] / g[j] for
 * j <= i, the rows' news N, their results O and the next matrix are
 *     N = T (V - g K S), where T = (I + beta D K K' below the diagonal)^-1 beta
 *     O = g Q S + (D Q K') N
 *     S = g[last] S + K' (g[last] / g) N
 * One kernel finds all that does not depend on S, for every chunk at once. In the next, each warp
 * takes 16 columns of S through the chunks, and holds everything transposed in its registers.
 */
#include "backend/cuda/delta.cuh"

namespace {

constexpr uint32_t CHUNK = WARP, SIZE = USUAL_HEAD, WARPS = BLOCK / WARP;
constexpr uint32_t PADDING = 8; /* halves, so that eight rows start in different banks */

struct alignas(16) chunk {
    __half q[CHUNK][SIZE + PADDING], k[CHUNK][SIZE + PADDING], v[CHUNK][SIZE + PADDING];
    __half solved[CHUNK][CHUNK + PADDING], scores[CHUNK][CHUNK + PADDING]; /* T, and D Q K' */
    float since[CHUNK], until[CHUNK];                                      /* g, and g[last] / g */
};

struct chunks_job {
    delta_job all;
    uint32_t run;
    chunk *chunks; /* [value head][stride] */
    uint32_t stride;
};

/* Operand b of two products, each with 8 of the 16 rows from `row`, at 16 columns from `column`. */
template <size_t WIDTH>
__device__ inline void load_rows(uint32_t (&b)[4], const __half (*m)[WIDTH], uint32_t row,
                                 uint32_t column) {
    load_matrices<false>(b, &m[row + lane() / 16 * 8 + lane() % 8][column + lane() / 8 % 2 * 8]);
}

/* ---- Every chunk at once ------------------------------------------------------------------- */

struct workings {
    float logs[CHUNK], betas[CHUNK]; /* the first of g */
    alignas(16) float likeness[CHUNK][CHUNK];
};

constexpr uint32_t FILL_ROWS = 4;

/* By one warp: a part of some rows. */
__device__ inline void fill_rows(chunk &c, const head_view &h, uint32_t first_row, uint32_t at,
                                 delta_part part) {
    float x[SIZE / WARP][FILL_ROWS];
    UNROLL
    for (uint32_t i = 0; i < SIZE / WARP; i++)
        h.convolve(x[i], first_row + at, part, i * WARP + lane());
    UNROLL
    for (uint32_t r = 0; r < FILL_ROWS; r++) {
        float squares =
            x[0][r] * x[0][r] + x[1][r] * x[1][r] + x[2][r] * x[2][r] + x[3][r] * x[3][r];
        float by = part == VALUES ? 1 : h.unit_factor(part, team_sum(squares));
        __half *to = (part == QUERIES ? c.q : part == KEYS ? c.k : c.v)[at + r];
        UNROLL
        for (uint32_t i = 0; i < SIZE / WARP; i++)
            to[i * WARP + lane()] = __float2half_rn(by * x[i][r]);
    }
}

/* By four warps: the two halves of K K', and of Q K'. */
__device__ inline void compare_rows(chunk &c, workings &w) {
    uint32_t first = warp() % 2 * 16;
    bool keys = warp() < 2;
    float dots[CHUNK / 8][4] = {};
    UNROLL
    for (uint32_t d = 0; d < SIZE; d += 16) {
        uint32_t a[4], b[4];
        load_matrices<false>(a, &(keys ? c.k : c.q)[first + lane() % 16][d + lane() / 16 * 8]);
        UNROLL
        for (uint32_t n = 0; n < CHUNK / 8; n += 2) {
            load_rows(b, c.k, 8 * n, d);
            multiply_tiles(dots[n], a, b[0], b[1]);
            multiply_tiles(dots[n + 1], a, b[2], b[3]);
        }
    }
    UNROLL
    for (uint32_t at = 0; at < CHUNK / 2; at++) {
        uint32_t i = first + lane() / 4 + at / 2 % 2 * 8, j = at / 4 * 8 + lane() % 4 * 2 + at % 2;
        float x = j <= i ? dots[at / 4][at % 4] * __expf(w.logs[i] - w.logs[j]) : 0;
        if (keys)
            w.likeness[i][j] = x * w.betas[i];
        else
            c.scores[i][j] = __float2half_rn(x);
    }
}

/* By one warp: forward substitution, a column for each lane. */
__device__ inline void solve(chunk &c, const workings &w) {
    float column[CHUNK];
    UNROLL
    for (uint32_t i = 0; i < CHUNK; i++) {
        column[i] = i == lane() ? w.betas[i] : 0;
        UNROLL
        for (uint32_t j = 0; j < i; j++)
            column[i] -= w.likeness[i][j] * column[j];
        c.solved[i][lane()] = __float2half_rn(column[i]);
    }
}

/* A block for each chunk and value head. Rows past the run's end change nothing. */
__global__ void __launch_bounds__(BLOCK, 3) prepare_chunks(const chunks_job __grid_constant__ job) {
    __shared__ chunk c;
    __shared__ workings w;
    enter();
    head_view h(job.all, job.run, blockIdx.y);
    if (blockIdx.x * CHUNK >= h.rows()) return;
    ROLLED
    for (uint32_t task = warp(); task < 3 * CHUNK / FILL_ROWS; task += WARPS)
        fill_rows(c, h, blockIdx.x * CHUNK, task / 3 * FILL_ROWS, (delta_part)(task % 3));
    if (warp() == 0) {
        /* Nothing outlasts a decay of e^-30, and a greater one would swamp the sums of the others.
         */
        uint32_t row = blockIdx.x * CHUNK + lane();
        float2 rates = row < h.rows() ? h.rates(row) : float2{};
        float sum = rates.x < -30 ? -30 : rates.x;
        w.betas[lane()] = rates.y;
        UNROLL
        for (uint32_t gap = 1; gap < WARP; gap *= 2)
            if (float other = __shfl_sync(ALL_LANES, sum, lane() - gap); lane() >= gap)
                sum += other;
        w.logs[lane()] = sum;
        c.since[lane()] = __expf(sum);
        c.until[lane()] = __expf(__shfl_sync(ALL_LANES, sum, WARP - 1) - sum);
    }
    __syncthreads();
    if (warp() < 4) compare_rows(c, w);
    __syncthreads();
    if (warp() == 0) solve(c, w);
    __syncthreads();
    EACH_THREAD (i, sizeof c / sizeof(uint4))
        ((uint4 *)&job.chunks[blockIdx.y * job.stride + blockIdx.x])[i] = ((const uint4 *)&c)[i];
}

/* ---- One chunk after another --------------------------------------------------------------- */

constexpr uint32_t PASS_THREADS = 128, PASS_COLUMNS = PASS_THREADS / WARP * 16;

/* Operand a, from two results side by side. */
__device__ inline void as_operand(uint32_t (&a)[4], const float (&left)[4],
                                  const float (&right)[4]) {
    a[0] = pack_halves(left[0], left[1]), a[1] = pack_halves(left[2], left[3]);
    a[2] = pack_halves(right[0], right[1]), a[3] = pack_halves(right[2], right[3]);
}

/* sums += x m', where m has a row for each of the chunk's. */
template <size_t TILES, size_t WIDTH>
__device__ inline void add_product(float (&sums)[CHUNK / 8][4], const float (&x)[TILES][4],
                                   const __half (*m)[WIDTH]) {
    UNROLL
    for (uint32_t tile = 0; tile < TILES; tile += 2) {
        uint32_t a[4], b[4];
        as_operand(a, x[tile], x[tile + 1]);
        UNROLL
        for (uint32_t n = 0; n < CHUNK / 8; n += 2) {
            load_rows(b, m, 8 * n, 8 * tile);
            multiply_tiles(sums[n], a, b[0], b[1]);
            multiply_tiles(sums[n + 1], a, b[2], b[3]);
        }
    }
}

/* Which row of the chunk a lane's value i is for. */
__device__ inline uint32_t row_at(uint32_t i) {
    return i / 4 * 8 + lane() % 4 * 2 + i % 2;
}

__device__ inline void take_chunk(float (&s)[SIZE / 8][4], const chunk &c, uint32_t column,
                                  float (&results)[CHUNK / 8][4]) {
    float surprise[CHUNK / 8][4] = {}, news[CHUNK / 8][4] = {};
    add_product(surprise, s, c.k);
    add_product(results, s, c.q);
    UNROLL
    for (uint32_t i = 0; i < CHUNK / 2; i++) {
        float value = __half2float(c.v[row_at(i)][column + i / 2 % 2 * 8]), g = c.since[row_at(i)];
        surprise[i / 4][i % 4] = value - g * surprise[i / 4][i % 4];
        results[i / 4][i % 4] *= g;
    }
    add_product(news, surprise, c.solved);
    add_product(results, news, c.scores);
    UNROLL
    for (uint32_t i = 0; i < CHUNK / 2; i++)
        news[i / 4][i % 4] *= c.until[row_at(i)];
    UNROLL
    for (uint32_t i = 0; i < SIZE / 2; i++)
        s[i / 4][i % 4] *= c.since[CHUNK - 1];
    UNROLL
    for (uint32_t n = 0; n < CHUNK / 8; n += 2) {
        uint32_t a[4], b[4];
        as_operand(a, news[n], news[n + 1]);
        UNROLL
        for (uint32_t d = 0; d < SIZE / 8; d += 2) {
            load_matrices<true>(b, &c.k[8 * n + lane() % 16][8 * d + lane() / 16 * 8]);
            multiply_tiles(s[d], a, b[0], b[1]);
            multiply_tiles(s[d + 1], a, b[2], b[3]);
        }
    }
}

__global__ void __launch_bounds__(PASS_THREADS)
    pass_chunks(const chunks_job __grid_constant__ job) {
    enter();
    head_view h(job.all, job.run, blockIdx.y);
    chunk *both = (chunk *)dynamic_shared();
    auto fetch = [&](uint32_t index) {
        const uint4 *from = (const uint4 *)&job.chunks[blockIdx.y * job.stride + index];
        UNROLL
        for (uint32_t n = 0; n < div_up(sizeof(chunk) / sizeof(uint4), PASS_THREADS); n++)
            if (uint32_t i = n * PASS_THREADS + threadIdx.x; i < sizeof(chunk) / sizeof(uint4))
                copy_soon((uint4 *)&both[index % 2] + i, from + i);
    };
    uint32_t size = job.all.layout.shape.value_size, count = div_up(h.rows(), CHUNK);
    uint32_t column = blockIdx.x * PASS_COLUMNS + warp() * 16 + lane() / 4;
    float s[SIZE / 8][4], *stored = h.state + column * SIZE + lane() % 4 * 2;
    UNROLL
    for (uint32_t i = 0; i < SIZE / 2; i++)
        s[i / 4][i % 4] =
            column + i / 2 % 2 * 8 < size ? stored[i / 2 % 2 * 8 * SIZE + i / 4 * 8 + i % 2] : 0;
    fetch(0);
    ROLLED
    for (uint32_t index = 0; index < count; index++) {
        await_copies();
        __syncthreads();
        if (index + 1 < count) fetch(index + 1);
        if (index + 3 < count)
            prefetch(&job.chunks[blockIdx.y * job.stride + index + 3], sizeof(chunk), threadIdx.x,
                     PASS_THREADS);
        float results[CHUNK / 8][4] = {};
        take_chunk(s, both[index % 2], column, results);
        UNROLL
        for (uint32_t i = 0; i < CHUNK / 2; i++) {
            uint32_t row = index * CHUNK + row_at(i), own = column + i / 2 % 2 * 8;
            if (row >= h.replayed && row < h.rows() && own < size)
                h.out(row)[own] = results[i / 4][i % 4];
        }
    }
    UNROLL
    for (uint32_t i = 0; i < SIZE / 2; i++)
        if (column + i / 2 % 2 * 8 < size)
            stored[i / 2 % 2 * 8 * SIZE + i / 4 * 8 + i % 2] = s[i / 4][i % 4];
}

/* A warp for each row, and a last block for the journal. Only that one may trust the position. */
__global__ void __launch_bounds__(BLOCK) conclude_chunks(const chunks_job __grid_constant__ job) {
    enter();
    head_view h(job.all, job.run, blockIdx.y);
    uint32_t row = blockIdx.x * WARPS + warp();
    __syncthreads();
    if (blockIdx.x + 1 == gridDim.x)
        h.write_journal(threadIdx.x, BLOCK);
    else if (row < h.run.rows)
        h.conclude(h.replayed + row);
}

} // namespace

void run_chunks(hr_pass *pass, const delta_job &all) {
    scratch_scope scope(pass);
    const hr_delta_shape &shape = all.layout.shape;
    if (!all.layout.is_chunked(all.out.rows, 0)) return;
    uint32_t stride = div_up(all.out.rows + all.layout.draft, CHUNK);
    chunks_job job = {all, 0, take<chunk>(pass, (size_t)stride * shape.value_heads), stride};
    for (; hr_pass_live(pass) && job.run < pass->batch.run_count; job.run++) {
        const hr_run &run = pass->batch.runs[job.run];
        if (!all.layout.is_chunked(run.rows, run.tentative)) continue;
        launch(pass, prepare_chunks,
               {{div_up(run.rows + all.layout.draft, CHUNK), shape.value_heads}}, job);
        launch(pass, pass_chunks,
               {{div_up(shape.value_size, PASS_COLUMNS), shape.value_heads},
                PASS_THREADS,
                2 * sizeof(chunk)},
               job);
        launch(pass, conclude_chunks, {{div_up(run.rows, WARPS) + 1, shape.value_heads}}, job);
    }
}
