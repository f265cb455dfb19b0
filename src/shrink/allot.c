#include "shrink/allot.h"

#include <stdlib.h>
#include <string.h>

#include "shrink/rewriter.h"

enum { PICKS = 4, PICK_ROWS = 8 }; /* of a tensor's sample */

/* At each size, the type with the least error. The last three serve rows too odd for the others. */
static const hr_type offered[] = {HR_Q2_0, HR_Q2_K, HR_Q3_K,   HR_IQ4_XS, HR_Q4_K, HR_Q5_K,
                                  HR_Q6_K, HR_Q8_0, HR_IQ4_NL, HR_Q5_0,   HR_Q5_1};

uint64_t hr_tensor_bytes(const hr_listed *tensor, hr_type type, uint32_t keep) {
    uint64_t items = keep && tensor->kind == HR_KIND_EXPERTS ? keep : tensor->items;
    hr_layout layout = {type, HR_F32, tensor->rows, tensor->cols};
    return hr_round_up(items * hr_layout_bytes(&layout), HR_GGUF_ALIGNMENT);
}

/* How much the same relative error harms, in matrices of a layer. A rule of thumb: the head's
 * reaches the logits undiluted, and those of queries and keys only shift a softmax. */
static float reach_of(const hr_listing *listing, const hr_listed *t) {
    if (t->kind == HR_KIND_HEAD) return (float)listing->layers;
    if (strcmp(t->stem, "attn_q") == 0 || strcmp(t->stem, "attn_k") == 0) return 0.5F;
    if (t->kind == HR_KIND_EMBEDDING || strstr(t->stem, "gate_up")) return 2;
    return strstr(t->stem, "attn_v") || strstr(t->stem, "qkv") || strstr(t->stem, "down") ? 1.5F
                                                                                          : 1;
}

typedef struct sample {
    hr_rewriter *rewriter;
    const hr_listed *tensor;
    float *importance, *values, *decoded; /* of all items; PICK_ROWS rows; one row */
    uint8_t *encoded;
    double energy, error[HR_COUNT(offered)];
} sample;

static bool is_offered(const hr_listed *t, hr_type type) {
    return t->cols % hr_types[type].block == 0 &&
           hr_tensor_bytes(t, type, 0) < hr_tensor_bytes(t, hr_kept_type(t), 0);
}

/* From `other`, or from zero. */
static double distance(const float *row, const float *other, const float *weight, size_t cols) {
    double sum = 0;
    for (size_t c = 0; c < cols; c++) {
        double miss = row[c] - (other ? other[c] : 0);
        sum += weight[c] * miss * miss;
    }
    return sum;
}

static bool add_pick(sample *s, uint32_t pick, hr_error *err) {
    const hr_listed *t = s->tensor;
    uint32_t rows = HR_MIN(PICK_ROWS, t->rows), item = pick * t->items / PICKS;
    uint32_t first = (uint32_t)((uint64_t)(t->rows - rows) * (2 * pick + 1) / PICKS / 2);
    const float *weight = s->importance + (size_t)item * t->cols;
    if (!hr_rewriter_read(s->rewriter, t, item, first, rows, s->values, err)) return false;
    for (size_t r = 0; r < rows; r++)
        s->energy += distance(s->values + r * t->cols, NULL, weight, t->cols);
    for (size_t i = 0; i < HR_COUNT(offered); i++) {
        if (!is_offered(t, offered[i])) continue;
        hr_matrix from = {{HR_F32, HR_F32, rows, t->cols}, {(const uint8_t *)s->values}};
        hr_matrix to = {{offered[i], HR_F32, rows, t->cols}, {s->encoded}};
        if (!s->rewriter->encoder(&(hr_encoding){from, offered[i], weight, s->encoded}, 0, rows))
            return hr_fail(err, HR_ERROR_NUMERIC, "%s: tensor %s " HR_UNENCODABLE,
                           hr_source_path(s->rewriter->source), t->name, hr_types[offered[i]].name);
        for (size_t r = 0; r < rows; r++) {
            hr_decode_row(&to, r, s->decoded);
            s->error[i] += distance(s->values + r * t->cols, s->decoded, weight, t->cols);
        }
    }
    return true;
}

static bool measure(hr_rewriter *rewriter, const hr_imatrix *imatrix, const hr_listed *t,
                    hr_costs *costs, hr_error *err) {
    size_t cols = t->cols;
    sample s = {.rewriter = rewriter, .tensor = t};
    if (!(s.values = hr_alloc((2 * PICK_ROWS + 1 + t->items) * cols, sizeof(float), err)))
        return false;
    s.encoded = (uint8_t *)(s.values + PICK_ROWS * cols);
    s.decoded = s.values + PICK_ROWS * cols * 2;
    s.importance = s.decoded + cols;
    bool ok =
        hr_imatrix_read(imatrix, (hr_imatrix_shape){t->name, t->items, t->cols}, s.importance, err);
    for (uint32_t pick = 0; ok && pick < PICKS; pick++)
        ok = add_pick(&s, pick, err);
    double unit = s.energy > 0 ? reach_of(&rewriter->listing, t) / s.energy : 0;
    for (size_t i = 0; i < HR_COUNT(offered); i++)
        if (is_offered(t, offered[i])) costs->of[offered[i]] = (float)(s.error[i] * unit);
    free(s.values);
    return ok;
}

hr_costs *hr_measure_costs(hr_rewriter *rewriter, const hr_imatrix *imatrix, hr_error *err) {
    const hr_listing *listing = &rewriter->listing;
    hr_costs *costs = hr_alloc(listing->count, sizeof *costs, err);
    for (size_t i = 0; costs && i < listing->count; i++) {
        const hr_listed *t = &listing->tensors[i];
        for (hr_type type = 0; type < HR_TYPE_COUNT; type++)
            costs[i].of[type] = type == hr_kept_type(t) ? 0 : INFINITY;
        if (!hr_is_quantizable(t) || measure(rewriter, imatrix, t, &costs[i], err)) continue;
        free(costs);
        costs = NULL;
    }
    return costs;
}

void hr_allot_least(const hr_listing *listing, hr_type *types) {
    for (size_t i = 0; i < listing->count; i++) {
        const hr_listed *t = &listing->tensors[i];
        types[i] = hr_kept_type(t);
        for (size_t k = 0; k < HR_COUNT(offered); k++)
            if (hr_is_quantizable(t) && is_offered(t, offered[k]) &&
                hr_tensor_bytes(t, offered[k], 0) < hr_tensor_bytes(t, types[i], 0))
                types[i] = offered[k];
    }
}

typedef struct step {
    size_t tensor;
    hr_type type;
    uint64_t bytes;
    double gain; /* for a byte */
} step;

static void offer_steps(const hr_listed *t, const hr_costs *costs, step now, uint32_t keep,
                        uint64_t spare, step *best) {
    uint64_t bytes = hr_tensor_bytes(t, now.type, keep);
    for (hr_type type = 0; isfinite(costs->of[now.type]) && type < HR_TYPE_COUNT; type++) {
        if (!(costs->of[type] < costs->of[now.type])) continue;
        uint64_t more = hr_tensor_bytes(t, type, keep) - bytes; /* huge if the type is smaller */
        double gain = (costs->of[now.type] - costs->of[type]) / ((double)more + 1);
        if (more <= spare && gain > best->gain) *best = (step){now.tensor, type, more, gain};
    }
}

void hr_allot_more(const hr_listing *listing, const hr_costs *costs, uint32_t keep, uint64_t spare,
                   hr_type *types) {
    for (;;) {
        step best = {0};
        for (size_t i = 0; i < listing->count; i++)
            offer_steps(&listing->tensors[i], &costs[i], (step){.tensor = i, .type = types[i]},
                        keep, spare, &best);
        if (best.gain == 0) return;
        types[best.tensor] = best.type;
        spare -= best.bytes;
    }
}
