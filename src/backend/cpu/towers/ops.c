#include "backend/cpu/towers/ops.h"

typedef struct add_job {
    const hr_kernels *kernels;
    hr_buffer to, rows;
    float scale;
} add_job;

static void add_row(const void *argument, uint32_t row) {
    const add_job *job = argument;
    job->kernels->mix(hr_row(job->to, row), 1, hr_row(job->rows, row), job->scale, job->to.width);
}

static void add(hr_pass *pass, hr_buffer to, hr_buffer rows, float scale) {
    const hr_cpu *cpu = hr_cpu_of(pass);
    if (hr_pass_live(pass))
        hr_cpu_rows(cpu, to.rows, to.width, add_row, &(add_job){&cpu->kernels, to, rows, scale});
}

const hr_tower_ops hr_cpu_tower_ops = {.linear = hr_cpu_linear,
                                       .add = add,
                                       .add_positions = hr_cpu_add_positions,
                                       .attend_grid = hr_cpu_attend_grid,
                                       .pool = hr_cpu_pool_grid,
                                       .subsample = hr_cpu_subsample,
                                       .attend_recent = hr_cpu_attend_recent,
                                       .convolve_gated = hr_cpu_convolve_gated};
