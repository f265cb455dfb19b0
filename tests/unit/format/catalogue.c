/* The catalogue, on files that transformers, mlx-lm and llama.cpp's converter wrote. */
#include "models.h"

#include <math.h>

#include "quant/half.h"

/* The folder of the same model as the GGUF that is being walked. */
static model twin;

static float *read_values(model *m, const wanted *w) {
    hr_tensor tensor;
    assert_ok(look_up(m, w, &tensor), m->err);
    hr_matrix matrix = {.layout = tensor.layout};
    for (hr_plane p = HR_CODES; p < HR_PLANES; p++)
        matrix.plane[p] = read_part(hr_source_file(m->source, tensor.place[p].file, NULL),
                                    tensor.place[p].offset, hr_plane_bytes(&tensor.layout, p));
    size_t count = (size_t)w->rows * w->cols;
    float *values = calloc(count, sizeof *values);
    for (size_t row = 0; row < w->rows; row++)
        hr_decode_row(&matrix, row, values + row * w->cols);
    for (size_t i = 0; i < count; i++) {
        if (tensor.fix == HR_FIX_ADD_ONE) values[i] += 1;
        if (tensor.fix == HR_FIX_NEGATED_EXP) values[i] = -expf(values[i]);
    }
    for (size_t p = 0; p < HR_PLANES; p++)
        free((void *)matrix.plane[p]);
    return values;
}

static int ascending(const void *left, const void *right) {
    float a = *(const float *)left, b = *(const float *)right;
    return (a > b) - (a < b);
}

/* The converter takes exp in F16 if the folder is F16, and else in F32 with torch's last bit. */
static bool same_decay(float converted, float exact) {
    return converted == hr_from_f16(hr_to_f16(exact)) || converted == nextafterf(exact, converted);
}

/* The converter reorders heads and RoPE pairs, so those tensors are compared as sets. */
static bool equals_twin(model *m, const wanted *w) {
    size_t count = (size_t)w->rows * w->cols;
    float *ours = read_values(m, w), *theirs = read_values(&twin, w);
    if (strstr(w->name, "ssm") || strstr(w->name, "attn_q") || strstr(w->name, "attn_k") ||
        strstr(w->name, "attn_gate")) {
        qsort(ours, count, sizeof *ours, ascending);
        qsort(theirs, count, sizeof *theirs, ascending);
    }
    bool is_decay = strcmp(w->name, "ssm_a") == 0;
    for (size_t i = 0; i < count; i++)
        if (is_decay ? !same_decay(ours[i], theirs[i]) : ours[i] != theirs[i])
            fail_msg("%s of layer %d: %g is not %g", w->name, w->layer, ours[i], theirs[i]);
    free(ours);
    free(theirs);
    return true;
}

static void check_same_geometry(const hr_geometry *gguf, const hr_geometry *folder) {
    hr_geometry expected;
    memcpy(&expected, folder, sizeof expected);
    expected.delta.tiled_heads = folder->delta.conv != 0;
    expected.attention.rope_adjacent = !strstr(folder->architecture, "qwen");
    assert_false(folder->delta.tiled_heads || folder->attention.rope_adjacent);
    for (size_t i = 0; i < folder->attention.rope_size / 2; i++) {
        /* Llama 3's divisors are rounded on their own. */
        float *frequency = &expected.attention.rope_frequency[i];
        assert_float_equal(gguf->attention.rope_frequency[i] / *frequency, 1, 3e-7);
        *frequency = gguf->attention.rope_frequency[i];
    }
    assert_memory_equal(gguf, &expected, sizeof expected);
}

static void a_gguf_equals_its_folder(void **state) {
    (void)state;
    static const char *const names[] = {"llama",     "llama3",  "granitemoe", "qwen3",
                                        "qwen3_moe", "qwen3_5", "qwen3_5_moe"};
    for (size_t i = 0; i < HR_COUNT(names); i++) {
        model gguf;
        path folder = join(MODELS, names[i]);
        assert_ok(open_model(&gguf, folder.text), gguf.err);
        assert_ok(open_model(&twin, join(folder.text, "hf").text), twin.err);
        assert_int_equal(hr_source_format(gguf.source), HR_FORMAT_GGUF);
        assert_int_equal(hr_source_format(twin.source), HR_FORMAT_HF);
        check_same_geometry(gguf.geometry, twin.geometry);
        assert_true(walk_model(&gguf, equals_twin));
        close_model(&gguf);
        close_model(&twin);
    }
}

static bool seen[HR_TYPE_COUNT];

static bool note_type(model *m, const wanted *w) {
    hr_tensor tensor;
    if (!check_promises(m, w) || !look_up(m, w, &tensor)) return false;
    assert_int_not_equal(tensor.fix, HR_FIX_ADD_ONE); /* mlx-lm and the converter have added it */
    seen[tensor.layout.type] = true;
    return true;
}

static void quantised_models_show_their_types(void **state) {
    (void)state;
    static const char *const names[] = {
        "q4_k_m",          "gguf_mixed",         "fp8/hf", "mlx_mixed/mlx", "mlx_mxfp4/mlx",
        "mlx_qwen3_5/mlx", "mlx_granitemoe/mlx",
    };
    for (size_t i = 0; i < HR_COUNT(names); i++) {
        model m;
        assert_ok(open_model(&m, join(MODELS, names[i]).text) && walk_model(&m, note_type), m.err);
        assert_int_equal(hr_source_format(m.source) == HR_FORMAT_MLX, !!strstr(names[i], "mlx"));
        close_model(&m);
    }
    for (hr_type type = HR_FP8; type < HR_TYPE_COUNT; type++)
        if (!seen[type] && type != HR_Q2_0 && type != HR_Q8_1 && type != HR_Q8_K)
            fail_msg("no tensor came out as %s", hr_types[type].name);
}

/* The Hugging Face cache holds links whose targets have other names. */
static void any_shard_opens_the_model(void **state) {
    char name[64];
    for (int shard = 1; shard <= 3; shard++) {
        snprintf(name, sizeof name, "model-%05d-of-00003.gguf", shard);
        path target = join(MODELS "qwen3_moe", name);
        name[0] = 'M';
        assert_int_equal(symlink(target.text, join(*state, name).text), 0);
    }
    model m;
    assert_ok(open_model(&m, join(*state, name).text) && walk_model(&m, check_promises), m.err);
    assert_int_equal(hr_source_file_count(m.source), 3);
    assert_string_equal(hr_source_file(m.source, 2, NULL), join(*state, name).text);
    close_model(&m);

    assert_int_equal(unlink(join(*state, "Model-00002-of-00003.gguf").text), 0);
    assert_null(hr_source_open(join(*state, name).text, &m.err));
    assert_non_null(strstr(m.err.message, "shard 2 of 3 is missing"));
    hr_source *metadata = hr_source_open_metadata(join(*state, name).text, &m.err);
    int64_t experts = 0;
    assert_true(metadata && hr_meta_int(metadata, "qwen3moe.expert_count", &experts));
    assert_int_equal(experts, 7);
    hr_source_close(metadata);
}

/* Opens a fixture's weights with some of its settings replaced. */
static void open_changed(model *m, const char *folder, const char *original, json_t *changes) {
    json_t *config = json_load_file(join(original, "config.json").text, 0, NULL);
    json_object_del(config, "rope_theta");
    assert_int_equal(json_object_update(config, changes), 0);
    assert_int_equal(json_dump_file(config, join(folder, "config.json").text, 0), 0);
    json_decref(config);
    assert_ok(open_model(m, folder), m->err);
}

static void rope_equals_transformers(void **state) {
    link_file(*state, MODELS "llama/hf", "model.safetensors");
    json_t *cases = json_load_file(FIXTURES "/rope.json", 0, NULL);
    assert_true(json_array_size(cases));
    for (size_t c = 0; c < json_array_size(cases); c++) {
        const json_t *item = json_array_get(cases, c), *all = json_object_get(item, "frequencies");
        model m;
        open_changed(&m, *state, MODELS "llama/hf", json_object_get(item, "config"));
        const hr_attention_shape *a = &m.geometry->attention;
        assert_int_equal(a->rope_size, 2 * json_array_size(all));
        assert_true(a->rope_gain == (float)json_number_value(json_object_get(item, "gain")));
        for (size_t i = 0; i < json_array_size(all); i++) {
            /* torch's powf may be one step from the C library's. */
            uint32_t expected = hr_float_bits((float)json_number_value(json_array_get(all, i)));
            assert_in_range(hr_float_bits(a->rope_frequency[i]), expected - 1, expected + 1);
        }
        close_model(&m);
    }
    json_decref(cases);
}

static void newer_spellings_of_settings_count(void **state) {
    link_file(*state, MODELS "qwen3_moe/hf", "model.safetensors");
    json_t *changes = json_pack("{sn si sn s{ss sf si}}", "num_experts", "num_local_experts", 7,
                                "norm_topk_prob", "rope_scaling", "type", "yarn", "factor", 4.0,
                                "original_max_position_embeddings", 1024);
    model m;
    open_changed(&m, *state, MODELS "qwen3_moe/hf", changes);
    assert_int_equal(m.geometry->experts, 7);
    assert_false(m.geometry->renormalise);
    assert_int_equal(m.geometry->context, 4096);
    close_model(&m);
    json_decref(changes);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_gguf_equals_its_folder),
        cmocka_unit_test(quantised_models_show_their_types),
        scratch_test(any_shard_opens_the_model),
        scratch_test(rope_equals_transformers),
        scratch_test(newer_spellings_of_settings_count),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
