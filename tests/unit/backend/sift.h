/* What a back end's `sift` gives for one row, the slow way. */
#ifndef HR_TESTS_SIFT_H
#define HR_TESTS_SIFT_H

#include <math.h>
#include <stdlib.h>

#include "backend/backend.h"

static inline hr_logprob *plain_sift(const float *logits, size_t vocabulary) {
    size_t groups = hr_sift_groups(vocabulary);
    hr_logprob *likely = malloc(groups * HR_SIFT_DEPTH * sizeof *likely);
    for (size_t i = 0; i < groups * HR_SIFT_DEPTH; i++)
        likely[i] = (hr_logprob){-INFINITY, 0};
    for (size_t token = 0; token < vocabulary; token++) {
        hr_logprob *group = likely + token % groups * HR_SIFT_DEPTH;
        size_t at = HR_SIFT_DEPTH - 1;
        if (logits[token] <= group[at].value) continue;
        for (; at && logits[token] > group[at - 1].value; at--)
            group[at] = group[at - 1];
        group[at] = (hr_logprob){logits[token], (hr_token)token};
    }
    return likely;
}

#endif
