/* The kernel harness. With no arguments it checks every fast kernel against the scalar one, at
 * awkward sizes and worst-case values. `--time [ISA [TYPE...]]` prints their speeds. */
#include <float.h>

#include "timing.h"

typedef struct pair {
    hr_kernels fast, plain;
    fence fence;
    uint64_t seed;
} pair;

static pair kernels_for(void **state) {
    pair p = {.seed = 1};
    assert_true(hr_kernels_init(&p.fast, *state, NULL));
    assert_true(hr_kernels_init(&p.plain, "scalar", NULL));
    if (strcmp(p.fast.name, *state) != 0) skip();
    return p;
}

static void assert_close(const char *what, const float *got, const float *want, size_t n,
                         float tolerance) {
    float largest = FLT_MIN;
    for (size_t i = 0; i < n; i++)
        largest = fmaxf(largest, fabsf(want[i]));
    for (size_t i = 0; i < n; i++)
        if (!(fabsf(got[i] - want[i]) <= tolerance * largest))
            fail_msg("%s: value %zu of %zu is %g, not %g", what, i, n, got[i], want[i]);
}

static void assert_same_bits(const char *what, const float *got, const float *want, size_t n) {
    for (size_t i = 0; i < n; i++)
        if (hr_float_bits(got[i]) != hr_float_bits(want[i]))
            fail_msg("%s: value %zu of %zu is %a, not %a", what, i, n, got[i], want[i]);
}

static float *copy_of(pair *p, const float *x, size_t n) {
    return memcpy(fenced(&p->fence, n * sizeof *x), x, n * sizeof *x);
}

typedef struct shape {
    uint32_t rows, first_row, cols, inputs;
    int fill;
} shape;

static void check_product(pair *p, hr_type type, shape s) {
    static const hr_type scale_types[] = {HR_F16, HR_BF16, HR_F32};
    hr_layout layout = {type, scale_types[s.inputs % 3], s.rows,
                        (uint32_t)hr_round_up(s.cols, hr_types[type].block)};
    hr_matrix matrix = random_matrix(&p->fence, layout, s.fill, &p->seed);
    const uint8_t *inputs[HR_PRODUCT_INPUTS];
    random_inputs(&p->fence, &p->plain, &layout, s.inputs, s.fill == RANDOM ? 0 : 1, inputs,
                  &p->seed);

    /* The gaps between the results' rows hold guard bytes, which must come out equal too. */
    size_t rows = s.rows - s.first_row, stride = rows + 3, count = s.inputs * stride - 3;
    float *want = fenced(&p->fence, count * sizeof *want), *got = copy_of(p, want, count);
    float *alone = copy_of(p, want, count);
    hr_run_product(&p->plain,
                   &(hr_product){&matrix, s.first_row, rows, inputs, s.inputs, want, stride});
    hr_run_product(&p->fast,
                   &(hr_product){&matrix, s.first_row, rows, inputs, s.inputs, got, stride});
    for (size_t i = 0; i < s.inputs; i++)
        for (size_t r = 0; r < rows; r += 7)
            hr_run_product(&p->fast, &(hr_product){&matrix, s.first_row + r, HR_MIN(rows - r, 7),
                                                   inputs + i, 1, alone + i * stride + r, stride});
    assert_same_bits(hr_types[type].name, got, alone, count);
    if (hr_type_is_float(type))
        assert_close(hr_types[type].name, got, want, count, 4e-6F);
    else
        assert_same_bits(hr_types[type].name, got, want, count);
    check_and_free(&p->fence);
}

static void products(void **state) {
    static const shape shapes[] = {
        {1, 0, 29, 5, RANDOM},    {3, 1, 300, 2, RANDOM},   {17, 0, 700, 1, RANDOM},
        {37, 0, 3301, 3, RANDOM}, {70, 3, 290, 4, RANDOM},  {161, 120, 260, 11, RANDOM},
        {33, 0, 200, 19, RANDOM}, {32, 0, 32, 96, RANDOM},  {32, 0, 256, 17, 0x00},
        {32, 0, 256, 18, 0xff},   {32, 0, 256, 16, 0x80},   {32, 0, 256, 16, 0x7f},
        {72, 3, 700, 37, RANDOM}, {270, 0, 256, 1, RANDOM}, {20, 1, 9000, 1, RANDOM},
    };
    pair p = kernels_for(state);
    for (hr_type type = 0; type < HR_TYPE_COUNT; type++) {
        assert_true(p.fast.product[type] != p.plain.product[type]);
        for (size_t i = 0; i < HR_COUNT(shapes); i++)
            check_product(&p, type, shapes[i]);
    }
}

static void every_fp8_code(void **state) {
    pair p = kernels_for(state);
    uint8_t codes[256 + HR_PLANE_SLACK] = {0};
    for (size_t i = 0; i < 256; i++)
        codes[i] = (uint8_t)i;
    float scales[] = {1, 1}, one = 1, got[256];
    const uint8_t *input = (uint8_t *)&one;
    hr_matrix column = {{HR_FP8, HR_F32, 256, 1}, {codes, (uint8_t *)scales}};
    hr_run_product(&p.fast, &(hr_product){&column, 0, 256, &input, 1, got, 256});
    for (size_t i = 0; i < 256; i++) {
        float want;
        hr_decode_row(&column, i, &want);
        assert_true(i % 128 == 127 ? isnan(got[i]) : got[i] == want);
    }
}

/* Ties the scalar product, and so all the others, to the decoded weights. */
static void scalar_product_matches_decoding(void **state) {
    enum { ROWS = 9, COLS = 512 };
    pair p = kernels_for(state);
    for (hr_type type = 0; type < HR_TYPE_COUNT; type++) {
        hr_matrix matrix =
            random_matrix(&p.fence, (hr_layout){type, HR_F16, ROWS, COLS}, RANDOM, &p.seed);
        float x[COLS], row[COLS], got[ROWS], want[ROWS], records[COLS];
        for (size_t c = 0; c < COLS; c++) /* whole numbers with a 127 in each block lose nothing */
            x[c] = c % 32 == 5 ? 127 : rintf(127 * random_float(&p.seed));
        const uint8_t *input = (uint8_t *)(hr_type_is_float(type) ? x : records);
        if (!hr_type_is_float(type))
            p.plain.quantise(hr_input_form(type), x, COLS, (uint8_t *)records);
        hr_run_product(&p.plain, &(hr_product){&matrix, 0, ROWS, &input, 1, got, ROWS});
        for (size_t r = 0; r < ROWS; r++) {
            hr_decode_row(&matrix, r, row);
            want[r] = p.plain.dot(row, x, COLS);
        }
        assert_close(hr_types[type].name, got, want, ROWS, 4e-6F);
        check_and_free(&p.fence);
    }
}

static void quantising(void **state) {
    enum { N = 8 * HR_MAX_BLOCK };
    static const float scales[] = {1, 0, 1e-35F, 1e30F, 1e-20F, 1, 1, 127};
    pair p = kernels_for(state);
    for (hr_type type = HR_FP8 + 1; type < HR_TYPE_COUNT; type++) {
        float *x = random_floats(&p.fence, N, 1, &p.seed);
        for (size_t i = 0; i < N; i++)
            x[i] *= scales[i / HR_MAX_BLOCK];
        x[5 * HR_MAX_BLOCK + 3] = NAN;
        x[6 * HR_MAX_BLOCK + 40] = -INFINITY;
        for (size_t i = N - HR_MAX_BLOCK; i < N; i++) /* ties */
            x[i] = i % 32 ? truncf(x[i]) / 2 : -127;
        hr_form form = hr_input_form(type);
        size_t bytes = hr_form_bytes(form, N);
        uint8_t *got = fenced(&p.fence, bytes), *want = fenced(&p.fence, bytes);
        p.fast.quantise(form, x, N, got);
        p.plain.quantise(form, x, N, want);
        assert_memory_equal(got, want, bytes);
        assert_true(
            isnan(((hr_record *)(got + hr_form_bytes(form, (size_t)5 * HR_MAX_BLOCK)))->scale));
        check_and_free(&p.fence);
    }
}

static void check_rows(pair *p, size_t n) {
    const float *x = random_floats(&p->fence, n, 30, &p->seed),
                *y = random_floats(&p->fence, n, 1, &p->seed);
    const float *weights = random_floats(&p->fence, 3 * n, 0.1F, &p->seed), *taps[] = {x, y, x};
    float *got = copy_of(p, y, n), *want = copy_of(p, y, n);
#define BOTH(kernel, ...)                                                                          \
    p->fast.kernel(got, __VA_ARGS__);                                                              \
    p->plain.kernel(want, __VA_ARGS__);                                                            \
    assert_close(#kernel, got, want, n, 1e-6F)
    BOTH(mix, 0.3F, x, -2, n);
    BOTH(scale, x, 0.7F, y, n);
    BOTH(scale, x, 0.7F, NULL, n);
    BOTH(silu_gate, x, y, n);
    BOTH(gelu_gate, x, y, n);
    BOTH(soft_cap, x, 2, n);
    BOTH(sigmoid_gate, x, y, n);
    BOTH(convolve, taps, weights, n, 3, n);
    BOTH(clamp, -0.25F, 0.5F, n);
#undef BOTH
    assert_close("dot", &(float){p->fast.dot(x, x, n)}, &(float){p->plain.dot(x, x, n)}, 1, 1e-6F);

    uint16_t *halves = fenced(&p->fence, n * sizeof *halves);
    p->fast.to_halves(halves, x, n);
    for (size_t i = 0; i < n; i++)
        assert_int_equal(halves[i], hr_to_f16(x[i]));
    assert_true(p->fast.finite(got, n));
    got[n - 1] = -INFINITY;
    assert_false(p->fast.finite(got, n));
    got[n - 1] = 0;
    got[n / 2] = NAN;
    p->fast.clamp(got, -1, 1, n);
    assert_false(p->fast.finite(got, n));
    check_and_free(&p->fence);
}

static void rows(void **state) {
    pair p = kernels_for(state);
    for (size_t n = 1; n < 700; n += 1 + n / 8)
        check_rows(&p, n);
    const float gates[] = {-1e30F, -200, -0.F, 200, 1e30F, NAN}, ones[] = {1, 1, 1, 1, 1, 1};
    float out[HR_COUNT(gates)];
    p.fast.sigmoid_gate(out, gates, ones, HR_COUNT(gates));
    assert_same_bits("sigmoid", out, (float[]){0, 0, 0.5F, 1, 1}, 5);
    assert_true(isnan(out[5]));
}

/* Returns the page's two parts, each fenced. */
static hr_page_job random_page(pair *p, hr_kv_types types, size_t size) {
    uint8_t *keys = fenced(&p->fence, hr_keys_bytes(types.keys, size));
    uint8_t *values = fenced(&p->fence, hr_values_bytes(types.values, size));
    memset(values, 0, hr_values_bytes(types.values, size));
    const float *x = random_floats(&p->fence, 2 * size * HR_PAGE, 1, &p->seed);
    for (size_t at = 0; at < HR_PAGE; at++, x += 2 * size) {
        hr_store_key(&p->fast, types.keys, keys, size, at, x);
        hr_store_value(&p->fast, types.values, values, size, at, x + size);
    }
    return (hr_page_job){.keys = keys, .values = values, .types = types, .head_size = size};
}

static void check_attention(pair *p, hr_kv_types types, uint32_t size, size_t count, uint32_t seen,
                            bool sliding) {
    /* Against codes, floats are rounded to 15 bits; a score adds up 256 such errors. */
    float tolerance = hr_kv_is_coded(types.keys) || hr_kv_is_coded(types.values) ? 5e-4F : 2e-5F;
    size_t bytes = hr_partial_bytes(size);
    const float *q = random_floats(&p->fence, count * size, 1, &p->seed), *queries[HR_PAGE_QUERIES];
    uint32_t visible[HR_PAGE_QUERIES], expired[HR_PAGE_QUERIES];
    for (size_t i = 0; i < count; i++) {
        queries[i] = q + i * size;
        visible[i] = (uint32_t)HR_MIN(seen + i * 3 / 2, HR_PAGE);
        expired[i] = sliding ? visible[i] - 1 - seen / 3 : 0;
    }
    hr_page_job job = random_page(p, types, size);
    job.query_count = count;
    job.queries = queries;
    job.visible = visible;
    job.expired = sliding ? expired : NULL;
    uint8_t *got = job.partials = fenced(&p->fence, count * bytes);
    p->fast.attend_page(&job);
    uint8_t *want = job.partials = fenced(&p->fence, count * bytes);
    p->plain.attend_page(&job);
    job.partials = fenced(&p->fence, bytes);
    for (job.query_count = 1; count--; job.queries++, job.visible++, got += bytes, want += bytes) {
        const hr_partial *a = (hr_partial *)got, *b = (hr_partial *)want;
        assert_true(fabsf(a->max - b->max) < tolerance && fabsf(a->sum / b->sum - 1) < tolerance);
        assert_close("attention", a->values, b->values, size, tolerance);
        p->fast.attend_page(&job);
        assert_memory_equal(job.partials, got, bytes);
        if (sliding) job.expired++;
    }
    check_and_free(&p->fence);
}

static void attention(void **state) {
    static const uint32_t cases[][3] = {
        {24, 1, 1}, {64, 8, 256}, {80, 11, 17}, {256, 7, 250}, {40, HR_PAGE_QUERIES, 100}};
    pair p = kernels_for(state);
    static const hr_kv_types types[] = {{HR_KV_F16, HR_KV_F16}, {HR_KV_F32, HR_KV_F32},
                                        {HR_KV_Q8, HR_KV_TQ4},  {HR_KV_TQ4, HR_KV_TQ3},
                                        {HR_KV_TQ3, HR_KV_TQ2}, {HR_KV_TQ2, HR_KV_F16},
                                        {HR_KV_F32, HR_KV_Q8}};
    for (size_t t = 0; t < HR_COUNT(types); t++)
        for (size_t i = 0; i < 2 * HR_COUNT(cases); i++)
            check_attention(&p, types[t], cases[i / 2][0], cases[i / 2][1], cases[i / 2][2], i % 2);
}

static void check_delta(pair *p, size_t keys, size_t size, size_t tokens) {
    size_t width = hr_round_up(size, HR_STRIP), cells = keys * width, outputs = tokens * width;
    fence *f = &p->fence;
    hr_delta_job plain = {.state = random_floats(f, cells, 1, &p->seed), keys, size, tokens};
    plain.q = random_floats(f, tokens * keys, 1, &p->seed);
    plain.k = random_floats(f, tokens * keys, 1 / sqrtf((float)keys), &p->seed);
    plain.v = random_floats(f, outputs, 1, &p->seed);
    plain.decay = random_floats(f, tokens, 1, &p->seed);
    plain.beta = random_floats(f, tokens, 1, &p->seed);
    hr_delta_job fast = plain, one = plain;
    fast.state = copy_of(p, plain.state, cells);
    fast.v = copy_of(p, plain.v, outputs);
    one.state = copy_of(p, plain.state, cells);
    one.v = copy_of(p, plain.v, outputs);
    p->plain.delta_steps(&plain);
    p->fast.delta_steps(&fast);
    assert_close("delta state", fast.state, plain.state, cells, 4e-6F);
    assert_close("delta output", fast.v, plain.v, outputs, 4e-6F);
    for (size_t t = 0; t < tokens; t++)
        p->fast.delta_steps(&(hr_delta_job){one.state, keys, size, 1, one.q + t * keys,
                                            one.k + t * keys, one.v + t * width, one.decay + t,
                                            one.beta + t, 0});
    assert_same_bits("delta state", one.state, fast.state, cells);
    assert_same_bits("delta output", one.v, fast.v, outputs);
    one.tentative = plain.tentative = tokens;
    p->fast.delta_steps(&one);
    p->plain.delta_steps(&plain);
    assert_same_bits("state after tentative steps", one.state, fast.state, cells);
    assert_close("state after tentative steps", fast.state, plain.state, cells, 4e-6F);
    check_and_free(f);
}

static void delta_net(void **state) {
    pair p = kernels_for(state);
    check_delta(&p, 128, 128, 5);
    check_delta(&p, 21, 40, 16);
    check_delta(&p, 1, 3, 1);
}

static void check_tile(pair *p, hr_type type, uint32_t rows, uint32_t cols, bool continues) {
    enum { STRIDE = HR_STRIP + 3, RESULTS = (HR_TILE_INPUTS - 1) * STRIDE + HR_STRIP };
    hr_matrix matrix =
        random_matrix(&p->fence, (hr_layout){type, HR_F32, rows, cols}, RANDOM, &p->seed);
    size_t depth = hr_round_up(cols, HR_TILE_STEP),
           first_row = (rows - 1) / HR_STRIP * (size_t)HR_STRIP;
    float *strip = fenced(&p->fence, depth * HR_STRIP * sizeof *strip);
    float *plain_strip = copy_of(p, strip, depth * HR_STRIP);
    p->fast.to_strip(&matrix, first_row, strip);
    p->plain.to_strip(&matrix, first_row, plain_strip);
    assert_same_bits("strip", strip, plain_strip, depth * HR_STRIP);

    const float *inputs = random_floats(&p->fence, depth * HR_TILE_INPUTS, 1, &p->seed);
    float *got = random_floats(&p->fence, RESULTS, 1, &p->seed), *want = copy_of(p, got, RESULTS);
    p->fast.multiply_tile(&(hr_tile_job){inputs, strip, depth, continues, got, STRIDE});
    p->plain.multiply_tile(&(hr_tile_job){inputs, strip, depth, continues, want, STRIDE});
    assert_same_bits("tile", got, want, RESULTS);
    check_and_free(&p->fence);
}

static void tiles(void **state) {
    static const hr_type types[] = {HR_F32, HR_F16, HR_BF16};
    static const uint32_t sizes[][2] = {{1, 1}, {3, 9}, {64, 48}, {53, 77}, {32, 1027}};
    pair p = kernels_for(state);
    for (size_t t = 0; t < HR_COUNT(types); t++)
        for (size_t i = 0; i < HR_COUNT(sizes); i++)
            check_tile(&p, types[t], sizes[i][0], sizes[i][1], (t + i) % 2);
}

int main(int argc, char **argv) {
    if (argc > 1 && strcmp(argv[1], "--time") == 0)
        return time_kernels(argc > 2 ? argv[2] : NULL, argv + HR_MIN(argc, 3), HR_MAX(argc - 3, 0));
    const struct CMUnitTest scalar[] = {
        cmocka_unit_test_prestate(scalar_product_matches_decoding, "scalar")};
    int failed = cmocka_run_group_tests(scalar, NULL, NULL);
    for (size_t i = 1; hr_isa_name(i); i++) {
        void *isa = (void *)hr_isa_name(i);
        const struct CMUnitTest tests[] = {cmocka_unit_test_prestate(products, isa),
                                           cmocka_unit_test_prestate(every_fp8_code, isa),
                                           cmocka_unit_test_prestate(quantising, isa),
                                           cmocka_unit_test_prestate(rows, isa),
                                           cmocka_unit_test_prestate(tiles, isa),
                                           cmocka_unit_test_prestate(attention, isa),
                                           cmocka_unit_test_prestate(delta_net, isa)};
        print_message("%s\n", hr_isa_name(i));
        failed += cmocka_run_group_tests_name(isa, tests, NULL, NULL);
    }
    return failed != 0;
}
