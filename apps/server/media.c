#include "media.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { LEAST_RUN = 64, FEWEST_IMAGE_TOKENS = 70, MOST_IMAGE_TOKENS = 1120 };

/* A digit's value in either alphabet of base64, or -1. */
static int digit(char letter) {
    if (letter >= 'A' && letter <= 'Z') return letter - 'A';
    if (letter >= 'a' && letter <= 'z') return letter - 'a' + 26;
    if (letter >= '0' && letter <= '9') return letter - '0' + 52;
    return letter == '+' || letter == '-' ? 62 : letter == '/' || letter == '_' ? 63 : -1;
}

size_t hr_bytes_beside_base64(const char *text, size_t length) {
    size_t beside = 0, run = 0;
    for (size_t i = 0; i < length; i++) {
        bool goes_on = digit(text[i]) >= 0 || text[i] == '\\'; /* of "\/" or "\n" */
        beside += goes_on ? 0 : 1 + (run < LEAST_RUN ? run : 0);
        run = goes_on ? run + 1 : 0;
    }
    return beside;
}

/* Padding and white space are optional. */
static bool decode_base64(const char *text, const char *end, uint8_t *bytes, size_t *size) {
    uint32_t bits = 0, count = 0;
    bool padded = false;
    for (*size = 0; text < end; text++) {
        int value = digit(*text);
        padded |= *text == '=';
        if (value < 0 ? !*text || !strchr("= \t\r\n", *text) : padded) return false;
        if (value < 0) continue;
        bits = bits << 6 | (uint32_t)value;
        count += 6;
        if (count >= 8) bytes[(*size)++] = (uint8_t)(bits >> (count -= 8));
    }
    return true;
}

json_t *hr_read_media_part(const json_t *part, hr_refusal *refusal) {
    static const struct {
        const char *type, *kind, *field;
    } forms[] = {
        {"image_url", "image", "image_url"}, {"input_image", "image", "image_url"},
        {"image", "image", "source"},        {"input_audio", "audio", "input_audio"},
        {"audio_url", "audio", "audio_url"},
    };
    size_t form = 0;
    while (form < COUNT(forms) && !hr_field_is(part, "type", forms[form].type))
        form++;
    if (form == COUNT(forms)) return NULL;

    json_t *holder = hr_field(part, forms[form].field), *data = hr_field(holder, "data");
    if (!data) data = json_is_object(holder) ? hr_field(holder, "url") : holder;
    if (!json_is_string(data)) {
        hr_refuse(refusal, "content",
                  "a part of the type %s needs %s, with base64 or a data: URL; the server keeps no "
                  "files",
                  forms[form].type, forms[form].field);
        return NULL;
    }
    const json_t *detailed = hr_field(holder, "detail") ? holder : part;
    int tokens = hr_field_is(detailed, "detail", "low")        ? FEWEST_IMAGE_TOKENS
                 : hr_field_is(detailed, "detail", "original") ? MOST_IMAGE_TOKENS
                                                               : 0;
    return json_pack("{s:s, s:O, s:i}", "type", forms[form].kind, "data", data, "tokens", tokens);
}

/* Where the base64 begins: after a data: URL's header, or at once. NULL for another URL. */
static const char *find_base64(const char *text) {
    static const char mark[] = ";base64";
    size_t header = strcspn(text, ","), length = sizeof mark - 1;
    if (strncasecmp(text, "data:", 5) != 0) return strchr(text, ':') ? NULL : text;
    bool marked =
        text[header] && header > length && !strncasecmp(text + header - length, mark, length);
    return marked ? text + header + 1 : NULL;
}

hr_media *hr_open_media_part(const hr_model *model, const json_t *part, size_t index,
                             uint32_t image_tokens, hr_refusal *refusal) {
    char name[32];
    snprintf(name, sizeof name, HR_ITEM_NAME "%zu", index + 1);
    const json_t *data = json_object_get(part, "data");
    const char *text = find_base64(json_string_value(data));
    const char *end = json_string_value(data) + json_string_length(data);
    if (!text) {
        hr_refuse(refusal, "content",
                  "%s: the server fetches nothing; send a URL of the form data:TYPE;base64,DATA",
                  name);
        return NULL;
    }
    uint32_t asked = (uint32_t)json_integer_value(json_object_get(part, "tokens"));
    hr_media_options options = {
        sizeof options, name, hr_field_is(part, "type", "image") ? HR_MEDIA_IMAGE : HR_MEDIA_AUDIO,
        asked ? asked : image_tokens};
    uint8_t *bytes = hr_cli_alloc((size_t)(end - text) / 4 + 1, 3);
    size_t size;
    hr_error err;
    hr_media *item = NULL;
    if (!decode_base64(text, end, bytes, &size))
        hr_refuse(refusal, "content", "%s: the data is not base64", name);
    else if (!(item = hr_media_open(model, bytes, size, &options, &err)))
        hr_refuse_error(refusal, "content", &err);
    free(bytes);
    return item;
}
