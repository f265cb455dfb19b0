#include "store/recast.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "format/mix.h"
#include "quant/encode.h"
#include "store/store.h"

/* Rows are read and encoded so many values at a time: the buffers fit in the plan's margin. */
#define STEP_VALUES HR_MIB

typedef struct matrix {
    uint64_t offset; /* in the made file */
    hr_place from;
    hr_layout stored, made;
    int layer;
    char name[32];
} matrix;

struct hr_recast {
    const hr_source *source;
    const hr_catalogue *catalogue;
    char mix[16];
    matrix *matrices; /* each begins where the one before it ends */
    size_t count, capacity;
    uint64_t bytes;

    hr_reader *reader;
    hr_pool *pool;
    hr_encoder *encoder;
    uint8_t in[STEP_VALUES * sizeof(float) + 3 * (size_t)HR_SECTOR], out[2 * STEP_VALUES];
};

static bool choose_type(const hr_recast *r, int layer, const char *name, const hr_tensor *tensor,
                        hr_type *type, hr_error *err) {
    const hr_geometry *g = hr_catalogue_geometry(r->catalogue);
    hr_layout layout = tensor->layout;
    hr_shape shape = {2, {layout.rows, layout.cols}};
    char whole[HR_MAX_NAME];
    snprintf(whole, sizeof whole, "%s.weight", name);
    if (strstr(name, "_exps")) shape = (hr_shape){3, {g->experts, layout.rows, layout.cols}};
    hr_listed t;
    hr_describe_tensor(g, whole, shape, &t);
    t.layer = layer;
    t.first = *tensor;
    hr_listing one = {.catalogue = r->catalogue, .tensors = &t, .count = 1};
    if (!hr_choose_types(&one, &(hr_quantize_options){.type = r->mix}, type, err)) return false;
    if (!hr_type_is_wide_float(layout.type) || t.kind == HR_KIND_EMBEDDING ||
        hr_type_is_float(*type))
        *type = layout.type; /* a table costs nothing where it lies */
    return true;
}

static bool amend(void *user, int layer, const char *name, hr_tensor *tensor, hr_error *err) {
    hr_recast *r = user;
    matrix m = {r->bytes, tensor->place[HR_CODES], tensor->layout, tensor->layout, layer, ""};
    if (!choose_type(r, layer, name, tensor, &m.made.type, err)) return false;
    if (m.made.type == m.stored.type) return true;
    if (!hr_grow(&r->matrices, &r->capacity, r->count + 1, sizeof m, err)) return false;
    snprintf(m.name, sizeof m.name, "%s", name);
    r->matrices[r->count++] = m;
    r->bytes += hr_layout_bytes(&m.made);
    *tensor = (hr_tensor){.layout = m.made, .place = {{hr_source_file_count(r->source), m.offset}}};
    return true;
}

static int offset_against_matrix(const void *key, const void *item) {
    uint64_t offset = *(const uint64_t *)key;
    const matrix *m = item;
    return offset < m->offset ? -1 : offset >= m->offset + hr_layout_bytes(&m->made);
}

static bool encode_rows(hr_recast *r, const matrix *m, size_t first, size_t count, hr_error *err) {
    size_t row_bytes = hr_row_bytes(&m->stored, HR_CODES);
    hr_read read = {.file = m->from.file,
                    .offset = m->from.offset + first * row_bytes,
                    .bytes = count * row_bytes,
                    .buffer = r->in + -(uintptr_t)r->in % HR_SECTOR};
    hr_encoding e = {{m->stored, {hr_read_data(&read)}}, m->made.type, NULL, r->out};
    e.from.layout.rows = (uint32_t)count;
    return hr_reader_read_all(r->reader, &read, 1, err) &&
           (hr_encode_matrix(r->pool, r->encoder, &e, NULL, NULL) ||
            hr_fail(err, HR_ERROR_NUMERIC, "%s: tensor %s of layer %d " HR_UNENCODABLE,
                    hr_source_path(r->source), m->name, m->layer, hr_types[m->made.type].name));
}

static bool make(void *user, uint64_t offset, size_t bytes, uint8_t *out, hr_error *err) {
    hr_recast *r = user;
    for (size_t done = 0, taken; done < bytes; done += taken, offset += taken) {
        const matrix *m = bsearch(&offset, r->matrices, r->count, sizeof *m, offset_against_matrix);
        size_t row_bytes = hr_row_bytes(&m->made, HR_CODES);
        size_t first = (offset - m->offset) / row_bytes, skip = (offset - m->offset) % row_bytes;
        size_t count = HR_MIN(m->made.rows - first, STEP_VALUES / m->made.cols);
        count = HR_MIN(count, hr_div_up(skip + bytes - done, row_bytes));
        if (!encode_rows(r, m, first, count, err)) return false;
        taken = HR_MIN(bytes - done, count * row_bytes - skip);
        memcpy(out + done, r->out + skip, taken);
    }
    return true;
}

hr_recast *hr_recast_create(const hr_source *source, hr_catalogue *catalogue,
                            const hr_model_options *options, uint32_t threads, hr_error *err) {
    hr_recast *r =
        hr_check_mix("--quantize", options->quantize, err) ? hr_alloc(1, sizeof *r, err) : NULL;
    if (!r) return NULL;
    r->source = source;
    r->catalogue = catalogue;
    r->encoder = hr_find_encoder(options->isa);
    snprintf(r->mix, sizeof r->mix, "%s", options->quantize);
    if (!(r->pool = hr_pool_create(threads, err)) ||
        !(r->reader = hr_reader_create(HR_READER_AUTO, options->buffered, err)) ||
        !hr_read_from(r->reader, source, err)) {
        hr_recast_destroy(r);
        return NULL;
    }
    hr_catalogue_set_amender(catalogue, amend, r);
    return r;
}

void hr_recast_destroy(hr_recast *recast) {
    if (!recast) return;
    if (recast->pool) hr_pool_destroy(recast->pool);
    hr_reader_destroy(recast->reader);
    free(recast->matrices);
    free(recast);
}

bool hr_recast_serve(hr_recast *recast, hr_reader *reader, hr_error *err) {
    return hr_reader_add_maker(reader, make, recast, err);
}

bool hr_recast_is_used(const hr_recast *recast) {
    return recast->count;
}
