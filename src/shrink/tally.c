/* Perplexity, and the distance from a reference, added up one row of logits at a time in f64. */
#include <math.h>
#include <stdlib.h>

#include "base/base.h"

typedef struct moments {
    double count, sum, squares;
} moments;

struct hr_tally {
    size_t vocabulary, rows;
    moments surprise, reference_surprise; /* -log p(next token) */
    moments divergence;
    double *divergences; /* for the quantiles */
    size_t compared, capacity, agreements;
};

static void observe(moments *m, double value) {
    *m = (moments){m->count + 1, m->sum + value, m->squares + value * value};
}

static double mean(moments m) {
    return m.count ? m.sum / m.count : NAN;
}

static double standard_error(moments m) {
    if (m.count < 2) return NAN;
    return sqrt(fmax(m.squares / m.count - mean(m) * mean(m), 0) / (m.count - 1));
}

typedef struct softmax {
    size_t best;
    double log_total; /* log p(i) = logit i - log_total */
    double lead;      /* the mean under p of the logits less the other row's */
} softmax;

static softmax normalise(const float *logits, const float *other, size_t count) {
    size_t best = 0;
    for (size_t i = 1; i < count; i++)
        if (logits[i] > logits[best]) best = i;
    double top = logits[best], total = 0, lead = 0;
    for (size_t i = 0; i < count; i++) {
        double weight = exp(logits[i] - top);
        total += weight;
        if (other && weight > 0) lead += weight * ((double)logits[i] - other[i]);
    }
    return (softmax){best, top + log(total), lead / total};
}

hr_tally *hr_tally_create(uint32_t vocabulary, hr_error *err) {
    if (!vocabulary) {
        hr_set_error(err, HR_ERROR_ARGUMENT, "a tally needs a vocabulary of at least one token");
        return NULL;
    }
    hr_tally *tally = hr_alloc(1, sizeof *tally, err);
    if (tally) tally->vocabulary = vocabulary;
    return tally;
}

void hr_tally_destroy(hr_tally *tally) {
    if (tally) free(tally->divergences);
    free(tally);
}

bool hr_tally_add(hr_tally *tally, const float *logits, const float *reference, hr_token next,
                  hr_error *err) {
    if (next != HR_NO_TOKEN && (uint32_t)next >= tally->vocabulary)
        return hr_fail(err, HR_ERROR_ARGUMENT, "token id %d is outside the vocabulary of %zu", next,
                       tally->vocabulary);
    softmax ours = normalise(logits, NULL, tally->vocabulary);
    softmax theirs = reference ? normalise(reference, logits, tally->vocabulary) : ours;
    if (!isfinite(ours.log_total) || !isfinite(theirs.log_total))
        return hr_fail(err, HR_ERROR_NUMERIC, "row %zu holds NaN or infinity; compute it again",
                       tally->rows);
    if (reference) {
        if (!hr_grow(&tally->divergences, &tally->capacity, tally->compared + 1, sizeof(double),
                     err))
            return false;
        /* Rounding can leave it just below 0. */
        double divergence = fmax(theirs.lead - (theirs.log_total - ours.log_total), 0);
        observe(&tally->divergence, divergence);
        tally->divergences[tally->compared++] = divergence;
        tally->agreements += ours.best == theirs.best;
        if (next != HR_NO_TOKEN)
            observe(&tally->reference_surprise, theirs.log_total - reference[next]);
    }
    if (next != HR_NO_TOKEN) observe(&tally->surprise, ours.log_total - logits[next]);
    tally->rows++;
    return true;
}

static double quantile(const hr_tally *tally, double share) {
    if (!tally->compared) return NAN;
    double place = share * (double)(tally->compared - 1), part = place - floor(place);
    const double *below = tally->divergences + (size_t)place;
    return part > 0 ? below[0] + part * (below[1] - below[0]) : below[0];
}

void hr_tally_get(hr_tally *tally, hr_scores *scores) {
    hr_sort_doubles(tally->divergences, tally->compared);
    double ours = exp(mean(tally->surprise)), theirs = exp(mean(tally->reference_surprise));
    hr_scores all = {
        .size = sizeof all,
        .rows = tally->rows,
        .perplexity = ours,
        .perplexity_error = ours * standard_error(tally->surprise),
        .reference_perplexity = theirs,
        .reference_perplexity_error = theirs * standard_error(tally->reference_surprise),
        .kl_mean = mean(tally->divergence),
        .kl_error = standard_error(tally->divergence),
        .kl_median = quantile(tally, 0.5),
        .kl_p90 = quantile(tally, 0.9),
        .kl_p99 = quantile(tally, 0.99),
        .kl_max = quantile(tally, 1),
        .top1 = tally->compared ? (double)tally->agreements / (double)tally->compared : NAN};
    hr_copy_sized(scores, &all);
}
