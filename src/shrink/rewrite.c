#include "shrink/rewrite.h"

hr_type hr_kept_type(const hr_listed *tensor) {
    hr_type stored = tensor->first.layout.type;
    return hr_types[stored].gguf_id >= 0 ? stored : HR_F16;
}
