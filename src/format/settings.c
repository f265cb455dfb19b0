#include "format/settings.h"

#include <float.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "format/gguf.h"

enum { MAX_KEY = 96, MAX_DETAIL = 200 };

bool hr_span_is(hr_span span, const char *text) {
    return span.length == strlen(text) && strncasecmp(span.bytes, text, span.length) == 0;
}

hr_span hr_json_span(const json_t *string) {
    return (hr_span){json_is_string(string) ? json_string_value(string) : "",
                     json_string_length(string)};
}

/* ---- Faults -------------------------------------------------------------------------------- */

static void report(hr_settings *settings, hr_status status, const char *format, va_list args) {
    if (settings->failed) return;
    settings->failed = true;
    char detail[MAX_DETAIL];
    vsnprintf(detail, sizeof detail, format, args);
    const char *path = settings->source->path;
    if (status == HR_ERROR_UNSUPPORTED)
        hr_set_error(settings->err, status, "%s uses %s, which is not supported; use another model",
                     path, detail);
    else if (settings->config)
        hr_set_error(settings->err, status, "%s: in config.json, %s; mend it or download it again",
                     path, detail);
    else
        hr_set_error(settings->err, status, "%s is corrupt: %s" HR_FETCH_AGAIN, path, detail);
}

void hr_settings_unsound(hr_settings *settings, const char *format, ...) {
    va_list args;
    va_start(args, format);
    report(settings, HR_ERROR_FORMAT, format, args);
    va_end(args);
}

void hr_settings_refuse(hr_settings *settings, const char *format, ...) {
    va_list args;
    va_start(args, format);
    report(settings, HR_ERROR_UNSUPPORTED, format, args);
    va_end(args);
}

/* ---- The family ---------------------------------------------------------------------------- */

static const char *family_name(const hr_settings *settings, const hr_family *family) {
    return settings->config ? family->model_type : family->architecture;
}

static bool fail_family(const hr_settings *settings, hr_span name) {
    const char *path = settings->source->path;
    if (!name.length)
        return hr_fail(settings->err, HR_ERROR_FORMAT,
                       "%s does not state its architecture (%s)" HR_FETCH_AGAIN, path,
                       settings->config ? "model_type in config.json" : "general.architecture");
    if (hr_span_is(name, "clip"))
        return hr_fail(settings->err, HR_ERROR_UNSUPPORTED,
                       "%s is an image or audio projector; give the language model's file", path);
    char known[MAX_DETAIL] = "";
    for (const hr_family *family = hr_families; family->architecture; family++)
        snprintf(known + strlen(known), sizeof known - strlen(known), "%s%s", *known ? ", " : "",
                 family_name(settings, family));
    return hr_fail(settings->err, HR_ERROR_UNSUPPORTED,
                   "%s has the unknown architecture \"%.*s\"; use a model of one of these: %s",
                   path, HR_SHOWN(name), known);
}

bool hr_settings_open(hr_settings *settings, const hr_source *source, hr_error *err) {
    const json_t *text_model = json_object_get(source->config, "text_config");
    *settings = (hr_settings){.source = source, .err = err};
    settings->config = json_is_object(text_model) ? text_model : source->config;

    hr_span name = hr_json_span(json_object_get(source->config, "model_type"));
    hr_meta_string(source, "general.architecture", &name);
    hr_span stem = name;
    if (settings->config && hr_ends_with(name.bytes, "_text")) stem.length -= strlen("_text");
    for (const hr_family *family = hr_families; family->architecture; family++)
        if (hr_span_is(stem, family_name(settings, family))) settings->family = family;
    return settings->family || fail_family(settings, name);
}

/* ---- Values -------------------------------------------------------------------------------- */

typedef struct key {
    char text[MAX_KEY];
} key;

static key key_of(const hr_settings *settings, const char *gguf, const char *json) {
    key out = {""};
    if (settings->config && json)
        snprintf(out.text, sizeof out.text, "%s", json);
    else if (!settings->config && gguf)
        snprintf(out.text, sizeof out.text, "%s.%s", settings->family->architecture, gguf);
    return out;
}

const json_t *hr_setting_json(const hr_settings *settings, const char *json) {
    const json_t *value = json_object_get(settings->section, json);
    if (!value || json_is_null(value)) value = json_object_get(settings->config, json);
    return json_is_null(value) ? NULL : value;
}

bool hr_setting_exists(const hr_settings *settings, const char *gguf, const char *json) {
    if (settings->config) return json && hr_setting_json(settings, json);
    return gguf && hr_metadata_has(&settings->source->metadata, key_of(settings, gguf, NULL).text);
}

bool hr_setting_items(const hr_settings *settings, const char *gguf, hr_meta_array *out) {
    return hr_meta_items(settings->source, key_of(settings, gguf, NULL).text, out);
}

/* Converters may write a value once for each layer. */
static double same_in_every_layer(hr_settings *settings, const char *name) {
    hr_meta_array items;
    int64_t first, next;
    if (!hr_meta_items(settings->source, name, &items) || !hr_meta_next_int(&items, &first))
        return NAN;
    while (hr_meta_next_int(&items, &next))
        if (next != first) hr_settings_refuse(settings, "a different %s in each layer", name);
    return (double)first;
}

double hr_setting_number(hr_settings *settings, const char *gguf, const char *json,
                         double fallback) {
    if (!hr_setting_exists(settings, gguf, json)) return fallback;
    key name = key_of(settings, gguf, json);
    double number = NAN;
    if (settings->config) {
        const json_t *value = hr_setting_json(settings, json);
        if (json_is_number(value)) number = json_number_value(value);
        if (json_is_boolean(value)) number = json_is_true(value);
    } else if (!hr_meta_float(settings->source, name.text, &number)) {
        number = same_in_every_layer(settings, name.text);
    }
    if (!isnan(number)) return number;
    hr_settings_unsound(settings, "%s is not a number or a boolean", name.text);
    return fallback;
}

static double needed_number(hr_settings *settings, const char *gguf, const char *json,
                            double fallback) {
    if (fallback == HR_REQUIRED && !hr_setting_exists(settings, gguf, json))
        hr_settings_unsound(settings, "%s is missing", key_of(settings, gguf, json).text);
    return hr_setting_number(settings, gguf, json, fallback);
}

static double echoed(const hr_settings *settings, const char *gguf, double value, bool whole) {
    if (settings->echo && gguf) settings->echo(settings->echo_user, gguf, value, whole);
    return value;
}

uint32_t hr_setting_count(hr_settings *settings, const char *gguf, const char *json,
                          uint32_t fallback, uint32_t most) {
    double number = needed_number(settings, gguf, json, fallback);
    if (number >= 1 && number <= most && number == floor(number))
        return (uint32_t)echoed(settings, gguf, number, true);
    hr_settings_unsound(settings, "%s is %.12g, not a whole number from 1 to %u",
                        key_of(settings, gguf, json).text, number, most);
    return 1;
}

double hr_setting_real(hr_settings *settings, const char *gguf, const char *json, double fallback) {
    double number = needed_number(settings, gguf, json, fallback);
    if (number >= FLT_MIN && number <= FLT_MAX) return echoed(settings, gguf, number, false);
    hr_settings_unsound(settings, "%s is %g, not a positive and finite number",
                        key_of(settings, gguf, json).text, number);
    return 1;
}

hr_span hr_setting_text(hr_settings *settings, const char *gguf, const char *json,
                        const char *fallback) {
    if (hr_setting_exists(settings, gguf, json)) {
        key name = key_of(settings, gguf, json);
        const json_t *value = hr_setting_json(settings, name.text);
        hr_span text = hr_json_span(value);
        if (json_is_string(value) || hr_meta_string(settings->source, name.text, &text))
            return text;
        hr_settings_unsound(settings, "%s is not a string", name.text);
    }
    return (hr_span){fallback, strlen(fallback)};
}
