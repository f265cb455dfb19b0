/* Runs a model over a corpus, one chunk after another. */
#ifndef HR_SHRINK_CORPUS_H
#define HR_SHRINK_CORPUS_H

#include "backend/tap.h"

/* Copies in a caller's corpus and gives it its defaults. Refuses one without tokens. */
bool hr_corpus_take(hr_corpus *to, const hr_corpus *from, hr_error *err);

/* Opens a model with a plan for the corpus's chunks, and nothing that only generation needs. */
hr_model *hr_corpus_open_model(const hr_corpus *corpus, const char *path,
                               const hr_model_options *options, hr_error *err);

/* The same, with a tap that must outlive the model. A budget that is too small is not refused yet,
 * so that hr_model_set_aside, which must come before loading, can name one that does for all. */
hr_model *hr_corpus_open_tapped(const hr_corpus *corpus, const char *path,
                                const hr_model_options *options, const hr_tap *tap, hr_error *err);

/* Plans again, for a caller that will hold `bytes` of its own. */
bool hr_model_set_aside(hr_model *model, size_t bytes, hr_error *err);

/* What could still be set aside. */
size_t hr_model_spare(const hr_model *model);

/* `receive` gets the logits after each token, by its index in the corpus. Without it the corpus is
 * read for the model's tap alone, and chunks share passes where that saves reading experts. */
bool hr_corpus_run(const hr_corpus *corpus, hr_model *model, hr_logits_fn *receive, void *user,
                   hr_error *err);

/* The token that the logits after tokens[index] should predict, or HR_NO_TOKEN at a chunk's end. */
hr_token hr_corpus_next(const hr_corpus *corpus, size_t index);

#endif
