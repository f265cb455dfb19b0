/* A sketch is its matrix to within eight bits, and disturbs no neighbour in the arena. */
#include <math.h>
#include <stdlib.h>

#include "store/store.h"
#include "unit.h"

static float largest_difference(const hr_matrix *a, const hr_matrix *b, float *largest) {
    size_t cols = a->layout.cols;
    float *rows = malloc(2 * cols * sizeof *rows), difference = 0;
    for (size_t row = 0; row < a->layout.rows; row++) {
        hr_decode_row(a, row, rows);
        hr_decode_row(b, row, rows + cols);
        for (size_t i = 0; i < cols; i++) {
            *largest = fmaxf(*largest, fabsf(rows[i]));
            difference = fmaxf(difference, fabsf(rows[i] - rows[cols + i]));
        }
    }
    free(rows);
    return difference;
}

static void a_sketch_is_near_its_matrix(void **state) {
    hr_error err;
    hr_store store;
    hr_tensor router;
    hr_source *source = hr_source_open(*state, &err);
    assert_ok(source, err);
    hr_catalogue *catalogue = hr_catalogue_open(source, &err);
    assert_ok(catalogue, err);
    const hr_geometry *g = hr_catalogue_geometry(catalogue);
    assert_ok(hr_store_open(&store, source, catalogue, HR_READER_PREAD, false, &err), err);
    assert_ok(
        hr_catalogue_tensor(catalogue, 1, "ffn_gate_inp", g->experts, g->width, &router, &err),
        err);
    hr_weight *sketched = hr_weights_add(&store.weights, &router, HR_AS_STORED, NULL);
    const hr_weight *plain = hr_weights_add(&store.weights, &router, HR_AS_STORED, NULL);
    hr_weights_sketch(&store.weights, sketched);

    for (int load = 0; load < 2; load++) {
        float largest = 0;
        assert_ok(hr_weights_load(&store.weights, store.reader, &(hr_meter){0}, &err), err);
        assert_int_equal(hr_roughly(sketched)->layout.type, HR_Q8_0);
        assert_true(largest_difference(&sketched->matrix, hr_roughly(plain), &largest) == 0);
        assert_true(largest_difference(&plain->matrix, hr_roughly(sketched), &largest) <
                    largest / 127);
        hr_weights_unload(&store.weights);
    }
    hr_store_close(&store);
    hr_catalogue_close(catalogue);
    hr_source_close(source);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_prestate(a_sketch_is_near_its_matrix,
                                  FIXTURES "/models/qwen3_5_moe/model.gguf"),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
