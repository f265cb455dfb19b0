/* WAV, FLAC and Ogg (Vorbis or Opus), through libsndfile. It takes a cut file for a shorter one, so
 * the containers' lengths are checked here. */
#include <ogg/ogg.h>
#include <sndfile.h>

#include "media/cursor.h"
#include "media/sound.h"

enum { OGG_HEADER = 27 }; /* bytes of a page before its table of segments */

static sf_count_t on_length(void *cursor) {
    return ((hr_cursor *)cursor)->size;
}

static sf_count_t on_seek(sf_count_t offset, int whence, void *cursor) {
    return hr_cursor_seek(cursor, offset, whence);
}

static sf_count_t on_read(void *out, sf_count_t size, void *cursor) {
    return hr_cursor_read(cursor, out, size);
}

static sf_count_t on_tell(void *cursor) {
    return ((hr_cursor *)cursor)->at;
}

static SNDFILE *open_file(const hr_media *media, hr_cursor *cursor, SF_INFO *info, hr_error *err) {
    SF_VIRTUAL_IO io = {on_length, on_seek, on_read, NULL, on_tell};
    *cursor = hr_cursor_of(media);
    *info = (SF_INFO){0};
    SNDFILE *file = sf_open_virtual(&io, SFM_READ, info, cursor);
    if (!file) hr_media_corrupt(media, sf_strerror(NULL), err);
    return file;
}

static size_t read_block(SNDFILE *file, const SF_INFO *info, float block[HR_SOUND_BLOCK]) {
    return (size_t)sf_readf_float(file, block, HR_SOUND_BLOCK / info->channels);
}

/* For a file that was written to a pipe. A few bytes can stand for hours, hence the limit. */
static bool count_samples(SNDFILE *file, const SF_INFO *info, hr_media *media, hr_error *err) {
    enum { MOST_VALUES = 48000 * 2 * HR_MEDIA_MAX_SECONDS };
    float block[HR_SOUND_BLOCK];
    media->samples = 0;
    for (size_t count; (count = read_block(file, info, block));) {
        media->samples += count;
        if (!hr_sound_check(media, err)) return false;
        if (media->samples * (uint64_t)info->channels > MOST_VALUES)
            return hr_fail(err, HR_ERROR_UNSUPPORTED,
                           "the clip is long and its header has no length; save it anew");
    }
    return true;
}

static bool probe(hr_media *media, hr_error *err) {
    hr_cursor cursor;
    SF_INFO info;
    SNDFILE *file = open_file(media, &cursor, &info, err);
    if (!file) return false;
    media->rate = (uint32_t)info.samplerate;
    media->samples = (uint64_t)info.frames;
    bool ok = info.frames != SF_COUNT_MAX || count_samples(file, &info, media, err);
    /* FLAC's blocks are the longest: 65,535 samples of each channel, in a few copies. */
    media->scratch_bytes = (size_t)HR_MIN(info.channels, 8) * HR_MIB;
    sf_close(file);
    return ok;
}

static bool probe_wav(hr_media *media, hr_error *err) {
    enum { OPEN_ENDED = 0x7f000000, MP3_INSIDE = 0x55 }; /* writers to pipes claim 2 GiB or more */
    hr_cursor file = hr_cursor_of(media);
    size_t size = (size_t)file.size, length, wide_length;
    size_t format = hr_riff_find(file.bytes, size, "fmt ", &length);
    if (format && format + 4 <= size && (hr_little_32(file.bytes + format) & 0xffff) == MP3_INSIDE)
        return hr_fail(
            err, HR_ERROR_UNSUPPORTED,
            "MP3 inside WAV is not supported; convert it, as with `ffmpeg -i FILE a.wav`");
    size_t data = hr_riff_find(file.bytes, size, "data", &length);
    size_t wide = hr_riff_find(file.bytes, size, "ds64", &wide_length); /* RF64's true lengths */
    if (wide && wide + 12 <= size) length = hr_little_32(file.bytes + wide + 8);
    if (!data || (length > size - data && length < OPEN_ENDED)) return hr_media_cut(media, err);
    return probe(media, err);
}

static bool has_right_checksum(const uint8_t *page, size_t header_size, size_t size) {
    uint8_t header[OGG_HEADER + UINT8_MAX];
    ogg_page copy = {memcpy(header, page, header_size), (long)header_size,
                     (uint8_t *)page + header_size, (long)(size - header_size)};
    ogg_page_checksum_set(&copy);
    return !memcmp(header, page, header_size);
}

/* libsndfile would skip a damaged page, and leaks if that holds a header. */
static bool probe_ogg(hr_media *media, hr_error *err) {
    enum { FLAGS_AT = 5, FIRST_PAGE = 2 };
    hr_cursor file = hr_cursor_of(media);
    size_t size = (size_t)file.size, at = 0;
    while (at + OGG_HEADER <= size && !memcmp(file.bytes + at, "OggS", 4)) {
        const uint8_t *page = file.bytes + at;
        size_t header = OGG_HEADER + page[OGG_HEADER - 1], length = header;
        for (size_t i = OGG_HEADER; i < header && at + i < size; i++)
            length += page[i];
        if (length > size - at) return hr_media_cut(media, err);
        if (!has_right_checksum(page, header, length))
            return hr_media_corrupt(media, "a page has the wrong checksum", err);
        if (at && page[FLAGS_AT] & FIRST_PAGE)
            return hr_fail(err, HR_ERROR_UNSUPPORTED,
                           "the Ogg file has several streams; convert it, as with "
                           "`ffmpeg -i FILE clip.wav`");
        at += length;
    }
    /* Some recorders never mark a last page, so a file may end after any. Tags may follow it. */
    bool tagged = at + 3 <= size && !memcmp(file.bytes + at, "TAG", 3);
    if (at == size || tagged) return probe(media, err);
    return at + OGG_HEADER > size ? hr_media_cut(media, err)
                                  : hr_media_corrupt(media, "a page is missing", err);
}

static bool read_sound(const hr_media *media, hr_listener *listener, hr_error *err) {
    hr_cursor cursor;
    SF_INFO info;
    SNDFILE *file = open_file(media, &cursor, &info, err);
    if (!file) return false;
    float block[HR_SOUND_BLOCK];
    bool ok = true;
    for (size_t count = 1; ok && count;) {
        count = read_block(file, &info, block);
        ok = sf_error(file)
                 ? hr_media_corrupt(media, sf_strerror(file), err)
                 : hr_listener_take(listener, block, count, (uint32_t)info.channels, err);
    }
    sf_close(file);
    return ok;
}

const hr_codec hr_wav = {"WAV", HR_MEDIA_AUDIO, probe_wav, .read_sound = read_sound};
const hr_codec hr_flac = {"FLAC", HR_MEDIA_AUDIO, probe, .read_sound = read_sound};
const hr_codec hr_ogg = {"Ogg", HR_MEDIA_AUDIO, probe_ogg, .read_sound = read_sound};
