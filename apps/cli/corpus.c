#include "corpus.h"

#include "input.h"
#include "terminal.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

bool hr_cli_encode_text(const hr_engine *engine, const hr_settings *settings, const char *text,
                        hr_token **tokens, size_t *count, hr_error *err) {
    const hr_tokenizer *tokenizer = hr_model_tokenizer(engine->model, err);
    if (!tokenizer || !hr_engine_admit_text(engine, text, err) ||
        !hr_encode(tokenizer, text, strlen(text), HR_ENCODE_BOS, tokens, count, err))
        return false;
    if (*count > settings->max_tokens) *count = settings->max_tokens;
    return true;
}

static bool check_text(const hr_settings *settings, const char *text, hr_error *err) {
    struct stat in, out;
    if (!text[strspn(text, " \t\n\v\f\r")])
        return fail(err,
                    "the calibration text %s is empty; give some text like what the model will see",
                    settings->file);
    if (stat(settings->file, &in) == 0 && stat(settings->output, &out) == 0 &&
        in.st_dev == out.st_dev && in.st_ino == out.st_ino)
        return fail(err, "%s is an input, and is never replaced; give -o another name",
                    settings->output);
    return true;
}

/* A budget too small for the model is left for the work itself to refuse, which knows its needs. */
static bool open_for_tokens(hr_engine *engine, const char *path, hr_settings settings,
                            hr_error *err) {
    uint64_t budget = settings.options.memory;
    if (budget) settings.options.memory = INT64_MAX;
    settings.options.context = 1;
    settings.options.draft = "off";
    if (!hr_engine_open(engine, path, &settings, err)) return false;
    if (budget)
        engine->info.budget =
            budget > engine->info.least_budget ? budget : engine->info.least_budget;
    return true;
}

bool hr_cli_corpus_open(hr_corpus *corpus, const char *path, const hr_settings *settings,
                        hr_error *err) {
    if (!settings->file) return fail_usage(err, "give the calibration text with -f FILE");
    const char *slash =
        strrchr(settings->file, '/'); /* the name goes into files that people share */
    *corpus = (hr_corpus){.size = sizeof *corpus,
                          .chunk = settings->chunk,
                          .name = slash ? slash + 1 : settings->file};
    hr_engine engine = {0};
    hr_token *tokens = NULL;
    char *text = hr_cli_read_text(settings->file, err);
    bool ok = text && check_text(settings, text, err) &&
              open_for_tokens(&engine, path, *settings, err) &&
              hr_cli_encode_text(&engine, settings, text, &tokens, &corpus->count, err);
    corpus->tokens = tokens;
    hr_engine_close(&engine);
    free(text);
    return ok;
}

void hr_cli_corpus_close(hr_corpus *corpus) {
    hr_free((void *)corpus->tokens);
}

void hr_cli_list_expert(void *array, uint32_t layer, uint32_t expert) {
    hr_report_append(array, json_pack("[ii]", (int)layer, (int)expert));
}

void hr_cli_report_unreached(json_t *report, json_t *unreached) {
    size_t count = json_array_size(unreached);
    const json_t *first = json_array_get(unreached, 0);
    if (count)
        hr_terminal_note("the text never reached %zu expert%s, such as expert %d of layer %d "
                         "(--json lists all); "
                         "a longer or more varied text would tell more",
                         count, count == 1 ? "" : "s",
                         (int)json_integer_value(json_array_get(first, 1)),
                         (int)json_integer_value(json_array_get(first, 0)));
    hr_report_set(report, "unreached", json_incref(unreached));
}

void hr_cli_report_healing(json_t *report, const hr_healing *healing) {
    hr_terminal_note("healed %u of %u layers, which removed %.1f%% of their error on held-out text",
                     healing->healed, healing->layers, 100 * healing->gain);
    hr_report_count(report, "healed_layers", healing->healed);
    hr_report_real(report, "healing_gain", healing->gain);
}
