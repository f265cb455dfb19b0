/* headrace chat: a conversation in the terminal, and the commands that steer it. */
#include "editor.h"
#include "input.h"
#include "report.h"
#include "terminal.h"
#include "transcript.h"
#include "turn.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define BLANKS " \t\n"
#define STATE_ENDING ".hrstate"

/* ---- Pictures and sound -------------------------------------------------------------------- */

/* Call it whenever messages have been dropped. */
static void close_dropped_media(hr_conversation *c) {
    size_t kept = 0;
    while (hr_transcript_file(c->messages, kept).path)
        kept++;
    hr_attachments_remove(&c->media, kept, hr_conversation_sent(c));
}

static void drop_unsent(hr_conversation *c) {
    hr_attachments_remove(&c->media, hr_conversation_sent(c), c->media.count);
    json_array_clear(c->unsent);
}

static bool open_file(const hr_conversation *c, hr_attachments *media, hr_media_file file,
                      hr_error *err) {
    return hr_attachments_add(media, c->engine.model, c->settings, file,
                              hr_cli_media_room(c->settings), err);
}

/* A saved conversation names the file by its full path. */
static bool attach(hr_conversation *c, hr_media_file file, hr_error *err) {
    char *full = realpath(file.path, NULL);
    if (!full) return fail_errno(err, "open", file.path);
    json_t *part = hr_transcript_file_part((hr_media_file){full, file.kind});
    free(full);
    bool ok = (part || fail(err, "the path of %s is not UTF-8; rename it", file.path)) &&
              open_file(c, &c->media, file, err);
    if (ok) {
        hr_report_append(c->unsent, json_incref(part));
        hr_media_info info = HR_INIT(hr_media_info);
        hr_media_get_info(c->media.items[c->media.count - 1], &info);
        hr_terminal_note("%s goes with the next message, as %" PRIu32 " tokens", file.path,
                         info.tokens);
    }
    json_decref(part);
    return ok;
}

/* A message that got no reply stays for /retry, until another takes its place. */
static bool say(hr_conversation *c, const char *text, hr_error *err) {
    if (!hr_cli_check_utf8(text, strlen(text), "the message", err)) return false;
    hr_transcript_drop(c->messages, "user");
    close_dropped_media(c);
    json_t *message = hr_transcript_message("user", text);
    if (json_array_size(c->unsent)) {
        hr_report_append(c->unsent, json_pack("{s:s, s:s}", "type", "text", "text", text));
        hr_report_set(message, "content", json_copy(c->unsent));
        json_array_clear(c->unsent);
    }
    hr_report_append(c->messages, message);
    return hr_conversation_reply(c, err);
}

/* ---- Commands ------------------------------------------------------------------------------ */

static bool image(hr_conversation *c, const char *path, hr_error *err) {
    return attach(c, (hr_media_file){path, HR_MEDIA_IMAGE}, err);
}

static bool audio(hr_conversation *c, const char *path, hr_error *err) {
    return attach(c, (hr_media_file){path, HR_MEDIA_AUDIO}, err);
}

static bool send_alone(hr_conversation *c, const char *path, hr_error *err) {
    (void)path;
    if (!json_array_size(c->unsent))
        return fail(err, "there is nothing to send; use /image or /audio");
    return say(c, "", err);
}

static bool retry(hr_conversation *c, const char *path, hr_error *err) {
    (void)path;
    hr_transcript_drop(c->messages, "assistant");
    if (!hr_transcript_ends_with(c->messages, "user"))
        return fail(err, "there is no message to answer again");
    return hr_conversation_reply(c, err);
}

static bool drop_exchange(json_t *messages) {
    bool answered = hr_transcript_drop(messages, "assistant");
    return hr_transcript_drop(messages, "user") || answered;
}

static bool undo(hr_conversation *c, const char *path, hr_error *err) {
    (void)path;
    if (json_array_size(c->unsent)) {
        drop_unsent(c);
        hr_terminal_note("took back what was attached");
        return true;
    }
    if (!drop_exchange(c->messages)) return fail(err, "there is no message to take back");
    close_dropped_media(c);
    hr_terminal_note("took back the last message");
    return true;
}

static bool clear(hr_conversation *c, const char *path, hr_error *err) {
    (void)path, (void)err;
    while (drop_exchange(c->messages))
        ;
    drop_unsent(c);
    close_dropped_media(c);
    hr_terminal_note("started a new conversation");
    return true;
}

/* The prompt of the next turn, but for the text of its message. */
static bool next_prompt(const hr_conversation *c, hr_prompt *prompt, hr_error *err) {
    json_t *messages = hr_cli_need(json_copy(c->messages));
    if (!hr_transcript_ends_with(messages, "user"))
        hr_report_append(messages, hr_transcript_message("user", "?"));
    bool ok = hr_conversation_prompt(c, messages, prompt, err);
    json_decref(messages);
    return ok;
}

/* The text is what matters. The state beside it only saves time, so its failure is a note. */
static bool save(hr_conversation *c, const char *path, hr_error *err) {
    if (!hr_transcript_save(c->messages, path, err)) return false;
    char *state = hr_cli_format("%s" STATE_ENDING, path);
    hr_prompt prompt;
    if (next_prompt(c, &prompt, err) &&
        hr_prefix_cache_resume(c->cache, c->session, &prompt, err) &&
        hr_session_save(c->session, state, err))
        hr_terminal_note("saved %s, and the model's state in %s", path, state);
    else
        hr_terminal_note("saved %s without the model's state: %s", path, err->message);
    hr_free((void *)prompt.tokens);
    free(state);
    return true;
}

static bool load(hr_conversation *c, const char *path, hr_error *err) {
    json_t *messages = hr_transcript_load(path, err);
    if (!messages) return false;
    hr_attachments media = {0};
    for (hr_media_file file; (file = hr_transcript_file(messages, media.count)).path;) {
        if (open_file(c, &media, file, err)) continue;
        hr_attachments_remove(&media, 0, media.count);
        json_decref(messages);
        return false;
    }
    drop_unsent(c);
    hr_attachments_remove(&c->media, 0, c->media.count);
    json_decref(c->messages);
    c->media = media;
    c->messages = messages;
    hr_terminal_note("loaded %zu messages", json_array_size(messages));
    char *state = hr_cli_format("%s" STATE_ENDING, path);
    if (!access(state, F_OK)) {
        if (hr_session_load(c->session, state, err))
            hr_prefix_cache_remember(c->cache, c->session, NULL);
        else
            hr_terminal_note("the model will read them again: %s", err->message);
    }
    free(state);
    return true;
}

typedef struct command {
    const char *name;
    bool takes_file;
    bool (*perform)(hr_conversation *c, const char *path, hr_error *err); /* NULL: leave */
    const char *help;                                                     /* NULL: another name */
} command;

static bool help(hr_conversation *c, const char *path, hr_error *err);

static const command commands[] = {
    {"/image", true, image, "add a picture to the next message"},
    {"/audio", true, audio, "add a clip to it"},
    {"/send", false, send_alone, "send those with no text"},
    {"/retry", false, retry, "answer the last message again"},
    {"/undo", false, undo, "take back the last message and its reply"},
    {"/clear", false, clear, "start again, with the same system message"},
    {"/save", true, save, "write the conversation to a file"},
    {"/load", true, load, "go on with a saved conversation"},
    {"/help", false, help, "print this list"},
    {"/?", false, help, NULL},
    {"/quit", false, NULL, "leave, as Ctrl-D does"},
    {"/exit", false, NULL, NULL},
    {"/bye", false, NULL, NULL},
};

static bool help(hr_conversation *c, const char *path, hr_error *err) {
    (void)c, (void)path, (void)err;
    for (const command *row = commands; row < commands + COUNT(commands); row++)
        if (row->help)
            fprintf(stderr, "  %-7s%-6s%s\n", row->name, row->takes_file ? "FILE" : "", row->help);
    fputs("Ctrl-C stops a reply. Alt-Enter, or \\ before Enter, starts another line.\n", stderr);
    return true;
}

static const command *find_command(const char *name, hr_error *err) {
    hr_spelling guess = {.word = name};
    for (const command *row = commands; row < commands + COUNT(commands); row++) {
        if (!strcmp(name, row->name)) return row;
        hr_spelling_offer(&guess, row->name);
    }
    hr_cli_set_error(err, HR_ERROR_IO,
                     "unknown command %s; try %s, or put a space first to send it", name,
                     guess.best ? guess.best : "/help");
    return NULL;
}

/* A name as a shell would take it: "~/" is the home folder, and quotes may stand round it. */
static char *path_from(const char *text) {
    int length = (int)strlen(text);
    while (length && strchr(BLANKS, text[length - 1]))
        length--;
    if (length > 2 && strchr("\"'", *text) && text[length - 1] == *text) text++, length -= 2;
    const char *home = hr_cli_variable("HOME");
    if (home && !strncmp(text, "~/", 2)) return hr_cli_format("%s%.*s", home, length - 1, text + 1);
    return hr_cli_format("%s%.*s", length == 1 && *text == '-' ? "./" : "", length, text);
}

static bool obey(hr_conversation *c, char *line, bool *quit, hr_error *err) {
    char *end = line + hr_editor_command(line), *path = path_from(end + strspn(end, BLANKS));
    *end = '\0';
    const command *row = find_command(line, err);
    bool ok = row && (row->takes_file == (*path != '\0') ||
                      fail(err, "usage: %s%s", row->name, row->takes_file ? " FILE" : ""));
    *quit = ok && !row->perform;
    ok = ok && (*quit || row->perform(c, path, err));
    free(path);
    return ok;
}

/* ---- The conversation ---------------------------------------------------------------------- */

/* A person is told of a failure and goes on; a script ends with it. */
static bool converse(hr_conversation *c, hr_editor *editor, hr_error *err) {
    bool interactive = hr_editor_is_interactive(editor), ok = true;
    if (interactive) {
        hr_terminal_catch_interrupts();
        hr_terminal_note("the context holds %" PRIu32
                         " tokens; /help lists commands, Ctrl-D leaves",
                         c->engine.info.context);
    }
    char *line;
    for (bool quit = false; ok && !quit && (ok = hr_editor_read(editor, &line, err)) && line;) {
        hr_terminal_forget_interrupt();
        if (hr_editor_command(line))
            ok = obey(c, line, &quit, err);
        else if (line[strspn(line, BLANKS)])
            ok = say(c, line, err);
        free(line);
        if (!ok && interactive) hr_terminal_note("%s", err->message);
        ok = ok || interactive;
    }
    return ok;
}

/* A missing template or a wrong flag is found before any weight is read. */
static bool start(hr_conversation *c, hr_error *err) {
    const hr_settings *settings = c->settings;
    hr_settings opening = *settings;
    /* The files held, those of a conversation that is being loaded, and one being opened. */
    opening.options.media_reserved = 3 * hr_cli_media_room(settings);
    if (!hr_cli_check_prompt_flags(settings, true, err) ||
        !hr_engine_open(&c->engine, settings->model, &opening, err) ||
        !(c->tokenizer = hr_model_tokenizer(c->engine.model, err)))
        return false;
    for (size_t i = 0; i < settings->media.count; i++)
        if (!attach(c, settings->media.list[i], err)) return false;
    if (settings->system)
        hr_report_append(c->messages, hr_transcript_message("system", settings->system));
    hr_sampling sampling = hr_cli_choose_sampling(c->tokenizer, &settings->sampling);
    hr_sampler *sampler = hr_sampler_create(&sampling, c->engine.info.vocabulary, err);
    hr_prompt prompt = {0};
    bool ok = sampler && next_prompt(c, &prompt, err);
    hr_sampler_destroy(sampler);
    hr_free((void *)prompt.tokens);
    return ok && hr_engine_load(&c->engine, "the system message", prompt.count, err) &&
           (c->cache = hr_prefix_cache_create(c->engine.model, &settings->prefix, err)) &&
           (c->session = hr_session_create(c->engine.model, err));
}

static bool report(const hr_conversation *c, hr_error *err) {
    hr_stats stats = HR_INIT(hr_stats);
    hr_model_get_stats(c->engine.model, &stats);
    json_t *all = hr_cli_need(json_pack("{s:O}", "turns", c->turns));
    hr_report_count(all, "seed", c->settings->sampling.seed);
    hr_report_count(all, "peak_rss_bytes", stats.peak_rss_bytes);
    hr_report_count(all, "media_encoded", stats.media_encoded);
    bool ok = hr_report_print_json(all, err);
    json_decref(all);
    return ok;
}

bool hr_cli_chat(const hr_settings *settings, hr_error *err) {
    hr_conversation c = {.settings = settings,
                         .messages = hr_cli_need(json_array()),
                         .unsent = hr_cli_need(json_array()),
                         .turns = hr_cli_need(json_array())};
    hr_editor *editor = start(&c, err) ? hr_editor_open(!settings->no_history) : NULL;
    bool ok = editor && converse(&c, editor, err) && (!settings->json || report(&c, err));
    if (ok && json_array_size(c.unsent)) hr_terminal_note("what was attached last was never sent");
    hr_editor_close(editor);
    hr_attachments_remove(&c.media, 0, c.media.count);
    json_decref(c.unsent);
    hr_session_destroy(c.session);
    hr_prefix_cache_destroy(c.cache);
    hr_engine_close(&c.engine);
    json_decref(c.messages);
    json_decref(c.turns);
    return ok;
}
