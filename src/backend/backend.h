/* The op interface: all that a model knows of the device it runs on.
 *
 * A pass takes a batch of rows, from any number of sequences, through coarse ops on opaque buffers.
 * Ops return nothing. As on a GPU stream, the first failure is kept in the pass and later ops do
 * no work, so a forward pass needs no error handling. A pass without a workspace is a dry run: it
 * only measures the workspace that a real one needs.
 *
 * No op lets one row's result depend on the other rows of its batch, or on the number of threads.
 */
#ifndef HR_BACKEND_BACKEND_H
#define HR_BACKEND_BACKEND_H

#include "backend/state.h"
#include "backend/tap.h"
#include "quant/kv.h"
#include "store/store.h"

typedef struct hr_backend hr_backend;

/* Rows of floats in the device's memory. Only a back end looks inside. */
typedef struct hr_buffer {
    uint8_t *address;
    uint32_t rows, width;
} hr_buffer;

static inline size_t hr_buffer_bytes(hr_buffer buffer) {
    return (size_t)buffer.rows * buffer.width * sizeof(float);
}

/* Consecutive rows of a batch that continue one sequence. A sequence has one run in a batch. */
typedef struct hr_run {
    hr_state *state;
    uint32_t first_row, rows;
    uint32_t position;        /* of the first row */
    const hr_token *sequence; /* its tokens by position, up to the last row */
    uint32_t tentative;       /* its last rows, a draft: the next run may start at any of them */
    /* NULL, or for each row how many later ones of the run it sees too, in sliding layers. */
    const uint32_t *ahead;
} hr_run;

/* Rows of a batch that carry embeddings of their own. Their tokens still index other tables. */
typedef struct hr_insert {
    uint32_t first_row;
    hr_buffer rows;
} hr_insert;

typedef struct hr_batch {
    const hr_token *tokens;
    const hr_run *runs;
    const uint32_t *wanted; /* the rows that need logits, ascending */
    const hr_insert *inserts;
    uint32_t rows, run_count, wanted_count, insert_count;
    bool two_way; /* its runs may look ahead */
} hr_batch;

/* The head runs on this many rows at a time, since each row of logits can take a megabyte. */
enum { HR_HEAD_ROWS = 16 };

typedef enum hr_phase {
    HR_PHASE_EMBED,
    HR_PHASE_PROJECT,
    HR_PHASE_ATTENTION,
    HR_PHASE_DELTA,
    HR_PHASE_ROUTE,
    HR_PHASE_EXPERTS,
    HR_PHASE_HEAD,
    HR_PHASE_DRAFT,
    HR_PHASE_DISK,
    HR_PHASE_STREAMS,
    HR_PHASE_TOWERS,
    HR_PHASE_CARD,
    HR_PHASE_OTHER,
    HR_PHASE_COUNT
} hr_phase;

/* Charges each moment to the phase that was last entered. */
typedef struct hr_stopwatch {
    double seconds[HR_PHASE_COUNT], since;
    hr_phase phase;
    bool holding;
    hr_phase held;
} hr_stopwatch;

typedef struct hr_pass {
    hr_backend *backend;
    hr_batch batch;
    uint8_t *workspace;
    size_t used, peak; /* a stack: restoring `used` frees what was taken since */
    hr_buffer aside;   /* what a family's input stage leaves for its layers, row for row */
    bool only_appends; /* attention stores keys and values, and nobody reads its result */
    hr_stopwatch *stopwatch;
    hr_error error;
    /* Called after each layer, if set. Returning false cancels the pass. */
    bool (*layer_done)(void *user, uint32_t layer);
    void *user;
} hr_pass;

/* What a product reads: `rows` as they are, or their RMS norm, or activation(gate) * rows. */
typedef struct hr_input {
    hr_buffer rows;
    const hr_weight *norm;
    float epsilon;
    const hr_buffer *gate;
    hr_activation activation;
} hr_input;

/* out = scale * (weight * input), or with `add`, out += that. */
typedef struct hr_projection {
    const hr_weight *weight;
    hr_buffer out;
    float scale;
    bool add;
} hr_projection;

enum { HR_MAX_PROJECTIONS = 4 };

/* out = the RMS norm of rows, or with `add`, out += that. Then out *= scale, and the gain. */
typedef struct hr_norm {
    hr_buffer rows;
    const hr_weight *weight;
    float epsilon;
    bool add;
    float scale;
    const hr_weight *gain; /* one value, or NULL */
    hr_buffer out;         /* may be `rows`, without `add` */
} hr_norm;

/* Norms and turns its queries, appends its key, and chooses the blocks that each row attends to. */
typedef struct hr_indexer {
    const hr_index_shape *shape;
    const hr_weight *q_norm, *k_norm;
    hr_buffer q, k; /* overwritten */
} hr_indexer;

/* Norms and turns queries and keys, appends keys and values to each run's state, and attends. */
typedef struct hr_attention {
    const hr_attention_shape *shape;
    const hr_weight *q_norm, *k_norm; /* both or neither */
    float epsilon;
    bool gated;       /* each head of q is followed by a gate of the same size for its output */
    bool norm_values; /* by their RMS, without a weight */
    /* The rows are the batch's wanted ones, and attend to what `layer` has appended before. They
     * have no k, v or k_norm. */
    bool borrows;
    bool drafts; /* it borrows, and each row stands at its state's length and sees what is before */
    bool only_appends; /* q holds nothing, and `out` is not written */
    uint32_t layer;
    hr_buffer q, k, v; /* overwritten; v may be k, if it is normed */
    hr_buffer out;
    const hr_indexer *indexer; /* NULL if a row attends to all that it sees */
} hr_attention;

/* The gated delta net, from its convolution to its gated norm. */
typedef struct hr_delta {
    const hr_delta_shape *shape;
    const hr_weight *conv; /* [taps, channels] */
    const hr_weight *decay, *decay_bias, *norm;
    float epsilon;
    uint32_t layer;
    hr_buffer qkv, z, alpha, beta, out;
} hr_delta;

/* For each row, its chosen experts (as uint32_t, likeliest first) and their weights. */
typedef struct hr_routes {
    hr_buffer ids, weights;
} hr_routes;

/* out += scale * (the routed experts, weighted, in the order of their routes, then the shared one
 * weighted by the sigmoid of its gate). The op requests, awaits and releases the experts, and
 * looks ahead by putting the next layer's router, as the store names it, to its input. */
typedef struct hr_experts {
    uint32_t layer, count;
    hr_input input;
    hr_activation activation;
    hr_routes routes;
    const hr_weight *gains;         /* NULL, or a factor for each expert's weight */
    const hr_weight *const *shared; /* by hr_expert_part, or NULL */
    hr_buffer shared_gate;
    float scale;
    hr_buffer out;
    bool overwrite; /* out starts as zeros */
} hr_experts;

/* A hyper-connection. With n each stream's RMS norm, and s their number:
 *     out = the mean over the streams of n * sigmoid(up * silu(down * n / s))
 *     shares = inject * n / s */
typedef struct hr_hyper {
    const hr_weight *norm, *down, *up, *inject; /* without the last, there are no shares */
    float epsilon;
    hr_buffer streams, out, shares;
} hr_hyper;

/* Each stream gains the value, gated by the stream's likeness to its own part of the key, and then
 * the SiLU of a dilated convolution over the norms of those gated values. */
typedef struct hr_ngram_features {
    const hr_ngram_shape *shape;
    const hr_weight *key_norm, *query_norm, *conv_norm;
    const hr_weight *conv; /* [taps, channels] */
    float epsilon;
    hr_buffer key, value; /* the key is overwritten */
    hr_buffer streams;
} hr_ngram_features;

/* A guess needs only the likely part of the vocabulary. BPE numbers tokens as it finds them, the
 * common ones first. */
enum { HR_COMMON_TOKENS = 32768, HR_MOST_OTHER_TOKENS = 512 };

typedef struct hr_guessed {
    hr_token token;
    float probability; /* within the shortlist */
} hr_guessed;

/* For each row, the likeliest of the common tokens and some others. The lists are the host's. */
typedef struct hr_shortlist {
    hr_input input;
    const hr_weight *head;
    const hr_token *others;
    uint32_t other_count;
    hr_guessed *guesses;
} hr_shortlist;

/* Tokens are dealt into groups in turn, since likely ones are often neighbours. */
enum { HR_SIFT_GROUP = 1024, HR_SIFT_DEPTH = 8, HR_LEAST_SIFT_GROUPS = 128 };

static inline uint32_t hr_sift_groups(size_t vocabulary) {
    return (uint32_t)HR_MAX(hr_div_up(vocabulary, HR_SIFT_GROUP), (size_t)HR_LEAST_SIFT_GROUPS);
}

struct hr_backend {
    const char *device, *isa;
    hr_card *card; /* NULL if it computes in RAM */
    hr_state_layout state;
    const hr_tap *tap; /* or NULL; it changes the workspace that a pass needs */
    const struct hr_tower_ops *towers;
    void (*destroy)(hr_backend *backend);

    /* Zeroed device memory, inside the device's budget. Not during a pass. */
    void *(*acquire)(hr_backend *backend, size_t bytes, hr_error *err);
    void (*release)(hr_backend *backend, void *memory, size_t bytes);
    void (*copy)(hr_backend *backend, void *to, const void *from, size_t bytes); /* NULL: zeros */

    /* Copies from the host's memory to the device's, and back. */
    void (*upload)(hr_backend *backend, void *to, const void *from, size_t bytes);
    bool (*download)(hr_backend *backend, void *to, const void *from, size_t bytes, hr_error *err);

    /* Bytes a second of a matrix of that type that the CPU multiplies by a row, in 2 MiB or more.
     */
    double (*bandwidth)(hr_backend *backend, hr_type type, void *memory, size_t bytes);

    /* Around the ops of each batch. Only after the second is it certain that they did not fail. */
    void (*begin)(hr_pass *pass);
    void (*finish)(hr_pass *pass);

    /* out = scale * the table's rows for the batch's tokens. */
    void (*embed)(hr_pass *pass, const hr_weight *table, float scale, hr_buffer out);
    void (*project)(hr_pass *pass, const hr_input *input, const hr_projection *list, size_t count);
    void (*norm)(hr_pass *pass, const hr_norm *op);
    void (*attend)(hr_pass *pass, const hr_attention *op);
    void (*attend_sparse)(hr_pass *pass, const hr_attention *op); /* for one with an indexer */
    void (*delta)(hr_pass *pass, const hr_delta *op);

    /* A softmax over the logits, of which the routes keep the largest; ties go to the lower id.
     * The store's bias, if it has one, sways which are kept but not their weights. The routes
     * may be unwritten until `experts`, which must be the next op. */
    void (*route)(hr_pass *pass, uint32_t layer, hr_buffer logits, bool renormalise,
                  hr_routes routes);
    void (*experts)(hr_pass *pass, const hr_experts *op);

    /* Copies `count` columns of each row, to cut buffers apart or to join them. */
    void (*columns)(hr_pass *pass, hr_buffer to, uint32_t to_column, hr_buffer from,
                    uint32_t from_column, uint32_t count);

    /* Each value becomes limit * tanh(value / limit). */
    void (*cap)(hr_pass *pass, hr_buffer rows, float limit);

    void (*mix_streams)(hr_pass *pass, const hr_hyper *op);
    /* Each stream gains 2 * sigmoid(its share) * rows. Without shares, it becomes the rows. */
    void (*spread)(hr_pass *pass, hr_buffer rows, const hr_buffer *shares, hr_buffer streams);

    /* The rows of the store's n-gram table for the batch's tokens. A request only starts to read.
     */
    void (*request_ngrams)(hr_pass *pass, const hr_ngram_shape *shape);
    void (*read_ngrams)(hr_pass *pass, const hr_ngram_shape *shape, hr_buffer out);
    void (*add_ngrams)(hr_pass *pass, const hr_ngram_features *op);

    /* For a drafter. The first keeps the rows of the batch, or its wanted ones, by their position.
     * The second gives each row the one before it: that kept for a run's first, zeros at the start.
     */
    void (*keep_hidden)(hr_pass *pass, hr_buffer rows, bool wanted_only);
    void (*hidden_before)(hr_pass *pass, hr_buffer rows, hr_buffer out);
    void (*likeliest)(hr_pass *pass, const hr_shortlist *op); /* waits for the device */

    /* Moves the batch's wanted rows to the front. */
    void (*keep_wanted)(hr_pass *pass, hr_buffer rows);

    /* Fails the pass if a value is NaN or infinite, naming the layer; HR_NO_LAYER is the head. */
    void (*check)(hr_pass *pass, hr_buffer rows, int layer);

    /* Waits for the device; at most HR_HEAD_ROWS of logits. The result is readable by the host
     * until the next op. */
    const float *(*fetch)(hr_pass *pass, hr_buffer rows);

    /* Likewise, but only the HR_SIFT_DEPTH largest logits of each row's groups, the largest first.
     * A group that runs out ends in -infinity. NULL for a back end whose `fetch` costs nothing. */
    const hr_logprob *(*sift)(hr_pass *pass, hr_buffer logits);
};

/* What becomes of an expert that is in RAM when a card needs it for a few rows. */
typedef enum hr_misses { HR_MISSES_AUTO, HR_MISSES_CPU, HR_MISSES_COPY } hr_misses;

typedef struct hr_backend_options {
    const char *isa; /* NULL or "auto" for the best */
    uint32_t threads;
    hr_kv_types kv;
    uint32_t draft;        /* most tentative rows in a run */
    uint32_t hidden_width; /* of the rows to keep for a drafter; 0 for none */
    bool draft_layer;      /* one more attention layer follows the trunk's */
    hr_misses misses;
    bool graphs;
} hr_backend_options;

hr_backend *hr_cpu_backend(const hr_geometry *geometry, hr_store *store,
                           const hr_backend_options *options, hr_error *err);

/* The store has all its layers by now, and must be closed first. Its `card` and `vram` are for the
 * caller to set. Fails with HR_ERROR_DEVICE if no card can be used. */
hr_backend *hr_cuda_backend(const hr_geometry *geometry, hr_store *store,
                            const hr_backend_options *options, hr_error *err);

/* False in a dry run and after a failure. An op takes its scratch first, then asks. */
static inline bool hr_pass_live(const hr_pass *pass) {
    return pass->workspace && pass->error.status == HR_OK;
}

/* Scratch from the workspace, at a multiple of `alignment`. */
void *hr_pass_take(hr_pass *pass, size_t bytes, size_t alignment);
hr_buffer hr_pass_buffer(hr_pass *pass, uint32_t rows, uint32_t width);
hr_buffer hr_buffer_rows(hr_buffer buffer, uint32_t first, uint32_t count);

/* Fails it as `check` does. */
void hr_pass_not_finite(hr_pass *pass, int layer, bool half_keys);

bool hr_batch_holds_prompt(const hr_batch *batch);

/* Returns the phase that it leaves. */
hr_phase hr_pass_enter(hr_pass *pass, hr_phase phase);

/* Until it is released, the phase is charged with all but the wait for the disk. */
void hr_pass_hold_phase(hr_pass *pass, hr_phase phase);
void hr_pass_release_phase(hr_pass *pass);

#endif
