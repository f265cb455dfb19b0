/* Attention over the blocks that an index chooses for each row, and the positions after the last
 * finished block.
 *
 * After the index, a layer's share of a page holds for each KV head and position the key and then
 * the value, so a block is one stretch of memory. A row's positions are cut into parts of HR_PAGE,
 * and its result is a fold, from the left, of one partial softmax for each part.
 *
 * Coded keys and values lie as in any other layer, and a part's are copied into a page of its own.
 */
#include <string.h>

#include "backend/cpu/indexer.h"

typedef struct run_job {
    hr_index_run index;
    const hr_attention_shape *shape;
    hr_choice choices[HR_CHOICE_ROWS];
    uint8_t *partials; /* [part][row][head] */
} run_job;

/* ---- Keys and values as stored ------------------------------------------------------------- */

static size_t padded(const hr_attention_shape *shape) {
    return hr_round_up(shape->head_size, HR_STRIP);
}

static size_t vector_bytes(const hr_cpu *cpu, const hr_attention_shape *shape) {
    return padded(shape) * (cpu->halves ? sizeof(uint16_t) : sizeof(float));
}

static bool is_coded(const hr_cpu *cpu) {
    return hr_kv_is_coded(cpu->kv.keys);
}

static size_t head_bytes(const hr_cpu *cpu, const hr_attention_shape *shape) {
    return is_coded(cpu) ? hr_head_bytes(cpu, shape->head_size)
                         : 2 * vector_bytes(cpu, shape) * HR_PAGE;
}

size_t hr_cpu_sparse_page_bytes(const hr_cpu *cpu, const hr_geometry *g) {
    return hr_index_bytes(cpu, &g->index) + head_bytes(cpu, &g->attention) * g->attention.kv_heads;
}

/* Where, in any page, a head's first key lies. */
static size_t head_offset(const run_job *job, size_t kv_head) {
    const hr_cpu *cpu = job->index.cpu;
    return cpu->backend.state.offset[job->index.op->layer] +
           hr_index_bytes(cpu, job->index.op->indexer->shape) +
           head_bytes(cpu, job->shape) * kv_head;
}

/* The padding is never written, and stays zero. */
static void store_vector(const hr_cpu *cpu, uint8_t *to, const float *x, size_t size) {
    if (cpu->halves)
        cpu->kernels.to_halves((uint16_t *)to, x, size);
    else
        memcpy(to, x, size * sizeof *x);
}

/* ---- Appending ----------------------------------------------------------------------------- */

static void append_row(const run_job *job, uint32_t row) {
    const hr_cpu *cpu = job->index.cpu;
    const hr_attention *op = job->index.op;
    const hr_run *run = job->index.run;
    uint32_t position = run->position + row;
    size_t size = job->shape->head_size, bytes = vector_bytes(cpu, job->shape);
    hr_rotation by;
    hr_set_rotation(&by, job->shape, position);
    hr_prepare_queries(cpu, op, run->first_row + row, &by);
    hr_index_append(&job->index, row, &by);
    for (size_t head = 0; head < job->shape->kv_heads; head++) {
        float *k = hr_row(op->k, run->first_row + row) + head * size;
        const float *v = hr_row(op->v, run->first_row + row) + head * size;
        uint8_t *to = run->state->pages[position / HR_PAGE] + head_offset(job, head);
        hr_norm_and_turn(cpu, op, k, size, op->k_norm, &by);
        if (is_coded(cpu)) {
            hr_append_head(cpu, to, size, position % HR_PAGE, k, v);
        } else {
            store_vector(cpu, to + 2 * bytes * (position % HR_PAGE), k, size);
            store_vector(cpu, to + 2 * bytes * (position % HR_PAGE) + bytes, v, size);
        }
    }
}

/* A strip of positions is whole blocks, so one thread takes a block's rows in order. */
static void append_strip(const void *argument, uint32_t strip) {
    const run_job *job = argument;
    const hr_run *run = job->index.run;
    uint32_t end = (strip + 1) * HR_STRIP - run->position % HR_STRIP;
    for (uint32_t row = strip ? end - HR_STRIP : 0; row < HR_MIN(end, run->rows); row++)
        append_row(job, row);
}

/* ---- Attending ----------------------------------------------------------------------------- */

static uint32_t seen(const run_job *job, uint32_t row) {
    uint32_t block = job->index.op->indexer->shape->block;
    return job->choices[row].count * block + (job->index.run->position + row + 1) % block;
}

static hr_partial *partial_at(const run_job *job, size_t part, size_t row, size_t head) {
    size_t index = (part * job->index.run->rows + row) * job->shape->heads + head;
    return (hr_partial *)(job->partials + index * hr_partial_bytes(job->shape->head_size));
}

/* One part of one row, for the queries of one KV head. */
typedef struct part_job {
    const run_job *all;
    uint32_t row, kv_head, part;
    uint32_t count; /* of its positions */
} part_job;

/* The page that holds a part's position `at`, and its place there. */
static const uint8_t *find(const part_job *job, uint32_t at, size_t *in_page) {
    const hr_run *run = job->all->index.run;
    const hr_choice *choice = &job->all->choices[job->row];
    uint32_t block = job->all->index.op->indexer->shape->block,
             i = (job->part * HR_PAGE + at) / block;
    uint32_t start =
        (i < choice->count ? choice->blocks[i] : (run->position + job->row + 1) / block) * block;
    *in_page = start % HR_PAGE + at % block;
    return run->state->pages[start / HR_PAGE];
}

static void attend_floats(const part_job *job) {
    const run_job *all = job->all;
    const hr_cpu *cpu = all->index.cpu;
    const uint8_t *keys[HR_PAGE];
    size_t offset = head_offset(all, job->kv_head), stride = 2 * vector_bytes(cpu, all->shape),
           in_page;
    for (uint32_t at = 0, block = all->index.op->indexer->shape->block; at < job->count;
         at += block) {
        const uint8_t *head = find(job, at, &in_page) + offset;
        for (size_t j = 0; j < block; j++)
            keys[at + j] = head + (in_page + j) * stride;
    }
    _Alignas(64) float queries[HR_GATHER_QUERIES * HR_MAX_HEAD_SIZE];
    hr_gather_job work = {.rows = keys,
                          .count = job->count,
                          .halves = cpu->halves,
                          .width = padded(all->shape),
                          .queries = queries};
    size_t group = all->shape->heads / all->shape->kv_heads, size = all->shape->head_size;
    for (size_t head = job->kv_head * group, end = head + group; head < end;
         head += work.query_count) {
        work.query_count = HR_MIN(end - head, HR_GATHER_QUERIES);
        work.partials = (uint8_t *)partial_at(all, job->part, job->row, head);
        for (size_t i = 0; i < work.query_count; i++) {
            float *query = queries + i * work.width;
            memcpy(query, hr_query(all->index.op, all->index.run->first_row + job->row, head + i),
                   size * sizeof(float));
            memset(query + size, 0, (work.width - size) * sizeof(float));
        }
        cpu->kernels.attend_rows(&work);
    }
}

static void attend_codes(const part_job *job) {
    const run_job *all = job->all;
    const hr_cpu *cpu = all->index.cpu;
    size_t group = all->shape->heads / all->shape->kv_heads, size = all->shape->head_size;
    size_t offset = head_offset(all, job->kv_head), in_page;
    _Alignas(64) uint8_t page[2 * (HR_SCALES_BYTES + HR_PAGE * HR_MAX_HEAD_SIZE)];
    memset(page, 0, hr_head_bytes(cpu, size));
    for (uint32_t at = 0; at < job->count; at += HR_FIELD_ROWS) {
        const uint8_t *head = find(job, at, &in_page) + offset;
        hr_copy_field(cpu->kv, size, page, at, head, in_page);
    }
    const float *queries[HR_PAGE_QUERIES];
    uint32_t visible[HR_PAGE_QUERIES];
    hr_page_job work = hr_head_job(cpu, page, size);
    work.queries = queries;
    work.visible = visible;
    for (size_t head = job->kv_head * group, end = head + group; head < end;
         head += work.query_count) {
        work.query_count = HR_MIN(end - head, HR_PAGE_QUERIES);
        work.partials = (uint8_t *)partial_at(all, job->part, job->row, head);
        for (size_t i = 0; i < work.query_count; i++) {
            queries[i] = hr_query(all->index.op, all->index.run->first_row + job->row, head + i);
            visible[i] = job->count;
        }
        cpu->kernels.attend_page(&work);
    }
}

/* Rows vary fastest: neighbours choose much the same blocks, which then stay in the cache. */
static void attend_part(const void *argument, uint32_t task) {
    const run_job *all = argument;
    uint32_t rows = all->index.run->rows, kv_heads = all->shape->kv_heads;
    part_job job = {all, task % rows, task / rows % kv_heads, task / rows / kv_heads, 0};
    if (seen(all, job.row) <= job.part * HR_PAGE) return;
    job.count = HR_MIN(seen(all, job.row) - job.part * HR_PAGE, HR_PAGE);
    if (is_coded(all->index.cpu))
        attend_codes(&job);
    else
        attend_floats(&job);
}

static void fold_parts(const void *argument, uint32_t task) {
    const run_job *job = argument;
    uint32_t row = task / job->shape->heads, head = task % job->shape->heads;
    hr_partial *total = partial_at(job, 0, row, head);
    for (size_t part = 1; part * HR_PAGE < seen(job, row); part++)
        hr_fold_partial(job->index.cpu, total, partial_at(job, part, row, head),
                        job->shape->head_size);
    hr_finish_query(job->index.cpu, job->index.op, job->index.run->first_row + row, head, total);
}

static void attend_rows(run_job *job) {
    const hr_cpu *cpu = job->index.cpu;
    uint32_t rows = job->index.run->rows, parts = 0;
    hr_index_choose(&job->index, job->choices);
    for (uint32_t row = 0; row < rows; row++)
        parts = HR_MAX(parts, (uint32_t)hr_div_up(seen(job, row), HR_PAGE));
    hr_pool_run(cpu->pool, parts * job->shape->kv_heads * rows, attend_part, job);
    hr_cpu_rows(cpu, rows * job->shape->heads, (size_t)parts * job->shape->head_size, fold_parts,
                job);
}

static void attend_run(run_job job, hr_run run) {
    job.index.run = &run;
    uint32_t strips = (uint32_t)hr_div_up(run.position % HR_STRIP + run.rows, HR_STRIP);
    hr_pool_run(job.index.cpu->pool, strips, append_strip, &job);
    if (job.index.op->only_appends) return;
    for (uint32_t end = run.position + run.rows; run.position < end;
         run.position += run.rows, run.first_row += run.rows) {
        run.rows = HR_MIN(end - run.position, HR_CHOICE_ROWS);
        attend_rows(&job);
    }
}

void hr_cpu_attend_sparse(hr_pass *pass, const hr_attention *op) {
    const hr_index_shape *shape = op->indexer->shape;
    run_job job = {.index = {hr_cpu_of(pass), op, NULL}, .shape = op->shape};
    size_t mark = pass->used, rows = HR_MIN(op->q.rows, HR_CHOICE_ROWS);
    size_t parts = hr_div_up(((size_t)shape->kept_blocks + 1) * shape->block, HR_PAGE);
    for (size_t row = 0; row < rows; row++)
        job.choices[row] = hr_take_choice(pass, shape);
    job.partials = hr_pass_take(
        pass, parts * rows * op->shape->heads * hr_partial_bytes(op->shape->head_size), 64);
    pass->used = mark;
    for (uint32_t i = 0; hr_pass_live(pass) && i < pass->batch.run_count; i++)
        attend_run(job, pass->batch.runs[i]);
}
