/* Hands the seeds to libFuzzer, if its last argument is a corpus folder. */
#include <limits.h>
#include <stdio.h>
#include <sys/stat.h>

#include "fuzz.h"

int LLVMFuzzerInitialize(const int *argc, char ***argv) {
    fuzz_start((*argv)[1]);
    const char *corpus = (*argv)[*argc - 1];
    struct stat status;
    if (stat(corpus, &status) || !S_ISDIR(status.st_mode)) return 0;
    for (size_t i = 0; i < fuzz_seed_count; i++) {
        char path[PATH_MAX];
        snprintf(path, sizeof path, "%s/seed-%zu", corpus, i);
        fuzz_write(path, fuzz_seeds[i].bytes, fuzz_seeds[i].length);
    }
    return 0;
}
