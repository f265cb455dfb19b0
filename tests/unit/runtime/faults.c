/* Fails the Nth allocation, read or write of a model's life, once and lastingly.
 *
 *     test_runtime_faults [STRIDE [NAME]]     tries every fifth N; with the stride 1, all
 *
 * A step that meets the fault must give the right result or an honest error, leave no expert
 * pinned, and work when it is tried again. In the end nothing may be left over. */
#include <fcntl.h>
#include <ftw.h>
#include <stdio.h>

#include "faulty_system.h"
#include "runtime/session.h"
#include "store/pager.h"
#include "text/adapt.h"
#include "text/chat.h"
#include "unit.h"

enum { PROMPT = 10, MAX_STEPS = 16 };
static const hr_token prompt[PROMPT] = {5, 9, 12, 7, 5, 9, 12, 7, 5, 9};

typedef struct life life;

typedef struct step {
    const char *name;
    bool (*take)(life *l);
} step;

typedef struct story {
    const step *steps;
    const char *path, *draft, *draft_model, *quantize, *mmproj;
    hr_key results[MAX_STEPS]; /* without a fault */
} story;

struct life {
    const story *story;
    char folder[32], file[64];
    hr_model *model;
    hr_session *session;
    hr_prefix_cache *cache;
    hr_key result; /* of the last step */
    hr_error err;
};

static bool note(life *l, const void *data, size_t bytes) {
    l->result = hr_key_extend(l->result, data, bytes);
    return true;
}

static bool note_logits(life *l, const float *logits) {
    return note(l, logits, l->model->geometry->vocabulary * sizeof *logits);
}

/* ---- The steps of a model ------------------------------------------------------------------ */

static bool open_model(life *l) {
    hr_model_options options = {.size = sizeof options,
                                .memory = (uint64_t)1 << 40,
                                .context = 256,
                                .threads = l->story->quantize ? 2 : 1,
                                .reader = fault.kind == READ ? "pread" : "auto",
                                .buffered = true,
                                .look_ahead = "on",
                                .draft = l->story->draft,
                                .draft_model = l->story->draft_model,
                                .mmproj = l->story->mmproj,
                                .quantize = l->story->quantize};
    if (!(l->model = hr_model_open(l->story->path, &options, &l->err))) return false;
    if (!l->story->quantize) l->model->plan.resident = l->model->plan.holds_tables = false;
    if (hr_model_tokenizer(l->model, &l->err)) return true;
    hr_model_close(l->model);
    l->model = NULL;
    return false;
}

static bool load(life *l) {
    return (l->session = hr_session_create(l->model, &l->err));
}

static bool feed(life *l, const hr_token *tokens, size_t count) {
    size_t before = hr_session_length(l->session);
    if (hr_session_feed(l->session, tokens, count, &l->err))
        return note_logits(l, hr_session_logits(l->session));
    assert_int_equal(hr_session_length(l->session), before);
    return false;
}

static bool prefill(life *l) {
    return feed(l, prompt, PROMPT - 1);
}

static bool checkpoint(life *l) {
    return hr_session_checkpoint(l->session, &l->err);
}

static bool pick(void *user, const float *logits, hr_token *token) {
    *token = 0;
    return !note_logits(user, logits);
}

static bool decode(life *l) {
    hr_step one = {sizeof one, l->session, prompt + PROMPT - 1, 1, pick, l, NULL};
    return hr_sessions_step(&one, 1, &l->err);
}

static bool save(life *l) {
    bool ok = hr_session_save(l->session, l->file, &l->err);
    assert_int_equal(access(l->file, F_OK) == 0, ok);
    return ok;
}

static bool restore(life *l) {
    return hr_session_load(l->session, l->file, &l->err);
}

static bool go_on(life *l) {
    return feed(l, prompt, 1);
}

static bool open_cache(life *l) {
    hr_prefix_cache_destroy(l->cache);
    hr_prefix_options options = {.size = sizeof options, .directory = l->folder};
    return (l->cache = hr_prefix_cache_create(l->model, &options, &l->err));
}

static bool remember(life *l) {
    return hr_prefix_cache_remember(l->cache, l->session, &l->err) &&
           hr_prefix_cache_flush(l->cache, &l->err);
}

static bool resume(life *l) {
    hr_token tokens[PROMPT + 2] = {[PROMPT] = prompt[0]};
    memcpy(tokens, prompt, sizeof prompt);
    hr_prompt p = {.size = sizeof p, .tokens = tokens, .count = HR_COUNT(tokens)};
    hr_session_rewind(l->session, 0);
    if (!hr_prefix_cache_resume(l->cache, l->session, &p, &l->err)) return false;
    if (!fault.struck) assert_int_equal(p.cached, PROMPT + 1);
    return feed(l, tokens + p.cached, p.count - p.cached);
}

static bool perceive(life *l, const char *path, hr_token placeholder) {
    static uint8_t bytes[1 << 16];
    FILE *file = fopen(path, "rb");
    assert_non_null(file);
    size_t size = fread(bytes, 1, sizeof bytes, file);
    fclose(file);
    hr_media_options options = {.size = sizeof options, .image_tokens = 70};
    hr_media *item = hr_media_create(&l->model->media, bytes, size, &options, &l->err);
    hr_prompt p = {.size = sizeof p, .tokens = &placeholder, .count = 1};
    hr_token *tokens = item ? hr_prompt_place_media(l->model, &p, &item, 1, &l->err) : NULL;
    hr_media *both[] = {item, l->session->items ? l->session->items[1] : item}; /* and the first */
    bool ok = tokens && hr_session_attach(l->session, both, 2, &l->err) && feed(l, tokens, p.count);
    hr_free(tokens);
    hr_media_close(item);
    return ok;
}

static bool see(life *l) {
    return perceive(l, FIXTURES "/towers/wide.png", 272);
}

static bool hear(life *l) {
    return perceive(l, FIXTURES "/towers/clip.wav", 275);
}

/* ---- The steps of text --------------------------------------------------------------------- */

#define SCHEMA                                                                                     \
    "{\"type\": \"object\", \"required\": [\"n\"], \"properties\": {\"n\": {\"enum\": [1, "        \
    "\"a\"]},"                                                                                     \
    "\"more\": {\"type\": \"array\", \"items\": {\"anyOf\": [{\"type\": \"integer\"}, "            \
    "{\"$ref\": \"#\"}]}}}}"
#define TOOLS "[{\"function\": {\"name\": \"grind\", \"parameters\": " SCHEMA "}}]"
#define MESSAGES                                                                                   \
    "[{\"role\": \"assistant\", \"content\": \"\", \"tool_calls\": [{\"name\": \"grind\"}]}]"

/* Knows neither tools nor calls nor a late system message, so each has to be adapted. */
static const char template[] =
    "{% macro say(m) %}{{ m.role ~ m.role|upper ~ ': ' ~ m.content.split()|join(' ') }}{% endmacro "
    "%}"
    "{% set ns = namespace(seen=[]) %}{% for m in messages %}"
    "{% if m.role != 'system' or loop.first %}{{ say(m) }}{% endif %}"
    "{% set ns.seen = ns.seen + [{'at': loop.index}] %}{% endfor %}{{ ns.seen[1:]|tojson }}";

static bool adapt(life *l, const hr_chat *chat) {
    hr_rendering out;
    if (!hr_render_adapted((hr_span){template, sizeof template - 1}, NULL, hr_chat_variables(chat),
                           &out, &l->err))
        return false;
    note(l, out.bytes, out.length);
    free(out.bytes);
    return true;
}

static bool lay_out(life *l) {
    const hr_tokenizer *tokenizer = hr_model_tokenizer(l->model, NULL);
    hr_chat *chat = hr_chat_create(&l->err);
    hr_token *tokens = NULL;
    size_t count;
    bool ok = chat && hr_chat_set(chat, "messages", MESSAGES, &l->err) &&
              hr_chat_add(chat, "system", "Be brief.", 9, &l->err) &&
              hr_chat_add(chat, "user", "Caf\xc3\xa9?", 6, &l->err) &&
              hr_chat_set(chat, "tools", TOOLS, &l->err) &&
              hr_chat_encode(chat, tokenizer, &tokens, &count, &l->err) &&
              note(l, tokens, count * sizeof *tokens) && adapt(l, chat);
    hr_prompt p = {.size = sizeof p, .tokens = tokens, .count = ok ? count : 0};
    if (ok) hr_chat_find_boundaries(chat, tokenizer, &p);
    hr_free(tokens);
    hr_chat_destroy(chat);
    return ok;
}

static void receive(void *user, hr_piece piece, const char *text, size_t length) {
    note(user, &piece, sizeof piece);
    note(user, text, length);
}

static bool follow_reply(life *l, hr_reply_options options) {
    static const float flat[1024];
    uint32_t vocabulary = l->model->geometry->vocabulary;
    options.size = sizeof options;
    options.receive = receive;
    options.user = l;
    hr_sampling sampling = {.size = sizeof sampling, .temperature = 1, .repeat_penalty = 2};
    hr_reply *reply = hr_reply_create(hr_model_tokenizer(l->model, NULL), &options, &l->err);
    hr_sampler *sampler = reply ? hr_sampler_create(&sampling, vocabulary, &l->err) : NULL;
    bool ok = sampler && hr_sampler_bias(sampler, 1, 2, &l->err);
    for (int i = 0; ok && i < 40; i++) {
        const float *logits = hr_reply_filter(reply, flat, vocabulary, &l->err);
        ok = logits && hr_reply_take(reply, hr_sample(sampler, logits), &l->err);
    }
    ok = ok && hr_reply_cut(reply, &l->err);
    hr_sampler_destroy(sampler);
    hr_reply_destroy(reply);
    return ok;
}

static bool fit_schema(life *l) {
    static const char *const stops[] = {"never"};
    return follow_reply(l, (hr_reply_options){.schema = SCHEMA, .stops = stops, .stop_count = 1});
}

static bool call_tool(life *l) {
    return follow_reply(l, (hr_reply_options){.tools = TOOLS, .tool_use = HR_TOOLS_REQUIRED});
}

/* ---- The sweep ----------------------------------------------------------------------------- */

#define STEP(function)                                                                             \
    { #function, function }

static const step whole_life[] = {STEP(open_model),
                                  STEP(load),
                                  STEP(prefill),
                                  STEP(checkpoint),
                                  STEP(decode),
                                  STEP(save),
                                  STEP(restore),
                                  STEP(go_on),
                                  STEP(open_cache),
                                  STEP(remember),
                                  STEP(open_cache),
                                  STEP(resume),
                                  {0}};
static const step short_life[] = {STEP(open_model), STEP(load), STEP(prefill), STEP(decode), {0}};
static const step media_life[] = {STEP(open_model), STEP(load), STEP(see), STEP(hear), {0}};
static const step text_life[] = {
    STEP(open_model), STEP(lay_out), STEP(fit_schema), STEP(call_tool), {0}};

static const char *const kind_names[] = {"nothing", "allocation", "read", "write"};
static long injected[FAULT_KINDS], stride = 5;

static void assert_no_pins(const life *l) {
    if (!l->model) return;
    const hr_cache *cache = l->model->store.cache;
    assert_int_equal(cache->pins, 0);
    for (size_t i = 0; i < (size_t)cache->layers * cache->experts; i++)
        assert_false(cache->entries[i].pinned);
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *at) {
    (void)status, (void)kind, (void)at;
    return remove(path);
}

static int open_descriptors(void) {
    int count = 0;
    for (int fd = 0; fd < 64; fd++)
        count += fcntl(fd, F_GETFD) >= 0;
    return count;
}

static void end_life(life *l) {
    hr_session_destroy(l->session);
    hr_prefix_cache_destroy(l->cache);
    if (l->model) {
        hr_workspace_trim(l->model, 0);
        while (hr_towers_shed(l->model, true))
            ;
        assert_int_equal(l->model->store.lent, 0);
    }
    hr_model_close(l->model);
    nftw(l->folder, remove_entry, 4, FTW_DEPTH);
}

/* False if the life was over before the fault came. */
static bool live(story *s, fault_kind kind, long nth, bool lasting) {
    life l = {.story = s};
    assert_non_null(mkdtemp(strcpy(l.folder, "faults-XXXXXX")));
    snprintf(l.file, sizeof l.file, "%s/session", l.folder);
    char place[128];
    int descriptors = open_descriptors();
    arm_fault(kind, nth, lasting);
    for (size_t i = 0; s->steps[i].take; i++) {
        snprintf(place, sizeof place, "%s, with %s %ld failing %s", s->steps[i].name,
                 kind_names[kind], nth, lasting ? "for good" : "once");
        l.result = (hr_key){0};
        l.err = (hr_error){0};
        if (!s->steps[i].take(&l)) {
            /* A model whose template cannot be read still opens, and says so when it needs one. */
            if (l.err.status == HR_ERROR_TEMPLATE && strstr(l.err.message, strerror(EIO))) break;
            hr_status honest = kind == ALLOCATION ? HR_ERROR_MEMORY : HR_ERROR_IO;
            if (!fault.struck || l.err.status != honest || !*l.err.message)
                fail_msg("%s: status %d, %s", place, l.err.status, l.err.message);
            assert_no_pins(&l);
            fault.kind = NO_FAULT;
            if (!l.model) break; /* nothing is left to try again with */
            l.result = (hr_key){0};
            if (!s->steps[i].take(&l)) fail_msg("again after %s: %s", place, l.err.message);
        }
        assert_no_pins(&l);
        if (kind == NO_FAULT) s->results[i] = l.result;
        if (!hr_key_equal(l.result, s->results[i])) fail_msg("%s: a wrong result", place);
    }
    end_life(&l);
    fault.kind = NO_FAULT;
    if (fault.blocks || fault.mapped_bytes || fault.threads || open_descriptors() != descriptors)
        fail_msg("%s: %ld blocks, %ld mapped bytes, %ld threads and %d descriptors are left", place,
                 fault.blocks, fault.mapped_bytes, fault.threads, open_descriptors() - descriptors);
    return fault.struck;
}

static void sweep(void **state) {
    fault.blocks = fault.mapped_bytes = fault.threads = 0; /* whatever a failed test left */
    live(*state, NO_FAULT, 0, false);
    for (fault_kind kind = ALLOCATION; kind < FAULT_KINDS; kind++)
        for (int lasting = 0; lasting < 2; lasting++)
            for (long nth = 1 + lasting * (stride / 2); live(*state, kind, nth, lasting);
                 nth += stride)
                injected[kind]++;
}

#define SWEEP(name, steps_, path_, ...)                                                            \
    {                                                                                              \
        name, sweep, NULL, NULL, &(story) {                                                        \
            .steps = (steps_), .path = FIXTURES "/models/" path_, __VA_ARGS__                      \
        }                                                                                          \
    }

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        SWEEP("split GGUF", whole_life, "qwen3_moe/model-00001-of-00003.gguf", .draft = "lookup"),
        SWEEP("recurrent, with an MTP file", whole_life, "qwen4_exp/model.gguf", .draft = "mtp",
              .draft_model = FIXTURES "/models/qwen4_exp/mtp.gguf"),
        SWEEP("MLX", short_life, "mlx_granitemoe/mlx", .draft = "off"),
        SWEEP("quantised at load", short_life, "llama/hf", .draft = "off", .quantize = "Q8_0"),
        SWEEP("towers", media_life, "../towers/small/model.gguf", .draft = "off",
              .mmproj = FIXTURES "/towers/small/mmproj.gguf"),
        SWEEP("text", text_life, "gemma4_moe/hf", .draft = "off"),
    };
    watch_jansson();
    if (argc > 1) stride = HR_MAX(strtol(argv[1], NULL, 10), 1);
    if (argc > 2) cmocka_set_test_filter(argv[2]);
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    printf("failed %ld allocations, %ld reads and %ld writes\n", injected[ALLOCATION],
           injected[READ], injected[WRITE]);
    return failed;
}
