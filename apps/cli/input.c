#include "input.h"

#include "terminal.h"

#include <iconv.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_INPUT_MIB = 16, MAX_INPUT = MAX_INPUT_MIB << 20 };

/* There is always room for a NUL after `length` bytes. */
typedef struct text_buffer {
    char *bytes;
    size_t length;
} text_buffer;

static bool read_all(FILE *file, const char *name, text_buffer *text, hr_error *err) {
    for (size_t capacity = 4096; !feof(file); capacity *= 2) {
        if (capacity > MAX_INPUT) capacity = MAX_INPUT + 1;
        text->bytes = hr_cli_need(realloc(text->bytes, capacity + 1));
        text->length += fread(text->bytes + text->length, 1, capacity - text->length, file);
        if (ferror(file)) return fail_errno(err, "read", name);
        if (text->length > MAX_INPUT)
            return fail(err, "%s is longer than %d MiB; give a shorter text", name, MAX_INPUT_MIB);
    }
    return true;
}

static bool starts_with(const text_buffer *text, const char *mark, size_t length) {
    return text->length >= length && !memcmp(text->bytes, mark, length);
}

/* The encoding that a byte order mark names, unless it is UTF-8. */
static const char *wide_encoding(const text_buffer *text) {
    if (starts_with(text, "\xff\xfe\0\0", 4) || starts_with(text, "\0\0\xfe\xff", 4))
        return "UTF-32";
    return starts_with(text, "\xff\xfe", 2) || starts_with(text, "\xfe\xff", 2) ? "UTF-16" : NULL;
}

static bool convert_to_utf8(text_buffer *text, const char *name, hr_error *err) {
    const char *encoding = wide_encoding(text);
    if (!encoding) return true;
    iconv_t converter = iconv_open("UTF-8", encoding);
    if ((intptr_t)converter == -1) return fail(err, "%s is %s; save it as UTF-8", name, encoding);
    size_t room = text->length / 2 * 3;
    char *from = text->bytes, *utf8 = hr_cli_alloc(room + 1, 1), *to = utf8;
    bool ok = iconv(converter, &from, &text->length, &to, &room) != (size_t)-1;
    iconv_close(converter);
    free(text->bytes);
    *text = (text_buffer){utf8, (size_t)(to - utf8)};
    return ok || fail(err, "%s is cut or broken %s; save it as UTF-8", name, encoding);
}

bool hr_cli_check_utf8(const char *text, size_t length, const char *name, hr_error *err) {
    for (size_t at = 0, line = 1; at < length;) {
        int size = hr_cli_character(text + at, length - at);
        if (size <= 0 || !text[at])
            return fail(err, "%s is not UTF-8 text (byte 0x%02x in line %zu); convert it to UTF-8",
                        name, (unsigned char)text[at], line);
        line += text[at] == '\n';
        at += (size_t)size;
    }
    return true;
}

static void drop_mark_and_returns(text_buffer *text) {
    char *to = text->bytes;
    text->bytes[text->length] = '\0';
    for (const char *from = to + (starts_with(text, "\xef\xbb\xbf", 3) ? 3 : 0); *from; from++)
        if (from[0] != '\r' || from[1] != '\n') *to++ = *from;
    *to = '\0';
}

char *hr_cli_read_text(const char *path, hr_error *err) {
    bool standard = !strcmp(path, "-");
    const char *name = standard ? "standard input" : path;
    FILE *file = standard ? stdin : fopen(path, "rbe");
    if (!file) {
        hr_cli_set_errno(err, "open", path);
        return NULL;
    }
    if (standard && isatty(STDIN_FILENO))
        hr_terminal_note("type the text, then Ctrl-D on a line of its own");
    text_buffer text = {hr_cli_alloc(1, 1), 0};
    bool ok = read_all(file, name, &text, err) && convert_to_utf8(&text, name, err) &&
              hr_cli_check_utf8(text.bytes, text.length, name, err);
    if (!standard) fclose(file);
    if (!ok) {
        free(text.bytes);
        return NULL;
    }
    drop_mark_and_returns(&text);
    return text.bytes;
}

bool hr_cli_check_prompt_flags(const hr_settings *settings, bool templated, hr_error *err) {
    const char *prompt = settings->prompt, *system = settings->system;
    if (prompt && settings->file) return fail_usage(err, "give -p or -f, not both");
    if (settings->think && settings->no_think)
        return fail_usage(err, "give --think or --no-think, not both");
    if (!templated && (system || settings->think || settings->no_think))
        return fail_usage(err, "--system, --think and --no-think need the chat template; %s",
                          settings->raw ? "leave out --raw" : "add --chat");
    return (!prompt || hr_cli_check_utf8(prompt, strlen(prompt), "the prompt", err)) &&
           (!system || hr_cli_check_utf8(system, strlen(system), "the system message", err));
}

char *hr_cli_read_prompt(const hr_settings *settings, bool templated, hr_error *err) {
    if (!hr_cli_check_prompt_flags(settings, templated, err)) return NULL;
    if (settings->prompt) return hr_cli_need(strdup(settings->prompt));
    return hr_cli_read_text(settings->file ? settings->file : "-", err);
}

hr_chat *hr_cli_create_chat(const hr_settings *settings, hr_error *err) {
    hr_chat *chat = hr_chat_create(err);
    const char *thinking = settings->think ? "true" : settings->no_think ? "false" : NULL;
    if (!chat || !thinking || hr_chat_set(chat, "enable_thinking", thinking, err)) return chat;
    hr_chat_destroy(chat);
    return NULL;
}

bool hr_cli_encode_chat(const hr_settings *settings, const hr_tokenizer *tokenizer,
                        const char *text, hr_ids *ids, hr_error *err) {
    hr_chat *chat = hr_cli_create_chat(settings, err);
    if (!chat) return false;
    const char *system = settings->system;
    bool ok = !system || hr_chat_add(chat, "system", system, strlen(system), err);
    for (size_t i = 0; ok && i < settings->media.count; i++)
        ok = hr_chat_add_media(chat, "user", settings->media.list[i].kind, err);
    ok = ok && hr_chat_add(chat, "user", text, strlen(text), err) &&
         hr_chat_encode(chat, tokenizer, &ids->tokens, &ids->count, err);
    hr_chat_destroy(chat);
    return ok;
}
