/* The multi-token prediction head: one more layer of the model's own family, between the family's
 * stages that fuse its two inputs and that lead to the trunk's head. */
#include <string.h>

#include "model/blocks.h"
#include "model/network.h"

typedef struct mtp {
    hr_drafter drafter;
    void *stages, *layer;
    max_align_t room[]; /* for those two */
} mtp;

static hr_buffer mix(const hr_network *network, hr_pass *pass, hr_buffer embedded,
                     hr_buffer hidden) {
    const mtp *w = (const mtp *)network->drafter;
    const hr_geometry *g = network->geometry;
    hr_buffer x = network->family->mtp->fuse(pass, g, w->stages, embedded, hidden);
    size_t mark = pass->used;
    network->family->mix(pass, g, g->layers, w->layer, x);
    pass->used = mark;
    return x;
}

static void follow(const hr_network *network, hr_pass *pass, hr_buffer embedded, hr_buffer hidden) {
    pass->only_appends = true;
    mix(network, pass, embedded, hidden);
    pass->only_appends = false;
}

static hr_draft_rows step(const hr_network *network, hr_pass *pass, hr_buffer embedded,
                          hr_buffer hidden) {
    const mtp *w = (const mtp *)network->drafter;
    const hr_geometry *g = network->geometry;
    hr_buffer x = mix(network, pass, embedded, hidden);
    size_t mark = pass->used;
    network->family->feed(pass, g, g->layers, w->layer, x);
    pass->used = mark;
    hr_buffer last = network->family->mtp->leave(pass, g, w->stages, x);
    return (hr_draft_rows){network->family->leave ? x : last, {.rows = last}, network->head};
}

bool hr_mtp_fits(const hr_network *network, const hr_catalogue *catalogue) {
    const hr_geometry *a = network->geometry, *b = hr_catalogue_geometry(catalogue);
    return network->family->mtp && hr_catalogue_has_mtp(catalogue) &&
           strcmp(a->architecture, b->architecture) == 0 && a->layers == b->layers &&
           a->width == b->width && a->experts == b->experts && a->ffn_width == b->ffn_width;
}

void hr_declare_mtp(hr_network *network, hr_builder *b) {
    const hr_family *family = network->family;
    const hr_geometry *g = network->geometry;
    if (!hr_mtp_fits(network, b->catalogue)) {
        hr_set_error(&b->error, HR_ERROR_UNSUPPORTED, "%s has %s", hr_catalogue_path(b->catalogue),
                     hr_catalogue_has_mtp(b->catalogue)
                         ? "the MTP head of another model; use the one released with this model"
                         : "no MTP head; name one with --draft-model, or use --draft lookup");
        return;
    }
    size_t layer_at = hr_round_up(family->mtp->bytes, sizeof(max_align_t));
    mtp *w = hr_alloc(1, sizeof *w + layer_at + family->layer_bytes, &b->error);
    if (!w) return;
    *w = (mtp){{step, follow}, w->room, (uint8_t *)w->room + layer_at};
    network->drafter = &w->drafter;
    b->layer = (int)g->layers;
    family->mtp->declare(b, w->stages);
    family->declare(b, w->layer);
    if (g->experts && b->error.status == HR_OK)
        hr_cache_add_layer(b->store->cache, b->catalogue, b->layer, b->first_file, &b->error);
}
