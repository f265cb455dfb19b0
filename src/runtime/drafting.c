#include "runtime/drafting.h"

#include <dirent.h>
#include <string.h>

#include "runtime/model.h"

void hr_drafting_close(hr_drafting *drafting) {
    hr_catalogue_close(drafting->catalogue);
    hr_source_close(drafting->source);
    drafting->catalogue = NULL;
    drafting->source = NULL;
}

static bool open_file(hr_drafting *drafting, const char *path, hr_error *err) {
    return (drafting->source = hr_source_open(path, err)) &&
           (drafting->catalogue = hr_catalogue_open_drafter(drafting->source, err));
}

static int is_mtp_file(const struct dirent *entry) {
    const char *ending = strrchr(entry->d_name, '.');
    return strncmp(entry->d_name, "mtp-", 4) == 0 && ending && strcmp(ending, ".gguf") == 0;
}

/* Nobody asked for these files, so one that is unsound or for another model is passed over. */
static bool try_file(void *user, const char *path) {
    hr_model *model = user;
    hr_drafting *drafting = &model->drafting;
    if (!open_file(drafting, path, NULL) || !hr_mtp_fits(&model->network, drafting->catalogue))
        hr_drafting_close(drafting);
    return drafting->catalogue;
}

bool hr_drafting_open(hr_model *model, const char *path, hr_error *err) {
    hr_drafting *drafting = &model->drafting;
    if (drafting->mode == HR_DRAFT_OFF || drafting->mode == HR_DRAFT_LOOKUP)
        return !path || hr_fail(err, HR_ERROR_ARGUMENT, "--draft-model needs --draft auto or mtp");
    if (path && !open_file(drafting, path, err)) return false;
    bool has_own = hr_mtp_fits(&model->network, model->catalogue);
    if (!path && !has_own && model->network.family->mtp)
        hr_look_beside(model->source, is_mtp_file, try_file, model);
    if (!has_own && !drafting->catalogue && drafting->mode == HR_DRAFT_AUTO) return true;

    hr_builder b = {.catalogue = drafting->catalogue ? drafting->catalogue : model->catalogue,
                    .geometry = model->geometry,
                    .store = &model->store,
                    .weights = &model->store.weights};
    if (!drafting->source ||
        hr_store_add_files(&model->store, drafting->source, &b.first_file, &b.error))
        (hr_catalogue_geometry(b.catalogue)->target_width ? hr_declare_assistant
                                                          : hr_declare_mtp)(&model->network, &b);
    if (b.error.status != HR_OK && err) *err = b.error;
    return b.error.status == HR_OK;
}
