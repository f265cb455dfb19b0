/* Where output bytes come from, and the limits. tests/test_template.py compares with jinja2. */
#include "unit.h"

#include <stdlib.h>

#include "text/jinja/jinja.h"
#include "text/unicode.h"

static bool render(const char *source, hr_rendering *out, hr_error *err) {
    json_t *own = json_pack("{s:s}", "bos_token", "<s>");
    json_t *request = json_pack("{s:s, s:[{s:s}, {s:s}]}", "text", " a,b ", "messages", "role",
                                "user", "role", "root");
    bool ok = hr_jinja_render(hr_span_of(source), own, request, out, err);
    json_decref(own);
    json_decref(request);
    return ok;
}

static void only_the_templates_bytes_are_trusted(void **state) {
    (void)state;
    static const struct {
        const char *source, *output, *trust;
    } cases[] = {
        {"x{{ text }}y", "x a,b y", "T.....T"},
        {"{{ bos_token + text|trim + '\\n' }}", "<s>a,b\n", "TTT...T"},
        {"{{ ('x' ~ text).split(',')|join('-') }}", "x a-b ", "T..T.."},
        {"{{ text|replace(',', '<>') }}", " a<>b ", "..TT.."},
        {"{{ ('x' + text)[::-1] }}", " b,a x", ".....T"},
        {"{{ ('x' + text)|upper }}", "X A,B ", "T....."},
        {"{{ ['x', text]|tojson }}", "[\"x\", \" a,b \"]", "..T..........."},
        {"{{ '<{}>'.format(text) }}", "< a,b >", "T.....T"},
        {"{% macro m(s) %}[{{ s }}]{% endmacro %}{{ m(text)[:3] }}", "[ a", "T.."},
        {"{% for m in messages %}{{ m.role }}{% endfor %}", "userroot", "TTTT...."},
        {"{% for key in messages[0] %}{{ key }}{% endfor %}{{ 12 }}", "role12", "......"},
        /* Two strings grow from one, in place if they can. */
        {"{% set s = 'x' + 'y' %}{% set a = s + 'z' %}{{ s + text[1] }}{{ a }}", "xyaxyz",
         "TT.TTT"},
    };
    for (size_t i = 0; i < HR_COUNT(cases); i++) {
        hr_rendering out;
        hr_error err;
        assert_ok(render(cases[i].source, &out, &err), err);
        assert_string_equal(out.bytes, cases[i].output);
        for (size_t at = 0; at < out.length; at++)
            out.bytes[at] = out.trusted[at] ? 'T' : '.';
        assert_string_equal(out.bytes, cases[i].trust);
        free(out.bytes);
    }
}

static void assert_fails(const char *source, const char *cause) {
    hr_rendering out;
    hr_error err;
    assert_false(render(source, &out, &err));
    assert_int_equal(err.status, HR_ERROR_TEMPLATE);
    if (!strstr(err.message, cause)) fail_msg("\"%s\" lacks \"%s\"", err.message, cause);
}

static void runaway_templates_are_stopped(void **state) {
    (void)state;
    assert_fails("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "deeper than");
    assert_fails("{% set s = 'x' * 1000000 %}{% for a in range(99999) %}"
                 "{% for b in range(99999) %}{% set n = s == s %}{% endfor %}{% endfor %}",
                 "too many steps");
    assert_fails("{% set n = namespace(s='x') %}{% for i in range(99) %}"
                 "{% set n.s = n.s + n.s %}{% endfor %}",
                 "too much memory");
    assert_fails("{% set n = namespace(l=[]) %}{% for i in range(9999) %}"
                 "{% set n.l = [n.l] %}{% endfor %}{{ n.l }}",
                 "deeper than");
    assert_fails("{{ '' * 999999999999 }}", "too many steps");
    assert_fails("{{ range(100001) }}", "more than 100000");
    assert_fails("{{ 9223372036854775807 + 1 }}", "overflows");
}

static void deep_source_is_refused(void **state) {
    (void)state;
    static const struct {
        const char *head, *repeated, *tail;
    } cases[] = {
        {"{{ ", "(", " }}"},    {"{{ ", "-", " }}"},
        {"{{ ", "not ", " }}"}, {"{{ 1", "+1", " }}"},
        {"{{ 1", "|d", " }}"},  {"{% for ", "(", " %}"},
        {"", "{% if 1 %}", ""}, {"{{ ", "1 if 1 else ", " }}"},
    };
    enum { TIMES = 20000, LONGEST = 16 };
    char *source = malloc((size_t)TIMES * LONGEST);
    for (size_t i = 0; i < HR_COUNT(cases); i++) {
        char *end = stpcpy(source, cases[i].head);
        for (int n = 0; n < TIMES; n++)
            end = stpcpy(end, cases[i].repeated);
        stpcpy(end, cases[i].tail);
        assert_fails(source, "deeper than");
    }
    free(source);
}

/* Copying at each step would need gigabytes, so the memory limit proves this linear. */
static void growing_a_value_in_a_loop_is_linear(void **state) {
    (void)state;
    hr_rendering out;
    hr_error err;
    assert_ok(render("{% set n = namespace(s='', l=[]) %}{% for i in range(50000) %}"
                     "{% set n.s = n.s + text + '.' %}{% set n.l = n.l + [i] %}{% endfor %}"
                     "{{ n.s|length }} {{ n.l|length }}",
                     &out, &err),
              err);
    assert_string_equal(out.bytes, "300000 50000");
    free(out.bytes);
}

static void damaged_templates_render_or_fail_cleanly(void **state) {
    (void)state;
    static const char sound[] =
        "{# c #}{% macro m(a, b=2.5) -%} {{ a|tojson(indent=1) ~ b }}{% endmacro %}\n"
        "{% for k, v in {'x': [1, (2,)], 'y': '\\u00e9'}|dictsort if v %}{{ m(v)[1:-1:2] }}"
        "{% if loop.last and k not in text %}{% break %}{% endif %}{% endfor %}"
        "{% set s %}{{ messages|map(attribute='role')|select('ne', 1)|join(3 // 2) }}{% endset %}"
        "{{ s.split('r', 1)[0].strip() if s is string else -1 }}";
    uint64_t seed = 1;
    size_t rendered = 0;
    for (int round = 0; round < 5000; round++) {
        char source[sizeof sound];
        memcpy(source, sound, sizeof sound);
        size_t length = 1 + random_bits(&seed) % 4, span = sizeof sound - length;
        char *to = source + random_bits(&seed) % span;
        memcpy(to, sound + random_bits(&seed) % span, length);
        if (round % 8 == 0) *to = '\0';
        hr_rendering out;
        hr_error err;
        if (render(source, &out, &err)) {
            assert_true(hr_utf8_check((hr_span){out.bytes, out.length}, NULL));
            rendered++;
        } else {
            assert_int_equal(err.status, HR_ERROR_TEMPLATE);
        }
        free(out.bytes);
    }
    assert_in_range(rendered, 100, 4900);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(only_the_templates_bytes_are_trusted),
        cmocka_unit_test(runaway_templates_are_stopped),
        cmocka_unit_test(deep_source_is_refused),
        cmocka_unit_test(growing_a_value_in_a_loop_is_linear),
        cmocka_unit_test(damaged_templates_render_or_fail_cleanly),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
