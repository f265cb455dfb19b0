/* The row cache gives the table's rows whatever evicts what, and whichever read fails. */
#include <stdlib.h>
#include <string.h>

#include "faulty_pread.h"
#include "format/contents.h"
#include "store/rows.h"
#include "unit.h"

enum { COLS = HR_MAX_NGRAM_ROW, ROWS = 1500, START = 100, BATCH = 300 }; /* more than it holds */

typedef struct rig {
    char path[32];
    hr_weight_file file;
    hr_source source;
    hr_shard shards[3];
    hr_sharded_table table;
    float out[BATCH][COLS];
} rig;

/* Each value is its own number. The shards lie in the file in reverse. */
static int write_table(void **state) {
    rig *r = *state = calloc(1, sizeof *r);
    int fd = mkstemp(strcpy(r->path, "rows.XXXXXX"));
    uint32_t rows = ROWS / HR_COUNT(r->shards);
    for (uint32_t id = 0; id < ROWS; id++) {
        uint64_t offset = START + sizeof *r->out * (ROWS - rows - id / rows * rows);
        r->shards[id / rows] = (hr_shard){
            {{HR_F32, HR_F32, rows, COLS}, {{0, offset}}, HR_FIX_NONE}, id / rows * rows};
        for (uint32_t i = 0; i < COLS; i++)
            r->out[0][i] = (float)(id * COLS + i);
        off_t at = (off_t)(offset + id % rows * sizeof *r->out);
        assert_int_equal(pwrite(fd, r->out, sizeof *r->out, at), sizeof *r->out);
    }
    r->file.path = r->path;
    r->source = (hr_source){.files = &r->file, .file_count = 1};
    r->table = (hr_sharded_table){.shards = r->shards, .count = HR_COUNT(r->shards), .rows = ROWS};
    return close(fd);
}

static int remove_table(void **state) {
    int status = unlink(((rig *)*state)->path);
    free(*state);
    return status;
}

static void assert_rows(rig *r, hr_row_cache *cache, const uint32_t *ids, size_t count) {
    hr_error err;
    assert_ok(hr_row_cache_read(cache, ids, count, r->out[0], &err), err);
    for (size_t i = 0; i < count; i++)
        assert_true(r->out[i][0] == (float)(ids[i] * COLS) &&
                    r->out[i][COLS - 1] == (float)(ids[i] * COLS + COLS - 1));
}

static void any_rows_come_out(void **state) {
    rig *r = *state;
    hr_row_cache *cache = hr_row_cache_create(&r->source, &r->table, HR_READER_AUTO, false, NULL);
    uint64_t seed = 1;
    uint32_t ids[BATCH];
    for (size_t round = 0; round < 12; round++) {
        for (size_t i = 0; i < BATCH; i++)
            ids[i] = random_bits(&seed) % ROWS;
        hr_row_cache_request(cache, ids, BATCH);
        if (round % 3 != 2) assert_rows(r, cache, ids, 1 + random_bits(&seed) % BATCH);
    }
    hr_row_cache_destroy(cache); /* with reads on their way */
}

static void a_row_is_read_once_and_a_failure_passes(void **state) {
    static const uint32_t ids[] = {7, 900, 7, 1499};
    rig *r = *state;
    hr_row_cache *cache = hr_row_cache_create(&r->source, &r->table, HR_READER_PREAD, true, NULL);
    hr_error err;
    faults.calls = 0;
    faults.fail_call = 1;
    assert_false(hr_row_cache_read(cache, ids, 1, r->out[0], &err));
    assert_non_null(strstr(err.message, r->path));
    hr_row_cache_request(cache, ids, HR_COUNT(ids));
    assert_rows(r, cache, ids, HR_COUNT(ids));
    assert_rows(r, cache, ids, HR_COUNT(ids));
    assert_int_equal(faults.calls, 1 + 3);
    hr_row_cache_destroy(cache);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(any_rows_come_out),
                                       cmocka_unit_test(a_row_is_read_once_and_a_failure_passes)};
    return cmocka_run_group_tests(tests, write_table, remove_table);
}
