/* The CPU's kernels: a table of functions, filled with plain C and then overwritten by the best
 * instruction set. A kernel neither allocates nor starts threads, and knows no model.
 *
 * Products with integer weights give the same bits in every table. The others agree within
 * rounding. Within one table, no result depends on how rows or inputs are grouped into calls.
 */
#ifndef HR_CPU_KERNELS_H
#define HR_CPU_KERNELS_H

#include "quant/kv.h"
#include "quant/types.h"

/* ---- Inputs of products --------------------------------------------------------------------
 *
 * Float weights meet plain floats. Integer weights meet int8 values, quantised in blocks as long as
 * their own. Each block is a record: hr_record, then hr_group_sums if it holds HR_MAX_BLOCK values,
 * then the values. Types that pack 2 or 4 neighbours into a byte have the values interleaved to
 * match: see hr_stored_index. */

typedef struct hr_form {
    uint16_t block; /* 1 for floats */
    uint16_t interleave;
} hr_form;

typedef struct hr_record {
    float scale;
    int32_t sum;
} hr_record;

typedef struct hr_group_sums {
    int16_t of16[HR_MAX_BLOCK / 16], of32[HR_MAX_BLOCK / 32];
    int16_t padding[4];
} hr_group_sums;

/* A block whose largest magnitude is outside this range becomes zeros. Its scale keeps a NaN. */
#define HR_LEAST_MAGNITUDE 1e-30F
#define HR_MOST_MAGNITUDE 3e38F

static inline size_t hr_record_head(size_t block) {
    return sizeof(hr_record) + (block == HR_MAX_BLOCK ? sizeof(hr_group_sums) : 0);
}

static inline size_t hr_form_bytes(hr_form form, size_t values) {
    if (form.block == 1) return values * sizeof(float);
    return values / form.block * (hr_record_head(form.block) + form.block);
}

/* Where value e of a block is kept: each run of 4 * interleave values is transposed. */
static inline size_t hr_stored_index(hr_form form, size_t e) {
    size_t within = e % (4 * (size_t)form.interleave);
    return e - within + within % form.interleave * 4 + within / form.interleave;
}

hr_form hr_input_form(hr_type type);

/* ---- Products ------------------------------------------------------------------------------
 *
 * With integer weights, each block adds to its row's total, in order and exactly so:
 *     t = d * (float) sum of scale[g] * code[e] * value[e]
 *     t = fma(m, (float) sum of min[g] * value[e], t)          if the type has_min
 *     total = fma(t, record.scale, total)
 */

enum { HR_PRODUCT_INPUTS = 96 };

/* out[i * out_stride + r] = row first_row + r of the matrix, times input i. Reads up to
 * HR_PLANE_SLACK bytes past the matrix's planes. */
typedef struct hr_product {
    const hr_matrix *matrix;
    size_t first_row, rows;
    const uint8_t *const *inputs; /* in hr_input_form, 4-byte aligned */
    size_t input_count;           /* 1 to HR_PRODUCT_INPUTS */
    float *out;
    size_t out_stride;
} hr_product;

/* ---- Attention and the delta net -----------------------------------------------------------
 *
 * Their matrices lie in strips of HR_STRIP columns: [strip][row][HR_STRIP], padded with zeros. */

enum {
    HR_STRIP = 32,
    HR_MAX_STRIP_ROWS = 512,
    HR_PAGE = 256,       /* positions in a page */
    HR_PAGE_QUERIES = 48 /* most queries in a call */
};

static inline size_t hr_strip_index(size_t rows, size_t row, size_t column) {
    return (column / HR_STRIP * rows + row) * HR_STRIP + column % HR_STRIP;
}

/* A softmax over some positions, not yet divided by its sum. `values` has whole strips. */
typedef struct hr_partial {
    float max, sum;
    _Alignas(64) float values[];
} hr_partial;

static inline size_t hr_partial_bytes(size_t head_size) {
    return sizeof(hr_partial) + hr_round_up(head_size, HR_STRIP) * sizeof(float);
}

/* One head's page, as page.h lays it out. With coded keys the queries come rotated, and with coded
 * values so do the partials. */
typedef struct hr_page_job {
    const void *keys, *values;
    hr_kv_types types;
    size_t head_size, query_count;
    const float *const *queries; /* scaled already */
    const uint32_t *visible;     /* positions that each query sees: 1 or more, never falling */
    uint8_t *partials;           /* one for each query */
    const uint32_t *expired;     /* NULL, or how many of the first it skips: fewer, never falling */
} hr_page_job;

/* Each block's score is the sum, over the heads, of max(0, query . key). */
typedef struct hr_index_job {
    const void *keys;      /* [head_size, blocks], in strips */
    const void *next_keys; /* as many more, to prefetch: a page is too short a stream */
    bool halves;
    size_t head_size, heads, blocks;
    const float *queries; /* [heads][head_size] */
    float *scores;        /* room for whole strips */
} hr_index_job;

enum { HR_GATHER_QUERIES = 12 };

/* Queries that all see the same 1 to HR_PAGE positions, which may lie anywhere. */
typedef struct hr_gather_job {
    const uint8_t *const *rows; /* each is a key and then a value */
    bool halves;
    size_t count, width;  /* positions; the head's size in whole strips, padded with zeros */
    size_t query_count;   /* at most HR_GATHER_QUERIES */
    const float *queries; /* [query_count][width], scaled already */
    uint8_t *partials;    /* one for each query */
} hr_gather_job;

/* One head's steps. The state is [key_size, value_size] in strips. For each token in turn:
 *     S *= decay;  S += k (beta (v - S'k))';  v = S'q */
typedef struct hr_delta_job {
    float *state;
    size_t key_size, value_size, tokens;
    const float *q, *k; /* [tokens][key_size] */
    float *v;           /* [tokens][value_size in whole strips] */
    const float *decay, *beta;
    size_t tentative; /* the last tokens, which leave the state as it was */
} hr_delta_job;

/* ---- Products of floats, for towers ---------------------------------------------------------
 *
 * A tile of inputs is [step][input][HR_TILE_STEP] and a strip of weights [column][row]. Both have
 * zeros up to a whole step. Each result adds its columns in order, by fma, in every table. */

enum { HR_TILE_INPUTS = 12, HR_TILE_STEP = 16 };

static inline size_t hr_tile_index(size_t input, size_t column) {
    return (column / HR_TILE_STEP * HR_TILE_INPUTS + input) * HR_TILE_STEP + column % HR_TILE_STEP;
}

typedef struct hr_tile_job {
    const float *inputs, *strip;
    size_t depth;   /* columns, in whole steps */
    bool continues; /* the sums start from `out`, not from zero */
    float *out;     /* [HR_TILE_INPUTS][HR_STRIP] */
    size_t out_stride;
} hr_tile_job;

typedef struct hr_kernels hr_kernels;
struct hr_kernels {
    const char *name;
    void (*product[HR_TYPE_COUNT])(const hr_kernels *kernels, const hr_product *job);
    const struct type_code *type_code[HR_TYPE_COUNT]; /* the parts that those are made of */
    void (*quantise)(hr_form form, const float *x, size_t n, uint8_t *records);
    void (*attend_page)(const hr_page_job *job);
    void (*score_blocks)(const hr_index_job *job);
    void (*attend_rows)(const hr_gather_job *job);
    void (*delta_steps)(const hr_delta_job *job);
    /* Of F32, F16 or BF16. The matrix's last row stands in for those past it. */
    void (*to_strip)(const hr_matrix *matrix, size_t first_row, float *strip);
    void (*multiply_tile)(const hr_tile_job *job);

    /* Rows of n floats. An output may be one of the inputs. */
    float (*dot)(const float *x, const float *y, size_t n);
    void (*scale)(float *out, const float *x, float by, const float *weight /* or NULL */,
                  size_t n);
    void (*mix)(float *y, float a, const float *x, float b, size_t n); /* y = a y + b x */
    void (*silu_gate)(float *out, const float *gate, const float *x, size_t n);
    void (*gelu_gate)(float *out, const float *gate, const float *x, size_t n); /* tanh's form */
    void (*sigmoid_gate)(float *out, const float *gate, const float *x, size_t n);
    void (*soft_cap)(float *out, const float *x, float limit, size_t n); /* limit tanh(x / limit) */
    void (*clamp)(float *x, float low, float high, size_t n);            /* keeps a NaN */
    void (*to_halves)(uint16_t *out, const float *x, size_t n);
    bool (*finite)(const float *x, size_t n);
    /* out = silu(sum over taps j of x[j] * the weights at j * stride) */
    void (*convolve)(float *out, const float *const *x, const float *weights, size_t stride,
                     size_t taps, size_t n);
};

static inline void hr_run_product(const hr_kernels *kernels, const hr_product *job) {
    kernels->product[job->matrix->layout.type](kernels, job);
}

struct hr_error;

/* Fills the table for the best instruction set that this processor has, up to the one named. */
bool hr_kernels_init(hr_kernels *kernels, const char *most, struct hr_error *err);

/* The names of this build's instruction sets, oldest first; NULL past the last. */
const char *hr_isa_name(size_t index);

void hr_scalar_kernels(hr_kernels *kernels);
void hr_avx2_kernels(hr_kernels *kernels);
void hr_avx512_kernels(hr_kernels *kernels);
void hr_amx_kernels(hr_kernels *kernels);
void hr_neon_kernels(hr_kernels *kernels);

#endif
