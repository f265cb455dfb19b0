/* Up to four matrices times a few rows, in one launch. */
#include "backend/cuda/products.cuh"
#include "backend/cuda/vectors.cuh"

namespace {

constexpr uint32_t MOST_ROWS = WIDE_THREADS; /* of a block, times its slices */
constexpr uint32_t STAGE_BYTES = 32 << 10;
constexpr int SEVERAL = 4; /* inputs that share the unpacking of a row */

/* One matrix's blocks. Where rows are few, several warps share one, each with a slice of the chunk.
 */
struct share {
    cut part;
    hr_buffer out;
    float scale;
    bool add;
    uint32_t block_rows, warp_rows, slice_shift;
};

struct vector_job {
    product_input input;
    uint32_t first_blocks[HR_MAX_PROJECTIONS];
    several<share, HR_MAX_PROJECTIONS> shares;
    uint32_t *fault, fault_code; /* to report if the input is not finite, unless that is 0 */
};

template <int INPUTS>
__global__ void __launch_bounds__(WIDE_THREADS, 1)
    project_vectors(const vector_job __grid_constant__ job) {
    __shared__ float totals[MOST_ROWS * INPUTS]; /* [slice][row][input] */
    __shared__ square_sums<INPUTS> squares;
    let_next_start();
    uint32_t which = (blockIdx.x >= job.first_blocks[1]) + (blockIdx.x >= job.first_blocks[2]) +
                     (blockIdx.x >= job.first_blocks[3]);
    const share &s = job.shares[which];
    const cut c = s.part;
    uint32_t first_row = (blockIdx.x - job.first_blocks[which]) * s.block_rows;
    uint32_t block_rows = min(c.m.rows - first_row, s.block_rows),
             first_input = blockIdx.y * INPUTS;
    uint32_t row = min((warp() >> s.slice_shift) * s.warp_rows, block_rows);
    uint32_t rows = min(block_rows - row, s.warp_rows),
             slice = warp() & ((1U << s.slice_shift) - 1);
    if (slice == 0) prefetch_rows(c.m, first_row + row, min(rows, 2 * c.step()));
    await_last();

    float *out = row_of(s.out, first_input) + first_row + threadIdx.x, old[INPUTS] = {},
          own_squares = 0;
    uint32_t inputs = threadIdx.x < block_rows ? job.input.rows.rows - first_input : 0;
    UNROLL
    for (uint32_t i = 0; i < INPUTS; i++)
        if (s.add && i < inputs) old[i] = out[i * s.out.width];
    for (uint32_t origin = 0; origin < c.m.cols; origin += c.chunk) {
        own_squares += stage<INPUTS>(job.input, first_input, origin, c, dynamic_shared(),
                                     threadIdx.x, WIDE_THREADS);
        squares.put(own_squares);
        __syncthreads();
        uint32_t end = min(origin + c.chunk, c.m.cols);
        uint32_t width = round_up(((end - origin - 1) >> s.slice_shift) + 1, CHUNK_STEP);
        uint32_t first = origin + slice * width;
        multiply_rows<INPUTS>(c, {first_row + row, rows, first, min(first + width, end), origin},
                              dynamic_shared(), totals + (slice * s.block_rows + row) * INPUTS);
        __syncthreads();
    }
    UNROLL
    for (uint32_t i = 0; i < INPUTS; i++) {
        if (i >= inputs) return;
        float sum = 0, square_sum = squares.of(i);
        ROLLED
        for (uint32_t part = 0; part < 1U << s.slice_shift; part++)
            sum += totals[(part * s.block_rows + threadIdx.x) * INPUTS + i];
        out[i * s.out.width] = old[i] + sum * s.scale * job.input.factor(square_sum);
        if (job.fault_code && !is_finite(square_sum) && blockIdx.x + threadIdx.x == 0)
            report(job.fault, job.fault_code);
    }
}

/* A block has about so many rows. */
share share_for(const product &work, uint32_t inputs, uint32_t rows) {
    share s = {
        cut_within(work.matrix, STAGE_BYTES / inputs), work.out, work.scale, work.add, 0, 0, 0};
    const matrix &m = work.matrix;
    uint32_t columns = HR_MIN(s.part.chunk, m.cols), least_slice = WARP * (is_float(m) ? 8 : PIECE);
    uint32_t steps = div_up(HR_MIN(HR_MIN(rows, m.rows), MOST_ROWS), s.part.step());
    while (steps << (s.slice_shift + 1) <= WIDE_WARPS &&
           columns >> (s.slice_shift + 1) >= least_slice)
        s.slice_shift++;
    s.warp_rows = div_up(steps, WIDE_WARPS >> s.slice_shift) * s.part.step();
    s.block_rows = steps * s.part.step();
    return s;
}

} // namespace

void multiply_vectors(const hr_pass *pass, const product_input &input, const product *list,
                      size_t count) {
    hr_cuda *cuda = hr_cuda_of(pass);
    uint32_t inputs = input.rows.rows <= 2 ? input.rows.rows : SEVERAL,
             turns = div_up(input.rows.rows, inputs);
    vector_job job = {input, {0, UINT32_MAX, UINT32_MAX, UINT32_MAX}, {}, cuda->fault, 0};
    if (input.norm && cuda->unchecked.address == input.rows.address &&
        cuda->unchecked.rows == input.rows.rows) {
        job.fault_code = cuda->unchecked_fault;
        cuda->unchecked.rows = 0;
    }
    /* The blocks fill the card a whole number of times, though each matrix's last may be short. */
    uint32_t rows = 0, blocks = 0, bytes = 0, room = HR_MAX(cuda->multiprocessors / turns, 1);
    for (size_t i = 0; i < count; i++)
        rows += list[i].matrix.rows;
    room *= div_up(rows, room * MOST_ROWS);
    rows = div_up(rows, room - HR_MIN((uint32_t)count - 1, room - 1));
    for (size_t i = 0; i < count; i++) {
        const share &s = job.shares[i] = share_for(list[i], inputs, rows);
        job.first_blocks[i] = blocks;
        blocks += div_up(s.part.m.rows, s.block_rows);
        bytes = HR_MAX(bytes, inputs * s.part.staged_bytes);
    }
    launch(pass,
           inputs == 1   ? project_vectors<1>
           : inputs == 2 ? project_vectors<2>
                         : project_vectors<SEVERAL>,
           {{blocks, turns}, WIDE_THREADS, bytes}, job);
}
