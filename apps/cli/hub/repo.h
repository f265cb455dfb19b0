/* One revision of one repository, as the cache or the hub has it.
 *
 * Names, commits and hashes become paths, and come from the network: each is checked on arrival. */
#ifndef HR_CLI_REPO_H
#define HR_CLI_REPO_H

#include "hub/http.h"

enum { SHA1_DIGITS = 40, SHA256_DIGITS = 64 };

/* A file's content. The hash is its SHA-256, or the SHA-1 of its git blob. */
typedef struct hr_blob {
    char hash[SHA256_DIGITS + 1]; /* empty while unknown */
    uint64_t size;
} hr_blob;

typedef struct hr_repo {
    char *name; /* ORG/REPO */
    const char *revision;
    char commit[SHA1_DIGITS + 1]; /* empty while unknown */
    json_t *files;                /* what is known of each file, by name; NULL with no listing */
    char *cache, *folder;         /* the cache's root, and this repository's name in it */
    bool online, without_mmproj;
    char *endpoint;
    hr_http http;
} hr_repo;

/* ---- cache.c: the folders on this machine -------------------------------------------------- */

bool hr_repo_is_hash(const char *text, size_t digits);

/* Whether a name stays inside the folder that it is joined to. */
bool hr_repo_is_safe_path(const char *name);

/* Sets `cache` and `folder`. */
bool hr_repo_find_cache(hr_repo *repo, hr_error *err);

/* The user's token, or NULL in *token if there is none. Free it. */
bool hr_repo_read_token(char **token, hr_error *err);

/* Sets `commit` and `files` to what the cache holds. */
bool hr_repo_list_cached(hr_repo *repo, hr_error *err);

/* Paths to be freed. The first is of the snapshot itself if `name` is NULL. */
char *hr_repo_file_path(const hr_repo *repo, const char *name);
char *hr_repo_blob_path(const hr_repo *repo, const hr_blob *blob, const char *suffix);

/* Waits for the right to write a blob. Returns a descriptor to close afterwards, or -1. */
int hr_repo_lock(const hr_repo *repo, const hr_blob *blob, hr_error *err);

/* Puts a finished blob into the snapshot, and makes the revision point to the snapshot. */
bool hr_repo_link(const hr_repo *repo, const char *name, const hr_blob *blob, hr_error *err);
bool hr_repo_save_revision(const hr_repo *repo, hr_error *err);

/* ---- remote.c: questions to the hub -------------------------------------------------------- */

/* Sets `commit` and `files`, if the hub has routes that tell them. */
bool hr_repo_list_remote(hr_repo *repo, hr_error *err);

/* Asks once about a file, whose content is then at repo->http.url. The blob's hash stays empty if
 * there is no such file. Sets `commit` if it was unknown. */
bool hr_repo_resolve(hr_repo *repo, const char *name, hr_blob *blob, hr_error *err);

/* Explains the status of the last response. */
void hr_repo_explain_status(const hr_repo *repo, hr_error *err);

/* ---- download.c ---------------------------------------------------------------------------- */

/* Makes sure that the snapshot has a file, if the repository does: *found tells. */
bool hr_repo_obtain(hr_repo *repo, const char *name, bool *found, hr_error *err);

/* ---- choose.c ------------------------------------------------------------------------------ */

/* Obtains the files of the model that `choice` names, if any. Returns its path, to be freed. */
char *hr_repo_obtain_model(hr_repo *repo, const char *choice, hr_error *err);

#endif
