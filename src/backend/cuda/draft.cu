/* The ops that only drafters need. A sequence's last hidden rows lie in a ring, by position. */
#include "backend/cuda/products.cuh"

namespace {

constexpr uint32_t WIDE_BLOCK = 1024;

struct hidden_job {
    hr_cuda_batch batch;
    hr_buffer rows, out;
    size_t offset;
    uint32_t ring_rows;
    bool wanted_only;

    __device__ float *ring_row(const hr_cuda_run &run, uint32_t position) const {
        return (float *)(run.recurrent + offset) + (size_t)(position % ring_rows) * rows.width;
    }
};

__global__ void __launch_bounds__(BLOCK) keep_hidden(const hidden_job __grid_constant__ job) {
    enter();
    hr_cuda_row row = job.batch.rows[job.wanted_only ? job.batch.wanted[blockIdx.x] : blockIdx.x];
    hr_cuda_run run = job.batch.runs[row.run];
    if (row.position + job.ring_rows < run.position + run.rows) return;
#pragma unroll 4
    EACH_THREAD (i, job.rows.width)
        job.ring_row(run, row.position)[i] = row_of(job.rows, blockIdx.x)[i];
}

__global__ void __launch_bounds__(BLOCK) hidden_before(const hidden_job __grid_constant__ job) {
    enter();
    hr_cuda_row row = job.batch.rows[blockIdx.x];
    hr_cuda_run run = job.batch.runs[row.run];
    const float *from = row.position > run.position ? row_of(job.rows, blockIdx.x - 1)
                                                    : job.ring_row(run, row.position - 1);
#pragma unroll 4
    EACH_THREAD (i, job.out.width)
        row_of(job.out, blockIdx.x)[i] = row.position ? from[i] : 0;
}

hidden_job hidden_job_for(const hr_pass *pass, hr_buffer rows, hr_buffer out, bool wanted_only) {
    const hr_cuda *cuda = hr_cuda_of(pass);
    return {cuda->batch, rows, out, cuda->hidden_offset, hr_hidden_ring_rows(cuda->draft),
            wanted_only};
}

struct others_list {
    uint32_t count;
    hr_token ids[HR_MOST_OTHER_TOKENS];
};

struct choice_job {
    hr_buffer common, others; /* logits */
    const others_list *list;
    hr_guessed *guesses;
};

__global__ void __launch_bounds__(WIDE_BLOCK) choose(const choice_job __grid_constant__ job) {
    enter();
    uint32_t commons = job.common.width, count = commons + job.list->count, index = 0;
    auto logit = [&](uint32_t i) {
        return i < commons ? row_of(job.common, blockIdx.x)[i]
                           : row_of(job.others, blockIdx.x)[i - commons];
    };
    float own = -INFINITY, sum = 0;
#pragma unroll 8
    EACH_THREAD (i, count)
        if (float x = logit(i); x > own) own = x, index = i;
    float best = block_max(own);
    index = ~block_max(own == best ? ~index : 0);
#pragma unroll 8
    EACH_THREAD (i, count)
        sum += __expf(logit(i) - best);
    sum = block_sum(sum);
    if (threadIdx.x == 0)
        job.guesses[blockIdx.x] = {
            index < commons ? (hr_token)index : job.list->ids[index - commons], 1 / sum};
}

} // namespace

void hr_cuda_keep_hidden(hr_pass *pass, hr_buffer rows, bool wanted_only) {
    if (hr_pass_live(pass))
        launch(pass, keep_hidden, {rows.rows}, hidden_job_for(pass, rows, {}, wanted_only));
}

void hr_cuda_hidden_before(hr_pass *pass, hr_buffer rows, hr_buffer out) {
    if (hr_pass_live(pass))
        launch(pass, hidden_before, {out.rows}, hidden_job_for(pass, rows, out, false));
}

/* The other tokens' rows of the head become a small matrix of floats. */
void hr_cuda_likeliest(hr_pass *pass, const hr_shortlist *op) {
    if (op->head->home == HR_IN_RAM) return hr_cuda_likeliest_on_cpu(pass, op);
    scratch_scope scope(pass);
    hr_cuda *cuda = hr_cuda_of(pass);
    uint32_t rows = op->input.rows.rows;
    hr_cuda_matrix head = hr_cuda_matrix_of(pass, op->head);
    hr_buffer gathered = hr_pass_buffer(pass, HR_MOST_OTHER_TOKENS, head.cols);
    others_list *list = take<others_list>(pass, 1);
    choice_job job = {hr_pass_buffer(pass, rows, HR_MIN(head.rows, (uint32_t)HR_COMMON_TOKENS)),
                      hr_pass_buffer(pass, rows, HR_MOST_OTHER_TOKENS), list,
                      (hr_guessed *)cuda->results};
    if (!hr_pass_live(pass)) return;

    others_list *staged = (others_list *)hr_cuda_stage(cuda, sizeof *staged);
    *staged = {op->other_count, {}};
    memcpy(staged->ids, op->others, op->other_count * sizeof *op->others);
    hr_cuda_send(cuda, list, staged, sizeof *staged);
    gather_rows(pass, head, list->ids, 1, gathered);
    hr_layout layout = {HR_F32, HR_F32, gathered.rows, gathered.width};
    const uint8_t *planes[HR_PLANES] = {gathered.address};
    head.rows = job.common.width;
    product both[] = {{head, job.common, 1, false},
                      {hr_cuda_describe(cuda, &layout, planes), job.others, 1, false}};
    multiply(pass, input_of(op->input), both, HR_COUNT(both));
    launch(pass, choose, {rows, WIDE_BLOCK}, job);
    if (hr_cuda_wait(pass)) memcpy(op->guesses, job.guesses, rows * sizeof *op->guesses);
}
