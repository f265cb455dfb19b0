#include "format/file.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define UTF8_MARK "\xef\xbb\xbf"

static bool starts_with(const char *text, const char *start) {
    return strncasecmp(text, start, strlen(start)) == 0;
}

static bool check_kind(hr_input *input, hr_error *err) {
    struct stat status;
    if (fstat(input->fd, &status) != 0)
        return hr_fail(err, HR_ERROR_IO, "cannot examine %s: %m", input->path);
    if (!S_ISREG(status.st_mode))
        return hr_fail(err, HR_ERROR_IO, "%s is %s; a regular file is needed there", input->path,
                       S_ISDIR(status.st_mode) ? "a directory" : "a pipe or a device");
    input->bytes = (uint64_t)status.st_size;
    (void)posix_fadvise(input->fd, 0, 0, POSIX_FADV_RANDOM); /* only advice */
    return true;
}

static bool check_start(const hr_input *input, hr_error *err) {
    char start[64] = "";
    if (input->bytes == 0)
        return hr_fail(err, HR_ERROR_FORMAT, "%s is empty" HR_FETCH_AGAIN, input->path);
    if (!hr_input_read(input, 0, start, HR_MIN(input->bytes, sizeof start - 1), err)) return false;
    const char *text = start + strspn(start, UTF8_MARK " \t\r\n");
    if (starts_with(text, "version https://git-lfs"))
        return hr_fail(err, HR_ERROR_FORMAT,
                       "%s is a Git LFS pointer, not the file itself; run `git lfs pull` there",
                       input->path);
    if (starts_with(text, "<!doctype html") || starts_with(text, "<html"))
        return hr_fail(err, HR_ERROR_FORMAT,
                       "%s is an HTML page, not the file itself; download it from its /resolve/ "
                       "address, or with `headrace pull`",
                       input->path);
    return true;
}

bool hr_input_open(hr_input *input, const char *path, hr_error *err) {
    /* Without O_NONBLOCK, opening a pipe waits for a writer. */
    *input = (hr_input){.path = path, .fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK)};
    if (input->fd < 0)
        return hr_fail(err, HR_ERROR_IO, "cannot open %s: %m; check the path and its permissions",
                       path);
    if (check_kind(input, err) && check_start(input, err)) return true;
    hr_input_close(input);
    return false;
}

void hr_input_close(hr_input *input) {
    close(input->fd);
    input->fd = -1;
}

bool hr_input_cut(const hr_input *input, uint64_t needed, hr_error *err) {
    return hr_fail(err, HR_ERROR_FORMAT,
                   "%s is cut short or corrupt: it has %" PRIu64
                   " bytes and needs at least %" PRIu64 HR_FETCH_AGAIN,
                   input->path, input->bytes, needed);
}

bool hr_input_read(const hr_input *input, uint64_t offset, void *out, size_t bytes, hr_error *err) {
    for (size_t done = 0; done < bytes;) {
        ssize_t got = pread(input->fd, (char *)out + done, bytes - done, (off_t)(offset + done));
        if (got == 0) return hr_input_cut(input, offset + bytes, err);
        if (got > 0)
            done += (size_t)got;
        else if (errno != EINTR)
            return hr_fail(err, HR_ERROR_IO, "cannot read %s: %m; check the disk", input->path);
    }
    return true;
}

static bool read_whole(const hr_input *input, char **text, hr_error *err) {
    if (input->bytes > HR_MAX_HEADER)
        return hr_fail(err, HR_ERROR_FORMAT, "%s is %s long, and the limit is %s" HR_FETCH_AGAIN,
                       input->path, hr_size(input->bytes).text, hr_size(HR_MAX_HEADER).text);
    *text = hr_alloc(input->bytes + 1, 1, err);
    if (!*text || !hr_input_read(input, 0, *text, input->bytes, err)) return false;
    if (starts_with(*text, "\xff\xfe") || starts_with(*text, "\xfe\xff") ||
        strlen(*text) < HR_MIN(input->bytes, 2))
        return hr_fail(err, HR_ERROR_FORMAT, "%s is UTF-16 or binary; save it as UTF-8",
                       input->path);
    return true;
}

bool hr_read_text(const char *path, char **text, size_t *length, hr_error *err) {
    *text = NULL;
    *length = 0;
    if (hr_path_is_absent(path)) return true;
    hr_input input;
    if (!hr_input_open(&input, path, err)) return false;
    char *whole = NULL;
    bool ok = read_whole(&input, &whole, err);
    hr_input_close(&input);
    if (!ok) {
        free(whole);
        return false;
    }
    size_t mark = starts_with(whole, UTF8_MARK) ? strlen(UTF8_MARK) : 0;
    *length = input.bytes - mark;
    *text = memmove(whole, whole + mark, *length + 1);
    return true;
}

char *hr_copy_text(const char *text, size_t length, hr_error *err) {
    char *copy = hr_alloc(length + 1, 1, err);
    return copy ? memcpy(copy, text, length) : NULL;
}

char *hr_join_path(const char *folder, const char *name, hr_error *err) {
    size_t size = strlen(folder) + strlen(name) + 2;
    char *path = hr_alloc(size, 1, err);
    if (path) snprintf(path, size, "%s%s%s", folder, hr_ends_with(folder, "/") ? "" : "/", name);
    return path;
}

/* A dangling link is not absent: it is a download that never ended, and must be reported. */
bool hr_path_is_absent(const char *path) {
    struct stat status;
    return lstat(path, &status) != 0 && errno == ENOENT;
}

bool hr_ends_with(const char *name, const char *suffix) {
    size_t length = strlen(name), tail = strlen(suffix);
    return length >= tail && strcasecmp(name + length - tail, suffix) == 0;
}

bool hr_parse_shard_name(const char *path, hr_shard_name *out) {
    static const char form[] = "-#####-of-#####";
    const char *extension = strrchr(path, '.');
    if (!extension || (size_t)(extension - path) < strlen(form)) return false;
    const char *tail = extension - strlen(form);
    for (size_t i = 0; form[i]; i++)
        if (form[i] == '#' ? tail[i] < '0' || tail[i] > '9' : tail[i] != form[i]) return false;
    out->number_at = (size_t)(tail + 1 - path);
    out->number = (uint32_t)strtoul(tail + 1, NULL, 10);
    out->count = (uint32_t)strtoul(extension - HR_SHARD_DIGITS, NULL, 10);
    return true;
}
