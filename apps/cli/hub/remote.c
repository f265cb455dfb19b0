/* Asks the hub what a repository holds. */
#include "hub/repo.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_PAGE_MIB = 16, MAX_PAGES = 1000, MAX_FILES = 100000 };

static bool has_error_code(const hr_http *http, const char *code) {
    const char *given = hr_http_header(http, "x-error-code");
    return given && !strcmp(given, code);
}

void hr_repo_explain_status(const hr_repo *repo, hr_error *err) {
    const hr_http *http = &repo->http;
    if (has_error_code(http, "GatedRepo"))
        hr_cli_set_error(err, HR_ERROR_IO,
                         "%s is gated; accept its terms on the hub and set HF_TOKEN", repo->name);
    else if (has_error_code(http, "RevisionNotFound"))
        hr_cli_set_error(err, HR_ERROR_IO, "%s has no revision %s; check --revision", repo->name,
                         repo->revision);
    else if (http->status == 401 || http->status == 403 || http->status == 404)
        hr_cli_set_error(err, HR_ERROR_IO,
                         "%s does not exist or is private (HTTP %ld); check the name, and %s",
                         repo->name, http->status,
                         http->login ? "that your token may read it" : "set HF_TOKEN if it is");
    else
        hr_cli_set_error(err, HR_ERROR_IO, "the hub answered HTTP %ld for %s; try again later",
                         http->status, repo->name);
}

/* ---- The listing --------------------------------------------------------------------------- */

static bool collect(void *stream, const char *bytes, size_t length, hr_error *err) {
    if (fwrite(bytes, 1, length, stream) != length) hr_cli_need(NULL);
    return ftell(stream) <= MAX_PAGE_MIB << 20 ||
           fail(err, "the hub's listing has a page of over %d MiB; try a mirror", MAX_PAGE_MIB);
}

/* *page is NULL if the route gives no JSON, as on a mirror that serves only files. */
static bool get_page(hr_repo *repo, const char *url, json_t **page, hr_error *err) {
    hr_http *http = &repo->http;
    unsigned failures = 0;
    bool ok;
    *page = NULL;
    do {
        char *text;
        size_t length;
        FILE *stream = hr_cli_need(open_memstream(&text, &length));
        ok = hr_http_get(http, url, 0, collect, stream, err);
        fclose(stream);
        if (ok && http->status == 200) *page = json_loadb(text, length, 0, NULL);
        free(text);
    } while (!ok && hr_http_retry(http, &failures, err));
    if (!ok || !hr_http_header(http, "x-error-code")) return ok;
    hr_repo_explain_status(repo, err);
    return false;
}

static void add_files(hr_repo *repo, const json_t *page) {
    for (size_t i = 0; i < json_array_size(page); i++) {
        json_t *entry = json_array_get(page, i), *large = json_object_get(entry, "lfs");
        const char *type = json_string_value(json_object_get(entry, "type"));
        const char *name = json_string_value(json_object_get(entry, "path"));
        if (!type || strcmp(type, "file") != 0 || !hr_repo_is_safe_path(name)) continue;
        if (json_object_set(repo->files, name, json_is_object(large) ? large : entry) != 0)
            hr_cli_need(NULL);
    }
}

static bool list_files(hr_repo *repo, hr_error *err) {
    char *url = hr_cli_format("%s/api/models/%s/tree/%s?recursive=true", repo->endpoint, repo->name,
                              repo->commit);
    bool ok = true;
    for (int pages = 0; ok && url; pages++) {
        json_t *page;
        ok = get_page(repo, url, &page, err);
        free(url);
        url = NULL;
        if (json_is_array(page)) {
            if (!pages) repo->files = hr_cli_need(json_object());
            add_files(repo, page);
            url = hr_http_next_page(&repo->http);
        } else if (ok && pages) {
            ok = fail(err, "the listing of %s breaks off; try again later", repo->name);
        }
        json_decref(page);
        if (pages == MAX_PAGES || json_object_size(repo->files) > MAX_FILES)
            ok = fail(err, "%s has too many files to list; download it by other means", repo->name);
    }
    free(url);
    return ok;
}

static bool pin_commit(hr_repo *repo, const char *commit, hr_error *err) {
    if (!hr_repo_is_hash(commit, SHA1_DIGITS))
        return fail(err, "the hub names no valid commit for %s; check HF_ENDPOINT", repo->name);
    if (repo->commit[0] && strcmp(repo->commit, commit) != 0)
        return fail(err, "%s changed during the download; try again", repo->name);
    memcpy(repo->commit, commit, sizeof repo->commit);
    return true;
}

bool hr_repo_list_remote(hr_repo *repo, hr_error *err) {
    char *revision = hr_http_escape(repo->revision, "");
    char *url = hr_cli_format("%s/api/models/%s/revision/%s", repo->endpoint, repo->name, revision);
    json_t *page;
    bool ok = get_page(repo, url, &page, err);
    const char *commit = json_string_value(json_object_get(page, "sha"));
    if (commit) ok = pin_commit(repo, commit, err) && list_files(repo, err);
    json_decref(page);
    free(url);
    free(revision);
    return ok;
}

/* ---- One file ------------------------------------------------------------------------------ */

static bool take_hash(hr_blob *blob, const char *etag) {
    if (!etag) return false;
    if (!strncmp(etag, "W/", 2)) etag += 2;
    etag += *etag == '"';
    size_t digits = strcspn(etag, "\"");
    if (digits != SHA1_DIGITS && digits != SHA256_DIGITS) return false;
    snprintf(blob->hash, sizeof blob->hash, "%.*s", (int)digits, etag);
    return hr_repo_is_hash(blob->hash, digits);
}

static bool blob_from_headers(const hr_http *http, hr_blob *blob) {
    const char *etag = hr_http_header(http, "x-linked-etag");
    const char *size = hr_http_header(http, "x-linked-size");
    if (!size && http->status == 200) size = hr_http_header(http, "content-length");
    if (!size || *size < '0' || *size > '9') return false;
    blob->size = strtoull(size, NULL, 10);
    return take_hash(blob, etag ? etag : hr_http_header(http, "etag"));
}

static bool blob_from_listing(const json_t *entry, hr_blob *blob) {
    const json_t *size = json_object_get(entry, "size");
    blob->size = (uint64_t)json_integer_value(size);
    return json_is_integer(size) && json_integer_value(size) >= 0 &&
           take_hash(blob, json_string_value(json_object_get(entry, "oid")));
}

static bool ask_about(hr_repo *repo, const char *name, hr_error *err) {
    /* A mirror with no listing may know no commits by name either. */
    char *revision = hr_http_escape(repo->files ? repo->commit : repo->revision, "");
    char *path = hr_http_escape(name, "/");
    char *url = hr_cli_format("%s/%s/resolve/%s/%s", repo->endpoint, repo->name, revision, path);
    bool ok = hr_http_head(&repo->http, url, err);
    free(url);
    free(path);
    free(revision);
    return ok;
}

bool hr_repo_resolve(hr_repo *repo, const char *name, hr_blob *blob, hr_error *err) {
    const hr_http *http = &repo->http;
    *blob = (hr_blob){0};
    if (!ask_about(repo, name, err)) return false;
    if (http->status == 404 &&
        (has_error_code(http, "EntryNotFound") || !hr_http_header(http, "x-error-code")))
        return true;
    if (http->status != 200 && http->status / 100 != 3) {
        hr_repo_explain_status(repo, err);
        return false;
    }
    if (!repo->files && !pin_commit(repo, hr_http_header(http, "x-repo-commit"), err)) return false;
    if (blob_from_listing(json_object_get(repo->files, name), blob) ||
        blob_from_headers(http, blob))
        return true;
    return fail(err, "the hub gives no valid hash and size for %s; check HF_ENDPOINT", name);
}
