/* The prefix cache and saved sessions: what is reused, and that reuse changes no bit. */
#include <fcntl.h>
#include <glob.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "runtime/model.h"
#include "unit.h"

enum { CONTEXT = 1024, PAGE = 256, SYSTEM = 300, HEADER = 3 };

typedef struct rig {
    const char *path;
    hr_model_options options;
    hr_prefix_options prefix;
    hr_model *model;
    hr_prefix_cache *cache;
    bool recurrent;
    size_t page, snapshot; /* their bytes */
    char directory[64];
    hr_error err;
} rig;

/* A prompt, as a chat template would end it: the last few tokens are not repeated next time. */
typedef struct text {
    hr_token tokens[CONTEXT];
    size_t count, system_end;
    size_t stable_end; /* if it lies further back, as in a round of tool calls */
} text;

static void start(rig *r) {
    assert_ok(r->model = hr_model_open(r->path, &r->options, &r->err), r->err);
    assert_ok(r->cache = hr_prefix_cache_create(r->model, &r->prefix, &r->err), r->err);
    r->page = hr_loan_bytes(r->model->backend->state.page_bytes);
    r->snapshot = hr_loan_bytes(r->model->backend->state.recurrent_bytes);
    r->recurrent = r->snapshot;
}

static void stop(rig *r) {
    hr_prefix_cache_destroy(r->cache);
    hr_workspace_trim(r->model, 0);
    assert_int_equal(r->model->store.lent, 0);
    hr_model_close(r->model);
}

static void restart(rig *r) {
    assert_ok(hr_prefix_cache_flush(r->cache, &r->err), r->err);
    stop(r);
    start(r);
}

static glob_t files_of(const rig *r, const char *pattern) {
    char path[128];
    snprintf(path, sizeof path, "%s/%s", r->directory, pattern);
    glob_t found = {0};
    glob(path, 0, NULL, &found);
    return found;
}

static uint64_t bytes_on_disk(const rig *r) {
    glob_t found = files_of(r, "*");
    uint64_t bytes = 0;
    struct stat s;
    for (size_t i = 0; i < found.gl_pathc; i++)
        bytes += stat(found.gl_pathv[i], &s) ? 0 : (uint64_t)s.st_size;
    globfree(&found);
    return bytes;
}

static int set_up(void **state) {
    rig *r = calloc(1, sizeof *r);
    *r = (rig){
        .path = *state, .options = HR_INIT(hr_model_options), .prefix = HR_INIT(hr_prefix_options)};
    r->options.context = CONTEXT;
    r->options.threads = 1;
    r->options.memory = 1 << 30;
    strcpy(r->directory, "prefix-XXXXXX");
    assert_non_null(mkdtemp(r->directory));
    start(r);
    *state = r;
    return 0;
}

static int tear_down(void **state) {
    rig *r = *state;
    stop(r);
    glob_t found = files_of(r, "*");
    for (size_t i = 0; i < found.gl_pathc; i++)
        unlink(found.gl_pathv[i]);
    globfree(&found);
    char notes[96];
    snprintf(notes, sizeof notes, "%s/.hrmodels", r->directory);
    unlink(notes);
    rmdir(r->directory);
    free(r);
    return 0;
}

static rig *with_directory(void **state) {
    rig *r = *state;
    r->prefix.directory = r->directory;
    restart(r);
    return r;
}

static hr_prefix_stats stats_of(const rig *r) {
    hr_prefix_stats stats = HR_INIT(hr_prefix_stats);
    hr_prefix_cache_get_stats(r->cache, &stats);
    return stats;
}

/* Texts of different seeds, up to 200, differ in their first token. */
static text extend(text t, uint64_t seed, size_t count) {
    t.tokens[t.count++] = (hr_token)(seed % 200);
    while (--count)
        t.tokens[t.count++] = (hr_token)(random_bits(&seed) % 200);
    return t;
}

static text system_prompt(uint64_t seed) {
    return extend((text){.system_end = SYSTEM}, seed, SYSTEM);
}

static text without_header(text t) {
    t.count -= HEADER;
    return t;
}

static hr_session *new_session(rig *r) {
    hr_session *session = hr_session_create(r->model, &r->err);
    assert_ok(session, r->err);
    return session;
}

static void assert_holds(rig *r, const hr_session *session, const text *t) {
    hr_session *fresh = new_session(r);
    assert_ok(hr_session_feed(fresh, t->tokens, t->count, &r->err), r->err);
    assert_memory_equal(hr_session_logits(session), hr_session_logits(fresh),
                        r->model->geometry->vocabulary * sizeof(float));
    hr_session_destroy(fresh);
}

/* Reads a prompt as far as `limit`. Returns how much of it was cached. */
static size_t read_prompt(rig *r, hr_session *session, const text *t, size_t limit) {
    hr_prompt prompt = {sizeof prompt,
                        t->tokens,
                        t->count,
                        t->system_end,
                        t->stable_end ? t->stable_end : t->count - HEADER,
                        0,
                        0};
    assert_ok(hr_prefix_cache_resume(r->cache, session, &prompt, &r->err), r->err);
    assert_int_equal(hr_session_length(session), prompt.cached);
    for (size_t at, count; (at = hr_session_length(session)) < limit &&
                           (count = hr_prefix_cache_next(r->cache, session, &prompt));)
        assert_ok(hr_session_feed(session, t->tokens + at, HR_MIN(count, limit - at), &r->err),
                  r->err);
    return prompt.cached;
}

static size_t request(rig *r, text t, bool check) {
    hr_session *session = new_session(r);
    size_t cached = read_prompt(r, session, &t, t.count);
    if (check) assert_holds(r, session, &t);
    assert_ok(hr_prefix_cache_remember(r->cache, session, &r->err), r->err);
    hr_session_destroy(session);
    return cached;
}

/* ---- In memory ----------------------------------------------------------------------------- */

static void a_conversation_is_read_once(void **state) {
    rig *r = *state;
    text first = extend(system_prompt(1), 2, 40);
    assert_int_equal(request(r, first, true), 0);
    assert_int_equal(request(r, first, true), first.count - (r->recurrent ? HEADER : 1));

    text reasoning_kept =
        extend(first, 3, (size_t)2 * PAGE - first.count); /* to the edge of a page */
    assert_int_equal(request(r, reasoning_kept, true), first.count);
    assert_int_equal(request(r, extend(reasoning_kept, 4, 30), true), 2 * PAGE);

    text title = extend((text){0}, 5, 50);
    assert_int_equal(request(r, title, true), 0);
    text reasoning_dropped = extend(without_header(first), 6, 60);
    assert_int_equal(request(r, reasoning_dropped, true), first.count - HEADER);
    assert_int_equal(request(r, extend(system_prompt(1), 7, 20), true), SYSTEM);
}

typedef struct script {
    const text *text;
    size_t next;
} script;

static bool pick(void *user, const float *logits, hr_token *token) {
    (void)logits;
    script *s = user;
    *token = s->text->tokens[s->next++];
    return s->next < s->text->count;
}

/* The reply repeats the prompt, across the edge of a page, and ends in the middle of a draft. */
static void a_drafted_reply_is_reused(void **state) {
    rig *r = *state;
    r->options.draft = "lookup";
    restart(r);
    text prompt = extend((text){0}, 1, PAGE - 10), reply = prompt;
    for (size_t i = 0; i < 30; i++)
        reply.tokens[reply.count++] = prompt.tokens[i];
    hr_session *session = new_session(r);
    read_prompt(r, session, &prompt, prompt.count);
    assert_ok(hr_prefix_cache_remember(r->cache, session, &r->err), r->err);
    for (script s = {&reply, prompt.count + 1}; s.next < reply.count;) {
        hr_step step = {sizeof step, session, &reply.tokens[s.next - 1], 1, pick, &s, NULL};
        assert_ok(hr_sessions_step(&step, 1, &r->err), r->err);
    }
    assert_true(r->model->drafting.accepted &&
                r->model->drafting.accepted < r->model->drafting.drafted);
    assert_ok(hr_prefix_cache_remember(r->cache, session, &r->err), r->err);
    hr_session_destroy(session);
    assert_int_equal(request(r, extend(reply, 2, 9), true), reply.count - 1);
    assert_int_equal(request(r, extend(prompt, 3, 9), true), prompt.count);
}

static void the_finished_part_of_a_prompt_is_kept(void **state) {
    rig *r = *state;
    text t = extend(system_prompt(1), 2, 200);
    hr_session *session = new_session(r);
    read_prompt(r, session, &t, 400);
    assert_ok(hr_prefix_cache_remember(r->cache, session, &r->err), r->err);
    hr_session_destroy(session);
    assert_int_equal(request(r, t, true), 400);
}

static void a_system_prompt_whose_end_varies(void **state) {
    rig *r = *state;
    for (uint64_t date = 0; date < 3; date++) {
        text t = extend(system_prompt(1), 10 + date, 40);
        t.system_end += 20;
        assert_int_equal(request(r, t, true), date > r->recurrent ? SYSTEM : 0);
    }
}

static void pages_are_shared(void **state) {
    rig *r = *state;
    text t = extend(system_prompt(1), 2, 600);
    request(r, t, false);
    hr_session *session = new_session(r);
    size_t lent = r->model->store.lent;
    assert_true(read_prompt(r, session, &t, 0) > (size_t)3 * PAGE);
    assert_int_equal(r->model->store.lent, lent);
    hr_session_destroy(session);
}

static void a_session_takes_the_room_that_it_was_promised(void **state) {
    rig *r = *state;
    hr_store *store = &r->model->store;
    size_t room = r->model->needs.session + CONTEXT / PAGE * r->page +
                  hr_workspace_bytes(r->model, HR_LEAST_BATCH);
    size_t ballast_bytes = hr_store_lendable(store) - room;
    void *ballast = hr_store_borrow(store, ballast_bytes, &r->err);
    for (uint64_t seed = 1; seed <= 3; seed++) {
        text t = extend(system_prompt(seed), 9, CONTEXT - SYSTEM);
        hr_session *session = new_session(r);
        read_prompt(r, session, &t, t.count);
        assert_int_equal(hr_session_length(session), CONTEXT);
        hr_prefix_cache_remember(r->cache, session, NULL);
        hr_session_destroy(session);
        assert_true(stats_of(r).memory_bytes >= CONTEXT / PAGE * r->page);
    }
    hr_store_repay(store, ballast, ballast_bytes);
}

static void past_turns_go_before_other_conversations(void **state) {
    rig *r = *state;
    r->prefix.memory = 11 * r->page + 9 * r->snapshot;
    restart(r);
    text other = extend((text){0}, 1, 40), t = extend((text){0}, 2, 20);
    request(r, other, false);
    for (uint64_t turn = 0; turn < 12; turn++, t = extend(t, 3, 15)) {
        assert_int_equal(request(r, t, false), turn ? t.count - 15 : 0);
        assert_true(stats_of(r).memory_bytes <= r->prefix.memory);
    }
    assert_int_equal(request(r, extend(other, 4, 10), true), other.count);
}

static void a_question_outlasts_its_rounds_of_calls(void **state) {
    rig *r = *state;
    r->prefix.memory = 7 * r->page + 6 * r->snapshot;
    restart(r);
    text question = extend((text){0}, 1, 40), t = question;
    t.stable_end = question.count - HEADER;
    for (uint64_t round = 0; round < 8; round++, t = extend(t, 2, 20))
        assert_int_equal(request(r, t, false), round ? t.count - 20 : 0);
    assert_int_equal(request(r, extend(without_header(question), 3, 9), true), t.stable_end);
}

/* ---- In the directory ---------------------------------------------------------------------- */

static void conversations_outlive_a_restart(void **state) {
    rig *r = with_directory(state);
    text chats[] = {extend(system_prompt(1), 2, 40),
                    extend(system_prompt(1), 3, 2 * PAGE - SYSTEM)};
    for (size_t i = 0; i < 2; i++)
        request(r, chats[i], false);
    restart(r);
    assert_int_equal(request(r, extend(chats[1], 4, 9), true), chats[1].count);
    assert_int_equal(stats_of(r).restored_tokens, chats[1].count);
    assert_int_equal(request(r, extend(without_header(chats[0]), 5, 9), true),
                     chats[0].count - HEADER);
    assert_int_equal(request(r, extend(system_prompt(1), 6, 9), true), SYSTEM);

    r->options.kv = "f32";
    restart(r);
    assert_int_equal(request(r, chats[0], true), 0);
}

static void the_quota_is_kept_and_shared_prefixes_survive(void **state) {
    rig *r = *state;
    r->prefix.quota = 8 * r->page + 6 * r->snapshot;
    with_directory(state);
    for (uint64_t seed = 1; seed <= 12; seed++) {
        request(r, extend(system_prompt(seed <= 2 ? 1 : seed), 20 + seed, 30), false);
        restart(r);
        assert_true(bytes_on_disk(r) <= r->prefix.quota);
        assert_int_equal(stats_of(r).disk_bytes, bytes_on_disk(r));
    }
    assert_int_equal(request(r, extend(extend(system_prompt(12), 32, 30), 1, 9), true),
                     SYSTEM + 30);
    assert_int_equal(request(r, extend(system_prompt(1), 50, 30), true), SYSTEM);
    assert_int_equal(request(r, extend(system_prompt(3), 50, 30), true), 0);
    r->prefix.quota = 1;
    restart(r);
    assert_int_equal(bytes_on_disk(r), 0);
}

static void damage(const char *path, int how) {
    struct stat s;
    int fd = open(path, O_RDWR);
    assert_int_equal(fstat(fd, &s), 0);
    off_t at = how == 0 ? s.st_size / 2 : how == 1 ? s.st_size - 1 : 8;
    uint8_t byte;
    assert_int_equal(pread(fd, &byte, 1, at), 1);
    byte ^= 1;
    assert_int_equal(how == 3 ? !ftruncate(fd, s.st_size - 1) : pwrite(fd, &byte, 1, at), 1);
    close(fd);
}

static void a_damaged_file_is_a_miss_and_is_replaced(void **state) {
    rig *r = with_directory(state);
    text t = extend(system_prompt(1), 2, 40), next = extend(t, 3, 9);
    request(r, t, false);
    for (int how = 0; how < 4; how++) {
        restart(r);
        glob_t found = files_of(r, "*-00000100*.hrstate"); /* the first page */
        assert_int_equal(found.gl_pathc, 1);
        damage(found.gl_pathv[0], how);
        globfree(&found);
        assert_int_equal(request(r, next, true), 0);
    }
    restart(r);
    assert_true(request(r, next, true) >= t.count);
}

static void a_full_disk_loses_only_the_save(void **state) {
    rig *r = with_directory(state);
    text t = extend(system_prompt(1), 2, 40);
    request(r, t, false);
    struct rlimit limit;
    getrlimit(RLIMIT_FSIZE, &limit);
    signal(SIGXFSZ, SIG_IGN);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){100, limit.rlim_max});
    bool ok = hr_prefix_cache_flush(r->cache, &r->err);
    setrlimit(RLIMIT_FSIZE, &limit);
    assert_false(ok);
    assert_non_null(strstr(r->err.message, r->directory));
    assert_int_equal(bytes_on_disk(r), 0);
    restart(r);
    assert_int_equal(request(r, extend(t, 3, 9), true), t.count);
}

/* Sessions fork, stop half way and go on, under limits that force pages out to disk and back. */
static void any_order_of_events_gives_the_same_bits(void **state) {
    enum { SLOTS = 3 };
    rig *r = *state;
    r->prefix.memory = 4 * r->page + 3 * r->snapshot;
    r->prefix.quota = 3 * r->prefix.memory;
    with_directory(state);
    text texts[SLOTS] = {0};
    hr_session *sessions[SLOTS];
    for (size_t i = 0; i < SLOTS; i++)
        sessions[i] = new_session(r);
    uint64_t seed = 7;
    for (int event = 0; event < 60; event++) {
        size_t slot = random_bits(&seed) % SLOTS;
        text t = texts[random_bits(&seed) % SLOTS];
        if (t.count > 2 * PAGE + 20 || random_bits(&seed) % 4 == 0)
            t.count = random_bits(&seed) % (t.count + 1) % ((size_t)2 * PAGE);
        t = texts[slot] = extend(t, random_bits(&seed), HEADER + 1 + random_bits(&seed) % 150);
        size_t limit = random_bits(&seed) % 5 ? t.count : t.count / 2;
        read_prompt(r, sessions[slot], &t, limit);
        if (limit == t.count) assert_holds(r, sessions[slot], &t);
        assert_ok(hr_prefix_cache_remember(r->cache, sessions[slot], &r->err), r->err);
        assert_true(stats_of(r).memory_bytes <= r->prefix.memory);
        assert_true(bytes_on_disk(r) <= r->prefix.quota);
    }
    assert_true(stats_of(r).restored_tokens > 0);
    for (size_t i = 0; i < SLOTS; i++)
        hr_session_destroy(sessions[i]);
}

/* ---- One session in a file ----------------------------------------------------------------- */

static void a_saved_session_goes_on(void **state) {
    rig *r = *state;
    char path[128];
    snprintf(path, sizeof path, "%s/session", r->directory);
    text t = system_prompt(1), next = extend(t, 2, 9);
    hr_session *session = new_session(r);
    assert_ok(hr_session_feed(session, t.tokens, t.count, &r->err), r->err);
    for (int how = 0; how < 4; how++) {
        assert_ok(hr_session_save(session, path, &r->err), r->err);
        damage(path, how);
        hr_session *other = new_session(r);
        assert_false(hr_session_load(other, path, &r->err));
        assert_int_equal(r->err.status, how == 2 ? HR_ERROR_UNSUPPORTED : HR_ERROR_FORMAT);
        assert_ok(hr_session_feed(other, t.tokens, t.count, &r->err), r->err);
        assert_holds(r, other, &t);
        hr_session_destroy(other);
    }
    assert_ok(hr_session_save(session, path, &r->err), r->err);
    hr_session_destroy(session);
    restart(r);
    session = new_session(r);
    assert_ok(hr_session_feed(session, t.tokens + 1, 20, &r->err), r->err);
    assert_ok(hr_session_load(session, path, &r->err), r->err);
    assert_ok(hr_session_feed(session, next.tokens + t.count, 9, &r->err), r->err);
    assert_holds(r, session, &next);
    hr_session_destroy(session);

    r->options.context = PAGE;
    restart(r);
    session = new_session(r);
    assert_false(hr_session_load(session, path, &r->err));
    assert_int_equal(r->err.status, HR_ERROR_CONTEXT);
    hr_session_destroy(session);
}

#define TEST(name) cmocka_unit_test_prestate_setup_teardown(name, set_up, tear_down, models[i])

int main(void) {
    char *models[] = {FIXTURES "/models/llama/hf", FIXTURES "/models/qwen3_5_moe/model.gguf",
                      FIXTURES "/models/gemma4_moe/model.gguf", FIXTURES "/models/qwen4_exp/hf"};
    int failed = 0;
    for (size_t i = 0; i < HR_COUNT(models); i++) {
        const struct CMUnitTest of_each_family[] = {
            TEST(a_conversation_is_read_once),     TEST(a_drafted_reply_is_reused),
            TEST(conversations_outlive_a_restart), TEST(any_order_of_events_gives_the_same_bits),
            TEST(a_saved_session_goes_on),
        };
        const struct CMUnitTest with_and_without_snapshots[] = {
            TEST(the_finished_part_of_a_prompt_is_kept),
            TEST(a_system_prompt_whose_end_varies),
            TEST(pages_are_shared),
            TEST(a_session_takes_the_room_that_it_was_promised),
            TEST(past_turns_go_before_other_conversations),
            TEST(a_question_outlasts_its_rounds_of_calls),
            TEST(the_quota_is_kept_and_shared_prefixes_survive),
            TEST(a_damaged_file_is_a_miss_and_is_replaced),
            TEST(a_full_disk_loses_only_the_save),
        };
        failed += cmocka_run_group_tests_name(models[i], of_each_family, NULL, NULL);
        if (i < 2)
            failed +=
                cmocka_run_group_tests_name(models[i], with_and_without_snapshots, NULL, NULL);
    }
    return failed != 0;
}
