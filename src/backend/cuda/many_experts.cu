/* A layer's experts for many rows. Pairs are sorted by expert and cut into tiles, which go to the
 * tensor cores. Each pair's result has its own place, and a row's are summed last, in order. */
#include "backend/cuda/products.cuh"

namespace {

constexpr uint32_t SORT_THREADS = 1024;

struct sort_job {
    const uint32_t *ids;
    uint32_t pair_count, experts;
    uint32_t *pairs;
    hr_post *post;
    const hr_spot *table; /* the layer's; NULL if the host makes the tiles */
    hr_tile *tiles;
    uint32_t tile_count;
};

/* A counting sort, by one block. */
__global__ void __launch_bounds__(SORT_THREADS) sort_pairs(const sort_job __grid_constant__ job) {
    __shared__ uint32_t next[HR_MAX_EXPERTS], counts[HR_MAX_EXPERTS];
    enter();
    EACH_THREAD (id, job.experts)
        counts[id] = 0;
    EACH_THREAD (i, job.table ? job.tile_count : 0)
        job.tiles[i] = {};
    __syncthreads();
#pragma unroll 8
    EACH_THREAD (pair, job.pair_count)
        atomicAdd(&counts[job.ids[pair]], 1);
    __syncthreads();
    EACH_THREAD (id, job.experts) {
        uint32_t first = 0, tile = 0;
        for (uint32_t other = 0; other < id; other++) {
            first += counts[other];
            tile += div_up(counts[other], HR_TILE_PAIRS);
        }
        next[id] = first;
        job.post->counts[id] = counts[id];
        for (uint32_t at = 0; job.table && at < counts[id]; at += HR_TILE_PAIRS)
            job.tiles[tile++] = {job.table[id], first + at,
                                 min(counts[id] - at, (uint32_t)HR_TILE_PAIRS)};
    }
    __syncthreads();
#pragma unroll 8
    EACH_THREAD (pair, job.pair_count)
        job.pairs[atomicAdd(&next[job.ids[pair]], 1)] = pair;
}

struct sum_job {
    mixture mix;
    hr_buffer results; /* the pairs'; then the shared expert's */
};

__global__ void __launch_bounds__(BLOCK) sum_results(const sum_job __grid_constant__ job) {
    __shared__ float weights[HR_MAX_EXPERTS_USED + 1];
    enter();
    const mixture &mix = job.mix;
    uint32_t row = blockIdx.x, routes = mix.routes.ids.width;
    if (threadIdx.x < mix.members()) weights[threadIdx.x] = mix.weight(row, threadIdx.x);
    __syncthreads();
    EACH_THREAD (i, mix.out.width) {
        float sum = mix.overwrite ? 0 : row_of(mix.out, row)[i];
#pragma unroll 8
        for (uint32_t member = 0; member < routes; member++)
            sum += weights[member] * row_of(job.results, row * routes + member)[i];
        if (mix.shared_gate)
            sum += weights[routes] * row_of(job.results, mix.out.rows * routes + row)[i];
        row_of(mix.out, row)[i] = sum;
    }
}

/* From the input to the results, for the routed experts or the shared one. */
struct three_products {
    hr_pass *pass;
    const hr_cuda_matrix *matrices;
    hr_activation activation;
    operand input, hidden;
    hr_buffer gate, up, results;
    tile_list list;

    three_products(hr_pass *in, const hr_experts *op, const hr_cuda_matrix *parts, operand from,
                   hr_buffer to)
        : pass(in), matrices(parts), activation(op->activation), input(from),
          hidden(take_operand(in, to.rows, parts[HR_GATE].rows)),
          gate(hr_pass_buffer(in, to.rows, parts[HR_GATE].rows)),
          up(hr_pass_buffer(in, to.rows, parts[HR_GATE].rows)), results(to) {}

    void run() const {
        tile_list by_pair = list;
        by_pair.routes = 1;
        const product works[] = {{matrices[HR_GATE], gate, 1, false},
                                 {matrices[HR_UP], up, 1, false},
                                 {matrices[HR_DOWN], results, 1, false}};
        multiply_tensors(pass, input, works, 2, list);
        fill_operand(pass, {up, nullptr, (const float *)gate.address, 0, activation}, hidden,
                     by_pair);
        multiply_tensors(pass, hidden, &works[HR_DOWN], 1, by_pair);
    }
};

void run_wave(void *user, const hr_tile *tiles, uint32_t count) {
    three_products *routed = (three_products *)user;
    routed->list.tiles = tiles;
    routed->list.count = count;
    routed->run();
}

} // namespace

void run_many_experts(hr_pass *pass, const hr_experts *op, const expert_matrices &matrices) {
    const hr_cuda *cuda = hr_cuda_of(pass);
    hr_courier *courier = cuda->courier;
    uint32_t rows = op->out.rows, routes = op->routes.ids.width, pair_count = rows * routes;
    uint32_t tile_count = pair_count / HR_TILE_PAIRS + HR_MIN(op->count, pair_count);
    uint32_t *pairs = take<uint32_t>(pass, pair_count);
    hr_tile *tiles = take<hr_tile>(pass, tile_count);
    operand input = take_operand(pass, rows, op->input.rows.width);
    hr_buffer results = hr_pass_buffer(pass, pair_count + (op->shared ? rows : 0), op->out.width);
    bool live = hr_pass_live(pass);
    if (live) {
        const hr_spot *table = courier->table + (size_t)op->layer * op->count;
        launch(pass, sort_pairs, {1, SORT_THREADS},
               {(const uint32_t *)op->routes.ids.address, pair_count, op->count, pairs,
                &courier->posts[op->layer], courier->silent ? table : nullptr, tiles, tile_count});
        fill_operand(pass, input_of(op->input), input);
    }
    if (op->shared) {
        scratch_scope scope(pass);
        three_products shared(pass, op, matrices.shared, input,
                              hr_buffer_rows(results, pair_count, rows));
        if (live) shared.run();
    }
    three_products routed(pass, op, matrices.routed, input, hr_buffer_rows(results, 0, pair_count));
    if (!live) return;
    if (courier->silent) hr_courier_expect(courier, pass, op);
    routed.list = {tiles, pairs, hr_vram_address(cuda->store->vram, 0), tile_count, routes};
    if (courier->silent)
        routed.run();
    else
        hr_courier_sweep(courier, op, tiles, run_wave, &routed);
    launch(pass, sum_results, {rows}, {mixture_of(op), results});
}
