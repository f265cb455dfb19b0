/* PNG, through libpng. */
#include <png.h>
#include <string.h>

#include "media/picture.h"

typedef struct reader {
    png_structp png;
    png_infop info;
    const hr_media *media;
    size_t at;
    uint32_t orientation;
    hr_error *err;
} reader;

static void on_error(png_structp png, const char *cause) {
    reader *r = png_get_error_ptr(png);
    hr_media_corrupt(r->media, cause, r->err);
    png_longjmp(png, 1);
}

static void on_warning(png_structp png, const char *cause) {
    (void)png, (void)cause;
}

static void on_read(png_structp png, uint8_t *out, size_t size) {
    reader *r = png_get_io_ptr(png);
    if (size > r->media->size - r->at) {
        hr_media_cut(r->media, r->err);
        png_longjmp(png, 1);
    }
    memcpy(out, r->media->bytes + r->at, size);
    r->at += size;
}

/* Gets every chunk that the pixels do not depend on, so that no text or profile is inflated. */
static int on_chunk(png_structp png, png_unknown_chunkp chunk) {
    reader *r = png_get_user_chunk_ptr(png);
    if (!memcmp(chunk->name, "eXIf", 4))
        r->orientation = hr_exif_orientation(chunk->data, chunk->size);
    if (!memcmp(chunk->name, "acTL", 4) && chunk->size >= 4 && png_get_uint_32(chunk->data) > 1) {
        hr_set_error(r->err, HR_ERROR_UNSUPPORTED, "the PNG file is animated; save one frame");
        png_longjmp(png, 1);
    }
    return 1;
}

static bool open_reader(reader *r, const hr_media *media, hr_error *err) {
    *r = (reader){.media = media, .orientation = 1, .err = err};
    r->png = png_create_read_struct(PNG_LIBPNG_VER_STRING, r, on_error, on_warning);
    if (r->png) r->info = png_create_info_struct(r->png);
    return r->info ||
           hr_fail(err, HR_ERROR_MEMORY, "out of memory for a picture; close other programs");
}

static void read_header(reader *r) {
    png_set_read_fn(r->png, r, on_read);
    png_set_user_limits(r->png, PNG_UINT_31_MAX, PNG_UINT_31_MAX); /* ours have a better message */
    png_set_chunk_malloc_max(r->png, HR_MIB);
    png_set_keep_unknown_chunks(r->png, PNG_HANDLE_CHUNK_NEVER, NULL, -1);
    png_set_read_user_chunk_fn(r->png, r, on_chunk);
    png_read_info(r->png, r->info);
}

static bool measure(reader *r, hr_media *media) {
    if (setjmp(png_jmpbuf(r->png))) return false;
    read_header(r);
    if (!memmem(media->bytes + r->at, media->size - r->at, "IEND", 4))
        return hr_media_cut(media, r->err);
    media->width = png_get_image_width(r->png, r->info);
    media->height = png_get_image_height(r->png, r->info);
    media->orientation = r->orientation;
    bool interlaced = png_get_interlace_type(r->png, r->info) != PNG_INTERLACE_NONE;
    media->scratch_bytes = (size_t)media->width * 4 * (interlaced ? media->height : 1);
    return true;
}

static bool probe(hr_media *media, hr_error *err) {
    reader r;
    bool ok = open_reader(&r, media, err) && measure(&r, media);
    png_destroy_read_struct(&r.png, &r.info, NULL);
    return ok;
}

static bool read_rows(reader *r, hr_resizer *resizer, uint8_t *rows) {
    if (setjmp(png_jmpbuf(r->png))) return false;
    read_header(r);
    png_set_expand(r->png);
    png_set_strip_16(r->png);
    png_set_gray_to_rgb(r->png);
    int passes = png_set_interlace_handling(r->png);
    png_read_update_info(r->png, r->info);
    size_t stride = passes > 1 ? png_get_rowbytes(r->png, r->info) : 0;
    for (int pass = 1; pass <= passes; pass++)
        for (size_t y = 0; y < r->media->height; y++) {
            uint8_t *row = rows + y * stride;
            png_read_row(r->png, row, NULL);
            if (pass == passes) hr_resizer_take(resizer, row, png_get_channels(r->png, r->info));
        }
    png_read_end(r->png, NULL);
    return true;
}

static bool read_picture(const hr_media *media, hr_resizer *resizer, uint8_t *scratch,
                         hr_error *err) {
    reader r;
    bool ok = open_reader(&r, media, err) && read_rows(&r, resizer, scratch);
    png_destroy_read_struct(&r.png, &r.info, NULL);
    return ok;
}

const hr_codec hr_png = {"PNG", HR_MEDIA_IMAGE, probe, .read_picture = read_picture};
