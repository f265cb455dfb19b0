#include "shrink/slice.h"

#include <math.h>
#include <string.h>

enum { MAX_ORDERED_COLS = 1 << 15 }; /* a row is reordered on the stack */

static uint32_t stored_row(const hr_slice *slice, uint32_t row) {
    row += slice->first;
    return slice->pick ? slice->pick[row] : hr_order_source(slice->tensor->row_order, row);
}

static bool has_one_scale(const hr_slice *slice) {
    return slice->tensor->table && slice->stored.layout.type == HR_FP8;
}

/* Takes rows for as long as the run of stored rows that covers them fits. */
static void choose_rows(hr_slice *slice) {
    uint32_t most = (uint32_t)(HR_SLICE_VALUES / slice->tensor->cols), count = 1;
    uint32_t low = stored_row(slice, 0), high = low;
    for (; count < HR_MIN(slice->count, most); count++) {
        uint32_t row = stored_row(slice, count);
        if (HR_MAX(high, row) - HR_MIN(low, row) >= most) break;
        low = HR_MIN(low, row);
        high = HR_MAX(high, row);
    }
    if (slice->stored.layout.type == HR_FP8 && !slice->tensor->table) low -= low % HR_FP8_TILE;
    slice->count = count;
    slice->stored_first = low;
    slice->stored.layout.rows = high + 1 - low;
}

static bool fail_shape(const hr_listed *tensor, hr_error *err) {
    return hr_fail(err, HR_ERROR_UNSUPPORTED, "tensor %s is of a shape that cannot be rewritten",
                   tensor->name);
}

static bool fits(hr_order order, uint32_t size) {
    return !order.run || (size > order.first &&
                          (size - order.first) % (order.outer * order.inner * order.run) == 0);
}

/* A slice of a table ends with its shard. */
static const hr_shard *enter_shard(hr_slice *slice) {
    const hr_shard *shard = slice->tensor->table->shards;
    while (slice->first >= shard->first_row + shard->tensor.layout.rows)
        shard++;
    slice->count =
        HR_MIN(slice->count, shard->first_row + shard->tensor.layout.rows - slice->first);
    return shard;
}

bool hr_slice_start(hr_slice *slice, const hr_listing *listing, hr_reader *reader, hr_error *err) {
    const hr_listed *t = slice->tensor;
    if (t->cols > (t->col_order.run ? MAX_ORDERED_COLS : HR_SLICE_VALUES) ||
        !fits(t->row_order, t->rows) || !fits(t->col_order, t->cols))
        return fail_shape(t, err);
    hr_shard whole = {0};
    if (!hr_listing_item(listing, t, slice->item, &whole.tensor, err)) return false;
    const hr_shard *shard = t->table ? enter_shard(slice) : &whole;
    hr_tensor item = shard->tensor;
    slice->stored = (hr_matrix){item.layout, {(const uint8_t *)listing->rope_divisors}};
    choose_rows(slice);
    if (hr_layout_bytes(&slice->stored.layout) > HR_SLICE_VALUES * sizeof(float))
        return fail_shape(t, err);

    hr_layout before = item.layout;
    before.rows = slice->stored_first - shard->first_row;
    uint8_t *buffer = slice->buffer;
    slice->waiting = t->computed ? 0 : hr_types[item.layout.type].planes;
    if (has_one_scale(slice)) slice->waiting = 1;
    for (hr_plane p = HR_CODES; p < slice->waiting; p++) {
        hr_read *read = &slice->reads[p];
        *read = (hr_read){.file = item.place[p].file,
                          .offset = item.place[p].offset + hr_plane_bytes(&before, p),
                          .bytes = hr_plane_bytes(&slice->stored.layout, p),
                          .buffer = buffer,
                          .owner = slice};
        slice->stored.plane[p] = hr_read_data(read);
        buffer += hr_read_span(read->offset, read->bytes);
        hr_reader_submit(reader, read);
    }
    return true;
}

bool hr_slice_await(hr_slice *slice, hr_reader *reader, hr_error *err) {
    /* Collecting also starts what was submitted, so it goes on while anything has come. */
    bool ok = true;
    for (hr_read *read; (read = hr_reader_collect(reader, slice->waiting));) {
        ((hr_slice *)read->owner)->waiting--;
        ok = ok && hr_reader_check(reader, read, err);
    }
    return ok;
}

bool hr_slice_is_plain(const hr_slice *slice) {
    const hr_listed *t = slice->tensor;
    return !slice->pick && !t->row_order.run && !t->col_order.run && t->first.fix == HR_FIX_NONE &&
           slice->stored_first == slice->first && !has_one_scale(slice);
}

typedef struct decoding {
    const hr_slice *slice;
    float *out;
} decoding;

static void reorder(hr_order order, float *row, uint32_t cols) {
    float stored[MAX_ORDERED_COLS];
    memcpy(stored, row, cols * sizeof *row);
    for (uint32_t c = 0; c < cols; c++)
        row[c] = stored[hr_order_source(order, c)];
}

static void decode_row(const void *job, uint32_t index) {
    const hr_slice *slice = ((const decoding *)job)->slice;
    const hr_listed *t = slice->tensor;
    float *row = ((const decoding *)job)->out + (size_t)index * t->cols;
    hr_matrix stored = slice->stored;
    size_t at = stored_row(slice, index) - slice->stored_first;
    if (has_one_scale(slice)) {
        stored.plane[HR_CODES] += at * t->cols;
        stored.plane[HR_SCALES] = (const uint8_t *)t->table->scales;
        at = 0;
    }
    hr_decode_row(&stored, at, row);
    if (t->col_order.run) reorder(t->col_order, row, t->cols);
    for (size_t c = 0; t->first.fix != HR_FIX_NONE && c < t->cols; c++)
        row[c] = hr_fixed(row[c], t->first.fix);
}

void hr_slice_decode(const hr_slice *slice, hr_pool *pool, float *out) {
    hr_pool_run(pool, slice->count, decode_row, &(decoding){slice, out});
}
