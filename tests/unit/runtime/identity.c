/* Copies of a model share an identity, no other model has it, and it is computed once. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "runtime/model.h"
#include "unit.h"

#define MODEL FIXTURES "/models/q4_k_m/model.gguf"
#define FOLDER "identity-test"
#define COPY FOLDER "/copy.gguf"
#define NOTES FOLDER "/.hrmodels"

static uint64_t hashed;

static bool count_bytes(void *user, hr_stage stage, uint64_t done, uint64_t total) {
    (void)user, (void)stage, (void)total;
    hashed = done;
    return true;
}

static hr_model *open_model(const char *path, const char *kv) {
    hr_model_options options = {.size = sizeof options, .kv = kv, .progress = count_bytes};
    hr_error err;
    hr_model *model = hr_model_open(path, &options, &err);
    assert_ok(model, err);
    return model;
}

static hr_key identify(const char *path, const char *kv) {
    hr_model *model = open_model(path, kv);
    hr_error err;
    hr_key key;
    hashed = 0;
    assert_ok(hr_model_identify_content(model, FOLDER, &key, &err), err);
    hr_model_close(model);
    return key;
}

/* Leaves the size and the mtime as they were. */
static void flip_bit(const char *path, off_t at) {
    int fd = open(path, O_RDWR);
    struct stat before;
    uint8_t byte = 0;
    assert_false(fstat(fd, &before) || pread(fd, &byte, 1, at) != 1);
    byte ^= 1;
    assert_int_equal(pwrite(fd, &byte, 1, at), 1);
    futimens(fd, (struct timespec[]){before.st_atim, before.st_mtim});
    close(fd);
}

static off_t copy_model(void) {
    static char bytes[2 << 20];
    FILE *from = fopen(MODEL, "rb"), *to = fopen(COPY, "wb");
    assert_true(from && to);
    size_t size = fwrite(bytes, 1, fread(bytes, 1, sizeof bytes, from), to);
    fclose(from);
    fclose(to);
    return (off_t)size;
}

static void a_copy_is_the_same_model_until_any_bit_changes(void **state) {
    (void)state;
    hr_key original = identify(MODEL, NULL);
    off_t size = copy_model();
    for (off_t at = size - 1; at > size / 8; at -= size / 7) {
        assert_true(hr_key_equal(identify(COPY, NULL), original));
        flip_bit(COPY, at);
        assert_false(hr_key_equal(identify(COPY, NULL), original));
        flip_bit(COPY, at);
    }
    assert_false(hr_key_equal(identify(MODEL, "f32"), original));
}

static void the_weights_are_read_once(void **state) {
    (void)state;
    hr_key first = identify(MODEL, NULL);
    assert_int_equal(hashed, copy_model());
    assert_true(hr_key_equal(identify(MODEL, NULL), first));
    assert_int_equal(hashed, 0);
    flip_bit(NOTES, 50); /* in the hash of the content */
    assert_true(hr_key_equal(identify(MODEL, NULL), first));
    assert_int_not_equal(hashed, 0);
}

static void a_file_that_was_replaced_since_opening_is_refused(void **state) {
    (void)state;
    copy_model();
    hr_model *model = open_model(COPY, NULL);
    assert_false(utimensat(AT_FDCWD, COPY, (struct timespec[2]){0}, 0));
    hr_error err;
    assert_false(hr_model_identify_content(model, FOLDER, &(hr_key){0}, &err));
    assert_int_equal(err.status, HR_ERROR_IO);
    hr_model_close(model);
}

static int clear(void **state) {
    (void)state;
    unlink(COPY);
    unlink(NOTES);
    return 0;
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(a_copy_is_the_same_model_until_any_bit_changes, clear),
        cmocka_unit_test_setup(the_weights_are_read_once, clear),
        cmocka_unit_test_setup(a_file_that_was_replaced_since_opening_is_refused, clear),
    };
    mkdir(FOLDER, 0700);
    return cmocka_run_group_tests(tests, NULL, clear) || rmdir(FOLDER);
}
