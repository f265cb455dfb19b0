/* Random matrices and inputs for the kernel harness, in memory that faults past its end. */
#ifndef HR_TESTS_SAMPLES_H
#define HR_TESTS_SAMPLES_H

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "backend/cpu/page.h"
#include "base/pages.h"
#include "quant/half.h"
#include "store/weights.h"
#include "unit.h"

enum { RANDOM = -1, GUARD_BYTE = 0xa5, MOST_BLOCK_BYTES = 292 };

/* Blocks that end at an unreadable page and start after guard bytes. */
typedef struct fence {
    struct {
        uint8_t *pages, *block;
        size_t bytes;
    } list[16];
    size_t count;
} fence;

static void *fenced(fence *f, size_t bytes) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE), usable = hr_round_up(bytes + 64, page);
    uint8_t *pages = hr_pages_map(usable + page, NULL);
    if (!pages || f->count == HR_COUNT(f->list) || mprotect(pages + usable, page, PROT_NONE))
        abort();
    memset(pages, GUARD_BYTE, usable);
    f->list[f->count].pages = pages;
    f->list[f->count].bytes = usable + page;
    return f->list[f->count++].block = pages + usable - bytes;
}

static void check_and_free(fence *f) {
    while (f->count--) {
        for (const uint8_t *at = f->list[f->count].pages; at < f->list[f->count].block; at++)
            if (*at != GUARD_BYTE) fail_msg("a kernel wrote in front of its output");
        hr_pages_unmap(f->list[f->count].pages, f->list[f->count].bytes);
    }
    f->count = 0;
}

static float *random_floats(fence *f, size_t count, float scale, uint64_t *seed) {
    float *x = fenced(f, count * sizeof *x);
    for (size_t i = 0; i < count; i++)
        x[i] = scale * random_float(seed);
    return x;
}

static void put_floats(uint8_t *out, hr_type type, size_t bytes, uint64_t *seed) {
    for (size_t at = 0; at < bytes; at += hr_types[type].bytes) {
        float x = random_float(seed);
        uint32_t bits = type == HR_F16    ? hr_to_f16(x)
                        : type == HR_BF16 ? hr_float_bits(x) >> 16
                        : type == HR_FP8  ? random_bits(seed) % 127 | (x < 0 ? 128 : 0)
                                          : hr_float_bits(x);
        memcpy(out + at, &bits, hr_types[type].bytes);
    }
}

static hr_block unpack_alone(hr_type type, const uint8_t *bytes) {
    hr_block block = {0};
    hr_types[type].unpack(&(hr_matrix){{type, HR_F32, 1, hr_types[type].block}, {bytes}}, 0, 0,
                          &block);
    if (!hr_types[type].has_min) block.m = 0;
    return block;
}

/* Blocks of `fill`, or of random bytes, whose d and m are random, moderate numbers. */
static void put_blocks(uint8_t *out, hr_type type, size_t bytes, int fill, uint64_t *seed) {
    size_t size = hr_types[type].bytes;
    bool is_factor[MOST_BLOCK_BYTES];
    for (size_t i = 0; i < size; i++) {
        uint8_t probe[MOST_BLOCK_BYTES] = {0};
        hr_block before = unpack_alone(type, probe);
        probe[i] = 0x3f;
        hr_block after = unpack_alone(type, probe);
        is_factor[i] = before.d != after.d || before.m != after.m;
    }
    for (uint8_t *end = out + bytes; out < end; out += size)
        for (hr_block b = {0}; !(fabsf(b.d) > 1e-9F && fabsf(b.d) < 8 && fabsf(b.m) < 8);) {
            for (size_t i = 0; i < size; i++)
                out[i] =
                    (uint8_t)(fill == RANDOM || is_factor[i] ? random_bits(seed) : (uint32_t)fill);
            b = unpack_alone(type, out);
        }
}

static void put_plane(uint8_t *out, const hr_layout *layout, hr_plane plane, size_t bytes, int fill,
                      uint64_t *seed) {
    if (plane != HR_CODES && layout->type == HR_MLX_MXFP4)
        for (size_t i = 0; i < bytes; i++)
            out[i] = (uint8_t)(random_bits(seed) % 16 + (fill == 0 ? 0 : 120));
    else if (plane != HR_CODES || hr_type_is_float(layout->type))
        put_floats(out, plane == HR_CODES ? layout->type : layout->scale_type, bytes, seed);
    else if (hr_types[layout->type].planes == 1)
        put_blocks(out, layout->type, bytes, fill, seed);
    else
        for (size_t i = 0; i < bytes; i++)
            out[i] = (uint8_t)(fill == RANDOM ? random_bits(seed) : (uint32_t)fill);
}

/* Each plane starts at an odd address. A large one repeats its first rows. */
static hr_matrix random_matrix(fence *f, hr_layout layout, int fill, uint64_t *seed) {
    hr_matrix matrix = {.layout = layout};
    for (hr_plane p = 0; p < hr_types[layout.type].planes; p++) {
        size_t bytes = hr_plane_bytes(&layout, p),
               fresh = HR_MIN(bytes, 300 * hr_row_bytes(&layout, p));
        size_t odd = bytes < HR_MIB ? 1 - bytes % 2 : 0;
        uint8_t *plane = fenced(f, bytes + odd + HR_PLANE_SLACK);
        put_plane(plane, &layout, p, fresh, fill, seed);
        for (size_t at = fresh; at < bytes; at += fresh)
            memcpy(plane + at, plane, HR_MIN(fresh, bytes - at));
        memset(plane + bytes, 0xff, odd + HR_PLANE_SLACK); /* NaN, were it used */
        matrix.plane[p] = plane;
    }
    return matrix;
}

/* With a `level` other than 0, every value is that, which quantises to an extreme. */
static inline void random_inputs(fence *f, const hr_kernels *kernels, const hr_layout *layout,
                                 size_t count, float level, const uint8_t **inputs,
                                 uint64_t *seed) {
    hr_form form = hr_input_form(layout->type);
    size_t bytes = hr_form_bytes(form, layout->cols);
    uint8_t *rows = fenced(f, count * bytes);
    float *x = fenced(f, layout->cols * sizeof *x);
    for (size_t i = 0; i < count; i++, rows += bytes) {
        for (size_t c = 0; c < layout->cols; c++)
            x[c] = level != 0 ? level * (i % 2 ? -1.F : 1.F) : random_float(seed);
        if (form.block == 1)
            memcpy(rows, x, bytes);
        else
            kernels->quantise(form, x, layout->cols, rows);
        inputs[i] = rows;
    }
}

#endif
