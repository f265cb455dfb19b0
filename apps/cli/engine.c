#include "engine.h"

#include "hub/hub.h"
#include "terminal.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum {
    MIB = 1 << 20,
    TOKENIZING_BYTES =
        32, /* for a byte of a text that is one word, the template's copies included */
};

static bool show_progress(void *user, hr_stage stage, uint64_t done, uint64_t total) {
    static const struct {
        const char *label;
        hr_unit unit;
    } bars[] = {
        [HR_STAGE_LOAD] = {"loading", HR_UNIT_BYTES},
        [HR_STAGE_PROMPT] = {"reading the prompt", HR_UNIT_TOKENS},
        [HR_STAGE_WRITE] = {"writing", HR_UNIT_BYTES},
        [HR_STAGE_CORPUS] = {"reading the text", HR_UNIT_TOKENS},
        [HR_STAGE_FIT] = {"healing", HR_UNIT_LAYERS},
        [HR_STAGE_TOWER] = {"encoding media", HR_UNIT_LAYERS},
    };
    hr_engine *engine = user;
    if (engine && engine->prompt_total && stage != HR_STAGE_TOWER) {
        done += engine->prompt_done;
        total = engine->prompt_total;
    }
    if (engine) engine->in_prompt = stage == HR_STAGE_PROMPT && done < total;
    hr_terminal_progress(bars[stage].label, bars[stage].unit, done, total);
    return !hr_terminal_interrupted();
}

hr_model_options hr_engine_options(const hr_settings *settings) {
    hr_model_options options = settings->options;
    options.progress = show_progress;
    return options;
}

uint64_t hr_cli_media_room(const hr_settings *settings) {
    const uint64_t least = 2 * (uint64_t)MIB, most = 32 * (uint64_t)MIB;
    uint64_t share = settings->options.memory ? settings->options.memory / 256 : most;
    if (settings->max_media) return settings->max_media;
    return share < least ? least : share > most ? most : share;
}

void hr_cli_note_device(const hr_model_info *info) {
    if (info->device_note) hr_terminal_note("%s; using the CPU", info->device_note);
    if (info->card)
        hr_terminal_note("using the %s, with up to %s of its memory", info->card,
                         hr_cli_size((double)info->vram_budget).text);
}

bool hr_engine_open(hr_engine *engine, const char *name, const hr_settings *settings,
                    hr_error *err) {
    *engine = (hr_engine){.info = HR_INIT(hr_model_info)};
    char *path = hr_hub_locate(name, settings, err);
    if (!path) return false;
    hr_model_options options = hr_engine_options(settings);
    options.progress_user = engine;
    engine->model = hr_model_open(path, &options, err);
    free(path);
    if (!engine->model) return false;
    hr_model_get_info(engine->model, &engine->info);
    hr_cli_note_device(&engine->info);
    return true;
}

void hr_engine_close(hr_engine *engine) {
    if (engine->model) hr_model_close(engine->model);
    engine->model = NULL;
}

bool hr_engine_admit_text(const hr_engine *engine, const char *text, hr_error *err) {
    uint64_t length = strlen(text), need = engine->info.process_bytes + TOKENIZING_BYTES * length;
    if (need <= engine->info.budget) return true;
    return fail(err,
                "tokenizing %s of text could pass the memory budget; shorten it, or use "
                "--mem %" PRIu64 "M or more",
                hr_cli_size((double)length).text, need / MIB + 2); /* processes differ a little */
}

static bool check_context(const hr_model_info *info, const char *what, uint64_t tokens,
                          hr_error *err) {
    if (tokens <= info->context) return true;
    const char *more = info->card ? ", or raise --ctx or --vram" : ", or raise --ctx or --mem";
    return fail(err, "%s has %" PRIu64 " tokens, but the context holds %" PRIu32 "; shorten it%s",
                what, tokens, info->context, tokens <= info->trained_context ? more : "");
}

bool hr_engine_load(hr_engine *engine, const char *what, uint64_t tokens, hr_error *err) {
    if (!check_context(&engine->info, what, tokens, err)) return false;
    double start = hr_cli_now();
    if (!hr_model_load(engine->model, err)) return false;
    engine->load_seconds = hr_cli_now() - start;
    hr_model_get_info(engine->model, &engine->info); /* an automatic budget may have shrunk */
    return check_context(&engine->info, what, tokens, err);
}

static void add_counters(const hr_engine *engine, hr_work *work, int sign) {
    hr_stats stats = HR_INIT(hr_stats);
    hr_model_get_stats(engine->model, &stats);
    work->disk_bytes += (uint64_t)sign * stats.disk_bytes;
    work->expert_hits += (uint64_t)sign * stats.expert_hits;
    work->vram_hits += (uint64_t)sign * stats.vram_hits;
    work->expert_misses += (uint64_t)sign * stats.expert_misses;
    work->expert_guesses += (uint64_t)sign * stats.expert_guesses;
    work->good_guesses += (uint64_t)sign * stats.good_guesses;
    double seconds;
    for (size_t i = 0; i < MAX_PHASES && hr_model_phase(engine->model, i, &seconds); i++)
        work->phases[i] += sign * seconds;
}

void hr_engine_begin(const hr_engine *engine, hr_work *work) {
    add_counters(engine, work, -1);
    work->seconds -= hr_cli_now();
}

void hr_engine_end(const hr_engine *engine, hr_work *work, uint64_t tokens) {
    work->seconds += hr_cli_now();
    work->tokens += tokens;
    add_counters(engine, work, +1);
}

hr_sampling hr_cli_choose_sampling(const hr_tokenizer *tokenizer, const hr_sampling *given) {
    hr_sampling sampling = HR_INIT(hr_sampling);
    hr_sampling_defaults(tokenizer, &sampling);
    sampling.seed = given->seed;
    if (!isnan(given->temperature)) sampling.temperature = given->temperature;
    if (given->top_k != UNSET) sampling.top_k = given->top_k;
    if (!isnan(given->top_p)) sampling.top_p = given->top_p;
    if (!isnan(given->min_p)) sampling.min_p = given->min_p;
    if (!isnan(given->repeat_penalty)) sampling.repeat_penalty = given->repeat_penalty;
    if (!isnan(given->presence_penalty)) sampling.presence_penalty = given->presence_penalty;
    if (!isnan(given->frequency_penalty)) sampling.frequency_penalty = given->frequency_penalty;
    if (given->penalty_window != UNSET) sampling.penalty_window = given->penalty_window;
    return sampling;
}

void hr_engine_sample(hr_engine *engine, hr_sampler *sampler, const float *logits,
                      hr_token *token) {
    if (!logits) return;
    double start = hr_cli_now();
    *token = hr_sample(sampler, logits);
    engine->sampling_seconds += hr_cli_now() - start;
    engine->samples++;
}

double hr_work_rate(const hr_work *work) {
    return work->tokens ? (double)work->tokens / work->seconds : 0;
}
