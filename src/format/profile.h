/* Strata's STRP files, which rank a model's experts by use. An expert is layer * experts + id. */
#ifndef HR_FORMAT_PROFILE_H
#define HR_FORMAT_PROFILE_H

#include "format/geometry.h"

/* All the model's experts, hottest first; those that the file leaves out come last. Free it. */
uint32_t *hr_profile_read(const char *path, const hr_geometry *g, hr_error *err);

/* The file's bytes for a ranking of all experts. Free them. */
uint8_t *hr_profile_encode(const uint32_t *ranked, const hr_geometry *g, size_t *bytes,
                           hr_error *err);

#endif
