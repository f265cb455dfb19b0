/* A residual of several streams: the hyper-connections that read and write it, and the n-gram
 * features that are added to it. */
#include "backend/cuda/kernel.cuh"

namespace {

constexpr uint32_t WIDE_BLOCK = 1024;

/* ---- Hyper-connections --------------------------------------------------------------------- */

struct mix_job {
    hr_buffer streams, normed, gates, out;
    const float *norm;
    float epsilon;
};

/* A block for each row and stream. */
__global__ void __launch_bounds__(WIDE_BLOCK) norm_streams(const mix_job __grid_constant__ job) {
    uint32_t width = job.out.width, at = blockIdx.y * width;
    let_next_start();
    if (blockIdx.x == 0) prefetch(job.norm + at, 4 * width, threadIdx.x, blockDim.x);
    await_last();
    const float *x = row_of(job.streams, blockIdx.x) + at;
    float by = block_inverse_rms(x, width, job.epsilon);
#pragma unroll 4
    EACH_THREAD (i, width)
        row_of(job.normed, blockIdx.x)[at + i] = x[i] * by * job.norm[at + i];
}

/* In these two, a block has BLOCK columns of a row. */
__global__ void __launch_bounds__(BLOCK) average(const mix_job __grid_constant__ job) {
    enter();
    uint32_t column = blockIdx.y * BLOCK + threadIdx.x;
    if (column >= job.out.width) return;
    float sum = 0;
#pragma unroll 4
    for (uint32_t at = column; at < job.streams.width; at += job.out.width)
        sum += row_of(job.normed, blockIdx.x)[at] * sigmoid(row_of(job.gates, blockIdx.x)[at]);
    row_of(job.out, blockIdx.x)[column] = sum / (float)(job.streams.width / job.out.width);
}

struct spread_job {
    hr_buffer rows, shares, streams;
};

__global__ void __launch_bounds__(BLOCK) spread(const spread_job __grid_constant__ job) {
    enter();
    uint32_t at = blockIdx.y * BLOCK + threadIdx.x;
    if (at >= job.streams.width) return;
    float x = row_of(job.rows, blockIdx.x)[at % job.rows.width];
    float &to = row_of(job.streams, blockIdx.x)[at];
    to = job.shares.address
             ? to + 2 * sigmoid(row_of(job.shares, blockIdx.x)[at / job.rows.width]) * x
             : x;
}

/* ---- N-gram features ----------------------------------------------------------------------- */

struct feature_job {
    hr_cuda_batch batch;
    hr_buffer key, value, streams;
    const float *key_norm, *query_norm, *conv_norm, *conv;
    float epsilon;
    uint32_t taps, order, ring_rows;
    size_t ring_offset;

    __device__ float *ring_row(const hr_cuda_run &run, uint32_t position) const {
        return (float *)(run.recurrent + ring_offset) + (size_t)(position % ring_rows) * key.width;
    }
};

/* Adds the gated value to a stream, and leaves its norm in the key's place. */
__global__ void __launch_bounds__(BLOCK) gate_value(const feature_job __grid_constant__ job) {
    enter();
    uint32_t width = job.value.width, at = blockIdx.y * width;
    float *key = row_of(job.key, blockIdx.x) + at, *x = row_of(job.streams, blockIdx.x) + at;
    const float *value = row_of(job.value, blockIdx.x);
    float likeness = 0, squares = 0;
    EACH_THREAD (i, width) {
        likeness += key[i] * job.key_norm[at + i] * job.query_norm[at + i] * x[i];
        squares += value[i] * value[i];
    }
    likeness = block_sum(likeness) * block_inverse_rms(key, width, job.epsilon) *
               block_inverse_rms(x, width, job.epsilon) * rsqrtf((float)width);
    if (likeness != 0 && is_finite(likeness))
        likeness = copysignf(sqrtf(fmaxf(fabsf(likeness), 1e-6F)), likeness);
    float gate = sigmoid(likeness);
    float by = gate * inverse_rms(gate * gate * block_sum(squares), width, job.epsilon);
    EACH_THREAD (i, width) {
        x[i] += gate * value[i];
        key[i] = by * value[i] * job.conv_norm[at + i];
    }
}

__global__ void __launch_bounds__(BLOCK) convolve(const feature_job __grid_constant__ job) {
    enter();
    uint32_t at = blockIdx.y * BLOCK + threadIdx.x;
    if (at >= job.key.width) return;
    hr_cuda_row row = job.batch.rows[blockIdx.x];
    hr_cuda_run run = job.batch.runs[row.run];
    float sum = 0;
    for (uint32_t tap = 0; tap < job.taps; tap++) {
        uint32_t back = (job.taps - 1 - tap) * job.order;
        if (back > row.position) continue;
        const float *x = row.position - back >= run.position
                             ? row_of(job.key, blockIdx.x - back)
                             : job.ring_row(run, row.position - back);
        sum += x[at] * job.conv[tap * job.key.width + at];
    }
    row_of(job.streams, blockIdx.x)[at] += activate(sum, HR_SILU);
}

__global__ void __launch_bounds__(BLOCK) fill_ring(const feature_job __grid_constant__ job) {
    enter();
    uint32_t at = blockIdx.y * BLOCK + threadIdx.x;
    hr_cuda_row row = job.batch.rows[blockIdx.x];
    hr_cuda_run run = job.batch.runs[row.run];
    if (at < job.key.width && row.position + job.ring_rows >= run.position + run.rows)
        job.ring_row(run, row.position)[at] = row_of(job.key, blockIdx.x)[at];
}

dim3 each_value(hr_buffer rows) {
    return {rows.rows, div_up(rows.width, BLOCK)};
}

} // namespace

void hr_cuda_mix_streams(hr_pass *pass, const hr_hyper *op) {
    scratch_scope scope(pass);
    uint32_t rows = op->out.rows, count = op->streams.width / op->out.width;
    mix_job job = {op->streams,
                   hr_pass_buffer(pass, rows, op->streams.width),
                   hr_pass_buffer(pass, rows, op->streams.width),
                   op->out,
                   hr_cuda_floats(op->norm),
                   op->epsilon};
    hr_buffer low = hr_pass_buffer(pass, rows, op->down->matrix.layout.rows);
    float share = 1 / (float)count;
    hr_projection down[] = {{op->down, low, share, false}, {op->inject, op->shares, share, false}};
    hr_input normed = {job.normed, nullptr, 0, nullptr, HR_SILU};
    if (hr_pass_live(pass))
        launch(pass, norm_streams, {{rows, count}, rows <= HR_FEW_ROWS ? WIDE_BLOCK : BLOCK}, job);
    hr_cuda_project(pass, &normed, down, op->inject ? 2 : 1);
    hr_input activated = {low, nullptr, 0, &low, HR_SIGMOID};
    hr_projection up = {op->up, job.gates, 1, false};
    hr_cuda_project(pass, &activated, &up, 1);
    if (hr_pass_live(pass)) launch(pass, average, {each_value(op->out)}, job);
}

void hr_cuda_spread(hr_pass *pass, hr_buffer rows, const hr_buffer *shares, hr_buffer streams) {
    streams.rows = rows.rows;
    if (hr_pass_live(pass))
        launch(pass, spread, {each_value(streams)},
               {rows, shares ? *shares : hr_buffer{}, streams});
}

void hr_cuda_add_ngrams(hr_pass *pass, const hr_ngram_features *op) {
    if (!hr_pass_live(pass)) return;
    const hr_cuda *cuda = hr_cuda_of(pass);
    feature_job job = {cuda->batch,
                       op->key,
                       op->value,
                       op->streams,
                       hr_cuda_floats(op->key_norm),
                       hr_cuda_floats(op->query_norm),
                       hr_cuda_floats(op->conv_norm),
                       hr_cuda_floats(op->conv),
                       op->epsilon,
                       op->shape->conv,
                       op->shape->order,
                       hr_ngram_ring_rows(op->shape),
                       cuda->ngram_offset};
    launch(pass, gate_value, {{op->key.rows, op->key.width / op->value.width}}, job);
    launch(pass, convolve, {each_value(op->key)}, job);
    launch(pass, fill_ring, {each_value(op->key)}, job);
}
