/* The mixes have llama.cpp's names and numbers, and spend their bits where its own do. */
#include "format/mix.h"

#include <fnmatch.h>
#include <stdio.h>
#include <string.h>

#include "format/settings.h"

enum { UNNAMED_MIX = 1024 };

typedef enum layers {
    NONE,
    EARLY,  /* the first eighth */
    SPREAD, /* the first and last eighths, and every third between */
    ALL,
} layers;

typedef struct raise {
    layers where;
    hr_type type;
} raise;

typedef struct mix {
    const char *name;
    uint32_t number;
    hr_type base;
    raise values, down, out;
} mix;

// clang-format off
#define PLAIN(type, id) {.name = #type, .number = (id), .base = HR_##type}
static const mix mixes[] = {
    PLAIN(F32, 0),     PLAIN(F16, 1),    PLAIN(BF16, 32),   PLAIN(Q8_0, 7),    PLAIN(Q6_K, 18),
    PLAIN(Q5_1, 9),    PLAIN(Q5_0, 8),   PLAIN(Q5_K, 16),   PLAIN(Q4_1, 3),    PLAIN(Q4_0, 2),
    PLAIN(Q4_K, 14),   PLAIN(IQ4_NL, 25), PLAIN(IQ4_XS, 30), PLAIN(MXFP4, 38), PLAIN(Q3_K, 11),
    PLAIN(Q2_K, 21),   PLAIN(Q2_0, 41),
    /*                      attn_v, attn_qkv   ffn_down           attn_output */
    {"Q5_K_M", 17, HR_Q5_K, {SPREAD, HR_Q6_K}, {SPREAD, HR_Q6_K}, {0}},
    {"Q5_K_S", 16, HR_Q5_K, {0},               {0},               {0}},
    {"Q4_K_M", 15, HR_Q4_K, {SPREAD, HR_Q6_K}, {SPREAD, HR_Q6_K}, {0}},
    {"Q4_K_S", 14, HR_Q4_K, {EARLY, HR_Q5_K},  {EARLY, HR_Q5_K},  {0}},
    {"Q3_K_L", 13, HR_Q3_K, {ALL, HR_Q5_K},    {ALL, HR_Q5_K},    {ALL, HR_Q5_K}},
    {"Q3_K_M", 12, HR_Q3_K, {ALL, HR_Q4_K},    {ALL, HR_Q4_K},    {ALL, HR_Q4_K}},
    {"Q3_K_S", 11, HR_Q3_K, {0},               {0},               {0}},
    {"Q2_K_M", 10, HR_Q2_K, {ALL, HR_Q4_K},    {ALL, HR_Q3_K},    {ALL, HR_Q3_K}},
    {"Q2_K_S", 21, HR_Q2_K, {ALL, HR_Q4_K},    {EARLY, HR_Q4_K},  {0}},
};
// clang-format on

static bool is_plain(const mix *m) {
    return strcmp(m->name, hr_types[m->base].name) == 0;
}

static const mix *find_mix(const char *flag, hr_span name, bool plain, hr_error *err) {
    char known[256] = "";
    for (const mix *m = mixes; m < mixes + HR_COUNT(mixes); m++) {
        if (plain && !is_plain(m)) continue;
        if (hr_span_is(name, m->name)) return m;
        snprintf(known + strlen(known), sizeof known - strlen(known), "%s%s", *known ? ", " : "",
                 m->name);
    }
    hr_set_error(err, HR_ERROR_ARGUMENT, "%s cannot be \"%.*s\"; use one of %s", flag,
                 HR_SHOWN(name), known);
    return NULL;
}

static hr_span whole(const char *text) {
    return (hr_span){text, strlen(text)};
}

bool hr_check_mix(const char *flag, const char *name, hr_error *err) {
    return find_mix(flag, whole(name), false, err);
}

uint32_t hr_mix_number(const char *name) {
    const mix *m = find_mix("", whole(name), false, NULL);
    return m ? m->number : UNNAMED_MIX;
}

/* llama.cpp multiplies by a folder's small tensors only as F32. */
hr_type hr_kept_type(const hr_listed *tensor) {
    hr_type stored = tensor->first.layout.type;
    if (tensor->kind == HR_KIND_ROUTER && !hr_type_is_float(stored)) return HR_F32;
    if (tensor->catalogue_name && !hr_is_quantizable(tensor)) return HR_F32;
    return hr_types[stored].gguf_id >= 0 ? stored : HR_F16;
}

/* The type itself if its blocks divide the rows, or else the nearest that does. */
static hr_type type_for_rows(hr_type type, const hr_listed *t) {
    if (t->cols % hr_types[type].block == 0) return type;
    if (t->cols % hr_types[HR_Q8_0].block) return hr_kept_type(t) == HR_BF16 ? HR_BF16 : HR_F16;
    switch (type) {
    case HR_Q6_K: return HR_Q8_0;
    case HR_Q5_K: return HR_Q5_1;
    case HR_Q4_K: return HR_Q5_0;
    default: return HR_IQ4_NL;
    }
}

/* ---- A mix --------------------------------------------------------------------------------- */

static bool covers(layers where, int layer, int count) {
    if (where == ALL || where == NONE) return where == ALL;
    if (layer < count / 8) return true;
    return where == SPREAD && (layer >= 7 * count / 8 || (layer - count / 8) % 3 == 2);
}

static bool begins(const hr_listed *t, const char *start) {
    return strncmp(t->stem, start, strlen(start)) == 0;
}

static hr_type type_in_mix(const mix *m, const hr_listed *t, uint32_t layer_count) {
    if (hr_type_is_float(m->base) || m->base == HR_Q8_0) return m->base;
    if (t->kind == HR_KIND_HEAD) return HR_Q6_K;
    if (t->kind == HR_KIND_EMBEDDING && m->base == HR_Q2_0) return HR_Q4_K;
    if (begins(t, "ssm_alpha") || begins(t, "ssm_beta"))
        return HR_Q8_0; /* tiny, and they compound */
    raise r = {0};
    if (begins(t, "attn_v") || begins(t, "attn_qkv")) r = m->values;
    if (begins(t, "ffn_down")) r = m->down;
    if (begins(t, "attn_output")) r = m->out;
    return covers(r.where, t->layer, (int)layer_count) ? r.type : m->base;
}

/* ---- Overrides ----------------------------------------------------------------------------- */

static hr_span trimmed(const char *start, const char *end) {
    while (start < end && *start == ' ')
        start++;
    while (end > start && end[-1] == ' ')
        end--;
    return (hr_span){start, (size_t)(end - start)};
}

static bool apply_override(const hr_listing *listing, hr_span rule, hr_type *types, hr_error *err) {
    const char *equals = memchr(rule.bytes, '=', rule.length);
    if (!equals || equals - rule.bytes > HR_MAX_NAME)
        return hr_fail(
            err, HR_ERROR_ARGUMENT,
            "--tensor-type takes NAME=TYPE, as in attn_v=Q6_K,blk.0.*=Q8_0, not \"%.*s\"",
            HR_SHOWN(rule));
    const mix *m = find_mix("a type in --tensor-type",
                            trimmed(equals + 1, rule.bytes + rule.length), true, err);
    if (!m) return false;
    char pattern[HR_MAX_NAME + 1];
    hr_span name = trimmed(rule.bytes, equals);
    snprintf(pattern, sizeof pattern, "%.*s", (int)name.length, name.bytes);
    bool used = false;
    for (size_t i = 0; i < listing->count; i++) {
        const hr_listed *t = &listing->tensors[i];
        char bare[HR_MAX_NAME + 1];
        snprintf(bare, sizeof bare, "%.*s", (int)(strlen(t->name) - strlen(".weight")), t->name);
        if (!hr_is_quantizable(t) || (fnmatch(pattern, t->name, 0) && fnmatch(pattern, bare, 0) &&
                                      fnmatch(pattern, t->stem, 0)))
            continue;
        types[i] = type_for_rows(m->base, t);
        used = true;
    }
    return used || hr_fail(err, HR_ERROR_ARGUMENT,
                           "no matrix is named \"%s\" (--tensor-type); names are GGUF's, as in "
                           "blk.0.attn_v, and routers and norms stay precise",
                           pattern);
}

bool hr_choose_types(const hr_listing *listing, const hr_quantize_options *options, hr_type *types,
                     hr_error *err) {
    const hr_geometry *g = hr_catalogue_geometry(listing->catalogue);
    const mix *m = NULL, *experts = NULL;
    if ((options->type && !(m = find_mix("--type", whole(options->type), false, err))) ||
        (options->expert_type &&
         !(experts = find_mix("--expert-type", whole(options->expert_type), true, err))))
        return false;
    if (experts && !g->experts)
        return hr_fail(err, HR_ERROR_ARGUMENT, "--expert-type needs a model with experts");
    for (size_t i = 0; i < listing->count; i++) {
        const hr_listed *t = &listing->tensors[i];
        hr_type type = hr_kept_type(t);
        if (m && hr_is_quantizable(t))
            type = options->pure ? m->base : type_in_mix(m, t, g->layers);
        if (experts && t->kind == HR_KIND_EXPERTS) type = experts->base;
        types[i] = type_for_rows(type, t);
    }
    for (const char *at = options->tensor_types; at && *at; at += *at == ',') {
        hr_span rule = {at, strcspn(at, ",")};
        if (!apply_override(listing, rule, types, err)) return false;
        at += rule.length;
    }
    return true;
}
