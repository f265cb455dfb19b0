#include "format/folder.h"

#include <dirent.h>
#include <stdlib.h>
#include <string.h>

#include "format/gguf.h"
#include "format/json.h"
#include "format/safetensors.h"

#define INDEX "model.safetensors.index.json"

/* Paths of files in one folder, sorted and distinct. */
typedef struct file_set {
    const char *folder;
    char **paths;
    size_t count, capacity;
} file_set;

static void clear_set(file_set *set) {
    for (size_t i = 0; i < set->count; i++)
        free(set->paths[i]);
    free(set->paths);
    *set = (file_set){.folder = set->folder};
}

static size_t place_in_set(const file_set *set, const char *path) {
    size_t low = 0, high = set->count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (strcmp(set->paths[middle], path) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static bool add_to_set(file_set *set, const char *name, hr_error *err) {
    if (set->count > HR_MAX_FILES)
        return hr_fail(err, HR_ERROR_UNSUPPORTED, "%s has more than %d shards; merge some of them",
                       set->folder, HR_MAX_FILES);
    if (!hr_grow(&set->paths, &set->capacity, set->count + 1, sizeof *set->paths, err))
        return false;
    char *path = hr_join_path(set->folder, name, err);
    if (!path) return false;
    size_t at = place_in_set(set, path);
    if (at < set->count && strcmp(set->paths[at], path) == 0) {
        free(path);
        return true;
    }
    memmove(set->paths + at + 1, set->paths + at, (set->count++ - at) * sizeof *set->paths);
    set->paths[at] = path;
    return true;
}

/* ---- What lies in the folder --------------------------------------------------------------- */

typedef enum file_kind {
    MODEL_SAFETENSORS,
    OTHER_SAFETENSORS, /* "consolidated" and "adapter" files: used only if there is nothing else */
    GGUF,
    PICKLE,
    FILE_KINDS
} file_kind;

static file_kind kind_of(const char *name) {
    if (name[0] == '.') return FILE_KINDS; /* macOS leaves "._NAME" beside each file it copies */
    if (hr_ends_with(name, ".safetensors"))
        return strncmp(name, "model", 5) == 0 ? MODEL_SAFETENSORS : OTHER_SAFETENSORS;
    if (hr_ends_with(name, ".bin") || hr_ends_with(name, ".pth")) return PICKLE;
    bool companion = strcasestr(name, "mmproj") || strncmp(name, "imatrix", 7) == 0 ||
                     hr_ends_with(name, "imatrix.gguf") || strncmp(name, "mtp-", 4) == 0;
    return hr_ends_with(name, ".gguf") && !companion ? GGUF : FILE_KINDS;
}

static bool list_folder(const char *folder, file_set found[FILE_KINDS], hr_error *err) {
    DIR *directory = opendir(folder);
    if (!directory)
        return hr_fail(err, HR_ERROR_IO, "cannot list %s: %m; check its permissions", folder);
    bool ok = true;
    for (const struct dirent *entry; ok && (entry = readdir(directory));) {
        file_kind kind = kind_of(entry->d_name);
        ok = kind == FILE_KINDS || add_to_set(&found[kind], entry->d_name, err);
    }
    closedir(directory);
    return ok;
}

static bool read_only_gguf(hr_source *source, const file_set *found, hr_error *err) {
    const char *first = found->paths[0];
    hr_shard_name name, other;
    bool split = hr_parse_shard_name(first, &name);
    for (size_t i = 1; i < found->count; i++)
        if (!split || !hr_parse_shard_name(found->paths[i], &other) || other.count != name.count ||
            other.number_at != name.number_at ||
            strncmp(first, found->paths[i], name.number_at) != 0)
            return hr_fail(err, HR_ERROR_UNSUPPORTED,
                           "%s holds several GGUF models; name one, such as %s", source->path,
                           first);
    return hr_gguf_read(source, first, err);
}

/* ---- The index ----------------------------------------------------------------------------- */

static bool visit_index_entry(void *set, const char *tensor, hr_json_walk *walk) {
    json_t *value = hr_json_walk_value(walk);
    if (!value) return false;
    const char *name = json_string_value(value);
    bool inside = name && name[0] != '/' && !strstr(name, "../") && strlen(name) <= HR_MAX_NAME;
    bool ok = inside ? add_to_set(set, name, walk->err)
                     : hr_fail(walk->err, HR_ERROR_FORMAT,
                               "%s does not name a file inside the model's folder for tensor "
                               "%.255s" HR_FETCH_AGAIN,
                               walk->path, tensor);
    json_decref(value);
    return ok;
}

static bool visit_index(void *set, const char *key, hr_json_walk *walk) {
    if (strcmp(key, "weight_map") == 0) return hr_json_walk_object(walk, visit_index_entry, set);
    json_t *unused = hr_json_walk_value(walk);
    bool ok = unused != NULL;
    json_decref(unused);
    return ok;
}

/* Takes only the names of files from the index: their own headers say what they hold. */
static bool read_index(file_set *listed, hr_error *err) {
    char *path = hr_join_path(listed->folder, INDEX, err), *text = NULL;
    size_t length;
    bool ok = path && hr_read_text(path, &text, &length, err);
    if (text)
        ok = hr_json_walk_object(&(hr_json_walk){text, text + length, path, err}, visit_index,
                                 listed);
    free(text);
    free(path);
    return ok;
}

/* Some converters copy the original model's index beside shards of their own. */
static bool is_stale(const file_set *listed) {
    for (size_t i = 0; i < listed->count; i++)
        if (!hr_path_is_absent(listed->paths[i])) return false;
    return true;
}

/* ---- Hugging Face and MLX folders ---------------------------------------------------------- */

static bool read_config(hr_source *source, hr_error *err) {
    if (!hr_source_json(source, "config.json", &source->config, err)) return false;
    if (!source->config)
        return hr_fail(err, HR_ERROR_IO, "%s has no config.json; download it beside the weights",
                       source->path);
    if (!json_is_object(source->config))
        return hr_fail(err, HR_ERROR_FORMAT, "%s: config.json is not a JSON object" HR_FETCH_AGAIN,
                       source->path);
    if (json_is_object(json_object_get(source->config, "quantization"))) {
        source->format = HR_FORMAT_MLX;
        return true;
    }
    const json_t *scheme = json_object_get(source->config, "quantization_config");
    const char *method = json_string_value(json_object_get(scheme, "quant_method"));
    if (method && strcmp(method, "fp8") != 0)
        return hr_fail(err, HR_ERROR_UNSUPPORTED,
                       "%s is quantised with %.40s, which is not supported" HR_OTHER_RELEASE,
                       source->path, method);
    return true;
}

static bool read_shards(hr_source *source, const file_set *set, hr_error *err) {
    for (size_t i = 0; i < set->count; i++) {
        hr_shard_name name;
        if (hr_path_is_absent(set->paths[i]))
            return hr_fail(err, HR_ERROR_IO, "shard %s is missing; download it into that folder",
                           set->paths[i]);
        if (hr_parse_shard_name(set->paths[i], &name) && name.count > set->count)
            return hr_fail(err, HR_ERROR_IO,
                           "a shard is missing: %s holds %zu of %u; download the rest",
                           source->path, set->count, name.count);
        if (!hr_safetensors_read(source, set->paths[i], err)) return false;
    }
    return true;
}

static bool read_safetensors(hr_source *source, const file_set *found, hr_error *err) {
    file_set listed = {.folder = source->path};
    bool ok = read_config(source, err) && read_index(&listed, err) &&
              read_shards(source, is_stale(&listed) ? found : &listed, err);
    clear_set(&listed);
    return ok;
}

static bool read_found(hr_source *source, const file_set found[FILE_KINDS], hr_error *err) {
    const file_set *weights = &found[MODEL_SAFETENSORS];
    if (!weights->count) weights = &found[OTHER_SAFETENSORS];
    if (!weights->count && found[GGUF].count) return read_only_gguf(source, &found[GGUF], err);
    if (source->metadata_only) return true;
    if (weights->count) return read_safetensors(source, weights, err);
    if (found[PICKLE].count)
        return hr_fail(err, HR_ERROR_UNSUPPORTED,
                       "%s is a PyTorch pickle, which is not read; get the model as safetensors "
                       "or GGUF",
                       found[PICKLE].paths[0]);
    return hr_fail(err, HR_ERROR_IO,
                   "%s holds no .safetensors or .gguf model; give the folder with the weights, or "
                   "download them",
                   source->path);
}

bool hr_folder_read(hr_source *source, hr_error *err) {
    source->format = HR_FORMAT_HF;
    file_set found[FILE_KINDS];
    for (size_t i = 0; i < FILE_KINDS; i++)
        found[i] = (file_set){.folder = source->path};
    bool ok = list_folder(source->path, found, err) && read_found(source, found, err);
    for (size_t i = 0; i < FILE_KINDS; i++)
        clear_set(&found[i]);
    return ok;
}
