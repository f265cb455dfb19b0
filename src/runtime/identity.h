/* Which model a saved state belongs to. Either kind of identity may take one model for two, but
 * never two for one. */
#ifndef HR_RUNTIME_IDENTITY_H
#define HR_RUNTIME_IDENTITY_H

#include "base/base.h"

/* Names a sequence of tokens as one model has read it. The model's identity names the empty one. */
typedef struct hr_key {
    uint64_t high, low;
} hr_key;

static inline bool hr_key_equal(hr_key a, hr_key b) {
    return a.high == b.high && a.low == b.low;
}

hr_key hr_key_extend(hr_key key, const void *data, size_t bytes);

/* Sets model->settings and model->identity. Reads no weights, so a copy is another model. */
bool hr_model_identify(hr_model *model, const hr_model_options *options, hr_error *err);

/* An identity that copies share. It hashes every byte of the model's files, unless a note in
 * `directory` says what that gave for these very files. */
bool hr_model_identify_content(const hr_model *model, const char *directory, hr_key *identity,
                               hr_error *err);

#endif
