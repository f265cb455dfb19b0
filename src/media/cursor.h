/* An item's bytes, for libraries that want to read and seek. */
#ifndef HR_MEDIA_CURSOR_H
#define HR_MEDIA_CURSOR_H

#include <stdio.h>
#include <string.h>

#include "media/codec.h"

typedef struct hr_cursor {
    const uint8_t *bytes;
    int64_t size, at;
} hr_cursor;

/* Of the file without its leading tags. */
static inline hr_cursor hr_cursor_of(const hr_media *media) {
    size_t tags = HR_MIN(hr_id3_bytes(media->bytes, media->size), media->size);
    return (hr_cursor){.bytes = media->bytes + tags, .size = (int64_t)(media->size - tags)};
}

static inline int64_t hr_cursor_read(hr_cursor *cursor, void *out, int64_t size) {
    size = HR_MAX(HR_MIN(size, cursor->size - cursor->at), 0);
    memcpy(out, cursor->bytes + cursor->at, (size_t)size);
    cursor->at += size;
    return size;
}

/* Stops at either end. */
static inline int64_t hr_cursor_seek(hr_cursor *cursor, int64_t offset, int whence) {
    int64_t from = whence == SEEK_SET ? 0 : whence == SEEK_CUR ? cursor->at : cursor->size;
    return cursor->at = from + HR_MIN(HR_MAX(offset, -from), cursor->size - from);
}

#endif
