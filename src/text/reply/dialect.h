/* How a model marks its reasoning and writes its calls. */
#ifndef HR_REPLY_DIALECT_H
#define HR_REPLY_DIALECT_H

#include "text/internal.h"

typedef enum hr_syntax {
    HR_SYNTAX_JSON,  /* {"name": "f", "arguments": {"k": "v"}} */
    HR_SYNTAX_LIST,  /* an array of those, with no marker to close it */
    HR_SYNTAX_XML,   /* <function=f><parameter=k>v</parameter></function> */
    HR_SYNTAX_GEMMA, /* call:f{k:<|"|>v<|"|>} */
} hr_syntax;

/* A marker is a token, or HR_NO_TOKEN if the model has none. The same letters in ordinary tokens
 * are text: that is how a model quotes a marker. */
typedef struct hr_dialect {
    hr_token open_reasoning, close_reasoning;
    const char *label; /* what follows open_reasoning and is no part of the reasoning */
    hr_token open_call, close_call, quote;
    hr_syntax syntax;
    bool spelled; /* the two words below are markers too, in any tokens */
} hr_dialect;

/* For a model without markers, which is told to write these. Granite 3.1 does so unasked. */
#define HR_OPEN_CALL "<tool_call>"
#define HR_CLOSE_CALL "</tool_call>"

/* With `raw`, a dialect that has no markers. */
hr_dialect hr_dialect_of(const hr_tokenizer *tokenizer, bool raw);

#endif
