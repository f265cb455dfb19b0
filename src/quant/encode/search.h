/* Finds the scales of a block.
 *
 * A trial rounds a group's values on some grid. With those codes fixed, the best grid is a least-
 * squares fit, whose error falls out of the same sums; the trial whose fit is best wins. The sums
 * are of residuals, not of values, or the error of 6 and 8 bits would drown in their rounding. */
#ifndef HR_QUANT_ENCODE_SEARCH_H
#define HR_QUANT_ENCODE_SEARCH_H

#include "base/basics.h"
#include "quant/encode/lanes.h"

/* The whole numbers from low to high, or else the `count` levels of a rising ladder. */
typedef struct levels {
    float low, high;
    const int8_t *ladder;
    size_t count;
} levels;

/* Values, and what an error in each costs. */
typedef struct group {
    const reals *x, *weight;
    size_t size;
} group;

/* A value is scale * level + offset. */
typedef struct grid {
    reals scale, offset;
    reals error;
    reals stiffness; /* what a change of the scale costs: the sum of weight * level^2 */
} grid;

/* `count` numbers, evenly spread. */
typedef struct sweep {
    float from, to;
    int count;
} sweep;

INLINE float swept(sweep s, int i) {
    return s.count > 1 ? s.from + (s.to - s.from) * (float)i / (float)(s.count - 1) : s.from;
}

INLINE reals nearest(reals t, const levels *l) {
    if (!l->ladder) return whole(clamp(t, l->low, l->high));
    ints level = (ints){0} + l->ladder[0];
#pragma GCC unroll 16
    for (size_t i = 1; i < l->count; i++)
        level +=
            (t > (float)(l->ladder[i - 1] + l->ladder[i]) / 2) & (l->ladder[i] - l->ladder[i - 1]);
    return __builtin_convertvector(level, reals);
}

INLINE void keep_better(grid *best, grid other) {
    ints better = other.error < best->error;
    best->scale = choose(better, other.scale, best->scale);
    best->offset = choose(better, other.offset, best->offset);
    best->error = choose(better, other.error, best->error);
    best->stiffness = choose(better, other.stiffness, best->stiffness);
}

/* The error on exactly this grid. */
INLINE grid measure(group g, const levels *l, reals scale, reals offset) {
    reals inverse = ratio(all(1), scale), error = {0};
    for (size_t i = 0; i < g.size; i++) {
        reals x = g.x[i] - offset, miss = x - scale * nearest(x * inverse, l);
        error += g.weight[i] * miss * miss;
    }
    return (grid){.scale = scale, .offset = offset, .error = error};
}

/* ---- Grids without an offset --------------------------------------------------------------- */

INLINE grid try_scale(group g, const levels *l, reals scale) {
    reals inverse = ratio(all(1), scale), rr = {0}, rq = {0}, qq = {0};
    for (size_t i = 0; i < g.size; i++) {
        reals t = g.x[i] * inverse, q = nearest(t, l), r = t - q, wr = g.weight[i] * r;
        rr += wr * r;
        rq += wr * q;
        qq += g.weight[i] * q * q;
    }
    reals stretch = ratio(rq, qq);
    return (grid){.scale = scale + scale * stretch,
                  .error = scale * scale * (rr - stretch * rq),
                  .stiffness = qq};
}

INLINE reals peak_of(group g) {
    reals low = {0}, high = {0};
    for (size_t i = 0; i < g.size; i++) {
        low = least(low, g.x[i]);
        high = most(high, g.x[i]);
    }
    return choose(-low > high, low, high);
}

/* Where the value of the largest magnitude is tried, in levels: at each end of the range. */
typedef struct peaks {
    sweep end[2];
    int refits; /* further trials, each from the best fit so far */
} peaks;

INLINE grid fit_scale(group g, const levels *l, const peaks *p) {
    reals peak = peak_of(g);
    grid best = {.error = all(INFINITY)};
    int first = p->end[0].count, both = first + p->end[1].count;
    for (int i = 0; i < both + p->refits; i++) {
        float level = i < first ? swept(p->end[0], i) : swept(p->end[1], i - first);
        keep_better(&best, try_scale(g, l, i < both ? peak * (1 / level) : best.scale));
    }
    return best;
}

/* ---- Grids with an offset, whose levels start at 0 ----------------------------------------- */

/* Solves [aa ab; ab bb] [u; v] = [ar; br]. Where that is ill-posed, u is 0. */
INLINE void solve(reals aa, reals ab, reals bb, reals ar, reals br, reals *u, reals *v) {
    reals mean = ratio(ab, bb), spread = aa - ab * mean;
    *u = choose(spread > aa * 0x1p-16F, ratio(ar - br * mean, spread), all(0));
    *v = ratio(br - ab * *u, bb);
}

INLINE grid try_affine(group g, const levels *l, reals total, reals scale, reals offset) {
    reals inverse = ratio(all(1), scale), rr = {0}, rq = {0}, r1 = {0}, qq = {0}, q1 = {0};
    for (size_t i = 0; i < g.size; i++) {
        reals t = (g.x[i] - offset) * inverse, q = nearest(t, l), r = t - q;
        reals wr = g.weight[i] * r, wq = g.weight[i] * q;
        rr += wr * r;
        rq += wr * q;
        r1 += wr;
        qq += wq * q;
        q1 += wq;
    }
    reals stretch, shift;
    solve(qq, q1, total, rq, r1, &stretch, &shift);
    return (grid){scale + scale * stretch, offset + scale * shift,
                  scale * scale * (rr - stretch * rq - shift * r1), qq};
}

INLINE reals total_weight(group g) {
    reals total = {0};
    for (size_t i = 0; i < g.size; i++)
        total += g.weight[i];
    return total;
}

/* How far the least and the largest value are tried past the ends of the range, in levels. */
typedef struct overhangs {
    sweep each_end;
    int refits;
} overhangs;

/* The range covers `start` too. */
INLINE grid fit_affine(group g, const levels *l, const overhangs *o, reals start) {
    reals low = start, high = g.x[0], total = total_weight(g);
    for (size_t i = 0; i < g.size; i++) {
        low = least(low, g.x[i]);
        high = most(high, g.x[i]);
    }
    grid best = {.error = all(INFINITY)};
    int side = o->each_end.count;
    for (int i = 0; i < side * side + o->refits; i++) {
        float below = swept(o->each_end, i / side), above = swept(o->each_end, i % side);
        reals scale = (high - low) * (1 / (l->high + below + above)), offset = low + below * scale;
        if (i >= side * side) {
            scale = best.scale;
            offset = best.offset;
        }
        keep_better(&best, try_affine(g, l, total, scale, offset));
    }
    return best;
}

#endif
