/* The commands, and the settings that the command line gives them. */
#ifndef HR_CLI_H
#define HR_CLI_H

#include "../server/server.h"
#include "support.h"

/* Marks a count that was not given, where 0 has a meaning. Such a real number is NaN. */
#define UNSET UINT32_MAX

/* The values of a flag that may be repeated. */
typedef struct hr_words {
    const char *list[16];
    size_t count;
} hr_words;

/* The files of --image and --audio, in the order given. */
typedef struct hr_media_file {
    const char *path;
    hr_media_kind kind;
} hr_media_file;

typedef struct hr_media_files {
    hr_media_file list[HR_MEDIA_MAX_ITEMS];
    size_t count;
} hr_media_files;

typedef struct hr_settings {
    double start; /* when the program began, by hr_cli_now */
    const char *model, *revision;
    hr_model_options options;
    hr_prefix_options prefix;
    hr_server_options server;

    hr_sampling sampling; /* what is unset comes from the model */

    const char *prompt, *file, *system;
    bool raw, chat, think, no_think, ignore_eos;
    uint32_t max_tokens;
    bool no_history;

    hr_media_files media;
    uint32_t image_tokens;
    uint64_t max_media;

    struct {
        uint32_t prompt, gen, depth, reps;
        uint64_t seed;
    } bench;
    struct {
        const char *tokens, *logits_out, *logits_ref, *dump;
        hr_words references;
        uint32_t prefill;
    } eval;
    struct {
        const char *rank;
        uint32_t keep;
        uint64_t seed;
    } prune;
    uint32_t chunk;
    bool heal;

    hr_quantize_options quantize;
    uint64_t target_bytes;
    const char *output;
    bool force;

    bool stats, json, help;
} hr_settings;

typedef bool hr_command_fn(const hr_settings *settings, hr_error *err);
hr_command_fn hr_cli_run, hr_cli_inspect, hr_cli_bench, hr_cli_eval, hr_cli_tokenize, hr_cli_pull;
hr_command_fn hr_cli_imatrix, hr_cli_prune;
hr_command_fn hr_cli_chat;
hr_command_fn hr_cli_profile, hr_cli_pack;

enum { RUN = 1, INSPECT = 2, BENCH = 4, EVAL = 8, TOKENIZE = 16, PULL = 32, CHAT = 1 << 12 };

hr_command_fn hr_cli_serve;
enum { SERVE = 1 << 13 };

/* Those that write a file. */
hr_command_fn hr_cli_quantize, hr_cli_shrink;
enum {
    QUANTIZE = 1 << 16,
    SHRINK = 1 << 17,
    IMATRIX = 1 << 18,
    PRUNE = 1 << 19,
    PROFILE = 1 << 20,
    PACK = 1 << 21,
    WRITING = QUANTIZE | SHRINK | IMATRIX | PRUNE | PROFILE | PACK
};

typedef struct hr_command {
    const char *name;
    unsigned bit; /* by which a flag says that it applies */
    hr_command_fn *perform;
    const char *operand, *synopsis, *help;
} hr_command;

/* Fills the settings from the NULL-terminated arguments that follow the command's name. */
bool hr_flags_parse(const hr_command *command, char **arguments, hr_settings *settings,
                    hr_error *err);
void hr_flags_print_help(const hr_command *command);

typedef struct hr_flag_help {
    const char *heading; /* only of the first flag under it */
    const char *name, *value, *help;
    char letter;
    unsigned commands;
    size_t next;
} hr_flag_help;

/* Steps from zeros through the flags of any of these commands. False after the last. */
bool hr_flags_next(unsigned commands, hr_flag_help *help);

/* Prints the man page, or a shell's completions. */
bool hr_cli_manual(const char *form, const hr_command *commands, size_t count, hr_error *err);

/* Finds the name that a mistyped word most likely meant: offer each, then read `best`. */
typedef struct hr_spelling {
    const char *word, *best;
    size_t distance;
} hr_spelling;
void hr_spelling_offer(hr_spelling *guess, const char *name);

#endif
