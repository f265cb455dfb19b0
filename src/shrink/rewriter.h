/* The inside of a rewriter, for the file that opens it and the one that writes. */
#ifndef HR_SHRINK_REWRITER_H
#define HR_SHRINK_REWRITER_H

#include "quant/encode.h"
#include "shrink/rewrite.h"
#include "shrink/slice.h"

struct hr_rewriter {
    hr_source *source;
    hr_catalogue *catalogue;
    hr_listing listing;
    hr_gguf_writer header; /* the model's keys, and the last recipe's tensors */
    const char *table;     /* the file of an n-gram table that stays apart, or NULL */
    hr_reader *reader;
    hr_pool *pool;
    hr_encoder *encoder;
    hr_progress_fn *progress;
    void *progress_user;
};

/* What a write maps. */
size_t hr_write_memory(const hr_listing *listing);

/* Writes what follows the header. */
bool hr_write_tensors(hr_rewriter *rewriter, const hr_recipe *recipe, hr_output *output,
                      hr_error *err);

static inline hr_type hr_recipe_type(const hr_recipe *recipe, const hr_listing *listing,
                                     const hr_listed *tensor) {
    return recipe->types ? recipe->types[tensor - listing->tensors] : hr_kept_type(tensor);
}

static inline bool hr_recipe_prunes(const hr_recipe *recipe, const hr_listed *tensor) {
    bool routed = tensor->kind == HR_KIND_EXPERTS || tensor->kind == HR_KIND_ROUTER;
    return recipe->keep && routed && tensor->layer != HR_NO_LAYER;
}

#endif
