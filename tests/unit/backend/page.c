/* Compressed keys and values: what goes into a page comes out with the error that theory gives. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "backend/cpu/page.h"
#include "unit.h"

enum { SIZE = 256, PAGE_BYTES = 2 * (HR_SCALES_BYTES + SIZE * HR_PAGE) };

static uint8_t page[PAGE_BYTES] __attribute__((aligned(64))),
    other[PAGE_BYTES] __attribute__((aligned(64)));

static void the_rotation_is_orthogonal(void **state) {
    static const size_t sizes[] = {1, 2, 7, 20, 64, 96, SIZE};
    (void)state;
    for (const size_t *size = sizes; size < sizes + HR_COUNT(sizes); size++)
        for (size_t i = 0; i < *size; i++) {
            float x[SIZE] = {0}, squares = 0;
            x[i] = 1;
            hr_kv_rotate(x, *size);
            for (size_t d = 0; d < *size; d++)
                squares += x[d] * x[d];
            assert_float_equal(squares, 1, 1e-5);
            hr_kv_rotate_back(x, *size);
            for (size_t d = 0; d < *size; d++)
                assert_float_equal(x[d], d == i, 1e-6);
        }
}

static void store(hr_kv_type type, size_t at, const float *x) {
    hr_store_key(NULL, type, page, SIZE, at, x);
    hr_store_value(NULL, type, page + hr_keys_bytes(type, SIZE), SIZE, at, x);
}

static void load(const uint8_t *from, hr_kv_type type, size_t at, float *x) {
    for (size_t d = 0; d < SIZE; d++) {
        x[d] = hr_key_at(type, from, SIZE, at, d);
        float value = hr_value_at(type, from + hr_keys_bytes(type, SIZE), at, d);
        assert_memory_equal(&x[d], &value, sizeof value);
    }
    hr_kv_rotate_back(x, SIZE);
}

/* Of vectors with an offset and some large channels, as real keys have. */
static double relative_error(hr_kv_type type) {
    static float x[HR_PAGE][SIZE];
    uint64_t seed = 1;
    for (size_t at = 0; at < HR_PAGE; at++) {
        for (size_t d = 0; d < SIZE; d++)
            x[at][d] = 0.3F + random_float(&seed) * (d % 16 ? 1.F : 5.F);
        store(type, at, x[at]);
    }
    double errors = 0, squares = 0;
    for (size_t at = 0; at < HR_PAGE; at++) {
        float back[SIZE];
        load(page, type, at, back);
        for (size_t d = 0; d < SIZE; d++) {
            errors += pow(back[d] - x[at][d], 2);
            squares += pow(x[at][d], 2);
        }
    }
    return errors / squares;
}

static void sizes_and_errors_are_those_of_lloyd_max(void **state) {
    static const struct {
        hr_kv_type type;
        size_t bytes;
        double error;
    } table[] = {{HR_KV_TQ2, 68, 0.1175}, {HR_KV_TQ3, 100, 0.0345}, {HR_KV_TQ4, 132, 0.0095}};
    (void)state;
    for (size_t i = 0; i < HR_COUNT(table); i++) {
        assert_int_equal(hr_keys_bytes(table[i].type, SIZE), table[i].bytes * HR_PAGE);
        double error = relative_error(table[i].type);
        print_message("%s: %.4f\n", hr_kv_infos[table[i].type].name, error);
        assert_float_equal(error / table[i].error, 1, 0.05);
    }
    assert_true(relative_error(HR_KV_Q8) < 6e-5);
}

static void fields_copy_whole(void **state) {
    (void)state;
    for (hr_kv_type type = HR_KV_Q8; type < HR_KV_TYPES; type++) {
        relative_error(type);
        for (size_t at = 0; at < HR_PAGE; at += HR_FIELD_ROWS)
            hr_copy_field((hr_kv_types){type, type}, SIZE, other, at, page,
                          (at * 5 + 12) % HR_PAGE);
        for (size_t at = 0; at < HR_PAGE; at++) {
            float got[SIZE], want[SIZE];
            load(other, type, at, got);
            load(page, type, (at / 4 * 20 + 12 + at % 4) % HR_PAGE, want);
            assert_memory_equal(got, want, sizeof got);
        }
    }
}

static void zeros_stay_zeros_and_nan_shows(void **state) {
    (void)state;
    for (hr_kv_type type = HR_KV_Q8; type < HR_KV_TYPES; type++) {
        float x[SIZE] = {0};
        store(type, 0, x);
        x[9] = NAN;
        store(type, 1, x);
        assert_true(hr_key_at(type, page, SIZE, 0, 3) == 0);
        assert_true(isnan(hr_key_at(type, page, SIZE, 1, 3)));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_rotation_is_orthogonal),
        cmocka_unit_test(sizes_and_errors_are_those_of_lloyd_max),
        cmocka_unit_test(fields_copy_whole),
        cmocka_unit_test(zeros_stay_zeros_and_nan_shows),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
