#include "shrink/ridge.h"

#include <string.h>

/* As shares of the mean square of a. Below the last, sums in f32 are too coarse. */
static const double ridges[] = {100, 10, 1, 0.3, 0.1, 0.03, 0.01, 1e-3, 1e-4};

size_t hr_sums_bytes(uint32_t inputs, uint32_t outputs) {
    return ((size_t)inputs + outputs) * inputs * sizeof(float);
}

static hr_buffer all_of(const hr_sums *sums) {
    return (hr_buffer){(uint8_t *)sums->values, sums->inputs + sums->outputs, sums->inputs};
}

static hr_buffer squares_of(const hr_sums *sums) {
    return hr_buffer_rows(all_of(sums), 0, sums->inputs);
}

static hr_buffer crosses_of(const hr_sums *sums) {
    return hr_buffer_rows(all_of(sums), sums->inputs, sums->outputs);
}

/* out = left right', or with `add`, out += that. Kernels may read a little past `right`. */
static void multiply(hr_pass *pass, hr_buffer left, hr_buffer right, hr_buffer out, bool add) {
    hr_weight weight = {.matrix = {{HR_F32, HR_F32, right.rows, right.width}, {right.address}}};
    pass->backend->project(pass, &(hr_input){.rows = left}, &(hr_projection){&weight, out, 1, add},
                           1);
}

void hr_sums_add(hr_pass *pass, hr_sums *sums, hr_buffer pairs) {
    multiply(pass, pairs, hr_buffer_rows(pairs, 0, sums->inputs), all_of(sums), true);
    const float *r = hr_host_floats(hr_buffer_rows(pairs, sums->inputs, sums->outputs));
    for (size_t i = 0; hr_pass_live(pass) && i < (size_t)sums->outputs * pairs.width; i++)
        sums->error += (double)r[i] * r[i];
}

/* |r|^2 - |r - W a|^2 = 2 r'W a - a'W'W a, and both terms follow from the sums. */
double hr_ridge_gain(hr_pass *pass, const hr_sums *sums, hr_buffer w) {
    size_t mark = pass->used;
    hr_buffer reached = hr_pass_buffer(pass, w.rows, w.width);
    multiply(pass, w, squares_of(sums), reached, false);
    pass->used = mark;
    if (!hr_pass_live(pass)) return 0;
    const float *crosses = hr_host_floats(crosses_of(sums));
    double gain = 0;
    for (size_t i = 0; i < (size_t)w.rows * w.width; i++)
        gain += hr_host_floats(w)[i] * (2.0 * crosses[i] - hr_host_floats(reached)[i]);
    return gain;
}

/* Gauss-Jordan in place. A positive definite matrix needs no pivoting; false for any other. */
static bool invert(double *matrix, size_t n) {
    for (size_t k = 0; k < n; k++) {
        double *pivot_row = matrix + k * n, pivot = pivot_row[k];
        if (!(pivot > 0)) return false;
        pivot_row[k] = 1;
        for (size_t i = 0; i < n; i++)
            pivot_row[i] /= pivot;
        for (double *row = matrix; row < matrix + n * n; row += n) {
            if (row == pivot_row) continue;
            double factor = row[k];
            row[k] = 0;
            for (size_t i = 0; i < n; i++)
                row[i] -= factor * pivot_row[i];
        }
    }
    return true;
}

static bool invert_squares(const hr_sums *sums, double ridge, double *scratch, float *inverse) {
    size_t n = sums->inputs;
    double trace = 0;
    for (size_t i = 0; i < n * n; i++)
        scratch[i] = sums->values[i];
    for (size_t i = 0; i < n; i++)
        trace += scratch[i * n + i];
    for (size_t i = 0; i < n; i++)
        scratch[i * n + i] += ridge * trace / (double)n;
    if (!invert(scratch, n)) return false;
    for (size_t i = 0; i < n * n; i++)
        inverse[i] = (float)scratch[i];
    return true;
}

double hr_ridge_fit(hr_pass *pass, const hr_sums *fitted, const hr_sums *held_out, hr_buffer w) {
    size_t mark = pass->used, n = fitted->inputs;
    hr_buffer inverse = hr_pass_buffer(pass, w.width, w.width);
    hr_buffer trial = hr_pass_buffer(pass, w.rows, w.width);
    double *scratch = hr_pass_take(pass, n * n * sizeof *scratch, sizeof *scratch), best = 0;
    for (size_t i = 0; i < HR_COUNT(ridges); i++) {
        if (hr_pass_live(pass) &&
            !invert_squares(fitted, ridges[i], scratch, hr_host_floats(inverse)))
            break;
        multiply(pass, crosses_of(fitted), inverse, trial, false);
        double gain = hr_ridge_gain(pass, held_out, trial);
        if (!(gain > best)) break; /* from here on it only fits noise */
        best = gain;
        memcpy(w.address, trial.address, w.rows * n * sizeof(float));
    }
    pass->used = mark;
    return best;
}
