/* The harness's second job: each kernel's speed on one core, beside that core's limits. */
#ifndef HR_TESTS_TIMING_H
#define HR_TESTS_TIMING_H

#include <stdio.h>
#include <strings.h>
#include <time.h>

#include "samples.h"

#define COLD_BYTES (384 * HR_MIB) /* past any cache */

/* Stands still while another program has the core. */
static double thread_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

/* The least time of a statement over a few tries. */
#define BEST_SECONDS(...)                                                                          \
    ({                                                                                             \
        double best = INFINITY;                                                                    \
        double first = thread_seconds();                                                           \
        for (int tries = 0; tries < 3 || thread_seconds() < first + 0.2; tries++) {                \
            double start = thread_seconds();                                                       \
            __VA_ARGS__;                                                                           \
            best = fmin(best, thread_seconds() - start);                                           \
        }                                                                                          \
        best;                                                                                      \
    })

/* Touches one byte of each cache line, in eight streams: one alone is slower. */
static double memory_limit(void) {
    enum { STREAMS = 8, LENGTH = COLD_BYTES / STREAMS - 4160 };
    fence f = {0};
    const volatile uint8_t *memory = fenced(&f, COLD_BYTES);
    double seconds = BEST_SECONDS(
        for (size_t at = 0; at < LENGTH; at += 64) for (size_t s = 0; s < STREAMS; s++)(void)
            memory[s * LENGTH + at]);
    check_and_free(&f);
    return (double)STREAMS * LENGTH / seconds;
}

static double product_seconds(const hr_kernels *k, const hr_matrix *matrix, size_t rows,
                              const uint8_t *const *inputs, size_t count, float *out) {
    size_t task = hr_round_up(HR_MIB / hr_row_bytes(&matrix->layout, HR_CODES), 32);
    return BEST_SECONDS(for (size_t row = 0; row < rows; row += task) hr_run_product(
        k, &(hr_product){matrix, row, HR_MIN(task, rows - row), inputs, count, out + row, rows}));
}

static void time_product(const hr_kernels *k, hr_type type, double limit) {
    enum { COLS = 2048, HOT_ROWS = 64, BATCH_ROWS = 1024 };
    fence f = {0};
    uint64_t seed = 1;
    hr_layout layout = {type, HR_BF16, HR_FP8_TILE, COLS};
    layout.rows *= (uint32_t)(COLD_BYTES / hr_layout_bytes(&layout));
    hr_matrix matrix = random_matrix(&f, layout, RANDOM, &seed);
    const uint8_t *inputs[HR_PRODUCT_INPUTS];
    random_inputs(&f, k, &layout, HR_PRODUCT_INPUTS, 0, inputs, &seed);
    float *out = fenced(&f, (size_t)layout.rows * 16 * sizeof *out);

    double bytes = (double)hr_layout_bytes(&layout), row_operations = 2.0 * COLS;
    double one = product_seconds(k, &matrix, layout.rows, inputs, 1, out);
    double four = product_seconds(k, &matrix, layout.rows, inputs, 4, out);
    double sixteen = product_seconds(k, &matrix, layout.rows / 4, inputs, 16, out) * 4;
    hr_product small = {&matrix, 0, HOT_ROWS, inputs, 1, out, HOT_ROWS};
    double hot =
        BEST_SECONDS(for (int i = 0; i < 100; i++) hr_run_product(k, &small)) / 100 / HOT_ROWS;
    double batch = product_seconds(k, &matrix, BATCH_ROWS, inputs, HR_PRODUCT_INPUTS, out);
    printf("%-12s %7.1f %5.0f%% %9.1f %9.2f %9.0f %9.0f\n", hr_types[type].name, bytes / one / 1e9,
           100 * bytes / one / limit, bytes / layout.rows / hot / 1e9, four / one,
           row_operations * layout.rows * 16 / sixteen / 1e9,
           row_operations * BATCH_ROWS * HR_PRODUCT_INPUTS / batch / 1e9);
    check_and_free(&f);
}

static void time_attention(const hr_kernels *k, hr_kv_type type, size_t count) {
    enum { SIZE = 256 };
    fence f = {0};
    uint64_t seed = 1;
    size_t half = hr_keys_bytes(type, SIZE), pages = COLD_BYTES / (2 * half) / (count > 8 ? 8 : 1);
    uint8_t *kv = fenced(&f, pages * 2 * half);
    const float *x = random_floats(&f, (size_t)HR_PAGE * SIZE, 1, &seed);
    for (size_t at = 0; at < HR_PAGE; at++)
        hr_store_key(k, type, kv, SIZE, at, x + at * SIZE);
    for (size_t i = 1; i < 2 * pages; i++)
        memcpy(kv + i * half, kv, half);
    const float *q = random_floats(&f, count * SIZE, 0.1F, &seed), *queries[HR_PAGE_QUERIES];
    uint32_t visible[HR_PAGE_QUERIES];
    for (size_t i = 0; i < count; i++) {
        queries[i] = q + i * SIZE;
        visible[i] = HR_PAGE;
    }
    uint8_t *partials = fenced(&f, count * hr_partial_bytes(SIZE));
    double seconds =
        BEST_SECONDS(for (size_t p = 0; p < pages; p++) {
            const uint8_t *keys = kv + p * 2 * half;
            k->attend_page(&(hr_page_job){
                keys, keys + half, {type, type}, SIZE, count, queries, visible, partials, NULL});
        }) /
        (double)pages;
    printf("attention, %s, %zu queries: %.1f GB/s, %.0f GOP/s\n", hr_kv_infos[type].name, count,
           2 * (double)half / seconds / 1e9, (double)(count * 4 * SIZE * HR_PAGE) / seconds / 1e9);
    check_and_free(&f);
}

static void time_delta(const hr_kernels *k, size_t tokens) {
    enum { SIZE = 128, STATE = SIZE * SIZE };
    fence f = {0};
    uint64_t seed = 1;
    size_t heads = COLD_BYTES / 4 / STATE / sizeof(float);
    float *state = random_floats(&f, heads * STATE, 1, &seed),
          *v = random_floats(&f, tokens * SIZE, 1, &seed);
    const float *q = random_floats(&f, tokens * SIZE, 0.1F, &seed);
    float *rates = fenced(&f, tokens * sizeof *rates);
    for (size_t t = 0; t < tokens; t++)
        rates[t] = 1;
    double seconds = BEST_SECONDS(for (size_t h = 0; h < heads; h++) k->delta_steps(&(hr_delta_job){
                         state + h * STATE, SIZE, SIZE, tokens, q, q, v, rates, rates, 0})) /
                     (double)heads;
    printf("delta net, %zu tokens: %.1f GB/s, %.0f GOP/s\n", tokens,
           STATE * sizeof(float) / seconds / 1e9, (double)(7 * tokens * STATE) / seconds / 1e9);
    check_and_free(&f);
}

static void time_rows(const hr_kernels *k) {
    enum { N = 2048, REPEATS = 100 };
    fence f = {0};
    uint64_t seed = 1;
    const float *x = random_floats(&f, N, 1, &seed), *taps[] = {x, x, x, x};
    float *y = random_floats(&f, N, 1, &seed);
#define TIME_ROW(kernel, ...)                                                                      \
    printf("%s: %.1f GB/s\n", #kernel,                                                             \
           sizeof(float) * N * REPEATS / 1e9 /                                                     \
               BEST_SECONDS(for (int i = 0; i < REPEATS; i++) k->kernel(__VA_ARGS__)))
    TIME_ROW(dot, x, y, N);
    TIME_ROW(scale, y, x, 2, x, N);
    TIME_ROW(mix, y, 1, x, 1, N);
    TIME_ROW(silu_gate, y, x, x, N);
    TIME_ROW(gelu_gate, y, x, x, N);
    TIME_ROW(soft_cap, y, x, 30, N);
    TIME_ROW(sigmoid_gate, y, x, x, N);
    TIME_ROW(convolve, y, taps, x, 0, 4, N);
    TIME_ROW(finite, x, N);
    TIME_ROW(to_halves, (uint16_t *)y, x, N);
    TIME_ROW(quantise, hr_input_form(HR_Q4_K), x, N, (uint8_t *)y);
#undef TIME_ROW
    check_and_free(&f);
}

/* Times the named types, or with no names, everything. */
static int time_kernels(const char *isa, char **names, int name_count) {
    hr_kernels k;
    hr_error err;
    if (!hr_kernels_init(&k, isa, &err)) {
        fprintf(stderr, "%s\n", err.message);
        return 2;
    }
    double limit = memory_limit();
    printf("%s, one core; RAM limit %.1f GB/s\n%-12s %14s %9s %9s %9s %9s\n%-12s %14s %9s %9s %9s "
           "%9s\n",
           k.name, limit / 1e9, "", "1 input", "in cache", "4 inputs", "16", "96", "type",
           "GB/s of limit", "GB/s", "time / 1", "GOP/s", "GOP/s");
    for (hr_type type = 0; type < HR_TYPE_COUNT; type++) {
        bool wanted = name_count == 0;
        for (int i = 0; i < name_count; i++)
            wanted |= strcasecmp(names[i], hr_types[type].name) == 0;
        if (wanted) time_product(&k, type, limit);
    }
    for (hr_kv_type type = 0; type < HR_KV_TYPES; type++) {
        time_attention(&k, type, 8);
        time_attention(&k, type, HR_PAGE_QUERIES);
    }
    time_delta(&k, 1);
    time_delta(&k, 16);
    if (name_count == 0) time_rows(&k);
    return 0;
}

#endif
