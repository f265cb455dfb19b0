/* What the runtime needs of the text room. The rest of its interface is in headrace.h. */
#ifndef HR_TEXT_TOKENIZER_H
#define HR_TEXT_TOKENIZER_H

#include "format/source.h"

/* The result keeps no pointer into the source. */
hr_tokenizer *hr_tokenizer_load(const hr_source *source, hr_error *err);

#endif
