/* One table of flags, which drives parsing and help, and so the man page and the completions. */
#include "cli.h"

#include <ctype.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define DIGITS "0123456789"

enum { HELP_COLUMN = 26 };

typedef enum value_kind {
    HEADING,  /* no flag: starts a part of the help */
    SWITCH,   /* bool */
    TEXT,     /* const char * */
    WORDS,    /* hr_words */
    IMAGE,    /* hr_media_files */
    AUDIO,    /* hr_media_files */
    BUDGET,   /* uint32_t, a picture's tokens */
    CHOICE,   /* const char *, one of the words in the value's name */
    NUMBER,   /* uint32_t */
    POSITIVE, /* uint32_t */
    SEED,     /* uint64_t */
    REAL,     /* float */
    SIZE,     /* uint64_t */
} value_kind;

typedef struct flag {
    const char *name;
    char letter;
    value_kind kind;
    const char *value_name;
    size_t offset;
    unsigned commands;
    const char *help;
} flag;

enum {
    WORK = RUN | BENCH | EVAL,
    REPLY = RUN | CHAT,
    SAMPLING = REPLY | SERVE,
    ENGINE = WORK | SERVE | CHAT | INSPECT | WRITING,
    STREAMING = ENGINE & ~WRITING,
    ALL = ENGINE | TOKENIZE | PULL
};

enum { CALIBRATING = IMATRIX | PRUNE | QUANTIZE | SHRINK | PROFILE };

#define AT(field) offsetof(hr_settings, field)
#define PART(title)                                                                                \
    { .kind = HEADING, .help = (title) }

/* clang-format off */
static const flag flags[] = {
    PART("Input"),
    {"--prompt", 'p', TEXT, "TEXT", AT(prompt), RUN | TOKENIZE,
     "the text; without -p or -f it is read from stdin"},
    {"--file", 'f', TEXT, "FILE", AT(file), RUN | TOKENIZE | EVAL,
     "read the text from a file, or - for stdin"},
    {"--tokens", 0, TEXT, "FILE", AT(eval.tokens), EVAL,
     "read token ids separated by white space"},
    {"--max-tokens", 'n', POSITIVE, "N", AT(max_tokens), EVAL, "use only the first N ids"},
    {"--raw", 0, SWITCH, "", AT(raw), RUN, "continue the text, with no chat template"},
    {"--chat", 0, SWITCH, "", AT(chat), TOKENIZE, "apply the chat template, as run does"},
    {"--system", 0, TEXT, "TEXT", AT(system), RUN | CHAT | TOKENIZE,
     "a system message for the template"},
    {"--think", 0, SWITCH, "", AT(think), RUN | CHAT | SERVE | TOKENIZE,
     "ask the template for reasoning"},
    {"--no-think", 0, SWITCH, "", AT(no_think), RUN | CHAT | SERVE | TOKENIZE,
     "ask it for no reasoning"},
    {"--no-history", 0, SWITCH, "", AT(no_history), CHAT, "neither recall nor keep what is typed"},

    PART("Pictures and sound"),
    {"--image", 0, IMAGE, "FILE", AT(media), REPLY | EVAL, "a JPEG, PNG or WebP file; may be repeated"},
    {"--audio", 0, AUDIO, "FILE", AT(media), REPLY | EVAL,
     "a WAV, FLAC, Ogg or MP3 file; may be repeated"},
    {"--image-tokens", 0, BUDGET, "N", AT(image_tokens), SAMPLING | EVAL,
     "most for a picture: 70, 140, 280 (default), 560, 1120"},
    {"--max-media", 0, SIZE, "SIZE", AT(max_media), SAMPLING | EVAL,
     "room for files (default 32M; less with --mem under 8G)"},
    {"--mmproj", 0, TEXT, "FILE|off", AT(options.mmproj), SAMPLING | EVAL | INSPECT | PULL,
     "a GGUF model's towers (default: the file beside it)"},

    PART("Server"),
    {"--host", 0, TEXT, "HOST", AT(server.host), SERVE, "address to listen on (default 127.0.0.1)"},
    {"--port", 0, NUMBER, "N", AT(server.port), SERVE, "port; 0 takes a free one (default 8080)"},
    {"--api-key", 0, TEXT, "KEY", AT(server.api_key), SERVE, "a key that clients must send"},
    {"--parallel", 0, POSITIVE, "N", AT(options.sessions), SERVE,
     "replies to make at once (default 1)"},
    {"--queue", 0, NUMBER, "N", AT(server.queue), SERVE, "replies that may wait (default 64)"},
    {"--allow-origin", 0, TEXT, "LIST", AT(server.allowed_origins), SERVE,
     "other sites whose pages may use the server"},
    {"--allow-host", 0, TEXT, "LIST", AT(server.allowed_hosts), SERVE,
     "other names by which clients reach this machine"},
    {"--max-body", 0, SIZE, "SIZE", AT(server.max_body), SERVE,
     "largest request (default 4M; less with --mem under 8G)"},
    {"--timeout", 0, POSITIVE, "N", AT(server.timeout), SERVE,
     "seconds to wait for a slow client (default 30)"},
    {"--quiet", 0, SWITCH, "", AT(server.quiet), SERVE, "print no line for each reply"},

    PART("Reply (sampling defaults come from the model)"),
    {"--max-tokens", 'n', NUMBER, "N", AT(max_tokens), REPLY,
     "stop after N tokens (default: no limit)"},
    {"--ignore-eos", 0, SWITCH, "", AT(ignore_eos), RUN, "go on after a stop token"},
    {"--temp", 0, REAL, "T", AT(sampling.temperature), SAMPLING,
     "temperature; 0 takes the likeliest token"},
    {"--top-k", 0, NUMBER, "N", AT(sampling.top_k), SAMPLING,
     "keep the N likeliest tokens; 0 keeps all"},
    {"--top-p", 0, REAL, "P", AT(sampling.top_p), SAMPLING,
     "keep the likeliest that add up to P; 1 keeps all"},
    {"--min-p", 0, REAL, "P", AT(sampling.min_p), SAMPLING,
     "keep those at least P times as likely as the best"},
    {"--repeat-penalty", 0, REAL, "X", AT(sampling.repeat_penalty), SAMPLING,
     "scale down logits of the reply's tokens; 1 is off"},
    {"--presence-penalty", 0, REAL, "X", AT(sampling.presence_penalty), SAMPLING,
     "take X from the logits of the reply's tokens"},
    {"--frequency-penalty", 0, REAL, "X", AT(sampling.frequency_penalty), SAMPLING,
     "take X from them once for each occurrence"},
    {"--penalty-window", 0, NUMBER, "N", AT(sampling.penalty_window), SAMPLING,
     "penalise only the last N tokens; 0 for all"},
    {"--seed", 0, SEED, "N", AT(sampling.seed), REPLY,
     "make the reply repeatable (default: random)"},

    PART("Measurement"),
    {"--prompt", 0, NUMBER, "N", AT(bench.prompt), BENCH,
     "tokens to prefill; 0 for none (default 512)"},
    {"--gen", 0, NUMBER, "N", AT(bench.gen), BENCH, "tokens to decode; 0 for none (default 128)"},
    {"--depth", 0, NUMBER, "N", AT(bench.depth), BENCH, "untimed tokens before both (default 0)"},
    {"--reps", 0, POSITIVE, "N", AT(bench.reps), BENCH,
     "repetitions to take the median of (default 3)"},
    {"--parallel", 0, POSITIVE, "N", AT(options.sessions), BENCH,
     "sessions to run at once (default 1)"},
    {"--seed", 0, SEED, "N", AT(bench.seed), BENCH, "seed of the token ids (default 0)"},
    {"--prefill", 0, NUMBER, "N", AT(eval.prefill), EVAL,
     "prefill N ids and decode the rest (default: all)"},
    {"--logits-out", 0, TEXT, "F.npy", AT(eval.logits_out), EVAL,
     "save the logits: float32, [ids, vocabulary]"},
    {"--logits-ref", 0, TEXT, "F.npy", AT(eval.logits_ref), EVAL, "compare with saved logits"},
    {"--reference", 0, WORDS, "MODEL", AT(eval.references), EVAL,
     "compare with another model; may be repeated"},
    {"--chunk", 0, POSITIVE, "N", AT(chunk), EVAL, "start afresh every N ids (default: never)"},
    {"--dump", 0, TEXT, "FOLDER", AT(eval.dump), EVAL, "save what the experts saw and gave, as .npy"},

    PART("Calibration"),
    {"--file", 'f', TEXT, "FILE", AT(file), CALIBRATING, "the text to calibrate on, or - for stdin"},
    {"--max-tokens", 'n', POSITIVE, "N", AT(max_tokens), CALIBRATING, "use only its first N tokens"},
    {"--chunk", 0, POSITIVE, "N", AT(chunk), CALIBRATING, "tokens that are read together (default 512)"},
    {"--keep", 0, POSITIVE, "N", AT(prune.keep), PRUNE, "experts to keep in each layer"},
    {"--rank", 0, TEXT, "NAME", AT(prune.rank), PRUNE, "by contribution (default), frequency or chance"},
    {"--seed", 0, SEED, "N", AT(prune.seed), PRUNE, "seed of --rank chance (default 0)"},
    {"--heal", 0, SWITCH, "", AT(heal), PRUNE | QUANTIZE, "fit the shared expert to what was lost"},

    PART("Types (norms and routers stay precise)"),
    {"--type", 0, TEXT, "TYPE", AT(quantize.type), QUANTIZE,
     "a type such as Q8_0, or a mix such as Q4_K_M"},
    {"--expert-type", 0, TEXT, "TYPE", AT(quantize.expert_type), QUANTIZE,
     "another type for the routed experts"},
    {"--tensor-type", 0, TEXT, "LIST", AT(quantize.tensor_types), QUANTIZE,
     "types by name, as in attn_v=Q6_K,blk.0.*=Q8_0"},
    {"--pure", 0, SWITCH, "", AT(quantize.pure), QUANTIZE, "give the head no more bits than the rest"},
    {"--imatrix", 0, TEXT, "FILE", AT(quantize.imatrix), QUANTIZE,
     "weigh errors by this importance matrix"},

    PART("Output"),
    {"--to", 0, SIZE, "SIZE", AT(target_bytes), SHRINK, "the size to reach, like 8G"},
    {"--output", 'o', TEXT, "FILE", AT(output), WRITING, "the file to write"},
    {"--force", 0, SWITCH, "", AT(force), WRITING, "replace that file if it exists"},

    PART("Engine"),
    {"--mem", 0, SIZE, "SIZE", AT(options.memory), ENGINE,
     "cap on all memory, like 6G (default: what is free)"},
    {"--vram", 0, SIZE, "SIZE", AT(options.vram), STREAMING,
     "cap on the graphics card's (default: what is free)"},
    {"--ctx", 0, NUMBER, "N", AT(options.context), ENGINE,
     "most tokens in all (default: the model's, if it fits)"},
    {"--table", 0, TEXT, "FILE", AT(options.table), ENGINE,
     "a GGUF with the n-gram table, if the model lacks it"},
    {"--norms", 0, CHOICE, "auto|raw|shifted", AT(options.norms), ENGINE,
     "whether stored norm weights have had 1 added"},
    {"--threads", 0, NUMBER, "N", AT(options.threads), ENGINE,
     "threads that compute (default: the physical cores)"},
    {"--batch", 0, NUMBER, "N", AT(options.batch), ENGINE,
     "most prompt tokens a pass (default: from the plan)"},
    {"--device", 0, TEXT, "auto|cpu|cuda", AT(options.device), ENGINE,
     "where to compute (default: a card, if it helps)"},
    {"--misses", 0, TEXT, "auto|cpu|copy", AT(options.misses), STREAMING,
     "what becomes of an expert that the card lacks"},
    {"--no-graphs", 0, SWITCH, "", AT(options.no_graphs), STREAMING,
     "await each kernel, so that --stats can time them"},
    {"--isa", 0, TEXT, "NAME", AT(options.isa), ENGINE,
     "newest instruction set: auto, scalar, avx2, ..."},
    {"--kv", 0, TEXT, "TYPE[,TYPE]", AT(options.kv), ENGINE,
     "keys, values: f16, f32; lossy: q8, tq4, tq3, tq2"},
    {"--quantize", 0, TEXT, "TYPE", AT(options.quantize), ENGINE & ~WRITING,
     "quantise a float model as it loads, as in Q4_K_M"},
    {"--reader", 0, TEXT, "NAME", AT(options.reader), ENGINE,
     "how weights are read: auto, uring or pread"},
    {"--buffered", 0, SWITCH, "", AT(options.buffered), ENGINE,
     "read through the page cache, not by direct I/O"},
    {"--draft", 0, TEXT, "NAME", AT(options.draft), ENGINE,
     "auto (bench, eval: off), off, lookup or mtp"},
    {"--draft-model", 0, TEXT, "FILE", AT(options.draft_model), ENGINE,
     "the drafter (default: the model's own, or beside it)"},
    {"--draft-max", 0, POSITIVE, "N", AT(options.draft_max), ENGINE,
     "most tokens in a guess (default 7; 2 with mtp)"},

    PART("Prefix cache"),
    {"--cache-dir", 0, TEXT, "DIR", AT(prefix.directory), CHAT | SERVE,
     "keep what was read there, for after a restart"},
    {"--cache-quota", 0, SIZE, "SIZE", AT(prefix.quota), CHAT | SERVE,
     "most bytes there (default 16G, or half of the room)"},
    {"--cache-delay", 0, NUMBER, "N", AT(server.cache_delay), SERVE,
     "most seconds before a reply is saved (default 30)"},
    {"--cache-mem", 0, SIZE, "SIZE", AT(prefix.memory), CHAT | SERVE,
     "most of --mem for it (default: from the plan)"},

    PART("Streaming experts"),
    {"--evict", 0, TEXT, "learn|lru", AT(options.evict), STREAMING, "which experts leave memory"},
    {"--look-ahead", 0, TEXT, "MODE", AT(options.look_ahead), STREAMING,
     "read likely experts early: auto, on or off"},
    {"--profile", 0, TEXT, "FILE", AT(options.profile), STREAMING,
     "start with the experts that 'profile' found hot"},
    {"--pack", 0, TEXT, "FILE|off", AT(options.pack), STREAMING | PROFILE,
     "read experts from it (default: MODEL.experts)"},
    {"--trace", 0, TEXT, "FILE", AT(options.trace), STREAMING,
     "log the choice of experts in a new file"},
    {"--route-bias", 0, REAL, "B", AT(options.route_bias), STREAMING,
     "lossy: favour experts in memory by B (default 0)"},
    {"--route-top", 0, POSITIVE, "N", AT(options.route_top), STREAMING,
     "routes that the bias leaves alone (default 3)"},
    {"--route-top-bias", 0, REAL, "B", AT(options.route_top_bias), STREAMING,
     "lossy: a smaller bias for those, the first apart"},

    PART("General"),
    {"--revision", 0, TEXT, "REV", AT(revision), ALL,
     "branch, tag or commit on the hub (default main)"},
    {"--stats", 0, SWITCH, "", AT(stats), WORK, "print speed, memory and time by phase on stderr"},
    {"--json", 0, SWITCH, "", AT(json), ALL & ~SERVE, "print one JSON object"},
    {"--help", 'h', SWITCH, "", AT(help), ALL, "print this help"},
};
/* clang-format on */

static void set_defaults(hr_settings *settings) {
    double start = hr_cli_now();
    uint32_t seed; /* short enough to retype, and exact in any JSON reader */
    if (getentropy(&seed, sizeof seed) < 0) seed = (uint32_t)(uint64_t)(start * 1e9);
    *settings = (hr_settings){
        .start = start,
        .revision = "main",
        .options = {.size = sizeof(hr_model_options), .sessions = 1},
        .prefix = HR_INIT(hr_prefix_options),
        .sampling = {.size = sizeof(hr_sampling),
                     .seed = seed,
                     .temperature = NAN,
                     .top_p = NAN,
                     .min_p = NAN,
                     .top_k = UNSET,
                     .repeat_penalty = NAN,
                     .presence_penalty = NAN,
                     .frequency_penalty = NAN,
                     .penalty_window = UNSET},
        .server =
            {.host = "127.0.0.1", .port = 8080, .queue = 64, .timeout = 30, .cache_delay = 30},
        .max_tokens = UNSET,
        .bench = {.prompt = 512, .gen = 128, .reps = 3},
        .eval = {.prefill = UNSET},
    };
}

/* ---- Values -------------------------------------------------------------------------------- */

static bool parse_whole(const char *text, uint64_t least, uint64_t most, uint64_t *value) {
    if (!*text || text[strspn(text, DIGITS)]) return false;
    *value = strtoull(text, NULL, 10); /* saturates above any `most` */
    return *value >= least && *value <= most;
}

static bool parse_count(const char *text, uint64_t least, uint32_t *count) {
    uint64_t value;
    if (!parse_whole(text, least, INT32_MAX, &value)) return false;
    *count = (uint32_t)value;
    return true;
}

static bool parse_real(const char *text, float *value) {
    char *end;
    *value = strtof(text, &end);
    return end != text && !*end && isfinite(*value);
}

static bool parse_size(const char *text, uint64_t *bytes) {
    static const char units[] = "kmgt";
    char *end;
    double value = strtod(text, &end);
    if (end != text + strspn(text, DIGITS ".")) return false;
    end += strspn(end, " ");
    const char *unit = *end ? strchr(units, tolower((unsigned char)*end)) : NULL;
    if (unit) {
        value = ldexp(value, 10 * (int)(unit - units + 1));
        end += tolower((unsigned char)end[1]) == 'i' ? 2 : 1;
    }
    if (tolower((unsigned char)*end) == 'b') end++;
    if (*end || value < 1 || value > 0x1p60) return false;
    *bytes = (uint64_t)value;
    return true;
}

static bool is_choice(const char *text, const char *choices) {
    for (size_t length; *choices; choices += length + (choices[length] == '|')) {
        length = strcspn(choices, "|");
        if (strlen(text) == length && !strncmp(text, choices, length)) return true;
    }
    return false;
}

static bool add_word(const char *text, hr_words *words) {
    if (words->count == COUNT(words->list)) return false;
    words->list[words->count++] = text;
    return true;
}

static bool add_file(const char *path, hr_media_kind kind, hr_media_files *files) {
    if (files->count == COUNT(files->list)) return false;
    files->list[files->count++] = (hr_media_file){path, kind};
    return true;
}

/* Stores the value. Returns NULL, or what the text should have been. */
static const char *store(const flag *row, const char *text, void *field) {
    switch (row->kind) {
    case NUMBER: return parse_count(text, 0, field) ? NULL : "a whole number from 0 to 2^31 - 1";
    case POSITIVE: return parse_count(text, 1, field) ? NULL : "a whole number from 1 to 2^31 - 1";
    case SEED:
        return parse_whole(text, 0, INT64_MAX, field) ? NULL : "a whole number from 0 to 2^63 - 1";
    case WORDS: return add_word(text, field) ? NULL : "at most 16 values";
    case IMAGE:
    case AUDIO:
        return add_file(text, row->kind == IMAGE ? HR_MEDIA_IMAGE : HR_MEDIA_AUDIO, field)
                   ? NULL
                   : "at most 100 pictures and clips in all";
    case BUDGET:
        return is_choice(text, "70|140|280|560|1120") && parse_count(text, 1, field)
                   ? NULL
                   : "70, 140, 280, 560 or 1120";
    case REAL: return parse_real(text, field) ? NULL : "a number such as 0.8";
    case SIZE: return parse_size(text, field) ? NULL : "a size such as 512M, 6G or 6.5GiB";
    default:
        *(const char **)field = text;
        return row->kind == TEXT || is_choice(text, row->value_name) ? NULL : row->value_name;
    }
}

/* ---- Names --------------------------------------------------------------------------------- */

enum { LONGEST_NAME = 31 };

static size_t edit_distance(const char *word, const char *name) {
    size_t length = strnlen(name, LONGEST_NAME), row[LONGEST_NAME + 1];
    for (size_t i = 0; i <= length; i++)
        row[i] = i;
    for (; *word; word++) {
        size_t diagonal = row[0]++;
        for (size_t i = 1; i <= length; i++) {
            size_t replaced = diagonal + (tolower((unsigned char)*word) != name[i - 1]);
            diagonal = row[i];
            row[i] = smaller(replaced, smaller(row[i], row[i - 1]) + 1);
        }
    }
    return row[length];
}

void hr_spelling_offer(hr_spelling *guess, const char *name) {
    const char *word = guess->word + strspn(guess->word, "-"), *bare = name + strspn(name, "-");
    size_t distance = edit_distance(word, bare), shared = smaller(strlen(word), strlen(bare));
    bool close = distance <= 2 && distance < shared;
    bool extends = shared >= 3 && !strncmp(word, bare, shared); /* --temperature for --temp */
    if (!(close || extends) || (guess->best && distance >= guess->distance)) return;
    guess->best = name;
    guess->distance = distance;
}

static const flag *find_flag(const char *name, unsigned commands) {
    for (const flag *row = flags; row < flags + COUNT(flags); row++) {
        if (!(row->commands & commands)) continue;
        if (!strcmp(name, row->name) || (name[1] == row->letter && !name[2])) return row;
    }
    return NULL;
}

static bool refuse_flag(const hr_command *command, const char *name, hr_error *err) {
    hr_spelling guess = {.word = name};
    for (const flag *row = flags; row < flags + COUNT(flags); row++)
        if (row->commands & command->bit) hr_spelling_offer(&guess, row->name);
    if (guess.best && !find_flag(name, ALL))
        return fail_usage(err, "unknown flag %s; did you mean %s?", name, guess.best);
    return fail_usage(err, "%s has no flag %s; see 'headrace %s --help'", command->name, name,
                      command->name);
}

/* ---- The command line ---------------------------------------------------------------------- */

/* Takes the flag at *next, and leaves *next at its last argument. */
static bool take_flag(const hr_command *command, char ***next, hr_settings *settings,
                      hr_error *err) {
    char *name = **next, *value = strchr(name + 2, '=');
    if (value) *value++ = '\0';
    const flag *row = find_flag(name, command->bit);
    if (!row) return refuse_flag(command, name, err);
    void *field = (char *)settings + row->offset;
    if (row->kind == SWITCH) {
        *(bool *)field = true;
        return !value || fail_usage(err, "%s takes no value", name);
    }
    if (!value) value = *++*next;
    if (!value) return fail_usage(err, "%s needs a value: %s %s", name, name, row->value_name);
    const char *wanted = store(row, value, field);
    return !wanted || fail_usage(err, "%s takes %s, not '%s'", name, wanted, value);
}

bool hr_flags_parse(const hr_command *command, char **arguments, hr_settings *settings,
                    hr_error *err) {
    set_defaults(settings);
    bool flags_ended = false;
    for (; *arguments && !settings->help; arguments++) {
        const char *argument = *arguments;
        if (flags_ended || argument[0] != '-' || !argument[1]) {
            if (settings->model)
                return fail_usage(err, "unexpected '%s'; usage: headrace %s %s %s", argument,
                                  command->name, command->operand, command->synopsis);
            settings->model = argument;
        } else if (!strcmp(argument, "--")) {
            flags_ended = true;
        } else if (!take_flag(command, &arguments, settings, err)) {
            return false;
        }
    }
    /* Only a command that replies loads a drafter unasked. */
    if (!settings->options.draft && !settings->options.draft_model &&
        !(command->bit & (SAMPLING | INSPECT)))
        settings->options.draft = "off";
    if (settings->help || (settings->model && (settings->output || !(command->bit & WRITING))))
        return true;
    return fail_usage(err, "%s is missing; usage: headrace %s %s %s",
                      settings->model ? "-o FILE" : command->operand, command->name,
                      command->operand, command->synopsis);
}

bool hr_flags_next(unsigned commands, hr_flag_help *help) {
    const char *heading = NULL;
    for (size_t i = help->next; i < COUNT(flags); i++) {
        const flag *row = &flags[i];
        if (row->kind == HEADING) heading = row->help;
        if (!(row->commands & commands)) continue;
        *help = (hr_flag_help){heading,       row->name, row->value_name, row->help, row->letter,
                               row->commands, i + 1};
        return true;
    }
    return false;
}

void hr_flags_print_help(const hr_command *command) {
    printf("Usage: headrace %s %s %s\n\n%s.\n", command->name, command->operand, command->synopsis,
           command->help);
    for (hr_flag_help f = {0}; hr_flags_next(command->bit, &f);) {
        if (f.heading) printf("\n%s:\n", f.heading);
        int width = f.letter ? printf("  -%c, ", f.letter) : printf("  ");
        width += printf("%s %s", f.name, f.value);
        printf("%*s %s\n", width < 25 ? 25 - width : 0, "", f.help);
    }
}
