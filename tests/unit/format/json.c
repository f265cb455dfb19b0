/* JSON and text files as Python and editors save them. */
#include "models.h"

static json_t *load(const char *folder, const char *text, size_t length, hr_error *err) {
    write_file(folder, "file.json", text, length);
    hr_source *source = hr_source_open_metadata(folder, err);
    assert_ok(source, *err);
    json_t *json;
    bool ok = hr_source_json(source, "file.json", &json, err);
    assert_int_equal(ok, json != NULL);
    hr_source_close(source);
    return json;
}

static void check_reads_as(const char *folder, const char *text, const char *expected) {
    hr_error err;
    json_t *json = load(folder, text, strlen(text), &err);
    assert_ok(json, err);
    char *found = json_dumps(json, JSON_COMPACT | JSON_SORT_KEYS | JSON_REAL_PRECISION(6));
    assert_string_equal(found, expected);
    free(found);
    json_decref(json);
}

static void python_json_loads(void **state) {
    check_reads_as(*state, "\xef\xbb\xbf{\r\n\t\"a\" : 1,\r\n\"a\": 2}\r\n", "{\"a\":2}");
    check_reads_as(*state, "[NaN,Infinity, -Infinity, \"a \\\" NaN\"]",
                   "[\"NaN\",\"Infinity\",\"-Infinity\",\"a \\\" NaN\"]");
    check_reads_as(*state, "[1000000000000000019884624838656, 9223372036854775807, -1]",
                   "[1e30,9223372036854775807,-1]");
    check_reads_as(*state,
                   "[{\"\\u0000\" :\"\\u0000\", \"\\\\u0000\":1, \"x\\u0000\":{\"\\u0000\":2}}]",
                   "[{\"\\u0000\":\"\\u0000\",\"\\\\u0000\":1,\"x\\u0000\":{\"\\u0000\":2}}]");
}

static void check_refused(const char *folder, const char *text, size_t length, const char *cause) {
    hr_error err;
    assert_null(load(folder, text, length, &err));
    if (!strstr(err.message, cause) || !strstr(err.message, "file.json"))
        fail_msg("%s", err.message);
}

static void bad_json_names_its_cause(void **state) {
    check_refused(*state, "{\n\"a\": NaN,\n}", 13, "line 3");
    check_refused(*state, "[\"a\\", 4, "line 1");
    check_refused(*state, "[1]\0[2]", 7, "line 1");
    check_refused(*state, "\xff\xfe{\0}\0", 6, "UTF-16");
    check_refused(*state, "{\0}\0", 4, "UTF-16");

    size_t length = 5 * HR_MIB;
    char *deep = memset(malloc(length), '[', length);
    check_refused(*state, deep, 100000, "depth");
    check_refused(*state, deep, length, "more than");
    free(deep);
}

static void an_absent_file_is_no_error(void **state) {
    hr_source *source = hr_source_open_metadata(*state, NULL);
    json_t *json = json_true();
    assert_true(source && hr_source_json(source, "file.json", &json, NULL));
    assert_null(json);
    hr_source_close(source);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(python_json_loads),
        scratch_test(bad_json_names_its_cause),
        scratch_test(an_absent_file_is_no_error),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
