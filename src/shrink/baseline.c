/* A reference model's logits, kept on disk so that other models can have the whole budget. */
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "io/output.h"
#include "runtime/model.h"
#include "shrink/corpus.h"

struct hr_baseline {
    hr_corpus corpus; /* with tokens of its own */
    hr_token *tokens;
    uint32_t vocabulary;
    hr_output *file; /* never finished, and so never named */
};

typedef struct visit {
    const hr_baseline *baseline;
    int fd;
    float *row;
    hr_tally *tally;
    hr_error error; /* why a row was refused */
} visit;

static size_t row_bytes(const hr_baseline *baseline) {
    return baseline->vocabulary * sizeof(float);
}

static bool run(visit *v, hr_model *model, hr_logits_fn *receive, hr_error *err) {
    if (hr_corpus_run(&v->baseline->corpus, model, receive, v, err)) return true;
    if (err && v->error.status != HR_OK) *err = v->error;
    return false;
}

static bool save_row(void *user, size_t index, const float *logits) {
    visit *v = user;
    (void)index;
    return hr_output_write(v->baseline->file, logits, row_bytes(v->baseline), &v->error);
}

static bool record(hr_baseline *b, hr_model *model, const char *folder, hr_error *err) {
    char path[PATH_MAX + 1];
    snprintf(path, sizeof path, "%s/headrace-logits", folder);
    b->vocabulary = model->geometry->vocabulary;
    if (!(b->tokens = hr_alloc(b->corpus.count, sizeof *b->tokens, err))) return false;
    b->corpus.tokens = memcpy(b->tokens, b->corpus.tokens, b->corpus.count * sizeof *b->tokens);
    b->corpus.name = NULL;
    return (b->file = hr_output_create(path, true, err)) &&
           hr_output_reserve(b->file, b->corpus.count * row_bytes(b), err) &&
           run(&(visit){.baseline = b}, model, save_row, err);
}

hr_baseline *hr_baseline_record(hr_model *reference, const hr_corpus *corpus, const char *folder,
                                hr_error *err) {
    hr_baseline *baseline = hr_alloc(1, sizeof *baseline, err);
    if (baseline && hr_corpus_take(&baseline->corpus, corpus, err) &&
        record(baseline, reference, folder, err))
        return baseline;
    hr_baseline_destroy(baseline);
    return NULL;
}

void hr_baseline_destroy(hr_baseline *baseline) {
    if (!baseline) return;
    hr_output_close(baseline->file);
    free(baseline->tokens);
    free(baseline);
}

static bool compare_row(void *user, size_t index, const float *logits) {
    visit *v = user;
    size_t bytes = row_bytes(v->baseline);
    if (pread(v->fd, v->row, bytes, (off_t)(index * bytes)) != (ssize_t)bytes)
        return hr_fail(&v->error, HR_ERROR_IO,
                       "cannot read the reference's logits back; check the disk");
    (void)posix_fadvise(v->fd, 0, (off_t)((index + 1) * bytes), POSIX_FADV_DONTNEED);
    return hr_tally_add(v->tally, logits, v->row, hr_corpus_next(&v->baseline->corpus, index),
                        &v->error);
}

bool hr_baseline_compare(const hr_baseline *baseline, hr_model *model, hr_scores *scores,
                         hr_error *err) {
    if (model->geometry->vocabulary != baseline->vocabulary)
        return hr_fail(
            err, HR_ERROR_ARGUMENT,
            "%s has %u tokens and the reference has %u; compare models of one vocabulary",
            hr_source_path(model->source), model->geometry->vocabulary, baseline->vocabulary);
    visit v = {baseline, .fd = open(hr_output_draft(baseline->file), O_RDONLY | O_CLOEXEC)};
    if (v.fd < 0) return hr_fail(err, HR_ERROR_IO, "cannot open the reference's logits: %m");
    bool ok = (v.row = hr_alloc(1, row_bytes(baseline), err)) &&
              (v.tally = hr_tally_create(baseline->vocabulary, err)) &&
              run(&v, model, compare_row, err);
    if (ok) hr_tally_get(v.tally, scores);
    hr_tally_destroy(v.tally);
    free(v.row);
    close(v.fd);
    return ok;
}
