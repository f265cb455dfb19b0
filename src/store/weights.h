/* The weights that stay in memory. A model declares them first, which costs nothing and tells the
 * plan their size; they are read later, all at once. */
#ifndef HR_STORE_WEIGHTS_H
#define HR_STORE_WEIGHTS_H

#include "format/catalogue.h"
#include "io/reader.h"

/* Kernels may read, and ignore, this many bytes past the end of any plane that the store holds. */
enum { HR_PLANE_SLACK = 64 };

typedef enum hr_weight_use {
    HR_AS_STORED,     /* a matrix, in the file's own type */
    HR_AS_FLOATS,     /* a small tensor, decoded to f32 with its fix applied */
    HR_AS_TRANSPOSED, /* the same, with rows and columns exchanged */
} hr_weight_use;

typedef enum hr_home { HR_IN_RAM, HR_IN_BOTH, HR_IN_VRAM } hr_home;

typedef struct hr_weight {
    hr_matrix matrix;                 /* the planes are NULL until loaded */
    const uint8_t *lifted[HR_PLANES]; /* the same in a card's memory, each aligned */
    hr_home home;                     /* only what is HR_AS_STORED can do without RAM */
    hr_matrix sketch;                 /* see hr_weights_sketch; without rows if there is none */
    hr_tensor tensor;
    hr_weight_use use;
    char name[48]; /* as its family declared it, for taps */
    int layer;
    struct hr_weight *next;
} hr_weight;

typedef struct hr_weights {
    hr_weight *first, *last;
    uint8_t *arena;
    size_t bytes;    /* of the arena */
    uint8_t *lifted; /* where a card has its part */
    char isa[16];    /* the newest that sketching may use, as --isa names it */
} hr_weights;

/* Counts the bytes of a load for the caller's progress bar. */
typedef struct hr_meter {
    hr_progress_fn *report;
    void *user;
    uint64_t done, total;
} hr_meter;

/* Fails if the caller cancels. */
bool hr_meter_add(hr_meter *meter, uint64_t bytes, hr_error *err);

static inline const float *hr_floats(const hr_weight *weight) {
    return (const float *)weight->matrix.plane[HR_CODES];
}

static inline const hr_matrix *hr_roughly(const hr_weight *weight) {
    return weight->sketch.layout.rows ? &weight->sketch : &weight->matrix;
}

hr_weight *hr_weights_add(hr_weights *weights, const hr_tensor *tensor, hr_weight_use use,
                          hr_error *err);

/* While none is loaded. */
void hr_weights_set_home(hr_weights *weights, hr_weight *weight, hr_home home);

/* Likewise. Asks for a copy of a float matrix in 8 bits, which is quicker to read and good enough
 * for a guess. Other matrices get none. */
void hr_weights_sketch(hr_weights *weights, hr_weight *weight);

/* What the meter will count. */
uint64_t hr_weights_file_bytes(const hr_weights *weights);

/* After a failure nothing is loaded, and it may be tried again. */
bool hr_weights_load(hr_weights *weights, hr_reader *reader, hr_meter *meter, hr_error *err);
void hr_weights_unload(hr_weights *weights);
void hr_weights_free(hr_weights *weights);

#endif
