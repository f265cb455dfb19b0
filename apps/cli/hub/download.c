/* Brings one file into the cache: resumed if begun, and checked before it gets its name. */
#include "hub/repo.h"

#include "terminal.h"

#include <fcntl.h>
#include <inttypes.h>
#include <openssl/evp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

enum { READ_BACK_BYTES = 1 << 18 };

typedef struct download {
    hr_repo *repo;
    const char *name;
    hr_blob blob;
    char *path; /* of the incomplete file */
    int descriptor;
    EVP_MD_CTX *digest; /* has seen exactly the `length` bytes that the file holds */
    uint64_t length;
    bool body_began; /* in the response under way */
} download;

/* ---- The incomplete file ------------------------------------------------------------------- */

static bool start_digest(download *d, hr_error *err) {
    bool git = strlen(d->blob.hash) == SHA1_DIGITS;
    d->length = 0;
    if (!EVP_DigestInit_ex(d->digest, git ? EVP_sha1() : EVP_sha256(), NULL))
        return fail(err, "OpenSSL cannot hash %s; check its configuration", d->name);
    char prefix[32];
    int length = snprintf(prefix, sizeof prefix, "blob %" PRIu64, d->blob.size);
    if (git) EVP_DigestUpdate(d->digest, prefix, (size_t)length + 1);
    return true;
}

static bool start_over(download *d, hr_error *err) {
    return ftruncate(d->descriptor, 0) == 0 ? start_digest(d, err)
                                            : fail_errno(err, "write", d->path);
}

static bool digest_matches(download *d) {
    unsigned char hash[EVP_MAX_MD_SIZE];
    char text[2 * EVP_MAX_MD_SIZE + 1] = "";
    unsigned length = 0;
    EVP_DigestFinal_ex(d->digest, hash, &length);
    for (size_t i = 0; i < length; i++)
        snprintf(text + 2 * i, 3, "%02x", hash[i]);
    return !strcmp(text, d->blob.hash);
}

static bool read_back(download *d, hr_error *err) {
    if (!start_digest(d, err)) return false;
    char *buffer = hr_cli_alloc(READ_BACK_BYTES, 1);
    ssize_t count;
    while ((count = read(d->descriptor, buffer, READ_BACK_BYTES)) > 0) {
        EVP_DigestUpdate(d->digest, buffer, (size_t)count);
        d->length += (uint64_t)count;
        hr_terminal_progress("checking the first part", HR_UNIT_BYTES, d->length, d->blob.size);
    }
    bool ok = count == 0 || fail_errno(err, "read", d->path);
    free(buffer);
    return ok && (d->length <= d->blob.size || start_over(d, err));
}

static bool check_space(const download *d, hr_error *err) {
    struct statvfs disk;
    if (fstatvfs(d->descriptor, &disk) != 0 || !disk.f_blocks) return true;
    double room = (double)disk.f_bavail * (double)disk.f_frsize;
    double needed = (double)(d->blob.size - d->length);
    return needed <= room ||
           fail(err, "%s needs %s, but %s has %s free; free some space or set HF_HOME", d->name,
                hr_cli_size(needed).text, d->repo->cache, hr_cli_size(room).text);
}

/* ---- The transfer -------------------------------------------------------------------------- */

static bool begin_body(download *d, hr_error *err) {
    const hr_http *http = &d->repo->http;
    d->body_began = true;
    if (http->status != 206) return start_over(d, err);
    char expected[32];
    int length = snprintf(expected, sizeof expected, "bytes %" PRIu64 "-", d->length);
    const char *range = hr_http_header(http, "content-range");
    if (range && !strncmp(range, expected, (size_t)length)) return true;
    return start_over(d, err) && fail(err, "the hub sent the wrong part of %s; try again", d->name);
}

static bool take_bytes(void *user, const char *bytes, size_t count, hr_error *err) {
    download *d = user;
    if (!d->body_began && !begin_body(d, err)) return false;
    if (count > d->blob.size - d->length)
        return start_over(d, err) &&
               fail(err, "%s is longer than the hub said; try again later", d->name);
    while (count) {
        ssize_t written = write(d->descriptor, bytes, count);
        if (written < 0) return fail_errno(err, "write", d->path);
        EVP_DigestUpdate(d->digest, bytes, (size_t)written);
        d->length += (uint64_t)written;
        bytes += written;
        count -= (size_t)written;
    }
    hr_terminal_progress(d->name, HR_UNIT_BYTES, d->length, d->blob.size);
    return true;
}

/* One request for the rest of the file, at the address that the last resolve gave. */
static bool request_rest(download *d, hr_error *err) {
    hr_http *http = &d->repo->http;
    d->body_began = false;
    if (!hr_http_get(http, http->url, d->length, take_bytes, d, err)) return false;
    if (d->length == d->blob.size) return true;
    if (http->status == 416 && !start_over(d, err)) return false;
    http->may_pass = true; /* a refusal too: the signed link may have expired */
    if (http->status / 100 == 2) return fail(err, "%s arrived cut short; try again", d->name);
    return fail(err, "the download of %s was refused (HTTP %ld); try again", d->name, http->status);
}

static bool resolve_again(download *d, hr_error *err) {
    hr_blob blob;
    return hr_repo_resolve(d->repo, d->name, &blob, err) &&
           (!strcmp(blob.hash, d->blob.hash) ||
            fail(err, "%s changed during the download; try again", d->name));
}

/* Goes on for as long as attempts get further than any before them. */
static bool transfer(download *d, hr_error *err) {
    unsigned failures = 0;
    uint64_t furthest = d->length;
    bool ok = d->length == d->blob.size || (check_space(d, err) && request_rest(d, err));
    while (!ok) {
        if (d->length > furthest) {
            furthest = d->length;
            failures = 0;
        }
        if (!hr_http_retry(&d->repo->http, &failures, err)) return false;
        ok = d->length == d->blob.size || (resolve_again(d, err) && request_rest(d, err));
    }
    return true;
}

static bool transfer_and_check(download *d, hr_error *err) {
    bool resumed = d->length > 0;
    if (!transfer(d, err)) return false;
    if (digest_matches(d)) return true;
    if (!start_over(d, err)) return false;
    if (resumed)
        return resolve_again(d, err) && transfer_and_check(d, err); /* an old part was bad */
    return fail(err, "%s does not match its hash, and was discarded; try again", d->name);
}

static bool fill_blob(download *d, const char *final_path, hr_error *err) {
    d->descriptor = open(d->path, O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC | O_NOFOLLOW, 0666);
    if (d->descriptor < 0) return fail_errno(err, "create", d->path);
    d->digest = hr_cli_need(EVP_MD_CTX_new());
    bool ok = read_back(d, err) && transfer_and_check(d, err);
    hr_terminal_clear_progress();
    if (ok && (fsync(d->descriptor) != 0 || rename(d->path, final_path) != 0))
        ok = fail_errno(err, "write", final_path);
    if (!ok && lseek(d->descriptor, 0, SEEK_END) == 0) unlink(d->path);
    EVP_MD_CTX_free(d->digest);
    close(d->descriptor);
    return ok;
}

static bool store_blob(hr_repo *repo, const char *name, const hr_blob *blob, hr_error *err) {
    char *final_path = hr_repo_blob_path(repo, blob, "");
    download d = {repo, name, *blob, .path = hr_repo_blob_path(repo, blob, ".incomplete")};
    struct stat status;
    bool present = stat(final_path, &status) == 0 && (uint64_t)status.st_size == blob->size;
    bool ok = present || fill_blob(&d, final_path, err);
    free(d.path);
    free(final_path);
    return ok;
}

/* ---- One file ------------------------------------------------------------------------------ */

static bool is_whole(const hr_repo *repo, const char *name, uint64_t size) {
    char *path = hr_repo_file_path(repo, name);
    struct stat status;
    bool whole = stat(path, &status) == 0 && (uint64_t)status.st_size == size;
    free(path);
    return whole;
}

bool hr_repo_obtain(hr_repo *repo, const char *name, bool *found, hr_error *err) {
    const json_t *entry = json_object_get(repo->files, name);
    *found = entry != NULL;
    if (!repo->online || (repo->files && !entry)) return true;
    const json_t *size = json_object_get(entry, "size");
    if (size && is_whole(repo, name, (uint64_t)json_integer_value(size))) return true;

    hr_blob blob;
    for (unsigned failures = 0; !hr_repo_resolve(repo, name, &blob, err);)
        if (!hr_http_retry(&repo->http, &failures, err)) return false;
    *found = blob.hash[0] != '\0';
    if (!*found || is_whole(repo, name, blob.size)) return true;
    int lock = hr_repo_lock(repo, &blob, err);
    if (lock < 0) return false;
    bool ok = store_blob(repo, name, &blob, err) && hr_repo_link(repo, name, &blob, err);
    close(lock);
    return ok;
}
