/* The cache, laid out and locked as huggingface_hub does it:
 *
 *   models--ORG--REPO/blobs/HASH                checked content
 *   models--ORG--REPO/blobs/HASH.incomplete     a download to resume
 *   models--ORG--REPO/snapshots/COMMIT/NAME     a relative link to a blob
 *   models--ORG--REPO/refs/REVISION             a commit
 *   .locks/models--ORG--REPO/HASH.lock          held with flock while a blob is written */
#include "hub/repo.h"

#include "terminal.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <fts.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MAX_NAME = 1024, MAX_TOKEN = 4096 };

bool hr_repo_is_hash(const char *text, size_t digits) {
    return text && strspn(text, "0123456789abcdef") == digits && !text[digits];
}

bool hr_repo_is_safe_path(const char *name) {
    if (!name || strlen(name) > MAX_NAME) return false;
    for (const char *at = name; *at; at++)
        if (iscntrl((unsigned char)*at) || *at == '\\') return false;
    for (;; name++) {
        size_t length = strcspn(name, "/");
        if (length <= 2 && strspn(name, ".") == length) return false; /* "", "." or ".." */
        name += length;
        if (!*name) return true;
    }
}

/* ---- The environment ----------------------------------------------------------------------- */

/* The path in a variable, with "~/" expanded, followed by `rest`; NULL if the variable is unset. */
static char *path_from(const char *variable, const char *rest) {
    const char *path = hr_cli_variable(variable), *home = hr_cli_variable("HOME");
    if (!path) return NULL;
    if (home && !strncmp(path, "~/", 2)) return hr_cli_format("%s%s%s", home, path + 1, rest);
    return hr_cli_format("%s%s", path, rest);
}

/* The path in `variable`, else `name` in the Hugging Face home; NULL if there is no home. */
static char *setting_path(const char *variable, const char *name) {
    char *path = path_from(variable, "");
    if (path) return path;
    char *home = path_from("HF_HOME", "");
    if (!home) home = path_from("XDG_CACHE_HOME", "/huggingface");
    if (!home) home = path_from("HOME", "/.cache/huggingface");
    if (home) path = hr_cli_format("%s/%s", home, name);
    free(home);
    return path;
}

bool hr_repo_find_cache(hr_repo *repo, hr_error *err) {
    const char *slash = strchr(repo->name, '/');
    repo->folder =
        hr_cli_format("models--%.*s--%s", (int)(slash - repo->name), repo->name, slash + 1);
    repo->cache = setting_path("HF_HUB_CACHE", "hub");
    return repo->cache || fail(err, "there is no folder for the cache; set HOME or HF_HOME");
}

/* Leaves `text` empty if the file cannot be read. */
static void read_small_file(const char *path, char *text, size_t size) {
    FILE *file = path ? fopen(path, "rbe") : NULL;
    text[file ? fread(text, 1, size - 1, file) : 0] = '\0';
    if (file) fclose(file);
}

static char *trim(char *text) {
    if (!strncmp(text, "\xef\xbb\xbf", 3)) text += 3;
    for (size_t end = strlen(text); end && isspace((unsigned char)text[end - 1]); end--)
        text[end - 1] = '\0';
    return text + strspn(text, " \t\r\n");
}

bool hr_repo_read_token(char **token, hr_error *err) {
    char text[MAX_TOKEN], *path = setting_path("HF_TOKEN_PATH", "token");
    const char *given = hr_cli_variable("HF_TOKEN");
    if (given)
        snprintf(text, sizeof text, "%s", given);
    else
        read_small_file(path, text, sizeof text);
    const char *start = trim(text), *end = start;
    while (isgraph((unsigned char)*end))
        end++;
    bool ok = !*end || fail(err, "%s holds more than a token; keep only the token, as plain text",
                            given ? "HF_TOKEN" : path);
    *token = ok && *start ? hr_cli_need(strdup(start)) : NULL;
    free(path);
    return ok;
}

/* ---- Reading ------------------------------------------------------------------------------- */

char *hr_repo_file_path(const hr_repo *repo, const char *name) {
    return hr_cli_format("%s/%s/snapshots/%s%s%s", repo->cache, repo->folder, repo->commit,
                         name ? "/" : "", name ? name : "");
}

char *hr_repo_blob_path(const hr_repo *repo, const hr_blob *blob, const char *suffix) {
    return hr_cli_format("%s/%s/blobs/%s%s", repo->cache, repo->folder, blob->hash, suffix);
}

static char *revision_path(const hr_repo *repo) {
    return hr_cli_format("%s/%s/refs/%s", repo->cache, repo->folder, repo->revision);
}

static bool read_commit(hr_repo *repo) {
    char text[2 * SHA1_DIGITS], *path = revision_path(repo);
    read_small_file(path, text, sizeof text);
    free(path);
    const char *commit = hr_repo_is_hash(repo->revision, SHA1_DIGITS) ? repo->revision : trim(text);
    if (!hr_repo_is_hash(commit, SHA1_DIGITS)) return false;
    memcpy(repo->commit, commit, sizeof repo->commit);
    return true;
}

bool hr_repo_list_cached(hr_repo *repo, hr_error *err) {
    if (!read_commit(repo)) return fail(err, "%s is not in %s", repo->name, repo->cache);
    repo->files = hr_cli_need(json_object());
    char *snapshot = hr_repo_file_path(repo, NULL);
    FTS *walk = hr_cli_need(fts_open((char *[]){snapshot, NULL}, FTS_LOGICAL, NULL));
    for (const FTSENT *entry; (entry = fts_read(walk));)
        if (entry->fts_info == FTS_F && entry->fts_level > 0)
            json_object_set_new(repo->files, entry->fts_path + strlen(snapshot) + 1, json_null());
    fts_close(walk);
    free(snapshot);
    return true;
}

/* ---- Writing ------------------------------------------------------------------------------- */

static bool make_parents(char *path, hr_error *err) {
    for (char *slash = path; (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        bool ok = mkdir(path, 0777) == 0 || errno == EEXIST || fail_errno(err, "create", path);
        *slash = '/';
        if (!ok) return false;
    }
    return true;
}

static int lock_file(const char *path, hr_error *err) {
    for (;;) {
        int descriptor = open(path, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0664);
        if (descriptor < 0) {
            hr_cli_set_errno(err, "create", path);
            return -1;
        }
        /* Where the file system has no locks, the hash still guards the result. */
        if (flock(descriptor, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
            hr_terminal_note("waiting for another program that is downloading the same file");
            flock(descriptor, LOCK_EX);
        }
        struct stat status; /* some versions of Python's filelock remove the file as they let go */
        if (fstat(descriptor, &status) != 0 || status.st_nlink) return descriptor;
        close(descriptor);
    }
}

int hr_repo_lock(const hr_repo *repo, const hr_blob *blob, hr_error *err) {
    char *lock = hr_cli_format("%s/.locks/%s/%s.lock", repo->cache, repo->folder, blob->hash);
    char *content = hr_repo_blob_path(repo, blob, "");
    int descriptor =
        make_parents(content, err) && make_parents(lock, err) ? lock_file(lock, err) : -1;
    free(content);
    free(lock);
    return descriptor;
}

static char *link_target(const char *name, const hr_blob *blob) {
    char *target = hr_cli_format("../../blobs/%s", blob->hash);
    for (; (name = strchr(name, '/')); name++) {
        char *deeper = hr_cli_format("../%s", target);
        free(target);
        target = deeper;
    }
    return target;
}

bool hr_repo_link(const hr_repo *repo, const char *name, const hr_blob *blob, hr_error *err) {
    char *path = hr_repo_file_path(repo, name), *target = link_target(name, blob);
    char *content = hr_repo_blob_path(repo, blob, "");
    bool ok = make_parents(path, err);
    char present[4 * MAX_NAME] = ""; /* a sound link stays, for another program may be using it */
    if (ok && (readlink(path, present, sizeof present - 1) < 0 || strcmp(present, target) != 0)) {
        unlink(path);
        /* A file system without links, such as exFAT, gets the file itself. */
        ok = symlink(target, path) == 0 || (errno == EPERM && rename(content, path) == 0) ||
             fail_errno(err, "create", path);
    }
    free(content);
    free(target);
    free(path);
    return ok;
}

static bool replace_file(char *path, const char *text, hr_error *err) {
    if (!make_parents(path, err)) return false;
    char *unfinished = hr_cli_format("%s.%ld.part", path, (long)getpid());
    FILE *file = fopen(unfinished, "we");
    bool ok = (file && fputs(text, file) >= 0 && fflush(file) == 0 && fsync(fileno(file)) == 0 &&
               rename(unfinished, path) == 0) ||
              fail_errno(err, "write", path);
    if (file) fclose(file);
    if (!ok) unlink(unfinished);
    free(unfinished);
    return ok;
}

bool hr_repo_save_revision(const hr_repo *repo, hr_error *err) {
    hr_repo saved = *repo;
    if (read_commit(&saved) && !strcmp(saved.commit, repo->commit)) return true;
    char *path = revision_path(repo);
    bool ok = replace_file(path, repo->commit, err);
    free(path);
    return ok;
}
