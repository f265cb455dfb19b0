/* WebP, through libwebp, which decodes only whole pictures. */
#include <webp/decode.h>

#include "media/picture.h"

enum { LOSSY = 1 };

/* Tables of prefix codes, for as many groups of them as libwebp's own encoder ever writes. */
#define CODE_BYTES (2600 * (12 * HR_KIB))

static bool check(const hr_media *media, VP8StatusCode status, hr_error *err) {
    switch (status) {
    case VP8_STATUS_OK: return true;
    case VP8_STATUS_NOT_ENOUGH_DATA: return hr_media_cut(media, err);
    case VP8_STATUS_OUT_OF_MEMORY:
        return hr_fail(err, HR_ERROR_MEMORY, "out of memory for a picture; close other programs");
    default: return hr_media_corrupt(media, "its stream makes no sense", err);
    }
}

static bool probe(hr_media *media, hr_error *err) {
    WebPBitstreamFeatures features;
    if (hr_little_32(media->bytes + 4) > media->size - 8) return hr_media_cut(media, err);
    if (!check(media, WebPGetFeatures(media->bytes, media->size, &features), err)) return false;
    if (features.has_animation)
        return hr_fail(err, HR_ERROR_UNSUPPORTED, "the WebP file is animated; save one frame");
    media->width = (uint32_t)features.width;
    media->height = (uint32_t)features.height;

    size_t size, at = hr_riff_find(media->bytes, media->size, "EXIF", &size);
    media->orientation = hr_exif_orientation(media->bytes + at, HR_MIN(size, media->size - at));

    /* Beside ours, the library has a copy of what is coded losslessly, as alpha is. */
    bool plain = features.format == LOSSY && !features.has_alpha;
    size_t pixels = (size_t)media->width * media->height;
    media->scratch_bytes = plain ? 3 * pixels : 10 * pixels + HR_MIN(CODE_BYTES, HR_KIB * pixels);
    return true;
}

static bool read_picture(const hr_media *media, hr_resizer *resizer, uint8_t *scratch,
                         hr_error *err) {
    WebPDecoderConfig config;
    WebPInitDecoderConfig(&config);
    if (!check(media, WebPGetFeatures(media->bytes, media->size, &config.input), err)) return false;
    uint32_t channels = config.input.has_alpha ? 4 : 3;
    size_t stride = (size_t)media->width * channels;
    config.output.colorspace = config.input.has_alpha ? MODE_RGBA : MODE_RGB;
    config.output.is_external_memory = true;
    config.output.u.RGBA = (WebPRGBABuffer){scratch, (int)stride, stride * media->height};
    if (!check(media, WebPDecode(media->bytes, media->size, &config), err)) return false;
    for (size_t y = 0; y < media->height; y++)
        hr_resizer_take(resizer, scratch + y * stride, channels);
    return true;
}

const hr_codec hr_webp = {"WebP", HR_MEDIA_IMAGE, probe, .read_picture = read_picture};
