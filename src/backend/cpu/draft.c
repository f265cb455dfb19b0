/* The ops that only drafters need. A sequence's last hidden rows lie in a ring, by position. */
#include <string.h>

#include "backend/cpu/cpu.h"

static float *ring_row(const hr_cpu *cpu, const hr_run *run, uint32_t position, uint32_t width) {
    return (float *)(run->state->recurrent + cpu->hidden_offset) +
           (size_t)(position % hr_hidden_ring_rows(cpu->draft)) * width;
}

void hr_cpu_keep_hidden(hr_pass *pass, hr_buffer rows, bool wanted_only) {
    const hr_run *run = pass->batch.runs;
    for (uint32_t i = 0; hr_pass_live(pass) && i < rows.rows; i++) {
        uint32_t row = wanted_only ? pass->batch.wanted[i] : i;
        while (row >= run->first_row + run->rows)
            run++;
        memcpy(ring_row(hr_cpu_of(pass), run, run->position + row - run->first_row, rows.width),
               hr_row(rows, i), rows.width * sizeof(float));
    }
}

void hr_cpu_hidden_before(hr_pass *pass, hr_buffer rows, hr_buffer out) {
    size_t bytes = out.width * sizeof(float);
    for (uint32_t i = 0; hr_pass_live(pass) && i < pass->batch.run_count; i++) {
        const hr_run *run = &pass->batch.runs[i];
        float *first = hr_row(out, run->first_row);
        if (run->position)
            memcpy(first, ring_row(hr_cpu_of(pass), run, run->position - 1, out.width), bytes);
        else
            memset(first, 0, bytes);
        if (run->rows > 1)
            memcpy(first + out.width, hr_row(rows, run->first_row), (run->rows - 1) * bytes);
    }
}

typedef struct shortlist_job {
    const hr_cpu *cpu;
    const hr_shortlist *op;
    const hr_operand *operand;
    hr_buffer common, others; /* logits */
} shortlist_job;

static void score_other(const void *argument, uint32_t index) {
    const shortlist_job *job = argument;
    for (size_t row = 0; row < job->others.rows; row++) {
        const uint8_t *input = job->operand->rows + row * job->operand->stride;
        hr_run_product(&job->cpu->kernels,
                       &(hr_product){&job->op->head->matrix, (size_t)job->op->others[index], 1,
                                     &input, 1, hr_row(job->others, row) + index, 1});
    }
}

static void choose(const void *argument, uint32_t row) {
    const shortlist_job *job = argument;
    const hr_shortlist *op = job->op;
    const float *common = hr_row(job->common, row), *others = hr_row(job->others, row);
    size_t count = job->common.width + op->other_count;
    float best = -INFINITY, sum = 0;
    hr_token token = 0;
    for (size_t i = 0; i < count; i++) {
        bool is_common = i < job->common.width;
        float logit = is_common ? common[i] : others[i - job->common.width];
        if (logit > best) {
            sum = sum * expf(best - logit) + 1;
            best = logit;
            token = is_common ? (hr_token)i : op->others[i - job->common.width];
        } else if (logit > best - 12) { /* the rest add up to little */
            sum += expf(logit - best);
        }
    }
    op->guesses[row] = (hr_guessed){token, 1 / sum};
}

void hr_cpu_likeliest(hr_pass *pass, const hr_shortlist *op) {
    size_t mark = pass->used;
    uint32_t rows = op->input.rows.rows;
    hr_matrix common = op->head->matrix;
    common.layout.rows = HR_MIN(common.layout.rows, HR_COMMON_TOKENS);
    hr_operands operands = {0};
    shortlist_job job = {.cpu = hr_cpu_of(pass), .op = op};
    job.operand = hr_operand_for(pass, &operands, &common.layout, rows);
    job.common = hr_pass_buffer(pass, rows, common.layout.rows);
    job.others = hr_pass_buffer(pass, rows, HR_MOST_OTHER_TOKENS);
    pass->used = mark;
    if (!hr_pass_live(pass)) return;

    hr_cpu_fill(job.cpu, &op->input, &operands);
    hr_cpu_multiply(
        job.cpu, &(hr_multiply){.matrix = &common, .operand = job.operand, .out = job.common}, 1);
    hr_cpu_rows(job.cpu, op->other_count, common.layout.cols, score_other, &job);
    hr_cpu_rows(job.cpu, rows, common.layout.rows, choose, &job);
}
