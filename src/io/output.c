#include "io/output.h"

#include <assert.h>
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

/* One window is written to disk while the next fills. */
#define WINDOW (HR_OUTPUT_CACHE / 2)
#define PART_ENDING ".XXXXXX.part"

struct hr_output {
    char path[PATH_MAX];
    char part[PATH_MAX + sizeof PART_ENDING]; /* a temporary name to remove, or "" */
    char descriptor[32];                      /* an unnamed file's path under /proc */
    int fd, folder;
    bool replace;
    uint64_t bytes;
};

static bool fail_errno(const hr_output *output, hr_error *err) {
    bool full = errno == ENOSPC || errno == EDQUOT;
    return hr_fail(err, HR_ERROR_IO, "cannot write %s: %m; %s", output->path,
                   full ? "free some space and try again" : "check the path, or choose another");
}

static bool fail_existing(const hr_output *output, hr_error *err) {
    return hr_fail(err, HR_ERROR_IO, "%s exists; choose another name, or replace it with --force",
                   output->path);
}

/* ---- Creating ------------------------------------------------------------------------------ */

static bool check_name(const hr_output *output, hr_error *err) {
    struct stat status;
    if (lstat(output->path, &status) != 0) return errno == ENOENT || fail_errno(output, err);
    if (stat(output->path, &status) == 0 && !S_ISREG(status.st_mode))
        return hr_fail(err, HR_ERROR_IO, "%s is %s; give -o the name of a file", output->path,
                       S_ISDIR(status.st_mode) ? "a directory" : "a pipe or a device");
    return output->replace || fail_existing(output, err);
}

/* Takes a free temporary name: for the unnamed file if there is one, else for a new file. */
static bool take_part_name(hr_output *output) {
    for (unsigned n = (unsigned)getpid();; n++) {
        snprintf(output->part, sizeof output->part, "%s.%06x.part", output->path, n & 0xffffff);
        if (output->fd >= 0) {
            if (!linkat(AT_FDCWD, output->descriptor, AT_FDCWD, output->part, AT_SYMLINK_FOLLOW))
                return true;
        } else {
            output->fd = open(output->part, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
            if (output->fd >= 0) return true;
        }
        *output->part = '\0';
        if (errno != EEXIST) return false;
    }
}

static bool open_file(hr_output *output) {
    char copy[PATH_MAX];
    memcpy(copy, output->path, sizeof copy);
    output->folder = open(dirname(copy), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (output->folder < 0) return false;
    output->fd = openat(output->folder, ".", O_RDWR | O_TMPFILE | O_CLOEXEC, 0666);
    snprintf(output->descriptor, sizeof output->descriptor, "/proc/self/fd/%d", output->fd);
    if (output->fd >= 0 && access(output->descriptor, F_OK) == 0) return true;
    if (output->fd >= 0) close(output->fd);
    output->fd = -1;
    return take_part_name(output);
}

hr_output *hr_output_create(const char *path, bool replace, hr_error *err) {
    size_t length = strlen(path);
    if (!length || length >= PATH_MAX || path[length - 1] == '/') {
        hr_set_error(err, HR_ERROR_ARGUMENT, "give -o the name of a file, not '%s'", path);
        return NULL;
    }
    hr_output *output = hr_alloc(1, sizeof *output, err);
    if (!output) return NULL;
    memcpy(output->path, path, length + 1);
    output->fd = output->folder = -1;
    output->replace = replace;
    if (check_name(output, err) && (open_file(output) || fail_errno(output, err))) return output;
    hr_output_close(output);
    return NULL;
}

void hr_output_close(hr_output *output) {
    if (!output) return;
    if (*output->part) unlink(output->part);
    if (output->fd >= 0) close(output->fd);
    if (output->folder >= 0) close(output->folder);
    free(output);
}

/* ---- Inputs -------------------------------------------------------------------------------- */

static bool is_same_file(int folder, const char *name, const struct stat *file) {
    struct stat other;
    return fstatat(folder, name, &other, 0) == 0 && other.st_dev == file->st_dev &&
           other.st_ino == file->st_ino;
}

static bool is_model_file(const char *name) {
    static const char *const endings[] = {".safetensors", ".json", ".jinja", ".model", ".txt"};
    const char *ending = strrchr(name, '.');
    for (size_t i = 0; ending && i < HR_COUNT(endings); i++)
        if (strcasecmp(ending, endings[i]) == 0) return true;
    return false;
}

bool hr_output_spare(const hr_output *output, const char *input, hr_error *err) {
    struct stat old;
    if (stat(output->path, &old) != 0) return true;
    bool same = is_same_file(AT_FDCWD, input, &old);
    DIR *folder = opendir(input);
    for (const struct dirent *entry; folder && !same && (entry = readdir(folder));)
        same = is_model_file(entry->d_name) && is_same_file(dirfd(folder), entry->d_name, &old);
    if (folder) closedir(folder);
    return !same ||
           hr_fail(err, HR_ERROR_IO, "%s is an input, and is never replaced; give -o another name",
                   output->path);
}

/* ---- Writing ------------------------------------------------------------------------------- */

bool hr_output_reserve(hr_output *output, uint64_t bytes, hr_error *err) {
    if (bytes <= output->bytes) return true;
    struct statvfs disk;
    if (fstatvfs(output->fd, &disk) == 0 && disk.f_blocks) {
        uint64_t room = (uint64_t)disk.f_bavail * disk.f_frsize;
        if (bytes - output->bytes > room)
            return hr_fail(err, HR_ERROR_IO,
                           "%s needs %s, but its disk has %s free; free some space, or write to "
                           "another disk",
                           output->path, hr_size(bytes).text, hr_size(room).text);
    }
    return fallocate(output->fd, FALLOC_FL_KEEP_SIZE, 0, (off_t)bytes) == 0 ||
           (errno != ENOSPC && errno != EDQUOT && errno != EFBIG) || fail_errno(output, err);
}

/* Starts writing the window that has just filled, and drops the one before it. */
static bool turn_window(const hr_output *output) {
    off_t start = (off_t)(output->bytes - WINDOW), before = start - (off_t)WINDOW;
    (void)sync_file_range(output->fd, start, WINDOW, SYNC_FILE_RANGE_WRITE); /* only a start */
    if (before < 0) return true;
    /* An error is reported once: the last sync would not repeat it. */
    if (sync_file_range(output->fd, before, WINDOW,
                        SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE |
                            SYNC_FILE_RANGE_WAIT_AFTER) != 0 &&
        errno != ENOSYS && errno != EINVAL && errno != EPERM)
        return false;
    (void)posix_fadvise(output->fd, before, WINDOW, POSIX_FADV_DONTNEED);
    return true;
}

bool hr_output_write(hr_output *output, const void *data, size_t bytes, hr_error *err) {
    for (const char *at = data, *end = at + bytes; at < end;) {
        ssize_t put =
            write(output->fd, at, HR_MIN((size_t)(end - at), WINDOW - output->bytes % WINDOW));
        if (put < 0 && errno == EINTR) continue;
        if (put <= 0) return fail_errno(output, err);
        at += put;
        output->bytes += (size_t)put;
        if (output->bytes % WINDOW == 0 && !turn_window(output)) return fail_errno(output, err);
    }
    return true;
}

bool hr_output_pad(hr_output *output, size_t alignment, hr_error *err) {
    static const char zeros[4096];
    for (size_t left; (left = hr_round_up(output->bytes, alignment) - output->bytes);)
        if (!hr_output_write(output, zeros, HR_MIN(left, sizeof zeros), err)) return false;
    return true;
}

bool hr_output_patch(hr_output *output, uint64_t offset, const void *data, size_t bytes,
                     hr_error *err) {
    assert(offset + bytes <= output->bytes);
    for (size_t done = 0; done < bytes;) {
        ssize_t put =
            pwrite(output->fd, (const char *)data + done, bytes - done, (off_t)(offset + done));
        if (put > 0)
            done += (size_t)put;
        else if (errno != EINTR)
            return fail_errno(output, err);
    }
    if (fdatasync(output->fd) != 0) return fail_errno(output, err);
    (void)posix_fadvise(output->fd, 0, 0, POSIX_FADV_DONTNEED);
    return true;
}

uint64_t hr_output_bytes(const hr_output *output) {
    return output->bytes;
}

const char *hr_output_draft(const hr_output *output) {
    return *output->part ? output->part : output->descriptor;
}

/* ---- Finishing ----------------------------------------------------------------------------- */

/* Fails with EEXIST if the name was taken meanwhile. */
static bool take_free_name(const hr_output *output) {
    if (!linkat(AT_FDCWD, hr_output_draft(output), AT_FDCWD, output->path, AT_SYMLINK_FOLLOW))
        return true;
    if (errno == EEXIST || !*output->part) return false;
    if (access(output->path, F_OK) != 0) return !rename(output->part, output->path); /* no links */
    errno = EEXIST;
    return false;
}

bool hr_output_finish(hr_output *output, hr_error *err) {
    /* Truncating gives back what was reserved and not used. */
    if (ftruncate(output->fd, (off_t)output->bytes) != 0 || fsync(output->fd) != 0)
        return fail_errno(output, err);
    (void)posix_fadvise(output->fd, 0, 0, POSIX_FADV_DONTNEED);
    if (!take_free_name(output)) {
        if (errno != EEXIST) return fail_errno(output, err);
        if (!output->replace) return fail_existing(output, err);
        if (!(*output->part || take_part_name(output)) || rename(output->part, output->path) != 0)
            return fail_errno(output, err);
    }
    (void)fsync(output->folder); /* some file systems cannot sync a folder */
    return true;
}
