/* Attention: appending, and the plain way to attend. That splits a row's positions over many
 * blocks, in f32, and a last kernel combines their partial results. */
#include "backend/cuda/heads.cuh"

namespace {

constexpr uint32_t APPEND_THREADS = 128;

/* ---- Appending ----------------------------------------------------------------------------- */

struct append_job {
    attention_job all;
    rotation turning;
    hr_buffer k, v;
    const float *q_norm, *k_norm;
    float epsilon, scale;
    uint32_t query_heads; /* 0 if it only appends */
    bool norm_values;
};

/* Replaces a level by its code, and returns the level that this stands for, up to its sign. */
__device__ inline int code_level(const vector_format &f, float &x) {
    int half = 1 << (f.bits - 1), rank = 0, magnitude = f.magnitudes[8];
    if (f.type == HR_KV_Q8) {
        magnitude = __float2int_rn(x);
        x = (float)(magnitude & 255);
        return magnitude;
    }
    UNROLL
    for (int i = 1; i < 8; i++)
        if (i < half && 2 * fabsf(x) > (float)(f.magnitudes[7 + i] + f.magnitudes[8 + i]))
            rank = i, magnitude = f.magnitudes[8 + i];
    x = (float)(x > 0 ? half + rank : half - 1 - rank);
    return magnitude;
}

/* As hr_kv_encode. */
__device__ inline void store_codes(const vector_format &f, uint8_t *entry, float *x,
                                   uint32_t size) {
    flip_and_shrink(x, size);
    hadamard(x, size);
    float squares = 0, largest = 0;
    EACH_THREAD (d, size) {
        squares += x[d] * x[d];
        largest = fmaxf(largest, fabsf(x[d]));
    }
    squares = block_sum(squares), largest = block_max(largest);
    bool usable = is_finite(squares) && squares >= 1e-30F, whole = f.type == HR_KV_Q8;
    float gain = usable ? 127 / (whole ? largest : f.top_level * sqrtf(squares / (float)size)) : 0;
    int level_squares = 0;
    EACH_THREAD (d, round_up(size, 8)) {
        x[d] = usable ? x[d] * gain : 0;
        int level = code_level(f, x[d]);
        level_squares += level * level;
    }
    level_squares = block_sum(level_squares);
    EACH_THREAD (chunk, div_up(size, 8)) {
        uint64_t codes = 0;
        UNROLL
        for (uint32_t i = 0; i < 8; i++)
            codes |= (uint64_t)(uint32_t)x[8 * chunk + i] << i * f.bits;
        for (uint32_t i = 0; i < f.bits; i++)
            entry[f.at + chunk * f.bits + i] = (uint8_t)(codes >> 8 * i);
    }
    if (threadIdx.x == 0)
        *(float *)(entry + f.scale_at) = usable ? sqrtf(squares / (float)level_squares)
                                         : is_finite(squares) ? 0
                                                              : NAN;
}

__device__ inline void store(const vector_format &f, uint8_t *entry, float *x, uint32_t size) {
    if (f.is_coded())
        store_codes(f, entry, x, size);
    else
        store_floats(f, entry, x, size);
}

/* A block for each row and vector: the queries, then the keys, then the values. */
__global__ void __launch_bounds__(APPEND_THREADS) append(const append_job __grid_constant__ job) {
    __shared__ float x[HR_MAX_HEAD_SIZE];
    let_next_start();
    const kv_cache &cache = job.all.cache;
    uint32_t row = blockIdx.x, size = cache.size;
    sight own = job.all.sight_of(row);
    if (job.q_norm && row == 0 && blockIdx.y == 0)
        prefetch(job.q_norm, 4 * size, threadIdx.x, blockDim.x);
    if (job.k_norm && row == 0 && blockIdx.y == 1)
        prefetch(job.k_norm, 4 * size, threadIdx.x, blockDim.x);
    await_last();
    if (blockIdx.y < job.query_heads) {
        float *q = job.all.query(row, blockIdx.y);
        load_vector(x, q, size, job.q_norm, job.q_norm, job.epsilon);
        turn(x, job.turning, own.position);
        if (cache.key.is_coded()) flip_and_shrink(x, size), hadamard(x, size);
        EACH_THREAD (d, size)
            q[d] = x[d] * job.scale;
        return;
    }
    uint32_t head = (blockIdx.y - job.query_heads) % cache.kv_heads;
    uint8_t *entry = cache.entry(own.run, own.position, head);
    if (blockIdx.y - job.query_heads < cache.kv_heads) {
        load_vector(x, row_of(job.k, row) + head * size, size, job.k_norm, job.k_norm, job.epsilon);
        turn(x, job.turning, own.position);
        store(cache.key, entry, x, size);
    } else {
        load_vector(x, row_of(job.v, row) + head * size, size, job.norm_values, nullptr,
                    job.epsilon);
        store(cache.value, entry, x, size);
    }
}

/* A block for each row. */
__global__ void __launch_bounds__(BLOCK) fill_ring(const attention_job __grid_constant__ job) {
    enter();
    sight own = job.sight_of(blockIdx.x);
    if (own.position + job.cache.ring_pages * PAGE < own.run.position + own.run.rows) return;
    for (uint32_t head = 0; head < job.cache.kv_heads; head++) {
        const uint32_t *from = (const uint32_t *)job.cache.entry(own.run, own.position, head);
        uint32_t *to = (uint32_t *)job.cache.lasting(own.run, own.position, head);
        EACH_THREAD (i, job.cache.entry_bytes / 4)
            to[i] = from[i];
    }
}

/* ---- Attending ----------------------------------------------------------------------------- */

constexpr uint32_t TILE = WARP, KEY_LANES = BLOCK / TILE, HEADS = SPLIT_HEADS, MOST_SPLITS = 256;

/* For a tile of positions, eight lanes score each key; then a warp for each query weighs the
 * values. */
template <int CHUNKS> /* of a value, for each lane */
__global__ void __launch_bounds__(BLOCK) attend_split(const attention_job __grid_constant__ job) {
    __shared__ float scores[2][HEADS][TILE];
    __shared__ const uint8_t *entries[2][TILE];
    let_next_start();
    const kv_cache &cache = job.cache;
    split part(job);
    uint32_t chunks = div_up(cache.size, 8), heads = part.heads, end = part.end;
    await_last();
    if (part.start >= end) return;

    /* [head][half of a chunk][chunk][4], so that neighbouring lanes read different banks */
    float *queries = (float *)dynamic_shared();
    const float *query = job.query(part.row, part.first_head + min(warp(), heads - 1));
    float own[8 * CHUNKS];
    UNROLL
    for (uint32_t i = 0; i < 8 * CHUNKS; i++)
        own[i] = i * WARP + lane() < cache.size ? query[i * WARP + lane()] : 0;
    UNROLL
    for (uint32_t i = 0; i < 8 * CHUNKS; i++)
        if (uint32_t d = i * WARP + lane(); d < 8 * chunks)
            queries[((warp() * 2 + d / 4 % 2) * chunks + d / 8) * 4 + d % 4] = own[i];
    __syncthreads();

    float top = -INFINITY, sum = 0, out[CHUNKS][8] = {};
    for (uint32_t tile = part.start, side = 0; tile < end; tile += TILE, side ^= 1) {
        uint32_t at = threadIdx.x / KEY_LANES, member = threadIdx.x % KEY_LANES;
        const uint8_t *entry = part.entry(job, tile + at);
        prefetch(entry, cache.entry_bytes, member, KEY_LANES);
        float dots[HEADS] = {};
        for (uint32_t first = member; first < chunks; first += 4 * KEY_LANES) {
            float k[4][8];
            UNROLL
            for (uint32_t i = 0; i < 4; i++)
                cache.key.load(entry, min(first + i * KEY_LANES, chunks - 1), k[i]);
            UNROLL
            for (uint32_t i = 0; i < 4 * HEADS; i++) {
                uint32_t h = i / 4, chunk = first + i % 4 * KEY_LANES;
                if (i % 8 == 0 && h >= heads) break;
                if (chunk >= chunks) continue;
                float4 a = ((const float4 *)queries)[2 * h * chunks + chunk];
                float4 b = ((const float4 *)queries)[(2 * h + 1) * chunks + chunk];
                const float *x = k[i % 4];
                dots[h] += a.x * x[0] + a.y * x[1] + a.z * x[2] + a.w * x[3] + b.x * x[4] +
                           b.y * x[5] + b.z * x[6] + b.w * x[7];
            }
        }
        UNROLL
        for (uint32_t h = 0; h < HEADS; h++) {
            float score = team_sum(dots[h], KEY_LANES);
            if (member == h) scores[side][h][at] = tile + at < end ? score : -INFINITY;
        }
        if (member == 0) entries[side][at] = entry;
        __syncthreads();
        if (warp() >= heads) continue;

        float score = scores[side][warp()][lane()], new_top = fmaxf(top, team_max(score));
        float weight = __expf(score - new_top), fade = __expf(top - new_top);
        top = new_top;
        sum = sum * fade + weight;
        UNROLL
        for (int i = 0; i < 8 * CHUNKS; i++)
            out[i / 8][i % 8] *= fade;
        constexpr uint32_t AT_ONCE = 8 / CHUNKS;
        for (uint32_t first = 0; first < min(end - tile, TILE); first += AT_ONCE) {
            float v[8][8];
            UNROLL
            for (uint32_t i = 0; i < 8; i++)
                cache.value.load(entries[side][first + i / CHUNKS],
                                 min(i % CHUNKS * WARP + lane(), chunks - 1), v[i]);
            UNROLL
            for (uint32_t i = 0; i < 8; i++) {
                float by = __shfl_sync(ALL_LANES, weight, first + i / CHUNKS);
                UNROLL
                for (int d = 0; d < 8; d++)
                    out[i % CHUNKS][d] += by * v[i][d];
            }
        }
    }
    if (warp() >= heads) return;
    sum = team_sum(sum);
    float4 *partial = (float4 *)part.partial(job, warp());
    UNROLL
    for (uint32_t i = 0; i < 2 * CHUNKS; i++) {
        const float *x = out[i / 2] + i % 2 * 4;
        uint32_t chunk = i / 2 * WARP + lane();
        if (chunk < chunks) partial[2 * chunk + i % 2] = {x[0], x[1], x[2], x[3]};
    }
    if (lane() == 0) partial[2 * chunks] = {top, sum, 0, 0};
}

constexpr uint32_t COMBINE_THREADS = 512, LEAST_COMBINE_THREADS = HR_MAX_HEAD_SIZE / 4;

/* A block for each row and head. Teams of threads share the splits, so that few loads wait for
 * others. */
__global__ void __launch_bounds__(COMBINE_THREADS)
    combine(const attention_job __grid_constant__ job) {
    __shared__ float weights[MOST_SPLITS], x[HR_MAX_HEAD_SIZE];
    __shared__ float4 sums[COMBINE_THREADS];
    let_next_start();
    uint32_t row = job.first_row + blockIdx.x, head = blockIdx.y, size = job.cache.size;
    reach r(job, row);
    await_last();
    uint32_t splits = div_up(r.count, r.split_length), floats = partial_floats(size);
    const float *partials = job.partial(row, head, 0);
    float2 own = {-INFINITY, 0};
    if (threadIdx.x < splits) own = *(const float2 *)(partials + (threadIdx.x + 1) * floats - 4);
    float weight = 1 / own.y;
    if (splits > 1) {
        weight = __expf(own.x - block_max(own.x));
        weight /= block_sum(weight * own.y);
    }
    if (threadIdx.x < splits) weights[threadIdx.x] = weight;
    __syncthreads();
    uint32_t members = floats / 4 - 1, teams = min(blockDim.x / members, splits);
    float4 four = {};
#pragma unroll 16
    for (uint32_t i = threadIdx.x / members; i < splits && threadIdx.x < teams * members;
         i += teams) {
        float4 more = ((const float4 *)(partials + i * floats))[threadIdx.x % members];
        four = {four.x + weights[i] * more.x, four.y + weights[i] * more.y,
                four.z + weights[i] * more.z, four.w + weights[i] * more.w};
    }
    sums[threadIdx.x] = four;
    __syncthreads();
    EACH_THREAD (d, size) {
        float sum = 0;
        for (uint32_t team = 0; team < teams; team++)
            sum += ((const float *)(sums + team * members))[d];
        x[d] = sum;
    }
    if (job.cache.value.is_coded()) {
        __syncthreads();
        hadamard(x, size), flip_and_shrink(x, size);
    }
    EACH_THREAD (d, size)
        row_of(job.out, row)[head * size + d] =
            x[d] * (job.gated ? sigmoid(job.query(row, head)[size + d]) : 1);
}

/* Enough to fill the card at any length, so that a graph serves them all. */
uint32_t splits_of_all_rows(const hr_cuda *cuda, const attention_job &job) {
    return 3 * cuda->multiprocessors / job.blocks_a_split();
}

vector_format format_for(hr_kv_type type, uint32_t size, uint32_t alignment, uint32_t *end) {
    const hr_kv_info &info = hr_kv_infos[type];
    vector_format f = {type, info.bits, *end, 0, {}, info.top_level};
    for (int i = 0, count = info.bits <= 4 ? 1 << info.bits : 0; i < count; i++)
        f.magnitudes[8 - count / 2 + i] = (uint8_t)HR_MAX(info.levels[i], -info.levels[i]);
    f.scale_at = f.at + round_up(div_up(size, 8) * info.bits, 4);
    *end = round_up(f.scale_at + (hr_kv_is_coded(type) ? 4 : 0), alignment);
    return f;
}

} // namespace

kv_cache cache_for(hr_kv_types types, uint32_t kv_heads, uint32_t size) {
    uint32_t alignment = hr_kv_is_coded(types.keys) && hr_kv_is_coded(types.values) ? 4 : 16,
             end = 0;
    vector_format key = format_for(types.keys, size, alignment, &end);
    vector_format value = format_for(types.values, size, alignment, &end);
    return {key, value, size, kv_heads, end, 0, 0, nullptr};
}

size_t hr_cuda_page_bytes(const hr_cuda *cuda, const hr_attention_shape *shape) {
    return cache_for(cuda->kv, shape->kv_heads, shape->head_size).page_bytes();
}

size_t partials_needed(const hr_cuda *cuda, const attention_job &job) {
    size_t splits = HR_MIN(splits_of_all_rows(cuda, job), job.q.rows * MOST_SPLITS);
    return HR_MAX(job.q.rows, splits) * job.heads * partial_floats(job.cache.size);
}

void combine_partials(const hr_pass *pass, const attention_job &job) {
    launch(pass, combine,
           {{job.rows, job.heads}, job.splits > 1 ? COMBINE_THREADS : LEAST_COMBINE_THREADS}, job);
}

void attend_splits(const hr_pass *pass, attention_job job, uint32_t first_row, uint32_t rows) {
    if (!rows) return;
    job.first_row = first_row;
    job.rows = rows;
    job.splits = HR_MAX(HR_MIN(splits_of_all_rows(hr_cuda_of(pass), job) / rows, MOST_SPLITS), 1);
    if (job.suits_halves())
        attend_splits_in_halves(pass, job);
    else
        launch(pass, job.cache.size <= 8 * WARP ? attend_split<1> : attend_split<2>,
               {{rows, job.blocks_a_split(), job.splits},
                BLOCK,
                4 * HEADS * round_up(job.cache.size, 8)},
               job);
    combine_partials(pass, job);
}

void attend_all(const hr_pass *pass, const attention_job &job, uint32_t end_row) {
    const hr_batch &batch = pass->batch;
    uint32_t done = job.first_row, first = 0;
    for (const hr_run *run = batch.runs; run < batch.runs + batch.run_count; run++) {
        uint32_t end = job.borrows ? first : run->first_row + run->rows;
        while (job.borrows && end < batch.wanted_count &&
               batch.wanted[end] < run->first_row + run->rows)
            end++;
        uint32_t from = HR_MAX(first, job.first_row), to = HR_MIN(end, end_row);
        if (to > from + HR_FEW_ROWS && attend_tiles(pass, job, from, to - from)) {
            attend_splits(pass, job, done, from - done);
            done = to;
        }
        first = end;
    }
    attend_splits(pass, job, done, end_row - done);
}

attention_job begin_attention(hr_pass *pass, const hr_attention *op) {
    const hr_cuda *cuda = hr_cuda_of(pass);
    const hr_attention_shape *shape = op->shape;
    attention_job job = {cache_for(cuda->kv, shape->kv_heads, shape->head_size),
                         cuda->batch,
                         op->q,
                         op->out,
                         shape->heads,
                         shape->window,
                         op->gated,
                         op->borrows,
                         op->drafts,
                         nullptr,
                         0,
                         0,
                         0,
                         0,
                         0,
                         nullptr};
    job.cache.offset = cuda->backend.state.offset[op->layer];
    job.cache.ring_pages = cuda->ring_pages[op->layer];
    if (job.cache.ring_pages && !op->borrows && op->q.rows > HR_RING_SLACK)
        job.cache.fresh =
            take<uint8_t>(pass, (size_t)div_up(op->q.rows, PAGE) * job.cache.page_bytes());
    job.partials = take<float>(pass, op->only_appends ? 0 : partials_needed(cuda, job));
    uint32_t query_heads = op->only_appends ? 0 : shape->heads;
    if (hr_pass_live(pass))
        launch(
            pass, append,
            {{op->q.rows, query_heads + (op->borrows ? 0 : 2 * shape->kv_heads)}, APPEND_THREADS},
            {job, rotation_of(shape), op->k, op->v, hr_cuda_floats(op->q_norm),
             hr_cuda_floats(op->k_norm), op->epsilon, shape->scale, query_heads, op->norm_values});
    return job;
}

void hr_cuda_attend(hr_pass *pass, const hr_attention *op) {
    scratch_scope scope(pass);
    attention_job job = begin_attention(pass, op);
    if (!hr_pass_live(pass)) return;
    if (!op->only_appends) attend_all(pass, job, op->q.rows);
    if (job.cache.fresh) launch(pass, fill_ring, {op->q.rows}, job);
}
