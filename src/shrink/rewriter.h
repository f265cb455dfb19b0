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

/* The experts of which a tensor keeps the items or the rows, or NULL for all. */
static inline const uint32_t *hr_recipe_kept(const hr_recipe *recipe, const hr_listed *tensor) {
    bool routed = tensor->kind == HR_KIND_EXPERTS || tensor->kind == HR_KIND_ROUTER;
    return recipe->keep && routed && tensor->layer != HR_NO_LAYER
               ? recipe->kept + (size_t)tensor->layer * recipe->keep
               : NULL;
}

#endif
