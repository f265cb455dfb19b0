#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/pages.h"
#include "faulty_pread.h"
#include "io/reader.h"
#include "unit.h"

enum { FILE_BYTES = 300001, READS = 600, MOST_BYTES = 20000, SPAN = 7 * HR_SECTOR };

static char path[] = "reader-XXXXXX"; /* in the build folder: /tmp may refuse direct I/O */
static uint8_t contents[FILE_BYTES];

static int write_file(void **state) {
    uint64_t seed = 1;
    for (size_t i = 0; i < FILE_BYTES; i++)
        contents[i] = (uint8_t)random_bits(&seed);
    *state = hr_pages_map((size_t)READS * SPAN, NULL);
    int fd = mkstemp(path);
    return write(fd, contents, FILE_BYTES) != FILE_BYTES || close(fd);
}

static int remove_file(void **state) {
    hr_pages_unmap(*state, (size_t)READS * SPAN);
    return unlink(path);
}

static hr_reader *open_reader(hr_reader_kind kind, bool buffered) {
    hr_error err;
    hr_reader *reader = hr_reader_create(kind, buffered, &err);
    if (!reader && err.status == HR_ERROR_UNSUPPORTED) skip();
    assert_ok(reader && hr_reader_add_file(reader, path, &err), err);
    return reader;
}

/* More reads than the reader holds at once, the first of which ends with the file. */
static bool read_ranges(hr_reader *reader, uint8_t *memory, hr_error *err) {
    static hr_read reads[READS];
    uint64_t seed = 2;
    memset(memory, 0, (size_t)READS * SPAN);
    for (size_t i = 0; i < READS; i++) {
        size_t bytes = 1 + random_bits(&seed) % MOST_BYTES, last = FILE_BYTES - bytes;
        reads[i] = (hr_read){.offset = i ? random_bits(&seed) % last : last,
                             .bytes = bytes,
                             .buffer = memory + i * SPAN};
    }
    if (!hr_reader_read_all(reader, reads, READS, err)) return false;
    for (size_t i = 0; i < READS; i++)
        assert_memory_equal(hr_read_data(&reads[i]), contents + reads[i].offset, reads[i].bytes);
    return true;
}

static void check_kind(hr_reader_kind kind, uint8_t *memory) {
    for (int buffered = 0; buffered < 2; buffered++) {
        hr_error err;
        hr_reader *reader = open_reader(kind, buffered);
        assert_ok(read_ranges(reader, memory, &err), err);
        hr_read past_the_end = {.offset = FILE_BYTES - 5, .bytes = 6, .buffer = memory};
        assert_false(hr_reader_read_all(reader, &past_the_end, 1, &err));
        assert_non_null(strstr(err.message, "cut"));
        hr_reader_destroy(reader);
    }
}

static void uring_reads(void **state) {
    check_kind(HR_READER_URING, *state);
}

static void pread_reads(void **state) {
    check_kind(HR_READER_PREAD, *state);
}

/* As when a sandbox is tightened on a running process. */
static void a_ring_that_stops_working_is_done_without(void **state) {
    hr_error err;
    int ring = dup(STDERR_FILENO); /* the number that the ring will get */
    close(ring);
    hr_reader *reader = open_reader(HR_READER_URING, false);
    hr_read early = {.bytes = 1, .buffer = *state};
    hr_reader_submit(reader, &early);
    bool collected = hr_reader_collect(reader, false);
    int kept_open = dup(ring);
    assert_int_equal(dup2(STDERR_FILENO, ring), ring);
    assert_true(collected || hr_reader_collect(reader, true) == &early);
    assert_ok(read_ranges(reader, *state, &err), err);
    assert_non_null(strstr(hr_reader_name(reader), "io_uring failed"));
    hr_reader_destroy(reader);
    close(kept_open);
}

static void read_all_leaves_other_reads_to_their_owner(void **state) {
    hr_error err;
    hr_reader *reader = open_reader(HR_READER_AUTO, false);
    static _Alignas(HR_SECTOR) uint8_t sector[HR_SECTOR];
    hr_read other = {.offset = FILE_BYTES, .bytes = 1, .buffer = sector};
    hr_reader_submit(reader, &other);
    assert_ok(read_ranges(reader, *state, &err), err);
    assert_ptr_equal(hr_reader_collect(reader, true), &other);
    assert_false(hr_reader_check(reader, &other, NULL));
    assert_null(hr_reader_collect(reader, true));
    hr_reader_destroy(reader);
}

static void short_and_interrupted_reads_are_retried(void **state) {
    hr_error err;
    hr_reader *reader = open_reader(HR_READER_PREAD, false);
    faults.calls = 0;
    faults.stumble = true;
    assert_ok(read_ranges(reader, *state, &err), err);
    faults.stumble = false;
    assert_true(faults.calls > 2 * READS);
    hr_reader_destroy(reader);
}

static void refused_direct_reads_fall_back(void **state) {
    hr_error err;
    hr_reader *reader = open_reader(HR_READER_PREAD, false);
    faults.refuse_direct = true;
    assert_ok(read_ranges(reader, *state, &err), err);
    faults.refuse_direct = false;
    assert_string_equal(hr_reader_name(reader), "pread, buffered");
    hr_reader_destroy(reader);
}

static void an_error_names_the_file_and_passes(void **state) {
    hr_error err;
    hr_reader *reader = open_reader(HR_READER_PREAD, false);
    faults.fail_call = faults.calls + 40;
    assert_false(read_ranges(reader, *state, &err));
    assert_int_equal(err.status, HR_ERROR_IO);
    assert_non_null(strstr(err.message, path));
    assert_non_null(strstr(err.message, strerror(EIO)));
    assert_ok(read_ranges(reader, *state, &err), err);
    hr_reader_destroy(reader);
}

static void a_rewritten_file_is_noticed(void **state) {
    (void)state;
    hr_reader *reader = open_reader(HR_READER_AUTO, false);
    assert_true(hr_reader_unchanged(reader, NULL));
    assert_int_equal(utimensat(AT_FDCWD, path, (struct timespec[]){{1, 0}, {1, 0}}, 0), 0);
    assert_false(hr_reader_unchanged(reader, NULL));
    hr_reader_destroy(reader);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(uring_reads),
        cmocka_unit_test(pread_reads),
        cmocka_unit_test(a_ring_that_stops_working_is_done_without),
        cmocka_unit_test(read_all_leaves_other_reads_to_their_owner),
        cmocka_unit_test(a_rewritten_file_is_noticed),
        cmocka_unit_test(short_and_interrupted_reads_are_retried),
        cmocka_unit_test(refused_direct_reads_fall_back),
        cmocka_unit_test(an_error_names_the_file_and_passes),
    };
    return cmocka_run_group_tests(tests, write_file, remove_file);
}
