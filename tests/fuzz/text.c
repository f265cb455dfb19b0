/* Targets for what reaches the text room: templates, the calls that a model writes, and schemas. */
#include <stdlib.h>
#include <sys/stat.h>

#include "fuzz.h"
#include "text/adapt.h"
#include "text/reply/buffer.h"
#include "text/unicode.h"

#define TOOL_START "[{\"function\": {\"name\": \"grind\", \"strict\": true, \"parameters\": "
#define TOOLS                                                                                      \
    TOOL_START "{\"properties\": {\"s\": {\"type\": \"string\"}, \"n\": {\"type\": [\"number\", "  \
               "\"null\"]}, \"b\": {\"type\": \"boolean\"}, \"o\": {\"type\": \"object\"}}}}}]"

/* ---- Dialects ------------------------------------------------------------------------------ */

enum { BYTES = 256, MARKERS = 7, VOCABULARY = BYTES + MARKERS, DIALECTS = 4 };

#define QWEN "<|im_end|>", "<think>", "</think>", "<tool_call>", "</tool_call>"
static const struct {
    const char *sign, *markers[MARKERS];
} dialects[DIALECTS] = {
    {"<function=", {QWEN, "<fim_prefix>", "<fim_suffix>"}},
    {"<tool_call>", {QWEN, "<|im_start|>"}},
    {"<|tool_call>",
     {"<|im_end|>", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|\"|>"}},
    {"<|tool_call|>", {"<|im_end|>", "<|tool_call|>"}},
};

static json_t *byte_vocabulary(void) {
    json_t *vocab = json_object();
    for (int byte = 0, moved = BYTES; byte < BYTES; byte++) {
        bool printable = (byte > 32 && byte < 127) || (byte > 160 && byte != 173);
        int code = printable ? byte : moved++;
        char pair[] = {(char)(0xc0 | code >> 6), (char)(0x80 | (code & 63)), 0};
        json_object_set_new(vocab, code < 128 ? (char[]){(char)code, 0} : pair, json_integer(byte));
    }
    return vocab;
}

static void write_json(const char *path, json_t *json) {
    json_dump_file(json, path, 0);
    json_decref(json);
}

static hr_tokenizer *make_dialect(size_t index) {
    json_t *added = json_array();
    for (int i = 0; i < MARKERS && dialects[index].markers[i]; i++)
        json_array_append_new(added, json_pack("{s:i, s:s, s:b}", "id", BYTES + i, "content",
                                               dialects[index].markers[i], "special", !i));
    mkdir("dialect", 0700);
    write_json("dialect/config.json", json_object());
    write_json("dialect/tokenizer.json",
               json_pack("{s:o, s:{s:s, s:b}, s:{s:s, s:o, s:[]}}", "added_tokens", added,
                         "pre_tokenizer", "type", "ByteLevel", "add_prefix_space", false, "model",
                         "type", "BPE", "vocab", byte_vocabulary(), "merges"));
    write_json(
        "dialect/tokenizer_config.json",
        json_pack("{s:s++}", "chat_template", "{# ", dialects[index].sign,
                  " #}{% for m in messages %}{{ m.role ~ m.content }}<|im_end|>{% endfor %}"));
    hr_error err;
    hr_tokenizer *tokenizer = hr_tokenizer_open("dialect", &err);
    fuzz_check(tokenizer, err.message);
    return tokenizer;
}

const hr_tokenizer *fuzz_dialect(uint8_t variant) {
    static hr_tokenizer *made[DIALECTS];
    size_t index = variant % DIALECTS;
    return made[index] ? made[index] : (made[index] = make_dialect(index));
}

/* ---- Templates ----------------------------------------------------------------------------- */

static json_t *conversation;

static void start_template(void) {
    conversation =
        json_loads("{\"messages\": [{\"role\": \"system\", \"content\": \" Be brief.\\n\"},"
                   "{\"role\": \"user\", \"content\": \"O\xc3\xb9 est \\\"l'eau\\\"?\"},"
                   "{\"role\": \"assistant\", \"content\": \"\", \"tool_calls\": [{\"function\":"
                   "{\"name\": \"grind\", \"arguments\": {\"n\": [1, 2.5, null]}}}]},"
                   "{\"role\": \"system\", \"content\": \"Stop.\"}], \"tools\": " TOOLS "}",
                   0, NULL);
    fuzz_seed_lines("template");
}

static void run_template(uint8_t variant, char *data, size_t size) {
    json_object_set(conversation, "continue_final_message", json_boolean(variant % 2));
    hr_rendering out;
    hr_error err = {0};
    if (!fuzz_outcome(hr_render_adapted((hr_span){data, size}, NULL, conversation, &out, &err),
                      &err))
        return;
    fuzz_check(!out.bytes[out.length], "a rendering is not terminated");
    free(out.bytes);
}

/* ---- Replies ------------------------------------------------------------------------------- */

/* Apart from the range of numbers and NUL in keys, of which jansson takes less than JSON. */
static bool is_json(const hr_buffer *text, size_t flags) {
    json_error_t why;
    json_t *json = json_loadb(text->bytes, text->length, flags | JSON_ALLOW_NUL, &why);
    json_decref(json);
    return json || json_error_code(&why) == json_error_numeric_overflow ||
           json_error_code(&why) == json_error_null_byte_in_key;
}

static void receive(void *user, hr_piece piece, const char *text, size_t length) {
    hr_buffer *held = user;
    fuzz_check(hr_utf8_check((hr_span){text, length}, NULL), "a piece is not UTF-8");
    if (piece == HR_PIECE_CALL) held->length = 0;
    if (piece == HR_PIECE_ARGUMENTS || piece == HR_PIECE_TEXT)
        hr_buffer_add(held, (hr_span){text, length});
    if (piece == HR_PIECE_CALL_END)
        fuzz_check(is_json(held, 0) && *held->bytes == '{', "a call's arguments are no object");
}

static void start_calls(void) {
    fuzz_seed_lines("calls");
}

/* The marker that begins the text, or else its first byte. */
static hr_token take_token(uint8_t variant, const char **text) {
    const char *const *markers = dialects[variant % DIALECTS].markers;
    for (int i = 0; i < MARKERS && markers[i]; i++) {
        if (strncmp(*text, markers[i], strlen(markers[i])) != 0) continue;
        *text += strlen(markers[i]);
        return BYTES + i;
    }
    return (uint8_t) * (*text)++;
}

static void run_calls(uint8_t variant, char *data, size_t size) {
    static const char *const stops[] = {"abab", "\xe6\xb0\xb4"};
    hr_buffer held = {0};
    hr_reply_options options = {.size = sizeof options,
                                .receive = receive,
                                .user = &held,
                                .stops = stops,
                                .stop_count = HR_COUNT(stops),
                                .tools = TOOLS};
    hr_error err = {0};
    hr_reply *reply = hr_reply_create(fuzz_dialect(variant), &options, &err);
    bool ok = reply;
    for (const char *at = data; ok && at < data + size;)
        ok = hr_reply_take(reply, take_token(variant, &at), &err);
    fuzz_check(ok && hr_reply_cut(reply, &err), err.message);
    hr_reply_destroy(reply);
    free(held.bytes);
}

static void start_schema(void) {
    fuzz_seed_lines("schema");
}

/* Takes tokens that the grammar allows, with a liking for those that end things. */
static bool walk(hr_reply *reply, uint64_t seed, hr_error *err) {
    static float logits[VOCABULARY];
    for (const char *ending = "\"]}<,"; *ending; ending++)
        logits[(uint8_t)*ending] = 3;
    for (int marker = BYTES; marker < VOCABULARY; marker++)
        logits[marker] = 3;
    hr_sampling sampling = {.size = sizeof sampling, .seed = seed, .temperature = 1};
    hr_sampler *sampler = hr_sampler_create(&sampling, VOCABULARY, NULL);
    hr_reply_info info = HR_INIT(hr_reply_info);
    for (int left = 100; left && !info.ending; left--) {
        const float *allowed = hr_reply_filter(reply, logits, VOCABULARY, err);
        if (!fuzz_outcome(allowed && hr_reply_take(reply, hr_sample(sampler, allowed), err), err))
            break;
        hr_reply_get_info(reply, &info);
    }
    hr_sampler_destroy(sampler);
    return info.ending == HR_ENDING_TURN;
}

/* The first four variants make it a tool's schema, in each dialect, and the next four a reply's. */
static void run_schema(uint8_t variant, char *data, size_t size) {
    hr_buffer held = {0}, tools = {0};
    hr_buffer_add(&tools, hr_span_of(TOOL_START));
    hr_buffer_add(&tools, (hr_span){data, size});
    hr_buffer_add(&tools, (hr_span){"}}]", 4});
    hr_reply_options options = {.size = sizeof options, .receive = receive, .user = &held};
    if (variant & DIALECTS) {
        options.schema = data;
    } else {
        options.tools = tools.bytes;
        options.tool_use = HR_TOOLS_REQUIRED;
    }
    hr_error err = {0};
    hr_reply *reply = hr_reply_create(fuzz_dialect(variant), &options, &err);
    if (fuzz_outcome(reply, &err) && walk(reply, size + variant, &err))
        fuzz_check(options.schema && is_json(&held, JSON_DECODE_ANY), "a form was not kept");
    hr_reply_destroy(reply);
    free(held.bytes);
    free(tools.bytes);
}

const fuzz_target fuzz_template = {"template", start_template, run_template},
                  fuzz_calls = {"calls", start_calls, run_calls},
                  fuzz_schema = {"schema", start_schema, run_schema};
