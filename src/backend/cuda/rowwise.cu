/* The ops that work on each row, or each value, by itself. */
#include "backend/cuda/kernel.cuh"

namespace {

constexpr uint32_t WIDE_BLOCK = 1024;

struct norm_job {
    hr_buffer rows, out;
    const float *weight, *gain;
    float epsilon, scale;
    bool add;
};

__global__ void __launch_bounds__(WIDE_BLOCK) norm_rows(const norm_job __grid_constant__ job) {
    let_next_start();
    if (blockIdx.x == 0) prefetch(job.weight, 4 * job.rows.width, threadIdx.x, blockDim.x);
    float scale = job.scale * (job.gain ? *job.gain : 1);
    await_last();
    const float *x = row_of(job.rows, blockIdx.x);
    float *out = row_of(job.out, blockIdx.x);
    float by = block_inverse_rms(x, job.rows.width, job.epsilon);
#pragma unroll 4
    EACH_THREAD (i, job.rows.width)
        out[i] = ((job.add ? out[i] : 0) + x[i] * by * job.weight[i]) * scale;
}

/* to = keep * to + scale * from, in some columns of each. */
struct blend_job {
    hr_buffer to, from;
    uint32_t to_column, from_column, count;
    float scale;
    bool add;
};

__global__ void __launch_bounds__(BLOCK) blend(const blend_job __grid_constant__ job) {
    enter();
    float *to = row_of(job.to, blockIdx.x) + job.to_column;
    const float *from = row_of(job.from, blockIdx.x) + job.from_column;
#pragma unroll 4
    EACH_THREAD (i, job.count)
        to[i] = job.add ? to[i] + job.scale * from[i] : from[i];
}

struct values_job {
    float *values;
    size_t count;
    float limit;
    uint32_t *fault, code;
};

constexpr uint32_t THREAD_VALUES = 8;

__device__ inline size_t value_at(uint32_t i) {
    return ((size_t)blockIdx.x * THREAD_VALUES + i) * BLOCK + threadIdx.x;
}

__global__ void __launch_bounds__(BLOCK) cap(const values_job __grid_constant__ job) {
    enter();
    float x[THREAD_VALUES];
    UNROLL
    for (uint32_t i = 0; i < THREAD_VALUES; i++)
        x[i] = value_at(i) < job.count ? job.values[value_at(i)] : 0;
    UNROLL
    for (uint32_t i = 0; i < THREAD_VALUES; i++)
        if (value_at(i) < job.count) job.values[value_at(i)] = job.limit * tanhf(x[i] / job.limit);
}

__global__ void __launch_bounds__(BLOCK) check(const values_job __grid_constant__ job) {
    enter();
    bool finite = true;
    UNROLL
    for (uint32_t i = 0; i < THREAD_VALUES; i++)
        finite &= is_finite(job.values[min(value_at(i), job.count - 1)]);
    if (__syncthreads_or(!finite) && threadIdx.x == 0) report(job.fault, job.code);
}

void launch_on_values(const hr_pass *pass, decltype(&cap) kernel, hr_buffer rows, values_job job) {
    job.values = (float *)rows.address;
    job.count = (size_t)rows.rows * rows.width;
    launch(pass, kernel, {(uint32_t)hr_div_up(job.count, THREAD_VALUES * BLOCK)}, job);
}

struct wanted_job {
    hr_buffer rows;
    const uint32_t *wanted;
    uint32_t count;
};

/* A thread takes one column through all rows, since a row may move into another's old place. */
__global__ void __launch_bounds__(BLOCK) keep_wanted(const wanted_job __grid_constant__ job) {
    enter();
    uint32_t column = blockIdx.x * BLOCK + threadIdx.x;
    for (uint32_t i = 0; i < job.count && column < job.rows.width; i++)
        if (job.wanted[i] != i)
            row_of(job.rows, i)[column] = row_of(job.rows, job.wanted[i])[column];
}

} // namespace

const void *hr_cuda_any_kernel(void) {
    return (const void *)check;
}

void hr_cuda_norm(hr_pass *pass, const hr_norm *op) {
    uint32_t threads =
        op->rows.rows <= HR_FEW_ROWS && op->rows.width > WIDE_BLOCK ? WIDE_BLOCK : BLOCK;
    if (hr_pass_live(pass))
        launch(pass, norm_rows, {op->rows.rows, threads},
               {op->rows, op->out, hr_cuda_floats(op->weight), hr_cuda_floats(op->gain),
                op->epsilon, op->scale, op->add});
}

void hr_cuda_add(hr_pass *pass, hr_buffer to, hr_buffer rows, float scale) {
    if (hr_pass_live(pass)) launch(pass, blend, {to.rows}, {to, rows, 0, 0, to.width, scale, true});
}

void hr_cuda_columns(hr_pass *pass, hr_buffer to, uint32_t to_column, hr_buffer from,
                     uint32_t from_column, uint32_t count) {
    if (hr_pass_live(pass))
        launch(pass, blend, {to.rows}, {to, from, to_column, from_column, count, 1, false});
}

void hr_cuda_cap(hr_pass *pass, hr_buffer rows, float limit) {
    if (hr_pass_live(pass)) launch_on_values(pass, cap, rows, {nullptr, 0, limit, nullptr, 0});
}

void hr_cuda_check_now(const hr_pass *pass) {
    hr_cuda *cuda = hr_cuda_of(pass);
    hr_buffer rows = cuda->unchecked;
    cuda->unchecked.rows = 0;
    launch_on_values(pass, check, rows, {nullptr, 0, 0, cuda->fault, cuda->unchecked_fault});
}

void hr_cuda_check(hr_pass *pass, hr_buffer rows, int layer) {
    hr_cuda *cuda = hr_cuda_of(pass);
    if (!hr_pass_live(pass)) return;
    hr_cuda_check_now(pass);
    hr_queue_pause(&cuda->queue);
    cuda->unchecked = rows;
    cuda->unchecked_fault = (uint32_t)(layer + 2);
}

void hr_cuda_keep_wanted(hr_pass *pass, hr_buffer rows) {
    uint32_t count = pass->batch.wanted_count;
    if (hr_pass_live(pass) && count && count < pass->batch.rows)
        launch(pass, keep_wanted, {div_up(rows.width, BLOCK)},
               {rows, hr_cuda_of(pass)->batch.wanted, count});
}
