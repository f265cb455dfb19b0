/* What this room's tests share: a scratch folder, and a walk over all that a forward pass asks. */
#ifndef HR_TESTS_FORMAT_MODELS_H
#define HR_TESTS_FORMAT_MODELS_H

#include "unit.h"

#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "format/catalogue.h"

#define MODELS FIXTURES "/models/"

typedef struct path {
    char text[1024];
} path;

static inline path join(const char *folder, const char *name) {
    path out;
    assert_in_range(snprintf(out.text, sizeof out.text, "%s/%s", folder, name), 0,
                    sizeof out.text - 1);
    return out;
}

/* The test's state is the path of an empty folder. */
#define scratch_test(test) cmocka_unit_test_setup_teardown(test, make_scratch, remove_scratch)

static inline int make_scratch(void **state) {
    const char *parent = getenv("TMPDIR");
    *state = strdup(join(parent ? parent : P_tmpdir, "headrace-XXXXXX").text);
    return mkdtemp(*state) ? 0 : -1;
}

static inline int remove_scratch(void **state) {
    DIR *folder = opendir(*state);
    for (const struct dirent *entry; folder && (entry = readdir(folder));)
        unlinkat(dirfd(folder), entry->d_name, 0);
    if (folder) closedir(folder);
    int status = rmdir(*state);
    free(*state);
    return status;
}

static inline void write_file(const char *folder, const char *name, const void *data,
                              size_t bytes) {
    FILE *file = fopen(join(folder, name).text, "wb");
    assert_non_null(file);
    assert_int_equal(fwrite(data, 1, bytes, file), bytes);
    assert_int_equal(fclose(file), 0);
}

static inline uint8_t *read_part(const char *name, uint64_t offset, size_t bytes) {
    FILE *file = fopen(name, "rb");
    assert_non_null(file);
    uint8_t *data = malloc(bytes + 1);
    assert_int_equal(fseek(file, (long)offset, SEEK_SET), 0);
    assert_int_equal(fread(data, 1, bytes, file), bytes);
    fclose(file);
    return data;
}

static inline void link_file(const char *folder, const char *from, const char *name) {
    assert_int_equal(symlink(join(from, name).text, join(folder, name).text), 0);
}

typedef struct model {
    hr_source *source;
    hr_catalogue *catalogue;
    const hr_geometry *geometry;
    hr_error err;
} model;

/* Close it whatever this returns. */
static inline bool open_model(model *m, const char *where) {
    *m = (model){0};
    m->source = hr_source_open(where, &m->err);
    if (m->source) m->catalogue = hr_catalogue_open(m->source, &m->err);
    if (m->catalogue) m->geometry = hr_catalogue_geometry(m->catalogue);
    return m->catalogue != NULL;
}

static inline void close_model(model *m) {
    hr_catalogue_close(m->catalogue);
    hr_source_close(m->source);
}

typedef struct wanted {
    bool needed;
    const char *name;
    uint32_t rows, cols;
    int layer;
    uint32_t expert;
} wanted;

static inline bool look_up(model *m, const wanted *w, hr_tensor *out) {
    if (strstr(w->name, "_exps"))
        return hr_catalogue_expert(m->catalogue, w->layer, w->name, w->expert, w->rows, w->cols,
                                   out, &m->err);
    return hr_catalogue_tensor(m->catalogue, w->layer, w->name, w->rows, w->cols, out, &m->err);
}

typedef bool visit_fn(model *m, const wanted *w);

static inline bool walk_layer(model *m, int layer, visit_fn *visit) {
    const hr_geometry *g = m->geometry;
    const hr_attention_shape *a = &g->attention;
    const hr_delta_shape *d = &g->delta;
    bool global = layer == HR_NO_LAYER, delta = !global && g->mixer[layer] == HR_MIXER_DELTA;
    bool attention = !global && !delta, qk_norm = attention && strstr(g->architecture, "qwen3");
    bool dense = !global && !g->experts, routed = !global && g->experts;
    bool shared = !global && g->shared_width;
    uint32_t q = a->heads * a->head_size, kv = a->kv_heads * a->head_size, width = g->width;
    uint32_t v = d->value_heads * d->value_size, qkv = 2 * d->key_heads * d->key_size + v;
    // clang-format off
#define WANT(needed, name, rows, cols) {needed, name, rows, cols, layer, 0}
    wanted all[] = {
        WANT(global, "token_embd", g->vocabulary, width), WANT(global, "output_norm", 1, width),
        WANT(global && !g->tied_head, "output", g->vocabulary, width),
        WANT(!global, "attn_norm", 1, width), WANT(!global, "ffn_norm", 1, width),
        WANT(attention, "attn_q", d->conv ? 2 * q : q, width),
        WANT(attention, "attn_k", kv, width), WANT(attention, "attn_v", kv, width),
        WANT(attention, "attn_output", width, q),
        WANT(qk_norm, "attn_q_norm", 1, a->head_size), WANT(qk_norm, "attn_k_norm", 1, a->head_size),
        WANT(delta, "attn_qkv", qkv, width), WANT(delta, "attn_gate", v, width),
        WANT(delta, "ssm_alpha", d->value_heads, width), WANT(delta, "ssm_a", 1, d->value_heads),
        WANT(delta, "ssm_beta", d->value_heads, width), WANT(delta, "ssm_conv1d", qkv, d->conv),
        WANT(delta, "ssm_dt.bias", 1, d->value_heads), WANT(delta, "ssm_norm", 1, d->value_size),
        WANT(delta, "ssm_out", width, v),
        WANT(dense, "ffn_gate", g->ffn_width, width), WANT(dense, "ffn_up", g->ffn_width, width),
        WANT(dense, "ffn_down", width, g->ffn_width),
        WANT(routed, "ffn_gate_inp", g->experts, width),
        WANT(routed, "ffn_gate_exps", g->ffn_width, width),
        WANT(routed, "ffn_up_exps", g->ffn_width, width),
        WANT(routed, "ffn_down_exps", width, g->ffn_width),
        WANT(shared, "ffn_gate_inp_shexp", 1, width),
        WANT(shared, "ffn_gate_shexp", g->shared_width, width),
        WANT(shared, "ffn_up_shexp", g->shared_width, width),
        WANT(shared, "ffn_down_shexp", width, g->shared_width),
    };
#undef WANT
    // clang-format on
    for (wanted *w = all; w < all + HR_COUNT(all); w++)
        for (; w->needed && w->expert < (strstr(w->name, "_exps") ? g->experts : 1); w->expert++)
            if (!visit(m, w)) return false;
    return true;
}

static inline bool walk_model(model *m, visit_fn *visit) {
    for (int layer = HR_NO_LAYER; layer < (int)m->geometry->layers; layer++)
        if (!walk_layer(m, layer, visit)) return false;
    return true;
}

/* A visit that holds a successful look-up to the promises of catalogue.h. */
static inline bool check_promises(model *m, const wanted *w) {
    hr_tensor tensor;
    if (!look_up(m, w, &tensor)) return false;
    const hr_layout *layout = &tensor.layout;
    assert_true(layout->rows == w->rows && layout->cols == w->cols);
    assert_int_equal(layout->cols % hr_types[layout->type].block, 0);
    for (hr_plane p = HR_CODES; p < hr_types[layout->type].planes; p++) {
        uint64_t bytes;
        assert_true(tensor.place[p].file < hr_source_file_count(m->source));
        hr_source_file(m->source, tensor.place[p].file, &bytes);
        assert_in_range(tensor.place[p].offset + hr_plane_bytes(layout, p), 1, bytes);
    }
    return true;
}

#endif
