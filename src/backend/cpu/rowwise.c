/* The ops that work on each row of a buffer by itself, without a matrix. */
#include <string.h>

#include "backend/cpu/cpu.h"

enum { PIECE = 1024 };

typedef struct norm_job {
    const hr_cpu *cpu;
    const hr_norm *op;
} norm_job;

static void norm_row(const void *argument, uint32_t row) {
    const norm_job *job = argument;
    const hr_norm *op = job->op;
    const hr_kernels *kernels = &job->cpu->kernels;
    const float *x = hr_row(op->rows, row), *weight = hr_floats(op->weight);
    float *out = hr_row(op->out, row), scale = op->scale * (op->gain ? *hr_floats(op->gain) : 1);
    float by = hr_inverse_rms(job->cpu, x, op->rows.width, op->epsilon);
    if (!op->add) {
        kernels->scale(out, x, by * scale, weight, op->rows.width);
        return;
    }
    for (size_t at = 0; at < op->rows.width; at += PIECE) {
        size_t n = HR_MIN(op->rows.width - at, PIECE);
        _Alignas(64) float normed[PIECE];
        kernels->scale(normed, x + at, by, weight + at, n);
        kernels->mix(out + at, scale, normed, scale, n);
    }
}

void hr_cpu_norm(hr_pass *pass, const hr_norm *op) {
    const hr_cpu *cpu = hr_cpu_of(pass);
    if (hr_pass_live(pass))
        hr_cpu_rows(cpu, op->rows.rows, op->rows.width, norm_row, &(norm_job){cpu, op});
}

void hr_cpu_columns(hr_pass *pass, hr_buffer to, uint32_t to_column, hr_buffer from,
                    uint32_t from_column, uint32_t count) {
    for (uint32_t row = 0; hr_pass_live(pass) && row < to.rows; row++)
        memcpy(hr_row(to, row) + to_column, hr_row(from, row) + from_column, count * sizeof(float));
}

typedef struct cap_job {
    const hr_cpu *cpu;
    float *values;
    size_t count;
    float limit;
} cap_job;

static void cap_piece(const void *argument, uint32_t piece) {
    const cap_job *job = argument;
    size_t at = (size_t)piece * PIECE;
    job->cpu->kernels.soft_cap(job->values + at, job->values + at, job->limit,
                               HR_MIN(job->count - at, PIECE));
}

void hr_cpu_cap(hr_pass *pass, hr_buffer rows, float limit) {
    if (!hr_pass_live(pass)) return;
    cap_job job = {hr_cpu_of(pass), hr_row(rows, 0), (size_t)rows.rows * rows.width, limit};
    hr_cpu_rows(job.cpu, (uint32_t)hr_div_up(job.count, PIECE), PIECE, cap_piece, &job);
}
