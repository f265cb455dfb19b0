/* bench_grammar MODEL: what a schema adds to each step of decoding, with that model's vocabulary.
 * It follows one reply, of prose and of dense structure, and times the filter and the take. */
#include <stdio.h>
#include <stdlib.h>

#include "text/internal.h"

enum { ROUNDS = 20, ROW_PADDING = 256 };

static const char *const schemas[][2] = {
    {"json_object", "{\"type\": \"object\"}"},
    {"json_schema",
     "{\"properties\": {\"title\": {\"type\": \"string\", \"maxLength\": 80},"
     " \"summary\": {\"type\": \"string\"}, \"parts\": {\"items\": {\"properties\": {"
     "\"name\": {\"type\": \"string\"}, \"kind\": {\"enum\": [\"wood\", \"stone\", \"iron\"]},"
     " \"count\": {\"type\": \"integer\", \"minimum\": 0}, \"moves\": {\"type\": \"boolean\"}},"
     " \"required\": [\"name\", \"kind\", \"count\"]}}}, \"required\": [\"title\", \"parts\"]}"},
};

static const char text[] =
    "{\n  \"title\": \"How a water mill works\",\n  \"summary\": \"A weir holds back the river, "
    "and "
    "the headrace leads its water to the top of the wheel.\\nThe weight in the buckets turns the "
    "axle, whose gears drive the upper stone at about 120 turns a minute.\",\n  \"parts\": [\n"
    "    {\"name\": \"overshot wheel\", \"kind\": \"wood\", \"count\": 1, \"moves\": true},\n"
    "    {\"name\": \"bed stone\", \"kind\": \"stone\", \"count\": 2, \"moves\": false},\n"
    "    {\"name\": \"cog\", \"kind\": \"iron\", \"count\": 96}\n  ]\n}";

typedef struct bench {
    const hr_tokenizer *tokenizer;
    hr_token *tokens;
    size_t count;
    uint32_t vocabulary;
    float *logits;
    double *best; /* seconds for each token, and last to create the reply */
} bench;

static void note(bench *b, size_t index, double start, int round) {
    double seconds = hr_now() - start;
    if (!round || seconds < b->best[index]) b->best[index] = seconds;
}

static bool follow(bench *b, const char *schema, int round, hr_error *err) {
    hr_reply_options options = {.size = sizeof options, .schema = schema};
    double start = hr_now();
    hr_reply *reply = hr_reply_create(b->tokenizer, &options, err);
    note(b, b->count, start, round);
    bool ok = reply;
    for (size_t i = 0; ok && i < b->count; i++) {
        start = hr_now();
        ok = hr_reply_filter(reply, b->logits, b->vocabulary, err) &&
             hr_reply_take(reply, b->tokens[i], err);
        note(b, i, start, round);
    }
    hr_reply_destroy(reply);
    return ok;
}

static bool measure(bench *b, const char *name, const char *schema, hr_error *err) {
    for (int round = 0; round < ROUNDS; round++)
        if (!follow(b, schema, round, err)) return false;
    double sum = 0, worst = 0;
    for (size_t i = 0; i < b->count; i++) {
        sum += b->best[i];
        worst = HR_MAX(worst, b->best[i]);
    }
    printf("%s: %.3f ms a token, %.3f ms for the slowest of %zu, %.3f ms to compile\n", name,
           1e3 * sum / (double)b->count, 1e3 * worst, b->count, 1e3 * b->best[b->count]);
    return true;
}

int main(int argc, char **argv) {
    hr_error err = {.message = "usage: bench_grammar MODEL"};
    hr_tokenizer *tokenizer = argc == 2 ? hr_tokenizer_open(argv[1], &err) : NULL;
    bench b = {.tokenizer = tokenizer};
    bool ok = tokenizer && hr_encode(tokenizer, text, strlen(text), 0, &b.tokens, &b.count, &err);
    if (ok) {
        printf("%u tokens in the vocabulary, %zu of them run inside strings\n",
               tokenizer->vocab.count, tokenizer->lexicon.wild_count);
        b.vocabulary = (uint32_t)hr_round_up(tokenizer->vocab.count, ROW_PADDING);
        b.logits = hr_alloc(b.vocabulary, sizeof *b.logits, &err);
        b.best = hr_alloc(b.count + 1, sizeof *b.best, &err);
        ok = b.logits && b.best;
    }
    for (uint32_t i = 0; ok && i < b.vocabulary; i++)
        b.logits[i] = (float)i; /* pages that were never written would all be one */
    for (size_t i = 0; ok && i < HR_COUNT(schemas); i++)
        ok = measure(&b, schemas[i][0], schemas[i][1], &err);
    if (!ok) fprintf(stderr, "%s\n", err.message);
    free(b.logits);
    free(b.best);
    hr_free(b.tokens);
    hr_tokenizer_close(tokenizer);
    return !ok;
}
