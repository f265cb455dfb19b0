/* Targets that change one file of a model. A model that opens must also run. */
#include <glob.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include "format/file.h"
#include "format/imatrix.h"
#include "fuzz.h"

#define MODELS TESTS "/fixtures/models/"
#define GRANITE MODELS "granitemoe/model.gguf"

static const hr_token prompt[] = {1, 2, 3, 1, 2};
static const hr_model_options small = {.size = sizeof small,
                                       .memory = 16 * HR_GIB,
                                       .context = 16,
                                       .threads = 1,
                                       .isa = "scalar", /* which the sanitizers see into */
                                       .buffered = true};

static void try_tokenizer(const hr_tokenizer *tokenizer) {
    static const char text[] = "The  wheel's 12345 cafe\xcc\x81\n\n<|im_end|> \xf0\x9f\x98\x80 ";
    hr_error err = {0};
    hr_token *tokens = NULL;
    size_t count = 0, length;
    fuzz_outcome(hr_encode(tokenizer, text, strlen(text), HR_ENCODE_BOS | HR_ENCODE_CONTROL,
                           &tokens, &count, &err),
                 &err);
    while (count--)
        hr_token_bytes(tokenizer, tokens[count], &length);
    hr_free(tokens);
}

static void try_model(const char *path, const hr_model_options *options) {
    hr_error err = {0};
    hr_model *model = hr_model_open(path, options, &err);
    if (!fuzz_outcome(model, &err)) return;
    const hr_tokenizer *tokenizer = hr_model_tokenizer(model, NULL);
    if (tokenizer) try_tokenizer(tokenizer);
    hr_session *session = hr_session_create(model, &err);
    fuzz_outcome(session && hr_session_feed(session, prompt, 2, &err), &err);
    hr_session_destroy(session);
    hr_model_close(model);
}

/* ---- Specimens ----------------------------------------------------------------------------- */

/* A file, in a folder of links to its neighbours. An input stands in for its first `head` bytes. */
typedef struct specimen {
    char folder[16], path[NAME_MAX];
    hr_span whole;
    size_t head;
} specimen;

static specimen specimens[64];
static size_t specimen_count;

typedef size_t head_fn(hr_span whole);

static void link_neighbours(const char *path, const char *folder) {
    char name[PATH_MAX];
    snprintf(name, sizeof name, "%.*s/*.*", (int)(strrchr(path, '/') - path), path);
    glob_t found = {0};
    glob(name, 0, NULL, &found);
    for (size_t i = 0; i < found.gl_pathc; i++) {
        snprintf(name, sizeof name, "%s%s", folder, strrchr(found.gl_pathv[i], '/'));
        fuzz_check(!symlink(found.gl_pathv[i], name), name);
    }
    globfree(&found);
}

static void collect(const char *pattern, head_fn *head) {
    glob_t found = {0};
    fuzz_check(!glob(pattern, GLOB_BRACE, NULL, &found), pattern);
    for (size_t i = 0; i < found.gl_pathc && specimen_count < HR_COUNT(specimens); i++) {
        const char *path = found.gl_pathv[i];
        specimen *s = &specimens[specimen_count];
        snprintf(s->folder, sizeof s->folder, "%u", (uint8_t)specimen_count);
        snprintf(s->path, sizeof s->path, "%u%s", (uint8_t)specimen_count, strrchr(path, '/'));
        mkdir(s->folder, 0700);
        link_neighbours(path, s->folder);
        s->whole = fuzz_read(path);
        s->head = head ? HR_MIN(head(s->whole), s->whole.length) : s->whole.length;
        fuzz_seed(specimen_count++, s->whole.bytes, s->head);
    }
    globfree(&found);
}

static const specimen *plant(uint8_t variant, const char *data, size_t size) {
    const specimen *s = &specimens[variant % specimen_count];
    size_t tail = s->whole.length - s->head;
    char *file = memcpy(hr_alloc(size + tail, 1, NULL), data, size);
    memcpy(file + size, s->whole.bytes + s->head, tail);
    fuzz_write(s->path, file, size + tail);
    free(file);
    return s;
}

/* ---- Weights and their descriptions -------------------------------------------------------- */

/* To a little past the last tensor's name. */
static size_t gguf_head(hr_span whole) {
    const char *end = whole.bytes + whole.length, *last = whole.bytes;
    for (const char *at = last; (at = memmem(at, (size_t)(end - at), ".weight", 7)); at++)
        last = at;
    return (size_t)(last - whole.bytes) + 256;
}

static void start_gguf(void) {
    collect(MODELS "{gemma4_moe,granitemoe,llama3,qwen3_5,qwen3_moe,qwen4_exp}/model*.gguf",
            gguf_head);
}

static void run_gguf(uint8_t variant, char *data, size_t size) {
    const specimen *s = plant(variant, data, size);
    try_model(s->path, &small);
    fuzz_write(s->path, s->whole.bytes, s->whole.length);
}

static size_t safetensors_head(hr_span whole) {
    return 8 + hr_load_le((const uint8_t *)whole.bytes, 8);
}

static void start_safetensors(void) {
    collect(MODELS "{granitemoe/hf,llama/hf,mlx_mxfp4/mlx,mlx_qwen3_5/mlx}/*.safetensors",
            safetensors_head);
    collect(MODELS "{qwen4_exp/hf,mlx_mxfp4/mlx}/*.index.json", NULL);
}

static void start_config(void) {
    collect(MODELS "*/{hf,mlx}/config.json", NULL);
}

static void run_folder(uint8_t variant, char *data, size_t size) {
    try_model(plant(variant, data, size)->folder, &small);
}

/* An input that ends like a header gets its own length, or few would get past that. */
static void run_safetensors(uint8_t variant, char *data, size_t size) {
    const specimen *s = &specimens[variant % specimen_count];
    if (s->head < s->whole.length && size > 8 && strchr("} ", data[size - 1]))
        hr_store_le((uint8_t *)data, size - 8, 8);
    run_folder(variant, data, size);
}

static void start_tokenizer(void) {
    collect(MODELS "{gemma4/hf,llama/hf,mlx_granitemoe/mlx,mlx_qwen3_5/mlx}/tokenizer*.json", NULL);
}

static void run_tokenizer(uint8_t variant, char *data, size_t size) {
    hr_error err = {0};
    hr_tokenizer *tokenizer = hr_tokenizer_open(plant(variant, data, size)->folder, &err);
    if (fuzz_outcome(tokenizer, &err)) try_tokenizer(tokenizer);
    hr_tokenizer_close(tokenizer);
}

const fuzz_target fuzz_gguf = {"gguf", start_gguf, run_gguf},
                  fuzz_safetensors = {"safetensors", start_safetensors, run_safetensors},
                  fuzz_config = {"config", start_config, run_folder},
                  fuzz_tokenizer = {"tokenizer", start_tokenizer, run_tokenizer};

/* ---- Files that we make of a model --------------------------------------------------------- */

static hr_model *open_sound(const char *path) {
    hr_error err;
    hr_model *model = hr_model_open(path, &small, &err);
    fuzz_check(model, err.message);
    return model;
}

static size_t pack_head(hr_span whole) {
    return 64 + 32 * hr_load_le((const uint8_t *)whole.bytes + 8, 4);
}

static void start_pack(void) {
    hr_model *model = open_sound(GRANITE);
    hr_error err;
    fuzz_check(hr_model_save_pack(model, "pack", false, &err), err.message);
    hr_model_close(model);
    collect("./pack", pack_head);
}

static void run_pack(uint8_t variant, char *data, size_t size) {
    hr_model_options options = small;
    options.pack = plant(variant, data, size)->path;
    try_model(GRANITE, &options);
}

static void start_profile(void) {
    hr_model *model = open_sound(GRANITE);
    hr_error err;
    fuzz_check(hr_model_save_profile(model, "profile", false, &err), err.message);
    hr_model_close(model);
    collect("./profile", NULL);
}

static void run_profile(uint8_t variant, char *data, size_t size) {
    hr_model_options options = small;
    options.profile = plant(variant, data, size)->path;
    try_model(GRANITE, &options);
}

static const hr_imatrix_shape weights[] = {{"blk.0.attn_q.weight", 1, 8},
                                           {"blk.0.ffn_up_exps.weight", 3, 4}};

static void start_imatrix(void) {
    static const float sums[12] = {1, 2, 3, 4, 5, 6, 7, 8};
    static const uint64_t counts[3] = {4, 2};
    static const hr_imatrix_entry entries[] = {{"blk.0.attn_q.weight", 1, 8, sums, counts},
                                               {"blk.0.ffn_up_exps.weight", 3, 4, sums, counts}};
    hr_imatrix_contents contents = {entries, HR_COUNT(entries), "text", 1, 4};
    for (int legacy = 0; legacy < 2; legacy++) {
        hr_error err;
        hr_output *output = hr_output_create(legacy ? "imatrix-old" : "imatrix", false, &err);
        fuzz_check(output && hr_imatrix_write(&contents, legacy, output, &err) &&
                       hr_output_finish(output, &err),
                   err.message);
        hr_output_close(output);
    }
    collect("./imatrix*", NULL);
}

static void run_imatrix(uint8_t variant, char *data, size_t size) {
    hr_error err = {0};
    hr_imatrix *imatrix = hr_imatrix_open(plant(variant, data, size)->path, &err);
    bool ok = imatrix && hr_imatrix_check(imatrix, weights, HR_COUNT(weights), &err);
    for (size_t i = 0; ok && i < HR_COUNT(weights); i++) {
        float values[12];
        ok = hr_imatrix_read(imatrix, weights[i], values, &err);
        for (size_t j = 0; ok && j < (size_t)weights[i].items * weights[i].cols; j++)
            fuzz_check(values[j] >= 0, "an importance is negative or no number");
    }
    fuzz_outcome(ok, &err);
    hr_imatrix_close(imatrix);
}

static hr_session *sessions[3];

static void start_state(void) {
    static const char *const paths[] = {GRANITE, MODELS "qwen4_exp/model.gguf",
                                        MODELS "gemma4_moe/model.gguf"};
    for (size_t i = 0; i < HR_COUNT(sessions); i++) {
        hr_error err;
        fuzz_check((sessions[i] = hr_session_create(open_sound(paths[i]), &err)) &&
                       hr_session_feed(sessions[i], prompt, HR_COUNT(prompt), &err) &&
                       hr_session_save(sessions[i], "state", &err),
                   err.message);
        collect("./state", NULL);
    }
}

/* Most inputs get a true checksum, so that whatever a state holds must be harmless. */
static void run_state(uint8_t variant, char *data, size_t size) {
    XXH128_hash_t sum;
    if (variant < 128 && size >= sizeof sum) {
        sum = XXH3_128bits(data, size - sizeof sum);
        memcpy(data + size - sizeof sum, &sum, sizeof sum);
    }
    hr_session *session = sessions[variant % HR_COUNT(sessions)];
    hr_error err = {0};
    fuzz_outcome(hr_session_load(session, plant(variant, data, size)->path, &err) &&
                     hr_session_feed(session, prompt, 1, &err),
                 &err);
}

const fuzz_target fuzz_pack = {"pack", start_pack, run_pack},
                  fuzz_profile = {"profile", start_profile, run_profile},
                  fuzz_imatrix = {"imatrix", start_imatrix, run_imatrix},
                  fuzz_state = {"state", start_state, run_state};
