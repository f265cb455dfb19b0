/* The index of sparse attention: it chooses the blocks that attention.cu then gathers.
 *
 * After its entries, a layer's part of a page holds each position's raw key, and then each block's
 * finished one. That is made again whenever the block's last position is written, so cutting a
 * sequence back leaves no trace.
 */
#include "backend/cuda/heads.cuh"

namespace {

constexpr uint32_t KEY_THREADS = 128, CHOICE_THREADS = 1024, MOST_CHOICE_ROWS = 256;

struct index_job {
    attention_job all;
    hr_index_shape shape;
    vector_format format;
    uint32_t key_bytes;
    hr_buffer q, k;
    const float *q_norm, *k_norm;
    float epsilon;
    uint32_t *chosen;
    float *scores; /* [the launch's rows][stride] */
    uint32_t stride;

    __device__ uint8_t *key(const hr_cuda_run &run, uint32_t position, uint32_t place) const {
        return run.pages[position / PAGE] + all.cache.offset + all.cache.page_bytes() +
               place * key_bytes;
    }
    __device__ uint8_t *raw_key(const hr_cuda_run &run, uint32_t position) const {
        return key(run, position, position % PAGE);
    }
    __device__ uint8_t *block_key(const hr_cuda_run &run, uint32_t block) const {
        return key(run, block * shape.block, PAGE + block % (PAGE / shape.block));
    }
};

struct turning_job {
    index_job index;
    rotation turning;
};

/* A block for each row's queries, and one for its key. */
__global__ void __launch_bounds__(KEY_THREADS)
    append_index(const turning_job __grid_constant__ both) {
    __shared__ float x[HR_MAX_HEAD_SIZE];
    enter();
    const index_job &job = both.index;
    uint32_t size = job.shape.head_size;
    sight own = job.all.sight_of(blockIdx.x);
    if (blockIdx.y == job.shape.heads) {
        load_vector(x, row_of(job.k, blockIdx.x), size, false, nullptr, 0);
        return store_floats(job.format, job.raw_key(own.run, own.position), x, size);
    }
    float *q = row_of(job.q, blockIdx.x) + blockIdx.y * size;
    load_vector(x, q, size, true, job.q_norm, job.epsilon);
    turn(x, both.turning, own.position);
    EACH_THREAD (d, size)
        q[d] = x[d];
}

__global__ void __launch_bounds__(KEY_THREADS)
    finish_blocks(const turning_job __grid_constant__ both) {
    __shared__ float mean[HR_MAX_HEAD_SIZE], x[HR_MAX_HEAD_SIZE];
    enter();
    const index_job &job = both.index;
    uint32_t size = job.shape.head_size, block = job.shape.block;
    sight own = job.all.sight_of(blockIdx.x);
    if (own.end % block) return;
    EACH_THREAD (chunk, div_up(size, 8)) {
        float sum[8] = {}, raw[8];
        for (uint32_t position = own.end - block; position < own.end; position++) {
            job.format.load(job.raw_key(own.run, position), chunk, raw);
            UNROLL
            for (int d = 0; d < 8; d++)
                sum[d] += raw[d] / (float)block;
        }
        UNROLL
        for (int d = 0; d < 8; d++)
            mean[8 * chunk + d] = sum[d];
    }
    load_vector(x, mean, size, true, job.k_norm, job.epsilon);
    turn(x, both.turning, own.end - block);
    store_floats(job.format, job.block_key(own.run, own.end / block - 1), x, size);
}

/* A thread for each block of positions. The grid is rows, and parts of their blocks. */
template <bool HALVES>
__global__ void __launch_bounds__(BLOCK) score_blocks(const index_job __grid_constant__ job) {
    constexpr uint32_t HEADS = 4;
    enter();
    uint32_t row = job.all.first_row + blockIdx.x, size = job.shape.head_size;
    sight own = job.all.sight_of(row);
    uint32_t blocks = own.end / job.shape.block, padded = round_up(size, 8);
    if (blocks <= job.shape.kept_blocks || blockIdx.y * BLOCK >= blocks) return;
    float *queries = (float *)dynamic_shared();
    EACH_THREAD (i, round_up(job.shape.heads, HEADS) * padded)
        queries[i] = i / padded < job.shape.heads && i % padded < size
                         ? row_of(job.q, row)[i / padded * size + i % padded]
                         : 0;
    __syncthreads();
    for (uint32_t block = blockIdx.y * BLOCK + threadIdx.x; block < blocks;
         block += gridDim.y * BLOCK) {
        const uint8_t *key = job.block_key(own.run, block);
        float score = 0;
        for (uint32_t head = 0; head < job.shape.heads; head += HEADS) {
            float dots[HEADS] = {}, k[8];
#pragma unroll 4
            for (uint32_t d = 0; d < padded; d += 8) {
                job.format.load<HALVES>(key, d / 8, k);
                UNROLL
                for (uint32_t i = 0; i < 2 * HEADS; i++) {
                    float4 q = ((const float4 *)(queries + (head + i / 2) * padded + d))[i % 2];
                    const float *four = k + i % 2 * 4;
                    dots[i / 2] += q.x * four[0] + q.y * four[1] + q.z * four[2] + q.w * four[3];
                }
            }
            UNROLL
            for (uint32_t i = 0; i < HEADS; i++)
                score += dots[i] < 0 ? 0 : dots[i];
        }
        job.scores[(size_t)blockIdx.x * job.stride + block] = score;
    }
}

/* The sum of `value` over the block's earlier threads. */
__device__ inline uint32_t sum_before(uint32_t value) {
    __shared__ uint32_t warp_sums[WARP];
    uint32_t sum = value;
    UNROLL
    for (uint32_t gap = 1; gap < WARP; gap *= 2) {
        uint32_t other = __shfl_sync(ALL_LANES, sum, lane() - gap);
        if (lane() >= gap) sum += other;
    }
    __syncthreads();
    if (lane() == WARP - 1) warp_sums[warp()] = sum;
    __syncthreads();
    return sum - value + team_sum(lane() < warp() ? warp_sums[lane()] : 0);
}

/* Finds the bits of the least score that is kept, a digit at a time; scores are not negative, so
 * their bits order them. Ties go to the earlier block. A block for each row. */
__global__ void __launch_bounds__(CHOICE_THREADS)
    choose_blocks(const index_job __grid_constant__ job) {
    constexpr uint32_t DIGIT = 10;
    static_assert(1 << DIGIT == CHOICE_THREADS, "a thread for each digit");
    __shared__ uint32_t tally[CHOICE_THREADS], least, rank;
    enter();
    uint32_t row = job.all.first_row + blockIdx.x, kept = job.shape.kept_blocks;
    uint32_t blocks = job.all.sight_of(row).end / job.shape.block;
    if (blocks <= kept) return;
    const float *scores = job.scores + (size_t)blockIdx.x * job.stride;
    if (threadIdx.x == 0) least = 0, rank = kept;
    for (uint32_t shift : {21, 11, 1, 0}) {
        tally[threadIdx.x] = 0;
        __syncthreads();
        uint32_t found = least, wanted = rank, digits = shift ? CHOICE_THREADS : 2;
#pragma unroll 4
        EACH_THREAD (i, blocks) {
            uint32_t past = (magnitude_bits(scores[i]) - found) >> shift;
            if (past < digits) atomicAdd(&tally[past], 1);
        }
        __syncthreads();
        uint32_t digit = CHOICE_THREADS - 1 - threadIdx.x, count = tally[digit];
        uint32_t above = sum_before(count);
        if (above < wanted && wanted <= above + count)
            least = found + (digit << shift), rank = wanted - above;
    }
    __syncthreads();

    uint32_t each = div_up(blocks, CHOICE_THREADS), first = min(threadIdx.x * each, blocks);
    uint32_t end = min(first + each, blocks), better = 0, ties = 0;
    for (uint32_t i = first; i < end; i++) {
        better += magnitude_bits(scores[i]) > least;
        ties += magnitude_bits(scores[i]) == least;
        if (!is_finite(scores[i]))
            *row_of(job.all.q, row) = NAN; /* for the layer's check to find */
    }
    better = sum_before(better), ties = sum_before(ties);
    uint32_t *out = job.chosen + (size_t)row * kept + better + min(ties, rank);
    for (uint32_t i = first; i < end; i++)
        if (magnitude_bits(scores[i]) > least ||
            (magnitude_bits(scores[i]) == least && ties++ < rank))
            *out++ = i;
}

kv_cache index_cache(const hr_cuda *cuda, const hr_index_shape *shape) {
    hr_kv_type type = cuda->kv.keys == HR_KV_F32 ? HR_KV_F32 : HR_KV_F16;
    return cache_for({type, type}, 1, shape->head_size);
}

/* The leading rows that see everything, and so can attend in the usual way. A graph must serve any
 * position, so a short pass has none. */
uint32_t dense_rows(const hr_batch &batch, const hr_index_shape &shape) {
    const hr_run &run = batch.runs[0];
    uint32_t end = (shape.kept_blocks + 1) * shape.block - 1;
    return batch.rows <= HR_FEW_ROWS ? 0 : HR_MIN(run.rows, end - HR_MIN(run.position, end));
}

uint32_t most_blocks(const hr_batch &batch, const hr_index_shape &shape) {
    uint32_t end = 0;
    for (const hr_run *run = batch.runs; run < batch.runs + batch.run_count; run++)
        end = HR_MAX(end, run->position + run->rows);
    return end / shape.block;
}

} // namespace

size_t hr_cuda_index_bytes(const hr_cuda *cuda, const hr_index_shape *shape) {
    return shape->heads ? (PAGE + PAGE / shape->block) * index_cache(cuda, shape).value.at : 0;
}

void hr_cuda_attend_sparse(hr_pass *pass, const hr_attention *op) {
    scratch_scope scope(pass);
    const hr_cuda *cuda = hr_cuda_of(pass);
    const hr_indexer &indexer = *op->indexer;
    const hr_index_shape &shape = *indexer.shape;
    uint32_t rows = op->q.rows, stride = div_up(cuda->geometry->context, shape.block);
    size_t room = (size_t)HR_MAX(HR_MIN(rows, MOST_CHOICE_ROWS), (uint32_t)HR_FEW_ROWS) * stride;
    kv_cache keys = index_cache(cuda, &shape);
    index_job job = {begin_attention(pass, op),
                     shape,
                     keys.key,
                     keys.value.at,
                     indexer.q,
                     indexer.k,
                     hr_cuda_floats(indexer.q_norm),
                     hr_cuda_floats(indexer.k_norm),
                     op->epsilon,
                     take<uint32_t>(pass, (size_t)rows * shape.kept_blocks),
                     take<float>(pass, room),
                     stride};
    if (!hr_pass_live(pass)) return;
    launch(pass, append_index, {{rows, shape.heads + 1}, KEY_THREADS},
           {job, rotation_of(op->shape)});
    launch(pass, finish_blocks, {rows, KEY_THREADS}, {job, rotation_of(op->shape)});
    if (op->only_appends) return;

    while (job.stride < most_blocks(pass->batch, shape))
        job.stride *= 2;
    if (job.stride > room)
        return hr_set_error(&pass->error, HR_ERROR_CONTEXT,
                            "on a card, sparse attention reaches %d times the trained context",
                            HR_FEW_ROWS);
    uint32_t first = dense_rows(pass->batch, shape), step = (uint32_t)(room / job.stride);
    attend_all(pass, job.all, first);
    job.all.chosen = job.chosen, job.all.block = shape.block, job.all.kept = shape.kept_blocks;
    for (job.all.first_row = first; job.all.first_row < rows; job.all.first_row += step) {
        uint32_t count = HR_MIN(rows - job.all.first_row, step);
        launch(pass, keys.key.type == HR_KV_F16 ? score_blocks<true> : score_blocks<false>,
               {{count, div_up(2 * cuda->multiprocessors, count)},
                BLOCK,
                4 * round_up(shape.heads, 4) * round_up(shape.head_size, 8)},
               job);
        launch(pass, choose_blocks, {count, CHOICE_THREADS}, job);
    }
    attend_splits(pass, job.all, first, rows - first);
}
