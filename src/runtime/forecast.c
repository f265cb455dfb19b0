#include "runtime/forecast.h"

#include <math.h>

#define OUTCOME_DECAY 0.97F
#define TIMING_DECAY 0.98
#define PRIOR_TRIES 3
#define PRIOR_SPREAD 6 /* the presumed slope weighs as much as passes of this summed variance */

void hr_forecast_init(hr_forecast *forecast, double row_share) {
    static const float by_match[HR_LOOKUP_GRADES] = {0.1F, 0.2F, 0.3F,  0.4F,
                                                     0.6F, 0.7F, 0.85F, 0.95F};
    *forecast = (hr_forecast){.row_share = row_share};
    for (size_t grade = 0; grade < HR_GRADES; grade++) {
        float chance = grade < HR_LOOKUP_GRADES
                           ? by_match[grade]
                           : ((float)(grade - HR_LOOKUP_GRADES) + 0.5F) / HR_MODEL_GRADES;
        forecast->tries[grade] = PRIOR_TRIES;
        forecast->hits[grade] = PRIOR_TRIES * chance;
    }
}

uint8_t hr_grade_of_match(size_t length) {
    static const size_t longest[HR_LOOKUP_GRADES - 1] = {1, 2, 3, 5, 8, 14, 24};
    uint8_t grade = 0;
    while (grade < HR_COUNT(longest) && length > longest[grade])
        grade++;
    return grade;
}

uint8_t hr_grade_of_confidence(float probability) {
    float step = fminf(fmaxf(probability, 0) * HR_MODEL_GRADES, HR_MODEL_GRADES - 1);
    return HR_LOOKUP_GRADES + (uint8_t)step;
}

double hr_forecast_chance(const hr_forecast *forecast, uint8_t grade) {
    return forecast->hits[grade] / forecast->tries[grade];
}

void hr_forecast_outcome(hr_forecast *forecast, uint8_t grade, bool hit) {
    forecast->hits[grade] = OUTCOME_DECAY * forecast->hits[grade] + (float)hit;
    forecast->tries[grade] = OUTCOME_DECAY * forecast->tries[grade] + 1;
}

/* The slope of the line, drawn towards the presumed one while all passes are of much one size. */
double hr_forecast_row_seconds(const hr_forecast *f) {
    if (!f->weight) return 0;
    double rows = f->rows / f->weight, seconds = f->seconds / f->weight;
    double presumed = seconds / (1 / f->row_share - 1 + rows);
    double slope = (f->rows_seconds - rows * f->seconds + PRIOR_SPREAD * presumed) /
                   (f->rows_rows - rows * f->rows + PRIOR_SPREAD);
    return fmin(fmax(slope, 0.03 * seconds / rows), seconds / rows);
}

double hr_forecast_cost(const hr_forecast *f, uint32_t rows) {
    double unit = hr_forecast_row_seconds(f);
    return rows + (unit > 0 ? (f->seconds / unit - f->rows) / f->weight : 1 / f->row_share - 1);
}

void hr_forecast_timing(hr_forecast *f, uint32_t rows, double seconds) {
    /* A pass that another program held up says little about the next. */
    double expected = hr_forecast_cost(f, rows) * hr_forecast_row_seconds(f);
    if (expected > 0) seconds = fmin(seconds, 3 * expected);
    f->weight = TIMING_DECAY * f->weight + 1;
    f->rows = TIMING_DECAY * f->rows + rows;
    f->seconds = TIMING_DECAY * f->seconds + seconds;
    f->rows_rows = TIMING_DECAY * f->rows_rows + (double)rows * rows;
    f->rows_seconds = TIMING_DECAY * f->rows_seconds + rows * seconds;
}
