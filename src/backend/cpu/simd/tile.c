/* Walks a product's rows and columns in tiles and panels. The part that is the same for all types.
 */
#include "backend/cpu/simd/tile.h"

enum {
    PANEL_VECTORS =
        (24 << 10) / sizeof(vi), /* leaves some of the first-level cache to the inputs */
    STREAMING_INPUTS = 8, /* with more, arithmetic sets the pace, and adjacent rows store faster */
};

/* Some of a product's rows: `row`, and every spacing-th after it. */
typedef struct comb {
    const type_code *code;
    const hr_product *job;
    tile top; /* at row 0 of the matrix, with a spacing of 1 */
    size_t blocks, row, spacing;

} comb;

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

static tile tile_at(const comb *c, size_t row) {
    tile t = c->top;
    t.at += row * t.stride;
    t.scales += row * t.scale_stride;
    t.biases += row * t.scale_stride;
    t.stride *= c->spacing;
    t.scale_stride *= c->spacing;
    return t;
}

/* From a comb to the one after it. */
static size_t next_rows(const comb *c, size_t height) {
    return c->spacing > 1 ? 1 : height;
}

static float *result_at(const hr_product *job, size_t input, size_t row) {
    return job->out + input * job->out_stride + row - job->first_row;
}

INLINE void scatter(const comb *c, size_t input, const vf *totals, size_t count) {
    float *out = result_at(c->job, input, c->row);
    UNROLL
    for (size_t i = 0; i < count; i++, out += c->spacing)
        *out = totals[i / LANES][i % LANES];
}

static void by_tile(const comb *c) {
    tile t = tile_at(c, c->row);
    for (size_t i = 0; i < c->job->input_count; i++) {
        vf totals = c->code->dot(&t, c->blocks, c->job->inputs[i]);
        scatter(c, i, &totals, LANES);
    }
}

static void by_panel(const comb *c) {
    const hr_product *job = c->job;
    format f = c->code->f;
    size_t vectors = (size_t)block_vectors(f),
           record_bytes = hr_record_head((size_t)f.block) + (size_t)f.block;
    size_t panel_blocks =
        hr_div_up(c->blocks, hr_div_up(c->blocks, PANEL_VECTORS / PANEL_TILES / vectors));
    vi panel[PANEL_VECTORS];
    vf totals[HR_PRODUCT_INPUTS][PANEL_TILES];
    memset(totals, 0, job->input_count * sizeof *totals);
    tile tiles[PANEL_TILES];
    for (size_t t = 0; t < PANEL_TILES; t++)
        tiles[t] = tile_at(c, c->row + t * LANES * c->spacing);

    /* The unpacking and each sweep over the panel prefetch an equal share of the next. */
    size_t sweeps = 1 + hr_div_up(job->input_count, PANEL_INPUTS);
    panel_job work = {.panel = panel,
                      .inputs = job->inputs,
                      .input_count = job->input_count,
                      .totals = totals,
                      .ahead = {tiles->at + next_rows(c, PANEL_ROWS) * c->top.stride, tiles->stride,
                                hr_div_up((size_t)f.bytes, sweeps), 0, 0}};
    for (size_t done = 0; done < c->blocks; done += work.blocks) {
        work.blocks = HR_MIN(c->blocks - done, panel_blocks);
        work.offset = done * record_bytes;
        for (size_t b = 0; b < work.blocks; b++) {
            run_ahead(&work.ahead);
            for (size_t t = 0; t < PANEL_TILES; t++) {
                c->code->unpack(&tiles[t], panel + (b * PANEL_TILES + t) * vectors);
                next_block(f, &tiles[t]);
            }
        }
        c->code->multiply(&work);
    }
    for (size_t i = 0; i < job->input_count; i++) {
        if (c->spacing > 1)
            scatter(c, i, totals[i], PANEL_ROWS);
        else
            memcpy(result_at(job, i, c->row), totals[i], sizeof *totals);
    }
}

static void prefetch_scales(const comb *c, size_t height) {
    tile next = tile_at(c, c->row + next_rows(c, height));
    for (size_t at = 0; at < c->top.scale_stride; at += 64)
        for (size_t row = 0; row < height; row++) {
            prefetch(next.scales + row * next.scale_stride + at + 63);
            prefetch(next.biases + row * next.scale_stride + at + 63);
        }
}

/* Covers the rows from c->row with combs of `height` teeth, until fewer are left. */
static void walk(comb *c, size_t height, void (*multiply)(const comb *c)) {
    size_t end = c->job->first_row + c->job->rows, stride = c->top.stride;
    for (size_t first = c->row; end - first >= height; c->row = first) {
        bool streams = c->job->input_count <= STREAMING_INPUTS;
        c->spacing = streams ? stream_spacing(end - first, height, stride) : 1;
        first += height * c->spacing;
        for (size_t step = 0; step < c->spacing; step++, c->row++) {
            prefetch_scales(c, height);
            multiply(c);
        }
    }
}

/* Fewer rows than a tile. It backs up over others if it can, else has one row in every lane. */
static void last_rows(comb *c) {
    size_t rows = c->job->matrix->layout.rows, end = c->job->first_row + c->job->rows;
    size_t height = rows < LANES ? 1 : LANES;
    c->spacing = height > 1;
    for (; c->row < end; c->row += height) {
        size_t start = HR_MIN(c->row, rows - height);
        tile t = tile_at(c, start);
        for (size_t i = 0; i < c->job->input_count; i++) {
            vf totals = c->code->dot(&t, c->blocks, c->job->inputs[i]);
            for (size_t row = c->row; row < HR_MIN(end, c->row + height); row++)
                *result_at(c->job, i, row) = totals[row - start];
        }
    }
}

void ISA(integer_product)(const hr_kernels *kernels, const hr_product *job) {
    const type_code *code = kernels->type_code[job->matrix->layout.type];
    comb c = {code, job, first_tile(job->matrix), job->matrix->layout.cols / (size_t)code->f.block,
              .row = job->first_row};
    if (job->input_count > 1) walk(&c, PANEL_ROWS, by_panel);
    walk(&c, LANES, by_tile);
    last_rows(&c);
}
