#include "media/sound.h"

#include <math.h>
#include <speex/speex_resampler.h>
#include <string.h>

#include "media/mel.h"

enum { WINDOW = 30 * HR_MEL_RATE, MIN_RATE = 1000, MAX_RATE = 768000 };

/* The filter that is nearest to the one of librosa, which transformers reads files with. */
enum { QUALITY = 8 };

/* Float files may exceed full scale, but not by this much. */
static const float LOUDEST = 1e6f;

struct hr_listener {
    const hr_media *media;
    SpeexResamplerState *resampler; /* NULL at the tower's own rate */
    uint64_t taken;                 /* at the file's rate */
    uint32_t index;                 /* of the present window */
    size_t filled;
    float *window;
    float *features;
};

static size_t resampled_length(const hr_media *media) {
    return hr_div_up(media->samples * HR_MEL_RATE, media->rate);
}

static size_t window_length(const hr_media *media, uint32_t index) {
    return HR_MIN(WINDOW, resampled_length(media) - (size_t)index * WINDOW);
}

hr_media_part hr_sound_window(const hr_media *media, uint32_t index) {
    uint32_t frames = hr_mel_frames(window_length(media, index));
    return (hr_media_part){.offset = (size_t)index * HR_WINDOW_FRAMES * media->row_width,
                           .rows = frames,
                           .tokens = (uint32_t)hr_div_up(frames, HR_TOKEN_FRAMES)};
}

bool hr_sound_check(const hr_media *media, hr_error *err) {
    if (media->rate < MIN_RATE || media->rate > MAX_RATE)
        return hr_fail(err, HR_ERROR_UNSUPPORTED,
                       "the clip has %u samples a second; resample it to between %d and %d",
                       media->rate, MIN_RATE, MAX_RATE);
    return media->samples <= (uint64_t)media->rate * HR_MEDIA_MAX_SECONDS ||
           hr_fail(err, HR_ERROR_UNSUPPORTED,
                   "the clip lasts over the limit of %d minutes; split it",
                   HR_MEDIA_MAX_SECONDS / 60);
}

bool hr_sound_plan(hr_media *media, hr_error *err) {
    if (!hr_sound_check(media, err)) return false;
    size_t length = resampled_length(media);
    if (!hr_mel_frames(length))
        return hr_fail(err, HR_ERROR_FORMAT, "the clip is %s",
                       length ? "too short: it needs more than 10 ms" : "empty");
    media->row_width = media->settings.mel_bins;
    media->part_count = (uint32_t)(length / WINDOW + (hr_mel_frames(length % WINDOW) > 0));
    for (uint32_t i = 0; i < media->part_count; i++) {
        hr_media_part window = hr_sound_window(media, i);
        media->tokens += window.tokens;
        media->feature_count += (size_t)window.rows * media->row_width;
    }
    media->scratch_bytes += WINDOW * sizeof(float);
    return true;
}

/* Takes mono samples at the tower's rate. Any past the last window are too few for a frame. */
static bool append(hr_listener *l, const float *samples, size_t count, hr_error *err) {
    while (count && l->index < l->media->part_count) {
        size_t length = window_length(l->media, l->index), step = HR_MIN(count, length - l->filled);
        memcpy(l->window + l->filled, samples, step * sizeof *samples);
        samples += step, count -= step, l->filled += step;
        if (l->filled < length) break;
        float *features = l->features + hr_sound_window(l->media, l->index).offset;
        if (!hr_mel(l->window, length, l->media->row_width, features, err)) return false;
        l->index++, l->filled = 0;
    }
    return true;
}

static bool refuse_resampling(int status, hr_error *err) {
    return hr_fail(err, HR_ERROR_MEMORY, "cannot resample: %s", speex_resampler_strerror(status));
}

static bool resample(hr_listener *l, const float *samples, size_t count, hr_error *err) {
    if (!l->resampler) return append(l, samples, count, err);
    float out[HR_SOUND_BLOCK];
    while (count) {
        uint32_t used = (uint32_t)count, made = HR_COUNT(out);
        int status = speex_resampler_process_float(l->resampler, 0, samples, &used, out, &made);
        if (status) return refuse_resampling(status, err);
        if (!append(l, out, made, err)) return false;
        samples += used, count -= used;
    }
    return true;
}

bool hr_listener_take(hr_listener *l, float *samples, size_t count, uint32_t channels,
                      hr_error *err) {
    for (size_t i = 0; i < count; i++) {
        float sum = 0;
        for (size_t c = 0; c < channels; c++)
            sum += samples[i * channels + c];
        samples[i] = sum / (float)channels;
        if (!(fabsf(samples[i]) <= LOUDEST))
            return hr_media_corrupt(l->media, "a sample is no number, or far past full scale", err);
    }
    l->taken += count;
    if (l->taken > l->media->samples)
        return hr_media_corrupt(l->media, "it is longer than its header says", err);
    return resample(l, samples, count, err);
}

/* Silence pushes the last samples out of the resampler. */
static bool finish(hr_listener *l, hr_error *err) {
    static const float silence[256];
    if (l->taken < l->media->samples)
        return hr_fail(err, HR_ERROR_FORMAT,
                       "the %s file is cut short or corrupt: it has %.2f of its %.2f seconds",
                       l->media->codec->name, (double)l->taken / l->media->rate,
                       (double)l->media->samples / l->media->rate);
    while (l->index < l->media->part_count)
        if (!resample(l, silence, HR_COUNT(silence), err)) return false;
    return true;
}

bool hr_sound_decode(const hr_media *media, float *features, uint8_t *scratch, hr_error *err) {
    hr_listener listener = {.media = media, .window = (float *)scratch, .features = features};
    if (media->rate != HR_MEL_RATE) {
        int status;
        listener.resampler = speex_resampler_init(1, media->rate, HR_MEL_RATE, QUALITY, &status);
        if (!listener.resampler) return refuse_resampling(status, err);
        speex_resampler_skip_zeros(listener.resampler);
    }
    bool ok = media->codec->read_sound(media, &listener, err) && finish(&listener, err);
    if (listener.resampler) speex_resampler_destroy(listener.resampler);
    return ok;
}
