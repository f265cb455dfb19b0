/* "STRP" and five u32 (version, layers, experts, slots, pairs); the pairs of u16 (layer, expert),
 * hottest first; then each expert's rank as an i32, which says nothing new. */
#include "format/profile.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "format/file.h"

#define MAKE_AGAIN "; make one with 'headrace profile'"

enum { VERSION = 1, HEADER_BYTES = 24, ITEM_BYTES = 4 };
enum { MAGIC_AT = 0, VERSION_AT = 4, LAYERS_AT = 8, EXPERTS_AT = 12, SLOTS_AT = 16, PAIRS_AT = 20 };

static bool cut_short(const hr_input *input, uint64_t needed, hr_error *err) {
    return hr_fail(err, HR_ERROR_FORMAT,
                   "the profile %s is cut short: it has %" PRIu64
                   " bytes and needs %" PRIu64 MAKE_AGAIN,
                   input->path, input->bytes, needed);
}

static bool read_header(const hr_input *input, const hr_geometry *g, size_t *pairs, hr_error *err) {
    uint8_t header[HEADER_BYTES] = {0};
    if (!hr_input_read(input, 0, header, HR_MIN(input->bytes, sizeof header), err)) return false;
    if (memcmp(header + MAGIC_AT, "STRP", 4) != 0)
        return hr_fail(err, HR_ERROR_FORMAT, "%s is not a profile" MAKE_AGAIN, input->path);
    if (input->bytes < HEADER_BYTES) return cut_short(input, HEADER_BYTES, err);
    uint64_t version = hr_load_le(header + VERSION_AT, 4);
    uint64_t layers = hr_load_le(header + LAYERS_AT, 4),
             experts = hr_load_le(header + EXPERTS_AT, 4);
    if (version != VERSION)
        return hr_fail(err, HR_ERROR_UNSUPPORTED,
                       "the profile %s has version %" PRIu64 ", not 1" MAKE_AGAIN, input->path,
                       version);
    if (layers != g->layers || experts != g->experts)
        return hr_fail(err, HR_ERROR_FORMAT,
                       "the profile %s is another model's: it has %" PRIu64 " layers of %" PRIu64
                       " experts, not %u of %u" MAKE_AGAIN,
                       input->path, layers, experts, g->layers, g->experts);
    *pairs = hr_load_le(header + PAIRS_AT, 4);
    uint64_t ranks_at = HEADER_BYTES + (uint64_t)*pairs * ITEM_BYTES;
    uint64_t end = ranks_at + layers * experts * ITEM_BYTES;
    if (input->bytes != ranks_at && input->bytes < end) return cut_short(input, end, err);
    *pairs = HR_MIN(*pairs, 2 * layers * experts); /* so many can only be repeats */
    return true;
}

typedef struct ranking {
    const hr_geometry *g;
    uint32_t *ranked;
    bool *listed;
    size_t count;
} ranking;

static void append(ranking *r, size_t layer, size_t id) {
    size_t index = layer * r->g->experts + id;
    if (layer >= r->g->layers || id >= r->g->experts || r->listed[index]) return;
    r->listed[index] = true;
    r->ranked[r->count++] = (uint32_t)index;
}

uint32_t *hr_profile_read(const char *path, const hr_geometry *g, hr_error *err) {
    hr_input input;
    if (!hr_input_open(&input, path, err)) return NULL;
    size_t pairs = 0, count = (size_t)g->layers * g->experts;
    ranking r = {.g = g};
    uint8_t *bytes = NULL;
    bool ok = read_header(&input, g, &pairs, err) && (bytes = hr_alloc(pairs, ITEM_BYTES, err)) &&
              hr_input_read(&input, HEADER_BYTES, bytes, pairs * ITEM_BYTES, err) &&
              (r.listed = hr_alloc(count, sizeof *r.listed, err)) &&
              (r.ranked = hr_alloc(count, sizeof *r.ranked, err));
    for (size_t i = 0; ok && i < pairs; i++)
        append(&r, hr_load_le(bytes + i * ITEM_BYTES, 2),
               hr_load_le(bytes + i * ITEM_BYTES + 2, 2));
    for (size_t i = 0; ok && i < count; i++)
        append(&r, i % g->layers, i / g->layers);
    free(r.listed);
    free(bytes);
    hr_input_close(&input);
    return r.ranked;
}

uint8_t *hr_profile_encode(const uint32_t *ranked, const hr_geometry *g, size_t *bytes,
                           hr_error *err) {
    size_t count = (size_t)g->layers * g->experts;
    *bytes = HEADER_BYTES + 2 * count * ITEM_BYTES;
    uint8_t *file = hr_alloc(*bytes, 1, err);
    if (!file) return NULL;
    hr_store_le(file + MAGIC_AT, hr_load_le((const uint8_t *)"STRP", 4), 4);
    hr_store_le(file + VERSION_AT, VERSION, 4);
    hr_store_le(file + LAYERS_AT, g->layers, 4);
    hr_store_le(file + EXPERTS_AT, g->experts, 4);
    hr_store_le(file + SLOTS_AT, count, 4);
    hr_store_le(file + PAIRS_AT, count, 4);
    uint8_t *pairs = file + HEADER_BYTES, *ranks = pairs + count * ITEM_BYTES;
    for (size_t rank = 0; rank < count; rank++) {
        hr_store_le(pairs + rank * ITEM_BYTES, ranked[rank] / g->experts, 2);
        hr_store_le(pairs + rank * ITEM_BYTES + 2, ranked[rank] % g->experts, 2);
        hr_store_le(ranks + (size_t)ranked[rank] * ITEM_BYTES, rank, 4);
    }
    return file;
}
