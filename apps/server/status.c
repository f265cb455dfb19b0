/* The routes that tell how the server is. None of them waits for the model's thread. */
#include "routes.h"

#include <stdlib.h>
#include <time.h>

static hr_reading read_now(const hr_site *site) {
    return hr_scheduler_read(site->answers.scheduler, NULL);
}

static const char *condition(const hr_site *site, const hr_reading *now, const char *well) {
    return site->stopping ? "stopping" : now->phase == HR_LOADING ? "loading" : well;
}

void hr_send_health(const hr_site *site, hr_client *client) {
    hr_reading now = read_now(site);
    hr_send_json(client, now.phase == HR_READY && !site->stopping ? 200 : 503,
                 json_pack("{s:s}", "status", condition(site, &now, "ok")));
}

/* With the fields of both OpenAI and Anthropic. */
static json_t *describe_model(const hr_site *site) {
    char date[32];
    struct tm parts;
    strftime(date, sizeof date, "%FT%TZ", gmtime_r(&(time_t){site->started}, &parts));
    const char *name = site->served.options->name;
    return json_pack("{s:o, s:s, s:I, s:s, s:s, s:o, s:s, s:I, s:s}", "id", hr_json_string(name),
                     "object", "model", "created", site->started, "owned_by", "headrace", "type",
                     "model", "display_name", hr_json_string(name), "created_at", date,
                     "max_input_tokens", (json_int_t)site->served.context, "lifecycle", "active");
}

void hr_send_model(const hr_site *site, hr_client *client) {
    hr_send_json(client, 200, describe_model(site));
}

void hr_send_models(const hr_site *site, hr_client *client) {
    json_t *model = describe_model(site), *id = json_object_get(model, "id");
    hr_send_json(client, 200,
                 json_pack("{s:s, s:[o], s:b, s:O, s:O}", "object", "list", "data", model,
                           "has_more", false, "first_id", id, "last_id", id));
}

void hr_send_metrics(const hr_site *site, hr_client *client) {
    hr_reading now = read_now(site);
    const struct {
        const char *name, *type, *help;
        double value;
    } metrics[] = {
        {"prompt_tokens_total", "counter", "Prompt tokens read by the model", now.prefill.tokens},
        {"prompt_seconds_total", "counter", "Time in passes with prompts", now.prefill.seconds},
        {"cached_tokens_total", "counter", "Prompt tokens found in the cache", now.cached_tokens},
        {"tokens_predicted_total", "counter", "Tokens generated", now.decode.tokens},
        {"tokens_predicted_seconds_total", "counter", "Time in other passes", now.decode.seconds},
        {"drafted_tokens_total", "counter", "Tokens drafted", now.stats.drafted},
        {"accepted_tokens_total", "counter", "Drafted tokens that were right", now.stats.accepted},
        {"media_encoded_total", "counter", "Runs of a tower", now.stats.media_encoded},
        {"replies_total", "counter", "Replies ended, in any way", now.replies},
        {"requests_processing", "gauge", "Replies being made", now.running},
        {"requests_deferred", "gauge", "Replies in the queue", now.queued},
        {"disk_read_bytes_total", "counter", "Weights read from disk", now.stats.disk_bytes},
        {"expert_hits_total", "counter", "Experts found in memory", now.stats.expert_hits},
        {"expert_misses_total", "counter", "Experts read from disk", now.stats.expert_misses},
        {"kv_bytes", "gauge", "Keys and values of replies being made", now.stats.kv_bytes},
        {"prefix_cache_bytes", "gauge", "Conversations kept in memory", now.cache.memory_bytes},
        {"prefix_cache_disk_bytes", "gauge", "Conversations kept on disk", now.cache.disk_bytes},
        {"peak_rss_bytes", "gauge", "Peak resident memory", now.stats.peak_rss_bytes},
        {"memory_budget_bytes", "gauge", "The cap on resident memory", now.info.budget},
    };
    struct evbuffer *text = hr_cli_need(evbuffer_new());
    for (size_t i = 0; i < COUNT(metrics); i++) {
        const char *name = metrics[i].name;
        evbuffer_add_printf(text,
                            "# HELP headrace_%s %s.\n# TYPE headrace_%s %s\nheadrace_%s %.15g\n",
                            name, metrics[i].help, name, metrics[i].type, name, metrics[i].value);
    }
    hr_client_send(client, 200, "text/plain; version=0.0.4; charset=utf-8",
                   evbuffer_pullup(text, -1), evbuffer_get_length(text));
    evbuffer_free(text);
}

typedef struct count {
    const char *name;
    uint64_t value;
} count;

static json_t *add_counts(json_t *object, const count *list) {
    for (; list->name; list++)
        json_object_set_new(object, list->name, json_integer((json_int_t)list->value));
    return object;
}

#define COUNTS(...) add_counts(json_object(), (const count[]){__VA_ARGS__, {0}})

static double recent_rate(const hr_pace *pace) {
    return pace->recent_seconds > 0 ? pace->recent_tokens / pace->recent_seconds : 0;
}

/* A string for each layer, with a digit for each expert. */
static json_t *describe_tiers(const hr_site *site, const hr_model_info *info) {
    json_t *layers = json_array();
    uint8_t *tiers = hr_cli_alloc(info->layers, info->experts + 1);
    hr_scheduler_read(site->answers.scheduler, tiers);
    for (size_t layer = 0; info->experts && layer < info->layers; layer++) {
        uint8_t *row = tiers + layer * info->experts;
        for (size_t expert = 0; expert < info->experts; expert++)
            row[expert] += '0';
        json_array_append_new(layers, json_stringn((char *)row, info->experts));
    }
    free(tiers);
    return layers;
}

void hr_send_state(const hr_site *site, hr_client *client) {
    hr_reading now = read_now(site);
    const hr_model_info *info = &now.info;
    json_t *state = json_pack("{s:o, s:s, s:f, s:s, s:s, s:s, s:{s:f, s:f}}", "model",
                              hr_json_string(site->served.options->name), "status",
                              condition(site, &now, "ready"), "time", hr_cli_now(), "architecture",
                              info->architecture, "device", info->device, "isa", info->isa, "speed",
                              "prefill_tok_s", recent_rate(&now.prefill), "decode_tok_s",
                              recent_rate(&now.decode));
    hr_json_with(state, COUNTS({"threads", info->threads}, {"context", info->context},
                               {"parallel", site->served.options->parallel}));
    json_object_set_new(state, "sees", json_boolean(info->sees));
    json_object_set_new(state, "hears", json_boolean(info->hears));
    json_t *memory = COUNTS({"budget", info->budget}, {"peak_rss", now.stats.peak_rss_bytes},
                            {"process", info->process_bytes}, {"dense", info->dense_bytes},
                            {"expert_cache", info->cache_bytes}, {"experts", info->expert_bytes},
                            {"kv", now.stats.kv_bytes}, {"prefix_cache", now.cache.memory_bytes});
    json_object_set_new(memory, "resident", json_boolean(info->resident));
    json_object_set_new(state, "memory", memory);
    json_object_set_new(state, "requests",
                        COUNTS({"running", now.running}, {"queued", now.queued}));
    json_object_set_new(state, "prefill",
                        COUNTS({"done", now.prompt_done}, {"total", now.prompt_total}));
    json_object_set_new(state, "tokens",
                        COUNTS({"prompt", now.prefill.tokens}, {"cached", now.cached_tokens},
                               {"generated", now.decode.tokens}));
    json_object_set_new(state, "disk",
                        COUNTS({"bytes", now.stats.disk_bytes},
                               {"expert_hits", now.stats.expert_hits},
                               {"expert_misses", now.stats.expert_misses}));
    json_object_set_new(state, "tiers", describe_tiers(site, info));
    hr_send_json(client, 200, state);
}
