/* What the expert cache has seen: where each expert is, how often it was chosen, and a profile. */
#include <stdlib.h>

#include "format/profile.h"
#include "runtime/model.h"

void hr_model_get_experts(const hr_model *model, uint8_t *tiers, uint64_t *uses) {
    const hr_geometry *g = model->geometry;
    for (size_t i = 0; i < (size_t)g->layers * g->experts; i++) {
        uint64_t count;
        bool held = hr_cache_holds(model->store.cache, i, &count);
        bool lifted = model->store.vram && hr_vram_table(model->store.vram)[i];
        if (tiers) tiers[i] = lifted ? HR_TIER_VRAM : held ? HR_TIER_RAM : HR_TIER_DISK;
        if (uses) uses[i] = count;
    }
}

static int by_use(const void *left, const void *right, void *cache) {
    uint32_t a = *(const uint32_t *)left, b = *(const uint32_t *)right;
    uint64_t uses_a, uses_b;
    hr_cache_holds(cache, a, &uses_a);
    hr_cache_holds(cache, b, &uses_b);
    if (uses_a != uses_b) return uses_a > uses_b ? -1 : 1;
    return (a > b) - (a < b);
}

static bool write_profile(const hr_model *model, hr_output *output, hr_error *err) {
    const hr_geometry *g = model->geometry;
    size_t count = (size_t)g->layers * g->experts, bytes;
    uint32_t *ranked = hr_alloc(count, sizeof *ranked, err);
    if (!ranked) return false;
    for (uint32_t i = 0; i < count; i++)
        ranked[i] = i;
    qsort_r(ranked, count, sizeof *ranked, by_use, model->store.cache);
    uint8_t *file = hr_profile_encode(ranked, g, &bytes, err);
    bool ok = file && hr_output_write(output, file, bytes, err) && hr_output_finish(output, err);
    free(file);
    free(ranked);
    return ok;
}

bool hr_model_save_profile(const hr_model *model, const char *path, bool replace, hr_error *err) {
    if (!model->geometry->experts)
        return hr_fail(err, HR_ERROR_UNSUPPORTED, "%s is dense, so it has no experts to profile",
                       hr_source_path(model->source));
    hr_output *output = hr_source_output(model->source, path, replace, err);
    bool ok = output && write_profile(model, output, err);
    hr_output_close(output);
    return ok;
}
