/* What a back end's `sift` gives for one row, the slow way. */
#ifndef HR_TESTS_SIFT_H
#define HR_TESTS_SIFT_H

#include <math.h>
#include <stdlib.h>

#include "backend/backend.h"

static inline hr_logprob *plain_sift(const float *logits, size_t vocabulary) {
    size_t groups = hr_sift_groups(vocabulary);
    hr_logprob *likely = malloc(groups * HR_SIFT_DEPTH * sizeof *likely);
    for (size_t first = 0; first < groups; first++) {
        hr_logprob *group = likely + first * HR_SIFT_DEPTH;
        for (size_t at = 0; at < HR_SIFT_DEPTH; at++)
            group[at] = (hr_logprob){-INFINITY, 0};
        for (size_t token = first; token < vocabulary; token += groups) {
            size_t at = HR_SIFT_DEPTH;
            for (; at && logits[token] > group[at - 1].value; at--)
                if (at < HR_SIFT_DEPTH) group[at] = group[at - 1];
            if (at < HR_SIFT_DEPTH) group[at] = (hr_logprob){logits[token], (hr_token)token};
        }
    }
    return likely;
}

#endif
