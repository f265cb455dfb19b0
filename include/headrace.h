/* headrace: runs mixture-of-experts language models that are bigger than memory.
 *
 * Errors.  A call that can fail takes an hr_error last (NULL is allowed) and returns false or NULL.
 *          The library neither prints nor exits, and every handle stays usable after a failure.
 * Structs. Those that start with `size` grow in later releases. Start from HR_INIT, which sets it:
 *          hr_model_options options = HR_INIT(hr_model_options);
 * Threads. Use a model and its sessions from one thread at a time. A tokenizer may be shared.
 *          A callback may read a model's info and counters, but not change it or its sessions.
 */
#ifndef HEADRACE_H
#define HEADRACE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define HR_API __attribute__((visibility("default")))
#define HR_INIT(type)                                                                              \
    { .size = sizeof(type) }

typedef int32_t hr_token;
typedef struct hr_model hr_model;         /* weights, caches and threads */
typedef struct hr_session hr_session;     /* one growing sequence of tokens */
typedef struct hr_tokenizer hr_tokenizer; /* vocabulary, chat template and sampling defaults */
typedef struct hr_sampler hr_sampler;     /* picks tokens from logits */

enum { HR_NO_TOKEN = -1 };

HR_API const char *hr_version(void);

/* Frees memory that a call handed over. */
HR_API void hr_free(void *memory);

/* ---- Errors and progress ------------------------------------------------------------------- */

typedef enum hr_status {
    HR_OK,
    HR_ERROR_ARGUMENT,    /* the caller's value is wrong */
    HR_ERROR_IO,          /* a file is missing or cannot be read */
    HR_ERROR_FORMAT,      /* a file is cut, corrupt or inconsistent */
    HR_ERROR_UNSUPPORTED, /* a sound file, or a device, that headrace cannot use */
    HR_ERROR_MEMORY,      /* the budget, or the machine, is too small */
    HR_ERROR_CONTEXT,     /* more tokens than the context holds */
    HR_ERROR_TEMPLATE,    /* the chat template failed, or refused the conversation */
    HR_ERROR_NUMERIC,     /* the model produced NaN or infinity */
    HR_ERROR_CANCELLED,   /* the caller's callback returned false */
    HR_ERROR_DEVICE,      /* no graphics card can be used, or it has failed */
} hr_status;

typedef struct hr_error {
    hr_status status;
    char message[1020]; /* one line: the cause, the file, and what to do */
} hr_error;

typedef enum hr_stage {
    HR_STAGE_LOAD,   /* counts bytes */
    HR_STAGE_PROMPT, /* counts tokens, of a call that feeds more than one */
    HR_STAGE_WRITE,  /* counts bytes of a file being made */
    HR_STAGE_CORPUS, /* counts tokens of a corpus, at each reading of it */
    HR_STAGE_FIT,    /* counts layers that healing has fitted */
    HR_STAGE_TOWER,  /* counts layers, for each picture and each window of sound */
} hr_stage;

/* Called often during long work, last with done == total. Return false to cancel the work. */
typedef bool hr_progress_fn(void *user, hr_stage stage, uint64_t done, uint64_t total);

/* ---- Models -------------------------------------------------------------------------------- */

/* Zero or NULL selects the default of any field. */
typedef struct hr_model_options {
    size_t size;
    uint64_t memory;    /* cap on the process's peak resident bytes; default: what is available */
    uint32_t context;   /* most tokens in a session; default: the model's, or what memory allows */
    uint32_t sessions;  /* sessions that the plan leaves a full context for; default 1 */
    uint32_t threads;   /* default: the physical cores that this process may use */
    uint32_t batch;     /* most prompt tokens in one pass; default: from the plan */
    const char *device; /* "cpu", "cuda", or "auto": a card if one can be used and would help */
    const char *isa;    /* newest instruction set to use: "auto", "scalar", "avx2", ... */
    const char *kv;     /* "f16" or "f32"; lossy: "q8", "tq4", "tq3", "tq2"; or "KEYS,VALUES" */
    const char *reader; /* "auto", "uring" or "pread" */
    bool buffered;      /* read through the page cache even where direct I/O works */
    hr_progress_fn *progress;
    void *progress_user;
    uint64_t reserved;  /* bytes of `memory` that the caller will allocate for itself */
    const char *draft;  /* "auto": whatever pays; "off"; "lookup" or "mtp": drafts of full length */
    uint32_t draft_max; /* most tokens in a draft, up to 15; default 7, or 2 for "mtp" */
    const char *draft_model; /* default: the model's own MTP head, or an mtp-*.gguf beside it */
    const char *evict;       /* which experts leave memory: "learn" or "lru" */
    const char *look_ahead;  /* read likely experts early: "auto" (while it pays), "on" or "off" */
    const char *profile;     /* an STRP file, whose hottest experts are read at the start */
    const char *pack;     /* a pack of the experts, or "off"; default: MODEL.experts if it exists */
    const char *trace;    /* a new file, to log every layer's choice of experts in */
    float route_bias;     /* lossy: taken from the logits of absent experts, for the choice */
    float route_top_bias; /* the same for the protected routes, the first apart */
    uint32_t route_top;   /* how many routes are protected; default 3 */
    const char *table;    /* a GGUF file with the model's n-gram table; default: the model's own */
    const char *norms; /* "raw" or "shifted": whether stored norm weights lack their 1; or "auto" */
    const char
        *quantize; /* a type or a mix, such as "Q4_K_M", that float matrices get as they load */
    const char *mmproj; /* a GGUF file of towers, or "off"; default: its own, or one beside it */
    uint64_t media_reserved; /* as `reserved`, but only for a model that sees or hears */
    uint64_t vram;      /* cap on the process's memory on the card; default: what is available */
    const char *misses; /* experts that the card lacks: "cpu", "copy", or "auto": by their rates */
    bool no_graphs;     /* launch and await each kernel by itself: slow, but phases are timed */
} hr_model_options;

/* Reads the headers and the tokenizer of a GGUF file (any shard) or a Hugging Face or MLX folder,
 * and makes the memory plan. Reads no weights. `options` may be NULL. */
HR_API hr_model *hr_model_open(const char *path, const hr_model_options *options, hr_error *err);

/* Reads the weights that stay in memory. The first session does this if the caller has not. */
HR_API bool hr_model_load(hr_model *model, hr_error *err);

/* Destroy the model's sessions first. */
HR_API void hr_model_close(hr_model *model);

/* Owned by the model. Fails for a model without a usable one, which still runs on token ids. */
HR_API const hr_tokenizer *hr_model_tokenizer(const hr_model *model, hr_error *err);

/* Strings live as long as the model. Loading may shrink an automatic budget, and so the plan. */
typedef struct hr_model_info {
    size_t size;
    const char *architecture, *format, *device, *isa, *kv;
    const char *reader; /* for instance "io_uring, direct" */
    uint32_t layers, attention_layers, width, heads, kv_heads, head_size, vocabulary;
    uint32_t ffn_width; /* of a dense layer or of one expert */
    uint32_t experts, experts_used;
    uint32_t trained_context;
    uint32_t files;
    uint64_t file_bytes, parameters;

    uint64_t dense_bytes;        /* weights that stay in memory */
    uint64_t expert_bytes;       /* all experts */
    uint64_t table_bytes;        /* embedding rows that stay on disk */
    uint64_t token_bytes;        /* weights that one token reads */
    uint64_t token_expert_bytes; /* the experts among them */
    uint64_t kv_bytes_per_token; /* borrowed from the expert cache as a session grows */
    uint64_t state_bytes;        /* of a session with a checkpoint, apart from keys and values */
    uint64_t batch_bytes;        /* borrowed while a prompt is read */
    uint64_t process_bytes;      /* code, tokenizer, tables and a margin */
    uint64_t cache_bytes;        /* expert cache while nothing is borrowed */
    uint64_t budget, least_budget;
    uint32_t context, batch, threads;
    bool automatic_budget;
    bool resident;    /* every weight fits; experts stream only if sessions borrow their room */
    const char *pack; /* the path of the one in use, or NULL */

    bool sees, hears;     /* it has a tower for pictures, or for sound */
    uint64_t tower_bytes; /* their weights, which are read when they are first needed */

    /* With a card, sessions and batches take its memory, and dense_bytes counts both places. */
    const char *card;        /* its name; NULL on the CPU */
    const char *device_note; /* why "auto" could not use one that would have helped, or NULL */
    uint64_t vram_budget;
    uint64_t least_vram;         /* for the dense weights that are on it now */
    uint64_t vram_process_bytes; /* the driver's */
    uint64_t vram_dense_bytes, ram_dense_bytes;
    uint64_t vram_cache_bytes; /* experts, while nothing is borrowed */
    bool automatic_vram;
} hr_model_info;

HR_API void hr_model_get_info(const hr_model *model, hr_model_info *info);

/* Lists the weight types in use: returns the name of the index-th, or NULL past the last. */
HR_API const char *hr_model_weight_type(const hr_model *model, size_t index, uint64_t *bytes);

typedef struct hr_speed {
    size_t size;
    double ram, disk; /* bytes a second */
    double limit;     /* tokens a second, were every weight in RAM, or VRAM, and arithmetic free */
    double expected;  /* tokens a second of decode without drafts, early in a conversation */
    double hit_rate;  /* the share of experts that this supposes to be found in memory */
    double vram, bus; /* bytes a second on the card, and to it; 0 on the CPU */
} hr_speed;

/* Times RAM, the disk and the kernels of the model's types, for a moment and inside the budget.
 * For a model that fits in the processor's caches, `ram` is their speed. */
HR_API bool hr_model_measure_speed(hr_model *model, hr_speed *speed, hr_error *err);

/* Counters since hr_model_open. Subtract two readings to measure the work between them. */
typedef struct hr_stats {
    size_t size;
    uint64_t disk_bytes;
    uint64_t expert_hits, expert_misses; /* an expert counts once a pass, whatever the rows */
    uint64_t kv_bytes;                   /* held by all sessions now, recurrent state apart */
    uint64_t peak_rss_bytes;
    uint64_t drafted, accepted; /* tokens that a pass verified, and those of them that were right */
    uint64_t expert_guesses;    /* experts that look-ahead read */
    uint64_t good_guesses;      /* those that were then needed; they count as misses too */
    uint64_t media_encoded;     /* pictures, and windows of sound, that went through a tower */
    uint64_t vram_hits;         /* among expert_hits; the others were in RAM */
    uint64_t peak_vram_bytes;   /* ours, and the allowance for the driver's */
} hr_stats;

HR_API void hr_model_get_stats(const hr_model *model, hr_stats *stats);

typedef enum hr_tier { HR_TIER_DISK, HR_TIER_RAM, HR_TIER_VRAM } hr_tier;

/* For each of info.layers * info.experts, layer by layer: the fastest hr_tier that holds it now,
 * and the tokens that have chosen it since hr_model_open. Either array may be NULL. */
HR_API void hr_model_get_experts(const hr_model *model, uint8_t *tiers, uint64_t *uses);

/* Writes those experts, the most used first, as a file for the option `profile`. */
HR_API bool hr_model_save_profile(const hr_model *model, const char *path, bool replace,
                                  hr_error *err);

/* Copies the experts of a model that is not loaded into a file for the option `pack`. */
HR_API bool hr_model_save_pack(hr_model *model, const char *path, bool replace, hr_error *err);

/* Lists where the time of all passes went: returns the name of the index-th phase, or NULL past
 * the last. The phases do not overlap; the wait for the disk is the one named "disk". */
HR_API const char *hr_model_phase(const hr_model *model, size_t index, double *seconds);

/* ---- Sessions ------------------------------------------------------------------------------ */

HR_API hr_session *hr_session_create(hr_model *model, hr_error *err);
HR_API void hr_session_destroy(hr_session *session);

/* Appends tokens. After a failure the session holds the tokens that it held before the call, but
 * perhaps no logits. */
HR_API bool hr_session_feed(hr_session *session, const hr_token *tokens, size_t count,
                            hr_error *err);

/* Feeds several sessions of one model in shared passes, so that each weight is read once for all.
 * On the CPU, each session gets the very bits that it would get alone. */
HR_API bool hr_sessions_feed(hr_session *const sessions[], const hr_token *const tokens[],
                             const size_t counts[], size_t session_count, hr_error *err);

/* Receives the logits that follow tokens[index], in order. Return false to cancel. */
typedef bool hr_logits_fn(void *user, size_t index, const float *logits);

/* As hr_session_feed, and hands over the logits after every token. */
HR_API bool hr_session_score(hr_session *session, const hr_token *tokens, size_t count,
                             hr_logits_fn *receive, void *user, hr_error *err);

/* Chooses the token that follows `logits`. Return false if the reply ends with it. */
typedef bool hr_pick_fn(void *user, const float *logits, hr_token *token);

/* One session's part in a step of generation. */
typedef struct hr_step {
    size_t size;
    hr_session *session;
    const hr_token *tokens; /* to append: the last one picked, or a piece of a prompt */
    size_t count;
    hr_pick_fn *pick; /* NULL while more of the prompt is to come */
    void *user;
    /* NULL, or a promise that `pick` would only call hr_sample with it. A card may then keep the
     * logits to itself: `pick` gets NULL for them, and finds the sampled token in *token. */
    hr_sampler *sampler;
} hr_step;

/* Feeds the sessions together, as hr_sessions_feed does, then has each one's next token picked.
 * A session may draft the tokens to come and run them in the same pass; `pick` is then called again
 * for as long as it chooses what was drafted. It sees the logits that it would see without drafts,
 * so the reply is the same; on a card, up to rounding. Every picked token but the last is appended
 * to the session.
 * A failure takes all of the step back, whatever was picked. */
HR_API bool hr_sessions_step(const hr_step steps[], size_t count, hr_error *err);

/* One value a vocabulary entry, following the last token fed. Valid until the session changes.
 * NULL for a new or rewound session, until it is fed a token. A `pick` must use its argument. */
HR_API const float *hr_session_logits(const hr_session *session);

HR_API size_t hr_session_length(const hr_session *session);

/* Keeps the first `length` tokens. Recurrent layers cannot step back, so a model that has them
 * reads the kept tokens again in the next feed: from the checkpoint, if it lies among them. */
HR_API void hr_session_rewind(hr_session *session, size_t length);

/* Makes the present length cheap to rewind to, in place of any earlier checkpoint. */
HR_API bool hr_session_checkpoint(hr_session *session, hr_error *err);

/* ---- Text ---------------------------------------------------------------------------------- */

/* Opens a model's tokenizer alone, whatever its architecture and weights. */
HR_API hr_tokenizer *hr_tokenizer_open(const char *path, hr_error *err);
HR_API void hr_tokenizer_close(hr_tokenizer *tokenizer);

enum {
    HR_ENCODE_BOS = 1,     /* start with the beginning-of-text token, if the model uses one */
    HR_ENCODE_CONTROL = 2, /* spellings of control tokens become those tokens: trusted text only */
};

/* Encodes UTF-8 text. Release *tokens with hr_free. */
HR_API bool hr_encode(const hr_tokenizer *tokenizer, const char *text, size_t length,
                      unsigned flags, hr_token **tokens, size_t *count, hr_error *err);

/* A token's bytes, which may begin or end inside a UTF-8 character. Empty for an id with none. */
HR_API const char *hr_token_bytes(const hr_tokenizer *tokenizer, hr_token token, size_t *length);
HR_API bool hr_token_is_control(const hr_tokenizer *tokenizer, hr_token token);
HR_API bool hr_token_is_stop(const hr_tokenizer *tokenizer, hr_token token);

typedef struct hr_chat hr_chat; /* a conversation, before the model's template lays it out */

HR_API hr_chat *hr_chat_create(hr_error *err);
HR_API void hr_chat_destroy(hr_chat *chat);
HR_API bool hr_chat_add(hr_chat *chat, const char *role, const char *text, size_t length,
                        hr_error *err);

/* Sets a variable of the template to a JSON value: ("enable_thinking", "false"), for instance.
 * "messages", "tools" and "continue_final_message" mean what they mean to transformers. */
HR_API bool hr_chat_set(hr_chat *chat, const char *name, const char *json, hr_error *err);

/* Applies the model's template, ending where the assistant's reply begins. Only the template's own
 * text can become control tokens. Release *tokens with hr_free. */
HR_API bool hr_chat_encode(const hr_chat *chat, const hr_tokenizer *tokenizer, hr_token **tokens,
                           size_t *count, hr_error *err);

/* ---- Pictures and sound -------------------------------------------------------------------- */

typedef struct hr_media hr_media; /* a picture or a clip, for one model */

typedef enum hr_media_kind { HR_MEDIA_ANY, HR_MEDIA_IMAGE, HR_MEDIA_AUDIO } hr_media_kind;

enum {
    HR_MEDIA_MAX_BYTES = 128 << 20,
    HR_MEDIA_MAX_PIXELS = 1 << 27,
    HR_MEDIA_MAX_SECONDS = 1800,
    HR_MEDIA_MAX_ITEMS = 100, /* in a conversation */
};

/* Zero or NULL selects the default of any field. */
typedef struct hr_media_options {
    size_t size;
    const char *name;      /* for messages, such as a file's path */
    hr_media_kind kind;    /* a file of the other kind is refused */
    uint32_t image_tokens; /* 70, 140, 280, 560 or 1120; default: the model's */
} hr_media_options;

/* Takes a copy of a JPEG, PNG, WebP, WAV, FLAC, Ogg or MP3 file, which counts as the caller's own
 * memory. Checks its header against the limits, and that the model has a tower for it. Decoding
 * waits until a session needs it. Any thread may call this. `options` may be NULL. */
HR_API hr_media *hr_media_open(const hr_model *model, const void *bytes, size_t size,
                               const hr_media_options *options, hr_error *err);

/* A session that has the item keeps it for as long as it needs to. */
HR_API void hr_media_close(hr_media *media);

typedef struct hr_media_info {
    size_t size;
    hr_media_kind kind;
    const char *format;     /* "JPEG", for instance */
    uint32_t width, height; /* of a picture, upright */
    double seconds;         /* of a clip */
    uint32_t tokens;        /* in a prompt, apart from the markers around them */
} hr_media_info;

HR_API void hr_media_get_info(const hr_media *media, hr_media_info *info);

/* Marks an item's place, for hr_prompt_place_media: in the last message if that has this role, else
 * in a new one. An hr_chat_add with the same role goes on after the item. In the JSON of
 * "messages", the mark is a part of the content: {"type": "image"} or {"type": "audio"}. */
HR_API bool hr_chat_add_media(hr_chat *chat, const char *role, hr_media_kind kind, hr_error *err);

/* ---- Saved state and the prefix cache ------------------------------------------------------ */

/* Writes the session's tokens and state to a file, which appears whole or not at all. */
HR_API bool hr_session_save(hr_session *session, const char *path, hr_error *err);

/* Replaces what the session holds; it has no logits afterwards, and after a failure no tokens. A
 * file of other weights or settings is an HR_ERROR_UNSUPPORTED. */
HR_API bool hr_session_load(hr_session *session, const char *path, hr_error *err);

/* Keeps what sessions have read, so that no prompt is read twice. It borrows from the model's
 * budget, and repays whenever a session needs the room. Use it from the model's thread:
 *
 *     hr_prefix_cache_resume(cache, session, &prompt, err);
 *     while ((count = hr_prefix_cache_next(cache, session, &prompt)))
 *         hr_session_feed(session, prompt.tokens + hr_session_length(session), count, err);
 *     ... generate ...
 *     hr_prefix_cache_remember(cache, session, err);
 */
typedef struct hr_prefix_cache hr_prefix_cache;

/* Zero or NULL selects the default of any field. */
typedef struct hr_prefix_options {
    size_t size;
    uint64_t memory;       /* most bytes that it holds; default: a share of the budget */
    const char *directory; /* where prefixes outlive the process; made if absent; default: none */
    uint64_t quota;        /* most bytes there; default: 16 GiB, or half of the disk's room */
} hr_prefix_options;

/* A prompt, and the places in it where a later one may begin to differ; 0 if they are unknown.
 * Recurrent state can be resumed only from such places. */
typedef struct hr_prompt {
    size_t size;
    const hr_token *tokens;
    size_t count;
    size_t system_end; /* other conversations begin with so many of the tokens */
    size_t stable_end; /* and the next turn of this one with so many */
    size_t cached;     /* set by hr_prefix_cache_resume: the tokens that need not be read */
    size_t fork;       /* likewise: where it parts from earlier prompts, if that is worth a stop */
} hr_prompt;

/* Sets system_end and stable_end of the prompt that hr_chat_encode made of this conversation. */
HR_API void hr_chat_find_boundaries(const hr_chat *chat, const hr_tokenizer *tokenizer,
                                    hr_prompt *prompt);

/* A model has one at most. `options` may be NULL. */
HR_API hr_prefix_cache *hr_prefix_cache_create(hr_model *model, const hr_prefix_options *options,
                                               hr_error *err);

/* Saves nothing: flush first. Destroy it before its model. */
HR_API void hr_prefix_cache_destroy(hr_prefix_cache *cache);

/* Makes the session hold the longest start of the prompt that it, the cache or the directory has,
 * short of the last token. A file that cannot be used is a miss, not a failure. */
HR_API bool hr_prefix_cache_resume(hr_prefix_cache *cache, hr_session *session, hr_prompt *prompt,
                                   hr_error *err);

/* The most of a resumed prompt to feed before asking again; 0 once all is fed. Remembers the
 * session if it stands at a boundary. */
HR_API size_t hr_prefix_cache_next(hr_prefix_cache *cache, hr_session *session,
                                   const hr_prompt *prompt);

/* Keeps what the session has read: after a reply, or when a prompt is given up half way. A failure
 * harms nothing. */
HR_API bool hr_prefix_cache_remember(hr_prefix_cache *cache, hr_session *session, hr_error *err);

/* Writes what the directory lacks. Prefixes that memory has no room for are written at once. */
HR_API bool hr_prefix_cache_flush(hr_prefix_cache *cache, hr_error *err);

typedef struct hr_prefix_stats {
    size_t size;
    uint64_t prompt_tokens, cached_tokens; /* of all prompts that were resumed */
    uint64_t restored_tokens;              /* read from the directory */
    uint64_t memory_bytes;                 /* held now, with the pages that sessions share */
    uint64_t disk_bytes, quota;
} hr_prefix_stats;

HR_API void hr_prefix_cache_get_stats(const hr_prefix_cache *cache, hr_prefix_stats *stats);

/* ---- Pictures and sound in prompts --------------------------------------------------------- */

/* An item stands in a prompt as soft tokens: ids below HR_NO_TOKEN that follow from its content. So
 * equal items give equal prompts, for the prefix cache and for saved sessions too.
 *
 * This puts items, in order for each kind, where a prompt has the model's placeholders. It must
 * have one for each item, which becomes the item's soft tokens between their markers, or one for
 * each soft token. Returns the new tokens, to which the prompt and its boundaries then refer;
 * release them with hr_free. Any thread may call it. */
HR_API hr_token *hr_prompt_place_media(const hr_model *model, hr_prompt *prompt,
                                       hr_media *const items[], size_t count, hr_error *err);

/* Gives the session the items whose soft tokens it may have to read, in place of any that it had.
 * Where a picture's tokens see one another both ways, it is read once its last token is fed, and
 * there are no logits until then. */
HR_API bool hr_session_attach(hr_session *session, hr_media *const items[], size_t count,
                              hr_error *err);

/* Decodes and encodes what feeding these tokens next will need. A feed would do so itself, but one
 * corrupt file would then fail all the sessions that are fed together. */
HR_API bool hr_session_encode_media(hr_session *session, const hr_token *tokens, size_t count,
                                    hr_error *err);

/* ---- Sampling ------------------------------------------------------------------------------ */

typedef struct hr_sampling {
    size_t size;
    uint64_t seed;
    float temperature;       /* 0 takes the likeliest token */
    float top_p;             /* 0 and 1 keep all */
    float min_p;             /* 0 keeps all */
    uint32_t top_k;          /* 0 keeps all */
    float repeat_penalty;    /* 0 and 1 change nothing */
    float presence_penalty;  /* taken from the logit of each token that occurred */
    float frequency_penalty; /* taken once for each time that it occurred */
    uint32_t penalty_window; /* how many of the last tokens count; 0 for all */
} hr_sampling;

/* The values that the model's files ask for, else its family's. */
HR_API void hr_sampling_defaults(const hr_tokenizer *tokenizer, hr_sampling *sampling);

HR_API hr_sampler *hr_sampler_create(const hr_sampling *sampling, uint32_t vocabulary,
                                     hr_error *err);
HR_API void hr_sampler_destroy(hr_sampler *sampler);

/* Adds `bias` to a token's logit in every later pick, before the penalties. */
HR_API bool hr_sampler_bias(hr_sampler *sampler, hr_token token, float bias, hr_error *err);

/* Picks the next token, and counts it for the penalties. */
HR_API hr_token hr_sample(hr_sampler *sampler, const float *logits);

typedef struct hr_logprob {
    float value; /* the natural logarithm of the token's probability */
    hr_token token;
} hr_logprob;

/* Returns a token's log-probability as the model gave it, and lists the `count` likeliest tokens,
 * best first. Entries past the last possible token have the value -infinity. */
HR_API float hr_logprobs(const float *logits, uint32_t vocabulary, hr_token token,
                         hr_logprob best[], size_t count);

/* ---- Replies ------------------------------------------------------------------------------- */

/* Follows the tokens of one reply: sorts them into reasoning, text and tool calls, in the model's
 * own dialect, and says which tokens may come next if the reply must have a certain form. */
typedef struct hr_reply hr_reply;

typedef enum hr_piece {
    HR_PIECE_REASONING,
    HR_PIECE_TEXT,
    HR_PIECE_CALL,      /* a call begins; the text is the tool's whole name */
    HR_PIECE_ARGUMENTS, /* more of its arguments, which so far are the start of a JSON object */
    HR_PIECE_CALL_END,  /* no text. A call that was cut short or is malformed never gets this. */
} hr_piece;

/* The text is whole UTF-8 characters, without a terminator, and lasts until the call returns. */
typedef void hr_reply_fn(void *user, hr_piece piece, const char *text, size_t length);

typedef enum hr_tool_use {
    HR_TOOLS_AUTO,     /* the model chooses */
    HR_TOOLS_NONE,     /* it makes no call */
    HR_TOOLS_REQUIRED, /* it must make a call, with arguments that fit the tool's schema */
} hr_tool_use;

/* Zero or NULL selects the default of any field. The reply keeps no pointer but `user`. */
typedef struct hr_reply_options {
    size_t size;
    hr_reply_fn *receive;
    void *user;
    const hr_token *prompt; /* its end tells whether the reply begins inside reasoning */
    size_t prompt_count;
    bool raw;                 /* all is text: for a prompt that no template made */
    const char *const *stops; /* the text, but not reasoning or a call, ends before any of these */
    size_t stop_count;
    const char *tools; /* a JSON array of {"function": {"name", "parameters", "strict"}} */
    hr_tool_use tool_use;
    const char *tool;         /* the name of the one tool that must be called */
    bool single_call;         /* the reply ends with its first call */
    const char *schema;       /* a JSON schema that the text must fit */
    uint32_t reasoning_limit; /* tokens after which reasoning must end; default: no limit */
} hr_reply_options;

/* Fails with HR_ERROR_ARGUMENT, naming the cause, for a form that cannot be enforced. */
HR_API hr_reply *hr_reply_create(const hr_tokenizer *tokenizer, const hr_reply_options *options,
                                 hr_error *err);
HR_API void hr_reply_destroy(hr_reply *reply);

/* The logits to sample from: `logits` itself if any token may come next, else a copy with
 * -infinity for those that may not, valid until the next call. NULL after a failure. */
HR_API const float *hr_reply_filter(hr_reply *reply, const float *logits, uint32_t vocabulary,
                                    hr_error *err);

/* False if hr_reply_filter will never change the logits. */
HR_API bool hr_reply_has_filter(const hr_reply *reply);

/* Takes each picked token, a stop token too, and hands over the pieces that are now certain. Once
 * the reply has ended, tokens are ignored. */
HR_API bool hr_reply_take(hr_reply *reply, hr_token token, hr_error *err);

/* Ends the reply here, unless it has ended, and hands over the text that was held back. */
HR_API bool hr_reply_cut(hr_reply *reply, hr_error *err);

typedef enum hr_ending {
    HR_ENDING_NONE,  /* the reply goes on */
    HR_ENDING_TURN,  /* the model ended its turn, with no finished call */
    HR_ENDING_CALLS, /* it ended its turn, and waits for the results of calls */
    HR_ENDING_STOP,  /* the text reached a stop string */
    HR_ENDING_CUT,   /* by hr_reply_cut */
} hr_ending;

typedef struct hr_reply_info {
    size_t size;
    hr_ending ending;
    uint32_t stop;  /* with HR_ENDING_STOP, the index of the string */
    uint32_t calls; /* finished ones */
    uint32_t reasoning_tokens;
} hr_reply_info;

HR_API void hr_reply_get_info(const hr_reply *reply, hr_reply_info *info);

/* ---- Measuring ----------------------------------------------------------------------------- */

/* Text to calibrate or measure on. It is read in chunks, each from an empty context; where the
 * model has a beginning-of-text token, that replaces each chunk's first. */
typedef struct hr_corpus {
    size_t size;
    const hr_token *tokens;
    size_t count;
    uint32_t chunk;   /* tokens; default 512 */
    const char *name; /* for messages and for the header of an importance matrix */
} hr_corpus;

/* KL is KL(reference || model) in nats. Each error is the standard error of the value before it,
 * taking rows as independent. What the rows do not determine is NaN. */
typedef struct hr_scores {
    size_t size;
    uint64_t rows;
    double perplexity, perplexity_error;
    double reference_perplexity, reference_perplexity_error;
    double kl_mean, kl_error;
    double kl_median, kl_p90, kl_p99, kl_max;
    double top1; /* the share of rows in which both find the same token likeliest */
} hr_scores;

typedef struct hr_tally hr_tally; /* adds rows of logits up into scores */

HR_API hr_tally *hr_tally_create(uint32_t vocabulary, hr_error *err);
HR_API void hr_tally_destroy(hr_tally *tally);

/* `reference` may be NULL, and `next`, the token that really followed, HR_NO_TOKEN. */
HR_API bool hr_tally_add(hr_tally *tally, const float *logits, const float *reference,
                         hr_token next, hr_error *err);
HR_API void hr_tally_get(hr_tally *tally, hr_scores *scores);

typedef struct hr_baseline hr_baseline; /* a reference model's logits on a corpus */

/* Keeps the logits in an unnamed file in `folder`, four bytes for each token of the corpus and of
 * the vocabulary. The reference may then be closed, so that models take turns in one budget. */
HR_API hr_baseline *hr_baseline_record(hr_model *reference, const hr_corpus *corpus,
                                       const char *folder, hr_error *err);
HR_API bool hr_baseline_compare(const hr_baseline *baseline, hr_model *model, hr_scores *scores,
                                hr_error *err);
HR_API void hr_baseline_destroy(hr_baseline *baseline);

/* What one token met in one layer of experts. Valid during the callback. */
typedef struct hr_layer_view {
    size_t size;
    uint32_t layer, width, routes;
    uint32_t shared_width;      /* 0 without a shared expert */
    const float *input;         /* [width], normed */
    const uint32_t *experts;    /* [routes] */
    const float *weights;       /* [routes] */
    const float *output;        /* [width]: the weighted sum of the routed experts */
    const float *shared_hidden; /* [shared_width]: what the shared expert's down matrix reads */
    float shared_gate;          /* the shared expert's weight, from 0 to 1 */
} hr_layer_view;

/* Each layer gets the tokens in the order of their passes, drafted ones too. False cancels. */
typedef bool hr_watch_fn(void *user, const hr_layer_view *view);

typedef struct hr_watch hr_watch;

/* Shows every pass from now on, and changes no logit. Stop it before closing the model. */
HR_API hr_watch *hr_watch_start(hr_model *model, hr_watch_fn *receive, void *user, hr_error *err);
HR_API void hr_watch_stop(hr_watch *watch);

/* ---- Calibrating and pruning --------------------------------------------------------------- */

/* These open the model at `model` with `model_options`, which may be NULL, and stay inside its
 * budget. The file appears at `path` whole or not at all. */

/* Names an expert that no token of the corpus was routed to. */
typedef void hr_expert_fn(void *user, uint32_t layer, uint32_t expert);

typedef struct hr_imatrix_options {
    size_t size;
    const hr_corpus *corpus;
    bool legacy;  /* llama.cpp's older .dat form, not its GGUF one */
    bool replace; /* a file at `path` */
    hr_expert_fn *unreached;
    void *user;
} hr_imatrix_options;

/* Writes the importance of each input column of the layers' matrices, for each expert apart. */
HR_API bool hr_collect_imatrix(const char *model, const char *path,
                               const hr_model_options *model_options,
                               const hr_imatrix_options *options, hr_error *err);

typedef struct hr_healing {
    size_t size;
    uint32_t layers, healed;
    double gain; /* the share of a layer's squared error on held-out text that went, on average */
} hr_healing;

typedef struct hr_prune_options {
    size_t size;
    const hr_corpus *corpus;
    uint32_t keep;    /* experts in each layer */
    const char *rank; /* "contribution" (the default), "frequency" or "chance" */
    uint64_t seed;    /* of "chance" */
    bool heal, replace;
    hr_healing *healing; /* receives the outcome of `heal`, unless NULL */
    hr_expert_fn *unreached;
    void *user;
} hr_prune_options;

/* Writes a GGUF file with the best experts of each layer. */
HR_API bool hr_prune(const char *model, const char *path, const hr_model_options *model_options,
                     const hr_prune_options *options, hr_error *err);

/* ---- Quantising ---------------------------------------------------------------------------- */

/* Receives one line for the user, such as a warning. */
typedef void hr_note_fn(void *user, const char *line);

/* Zero or NULL selects the default of any field. Norms and routers are never quantised. */
typedef struct hr_quantize_options {
    size_t size;
    const char *type;         /* such as "Q8_0", or a mix such as "Q4_K_M"; default: as stored */
    const char *expert_type;  /* of the routed experts, in place of that */
    const char *tensor_types; /* "attn_v=Q6_K,blk.0.*=Q8_0": the last pattern that matches wins */
    const char *imatrix;      /* the path of an importance matrix */
    bool pure;                /* no matrix gets more bits than the type has, not even the head */
    bool replace;             /* an output that exists */
    hr_note_fn *note;
    void *note_user;
    const hr_corpus *corpus; /* to heal on and, without `imatrix`, to collect one from */
    bool heal;
    hr_healing *healing; /* receives the outcome of `heal`, unless NULL */
} hr_quantize_options;

typedef struct hr_quantize_result {
    size_t size;
    uint64_t bytes, parameters; /* of the new file */
} hr_quantize_result;

/* Writes any model that hr_model_open reads as one GGUF file, which appears whole or not at all.
 * `engine` gives the budget, the threads and the progress callback. It, `options` and `result` may
 * be NULL. The bytes are the same on any machine. */
HR_API bool hr_quantize(const char *model, const char *output, const hr_model_options *engine,
                        const hr_quantize_options *options, hr_quantize_result *result,
                        hr_error *err);

typedef struct hr_shrink_options {
    size_t size;
    uint64_t bytes;          /* the most that the file may have */
    const hr_corpus *corpus; /* its end is held out, to measure on */
    bool replace;
    hr_note_fn *note; /* hears each plan before it is tried, and its KL afterwards */
    void *note_user;
} hr_shrink_options;

typedef struct hr_shrink_result {
    size_t size;
    uint64_t bytes, parameters;
    double kl_mean, top1; /* against the model, as in hr_scores */
    uint32_t experts;     /* kept in each layer */
    uint32_t held_out;    /* tokens */
} hr_shrink_result;

/* Writes a few GGUF files of that size, with different types and numbers of experts, and keeps the
 * one nearest to the model. `engine` and `result` may be NULL. */
HR_API bool hr_shrink(const char *model, const char *output, const hr_model_options *engine,
                      const hr_shrink_options *options, hr_shrink_result *result, hr_error *err);

#ifdef __cplusplus
}
#endif
#endif
