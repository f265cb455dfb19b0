/* The ops on a picture's grid of patches. */
#include <assert.h>
#include <string.h>

#include "backend/cpu/heads.h"
#include "backend/cpu/towers/ops.h"

typedef struct positions_job {
    const hr_kernels *kernels;
    hr_buffer patches, across, down;
} positions_job;

static void add_position(const void *argument, uint32_t patch) {
    const positions_job *job = argument;
    float *x = hr_row(job->patches, patch);
    job->kernels->mix(x, 1, hr_row(job->across, patch % job->across.rows), 1, job->patches.width);
    job->kernels->mix(x, 1, hr_row(job->down, patch / job->across.rows), 1, job->patches.width);
}

void hr_cpu_add_positions(hr_pass *pass, hr_buffer patches, hr_buffer across, hr_buffer down) {
    const hr_cpu *cpu = hr_cpu_of(pass);
    if (hr_pass_live(pass))
        hr_cpu_rows(cpu, patches.rows, patches.width, add_position,
                    &(positions_job){&cpu->kernels, patches, across, down});
}

/* ---- Attention: keys and values go into pages of floats, for the text model's kernel -------- */

enum { MOST_PARTIAL_BYTES = sizeof(hr_partial) + HR_MAX_HEAD_SIZE * sizeof(float) };

typedef struct grid_job {
    const hr_cpu *cpu;
    const hr_grid_attention *op;
    float *turns;   /* for each place along an axis: the cosines of its angles, then the sines */
    uint8_t *pages; /* [KV head][page] */
    size_t page_count, keys_bytes, page_bytes;
    uint32_t blocks; /* of queries, for each head */
} grid_job;

static void find_turns(const void *argument, uint32_t place) {
    const grid_job *job = argument;
    size_t pairs = job->op->shape->head_size / 4;
    float *turns = job->turns + 2 * pairs * place;
    for (size_t i = 0; i < pairs; i++) {
        float angle = (float)place / powf(job->op->shape->rope_base, (float)i / (float)pairs);
        turns[i] = cosf(angle);
        turns[pairs + i] = sinf(angle);
    }
}

static void norm_head(const grid_job *job, float *x, const hr_weight *norm) {
    const hr_tower_shape *shape = job->op->shape;
    job->cpu->kernels.scale(x, x, hr_inverse_rms(job->cpu, x, shape->head_size, shape->epsilon),
                            norm ? hr_floats(norm) : NULL, shape->head_size);
}

static void turn_head(const grid_job *job, float *x, size_t patch) {
    size_t pairs = job->op->shape->head_size / 4;
    const size_t places[] = {patch % job->op->columns, patch / job->op->columns};
    for (size_t axis = 0; axis < 2; axis++, x += 2 * pairs) {
        const float *cos = job->turns + 2 * pairs * places[axis], *sin = cos + pairs;
        for (size_t i = 0; i < pairs; i++) {
            float a = x[i], b = x[pairs + i];
            x[i] = a * cos[i] - b * sin[i];
            x[pairs + i] = a * sin[i] + b * cos[i];
        }
    }
}

static void fill_page(const void *argument, uint32_t index) {
    const grid_job *job = argument;
    const hr_grid_attention *op = job->op;
    size_t size = op->shape->head_size, head = index / job->page_count;
    size_t first = index % job->page_count * HR_PAGE;
    uint8_t *page = memset(job->pages + index * job->page_bytes, 0, job->page_bytes);
    for (size_t patch = first; patch < HR_MIN(op->k.rows, first + HR_PAGE); patch++) {
        float *k = hr_row(op->k, patch) + head * size, *v = hr_row(op->v, patch) + head * size;
        norm_head(job, k, op->k_norm);
        turn_head(job, k, patch);
        norm_head(job, v, NULL);
        hr_store_key(&job->cpu->kernels, HR_KV_F32, page, size, patch - first, k);
        hr_store_value(&job->cpu->kernels, HR_KV_F32, page + job->keys_bytes, size, patch - first,
                       v);
    }
}

static void attend_block(const void *argument, uint32_t task) {
    const grid_job *job = argument;
    const hr_grid_attention *op = job->op;
    const hr_kernels *kernels = &job->cpu->kernels;
    size_t size = op->shape->head_size, bytes = hr_partial_bytes(size), head = task / job->blocks;
    size_t first = (size_t)(task % job->blocks) * HR_PAGE_QUERIES;
    size_t count = HR_MIN(op->q.rows - first, HR_PAGE_QUERIES);

    /* In q they lie a row apart, which can put them all in the same sets of the cache. */
    _Alignas(64) float packed[HR_PAGE_QUERIES * HR_MAX_HEAD_SIZE];
    const float *queries[HR_PAGE_QUERIES];
    for (size_t i = 0; i < count; i++) {
        float *q =
            memcpy(packed + i * size, hr_row(op->q, first + i) + head * size, size * sizeof *q);
        norm_head(job, q, op->q_norm);
        turn_head(job, q, first + i);
        queries[i] = q;
    }

    _Alignas(64) uint8_t totals[HR_PAGE_QUERIES * MOST_PARTIAL_BYTES];
    _Alignas(64) uint8_t parts[HR_PAGE_QUERIES * MOST_PARTIAL_BYTES];
    assert(job->page_count);
    size_t kv_head = head / (op->shape->heads / op->shape->kv_heads);
    for (size_t page = 0; page < job->page_count; page++) {
        const uint8_t *keys = job->pages + (kv_head * job->page_count + page) * job->page_bytes;
        uint32_t visible[HR_PAGE_QUERIES];
        for (size_t i = 0; i < count; i++)
            visible[i] = (uint32_t)HR_MIN(op->k.rows - page * HR_PAGE, HR_PAGE);
        kernels->attend_page(&(hr_page_job){keys, keys + job->keys_bytes,
                                            (hr_kv_types){HR_KV_F32, HR_KV_F32}, size, count,
                                            queries, visible, page ? parts : totals, NULL});
        for (size_t i = 0; page && i < count; i++)
            hr_fold_partial(job->cpu, (hr_partial *)(totals + i * bytes),
                            (hr_partial *)(parts + i * bytes), size);
    }
    for (size_t i = 0; i < count; i++) {
        const hr_partial *total = (hr_partial *)(totals + i * bytes);
        kernels->scale(hr_row(op->q, first + i) + head * size, total->values, 1 / total->sum, NULL,
                       size);
    }
}

void hr_cpu_attend_grid(hr_pass *pass, const hr_grid_attention *op) {
    size_t mark = pass->used, size = op->shape->head_size;
    uint32_t places = HR_MAX(op->columns, op->q.rows / op->columns);
    grid_job job = {.cpu = hr_cpu_of(pass),
                    .op = op,
                    .page_count = hr_div_up(op->k.rows, HR_PAGE),
                    .keys_bytes = hr_keys_bytes(HR_KV_F32, size),
                    .blocks = (uint32_t)hr_div_up(op->q.rows, HR_PAGE_QUERIES)};
    job.page_bytes = job.keys_bytes + hr_values_bytes(HR_KV_F32, size);
    uint32_t pages = op->shape->kv_heads * (uint32_t)job.page_count;
    job.turns = hr_pass_take(pass, places * size / 2 * sizeof(float), 64);
    job.pages = hr_pass_take(pass, pages * job.page_bytes, 64);
    pass->used = mark;
    if (!hr_pass_live(pass)) return;
    hr_cpu_rows(job.cpu, places, 8 * size, find_turns, &job);
    hr_pool_run(job.cpu->pool, pages, fill_page, &job);
    hr_pool_run(job.cpu->pool, op->shape->heads * job.blocks, attend_block, &job);
}

/* ---- Pooling ------------------------------------------------------------------------------- */

typedef struct pool_job {
    const hr_kernels *kernels;
    const hr_pooling *op;
} pool_job;

static void pool_square(const void *argument, uint32_t square) {
    const pool_job *job = argument;
    const hr_pooling *op = job->op;
    size_t side = op->side, across = op->columns / side, width = op->out.width;
    size_t corner = (square / across * op->columns + square % across) * side;
    float *out = memset(hr_row(op->out, square), 0, width * sizeof *out);
    float share = sqrtf((float)width) / (float)(side * side);
    for (size_t i = 0; i < side * side; i++)
        job->kernels->mix(out, 1, hr_row(op->rows, corner + i / side * op->columns + i % side),
                          share, width);
    if (!op->bias) return;
    job->kernels->mix(out, 1, hr_floats(op->bias), -1, width);
    job->kernels->scale(out, out, 1, hr_floats(op->scale), width);
}

void hr_cpu_pool_grid(hr_pass *pass, const hr_pooling *op) {
    const hr_cpu *cpu = hr_cpu_of(pass);
    if (hr_pass_live(pass))
        hr_cpu_rows(cpu, op->out.rows, (size_t)op->out.width * op->side * op->side, pool_square,
                    &(pool_job){&cpu->kernels, op});
}
