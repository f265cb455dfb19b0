/* One program fuzzes every parser that we wrote: fuzz --target=NAME ...
 *
 * Without arguments it lists the names. Paths must be absolute.
 * Built with libFuzzer, it takes that library's flags and a corpus folder, which it seeds. Built
 * without, it takes a number of seeded mutations to try, or files to replay. */
#ifndef HR_FUZZ_H
#define HR_FUZZ_H

#include "base/base.h"
#include "format/source.h"

typedef struct fuzz_target {
    const char *name;
    void (*start)(void); /* makes files in the working folder, and calls fuzz_seed */
    /* An input's first byte chooses among the target's variants. The rest is terminated, and the
     * target may change it. */
    void (*run)(uint8_t variant, char *data, size_t size);
} fuzz_target;

extern const fuzz_target fuzz_gguf, fuzz_safetensors, fuzz_config, fuzz_tokenizer, fuzz_pack,
    fuzz_profile, fuzz_imatrix, fuzz_state, fuzz_template, fuzz_calls, fuzz_schema, fuzz_request;

/* Starts the target that `flag` names, in a new temporary folder. */
void fuzz_start(const char *flag);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

enum { FUZZ_MAX_SEEDS = 512 };
extern hr_span fuzz_seeds[FUZZ_MAX_SEEDS];
extern size_t fuzz_seed_count;

void fuzz_seed(size_t variant, const void *data, size_t size);

/* Each line of seeds/NAME.txt is a digit for the variant and a seed, with ~~ for a line break. */
void fuzz_seed_lines(const char *name);

/* Aborts unless `holds`. */
void fuzz_check(bool holds, const char *what);

/* Returns `ok`. A failure must have a status and a message. */
bool fuzz_outcome(bool ok, const hr_error *err);

hr_span fuzz_read(const char *path); /* terminated; release it with free */
void fuzz_write(const char *path, const void *data, size_t size);

/* A token for each byte, and the markers of one way of writing calls. */
const hr_tokenizer *fuzz_dialect(uint8_t variant);

#endif
