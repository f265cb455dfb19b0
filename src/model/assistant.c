/* Gemma 4's assistant: a drafter of a few narrow layers, which keeps no keys or values and attends
 * to the model's. It has a head of its own. */
#include <string.h>

#include "model/blocks.h"
#include "model/network.h"

typedef struct assistant {
    hr_drafter drafter;
    hr_geometry geometry;
    const hr_weight *in, *norm, *out, *head;
    max_align_t layers[];
} assistant;

static const hr_family *const family = &hr_gemma4_family;

static hr_draft_rows step(const hr_network *network, hr_pass *pass, hr_buffer embedded,
                          hr_buffer hidden) {
    const assistant *w = (const assistant *)network->drafter;
    const hr_geometry *g = &w->geometry;
    hr_buffer both = hr_pass_buffer(pass, hidden.rows, 2 * hidden.width);
    hr_buffer x = hr_pass_buffer(pass, hidden.rows, g->width);
    pass->backend->columns(pass, both, 0, embedded, 0, hidden.width);
    pass->backend->columns(pass, both, hidden.width, hidden, 0, hidden.width);
    pass->backend->project(pass, &(hr_input){.rows = both}, &(hr_projection){w->in, x, 1, false},
                           1);

    size_t mark = pass->used;
    for (uint32_t i = 0; i < g->layers; i++) {
        const void *layer = (const uint8_t *)w->layers + i * family->layer_bytes;
        family->mix(pass, g, i, layer, x);
        family->feed(pass, g, i, layer, x);
        pass->used = mark;
    }
    hr_input last = {.rows = x, .norm = w->norm, .epsilon = g->norm_epsilon};
    pass->backend->project(pass, &last, &(hr_projection){w->out, hidden, 1, false}, 1);
    return (hr_draft_rows){hidden, last, w->head};
}

/* What the drafter needs of the model and does not find there, or NULL. */
static const char *misfit(const hr_geometry *own, const hr_geometry *model) {
    if (strcmp(model->architecture, "gemma4") != 0) return "architecture";
    if (own->target_width != model->width) return "width";
    if (own->vocabulary != model->vocabulary) return "vocabulary";
    for (uint32_t layer = 0; layer < own->layers; layer++) {
        const hr_attention_shape *a = hr_attention_of(own, layer);
        const hr_attention_shape *b = a == &own->sliding ? &model->sliding : &model->attention;
        if (a->kv_heads != b->kv_heads || a->head_size != b->head_size) return "shape of keys";
        if (a->window != b->window) return "sliding window";
    }
    return NULL;
}

void hr_declare_assistant(hr_network *network, hr_builder *b) {
    const hr_geometry *g = hr_catalogue_geometry(b->catalogue);
    const char *other = misfit(g, network->geometry);
    if (other) {
        hr_set_error(&b->error, HR_ERROR_UNSUPPORTED,
                     "%s drafts for a model of another %s; use the one released with this model",
                     hr_catalogue_path(b->catalogue), other);
        return;
    }
    assistant *w = hr_alloc(1, sizeof *w + g->layers * family->layer_bytes, &b->error);
    if (!w) return;
    network->drafter = &w->drafter;
    w->drafter.step = step;
    w->geometry = *g;
    w->geometry.target = network->geometry;
    b->geometry = &w->geometry;
    for (b->layer = 0; b->layer < (int)g->layers; b->layer++)
        family->declare(b, (uint8_t *)w->layers + (size_t)b->layer * family->layer_bytes);
    b->layer = HR_NO_LAYER;
    w->in = hr_declare_matrix(b, "nextn.pre_projection", g->width, 2 * g->target_width);
    w->out = hr_declare_matrix(b, "nextn.post_projection", g->target_width, g->width);
    w->norm = hr_declare_vector(b, "output_norm", g->width);
    w->head = hr_declare_matrix(b, g->tied_head ? "token_embd" : "output", g->vocabulary, g->width);
}
