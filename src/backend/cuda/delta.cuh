/* The gated delta net: what its two forms share.
 *
 * The matrices cannot step back, so tentative rows leave them alone and go into a journal, from
 * which the next run replays those that it starts after. A value head's state is its matrix, by
 * column; its journal, of the conv - 1 rows that the matrix saw last and then the tentative ones;
 * and the position that the matrix stands at.
 */
#ifndef HR_CUDA_DELTA_CUH
#define HR_CUDA_DELTA_CUH

#include "backend/cuda/kernel.cuh"

constexpr uint32_t USUAL_HEAD = 128; /* the most keys or values that the chunked form takes */

struct head_layout {
    hr_delta_shape shape;
    uint32_t draft;

    __host__ __device__ uint32_t column_floats() const {
        return round_up(shape.key_size, USUAL_HEAD);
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
    __host__ __device__ bool is_chunked(uint32_t rows, uint32_t tentative) const {
        return rows > HR_FEW_ROWS && !tentative && shape.key_size <= USUAL_HEAD &&
               shape.value_size <= USUAL_HEAD;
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

/* Takes the scratch, and takes each run that is_chunked through the layer. */
void run_chunks(hr_pass *pass, const delta_job &job);

enum delta_part : uint32_t { QUERIES, KEYS, VALUES };

/* One value head in one run. Rows count from the first that is replayed. */
struct head_view {
    const delta_job &job;
    hr_cuda_run run;
    float *state;
    uint32_t head, replayed, q_at, k_at, v_at;

    struct entry {
        const float *q, *k, *v, *alpha, *beta;
    };

    /* It reads nothing that an earlier layer writes. */
    __device__ head_view(const delta_job &of, uint32_t run_index, uint32_t index)
        : job(of), run(of.runs[run_index]), head(index) {
        const hr_delta_shape &s = job.layout.shape;
        uint32_t key_head =
            s.tiled_heads ? head % s.key_heads : head / (s.value_heads / s.key_heads);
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
    __device__ float *out(uint32_t row) const {
        return row_of(job.out, run.first_row + row - replayed) + head * job.layout.shape.value_size;
    }

    /* Counted from the journal's oldest, so that row r is entry r + conv - 1. */
    __device__ entry at(uint32_t index) const {
        const hr_delta_shape &s = job.layout.shape;
        bool old = index < s.conv - 1 + replayed;
        uint32_t row = run.first_row + index - (s.conv - 1 + replayed);
        const float *x = old ? journal(index) : row_of(job.qkv, row);
        const float *rates = x + 2 * s.key_size + s.value_size;
        return {x + (old ? 0 : q_at), x + (old ? s.key_size : k_at),
                x + (old ? 2 * s.key_size : v_at), old ? rates : row_of(job.alpha, row) + head,
                old ? rates + 1 : row_of(job.beta, row) + head};
    }

    /* The logarithm of a row's decay, and its beta. */
    __device__ float2 rates(uint32_t row) const {
        entry own = at(row + job.layout.shape.conv - 1);
        float alpha = *own.alpha + __ldg(job.decay_bias + head), beta = *own.beta;
        return {__ldg(job.decay + head) * (alpha > 20 ? alpha : log1pf(__expf(alpha))),
                sigmoid(beta)};
    }

    /* One channel of a part, for COUNT rows from `row` on. Past the run's end it repeats the last.
     */
    template <uint32_t COUNT>
    __device__ void convolve(float (&out)[COUNT], uint32_t row, delta_part part, uint32_t d) const {
        const hr_delta_shape &s = job.layout.shape;
        uint32_t size = part == VALUES ? s.value_size : s.key_size, within = min(d, size - 1);
        uint32_t channel = within + (part == QUERIES ? q_at : part == KEYS ? k_at : v_at);
        uint32_t old = s.conv - 1 + replayed, last = old + run.rows - 1;
        const float *journalled = journal(0) + part * s.key_size + within;
        const float *given = row_of(job.qkv, run.first_row) + channel;
        UNROLL
        for (float &x : out)
            x = 0;
        for (uint32_t first = 0; first < s.conv; first += 4) {
            float weights[4], x[COUNT + 3];
            UNROLL
            for (uint32_t i = 0; i < 4; i++)
                weights[i] = first + i < s.conv
                                 ? __ldg(job.conv + (first + i) * job.qkv.width + channel)
                                 : 0;
            UNROLL
            for (uint32_t i = 0; i < COUNT + 3; i++) {
                uint32_t index = min(row + first + i, last);
                x[i] = index < old ? journalled[index * job.layout.entry_floats()]
                                   : given[(size_t)(index - old) * job.qkv.width];
            }
            UNROLL
            for (uint32_t i = 0; i < 4 * COUNT; i++)
                out[i / 4] += weights[i % 4] * x[i / 4 + i % 4];
        }
        UNROLL
        for (float &x : out)
            x = d < size ? activate(x, HR_SILU) : 0;
    }

    /* What brings a query or a key to its length. */
    __device__ float unit_factor(delta_part part, float squares) const {
        constexpr float UNIT_EPSILON = 1e-6F;
        return inverse_rms(squares, 1, UNIT_EPSILON) *
               (part == QUERIES ? rsqrtf((float)job.layout.shape.key_size) : 1);
    }

    /* By one warp: the gated norm of a row's results. */
    __device__ void conclude(uint32_t row) const {
        uint32_t size = job.layout.shape.value_size;
        float *x = out(row), squares = 0;
        const float *z = row_of(job.z, run.first_row + row - replayed) + head * size;
#pragma unroll 4
        for (uint32_t d = lane(); d < size; d += WARP)
            squares += x[d] * x[d];
        float by = inverse_rms(team_sum(squares), size, job.epsilon);
        for (uint32_t first = lane(); first < size; first += 4 * WARP) {
            float y[4];
            UNROLL
            for (uint32_t i = 0; i < 4; i++) {
                uint32_t d = min(first + i * WARP, size - 1);
                y[i] = x[d] * by * __ldg(job.norm + d) * sigmoid(z[d]) *
                       (job.layout.shape.sigmoid_gate ? 1 : z[d]);
            }
            UNROLL
            for (uint32_t i = 0; i < 4; i++)
                if (first + i * WARP < size) x[first + i * WARP] = y[i];
        }
    }

    /* By some threads of a block whose others have all read the position. Entries only move towards
     * the front, and each thread keeps to its own values. */
    __device__ void write_journal(uint32_t member, uint32_t members) const {
        const hr_delta_shape &s = job.layout.shape;
        uint32_t firm = rows() - run.tentative, values = 2 * s.key_size,
                 end = values + s.value_size;
        uint32_t count = s.conv - 1 + run.tentative;
        for (uint32_t d = member; d < job.layout.entry_floats(); d += members)
            for (uint32_t first = 0; first < count; first += 4) {
                float x[4];
                UNROLL
                for (uint32_t i = 0; i < 4; i++) {
                    entry e = at(firm + min(first + i, count - 1));
                    x[i] = *(d < s.key_size ? e.q + d
                             : d < values   ? e.k + d - s.key_size
                             : d < end      ? e.v + d - values
                             : d == end     ? e.alpha
                                            : e.beta);
                }
                UNROLL
                for (uint32_t i = 0; i < 4; i++)
                    if (first + i < count) journal(first + i)[d] = x[i];
            }
        if (member == 0) position() = run.position + run.rows - run.tentative;
    }
};

#endif
