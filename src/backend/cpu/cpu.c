/* The CPU back end: its table of ops, its memory, and the ops too small for a file of their own. */
#include "backend/cpu/cpu.h"

#include <stdlib.h>
#include <string.h>

#include "backend/cpu/page.h"
#include "backend/cpu/towers/ops.h"

/* A fork and join costs about as much as one thread takes for this many floats of simple work. */
enum { TASK_FLOATS = 4096 };

typedef struct rows_job {
    hr_task_fn *task;
    const void *job;
    uint32_t rows, step;
} rows_job;

static void some_rows(const void *job, uint32_t index) {
    const rows_job *all = job;
    for (uint32_t row = index * all->step; row < HR_MIN(all->rows, (index + 1) * all->step); row++)
        all->task(all->job, row);
}

void hr_cpu_rows(const hr_cpu *cpu, uint32_t rows, size_t floats, hr_task_fn *task,
                 const void *job) {
    rows_job all = {task, job, rows, (uint32_t)hr_div_up(TASK_FLOATS, floats)};
    hr_pool_run(cpu->pool, (uint32_t)hr_div_up(rows, all.step), some_rows, &all);
}

static void *acquire(hr_backend *backend, size_t bytes, hr_error *err) {
    return hr_store_borrow(((hr_cpu *)backend)->store, bytes, err);
}

static void release(hr_backend *backend, void *memory, size_t bytes) {
    hr_store_repay(((hr_cpu *)backend)->store, memory, bytes);
}

static void copy(hr_backend *backend, void *to, const void *from, size_t bytes) {
    (void)backend;
    if (from)
        memcpy(to, from, bytes);
    else
        memset(to, 0, bytes);
}

static bool download(hr_backend *backend, void *to, const void *from, size_t bytes, hr_error *err) {
    (void)err;
    copy(backend, to, from, bytes);
    return true;
}

/* A matrix-vector product is the fastest reader that we have, and the one that matters. */
static double bandwidth(hr_backend *backend, hr_type type, void *memory, size_t bytes) {
    enum { COLS = 2048, TRIES = 4, FILLER = 0x3c }; /* as a float of any width, a modest number */
    hr_matrix matrix = {.layout = {type, HR_F16, HR_FP8_TILE, COLS}};
    size_t tile_bytes = hr_layout_bytes(&matrix.layout) + HR_FP8_TILE * sizeof(float);
    uint32_t rows = matrix.layout.rows =
        (uint32_t)((bytes - HR_PLANE_SLACK) / tile_bytes) * HR_FP8_TILE;
    uint8_t *end = memory;
    for (hr_plane plane = 0; plane < hr_types[type].planes; plane++) {
        matrix.plane[plane] = end;
        end += hr_plane_bytes(&matrix.layout, plane);
    }
    /* Zeros are a sound input in every form; the filler's sums would overflow. */
    _Alignas(64) uint8_t zeros[2 * sizeof(float) * COLS] = {0};
    hr_operand input = {hr_input_form(type), zeros, 0};
    hr_buffer out = {end + HR_PLANE_SLACK, 1, rows};
    memset(memory, FILLER, hr_layout_bytes(&matrix.layout)); /* untouched pages are all one page */
    double best = INFINITY;
    for (int i = 0; i < TRIES; i++) {
        double start = hr_now();
        hr_cpu_multiply((hr_cpu *)backend,
                        &(hr_multiply){.matrix = &matrix, .operand = &input, .out = out}, 1);
        best = fmin(best, hr_now() - start);
    }
    return (double)hr_layout_bytes(&matrix.layout) / best;
}

typedef struct embed_job {
    const hr_cpu *cpu;
    const hr_weight *table;
    const hr_token *tokens;
    float scale;
    hr_buffer out;
} embed_job;

static void embed_row(const void *argument, uint32_t row) {
    const embed_job *job = argument;
    float *out = hr_row(job->out, row);
    if (!hr_table_on_disk(job->table))
        hr_decode_row(&job->table->matrix, (size_t)job->tokens[row], out);
    job->cpu->kernels.scale(out, out, job->scale, NULL, job->out.width);
}

static void embed(hr_pass *pass, const hr_weight *table, float scale, hr_buffer out) {
    const hr_cpu *cpu = hr_cpu_of(pass);
    size_t mark = pass->used;
    uint8_t *scratch = hr_pass_take(pass, hr_table_scratch(table, out.rows), HR_SECTOR);
    pass->used = mark;
    if (!hr_pass_live(pass)) return;
    if (hr_table_on_disk(table)) {
        hr_pass_enter(pass, HR_PHASE_DISK);
        if (!hr_table_read_rows(table, cpu->store->reader, pass->batch.tokens, out.rows, scratch,
                                hr_row(out, 0), &pass->error))
            return;
    }
    hr_cpu_rows(cpu, out.rows, out.width, embed_row,
                &(embed_job){cpu, table, pass->batch.tokens, scale, out});
}

static void keep_wanted(hr_pass *pass, hr_buffer rows) {
    for (uint32_t i = 0; hr_pass_live(pass) && i < pass->batch.wanted_count; i++)
        memmove(hr_row(rows, i), hr_row(rows, pass->batch.wanted[i]), rows.width * sizeof(float));
}

static void check(hr_pass *pass, hr_buffer rows, int layer) {
    if (!hr_pass_live(pass)) return;
    if (!hr_cpu_of(pass)->kernels.finite(hr_row(rows, 0), (size_t)rows.rows * rows.width))
        hr_pass_not_finite(pass, layer, hr_cpu_of(pass)->halves);
}

/* Each op is done when it returns. */
static void nothing(hr_pass *pass) {
    (void)pass;
}

static const float *fetch(hr_pass *pass, hr_buffer rows) {
    return hr_pass_live(pass) ? hr_row(rows, 0) : NULL;
}

static void destroy(hr_backend *backend) {
    hr_pool_destroy(((hr_cpu *)backend)->pool);
    free(backend);
}

static void lay_out_state(hr_cpu *cpu, const hr_geometry *g, const hr_backend_options *options) {
    hr_state_layout *layout = &cpu->backend.state;
    cpu->hidden_offset = layout->recurrent_bytes;
    layout->recurrent_bytes += hr_hidden_ring_bytes(cpu->draft, options->hidden_width);
    for (uint32_t layer = 0; layer < g->layers + options->draft_layer; layer++) {
        if (hr_lender(g, layer) != layer) continue;
        bool delta = g->mixer[layer] == HR_MIXER_DELTA;
        uint32_t ring = cpu->ring_pages[layer] = hr_ring_pages(g, layer);
        size_t *end = delta || ring ? &layout->recurrent_bytes : &layout->page_bytes;
        layout->offset[layer] = *end;
        *end += delta ? hr_cpu_recurrent_bytes(cpu, &g->delta)
                : g->index.heads
                    ? hr_cpu_sparse_page_bytes(cpu, g)
                    : HR_MAX(ring, 1) * hr_cpu_page_bytes(cpu, hr_attention_of(g, layer));
    }
    cpu->ngram_offset = layout->recurrent_bytes;
    layout->recurrent_bytes += hr_ngram_ring_bytes(g);
}

static bool check_kv(const hr_geometry *g, hr_kv_types kv, hr_error *err) {
    hr_kv_type narrower = HR_MAX(kv.keys, kv.values);
    const char *name = hr_kv_infos[narrower].name;
    for (uint32_t layer = 0; layer < g->layers; layer++) {
        uint32_t size = hr_attention_of(g, layer)->head_size;
        if (!hr_kv_suits(narrower, size))
            return hr_fail(err, HR_ERROR_UNSUPPORTED,
                           "--kv %s needs a head size that is a power of two from 16 up, and this "
                           "model's is %u; use --kv q8",
                           name, size);
    }
    bool coded = hr_kv_is_coded(kv.keys) && hr_kv_is_coded(kv.values);
    if (!g->index.block || (coded ? g->index.block % HR_FIELD_ROWS == 0 : kv.keys == kv.values))
        return true;
    return hr_fail(err, HR_ERROR_UNSUPPORTED,
                   "sparse attention needs one float type for --kv, or compressed keys and values "
                   "both, in blocks of %d tokens or a multiple",
                   HR_FIELD_ROWS);
}

hr_backend *hr_cpu_backend(const hr_geometry *geometry, hr_store *store,
                           const hr_backend_options *options, hr_error *err) {
    hr_cpu *cpu = check_kv(geometry, options->kv, err) ? hr_alloc(1, sizeof *cpu, err) : NULL;
    if (!cpu) return NULL;
    if (!hr_kernels_init(&cpu->kernels, options->isa, err) ||
        !(cpu->pool = hr_pool_create(options->threads, err))) {
        free(cpu);
        return NULL;
    }
    cpu->store = store;
    cpu->draft = options->draft;
    cpu->threads = options->threads;
    cpu->kv = options->kv;
    cpu->halves = options->kv.keys != HR_KV_F32;
    cpu->backend = (hr_backend){.device = "cpu",
                                .isa = cpu->kernels.name,
                                .towers = &hr_cpu_tower_ops,
                                .destroy = destroy,
                                .acquire = acquire,
                                .release = release,
                                .copy = copy,
                                .upload = copy,
                                .download = download,
                                .begin = nothing,
                                .finish = nothing,
                                .bandwidth = bandwidth,
                                .embed = embed,
                                .project = hr_cpu_project,
                                .norm = hr_cpu_norm,
                                .columns = hr_cpu_columns,
                                .cap = hr_cpu_cap,
                                .attend = hr_cpu_attend,
                                .attend_sparse = hr_cpu_attend_sparse,
                                .mix_streams = hr_cpu_mix_streams,
                                .spread = hr_cpu_spread,
                                .request_ngrams = hr_cpu_request_ngrams,
                                .read_ngrams = hr_cpu_read_ngrams,
                                .add_ngrams = hr_cpu_add_ngrams,
                                .delta = hr_cpu_delta,
                                .route = hr_cpu_route,
                                .experts = hr_cpu_experts,
                                .keep_hidden = hr_cpu_keep_hidden,
                                .hidden_before = hr_cpu_hidden_before,
                                .likeliest = hr_cpu_likeliest,
                                .keep_wanted = keep_wanted,
                                .check = check,
                                .fetch = fetch};
    lay_out_state(cpu, geometry, options);
    return &cpu->backend;
}
