/* Saved state: a segment of a sequence in a file, which only the model that wrote it will read.
 *
 * A saved session is one segment, and a cache directory is full of them. docs/conversations.md has
 * the layout.
 */
#ifndef HR_RUNTIME_SAVED_H
#define HR_RUNTIME_SAVED_H

#include "backend/backend.h"
#include "runtime/identity.h"

static inline hr_key hr_key_after(hr_key key, const hr_token *tokens, size_t count) {
    return hr_key_extend(key, tokens, count * sizeof *tokens);
}

static inline size_t hr_common_prefix(const hr_token *a, const hr_token *b, size_t most) {
    size_t length = 0;
    while (length < most && a[length] == b[length])
        length++;
    return length;
}

/* Tokens that start at the edge of a page, and the state that they added. */
typedef struct hr_segment {
    hr_key parent; /* names the tokens before */
    hr_token *tokens;
    uint32_t count;
    hr_page **pages;    /* as many as hr_pages_for says */
    uint8_t *recurrent; /* after the last token, or NULL */
} hr_segment;

uint64_t hr_segment_file_bytes(const hr_backend *backend, const hr_segment *segment);

/* Only its owner can read the file: the tokens are a conversation. */
bool hr_segment_write(const hr_model *model, hr_key identity, const hr_segment *segment,
                      const char *path, hr_error *err);

/* Fills the tokens and whatever pages and recurrent state the segment has room for; with neither,
 * the checksum goes unchecked. A file of another parent or count is an HR_ERROR_FORMAT. */
bool hr_segment_read(const hr_model *model, hr_key identity, const hr_segment *segment,
                     const char *path, hr_error *err);

#endif
