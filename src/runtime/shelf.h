/* The cache directory: the segments of a prefix tree, one a file.
 *
 * A file's name holds its key, its parent's and where it ends, and its mtime is its last use. The
 * directory is the only index, so any number of processes and models can share it.
 *   1. A file appears whole, by a rename, and never changes. Reading takes no lock.
 *   2. Only the holder of the directory's lock adds a file, and it makes room first.
 *   3. A segment is added after its parent and evicted before it.
 */
#ifndef HR_RUNTIME_SHELF_H
#define HR_RUNTIME_SHELF_H

#include "runtime/saved.h"

typedef struct hr_shelf {
    hr_model *model;
    hr_key
        identity; /* the root of the tree: with a directory, the same for all copies of a model */
    char *path;   /* NULL if there is no directory */
    int fd;
    uint64_t quota, bytes; /* as of the last look */
} hr_shelf;

/* What a file's name and times say. */
typedef struct hr_label {
    hr_key parent, key;
    uint32_t end; /* the length of the sequence after the segment */
    bool shared;  /* a prefix that several prompts began with */
    uint64_t used;
} hr_label;

/* Nanoseconds on the clock of files. */
uint64_t hr_shelf_now(void);

/* A quota of 0 selects the default. Close the shelf even if this fails. */
bool hr_shelf_open(hr_shelf *shelf, hr_model *model, const char *path, uint64_t quota,
                   hr_error *err);
void hr_shelf_close(hr_shelf *shelf);

/* The longest start, of at most `count` tokens, that the files can restore, and its last segment.
 */
uint32_t hr_shelf_find(hr_shelf *shelf, const hr_token *tokens, uint32_t count, hr_label *last);

/* Reads the segment of that label, and sets label->shared. A damaged file is deleted. */
bool hr_shelf_read(const hr_shelf *shelf, hr_label *label, const hr_segment *segment,
                   hr_error *err);

/* Stores the segments of a sequence, first to last, as far as less recent ones can make room. If
 * the last has no time of use, its file only becomes the first to go. */
bool hr_shelf_store(hr_shelf *shelf, const hr_label *labels, const hr_segment *segments,
                    size_t count, hr_error *err);

#endif
