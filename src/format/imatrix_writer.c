#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "format/contents.h"
#include "format/gguf_writer.h"
#include "format/imatrix.h"

typedef struct job {
    const hr_imatrix_contents *contents;
    hr_output *output;
    float *row; /* room for any entry's columns, or its counts */
    hr_error *err;
} job;

bool hr_imatrix_fuses_experts(const hr_source *source, int layer) {
    char name[HR_MAX_NAME];
    snprintf(name, sizeof name, "blk.%d.ffn_gate_up_exps.weight", layer);
    return hr_contents_find(source, name);
}

static bool put_tensor(const job *j, const float *values, size_t count) {
    return hr_output_write(j->output, values, count * sizeof *values, j->err) &&
           hr_output_pad(j->output, HR_GGUF_ALIGNMENT, j->err);
}

static void list_tensor(hr_gguf_writer *writer, const hr_imatrix_entry *e, const char *ending,
                        uint32_t cols) {
    char name[HR_MAX_NAME];
    snprintf(name, sizeof name, "%s.%s", e->name, ending);
    hr_gguf_add_tensor(writer, name, HR_F32, &(hr_shape){2, {e->items, cols}});
}

static bool write_gguf(const job *j) {
    const hr_imatrix_contents *c = j->contents;
    hr_gguf_writer writer = {0};
    hr_gguf_put_text(&writer, "general.type", "imatrix", strlen("imatrix"));
    hr_gguf_put_array(&writer, "imatrix.datasets", HR_GGUF_STRING, 1);
    hr_gguf_add_text(&writer, c->dataset, strlen(c->dataset));
    hr_gguf_put_u32(&writer, "imatrix.chunk_count", c->chunks);
    hr_gguf_put_u32(&writer, "imatrix.chunk_size", c->chunk_size);
    for (const hr_imatrix_entry *e = c->entries; e < c->entries + c->count; e++) {
        list_tensor(&writer, e, "in_sum2", e->cols);
        list_tensor(&writer, e, "counts", 1);
    }
    bool ok = hr_gguf_write_header(&writer, j->output, j->err);
    hr_gguf_writer_free(&writer);
    for (const hr_imatrix_entry *e = c->entries; ok && e < c->entries + c->count; e++) {
        for (size_t item = 0; item < e->items; item++)
            j->row[item] = (float)e->counts[item];
        ok = put_tensor(j, e->sums, (size_t)e->items * e->cols) && put_tensor(j, j->row, e->items);
    }
    return ok;
}

static bool put_count(const job *j, size_t count) {
    return hr_output_write(j->output, &(uint32_t){(uint32_t)count}, sizeof(uint32_t), j->err);
}

static bool put_text(const job *j, const char *text) {
    return put_count(j, strlen(text)) && hr_output_write(j->output, text, strlen(text), j->err);
}

/* A .dat file has one number of "calls" for all experts, and holds each mean times that. */
static bool put_legacy_entry(const job *j, const hr_imatrix_entry *e) {
    uint64_t most = 1;
    for (size_t item = 0; item < e->items; item++)
        most = HR_MAX(most, e->counts[item]);
    size_t calls = hr_div_up(most, j->contents->chunk_size);
    bool ok =
        put_text(j, e->name) && put_count(j, calls) && put_count(j, (size_t)e->items * e->cols);
    for (size_t item = 0; ok && item < e->items; item++) {
        float count = (float)e->counts[item];
        for (size_t i = 0; i < e->cols; i++)
            j->row[i] = (count > 0 ? e->sums[item * e->cols + i] / count : 1) * (float)calls;
        ok = hr_output_write(j->output, j->row, e->cols * sizeof *j->row, j->err);
    }
    return ok;
}

static bool write_legacy(const job *j) {
    const hr_imatrix_contents *c = j->contents;
    bool ok = put_count(j, c->count);
    for (size_t i = 0; ok && i < c->count; i++)
        ok = put_legacy_entry(j, &c->entries[i]);
    return ok && put_count(j, c->chunks) && put_text(j, c->dataset);
}

bool hr_imatrix_write(const hr_imatrix_contents *contents, bool legacy, hr_output *output,
                      hr_error *err) {
    size_t longest = 1;
    for (const hr_imatrix_entry *e = contents->entries; e < contents->entries + contents->count;
         e++) {
        longest = HR_MAX(longest, HR_MAX(e->items, e->cols));
        for (size_t i = 0; i < (size_t)e->items * e->cols; i++)
            if (!isfinite(e->sums[i]))
                return hr_fail(
                    err, HR_ERROR_NUMERIC,
                    "the inputs of %s overflow: the model's weights are probably corrupt", e->name);
    }
    job j = {contents, output, hr_alloc(longest, sizeof(float), err), err};
    bool ok = j.row && (legacy ? write_legacy(&j) : write_gguf(&j));
    free(j.row);
    return ok;
}
