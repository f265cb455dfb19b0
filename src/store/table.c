#include "store/table.h"

enum { ROWS_AT_ONCE = 32 };

static size_t row_span(const hr_layout *layout, hr_plane plane) {
    return hr_read_span(HR_SECTOR - 1, hr_row_bytes(layout, plane));
}

size_t hr_table_scratch(const hr_weight *table, size_t count) {
    const hr_layout *layout = &table->tensor.layout;
    size_t bytes = 0;
    for (hr_plane plane = 0; plane < hr_types[layout->type].planes; plane++)
        bytes += row_span(layout, plane);
    return bytes * HR_MIN(count, ROWS_AT_ONCE);
}

static bool read_rows(const hr_tensor *tensor, hr_reader *reader, const hr_token *ids, size_t count,
                      uint8_t *scratch, float *out, hr_error *err) {
    const hr_layout *layout = &tensor->layout;
    hr_read reads[ROWS_AT_ONCE * HR_PLANES], *read = reads;
    hr_matrix rows[ROWS_AT_ONCE];
    for (size_t i = 0; i < count; i++) {
        rows[i] = (hr_matrix){.layout = *layout};
        rows[i].layout.rows = 1;
        for (hr_plane p = 0; p < hr_types[layout->type].planes; p++, read++) {
            size_t row =
                (size_t)ids[i] / (layout->type == HR_FP8 && p != HR_CODES ? HR_FP8_TILE : 1);
            size_t bytes = hr_row_bytes(layout, p);
            *read = (hr_read){.file = tensor->place[p].file,
                              .offset = tensor->place[p].offset + row * bytes,
                              .bytes = bytes,
                              .buffer = scratch};
            rows[i].plane[p] = hr_read_data(read);
            scratch += row_span(layout, p);
        }
    }
    if (!hr_reader_read_all(reader, reads, (size_t)(read - reads), err)) return false;
    for (size_t i = 0; i < count; i++)
        hr_decode_row(&rows[i], 0, out + i * layout->cols);
    return true;
}

bool hr_table_read_rows(const hr_weight *table, hr_reader *reader, const hr_token *ids,
                        size_t count, uint8_t *scratch, float *out, hr_error *err) {
    size_t cols = table->tensor.layout.cols;
    for (size_t i = 0; i < count; i += ROWS_AT_ONCE)
        if (!read_rows(&table->tensor, reader, ids + i, HR_MIN(count - i, ROWS_AT_ONCE), scratch,
                       out + i * cols, err))
            return false;
    return true;
}
