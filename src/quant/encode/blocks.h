/* From a block's values to the numbers that its bytes will hold. */
#ifndef HR_QUANT_ENCODE_BLOCKS_H
#define HR_QUANT_ENCODE_BLOCKS_H

#include "quant/encode/search.h"
#include "quant/types.h"

#define LARGEST_F16 65504.0F

enum { MAX_GROUPS = HR_MAX_BLOCK / HR_GROUP };

/* As hr_block: value e is d * scale[g] * level[e] + m * min[g], in groups of the type's size. */
typedef struct block {
    reals d, m;
    reals scale[MAX_GROUPS], min[MAX_GROUPS];
    reals level[HR_MAX_BLOCK];
} block;

/* How a type is searched. */
typedef struct method {
    levels levels;
    peaks peaks;         /* for a type without an offset */
    overhangs overhangs; /* for one with it */
    size_t group;        /* values that share an integer scale; 0 if there are none */
    levels scales;
    int reach;  /* how many integer scales on each side of the nearest are measured */
    int rounds; /* of choosing the integers and then refitting d and m to them */
} method;

/* The nearest f16 that is finite, and is 0 only for 0: small weights must not vanish. */
INLINE reals storable(reals x) {
    reals size = clamp(magnitude(x), 0x1p-24F, LARGEST_F16);
    return from_f16(to_f16(choose(x > 0, size, choose(x < 0, -size, all(0)))));
}

INLINE void set_levels(group g, const levels *l, reals scale, reals offset, reals *out) {
    reals inverse = ratio(all(1), scale);
    for (size_t i = 0; i < g.size; i++)
        out[i] = nearest((g.x[i] - offset) * inverse, l);
}

/* ---- One scale for a block ----------------------------------------------------------------- */

INLINE void fit_scaled_block(group g, const method *how, block *b) {
    b->d = storable(fit_scale(g, &how->levels, &how->peaks).scale);
    set_levels(g, &how->levels, b->d, all(0), b->level);
}

INLINE void fit_affine_block(group g, const method *how, block *b) {
    grid best = fit_affine(g, &how->levels, &how->overhangs, g.x[0]);
    b->d = storable(best.scale);
    b->m = storable(best.offset);
    set_levels(g, &how->levels, b->d, b->m, b->level);
}

/* The scale is a power of two: the least that clips nothing, or one of those just below. */
INLINE void fit_power_block(group g, const method *how, block *b) {
    reals enough = most(magnitude(peak_of(g)) * (2 / how->levels.high), all(0x1p-50F));
    reals scale = (reals)((words)enough & 0x7f800000);
    grid best = {.scale = scale, .error = all(INFINITY)};
    for (int i = 0; i <= how->reach; i++, scale /= 2)
        keep_better(&best, measure(g, &how->levels, scale, all(0)));
    b->d = best.scale;
    set_levels(g, &how->levels, b->d, all(0), b->level);
}

/* ---- Integer scales for groups ------------------------------------------------------------- */

INLINE group part_of(group g, const method *how, size_t index) {
    return (group){g.x + index * how->group, g.weight + index * how->group, how->group};
}

/* The unit in which the groups' own scales, or offsets, are best counted: the same search again. */
static reals fit_unit(group wanted, const levels *l) {
    float end = -l->low > l->high ? l->low : l->high;
    peaks p = {{{end, end * 0.8F, 8}}, 0};
    reals unit = fit_scale(wanted, &(levels){.low = l->low, .high = l->high}, &p).scale;
    /* A subnormal f16 may have one or two bits, and rounding it down would clip the scales. */
    reals outward = choose(unit > 0, all(0x1p-25F), choose(unit < 0, all(-0x1p-25F), all(0)));
    return storable(choose(magnitude(unit) < 0x1p-14F, unit + outward, unit));
}

/* Measures the integers around those that come nearest to a group's own grid. */
INLINE void choose_integers(group g, const method *how, grid own, size_t index, block *b) {
    const levels *l = &how->levels, *range = &how->scales;
    int min_reach = how->overhangs.each_end.count ? how->reach : 0;
    reals scale = whole(clamp(ratio(own.scale, b->d), range->low, range->high));
    reals min = whole(clamp(ratio(own.offset, b->m), 0, range->high));
    grid best = {.error = all(INFINITY)}; /* holds the integers */
    for (int i = -how->reach; i <= how->reach; i++) {
        for (int j = -min_reach; j <= min_reach; j++) {
            grid next = {.scale = clamp(scale + (float)i, range->low, range->high),
                         .offset = clamp(min + (float)j, 0, range->high)};
            next.error = measure(g, l, b->d * next.scale, b->m * next.offset).error;
            keep_better(&best, next);
        }
    }
    b->scale[index] = best.scale;
    b->min[index] = best.offset;
    set_levels(g, l, b->d * best.scale, b->m * best.offset, b->level + index * g.size);
}

/* With every integer fixed, d and m are a least-squares fit. */
static void refit_units(group g, size_t size, block *b) {
    reals aa = {0}, ab = {0}, bb = {0}, ar = {0}, br = {0};
    for (size_t index = 0, i = 0; i < g.size; index++) {
        reals scale = b->scale[index], min = b->min[index];
        for (size_t end = i + size; i < end; i++) {
            reals a = scale * b->level[i], miss = g.x[i] - b->d * a - b->m * min;
            reals wa = g.weight[i] * a, wb = g.weight[i] * min;
            aa += wa * a;
            ab += wa * min;
            bb += wb * min;
            ar += wa * miss;
            br += wb * miss;
        }
    }
    reals more_d, more_m;
    solve(aa, ab, bb, ar, br, &more_d, &more_m);
    b->d = storable(b->d + more_d);
    b->m = storable(b->m + more_m);
}

INLINE void fit_grouped_block(group g, const method *how, block *b) {
    size_t groups = g.size / how->group;
    bool affine = how->overhangs.each_end.count;
    grid own[MAX_GROUPS];
    reals stiffness[MAX_GROUPS], total[MAX_GROUPS];
    for (size_t i = 0; i < groups; i++) {
        group part = part_of(g, how, i);
        own[i] = affine ? fit_affine(part, &how->levels, &how->overhangs, all(0))
                        : fit_scale(part, &how->levels, &how->peaks);
        b->scale[i] = own[i].scale;
        b->min[i] = least(own[i].offset, all(0)); /* all have the sign of m */
        stiffness[i] = own[i].stiffness;
        total[i] = affine ? total_weight(part) : all(0);
    }
    b->d = fit_unit((group){b->scale, stiffness, groups}, &how->scales);
    b->m = affine ? fit_unit((group){b->min, total, groups}, &how->scales) : all(0);
    for (int round = 0; round < how->rounds; round++) {
        for (size_t i = 0; i < groups; i++) {
            choose_integers(part_of(g, how, i), how, own[i], i, b);
            own[i].scale = b->d * b->scale[i];
            own[i].offset = b->m * b->min[i];
        }
        refit_units(g, how->group, b);
    }
}

#endif
