#include "runtime/forecast.h"

#include <math.h>

#define OUTCOME_DECAY 0.97F
#define TIMING_DECAY 0.98
#define GUESS_SHARE 0.06 /* of a pass of one row, until it is timed */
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
    for (size_t i = 0; i < HR_MODEL_GRADES; i++)
        forecast->shares[i] = 1.F / HR_MODEL_GRADES;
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
    for (size_t i = 0; grade >= HR_LOOKUP_GRADES && i < HR_MODEL_GRADES; i++)
        forecast->shares[i] +=
            (1 - OUTCOME_DECAY) * ((float)(HR_LOOKUP_GRADES + i == grade) - forecast->shares[i]);
}

double hr_forecast_gain(const hr_forecast *forecast, double chance, double price) {
    double gain = 0;
    for (size_t i = 0; i < HR_MODEL_GRADES; i++) {
        double right = chance * hr_forecast_chance(forecast, (uint8_t)(HR_LOOKUP_GRADES + i));
        gain += forecast->shares[i] * fmax(right - price, 0);
    }
    return gain;
}

/* The slope of the line, drawn towards the presumed one while all passes are of much one size. */
static double row_seconds(const hr_forecast *f) {
    if (!f->weight) return 0;
    double rows = f->rows / f->weight, seconds = f->seconds / f->weight;
    double presumed = seconds / (1 / f->row_share - 1 + rows);
    double slope = (f->rows_seconds - rows * f->seconds + PRIOR_SPREAD * presumed) /
                   (f->rows_rows - rows * f->rows + PRIOR_SPREAD);
    return fmin(fmax(slope, 0.03 * seconds / rows), seconds / rows);
}

double hr_forecast_cost(const hr_forecast *f, uint32_t rows) {
    double unit = row_seconds(f);
    return rows + (unit > 0 ? (f->seconds / unit - f->rows) / f->weight : 1 / f->row_share - 1);
}

void hr_forecast_timing(hr_forecast *f, uint32_t rows, double seconds) {
    /* A pass that another program held up says little about the next. */
    double expected = hr_forecast_cost(f, rows) * row_seconds(f);
    if (expected > 0) seconds = fmin(seconds, 3 * expected);
    f->weight = TIMING_DECAY * f->weight + 1;
    f->rows = TIMING_DECAY * f->rows + rows;
    f->seconds = TIMING_DECAY * f->seconds + seconds;
    f->rows_rows = TIMING_DECAY * f->rows_rows + (double)rows * rows;
    f->rows_seconds = TIMING_DECAY * f->rows_seconds + rows * seconds;
}

double hr_forecast_guess_cost(const hr_forecast *f) {
    double unit = row_seconds(f);
    return unit > 0 && f->guess_seconds > 0 ? f->guess_seconds / unit : GUESS_SHARE / f->row_share;
}

void hr_forecast_guess_timing(hr_forecast *f, double seconds) {
    if (f->guess_seconds == 0) f->guess_seconds = seconds;
    f->guess_seconds += (fmin(seconds, 3 * f->guess_seconds) - f->guess_seconds) / 8;
}
