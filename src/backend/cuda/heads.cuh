/* Keys and values on the card, and what attention's kernels share.
 *
 * A layer's part of a page is [KV head][position], and each entry is a key and then a value. Either
 * is padded to a multiple of 8 values: floats, or a stream of codes and then their scale. A ring
 * is a few such pages. A long run would overrun its ring, so its own entries first go into fresh
 * pages, by row, and only the last of them into the ring afterwards.
 */
#ifndef HR_CUDA_HEADS_CUH
#define HR_CUDA_HEADS_CUH

#include "backend/cuda/kernel.cuh"

constexpr uint32_t PAGE = HR_PAGE_TOKENS, SPLIT_HEADS = 8, SPLIT_UNIT = 64;

struct vector_format {
    hr_kv_type type;
    uint32_t bits, at, scale_at; /* in the entry */
    uint8_t magnitudes[16];      /* of the levels, which are negative up to place 7 */
    float top_level;

    __device__ bool is_coded() const {
        return type >= HR_KV_Q8;
    }

    /* Values 8 * chunk and on. If they are known to be HALVES there is no branch, and several loads
     * can be on their way at once. */
    template <bool HALVES = false>
    __device__ void load(const uint8_t *entry, uint32_t chunk, float (&x)[8]) const {
        const uint8_t *from = entry + at + chunk * (HALVES ? 16 : bits);
        if (HALVES || type == HR_KV_F16) return unpack_halves(*(const uint4 *)from, x);
        if (type == HR_KV_F32) {
            float4 a = ((const float4 *)from)[0], b = ((const float4 *)from)[1];
            x[0] = a.x, x[1] = a.y, x[2] = a.z, x[3] = a.w, x[4] = b.x, x[5] = b.y, x[6] = b.z,
            x[7] = b.w;
            return;
        }
        uint2 bytes = type == HR_KV_Q8 ? raised<HR_KV_Q8>(entry, chunk)
                      : bits == 4      ? raised<HR_KV_TQ4>(entry, chunk)
                                       : raised<HR_KV_TQ3>(entry, chunk);
        float scale = *(const float *)(entry + scale_at);
        UNROLL
        for (int i = 0; i < 8; i++)
            x[i] = scale * ((float)((i < 4 ? bytes.x : bytes.y) >> i % 4 * 8 & 255) - 128);
    }

    /* A chunk's levels plus 128, a byte each. TQ3 stands for TQ2 too. */
    template <hr_kv_type TYPE> __device__ uint2 raised(const uint8_t *entry, uint32_t chunk) const {
        constexpr uint32_t RAISE = 0x80808080;
        const uint32_t *words = (const uint32_t *)(entry + at);
        if (TYPE == HR_KV_Q8) return {words[2 * chunk] ^ RAISE, words[2 * chunk + 1] ^ RAISE};
        uint32_t below = TYPE == HR_KV_TQ4 ? words[chunk] : spread(entry + at + chunk * bits);
        uint32_t above = below ^ 0x88888888;
        const uint32_t *m = (const uint32_t *)magnitudes;
        return {RAISE + pick_bytes(m[2], m[3], above) - pick_bytes(m[0], m[1], below),
                RAISE + pick_bytes(m[2], m[3], above >> 16) - pick_bytes(m[0], m[1], below >> 16)};
    }

    /* Eight codes of two or three bits, as places among the magnitudes. */
    __device__ uint32_t spread(const uint8_t *from) const {
        uint32_t codes = from[0] | from[1] << 8 | from[bits - 1] << 16, nibbles = 0;
        UNROLL
        for (uint32_t i = 0; i < 8; i++)
            nibbles |= (codes >> i * bits & ((1 << bits) - 1)) << 4 * i;
        return nibbles + (8 - (1 << bits) / 2) * 0x11111111;
    }
};

struct kv_cache {
    vector_format key, value;
    uint32_t size, kv_heads, entry_bytes, ring_pages;
    size_t offset;
    uint8_t *fresh; /* or NULL */

    __host__ __device__ uint32_t page_bytes() const {
        return kv_heads * PAGE * entry_bytes;
    }
    __device__ uint32_t within(uint32_t position, uint32_t kv_head) const {
        return (kv_head * PAGE + position % PAGE) * entry_bytes;
    }
    __device__ uint8_t *lasting(const hr_cuda_run &run, uint32_t position, uint32_t kv_head) const {
        uint32_t page = position / PAGE;
        return (ring_pages ? run.recurrent + page % ring_pages * page_bytes() : run.pages[page]) +
               offset + within(position, kv_head);
    }
    __device__ uint8_t *entry(const hr_cuda_run &run, uint32_t position, uint32_t kv_head) const {
        if (!fresh || position < run.position) return lasting(run, position, kv_head);
        uint32_t row = run.first_row + position - run.position;
        return fresh + (size_t)(row / PAGE) * page_bytes() + within(row, kv_head);
    }
};

kv_cache cache_for(hr_kv_types types, uint32_t kv_heads, uint32_t size);

/* What one row of queries sees. */
struct sight {
    hr_cuda_run run;
    uint32_t position, first, end;
};

/* A softmax over some positions, not yet divided by its sum: the values, then the largest score and
 * the sum. They lie [row][head][split]. */
__host__ __device__ inline uint32_t partial_floats(uint32_t size) {
    return round_up(size, 8) + 4;
}

struct attention_job {
    kv_cache cache;
    hr_cuda_batch batch; /* without runs, every row sees every row's fresh entry */
    hr_buffer q, out;
    uint32_t heads, window;
    bool gated, borrows, drafts;

    /* Of sparse attention: each row's blocks, once it has more than `kept`. */
    const uint32_t *chosen;
    uint32_t block, kept;

    /* Of one launch. */
    uint32_t first_row, rows, splits;
    float *partials;

    __host__ __device__ uint32_t group() const {
        return heads / cache.kv_heads;
    }
    __host__ __device__ uint32_t blocks_a_split() const {
        return cache.kv_heads * div_up(group(), SPLIT_HEADS);
    }
    bool suits_halves() const {
        return cache.key.type != HR_KV_F32 && cache.value.type != HR_KV_F32;
    }
    __device__ float *query(uint32_t row, uint32_t head) const {
        return row_of(q, row) + head * cache.size * (gated ? 2 : 1);
    }
    __device__ float *partial(uint32_t row, uint32_t head, uint32_t split) const {
        return partials + (((size_t)(row - first_row) * heads + head) * splits + split) *
                              partial_floats(cache.size);
    }
    __device__ sight sight_of(uint32_t row) const {
        if (!batch.runs) return {{}, row, 0, q.rows};
        hr_cuda_row r = batch.rows[borrows ? batch.wanted[row] : row];
        hr_cuda_run run = batch.runs[r.run];
        uint32_t position = drafts ? run.length : r.position, behind = position + !drafts;
        if (!window) return {run, position, 0, behind};
        return {run, position, max(behind, window) - window, behind + r.ahead};
    }
};

/* The positions that a row attends to, numbered from 0 and cut into splits. */
struct reach {
    sight seen;
    const uint32_t *chosen; /* NULL if they follow one another */
    uint32_t count, split_length;

    __device__ reach(const attention_job &job, uint32_t row) : seen(job.sight_of(row)) {
        bool sparse = job.chosen && seen.end / job.block > job.kept;
        chosen = sparse ? job.chosen + (size_t)row * job.kept : nullptr;
        count = sparse ? job.kept * job.block + seen.end % job.block : seen.end - seen.first;
        split_length = round_up(div_up(max(count, 1U), job.splits), SPLIT_UNIT);
    }
    __device__ uint32_t position(const attention_job &job, uint32_t i) const {
        if (!chosen) return seen.first + i;
        return (i / job.block < job.kept ? chosen[i / job.block] : seen.end / job.block) *
                   job.block +
               i % job.block;
    }
};

/* A block's work, in a grid of rows, heads and splits: a few queries that share their keys. */
struct split : reach {
    uint32_t row, kv_head, first_head, heads, start, end;

    __device__ explicit split(const attention_job &job) : reach(job, job.first_row + blockIdx.x) {
        uint32_t turns = div_up(job.group(), SPLIT_HEADS);
        row = job.first_row + blockIdx.x, kv_head = blockIdx.y / turns;
        first_head = kv_head * job.group() + blockIdx.y % turns * SPLIT_HEADS;
        heads = min((kv_head + 1) * job.group() - first_head, SPLIT_HEADS);
        start = blockIdx.z * split_length, end = min(start + split_length, count);
    }
    /* Past the end, the last. */
    __device__ const uint8_t *entry(const attention_job &job, uint32_t i) const {
        return job.cache.entry(seen.run, position(job, min(i, end - 1)), kv_head);
    }
    __device__ float *partial(const attention_job &job, uint32_t head) const {
        return job.partial(row, first_head + head, blockIdx.z);
    }
};

/* For a job whose queries are ready and whose entries are in place. */
size_t partials_needed(const hr_cuda *cuda, const attention_job &job);
void attend_splits(const hr_pass *pass, attention_job job, uint32_t first_row, uint32_t rows);
void attend_splits_in_halves(const hr_pass *pass, const attention_job &job);
/* The rows are one run's. False, with nothing done, if the card cannot do that for this shape. */
bool attend_tiles(const hr_pass *pass, attention_job job, uint32_t first_row, uint32_t rows);
void combine_partials(const hr_pass *pass, const attention_job &job);

/* Takes the scratch; then norms and turns the queries, and appends the keys and values. */
attention_job begin_attention(hr_pass *pass, const hr_attention *op);
/* Attends with every row, each in the faster way. */
void attend_all(const hr_pass *pass, const attention_job &job, uint32_t end_row);

/* ---- One vector in shared memory, by a whole block. Each ends with a barrier. --------------- */

struct rotation {
    float frequency[HR_MAX_HEAD_SIZE / 2], gain;
    uint32_t pairs;
    bool adjacent;
};

inline rotation rotation_of(const hr_attention_shape *shape) {
    rotation r = {{}, shape->rope_gain, shape->rope_size / 2, shape->rope_adjacent};
    memcpy(r.frequency, shape->rope_frequency, r.pairs * sizeof(float));
    return r;
}

/* Pads it with zeros. `norm` may be NULL. */
__device__ inline void load_vector(float *x, const float *from, uint32_t size, bool norms,
                                   const float *norm, float epsilon) {
    __syncthreads();
    float by = norms ? block_inverse_rms(from, size, epsilon) : 1;
    EACH_THREAD (d, round_up(size, 8))
        x[d] = d < size ? from[d] * by * (norm ? norm[d] : 1) : 0;
    __syncthreads();
}

__device__ inline void turn(float *x, const rotation &r, uint32_t position) {
    EACH_THREAD (i, r.pairs) {
        float sine, cosine;
        sincosf((float)position * r.frequency[i], &sine, &cosine);
        float &a = x[r.adjacent ? 2 * i : i], &b = x[r.adjacent ? 2 * i + 1 : i + r.pairs];
        float old = a;
        a = (old * cosine - b * sine) * r.gain;
        b = (old * sine + b * cosine) * r.gain;
    }
    __syncthreads();
}

/* The two steps of hr_kv_rotate. */
__device__ inline void flip_and_shrink(float *x, uint32_t size) {
    EACH_THREAD (i, size) {
        uint64_t bits = HR_KV_SIGN_SEED;
        for (uint32_t word = 0; word <= i / 32; word++)
            bits = bits * HR_KV_SIGN_FACTOR + HR_KV_SIGN_STEP;
        x[i] *= (bits >> (32 + i % 32) & 1 ? -1 : 1) * rsqrtf((float)(size & -size));
    }
    __syncthreads();
}

__device__ inline void hadamard(float *x, uint32_t size) {
    uint32_t group = size & -size;
    EACH_THREAD (i, round_up(size, WARP)) {
        float own = i < size ? x[i] : 0;
        UNROLL
        for (uint32_t gap = 1; gap < WARP; gap *= 2) {
            float other = __shfl_xor_sync(ALL_LANES, own, gap);
            if (gap < group) own = i & gap ? other - own : own + other;
        }
        if (i < size) x[i] = own;
    }
    __syncthreads();
    for (uint32_t gap = WARP; gap < group; gap *= 2) {
        EACH_THREAD (pair, size / 2) {
            uint32_t i = 2 * pair - (pair & (gap - 1));
            float a = x[i], b = x[i + gap];
            x[i] = a + b, x[i + gap] = a - b;
        }
        __syncthreads();
    }
}

/* As floats. */
__device__ inline void store_floats(const vector_format &f, uint8_t *entry, const float *x,
                                    uint32_t size) {
    EACH_THREAD (pair, round_up(size, 8) / 2) {
        if (f.type == HR_KV_F16)
            ((uint32_t *)(entry + f.at))[pair] = pack_halves(x[2 * pair], x[2 * pair + 1]);
        else
            ((float2 *)(entry + f.at))[pair] = {x[2 * pair], x[2 * pair + 1]};
    }
}

#endif
