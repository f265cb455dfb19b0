/* How a model drafts: its settings, its drafter's files, and what it has learnt. */
#ifndef HR_RUNTIME_DRAFTING_H
#define HR_RUNTIME_DRAFTING_H

#include "format/catalogue.h"
#include "runtime/forecast.h"

typedef enum hr_draft_mode {
    HR_DRAFT_AUTO,
    HR_DRAFT_OFF,
    HR_DRAFT_LOOKUP,
    HR_DRAFT_MTP
} hr_draft_mode;

typedef struct hr_drafting {
    hr_draft_mode mode;
    uint32_t most;     /* tokens in a draft; 0 if drafting is off */
    bool timed;        /* the forecast heeds the clock, so drafts differ from run to run */
    hr_source *source; /* with its catalogue, NULL unless the drafter is a file of its own */
    hr_catalogue *catalogue;
    hr_forecast forecast;
    uint32_t idle_steps; /* since the model's drafter was last asked */
    uint64_t drafted, accepted;
} hr_drafting;

/* Gives the built network the drafter that the mode calls for: the one at `path` if there is a
 * path, else the model's own, else one beside it. */
bool hr_drafting_open(hr_model *model, const char *path, hr_error *err);
void hr_drafting_close(hr_drafting *drafting);

#endif
