/* Walks a product in tiles and panels: the part that is the same for all types. */
#include "backend/cpu/simd/tile.h"

enum {
    PANEL_VECTORS = (24 << 10) / sizeof(vi), /* most of the first-level cache */
    STREAMING_INPUTS = 8, /* with more, arithmetic sets the pace, and adjacent rows store faster */
    STREAM_COLUMNS = 512, /* of a panel, with fewer: reading in small sips keeps RAM busy */
    SPAN = 64,            /* most blocks whose factors are ready at once */
};

/* Some of a product's rows: `row`, and every spacing-th after it. */
typedef struct comb {
    const type_code *code;
    const hr_product *job;
    size_t blocks, record_bytes;
    size_t stride, factor_stride; /* from row to row */
    size_t row, spacing;
} comb;

/* ---- Factors in planes of their own, as MLX has them --------------------------------------- */

INLINE vf factor_from(quad q, size_t index, size_t bytes, hr_type type) {
    vu word = q.v[index * bytes / 4] >> (index * bytes % 4 * 8);
    if (bytes == 1) return power_of_two(word);
    if (bytes == 2) return type == HR_F16 ? low_half_to_float(word) : (vf)(word << 16);
    return (vf)word;
}

/* Writes every other vector from `out` on, and may round the count up to a multiple of 16. */
INLINE void read_plane(const uint8_t *at, size_t stride, size_t count, size_t bytes, hr_type type,
                       vf *out) {
    for (size_t done = 0; done < count; done += 16 / bytes, at += 16) {
        quad q = load_columns(at, stride);
        UNROLL
        for (size_t i = 0; i < 16 / bytes; i++, out += 2)
            *out = factor_from(q, i, bytes, type);
        UNROLL
        for (size_t lane = 0; lane < LANES; lane++)
            if (done * bytes % 64 == 0) prefetch(at + lane * stride + PREFETCH_LEAD / 2);
    }
}

static void read_factors(const comb *c, size_t row, size_t block, size_t count, factors *out) {
    const hr_matrix *matrix = c->job->matrix;
    size_t bytes = c->factor_stride / c->blocks, stride = c->factor_stride * c->spacing;
    for (hr_plane p = HR_SCALES; p < hr_types[matrix->layout.type].planes; p++) {
        const uint8_t *at = matrix->plane[p] + row * c->factor_stride + block * bytes;
        vf *to = p == HR_SCALES ? &out->d : &out->m;
        if (bytes == 1)
            read_plane(at, stride, count, 1, HR_F32, to);
        else if (bytes == 4)
            read_plane(at, stride, count, 4, HR_F32, to);
        else if (matrix->layout.scale_type == HR_F16)
            read_plane(at, stride, count, 2, HR_F16, to);
        else
            read_plane(at, stride, count, 2, HR_BF16, to);
    }
}

/* ---- Tiles and panels ---------------------------------------------------------------------- */

/* The tile of `count` blocks from `block` on. `room` holds SPAN. */
INLINE tile tile_at(const comb *c, size_t row, size_t block, size_t count, factors *room) {
    if (c->factor_stride) read_factors(c, row, block, count, room);
    const uint8_t *at =
        c->job->matrix->plane[HR_CODES] + row * c->stride + block * (size_t)c->code->f.bytes;
    return (tile){at, c->stride * c->spacing, room};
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

INLINE vf dot(const comb *c, size_t row, size_t input) {
    vf total = {0};
    for (size_t block = 0; block < c->blocks; block += SPAN) {
        factors room[SPAN];
        size_t count = HR_MIN(c->blocks - block, SPAN);
        tile t = tile_at(c, row, block, count, room);
        total = c->code->dot(&t, count, c->job->inputs[input] + block * c->record_bytes, total);
    }
    return total;
}

static void by_tile(const comb *c) {
    for (size_t i = 0; i < c->job->input_count; i++) {
        vf totals = dot(c, c->row, i);
        scatter(c, i, &totals, LANES);
    }
}

static void by_tile_for_pair(const comb *c) {
    const uint8_t *const *inputs = c->job->inputs;
    vf totals[2] = {{0}};
    for (size_t block = 0; block < c->blocks; block += SPAN) {
        factors room[SPAN];
        size_t count = HR_MIN(c->blocks - block, SPAN), at = block * c->record_bytes;
        tile t = tile_at(c, c->row, block, count, room);
        c->code->dot_pair(&t, count, inputs[0] + at, inputs[1] + at, totals);
    }
    scatter(c, 0, &totals[0], LANES);
    scatter(c, 1, &totals[1], LANES);
}

static void fill_panel(const comb *c, size_t first_block, panel_job *work, vi *panel) {
    format f = c->code->f;
    factors room[PANEL_TILES][SPAN];
    tile tiles[PANEL_TILES];
    for (size_t t = 0; t < PANEL_TILES; t++)
        tiles[t] = tile_at(c, c->row + t * LANES * c->spacing, first_block, work->blocks, room[t]);
    for (size_t b = 0; b < work->blocks; b++) {
        run_ahead(&work->ahead);
        for (size_t t = 0; t < PANEL_TILES; t++, panel += block_vectors(f)) {
            c->code->unpack(&tiles[t], panel);
            next_block(f, &tiles[t]);
        }
    }
}

static void by_panel(const comb *c) {
    const hr_product *job = c->job;
    format f = c->code->f;
    size_t most = HR_MIN(PANEL_VECTORS / PANEL_TILES / (size_t)block_vectors(f), SPAN);
    if (c->spacing > 1) most = HR_MIN(most, STREAM_COLUMNS / (size_t)f.block);
    size_t panel_blocks = hr_div_up(c->blocks, hr_div_up(c->blocks, most));
    vi panel[PANEL_VECTORS];
    vf totals[HR_PRODUCT_INPUTS][PANEL_TILES];
    memset(totals, 0, job->input_count * sizeof *totals);

    /* The unpacking and each sweep over the panel prefetch an equal share of what comes next. */
    size_t sweeps = 1 + hr_div_up(job->input_count, PANEL_INPUTS);
    size_t lead = c->spacing > 1 ? PREFETCH_LEAD + panel_blocks * (size_t)f.bytes / 2
                                 : PANEL_ROWS * c->stride;
    const uint8_t *rows = job->matrix->plane[HR_CODES] + c->row * c->stride;
    panel_job work = {
        .panel = panel,
        .inputs = job->inputs,
        .input_count = job->input_count,
        .totals = totals,
        .ahead = {rows + lead, c->stride * c->spacing, hr_div_up((size_t)f.bytes, sweeps), 0, 0}};
    for (size_t done = 0; done < c->blocks; done += work.blocks) {
        work.blocks = HR_MIN(c->blocks - done, panel_blocks);
        work.offset = done * c->record_bytes;
        fill_panel(c, done, &work, panel);
        c->code->multiply(&work);
    }
    for (size_t i = 0; i < job->input_count; i++) {
        if (c->spacing > 1)
            scatter(c, i, totals[i], PANEL_ROWS);
        else
            memcpy(result_at(job, i, c->row), totals[i], sizeof *totals);
    }
}

/* Covers the rows from c->row with combs of `height` teeth, until fewer are left. */
static void walk(comb *c, size_t height, void (*multiply)(const comb *c)) {
    size_t end = c->job->first_row + c->job->rows;
    for (size_t first = c->row; end - first >= height; c->row = first) {
        bool streams = c->job->input_count <= STREAMING_INPUTS;
        c->spacing = streams ? stream_spacing(end - first, height, c->stride) : 1;
        first += height * c->spacing;
        for (size_t step = 0; step < c->spacing; step++, c->row++)
            multiply(c);
    }
}

/* Fewer rows than a tile. It backs up over others if it can, else has one row in every lane. */
static void last_rows(comb *c) {
    size_t rows = c->job->matrix->layout.rows, end = c->job->first_row + c->job->rows;
    size_t height = rows < LANES ? 1 : LANES;
    c->spacing = height > 1;
    for (; c->row < end; c->row += height) {
        size_t start = HR_MIN(c->row, rows - height);
        for (size_t i = 0; i < c->job->input_count; i++) {
            vf totals = dot(c, start, i);
            for (size_t row = c->row; row < HR_MIN(end, c->row + height); row++)
                *result_at(c->job, i, row) = totals[row - start];
        }
    }
}

void ISA(integer_product)(const hr_kernels *kernels, const hr_product *job) {
    const hr_layout *layout = &job->matrix->layout;
    size_t block = hr_types[layout->type].block;
    comb c = {.code = kernels->type_code[layout->type],
              .job = job,
              .blocks = layout->cols / block,
              .record_bytes = hr_record_head(block) + block,
              .stride = hr_row_bytes(layout, HR_CODES),
              .factor_stride = hr_row_bytes(layout, HR_SCALES),
              .row = job->first_row};
    if (job->input_count > 2) walk(&c, PANEL_ROWS, by_panel);
    walk(&c, LANES, job->input_count == 2 ? by_tile_for_pair : by_tile);
    last_rows(&c);
}
