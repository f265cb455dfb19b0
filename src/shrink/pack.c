/* Copies a model's experts into a pack. Each layer starts at a sector, and so does each expert of a
 * size that is whole sectors: the format has no padding between them. */
#include "format/pack.h"

#include "base/pages.h"
#include "runtime/model.h"

enum { EXPERTS_AT_ONCE = 8, RANGES = HR_EXPERT_PARTS * HR_PLANES };

typedef struct packer {
    hr_model *model;
    hr_output *output;
    hr_pack pack;
    uint64_t bytes;   /* of the whole file */
    uint32_t at_once; /* experts */
    uint8_t *buffer;
    size_t buffer_bytes;
} packer;

static bool lay_out(packer *p, hr_error *err) {
    const hr_geometry *g = p->model->geometry;
    p->pack = (hr_pack){.layer_count = g->layers, .experts = g->experts};
    p->bytes = HR_PACK_HEADING + (uint64_t)g->layers * HR_PACK_ROW;
    p->at_once =
        HR_MIN(EXPERTS_AT_ONCE, g->experts_used); /* the least that any plan has room for */
    for (uint32_t i = 0; i < g->layers; i++) {
        hr_pack_layer *layer = &p->pack.layers[i];
        hr_tensor parts[HR_EXPERT_PARTS];
        if (!hr_catalogue_expert_parts(p->model->catalogue, (int)i, 0, parts, err)) return false;
        size_t expert_bytes = 0;
        for (size_t part = 0; part < HR_EXPERT_PARTS; part++)
            expert_bytes += layer->part_bytes[part] = hr_layout_bytes(&parts[part].layout);
        layer->offset = hr_round_up(p->bytes, HR_SECTOR);
        p->bytes = layer->offset + (uint64_t)g->experts * expert_bytes;
        size_t span = expert_bytes + (size_t)RANGES * 2 * HR_SECTOR;
        p->buffer_bytes = HR_MAX(p->buffer_bytes, p->at_once * span);
    }
    return true;
}

static bool copy_experts(packer *p, uint32_t layer, uint32_t first, uint32_t end, hr_error *err) {
    hr_read reads[EXPERTS_AT_ONCE * RANGES];
    size_t count = 0;
    uint8_t *buffer = p->buffer;
    for (uint32_t id = first; id < end; id++) {
        hr_tensor parts[HR_EXPERT_PARTS];
        if (!hr_catalogue_expert_parts(p->model->catalogue, (int)layer, id, parts, err))
            return false;
        for (size_t r = 0; r < RANGES; r++) {
            hr_place place = parts[r / HR_PLANES].place[r % HR_PLANES];
            size_t bytes = hr_plane_bytes(&parts[r / HR_PLANES].layout, r % HR_PLANES);
            if (!bytes) continue;
            reads[count++] = (hr_read){
                .file = place.file, .offset = place.offset, .bytes = bytes, .buffer = buffer};
            buffer += hr_read_span(place.offset, bytes);
        }
    }
    bool ok = hr_reader_read_all(p->model->store.reader, reads, count, err);
    for (size_t i = 0; ok && i < count; i++)
        ok = hr_output_write(p->output, hr_read_data(&reads[i]), reads[i].bytes, err);
    return ok;
}

static bool report(const packer *p, hr_error *err) {
    const hr_model *model = p->model;
    return !model->progress ||
           model->progress(model->progress_user, HR_STAGE_WRITE, hr_output_bytes(p->output),
                           p->bytes) ||
           hr_fail(err, HR_ERROR_CANCELLED, "packing was cancelled");
}

static bool write_pack(packer *p, hr_error *err) {
    uint8_t header[HR_MAX_PACK_HEADER];
    size_t bytes = hr_pack_encode(&p->pack, p->model->source, header);
    bool ok = hr_output_reserve(p->output, p->bytes, err) &&
              hr_output_write(p->output, header, bytes, err);
    for (uint32_t layer = 0; ok && layer < p->pack.layer_count; layer++) {
        ok = hr_output_pad(p->output, HR_SECTOR, err);
        for (uint32_t id = 0; ok && id < p->pack.experts; id += p->at_once)
            ok = copy_experts(p, layer, id, HR_MIN(id + p->at_once, p->pack.experts), err) &&
                 report(p, err);
    }
    return ok && hr_reader_unchanged(p->model->store.reader, err) &&
           hr_output_finish(p->output, err);
}

bool hr_model_save_pack(hr_model *model, const char *path, bool replace, hr_error *err) {
    if (!model->geometry->experts)
        return hr_fail(err, HR_ERROR_UNSUPPORTED, "%s is dense, so it has no experts to pack",
                       hr_source_path(model->source));
    if (model->loaded) /* and so its budget is spent */
        return hr_fail(err, HR_ERROR_ARGUMENT, "pack a model before loading it");
    packer p = {.model = model, .output = hr_source_output(model->source, path, replace, err)};
    bool ok = p.output && lay_out(&p, err) && (p.buffer = hr_pages_map(p.buffer_bytes, err)) &&
              write_pack(&p, err);
    hr_pages_unmap(p.buffer, p.buffer_bytes);
    hr_output_close(p.output);
    return ok;
}
