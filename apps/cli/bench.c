/* headrace bench: the speed of prefill and decode, on seeded random token ids. */
#include "report.h"
#include "terminal.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

enum { MAX_REPS = 10000, MAX_PARALLEL = 1024, WARM_UP_TOKENS = 8 };

/* One session's greedy decode. */
typedef struct decoder {
    struct benchmark *benchmark;
    hr_token last;
    size_t left; /* tokens to feed */
} decoder;

typedef struct benchmark {
    const hr_settings *settings;
    hr_engine engine;
    hr_sampler *greedy;
    unsigned short random[3];
    size_t lanes; /* sessions that run side by side; the arrays have one entry for each */
    hr_session *sessions[MAX_PARALLEL];
    hr_token *ids[MAX_PARALLEL];
    size_t counts[MAX_PARALLEL];
    decoder decoders[MAX_PARALLEL];
    hr_step steps[MAX_PARALLEL];
    double prefill_rates[MAX_REPS], decode_rates[MAX_REPS];
} benchmark;

static hr_token random_id(benchmark *b) {
    return (hr_token)(erand48(b->random) * b->engine.info.vocabulary);
}

/* The ids are new each time: a repeated text would find its experts in the cache. */
static bool feed_random(benchmark *b, size_t count, hr_error *err) {
    for (size_t lane = 0; lane < b->lanes; lane++) {
        for (size_t i = 0; i < count; i++)
            b->ids[lane][i] = random_id(b);
        b->counts[lane] = count;
    }
    return hr_sessions_feed(b->sessions, (const hr_token *const *)b->ids, b->counts, b->lanes, err);
}

static bool pick(void *user, const float *logits, hr_token *token) {
    decoder *d = user;
    hr_engine *engine = &d->benchmark->engine;
    double start = hr_cli_now();
    hr_engine_sample(engine, d->benchmark->greedy, logits, token);
    d->last = *token;
    engine->decode.seconds -= hr_cli_now() - start;
    return --d->left;
}

/* Lists the sessions that have tokens left. */
static size_t list_steps(benchmark *b) {
    size_t count = 0, total = b->settings->bench.gen * b->lanes, done = total;
    for (size_t lane = 0; lane < b->lanes; lane++) {
        decoder *d = &b->decoders[lane];
        done -= d->left;
        if (d->left)
            b->steps[count++] =
                (hr_step){sizeof(hr_step), b->sessions[lane], &d->last, 1, pick, d, b->greedy};
    }
    hr_terminal_progress("decoding", HR_UNIT_TOKENS, done, total);
    return count;
}

static void rewind_sessions(benchmark *b, size_t length) {
    for (size_t lane = 0; lane < b->lanes; lane++)
        hr_session_rewind(b->sessions[lane], length);
}

static bool time_prefill(benchmark *b, double *rate, hr_error *err) {
    hr_work *work = &b->engine.prefill;
    size_t count = b->settings->bench.prompt;
    if (!count) return true;
    double before = work->seconds;
    hr_engine_begin(&b->engine, work);
    bool ok = feed_random(b, count, err);
    hr_engine_end(&b->engine, work, count * b->lanes);
    *rate = (double)(count * b->lanes) / (work->seconds - before);
    return ok;
}

static bool time_decode(benchmark *b, double *rate, hr_error *err) {
    hr_work *work = &b->engine.decode;
    size_t count = b->settings->bench.gen;
    if (!count) return true;
    double before = work->seconds;
    bool ok = true;
    hr_engine_begin(&b->engine, work);
    for (size_t lane = 0; lane < b->lanes; lane++) {
        decoder *d = &b->decoders[lane];
        *d = (decoder){.benchmark = b, .left = count + 1};
        if (!hr_session_logits(b->sessions[lane])) d->last = random_id(b);
        pick(d, hr_session_logits(b->sessions[lane]), &d->last);
    }
    for (size_t steps; ok && (steps = list_steps(b));)
        ok = hr_sessions_step(b->steps, steps, err);
    hr_engine_end(&b->engine, work, count * b->lanes);
    hr_terminal_clear_progress();
    *rate = (double)(count * b->lanes) / (work->seconds - before);
    return ok;
}

static bool reach_depth(benchmark *b, hr_error *err) {
    if (!b->settings->bench.depth) return true;
    if (!feed_random(b, b->settings->bench.depth, err)) return false;
    for (size_t lane = 0; lane < b->lanes; lane++)
        if (!hr_session_checkpoint(b->sessions[lane], err)) return false;
    return true;
}

static bool prepare(benchmark *b, hr_error *err) {
    const hr_settings *settings = b->settings;
    size_t length = (size_t)settings->bench.depth + settings->bench.prompt + settings->bench.gen;
    if (!hr_engine_open(&b->engine, settings->model, settings, err) ||
        !hr_engine_load(&b->engine, "the benchmark (--depth, --prompt and --gen)", length, err))
        return false;
    hr_sampling greedy = HR_INIT(hr_sampling);
    b->greedy = hr_sampler_create(&greedy, b->engine.info.vocabulary, err);
    if (!b->greedy) return false;
    for (; b->lanes < settings->options.sessions; b->lanes++) {
        b->sessions[b->lanes] = hr_session_create(b->engine.model, err);
        if (!b->sessions[b->lanes]) return false;
        b->ids[b->lanes] = hr_cli_alloc(length, sizeof(hr_token));
    }
    if (!feed_random(b, length < WARM_UP_TOKENS ? length : WARM_UP_TOKENS, err)) return false;
    rewind_sessions(b, 0);
    return reach_depth(b, err);
}

static bool measure(benchmark *b, hr_error *err) {
    for (size_t rep = 0; rep < b->settings->bench.reps; rep++) {
        rewind_sessions(b, b->settings->bench.depth);
        if (!time_prefill(b, &b->prefill_rates[rep], err) ||
            !time_decode(b, &b->decode_rates[rep], err))
            return false;
    }
    return true;
}

/* Sorts the rates. */
static void describe_rates(json_t *report, const char *median, const char *each, double *rates,
                           size_t reps) {
    json_t *array = hr_cli_need(json_array());
    for (size_t rep = 0; rep < reps; rep++)
        hr_report_append(array, json_real(rates[rep]));
    hr_report_set(report, each, array);
    hr_report_real(report, median, hr_cli_quantile(rates, reps, 0.5));
}

static void print_rates(const char *pass, uint32_t tokens, double *sorted, size_t reps) {
    if (!tokens) return;
    printf("%-8s%6" PRIu32 " tokens %10.2f tok/s (median of %zu; %.2f to %.2f)\n", pass, tokens,
           hr_cli_quantile(sorted, reps, 0.5), reps, sorted[0], sorted[reps - 1]);
}

static bool report_rates(benchmark *b, hr_error *err) {
    const hr_settings *settings = b->settings;
    const hr_model_info *info = &b->engine.info;
    size_t reps = settings->bench.reps;
    json_t *report = hr_report_work(&b->engine);
    describe_rates(report, "prefill_tok_s", "prefill_tok_s_reps", b->prefill_rates, reps);
    describe_rates(report, "decode_tok_s", "decode_tok_s_reps", b->decode_rates, reps);
    hr_report_count(report, "depth", settings->bench.depth);
    hr_report_count(report, "parallel", b->lanes);
    if (!settings->json) {
        printf("%s, %s; %s, %s; threads %" PRIu32 ", sessions %zu, depth %" PRIu32 "\n",
               info->architecture, info->resident ? "resident" : "streamed", info->device,
               info->isa, info->threads, b->lanes, settings->bench.depth);
        print_rates("prefill", settings->bench.prompt, b->prefill_rates, reps);
        print_rates("decode", settings->bench.gen, b->decode_rates, reps);
    }
    if (settings->stats) hr_report_print_stats(report);
    bool ok = !settings->json || hr_report_print_json(report, err);
    json_decref(report);
    return ok;
}

bool hr_cli_bench(const hr_settings *settings, hr_error *err) {
    if (!settings->bench.prompt && !settings->bench.gen)
        return fail_usage(err, "--prompt and --gen are both 0; raise one of them");
    if (settings->bench.reps > MAX_REPS) return fail_usage(err, "--reps is at most %d", MAX_REPS);
    if (settings->options.sessions > MAX_PARALLEL)
        return fail_usage(err, "--parallel is at most %d", MAX_PARALLEL);
    benchmark *b = hr_cli_alloc(1, sizeof *b);
    b->settings = settings;
    for (size_t i = 0; i < COUNT(b->random); i++)
        b->random[i] = (unsigned short)(settings->bench.seed >> (16 * i));
    bool ok = prepare(b, err) && measure(b, err) && report_rates(b, err);
    for (size_t lane = 0; lane < b->lanes; lane++) {
        hr_session_destroy(b->sessions[lane]);
        free(b->ids[lane]);
    }
    hr_sampler_destroy(b->greedy);
    hr_engine_close(&b->engine);
    free(b);
    return ok;
}
