/* The gated delta net. Each column of a head's matrix is a recurrence of its own, which eight lanes
 * keep in registers through a whole run. A second kernel norms and gates the results.
 *
 * The matrices cannot step back, so tentative rows leave them alone and go into a journal, from
 * which the next run replays those that it starts after. A value head's state is its matrix, by
 * column; its journal, of the conv - 1 rows that the matrix saw last and then the tentative ones;
 * and the position that the matrix stands at.
 */
#include "backend/cuda/kernel.cuh"

namespace {

constexpr uint32_t COLUMN_LANES = 8, COLUMNS = BLOCK / COLUMN_LANES, WARPS = BLOCK / WARP;
constexpr uint32_t STRIDE = 4 * COLUMN_LANES; /* values that a column's lanes load at once */
constexpr float UNIT_EPSILON = 1e-6F;

struct head_layout {
    hr_delta_shape shape;
    uint32_t draft;

    __host__ __device__ uint32_t column_floats() const {
        return round_up(shape.key_size, STRIDE);
    }
    /* q, k, v, alpha and beta */
    __host__ __device__ uint32_t entry_floats() const {
        return 2 * shape.key_size + shape.value_size + 2;
    }
    __host__ __device__ uint32_t journal_at() const {
        return shape.value_size * column_floats();
    }
    __host__ __device__ uint32_t position_at() const {
        return journal_at() + (shape.conv - 1 + draft) * entry_floats();
    }
    __host__ __device__ uint32_t floats() const {
        return round_up(position_at() + 1, 32);
    }
};

struct delta_job {
    head_layout layout;
    const hr_cuda_run *runs;
    size_t offset;
    const float *conv, *decay, *decay_bias, *norm;
    float epsilon;
    hr_buffer qkv, z, alpha, beta, out;
};

struct entry {
    float *q, *k, *v, *alpha, *beta;
};

/* One value head in one run. Rows count from the first that is replayed. */
struct head_view {
    const delta_job &job;
    hr_cuda_run run;
    float *state;
    uint32_t head, replayed, q_at, k_at, v_at;

    __device__ head_view(const delta_job &of, uint32_t run_index, uint32_t index)
        : job(of), run(of.runs[run_index]), head(index) {
        const hr_delta_shape &s = job.layout.shape;
        uint32_t key_head = s.tiled_heads ? head % s.key_heads : head / (s.value_heads / s.key_heads);
        q_at = key_head * s.key_size;
        k_at = q_at + s.key_heads * s.key_size;
        v_at = 2 * s.key_heads * s.key_size + head * s.value_size;
        state = (float *)(run.recurrent + job.offset) + head * job.layout.floats();
        replayed = min(run.position - position(), job.layout.draft); /* a saved state may lie */
    }
    __device__ uint32_t &position() const {
        return ((uint32_t *)state)[job.layout.position_at()];
    }
    __device__ uint32_t rows() const {
        return replayed + run.rows;
    }
    __device__ float *journal(uint32_t index) const {
        return state + job.layout.journal_at() + index * job.layout.entry_floats();
    }
    /* Counted from the journal's oldest, so that row r is entry r + conv - 1. */
    __device__ entry at(uint32_t index) const {
        const hr_delta_shape &s = job.layout.shape;
        if (index < s.conv - 1 + replayed) {
            float *q = journal(index), *v = q + 2 * s.key_size;
            return {q, q + s.key_size, v, v + s.value_size, v + s.value_size + 1};
        }
        uint32_t row = run.first_row + index - (s.conv - 1 + replayed);
        float *x = row_of(job.qkv, row);
        return {x + q_at, x + k_at, x + v_at, row_of(job.alpha, row) + head,
                row_of(job.beta, row) + head};
    }
};

/* A few rows, ready for the recurrence. */
template <int LOADS> struct prepared {
    static constexpr uint32_t ROWS = 128 / LOADS;
    alignas(16) float q[ROWS][LOADS * STRIDE], k[ROWS][LOADS * STRIDE];
    float v[ROWS][COLUMNS];
    float2 rates[ROWS]; /* the decay, and beta */
};

/* By one warp. */
template <int LOADS>
__device__ void prepare_row(const head_view &h, uint32_t row, prepared<LOADS> &to, uint32_t at) {
    const delta_job &job = h.job;
    const hr_delta_shape &s = job.layout.shape;
    uint32_t column = min(blockIdx.x * COLUMNS + lane(), s.value_size - 1);
    float q[LOADS] = {}, k[LOADS] = {}, v = 0;
    entry own = h.at(row + s.conv - 1);
    float alpha = *own.alpha + job.decay_bias[h.head], beta = *own.beta, rate = job.decay[h.head];
#pragma unroll 4
    for (uint32_t tap = 0; tap < s.conv; tap++) {
        entry e = h.at(row + tap);
        const float *weights = job.conv + tap * job.qkv.width;
        UNROLL
        for (uint32_t i = 0; i < LOADS; i++) {
            uint32_t d = min(i * WARP + lane(), s.key_size - 1);
            q[i] += e.q[d] * __ldg(weights + h.q_at + d);
            k[i] += e.k[d] * __ldg(weights + h.k_at + d);
        }
        v += e.v[column] * __ldg(weights + h.v_at + column);
    }
    float q_squares = 0, k_squares = 0;
    UNROLL
    for (uint32_t i = 0; i < LOADS; i++) {
        bool inside = i * WARP + lane() < s.key_size;
        q[i] = inside ? activate(q[i], HR_SILU) : 0, q_squares += q[i] * q[i];
        k[i] = inside ? activate(k[i], HR_SILU) : 0, k_squares += k[i] * k[i];
    }
    float q_by = inverse_rms(team_sum(q_squares), 1, UNIT_EPSILON) * rsqrtf((float)s.key_size);
    float k_by = inverse_rms(team_sum(k_squares), 1, UNIT_EPSILON);
    UNROLL
    for (uint32_t i = 0; i < LOADS; i++) {
        to.q[at][i * WARP + lane()] = q[i] * q_by;
        to.k[at][i * WARP + lane()] = k[i] * k_by;
    }
    to.v[at][lane()] = activate(v, HR_SILU);
    if (lane() == 0)
        to.rates[at] = {expf(rate * (alpha > 20 ? alpha : log1pf(expf(alpha)))), sigmoid(beta)};
}

__device__ inline void add_products(float4 &sums, float4 a, float4 b) {
    sums = {sums.x + a.x * b.x, sums.y + a.y * b.y, sums.z + a.z * b.z, sums.w + a.w * b.w};
}

__device__ inline float column_sum(float4 sums) {
    return team_sum((sums.x + sums.y) + (sums.z + sums.w), COLUMN_LANES);
}

template <int LOADS>
__device__ inline float step(float4 (&s)[LOADS], const prepared<LOADS> &rows, uint32_t at) {
    const float4 *keys = (const float4 *)rows.k[at] + lane() % COLUMN_LANES;
    const float4 *queries = (const float4 *)rows.q[at] + lane() % COLUMN_LANES;
    float4 k[LOADS], recalled = {}, result = {};
    UNROLL
    for (int i = 0; i < LOADS; i++)
        add_products(recalled, k[i] = keys[i * COLUMN_LANES], s[i]);
    float decay = rows.rates[at].x;
    float news = rows.rates[at].y * (rows.v[at][threadIdx.x / COLUMN_LANES] - decay * column_sum(recalled));
    UNROLL
    for (int i = 0; i < LOADS; i++) {
        s[i] = {s[i].x * decay + k[i].x * news, s[i].y * decay + k[i].y * news,
                s[i].z * decay + k[i].z * news, s[i].w * decay + k[i].w * news};
        add_products(result, queries[i * COLUMN_LANES], s[i]);
    }
    return column_sum(result);
}

/* The grid is columns, value heads, runs. */
template <int LOADS>
__global__ void __launch_bounds__(BLOCK) recur(const delta_job __grid_constant__ job) {
    __shared__ prepared<LOADS> rows;
    enter();
    head_view h(job, blockIdx.z, blockIdx.y);
    uint32_t size = job.layout.shape.value_size;
    uint32_t column = blockIdx.x * COLUMNS + threadIdx.x / COLUMN_LANES;
    uint32_t loads = column < size ? job.layout.column_floats() / STRIDE : 0;
    float4 s[LOADS], *stored = (float4 *)(h.state + column * job.layout.column_floats()) +
                               lane() % COLUMN_LANES;
    UNROLL
    for (uint32_t i = 0; i < LOADS; i++)
        s[i] = i < loads ? stored[i * COLUMN_LANES] : float4{};

    uint32_t firm = h.rows() - h.run.tentative;
    bool writes = loads && lane() % COLUMN_LANES == 0;
    float *out = row_of(job.out, h.run.first_row) + h.head * size + column;
    for (uint32_t first = 0, count; first < h.rows(); first += count) {
        count = min((first < firm ? firm : h.rows()) - first, rows.ROWS);
        __syncthreads();
        for (uint32_t at = warp(); at < count; at += WARPS)
            prepare_row(h, first + at, rows, at);
        __syncthreads();
#pragma unroll 2
        for (uint32_t at = 0; at < count; at++) {
            float result = step(s, rows, at);
            if (writes && first + at >= h.replayed)
                out[(size_t)(first + at - h.replayed) * job.out.width] = result;
        }
        UNROLL
        for (uint32_t i = 0; i < LOADS; i++)
            if (first + count == firm && i < loads) stored[i * COLUMN_LANES] = s[i];
    }
}

/* Entries only move towards the front, and each thread keeps to its own values. */
__device__ void write_journal(const delta_job &job, uint32_t run) {
    head_view h(job, run, blockIdx.y);
    const hr_delta_shape &s = job.layout.shape;
    uint32_t firm = h.rows() - h.run.tentative, v_at = 2 * s.key_size, end = v_at + s.value_size;
    EACH_THREAD (d, job.layout.entry_floats())
        for (uint32_t i = 0; i < s.conv - 1 + h.run.tentative; i++) {
            entry e = h.at(firm + i);
            h.journal(i)[d] = d < s.key_size ? e.q[d]
                              : d < v_at     ? e.k[d - s.key_size]
                              : d < end      ? e.v[d - v_at]
                                             : *(d == end ? e.alpha : e.beta);
        }
    __syncthreads();
    if (threadIdx.x == 0) h.position() = h.run.position + h.run.rows - h.run.tentative;
}

/* For each value head, a warp for each row; and then a block for each run. */
__global__ void __launch_bounds__(BLOCK) conclude(const delta_job __grid_constant__ job) {
    enter();
    uint32_t row_blocks = div_up(job.out.rows, WARPS), row = blockIdx.x * WARPS + warp();
    if (blockIdx.x >= row_blocks) return write_journal(job, blockIdx.x - row_blocks);
    if (row >= job.out.rows) return;
    uint32_t size = job.layout.shape.value_size;
    float *x = row_of(job.out, row) + blockIdx.y * size, squares = 0;
    const float *z = row_of(job.z, row) + blockIdx.y * size;
#pragma unroll 4
    for (uint32_t d = lane(); d < size; d += WARP)
        squares += x[d] * x[d];
    float by = inverse_rms(team_sum(squares), size, job.epsilon);
#pragma unroll 4
    for (uint32_t d = lane(); d < size; d += WARP)
        x[d] *= by * __ldg(job.norm + d) * sigmoid(z[d]) * (job.layout.shape.sigmoid_gate ? 1 : z[d]);
}

} // namespace

size_t hr_cuda_delta_bytes(const hr_cuda *cuda, const hr_delta_shape *shape) {
    return sizeof(float) * shape->value_heads * head_layout{*shape, cuda->draft}.floats();
}

void hr_cuda_delta(hr_pass *pass, const hr_delta *op) {
    if (!hr_pass_live(pass)) return;
    const hr_cuda *cuda = hr_cuda_of(pass);
    const hr_delta_shape &shape = *op->shape;
    delta_job job = {{shape, cuda->draft}, cuda->batch.runs, cuda->backend.state.offset[op->layer],
                     hr_cuda_floats(op->conv), hr_cuda_floats(op->decay),
                     hr_cuda_floats(op->decay_bias), hr_cuda_floats(op->norm), op->epsilon,
                     op->qkv, op->z, op->alpha, op->beta, op->out};
    uint32_t runs = pass->batch.run_count;
    launch(pass, shape.key_size <= 4 * STRIDE ? recur<4> : recur<HR_MAX_HEAD_SIZE / STRIDE>,
           {{div_up(shape.value_size, COLUMNS), shape.value_heads, runs}}, job);
    launch(pass, conclude, {{div_up(op->out.rows, WARPS) + runs, shape.value_heads}}, job);
}
