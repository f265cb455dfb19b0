/* The pipeline: while one slice is encoded, the next few are read and the last one is written. */
#include "base/pages.h"
#include "shrink/rewriter.h"

enum { DEPTH = 4 };

typedef struct buffers {
    uint8_t read[DEPTH][HR_SLICE_BYTES];
    float decoded[HR_SLICE_VALUES];
    uint8_t encoded[2][HR_SLICE_VALUES * sizeof(float)];
    float importance[]; /* of one tensor */
} buffers;

typedef struct piece {
    const uint8_t *bytes;
    size_t length;
    bool ends_tensor;
} piece;

typedef struct writer {
    hr_rewriter *r;
    const hr_recipe *recipe;
    hr_output *output;
    buffers *buffers;
    hr_error *err;

    struct {
        const hr_listed *tensor;
        uint32_t item, row; /* as the output counts them */
    } next;
    hr_slice slices[DEPTH];
    bool ends_tensor[DEPTH];
    size_t started, finished;

    const hr_listed *weighed; /* whose importance is in the buffer */
    piece unwritten;
    bool written; /* all that was handed over so far */
} writer;

size_t hr_write_memory(const hr_listing *listing) {
    size_t columns = 0;
    for (const hr_listed *t = listing->tensors; t < listing->tensors + listing->count; t++)
        columns = HR_MAX(columns, (size_t)t->items * t->cols);
    return hr_round_up(sizeof(buffers) + columns * sizeof(float), HR_HUGE_PAGE);
}

static bool start_next(writer *w) {
    const hr_listed *t = w->next.tensor;
    const uint32_t *kept = hr_recipe_prunes(w->recipe, t)
                               ? w->recipe->kept + (size_t)t->layer * w->recipe->keep
                               : NULL;
    bool by_item = kept && t->kind == HR_KIND_EXPERTS, by_row = kept && !by_item;
    uint32_t items = by_item ? w->recipe->keep : t->items,
             rows = by_row ? w->recipe->keep : t->rows;
    size_t slot = w->started++ % DEPTH;
    hr_slice *slice = &w->slices[slot];
    *slice = (hr_slice){.tensor = t,
                        .item = by_item ? kept[w->next.item] : w->next.item,
                        .first = w->next.row,
                        .count = rows - w->next.row,
                        .pick = by_row ? kept : NULL,
                        .buffer = w->buffers->read[slot]};
    if (!hr_slice_start(slice, &w->r->listing, w->r->reader, w->err)) return false;
    w->next.row = (w->next.row + slice->count) % rows;
    w->next.item = (w->next.item + !w->next.row) % items;
    w->ends_tensor[slot] = !w->next.row && !w->next.item;
    w->next.tensor += w->ends_tensor[slot];
    return true;
}

/* A task, so that it runs beside the encoding of the next piece. */
static void write_unwritten(const void *job, uint32_t unused) {
    (void)unused;
    writer *w = *(writer *const *)job;
    piece p = w->unwritten;
    w->unwritten = (piece){0};
    w->written = w->written &&
                 (!p.length || hr_output_write(w->output, p.bytes, p.length, w->err)) &&
                 (!p.ends_tensor || hr_output_pad(w->output, HR_GGUF_ALIGNMENT, w->err));
}

static bool flush(writer *w) {
    write_unwritten(&w, 0);
    return w->written;
}

static bool find_importance(writer *w, const hr_slice *slice, hr_encoding *e) {
    const hr_listed *t = slice->tensor;
    const hr_imatrix *imatrix = w->recipe->imatrix;
    if (!imatrix || hr_type_is_float(e->type)) return true;
    e->importance = w->buffers->importance + (size_t)slice->item * t->cols;
    if (w->weighed == t) return true;
    w->weighed = t;
    return hr_imatrix_read(imatrix, (hr_imatrix_shape){t->name, t->items, t->cols},
                           w->buffers->importance, w->err);
}

static bool encode(writer *w, const hr_slice *slice, hr_encoding *e) {
    if (!hr_slice_is_plain(slice)) {
        hr_slice_decode(slice, w->r->pool, w->buffers->decoded);
        e->from = (hr_matrix){{HR_F32, HR_F32, slice->count, slice->tensor->cols},
                              {(const uint8_t *)w->buffers->decoded}};
    }
    if (!find_importance(w, slice, e)) return false;
    if (hr_encode_matrix(w->r->pool, w->r->encoder, e, write_unwritten, &w)) return w->written;
    return hr_fail(w->err, HR_ERROR_NUMERIC, "%s: tensor %s " HR_UNENCODABLE,
                   hr_source_path(w->r->source), slice->tensor->name, hr_types[e->type].name);
}

/* Floats that keep their type are encoded too: that keeps their bits, and finds NaN. */
static bool finish_oldest(writer *w) {
    size_t turn = w->finished++;
    hr_slice *slice = &w->slices[turn % DEPTH];
    if (!hr_slice_await(slice, w->r->reader, w->err)) return false;
    hr_encoding e = {.from = slice->stored,
                     .type = hr_recipe_type(w->recipe, &w->r->listing, slice->tensor),
                     .to = w->buffers->encoded[turn % 2]};
    bool copy =
        e.type == e.from.layout.type && !hr_type_is_float(e.type) && hr_slice_is_plain(slice);
    if (!(copy ? flush(w) : encode(w, slice, &e))) return false;
    hr_layout layout = {e.type, HR_F32, slice->count, slice->tensor->cols};
    w->unwritten = (piece){copy ? slice->stored.plane[HR_CODES] : e.to, hr_layout_bytes(&layout),
                           w->ends_tensor[turn % DEPTH]};
    return !copy || flush(w); /* before its buffer is read into again */
}

static bool report(const writer *w, uint64_t total) {
    const hr_rewriter *r = w->r;
    return !r->progress ||
           r->progress(r->progress_user, HR_STAGE_WRITE, hr_output_bytes(w->output), total) ||
           hr_fail(w->err, HR_ERROR_CANCELLED, "writing was cancelled");
}

static bool run(writer *w) {
    const hr_listed *end = w->r->listing.tensors + w->r->listing.count;
    uint64_t total = hr_gguf_file_bytes(&w->r->header);
    while (w->next.tensor < end || w->finished < w->started) {
        bool ok = w->next.tensor < end && w->started < w->finished + DEPTH
                      ? start_next(w)
                      : report(w, total) && finish_oldest(w);
        if (!ok) return false;
    }
    return flush(w) && report(w, total);
}

bool hr_write_tensors(hr_rewriter *rewriter, const hr_recipe *recipe, hr_output *output,
                      hr_error *err) {
    size_t bytes = hr_write_memory(&rewriter->listing);
    writer w = {.r = rewriter, .recipe = recipe, .output = output, .err = err, .written = true};
    w.next.tensor = rewriter->listing.tensors;
    if (!(w.buffers = hr_pages_map(bytes, err))) return false;
    bool ok = run(&w);
    while (hr_reader_collect(rewriter->reader, true)) {
    }
    hr_pages_unmap(w.buffers, bytes);
    return ok && hr_reader_unchanged(rewriter->reader, err);
}
