/* Private to this room: reading the small parts of files that nobody has vouched for. */
#ifndef HR_FORMAT_FILE_H
#define HR_FORMAT_FILE_H

#include "base/base.h"

/* The most that is read of a header or a text file. Real ones reach about half of it. */
#define HR_MAX_HEADER (64 * HR_MIB)

/* These end the messages about a damaged file, and about one in an unsupported encoding. */
#define HR_FETCH_AGAIN "; download or convert it again"
#define HR_OTHER_RELEASE "; use a GGUF, BF16, affine MLX or block-scaled FP8 release of this model"

typedef struct hr_input {
    const char *path; /* the caller's */
    int fd;
    uint64_t bytes;
} hr_input;

/* Refuses all but regular files, and what a failed download leaves: nothing, a Git LFS pointer, a
 * web page. Turns read-ahead off, or it would pull weights into the page cache. */
bool hr_input_open(hr_input *input, const char *path, hr_error *err);
void hr_input_close(hr_input *input);
bool hr_input_read(const hr_input *input, uint64_t offset, void *out, size_t bytes, hr_error *err);

/* Always false: reports that the file ends before byte `needed`. */
bool hr_input_cut(const hr_input *input, uint64_t needed, hr_error *err);

/* A whole file, terminated, less any byte order mark. NULL if there is no such file. */
bool hr_read_text(const char *path, char **text, size_t *length, hr_error *err);

/* Release these with free. */
char *hr_copy_text(const char *text, size_t length, hr_error *err);
char *hr_join_path(const char *folder, const char *name, hr_error *err);

bool hr_path_is_absent(const char *path);
bool hr_ends_with(const char *name, const char *suffix); /* in either letter case */

/* Recognises STEM-00002-of-00005.EXTENSION. */
typedef struct hr_shard_name {
    size_t number_at; /* where the digits of `number` begin */
    uint32_t number, count;
} hr_shard_name;
enum { HR_SHARD_DIGITS = 5 };
bool hr_parse_shard_name(const char *path, hr_shard_name *out);

/* A little-endian integer of at most 8 bytes. */
static inline uint64_t hr_load_le(const uint8_t *bytes, size_t count) {
    uint64_t value = 0;
    while (count--)
        value = value << 8 | bytes[count];
    return value;
}

static inline void hr_store_le(uint8_t *bytes, uint64_t value, size_t count) {
    for (size_t i = 0; i < count; i++)
        bytes[i] = (uint8_t)(value >> 8 * i);
}

#endif
