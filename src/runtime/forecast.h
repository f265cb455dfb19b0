/* What a drafted token is likely to gain and to cost, learnt from the steps so far. */
#ifndef HR_RUNTIME_FORECAST_H
#define HR_RUNTIME_FORECAST_H

#include "base/basics.h"

/* A guess has a grade: how long a match it came from, or how sure the model's drafter was. */
enum { HR_LOOKUP_GRADES = 8, HR_MODEL_GRADES = 8, HR_GRADES = HR_LOOKUP_GRADES + HR_MODEL_GRADES };

typedef struct hr_forecast {
    float hits[HR_GRADES], tries[HR_GRADES];
    float shares[HR_MODEL_GRADES]; /* of the drafter's guesses; they add up to 1 */
    double guess_seconds;
    double row_share; /* what a second row is presumed to add to a pass of one */
    /* Decayed sums over passes, for a line through their seconds by their rows. */
    double weight, rows, seconds, rows_rows, rows_seconds;
} hr_forecast;

void hr_forecast_init(hr_forecast *forecast, double row_share);

uint8_t hr_grade_of_match(size_t length);
uint8_t hr_grade_of_confidence(float probability);

/* That a guess is right, if those before it were. */
double hr_forecast_chance(const hr_forecast *forecast, uint8_t grade);
void hr_forecast_outcome(hr_forecast *forecast, uint8_t grade, bool hit);

/* The tokens that one more guess of the drafter is expected to yield, less the `price` of its row
 * if it gets one. `chance` is that the guesses before it are right. */
double hr_forecast_gain(const hr_forecast *forecast, double chance, double price);

/* What a pass costs, in units of one more row. */
double hr_forecast_cost(const hr_forecast *forecast, uint32_t rows);
void hr_forecast_timing(hr_forecast *forecast, uint32_t rows, double seconds);

/* What a step of the drafter costs, in the same units. */
double hr_forecast_guess_cost(const hr_forecast *forecast);
void hr_forecast_guess_timing(hr_forecast *forecast, double seconds);

#endif
