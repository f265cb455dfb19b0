/* Weights as kernels see them, and the ops for those that stay in RAM or on disk. */
#include <string.h>

#include "backend/cuda/cuda.h"
#include "base/pages.h"
#include "quant/grids.h"
#include "store/lift.h"

/* ---- The tables that codes index ----------------------------------------------------------- */

enum { TABLES_BYTES = 40 << 10 };

typedef struct table_writer {
    hr_cuda *cuda;
    uint8_t *staged;
    size_t bytes;
} table_writer;

static uint8_t *add_table(table_writer *w, hr_type type, size_t bytes) {
    w->cuda->table_of[type] = w->cuda->tables + w->bytes;
    w->bytes += bytes;
    return w->staged + w->bytes - bytes;
}

/* Kernels want a byte for each of an entry's eight values. */
static void add_grid(table_writer *w, hr_type type, const uint32_t *grid, size_t entries,
                     const int8_t *levels) {
    uint8_t *out = add_table(w, type, entries * 8);
    for (size_t i = 0; i < entries * 8; i++)
        out[i] = (uint8_t)levels[grid[i / 8] >> (i % 4 * 8 + i % 8 / 4 * 4) & 15];
}

bool hr_cuda_send_tables(hr_cuda *cuda, hr_error *err) {
    static const int8_t iq1_levels[] = {0, 8, 16};
    if (!(cuda->tables = cuda->card.allocate(&cuda->card, TABLES_BYTES, err))) return false;
    table_writer w = {cuda, hr_cuda_stage(cuda, TABLES_BYTES), 0};
#define ADD(type, table) memcpy(add_table(&w, type, sizeof(table)), table, sizeof(table))
    ADD(HR_IQ4_NL, hr_iq4_levels), ADD(HR_IQ4_XS, hr_iq4_levels);
    ADD(HR_MXFP4, hr_fp4_levels), ADD(HR_MLX_MXFP4, hr_fp4_levels);
    ADD(HR_IQ3_XXS, hr_iq3_xxs_grid), ADD(HR_IQ3_S, hr_iq3_s_grid);
#undef ADD
    add_grid(&w, HR_IQ2_XXS, hr_iq2_xxs_grid, HR_COUNT(hr_iq2_xxs_grid), hr_iq2_levels);
    add_grid(&w, HR_IQ2_XS, hr_iq2_xs_grid, HR_COUNT(hr_iq2_xs_grid), hr_iq2_levels);
    add_grid(&w, HR_IQ2_S, hr_iq2_s_grid, HR_COUNT(hr_iq2_s_grid), hr_iq2_levels);
    add_grid(&w, HR_IQ1_S, hr_iq1_grid, HR_COUNT(hr_iq1_grid), iq1_levels);
    cuda->table_of[HR_IQ1_M] = cuda->table_of[HR_IQ1_S];
    hr_cuda_send(cuda, cuda->tables, w.staged, w.bytes);
    return true;
}

/* ---- Matrices ------------------------------------------------------------------------------ */

hr_cuda_matrix hr_cuda_describe(const hr_cuda *cuda, const hr_layout *layout,
                                const uint8_t *const planes[HR_PLANES]) {
    return (hr_cuda_matrix){{planes[HR_CODES], planes[HR_SCALES], planes[HR_BIASES]},
                            cuda->table_of[layout->type],
                            layout->rows,
                            layout->cols,
                            (uint32_t)hr_row_bytes(layout, HR_CODES),
                            (uint8_t)layout->type,
                            (uint8_t)layout->scale_type,
                            (uint8_t)__builtin_ctz(hr_types[layout->type].block)};
}

hr_cuda_matrix hr_cuda_matrix_of(hr_pass *pass, const hr_weight *weight) {
    hr_cuda *cuda = hr_cuda_of(pass);
    const hr_layout *layout = &weight->matrix.layout;
    if (weight->home != HR_IN_RAM) return hr_cuda_describe(cuda, layout, weight->lifted);
    const uint8_t *planes[HR_PLANES] = {0};
    if (hr_pass_live(pass)) hr_queue_drain(&cuda->queue); /* the scratch may still be in use */
    for (hr_plane plane = 0; plane < hr_types[layout->type].planes; plane++) {
        size_t bytes = hr_plane_bytes(layout, plane);
        uint8_t *to = hr_pass_take(pass, hr_lifted_span(bytes), HR_CARD_UNIT);
        if (hr_pass_live(pass))
            cuda->card.move(&cuda->card, to, weight->matrix.plane[plane], bytes);
        planes[plane] = to;
    }
    if (hr_pass_live(pass)) hr_cuda_follow_moves(cuda);
    return hr_cuda_describe(cuda, layout, planes);
}

/* ---- On the CPU ---------------------------------------------------------------------------- */

void hr_cuda_on_cpu(hr_pass *pass, hr_cpu_work_fn *work, void *user) {
    hr_cuda *cuda = hr_cuda_of(pass);
    hr_cuda_room *room = &cuda->cpu_room;
    hr_pass on_cpu = {.backend = cuda->cpu, .batch = pass->batch};
    work(pass, &on_cpu, user);
    size_t bytes = hr_round_up(on_cpu.peak + 1, HR_HUGE_PAGE);
    if (bytes > cuda->cpu_bytes) {
        cuda->card.host_bytes += bytes - cuda->cpu_bytes;
        cuda->cpu_bytes = bytes;
    }
    if (!hr_pass_live(pass)) return;
    if (room->bytes < bytes) {
        hr_pages_unmap(room->memory, room->bytes);
        room->memory = hr_pages_map(cuda->cpu_bytes, &pass->error);
        room->bytes = room->memory ? cuda->cpu_bytes : 0;
        if (!room->memory) return;
    }
    on_cpu = (hr_pass){cuda->cpu, pass->batch, room->memory, .stopwatch = pass->stopwatch};
    work(pass, &on_cpu, user);
    if (hr_pass_live(pass)) pass->error = on_cpu.error;
}

static hr_buffer bring_down(hr_pass *pass, hr_pass *on_cpu, hr_buffer rows) {
    hr_buffer here = hr_pass_buffer(on_cpu, rows.rows, rows.width);
    if (hr_pass_live(on_cpu))
        hr_cuda_download(pass->backend, here.address, rows.address, hr_buffer_bytes(rows),
                         &on_cpu->error);
    return here;
}

static void send_up(hr_pass *pass, const hr_pass *on_cpu, hr_buffer to, hr_buffer rows) {
    if (hr_pass_live(on_cpu))
        hr_cuda_upload(pass->backend, to.address, rows.address, hr_buffer_bytes(rows));
}

typedef struct projection_job {
    const hr_input *input;
    const hr_projection *list;
    size_t count;
} projection_job;

static void project(hr_pass *pass, hr_pass *on_cpu, void *user) {
    const projection_job *job = user;
    hr_input input = *job->input;
    hr_buffer gate = input.gate ? bring_down(pass, on_cpu, *input.gate) : (hr_buffer){0};
    input.rows = bring_down(pass, on_cpu, input.rows);
    input.gate = input.gate ? &gate : NULL;
    hr_projection list[HR_MAX_PROJECTIONS];
    for (size_t i = 0; i < job->count; i++) {
        const hr_projection *p = &job->list[i];
        list[i] = (hr_projection){p->weight, hr_pass_buffer(on_cpu, p->out.rows, p->out.width),
                                  p->scale, false};
    }
    on_cpu->backend->project(on_cpu, &input, list, job->count);
    for (size_t i = 0; i < job->count; i++)
        send_up(pass, on_cpu, job->list[i].out, list[i].out);
}

/* Waiting answers the card's questions, which may need the CPU's workspace too: so that goes first.
 */
void hr_cuda_project_on_cpu(hr_pass *pass, const hr_input *input, const hr_projection *list,
                            size_t count) {
    hr_cuda_wait(pass);
    hr_cuda_on_cpu(pass, project, &(projection_job){input, list, count});
}

static void likeliest(hr_pass *pass, hr_pass *on_cpu, void *user) {
    hr_shortlist op = *(const hr_shortlist *)user;
    op.input.rows = bring_down(pass, on_cpu, op.input.rows);
    on_cpu->backend->likeliest(on_cpu, &op);
}

void hr_cuda_likeliest_on_cpu(hr_pass *pass, const hr_shortlist *op) {
    hr_cuda_wait(pass);
    hr_cuda_on_cpu(pass, likeliest, (void *)op);
}

/* ---- Tables that are read by row, a few rows at a time ------------------------------------- */

typedef struct rows_job {
    const hr_weight *table; /* NULL for the n-grams */
    const hr_ngram_shape *shape;
    float scale;
    hr_buffer out;
    hr_batch batch;
} rows_job;

static void read_rows(hr_pass *pass, hr_pass *on_cpu, void *user) {
    const rows_job *job = user;
    hr_cuda *cuda = hr_cuda_of(pass);
    on_cpu->batch = job->batch;
    hr_buffer staged = {on_cpu->workspace ? hr_cuda_stage(cuda, hr_buffer_bytes(job->out)) : NULL,
                        job->out.rows, job->out.width};
    if (job->table)
        on_cpu->backend->embed(on_cpu, job->table, job->scale, staged);
    else
        on_cpu->backend->read_ngrams(on_cpu, job->shape, staged);
    if (hr_pass_live(on_cpu))
        hr_cuda_send(cuda, job->out.address, staged.address, hr_buffer_bytes(staged));
}

static uint32_t rows_at_a_time(hr_buffer out) {
    return (uint32_t)HR_MAX(HR_CUDA_STAGE_BYTES / 4 / (out.width * sizeof(float)), 1);
}

void hr_cuda_embed_on_cpu(hr_pass *pass, const hr_weight *table, float scale, hr_buffer out) {
    for (uint32_t first = 0, step = rows_at_a_time(out); first < out.rows; first += step) {
        rows_job job = {table, .scale = scale,
                        .out = hr_buffer_rows(out, first, HR_MIN(out.rows - first, step))};
        job.batch.tokens = pass->batch.tokens ? pass->batch.tokens + first : NULL;
        hr_cuda_on_cpu(pass, read_rows, &job);
    }
}

static void request_ngrams(hr_pass *pass, hr_pass *on_cpu, void *shape) {
    (void)pass;
    on_cpu->backend->request_ngrams(on_cpu, shape);
}

void hr_cuda_request_ngrams(hr_pass *pass, const hr_ngram_shape *shape) {
    hr_cuda_on_cpu(pass, request_ngrams, (void *)shape);
}

void hr_cuda_read_ngrams(hr_pass *pass, const hr_ngram_shape *shape, hr_buffer out) {
    uint32_t step = rows_at_a_time(out);
    hr_cuda_wait(pass);
    for (uint32_t i = 0; i < pass->batch.run_count; i++) {
        const hr_run *whole = &pass->batch.runs[i];
        for (uint32_t first = 0; first < whole->rows; first += step) {
            hr_run run = {.rows = HR_MIN(whole->rows - first, step),
                          .position = whole->position + first,
                          .sequence = whole->sequence};
            hr_cuda_on_cpu(pass, read_rows,
                           &(rows_job){NULL,
                                       shape,
                                       1,
                                       hr_buffer_rows(out, whole->first_row + first, run.rows),
                                       {.runs = &run, .rows = run.rows, .run_count = 1}});
        }
    }
}
