/* The CPU's ops for towers. */
#ifndef HR_CPU_TOWERS_OPS_H
#define HR_CPU_TOWERS_OPS_H

#include "backend/cpu/cpu.h"
#include "backend/towers.h"

extern const hr_tower_ops hr_cpu_tower_ops;

void hr_cpu_linear(hr_pass *pass, const hr_linear *op);

void hr_cpu_add_positions(hr_pass *pass, hr_buffer patches, hr_buffer across, hr_buffer down);
void hr_cpu_attend_grid(hr_pass *pass, const hr_grid_attention *op);
void hr_cpu_pool_grid(hr_pass *pass, const hr_pooling *op);

void hr_cpu_subsample(hr_pass *pass, const hr_subsampling *op);
void hr_cpu_attend_recent(hr_pass *pass, const hr_recent_attention *op);
void hr_cpu_convolve_gated(hr_pass *pass, const hr_weight *filters, hr_buffer rows, hr_buffer out);

#endif
