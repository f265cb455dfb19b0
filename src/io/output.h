/* A file that appears under its name whole or not at all.
 *
 * It is written without a name, so a failure, a signal or kill -9 leaves nothing behind. Where the
 * file system has no unnamed files it is PATH.XXXXXX.part, which only a killed process leaves.
 * What was written is dropped from the page cache, but for the last HR_OUTPUT_CACHE bytes. */
#ifndef HR_IO_OUTPUT_H
#define HR_IO_OUTPUT_H

#include "base/base.h"

#define HR_OUTPUT_CACHE (16 * HR_MIB)

typedef struct hr_output hr_output;

/* Refuses a path that exists, unless it is a regular file and `replace` is set. Costs nothing, so
 * call it before any long work. */
hr_output *hr_output_create(const char *path, bool replace, hr_error *err);

/* Discards the file, unless it was finished. */
void hr_output_close(hr_output *output);

/* Fails if finishing would replace `input` under any name, or a model's file in that folder. */
bool hr_output_spare(const hr_output *output, const char *input, hr_error *err);

/* Fails unless the disk has room for a file of `bytes`, and claims that room where it can. */
bool hr_output_reserve(hr_output *output, uint64_t bytes, hr_error *err);

/* These append, without a buffer: gather small pieces first. */
bool hr_output_write(hr_output *output, const void *data, size_t bytes, hr_error *err);
bool hr_output_pad(hr_output *output, size_t alignment, hr_error *err); /* with zeros */

/* Writes over what was written before. */
bool hr_output_patch(hr_output *output, uint64_t offset, const void *data, size_t bytes,
                     hr_error *err);

uint64_t hr_output_bytes(const hr_output *output); /* written so far */

/* A path by which this process can read the file until it is finished or closed. */
const char *hr_output_draft(const hr_output *output);

/* Syncs the file and gives it its name. */
bool hr_output_finish(hr_output *output, hr_error *err);

#endif
