/* Every type decodes to the bits that its reference gives (see fixtures/make_types.py). */
#include "unit.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "quant/half.h"
#include "quant/types.h"

static uint32_t crc32(const void *data, size_t bytes) {
    uint32_t crc = UINT32_MAX;
    for (size_t bit = 0; bit < 8 * bytes; bit++) {
        crc ^= ((const uint8_t *)data)[bit / 8] >> bit % 8 & 1;
        crc = crc >> 1 ^ (crc & 1 ? 0xedb88320 : 0);
    }
    return ~crc;
}

/* Each plane gets an allocation of its own, at an odd address, for the sanitisers to guard. */
static void check_vector(hr_type type, hr_type scale_type) {
    char path[512];
    snprintf(path, sizeof path, FIXTURES "/types/%s.%s.bin", hr_types[type].name,
             hr_types[scale_type].name);
    FILE *file = fopen(path, "rb");
    if (!file) fail_msg("%s is missing", path);
    uint32_t size[2];
    assert_int_equal(fread(size, sizeof size, 1, file), 1);
    hr_matrix matrix = {.layout = {type, scale_type, size[0], size[1]}};
    uint8_t *planes[HR_PLANES];
    for (hr_plane p = HR_CODES; p < HR_PLANES; p++) {
        size_t bytes = hr_plane_bytes(&matrix.layout, p);
        planes[p] = malloc(bytes + 1);
        matrix.plane[p] = planes[p] + 1;
        assert_int_equal(fread(planes[p] + 1, 1, bytes, file), bytes);
    }
    assert_int_equal(ftell(file), sizeof size + hr_layout_bytes(&matrix.layout));

    float *values = calloc(size[1], sizeof *values);
    for (size_t row = 0; row < size[0]; row++) {
        uint32_t expected;
        assert_int_equal(fread(&expected, sizeof expected, 1, file), 1);
        hr_decode_row(&matrix, row, values);
        if (crc32(values, size[1] * sizeof *values) != expected)
            fail_msg("row %zu of %s differs", row, path);
    }
    assert_int_equal(fgetc(file), EOF);
    fclose(file);
    free(values);
    for (size_t p = 0; p < HR_PLANES; p++)
        free(planes[p]);
}

static void types_equal_their_references(void **state) {
    (void)state;
    for (hr_type type = 0; type < HR_TYPE_COUNT; type++) {
        if (type == HR_Q2_0 || type == HR_Q8_1 || type == HR_Q8_K) continue; /* not in gguf-py */
        check_vector(type, HR_F32);
        if (hr_types[type].planes == 1 || type == HR_MLX_MXFP4) continue;
        check_vector(type, HR_F16);
        check_vector(type, HR_BF16);
    }
}

/* Decodes the second of two blocks, so that the block's length counts too. */
static void decode_second(hr_type type, const uint8_t *block, size_t bytes, float *out) {
    uint8_t row[2 * 292] = {0};
    memcpy(row + bytes, block, bytes);
    hr_decode_row(&(hr_matrix){{type, HR_F32, 2, hr_types[type].block}, {row}}, 1, out);
}

static void q2_0_has_four_levels(void **state) {
    (void)state;
    float out[64];
    decode_second(HR_Q2_0, (uint8_t[18]){0x00, 0x38, 0xe4, [17] = 0x1b}, 18, out); /* d is 0.5 */
    assert_memory_equal(out, ((float[]){-0.5F, 0, 0.5F, 1, -0.5F}), 5 * sizeof *out);
    assert_memory_equal(out + 60, ((float[]){1, 0.5F, 0, -0.5F}), 4 * sizeof *out);
}

static void activation_types_skip_their_sums(void **state) {
    (void)state;
    float out[256];
    decode_second(HR_Q8_1, (uint8_t[36]){0x00, 0x40, 9, 9, 0x80, 3, [35] = 127}, 36, out);
    assert_true(out[0] == -256 && out[1] == 6 && out[2] == 0 && out[31] == 254);
    decode_second(HR_Q8_K, (uint8_t[292]){0, 0, 0, 0x3f, 0xff, [259] = 100, 9}, 292, out);
    assert_true(out[0] == -0.5F && out[1] == 0 && out[255] == 50);
}

static void fp8_has_nan_and_no_infinity(void **state) {
    (void)state;
    const uint8_t codes[] = {0x7e, 0x01, 0x7f, 0xff};
    float scale = 1, out[4];
    hr_decode_row(&(hr_matrix){{HR_FP8, HR_F32, 1, 4}, {codes, (uint8_t *)&scale}}, 0, out);
    assert_true(out[0] == 448 && out[1] == 0x1p-9F && isnan(out[2]) && isnan(out[3]));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(types_equal_their_references),
        cmocka_unit_test(q2_0_has_four_levels),
        cmocka_unit_test(activation_types_skip_their_sums),
        cmocka_unit_test(fp8_has_nan_and_no_infinity),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
