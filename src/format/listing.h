/* Any model's tensors as a GGUF file lists them: under llama.cpp's names, and in its orders. */
#ifndef HR_FORMAT_LISTING_H
#define HR_FORMAT_LISTING_H

#include "format/gguf_writer.h"
#include "format/ngram.h"

/* What a tensor is to those who shrink a model. */
typedef enum hr_kind {
    HR_KIND_PRECISE, /* norms, biases, convolutions and gates: small, and never quantised */
    HR_KIND_ROUTER,  /* as precise, with one row for each expert */
    HR_KIND_MATRIX,
    HR_KIND_EXPERTS,   /* one matrix for each expert */
    HR_KIND_EMBEDDING, /* read a row at a time */
    HR_KIND_HEAD,      /* the output matrix, or an embedding that serves as one */
} hr_kind;

/* How a folder's rows or columns differ in order from a GGUF's. From `first` on, each stretch of
 * outer * inner runs is a folder's [outer][inner] array of runs, and a GGUF's [inner][outer]. */
typedef struct hr_order {
    uint32_t first, outer, inner, run; /* all 0 where the orders are the same */
} hr_order;

/* Where the folder has what a GGUF has at `index`. */
static inline uint32_t hr_order_source(hr_order order, uint32_t index) {
    if (!order.run || index < order.first) return index;
    uint32_t at = (index - order.first) % (order.outer * order.inner * order.run);
    uint32_t run = at / order.run;
    return index - at + (run % order.outer * order.inner + run / order.outer) * order.run +
           at % order.run;
}

/* A tensor is `items` matrices of rows x cols. */
typedef struct hr_listed {
    char name[HR_MAX_NAME + 1]; /* "blk.3.ffn_down_exps.weight" */
    char stem[HR_MAX_NAME + 1]; /* "ffn_down_exps" */
    int layer;                  /* or HR_NO_LAYER; those of a draft head follow the trunk's */
    hr_kind kind;
    uint32_t items, rows, cols; /* items is the number of experts, or 1 */
    hr_shape shape;             /* as the GGUF's header gives it */
    hr_tensor first;            /* the first item, as it is stored */
    hr_order row_order, col_order;
    const char *catalogue_name; /* by which a folder's other items are found */
    bool computed;              /* no file holds it: its values are the listing's rope_divisors */
    const hr_sharded_table *table; /* if not NULL, the rows lie in its shards */
} hr_listed;

typedef struct hr_listing {
    const hr_catalogue *catalogue;
    hr_listed *tensors;
    size_t count, capacity;
    uint32_t layers; /* with a draft head's */
    float rope_divisors[HR_MAX_HEAD_SIZE / 2];
} hr_listing;

/* Lists the tensors, and gives `keys` all metadata but a folder's tokenizer. Refuses a folder that
 * cannot be converted. The catalogue must outlive the listing; free that even after a failure. */
bool hr_listing_make(hr_listing *listing, const hr_source *source, const hr_catalogue *catalogue,
                     hr_gguf_writer *keys, hr_error *err);
void hr_listing_free(hr_listing *listing);

/* Fills in all that follows from a GGUF's name and shape. */
void hr_describe_tensor(const hr_geometry *g, const char *name, hr_shape shape, hr_listed *t);

/* Finds one item in the model's files. */
bool hr_listing_item(const hr_listing *listing, const hr_listed *tensor, uint32_t item,
                     hr_tensor *out, hr_error *err);

static inline bool hr_is_quantizable(const hr_listed *tensor) {
    return tensor->kind >= HR_KIND_MATRIX;
}

#endif
