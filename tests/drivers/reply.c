/* drive_reply MODEL: follows one reply for each line of JSON on stdin, and prints a line about it.
 * A line has the fields of hr_reply_options, and then "tokens" to take, a "seed" for a random walk
 * through what the filter allows, or both. A reply that has not ended by then is cut. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "text/internal.h"
#include "unit.h"

enum { MAX_LIST = 128, MAX_WALK = 3000, WANDER = 40, PADDING = 21 };

typedef struct drive {
    hr_reply *reply;
    const json_t *request;
    json_t *pieces, *taken;
    uint32_t vocabulary;
    float *logits;
    hr_token *choices;
    hr_error err;
} drive;

/* Text that is not UTF-8 makes no array, and the test sees the null. */
static void receive(void *user, hr_piece piece, const char *text, size_t length) {
    drive *d = user;
    json_t *entry = json_pack("[i, s%, i]", piece, text, length, (int)json_array_size(d->taken));
    json_array_append_new(d->pieces, entry ? entry : json_null());
}

static json_t *field(const drive *d, const char *name) {
    return json_object_get(d->request, name);
}

static hr_token token_at(const json_t *list, size_t index) {
    return (hr_token)json_integer_value(json_array_get(list, index));
}

static hr_reply_info get_info(const drive *d) {
    hr_reply_info info = HR_INIT(hr_reply_info);
    hr_reply_get_info(d->reply, &info);
    return info;
}

static bool take(drive *d, hr_token token) {
    json_array_append_new(d->taken, json_integer(token));
    return hr_reply_take(d->reply, token, &d->err);
}

static bool take_given(drive *d, hr_token token) {
    const float *filtered = hr_reply_filter(d->reply, d->logits, d->vocabulary, &d->err);
    return filtered &&
           (isfinite(filtered[token]) || hr_fail(&d->err, HR_ERROR_ARGUMENT, "filtered out")) &&
           take(d, token);
}

/* Taking a token runs the grammar the plain way, so it must refuse all that the filter does. The
 * longer the walk, the more it prefers the tokens that are "closers". */
static bool take_random(drive *d, uint64_t *seed) {
    const float *filtered = hr_reply_filter(d->reply, d->logits, d->vocabulary, &d->err);
    if (!filtered) return false;
    size_t count = 0, closing = 0;
    for (hr_token token = 0; token < (hr_token)d->vocabulary; token++) {
        if (filtered[token] == d->logits[token])
            d->choices[count++] = token;
        else if (filtered[token] != -INFINITY || hr_reply_take(d->reply, token, NULL))
            return hr_fail(&d->err, HR_ERROR_ARGUMENT, "the filter is wrong about %d", token);
    }
    const json_t *closers = field(d, "closers");
    bool hurry = random_bits(seed) % (json_array_size(d->taken) + WANDER) >= WANDER * 3 / 4;
    for (size_t i = 0; hurry && i < json_array_size(closers); i++)
        if (isfinite(filtered[token_at(closers, i)])) d->choices[closing++] = token_at(closers, i);
    if (closing) count = closing;
    return count && take(d, d->choices[random_bits(seed) % count]);
}

static hr_reply *create(drive *d, const hr_tokenizer *tokenizer) {
    hr_token prompt[MAX_LIST];
    const char *stops[MAX_LIST];
    hr_reply_options options = {
        .size = sizeof options,
        .receive = receive,
        .user = d,
        .prompt = prompt,
        .prompt_count = HR_MIN(json_array_size(field(d, "prompt")), MAX_LIST),
        .raw = json_is_true(field(d, "raw")),
        .stops = stops,
        .stop_count = HR_MIN(json_array_size(field(d, "stops")), MAX_LIST),
        .tools = json_string_value(field(d, "tools")),
        .tool_use = (hr_tool_use)json_integer_value(field(d, "tool_use")),
        .tool = json_string_value(field(d, "tool")),
        .single_call = json_is_true(field(d, "single_call")),
        .schema = json_string_value(field(d, "schema")),
        .reasoning_limit = (uint32_t)json_integer_value(field(d, "reasoning_limit")),
    };
    for (size_t i = 0; i < MAX_LIST; i++) {
        prompt[i] = token_at(field(d, "prompt"), i);
        stops[i] = json_string_value(json_array_get(field(d, "stops"), i));
    }
    return hr_reply_create(tokenizer, &options, &d->err);
}

static json_t *follow(drive *d, const hr_tokenizer *tokenizer) {
    d->pieces = json_array();
    d->taken = json_array();
    d->reply = create(d, tokenizer);
    bool ok = d->reply;
    const json_t *tokens = field(d, "tokens");
    for (size_t i = 0; ok && i < json_array_size(tokens); i++)
        ok = take_given(d, token_at(tokens, i));
    uint64_t seed = (uint64_t)json_integer_value(field(d, "seed"));
    for (int step = 0; ok && field(d, "seed") && step < MAX_WALK && !get_info(d).ending; step++)
        ok = take_random(d, &seed);
    ok = ok && hr_reply_cut(d->reply, &d->err);
    hr_reply_info info = ok ? get_info(d) : (hr_reply_info){0};
    hr_reply_destroy(d->reply);
    return json_pack("{s:o, s:o, s:s?, s:i, s:i, s:i, s:i}", "pieces", d->pieces, "tokens",
                     d->taken, "error", ok ? NULL : d->err.message, "ending", info.ending, "stop",
                     info.stop, "finished", info.calls, "reasoning_tokens", info.reasoning_tokens);
}

int main(int argc, char **argv) {
    drive d = {0};
    hr_tokenizer *tokenizer = argc == 2 ? hr_tokenizer_open(argv[1], &d.err) : NULL;
    if (!tokenizer) return fprintf(stderr, "usage: drive_reply MODEL; %s\n", d.err.message), 2;
    d.vocabulary = tokenizer->vocab.count + PADDING;
    d.logits = hr_alloc(d.vocabulary, sizeof *d.logits, NULL);
    d.choices = hr_alloc(d.vocabulary, sizeof *d.choices, NULL);
    for (uint32_t i = 0; i < d.vocabulary; i++)
        d.logits[i] = (float)i;
    for (json_t *request; (request = json_loadf(stdin, JSON_DISABLE_EOF_CHECK, NULL));) {
        d.request = request;
        json_t *answer = follow(&d, tokenizer);
        json_dumpf(answer, stdout, JSON_COMPACT);
        putchar('\n');
        json_decref(answer);
        json_decref(request);
    }
    free(d.logits);
    free(d.choices);
    hr_tokenizer_close(tokenizer);
    return 0;
}
