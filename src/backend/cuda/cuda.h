/* What the CUDA back end's files share. Kernels, and the ops that launch them, are in .cu files;
 * all that only the host does is C. docs/gpu.md has the design. */
#ifndef HR_CUDA_CUDA_H
#define HR_CUDA_CUDA_H

#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

#include "backend/backend.h"
#include "backend/cuda/queue.h"

enum {
    /* So many rows are multiplied as vectors and replay as graphs; more go to the tensor cores. */
    HR_FEW_ROWS = HR_DECODE_ROWS,
    HR_CUDA_STAGE_BYTES = 8 << 20,
};

/* A matrix as kernels take it. An expert's planes are offsets into its slot. */
typedef struct hr_cuda_matrix {
    const uint8_t *plane[HR_PLANES];
    const uint8_t *table; /* the levels or the grid that its codes index */
    uint32_t rows, cols, row_bytes;
    uint8_t type, scale_type, block_shift;
} hr_cuda_matrix;

/* A batch in the card's memory. Kernels learn from here all that changes from token to token, so
 * that their arguments do not. */
typedef struct hr_cuda_run {
    uint8_t *recurrent;
    uint8_t *const *pages;
    uint32_t first_row, rows, position, tentative;
    uint32_t length; /* of the state */
} hr_cuda_run;

typedef struct hr_cuda_row {
    uint32_t run, position, ahead;
} hr_cuda_row;

typedef struct hr_cuda_batch {
    const uint32_t *serial; /* differs from pass to pass by more than there are layers */
    const hr_cuda_run *runs;
    const hr_cuda_row *rows;
    const uint32_t *wanted;
    const hr_token *tokens;
    const bool *favoured; /* [layers][experts]; NULL without a routing bias */
} hr_cuda_batch;

typedef struct hr_cuda_routing {
    hr_buffer logits;
    hr_routes routes;
    const bool *favoured; /* the layer's, or NULL */
    hr_route_bias bias;
    bool renormalise;
} hr_cuda_routing;

/* Memory that grows when a pass needs more. */
typedef struct hr_cuda_room {
    uint8_t *memory;
    size_t bytes;
} hr_cuda_room;

typedef struct hr_cuda {
    hr_backend backend;
    hr_card card;
    hr_store *store;
    hr_backend *cpu; /* multiplies what stays in RAM */
    const hr_geometry *geometry;
    char name[256], isa[16];
    uint32_t multiprocessors, most_shared_bytes, threads;
    bool reads_ram; /* kernels can read locked RAM at the host's addresses */
    bool graphs;

    hr_queue queue;
    cudaStream_t moves;
    cudaEvent_t moved;
    struct hr_courier *courier; /* NULL in a dense model */

    /* Locked RAM. */
    uint8_t *stage, *results;
    size_t staged, results_bytes;
    uint32_t *fault; /* 0, or 2 + the first layer that was not finite */

    hr_cuda_room batch_room, cpu_room;
    size_t cpu_bytes; /* the most that cpu_room was asked for */
    hr_cuda_batch batch;
    uint32_t serial;

    /* Ops so small that they wait for the next one's kernel to do them on its way. */
    hr_cuda_routing routing;
    hr_buffer unchecked;
    uint32_t unchecked_fault;

    uint8_t *tables;
    const uint8_t *table_of[HR_TYPE_COUNT];

    hr_kv_types kv;
    uint32_t draft;
    size_t hidden_offset, ngram_offset;
    uint32_t ring_pages[HR_MAX_LAYERS];
} hr_cuda;

static inline hr_cuda *hr_cuda_of(const hr_pass *pass) {
    return (hr_cuda *)pass->backend;
}

/* ---- The card (card.c) --------------------------------------------------------------------- */

/* Finds a card that can run this build, or says why there is none. Close it even if that fails. */
bool hr_cuda_open_card(hr_cuda *cuda, hr_error *err);
void hr_cuda_close_card(hr_cuda *cuda);

/* Zeroed, locked RAM that kernels can reach. Release it with cudaFreeHost. */
void *hr_cuda_locked(hr_cuda *cuda, size_t bytes, hr_error *err);

/* Later kernels wait for the card's moves so far. */
void hr_cuda_follow_moves(hr_cuda *cuda);

/* ---- Passes (pass.c) ----------------------------------------------------------------------- */

void hr_cuda_begin(hr_pass *pass);
void hr_cuda_finish(hr_pass *pass);

/* Returns once the card is idle, and whether the pass still lives. */
bool hr_cuda_wait(hr_pass *pass);

/* Locked RAM, of HR_CUDA_STAGE_BYTES at most, to fill and then send. */
void *hr_cuda_stage(hr_cuda *cuda, size_t bytes);
void hr_cuda_send(hr_cuda *cuda, void *to, const void *staged, size_t bytes);

void hr_cuda_upload(hr_backend *backend, void *to, const void *from, size_t bytes);
bool hr_cuda_download(hr_backend *backend, void *to, const void *from, size_t bytes, hr_error *err);
const float *hr_cuda_fetch(hr_pass *pass, hr_buffer rows);

/* ---- Weights, wherever they are (weights.c) ------------------------------------------------ */

bool hr_cuda_send_tables(hr_cuda *cuda, hr_error *err);

hr_cuda_matrix hr_cuda_describe(const hr_cuda *cuda, const hr_layout *layout,
                                const uint8_t *const planes[HR_PLANES]);

/* One that lives in RAM is copied into scratch. */
hr_cuda_matrix hr_cuda_matrix_of(hr_pass *pass, const hr_weight *weight);

/* NULL for NULL. */
static inline const float *hr_cuda_floats(const hr_weight *weight) {
    return weight ? (const float *)weight->lifted[HR_CODES] : NULL;
}

/* Runs CPU ops in a pass of their own: dry to measure, then in earnest if `pass` lives. */
typedef void hr_cpu_work_fn(hr_pass *pass, hr_pass *on_cpu, void *user);
void hr_cuda_on_cpu(hr_pass *pass, hr_cpu_work_fn *work, void *user);

/* These ops leave the arithmetic to the CPU. The first overwrites its outputs, and never adds. */
void hr_cuda_project_on_cpu(hr_pass *pass, const hr_input *input, const hr_projection *list,
                            size_t count);
void hr_cuda_likeliest_on_cpu(hr_pass *pass, const hr_shortlist *op);
void hr_cuda_embed_on_cpu(hr_pass *pass, const hr_weight *table, float scale, hr_buffer out);
void hr_cuda_request_ngrams(hr_pass *pass, const hr_ngram_shape *shape);
void hr_cuda_read_ngrams(hr_pass *pass, const hr_ngram_shape *shape, hr_buffer out);

/* ---- Ops, and the bytes that they keep for a sequence -------------------------------------- */

/* Fails unless the card has code for it. */
const void *hr_cuda_any_kernel(void);

void hr_cuda_embed(hr_pass *pass, const hr_weight *table, float scale, hr_buffer out);
void hr_cuda_project(hr_pass *pass, const hr_input *input, const hr_projection *list, size_t count);
void hr_cuda_norm(hr_pass *pass, const hr_norm *op);
void hr_cuda_add(hr_pass *pass, hr_buffer to, hr_buffer rows, float scale);
void hr_cuda_columns(hr_pass *pass, hr_buffer to, uint32_t to_column, hr_buffer from,
                     uint32_t from_column, uint32_t count);
void hr_cuda_cap(hr_pass *pass, hr_buffer rows, float limit);
void hr_cuda_keep_wanted(hr_pass *pass, hr_buffer rows);
void hr_cuda_check(hr_pass *pass, hr_buffer rows, int layer);
void hr_cuda_check_now(const hr_pass *pass); /* what is unchecked */
void hr_cuda_attend(hr_pass *pass, const hr_attention *op);
void hr_cuda_attend_sparse(hr_pass *pass, const hr_attention *op);
void hr_cuda_delta(hr_pass *pass, const hr_delta *op);
void hr_cuda_route(hr_pass *pass, uint32_t layer, hr_buffer logits, bool renormalise,
                   hr_routes routes);
void hr_cuda_experts(hr_pass *pass, const hr_experts *op);
void hr_cuda_mix_streams(hr_pass *pass, const hr_hyper *op);
void hr_cuda_spread(hr_pass *pass, hr_buffer rows, const hr_buffer *shares, hr_buffer streams);
void hr_cuda_add_ngrams(hr_pass *pass, const hr_ngram_features *op);
void hr_cuda_keep_hidden(hr_pass *pass, hr_buffer rows, bool wanted_only);
void hr_cuda_hidden_before(hr_pass *pass, hr_buffer rows, hr_buffer out);
void hr_cuda_likeliest(hr_pass *pass, const hr_shortlist *op);
const hr_logprob *hr_cuda_sift(hr_pass *pass, hr_buffer logits);

extern const struct hr_tower_ops hr_cuda_tower_ops;

size_t hr_cuda_page_bytes(const hr_cuda *cuda, const hr_attention_shape *shape);
size_t hr_cuda_index_bytes(const hr_cuda *cuda, const hr_index_shape *shape);
size_t hr_cuda_delta_bytes(const hr_cuda *cuda, const hr_delta_shape *shape);

#ifdef __cplusplus
}
#endif

#endif
