/* Streams a model's likeliest reply to one message.
 *
 *     cc generate.c $(pkg-config --cflags --libs headrace) -o generate
 *     ./generate MODEL "Why is the sky blue?"
 */
#include <headrace.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Lays the message out by the model's chat template, and feeds it. */
static bool ask(hr_session *session, const hr_tokenizer *tokenizer, const char *text,
                hr_error *err) {
    hr_token *tokens = NULL;
    size_t count = 0;
    hr_chat *chat = hr_chat_create(err);
    bool ok = chat && hr_chat_add(chat, "user", text, strlen(text), err) &&
              hr_chat_encode(chat, tokenizer, &tokens, &count, err) &&
              hr_session_feed(session, tokens, count, err);
    hr_free(tokens);
    hr_chat_destroy(chat);
    return ok;
}

static bool answer(hr_session *session, const hr_tokenizer *tokenizer, uint32_t vocabulary,
                   long limit, hr_error *err) {
    hr_sampling greedy = HR_INIT(hr_sampling); /* hr_sampling_defaults gives the model's own */
    hr_sampler *sampler = hr_sampler_create(&greedy, vocabulary, err);
    bool ok = sampler != NULL;
    for (long i = 0; ok && i < limit; i++) {
        hr_token token = hr_sample(sampler, hr_session_logits(session));
        if (hr_token_is_stop(tokenizer, token)) break;
        size_t length = 0;
        const char *bytes = hr_token_bytes(tokenizer, token, &length);
        fwrite(bytes, 1, length, stdout);
        fflush(stdout);
        ok = hr_session_feed(session, &token, 1, err);
    }
    putchar('\n');
    hr_sampler_destroy(sampler);
    return ok;
}

static bool converse(hr_model *model, const char *text, long limit, hr_error *err) {
    hr_model_info info = HR_INIT(hr_model_info);
    hr_model_get_info(model, &info);
    const hr_tokenizer *tokenizer = hr_model_tokenizer(model, err);
    hr_session *session = tokenizer ? hr_session_create(model, err) : NULL;
    bool ok = session && ask(session, tokenizer, text, err) &&
              answer(session, tokenizer, info.vocabulary, limit, err);
    hr_session_destroy(session);
    return ok;
}

int main(int argc, char **argv) {
    long limit = argc == 4 ? strtol(argv[3], NULL, 10) : 256;
    if (argc < 3 || argc > 4 || limit < 1) {
        fputs("usage: generate MODEL MESSAGE [MOST_TOKENS]\n", stderr);
        return 2;
    }
    hr_error err;
    hr_model_options options = HR_INIT(hr_model_options); /* options.memory caps the process */
    hr_model *model = hr_model_open(argv[1], &options, &err);
    bool ok = model && converse(model, argv[2], limit, &err);
    if (!ok) fprintf(stderr, "generate: %s\n", err.message);
    hr_model_close(model);
    return ok ? 0 : 1;
}
