/* Shows what a long prompt does to the expert cache. One text goes through one session: some tokens
 * one at a time, then a prompt, then single tokens again. Prints the hit rates on either side.
 * Until the prompt, another session holds as many keys and values, so the cache keeps its size. */
#include <stdio.h>
#include <stdlib.h>

#include <headrace.h>

enum { WARM_UP = 100, WINDOW = 100, PROMPT = 2000, TOKENS = WARM_UP + 2 * WINDOW + PROMPT };

static bool read_tokens(const hr_model *model, const char *path, hr_token **tokens, hr_error *err) {
    static char text[16 * TOKENS];
    FILE *file = fopen(path, "rb");
    size_t length = file ? fread(text, 1, sizeof text, file) : 0, count = 0;
    if (file) fclose(file);
    while (length && (text[length - 1] & 0x80))
        length--; /* the last character may be cut */
    const hr_tokenizer *tokenizer = hr_model_tokenizer(model, err);
    if (!tokenizer || !hr_encode(tokenizer, text, length, HR_ENCODE_BOS, tokens, &count, err))
        return false;
    snprintf(err->message, sizeof err->message, "%s must be a text of %d tokens", path, TOKENS);
    return count >= TOKENS;
}

static bool decode(hr_model *model, hr_session *session, const hr_token *tokens, size_t count,
                   const char *label, hr_error *err) {
    hr_stats before = HR_INIT(hr_stats), after = HR_INIT(hr_stats);
    hr_model_get_stats(model, &before);
    while (count--)
        if (!hr_session_feed(session, tokens + hr_session_length(session), 1, err)) return false;
    hr_model_get_stats(model, &after);
    double hits = (double)(after.expert_hits - before.expert_hits);
    double misses = (double)(after.expert_misses - before.expert_misses);
    printf("%-8s %.1f%% hit\n", label, 100 * hits / (hits + misses));
    return true;
}

int main(int argc, char **argv) {
    if (argc != 5) {
        fputs("usage: bench_long_prompt MODEL TEXT MEBIBYTES learn|lru\n", stderr);
        return 2;
    }
    hr_model_options options = HR_INIT(hr_model_options);
    options.memory = strtoull(argv[3], NULL, 10) << 20;
    options.evict = argv[4];
    options.context = TOKENS;
    options.draft = "off";
    hr_error err;
    hr_token *tokens = NULL;
    hr_model *model = hr_model_open(argv[1], &options, &err);
    hr_session *session = NULL, *ballast = NULL;
    bool ok = model && read_tokens(model, argv[2], &tokens, &err) &&
              (session = hr_session_create(model, &err)) &&
              (ballast = hr_session_create(model, &err)) &&
              hr_session_feed(ballast, tokens, PROMPT, &err) &&
              decode(model, session, tokens, WARM_UP, "warm-up", &err) &&
              decode(model, session, tokens, WINDOW, "before", &err);
    hr_session_destroy(ballast);
    ok = ok && hr_session_feed(session, tokens + hr_session_length(session), PROMPT, &err) &&
         decode(model, session, tokens, WINDOW, "after", &err);
    if (!ok) fprintf(stderr, "%s\n", err.message);
    hr_session_destroy(session);
    hr_model_close(model);
    hr_free(tokens);
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}
