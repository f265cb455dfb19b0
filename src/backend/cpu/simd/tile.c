/* Walks a product's rows and columns in tiles and panels. The part that is the same for all types.
 */
#include "backend/cpu/simd/tile.h"

enum {
    PANEL_ROWS = PANEL_TILES * LANES,
    PANEL_VECTORS =
        (24 << 10) / sizeof(vi), /* leaves some of the first-level cache to the inputs */
    PREFETCH_LEAD = 2048,        /* bytes past the start of the next tile */
};

static tile first_tile(const hr_matrix *matrix) {
    const hr_layout *layout = &matrix->layout;
    tile t = {.at = matrix->plane[HR_CODES],
              .stride = hr_row_bytes(layout, HR_CODES),
              .scale_stride = hr_row_bytes(layout, HR_SCALES),
              .scale_type = layout->scale_type};
    t.scale_bytes = t.scale_stride / (layout->cols / hr_types[layout->type].block);
    t.scales = matrix->plane[HR_SCALES] ? matrix->plane[HR_SCALES] : t.at;
    t.biases = matrix->plane[HR_BIASES] ? matrix->plane[HR_BIASES] : t.scales;
    return t;
}

static tile rows_on(tile t, size_t rows) {
    t.at += rows * t.stride;
    t.scales += rows * t.scale_stride;
    t.biases += rows * t.scale_stride;
    return t;
}

static void prefetch_scales(const tile *t, size_t rows) {
    prefetch_bytes(t->scales + rows * t->scale_stride, rows * t->scale_stride);
    prefetch_bytes(t->biases + rows * t->scale_stride, rows * t->scale_stride);
}

/* Rows from `row` on, one input at a time. At the matrix's end a tile backs up over rows that are
 * done; a matrix with fewer rows than a tile puts the same one in every lane. */
static void by_tiles(const type_code *code, const hr_product *job, tile top, size_t row) {
    const hr_layout *layout = &job->matrix->layout;
    size_t end = job->first_row + job->rows, height = layout->rows < LANES ? 1 : LANES;
    size_t blocks = layout->cols / (size_t)code->f.block;
    for (; row < end; row += height) {
        size_t start = HR_MIN(row, layout->rows - height), count = HR_MIN(end - row, height);
        tile t = rows_on(top, start);
        if (height == 1) t.stride = t.scale_stride = 0;
        prefetch_scales(&t, LANES);
        for (size_t i = 0; i < job->input_count; i++) {
            float totals[LANES], *out = job->out + i * job->out_stride + row - job->first_row;
            const uint8_t *ahead = t.at + LANES * t.stride + PREFETCH_LEAD;
            store(count == LANES ? out : totals, code->dot(&t, blocks, job->inputs[i], ahead));
            if (count < LANES) memcpy(out, totals + row - start, count * sizeof *out);
        }
    }
}

static void by_panels(const type_code *code, const hr_product *job, tile top, size_t row) {
    format f = code->f;
    size_t vectors = (size_t)block_vectors(f), blocks = job->matrix->layout.cols / (size_t)f.block;
    size_t panel_blocks =
        hr_div_up(blocks, hr_div_up(blocks, PANEL_VECTORS / PANEL_TILES / vectors));
    vi panel[PANEL_VECTORS];
    vf totals[HR_PRODUCT_INPUTS][PANEL_TILES];
    memset(totals, 0, job->input_count * sizeof *totals);
    tile tiles[PANEL_TILES];
    for (size_t t = 0; t < PANEL_TILES; t++)
        tiles[t] = rows_on(top, row + t * LANES);
    prefetch_scales(tiles, PANEL_ROWS);

    /* The next panel's rows are prefetched in equal shares, by the unpacking and by each sweep. */
    size_t sweeps = 1 + hr_div_up(job->input_count, PANEL_INPUTS);
    panel_job work = {.panel = panel,
                      .inputs = job->inputs,
                      .input_count = job->input_count,
                      .totals = totals,
                      .ahead = tiles->at + PANEL_ROWS * top.stride,
                      .ahead_step = hr_div_up(PANEL_ROWS * (size_t)f.bytes, sweeps)};
    for (size_t done = 0; done < blocks; done += work.blocks) {
        work.blocks = HR_MIN(blocks - done, panel_blocks);
        work.offset = done * (hr_record_head((size_t)f.block) + (size_t)f.block);
        for (size_t b = 0; b < work.blocks; b++) {
            work.ahead = prefetch_bytes(work.ahead, work.ahead_step);
            for (size_t t = 0; t < PANEL_TILES; t++) {
                code->unpack(&tiles[t], panel + (b * PANEL_TILES + t) * vectors);
                next_block(f, &tiles[t]);
            }
        }
        code->multiply(&work);
    }
    for (size_t i = 0; i < job->input_count; i++)
        memcpy(job->out + i * job->out_stride + row - job->first_row, totals[i], sizeof *totals);
}

void ISA(integer_product)(const type_code *code, const hr_product *job) {
    tile top = first_tile(job->matrix);
    size_t row = job->first_row;
    for (; job->input_count > 1 && row + PANEL_ROWS <= job->first_row + job->rows;
         row += PANEL_ROWS)
        by_panels(code, job, top, row);
    by_tiles(code, job, top, row);
}
