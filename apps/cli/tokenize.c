/* headrace tokenize: the ids of a text. */
#include "hub/hub.h"
#include "input.h"
#include "report.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static bool encode(const hr_settings *settings, const char *text, hr_ids *ids, hr_error *err) {
    char *path = hr_hub_locate(settings->model, settings, err);
    if (!path) return false;
    hr_tokenizer *tokenizer = hr_tokenizer_open(path, err);
    free(path);
    if (!tokenizer) return false;
    bool ok = settings->chat
                  ? hr_cli_encode_chat(settings, tokenizer, text, ids, err)
                  : hr_encode(tokenizer, text, strlen(text), 0, &ids->tokens, &ids->count, err);
    hr_tokenizer_close(tokenizer);
    return ok;
}

static bool print_ids(const hr_settings *settings, const hr_ids *ids, hr_error *err) {
    if (!settings->json) {
        for (size_t i = 0; i < ids->count; i++)
            printf("%s%" PRId32, i ? " " : "", ids->tokens[i]);
        putchar('\n');
        return true;
    }
    json_t *report = hr_cli_need(json_object());
    hr_report_set(report, "tokens", hr_report_ids(ids->tokens, ids->count));
    bool ok = hr_report_print_json(report, err);
    json_decref(report);
    return ok;
}

bool hr_cli_tokenize(const hr_settings *settings, hr_error *err) {
    char *text = hr_cli_read_prompt(settings, settings->chat, err);
    hr_ids ids = {0};
    bool ok = text && encode(settings, text, &ids, err) && print_ids(settings, &ids, err);
    hr_free(ids.tokens);
    free(text);
    return ok;
}
