#include "text/reply/prose.h"

static void drop(hr_buffer *held, size_t length) {
    if (!length) return;
    held->length -= length;
    memmove(held->bytes, held->bytes + length, held->length);
}

static void release(hr_prose *prose, size_t length) {
    if (length) prose->receive(prose->user, prose->piece, prose->held.bytes, length);
    drop(&prose->held, length);
}

static size_t without_final_blanks(const hr_buffer *held, size_t length) {
    while (length && hr_is_blank(held->bytes[length - 1]))
        length--;
    return length;
}

static size_t stop_count(const hr_prose *prose) {
    return prose->piece == HR_PIECE_TEXT ? json_array_size(prose->stops) : 0;
}

/* The string that is complete first wins, so the place where tokens part does not matter. */
static bool find_stop(hr_prose *prose, size_t from) {
    hr_buffer *held = &prose->held;
    for (size_t end = from + 1; end <= held->length; end++)
        for (size_t i = 0; i < stop_count(prose); i++) {
            hr_span stop = hr_json_span(json_array_get(prose->stops, i));
            if (stop.length > end ||
                memcmp(held->bytes + end - stop.length, stop.bytes, stop.length) != 0)
                continue;
            held->length = end - stop.length;
            prose->stop = (uint32_t)i;
            return true;
        }
    return false;
}

/* How many held bytes can be no part of a stop string. */
static size_t before_any_stop(const hr_prose *prose) {
    const hr_buffer *held = &prose->held;
    size_t certain = held->length;
    for (size_t i = 0; i < stop_count(prose); i++) {
        hr_span stop = hr_json_span(json_array_get(prose->stops, i));
        for (size_t at = held->length - HR_MIN(held->length, stop.length); at < certain; at++)
            if (!memcmp(held->bytes + at, stop.bytes, held->length - at)) certain = at;
    }
    return certain;
}

/* Drops the label and the white space that open a part. False while more of them may come. */
static bool begin(hr_prose *prose) {
    hr_buffer *held = &prose->held;
    size_t length = strlen(prose->label), blanks = 0;
    if (length && !memcmp(held->bytes, prose->label, HR_MIN(length, held->length))) {
        if (held->length < length) return false;
        drop(held, length);
    }
    prose->label = "";
    while (blanks < held->length && hr_is_blank(held->bytes[blanks]))
        blanks++;
    drop(held, blanks);
    prose->begun = held->length > 0;
    return prose->begun;
}

void hr_prose_add(hr_prose *prose, hr_span text) {
    if (prose->stopped || !text.length) return;
    hr_buffer *held = &prose->held;
    size_t old = prose->begun ? held->length : 0;
    hr_buffer_add(held, text);
    if (held->failed || (!prose->begun && !begin(prose))) return;
    prose->stopped = find_stop(prose, old);
    size_t certain = prose->stopped ? held->length : before_any_stop(prose);
    release(prose,
            prose->framed && !prose->stopped ? without_final_blanks(held, certain) : certain);
}

void hr_prose_turn(hr_prose *prose, hr_piece piece, const char *label) {
    if (prose->begun) release(prose, without_final_blanks(&prose->held, prose->held.length));
    prose->held.length = 0;
    prose->piece = piece;
    prose->label = label;
    prose->begun = false;
}

void hr_prose_end(hr_prose *prose) {
    if (prose->piece == HR_PIECE_TEXT) release(prose, prose->held.length);
    hr_prose_turn(prose, HR_PIECE_TEXT, "");
}
