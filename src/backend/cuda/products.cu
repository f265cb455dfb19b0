/* The ops that read a weight matrix: each finds its weights and chooses a way to multiply. */
#include "backend/cuda/formats.cuh"
#include "backend/cuda/products.cuh"

namespace {

struct gather_job {
    matrix table;
    const hr_token *ids;
    float scale;
    hr_buffer out;
};

__global__ void __launch_bounds__(BLOCK) gather(const gather_job __grid_constant__ job) {
    enter();
    const matrix &m = job.table;
    uint32_t row = (uint32_t)job.ids[blockIdx.x];
    float *out = row_of(job.out, blockIdx.x);
    with_format(m, [&](auto format) {
        using Format = decltype(format);
        if constexpr (Format::IS_FLOAT) {
            EACH_THREAD (at, div_up(m.cols, 8)) {
                float x[8];
                Format::load_eight(m, row, 8 * at, x);
                UNROLL
                for (uint32_t i = 0; i < 8; i++)
                    if (8 * at + i < m.cols) out[8 * at + i] = job.scale * x[i];
            }
        } else {
            EACH_THREAD (at, m.cols / PIECE) {
                piece p = Format::load_piece(m, row, at / 8, at % 8);
                UNROLL
                for (uint32_t i = 0; i < 8; i++) {
                    float scale = job.scale * p.scale[i / 4], min = job.scale * p.min[i / 4];
                    auto value = [&](int byte) {
                        return scale * (float)(int8_t)(p.code[i / 4][i % 4] >> 8 * byte) + min;
                    };
                    ((float4 *)out)[group_of<Format>(at, i / 4) * 4 + i % 4] = {value(0), value(1),
                                                                                value(2), value(3)};
                }
            }
        }
    });
}

/* Reading a matrix where it lies beats sending it over for a few rows. */
void project_in_ram(hr_pass *pass, const hr_input *input, const hr_projection *list, size_t count) {
    scratch_scope scope(pass);
    hr_projection plain[HR_MAX_PROJECTIONS] = {};
    for (size_t i = 0; i < count; i++) {
        plain[i] = list[i];
        if (list[i].add) plain[i].out = hr_pass_buffer(pass, list[i].out.rows, list[i].out.width);
    }
    hr_cuda_project_on_cpu(pass, input, plain, count);
    for (size_t i = 0; i < count; i++)
        if (list[i].add) hr_cuda_add(pass, list[i].out, plain[i].out, 1);
}

} // namespace

void gather_rows(const hr_pass *pass, const matrix &table, const hr_token *ids, float scale,
                 hr_buffer out) {
    launch(pass, gather, {out.rows}, {table, ids, scale, out});
}

void hr_cuda_embed(hr_pass *pass, const hr_weight *table, float scale, hr_buffer out) {
    if (table->home == HR_IN_RAM)
        hr_cuda_embed_on_cpu(pass, table, scale, out);
    else if (hr_pass_live(pass))
        gather_rows(pass, hr_cuda_matrix_of(pass, table), hr_cuda_of(pass)->batch.tokens, scale,
                    out);
}

void multiply(hr_pass *pass, const product_input &input, const product *list, size_t count) {
    if (input.rows.rows <= HR_FEW_ROWS) {
        if (hr_pass_live(pass) && input.rows.rows) multiply_vectors(pass, input, list, count);
        return;
    }
    scratch_scope scope(pass);
    operand halves = take_operand(pass, input.rows.rows, input.rows.width);
    if (!hr_pass_live(pass)) return;
    fill_operand(pass, input, halves);
    multiply_tensors(pass, halves, list, count);
}

void hr_cuda_project(hr_pass *pass, const hr_input *input, const hr_projection *list,
                     size_t count) {
    scratch_scope scope(pass);
    product on_card[HR_MAX_PROJECTIONS];
    hr_projection in_ram[HR_MAX_PROJECTIONS];
    size_t card_count = 0, ram_count = 0;
    for (const hr_projection *p = list; p < list + count && input->rows.rows; p++) {
        if (p->weight->home == HR_IN_RAM && input->rows.rows <= HR_FEW_ROWS)
            in_ram[ram_count++] = *p;
        else
            on_card[card_count++] = {hr_cuda_matrix_of(pass, p->weight), p->out, p->scale, p->add};
    }
    if (card_count) multiply(pass, input_of(*input), on_card, card_count);
    if (ram_count) project_in_ram(pass, input, in_ram, ram_count);
}

void hr_cuda_experts(hr_pass *pass, const hr_experts *op) {
    scratch_scope scope(pass);
    const hr_cuda *cuda = hr_cuda_of(pass);
    const hr_vram_shape *shape = hr_vram_shape_of(cuda->store->vram, op->layer);
    expert_matrices matrices = {};
    if (!op->out.rows) return;
    for (size_t part = 0; part < HR_EXPERT_PARTS; part++) {
        const size_t *at = shape->at[part];
        const uint8_t *offsets[] = {(uint8_t *)at[0], (uint8_t *)at[1], (uint8_t *)at[2]};
        matrices.routed[part] = hr_cuda_describe(cuda, &shape->layout[part], offsets);
        if (op->shared) matrices.shared[part] = hr_cuda_matrix_of(pass, op->shared[part]);
    }
    if (!pass->workspace) { /* a workspace serves fewer rows too, which go the other way */
        scratch_scope other_way(pass);
        hr_experts few = *op;
        few.out.rows = HR_MIN(few.out.rows, (uint32_t)HR_FEW_ROWS);
        run_few_experts(pass, &few, matrices);
    }
    (op->out.rows <= HR_FEW_ROWS ? run_few_experts : run_many_experts)(pass, op, matrices);
}
