/* A model's shape and constants, the same whichever kind of file they came from. */
#ifndef HR_FORMAT_GEOMETRY_H
#define HR_FORMAT_GEOMETRY_H

#include "format/source.h"

enum {
    HR_MAX_LAYERS = 256,
    HR_MAX_HEADS = 256,
    HR_MAX_HEAD_SIZE = 512,
    HR_MAX_EXPERTS = 4096,
    HR_MAX_EXPERTS_USED = 64,
    HR_MAX_CONV = 8,
    HR_MAX_INDEX_BLOCK = 8,
    HR_MAX_NGRAM = 8,
    HR_MAX_NGRAM_HEADS = 64,
};

typedef enum hr_mixer { HR_MIXER_ATTENTION, HR_MIXER_DELTA, HR_MIXER_SLIDING } hr_mixer;
typedef enum hr_activation { HR_SILU, HR_GELU, HR_SIGMOID } hr_activation;

typedef struct hr_attention_shape {
    uint32_t heads, kv_heads; /* heads is a multiple of kv_heads */
    uint32_t head_size;
    uint32_t window;    /* positions that a query sees, its own included; 0 for all */
    float scale;        /* of the scores */
    uint32_t rope_size; /* even; the leading values of a head that turn */
    bool rope_adjacent; /* pairs are (2i, 2i + 1), not (i, i + rope_size / 2) */
    /* Radians a position of each pair, with any fixed scaling applied. */
    float rope_frequency[HR_MAX_HEAD_SIZE / 2];
    float rope_gain; /* multiplies cosine and sine; 1 except under YaRN */
} hr_attention_shape;

typedef struct hr_delta_shape {
    uint32_t key_heads, value_heads; /* value_heads is a multiple of key_heads */
    uint32_t key_size, value_size;
    uint32_t conv;     /* taps of the convolution, 2 to HR_MAX_CONV */
    bool tiled_heads;  /* value head j reads key head j % key_heads, not j / their ratio */
    bool sigmoid_gate; /* of the output, in place of SiLU */
} hr_delta_shape;

/* Sparse attention: a row attends to the blocks of positions that an index scores highest. */
typedef struct hr_index_shape {
    uint32_t heads, head_size; /* no heads if attention is dense */
    uint32_t block;            /* positions; it divides HR_MAX_INDEX_BLOCK */
    uint32_t kept_blocks;
} hr_index_shape;

/* Features of the last 2 to `order` tokens, which each head looks up by their hash. */
typedef struct hr_ngram_shape {
    uint32_t order;           /* 0 if there are none */
    uint32_t layer, conv;     /* in front of which they are added; taps */
    uint32_t heads, row_size; /* each length has an equal share of the heads */
    hr_token boundary;        /* no n-gram reaches back past it */
    uint64_t multipliers[HR_MAX_NGRAM];
    uint32_t sizes[HR_MAX_NGRAM_HEADS], offsets[HR_MAX_NGRAM_HEADS]; /* each head's rows */
} hr_ngram_shape;

/* Every count that the architecture uses is at least 1, and no product of two overflows. */
typedef struct hr_geometry {
    const char *architecture; /* GGUF's name: "llama", "qwen35moe", ... */
    uint32_t layers;          /* of the trunk, without draft layers */
    uint32_t width, vocabulary, context;
    uint32_t ffn_width;             /* of a dense layer, or of one routed expert */
    uint32_t experts, experts_used; /* 0 in a dense model */
    uint32_t shared_width;          /* of the shared expert; 0 if there is none */
    bool renormalise;               /* the chosen experts' weights are divided by their sum */
    bool tied_head;                 /* the embedding is the output matrix too */
    float norm_epsilon;
    float embedding_scale, residual_scale, logit_scale; /* each multiplies; mostly 1 */
    float logit_cap;            /* logits become cap * tanh(logit / cap); 0 for none */
    hr_activation activation;   /* of the feed-forward gates */
    uint32_t layer_input_width; /* of the embedding that each layer has of a token; mostly 0 */
    /* The last layers may have no keys and values of their own: see hr_lender. */
    uint32_t borrowing_layers;
    /* Of a drafter that borrows from another model: that one's width and, once paired, itself. */
    uint32_t target_width;
    const struct hr_geometry *target;
    hr_attention_shape attention, sliding;
    hr_delta_shape delta;
    uint32_t streams, stream_rank; /* of a residual with hyper-connections; else 0 */
    hr_index_shape index;
    hr_ngram_shape ngram;
    hr_mixer mixer[HR_MAX_LAYERS];
    /* Of each layer's dense block, where that is not ffn_width. It may stand beside experts. */
    uint32_t dense_width[HR_MAX_LAYERS];
    bool keys_are_values[HR_MAX_LAYERS]; /* one projection makes both */
} hr_geometry;

static inline const hr_attention_shape *hr_attention_of(const hr_geometry *g, uint32_t layer) {
    return g->mixer[layer] == HR_MIXER_SLIDING ? &g->sliding : &g->attention;
}

static inline bool hr_borrows(const hr_geometry *g, uint32_t layer) {
    return layer < g->layers && layer >= g->layers - g->borrowing_layers;
}

/* The layer whose keys and values a layer attends to: itself or, if it borrows, the last of its
 * kind that does not. A drafter's lenders are its target's layers. */
static inline uint32_t hr_lender(const hr_geometry *g, uint32_t layer) {
    const hr_geometry *owner = g->target ? g->target : g;
    for (uint32_t i = owner->layers - owner->borrowing_layers; hr_borrows(g, layer) && i--;)
        if (owner->mixer[i] == g->mixer[layer]) return i;
    return layer;
}

#endif
