/* Seeded damage to headers: a model opens with its promises kept, or fails with one line. */
#include "models.h"

#include <fcntl.h>
#include <sys/stat.h>

#include "format/contents.h"

enum { CHANGES = 1500, CUTS = 150 };

static void read_tokens(const hr_source *source) {
    hr_meta_array tokens = {0};
    hr_meta_items(source, "tokenizer.ggml.tokens", &tokens);
    for (hr_span token; hr_meta_next_string(&tokens, &token);)
        free(strndup(token.bytes, token.length));
}

static bool survives(const char *folder) {
    model m;
    bool ok = open_model(&m, folder) && walk_model(&m, check_promises);
    if (m.source) read_tokens(m.source);
    if (!ok) {
        bool blames_file = m.err.status == HR_ERROR_FORMAT || m.err.status == HR_ERROR_IO ||
                           m.err.status == HR_ERROR_UNSUPPORTED;
        if (!blames_file || !strstr(m.err.message, folder) || !strstr(m.err.message, "; "))
            fail_msg("no file or no advice in: %s", m.err.message);
    }
    close_model(&m);
    return ok;
}

/* Where the weights begin in a file of the model, or its length if it holds none. */
static size_t header_bytes(const char *folder, const char *name, size_t length) {
    hr_source *source = hr_source_open(folder, NULL);
    assert_non_null(source);
    for (size_t i = 0; i < source->tensor_count; i++)
        if (hr_ends_with(source->files[source->tensors[i].file].path, name))
            length = HR_MIN(length, source->tensors[i].offset);
    hr_source_close(source);
    return length;
}

static void link_all_but(const char *folder, const char *from, const char *name) {
    DIR *listing = opendir(from);
    assert_non_null(listing);
    for (const struct dirent *entry; (entry = readdir(listing));)
        if (entry->d_name[0] != '.' && strcmp(entry->d_name, name) != 0)
            link_file(folder, from, entry->d_name);
    closedir(listing);
}

/* Digits keep JSON valid, and extreme bytes make extreme counts. */
static uint8_t random_byte(uint64_t *seed) {
    static const char likely[] = "0123456789-\"\x00\x01\x7f\x80\xff\xff";
    uint32_t bits = random_bits(seed);
    return (uint8_t)(bits % 4 ? (uint32_t)likely[bits / 4 % (sizeof likely - 1)] : bits >> 8);
}

static void damage(const char *folder, const char *from, const char *name) {
    struct stat status;
    assert_int_equal(stat(join(from, name).text, &status), 0);
    size_t length = status.st_size, header = header_bytes(from, name, length), refused = 0;
    uint8_t *whole = read_part(join(from, name).text, 0, length);
    link_all_but(folder, from, name);
    write_file(folder, name, whole, length);
    assert_true(survives(folder));

    int fd = open(join(folder, name).text, O_WRONLY);
    uint64_t seed = length;
    for (size_t i = 0; i < CHANGES; i++) {
        uint8_t bytes[8];
        size_t at = random_bits(&seed) % header, count = HR_MIN(i % 8 ? 1 : 8, header - at);
        for (size_t j = 0; j < count; j++)
            bytes[j] = random_byte(&seed);
        assert_int_equal(pwrite(fd, bytes, count, at), count);
        refused += !survives(folder);
        assert_int_equal(pwrite(fd, whole + at, count, at), count);
    }
    assert_in_range(refused, CHANGES / 10, CHANGES - 1);

    size_t padding = 32; /* a GGUF may end with that much */
    for (size_t i = CUTS + 1; i--;) {
        assert_int_equal(ftruncate(fd, i == CUTS ? length - padding : (header - 2) * i / CUTS), 0);
        assert_false(survives(folder));
    }
    close(fd);
    free(whole);
}

static void gguf(void **state) {
    damage(*state, MODELS "qwen3_5_moe", "model.gguf");
}

static void gguf_with_every_type(void **state) {
    damage(*state, MODELS "gguf_mixed", "model.gguf");
}

static void gguf_shard(void **state) {
    damage(*state, MODELS "qwen3_moe", "model-00002-of-00003.gguf");
}

static void mlx_weights(void **state) {
    damage(*state, MODELS "mlx_granitemoe/mlx", "model.safetensors");
}

static void fp8_weights(void **state) {
    damage(*state, MODELS "fp8/hf", "model.safetensors");
}

static void config(void **state) {
    damage(*state, MODELS "qwen3_5/hf", "config.json");
}

static void shard_index(void **state) {
    damage(*state, MODELS "mlx_granitemoe/mlx", "model.safetensors.index.json");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(gguf),        scratch_test(gguf_with_every_type), scratch_test(gguf_shard),
        scratch_test(mlx_weights), scratch_test(fp8_weights),          scratch_test(config),
        scratch_test(shard_index),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
