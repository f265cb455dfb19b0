/* MP3, through libmpg123. Behind libsndfile it would print, and would guess the length of a file
 * without a header and drop whatever lies past the guess. */
#include <mpg123.h>

#include "media/cursor.h"
#include "media/sound.h"

typedef struct reader {
    mpg123_handle *mp3;
    const hr_media *media;
    hr_cursor cursor;
    long rate;
    int channels;
} reader;

static ssize_t on_read(void *cursor, void *out, size_t size) {
    return hr_cursor_read(cursor, out, (int64_t)size);
}

static off_t on_seek(void *cursor, off_t offset, int whence) {
    return hr_cursor_seek(cursor, offset, whence);
}

static bool check(const reader *r, int status, hr_error *err) {
    if (status == MPG123_OK) return true;
    if (status == MPG123_DONE || status == MPG123_NEED_MORE) return hr_media_cut(r->media, err);
    return hr_media_corrupt(r->media, mpg123_plain_strerror(mpg123_errcode(r->mp3)), err);
}

/* Delete r->mp3 even if this fails. */
static bool open_reader(reader *r, const hr_media *media, hr_error *err) {
    *r = (reader){.mp3 = mpg123_new(NULL, NULL), .media = media, .cursor = hr_cursor_of(media)};
    if (!r->mp3)
        return hr_fail(err, HR_ERROR_MEMORY, "out of memory for a clip; close other programs");
    mpg123_param(r->mp3, MPG123_ADD_FLAGS, MPG123_QUIET | MPG123_SKIP_ID3V2 | MPG123_FORCE_FLOAT,
                 0);
    mpg123_param(r->mp3, MPG123_RESYNC_LIMIT, -1, 0);
    mpg123_replace_reader_handle(r->mp3, on_read, on_seek, NULL);
    int encoding;
    return check(r, mpg123_open_handle(r->mp3, &r->cursor), err) &&
           check(r, mpg123_getformat(r->mp3, &r->rate, &r->channels, &encoding), err);
}

static bool has_at(const hr_cursor *file, int64_t at, const char *text) {
    return at + (int64_t)strlen(text) <= file->size &&
           !memcmp(file->bytes + at, text, strlen(text));
}

/* The library skips damage without a word. In a sound file, only tags lie between frames. */
static bool walk_frames(reader *r, hr_error *err) {
    long delay = -1; /* known only from a header, which also counts the frames */
    mpg123_getstate(r->mp3, MPG123_ENC_DELAY, &delay, NULL);
    int64_t promised = delay >= 0 ? mpg123_framelength(r->mp3) : 0, end = 0;
    int64_t most = (int64_t)HR_MEDIA_MAX_SECONDS * r->rate / mpg123_spf(r->mp3) + 8, frames = 0;
    for (int status = MPG123_OK; frames <= most && (!status || status == MPG123_NEW_FORMAT);
         status = mpg123_framebyframe_next(r->mp3)) {
        frames = mpg123_tellframe(r->mp3) + 1;
        int64_t at = mpg123_framepos(r->mp3);
        if (end && at != end && !has_at(&r->cursor, end, "ID3") && !has_at(&r->cursor, end, "TAG"))
            return hr_media_corrupt(r->media, "frames are missing", err);
        size_t body;
        mpg123_framedata(r->mp3, NULL, NULL, &body);
        end = at + 4 + (int64_t)body;
    }
    bool whole = frames >= promised && !has_at(&r->cursor, end, "\xff");
    return whole || frames > most || hr_media_cut(r->media, err);
}

static bool probe(hr_media *media, hr_error *err) {
    reader r;
    bool ok = open_reader(&r, media, err) && walk_frames(&r, err);
    mpg123_delete(r.mp3);
    if (!ok) return false;
    ok = open_reader(&r, media, err) && check(&r, mpg123_scan(r.mp3), err);
    media->rate = (uint32_t)r.rate;
    media->samples = ok ? (uint64_t)HR_MAX(mpg123_length(r.mp3), 0) : 0;
    mpg123_delete(r.mp3);
    return ok;
}

static bool read_blocks(reader *r, hr_listener *listener, hr_error *err) {
    for (;;) {
        float block[HR_SOUND_BLOCK];
        size_t bytes = 0, channels = (size_t)r->channels;
        int status = mpg123_read(r->mp3, block, sizeof block, &bytes);
        if (!hr_listener_take(listener, block, bytes / sizeof *block / channels, channels, err))
            return false;
        if (status == MPG123_NEW_FORMAT)
            return hr_fail(err, HR_ERROR_UNSUPPORTED,
                           "the MP3 file changes its rate or channels; convert it, as with "
                           "`ffmpeg -i FILE clip.wav`");
        if (status != MPG123_OK) return true; /* the listener knows if that was all */
    }
}

static bool read_sound(const hr_media *media, hr_listener *listener, hr_error *err) {
    reader r;
    bool ok = open_reader(&r, media, err) && check(&r, mpg123_scan(r.mp3), err) &&
              read_blocks(&r, listener, err);
    mpg123_delete(r.mp3);
    return ok;
}

const hr_codec hr_mp3 = {"MP3", HR_MEDIA_AUDIO, probe, .read_sound = read_sound};
