/* A folder's tokenizer, templates and sampling defaults as GGUF keys. */
#ifndef HR_TEXT_SAVE_GGUF_H
#define HR_TEXT_SAVE_GGUF_H

#include "format/gguf_writer.h"

/* `rows` are the embedding's. A folder without a tokenizer gives a model that takes ids only; one
 * whose tokenizer a GGUF cannot describe is refused. */
bool hr_save_tokenizer(const hr_source *source, uint32_t rows, hr_gguf_writer *keys, hr_error *err);

#endif
