#include "runtime/model.h"

hr_media *hr_media_open(const hr_model *model, const void *bytes, size_t size,
                        const hr_media_options *options, hr_error *err) {
    hr_media_options taken = HR_INIT(hr_media_options);
    if (options && !hr_take_sized(&taken, options, "hr_media_options", err)) return NULL;
    hr_media_kind kind = hr_media_kind_of(bytes, size);
    if (kind == HR_MEDIA_ANY ||
        hr_towers_have(&model->towers, kind == HR_MEDIA_IMAGE ? HR_VISION : HR_AUDIO, err))
        return hr_media_create(&model->media, bytes, size, &taken, err);
    if (taken.name) hr_prefix_error(err, "%s", taken.name);
    return NULL;
}
