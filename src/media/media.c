#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "base/machine.h"
#include "media/picture.h"
#include "media/sound.h"

/* For the libraries' needs that do not grow with the file, and a huge page that is partly used. */
#define MARGIN (6 * HR_MIB)

bool hr_media_cut(const hr_media *media, hr_error *err) {
    return hr_fail(err, HR_ERROR_FORMAT, "the %s file is cut short; copy it again",
                   media->codec->name);
}

bool hr_media_corrupt(const hr_media *media, const char *cause, hr_error *err) {
    return hr_fail(err, HR_ERROR_FORMAT, "the %s file is corrupt: %s", media->codec->name, cause);
}

static bool check_budget(uint32_t tokens, hr_error *err) {
    for (uint32_t trained = 70; trained <= 1120; trained *= 2)
        if (tokens == trained) return true;
    return hr_fail(err, HR_ERROR_ARGUMENT,
                   "a picture takes up to 70, 140, 280, 560 or 1120 tokens, not %u", tokens);
}

static bool check_size(size_t size, hr_error *err) {
    if (!size) return hr_fail(err, HR_ERROR_FORMAT, "the file is empty");
    return size <= HR_MEDIA_MAX_BYTES ||
           hr_fail(err, HR_ERROR_UNSUPPORTED, "the file is over the limit of %s; compress it",
                   hr_size(HR_MEDIA_MAX_BYTES).text);
}

static bool check_kind(const hr_codec *codec, hr_media_kind wanted, hr_error *err) {
    bool picture = codec->kind == HR_MEDIA_IMAGE;
    return wanted == HR_MEDIA_ANY || wanted == codec->kind ||
           hr_fail(err, HR_ERROR_ARGUMENT, "this is %s (%s), not %s",
                   picture ? "a picture" : "sound", codec->name, picture ? "sound" : "a picture");
}

hr_media_kind hr_media_kind_of(const void *bytes, size_t size) {
    const hr_codec *codec = size ? hr_sniff(bytes, size, NULL) : NULL;
    return codec ? codec->kind : HR_MEDIA_ANY;
}

static void set_hash(hr_media *media) {
    const uint32_t shape[] = {media->row_width, media->patch_columns, media->patch_rows};
    XXH128_hash_t hash =
        XXH3_128bits_withSeed(media->bytes, media->size, XXH3_64bits(shape, sizeof shape));
    media->hash[0] = hash.low64;
    media->hash[1] = hash.high64;
}

static hr_media *create(const hr_media_settings *settings, const void *bytes, size_t size,
                        const hr_media_options *options, hr_error *err) {
    if (options->image_tokens && !check_budget(options->image_tokens, err)) return NULL;
    const hr_codec *codec = check_size(size, err) ? hr_sniff(bytes, size, err) : NULL;
    if (!codec || !check_kind(codec, options->kind, err)) return NULL;
    hr_media *media = hr_alloc(1, sizeof *media + size, err);
    if (!media) return NULL;
    atomic_init(&media->references, 1);
    media->kind = codec->kind;
    media->settings = *settings;
    media->codec = codec;
    media->size = size;
    memcpy(media->bytes, bytes, size);
    snprintf(media->name, sizeof media->name, "%s", options->name ? options->name : "");

    uint32_t budget = options->image_tokens ? options->image_tokens : settings->image_tokens;
    if (codec->probe(media, err) &&
        (media->kind == HR_MEDIA_IMAGE ? hr_picture_plan(media, budget, err)
                                       : hr_sound_plan(media, err))) {
        media->scratch_bytes += MARGIN;
        set_hash(media);
        return media;
    }
    free(media);
    return NULL;
}

hr_media *hr_media_create(const hr_media_settings *settings, const void *bytes, size_t size,
                          const hr_media_options *options, hr_error *err) {
    static const hr_media_options defaults = HR_INIT(hr_media_options);
    if (!options) options = &defaults;
    hr_media *media = create(settings, bytes, size, options, err);
    if (!media && options->name) hr_prefix_error(err, "%s", options->name);
    return media;
}

hr_media *hr_media_retain(const hr_media *media) {
    hr_media *shared = (hr_media *)media;
    atomic_fetch_add(&shared->references, 1);
    return shared;
}

void hr_media_close(hr_media *media) {
    if (media && atomic_fetch_sub(&media->references, 1) == 1) free(media);
}

void hr_media_get_info(const hr_media *media, hr_media_info *info) {
    bool sideways = hr_picture_is_sideways(media);
    hr_media_info all = {
        .size = sizeof all,
        .kind = media->kind,
        .format = media->codec->name,
        .width = sideways ? media->height : media->width,
        .height = sideways ? media->width : media->height,
        .seconds = media->rate ? (double)media->samples / media->rate : 0,
        .tokens = media->tokens,
    };
    hr_copy_sized(info, &all);
}

hr_media_part hr_media_get_part(const hr_media *media, uint32_t index) {
    if (media->kind == HR_MEDIA_AUDIO) return hr_sound_window(media, index);
    return (hr_media_part){.rows = media->patch_columns * media->patch_rows,
                           .tokens = media->tokens};
}

bool hr_media_decode(const hr_media *media, float *features, void *scratch, hr_error *err) {
    bool ok = media->kind == HR_MEDIA_IMAGE ? hr_picture_decode(media, features, scratch, err)
                                            : hr_sound_decode(media, features, scratch, err);
    hr_trim_heap(); /* what the libraries freed must be gone before the scratch is repaid */
    if (!ok && media->name[0]) hr_prefix_error(err, "%s", media->name);
    return ok;
}
