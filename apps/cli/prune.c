/* headrace imatrix and headrace prune: the two commands that learn from a text alone. */
#include "corpus.h"
#include "hub/hub.h"
#include "writing.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

typedef struct job {
    const hr_settings *settings;
    char *model;
    hr_model_options options;
    hr_corpus corpus;
    json_t *report, *unreached;
} job;

static bool collect(job *j, hr_error *err) {
    const char *path = j->settings->output, *ending = strrchr(path, '.');
    hr_imatrix_options options = {.size = sizeof options,
                                  .corpus = &j->corpus,
                                  .legacy = ending && !strcasecmp(ending, ".dat"),
                                  .replace = j->settings->force,
                                  .unreached = hr_cli_list_expert,
                                  .user = j->unreached};
    return hr_collect_imatrix(j->model, path, &j->options, &options, err);
}

static bool prune(job *j, hr_error *err) {
    const hr_settings *settings = j->settings;
    hr_healing healing = HR_INIT(hr_healing);
    hr_prune_options options = {.size = sizeof options,
                                .corpus = &j->corpus,
                                .keep = settings->prune.keep,
                                .rank = settings->prune.rank,
                                .seed = settings->prune.seed,
                                .heal = settings->heal,
                                .replace = settings->force,
                                .healing = &healing,
                                .unreached = hr_cli_list_expert,
                                .user = j->unreached};
    if (!hr_prune(j->model, settings->output, &j->options, &options, err)) return false;
    hr_report_count(j->report, "experts", options.keep);
    if (options.heal) hr_cli_report_healing(j->report, &healing);
    return true;
}

static bool report(job *j, hr_error *err) {
    const char *path = j->settings->output;
    struct stat status;
    if (stat(path, &status) != 0) return fail_errno(err, "examine", path);
    hr_report_count(j->report, "tokens", j->corpus.count);
    if (json_object_update_new(
            j->report, hr_cli_report_written(j->settings, (uint64_t)status.st_size, 0)) != 0)
        hr_cli_need(NULL);
    hr_cli_report_unreached(j->report, j->unreached);
    if (j->settings->json) return hr_report_print_json(j->report, err);
    printf("wrote %s: %s, from %zu tokens, in %.1f s\n", path,
           hr_cli_size((double)status.st_size).text, j->corpus.count,
           hr_report_get(j->report, "seconds"));
    return true;
}

static bool perform(const hr_settings *settings, bool (*work)(job *, hr_error *), hr_error *err) {
    job j = {settings, .options = hr_engine_options(settings), .report = hr_cli_need(json_object()),
             .unreached = hr_cli_need(json_array())};
    bool ok = (j.model = hr_hub_locate(settings->model, settings, err)) &&
              hr_cli_corpus_open(&j.corpus, j.model, settings, err) && work(&j, err) &&
              report(&j, err);
    hr_cli_corpus_close(&j.corpus);
    json_decref(j.unreached);
    json_decref(j.report);
    free(j.model);
    return ok;
}

bool hr_cli_imatrix(const hr_settings *settings, hr_error *err) {
    return perform(settings, collect, err);
}

bool hr_cli_prune(const hr_settings *settings, hr_error *err) {
    if (!settings->prune.keep)
        return fail_usage(err, "give the experts that each layer keeps: --keep N");
    return perform(settings, prune, err);
}
