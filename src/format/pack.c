/* "STRX", three u32 (version, layers, experts) and the u64 size of the model's first file, padded
 * to 64 bytes; then four u64 for each layer, as in hr_pack_layer. */
#include "format/pack.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "format/contents.h"

#define PACK_AGAIN "; make it again with 'headrace pack', or use --pack off"

enum { VERSION = 1, SPOT_BYTES = 256 };
enum { MAGIC_AT = 0, VERSION_AT = 4, LAYERS_AT = 8, EXPERTS_AT = 12, COMPANION_AT = 16 };

static uint64_t expert_bytes(const hr_pack_layer *layer) {
    return layer->part_bytes[HR_GATE] + layer->part_bytes[HR_UP] + layer->part_bytes[HR_DOWN];
}

static bool foreign(const hr_source *source, const char *path, const char *why, hr_error *err) {
    return hr_fail(err, HR_ERROR_FORMAT, "the pack %s was not made for %s: %s" PACK_AGAIN, path,
                   source->path, why);
}

static bool cut_short(const hr_input *input, hr_error *err) {
    return hr_fail(err, HR_ERROR_FORMAT,
                   "the pack %s is cut short or corrupt: its %" PRIu64
                   " bytes do not hold what it lists" PACK_AGAIN,
                   input->path, input->bytes);
}

/* ---- Opening ------------------------------------------------------------------------------- */

static bool read_heading(const hr_source *source, const hr_input *input, hr_pack *pack,
                         hr_error *err) {
    uint8_t heading[HR_PACK_HEADING] = {0};
    if (!hr_input_read(input, 0, heading, HR_MIN(input->bytes, sizeof heading), err)) return false;
    if (memcmp(heading + MAGIC_AT, "STRX", 4) != 0)
        return hr_fail(err, HR_ERROR_FORMAT, "%s is not a pack" PACK_AGAIN, input->path);
    if (input->bytes < sizeof heading) return cut_short(input, err);
    uint64_t version = hr_load_le(heading + VERSION_AT, 4);
    if (version != VERSION)
        return hr_fail(err, HR_ERROR_UNSUPPORTED,
                       "the pack %s has version %" PRIu64 ", not 1" PACK_AGAIN, input->path,
                       version);
    pack->layer_count = (uint32_t)hr_load_le(heading + LAYERS_AT, 4);
    pack->experts = (uint32_t)hr_load_le(heading + EXPERTS_AT, 4);
    if (pack->layer_count > HR_MAX_LAYERS || pack->experts > HR_MAX_EXPERTS)
        return cut_short(input, err);
    return hr_load_le(heading + COMPANION_AT, 8) == source->files[0].bytes ||
           foreign(source, input->path, "it belongs to a file of another size", err);
}

/* The layers must fit side by side, so that no model needs more memory than its files have bytes.
 */
static bool read_layers(const hr_input *input, hr_pack *pack, hr_error *err) {
    uint8_t rows[HR_MAX_LAYERS * HR_PACK_ROW];
    size_t bytes = (size_t)pack->layer_count * HR_PACK_ROW;
    uint64_t room = input->bytes - HR_PACK_HEADING;
    if (room < bytes) return cut_short(input, err);
    if (!hr_input_read(input, HR_PACK_HEADING, rows, bytes, err)) return false;
    for (size_t i = 0; i < pack->layer_count; i++) {
        hr_pack_layer *layer = &pack->layers[i];
        layer->offset = hr_load_le(rows + i * HR_PACK_ROW, 8);
        for (size_t part = 0; part < HR_EXPERT_PARTS; part++) {
            layer->part_bytes[part] = hr_load_le(rows + i * HR_PACK_ROW + 8 * (part + 1), 8);
            if (layer->part_bytes[part] > room / HR_MAX(pack->experts, 1))
                return cut_short(input, err);
            room -= layer->part_bytes[part] * pack->experts;
        }
        if (layer->offset > input->bytes - expert_bytes(layer) * pack->experts)
            return cut_short(input, err);
    }
    return true;
}

static bool attach(hr_source *source, const char *path, hr_error *err) {
    hr_input input;
    if (!hr_input_open(&input, path, err)) return false;
    hr_pack *pack = source->pack = hr_alloc(1, sizeof *pack, err);
    if (pack) pack->file = (uint32_t)source->file_count;
    bool ok = pack && read_heading(source, &input, pack, err) && read_layers(&input, pack, err) &&
              hr_contents_add_file(source, &input, 0, err);
    hr_input_close(&input);
    return ok;
}

bool hr_pack_attach(hr_source *source, const char *path, hr_error *err) {
    static const char ending[] = ".experts";
    if (path) return attach(source, path, err);
    const char *model = source->format == HR_FORMAT_GGUF ? source->files[0].path : source->path;
    size_t length = strlen(model);
    while (length > 1 && model[length - 1] == '/')
        length--;
    char *beside = hr_alloc(length + sizeof ending, 1, err);
    if (!beside) return false;
    snprintf(beside, length + sizeof ending, "%.*s%s", (int)length, model, ending);
    bool ok = hr_path_is_absent(beside) || attach(source, beside, err);
    free(beside);
    return ok;
}

/* ---- Experts ------------------------------------------------------------------------------- */

void hr_pack_place(const hr_pack *pack, int layer, uint32_t expert, hr_expert_part part,
                   hr_tensor *tensor) {
    if ((uint32_t)layer >= pack->layer_count) return;
    uint64_t at = pack->layers[layer].offset + expert * expert_bytes(&pack->layers[layer]);
    for (size_t before = 0; before < part; before++)
        at += pack->layers[layer].part_bytes[before];
    for (hr_plane p = HR_CODES; p < HR_PLANES; p++) {
        tensor->place[p] = (hr_place){pack->file, at};
        at += hr_plane_bytes(&tensor->layout, p);
    }
}

static bool read_spot(const hr_source *source, hr_place place, size_t bytes, uint8_t *spot,
                      hr_error *err) {
    hr_input input;
    if (!hr_input_open(&input, source->files[place.file].path, err)) return false;
    bool ok = hr_input_read(&input, place.offset, spot, bytes, err);
    hr_input_close(&input);
    return ok;
}

/* Sizes cannot tell a model from its own fine-tune. */
static bool check_layer(const hr_source *source, const hr_catalogue *catalogue, uint32_t layer,
                        hr_error *err) {
    const hr_pack *pack = source->pack;
    const char *path = source->files[pack->file].path;
    uint32_t expert = (pack->experts - 1) * layer / HR_MAX(pack->layer_count - 1, 1);
    hr_tensor parts[HR_EXPERT_PARTS];
    if (!hr_catalogue_expert_parts(catalogue, (int)layer, expert, parts, err)) return false;
    for (hr_expert_part part = HR_GATE; part < HR_EXPERT_PARTS; part++)
        if (hr_layout_bytes(&parts[part].layout) != pack->layers[layer].part_bytes[part])
            return foreign(source, path, "its experts are of another size", err);

    hr_expert_part part = layer % HR_EXPERT_PARTS;
    hr_place own = parts[part].place[HR_CODES];
    if (own.offset >= source->files[own.file].bytes) return true;
    hr_pack_place(pack, (int)layer, expert, part, &parts[part]);
    uint8_t wanted[SPOT_BYTES], packed[SPOT_BYTES];
    size_t bytes = HR_MIN(hr_plane_bytes(&parts[part].layout, HR_CODES), SPOT_BYTES);
    return read_spot(source, own, bytes, wanted, err) &&
           read_spot(source, parts[part].place[HR_CODES], bytes, packed, err) &&
           (memcmp(wanted, packed, bytes) == 0 ||
            foreign(source, path, "its experts hold other weights", err));
}

bool hr_pack_check(const hr_source *source, const hr_catalogue *catalogue, hr_error *err) {
    const hr_geometry *g = hr_catalogue_geometry(catalogue);
    const hr_pack *pack = source->pack;
    hr_tensor parts[HR_EXPERT_PARTS];
    bool with_drafter = g->experts && pack->layer_count == g->layers + 1 &&
                        hr_catalogue_expert_parts(catalogue, (int)g->layers, 0, parts, NULL);
    if (!g->experts || pack->experts != g->experts || pack->layer_count != g->layers + with_drafter)
        return foreign(source, source->files[pack->file].path,
                       "it has another number of layers or of experts", err);
    for (uint32_t layer = 0; layer < pack->layer_count; layer++)
        if (!check_layer(source, catalogue, layer, err)) return false;
    return true;
}

size_t hr_pack_encode(const hr_pack *pack, const hr_source *source,
                      uint8_t header[HR_MAX_PACK_HEADER]) {
    memset(header, 0, HR_PACK_HEADING);
    hr_store_le(header + MAGIC_AT, hr_load_le((const uint8_t *)"STRX", 4), 4);
    hr_store_le(header + VERSION_AT, VERSION, 4);
    hr_store_le(header + LAYERS_AT, pack->layer_count, 4);
    hr_store_le(header + EXPERTS_AT, pack->experts, 4);
    hr_store_le(header + COMPANION_AT, source->files[0].bytes, 8);
    uint8_t *row = header + HR_PACK_HEADING;
    for (size_t i = 0; i < pack->layer_count; i++, row += HR_PACK_ROW) {
        hr_store_le(row, pack->layers[i].offset, 8);
        for (size_t part = 0; part < HR_EXPERT_PARTS; part++)
            hr_store_le(row + 8 * (part + 1), pack->layers[i].part_bytes[part], 8);
    }
    return (size_t)(row - header);
}
