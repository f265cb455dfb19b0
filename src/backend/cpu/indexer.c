/* A page holds each position's raw key, and then, in strips, the finished key of each block. A
 * block's key is made again whenever its last position is written, so cutting a sequence back, even
 * into a finished block, leaves no trace. */
#include "backend/cpu/indexer.h"

#include <string.h>

#include "quant/half.h"

enum { WINDOW = 1 << 14 }; /* blocks that are scored before the best so far are picked out */

static size_t item_bytes(const hr_cpu *cpu) {
    return cpu->halves ? sizeof(uint16_t) : sizeof(float);
}

static size_t raw_bytes(const hr_cpu *cpu, const hr_index_shape *shape) {
    return (size_t)HR_PAGE * shape->head_size * item_bytes(cpu);
}

size_t hr_index_bytes(const hr_cpu *cpu, const hr_index_shape *shape) {
    return raw_bytes(cpu, shape) + raw_bytes(cpu, shape) / shape->block;
}

static uint8_t *raw_keys(const hr_index_run *index, size_t page) {
    return index->run->state->pages[page] + index->cpu->backend.state.offset[index->op->layer];
}

static uint8_t *block_keys(const hr_index_run *index, size_t page) {
    return raw_keys(index, page) + raw_bytes(index->cpu, index->op->indexer->shape);
}

/* ---- Appending ----------------------------------------------------------------------------- */

static void put(const hr_cpu *cpu, void *items, size_t at, float value) {
    if (cpu->halves)
        ((uint16_t *)items)[at] = hr_to_f16(value);
    else
        ((float *)items)[at] = value;
}

static float get(const hr_cpu *cpu, const void *items, size_t at) {
    return cpu->halves ? hr_from_f16(((const uint16_t *)items)[at]) : ((const float *)items)[at];
}

/* It reads even the newest raw key back as stored, so that the batch makes no difference. */
static void finish_block(const hr_index_run *index, uint32_t start) {
    const hr_indexer *indexer = index->op->indexer;
    size_t size = indexer->shape->head_size, block = indexer->shape->block, at = start % HR_PAGE;
    const uint8_t *raw = raw_keys(index, start / HR_PAGE);
    float key[HR_MAX_HEAD_SIZE] = {0};
    for (size_t i = 0; i < block; i++)
        for (size_t d = 0; d < size; d++)
            key[d] += get(index->cpu, raw, (at + i) * size + d) / (float)block;
    hr_rotation by;
    hr_set_rotation(&by, index->op->shape, start);
    hr_norm_and_turn(index->cpu, index->op, key, size, indexer->k_norm, &by);
    uint8_t *keys = block_keys(index, start / HR_PAGE);
    for (size_t d = 0; d < size; d++)
        put(index->cpu, keys, hr_strip_index(size, d, at / block), key[d]);
}

void hr_index_append(const hr_index_run *index, uint32_t row, const hr_rotation *by) {
    const hr_indexer *indexer = index->op->indexer;
    uint32_t position = index->run->position + row, block = indexer->shape->block;
    size_t size = indexer->shape->head_size;
    float *queries = hr_row(indexer->q, index->run->first_row + row);
    for (size_t head = 0; head < indexer->shape->heads; head++)
        hr_norm_and_turn(index->cpu, index->op, queries + head * size, size, indexer->q_norm, by);
    const float *key = hr_row(indexer->k, index->run->first_row + row);
    uint8_t *raw = raw_keys(index, position / HR_PAGE);
    for (size_t d = 0; d < size; d++)
        put(index->cpu, raw, position % HR_PAGE * size + d, key[d]);
    if ((position + 1) % block == 0) finish_block(index, position + 1 - block);
}

/* ---- Choosing ------------------------------------------------------------------------------ */

/* A choice's scores are those of the blocks that it holds, then those of the window. */
typedef struct window_job {
    const hr_index_run *index;
    const hr_index_shape *shape;
    hr_choice *choices;
    uint32_t first; /* block */
} window_job;

hr_choice hr_take_choice(hr_pass *pass, const hr_index_shape *shape) {
    return (hr_choice){
        .blocks = hr_pass_take(pass, shape->kept_blocks * sizeof(uint32_t), sizeof(uint32_t)),
        .scores = hr_pass_take(pass, (shape->kept_blocks + WINDOW) * sizeof(float), sizeof(float))};
}

static uint32_t finished_blocks(const window_job *job, uint32_t row) {
    return (job->index->run->position + row + 1) / job->shape->block;
}

/* The blocks, from `first` on, that a row has to score: none if it can keep all. */
static uint32_t contenders(const window_job *job, uint32_t row, uint32_t first, uint32_t most) {
    uint32_t blocks = finished_blocks(job, row);
    return blocks <= HR_MAX(job->shape->kept_blocks, first) ? 0 : HR_MIN(blocks - first, most);
}

static void score_page(const void *argument, uint32_t task) {
    const window_job *job = argument;
    const hr_index_run *index = job->index;
    uint32_t per_page = HR_PAGE / job->shape->block, at = task * per_page;
    size_t page = (job->first + at) / per_page;
    bool is_last = !contenders(job, index->run->rows - 1, job->first + at + per_page, 1);
    for (uint32_t row = 0; row < index->run->rows; row++) {
        hr_index_job work = {.keys = block_keys(index, page),
                             .next_keys = block_keys(index, page + !is_last),
                             .halves = index->cpu->halves,
                             .head_size = job->shape->head_size,
                             .heads = job->shape->heads,
                             .blocks = contenders(job, row, job->first + at, per_page),
                             .queries = hr_row(index->op->indexer->q, index->run->first_row + row),
                             .scores = job->choices[row].scores + job->choices[row].count + at};
        index->cpu->kernels.score_blocks(&work);
    }
}

/* The bits of the rank-th largest score, found a digit at a time; scores are not negative, so their
 * bits order them. Leaves in *rank how many of that very score are among the largest. */
static uint32_t threshold(const float *scores, uint32_t count, uint32_t *rank) {
    enum { DIGIT = 11, DIGITS = 1 << DIGIT };
    uint32_t found = 0;
    for (int shift = 2 * DIGIT; shift >= 0; shift -= DIGIT) {
        uint32_t tally[DIGITS] = {0}, digit = DIGITS - 1;
        for (uint32_t i = 0; i < count; i++) {
            uint32_t past = (hr_float_bits(scores[i]) - found) >> shift;
            if (past < DIGITS) tally[past]++;
        }
        for (; tally[digit] < *rank; digit--)
            *rank -= tally[digit];
        found += digit << shift;
    }
    return found;
}

/* Ties go to the earlier block. */
static void keep_best(const void *argument, uint32_t row) {
    const window_job *job = argument;
    const hr_index_run *index = job->index;
    hr_choice *choice = &job->choices[row];
    uint32_t held = choice->count, count = held + contenders(job, row, job->first, WINDOW);
    if (count == held) return;
    if (!index->cpu->kernels.finite(choice->scores, count)) /* for the layer's check to find */
        *hr_row(index->op->q, index->run->first_row + row) = NAN;
    uint32_t ties = HR_MIN(count, job->shape->kept_blocks);
    uint32_t least = threshold(choice->scores, count, &ties), kept = 0;
    for (uint32_t i = 0; i < count; i++) {
        uint32_t bits = hr_float_bits(choice->scores[i]);
        if (bits < least || (bits == least && !ties)) continue;
        ties -= bits == least;
        choice->scores[kept] = choice->scores[i];
        choice->blocks[kept++] = i < held ? choice->blocks[i] : job->first + i - held;
    }
    choice->count = kept;
}

void hr_index_choose(const hr_index_run *index, hr_choice *choices) {
    window_job job = {index, index->op->indexer->shape, choices, 0};
    uint32_t rows = index->run->rows;
    for (uint32_t row = 0; row < rows; row++) {
        choices[row].count = contenders(&job, row, 0, 1) ? 0 : finished_blocks(&job, row);
        for (uint32_t i = 0; i < choices[row].count; i++)
            choices[row].blocks[i] = i;
    }
    for (uint32_t blocks; (blocks = contenders(&job, rows - 1, job.first, WINDOW));
         job.first += WINDOW) {
        uint32_t pages = (uint32_t)hr_div_up(blocks, HR_PAGE / job.shape->block);
        hr_pool_run(index->cpu->pool, pages, score_page, &job);
        hr_pool_run(index->cpu->pool, rows, keep_best, &job);
    }
}
