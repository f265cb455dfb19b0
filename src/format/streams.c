/* The settings of a family whose residual has several streams, and whose attention has an index. */
#include <stdlib.h>

#include "format/contents.h"
#include "format/shape.h"

enum { MOST_STREAMS = 16, MOST_BUDGET = 1 << 16 };

/* A GGUF gives the size of a block for each layer, with 0 for the delta nets. */
static uint32_t read_gguf_block(hr_settings *s, const hr_geometry *g) {
    static const char key[] = "attention.compress_ratios";
    hr_meta_array items;
    if (!hr_setting_items(s, key, &items))
        return hr_setting_count(s, key, NULL, HR_REQUIRED, HR_MAX_INDEX_BLOCK);
    int64_t block = 0, next;
    for (uint32_t layer = 0; layer < g->layers; layer++) {
        if (!hr_meta_next_int(&items, &next)) next = 0;
        if (g->mixer[layer] == HR_MIXER_DELTA) continue;
        if (next < 1 || next > HR_MAX_INDEX_BLOCK || (block && next != block)) {
            hr_settings_refuse(s, "%lld in %s for attention layer %u", (long long)next, key, layer);
            return 1;
        }
        block = next;
    }
    return block ? (uint32_t)block : 1;
}

static void read_index(hr_settings *s, hr_geometry *g) {
    hr_index_shape *index = &g->index;
    index->heads = hr_setting_count(s, "attention.indexer.head_count", "indexer_n_heads",
                                    HR_REQUIRED, HR_MAX_HEADS);
    index->head_size = hr_setting_count(s, "attention.indexer.key_length", "indexer_head_dim",
                                        HR_REQUIRED, HR_MAX_HEAD_SIZE);
    index->block = s->config ? hr_setting_count(s, NULL, "indexer_compress_ratio", HR_REQUIRED,
                                                HR_MAX_INDEX_BLOCK)
                             : read_gguf_block(s, g);
    uint32_t budget =
        hr_setting_count(s, "attention.indexer.top_k", "indexer_budget", HR_REQUIRED, MOST_BUDGET);
    index->kept_blocks = budget / index->block;
    if (HR_MAX_INDEX_BLOCK % index->block)
        hr_settings_refuse(s, "index blocks of %u tokens (indexer_compress_ratio)", index->block);
    if (budget % index->block)
        hr_settings_unsound(s, "indexer_budget, %u, is not a number of whole blocks", budget);
    if (hr_setting_number(s, NULL, "indexer_kv_heads", 1) != 1)
        hr_settings_refuse(s, "an index with several key heads (indexer_kv_heads)");
    if (g->attention.rope_size > index->head_size)
        hr_settings_unsound(s, "RoPE turns %u values, but indexer_head_dim is %u",
                            g->attention.rope_size, index->head_size);
}

void hr_read_streams(hr_settings *settings, hr_geometry *geometry) {
    bool folder = settings->config;
    geometry->streams = hr_setting_count(settings, "hyper_connection.count", "hc_count",
                                         folder ? 4 : HR_REQUIRED, MOST_STREAMS);
    geometry->stream_rank = hr_setting_count(settings, "hyper_connection.low_rank", "hc_lowrank",
                                             folder ? 320 : HR_REQUIRED, HR_MAX_WIDTH);
    if (geometry->streams < 2) hr_settings_refuse(settings, "a single stream (hc_count)");
    geometry->renormalise =
        hr_setting_number(settings, "expert_weights_norm", "norm_topk_prob", true) != false;
    read_index(settings, geometry);
}

/* ---- Norms --------------------------------------------------------------------------------- */

static bool add_values(const hr_source *source, const hr_raw_tensor *norm, double *sum,
                       double *count, hr_error *err) {
    if (!hr_type_is_wide_float(norm->type) || !norm->bytes || norm->bytes > HR_MIB)
        return true; /* no norm */
    uint32_t n = (uint32_t)(norm->bytes / hr_types[norm->type].bytes);
    float *values = hr_alloc(2, n * sizeof *values, err);
    bool ok = values && hr_contents_read(source, norm, values + n, err);
    if (ok)
        hr_decode_row(&(hr_matrix){{norm->type, HR_F32, 1, n}, {(uint8_t *)(values + n)}}, 0,
                      values);
    for (uint32_t i = 0; ok && i < n; i++)
        *sum += values[i];
    *count += n;
    free(values);
    return ok;
}

/* Trained weights have a mean of about 0.2 as transformers holds them, and so of 1.2 with the 1. */
bool hr_guess_norms(const hr_source *source, bool *raw, hr_error *err) {
    double sum = 0, count = 0;
    for (const hr_raw_tensor *t = source->tensors; t < source->tensors + source->tensor_count; t++)
        if (hr_ends_with(t->name, ".hc_norm.weight") && !add_values(source, t, &sum, &count, err))
            return false;
    double mean = count > 0 ? sum / count : 0;
    *raw = mean < 0.7;
    return !(mean > 0.55 && mean < 0.85) ||
           hr_fail(err, HR_ERROR_UNSUPPORTED,
                   "%s: the norms' mean of %.2f does not tell whether 1 was added to them; try "
                   "--norms raw and --norms shifted",
                   source->path, mean);
}
