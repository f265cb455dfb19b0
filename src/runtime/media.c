#include "runtime/model.h"

hr_media *hr_media_open(const hr_model *model, const void *bytes, size_t size,
                        const hr_media_options *options, hr_error *err) {
    return hr_media_create(&model->media, bytes, size, options, err);
}
