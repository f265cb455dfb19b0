/* What the command line does not show. tests/test_tokenizer.py compares with the reference. */
#include "format/models.h"

#include "text/unicode.h"

enum { A, B, AB, NUL, CR, LF, BOS, END, THINK, IM_END, TOKENS };

#define assert_tokens(call, ...)                                                                   \
    do {                                                                                           \
        const hr_token expected[] = {__VA_ARGS__};                                                 \
        hr_token *tokens;                                                                          \
        size_t count;                                                                              \
        hr_error err;                                                                              \
        assert_ok(call, err);                                                                      \
        assert_int_equal(count, HR_COUNT(expected));                                               \
        assert_memory_equal(tokens, expected, sizeof expected);                                    \
        hr_free(tokens);                                                                           \
    } while (0)
#define ENCODE(text, flags) hr_encode(t, text, sizeof(text) - 1, flags, &tokens, &count, &err)

/* Single quotes stand for double ones. */
static void write_json(const char *folder, const char *name, const char *json) {
    char *text = strdup(json);
    for (char *quote = text; (quote = strchr(quote, '\''));)
        *quote = '"';
    write_file(folder, name, text, strlen(text));
    free(text);
}

static hr_tokenizer *open_path(const char *name) {
    hr_error err;
    hr_tokenizer *t = hr_tokenizer_open(name, &err);
    assert_ok(t, err);
    return t;
}

/* The vocabulary has no brackets, so a spelling that stays text leaves only its letters. */
static hr_tokenizer *open_folder(const char *folder, const char *config) {
    write_json(folder, "config.json", config);
    write_json(folder, "tokenizer.json",
               "{'model': {'vocab': {'a': 0, 'b': 1, 'ab': 2, 'Ā': 3, 'č': 4, 'Ċ': 5},"
               " 'merges': ['a b']}, 'pre_tokenizer': {'type': 'ByteLevel'},"
               " 'post_processor': {'type': 'TemplateProcessing',"
               " 'single': [{'SpecialToken': {'id': '<a>'}}, {'Sequence': {'id': 'A'}}]},"
               " 'added_tokens': [{'id': 6, 'content': '<a>', 'special': true},"
               " {'id': 7, 'content': '</a>', 'special': true}, {'id': 8, 'content': '<b>'},"
               " {'id': 9, 'content': '<|im_end|>', 'special': true}]}");
    return open_path(folder);
}

static void flags_decide_on_bos_and_control_tokens(void **state) {
    hr_tokenizer *t = open_folder(*state, "{}");
    assert_tokens(ENCODE("ab\0\r\n", 0), AB, NUL, CR, LF);
    assert_tokens(ENCODE("</a><b>", 0), A, THINK);
    assert_tokens(ENCODE("</a><b>", HR_ENCODE_CONTROL), END, THINK);
    assert_tokens(ENCODE("", HR_ENCODE_BOS), BOS);
    assert_tokens(ENCODE("<a>b", HR_ENCODE_BOS), BOS, A, B);
    assert_tokens(ENCODE("<a>b", HR_ENCODE_BOS | HR_ENCODE_CONTROL), BOS, B);
    hr_tokenizer_close(t);
}

static void invalid_utf8_is_refused_at_its_offset(void **state) {
    hr_tokenizer *t = open_folder(*state, "{}");
    const char *texts[] = {"ab\xff", "ab\xc3", "ab\xc0\x80", "ab\xed\xa0\x80", "é\xf4\x90\x80\x80"};
    for (size_t i = 0; i < HR_COUNT(texts); i++) {
        hr_token *tokens;
        size_t count;
        hr_error err;
        assert_false(hr_encode(t, texts[i], strlen(texts[i]), 0, &tokens, &count, &err));
        assert_int_equal(err.status, HR_ERROR_ARGUMENT);
        assert_non_null(strstr(err.message, "at byte 2 "));
    }
    hr_tokenizer_close(t);
}

static void tokens_have_bytes_and_kinds(void **state) {
    hr_tokenizer *t = open_folder(*state, "{}");
    const char *texts[] = {[AB] = "ab", [LF] = "\n", [END] = "</a>", [TOKENS] = ""};
    for (hr_token id = 0; id <= TOKENS; id++) {
        hr_span text;
        text.bytes = hr_token_bytes(t, id, &text.length);
        assert_true(!texts[id] || hr_span_is(text, texts[id]));
        assert_int_equal(hr_token_is_control(t, id), id == BOS || id == END || id == IM_END);
        assert_int_equal(hr_token_is_stop(t, id), id == IM_END);
    }
    assert_false(hr_token_is_control(t, -1));
    hr_tokenizer_close(t);
}

static void assert_stops(const hr_tokenizer *t, unsigned set) {
    for (hr_token id = 0; id < TOKENS; id++)
        assert_int_equal(hr_token_is_stop(t, id), set >> id & 1);
}

static void stop_tokens_are_the_union_of_all_files(void **state) {
    write_json(*state, "generation_config.json", "{'eos_token_id': [3.0, 99999, -1]}");
    write_json(*state, "tokenizer_config.json", "{'eos_token': {'content': '</a>'}}");
    hr_tokenizer *t =
        open_folder(*state, "{'eos_token_id': 4, 'text_config': {'eos_token_id': 5}}");
    assert_stops(t, 1 << NUL | 1 << CR | 1 << LF | 1 << END | 1 << IM_END);
    hr_tokenizer_close(t);
}

static void assert_sampling(hr_tokenizer *t, float temperature, float top_p, uint32_t top_k) {
    hr_sampling s = HR_INIT(hr_sampling);
    hr_sampling_defaults(t, &s);
    assert_float_equal(s.temperature, temperature, 0);
    assert_float_equal(s.top_p, top_p, 0);
    assert_int_equal(s.top_k, top_k);
    hr_tokenizer_close(t);
}

static void sampling_comes_from_the_file_then_the_family(void **state) {
    assert_sampling(open_folder(*state, "{}"), 0.7F, 0.95F, 40);
    assert_sampling(open_folder(*state, "{'model_type': 'qwen3_moe'}"), 0.6F, 0.95F, 20);
    assert_sampling(open_folder(*state, "{'model_type': 'qwen3_5_moe'}"), 1, 0.95F, 20);
    write_json(*state, "generation_config.json", "{'temperature': 2, 'top_p': 7, 'top_k': -1}");
    assert_sampling(open_folder(*state, "{}"), 2, 0.95F, 0);
    write_json(*state, "generation_config.json", "{'temperature': 2, 'do_sample': false}");
    assert_sampling(open_folder(*state, "{}"), 0, 0.95F, 40);
}

enum { GGUF_UINT32 = 4, GGUF_FLOAT32 = 6, GGUF_STRING = 8, GGUF_ARRAY = 9 };

static void put_number(FILE *file, uint64_t value, size_t bytes) {
    fwrite(&value, 1, bytes, file);
}

static void put_string(FILE *file, const char *text) {
    put_number(file, strlen(text), 8);
    fputs(text, file);
}

static FILE *put_key(FILE *file, const char *key, uint32_t type) {
    put_string(file, key);
    put_number(file, type, 4);
    return file;
}

static void gguf_gives_stop_tokens_and_sampling(void **state) {
    path name = join(*state, "vocabulary.gguf");
    FILE *file = fopen(name.text, "wb");
    assert_non_null(file);
    fputs("GGUF", file);
    put_number(file, 3, 4); /* version */
    put_number(file, 0, 8); /* tensors */
    put_number(file, 7, 8); /* keys */
    put_string(put_key(file, "general.architecture", GGUF_STRING), "qwen35moe");
    put_string(put_key(file, "tokenizer.ggml.model", GGUF_STRING), "gpt2");
    put_string(put_key(file, "tokenizer.ggml.pre", GGUF_STRING), "qwen35");
    put_number(put_key(file, "tokenizer.ggml.eos_token_id", GGUF_UINT32), 1, 4);
    put_number(put_key(file, "tokenizer.ggml.eot_token_id", GGUF_UINT32), 2, 4);
    fwrite(&(float){0.5F}, 4, 1, put_key(file, "general.sampling.top_p", GGUF_FLOAT32));
    const char *tokens[] = {"a", "b", "c", "d", "<|endoftext|>"};
    put_number(put_key(file, "tokenizer.ggml.tokens", GGUF_ARRAY), GGUF_STRING, 4);
    put_number(file, HR_COUNT(tokens), 8);
    for (size_t i = 0; i < HR_COUNT(tokens); i++)
        put_string(file, tokens[i]);
    assert_int_equal(fclose(file), 0);

    hr_tokenizer *t = open_path(name.text);
    assert_stops(t, 1 << 1 | 1 << 2 | 1 << 4);
    assert_sampling(t, 1, 0.5F, 20);
}

static void a_chat_takes_variables_and_survives_failures(void **state) {
    write_json(*state, "tokenizer_config.json",
               "{'chat_template': [{'name': 'tool_use', 'template': '{{ tools[0] }}<b>'},"
               " {'name': 'default', 'template': '{{ messages[0].content }}</a>{{ extra }}'}]}");
    hr_tokenizer *t = open_folder(*state, "{}");
    hr_chat *chat = hr_chat_create(NULL);
    assert_false(hr_chat_add(chat, "user", "\xff", 1, NULL));
    assert_false(hr_chat_set(chat, "extra", "no quotes", NULL));
    assert_false(hr_chat_set(chat, "messages", "1", NULL));
    assert_true(hr_chat_add(chat, "user", "<b>\0", 4, NULL));
    assert_true(hr_chat_set(chat, "extra", "\"</a>\"", NULL));
    assert_tokens(hr_chat_encode(chat, t, &tokens, &count, &err), BOS, B, NUL, END, A);
    assert_true(hr_chat_set(chat, "tools", "[\"ab\"]", NULL));
    assert_tokens(hr_chat_encode(chat, t, &tokens, &count, &err), BOS, AB, THINK);
    hr_chat_destroy(chat);
    hr_tokenizer_close(t);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(flags_decide_on_bos_and_control_tokens),
        scratch_test(invalid_utf8_is_refused_at_its_offset),
        scratch_test(tokens_have_bytes_and_kinds),
        scratch_test(stop_tokens_are_the_union_of_all_files),
        scratch_test(sampling_comes_from_the_file_then_the_family),
        scratch_test(gguf_gives_stop_tokens_and_sampling),
        scratch_test(a_chat_takes_variables_and_survives_failures),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
