/* A model's options: their words and their limits. */
#ifndef HR_RUNTIME_OPTIONS_H
#define HR_RUNTIME_OPTIONS_H

#include "format/source.h"
#include "io/reader.h"

enum { HR_MAX_CONTEXT = 1 << 24 };

typedef enum hr_device { HR_ON_ANY, HR_ON_CPU, HR_ON_CUDA } hr_device;

/* The index of an option's `value` in a list that ends with NULL; 0 if there is no value. */
bool hr_choose(const char *flag, const char *value, const char *const *names, const char *advice,
               int *index, hr_error *err);

bool hr_choose_device(const hr_model_options *o, hr_device *chosen, hr_error *err);
bool hr_choose_reader(const hr_model_options *o, hr_reader_kind *kind, hr_error *err);

/* Checks those that need no file, and notes them in the model. */
bool hr_take_options(hr_model *model, const hr_model_options *o, hr_error *err);

/* For work that only the CPU can do. Fails if the options insist on a card. */
bool hr_keep_to_cpu(hr_model_options *o, const char *work, hr_error *err);

/* Heeds the options' norms and table. */
bool hr_amend_source(hr_source *source, const hr_model_options *o, hr_error *err);

#endif
