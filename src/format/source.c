#include "format/source.h"

#include <dirent.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>

#include "format/folder.h"
#include "format/gguf.h"
#include "format/json.h"
#include "format/pack.h"

static bool read_source(hr_source *source, hr_error *err) {
    struct stat status;
    if (stat(source->path, &status) != 0)
        return hr_fail(err, HR_ERROR_IO,
                       "cannot open %s: %m; give a GGUF file, a model folder or hf:ORG/REPO",
                       source->path);
    bool ok = S_ISDIR(status.st_mode) ? hr_folder_read(source, err)
                                      : hr_gguf_read(source, source->path, err);
    return ok && hr_contents_sort(source, err);
}

static bool find_pack(hr_source *source, const char *pack, hr_error *err) {
    bool wanted =
        !source->metadata_only && source->file_count && !(pack && strcasecmp(pack, "off") == 0);
    if (wanted && !hr_pack_attach(source, pack, err)) return false;
    return source->pack || !source->lacking.status ||
           hr_fail(err, HR_ERROR_FORMAT, "%s or, if it is dense-only, give its pack with --pack",
                   source->lacking.message);
}

static hr_source *open_source(const char *path, const char *pack, bool metadata_only,
                              hr_error *err) {
    hr_source *source = hr_alloc(1, sizeof *source, err);
    if (!source) return NULL;
    source->metadata_only = metadata_only;
    source->path = hr_copy_text(path, strlen(path), err);
    if (source->path && read_source(source, err) && find_pack(source, pack, err)) return source;
    hr_source_close(source);
    return NULL;
}

hr_source *hr_source_open(const char *path, hr_error *err) {
    return open_source(path, NULL, false, err);
}

hr_source *hr_source_open_packed(const char *path, const char *pack, hr_error *err) {
    return open_source(path, pack, false, err);
}

hr_source *hr_source_open_metadata(const char *path, hr_error *err) {
    return open_source(path, NULL, true, err);
}

void hr_source_close(hr_source *source) {
    if (!source) return;
    for (size_t i = 0; i < source->tensor_count; i++)
        free(source->tensors[i].name);
    for (size_t i = 0; i < source->file_count; i++)
        free(source->files[i].path);
    free(source->tensors);
    free(source->table.name);
    free(source->files);
    free(source->pack);
    hr_metadata_free(&source->metadata);
    json_decref(source->config);
    free(source->path);
    free(source);
}

static bool adopt_table(hr_source *source, const hr_source *other, hr_error *err) {
    const hr_raw_tensor *table = hr_contents_find(other, HR_GGUF_TABLE);
    if (!table)
        return hr_fail(err, HR_ERROR_FORMAT,
                       "%s holds no n-gram table (" HR_GGUF_TABLE
                       "); give --table the file or the shard that does",
                       other->path);
    source->table = *table;
    if (!(source->table.name = hr_copy_text(table->name, strlen(table->name), err))) return false;
    source->table.file = (uint16_t)source->file_count;
    return hr_contents_add_file(source, &(hr_input){other->path, -1, other->files->bytes}, 0, err);
}

bool hr_source_add_table(hr_source *source, const char *path, hr_error *err) {
    hr_source *other = hr_alloc(1, sizeof *other, err);
    bool ok = other && (other->path = hr_copy_text(path, strlen(path), err)) &&
              hr_gguf_read_alone(other, path, err) && hr_contents_sort(other, err) &&
              adopt_table(source, other, err);
    hr_source_close(other);
    return ok;
}

void hr_source_set_norms(hr_source *source, hr_norms norms) {
    source->norms = norms;
}

hr_format hr_source_format(const hr_source *source) {
    return source->format;
}

const char *hr_source_path(const hr_source *source) {
    return source->path;
}

uint32_t hr_source_file_count(const hr_source *source) {
    return (uint32_t)source->file_count;
}

const char *hr_source_file(const hr_source *source, uint32_t file, uint64_t *bytes) {
    if (bytes) *bytes = source->files[file].bytes;
    return source->files[file].path;
}

const char *hr_source_pack(const hr_source *source) {
    return source->pack ? source->files[source->pack->file].path : NULL;
}

hr_output *hr_source_output(const hr_source *source, const char *path, bool replace,
                            hr_error *err) {
    hr_output *output = hr_output_create(path, replace, err);
    bool ok = output && hr_output_spare(output, source->path, err);
    for (size_t file = 0; ok && file < source->file_count; file++)
        ok = hr_output_spare(output, source->files[file].path, err);
    if (ok) return output;
    hr_output_close(output);
    return NULL;
}

static bool look_in(const char *folder, int (*filter)(const struct dirent *entry),
                    bool (*take)(void *user, const char *path), void *user) {
    char path[PATH_MAX + NAME_MAX + 2];
    struct dirent **entries = NULL;
    int count = scandir(*folder ? folder : ".", &entries, filter, alphasort);
    bool taken = false;
    for (int i = 0; i < count; i++) {
        snprintf(path, sizeof path, "%s%s", folder, entries[i]->d_name);
        taken = taken || take(user, path);
        free(entries[i]);
    }
    free(entries);
    return taken;
}

bool hr_look_beside(const hr_source *source, int (*filter)(const struct dirent *entry),
                    bool (*take)(void *user, const char *path), void *user) {
    const char *first = source->files->path, *slash = strrchr(first, '/');
    int length = slash ? (int)(slash + 1 - first) : 0;
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%.*s", length, first);
    if (look_in(folder, filter, take, user)) return true;
    hr_shard_name shard;
    snprintf(folder, sizeof folder, "%.*s../", length, first);
    return hr_parse_shard_name(first, &shard) && look_in(folder, filter, take, user);
}

bool hr_source_text(const hr_source *source, const char *name, char **text, size_t *length,
                    hr_error *err) {
    *text = NULL;
    *length = 0;
    if (source->format == HR_FORMAT_GGUF) return true;
    char *path = hr_join_path(source->path, name, err);
    bool ok = path && hr_read_text(path, text, length, err);
    free(path);
    return ok;
}

bool hr_source_json(const hr_source *source, const char *name, json_t **json, hr_error *err) {
    *json = NULL;
    char *text;
    size_t length;
    if (!hr_source_text(source, name, &text, &length, err)) return false;
    if (!text) return true;
    char *path = hr_join_path(source->path, name, err);
    if (path) *json = hr_json_parse(text, length, path, err);
    free(path);
    free(text);
    return *json != NULL;
}
