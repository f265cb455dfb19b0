/* Growing bytes. A failure to grow stays in the buffer, so a writer checks once, at its end. */
#ifndef HR_REPLY_BUFFER_H
#define HR_REPLY_BUFFER_H

#include "text/unicode.h"

#define HR_REPLACEMENT "\xef\xbf\xbd"

typedef struct hr_buffer {
    char *bytes;
    size_t length, capacity;
    bool failed;
} hr_buffer;

static inline void hr_buffer_add(hr_buffer *buffer, hr_span text) {
    size_t needed = buffer->length + text.length;
    if (needed > buffer->capacity && !hr_grow(&buffer->bytes, &buffer->capacity, needed, 1, NULL))
        buffer->failed = true;
    if (buffer->failed || !text.length) return;
    memcpy(buffer->bytes + buffer->length, text.bytes, text.length);
    buffer->length = needed;
}

static inline void hr_buffer_put(hr_buffer *buffer, int byte) {
    hr_buffer_add(buffer, (hr_span){&(char){(char)byte}, 1});
}

static inline hr_span hr_buffer_span(const hr_buffer *buffer) {
    return (hr_span){buffer->bytes ? buffer->bytes : "", buffer->length};
}

/* The white space of JSON, which is also all that frames a marker. */
static inline bool hr_is_blank(int byte) {
    return byte == ' ' || byte == '\n' || byte == '\t' || byte == '\r';
}

/* UTF-8 a byte at a time. A state is 0 between characters, and -1 once a byte is out of place;
 * else its low bits count the bytes to come and the rest narrow the next one (RFC 3629). */
static inline int hr_utf8_step(int state, uint8_t byte) {
    static const uint8_t least[] = {0x80, 0xA0, 0x80, 0x90, 0x80};
    static const uint8_t most[] = {0xBF, 0xBF, 0x9F, 0xBF, 0x8F};
    if (state) return byte >= least[state >> 2] && byte <= most[state >> 2] ? (state & 3) - 1 : -1;
    if (byte < 0x80) return 0;
    if (byte < 0xC2 || byte > 0xF4) return -1;
    if (byte < 0xE0) return 1;
    if (byte < 0xF0) return 2 | (byte == 0xE0) << 2 | (byte == 0xED) << 3;
    return 3 | (byte == 0xF0) * (3 << 2) | (byte == 0xF4) << 4;
}

#endif
