/* drive_media IMAGE_TOKENS FILE...: decodes each file as for Gemma 4, writes its features to
 * FILE.f32, and prints a line of JSON about it. */
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/machine.h"
#include "base/pages.h"
#include "media/media.h"

static hr_media *open_file(const char *path, uint32_t image_tokens, hr_error *err) {
    static const hr_media_settings gemma = {16, 3, 280, 128};
    FILE *file = fopen(path, "rb");
    void *bytes = hr_pages_map(HR_MEDIA_MAX_BYTES + 1, err);
    if (!file || !bytes) exit(2);
    size_t size = fread(bytes, 1, HR_MEDIA_MAX_BYTES + 1, file);
    fclose(file);
    hr_media_options options = {sizeof options, .name = path, .image_tokens = image_tokens};
    hr_media *media = hr_media_create(&gemma, bytes, size, &options, err);
    hr_pages_unmap(bytes, HR_MEDIA_MAX_BYTES + 1);
    return media;
}

static void save(const char *path, const float *features, size_t count) {
    char name[4096];
    snprintf(name, sizeof name, "%s.f32", path);
    FILE *file = fopen(name, "wb");
    if (!file || fwrite(features, sizeof *features, count, file) != count || fclose(file)) exit(2);
}

static void forget_peak(void) {
    FILE *control = fopen("/proc/self/clear_refs", "w");
    if (!control) return;
    fputs("5", control);
    fclose(control);
}

static json_t *decode(const hr_media *media, const char *path, hr_error *err) {
    size_t feature_bytes = media->feature_count * sizeof(float);
    float *features = malloc(feature_bytes);
    void *scratch = hr_pages_map(media->scratch_bytes, err);
    if (!features || !scratch) exit(2);
    memset(features, 0xff, feature_bytes);
    forget_peak();
    uint64_t before = hr_resident_bytes();
    double start = hr_now();
    bool ok = hr_media_decode(media, features, scratch, err);
    double time = hr_now() - start;
    uint64_t growth = hr_peak_resident_bytes() - before;
    if (ok) save(path, features, media->feature_count);
    hr_pages_unmap(scratch, media->scratch_bytes);
    free(features);
    if (!ok) return json_pack("{s:s}", "error", err->message);

    hr_media_info info = HR_INIT(hr_media_info);
    hr_media_get_info(media, &info);
    json_t *parts = json_array();
    for (uint32_t i = 0; i < media->part_count; i++) {
        hr_media_part part = hr_media_get_part(media, i);
        json_array_append_new(parts, json_pack("[ii]", part.rows, part.tokens));
    }
    return json_pack("{s:s, s:[ii], s:f, s:i, s:[ii], s:o, s:I, s:I, s:I, s:f}", "format",
                     info.format, "size", info.width, info.height, "seconds", info.seconds,
                     "tokens", info.tokens, "grid", media->patch_columns, media->patch_rows,
                     "parts", parts, "hash", (json_int_t)media->hash[0], "scratch",
                     (json_int_t)media->scratch_bytes, "growth", (json_int_t)growth, "time", time);
}

int main(int argc, char **argv) {
    for (int i = 2; i < argc; i++) {
        hr_error err;
        hr_media *media = open_file(argv[i], (uint32_t)strtoul(argv[1], NULL, 10), &err);
        json_t *report =
            media ? decode(media, argv[i], &err) : json_pack("{s:s}", "refused", err.message);
        json_dumpf(report, stdout, 0);
        putchar('\n');
        json_decref(report);
        hr_media_close(media);
    }
    return 0;
}
