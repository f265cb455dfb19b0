/* What a drafted token is likely to gain and to cost, learnt from the steps so far. */
#ifndef HR_RUNTIME_FORECAST_H
#define HR_RUNTIME_FORECAST_H

#include "backend/state.h"

/* A guess has a grade: how long a match it came from, or how sure the model's drafter was. */
enum { HR_LOOKUP_GRADES = 8, HR_MODEL_GRADES = 8, HR_GRADES = HR_LOOKUP_GRADES + HR_MODEL_GRADES };

typedef struct hr_draft {
    uint32_t guessed; /* all teach the forecast */
    uint32_t count;   /* the first ones, which are worth verifying */
    hr_token tokens[HR_MAX_DRAFT];
    uint8_t grades[HR_MAX_DRAFT];
} hr_draft;

typedef struct hr_forecast {
    float hits[HR_GRADES], tries[HR_GRADES];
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

/* What a pass costs, in units of one more row. */
double hr_forecast_cost(const hr_forecast *forecast, uint32_t rows);
void hr_forecast_timing(hr_forecast *forecast, uint32_t rows, double seconds);

/* The seconds of that unit; 0 before the first timing. */
double hr_forecast_row_seconds(const hr_forecast *forecast);

#endif
