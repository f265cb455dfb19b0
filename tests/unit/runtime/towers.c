/* Towers against transformers, and pictures and sound in sessions: however they are fed, kept or
 * resumed, the logits have the same bits, and nothing is encoded twice. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "backend/cpu/kernels.h"
#include "runtime/session.h"
#include "unit.h"

#define TOWERS FIXTURES "/towers/"

enum { VOCABULARY = 277, IMAGE = 272, AUDIO = 275, MOST_TOKENS = 1024, ITEMS = 2 };

static void *read_file(const char *path, size_t *size) {
    static uint8_t bytes[1 << 16];
    FILE *file = fopen(path, "rb");
    assert_non_null(file);
    *size = fread(bytes, 1, sizeof bytes, file);
    fclose(file);
    return bytes;
}

static hr_model *open_model(const char *path, hr_model_options options) {
    options.size = sizeof options;
    options.context = MOST_TOKENS;
    options.threads = HR_MAX(options.threads, 1);
    hr_error err;
    hr_model *model = hr_model_open(path, &options, &err);
    assert_ok(model && hr_model_load(model, &err), err);
    if (!model) abort();
    return model;
}

static hr_media *open_item(const hr_model *model, const char *path, uint32_t tokens) {
    size_t size;
    const void *bytes = read_file(path, &size);
    hr_error err;
    hr_media_options options = {sizeof options, path, .image_tokens = tokens};
    hr_media *media = hr_media_create(&model->media, bytes, size, &options, &err);
    assert_ok(media, err);
    return media;
}

static uint64_t encoded(const hr_model *model) {
    hr_stats stats = HR_INIT(hr_stats);
    hr_model_get_stats(model, &stats);
    return stats.media_encoded;
}

/* ---- A tower's own output ------------------------------------------------------------------- */

static void check_output(const char *path, const char *isa, const char *item, const char *expected,
                         double tolerance) {
    hr_model *model = open_model(path, (hr_model_options){.isa = isa});
    hr_media *media = open_item(model, item, 0);
    hr_error err;
    const hr_encoded *got = hr_towers_encode(model, media, 0, &err);
    assert_ok(got, err);
    size_t size;
    const float *want = read_file(expected, &size), *x = (const float *)got->rows.address;
    assert_int_equal(size, sizeof(float) * got->rows.rows * got->rows.width);
    double error = 0, total = 0;
    for (size_t i = 0; i < size / sizeof(float); i++) {
        error += pow(x[i] - want[i], 2);
        total += pow(want[i], 2);
    }
    if (!(sqrt(error / total) < tolerance))
        fail_msg("%s on %s is off by %g", path, isa, sqrt(error / total));
    hr_towers_release(model);
    hr_media_close(media);
    hr_model_close(model);
}

static void outputs_match_transformers(void **state) {
    (void)state;
    const char *const small[] = {TOWERS "small/hf", TOWERS "small/model.gguf"};
    const char *const routed[] = {TOWERS "routed/hf", TOWERS "routed/model.gguf"};
    for (size_t i = 0; i < 2; i++) {
        check_output(small[i], "auto", TOWERS "wide.png", TOWERS "small/picture.f32", 1e-5);
        check_output(routed[i], "auto", TOWERS "wide.png", TOWERS "routed/picture.f32", 1e-5);
    }
    for (size_t i = 0; hr_isa_name(i); i++)
        check_output(small[i % 2], hr_isa_name(i), TOWERS "clip.wav", TOWERS "small/clip.f32",
                     1e-5);
}

/* ---- Prompts ------------------------------------------------------------------------------- */

typedef struct scene {
    hr_model *model;
    hr_media *items[ITEMS];
    hr_prompt prompt;
    float want[VOCABULARY]; /* after the prompt, when it is fed at one go */
} scene;

static hr_session *new_session(const scene *s) {
    hr_error err;
    hr_session *session = hr_session_create(s->model, &err);
    assert_ok(session && hr_session_attach(session, s->items, ITEMS, &err), err);
    return session;
}

/* Text, a picture that crosses a page's edge, text, a clip or another picture, and a question. */
static void write_prompt(scene *s, uint64_t question) {
    enum { FIRST = 220, SECOND = 230, LENGTH = 260 };
    hr_token text[LENGTH];
    for (uint64_t i = 0, seed = 1; i < LENGTH; i++)
        text[i] = (hr_token)(random_bits(i > SECOND ? &question : &seed) % 9);
    text[FIRST] = IMAGE;
    text[SECOND] = s->items[1]->kind == HR_MEDIA_IMAGE ? IMAGE : AUDIO;
    hr_free((void *)s->prompt.tokens);
    s->prompt = (hr_prompt){sizeof s->prompt, text, LENGTH, FIRST, .stable_end = LENGTH - 1};
    hr_error err;
    assert_ok(hr_prompt_place_media(s->model, &s->prompt, s->items, ITEMS, &err), err);
    assert_int_equal(s->prompt.count, LENGTH + s->items[0]->tokens + s->items[1]->tokens + ITEMS);
    assert_int_equal(s->prompt.system_end, FIRST);
    assert_int_equal(s->prompt.stable_end, s->prompt.count - 1);
}

static void feed(hr_session *session, const scene *s, size_t end) {
    size_t at = hr_session_length(session);
    hr_error err;
    assert_ok(hr_session_feed(session, s->prompt.tokens + at, end - at, &err), err);
}

static void find_logits(scene *s) {
    hr_session *session = new_session(s);
    feed(session, s, s->prompt.count);
    memcpy(s->want, hr_session_logits(session), sizeof s->want);
    hr_session_destroy(session);
}

static scene open_scene(void **state, hr_model_options options) {
    scene s = {.model = open_model(*state, options)};
    s.items[0] = open_item(s.model, TOWERS "wide.png", 70);
    s.items[1] =
        open_item(s.model, s.model->media.mel_bins ? TOWERS "clip.wav" : TOWERS "tall.png", 70);
    write_prompt(&s, 1);
    return s;
}

static void close_scene(scene *s) {
    for (size_t i = 0; i < ITEMS; i++)
        hr_media_close(s->items[i]);
    hr_free((void *)s->prompt.tokens);
    hr_model_close(s->model);
}

static void finish(hr_session *session, const scene *s) {
    feed(session, s, s->prompt.count);
    assert_memory_equal(hr_session_logits(session), s->want, sizeof s->want);
}

static void any_pieces_give_the_same_bits(void **state) {
    scene whole = open_scene(state, (hr_model_options){0});
    scene s = open_scene(state, (hr_model_options){.batch = 23, .threads = 3, .sessions = 2});
    find_logits(&whole);
    memcpy(s.want, whole.want, sizeof s.want);
    hr_session *pair[] = {new_session(&s), new_session(&s)};
    hr_error err;
    for (uint64_t seed = 1; hr_session_length(pair[1]) + 40 < s.prompt.count;) {
        const hr_token *pieces[2];
        size_t counts[2];
        for (size_t i = 0; i < 2; i++) {
            size_t at = hr_session_length(pair[i]);
            pieces[i] = s.prompt.tokens + at;
            size_t wanted = random_bits(&seed) % 40;
            counts[i] = HR_MIN(wanted, s.prompt.count - 1 - at);
        }
        assert_ok(hr_session_encode_media(pair[0], pieces[0], counts[0], &err), err);
        assert_ok(hr_sessions_feed(pair, pieces, counts, 2, &err), err);
    }
    for (size_t i = 0; i < 2; i++) {
        finish(pair[i], &s);
        hr_session_rewind(pair[i], i ? 250 : s.prompt.count - 45); /* into each item */
        finish(pair[i], &s);
        hr_session_destroy(pair[i]);
    }
    assert_int_equal(encoded(s.model), ITEMS);
    close_scene(&whole);
    close_scene(&s);
}

static size_t ask(hr_prefix_cache *cache, scene *s, hr_session *session) {
    hr_error err;
    assert_ok(hr_prefix_cache_resume(cache, session, &s->prompt, &err), err);
    for (size_t count; (count = hr_prefix_cache_next(cache, session, &s->prompt));)
        feed(session, s, hr_session_length(session) + count);
    assert_memory_equal(hr_session_logits(session), s->want, sizeof s->want);
    assert_ok(hr_prefix_cache_remember(cache, session, &err), err);
    hr_session_destroy(session);
    return s->prompt.count - s->prompt.cached;
}

static void a_second_question_reads_no_media(void **state) {
    scene s = open_scene(state, (hr_model_options){0});
    hr_error err;
    hr_prefix_cache *cache = hr_prefix_cache_create(s.model, NULL, &err);
    find_logits(&s);
    assert_int_equal(ask(cache, &s, new_session(&s)), s.prompt.count);
    write_prompt(&s, 2);
    find_logits(&s);
    assert_in_range(ask(cache, &s, hr_session_create(s.model, &err)), 1, 30); /* without items */
    assert_int_equal(encoded(s.model), ITEMS);

    hr_media_close(s.items[0]);
    s.items[0] = open_item(s.model, TOWERS "wide.png", 140);
    write_prompt(&s, 2);
    find_logits(&s);
    assert_true(ask(cache, &s, new_session(&s)) > s.items[0]->tokens + s.items[1]->tokens);
    assert_int_equal(encoded(s.model), ITEMS + 1);
    hr_prefix_cache_destroy(cache);
    close_scene(&s);
}

static void a_saved_session_needs_no_items(void **state) {
    scene s = open_scene(state, (hr_model_options){0});
    find_logits(&s);
    char folder[] = "/tmp/headrace-towers-XXXXXX", path[64];
    snprintf(path, sizeof path, "%s/state", mkdtemp(folder));
    hr_error err;
    hr_session *first = new_session(&s), *second = hr_session_create(s.model, &err);
    feed(first, &s, s.prompt.count - 5);
    assert_ok(hr_session_save(first, path, &err) && hr_session_load(second, path, &err), err);
    finish(second, &s);

    hr_session_rewind(second, 0);
    assert_false(hr_session_feed(second, s.prompt.tokens, s.prompt.count, &err));
    assert_non_null(strstr(err.message, "at position 221, belongs to no picture or clip"));
    assert_int_equal(hr_session_length(second), 0);
    hr_session_destroy(first);
    hr_session_destroy(second);
    unlink(path);
    rmdir(folder);
    close_scene(&s);
}

static bool pick_marker(void *user, const float *logits, hr_token *token) {
    (void)user;
    (void)logits;
    *token = IMAGE - 1;
    return true;
}

/* The text repeats what stood in front of the picture, so lookup would guess its soft tokens. */
static void no_soft_token_is_drafted(void **state) {
    scene s = open_scene(state, (hr_model_options){.draft = "lookup"});
    hr_session *session = new_session(&s);
    feed(session, &s, s.prompt.count);
    hr_error err;
    hr_step step = {sizeof step, session, s.prompt.tokens + 219, 1, .pick = pick_marker};
    assert_ok(hr_session_feed(session, s.prompt.tokens + 210, 9, &err), err);
    assert_ok(hr_sessions_step(&step, 1, &err), err);
    assert_int_equal(s.model->drafting.drafted, 1);
    assert_int_equal(s.model->drafting.accepted, 1);
    hr_session_destroy(session);
    close_scene(&s);
}

static bool cancel_tower(void *user, hr_stage stage, uint64_t done, uint64_t total) {
    (void)total;
    return !(*(bool *)user && stage == HR_STAGE_TOWER && done == 2);
}

/* Whatever a tower held is given up once another loan wants the whole pool. */
static void all_is_given_back(void **state) {
    bool cancels = true;
    scene s =
        open_scene(state, (hr_model_options){.progress = cancel_tower, .progress_user = &cancels});
    hr_store *store = &s.model->store;
    hr_session *session = new_session(&s);
    hr_error err;
    assert_false(hr_session_feed(session, s.prompt.tokens, s.prompt.count, &err));
    assert_int_equal(err.status, HR_ERROR_CANCELLED);
    cancels = false;
    find_logits(&s);
    finish(session, &s);
    hr_session_destroy(session);
    hr_workspace_trim(s.model, 0);
    assert_true(store->lent > 0);
    assert_null(hr_store_borrow(store, store->pool + 1, &err));
    assert_int_equal(store->lent, 0);
    close_scene(&s);
}

static void a_two_way_picture_has_no_logits_half_way(void **state) {
    scene s = open_scene(state, (hr_model_options){0});
    hr_session *session = new_session(&s);
    feed(session, &s, 100);
    feed(session, &s, 250);
    assert_null(hr_session_logits(session));
    hr_error err;
    hr_step step = {sizeof step, session, s.prompt.tokens + 250, 1, .pick = pick_marker};
    assert_false(hr_sessions_step(&step, 1, &err));
    assert_non_null(strstr(err.message, "reads a picture as a whole"));
    hr_session_destroy(session);
    close_scene(&s);
}

static void placeholders_must_suit_the_items(void **state) {
    scene s = open_scene(state, (hr_model_options){0});
    hr_error err;
    hr_prompt prompt = {sizeof prompt, (hr_token[]){IMAGE, AUDIO, IMAGE}, .count = 3};
    assert_null(hr_prompt_place_media(s.model, &prompt, s.items, ITEMS, &err));
    assert_non_null(strstr(err.message, "2 placeholders for pictures"));
    hr_model *deaf = open_model(TOWERS "routed/hf", (hr_model_options){0});
    assert_null(hr_prompt_place_media(deaf, &prompt, &s.items[1], 1, &err));
    assert_non_null(strstr(err.message, "cannot take sound"));
    assert_null(hr_prompt_place_media(deaf, &prompt, s.items, 1, &err));
    assert_non_null(strstr(err.message, "opened for another model"));
    hr_model_close(deaf);
    close_scene(&s);
}

#define ON(test, model)                                                                            \
    { #test " " model, test, NULL, NULL, TOWERS model }

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(outputs_match_transformers),
        ON(any_pieces_give_the_same_bits, "small/hf"),
        ON(any_pieces_give_the_same_bits, "routed/model.gguf"),
        ON(any_pieces_give_the_same_bits, "odd/mlx"),
        ON(a_second_question_reads_no_media, "small/model.gguf"),
        ON(a_second_question_reads_no_media, "routed/hf"),
        ON(a_saved_session_needs_no_items, "routed/hf"),
        ON(no_soft_token_is_drafted, "small/hf"),
        ON(all_is_given_back, "small/hf"),
        ON(a_two_way_picture_has_no_logits_half_way, "routed/hf"),
        ON(placeholders_must_suit_the_items, "small/hf"),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
