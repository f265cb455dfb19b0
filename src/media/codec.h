/* A file format: one file of this room each, around the library that reads it. */
#ifndef HR_MEDIA_CODEC_H
#define HR_MEDIA_CODEC_H

#include "media/media.h"

typedef struct hr_resizer hr_resizer;
typedef struct hr_listener hr_listener;

typedef struct hr_codec {
    const char *name;
    hr_media_kind kind;

    /* Sets the size and orientation, or the rate and samples; and scratch_bytes, as far as the
     * format's own needs grow with the file. */
    bool (*probe)(hr_media *media, hr_error *err);

    /* Each has one of these, which hands over every row or sample in order. */
    bool (*read_picture)(const hr_media *media, hr_resizer *resizer, uint8_t *scratch,
                         hr_error *err);
    bool (*read_sound)(const hr_media *media, hr_listener *listener, hr_error *err);
} hr_codec;

extern const hr_codec hr_jpeg, hr_png, hr_webp, hr_wav, hr_flac, hr_ogg, hr_mp3;

/* Goes by content alone. For a known format that we cannot read, the error says how to convert. */
const hr_codec *hr_sniff(const uint8_t *bytes, size_t size, hr_error *err);

/* The bytes that ID3v2 tags take at the start. More than `size` if they are cut. */
size_t hr_id3_bytes(const uint8_t *bytes, size_t size);

/* Where the data of a RIFF file's chunk begins, and the length that it claims. Both 0 if absent. */
size_t hr_riff_find(const uint8_t *bytes, size_t size, const char *name, size_t *length);

static inline uint32_t hr_little_32(const uint8_t *bytes) {
    return bytes[0] | bytes[1] << 8 | bytes[2] << 16 | (uint32_t)bytes[3] << 24;
}

/* From 1 to 8; 1, which is upright, if the block does not say. */
uint32_t hr_exif_orientation(const uint8_t *exif, size_t size);

/* These two fail, in the same words for every format. */
bool hr_media_cut(const hr_media *media, hr_error *err);
bool hr_media_corrupt(const hr_media *media, const char *cause, hr_error *err);

#endif
