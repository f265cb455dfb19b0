#include "report.h"

#include "terminal.h"

#include <math.h>
#include <stdio.h>
#include <unistd.h>

void hr_report_set(json_t *object, const char *name, json_t *value) {
    if (json_object_set_new(object, name, value) != 0) hr_cli_need(NULL);
}

void hr_report_count(json_t *object, const char *name, uint64_t count) {
    hr_report_set(object, name, json_integer((json_int_t)count));
}

void hr_report_real(json_t *object, const char *name, double value) {
    hr_report_set(object, name, isfinite(value) ? json_real(value) : json_null());
}

void hr_report_text(json_t *object, const char *name, const char *text) {
    json_t *value = json_string(text); /* a path need not be UTF-8 */
    hr_report_set(object, name, value ? value : json_null());
}

void hr_report_append(json_t *array, json_t *value) {
    if (json_array_append_new(array, value) != 0) hr_cli_need(NULL);
}

json_t *hr_report_ids(const hr_token *tokens, size_t count) {
    json_t *array = hr_cli_need(json_array());
    for (size_t i = 0; i < count; i++)
        hr_report_append(array, json_integer(tokens[i]));
    return array;
}

double hr_report_get(const json_t *object, const char *name) {
    return json_number_value(json_object_get(object, name));
}

/* Milliseconds a token, by phase. */
static json_t *describe_phases(const hr_engine *engine, const hr_work *work) {
    json_t *phases = hr_cli_need(json_object());
    for (size_t i = 0; i < MAX_PHASES && work->tokens; i++) {
        double total;
        const char *name = hr_model_phase(engine->model, i, &total);
        if (!name) break;
        hr_report_real(phases, name, work->phases[i] * 1e3 / (double)work->tokens);
    }
    return phases;
}

typedef struct member_name {
    char text[32];
} member_name;

static member_name member(const char *pass, const char *name) {
    member_name joined;
    snprintf(joined.text, sizeof joined.text, "%s_%s", pass, name);
    return joined;
}

static void describe_pass(json_t *report, const hr_engine *engine, const char *pass,
                          const hr_work *work) {
    hr_report_real(report, member(pass, "tok_s").text, hr_work_rate(work));
    hr_report_count(report, member(pass, "tokens").text, work->tokens);
    hr_report_real(report, member(pass, "seconds").text, work->tokens ? work->seconds : 0);
    hr_report_count(report, member(pass, "disk_bytes").text, work->disk_bytes);
    hr_report_count(report, member(pass, "expert_hits").text, work->expert_hits);
    hr_report_count(report, member(pass, "vram_hits").text, work->vram_hits);
    hr_report_count(report, member(pass, "expert_misses").text, work->expert_misses);
    hr_report_count(report, member(pass, "expert_guesses").text, work->expert_guesses);
    hr_report_count(report, member(pass, "good_guesses").text, work->good_guesses);
    hr_report_set(report, member(pass, "phase_ms").text, describe_phases(engine, work));
}

json_t *hr_report_work(const hr_engine *engine) {
    hr_stats stats = HR_INIT(hr_stats);
    hr_model_get_stats(engine->model, &stats);
    json_t *report = hr_cli_need(json_object());
    describe_pass(report, engine, "prefill", &engine->prefill);
    describe_pass(report, engine, "decode", &engine->decode);
    if (engine->samples)
        hr_report_real(report, "sampling_ms",
                       engine->sampling_seconds * 1e3 / (double)engine->samples);
    hr_report_real(report, "load_seconds", engine->load_seconds);
    hr_report_count(report, "peak_rss_bytes", stats.peak_rss_bytes);
    hr_report_count(report, "budget_bytes", engine->info.budget);
    hr_report_count(report, "peak_vram_bytes", stats.peak_vram_bytes);
    hr_report_count(report, "vram_budget_bytes", engine->info.vram_budget);
    hr_report_count(report, "vram_hits", stats.vram_hits);
    hr_report_count(report, "kv_bytes", stats.kv_bytes);
    hr_report_count(report, "disk_bytes", stats.disk_bytes);
    hr_report_count(report, "expert_hits", stats.expert_hits);
    hr_report_count(report, "expert_misses", stats.expert_misses);
    hr_report_count(report, "drafted", stats.drafted);
    hr_report_count(report, "accepted", stats.accepted);
    hr_report_count(report, "media_encoded", stats.media_encoded);
    hr_report_text(report, "device", engine->info.device);
    hr_report_text(report, "card", engine->info.card);
    hr_report_text(report, "isa", engine->info.isa);
    hr_report_text(report, "reader", engine->info.reader);
    hr_report_count(report, "threads", engine->info.threads);
    hr_report_set(report, "resident", json_boolean(engine->info.resident));
    return report;
}

bool hr_report_print_json(const json_t *report, hr_error *err) {
    /* JSON leaves the controls from U+0080 to U+009F unescaped, and some terminals obey them. */
    size_t flags = JSON_REAL_PRECISION(12) | (isatty(STDOUT_FILENO) ? JSON_ENSURE_ASCII : 0);
    if (json_dumpf(report, stdout, flags) != 0)
        return fail_errno(err, "write to", "standard output");
    putchar('\n');
    return true;
}

/* ---- For people ---------------------------------------------------------------------------- */

static hr_cli_size_text size_of(const json_t *report, const char *name) {
    return hr_cli_size(hr_report_get(report, name));
}

static void print_pass(const json_t *report, const char *pass) {
    double tokens = hr_report_get(report, member(pass, "tokens").text);
    double hits = hr_report_get(report, member(pass, "expert_hits").text);
    double misses = hr_report_get(report, member(pass, "expert_misses").text);
    if (tokens == 0) return;
    fprintf(stderr, "%-12s %.2f tok/s, %.0f tokens, %s read", pass,
            hr_report_get(report, member(pass, "tok_s").text), tokens,
            size_of(report, member(pass, "disk_bytes").text).text);
    double on_card = hr_report_get(report, member(pass, "vram_hits").text), all = hits + misses;
    if (all > 0 && hr_report_get(report, "vram_budget_bytes") > 0)
        fprintf(stderr, "; experts: %.0f, from VRAM %.1f%%, RAM %.1f%%, disk %.1f%%", all,
                100 * on_card / all, 100 * (hits - on_card) / all, 100 * misses / all);
    else if (all > 0)
        fprintf(stderr, "; experts: %.0f hits, %.0f misses (%.1f%% hit)", hits, misses,
                100 * hits / all);
    double guesses = hr_report_get(report, member(pass, "expert_guesses").text);
    if (guesses > 0)
        fprintf(stderr, ", %.0f read early (%.0f%% needed)", guesses,
                100 * hr_report_get(report, member(pass, "good_guesses").text) / guesses);
    fputc('\n', stderr);
}

static void print_cell(const json_t *value) {
    if (value)
        fprintf(stderr, "%10.3f", json_number_value(value));
    else
        fprintf(stderr, "%10s", "-");
}

static void print_phase(const char *name, const json_t *prefill, const json_t *decode) {
    fprintf(stderr, "  %-18s", name);
    print_cell(prefill);
    print_cell(decode);
    fputc('\n', stderr);
}

static void print_phases(const json_t *report) {
    json_t *prefill = json_object_get(report, "prefill_phase_ms");
    json_t *decode = json_object_get(report, "decode_phase_ms");
    json_t *listed = json_object_size(decode) ? decode : prefill;
    fprintf(stderr, "%-20s%10s%10s\n", "ms a token", "prefill", "decode");
    for (void *at = json_object_iter(listed); at; at = json_object_iter_next(listed, at)) {
        const char *name = json_object_iter_key(at);
        print_phase(name, json_object_get(prefill, name), json_object_get(decode, name));
    }
    const json_t *sampling = json_object_get(report, "sampling_ms");
    if (sampling) print_phase("sampling", NULL, sampling);
}

void hr_report_print_stats(const json_t *report) {
    hr_terminal_clear_progress();
    fflush(stdout);
    fprintf(stderr, "\n%-12s %.2f s\n", "load", hr_report_get(report, "load_seconds"));
    if (json_object_get(report, "first_token_seconds"))
        fprintf(stderr, "%-12s %.2f s after the start\n", "first token",
                hr_report_get(report, "first_token_seconds"));
    print_pass(report, "prefill");
    print_pass(report, "decode");
    if (hr_report_get(report, "drafted") > 0)
        fprintf(stderr, "%-12s %.0f tokens, of which %.0f were right\n", "drafts",
                hr_report_get(report, "drafted"), hr_report_get(report, "accepted"));
    fprintf(stderr, "%-12s %s read in all (%s)\n", "disk", size_of(report, "disk_bytes").text,
            json_string_value(json_object_get(report, "reader")));
    fprintf(stderr, "%-12s peak RSS %s of %s; keys and values %s\n", "memory",
            size_of(report, "peak_rss_bytes").text, size_of(report, "budget_bytes").text,
            size_of(report, "kv_bytes").text);
    if (hr_report_get(report, "vram_budget_bytes") > 0)
        fprintf(stderr, "%-12s peak %s of %s\n", "VRAM", size_of(report, "peak_vram_bytes").text,
                size_of(report, "vram_budget_bytes").text);
    print_phases(report);
}
