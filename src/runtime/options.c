#include "runtime/options.h"

#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "base/machine.h"
#include "base/pool.h"
#include "runtime/model.h"

enum { MAX_BATCH = 1 << 15, MAX_SESSIONS = 1024 };

bool hr_choose(const char *flag, const char *value, const char *const *names, const char *advice,
               int *index, hr_error *err) {
    for (*index = 0; names[*index]; ++*index)
        if (!value || strcasecmp(value, names[*index]) == 0) return true;
    return hr_fail(err, HR_ERROR_ARGUMENT, "%s cannot be \"%s\"; use %s", flag, value, advice);
}

static bool at_most(const char *flag, uint32_t value, uint32_t most, hr_error *err) {
    return value <= most || hr_fail(err, HR_ERROR_ARGUMENT, "%s is at most %u", flag, most);
}

static bool find_kv_type(const char *name, size_t length, hr_kv_type *type) {
    for (*type = 0; *type < HR_KV_TYPES; ++*type)
        if (strlen(hr_kv_infos[*type].name) == length &&
            strncasecmp(name, hr_kv_infos[*type].name, length) == 0)
            return true;
    return false;
}

static bool choose_kv(hr_model *model, const char *text, hr_error *err) {
    hr_kv_types *kv = &model->kv;
    size_t comma = strcspn(text, ",");
    const char *values = text[comma] ? text + comma + 1 : text;
    if (!find_kv_type(text, comma, &kv->keys) || !find_kv_type(values, strlen(values), &kv->values))
        return hr_fail(err, HR_ERROR_ARGUMENT,
                       "--kv cannot be \"%s\"; use f16, f32, q8, tq4, tq3 or tq2, or one for keys "
                       "and one for values, like q8,tq4",
                       text);
    snprintf(model->kv_name, sizeof model->kv_name, kv->keys == kv->values ? "%s" : "%s,%s",
             hr_kv_infos[kv->keys].name, hr_kv_infos[kv->values].name);
    return true;
}

bool hr_choose_device(const hr_model_options *o, hr_device *chosen, hr_error *err) {
    static const char *const devices[] = {"auto", "cpu", "cuda", NULL};
    int index;
    bool ok = hr_choose("--device", o->device, devices, "auto, cpu or cuda", &index, err);
    *chosen = (hr_device)index;
    return ok;
}

bool hr_keep_to_cpu(hr_model_options *o, const char *work, hr_error *err) {
    hr_device chosen;
    if (!hr_choose_device(o, &chosen, err)) return false;
    o->device = "cpu";
    return chosen != HR_ON_CUDA ||
           hr_fail(err, HR_ERROR_UNSUPPORTED, "%s runs on the CPU alone; drop --device cuda", work);
}

bool hr_choose_reader(const hr_model_options *o, hr_reader_kind *kind, hr_error *err) {
    static const char *const readers[] = {"auto", "uring", "pread", NULL};
    int index;
    bool ok = hr_choose("--reader", o->reader, readers, "auto, uring or pread", &index, err);
    *kind = (hr_reader_kind)index;
    return ok;
}

static bool check_drafting(hr_drafting *drafting, const hr_model_options *o, hr_error *err) {
    static const char *const modes[] = {"auto", "off", "lookup", "mtp", NULL};
    static const uint32_t usual_length[] = {7, 0, 7, 2};
    int mode;
    if (!hr_choose("--draft", o->draft, modes, "auto, off, lookup or mtp", &mode, err) ||
        !at_most("--draft-max", o->draft_max, HR_MAX_DRAFT, err))
        return false;
    drafting->mode = (hr_draft_mode)mode;
    drafting->most = o->draft_max && mode != HR_DRAFT_OFF ? o->draft_max : usual_length[mode];
    /* Under a routing bias, a draft's length changes the cache and so the tokens. */
    drafting->timed = o->route_bias == 0 && o->route_top_bias == 0;
    return true;
}

bool hr_take_options(hr_model *model, const hr_model_options *o, hr_error *err) {
    if (!choose_kv(model, o->kv ? o->kv : "f16", err) ||
        !hr_choose_reader(o, &model->reader, err) ||
        !at_most("--threads", o->threads, HR_MAX_THREADS, err) ||
        !at_most("--ctx", o->context, HR_MAX_CONTEXT, err) ||
        !at_most("--batch", o->batch, MAX_BATCH, err) ||
        !at_most("--parallel", o->sessions, MAX_SESSIONS, err))
        return false;
    model->threads = o->threads ? o->threads : hr_usable_cores("");
    model->buffered = o->buffered;
    model->progress = o->progress;
    model->progress_user = o->progress_user;
    return check_drafting(&model->drafting, o, err);
}

bool hr_amend_source(hr_source *source, const hr_model_options *o, hr_error *err) {
    static const char *const names[] = {"auto", "raw", "shifted", NULL};
    int norms;
    if (!hr_choose("--norms", o->norms, names, "auto, raw or shifted", &norms, err)) return false;
    hr_source_set_norms(source, (hr_norms)norms);
    return !o->table || hr_source_add_table(source, o->table, err);
}
