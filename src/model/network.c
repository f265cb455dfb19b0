#include "model/network.h"

#include <stdlib.h>
#include <string.h>

#include "model/blocks.h"

static const struct {
    const char *architecture;
    const hr_family *family;
} families[] = {
    {"llama", &hr_llama_family},      {"granite", &hr_llama_family},
    {"granitemoe", &hr_llama_family}, {"qwen3", &hr_qwen3_family},
    {"qwen3moe", &hr_qwen3_family},   {"qwen35", &hr_qwen35_family},
    {"qwen35moe", &hr_qwen35_family}, {"qwen4exp", &hr_qwen4exp_family},
    {"gemma4", &hr_gemma4_family},
};

static void *layer_at(const hr_network *network, size_t index) {
    return network->layers + index * network->family->layer_bytes;
}

bool hr_network_build(hr_network *network, const hr_catalogue *catalogue, hr_store *store,
                      hr_error *err) {
    const hr_geometry *g = hr_catalogue_geometry(catalogue);
    *network = (hr_network){.geometry = g};
    for (size_t i = 0; i < HR_COUNT(families); i++)
        if (strcmp(families[i].architecture, g->architecture) == 0)
            network->family = families[i].family;
    if (g->target_width)
        return hr_fail(err, HR_ERROR_UNSUPPORTED,
                       "a %s model only drafts for another; give it with --draft-model",
                       g->architecture);
    if (!network->family)
        return hr_fail(err, HR_ERROR_UNSUPPORTED, "this build cannot run %s models",
                       g->architecture);
    const hr_family *family = network->family;
    if (!(network->layers = hr_alloc(g->layers, family->layer_bytes, err)) ||
        (family->ends_bytes && !(network->ends = hr_alloc(1, family->ends_bytes, err))))
        return false;

    hr_builder b = {
        .catalogue = catalogue, .geometry = g, .store = store, .weights = &store->weights};
    for (b.layer = 0; b.layer < (int)g->layers; b.layer++)
        family->declare(&b, layer_at(network, (size_t)b.layer));
    b.layer = HR_NO_LAYER;
    if (family->declare_ends) family->declare_ends(&b, network->ends);
    if (!family->leave) network->norm = hr_declare_vector(&b, "output_norm", g->width);
    if (!g->tied_head) {
        network->head = hr_declare_matrix(&b, "output", g->vocabulary, g->width);
        b.weights = &store->tables;
    }
    network->embedding = hr_declare_matrix(&b, "token_embd", g->vocabulary, g->width);
    if (g->tied_head) network->head = network->embedding;
    if (b.error.status != HR_OK && err) *err = b.error;
    return b.error.status == HR_OK;
}

void hr_network_free(hr_network *network) {
    free(network->layers);
    free(network->ends);
    free(network->drafter);
}

static void finish_layer(hr_pass *pass, uint32_t index, hr_buffer x) {
    hr_pass_enter(pass, HR_PHASE_OTHER);
    pass->backend->check(pass, x, (int)index);
    if (hr_pass_live(pass) && pass->layer_done && !pass->layer_done(pass->user, index))
        hr_set_error(&pass->error, HR_ERROR_CANCELLED, "reading the prompt was cancelled");
}

static void keep_wanted(hr_pass *pass, hr_buffer *rows) {
    pass->backend->keep_wanted(pass, *rows);
    rows->rows = pass->batch.wanted_count;
}

static hr_buffer embed(const hr_network *network, hr_pass *pass) {
    hr_buffer x = hr_pass_buffer(pass, pass->batch.rows, network->geometry->width);
    hr_pass_enter(pass, HR_PHASE_EMBED);
    pass->backend->embed(pass, network->embedding, network->geometry->embedding_scale, x);
    for (uint32_t i = 0; i < pass->batch.insert_count; i++) {
        const hr_insert *insert = &pass->batch.inserts[i];
        pass->backend->columns(pass, hr_buffer_rows(x, insert->first_row, insert->rows.rows), 0,
                               insert->rows, 0, x.width);
    }
    return x;
}

uint32_t hr_network_hidden_width(const hr_network *network) {
    const hr_geometry *g = network->geometry;
    return network->drafter ? HR_MAX(g->streams, 1) * g->width : 0;
}

/* `x` has every row if the drafter follows them, else the wanted ones. */
static void inform_drafter(const hr_network *network, hr_pass *pass, hr_buffer embedded,
                           hr_buffer x) {
    size_t mark = pass->used;
    hr_pass_hold_phase(pass, HR_PHASE_DRAFT);
    hr_buffer hidden = network->norm ? hr_run_norm(pass, network->geometry, network->norm, x) : x;
    if (network->drafter->follow) {
        hr_buffer before = hr_pass_buffer(pass, hidden.rows, hidden.width);
        pass->backend->hidden_before(pass, hidden, before);
        network->drafter->follow(network, pass, embedded, before);
    }
    pass->backend->keep_hidden(pass, hidden, !network->drafter->follow);
    hr_pass_release_phase(pass);
    pass->used = mark;
}

void hr_network_draft(const hr_network *network, hr_pass *pass, hr_shortlist shortlist) {
    hr_pass_hold_phase(pass, HR_PHASE_DRAFT);
    pass->backend->begin(pass);
    hr_buffer before = hr_pass_buffer(pass, pass->batch.rows, hr_network_hidden_width(network));
    pass->backend->hidden_before(pass, before, before);
    hr_draft_rows next = network->drafter->step(network, pass, embed(network, pass), before);
    pass->backend->keep_hidden(pass, next.hidden, false);
    shortlist.input = next.input;
    shortlist.head = next.head;
    pass->backend->likeliest(pass, &shortlist);
    pass->backend->finish(pass);
    hr_pass_release_phase(pass);
}

hr_buffer hr_network_trunk(const hr_network *network, hr_pass *pass) {
    const hr_geometry *g = network->geometry;
    bool followed = network->drafter && network->drafter->follow;
    hr_buffer x = embed(network, pass), embedded = {0};
    if (followed) {
        embedded = hr_pass_buffer(pass, x.rows, x.width);
        pass->backend->columns(pass, embedded, 0, x, 0, x.width);
    }
    pass->aside = (hr_buffer){0};
    if (network->family->enter) x = network->family->enter(pass, g, network->ends, x);

    size_t mark = pass->used;
    for (uint32_t i = 0; i < g->layers; i++) {
        network->family->mix(pass, g, i, layer_at(network, i), x);
        pass->used = mark;
        /* No later layer looks across rows. */
        if (i == g->layers - g->borrowing_layers - 1 && !followed) {
            keep_wanted(pass, &x);
            if (pass->aside.width) keep_wanted(pass, &pass->aside);
        }
        network->family->feed(pass, g, i, layer_at(network, i), x);
        pass->used = mark;
        finish_layer(pass, i, x);
    }
    if (network->drafter) inform_drafter(network, pass, embedded, x);
    if (followed) keep_wanted(pass, &x);
    return x;
}

hr_buffer hr_network_head(const hr_network *network, hr_pass *pass, hr_buffer hidden) {
    const hr_geometry *g = network->geometry;
    if (network->family->leave) hidden = network->family->leave(pass, g, network->ends, hidden);
    hr_input input = {.rows = hidden, .norm = network->norm, .epsilon = g->norm_epsilon};
    hr_projection logits = {.weight = network->head,
                            .out = hr_pass_buffer(pass, hidden.rows, g->vocabulary),
                            .scale = g->logit_scale};
    hr_pass_enter(pass, HR_PHASE_HEAD);
    pass->backend->project(pass, &input, &logits, 1);
    pass->backend->check(pass, logits.out, HR_NO_LAYER);
    if (g->logit_cap > 0) pass->backend->cap(pass, logits.out, g->logit_cap);
    return logits.out;
}
