/* Text to tokens: cut out added tokens, normalise, split into pieces, merge each piece. */
#include <stdlib.h>

#include "text/internal.h"

#define MAX_TEXT_BYTES (512 * HR_MIB) /* NFC can triple it, and positions have 31 bits */

typedef struct encoder {
    const hr_tokenizer *tokenizer;
    hr_tokens tokens;
    hr_error *err;
    hr_bpe bpe;
    hr_nfc_buffer nfc;
} encoder;

static bool encode_piece(void *user, hr_span piece) {
    encoder *e = user;
    const hr_vocab *vocab = &e->tokenizer->vocab;
    hr_token whole = e->tokenizer->ignore_merges ? hr_vocab_find(vocab, piece) : HR_NO_TOKEN;
    if (whole != HR_NO_TOKEN && vocab->flags[whole] & HR_TOKEN_PLAIN)
        return hr_tokens_push(&e->tokens, whole, e->err);
    return hr_bpe_encode(&e->bpe, vocab, piece, &e->tokens, e->err);
}

static bool encode_around(encoder *e, const hr_added *added, const hr_input *input,
                          bool (*encode_between)(encoder *, hr_span)) {
    for (size_t at = 0; at < input->text.length;) {
        hr_added_match match = hr_added_find(added, input, at);
        if (match.start > at && !encode_between(e, hr_span_cut(input->text, at, match.start)))
            return false;
        if (match.token != HR_NO_TOKEN && !hr_tokens_push(&e->tokens, match.token, e->err))
            return false;
        at = match.end;
    }
    return true;
}

static bool split_and_encode(encoder *e, hr_span text) {
    return hr_split(&e->tokenizer->splitter, text, encode_piece, e, e->err);
}

static bool normalise_and_encode(encoder *e, hr_span text) {
    if (e->tokenizer->nfc && !hr_nfc(&text, &e->nfc, e->err)) return false;
    return encode_around(e, &e->tokenizer->added_normalized, &(hr_input){.text = text},
                         split_and_encode);
}

static bool begin_with_bos(const hr_tokenizer *tokenizer, hr_tokens *list, hr_error *err) {
    if (!tokenizer->add_bos || (list->count && list->ids[0] == tokenizer->bos)) return true;
    if (!hr_tokens_push(list, tokenizer->bos, err)) return false;
    memmove(list->ids + 1, list->ids, (list->count - 1) * sizeof *list->ids);
    list->ids[0] = tokenizer->bos;
    return true;
}

bool hr_encode_input(const hr_tokenizer *tokenizer, const hr_input *input, bool bos,
                     hr_token **tokens, size_t *count, hr_error *err) {
    *tokens = NULL;
    *count = 0;
    if (input->text.length > MAX_TEXT_BYTES)
        return hr_fail(err, HR_ERROR_ARGUMENT, "the text is longer than %s; pass it in parts",
                       hr_size(MAX_TEXT_BYTES).text);
    if (!hr_utf8_check(input->text, err)) return false;
    encoder e = {.tokenizer = tokenizer, .err = err};
    bool ok = encode_around(&e, &tokenizer->added, input, normalise_and_encode) &&
              (!bos || begin_with_bos(tokenizer, &e.tokens, err));
    hr_bpe_free(&e.bpe);
    hr_nfc_free(&e.nfc);
    if (!ok) {
        free(e.tokens.ids);
        return false;
    }
    *tokens = e.tokens.ids;
    *count = e.tokens.count;
    return true;
}

bool hr_encode(const hr_tokenizer *tokenizer, const char *text, size_t length, unsigned flags,
               hr_token **tokens, size_t *count, hr_error *err) {
    hr_input input = {{text, length}, .guarded = flags & HR_ENCODE_CONTROL ? 0 : HR_TOKEN_CONTROL};
    return hr_encode_input(tokenizer, &input, flags & HR_ENCODE_BOS, tokens, count, err);
}
