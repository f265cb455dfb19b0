/* The ops of the towers. Products and the grid's attention are the text model's. */
#include "backend/cuda/heads.cuh"
#include "backend/cuda/products.cuh"

extern "C" {
#include "backend/towers.h"
}

namespace {

constexpr uint32_t HEAD_THREADS = 64;

/* ---- Products ------------------------------------------------------------------------------ */

struct range {
    const float *low, *high;

    __device__ float clamp(float x) const {
        return high && x > *high ? *high : low && x < *low ? *low : x;
    }
};

range range_of(hr_bounds bounds) {
    return {hr_cuda_floats(bounds.low), hr_cuda_floats(bounds.high)};
}

/* out = clamp(the steps of hr_linear that come before its product, or the bias after it) */
struct edge_job {
    hr_buffer rows, out;
    float epsilon;
    const float *norm, *gate, *bias;
    bool silu;
    range bounds;
};

__global__ void __launch_bounds__(BLOCK) linear_edge(const edge_job __grid_constant__ job) {
    enter();
    uint32_t width = job.rows.width;
    const float *x = row_of(job.rows, blockIdx.x);
    float by = job.epsilon > 0 ? block_inverse_rms(x, width, job.epsilon) : 1;
#pragma unroll 4
    EACH_THREAD (i, width) {
        float u = x[i] * by * (job.norm ? job.norm[i] : 1) + (job.bias ? job.bias[i] : 0);
        if (job.silu) u = activate(u, HR_SILU);
        if (job.gate) u *= activate(job.gate[(size_t)blockIdx.x * width + i], HR_GELU);
        row_of(job.out, blockIdx.x)[i] = job.bounds.clamp(u);
    }
}

void linear(hr_pass *pass, const hr_linear *op) {
    scratch_scope scope(pass);
    const hr_linear_weights &w = *op->weights;
    bool prepares = op->epsilon > 0 || op->silu || op->gate || w.input.low || w.input.high;
    hr_buffer rows = prepares ? hr_pass_buffer(pass, op->rows.rows, op->rows.width) : op->rows;
    if (prepares && hr_pass_live(pass))
        launch(pass, linear_edge, {rows.rows},
               {op->rows, rows, op->epsilon, hr_cuda_floats(op->norm),
                op->gate ? (const float *)op->gate->address : nullptr, nullptr, op->silu,
                range_of(w.input)});
    product work = {hr_cuda_matrix_of(pass, w.matrix), op->out, 1, false};
    multiply(pass, {rows, nullptr, nullptr, 0, HR_SILU}, &work, 1);
    if ((w.bias || w.output.low || w.output.high) && hr_pass_live(pass))
        launch(pass, linear_edge, {rows.rows},
               {op->out, op->out, 0, nullptr, nullptr, hr_cuda_floats(w.bias), false,
                range_of(w.output)});
}

/* ---- A picture's grid ---------------------------------------------------------------------- */

struct positions_job {
    hr_buffer patches, across, down;
};

__global__ void __launch_bounds__(BLOCK) add_position(const positions_job __grid_constant__ job) {
    enter();
    EACH_THREAD (i, job.patches.width)
        row_of(job.patches, blockIdx.x)[i] += row_of(job.across, blockIdx.x % job.across.rows)[i] +
                                              row_of(job.down, blockIdx.x / job.across.rows)[i];
}

void add_positions(hr_pass *pass, hr_buffer patches, hr_buffer across, hr_buffer down) {
    if (hr_pass_live(pass)) launch(pass, add_position, {patches.rows}, {patches, across, down});
}

struct grid_job {
    attention_job all;
    hr_buffer k, v;
    const float *q_norm, *k_norm;
    float epsilon, rope_base;
    uint32_t columns;
};

/* A block for each patch and vector: the queries, then the keys, then the values. */
__global__ void __launch_bounds__(HEAD_THREADS) prepare_grid(const grid_job __grid_constant__ job) {
    __shared__ float x[HR_MAX_HEAD_SIZE];
    enter();
    const kv_cache &cache = job.all.cache;
    uint32_t patch = blockIdx.x, size = cache.size, pairs = size / 4;
    bool is_query = blockIdx.y < job.all.heads,
         is_value = blockIdx.y >= job.all.heads + cache.kv_heads;
    uint32_t head = is_query ? blockIdx.y : (blockIdx.y - job.all.heads) % cache.kv_heads;
    float *from = row_of(is_query ? job.all.q : is_value ? job.v : job.k, patch) + head * size;
    load_vector(x, from, size, true,
                is_query   ? job.q_norm
                : is_value ? nullptr
                           : job.k_norm,
                job.epsilon);
    EACH_THREAD (i, is_value ? 0 : 2 * pairs) {
        uint32_t place = i < pairs ? patch % job.columns : patch / job.columns;
        float sine, cosine, *a = x + i / pairs * 2 * pairs + i % pairs, old = *a;
        sincosf((float)place / powf(job.rope_base, (float)(i % pairs) / (float)pairs), &sine,
                &cosine);
        *a = old * cosine - a[pairs] * sine;
        a[pairs] = old * sine + a[pairs] * cosine;
    }
    __syncthreads();
    if (!is_query)
        return store_floats(is_value ? cache.value : cache.key, cache.entry({}, patch, head), x,
                            size);
    EACH_THREAD (d, size)
        from[d] = x[d];
}

void attend_grid(hr_pass *pass, const hr_grid_attention *op) {
    scratch_scope scope(pass);
    const hr_cuda *cuda = hr_cuda_of(pass);
    const hr_tower_shape &t = *op->shape;
    uint32_t rows = op->q.rows;
    attention_job job = {};
    job.cache = cache_for({HR_KV_F16, HR_KV_F16}, t.kv_heads, t.head_size);
    job.q = job.out = op->q;
    job.heads = t.heads;
    job.cache.fresh = take<uint8_t>(pass, (size_t)div_up(rows, PAGE) * job.cache.page_bytes());
    job.partials = take<float>(pass, partials_needed(cuda, job));
    if (!hr_pass_live(pass)) return;
    launch(pass, prepare_grid, {{rows, t.heads + 2 * t.kv_heads}, HEAD_THREADS},
           {job, op->k, op->v, hr_cuda_floats(op->q_norm), hr_cuda_floats(op->k_norm), t.epsilon,
            t.rope_base, op->columns});
    if (!attend_tiles(pass, job, 0, rows)) attend_splits(pass, job, 0, rows);
}

struct pool_job {
    hr_buffer rows, out;
    const float *bias, *scale;
    uint32_t columns, side;
};

__global__ void __launch_bounds__(BLOCK) pool_square(const pool_job __grid_constant__ job) {
    enter();
    uint32_t side = job.side, across = job.columns / side, width = job.out.width;
    uint32_t corner = (blockIdx.x / across * job.columns + blockIdx.x % across) * side;
    EACH_THREAD (d, width) {
        float sum = 0;
        for (uint32_t i = 0; i < side * side; i++)
            sum += row_of(job.rows, corner + i / side * job.columns + i % side)[d];
        sum *= sqrtf((float)width) / (float)(side * side);
        row_of(job.out, blockIdx.x)[d] = job.bias ? (sum - job.bias[d]) * job.scale[d] : sum;
    }
}

void pool(hr_pass *pass, const hr_pooling *op) {
    if (hr_pass_live(pass))
        launch(pass, pool_square, {op->out.rows},
               {op->rows, op->out, hr_cuda_floats(op->bias), hr_cuda_floats(op->scale), op->columns,
                op->side});
}

/* ---- A sound's frames ---------------------------------------------------------------------- */

constexpr uint32_t SIDE = 3, AREA = SIDE * SIDE;

struct subsample_job {
    hr_buffer rows, gathered, filtered; /* the last two have a row for each place */
    const float *norm;
    float epsilon;
    uint32_t out_bins;
    bool channels_last;
};

/* In these two, a warp for each place. */
__global__ void __launch_bounds__(BLOCK) gather_places(const subsample_job __grid_constant__ job) {
    enter();
    uint32_t place = blockIdx.x * (BLOCK / WARP) + warp(), channels = job.gathered.width / AREA;
    for (uint32_t i = lane(); place < job.gathered.rows && i < job.gathered.width; i += WARP) {
        uint32_t tap = job.channels_last ? i / channels : i % AREA;
        uint32_t channel = job.channels_last ? i % channels : i / AREA;
        /* One before the first wraps around, and so is outside too. */
        uint32_t time = 2 * (place / job.out_bins) + tap / SIDE - 1;
        uint32_t bin = 2 * (place % job.out_bins) + tap % SIDE - 1;
        bool inside = time < job.rows.rows && bin < job.rows.width / channels;
        row_of(job.gathered, place)[i] =
            inside ? row_of(job.rows, time)[bin * channels + channel] : 0;
    }
}

__global__ void __launch_bounds__(BLOCK) norm_places(const subsample_job __grid_constant__ job) {
    enter();
    uint32_t place = blockIdx.x * (BLOCK / WARP) + warp(), count = job.filtered.width;
    if (place >= job.filtered.rows) return;
    float *x = row_of(job.filtered, place), mean = 0, squares = 0;
    for (uint32_t c = lane(); c < count; c += WARP)
        mean += x[c];
    mean = team_sum(mean) / (float)count;
    for (uint32_t c = lane(); c < count; c += WARP)
        squares += (x[c] - mean) * (x[c] - mean);
    float by = inverse_rms(team_sum(squares), count, job.epsilon);
    for (uint32_t c = lane(); c < count; c += WARP) {
        float normed = (x[c] - mean) * by * job.norm[c];
        x[c] = normed < 0 ? 0 : normed;
    }
}

void subsample(hr_pass *pass, const hr_subsampling *op) {
    scratch_scope scope(pass);
    const hr_layout &filters = op->filters->matrix.layout;
    uint32_t out_bins = op->out.width / filters.rows, places = op->out.rows * out_bins;
    subsample_job job = {op->rows,
                         hr_pass_buffer(pass, places, filters.cols),
                         {op->out.address, places, filters.rows},
                         hr_cuda_floats(op->norm),
                         op->shape->epsilon,
                         out_bins,
                         op->shape->channels_last};
    if (hr_pass_live(pass)) launch(pass, gather_places, {div_up(places, BLOCK / WARP)}, job);
    product work = {hr_cuda_matrix_of(pass, op->filters), job.filtered, 1, false};
    multiply(pass, {job.gathered, nullptr, nullptr, 0, HR_SILU}, &work, 1);
    if (hr_pass_live(pass)) launch(pass, norm_places, {div_up(places, BLOCK / WARP)}, job);
}

struct recent_job {
    hr_buffer q, k, v, distances;
    const float *q_gains;
    float q_scale, k_scale, cap;
    uint32_t size, reach;
};

/* A block for each frame and head, and a warp for each score. */
__global__ void __launch_bounds__(BLOCK / 2) attend_frame(const recent_job __grid_constant__ job) {
    __shared__ float scores[HR_MAX_REACH];
    enter();
    uint32_t frame = blockIdx.x, at = blockIdx.y * job.size, seen = min(frame + 1, job.reach);
    float *q = row_of(job.q, frame) + at;
    for (uint32_t back = warp(); back < seen; back += blockDim.x / WARP) {
        float dot = 0;
        for (uint32_t d = lane(); d < job.size; d += WARP)
            dot += q[d] * job.q_gains[d] *
                   (job.k_scale * row_of(job.k, frame - back)[at + d] +
                    row_of(job.distances, back)[at + d]);
        dot = team_sum(dot) * job.q_scale;
        if (lane() == 0) scores[back] = job.cap * tanhf(dot / job.cap);
    }
    __syncthreads();
    float top = -INFINITY;
    for (uint32_t back = 0; back < seen; back++)
        top = fmaxf(top, scores[back]);
    EACH_THREAD (d, job.size) {
        float sum = 0, result = 0;
        for (uint32_t back = 0; back < seen; back++) {
            float weight = __expf(scores[back] - top);
            sum += weight;
            result += weight * row_of(job.v, frame - back)[at + d];
        }
        q[d] = result / sum;
    }
}

void attend_recent(hr_pass *pass, const hr_recent_attention *op) {
    const hr_tower_shape &t = *op->shape;
    if (hr_pass_live(pass))
        launch(pass, attend_frame, {{op->q.rows, op->q.width / t.head_size}, BLOCK / 2},
               {op->q, op->k, op->v, op->distances, hr_cuda_floats(op->q_gains), op->q_scale,
                op->k_scale, t.score_cap, t.head_size, t.reach});
}

struct convolve_job {
    hr_buffer rows, out;
    const float *filters;
    uint32_t taps;
};

__global__ void __launch_bounds__(BLOCK) convolve_frame(const convolve_job __grid_constant__ job) {
    enter();
    uint32_t frame = blockIdx.x, width = job.out.width;
    EACH_THREAD (c, width) {
        float sum = 0;
        for (uint32_t back = 0; back < min(job.taps, frame + 1); back++) {
            const float *x = row_of(job.rows, frame - back);
            sum += x[c] * sigmoid(x[width + c]) * job.filters[(job.taps - 1 - back) * width + c];
        }
        row_of(job.out, frame)[c] = sum;
    }
}

void convolve_gated(hr_pass *pass, const hr_weight *filters, hr_buffer rows, hr_buffer out) {
    if (hr_pass_live(pass))
        launch(pass, convolve_frame, {out.rows},
               {rows, out, hr_cuda_floats(filters), filters->matrix.layout.rows});
}

} // namespace

const hr_tower_ops hr_cuda_tower_ops = {linear, hr_cuda_add, add_positions, attend_grid,
                                        pool,   subsample,   attend_recent, convolve_gated};
