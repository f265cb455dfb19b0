/* A model as the commands use it: opened from the settings, with its work measured. */
#ifndef HR_CLI_ENGINE_H
#define HR_CLI_ENGINE_H

#include "cli.h"

enum { MAX_PHASES = 32 };

/* What one kind of pass has cost so far. */
typedef struct hr_work {
    uint64_t tokens, disk_bytes, expert_hits, vram_hits, expert_misses, expert_guesses,
        good_guesses;
    double seconds, phases[MAX_PHASES];
} hr_work;

typedef struct hr_engine {
    hr_model *model;
    hr_model_info info;
    bool in_prompt;                     /* and so the progress bar is taken */
    uint64_t prompt_done, prompt_total; /* tokens, while a prompt is fed in several calls */
    hr_work prefill, decode;
    double load_seconds, sampling_seconds;
    uint64_t samples;
} hr_engine;

/* The settings' options, with progress bars, for calls that open a model themselves. */
hr_model_options hr_engine_options(const hr_settings *settings);

/* --max-media, or its default. */
uint64_t hr_cli_media_room(const hr_settings *settings);

/* `name` is a path or hf:ORG/REPO[:FILE]. The engine must not move; close it even on failure. */
bool hr_engine_open(hr_engine *engine, const char *name, const hr_settings *settings,
                    hr_error *err);
void hr_cli_note_device(const hr_model_info *info);
void hr_engine_close(hr_engine *engine);

/* Refuses a text whose tokenizing could pass the budget. Call it before the weights load. */
bool hr_engine_admit_text(const hr_engine *engine, const char *text, hr_error *err);

/* Loads the weights, unless `what` needs more tokens than the context holds. */
bool hr_engine_load(hr_engine *engine, const char *what, uint64_t tokens, hr_error *err);

/* Adds what happens between the two calls to `work`, which means nothing meanwhile. The caller
 * takes from work->seconds what it spends outside the model. */
void hr_engine_begin(const hr_engine *engine, hr_work *work);
void hr_engine_end(const hr_engine *engine, hr_work *work, uint64_t tokens);

/* The model's own sampling, with what the command line gave in its place. */
hr_sampling hr_cli_choose_sampling(const hr_tokenizer *tokenizer, const hr_sampling *given);

/* hr_sample, timed, for a `pick`. Without logits, the step has left the token there already. */
void hr_engine_sample(hr_engine *engine, hr_sampler *sampler, const float *logits, hr_token *token);

/* Tokens a second, or 0 if there were none. */
double hr_work_rate(const hr_work *work);

#endif
