#include "format/planes.h"

#include <stdio.h>
#include <string.h>

typedef struct gather {
    const hr_source *source;
    hr_stack stack;
    const hr_raw_tensor *plane[HR_PLANES];
    hr_layout layout;
    hr_error *err;
} gather;

static const char *file_of(const gather *g, const hr_raw_tensor *tensor) {
    return g->source->files[tensor->file].path;
}

static uint32_t last_size(const hr_raw_tensor *tensor) {
    return tensor->shape.rank ? tensor->shape.size[tensor->shape.rank - 1] : 1;
}

/* ---- Shapes -------------------------------------------------------------------------------- */

static hr_shape without_ones(const hr_shape *shape) {
    hr_shape out = {0};
    for (size_t i = 0; i < shape->rank; i++)
        if (shape->size[i] != 1) out.size[out.rank++] = shape->size[i];
    return out;
}

typedef struct shape_text {
    char text[HR_MAX_RANK * sizeof "4294967295, "];
} shape_text;

static shape_text spell(const hr_shape *shape) {
    shape_text out = {"1"};
    for (size_t i = 0, at = 0; i < shape->rank; i++)
        at += (size_t)snprintf(out.text + at, sizeof out.text - at, "%s%u", i ? ", " : "",
                               shape->size[i]);
    return out;
}

static bool check_shape(const gather *g, hr_plane plane, size_t rows, size_t cols) {
    const hr_raw_tensor *tensor = g->plane[plane];
    hr_shape found = without_ones(&tensor->shape);
    hr_shape wanted = without_ones(&(hr_shape){3, {g->stack.count, rows, cols}});
    if (memcmp(&found, &wanted, sizeof found) == 0) return true;
    return hr_fail(g->err, HR_ERROR_FORMAT,
                   "%s: tensor %s has shape [%s], but %s implies [%s]" HR_FETCH_AGAIN,
                   file_of(g, tensor), tensor->name, spell(&tensor->shape).text,
                   g->source->config ? "config.json" : "the metadata", spell(&wanted).text);
}

/* ---- Encodings ----------------------------------------------------------------------------- */

static bool refuse(const gather *g, hr_plane plane, const char *why) {
    const hr_raw_tensor *tensor = g->plane[plane];
    return hr_fail(g->err, HR_ERROR_UNSUPPORTED, "%s: tensor %s, of type %s, %s" HR_OTHER_RELEASE,
                   file_of(g, tensor), tensor->name, tensor->type_name, why);
}

/* The tensor whose name is that of the codes, less `dropped`, plus `added`. */
static const hr_raw_tensor *sibling(const gather *g, const char *dropped, const char *added) {
    const char *codes = g->plane[HR_CODES]->name;
    char name[2 * HR_MAX_NAME];
    size_t kept = strlen(codes) - (hr_ends_with(codes, dropped) ? strlen(dropped) : 0);
    snprintf(name, sizeof name, "%.*s%s", (int)kept, codes, added);
    return hr_contents_find(g->source, name);
}

static bool take_scale_type(gather *g) {
    const hr_raw_tensor *scales = g->plane[HR_SCALES], *biases = g->plane[HR_BIASES];
    if (scales->type != HR_F32 && scales->type != HR_F16 && scales->type != HR_BF16)
        return refuse(g, HR_SCALES, "holds scales that are not F32, F16 or BF16");
    if (biases && biases->type != scales->type)
        return refuse(g, HR_BIASES, "differs in type from its scales");
    g->layout.scale_type = scales->type;
    return true;
}

static bool gather_fp8(gather *g) {
    uint32_t rows = g->layout.rows, cols = g->layout.cols;
    g->plane[HR_SCALES] = sibling(g, "", "_scale_inv");
    if (!g->plane[HR_SCALES]) return refuse(g, HR_CODES, "has no weight_scale_inv");
    return check_shape(g, HR_CODES, rows, cols) && take_scale_type(g) &&
           check_shape(g, HR_SCALES, hr_div_up(rows, HR_FP8_TILE), hr_div_up(cols, HR_FP8_TILE));
}

static bool find_mlx_type(gather *g, uint64_t bits, uint32_t group) {
    for (hr_type type = HR_MLX2_32; type <= HR_MLX_MXFP4; type++) {
        const hr_type_info *info = &hr_types[type];
        if (info->block != group || (uint64_t)info->bytes * 8 != bits * group ||
            info->has_min != (g->plane[HR_BIASES] != NULL))
            continue;
        g->layout.type = type;
        return true;
    }
    return false;
}

/* The known width settles the bits and the group, so config.json's overrides need not be read. */
static bool gather_mlx(gather *g) {
    uint32_t rows = g->layout.rows, cols = g->layout.cols;
    g->plane[HR_SCALES] = sibling(g, ".weight", ".scales");
    g->plane[HR_BIASES] = sibling(g, ".weight", ".biases");
    const hr_raw_tensor *codes = g->plane[HR_CODES], *scales = g->plane[HR_SCALES];
    if (!scales) return refuse(g, HR_CODES, "has no scales");

    uint64_t row_bits = (uint64_t)last_size(codes) * 32;
    uint32_t groups = last_size(scales);
    if (!groups || cols % groups || row_bits % cols)
        return hr_fail(g->err, HR_ERROR_FORMAT,
                       "%s: tensor %s has shape [%s], which with its scales does not fit the %u "
                       "columns that config.json implies" HR_FETCH_AGAIN,
                       file_of(g, codes), codes->name, spell(&codes->shape).text, cols);
    if (!find_mlx_type(g, row_bits / cols, cols / groups) ||
        (!g->plane[HR_BIASES] && scales->type != HR_RAW_U8)) {
        char why[96];
        snprintf(why, sizeof why, "has %llu bits in groups of %u, %s biases",
                 (unsigned long long)(row_bits / cols), cols / groups,
                 g->plane[HR_BIASES] ? "with" : "without");
        return refuse(g, HR_CODES, why);
    }
    return check_shape(g, HR_CODES, rows, last_size(codes)) &&
           check_shape(g, HR_SCALES, rows, groups) &&
           (!g->plane[HR_BIASES] ||
            (take_scale_type(g) && check_shape(g, HR_BIASES, rows, groups)));
}

static bool gather_any(gather *g) {
    unsigned type = g->plane[HR_CODES]->type;
    if (type == HR_RAW_U32) return gather_mlx(g);
    if (type >= HR_TYPE_COUNT) return refuse(g, HR_CODES, "cannot be used as a weight");
    g->layout.type = type;
    if (type == HR_FP8) return gather_fp8(g);
    return check_shape(g, HR_CODES, g->layout.rows, g->layout.cols);
}

bool hr_gather_planes(const hr_source *source, const hr_raw_tensor *stored, hr_stack stack,
                      hr_tensor *out, hr_error *err) {
    gather g = {source, stack, {stored}, {.rows = stack.rows, .cols = stack.cols}, err};
    if (!gather_any(&g)) return false;
    *out = (hr_tensor){.layout = g.layout};
    for (hr_plane p = HR_CODES; p < HR_PLANES; p++) {
        if (!g.plane[p]) continue;
        uint64_t bytes = hr_plane_bytes(&g.layout, p);
        /* Equal shapes have equal sizes, unless a GGUF's blocks run along another dimension. */
        if (bytes * stack.count != g.plane[p]->bytes) return refuse(&g, p, "has no whole blocks");
        out->place[p] = (hr_place){g.plane[p]->file, g.plane[p]->offset + stack.index * bytes};
    }
    return true;
}
