/* The encoder, compiled once for each instruction set under the name HR_ENCODER. */
#include <float.h>

#include "quant/encode.h"
#include "quant/encode/pack.h"
#include "quant/grids.h"

enum { STRETCH = HR_MAX_BLOCK }; /* columns taken at a time: whole blocks of every type */

/* ---- What is tried ------------------------------------------------------------------------- */

/* Copies that the compiler can see, in rising order. */
static const int8_t iq4_ladder[] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                    1,    13,   25,  38,  53,  69,  89,  113};
static const int8_t fp4_ladder[] = {-12, -8, -6, -4, -3, -2, -1, 0, 1, 2, 3, 4, 6, 8, 12};

#define RANGE(from, to)                                                                            \
    { .low = (from), .high = (to) }
#define LADDER(steps, top)                                                                         \
    { .high = (top), .ladder = (steps), .count = HR_COUNT(steps) }
#define IQ4_PEAKS                                                                                  \
    { {{-105, -150, 9}, {95, 135, 7}}, 1 }

// clang-format off
static const method q8_0   = {RANGE(-127, 127), .peaks = {{{127, 124, 3}}, 0}};
static const method q5_0   = {RANGE(-16, 15),   .peaks = {{{-14, -17, 11}, {14, 15.6F, 5}}, 1}};
static const method q4_0   = {RANGE(-8, 7),     .peaks = {{{-6.8F, -9.2F, 10}, {6.4F, 7.8F, 5}}, 1}};
static const method q2_0   = {RANGE(-1, 2),     .peaks = {{{2.2F, 3.2F, 2}, {-2.2F, -2.2F, 1}}, 1}};
static const method iq4_nl = {LADDER(iq4_ladder, 113), .peaks = IQ4_PEAKS};
static const method mxfp4  = {LADDER(fp4_ladder, 12),  .reach = 1};
static const method q5_1   = {RANGE(0, 31), .overhangs = {{-0.8F, 0.5F, 5}, 1}};
static const method q4_1   = {RANGE(0, 15), .overhangs = {{-0.5F, 0.7F, 5}, 1}};

static const method q6_k   = {RANGE(-32, 31), .peaks = {{{-28, -32.6F, 14}}, 0},
                               .group = 16, .scales = RANGE(-128, 127), .reach = 1, .rounds = 1};
static const method q3_k   = {RANGE(-4, 3), .peaks = {{{-3.2F, -5, 7}, {2.6F, 3.8F, 4}}, 1},
                               .group = 16, .scales = RANGE(-32, 31), .reach = 1, .rounds = 1};
static const method iq4_xs = {LADDER(iq4_ladder, 113), .peaks = IQ4_PEAKS,
                               .group = 32, .scales = RANGE(-32, 31), .reach = 1, .rounds = 1};
static const method q5_k   = {RANGE(0, 31), .overhangs = {{-0.8F, 0.5F, 4}, 1},
                               .group = 32, .scales = RANGE(0, 63), .reach = 1, .rounds = 1};
static const method q4_k   = {RANGE(0, 15), .overhangs = {{-0.5F, 0.7F, 4}, 1},
                               .group = 32, .scales = RANGE(0, 63), .reach = 1, .rounds = 1};
static const method q2_k   = {RANGE(0, 3), .overhangs = {{-0.1F, 0.8F, 3}, 1},
                               .group = 16, .scales = RANGE(0, 15), .reach = 1, .rounds = 2};
// clang-format on

static void encode_block(hr_type type, const reals *x, const reals *weight, target *t) {
    const group small = {x, weight, 32}, large = {x, weight, 256};
    block b;
    // clang-format off
    switch (type) {
    case HR_Q8_0: fit_scaled_block(small, &q8_0, &b);  pack_q8_0(t, &b); break;
    case HR_Q5_0: fit_scaled_block(small, &q5_0, &b);  pack_nibbles(t, &b, false, 16, true); break;
    case HR_Q4_0: fit_scaled_block(small, &q4_0, &b);  pack_nibbles(t, &b, false, 8, false); break;
    case HR_Q5_1: fit_affine_block(small, &q5_1, &b);  pack_nibbles(t, &b, true, 0, true); break;
    case HR_Q4_1: fit_affine_block(small, &q4_1, &b);  pack_nibbles(t, &b, true, 0, false); break;
    case HR_Q6_K: fit_grouped_block(large, &q6_k, &b); pack_q6_k(t, &b); break;
    case HR_Q5_K: fit_grouped_block(large, &q5_k, &b); pack_q4_k(t, &b, true); break;
    case HR_Q4_K: fit_grouped_block(large, &q4_k, &b); pack_q4_k(t, &b, false); break;
    case HR_Q3_K: fit_grouped_block(large, &q3_k, &b); pack_q3_k(t, &b); break;
    case HR_Q2_K: fit_grouped_block(large, &q2_k, &b); pack_q2_k(t, &b); break;
    // clang-format on
    case HR_Q2_0:
        fit_scaled_block((group){x, weight, 64}, &q2_0, &b);
        pack_q2_0(t, &b);
        break;
    case HR_IQ4_NL:
        fit_scaled_block(small, &iq4_nl, &b);
        look_up(hr_iq4_levels, b.level, small.size);
        pack_nibbles(t, &b, false, 0, false);
        break;
    case HR_IQ4_XS:
        fit_grouped_block(large, &iq4_xs, &b);
        look_up(hr_iq4_levels, b.level, large.size);
        pack_iq4_xs(t, &b);
        break;
    default:
        fit_power_block(small, &mxfp4, &b);
        look_up(hr_fp4_levels, b.level, small.size);
        pack_mxfp4(t, &b);
    }
}

/* ---- Reading ------------------------------------------------------------------------------- */

static hr_matrix view_of(const hr_matrix *matrix, size_t row, size_t first, size_t count) {
    hr_matrix view = *matrix;
    view.layout.cols = (uint32_t)first;
    for (hr_plane p = HR_CODES; p < hr_types[view.layout.type].planes; p++) {
        size_t line = view.layout.type == HR_FP8 && p == HR_SCALES ? row / HR_FP8_TILE : row;
        view.plane[p] += line * hr_row_bytes(&matrix->layout, p) + hr_row_bytes(&view.layout, p);
    }
    view.layout.cols = (uint32_t)count;
    return view;
}

/* Gives some of a row, and zeros up to a whole vector. False if a magnitude passes `limit`, or is
 * NaN. */
static bool read_stretch(const hr_matrix *matrix, size_t row, size_t first, size_t count,
                         float limit, reals *out) {
    hr_matrix view = view_of(matrix, row, first, count);
    hr_type type = view.layout.type;
    size_t vectors = hr_div_up(count, LANES);
    out[vectors - 1] = all(0);
    if (type == HR_F32) {
        memcpy(out, view.plane[HR_CODES], count * sizeof(float));
    } else if ((type == HR_F16 || type == HR_BF16) && count % LANES == 0) {
        for (size_t i = 0; i < vectors; i++) {
            halves h;
            memcpy(&h, view.plane[HR_CODES] + i * sizeof h, sizeof h);
            out[i] =
                type == HR_F16 ? from_f16(h) : (reals)(__builtin_convertvector(h, words) << 16);
        }
    } else {
        hr_decode_row(&view, 0, (float *)out);
    }
    ints sound = ~(ints){0};
    for (size_t i = 0; i < vectors; i++)
        sound &= magnitude(out[i]) <= limit;
    int32_t every = -1;
    for (size_t lane = 0; lane < LANES; lane++)
        every &= sound[lane];
    return every;
}

/* ---- Float types --------------------------------------------------------------------------- */

static void write_floats(hr_type type, const reals *in, size_t count, uint8_t *out) {
    halves narrow[STRETCH / LANES];
    for (size_t i = 0; type != HR_F32 && i * LANES < count; i++) {
        words exact = (words)in[i], rounded = (exact + 0x7fff + (exact >> 16 & 1)) >> 16;
        narrow[i] = type == HR_F16 ? to_f16(in[i]) : __builtin_convertvector(rounded, halves);
    }
    memcpy(out, type == HR_F32 ? (const void *)in : narrow, count * hr_types[type].bytes);
}

static bool encode_floats(const hr_encoding *e, size_t row) {
    size_t cols = e->from.layout.cols;
    float limit = e->type == HR_F16 ? LARGEST_F16 : e->type == HR_BF16 ? 0x1.fep127F : FLT_MAX;
    for (size_t first = 0; first < cols; first += STRETCH) {
        reals in[STRETCH / LANES];
        size_t count = HR_MIN(STRETCH, cols - first);
        if (!read_stretch(&e->from, row, first, count, limit, in)) return false;
        write_floats(e->type, in, count, e->to + (row * cols + first) * hr_types[e->type].bytes);
    }
    return true;
}

/* ---- Block types --------------------------------------------------------------------------- */

#define LEAST_IMPORTANCE 0.001F /* of the mean */

/* An error costs its column's importance, of which every column is granted a little. It costs more
 * in a large weight, since inputs are not independent of the weights that they meet. */
static void weigh(const reals *x, const float *importance, size_t count, reals *weight) {
    reals energy[2] = {0};
    float total[2] = {0};
    for (size_t i = 0; i < count; i += 2) {
        for (size_t k = 0; k < 2; k++) {
            energy[k] += x[i + k] * x[i + k];
            total[k] += importance ? importance[i + k] : 0;
        }
    }
    float unit = (float)count / (total[0] + total[1]);
    bool known = unit > 0 && unit < INFINITY;
    reals emphasis = ratio(all((float)count), energy[0] + energy[1]);
    for (size_t i = 0; i < count; i++)
        weight[i] = root(1 + x[i] * x[i] * emphasis) *
                    (known ? importance[i] * unit + LEAST_IMPORTANCE : 1);
}

static bool encode_lanes(const hr_encoding *e, size_t row, size_t rows) {
    const hr_type_info *type = &hr_types[e->type];
    size_t cols = e->from.layout.cols;
    target t = {0};
    for (size_t lane = 0; lane < LANES; lane++)
        t.row[lane] = e->to + (row + HR_MIN(lane, rows - 1)) * (cols / type->block * type->bytes);
    for (size_t first = 0; first < cols; first += STRETCH) {
        size_t count = HR_MIN(STRETCH, cols - first);
        reals in[STRETCH], x[STRETCH], weight[STRETCH];
        for (size_t lane = 0; lane < LANES; lane++)
            if (!read_stretch(&e->from, row + HR_MIN(lane, rows - 1), first, count, LARGEST_F16,
                              in + lane * STRETCH / LANES))
                return false;
        transpose(in, STRETCH / LANES, count, x);
        weigh(x, e->importance ? e->importance + first : NULL, count, weight);
        for (size_t at = 0; at < count; at += type->block)
            encode_block(e->type, x + at, weight + at, &t);
    }
    return true;
}

hr_encoder HR_ENCODER;

bool HR_ENCODER(const hr_encoding *encoding, size_t first, size_t count) {
    bool floats = hr_type_is_float(encoding->type);
    for (size_t row = first, end = first + count; row < end; row += floats ? 1 : LANES)
        if (!(floats ? encode_floats(encoding, row) : encode_lanes(encoding, row, end - row)))
            return false;
    return true;
}
