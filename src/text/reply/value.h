/* Reads a value as models write it, and writes it as JSON.
 *
 * The input may end anywhere. What has been written by then is certain: more input only adds to it.
 * So a call streams by being read again from its start as it grows. */
#ifndef HR_REPLY_VALUE_H
#define HR_REPLY_VALUE_H

#include "text/reply/buffer.h"

enum { HR_MAX_VALUE_DEPTH = 64 };

/* The input is UTF-8, which never has these bytes; they stand for tokens. */
enum {
    HR_MARK_QUOTE = 0xFD, /* Gemma's <|"|> */
    HR_MARK_CLOSE = 0xFE, /* the marker that closes a call */
    HR_MARK_END = 0xFF,   /* the end of the turn */
};

/* A function that returns false has met either the end of the input or something malformed. */
typedef struct hr_scan {
    hr_span input;
    size_t at;
    bool starved;  /* it was the end of the input */
    hr_span close; /* how HR_MARK_CLOSE is spelled, for when a string holds it */
    hr_buffer *out;
} hr_scan;

/* The next byte, or -1 at the end. */
int hr_scan_peek(hr_scan *scan);
int hr_scan_peek_past_blanks(hr_scan *scan);

/* Steps over white space, and over `word` if that comes next. */
bool hr_scan_word(hr_scan *scan, const char *word);

/* Takes the text before the first of the bytes in `ends`, less the white space around it. */
bool hr_scan_until(hr_scan *scan, const char *ends, hr_span *text);

/* Besides JSON: Gemma's strings and bare keys, Python's quotes and constants, a trailing comma,
 * and line breaks within strings. With `bare`, any other word is a string. */
bool hr_scan_value(hr_scan *scan, bool bare);

/* Writes input as the inside of a JSON string. */
void hr_scan_write_text(const hr_scan *scan, hr_span text);
void hr_scan_write_string(const hr_scan *scan, hr_span text);

#endif
