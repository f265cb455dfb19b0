/* The two ways to multiply, for the ops that need them. */
#ifndef HR_CUDA_PRODUCTS_CUH
#define HR_CUDA_PRODUCTS_CUH

#include "backend/cuda/courier.h"
#include "backend/cuda/kernel.cuh"

/* hr_projection, on the card. */
struct product {
    hr_cuda_matrix matrix;
    hr_buffer out;
    float scale;
    bool add;
};

/* Either way, as suits the number of rows. In a dry run it only takes its scratch. */
void multiply(hr_pass *pass, const product_input &input, const product *list, size_t count);

/* Writes the rows that `ids` names as floats; the list is on the card. */
void gather_rows(const hr_pass *pass, const hr_cuda_matrix &table, const hr_token *ids, float scale,
                 hr_buffer out);

/* ---- A few rows (vectors.cu) --------------------------------------------------------------- */

void multiply_vectors(const hr_pass *pass, const product_input &input, const product *list,
                      size_t count);

/* ---- Many (tensors.cu) --------------------------------------------------------------------- */

/* Rows of halves, padded with zeros. Each is scaled to stay in their range. */
struct operand {
    __half *values;
    float *scales; /* that undo it */
    uint32_t rows, stride;
};

/* Some experts' pairs. The default stands for all rows, in order, and a matrix as it is. */
struct tile_list {
    const hr_tile *tiles = nullptr;
    const uint32_t *pairs = nullptr; /* sorted by expert */
    const uint8_t *pool = nullptr;
    uint32_t count = 0;
    uint32_t routes = 1; /* the pairs that share a row of the operand */
};

operand take_operand(hr_pass *pass, uint32_t rows, uint32_t width);
void fill_operand(const hr_pass *pass, const product_input &input, const operand &to,
                  const tile_list &list = {});
void multiply_tensors(const hr_pass *pass, const operand &input, const product *works, size_t count,
                      const tile_list &list = {});

/* ---- Experts (few_experts.cu, many_experts.cu) --------------------------------------------- */

struct expert_matrices {
    hr_cuda_matrix routed[HR_EXPERT_PARTS], shared[HR_EXPERT_PARTS];
};

void run_few_experts(hr_pass *pass, const hr_experts *op, const expert_matrices &matrices);
void run_many_experts(hr_pass *pass, const hr_experts *op, const expert_matrices &matrices);

/* mail.cu. The first routes, and gives each pair a spot, or 0 for the CPU's; `spots` has room for
 * one more. The second adds what the CPU has computed. */
void ask_for_experts(const hr_pass *pass, const hr_experts *op, hr_spot *spots);
void add_answer(const hr_pass *pass, const hr_experts *op, hr_spot *spots);

/* How a row's results are weighted. Member `routes` is the shared expert. */
struct mixture {
    hr_routes routes;
    const float *gains, *shared_gate;
    hr_buffer out;
    float scale;
    bool overwrite;

    __host__ __device__ uint32_t members() const {
        return routes.ids.width + (shared_gate != nullptr);
    }
    __device__ uint32_t id(size_t pair) const {
        return ((const uint32_t *)routes.ids.address)[pair];
    }
    __device__ float weight(size_t row, uint32_t member) const {
        if (member == routes.ids.width) return scale * sigmoid(shared_gate[row]);
        size_t pair = row * routes.ids.width + member;
        return scale * row_of(routes.weights, 0)[pair] * (gains ? gains[id(pair)] : 1);
    }
};

inline mixture mixture_of(const hr_experts *op) {
    return {op->routes,
            hr_cuda_floats(op->gains),
            op->shared ? (const float *)op->shared_gate.address : nullptr,
            op->out,
            op->scale,
            op->overwrite};
}

#endif
