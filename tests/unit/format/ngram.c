/* The hash gives the rows that it gives in the released model, from config.json's defaults alone.
 */
#include <string.h>

#include "format/contents.h"
#include "format/shape.h"
#include "unit.h"

enum { END = 248044, HEADS = 16 };

static hr_ngram_shape released_shape(void) {
    hr_source source = {.path = (char[]){"release"}, .format = HR_FORMAT_HF};
    source.config = json_pack("{s:s, s:[i], s:i}", "model_type", "qwen4_exp", "ple_layer_ids", 2,
                              "eos_token_id", END);
    hr_geometry g = {.layers = 2, .width = 2560, .vocabulary = 248320};
    g.mixer[1] = HR_MIXER_DELTA;
    hr_settings settings;
    hr_sharded_table table = {0};
    hr_error err;
    assert_ok(hr_settings_open(&settings, &source, &err), err);
    assert_false(hr_read_ngrams(&settings, "layers.", &g, &table));
    assert_non_null(strstr(err.message, "layers.1.ple.ple_embedding.ngram_embedding.shard_0"));
    json_decref(source.config);
    return g.ngram;
}

static void the_released_rows_come_out(void **state) {
    static const hr_token text[] = {248045, 8678, 198};
    static const uint32_t heads[] = {0, 7, 8, 15};
    static const uint32_t first[] = {13981229, 146384625, 173637879, 312970430};
    static const uint32_t third[] = {6940383, 141137641, 163246354, 310947174};
    (void)state;
    hr_ngram_shape shape = released_shape();
    assert_int_equal(shape.heads, HEADS);
    assert_int_equal(shape.row_size, 160);
    assert_int_equal(shape.multipliers[0], 23703573157769);
    uint32_t ids[2][HEADS];
    hr_ngram_rows(&shape, text, 0, ids[0]);
    hr_ngram_rows(&shape, text, 2, ids[1]);
    for (size_t i = 0; i < HR_COUNT(heads); i++) {
        assert_int_equal(ids[0][heads[i]], first[i]);
        assert_int_equal(ids[1][heads[i]], third[i]);
    }
}

static void an_end_of_text_hides_what_came_before(void **state) {
    static const hr_token text[] = {5, 6, END, 0, 9}, other[] = {7, 8, END};
    (void)state;
    hr_ngram_shape shape = released_shape();
    uint32_t ids[HEADS], alone[HEADS];
    for (uint32_t position = 0; position < 2; position++) {
        hr_ngram_rows(&shape, text, 3 + position, ids);
        hr_ngram_rows(&shape, text + 3, position, alone);
        assert_memory_equal(ids, alone, sizeof ids);
    }
    hr_ngram_rows(&shape, text, 2, ids);
    hr_ngram_rows(&shape, other, 2, alone);
    assert_memory_not_equal(ids, alone, sizeof ids);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(the_released_rows_come_out),
                                       cmocka_unit_test(an_end_of_text_hides_what_came_before)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
