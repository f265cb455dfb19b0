/* Sampling from what a back end's `sift` leaves of a row of logits. */
#ifndef HR_RUNTIME_SAMPLER_H
#define HR_RUNTIME_SAMPLER_H

#include "base/base.h"

/* It is for that vocabulary, looks only at a few likeliest tokens, and never raises a logit. */
bool hr_sampler_can_sift(const hr_sampler *sampler, size_t vocabulary);

/* As hr_sample on the whole row. False, with the sampler unchanged, if a token that was left out
 * might have mattered. */
bool hr_sample_sifted(hr_sampler *sampler, const hr_logprob *likely, hr_token *token);

#endif
