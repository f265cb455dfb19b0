/* The delta net row by row, in one launch. Each column of a head's matrix is a recurrence of its
 * own, which a few lanes keep in registers. */
#include "backend/cuda/delta.cuh"

namespace {

constexpr uint32_t THREADS = 512, WARPS = THREADS / WARP, LOADS = 8; /* of four values, by a lane */

/* A few rows, ready for the recurrence but for the lengths of their queries and keys. */
template <uint32_t SIZE> struct prepared {
    static constexpr uint32_t LANES = SIZE / LOADS / 4, COLUMNS = THREADS / LANES,
                              ROWS = 2048 / SIZE;
    static constexpr uint32_t KEY_TASKS = SIZE / WARP, TASKS = 2 * KEY_TASKS + COLUMNS / WARP + 1;
    alignas(16) float vectors[2][ROWS][SIZE], squares[2][ROWS][KEY_TASKS];
    float v[ROWS][COLUMNS];
    float2 rates[ROWS]; /* the decay, and beta */

    /* A warp's task is 32 channels of a row, or its rates. */
    __device__ void fill(const head_view &h, uint32_t row, uint32_t column, uint32_t at,
                         uint32_t task) {
        if (task == TASKS - 1) {
            float2 own = h.rates(row);
            if (lane() == 0) rates[at] = {__expf(own.x), own.y};
            return;
        }
        delta_part part = (delta_part)(task / KEY_TASKS);
        uint32_t d = task % KEY_TASKS * WARP + lane();
        float x[1];
        h.convolve(x, row, part, part == VALUES ? column + d : d);
        (part == VALUES ? v[at] : vectors[part][at])[d] = x[0];
        float sum = team_sum(x[0] * x[0]);
        if (part != VALUES && lane() == 0) squares[part][at][task % KEY_TASKS] = sum;
    }

    __device__ float factor(const head_view &h, delta_part part, uint32_t at) const {
        float sum = 0;
        UNROLL
        for (float square : squares[part][at])
            sum += square;
        return h.unit_factor(part, sum);
    }

    __device__ static float dot(const float *x, const float4 (&s)[LOADS]) {
        float4 sums = {};
        UNROLL
        for (uint32_t i = 0; i < LOADS; i++) {
            float4 a = ((const float4 *)x)[i * LANES + lane() % LANES];
            sums = {sums.x + a.x * s[i].x, sums.y + a.y * s[i].y, sums.z + a.z * s[i].z,
                    sums.w + a.w * s[i].w};
        }
        return team_sum((sums.x + sums.y) + (sums.z + sums.w), LANES);
    }

    __device__ float step(const head_view &h, float4 (&s)[LOADS], uint32_t at) const {
        float decay = rates[at].x, by = factor(h, KEYS, at);
        float recalled = decay * by * dot(vectors[KEYS][at], s);
        float news = by * rates[at].y * (v[at][threadIdx.x / LANES] - recalled);
        UNROLL
        for (uint32_t i = 0; i < LOADS; i++) {
            float4 a = ((const float4 *)vectors[KEYS][at])[i * LANES + lane() % LANES];
            s[i] = {s[i].x * decay + a.x * news, s[i].y * decay + a.y * news,
                    s[i].z * decay + a.z * news, s[i].w * decay + a.w * news};
        }
        return factor(h, QUERIES, at) * dot(vectors[QUERIES][at], s);
    }
};

/* What a row needs but for its own inputs has not been touched since the last token. */
__device__ inline void warm_up(const head_view &h) {
    const hr_delta_shape &s = h.job.layout.shape;
    uint32_t part = warp() % 3, at = part == 0 ? h.q_at : part == 1 ? h.k_at : h.v_at;
    if (warp() / 3 < s.conv && warp() < WARPS - 1)
        prefetch(h.job.conv + warp() / 3 * h.job.qkv.width + at,
                 4 * (part == 2 ? s.value_size : s.key_size), lane(), WARP);
    if (warp() < WARPS - 1) return;
    prefetch(h.journal(0), 4 * (s.conv - 1 + h.replayed) * h.job.layout.entry_floats(), lane(),
             WARP);
    prefetch(h.job.norm, 4 * s.value_size, lane(), WARP);
    prefetch(h.job.decay + h.head, 16, lane(), WARP);
    prefetch(h.job.decay_bias + h.head, 16, lane(), WARP);
}

/* A block for each value head and run. */
template <uint32_t SIZE>
__global__ void __launch_bounds__(THREADS) recur(const delta_job __grid_constant__ job) {
    using rows_type = prepared<SIZE>;
    __shared__ rows_type rows;
    constexpr uint32_t LANES = rows_type::LANES;
    let_next_start();
    head_view h(job, blockIdx.y, blockIdx.x);
    if (job.layout.is_chunked(h.run.rows, h.run.tentative)) return await_last();
    warm_up(h);
    uint32_t size = job.layout.shape.value_size, firm = h.rows() - h.run.tentative;
    for (uint32_t first_column = 0; first_column < size; first_column += rows_type::COLUMNS) {
        uint32_t column = first_column + threadIdx.x / LANES;
        uint32_t loads = column < size ? job.layout.column_floats() / (4 * LANES) : 0;
        float4 s[LOADS];
        float4 *stored = (float4 *)(h.state + column * job.layout.column_floats()) + lane() % LANES;
        UNROLL
        for (uint32_t i = 0; i < LOADS; i++)
            s[i] = i < loads ? stored[i * LANES] : float4{};
        await_last();
        for (uint32_t first = 0, count; first < h.rows(); first += count) {
            count = min(h.rows() - first, rows_type::ROWS);
            ROLLED
            for (uint32_t i = warp(); i < count * rows_type::TASKS; i += WARPS)
                rows.fill(h, first + i / rows_type::TASKS, first_column, i / rows_type::TASKS,
                          i % rows_type::TASKS);
            __syncthreads();
            ROLLED
            for (uint32_t row = first; row < first + count; row++) {
                float result = rows.step(h, s, row - first);
                if (loads && lane() % LANES == 0 && row >= h.replayed) h.out(row)[column] = result;
                UNROLL
                for (uint32_t i = 0; i < LOADS; i++)
                    if (row + 1 == firm && i < loads) stored[i * LANES] = s[i];
            }
            __syncthreads();
        }
    }
    for (uint32_t row = h.replayed + warp(); row < h.rows(); row += WARPS)
        h.conclude(row);
    h.write_journal(THREADS - 1 - threadIdx.x, THREADS);
}

} // namespace

size_t hr_cuda_delta_bytes(const hr_cuda *cuda, const hr_delta_shape *shape) {
    return sizeof(float) * shape->value_heads * head_layout{*shape, cuda->draft}.floats();
}

void hr_cuda_delta(hr_pass *pass, const hr_delta *op) {
    const hr_cuda *cuda = hr_cuda_of(pass);
    const hr_delta_shape &shape = *op->shape;
    delta_job job = {{shape, cuda->draft},
                     cuda->batch.runs,
                     cuda->backend.state.offset[op->layer],
                     hr_cuda_floats(op->conv),
                     hr_cuda_floats(op->decay),
                     hr_cuda_floats(op->decay_bias),
                     hr_cuda_floats(op->norm),
                     op->epsilon,
                     op->qkv,
                     op->z,
                     op->alpha,
                     op->beta,
                     op->out};
    if (hr_pass_live(pass))
        launch(pass, shape.key_size <= USUAL_HEAD ? recur<USUAL_HEAD> : recur<HR_MAX_HEAD_SIZE>,
               {{shape.value_heads, pass->batch.run_count}, THREADS}, job);
    run_chunks(pass, job);
}
