/* Private to this room: from settings to a geometry. Faults are left in the settings. */
#ifndef HR_FORMAT_SHAPE_H
#define HR_FORMAT_SHAPE_H

#include "format/ngram.h"
#include "format/settings.h"

enum {
    HR_MAX_WIDTH = 1 << 15,
    HR_MAX_FFN_WIDTH = 1 << 18,
    HR_MAX_VOCABULARY = 1 << 22,
    HR_MAX_CONTEXT = 1 << 27,
};

/* Fills all but what the tensors decide: tied_head, and a GGUF's vocabulary and mixers. */
void hr_read_geometry(hr_settings *settings, hr_geometry *geometry);

/* Fills the attention's rope_* from its head size, and lengthens the context under YaRN. */
void hr_read_rope(hr_settings *settings, hr_geometry *geometry);

/* The same, for a model whose sliding and global layers each have their own. */
void hr_read_rope_of_kind(hr_settings *settings, hr_attention_shape *shape, bool sliding);

/* Fills what follows the counts of layers, width and vocabulary. */
void hr_read_gemma(hr_settings *settings, hr_geometry *geometry);

/* These two are for a family with HR_HAS_STREAMS, and need the mixers. The second also finds the
 * table, whose names start with `layers` and a number. Free its shards even after a failure. */
void hr_read_streams(hr_settings *settings, hr_geometry *geometry);
bool hr_read_ngrams(hr_settings *settings, const char *layers, hr_geometry *geometry,
                    hr_sharded_table *table);

/* MLX exports of such a family come with and without the 1 added to their norms, under the same
 * names. Tells which from their values. */
bool hr_guess_norms(const hr_source *source, bool *raw, hr_error *err);

#endif
