/* The delta net's recurrence. A strip of the state stays in the first-level cache through all the
 * tokens. Each token reads it once for both S'k and S'q, using
 *     (decay S + k change')' q = decay S'q + (k . q) change,
 * and then updates it. That is four operations a value, no more than the chunked form takes. */
#include "isa.h"

enum { VECTORS = HR_STRIP / LANES, CHAINS = VECTORS < 4 ? 2 : 1 /* enough to hide the latency */ };

INLINE void add_row(const float *row, float k, float q, vf *recalled, vf *read) {
    UNROLL
    for (size_t v = 0; v < VECTORS; v++) {
        vf s = load(row + v * LANES);
        KEEP(s);
        recalled[v] = v_fma(s, splat(k), recalled[v]);
        read[v] = v_fma(s, splat(q), read[v]);
    }
}

static float key_times_query(const float *k, const float *q, size_t n) {
    vf sum = {0};
    for (; n >= LANES; n -= LANES, k += LANES, q += LANES)
        sum = v_fma(load(k), load(q), sum);
    return v_sum(n ? v_fma(load_some(k, n), load_some(q, n), sum) : sum);
}

/* `fetch` is set for the first token, whose two sweeps each prefetch half of the next strip. */
INLINE void step(const hr_delta_job *job, size_t token, float *strip, float *values, bool fetch) {
    size_t rows = job->key_size;
    const float *q = job->q + token * rows, *k = job->k + token * rows;
    const float *ahead = strip + rows * HR_STRIP;
    vf recalled[CHAINS][VECTORS] = {{{0}}}, read[CHAINS][VECTORS] = {{{0}}}, change[VECTORS];
    size_t r = 0;
    for (; r + CHAINS <= rows; r += CHAINS) {
        UNROLL
        for (size_t c = 0; c < CHAINS; c++) {
            add_row(strip + (r + c) * HR_STRIP, k[r + c], q[r + c], recalled[c], read[c]);
            if (fetch) prefetch(ahead + (r + c) * HR_STRIP / 2);
        }
    }
    if (r < rows) add_row(strip + r * HR_STRIP, k[r], q[r], recalled[0], read[0]);

    vf decay = splat(job->decay[token]), overlap = splat(key_times_query(k, q, rows));
    UNROLL
    for (size_t v = 0; v < VECTORS; v++) {
        UNROLL
        for (size_t c = 1; c < CHAINS; c++) {
            recalled[0][v] += recalled[c][v];
            read[0][v] += read[c][v];
        }
        change[v] = job->beta[token] * v_fma(-decay, recalled[0][v], load(values + v * LANES));
        store(values + v * LANES, v_fma(overlap, change[v], decay * read[0][v]));
    }
    for (r = 0; r < rows; r++, strip += HR_STRIP) {
        vf key = splat(k[r]);
        if (fetch) prefetch(ahead + (rows + r) * HR_STRIP / 2);
        UNROLL
        for (size_t v = 0; v < VECTORS; v++)
            store(strip + v * LANES, v_fma(key, change[v], decay * load(strip + v * LANES)));
    }
}

static void delta_steps(const hr_delta_job *job) {
    _Alignas(64) float spare[HR_MAX_STRIP_ROWS * HR_STRIP];
    size_t width = hr_round_up(job->value_size, HR_STRIP);
    for (size_t column = 0; column < width; column += HR_STRIP) {
        float *strip = job->state + column * job->key_size;
        for (size_t token = 0; token < job->tokens; token++) {
            if (token + job->tentative == job->tokens)
                strip = memcpy(spare, strip, job->key_size * HR_STRIP * sizeof(float));
            if (token == 0)
                step(job, 0, strip, job->v + column, true);
            else
                step(job, token, strip, job->v + token * width + column, false);
        }
    }
}

void ISA(delta)(hr_kernels *kernels) {
    kernels->delta_steps = delta_steps;
}
