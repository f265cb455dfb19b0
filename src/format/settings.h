/* Private to this room: one way to read GGUF metadata and config.json.
 *
 * Each setting is named twice: by its GGUF key less the architecture, and by its JSON key. NULL
 * means that such a file has no such setting, and so does a JSON null. The first fault is kept in
 * `err` and sets `failed`; calls still return usable values, so that callers check once. */
#ifndef HR_FORMAT_SETTINGS_H
#define HR_FORMAT_SETTINGS_H

#include "format/families.h"

typedef struct hr_settings {
    const hr_source *source;
    const hr_family *family;
    const json_t *config;  /* the text model's; NULL for a GGUF */
    const json_t *section; /* if not NULL, searched before `config` */
    hr_error *err;
    bool failed;
    /* If not NULL, hears each count and real that has a GGUF key, as it is read. */
    void (*echo)(void *user, const char *gguf, double value, bool whole);
    void *echo_user;
} hr_settings;

enum { HR_REQUIRED = 0 }; /* as a fallback */

/* Finds the family, and with it where the settings are. */
bool hr_settings_open(hr_settings *settings, const hr_source *source, hr_error *err);

bool hr_setting_exists(const hr_settings *settings, const char *gguf, const char *json);
const json_t *hr_setting_json(const hr_settings *settings, const char *json);

bool hr_setting_items(const hr_settings *settings, const char *gguf, hr_meta_array *out);

/* From 1 to `most`. */
uint32_t hr_setting_count(hr_settings *settings, const char *gguf, const char *json,
                          uint32_t fallback, uint32_t most);
/* Positive, and finite as a float. */
double hr_setting_real(hr_settings *settings, const char *gguf, const char *json, double fallback);
/* Any number, or a boolean as 0 or 1. */
double hr_setting_number(hr_settings *settings, const char *gguf, const char *json,
                         double fallback);
hr_span hr_setting_text(hr_settings *settings, const char *gguf, const char *json,
                        const char *fallback);

/* These report a fault, unless there has been one: values that disagree, or a missing feature. */
void hr_settings_unsound(hr_settings *settings, const char *format, ...) HR_PRINTF(2);
void hr_settings_refuse(hr_settings *settings, const char *format, ...) HR_PRINTF(2);

bool hr_span_is(hr_span span, const char *text); /* in either letter case */
hr_span hr_json_span(const json_t *string);      /* empty for all but a string */

/* The arguments of "%.*s", for text of any length. */
#define HR_SHOWN(span) (int)HR_MIN((span).length, 60), (span).bytes

#endif
