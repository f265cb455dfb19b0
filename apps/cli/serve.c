/* headrace serve: the HTTP APIs and the web page. */
#include "engine.h"
#include "hub/hub.h"

#include <stdlib.h>
#include <string.h>

enum {
    MAX_PARALLEL = 64,
    MAX_QUEUE = 256,
    LEAST_BODY = 512 << 10, /* by default */
    MOST_BODY = 4 << 20,
    BUDGET_PER_BODY = 2048,
};

static bool check_flags(const hr_server_options *options, hr_error *err) {
    if (options->port > UINT16_MAX) return fail_usage(err, "--port takes a number up to 65535");
    if (options->parallel > MAX_PARALLEL)
        return fail_usage(err, "--parallel takes a number up to %d", MAX_PARALLEL);
    if (options->queue > MAX_QUEUE)
        return fail_usage(err, "--queue takes a number up to %d", MAX_QUEUE);
    if (options->max_body > 1 << 28) return fail_usage(err, "--max-body takes a size up to 256M");
    if (options->max_media > 1 << 28) return fail_usage(err, "--max-media takes a size up to 256M");
    if (options->api_key && !*options->api_key)
        return fail_usage(err, "--api-key is empty; give a key, or leave the flag out");
    return !(options->think && options->no_think) ||
           fail_usage(err, "give --think or --no-think, not both");
}

static uint64_t default_body(uint64_t budget) {
    uint64_t share = budget ? budget / BUDGET_PER_BODY : MOST_BODY;
    return share < LEAST_BODY ? LEAST_BODY : share > MOST_BODY ? MOST_BODY : share;
}

/* The last word of the path: clients need not learn where the model lies. */
static char *name_of(const char *path) {
    size_t end = strlen(path);
    while (end > 1 && path[end - 1] == '/')
        end--;
    if (end > 5 && !strncmp(path + end - 5, ".gguf", 5)) end -= 5;
    size_t start = end;
    while (start && path[start - 1] != '/' && path[start - 1] != ':')
        start--;
    return hr_cli_format("%.*s", (int)(end - start), path + start);
}

static hr_model *open_model(const hr_settings *settings, hr_server *server, uint64_t max_body,
                            hr_error *err) {
    char *path = hr_hub_locate(settings->model, settings, err);
    if (!path) return NULL;
    hr_model_options options = settings->options;
    options.reserved =
        HR_BODIES_RESERVED * max_body + (uint64_t)HR_BYTES_PER_REPLY * options.sessions;
    options.media_reserved = HR_MEDIA_RESERVED * hr_cli_media_room(settings);
    options.progress = hr_server_progress;
    options.progress_user = server;
    hr_model *model = hr_model_open(path, &options, err);
    free(path);
    return model;
}

static bool choose_sampling(const hr_model *model, const hr_sampling *given, hr_sampling *sampling,
                            hr_error *err) {
    const hr_tokenizer *tokenizer = hr_model_tokenizer(model, err);
    if (!tokenizer) return false;
    *sampling = hr_cli_choose_sampling(tokenizer, given);
    hr_sampler *trial = hr_sampler_create(sampling, 1, err); /* or every request would fail */
    hr_sampler_destroy(trial);
    return trial != NULL;
}

bool hr_cli_serve(const hr_settings *settings, hr_error *err) {
    hr_server_options options = settings->server;
    options.parallel = settings->options.sessions;
    options.think = settings->think;
    options.no_think = settings->no_think;
    options.cache = settings->prefix;
    options.max_media = hr_cli_media_room(settings);
    options.image_tokens = settings->image_tokens;
    if (!options.max_body) options.max_body = default_body(settings->options.memory);
    hr_server *server = check_flags(&options, err) ? hr_server_create(&options, err) : NULL;
    if (!server) return false;
    char *name = name_of(settings->model);
    options.name = name;
    hr_model *model = open_model(settings, server, options.max_body, err);
    hr_model_info info = HR_INIT(hr_model_info);
    if (model) hr_model_get_info(model, &info);
    hr_cli_note_device(&info);
    if (!info.sees && !info.hears) options.max_media = 0;
    bool ok = model && choose_sampling(model, &settings->sampling, &options.sampling, err) &&
              hr_server_run(server, model, err);
    if (model) hr_model_close(model);
    hr_server_destroy(server);
    free(name);
    return ok;
}
