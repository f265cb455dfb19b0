/* Private to this room: the safetensors reader. */
#ifndef HR_FORMAT_SAFETENSORS_H
#define HR_FORMAT_SAFETENSORS_H

#include "format/contents.h"

/* Adds one file and its tensors to the source. */
bool hr_safetensors_read(hr_source *source, const char *path, hr_error *err);

#endif
