/* One catalogue of tensors for every kind of file. Names, fused tensors and offset norms end here.
 *
 * Tensors go by GGUF's names, less "blk.N." and ".weight": "attn_q", "ssm_dt.bias". The norm in
 * front of the feed-forward block is "ffn_norm" in every family. A look-up states the shape that
 * the geometry implies, and fails, in the file's own names, if the tensor is absent or differs.
 */
#ifndef HR_FORMAT_CATALOGUE_H
#define HR_FORMAT_CATALOGUE_H

#include <math.h>

#include "format/geometry.h"
#include "quant/types.h"

enum { HR_NO_LAYER = -1 };

typedef struct hr_catalogue hr_catalogue;

/* What turns a vector's stored values into those that the forward pass expects. */
typedef enum hr_fix { HR_FIX_NONE, HR_FIX_ADD_ONE, HR_FIX_NEGATED_EXP, HR_FIX_SOFTPLUS } hr_fix;

static inline float hr_fixed(float value, hr_fix fix) {
    switch (fix) {
    case HR_FIX_ADD_ONE: return 1 + value;
    case HR_FIX_NEGATED_EXP: return -expf(value);
    case HR_FIX_SOFTPLUS: return fmaxf(value, 0) + log1pf(expf(-fabsf(value)));
    default: return value;
    }
}

typedef struct hr_place {
    uint32_t file; /* as hr_source_file counts them */
    uint64_t offset;
} hr_place;

/* Plane p is the hr_plane_bytes(&layout, p) bytes at place[p], all inside their file. */
typedef struct hr_tensor {
    hr_layout layout;
    hr_place place[HR_PLANES];
    hr_fix fix;
} hr_tensor;

/* Fails for an unknown architecture or an unsound geometry. The source must outlive the result. */
hr_catalogue *hr_catalogue_open(const hr_source *source, hr_error *err);
/* The same for a file that need hold nothing but a drafter. */
hr_catalogue *hr_catalogue_open_drafter(const hr_source *source, hr_error *err);
void hr_catalogue_close(hr_catalogue *catalogue);
const char *hr_catalogue_path(const hr_catalogue *catalogue);
const hr_geometry *hr_catalogue_geometry(const hr_catalogue *catalogue);

bool hr_catalogue_has(const hr_catalogue *catalogue, int layer, const char *name);

/* An MTP head is the layer past the trunk's last, with its own stages under "nextn." */
bool hr_catalogue_has_mtp(const hr_catalogue *catalogue);

/* Dimensions of 1 do not count, so a vector is a matrix of one row, and a convolution is
 * [channels, taps] in every format. */
bool hr_catalogue_tensor(const hr_catalogue *catalogue, int layer, const char *name, uint32_t rows,
                         uint32_t cols, hr_tensor *out, hr_error *err);

/* One expert's "ffn_gate_exps", "ffn_up_exps" or "ffn_down_exps", whether the file stacks the
 * experts, fuses gate with up, or lists each alone. All of a layer's have the same layout. */
bool hr_catalogue_expert(const hr_catalogue *catalogue, int layer, const char *name,
                         uint32_t expert, uint32_t rows, uint32_t cols, hr_tensor *out,
                         hr_error *err);

/* From now on, what those two find passes through `amend`, which may put another in its place. */
typedef bool hr_amend_fn(void *user, int layer, const char *name, hr_tensor *tensor, hr_error *err);
void hr_catalogue_set_amender(hr_catalogue *catalogue, hr_amend_fn *amend, void *user);

typedef enum hr_expert_part { HR_GATE, HR_UP, HR_DOWN, HR_EXPERT_PARTS } hr_expert_part;

/* All three of one expert, in the shapes that the geometry gives. */
bool hr_catalogue_expert_parts(const hr_catalogue *catalogue, int layer, uint32_t expert,
                               hr_tensor parts[HR_EXPERT_PARTS], hr_error *err);

/* Private to this room: the tensor that holds a name and the row that found it, or NULL. */
struct hr_naming;
const struct hr_raw_tensor *hr_catalogue_stored(const hr_catalogue *catalogue, int layer,
                                                const char *name, const struct hr_naming **row);

#endif
