/* Attention for one row and one split of its positions, on the tensor cores. Keys and values go
 * from the cache straight into fragments, and up to eight queries that share them are the columns.
 *
 * A sum does not care for the order of its terms. So a lane takes eight neighbouring values of a
 * key, and four neighbouring positions of the values, wherever a fragment would have them. */
#include "backend/cuda/heads.cuh"

namespace {

constexpr uint32_t WARPS = 4, TILE = SPLIT_UNIT, TURN_CHUNKS = 8 * WARPS;
constexpr uint32_t MOST_TURNS = div_up(HR_MAX_HEAD_SIZE, 8 * TURN_CHUNKS);
static_assert(TILE == 16 * WARPS && SPLIT_HEADS == 8, "as fragments have it");

/* ---- Codes as halves: each level over 128, which the vector's scale makes up for ------------ */

/* A level plus 128, as the low byte of a half of 8, makes that 9 and the level over 128. */
__device__ inline uint32_t two_fractions(uint32_t levels, uint32_t selector) {
    uint32_t bits = pick_bytes(levels, 0x48, selector);
    __half2 pair = __hsub2(*(__half2 *)&bits, __float2half2_rn(9));
    return *(uint32_t *)&pair;
}

/* The type is a constant, so that no branch stands between two loads. */
template <hr_kv_type TYPE>
__device__ inline uint4 load_halves(const vector_format &f, const uint8_t *entry, uint32_t chunk) {
    if (TYPE == HR_KV_F16) return ((const uint4 *)(entry + f.at))[chunk];
    uint2 levels = f.raised<TYPE>(entry, chunk);
    return {two_fractions(levels.x, 0x4140), two_fractions(levels.x, 0x4342),
            two_fractions(levels.y, 0x4140), two_fractions(levels.y, 0x4342)};
}

template <hr_kv_type TYPE>
__device__ inline float scale_of(const vector_format &f, const uint8_t *entry) {
    return TYPE == HR_KV_F16 ? 1 : 128 * *(const float *)(entry + f.scale_at);
}

#define BY_TYPE(format, function, ...)                                                             \
    ((format).type == HR_KV_F16   ? function<HR_KV_F16>(__VA_ARGS__)                               \
     : (format).type == HR_KV_Q8  ? function<HR_KV_Q8>(__VA_ARGS__)                                \
     : (format).type == HR_KV_TQ4 ? function<HR_KV_TQ4>(__VA_ARGS__)                               \
                                  : function<HR_KV_TQ3>(__VA_ARGS__))

/* ---- One tile of positions ----------------------------------------------------------------- */

using tile_scores = float[SPLIT_HEADS][TILE + 16]; /* two heads fill the banks */

/* A warp scores 16 keys. Those from `count` on repeat the last, and get no weight. */
template <hr_kv_type TYPE>
__device__ inline void score_keys(const kv_cache &cache, const uint8_t *const *entries,
                                  uint32_t count, const uint4 *queries, tile_scores &scores) {
    constexpr uint32_t AT_ONCE = 8;
    uint32_t chunks = div_up(cache.size, 8), steps = div_up(chunks, 4);
    uint32_t at = 16 * warp() + lane() / 4;
    const uint8_t *own[] = {entries[at], entries[at + 8]};
    float scales[] = {scale_of<TYPE>(cache.key, own[0]), scale_of<TYPE>(cache.key, own[1])};
    float dots[2][4] = {};
    for (uint32_t first = 0; first < steps; first += AT_ONCE) {
        uint4 k[AT_ONCE][2];
        UNROLL
        for (uint32_t i = 0; i < 2 * AT_ONCE; i++)
            k[i / 2][i % 2] = load_halves<TYPE>(cache.key, own[i % 2],
                                                min(4 * (first + i / 2) + lane() % 4, chunks - 1));
        UNROLL
        for (uint32_t i = 0; i < AT_ONCE; i++) {
            uint4 q = first + i < steps ? queries[(first + i) * WARP + lane()] : uint4{};
            multiply_tiles(dots[0], {k[i][0].x, k[i][1].x, k[i][0].y, k[i][1].y}, q.x, q.y);
            multiply_tiles(dots[1], {k[i][0].z, k[i][1].z, k[i][0].w, k[i][1].w}, q.z, q.w);
        }
    }
    UNROLL
    for (uint32_t i = 0; i < 4; i++)
        scores[lane() % 4 * 2 + i % 2][at + i / 2 * 8] =
            at + i / 2 * 8 < count ? (dots[0][i] + dots[1][i]) * scales[i / 2] : -INFINITY;
}

/* Lane 4r + p adds to one chunk of queries 2p and 2p + 1, as out[pair of values][value, query]. */
template <hr_kv_type TYPE>
__device__ inline void weigh_values(const kv_cache &cache, const uint8_t *const *entries,
                                    uint32_t chunk, const uint32_t (&weights)[TILE / 8],
                                    float (&out)[4][4]) {
    uint32_t v[TILE / 4][4];
    UNROLL
    for (uint32_t i = 0; i < TILE / 4; i++) {
        const uint8_t *entry = entries[i / 4 * 16 + lane() % 4 * 4 + i % 4];
        uint4 x = load_halves<TYPE>(cache.value, entry, chunk);
        v[i][0] = x.x, v[i][1] = x.y, v[i][2] = x.z, v[i][3] = x.w;
        if (TYPE == HR_KV_F16) continue;
        __half2 scale = __float2half2_rn(scale_of<TYPE>(cache.value, entry));
        UNROLL
        for (uint32_t &bits : v[i]) {
            __half2 pair = __hmul2(*(__half2 *)&bits, scale);
            bits = *(uint32_t *)&pair;
        }
    }
    UNROLL
    for (uint32_t i = 0; i < TILE / 4; i++) {
        uint32_t n = i / 4 * 4, d = i % 4;
        multiply_tiles(out[d],
                       {pick_bytes(v[n][d], v[n + 1][d], 0x5410),
                        pick_bytes(v[n][d], v[n + 1][d], 0x7632),
                        pick_bytes(v[n + 2][d], v[n + 3][d], 0x5410),
                        pick_bytes(v[n + 2][d], v[n + 3][d], 0x7632)},
                       weights[n / 2], weights[n / 2 + 1]);
    }
}

/* The softmax of query r, which lanes 4r to 4r + 3 of every warp follow alike. */
struct softmax {
    float top = -INFINITY, sum = 0;

    /* Returns the factor for all that came before. */
    __device__ float take(const tile_scores &scores, uint32_t (&weights)[TILE / 8]) {
        float4 x[TILE / 16];
        float before = top;
        UNROLL
        for (uint32_t i = 0; i < TILE / 16; i++) {
            x[i] = ((const float4 *)scores[lane() / 4])[4 * i + lane() % 4];
            top = fmaxf(fmaxf(top, fmaxf(x[i].x, x[i].y)), fmaxf(x[i].z, x[i].w));
        }
        top = team_max(top, 4);
        float fade = __expf(before - top);
        sum *= fade;
        UNROLL
        for (uint32_t i = 0; i < TILE / 8; i++) {
            float a = __expf((i % 2 ? x[i / 2].z : x[i / 2].x) - top);
            float b = __expf((i % 2 ? x[i / 2].w : x[i / 2].y) - top);
            weights[i] = pack_halves(a, b);
            sum += a + b;
        }
        return fade;
    }
};

/* ---- One split ----------------------------------------------------------------------------- */

__global__ void __launch_bounds__(WARPS *WARP)
    attend_few(const attention_job __grid_constant__ job) {
    __shared__ uint4 queries[HR_MAX_HEAD_SIZE / 32 * WARP]; /* [four chunks][query][chunk] */
    __shared__ const uint8_t *entries[2][TILE];
    alignas(16) __shared__ tile_scores scores;
    let_next_start();
    const kv_cache &cache = job.cache;
    split own(job);
    auto locate = [&](uint32_t tile, uint32_t side) {
        if (threadIdx.x >= TILE || tile >= own.end) return;
        entries[side][threadIdx.x] = own.entry(job, tile + threadIdx.x);
        prefetch(entries[side][threadIdx.x], cache.entry_bytes, 0, 1);
    };
    if (!own.chosen) locate(own.start, 0);
    await_last();
    if (own.chosen) locate(own.start, 0); /* by the last kernel */
    if (own.start >= own.end) return;

    uint32_t chunks = div_up(cache.size, 8);
    const float *query = job.query(own.row, own.first_head + min(lane() / 4, own.heads - 1));
#pragma unroll 2
    EACH_THREAD (i, div_up(chunks, 4) * WARP) {
        float x[8];
        UNROLL
        for (uint32_t d = 0, at = 8 * (i / WARP * 4 + i % 4); d < 8; d++)
            x[d] = at + d < cache.size ? query[at + d] : 0;
        queries[i] = pack_halves(x);
    }

    softmax running;
    float out[MOST_TURNS][4][4] = {};
    for (uint32_t tile = own.start, side = 0; tile < own.end; tile += TILE, side ^= 1) {
        __syncthreads();
        locate(tile + TILE, side ^ 1);
        BY_TYPE(cache.key, score_keys, cache, entries[side], own.end - tile, queries, scores);
        __syncthreads();
        uint32_t weights[TILE / 8];
        float fade = running.take(scores, weights);
        float fades[] = {__shfl_sync(ALL_LANES, fade, lane() % 4 * 8),
                         __shfl_sync(ALL_LANES, fade, lane() % 4 * 8 + 4)};
        UNROLL
        for (uint32_t turn = 0; turn < MOST_TURNS; turn++) {
            uint32_t first = turn * TURN_CHUNKS + 8 * warp();
            if (first >= chunks) break;
            UNROLL
            for (uint32_t i = 0; i < 16; i++)
                out[turn][i / 4][i % 4] *= fades[i % 2];
            BY_TYPE(cache.value, weigh_values, cache, entries[side],
                    min(first + lane() / 4, chunks - 1), weights, out[turn]);
        }
    }

    UNROLL
    for (uint32_t i = 0; i < 4 * MOST_TURNS; i++) {
        uint32_t chunk = i / 4 * TURN_CHUNKS + threadIdx.x / 4, head = lane() % 4 * 2 + i % 2;
        const float(&a)[4] = out[i / 4][i & 2], (&b)[4] = out[i / 4][(i & 2) + 1];
        if (chunk < chunks && head < own.heads)
            ((float4 *)own.partial(job, head))[2 * chunk + i / 2 % 2] = {a[i % 2], a[2 + i % 2],
                                                                         b[i % 2], b[2 + i % 2]};
    }
    float sum = team_sum(running.sum, 4);
    if (threadIdx.x % 4 == 0 && threadIdx.x / 4 < own.heads)
        ((float4 *)own.partial(job, lane() / 4))[2 * chunks] = {running.top, sum, 0, 0};
}

} // namespace

void attend_splits_in_halves(const hr_pass *pass, const attention_job &job) {
    launch(pass, attend_few, {{job.rows, job.blocks_a_split(), job.splits}, WARPS * WARP}, job);
}
