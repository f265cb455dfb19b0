/* Chooses the files that make up a model. The same steps download them, or check the cache.
 *
 * Weights come last, so a snapshot that has all of them has everything that text needs. */
#include "hub/repo.h"

#include "terminal.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#define INDEX "model.safetensors.index.json"

enum { SHARD_DIGITS = 5, SHARD_MARK = sizeof "00001-of-00003" - 1, MAX_INDEX_MIB = 64 };

static const char *const companions[] = {
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
};

/* The member of an object that follows `name`, or its first if that is NULL. */
static const char *next_name(json_t *object, const char *name) {
    void *at = name ? json_object_iter_next(object, json_object_key_to_iter(name))
                    : json_object_iter(object);
    return json_object_iter_key(at);
}

static bool has_extension(const char *name, const char *extension) {
    const char *dot = strrchr(name, '.');
    return dot && !strcasecmp(dot, extension);
}

static bool require(hr_repo *repo, const char *name, hr_error *err) {
    bool found;
    if (!hr_repo_obtain(repo, name, &found, err)) return false;
    if (!found && !repo->online) return fail(err, "the cache lacks %s of %s", name, repo->name);
    return found || fail(err, "%s has no file %s; check both names", repo->name, name);
}

/* ---- Shards -------------------------------------------------------------------------------- */

/* Where the first number of NAME-00001-of-00003.EXTENSION starts, or 0 for another name. */
static size_t shard_number_at(const char *name) {
    const char *dot = strrchr(name, '.');
    if (!dot || dot - name <= SHARD_MARK) return 0;
    const char *mark = dot - SHARD_MARK;
    bool split = mark[-1] == '-' && strspn(mark, "0123456789") == SHARD_DIGITS &&
                 !strncmp(mark + SHARD_DIGITS, "-of-", 4) &&
                 strspn(dot - SHARD_DIGITS, "0123456789") == SHARD_DIGITS;
    return split ? (size_t)(mark - name) : 0;
}

static bool is_later_shard(const char *name) {
    size_t at = shard_number_at(name);
    return at && strtoul(name + at, NULL, 10) > 1;
}

static bool require_with_shards(hr_repo *repo, const char *name, hr_error *err) {
    size_t at = shard_number_at(name);
    unsigned long count = at ? strtoul(name + at + SHARD_MARK - SHARD_DIGITS, NULL, 10) : 0;
    bool ok = true;
    for (unsigned long number = 1; ok && number <= count; number++) {
        char *shard = hr_cli_format("%.*s%05lu%s", (int)at, name, number, name + at + SHARD_DIGITS);
        ok = require(repo, shard, err);
        free(shard);
    }
    return ok && require(repo, name, err);
}

/* ---- GGUF files ---------------------------------------------------------------------------- */

/* Whether `tag`, such as Q4_K_M, ends the name's stem and is a whole word there. */
static bool has_tag(const char *name, const char *tag) {
    size_t at = shard_number_at(name), length = strlen(tag);
    size_t stem = at ? at - 1 : (size_t)(strrchr(name, '.') - name);
    return stem >= length && !strncasecmp(name + stem - length, tag, length) &&
           (stem == length || strchr("-._/", name[stem - length - 1]));
}

static bool is_gguf_model(const char *name, const char *tag) {
    const char *slash = strrchr(name, '/'), *base = slash ? slash + 1 : name;
    bool companion = strcasestr(base, "mmproj") || !strncmp(base, "imatrix", 7) ||
                     strstr(base, "imatrix.gguf") || !strncmp(base, "mtp-", 4);
    return has_extension(name, ".gguf") && !companion && !is_later_shard(name) &&
           (!tag || has_tag(name, tag));
}

static size_t count_ggufs(const hr_repo *repo, const char *tag, const char **last) {
    size_t count = 0;
    for (const char *name = NULL; (name = next_name(repo->files, name));) {
        if (!is_gguf_model(name, tag)) continue;
        *last = name;
        count++;
    }
    return count;
}

static void print_choices(const hr_repo *repo, const char *tag) {
    if (!repo->online) return;
    for (const char *name = NULL; (name = next_name(repo->files, name));) {
        if (is_gguf_model(name, tag)) hr_terminal_note("  %s:%s", repo->name, name);
    }
}

/* `choice` is a file's name, a tag, or NULL for the only model. */
static bool choose_file(const hr_repo *repo, const char *choice, const char **name, hr_error *err) {
    *name = choice;
    if (!repo->files && !(choice && strchr(choice, '.')))
        return fail(err,
                    "found no model in %s, and the hub lists no files; check the name, or "
                    "give a file's whole name: %s:FILE.gguf",
                    repo->name, repo->name);
    if (!repo->files || (choice && json_object_get(repo->files, choice))) return true;
    size_t count = count_ggufs(repo, choice, name);
    if (count == 1) return true;
    print_choices(repo, count ? choice : NULL);
    if (count)
        return fail_usage(err, "%s has %zu GGUF models%s; name one, as in %s:%s", repo->name, count,
                          choice ? " that match" : "", repo->name, *name);
    if (!repo->online) return fail(err, "the cache lacks that model of %s", repo->name);
    if (choice) return fail(err, "%s has no file or type %s; check the name", repo->name, choice);
    return fail(err,
                "%s has neither GGUF files nor safetensors with a config.json; choose "
                "another release of the model",
                repo->name);
}

/* ---- Towers -------------------------------------------------------------------------------- */

/* Other families' towers would be a download in vain. The architecture is a GGUF file's first key.
 */
static bool is_gemma(const hr_repo *repo, const char *name) {
    static const char value[] = "\6\0\0\0\0\0\0\0gemma4";
    char *path = hr_repo_file_path(repo, name), start[4096];
    FILE *file = fopen(path, "rbe");
    size_t size = file ? fread(start, 1, sizeof start, file) : 0;
    if (file) fclose(file);
    free(path);
    return memmem(start, size, value, sizeof value - 1);
}

/* 0 for a file that is no mmproj, or lies neither in the model's folder nor above it. */
static size_t merit(const char *name, const char *model) {
    static const char *const tags[] = {"F32", "Q8_0", "BF16", "F16"};
    const char *slash = strrchr(name, '/');
    size_t folder = slash ? (size_t)(slash + 1 - name) : 0, rank = COUNT(tags);
    if (!has_extension(name, ".gguf") || !strcasestr(name + folder, "mmproj") ||
        strncmp(name, model, folder) != 0)
        return 0;
    while (rank && !has_tag(name, tags[rank - 1]))
        rank--;
    return 1 + rank + folder * (COUNT(tags) + 1);
}

static bool require_mmproj(hr_repo *repo, const char *model, hr_error *err) {
    if (!repo->online || repo->without_mmproj || !is_gemma(repo, model)) return true;
    const char *best = "";
    for (const char *name = NULL; (name = next_name(repo->files, name));) {
        if (merit(name, model) > merit(best, model)) best = name;
    }
    return !*best || require(repo, best, err);
}

/* ---- Folders ------------------------------------------------------------------------------- */

/* Adds the files that the index names to `shards`. */
static bool read_index(const hr_repo *repo, json_t *shards, hr_error *err) {
    char *path = hr_repo_file_path(repo, INDEX);
    struct stat status;
    bool small = stat(path, &status) == 0 && status.st_size <= MAX_INDEX_MIB << 20;
    json_t *index = small ? json_load_file(path, 0, NULL) : NULL;
    json_t *map = json_object_get(index, "weight_map");
    bool ok = json_object_size(map) > 0;
    for (const char *tensor = NULL; (tensor = next_name(map, tensor));) {
        const char *shard = json_string_value(json_object_get(map, tensor));
        ok = ok && hr_repo_is_safe_path(shard) && json_object_set(shards, shard, json_null()) == 0;
    }
    if (!ok)
        hr_cli_set_error(err, HR_ERROR_FORMAT,
                         "%s is corrupt, over %d MiB, or names files outside its folder; choose "
                         "another release of the model",
                         path, MAX_INDEX_MIB);
    json_decref(index);
    free(path);
    return ok;
}

/* With no index, the weights are this file and its shards. */
static const char *first_safetensors(const hr_repo *repo) {
    const char *other = NULL;
    for (const char *name = NULL; (name = next_name(repo->files, name));) {
        if (!has_extension(name, ".safetensors") || strchr(name, '/')) continue;
        if (!strncmp(name, "model", 5)) return name;
        other = name;
    }
    return repo->files ? other : "model.safetensors";
}

/* Some converters copy the original model's index beside shards of their own. */
static bool is_stale(const hr_repo *repo, json_t *shards) {
    for (const char *name = NULL; (name = next_name(shards, name));) {
        if (!repo->files || json_object_get(repo->files, name)) return false;
    }
    return true;
}

static bool require_weights(hr_repo *repo, hr_error *err) {
    json_t *shards = hr_cli_need(json_object());
    bool indexed;
    bool ok =
        hr_repo_obtain(repo, INDEX, &indexed, err) && (!indexed || read_index(repo, shards, err));
    const char *first = first_safetensors(repo);
    if (first && is_stale(repo, shards)) {
        ok = ok && require_with_shards(repo, first, err);
    } else {
        for (const char *name = NULL; (name = next_name(shards, name));) {
            ok = ok && require(repo, name, err);
        }
    }
    json_decref(shards);
    return ok;
}

static bool require_folder(hr_repo *repo, hr_error *err) {
    /* Other programs may have fetched the weights alone. */
    if (!repo->online && !require(repo, "tokenizer.json", err)) return false;
    for (size_t i = 0; i < COUNT(companions); i++) {
        bool found;
        if (!hr_repo_obtain(repo, companions[i], &found, err)) return false;
    }
    return require_weights(repo, err);
}

char *hr_repo_obtain_model(hr_repo *repo, const char *choice, hr_error *err) {
    bool folder = !choice && (first_safetensors(repo) || json_object_get(repo->files, INDEX));
    if (folder && !hr_repo_obtain(repo, "config.json", &folder, err)) return NULL;
    const char *name = NULL;
    bool ok = folder ? require_folder(repo, err)
                     : choose_file(repo, choice, &name, err) &&
                           require_with_shards(repo, name, err) && require_mmproj(repo, name, err);
    return ok ? hr_repo_file_path(repo, name) : NULL;
}
