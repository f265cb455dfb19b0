/* What must be settled before a model that is to be healed is written. */
#include <string.h>

#include "format/listing.h"
#include "shrink/corpus.h"
#include "shrink/heal.h"

enum { LEAST_TOKENS = 4 * HR_HOLD_ONE_IN };

bool hr_heal_check(const hr_geometry *geometry, const char *path, const hr_corpus *corpus,
                   hr_error *err) {
    hr_corpus text;
    if (!geometry->shared_width)
        return hr_fail(err, HR_ERROR_UNSUPPORTED,
                       "%s has no shared expert, which is what healing changes; leave out --heal",
                       path);
    return hr_corpus_take(&text, corpus, err) &&
           (text.count >= LEAST_TOKENS ||
            hr_fail(err, HR_ERROR_ARGUMENT,
                    "%s has %zu tokens; healing needs at least %d, and gains from many thousands",
                    text.name, text.count, LEAST_TOKENS));
}

void hr_heal_types(const hr_listing *listing, hr_type *types) {
    for (size_t i = 0; i < listing->count; i++) {
        const hr_listed *tensor = &listing->tensors[i];
        if (strcmp(tensor->stem, "ffn_down_shexp") == 0 && !hr_type_is_float(types[i]))
            types[i] = tensor->cols % hr_types[HR_Q8_0].block ? HR_F16 : HR_Q8_0;
    }
}
