/* What the commands that calibrate share: their text, and what they say of it afterwards. */
#ifndef HR_CLI_CORPUS_H
#define HR_CLI_CORPUS_H

#include "report.h"

/* Tokenizes the text, of at most -n tokens, by the open engine. Release *tokens with hr_free. */
bool hr_cli_encode_text(const hr_engine *engine, const hr_settings *settings, const char *text,
                        hr_token **tokens, size_t *count, hr_error *err);

/* Reads -f for the model at `path`. Start from a zeroed corpus, and close it even on failure. */
bool hr_cli_corpus_open(hr_corpus *corpus, const char *path, const hr_settings *settings,
                        hr_error *err);
void hr_cli_corpus_close(hr_corpus *corpus);

/* An hr_expert_fn that appends [layer, expert] to a JSON array. */
void hr_cli_list_expert(void *array, uint32_t layer, uint32_t expert);

/* Each adds to a report, and tells people on stderr. */
void hr_cli_report_unreached(json_t *report, json_t *unreached);
void hr_cli_report_healing(json_t *report, const hr_healing *healing);

#endif
