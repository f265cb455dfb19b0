/* JPEG, through libjpeg-turbo. */
#include <setjmp.h>
#include <stdio.h>
#include <string.h>

#include <jpeglib.h>

#include <jerror.h>

#include "media/picture.h"

/* Each scan passes over the whole picture, however few bytes it has. Encoders write about ten. */
enum { MAX_SCANS = 100 };

typedef struct reader {
    struct jpeg_decompress_struct jpeg; /* first, since callbacks get only this */
    struct jpeg_error_mgr errors;
    struct jpeg_progress_mgr progress;
    jmp_buf escape;
    const hr_media *media;
    uint32_t orientation; /* 0 until there is an EXIF block */
    hr_error *err;
} reader;

static void on_error(j_common_ptr jpeg) {
    reader *r = (reader *)jpeg;
    char cause[JMSG_LENGTH_MAX];
    r->errors.format_message(jpeg, cause);
    switch (r->errors.msg_code) {
    case JWRN_JPEG_EOF: hr_media_cut(r->media, r->err); break;
    case JERR_OUT_OF_MEMORY:
        hr_set_error(r->err, HR_ERROR_MEMORY, "out of memory for a picture; close other programs");
        break;
    case JERR_BAD_PRECISION:
    case JERR_SOF_UNSUPPORTED:
    case JERR_CONVERSION_NOTIMPL:
        hr_set_error(r->err, HR_ERROR_UNSUPPORTED, "%s; save it as a plain JPEG or as PNG", cause);
        break;
    default: hr_media_corrupt(r->media, cause, r->err);
    }
    longjmp(r->escape, 1);
}

/* After a warning the library goes on with grey. Only those that lose no pixel may pass. */
static void on_message(j_common_ptr jpeg, int level) {
    int code = jpeg->err->msg_code;
    bool harmless = code == JWRN_JFIF_MAJOR || code == JWRN_ADOBE_XFORM ||
                    code == JWRN_NOT_SEQUENTIAL || code == JWRN_EXTRANEOUS_DATA;
    if (level < 0 && !harmless) on_error(jpeg);
}

static void on_progress(j_common_ptr jpeg) {
    reader *r = (reader *)jpeg;
    if (r->jpeg.input_scan_number <= MAX_SCANS) return;
    hr_set_error(r->err, HR_ERROR_UNSUPPORTED, "the JPEG file has over %d scans; save it anew",
                 MAX_SCANS);
    longjmp(r->escape, 1);
}

/* Reads an APP1 segment where it lies: the source is the whole file. */
static boolean on_app1(j_decompress_ptr jpeg) {
    reader *r = (reader *)jpeg;
    const uint8_t *segment = jpeg->src->next_input_byte;
    size_t left = jpeg->src->bytes_in_buffer;
    size_t size = left < 2 ? SIZE_MAX : (size_t)(segment[0] << 8 | segment[1]);
    if (size > left) ERREXIT(jpeg, JWRN_JPEG_EOF);
    if (!r->orientation && size >= 6 && !memcmp(segment + 2, "Exif", 4))
        r->orientation = hr_exif_orientation(segment + 2, size - 2);
    jpeg->src->skip_input_data(jpeg, (long)HR_MAX(size, 2));
    return TRUE;
}

static void read_header(reader *r) {
    r->jpeg.err = jpeg_std_error(&r->errors);
    r->errors.error_exit = on_error;
    r->errors.emit_message = on_message;
    jpeg_create_decompress(&r->jpeg);
    r->progress.progress_monitor = on_progress;
    r->jpeg.progress = &r->progress;
    jpeg_mem_src(&r->jpeg, r->media->bytes, r->media->size);
    jpeg_set_marker_processor(&r->jpeg, JPEG_APP0 + 1, on_app1);
    jpeg_read_header(&r->jpeg, TRUE);
}

/* With several scans the library keeps every coefficient; else a few rows of blocks. */
static size_t library_bytes(j_decompress_ptr jpeg) {
    enum { MARGIN_ROWS = 4 * MAX_SAMP_FACTOR };
    size_t blocks = 0;
    for (int i = 0; i < jpeg->num_components; i++) {
        const jpeg_component_info *part = &jpeg->comp_info[i];
        size_t rows = MARGIN_ROWS + (jpeg_has_multiple_scans(jpeg) ? part->height_in_blocks : 0);
        blocks += rows * (part->width_in_blocks + MAX_SAMP_FACTOR);
    }
    return blocks * sizeof(JBLOCK);
}

static bool measure(reader *r, hr_media *media) {
    if (setjmp(r->escape)) return false;
    read_header(r);
    if (!memmem(r->jpeg.src->next_input_byte, r->jpeg.src->bytes_in_buffer, "\xff\xd9", 2))
        return hr_media_cut(media, r->err); /* there is no end marker */
    media->width = r->jpeg.image_width;
    media->height = r->jpeg.image_height;
    media->orientation = HR_MAX(r->orientation, 1);
    media->scratch_bytes = (size_t)media->width * 4 + library_bytes(&r->jpeg);
    return true;
}

static bool probe(hr_media *media, hr_error *err) {
    reader r = {.media = media, .err = err};
    bool ok = measure(&r, media);
    jpeg_destroy_decompress(&r.jpeg);
    return ok;
}

/* As Adobe's programs store the inks, 255 is none. */
static void inks_to_rgb(uint8_t *row, size_t width) {
    for (size_t x = 0; x < width; x++) {
        uint32_t paper = row[4 * x + 3];
        for (size_t c = 0; c < 3; c++)
            row[3 * x + c] = (uint8_t)((row[4 * x + c] * paper + 127) / 255);
    }
}

static bool read_rows(reader *r, hr_resizer *resizer, uint8_t *row) {
    if (setjmp(r->escape)) return false;
    read_header(r);
    bool inks = r->jpeg.num_components == 4;
    r->jpeg.out_color_space = inks ? JCS_CMYK : JCS_RGB;
    jpeg_start_decompress(&r->jpeg);
    while (r->jpeg.output_scanline < r->jpeg.output_height) {
        jpeg_read_scanlines(&r->jpeg, &row, 1);
        if (inks) inks_to_rgb(row, r->jpeg.output_width);
        hr_resizer_take(resizer, row, 3);
    }
    return true;
}

static bool read_picture(const hr_media *media, hr_resizer *resizer, uint8_t *scratch,
                         hr_error *err) {
    reader r = {.media = media, .err = err};
    bool ok = read_rows(&r, resizer, scratch);
    jpeg_destroy_decompress(&r.jpeg);
    return ok;
}

const hr_codec hr_jpeg = {"JPEG", HR_MEDIA_IMAGE, probe, .read_picture = read_picture};
