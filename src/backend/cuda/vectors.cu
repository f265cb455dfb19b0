/* Up to four matrices times a few rows, in one launch. */
#include "backend/cuda/products.cuh"
#include "backend/cuda/vectors.cuh"

namespace {

constexpr uint32_t WARPS = BLOCK / WARP, MOST_WARP_ROWS = 32, STAGE_BYTES = 32 << 10;
constexpr int SEVERAL = 4; /* inputs that share the unpacking of a row */

/* A block's warps are `slices` to a row, each with a part of the chunk. */
struct share {
    product work;
    uint32_t end_block, chunk, slices, warp_rows, team;
};

struct vector_job {
    product_input input;
    share shares[HR_MAX_PROJECTIONS];
    uint32_t *fault, fault_code; /* to report if the input is not finite, unless that is 0 */
};

template <int INPUTS>
__global__ void __launch_bounds__(BLOCK, INPUTS == 1 ? 4 : 3)
    project_vectors(const vector_job __grid_constant__ job) {
    __shared__ float totals[WARPS][MOST_WARP_ROWS * INPUTS], warp_squares[WARPS][INPUTS];
    let_next_start();
    uint32_t which = 0;
    while (blockIdx.x >= job.shares[which].end_block)
        which++;
    const share &s = job.shares[which];
    const matrix m = s.work.matrix;
    uint32_t block_rows = WARPS / s.slices * s.warp_rows, first_input = blockIdx.y * INPUTS;
    uint32_t first_row = (blockIdx.x - (which ? job.shares[which - 1].end_block : 0)) * block_rows;
    uint32_t row = min(first_row + warp() / s.slices * s.warp_rows, m.rows);
    uint32_t rows = min(m.rows - row, s.warp_rows), slice = warp() % s.slices;
    if (rows && slice == 0) prefetch_rows(m, row, rows);
    if (job.input.norm && blockIdx.x == 0) prefetch(job.input.norm, 4 * m.cols, threadIdx.x, BLOCK);
    await_last();

    staged_input x = {dynamic_shared(), s.chunk};
    float squares[INPUTS] = {};
    for (uint32_t origin = 0; origin < m.cols; origin += s.chunk) {
        if (origin) __syncthreads();
        stage(job.input, first_input, origin, m, x, threadIdx.x, BLOCK, squares);
        __syncthreads();
        uint32_t end = min(origin + s.chunk, m.cols);
        uint32_t width = round_up(div_up(end - origin, s.slices), CHUNK_STEP);
        uint32_t first = origin + slice * width;
        if (rows)
            multiply_rows<INPUTS>(m, {row, rows, first, min(first + width, end), origin, s.team}, x,
                                  totals[warp()]);
    }
    UNROLL
    for (int i = 0; i < INPUTS; i++) {
        float sum = team_sum(squares[i]);
        if (lane() == 0) warp_squares[warp()][i] = sum;
    }
    __syncthreads();

    if (threadIdx.x >= block_rows || first_row + threadIdx.x >= m.rows) return;
    uint32_t first_warp = threadIdx.x / s.warp_rows * s.slices, own = threadIdx.x % s.warp_rows;
    for (uint32_t i = 0; i < INPUTS && first_input + i < job.input.rows.rows; i++) {
        float sum = 0, square_sum = 0, *out = row_of(s.work.out, first_input + i) + first_row;
        float old = s.work.add ? out[threadIdx.x] : 0;
        for (uint32_t w = 0; w < s.slices; w++)
            sum += totals[first_warp + w][own * INPUTS + i];
        UNROLL
        for (uint32_t w = 0; w < WARPS; w++)
            square_sum += warp_squares[w][i];
        out[threadIdx.x] = old + sum * s.work.scale * job.input.factor(square_sum);
        if (job.fault_code && !is_finite(square_sum) && blockIdx.x + threadIdx.x == 0)
            report(job.fault, job.fault_code);
    }
}

/* Every block stages the inputs, so there should be no more than fill the card about once. */
share share_for(const product &work, uint32_t inputs, uint32_t all_rows, uint32_t warps) {
    const matrix &m = work.matrix;
    share s = {work, 0, chunk_within(m, STAGE_BYTES / inputs), 1, 0, 0};
    uint32_t columns = HR_MIN(s.chunk, m.cols), least_slice = is_float(m) ? 256 : 1024;
    while (s.slices < WARPS && all_rows * s.slices <= warps && columns / s.slices >= 2 * least_slice)
        s.slices *= 2;
    s.team = team_for(m, columns / s.slices);
    uint32_t step = 2 * WARP / s.team;
    s.warp_rows = HR_MIN(round_up(div_up(all_rows, warps), step), MOST_WARP_ROWS);
    return s;
}

} // namespace

void multiply_vectors(const hr_pass *pass, const product_input &input, const product *list,
                      size_t count) {
    uint32_t inputs = input.rows.rows == 1 ? 1 : SEVERAL, turns = div_up(input.rows.rows, inputs);
    uint32_t warps = hr_cuda_of(pass)->multiprocessors * 3 * WARPS, rows = 0, blocks = 0, bytes = 0;
    for (size_t i = 0; i < count; i++)
        rows += list[i].matrix.rows * turns;
    hr_cuda *cuda = hr_cuda_of(pass);
    vector_job job = {input, {}, cuda->fault, 0};
    if (input.norm && cuda->unchecked.address == input.rows.address && cuda->unchecked.rows == input.rows.rows) {
        job.fault_code = cuda->unchecked_fault;
        cuda->unchecked.rows = 0;
    }
    for (size_t i = 0; i < count; i++) {
        share &s = job.shares[i] = share_for(list[i], inputs, rows, warps);
        s.end_block = blocks += div_up(s.work.matrix.rows, WARPS / s.slices * s.warp_rows);
        bytes = HR_MAX(bytes, inputs * staged_bytes(s.work.matrix, s.chunk));
    }
    launch(pass, inputs == 1 ? project_vectors<1> : project_vectors<SEVERAL>,
           {{blocks, turns}, BLOCK, bytes}, job);
}
