/* One reading of a text, which tells how much each input column and each expert matters. */
#ifndef HR_SHRINK_CALIBRATE_H
#define HR_SHRINK_CALIBRATE_H

#include "io/output.h"

typedef struct hr_expert_use {
    uint64_t tokens;
    double contribution; /* the sum over them of its router weight times the norm of its output */
} hr_expert_use;

typedef struct hr_calibration {
    hr_output *imatrix; /* the importance matrix is written here, if this is set */
    bool legacy;        /* as .dat */

    uint32_t layers, experts;
    hr_expert_use *use; /* [layers][experts], to be freed; NULL for a dense model */
} hr_calibration;

/* Has the model open during the call only, so what follows has the whole budget. */
bool hr_calibrate(const char *path, const hr_model_options *options, const hr_corpus *corpus,
                  hr_calibration *calibration, hr_error *err);

/* Calls `report`, if there is one, for each expert that got no token. */
void hr_report_unreached(const hr_calibration *calibration, hr_expert_fn *report, void *user);

typedef enum hr_ranking { HR_BY_CONTRIBUTION, HR_BY_FREQUENCY, HR_BY_CHANCE } hr_ranking;

/* Each of `layers` layers' `keep` best experts, in ascending order, as an hr_recipe takes them.
 * Ties go to the lower id, and so do layers that calibration never ran. Free the result. */
uint32_t *hr_choose_experts(const hr_calibration *calibration, hr_ranking ranking, uint64_t seed,
                            uint32_t layers, uint32_t keep, hr_error *err);

#endif
