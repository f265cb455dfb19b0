/* Packs: a second copy of a model's experts in which each lies in one piece. The format is Strata's
 * STRX. The model's own files may then lack the experts' bytes, though they still list them. */
#ifndef HR_FORMAT_PACK_H
#define HR_FORMAT_PACK_H

#include "format/catalogue.h"

/* Expert e is at offset + e * (the sum of part_bytes). A part's planes follow one another. */
typedef struct hr_pack_layer {
    uint64_t offset, part_bytes[HR_EXPERT_PARTS];
} hr_pack_layer;

typedef struct hr_pack {
    uint32_t file; /* as hr_source_file counts them */
    uint32_t layer_count, experts;
    hr_pack_layer layers[HR_MAX_LAYERS];
} hr_pack;

enum { HR_PACK_HEADING = 64, HR_PACK_ROW = 32 };
enum { HR_MAX_PACK_HEADER = HR_PACK_HEADING + HR_MAX_LAYERS * HR_PACK_ROW };

/* Adds a pack to the files of a source: the one at `path` or, for NULL, one that lies beside the
 * model, if any does. */
bool hr_pack_attach(hr_source *source, const char *path, hr_error *err);

/* Fails unless the source's pack is of the catalogue's shape and, at a spot in each layer, holds
 * what the model's own files do. For a catalogue that does not yet look in the pack. */
bool hr_pack_check(const hr_source *source, const hr_catalogue *catalogue, hr_error *err);

/* Moves an expert's tensor into a checked pack, if that has its layer. */
void hr_pack_place(const hr_pack *pack, int layer, uint32_t expert, hr_expert_part part,
                   hr_tensor *tensor);

/* The header of a pack for this source. Returns its length. */
size_t hr_pack_encode(const hr_pack *pack, const hr_source *source,
                      uint8_t header[HR_MAX_PACK_HEADER]);

#endif
