#include "fuzz.h"

#include <fcntl.h>
#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const fuzz_target *const targets[] = {
    &fuzz_gguf,    &fuzz_safetensors, &fuzz_config,   &fuzz_tokenizer, &fuzz_pack,   &fuzz_profile,
    &fuzz_imatrix, &fuzz_state,       &fuzz_template, &fuzz_calls,     &fuzz_schema, &fuzz_request};

static const fuzz_target *target;
static char folder[PATH_MAX];
hr_span fuzz_seeds[FUZZ_MAX_SEEDS];
size_t fuzz_seed_count;

void fuzz_check(bool holds, const char *what) {
    if (holds) return;
    fprintf(stderr, "fuzz: %s\n", what);
    abort();
}

bool fuzz_outcome(bool ok, const hr_error *err) {
    fuzz_check(ok || (err->status != HR_OK && *err->message), "a failure has no cause");
    return ok;
}

hr_span fuzz_read(const char *path) {
    int fd = open(path, O_RDONLY);
    fuzz_check(fd >= 0, path);
    size_t size = (size_t)lseek(fd, 0, SEEK_END);
    char *bytes = hr_alloc(size + 1, 1, NULL);
    fuzz_check(pread(fd, bytes, size, 0) == (ssize_t)size, path);
    close(fd);
    return (hr_span){bytes, size};
}

/* Replaces a link, and never writes through it to a fixture. */
void fuzz_write(const char *path, const void *data, size_t size) {
    unlink(path);
    int fd = open(path, O_WRONLY | O_CREAT | O_EXCL, 0600);
    fuzz_check(fd >= 0 && write(fd, data, size) == (ssize_t)size, path);
    close(fd);
}

void fuzz_seed(size_t variant, const void *data, size_t size) {
    fuzz_check(fuzz_seed_count < FUZZ_MAX_SEEDS, "there are too many seeds");
    char *seed = hr_alloc(size + 1, 1, NULL);
    *seed = (char)variant;
    memcpy(seed + 1, data, size);
    fuzz_seeds[fuzz_seed_count++] = (hr_span){seed, size + 1};
}

void fuzz_seed_lines(const char *name) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, TESTS "/fuzz/seeds/%s.txt", name);
    char *text = (char *)fuzz_read(path).bytes, *rest = text;
    for (char *line; (line = strsep(&rest, "\n")) && *line;) {
        for (char *mark = line; (mark = strstr(mark, "~~"));)
            memmove(memset(mark, '\n', 1) + 1, mark + 2, strlen(mark + 1));
        fuzz_seed((size_t)(*line - '0'), line + 1, strlen(line + 1));
    }
    free(text);
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *at) {
    (void)status, (void)kind, (void)at;
    return remove(path);
}

static void remove_folder(void) {
    nftw(folder, remove_entry, 4, FTW_DEPTH | FTW_PHYS);
}

void fuzz_start(const char *flag) {
    for (size_t i = 0; flag && i < HR_COUNT(targets); i++)
        if (!strncmp(flag, "--target=", 9) && !strcmp(flag + 9, targets[i]->name))
            target = targets[i];
    if (!target) {
        for (size_t i = 0; i < HR_COUNT(targets); i++)
            puts(targets[i]->name);
        exit(flag ? 2 : 0);
    }
    snprintf(folder, sizeof folder, "%s/fuzz-XXXXXX", getenv("TMPDIR") ? getenv("TMPDIR") : "/tmp");
    fuzz_check(mkdtemp(folder) && !chdir(folder), folder);
    atexit(remove_folder);
    target->start();
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (!size) return 0;
    char *copy = memcpy(hr_alloc(size, 1, NULL), data + 1, size - 1);
    target->run(*data, copy, size - 1);
    free(copy);
    return 0;
}
