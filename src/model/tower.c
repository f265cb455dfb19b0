#include "model/tower.h"

#include <stdlib.h>

/* ---- Declaring ----------------------------------------------------------------------------- */

static const hr_weight *declare(hr_tower_builder *b, hr_tower_name name, uint32_t rows,
                                uint32_t cols, hr_weight_use use) {
    hr_tensor tensor;
    if (b->error.status != HR_OK ||
        !hr_tower_tensor(b->source, name, rows, cols, &tensor, &b->error))
        return NULL;
    for (hr_plane plane = 0; plane < HR_PLANES; plane++)
        tensor.place[plane].file += b->first_file;
    return hr_weights_add(b->weights, &tensor, use, &b->error);
}

const hr_weight *hr_tower_weight(hr_tower_builder *b, const char *name, uint32_t rows,
                                 uint32_t cols, hr_weight_use use) {
    return declare(b, (hr_tower_name){b->shape->sense, b->layer, name, NULL}, rows, cols, use);
}

const hr_weight *hr_tower_vector(hr_tower_builder *b, const char *name, uint32_t size) {
    return hr_tower_weight(b, name, 1, size, HR_AS_FLOATS);
}

static const hr_weight *beside(hr_tower_builder *b, const char *matrix, const char *ending,
                               uint32_t size) {
    hr_tower_name name = {b->shape->sense, b->layer, matrix, ending};
    return hr_tower_has(b->source, name) ? declare(b, name, 1, size, HR_AS_FLOATS) : NULL;
}

hr_linear_weights hr_tower_linear(hr_tower_builder *b, const char *name, uint32_t rows,
                                  uint32_t cols) {
    hr_linear_weights w = {.matrix = hr_tower_weight(b, name, rows, cols, HR_AS_STORED)};
    w.bias = beside(b, name, "bias", rows);
    w.input.low = beside(b, name, "input_min", 1);
    w.input.high = beside(b, name, "input_max", 1);
    w.output.low = beside(b, name, "output_min", 1);
    w.output.high = beside(b, name, "output_max", 1);
    return w;
}

static void *layer_at(const hr_tower *tower, size_t index) {
    return tower->layers + index * tower->kind->layer_bytes;
}

bool hr_tower_build(hr_tower *tower, const hr_source *source, uint32_t first_file, hr_error *err) {
    const hr_tower_shape *t = &tower->shape;
    const hr_tower_kind *kind = t->sense == HR_VISION ? &hr_vision_tower : &hr_audio_tower;
    tower->kind = kind;
    if (!(tower->stages = hr_alloc(t->layers + 2, sizeof *tower->stages, err)) ||
        !(tower->layers = hr_alloc(t->layers, kind->layer_bytes, err)) ||
        !(tower->ends = hr_alloc(1, kind->ends_bytes, err)))
        return false;
    hr_tower_builder b = {source, t, tower->stages, &tower->table, first_file, HR_NO_LAYER, {0}};
    kind->declare_input(&b, tower->ends);
    for (b.layer = 0; b.layer < (int)t->layers; b.layer++) {
        b.weights++;
        kind->declare_layer(&b, layer_at(tower, (size_t)b.layer));
    }
    b.weights++;
    b.layer = HR_NO_LAYER;
    kind->declare_output(&b, tower->ends);
    if (b.error.status != HR_OK && err) *err = b.error;
    return b.error.status == HR_OK;
}

void hr_tower_free(hr_tower *tower) {
    for (uint32_t i = 0; i < hr_tower_stages(tower); i++)
        hr_weights_free(&tower->stages[i]);
    hr_weights_free(&tower->table);
    free(tower->stages);
    free(tower->layers);
    free(tower->ends);
    *tower = (hr_tower){0};
}

/* ---- Running ------------------------------------------------------------------------------- */

hr_buffer hr_run_linear(hr_pass *pass, hr_linear op) {
    if (!op.out.width)
        op.out = hr_pass_buffer(pass, op.rows.rows, op.weights->matrix->matrix.layout.rows);
    pass->backend->towers->linear(pass, &op);
    return op.out;
}

static void begin_stage(hr_pass *pass, uint32_t stage, hr_stage_fn *prepare) {
    if (hr_pass_live(pass)) prepare(pass, stage);
    hr_pass_enter(pass, HR_PHASE_TOWERS);
}

hr_buffer hr_tower_run(const hr_tower *tower, hr_pass *pass, hr_features features,
                       hr_stage_fn *prepare) {
    const hr_tower_shape *t = &tower->shape;
    begin_stage(pass, 0, prepare);
    hr_tower_rows rows = tower->kind->enter(pass, t, tower->ends, features);
    size_t mark = pass->used;
    for (uint32_t i = 0; i < t->layers; i++) {
        begin_stage(pass, i + 1, prepare);
        tower->kind->layer(pass, t, layer_at(tower, i), rows);
        pass->used = mark;
    }
    begin_stage(pass, t->layers + 1, prepare);
    return tower->kind->leave(pass, t, tower->ends, rows);
}
