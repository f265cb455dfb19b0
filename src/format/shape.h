/* Private to this room: from settings to a geometry. Faults are left in the settings. */
#ifndef HR_FORMAT_SHAPE_H
#define HR_FORMAT_SHAPE_H

#include "format/settings.h"

enum {
    HR_MAX_WIDTH = 1 << 15,
    HR_MAX_FFN_WIDTH = 1 << 18,
    HR_MAX_VOCABULARY = 1 << 22,
    HR_MAX_CONTEXT = 1 << 27,
};

/* Fills all but what the tensors decide: tied_head, and a GGUF's vocabulary and mixers. */
void hr_read_geometry(hr_settings *settings, hr_geometry *geometry);

/* Fills the attention's rope_* from its head size, and lengthens the context under YaRN. */
void hr_read_rope(hr_settings *settings, hr_geometry *geometry);

#endif
