/* Causal attention over paged keys and values.
 *
 * A query's result is a fold, from the left, of one partial softmax for each page. Long runs fold
 * inside each task; short ones spread their pages over the threads and fold afterwards. Page edges
 * are at fixed positions, so both ways give the same bits.
 *
 * The queries of a run that share a KV head are numbered row by row, and go through the kernel in
 * blocks, so that each key and value is read once for all of a block.
 *
 * A sliding layer reuses a ring of a few pages, which lies in the recurrent state. A page of it can
 * hold the newest positions in front and the oldest behind; each query is told which part is its.
 * Rows that look ahead need more than a ring holds at once, so their run works on a copy that is
 * unrolled.
 */
#include <string.h>

#include "backend/cpu/heads.h"

_Static_assert((int)HR_PAGE == (int)HR_PAGE_TOKENS, "the kernels' page is the plan's");

enum {
    SPREAD_QUERIES = 2 * HR_PAGE_QUERIES, /* a run with more, for each KV head, is long */
    SPREAD_PARTIALS = 2048,               /* room between the two steps of a short run */
    MOST_PARTIAL_BYTES = sizeof(hr_partial) + HR_MAX_HEAD_SIZE * sizeof(float),
};

typedef struct run_job {
    const hr_cpu *cpu;
    const hr_attention *op;
    const hr_run *run;
    uint32_t group;   /* query heads for each KV head */
    uint32_t queries; /* for each KV head */
    uint32_t blocks;  /* likewise */
    size_t partial_bytes;
    uint8_t *unrolled; /* if not NULL, stands for the ring, from the first row's oldest page on */

    /* Only for a short run: totals are [KV head][query], and partials that for each page. */
    uint8_t *totals, *partials;
    uint32_t first_page, pages;
} run_job;

size_t hr_cpu_page_bytes(const hr_cpu *cpu, const hr_attention_shape *shape) {
    return shape->kv_heads * hr_head_bytes(cpu, shape->head_size);
}

static uint32_t sees_behind(const run_job *job, uint32_t query) {
    return job->run->position + query / job->group + !job->op->drafts;
}

static uint32_t sees(const run_job *job, uint32_t query) {
    return sees_behind(job, query) + (job->run->ahead ? job->run->ahead[query / job->group] : 0);
}

/* The positions that have left a query's window. */
static uint32_t expired(const run_job *job, uint32_t query) {
    uint32_t window = job->op->shape->window;
    return window ? HR_MAX(sees_behind(job, query), window) - window : 0;
}

static uint8_t *keys_at(const run_job *job, size_t page, size_t kv_head) {
    const hr_state *state = job->run->state;
    if (job->unrolled)
        return job->unrolled +
               ((page - expired(job, 0) / HR_PAGE) * job->op->shape->kv_heads + kv_head) *
                   hr_head_bytes(job->cpu, job->op->shape->head_size);
    size_t ring = job->cpu->ring_pages[job->op->layer];
    uint8_t *start =
        ring ? state->recurrent + page % ring * hr_cpu_page_bytes(job->cpu, job->op->shape)
             : state->pages[page];
    return start + job->cpu->backend.state.offset[job->op->layer] +
           kv_head * hr_head_bytes(job->cpu, job->op->shape->head_size);
}

/* ---- Appending ----------------------------------------------------------------------------- */

static void append_row(const run_job *job, uint32_t row) {
    const hr_attention *op = job->op;
    const hr_attention_shape *shape = op->shape;
    uint32_t position = job->run->position + row;
    hr_rotation by;
    hr_set_rotation(&by, shape, position);
    hr_prepare_queries(job->cpu, op, job->run->first_row + row, &by);
    for (size_t head = 0; !op->borrows && head < shape->kv_heads; head++) {
        float *k = hr_row(op->k, job->run->first_row + row) + head * shape->head_size;
        const float *v = hr_row(op->v, job->run->first_row + row) + head * shape->head_size;
        float normed[HR_MAX_HEAD_SIZE];
        if (op->norm_values) {
            job->cpu->kernels.scale(normed, v,
                                    hr_inverse_rms(job->cpu, v, shape->head_size, op->epsilon),
                                    NULL, shape->head_size);
            v = normed;
        }
        hr_norm_and_turn(job->cpu, op, k, shape->head_size, op->k_norm, &by);
        hr_append_head(job->cpu, keys_at(job, position / HR_PAGE, head), shape->head_size,
                       position % HR_PAGE, k, v);
    }
}

/* The keys of a strip of positions share their cache lines, so one thread writes them all. */
static void append_strip(const void *argument, uint32_t strip) {
    const run_job *job = argument;
    uint32_t lead = job->run->position % HR_STRIP, end = (strip + 1) * HR_STRIP - lead;
    for (uint32_t row = strip ? end - HR_STRIP : 0; row < HR_MIN(end, job->run->rows); row++)
        append_row(job, row);
}

static void append_run(const run_job *job) {
    size_t strips = hr_div_up(job->run->position % HR_STRIP + job->run->rows, HR_STRIP);
    hr_pool_run(job->cpu->pool, (uint32_t)strips, append_strip, job);
}

/* ---- Attending ----------------------------------------------------------------------------- */

static hr_partial *partial_at(const run_job *job, uint8_t *partials, size_t index) {
    return (hr_partial *)(partials + index * job->partial_bytes);
}

/* Writes a partial for each query of a block that sees the page; `partials` is the block's first.
 */
static void attend_block(const run_job *job, uint32_t kv_head, uint32_t block, uint32_t page,
                         uint8_t *partials) {
    const float *queries[HR_PAGE_QUERIES];
    uint32_t visible[HR_PAGE_QUERIES], skipped[HR_PAGE_QUERIES], start = page * HR_PAGE;
    hr_page_job work =
        hr_head_job(job->cpu, keys_at(job, page, kv_head), job->op->shape->head_size);
    work.queries = queries;
    work.visible = visible;
    work.expired = skipped;
    work.partials = partials;
    uint32_t first = block * HR_PAGE_QUERIES;
    for (uint32_t i = first; i < HR_MIN(job->queries, first + HR_PAGE_QUERIES); i++) {
        if (expired(job, i) >= start + HR_PAGE) break;
        if (sees(job, i) <= start) {
            work.partials += job->partial_bytes;
            continue;
        }
        queries[work.query_count] = hr_query(job->op, job->run->first_row + i / job->group,
                                             kv_head * job->group + i % job->group);
        skipped[work.query_count] = HR_MAX(expired(job, i), start) - start;
        visible[work.query_count++] = HR_MIN(sees(job, i) - start, HR_PAGE);
    }
    if (work.query_count) job->cpu->kernels.attend_page(&work);
}

/* Folds in a query's partial for a page, and writes its result after the last that it sees. */
static void fold(const run_job *job, uint32_t kv_head, uint32_t query, uint32_t page,
                 hr_partial *total, const hr_partial *part) {
    uint32_t first_page = expired(job, query) / HR_PAGE;
    if (page < first_page || sees(job, query) <= page * HR_PAGE) return;
    if (page == first_page)
        memcpy(total, part, job->partial_bytes);
    else
        hr_fold_partial(job->cpu, total, part, job->op->shape->head_size);
    if (sees(job, query) > (page + 1) * HR_PAGE) return;
    size_t row = query / job->group, head = kv_head * job->group + query % job->group;
    hr_finish_query(job->cpu, job->op, job->run->first_row + row, head, total);
}

static void whole_block(const void *argument, uint32_t task) {
    const run_job *job = argument;
    uint32_t kv_head = task / job->blocks, block = task % job->blocks;
    uint32_t first = block * HR_PAGE_QUERIES, count = HR_MIN(job->queries - first, HR_PAGE_QUERIES);
    _Alignas(64) uint8_t totals[HR_PAGE_QUERIES * MOST_PARTIAL_BYTES];
    _Alignas(64) uint8_t partials[HR_PAGE_QUERIES * MOST_PARTIAL_BYTES];
    for (uint32_t page = expired(job, first) / HR_PAGE;
         page * HR_PAGE < sees(job, first + count - 1); page++) {
        attend_block(job, kv_head, block, page, partials);
        for (uint32_t i = 0; i < count; i++)
            fold(job, kv_head, first + i, page, partial_at(job, totals, i),
                 partial_at(job, partials, i));
    }
}

static void one_page(const void *argument, uint32_t task) {
    const run_job *job = argument;
    uint32_t kv_heads = job->op->shape->kv_heads, block = task % job->blocks;
    uint32_t head_page = task / job->blocks;
    size_t first = (size_t)head_page * job->queries + (size_t)block * HR_PAGE_QUERIES;
    attend_block(job, head_page % kv_heads, block, job->first_page + head_page / kv_heads,
                 (uint8_t *)partial_at(job, job->partials, first));
}

static void fold_pages(const void *argument, uint32_t index) {
    const run_job *job = argument;
    size_t per_page = (size_t)job->op->shape->kv_heads * job->queries;
    for (uint32_t i = 0; i < job->pages; i++)
        fold(job, index / job->queries, index % job->queries, job->first_page + i,
             partial_at(job, job->totals, index),
             partial_at(job, job->partials, i * per_page + index));
}

static void attend_run(run_job *job, uint8_t *scratch) {
    const hr_attention_shape *shape = job->op->shape;
    hr_pool *pool = job->cpu->pool;
    if (job->op->only_appends) return;

    uint32_t per_page = shape->kv_heads * job->queries;
    if (job->queries > SPREAD_QUERIES || 2 * per_page > SPREAD_PARTIALS) {
        hr_pool_run(pool, shape->kv_heads * job->blocks, whole_block, job);
        return;
    }
    job->totals = scratch;
    job->partials = (uint8_t *)partial_at(job, scratch, per_page);
    uint32_t pages = (uint32_t)hr_div_up(sees(job, job->queries - 1), HR_PAGE);
    for (job->first_page = expired(job, 0) / HR_PAGE; job->first_page < pages;
         job->first_page += job->pages) {
        job->pages = HR_MIN(pages - job->first_page, SPREAD_PARTIALS / per_page - 1);
        hr_pool_run(pool, job->pages * shape->kv_heads * job->blocks, one_page, job);
        hr_cpu_rows(job->cpu, per_page, (size_t)job->pages * shape->head_size, fold_pages, job);
    }
}

static run_job job_for(const hr_cpu *cpu, const hr_attention *op, const hr_run *run) {
    run_job job = {.cpu = cpu,
                   .op = op,
                   .run = run,
                   .group = op->shape->heads / op->shape->kv_heads,
                   .partial_bytes = hr_partial_bytes(op->shape->head_size)};
    job.queries = run->rows * job.group;
    job.blocks = (uint32_t)hr_div_up(job.queries, HR_PAGE_QUERIES);
    return job;
}

/* A ring takes a long run in pieces, so that no row overwrites what the first of its piece sees. */
static void attend_pieces(const hr_cpu *cpu, const hr_attention *op, hr_run run, uint8_t *scratch) {
    uint32_t ring = cpu->ring_pages[op->layer], end = run.position + run.rows;
    uint32_t most = ring ? ring * HR_PAGE - op->shape->window : run.rows;
    for (; run.position < end; run.position += run.rows, run.first_row += run.rows) {
        run.rows = HR_MIN(end - run.position, most);
        run_job job = job_for(cpu, op, &run);
        append_run(&job);
        attend_run(&job, scratch);
    }
}

/* Each page is copied once the ring has all of it, and before a later one takes its place. */
static void attend_unrolled(const hr_cpu *cpu, const hr_attention *op, hr_run run, uint8_t *scratch,
                            uint8_t *unrolled) {
    run_job whole = job_for(cpu, op, &run);
    whole.unrolled = unrolled;
    uint32_t end = run.position + run.rows;
    for (uint32_t page = expired(&whole, 0) / HR_PAGE; page * HR_PAGE < end; page++) {
        hr_run piece = run;
        piece.position = HR_MAX(run.position, page * HR_PAGE);
        piece.first_row += piece.position - run.position;
        piece.rows = HR_MAX(HR_MIN(end, (page + 1) * HR_PAGE), piece.position) - piece.position;
        run_job in_ring = job_for(cpu, op, &piece);
        if (piece.rows) append_run(&in_ring);
        memcpy(keys_at(&whole, page, 0), keys_at(&in_ring, page, 0),
               hr_cpu_page_bytes(cpu, op->shape));
    }
    attend_run(&whole, scratch);
}

/* The wanted rows from the first-th on, as far as they continue one another. */
static hr_run wanted_run(const hr_batch *batch, uint32_t first) {
    const hr_run *whole = batch->runs;
    uint32_t row = batch->wanted[first], rows = 1;
    while (row >= whole->first_row + whole->rows)
        whole++;
    while (first + rows < batch->wanted_count && batch->wanted[first + rows] == row + rows &&
           row + rows < whole->first_row + whole->rows)
        rows++;
    hr_run run = *whole;
    run.position += row - whole->first_row;
    if (run.ahead) run.ahead += row - whole->first_row;
    run.first_row = first;
    run.rows = rows;
    return run;
}

void hr_cpu_attend(hr_pass *pass, const hr_attention *op) {
    size_t mark = pass->used, partial_bytes = hr_partial_bytes(op->shape->head_size);
    uint8_t *scratch = hr_pass_take(pass, SPREAD_PARTIALS * partial_bytes, 64);
    const hr_cpu *cpu = hr_cpu_of(pass);
    uint32_t ring = cpu->ring_pages[op->layer];
    size_t pages = ring && pass->batch.two_way ? ring + op->q.rows / HR_PAGE + 2 : 0;
    uint8_t *unrolled = hr_pass_take(pass, pages * hr_cpu_page_bytes(cpu, op->shape), 64);
    pass->used = mark;
    for (uint32_t i = 0, row = 0; hr_pass_live(pass) && row < op->q.rows; i++) {
        hr_run run = op->borrows ? wanted_run(&pass->batch, row) : pass->batch.runs[i];
        if (!op->shape->window) run.ahead = NULL;
        if (op->drafts) run.position = run.state->length;
        if (op->drafts && !run.position) /* it sees nothing */
            memset(hr_row(op->out, row), 0, op->out.width * sizeof(float));
        else if (ring && run.ahead)
            attend_unrolled(cpu, op, run, scratch, unrolled);
        else
            attend_pieces(cpu, op, run, scratch);
        row += run.rows;
    }
}
