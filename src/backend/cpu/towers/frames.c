/* The ops along the frames of a sound. */
#include <string.h>

#include "backend/cpu/towers/ops.h"

/* ---- Subsampling: each place's surroundings are gathered into a row, for a plain product ----- */

enum { SIDE = 3, AREA = SIDE * SIDE, TIMES_AT_ONCE = 24, PIECE = 1024 };

typedef struct subsample_job {
    const hr_cpu *cpu;
    const hr_subsampling *op;
    size_t channels, bins, out_bins;
    size_t first_time;
    hr_buffer gathered, filtered; /* a row for each place, from that time on */
} subsample_job;

static void gather_place(const void *argument, uint32_t place) {
    const subsample_job *job = argument;
    bool last = job->op->shape->channels_last;
    float *out = memset(hr_row(job->gathered, place), 0, job->gathered.width * sizeof *out);
    for (size_t tap = 0; tap < AREA; tap++) {
        /* One before the first wraps around, and so is outside too. */
        size_t time = 2 * (job->first_time + place / job->out_bins) + tap / SIDE - 1;
        size_t bin = 2 * (place % job->out_bins) + tap % SIDE - 1;
        if (time >= job->op->rows.rows || bin >= job->bins) continue;
        const float *x = hr_row(job->op->rows, time) + bin * job->channels;
        float *to = out + tap * (last ? job->channels : 1);
        for (size_t c = 0, step = last ? 1 : AREA; c < job->channels; c++)
            to[c * step] = x[c];
    }
}

static void norm_place(const void *argument, uint32_t place) {
    const subsample_job *job = argument;
    size_t n = job->filtered.width;
    float *x = hr_row(job->filtered, place), sum = 0;
    for (size_t c = 0; c < n; c++)
        sum += x[c];
    for (size_t c = 0; c < n; c++)
        x[c] -= sum / (float)n;
    job->cpu->kernels.scale(x, x, hr_inverse_rms(job->cpu, x, n, job->op->shape->epsilon),
                            hr_floats(job->op->norm), n);
    job->cpu->kernels.clamp(x, 0, INFINITY, n);
}

void hr_cpu_subsample(hr_pass *pass, const hr_subsampling *op) {
    const hr_layout *filters = &op->filters->matrix.layout;
    subsample_job job = {.cpu = hr_cpu_of(pass), .op = op, .channels = filters->cols / AREA};
    job.bins = op->rows.width / job.channels;
    job.out_bins = op->out.width / filters->rows;
    for (uint32_t time = 0; time < op->out.rows; time += TIMES_AT_ONCE) {
        size_t mark = pass->used;
        uint32_t times = HR_MIN(op->out.rows - time, TIMES_AT_ONCE);
        uint32_t places = times * (uint32_t)job.out_bins;
        job.first_time = time;
        job.gathered = hr_pass_buffer(pass, places, filters->cols);
        job.filtered =
            (hr_buffer){hr_buffer_rows(op->out, time, times).address, places, filters->rows};
        if (hr_pass_live(pass)) hr_cpu_rows(job.cpu, places, filters->cols, gather_place, &job);
        hr_cpu_linear(pass, &(hr_linear){.weights = &(hr_linear_weights){.matrix = op->filters},
                                         .rows = job.gathered,
                                         .out = job.filtered});
        if (hr_pass_live(pass)) hr_cpu_rows(job.cpu, places, filters->rows, norm_place, &job);
        pass->used = mark;
    }
}

/* ---- Attention ----------------------------------------------------------------------------- */

typedef struct recent_job {
    const hr_kernels *kernels;
    const hr_recent_attention *op;
} recent_job;

static void attend_head(const recent_job *job, size_t frame, size_t at) {
    const hr_recent_attention *op = job->op;
    const hr_kernels *kernels = job->kernels;
    size_t size = op->shape->head_size, seen = HR_MIN(frame + 1, op->shape->reach);
    float *q = hr_row(op->q, frame) + at, scores[HR_MAX_REACH], max = -INFINITY, sum = 0;
    kernels->scale(q, q, op->q_scale, hr_floats(op->q_gains), size);
    for (size_t back = 0; back < seen; back++)
        scores[back] = op->k_scale * kernels->dot(q, hr_row(op->k, frame - back) + at, size) +
                       kernels->dot(q, hr_row(op->distances, back) + at, size);
    kernels->soft_cap(scores, scores, op->shape->score_cap, seen);
    for (size_t back = 0; back < seen; back++)
        max = HR_MAX(max, scores[back]);
    for (size_t back = 0; back < seen; back++)
        sum += scores[back] = expf(scores[back] - max);
    for (size_t back = 0; back < seen; back++)
        kernels->mix(q, back ? 1 : 0, hr_row(op->v, frame - back) + at, scores[back] / sum, size);
}

static void attend_frame(const void *argument, uint32_t frame) {
    const recent_job *job = argument;
    for (size_t at = 0; at < job->op->q.width; at += job->op->shape->head_size)
        attend_head(job, frame, at);
}

void hr_cpu_attend_recent(hr_pass *pass, const hr_recent_attention *op) {
    const hr_cpu *cpu = hr_cpu_of(pass);
    if (hr_pass_live(pass))
        hr_cpu_rows(cpu, op->q.rows, (size_t)op->q.width * op->shape->reach, attend_frame,
                    &(recent_job){&cpu->kernels, op});
}

/* ---- The gated convolution ----------------------------------------------------------------- */

typedef struct convolve_job {
    const hr_kernels *kernels;
    const hr_weight *filters;
    hr_buffer rows, out;
} convolve_job;

static void gate_frame(const void *argument, uint32_t frame) {
    const convolve_job *job = argument;
    float *x = hr_row(job->rows, frame);
    job->kernels->sigmoid_gate(x, x + job->out.width, x, job->out.width);
}

static void convolve_frame(const void *argument, uint32_t frame) {
    const convolve_job *job = argument;
    size_t taps = job->filters->matrix.layout.rows, width = job->out.width;
    float *out = memset(hr_row(job->out, frame), 0, width * sizeof *out);
    for (size_t back = 0; back < HR_MIN(taps, frame + 1); back++)
        for (size_t at = 0; at < width; at += PIECE) {
            size_t n = HR_MIN(width - at, PIECE);
            _Alignas(64) float term[PIECE];
            job->kernels->scale(term, hr_row(job->rows, frame - back) + at, 1,
                                hr_floats(job->filters) + (taps - 1 - back) * width + at, n);
            job->kernels->mix(out + at, 1, term, 1, n);
        }
}

void hr_cpu_convolve_gated(hr_pass *pass, const hr_weight *filters, hr_buffer rows, hr_buffer out) {
    const hr_cpu *cpu = hr_cpu_of(pass);
    convolve_job job = {&cpu->kernels, filters, rows, out};
    if (!hr_pass_live(pass)) return;
    hr_cpu_rows(cpu, out.rows, rows.width, gate_frame, &job);
    hr_cpu_rows(cpu, out.rows, (size_t)out.width * filters->matrix.layout.rows, convolve_frame,
                &job);
}
