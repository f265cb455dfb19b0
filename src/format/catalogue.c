#include "format/catalogue.h"

#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "format/pack.h"
#include "format/planes.h"
#include "format/shape.h"

#define DIGITS "0123456789"

struct hr_catalogue {
    const hr_source *source;
    const hr_family *family;
    const hr_pack *pack; /* once it is checked */
    hr_geometry geometry;
    hr_sharded_table ngrams;
    char trunk[HR_MAX_NAME + 1];                 /* in front of every name but the head's */
    char layers[HR_MAX_NAME + sizeof "layers."]; /* in front of a layer's number */
    hr_amend_fn *amend;
    void *amend_user;
    bool is_drafter;
    bool offset_norms;   /* the stored norms lack their 1 */
    bool single_experts; /* some expert is a tensor of its own, and so has a type of its own */
};

/* ---- Names --------------------------------------------------------------------------------- */

/* How this model's files would spell the row, or NULL if they would not. */
static const char *spelling(const hr_catalogue *c, const hr_naming *row) {
    if (row->needs & ~c->family->traits || row->unless & c->family->traits) return NULL;
    return c->source->format == HR_FORMAT_GGUF ? row->gguf : row->folder;
}

typedef struct request {
    int layer;
    const char *name;
    uint32_t expert;
} request;

typedef struct stored_name {
    char text[2 * HR_MAX_NAME];
} stored_name;

static stored_name full_name(const hr_catalogue *c, const hr_naming *row, request r) {
    stored_name out;
    const char *stem = spelling(c, row), *number = strchr(stem, '#');
    bool is_mtp = c->source->format != HR_FORMAT_GGUF && r.layer == (int)c->geometry.layers;
    const char *layers = is_mtp ? "mtp.layers." : c->layers;
    if (is_mtp) r.layer = 0;
    if (is_mtp && strncmp(row->name, "nextn.", strlen("nextn.")) == 0)
        snprintf(out.text, sizeof out.text, "mtp.%s.weight", stem);
    else if (r.layer == HR_NO_LAYER)
        snprintf(out.text, sizeof out.text, "%s%s.weight",
                 row->role == HR_ROLE_HEAD ? "" : c->trunk, stem);
    else if (!number)
        snprintf(out.text, sizeof out.text, "%s%d.%s.weight", layers, r.layer, stem);
    else
        snprintf(out.text, sizeof out.text, "%s%d.%.*s%u%s.weight", layers, r.layer,
                 (int)(number - stem), stem, r.expert, number + 1);
    return out;
}

static const hr_raw_tensor *find_as(const hr_catalogue *c, const hr_naming *row, request r) {
    stored_name name = full_name(c, row, r);
    const hr_raw_tensor *tensor = hr_contents_find(c->source, name.text);
    if (tensor) return tensor;
    *strrchr(name.text, '.') = '\0';
    return hr_contents_find(c->source, name.text);
}

/* Sets *found to the row that matched, or else to the first that might have. */
static const hr_raw_tensor *find(const hr_catalogue *c, request r, const hr_naming **found,
                                 hr_error *err) {
    *found = NULL;
    for (const hr_naming *row = hr_namings; row->name; row++) {
        if (!spelling(c, row) || strcmp(row->name, r.name) != 0) continue;
        const hr_raw_tensor *tensor = find_as(c, row, r);
        if (tensor || !*found) *found = row;
        if (tensor) return tensor;
    }
    hr_set_error(err, HR_ERROR_FORMAT,
                 "%s lacks the tensor %s; download the whole model, or convert it again",
                 c->source->path, *found ? full_name(c, *found, r).text : r.name);
    return NULL;
}

const hr_raw_tensor *hr_catalogue_stored(const hr_catalogue *catalogue, int layer, const char *name,
                                         const hr_naming **row) {
    return find(catalogue, (request){layer, name, 0}, row, NULL);
}

static const hr_raw_tensor *peek(const hr_catalogue *c, int layer, const char *name) {
    const hr_naming *row;
    return find(c, (request){layer, name, 0}, &row, NULL);
}

/* ---- Look-ups ------------------------------------------------------------------------------ */

static hr_fix fix_of(const hr_catalogue *c, hr_role role) {
    if (role == HR_ROLE_NORM && c->offset_norms) return HR_FIX_ADD_ONE;
    if (role == HR_ROLE_LOG_DECAY && c->source->format != HR_FORMAT_GGUF) return HR_FIX_NEGATED_EXP;
    return HR_FIX_NONE;
}

/* The height of a stored matrix that joins two. */
static uint32_t joined_rows(const hr_geometry *g, const hr_naming *row) {
    return strstr(row->name, "indexer") ? (g->index.heads + 1) * g->index.head_size
                                        : g->stream_rank + g->streams;
}

static bool gather_rows(const hr_catalogue *c, const hr_raw_tensor *stored, const hr_naming *row,
                        uint32_t rows, uint32_t cols, hr_tensor *out, hr_error *err) {
    bool joined =
        row->role == HR_ROLE_BOTTOM || (row->role == HR_ROLE_TOP && stored->shape.size[0] != rows);
    uint32_t height = joined ? joined_rows(&c->geometry, row) : rows;
    if (!hr_gather_planes(c->source, stored, (hr_stack){1, height, cols, 0}, out, err))
        return false;
    out->layout.rows = row->role == HR_ROLE_BOTTOM ? height - rows : 0;
    if (out->layout.type == HR_FP8 && out->layout.rows % HR_FP8_TILE)
        return hr_fail(err, HR_ERROR_UNSUPPORTED,
                       "%s: in tensor %s, two matrices share a tile of scales" HR_OTHER_RELEASE,
                       c->source->path, stored->name);
    for (hr_plane p = HR_CODES; p < HR_PLANES; p++)
        out->place[p].offset += hr_plane_bytes(&out->layout, p);
    out->layout.rows = rows;
    return true;
}

void hr_catalogue_set_amender(hr_catalogue *catalogue, hr_amend_fn *amend, void *user) {
    catalogue->amend = amend;
    catalogue->amend_user = user;
}

static bool amend(const hr_catalogue *c, int layer, const char *name, hr_tensor *tensor,
                  hr_error *err) {
    return !c->amend || c->amend(c->amend_user, layer, name, tensor, err);
}

bool hr_catalogue_tensor(const hr_catalogue *catalogue, int layer, const char *name, uint32_t rows,
                         uint32_t cols, hr_tensor *out, hr_error *err) {
    const hr_naming *row;
    const hr_raw_tensor *stored = find(catalogue, (request){layer, name, 0}, &row, err);
    if (!stored || !gather_rows(catalogue, stored, row, rows, cols, out, err)) return false;
    out->fix = fix_of(catalogue, row->role);
    return amend(catalogue, layer, name, out, err);
}

static bool take_half(const hr_catalogue *c, const hr_raw_tensor *stored, bool second,
                      hr_tensor *tensor, hr_error *err) {
    tensor->layout.rows /= 2;
    if (tensor->layout.type == HR_FP8 && tensor->layout.rows % HR_FP8_TILE)
        return hr_fail(err, HR_ERROR_UNSUPPORTED,
                       "%s: in tensor %s, gate and up share a tile of scales" HR_OTHER_RELEASE,
                       c->source->path, stored->name);
    for (hr_plane p = HR_CODES; second && p < HR_PLANES; p++)
        tensor->place[p].offset += hr_plane_bytes(&tensor->layout, p);
    return true;
}

static bool gather_expert(const hr_catalogue *c, request r, uint32_t rows, uint32_t cols,
                          hr_tensor *out, hr_error *err) {
    const hr_naming *row;
    const hr_raw_tensor *stored = find(c, r, &row, err);
    if (!stored) return false;
    bool fused = row->role == HR_ROLE_FIRST_HALF || row->role == HR_ROLE_SECOND_HALF;
    hr_stack stack = {c->geometry.experts, fused ? 2 * rows : rows, cols, r.expert};
    if (row->role == HR_ROLE_ONE_EXPERT) stack = (hr_stack){1, rows, cols, 0};
    return hr_gather_planes(c->source, stored, stack, out, err) &&
           (!fused || take_half(c, stored, row->role == HR_ROLE_SECOND_HALF, out, err));
}

static const char *const part_names[] = {"ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"};

static bool find_expert(const hr_catalogue *catalogue, int layer, const char *name, uint32_t expert,
                        uint32_t rows, uint32_t cols, hr_tensor *out, hr_error *err) {
    assert(expert < catalogue->geometry.experts);
    if (!gather_expert(catalogue, (request){layer, name, expert}, rows, cols, out, err))
        return false;
    for (hr_expert_part part = HR_GATE; catalogue->pack && part < HR_EXPERT_PARTS; part++)
        if (strcmp(name, part_names[part]) == 0)
            hr_pack_place(catalogue->pack, layer, expert, part, out);
    if (!catalogue->single_experts && layer < (int)catalogue->geometry.layers) return true;
    hr_tensor first;
    if (!gather_expert(catalogue, (request){layer, name, 0}, rows, cols, &first, err)) return false;
    if (first.layout.type == out->layout.type && first.layout.scale_type == out->layout.scale_type)
        return true;
    return hr_fail(err, HR_ERROR_UNSUPPORTED,
                   "%s: in layer %d, expert %u is not of the type of expert 0" HR_OTHER_RELEASE,
                   catalogue->source->path, layer, expert);
}

bool hr_catalogue_expert(const hr_catalogue *catalogue, int layer, const char *name,
                         uint32_t expert, uint32_t rows, uint32_t cols, hr_tensor *out,
                         hr_error *err) {
    return find_expert(catalogue, layer, name, expert, rows, cols, out, err) &&
           amend(catalogue, layer, name, out, err);
}

bool hr_catalogue_expert_parts(const hr_catalogue *catalogue, int layer, uint32_t expert,
                               hr_tensor parts[HR_EXPERT_PARTS], hr_error *err) {
    const hr_geometry *g = &catalogue->geometry;
    for (size_t part = 0; part < HR_EXPERT_PARTS; part++) {
        uint32_t rows = part == HR_DOWN ? g->width : g->ffn_width;
        uint32_t cols = part == HR_DOWN ? g->ffn_width : g->width;
        if (!hr_catalogue_expert(catalogue, layer, part_names[part], expert, rows, cols,
                                 &parts[part], err))
            return false;
    }
    return true;
}

/* ---- Tensors that would be ignored --------------------------------------------------------- */

/* What follows `pattern` at the start of `name`, or NULL. A '#' stands for a number. */
static const char *after(const char *name, const char *pattern) {
    for (; *pattern; pattern++) {
        size_t length = *pattern == '#' ? strspn(name, DIGITS) : *name == *pattern;
        if (!length) return NULL;
        name += length;
    }
    return name;
}

static bool is_known_ending(const char *ending) {
    /* Activations are not quantised to FP8, so their scale is not missed. */
    static const char *const endings[] = {
        "", ".weight", ".scales", ".biases", ".weight_scale_inv", "_scale_inv", ".input_scale",
    };
    for (size_t i = 0; i < HR_COUNT(endings); i++)
        if (strcmp(ending, endings[i]) == 0) return true;
    return false;
}

static const hr_naming *naming_of(const hr_catalogue *c, const char *name_in_layer) {
    for (const hr_naming *row = hr_namings; row->name; row++) {
        const char *stem = spelling(c, row), *ending = stem ? after(name_in_layer, stem) : NULL;
        if (ending && is_known_ending(ending)) return row;
    }
    return NULL;
}

/* A family with streams has no norms in front of its blocks, and n-grams in one layer at most. */
static bool suits_streams(const hr_catalogue *c, const hr_naming *row, const char *rest,
                          unsigned long layer) {
    const hr_ngram_shape *ngram = &c->geometry.ngram;
    if (after(rest, "ple"))
        return c->is_drafter || (ngram->order && layer == ngram->layer &&
                                 (row || after(rest, "ple.ple_embedding.")));
    return row && strcmp(row->name, "attn_norm") != 0 && strcmp(row->name, "ffn_norm") != 0;
}

/* A bias or a layer that nobody asks for would give wrong text in silence. Layers from
 * geometry.layers up to `stored_layers` are drafters, which have tensors of their own. */
static bool survey_tensor(hr_catalogue *c, const char *name, double stored_layers, hr_error *err) {
    size_t prefix = strlen(c->layers);
    const char *rest = strncmp(name, c->layers, prefix) == 0 ? after(name + prefix, "#.") : NULL;
    bool used = !hr_ends_with(name, "lm_head.bias") && strcmp(name, "output.bias") != 0;
    if (rest) {
        unsigned long layer = strtoul(name + prefix, NULL, 10);
        if ((double)layer >= stored_layers)
            return hr_fail(err, HR_ERROR_FORMAT,
                           "%s has the tensor %s, but its %s gives only %u layers" HR_FETCH_AGAIN,
                           c->source->path, name, c->source->config ? "config.json" : "metadata",
                           c->geometry.layers);
        const hr_naming *row = naming_of(c, rest);
        c->single_experts |= row && row->role == HR_ROLE_ONE_EXPERT;
        used = (c->geometry.streams ? suits_streams(c, row, rest, layer) : row != NULL) ||
               layer >= c->geometry.layers || hr_ends_with(rest, "rotary_emb.inv_freq");
    }
    return used || hr_fail(err, HR_ERROR_UNSUPPORTED,
                           "%s has the tensor %s, which is not supported in a %s model; use "
                           "another release or another model",
                           c->source->path, name, c->geometry.architecture);
}

static bool survey(hr_catalogue *c, hr_settings *settings) {
    double stored_layers = c->geometry.layers + hr_setting_number(settings, "nextn_predict_layers",
                                                                  "num_nextn_predict_layers", 0);
    for (size_t i = 0; i < c->source->tensor_count && !settings->failed; i++)
        if (!survey_tensor(c, c->source->tensors[i].name, stored_layers, settings->err))
            return false;
    return !settings->failed;
}

/* ---- Opening ------------------------------------------------------------------------------- */

/* Exports differ in how deep they nest the text model. Its embedding shows where it is. */
static void find_prefixes(hr_catalogue *c) {
    static const char embedding[] = "embed_tokens.weight";
    bool gguf = c->source->format == HR_FORMAT_GGUF;
    snprintf(c->trunk, sizeof c->trunk, "%s", gguf ? "" : "model.");
    for (size_t i = 0; !gguf && i < c->source->tensor_count; i++) {
        const char *name = c->source->tensors[i].name;
        if (!hr_ends_with(name, embedding) || strstr(name, "mtp.")) continue;
        snprintf(c->trunk, sizeof c->trunk, "%.*s", (int)(strlen(name) - strlen(embedding)), name);
        break;
    }
    snprintf(c->layers, sizeof c->layers, "%s%s", c->trunk, gguf ? "blk." : "layers.");
}

/* llama.cpp's converter may write a full_attention_interval of 4 whatever the model has. */
static void find_gguf_mixers(hr_catalogue *c) {
    for (int layer = 0; layer < (int)c->geometry.layers; layer++)
        if (peek(c, layer, "ssm_conv1d")) c->geometry.mixer[layer] = HR_MIXER_DELTA;
}

/* No key says that Gemma's global layers use their keys as values. */
static void find_gguf_values(hr_catalogue *c) {
    hr_geometry *g = &c->geometry;
    for (int layer = 0; layer < (int)(g->layers - g->borrowing_layers); layer++)
        g->keys_are_values[layer] = c->family->traits & HR_HAS_POST_NORMS &&
                                    g->mixer[layer] == HR_MIXER_ATTENTION &&
                                    !peek(c, layer, "attn_v");
}

/* mlx-lm adds the 1 to the norms in the step that turns a convolution into [channels, taps, 1]. */
static bool has_offset_norms(const hr_catalogue *c) {
    if (!(c->family->traits & HR_HAS_OFFSET_NORMS) || c->source->format == HR_FORMAT_GGUF)
        return false;
    for (int layer = 0; layer < (int)c->geometry.layers; layer++) {
        const hr_raw_tensor *conv = peek(c, layer, "ssm_conv1d");
        if (conv) return conv->shape.size[2] != 1;
    }
    return c->source->format == HR_FORMAT_HF;
}

static bool settle_norms(hr_catalogue *c, hr_error *err) {
    hr_norms told = c->source->norms;
    c->offset_norms = told ? told == HR_NORMS_RAW : has_offset_norms(c);
    if (told)
        return c->family->traits & HR_HAS_OFFSET_NORMS ||
               hr_fail(err, HR_ERROR_ARGUMENT, "%s models store their norms one way; drop --norms",
                       c->geometry.architecture);
    bool from_mlx = c->source->config && !c->offset_norms;
    return !(c->geometry.streams && from_mlx) || hr_guess_norms(c->source, &c->offset_norms, err);
}

/* Pruned releases may keep the settings of the whole model, so the router counts the experts. */
static bool read_streams(hr_catalogue *c, hr_settings *settings) {
    hr_geometry *g = &c->geometry;
    const hr_raw_tensor *router = peek(c, c->is_drafter ? (int)g->layers : 0, "ffn_gate_inp");
    const hr_raw_tensor *norm = peek(c, HR_NO_LAYER, "output_norm");
    if (router && router->shape.size[0] >= g->experts_used)
        g->experts = HR_MIN(g->experts, router->shape.size[0]);
    /* A drafter needs no table, and a GGUF of it alone does not show the trunk's layers. */
    if (!c->is_drafter || settings->config) hr_read_streams(settings, g);
    if (c->is_drafter) return !settings->failed;
    if (norm) hr_settings_refuse(settings, "a norm in front of the head (%s)", norm->name);
    return !settings->failed && hr_read_ngrams(settings, c->layers, g, &c->ngrams);
}

/* A stored head is always used. One that config.json calls for must not be missed in silence. */
static bool has_tied_head(const hr_catalogue *c, const hr_settings *settings) {
    if (peek(c, HR_NO_LAYER, "output")) return false;
    const json_t *outer = json_object_get(c->source->config, "tie_word_embeddings");
    const json_t *inner = hr_setting_json(settings, "tie_word_embeddings");
    return json_is_true(outer) || json_is_true(inner) ||
           !(json_is_false(outer) || json_is_false(inner));
}

/* A GGUF's vocabulary is as long as its embedding. */
static bool check_embedding(hr_catalogue *c, hr_error *err) {
    hr_geometry *g = &c->geometry;
    const hr_naming *row;
    const hr_raw_tensor *stored = find(c, (request){HR_NO_LAYER, "token_embd", 0}, &row, err);
    if (!stored) return false;
    if (c->source->format == HR_FORMAT_GGUF)
        g->vocabulary = HR_MAX(1, HR_MIN(stored->shape.size[0], HR_MAX_VOCABULARY));
    hr_tensor unused;
    return hr_catalogue_tensor(c, HR_NO_LAYER, "token_embd", g->vocabulary, g->width, &unused, err);
}

static bool check_last_layer(const hr_catalogue *c, hr_error *err) {
    const hr_geometry *g = &c->geometry;
    hr_tensor unused;
    return hr_catalogue_tensor(c, (int)g->layers - 1, g->streams ? "hc_attn_norm" : "attn_norm", 1,
                               HR_MAX(g->streams, 1) * g->width, &unused, err);
}

static bool read_catalogue(hr_catalogue *c, hr_error *err) {
    hr_settings settings;
    if (!hr_settings_open(&settings, c->source, err)) return false;
    c->family = settings.family;
    hr_read_geometry(&settings, &c->geometry);
    if (settings.failed) return false;
    find_prefixes(c);
    if (c->source->format == HR_FORMAT_GGUF) find_gguf_mixers(c);
    if (c->source->format == HR_FORMAT_GGUF) find_gguf_values(c);
    if (c->family->traits & HR_HAS_STREAMS && !read_streams(c, &settings)) return false;
    if (c->source->table.name && !c->ngrams.count)
        return hr_fail(err, HR_ERROR_ARGUMENT, "%s has no use for an n-gram table; drop --table",
                       c->source->path);
    if (!settle_norms(c, err)) return false;
    c->geometry.tied_head = has_tied_head(c, &settings);
    return survey(c, &settings) && ((c->is_drafter && !c->geometry.target_width) ||
                                    (check_embedding(c, err) && check_last_layer(c, err)));
}

static hr_catalogue *open_catalogue(const hr_source *source, bool is_drafter, hr_error *err) {
    hr_catalogue *catalogue = hr_alloc(1, sizeof *catalogue, err);
    if (!catalogue) return NULL;
    catalogue->source = source;
    catalogue->is_drafter = is_drafter;
    if (read_catalogue(catalogue, err) &&
        (!source->pack || hr_pack_check(source, catalogue, err))) {
        catalogue->pack = source->pack;
        return catalogue;
    }
    hr_catalogue_close(catalogue);
    return NULL;
}

hr_catalogue *hr_catalogue_open(const hr_source *source, hr_error *err) {
    return open_catalogue(source, false, err);
}

hr_catalogue *hr_catalogue_open_drafter(const hr_source *source, hr_error *err) {
    return open_catalogue(source, true, err);
}

const char *hr_catalogue_path(const hr_catalogue *catalogue) {
    return catalogue->source->path;
}

bool hr_catalogue_has(const hr_catalogue *catalogue, int layer, const char *name) {
    return peek(catalogue, layer, name);
}

/* A head that was left whole when the trunk was pruned is of no use. */
bool hr_catalogue_has_mtp(const hr_catalogue *catalogue) {
    uint32_t layer = catalogue->geometry.layers;
    const hr_raw_tensor *router = peek(catalogue, (int)layer, "ffn_gate_inp");
    return layer < HR_MAX_LAYERS && peek(catalogue, (int)layer, "nextn.enorm") &&
           !(router && router->shape.size[0] > catalogue->geometry.experts);
}

void hr_catalogue_close(hr_catalogue *catalogue) {
    if (catalogue) free(catalogue->ngrams.shards);
    free(catalogue);
}

const hr_geometry *hr_catalogue_geometry(const hr_catalogue *catalogue) {
    return &catalogue->geometry;
}

const hr_sharded_table *hr_catalogue_ngrams(const hr_catalogue *catalogue) {
    return &catalogue->ngrams;
}
