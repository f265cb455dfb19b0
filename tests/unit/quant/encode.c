/* The encoders, judged by the decoders, which are tested against files that others wrote. */
#include "unit.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "quant/encode.h"

enum { ROWS = 19, COLS = 512, VALUES = ROWS * COLS }; /* the rows leave some lanes spare */

typedef struct sample {
    float value[VALUES];
    uint8_t bytes[VALUES * sizeof(float) + 1];
    float decoded[VALUES];
} sample;

/* Squared error over the values' squares, for normal values: a few percent above what was found. */
static const struct {
    hr_type type;
    double error;
} types[] = {
    {HR_F32, 0},         {HR_F16, 5e-8},     {HR_BF16, 3e-6},    {HR_Q8_0, 2.65e-05},
    {HR_Q6_K, 0.000285}, {HR_Q5_1, 0.00117}, {HR_Q5_0, 0.00168}, {HR_Q5_K, 0.00125},
    {HR_Q4_1, 0.005},    {HR_Q4_0, 0.0068},  {HR_Q4_K, 0.0051},  {HR_IQ4_NL, 0.0057},
    {HR_IQ4_XS, 0.0058}, {HR_MXFP4, 0.0128}, {HR_Q3_K, 0.0218},  {HR_Q2_K, 0.0725},
    {HR_Q2_0, 0.133},
};

static sample *normal_sample(float deviation) {
    static sample s;
    unsigned short seed[3] = {1, 2, 3};
    for (size_t i = 0; i < VALUES; i++) {
        double radius = sqrt(-2 * log(1 - erand48(seed)));
        s.value[i] = deviation * (float)(radius * cos(2 * M_PI * erand48(seed)));
    }
    return &s;
}

static size_t bytes_of(hr_type type) {
    return hr_layout_bytes(&(hr_layout){type, HR_F32, ROWS, COLS});
}

static bool encode(sample *s, hr_type type, const float *importance, const char *isa) {
    memset(s->bytes, 0xa5, sizeof s->bytes);
    hr_encoding e = {
        {{HR_F32, HR_F32, ROWS, COLS}, {(const uint8_t *)s->value}}, type, importance, s->bytes};
    if (!hr_find_encoder(isa)(&e, 0, ROWS)) return false;
    assert_int_equal(s->bytes[bytes_of(type)], 0xa5);
    for (size_t row = 0; row < ROWS; row++)
        hr_decode_row(&(hr_matrix){{type, HR_F32, ROWS, COLS}, {s->bytes}}, row,
                      s->decoded + row * COLS);
    return true;
}

static double error_of(const sample *s, const float *importance) {
    double error = 0, energy = 0;
    for (size_t i = 0; i < VALUES; i++) {
        double weight = importance ? importance[i % COLS] : 1, miss = s->value[i] - s->decoded[i];
        error += weight * miss * miss;
        energy += weight * s->value[i] * s->value[i];
    }
    return error / energy;
}

static const float *uneven_importance(void) {
    static float importance[COLS];
    for (size_t i = 0; i < COLS; i++)
        importance[i] = i % 13 ? (float)(i % 3) : 200;
    return importance;
}

static void each_type_stays_within_its_error(void **state) {
    (void)state;
    sample *s = normal_sample(0.02F);
    size_t listed = 0;
    for (hr_type type = 0; type < HR_TYPE_COUNT; type++)
        listed += hr_can_encode(type);
    assert_int_equal(listed, HR_COUNT(types));
    for (size_t i = 0; i < HR_COUNT(types); i++) {
        assert_true(encode(s, types[i].type, NULL, NULL));
        if (!(error_of(s, NULL) <= types[i].error))
            fail_msg("%s has an error of %g", hr_types[types[i].type].name, error_of(s, NULL));
    }
}

static void importance_lowers_the_weighted_error(void **state) {
    (void)state;
    sample *s = normal_sample(0.02F);
    const float *importance = uneven_importance();
    for (size_t i = 0; i < HR_COUNT(types); i++) {
        if (hr_type_is_float(types[i].type)) continue;
        assert_true(encode(s, types[i].type, NULL, NULL));
        double without = error_of(s, importance);
        assert_true(encode(s, types[i].type, importance, NULL));
        assert_true(error_of(s, importance) < without * (types[i].type == HR_MXFP4 ? 1 : 0.85));
    }
}

static void every_instruction_set_gives_the_same_bytes(void **state) {
    (void)state;
    if (hr_find_encoder(NULL) == hr_find_encoder("scalar")) skip();
    sample *s = normal_sample(0.02F);
    static uint8_t plain[sizeof s->bytes];
    for (size_t i = 0; i < VALUES; i++) /* rows from 2^-36 to 1 times as large */
        s->value[i] = ldexpf(s->value[i], -2 * (int)(i / COLS));
    for (size_t i = 0; i < HR_COUNT(types); i++) {
        assert_true(encode(s, types[i].type, uneven_importance(), "scalar"));
        memcpy(plain, s->bytes, sizeof plain);
        for (int fastest = 0; fastest < 2; fastest++) {
            assert_true(encode(s, types[i].type, uneven_importance(), fastest ? NULL : "avx2"));
            assert_memory_equal(plain, s->bytes, sizeof plain);
        }
    }
}

static void q2_0_has_a_third_of_the_error_of_the_largest_magnitude(void **state) {
    (void)state;
    sample *s = normal_sample(0.02F);
    for (size_t first = 0; first < VALUES; first += 64) {
        float d = 0;
        for (size_t i = first; i < first + 64; i++)
            d = fmaxf(d, fabsf(s->value[i]));
        for (size_t i = first; i < first + 64; i++)
            s->decoded[i] = d * roundf(s->value[i] / d);
    }
    double plain = error_of(s, NULL);
    assert_true(encode(s, HR_Q2_0, NULL, NULL));
    assert_true(error_of(s, NULL) < 0.35 * plain);
}

/* Zeros, constants, one value alone, one sign only, and sizes far from the usual. */
static void odd_rows_come_back(void **state) {
    (void)state;
    static const float no_importance[COLS];
    for (size_t t = 0; t < HR_COUNT(types); t++) {
        for (int kind = 0; kind < 7; kind++) {
            sample *s = normal_sample(kind == 5 ? 1e-4F : kind == 6 ? 1e4F : 1);
            for (size_t i = 0; i < VALUES && kind < 5; i++) {
                float kinds[] = {0, 0.75F, -3, i % 300 ? 0 : s->value[i], fabsf(s->value[i])};
                s->value[i] = kinds[kind];
            }
            assert_true(encode(s, types[t].type, no_importance, NULL));
            for (size_t i = 0; i < VALUES && kind == 0; i++)
                assert_true(s->decoded[i] == 0);
            if (kind && !(error_of(s, NULL) <= 4 * types[t].error))
                fail_msg("%s, kind %d: %g", hr_types[types[t].type].name, kind, error_of(s, NULL));
        }
    }
}

static void what_cannot_be_stored_is_refused(void **state) {
    (void)state;
    sample *s = normal_sample(1);
    for (size_t t = 0; t < HR_COUNT(types); t++) {
        hr_type type = types[t].type;
        const float bad[] = {NAN, -INFINITY, 1e6F};
        for (size_t i = 0; i < HR_COUNT(bad); i++) {
            s->value[VALUES - 1] = bad[i];
            assert_int_equal(encode(s, type, NULL, NULL),
                             i == 2 && (type == HR_F32 || type == HR_BF16));
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_type_stays_within_its_error),
        cmocka_unit_test(importance_lowers_the_weighted_error),
        cmocka_unit_test(every_instruction_set_gives_the_same_bytes),
        cmocka_unit_test(q2_0_has_a_third_of_the_error_of_the_largest_magnitude),
        cmocka_unit_test(odd_rows_come_back),
        cmocka_unit_test(what_cannot_be_stored_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
