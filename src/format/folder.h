/* Private to this room: finds the model in a folder. */
#ifndef HR_FORMAT_FOLDER_H
#define HR_FORMAT_FOLDER_H

#include "format/contents.h"

/* Fills the source from the folder at source->path: its safetensors, or else its one GGUF model. */
bool hr_folder_read(hr_source *source, hr_error *err);

#endif
