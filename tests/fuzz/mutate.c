/* Stands in for libFuzzer: the same few changes to the seeds in every run, with no guidance. */
#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "fuzz.h"

enum { MAX_INPUT = 1 << 17, MAX_SPLICE = 32, MAX_CHANGES = 3 };

static size_t below(size_t bound) {
    static uint64_t state;
    state = state * 6364136223846793005U + 1442695040888963407U;
    return (size_t)(state >> 32) % bound;
}

static size_t splice(uint8_t *input, size_t size, size_t at, size_t cut, const char *text,
                     size_t length) {
    cut = HR_MIN(cut, size - at);
    memmove(input + at + length, input + at + cut, size - at - cut);
    memcpy(input + at, text, length);
    return size - cut + length;
}

/* Leaves the variant alone. */
static size_t change(uint8_t *input, size_t size) {
    static const char *const numbers[] = {"0", "-1", "3", "65", "4294967297", "1e39"};
    if (size < 2) return size;
    size_t at = 1 + below(size - 1);
    hr_span other = fuzz_seeds[below(fuzz_seed_count)];
    size_t from = below(other.length), length = 1 + below(HR_MIN(other.length - from, MAX_SPLICE));
    const char *number = numbers[below(HR_COUNT(numbers))];
    switch (below(8)) {
    case 0: input[at] = (uint8_t)below(256); return size;
    case 1: input[at] = below(2) ? 0xff : 0; return size;
    case 2: return splice(input, size, at, length, "", 0);
    case 3: return splice(input, size, at, below(2) * length, other.bytes + from, length);
    case 4:
    case 5:
        while (at + 1 < size && !isdigit(input[at]))
            at++;
        return splice(input, size, at, 1, number, strlen(number));
    default: input[at] ^= 1 << below(8); return size;
    }
}

static void try_mutations(size_t count) {
    static uint8_t input[MAX_INPUT + MAX_CHANGES * MAX_SPLICE];
    for (size_t run = 0; run < fuzz_seed_count + count; run++) {
        hr_span seed = fuzz_seeds[run % fuzz_seed_count];
        size_t size = HR_MIN(seed.length, MAX_INPUT);
        memcpy(input, seed.bytes, size);
        for (size_t left = run < fuzz_seed_count ? 0 : 1 + below(MAX_CHANGES); left; left--)
            size = change(input, size);
        LLVMFuzzerTestOneInput(input, size);
    }
    printf("%zu seeds and %zu mutations\n", fuzz_seed_count, count);
}

int main(int argc, char **argv) {
    fuzz_start(argv[1]);
    for (int i = 2; i < argc; i++) {
        if (isdigit((unsigned char)*argv[i])) {
            try_mutations(strtoul(argv[i], NULL, 10));
            continue;
        }
        hr_span input = fuzz_read(argv[i]);
        LLVMFuzzerTestOneInput((const uint8_t *)input.bytes, input.length);
        free((char *)input.bytes);
    }
    return 0;
}
