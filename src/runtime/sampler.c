/* Picks a token from logits: biases, penalties, temperature, top-k, top-p and min-p, in that order.
 *
 * The vocabulary is never sorted. Top-k scans blocks of logits against the least of a small heap;
 * top-p draws first and then checks that the token lies in the nucleus. The arithmetic is the same
 * on every CPU, so a seed and the logits decide the tokens. */
#include "runtime/sampler.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "backend/backend.h"

enum { LANES = 4, BLOCK = 64, MAX_PENALTY_WINDOW = 1 << 22, FEW_BEST = HR_LEAST_SIFT_GROUPS };

typedef float floats __attribute__((vector_size(LANES * sizeof(float))));
typedef int32_t ints __attribute__((vector_size(LANES * sizeof(int32_t))));

typedef hr_logprob candidate; /* whose value is a logit */

struct hr_sampler {
    hr_sampling settings;
    size_t vocabulary;
    uint64_t random;
    candidate *heap; /* top_k entries, the worst at the root */
    float *work;     /* penalised logits, then weights; a whole number of blocks */

    float *biases;    /* by token; NULL if there are none */
    hr_token *biased; /* the tokens that have one */
    size_t biased_count, biased_capacity;
    bool raises; /* a bias or a penalty may raise a logit */

    /* Only with penalties. */
    uint32_t *counts; /* by token: its occurrences in the window */
    hr_token *seen;   /* the tokens whose count is not zero */
    size_t seen_count;
    hr_token *window; /* a ring of the last picks, unless all of them count */
    uint64_t picks;
};

static floats load(const float *from) {
    floats values;
    memcpy(&values, from, sizeof values);
    return values;
}

/* The block that starts at `first`. A short last one is copied to `spare` and padded. */
static const float *whole_block(const float *logits, size_t first, size_t count, float *spare) {
    if (first + BLOCK <= count) return logits + first;
    for (size_t i = 0; i < BLOCK; i++)
        spare[i] = first + i < count ? logits[first + i] : -INFINITY;
    return spare;
}

/* ---- Penalties ----------------------------------------------------------------------------- */

static float penalised(const hr_sampler *sampler, hr_token token, float logit) {
    const hr_sampling *settings = &sampler->settings;
    if (sampler->biases) logit += sampler->biases[token];
    if (!sampler->counts || !sampler->counts[token]) return logit;
    logit = logit < 0 ? logit * settings->repeat_penalty : logit / settings->repeat_penalty;
    return logit - settings->presence_penalty -
           settings->frequency_penalty * (float)sampler->counts[token];
}

static const float *penalise_all(hr_sampler *sampler, const float *logits) {
    if (!sampler->seen_count && !sampler->biased_count) return logits;
    memcpy(sampler->work, logits, sampler->vocabulary * sizeof *logits);
    for (size_t i = 0; i < sampler->biased_count + sampler->seen_count; i++) {
        hr_token token =
            i < sampler->seen_count ? sampler->seen[i] : sampler->biased[i - sampler->seen_count];
        sampler->work[token] = penalised(sampler, token, logits[token]);
    }
    return sampler->work;
}

static void forget(hr_sampler *sampler, hr_token token) {
    if (--sampler->counts[token]) return;
    size_t at = 0;
    while (sampler->seen[at] != token)
        at++;
    sampler->seen[at] = sampler->seen[--sampler->seen_count];
}

static void remember(hr_sampler *sampler, hr_token token) {
    if (!sampler->counts) return;
    uint32_t length = sampler->settings.penalty_window;
    if (length) {
        hr_token *oldest = &sampler->window[sampler->picks % length];
        if (sampler->picks++ >= length) forget(sampler, *oldest);
        *oldest = token;
    }
    if (!sampler->counts[token]++) sampler->seen[sampler->seen_count++] = token;
}

/* ---- Top-k --------------------------------------------------------------------------------- */

static bool is_worse(candidate a, candidate b) {
    return a.value < b.value || (a.value == b.value && a.token > b.token);
}

static int best_first(const void *left, const void *right) {
    candidate a = *(const candidate *)left, b = *(const candidate *)right;
    return is_worse(a, b) - is_worse(b, a);
}

static void empty_heap(candidate *heap, size_t k) {
    for (size_t i = 0; i < k; i++)
        heap[i] = (candidate){-INFINITY, 0};
}

static void replace_worst(candidate *heap, size_t k, candidate entry) {
    size_t at = 0;
    for (size_t child = 1; child < k; child = 2 * at + 1) {
        if (child + 1 < k && is_worse(heap[child + 1], heap[child])) child++;
        if (!is_worse(heap[child], entry)) break;
        heap[at] = heap[child];
        at = child;
    }
    heap[at] = entry;
}

/* `lowering` is NULL, or a sampler whose penalties raise no logit. */
static void offer(candidate *heap, size_t k, candidate entry, const hr_sampler *lowering) {
    if (!is_worse(heap[0], entry)) return;
    if (lowering) entry.value = penalised(lowering, entry.token, entry.value);
    if (is_worse(heap[0], entry)) replace_worst(heap, k, entry);
}

static bool any_above(const float *block, float threshold) {
    ints above = {0};
#pragma GCC unroll 16
    for (size_t i = 0; i < BLOCK; i += LANES)
        above |= load(block + i) > threshold;
    return above[0] | above[1] | above[2] | above[3];
}

/* Among equal logits the lower ids win. NaN never does; unfilled entries stay at -infinity. */
static void find_best(const float *logits, size_t count, candidate *heap, size_t k,
                      const hr_sampler *lowering) {
    float spare[BLOCK];
    empty_heap(heap, k);
    for (size_t first = 0; first < count; first += BLOCK) {
        const float *block = whole_block(logits, first, count, spare);
        if (!any_above(block, heap[0].value)) continue;
        for (size_t i = 0; i < BLOCK; i++)
            offer(heap, k, (candidate){block[i], (hr_token)(first + i)}, lowering);
    }
}

/* ---- Drawing ------------------------------------------------------------------------------- */

/* 2^x for x <= 0, to a few parts in a million. Below 2^-100, and for NaN, it is 0. */
static floats power_of_two(floats x) {
    const float rounder = 0x1.8p23F; /* adding it leaves the nearest integer in the low bits */
    ints in_range = x > -100.0F;
    x = (floats)((ints)x & in_range);
    floats whole = x + rounder;
    floats y = (x - (whole - rounder)) * (float)M_LN2;
    floats taylor = 1 + y * (1 + y * (0.5F + y * (1 / 6.0F + y * (1 / 24.0F + y * (1 / 120.0F)))));
    ints power = (((ints)whole + 127) & 255) << 23;
    return (floats)((ints)(taylor * (floats)power) & in_range);
}

/* Turns logits into weights, the best being 1, and pads the last block. May work in place. */
static void weigh(const float *logits, size_t count, float best, float temperature,
                  float *weights) {
    float spare[BLOCK], scale = fminf((float)M_LOG2E / temperature, FLT_MAX);
    for (size_t first = 0; first < count; first += BLOCK) {
        const float *block = whole_block(logits, first, count, spare);
        for (size_t i = 0; i < BLOCK; i += LANES) {
            floats weight = power_of_two((load(block + i) - best) * scale);
            memcpy(weights + first + i, &weight, sizeof weight);
        }
    }
}

static float block_mass_above(const float *block, float bar) {
    floats sum = {0};
#pragma GCC unroll 16
    for (size_t i = 0; i < BLOCK; i += LANES) {
        floats weight = load(block + i);
        sum += (floats)((ints)weight & (weight > bar));
    }
    return (sum[0] + sum[1]) + (sum[2] + sum[3]);
}

static double mass_above(const float *weights, size_t count, float bar) {
    double mass = 0;
    for (size_t first = 0; first < count; first += BLOCK)
        mass += block_mass_above(weights + first, bar);
    return mass;
}

/* Lays the weights above `bar` end to end, and finds the one that covers `point`. The point is
 * less than mass_above, which adds the same terms in the same order: so some block covers it. */
static size_t weight_at(const float *weights, float bar, double point) {
    size_t first = 0;
    double mass = 0;
    for (;; first += BLOCK) {
        double next = mass + block_mass_above(weights + first, bar);
        if (next > point) break;
        mass = next;
    }
    size_t found = first;
    for (size_t i = first; i < first + BLOCK && mass <= point; i++) {
        if (weights[i] <= bar) continue;
        mass += weights[i];
        found = i;
    }
    return found;
}

/* Uniform in [0, 1), from Steele, Lea and Flood's SplitMix64. */
static double uniform(uint64_t *state) {
    uint64_t bits = *state += 0x9e3779b97f4a7c15U;
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9U;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111ebU;
    return (double)((bits ^ (bits >> 31)) >> 12) * 0x1p-52;
}

/* A token is in the nucleus if the likelier ones hold less than top_p of the mass. One that is not
 * rules out all that are no likelier, so each round halves the mass, on average. */
static size_t draw(hr_sampler *sampler, const float *weights, size_t count) {
    const hr_sampling *settings = &sampler->settings;
    double total = mass_above(weights, count, 0);
    float bar = nextafterf(settings->min_p, 0);
    double mass = bar > 0 ? mass_above(weights, count, bar) : total;
    for (;;) {
        size_t index = weight_at(weights, bar, uniform(&sampler->random) * mass);
        if (settings->top_p == 1) return index;
        bar = weights[index];
        mass = mass_above(weights, count, bar);
        if (mass < settings->top_p * total) return index;
    }
}

/* Sorting makes the draw the same in whatever order the heap was filled. */
static hr_token pick_from_heap(hr_sampler *sampler) {
    size_t k = sampler->settings.top_k;
    if (k <= FEW_BEST) qsort(sampler->heap, k, sizeof *sampler->heap, best_first);
    candidate best = sampler->heap[0];
    for (size_t i = 0; i < k; i++) {
        sampler->work[i] = sampler->heap[i].value;
        if (is_worse(best, sampler->heap[i])) best = sampler->heap[i];
    }
    if (k == 1 || isinf(best.value)) return best.token;
    weigh(sampler->work, k, best.value, sampler->settings.temperature, sampler->work);
    return sampler->heap[draw(sampler, sampler->work, k)].token;
}

static hr_token pick_from_all(hr_sampler *sampler, const float *logits) {
    candidate best;
    find_best(logits, sampler->vocabulary, &best, 1, NULL);
    if (isinf(best.value)) return best.token;
    weigh(logits, sampler->vocabulary, best.value, sampler->settings.temperature, sampler->work);
    return (hr_token)draw(sampler, sampler->work, sampler->vocabulary);
}

hr_token hr_sample(hr_sampler *sampler, const float *logits) {
    size_t k = sampler->settings.top_k;
    bool lazily = k && !sampler->raises;
    if (!lazily) logits = penalise_all(sampler, logits);
    if (k) find_best(logits, sampler->vocabulary, sampler->heap, k, lazily ? sampler : NULL);
    hr_token token = k ? pick_from_heap(sampler) : pick_from_all(sampler, logits);
    remember(sampler, token);
    return token;
}

/* ---- From sifted logits -------------------------------------------------------------------- */

bool hr_sampler_can_sift(const hr_sampler *sampler, size_t vocabulary) {
    return sampler->vocabulary == vocabulary && sampler->settings.top_k &&
           sampler->settings.top_k <= FEW_BEST && !sampler->raises;
}

/* No token that was left out is above the last of its group, and penalties only lower it. */
bool hr_sample_sifted(hr_sampler *sampler, const hr_logprob *likely, hr_token *token) {
    const candidate *end = likely + (size_t)hr_sift_groups(sampler->vocabulary) * HR_SIFT_DEPTH;
    size_t k = sampler->settings.top_k;
    empty_heap(sampler->heap, k);
    for (const candidate *c = likely; c < end; c++)
        offer(sampler->heap, k, *c, sampler);
    for (const candidate *group = likely; group < end; group += HR_SIFT_DEPTH)
        if (group[HR_SIFT_DEPTH - 1].value >= sampler->heap[0].value) return false;
    remember(sampler, *token = pick_from_heap(sampler));
    return true;
}

/* ---- Log-probabilities --------------------------------------------------------------------- */

float hr_logprobs(const float *logits, uint32_t vocabulary, hr_token token, hr_logprob best[],
                  size_t count) {
    candidate top;
    find_best(logits, vocabulary, &top, 1, NULL);
    double mass = 0;
    for (size_t first = 0; first < vocabulary; first += BLOCK) {
        float weights[BLOCK];
        weigh(logits + first, HR_MIN(vocabulary - first, BLOCK), top.value, 1, weights);
        mass += block_mass_above(weights, 0);
    }
    double total = top.value + log(mass);
    if (count) {
        find_best(logits, vocabulary, best, count, NULL);
        qsort(best, count, sizeof *best, best_first);
    }
    for (size_t i = 0; i < count; i++)
        best[i].value = (float)(best[i].value - total);
    return (uint32_t)token < vocabulary ? (float)(logits[token] - total) : -INFINITY;
}

/* ---- Life ---------------------------------------------------------------------------------- */

static bool check_range(const char *name, double value, double least, double most, hr_error *err) {
    if (value >= least && value <= most) return true;
    return hr_fail(err, HR_ERROR_ARGUMENT, "%s is %.7g; give a value from %.0f to %.0f", name,
                   value, least, most);
}

static bool check_settings(const hr_sampling *settings, uint32_t vocabulary, hr_error *err) {
    return check_range("the vocabulary's size", vocabulary, 1, INT32_MAX, err) &&
           check_range("the temperature", settings->temperature, 0, 1000, err) &&
           check_range("top-p", settings->top_p, 0, 1, err) &&
           check_range("min-p", settings->min_p, 0, 1, err) &&
           check_range("the repeat penalty", settings->repeat_penalty, 0, 1000, err) &&
           check_range("the presence penalty", settings->presence_penalty, -1000, 1000, err) &&
           check_range("the frequency penalty", settings->frequency_penalty, -1000, 1000, err) &&
           check_range("the penalty window", settings->penalty_window, 0, MAX_PENALTY_WINDOW, err);
}

static bool allocate(hr_sampler *sampler, hr_error *err) {
    const hr_sampling *settings = &sampler->settings;
    sampler->heap = hr_alloc(settings->top_k, sizeof *sampler->heap, err);
    sampler->work = hr_alloc(hr_round_up(sampler->vocabulary, BLOCK), sizeof *sampler->work, err);
    if (!sampler->heap || !sampler->work) return false;
    if (settings->repeat_penalty == 1 && settings->presence_penalty == 0 &&
        settings->frequency_penalty == 0)
        return true;
    sampler->counts = hr_alloc(sampler->vocabulary, sizeof *sampler->counts, err);
    sampler->seen = hr_alloc(sampler->vocabulary, sizeof *sampler->seen, err);
    sampler->window = hr_alloc(settings->penalty_window, sizeof *sampler->window, err);
    return sampler->counts && sampler->seen && sampler->window;
}

hr_sampler *hr_sampler_create(const hr_sampling *sampling, uint32_t vocabulary, hr_error *err) {
    hr_sampling settings = HR_INIT(hr_sampling);
    if (!hr_take_sized(&settings, sampling, "hr_sampling", err) ||
        !check_settings(&settings, vocabulary, err))
        return NULL;
    if (settings.top_p == 0) settings.top_p = 1;
    if (settings.repeat_penalty == 0) settings.repeat_penalty = 1;
    if (settings.top_k >= vocabulary) settings.top_k = 0;
    if (settings.temperature == 0) settings.top_k = 1;

    hr_sampler *sampler = hr_alloc(1, sizeof *sampler, err);
    if (!sampler) return NULL;
    *sampler =
        (hr_sampler){.settings = settings, .vocabulary = vocabulary, .random = settings.seed};
    sampler->raises = settings.repeat_penalty < 1 || settings.presence_penalty < 0 ||
                      settings.frequency_penalty < 0;
    if (allocate(sampler, err)) return sampler;
    hr_sampler_destroy(sampler);
    return NULL;
}

bool hr_sampler_bias(hr_sampler *sampler, hr_token token, float bias, hr_error *err) {
    if (!check_range("the id of a biased token", token, 0, (double)sampler->vocabulary - 1, err) ||
        !check_range("a token's bias", bias, -1000, 1000, err) ||
        !hr_grow(&sampler->biased, &sampler->biased_capacity, sampler->biased_count + 1,
                 sizeof *sampler->biased, err))
        return false;
    if (!sampler->biases) sampler->biases = hr_alloc(sampler->vocabulary, sizeof(float), err);
    if (!sampler->biases) return false;
    sampler->biased[sampler->biased_count++] = token;
    sampler->biases[token] += bias;
    sampler->raises |= bias > 0;
    return true;
}

void hr_sampler_destroy(hr_sampler *sampler) {
    if (!sampler) return;
    free(sampler->biases);
    free(sampler->biased);
    free(sampler->heap);
    free(sampler->work);
    free(sampler->counts);
    free(sampler->seen);
    free(sampler->window);
    free(sampler);
}
