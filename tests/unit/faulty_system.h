/* Fails the Nth call of one kind that our own code makes, and counts what it has not given back.
 * The linker turns each call of a function below into one of its wrapper: CMakeLists.txt reads the
 * names from here. Include this once in a program. */
#ifndef HR_TESTS_FAULTY_SYSTEM_H
#define HR_TESTS_FAULTY_SYSTEM_H

#include <dirent.h>
#include <errno.h>
#include <jansson.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

typedef enum fault_kind { NO_FAULT, ALLOCATION, READ, WRITE, FAULT_KINDS } fault_kind;

static struct {
    _Atomic fault_kind kind;
    atomic_long countdown;
    atomic_bool lasting, struck;
    bool parsing;
    atomic_long blocks, mapped_bytes, threads; /* held now */
} fault;

static void arm_fault(fault_kind kind, long nth, bool lasting) {
    fault.countdown = nth;
    fault.lasting = lasting;
    fault.struck = false;
    fault.kind = kind;
}

static bool strikes(fault_kind kind) {
    if (fault.kind != kind || fault.parsing) return false;
    long left = --fault.countdown;
    if (left > 0 || (left < 0 && !fault.lasting)) return false;
    errno = kind == ALLOCATION ? ENOMEM : kind == READ ? EIO : ENOSPC;
    fault.struck = true;
    return true;
}

static void *counted(void *block) {
    fault.blocks += block != NULL;
    return block;
}

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl*,readability-identifier-naming) */
#define WRAP(type, name, ...)                                                                      \
    type __real_##name(__VA_ARGS__);                                                               \
    type __wrap_##name(__VA_ARGS__)

WRAP(void *, malloc, size_t bytes) {
    return strikes(ALLOCATION) ? NULL : counted(__real_malloc(bytes));
}

WRAP(void *, calloc, size_t count, size_t size) {
    return strikes(ALLOCATION) ? NULL : counted(__real_calloc(count, size));
}

WRAP(void *, aligned_alloc, size_t alignment, size_t bytes) {
    return strikes(ALLOCATION) ? NULL : counted(__real_aligned_alloc(alignment, bytes));
}

WRAP(char *, strdup, const char *text) {
    return strikes(ALLOCATION) ? NULL : counted(__real_strdup(text));
}

WRAP(void *, reallocarray, void *old, size_t count, size_t size) {
    void *block = strikes(ALLOCATION) ? NULL : __real_reallocarray(old, count, size);
    return old ? block : counted(block);
}

WRAP(int, scandir64, const char *path, struct dirent ***list, void *filter, void *compare) {
    int count = strikes(ALLOCATION) ? -1 : __real_scandir64(path, list, filter, compare);
    if (count >= 0) fault.blocks += count + (*list != NULL);
    return count;
}

/* Its result goes to free. */
WRAP(void *, kiss_fftr_alloc, int size, int inverse, void *memory, size_t *bytes) {
    if (strikes(ALLOCATION)) return NULL;
    return counted(__real_kiss_fftr_alloc(size, inverse, memory, bytes));
}

WRAP(void, free, void *block) {
    fault.blocks -= block != NULL;
    __real_free(block);
}

WRAP(void *, mmap64, void *at, size_t bytes, int access, int flags, int fd, off_t offset) {
    if (strikes(ALLOCATION)) return MAP_FAILED;
    fault.mapped_bytes += (long)bytes;
    return __real_mmap64(at, bytes, access, flags, fd, offset);
}

WRAP(int, munmap, void *at, size_t bytes) {
    fault.mapped_bytes -= (long)bytes;
    return __real_munmap(at, bytes);
}

WRAP(int, pthread_create, pthread_t *thread, void *attributes, void *main, void *argument) {
    if (strikes(ALLOCATION)) return EAGAIN;
    fault.threads++;
    return __real_pthread_create(thread, attributes, main, argument);
}

WRAP(int, pthread_join, pthread_t thread, void **result) {
    fault.threads--;
    return __real_pthread_join(thread, result);
}

WRAP(void *, XXH3_createState, void) {
    return strikes(ALLOCATION) ? NULL : counted(__real_XXH3_createState());
}

WRAP(int, XXH3_freeState, void *state) {
    fault.blocks -= state != NULL;
    return __real_XXH3_freeState(state);
}

WRAP(void *, pcre2_match_data_create_8, uint32_t pairs, void *context) {
    return strikes(ALLOCATION) ? NULL : __real_pcre2_match_data_create_8(pairs, context);
}

/* A parse counts as one allocation: jansson 2.14's lexer does not check its own. */
WRAP(json_t *, json_loadb, const char *text, size_t length, size_t flags, json_error_t *why) {
    if (why) *why = (json_error_t){0};
    if (strikes(ALLOCATION)) return NULL;
    fault.parsing = true;
    json_t *json = __real_json_loadb(text, length, flags, why);
    fault.parsing = false;
    return json;
}

WRAP(json_t *, json_loads, const char *text, size_t flags, json_error_t *why) {
    return __wrap_json_loadb(text, strlen(text), flags, why);
}

WRAP(ssize_t, pread64, int fd, void *buffer, size_t bytes, off_t offset) {
    return strikes(READ) ? -1 : __real_pread64(fd, buffer, bytes, offset);
}

WRAP(ssize_t, read, int fd, void *buffer, size_t bytes) {
    return strikes(READ) ? -1 : __real_read(fd, buffer, bytes);
}

WRAP(ssize_t, write, int fd, const void *data, size_t bytes) {
    return strikes(WRITE) ? -1 : __real_write(fd, data, bytes);
}

/* Thousands of lives cannot wait for the disk, or for huge pages to be cleared. */
WRAP(int, fsync, int fd) {
    (void)fd;
    return strikes(WRITE) ? -1 : 0;
}

WRAP(int, posix_fadvise64, int fd, off_t offset, off_t bytes, int advice) {
    (void)fd, (void)offset, (void)bytes, (void)advice;
    return 0;
}

WRAP(int, madvise, void *at, size_t bytes, int advice) {
    return advice == MADV_HUGEPAGE ? 0 : __real_madvise(at, bytes, advice);
}

/* Call this before anything else. */
static void watch_jansson(void) {
    json_set_alloc_funcs(__wrap_malloc, __wrap_free);
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl*,readability-identifier-naming) */

#endif
