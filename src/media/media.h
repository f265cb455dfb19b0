/* Pictures and sound, from a file's bytes to the features that a tower reads.
 *
 * An item is opened, which settles its tokens and its hash in little memory and on any thread, and
 * is decoded only when a tower needs it, in memory that the caller lends. So a picture that the
 * prefix cache has seen is never decoded again. An open item does not change. */
#ifndef HR_MEDIA_MEDIA_H
#define HR_MEDIA_MEDIA_H

#include <stdatomic.h>

#include "base/base.h"

/* What the model's towers expect. */
typedef struct hr_media_settings {
    uint32_t patch;        /* pixels along a patch's side; 0 if the model cannot see */
    uint32_t pool;         /* patches along a token's side */
    uint32_t image_tokens; /* the most that a picture gets, unless the caller says otherwise */
    uint32_t mel_bins;     /* 0 if the model cannot hear */
} hr_media_settings;

/* A window of 30 seconds has so many frames of 10 ms, and four frames make a token. */
enum { HR_WINDOW_FRAMES = 2999, HR_TOKEN_FRAMES = 4 };

/* What a tower reads at one go, and a prompt has between a pair of markers: a whole picture, or one
 * window of a clip. Its features are the reference's pixel_values or input_features, unpadded:
 *
 *   picture  [patch row][patch column][row][column][red, green, blue], from 0 to 1
 *   sound    [frame][mel bin] */
typedef struct hr_media_part {
    size_t offset;   /* of its features among the item's, in floats */
    uint32_t rows;   /* patches, or frames */
    uint32_t tokens; /* that the tower makes of them */
} hr_media_part;

struct hr_media {
    atomic_uint references;
    hr_media_kind kind;
    uint64_t hash[2]; /* of the file and of every setting that changes its features */
    hr_media_settings settings;

    uint32_t part_count, tokens; /* the tokens of all parts, without markers */
    uint32_t row_width;          /* floats in a patch or a frame */
    size_t feature_count;        /* floats in all parts */
    size_t scratch_bytes;        /* for hr_media_decode */

    uint32_t patch_columns, patch_rows; /* of a picture; multiples of settings.pool */

    /* The rest is the decoders' own. */
    const struct hr_codec *codec;
    uint32_t width, height; /* as stored, before any rotation */
    uint32_t orientation;   /* EXIF's, from 1 to 8 */
    uint32_t rate;
    uint64_t samples; /* of one channel, at `rate` */
    char name[200];
    size_t size;
    uint8_t bytes[];
};

/* HR_MEDIA_ANY if the file is of no format that can be read. */
hr_media_kind hr_media_kind_of(const void *bytes, size_t size);

/* hr_media_open, for a model with these settings and a tower for the file. `options` may be NULL.
 */
hr_media *hr_media_create(const hr_media_settings *settings, const void *bytes, size_t size,
                          const hr_media_options *options, hr_error *err);

/* Takes one more reference, which hr_media_close gives up. Any thread may do either. */
hr_media *hr_media_retain(const hr_media *media);

hr_media_part hr_media_get_part(const hr_media *media, uint32_t index);

/* Writes feature_count floats. `scratch` has scratch_bytes that were never touched: the part of it
 * that stays so stands for what the libraries allocate meanwhile. Fails if the file is corrupt past
 * its header. */
bool hr_media_decode(const hr_media *media, float *features, void *scratch, hr_error *err);

#endif
