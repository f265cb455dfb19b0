#include "store/weights.h"

#include <stdlib.h>

#include "base/pages.h"
#include "quant/encode.h"

/* A load keeps DEPTH reads of up to PIECE bytes in flight. */
enum { PIECE = 2 << 20, DEPTH = 32 };

typedef struct loader {
    hr_reader *reader;
    hr_meter *meter;
    hr_error *err;
    bool ok;
    hr_read reads[DEPTH];
    size_t reads_used;
} loader;

bool hr_meter_add(hr_meter *meter, uint64_t bytes, hr_error *err) {
    meter->done += bytes;
    if (!meter->report || meter->report(meter->user, HR_STAGE_LOAD, meter->done, meter->total))
        return true;
    return hr_fail(err, HR_ERROR_CANCELLED, "loading was cancelled");
}

static size_t plane_span(const hr_tensor *tensor, hr_plane plane) {
    size_t bytes = hr_plane_bytes(&tensor->layout, plane);
    return bytes ? hr_read_span(tensor->place[plane].offset, bytes) : 0;
}

/* In the arena a weight's planes follow one another, and then what is made of them: its sketch, or
 * its floats and one row of them as scratch. */
static size_t made_span(const hr_weight *weight) {
    const hr_layout *layout = &weight->tensor.layout;
    size_t floats = ((size_t)layout->rows + 1) * layout->cols * sizeof(float);
    return hr_round_up(
        weight->use == HR_AS_STORED ? hr_layout_bytes(&weight->sketch.layout) : floats, HR_SECTOR);
}

static size_t arena_span(const hr_weight *weight) {
    size_t bytes = made_span(weight);
    for (hr_plane plane = 0; plane < HR_PLANES; plane++)
        bytes += plane_span(&weight->tensor, plane);
    return weight->home == HR_IN_VRAM ? 0 : bytes;
}

void hr_weights_set_home(hr_weights *weights, hr_weight *weight, hr_home home) {
    weights->bytes -= arena_span(weight);
    weight->home = home;
    weights->bytes += arena_span(weight);
}

void hr_weights_sketch(hr_weights *weights, hr_weight *weight) {
    hr_layout layout = weight->matrix.layout;
    if (!hr_type_is_wide_float(layout.type) || layout.cols % hr_types[HR_Q8_0].block) return;
    weights->bytes -= arena_span(weight);
    weight->sketch.layout = (hr_layout){HR_Q8_0, HR_F32, layout.rows, layout.cols};
    weights->bytes += arena_span(weight);
}

hr_weight *hr_weights_add(hr_weights *weights, const hr_tensor *tensor, hr_weight_use use,
                          hr_error *err) {
    hr_weight *weight = hr_alloc(1, sizeof *weight, err);
    if (!weight) return NULL;
    *weight = (hr_weight){.matrix.layout = tensor->layout, .tensor = *tensor, .use = use};
    hr_layout stored = tensor->layout;
    if (use == HR_AS_FLOATS)
        weight->matrix.layout = (hr_layout){HR_F32, HR_F32, stored.rows, stored.cols};
    if (use == HR_AS_TRANSPOSED)
        weight->matrix.layout = (hr_layout){HR_F32, HR_F32, stored.cols, stored.rows};

    if (!weights->first) weights->bytes = HR_PLANE_SLACK;
    weights->bytes += arena_span(weight);
    *(weights->last ? &weights->last->next : &weights->first) = weight;
    weights->last = weight;
    return weight;
}

uint64_t hr_weights_file_bytes(const hr_weights *weights) {
    uint64_t bytes = 0;
    for (const hr_weight *weight = weights->first; weight; weight = weight->next)
        bytes += hr_layout_bytes(&weight->tensor.layout);
    return bytes;
}

static hr_read *collect(loader *l) {
    hr_read *read = hr_reader_collect(l->reader, true);
    if (read && l->ok)
        l->ok =
            hr_reader_check(l->reader, read, l->err) && hr_meter_add(l->meter, read->bytes, l->err);
    return read;
}

/* Pieces meet at sector boundaries, so no two write the same bytes. */
static void read_plane(loader *l, hr_place place, size_t bytes, uint8_t *buffer) {
    for (uint64_t at = place.offset, end = at + bytes; at < end && l->ok; buffer += PIECE) {
        hr_read *read = l->reads_used < DEPTH ? &l->reads[l->reads_used++] : collect(l);
        *read = (hr_read){.file = place.file, .offset = at, .buffer = buffer, .fresh = true};
        read->bytes = HR_MIN(end - at, PIECE - at % HR_SECTOR);
        at += read->bytes;
        hr_reader_submit(l->reader, read);
    }
}

static void decode(hr_weight *weight, float *floats) {
    hr_matrix stored = weight->matrix;
    stored.layout = weight->tensor.layout;
    size_t rows = stored.layout.rows, cols = stored.layout.cols;
    float *row = floats + rows * cols;
    for (size_t r = 0; r < rows; r++) {
        hr_decode_row(&stored, r, row);
        for (size_t c = 0; c < cols; c++) {
            size_t at = weight->use == HR_AS_TRANSPOSED ? c * rows + r : r * cols + c;
            floats[at] = hr_fixed(row[c], weight->tensor.fix);
        }
    }
    weight->matrix = (hr_matrix){weight->matrix.layout, {(const uint8_t *)floats}};
}

/* A value that cannot be encoded spoils only guesses. */
static void draw_sketch(hr_weight *weight, hr_encoder *encoder, uint8_t *blocks) {
    hr_encoding encoding = {weight->matrix, weight->sketch.layout.type, NULL, blocks};
    encoder(&encoding, 0, weight->sketch.layout.rows);
    weight->sketch.plane[HR_CODES] = blocks;
}

bool hr_weights_load(hr_weights *weights, hr_reader *reader, hr_meter *meter, hr_error *err) {
    weights->arena = hr_pages_map(weights->bytes, err);
    if (!weights->arena) return false;
    loader l = {.reader = reader, .meter = meter, .err = err, .ok = true};
    uint8_t *at = weights->arena;
    for (hr_weight *weight = weights->first; weight; weight = weight->next) {
        const hr_tensor *tensor = &weight->tensor;
        if (weight->home == HR_IN_VRAM) continue;
        for (hr_plane p = 0; p < hr_types[tensor->layout.type].planes; p++) {
            weight->matrix.plane[p] = at + tensor->place[p].offset % HR_SECTOR;
            read_plane(&l, tensor->place[p], hr_plane_bytes(&tensor->layout, p), at);
            at += plane_span(tensor, p);
        }
        at += made_span(weight);
    }
    while (collect(&l)) {
    }
    if (!l.ok) {
        hr_weights_unload(weights);
        return false;
    }
    at = weights->arena;
    for (hr_weight *weight = weights->first; weight; weight = weight->next) {
        at += arena_span(weight);
        if (weight->use != HR_AS_STORED)
            decode(weight, (float *)(at - made_span(weight)));
        else if (weight->sketch.layout.rows && weight->home != HR_IN_VRAM)
            draw_sketch(weight, hr_find_encoder(weights->isa), at - made_span(weight));
    }
    return true;
}

void hr_weights_unload(hr_weights *weights) {
    hr_pages_unmap(weights->arena, weights->bytes);
    weights->arena = NULL;
    for (hr_weight *weight = weights->first; weight; weight = weight->next) {
        weight->matrix = (hr_matrix){.layout = weight->matrix.layout};
        weight->sketch = (hr_matrix){.layout = weight->sketch.layout};
    }
}

void hr_weights_free(hr_weights *weights) {
    hr_weights_unload(weights);
    for (hr_weight *weight = weights->first, *next; weight; weight = next) {
        next = weight->next;
        free(weight);
    }
}
