/* Which format a file has, by its first bytes; and the wrappings that formats share. */
#include <string.h>

#include "media/codec.h"

#define TO_JPEG "convert it to JPEG or PNG, as with `magick FILE picture.jpg`"
#define TO_WAV "convert it to WAV or FLAC, as with `ffmpeg -i FILE clip.wav`"

static const struct {
    const char *start; /* '?' stands for any byte */
    const hr_codec *codec;
    const char *name, *advice; /* of a format without one */
} signatures[] = {
    {"\xff\xd8\xff", .codec = &hr_jpeg},
    {"\x89PNG", .codec = &hr_png},
    {"RIFF????WEBP", .codec = &hr_webp},
    {"RIFF????WAVE", .codec = &hr_wav},
    {"RF64????WAVE", .codec = &hr_wav},
    {"fLaC", .codec = &hr_flac},
    {"OggS", .codec = &hr_ogg},
    {"????ftyphei", NULL, "HEIC", TO_JPEG},
    {"????ftyphev", NULL, "HEIC", TO_JPEG},
    {"????ftypmif1", NULL, "HEIC", TO_JPEG},
    {"????ftypmsf1", NULL, "HEIC", TO_JPEG},
    {"????ftypavi", NULL, "AVIF", TO_JPEG},
    {"????ftypM4A", NULL, "M4A", TO_WAV},
    {"????ftyp", NULL, "M4A or MP4", TO_WAV},
    {"\x1a\x45\xdf\xa3", NULL, "WebM or Matroska", TO_WAV},
    {"FORM????AIF", NULL, "AIFF", TO_WAV},
    {"#!AMR", NULL, "AMR", TO_WAV},
    {"caff", NULL, "CAF", TO_WAV},
    {"\x30\x26\xb2\x75", NULL, "WMA", TO_WAV},
    {"\xff\xf1", NULL, "AAC", TO_WAV},
    {"\xff\xf9", NULL, "AAC", TO_WAV},
    {"GIF8", NULL, "GIF", TO_JPEG},
    {"BM", NULL, "BMP", TO_JPEG},
    {"II*", NULL, "TIFF", TO_JPEG},
    {"MM?*", NULL, "TIFF", TO_JPEG},
    {"\xff\x0a", NULL, "JPEG XL", TO_JPEG},
    {"????JXL ", NULL, "JPEG XL", TO_JPEG},
    {"<svg", NULL, "SVG", TO_JPEG},
    {"%PDF", NULL, "PDF", TO_JPEG},
};

static bool begins(const uint8_t *bytes, size_t size, const char *start) {
    for (size_t i = 0; start[i]; i++)
        if (i == size || (start[i] != '?' && (uint8_t)start[i] != bytes[i])) return false;
    return true;
}

size_t hr_id3_bytes(const uint8_t *bytes, size_t size) {
    enum { HEADER = 10, HAS_FOOTER = 0x10 };
    size_t at = 0;
    while (at < size && begins(bytes + at, size - at, "ID3???????")) {
        const uint8_t *tag = bytes + at;
        size_t length = 0;
        for (int i = 6; i < HEADER; i++)
            length = length << 7 | (tag[i] & 0x7f);
        at += HEADER + length + (tag[5] & HAS_FOOTER ? HEADER : 0);
    }
    return at;
}

size_t hr_riff_find(const uint8_t *bytes, size_t size, const char *name, size_t *length) {
    enum { FILE_HEADER = 12, HEADER = 8 };
    for (size_t at = FILE_HEADER; at + HEADER <= size; at += HEADER + hr_round_up(*length, 2)) {
        *length = hr_little_32(bytes + at + 4);
        if (!memcmp(bytes + at, name, 4)) return at + HEADER;
    }
    return *length = 0;
}

const hr_codec *hr_sniff(const uint8_t *bytes, size_t size, hr_error *err) {
    size_t tags = HR_MIN(hr_id3_bytes(bytes, size), size);
    for (size_t i = 0; i < HR_COUNT(signatures); i++) {
        if (!begins(bytes + tags, size - tags, signatures[i].start)) continue;
        if (!signatures[i].codec)
            hr_set_error(err, HR_ERROR_UNSUPPORTED, "%s is not supported; %s", signatures[i].name,
                         signatures[i].advice);
        return signatures[i].codec;
    }
    /* Eleven set bits and layer III. Between a tag and the first frame there may be padding. */
    if (tags || (size >= 2 && bytes[0] == 0xff && (bytes[1] & 0xe6) == 0xe2)) return &hr_mp3;
    hr_set_error(err, HR_ERROR_FORMAT,
                 "this is neither a picture (JPEG, PNG or WebP) nor sound (WAV, FLAC, Ogg or MP3)");
    return NULL;
}
