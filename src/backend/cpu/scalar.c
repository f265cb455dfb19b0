/* Every kernel in plain C: the definition that the fast ones are tested against. */
#include <math.h>
#include <string.h>

#include "backend/cpu/page.h"
#include "quant/half.h"

static void quantise_block(hr_form form, const float *x, uint8_t *out) {
    uint32_t largest_bits = 0; /* compared as integers, a NaN is the largest */
    for (size_t e = 0; e < form.block; e++)
        largest_bits = HR_MAX(largest_bits, hr_float_bits(fabsf(x[e])));
    float largest = hr_float_from_bits(largest_bits);
    bool usable = largest >= HR_LEAST_MAGNITUDE && largest <= HR_MOST_MAGNITUDE;

    hr_record record = {largest / 127, 0};
    hr_group_sums sums = {0};
    int8_t *values = (int8_t *)out + hr_record_head(form.block);
    for (size_t e = 0; e < form.block; e++) {
        int value = usable ? (int)rintf(x[e] * (127 / largest)) : 0;
        values[hr_stored_index(form, e)] = (int8_t)value;
        record.sum += value;
        sums.of16[e / 16] = (int16_t)(sums.of16[e / 16] + value);
        sums.of32[e / 32] = (int16_t)(sums.of32[e / 32] + value);
    }
    memcpy(out, &record, sizeof record);
    memcpy(out + sizeof record, &sums, hr_record_head(form.block) - sizeof record);
}

static void quantise(hr_form form, const float *x, size_t n, uint8_t *records) {
    for (size_t at = 0; at < n; at += form.block)
        quantise_block(form, x + at, records + hr_form_bytes(form, at));
}

static float add_block(float total, const hr_block *block, bool has_min, hr_form form,
                       const uint8_t *record) {
    const int8_t *values = (const int8_t *)record + hr_record_head(form.block);
    int32_t products = 0, minimums = 0;
    for (size_t e = 0; e < form.block; e++) {
        int32_t value = (int32_t)values[form.interleave == 1 ? e : hr_stored_index(form, e)];
        products += block->scale[e / HR_GROUP] * block->code[e] * value;
        if (has_min) minimums += block->min[e / HR_GROUP] * value;
    }
    float t = block->d * (float)products;
    if (has_min) t = fmaf(block->m, (float)minimums, t);
    return fmaf(t, ((const hr_record *)record)->scale, total);
}

static void integer_product(const hr_product *job) {
    const hr_type_info *type = &hr_types[job->matrix->layout.type];
    hr_form form = hr_input_form(job->matrix->layout.type);
    for (size_t r = 0; r < job->rows; r++) {
        float totals[HR_PRODUCT_INPUTS] = {0};
        for (size_t at = 0; at < job->matrix->layout.cols; at += form.block) {
            hr_block block;
            type->unpack(job->matrix, job->first_row + r, at / form.block, &block);
            for (size_t i = 0; i < job->input_count; i++)
                totals[i] = add_block(totals[i], &block, type->has_min, form,
                                      job->inputs[i] + hr_form_bytes(form, at));
        }
        for (size_t i = 0; i < job->input_count; i++)
            job->out[i * job->out_stride + r] = totals[i];
    }
}

static float dot(const float *x, const float *y, size_t n) {
    double sum = 0;
    for (size_t i = 0; i < n; i++)
        sum += (double)x[i] * y[i];
    return (float)sum;
}

/* Decodes the columns of a row from `at`, a multiple of HR_FP8_TILE, to the end of that tile. */
static size_t decode_tile(const hr_matrix *matrix, size_t row, size_t at, float *out) {
    const hr_layout *layout = &matrix->layout;
    hr_matrix tile = {*layout, {NULL}};
    tile.layout.rows = 1;
    tile.layout.cols = (uint32_t)HR_MIN(layout->cols - at, HR_FP8_TILE);
    tile.plane[HR_CODES] = matrix->plane[HR_CODES] + row * hr_row_bytes(layout, HR_CODES) +
                           at * hr_types[layout->type].bytes;
    if (layout->type == HR_FP8)
        tile.plane[HR_SCALES] = matrix->plane[HR_SCALES] +
                                row / HR_FP8_TILE * hr_row_bytes(layout, HR_SCALES) +
                                at / HR_FP8_TILE * hr_types[layout->scale_type].bytes;
    hr_decode_row(&tile, 0, out);
    return tile.layout.cols;
}

static void float_product(const hr_product *job) {
    for (size_t r = 0; r < job->rows; r++) {
        double totals[HR_PRODUCT_INPUTS] = {0};
        for (size_t at = 0; at < job->matrix->layout.cols; at += HR_FP8_TILE) {
            float weights[HR_FP8_TILE];
            size_t n = decode_tile(job->matrix, job->first_row + r, at, weights);
            for (size_t i = 0; i < job->input_count; i++)
                totals[i] += dot(weights, (const float *)job->inputs[i] + at, n);
        }
        for (size_t i = 0; i < job->input_count; i++)
            job->out[i * job->out_stride + r] = (float)totals[i];
    }
}

static void product(const hr_kernels *kernels, const hr_product *job) {
    (void)kernels;
    if (hr_type_is_float(job->matrix->layout.type))
        float_product(job);
    else
        integer_product(job);
}

static float item(bool halves, const void *items, size_t index) {
    return halves ? hr_from_f16(((const uint16_t *)items)[index]) : ((const float *)items)[index];
}

static void attend_query(const hr_page_job *job, const float *query, size_t first, size_t visible,
                         hr_partial *out) {
    float scores[HR_PAGE];
    out->max = -INFINITY;
    for (size_t p = first; p < visible; p++) {
        scores[p] = 0;
        for (size_t d = 0; d < job->head_size; d++)
            scores[p] += query[d] * hr_key_at(job->types.keys, job->keys, job->head_size, p, d);
        out->max = fmaxf(out->max, scores[p]);
    }
    size_t width = hr_round_up(job->head_size, HR_STRIP);
    out->sum = 0;
    memset(out->values, 0, width * sizeof(float));
    for (size_t p = first; p < visible; p++) {
        float weight = expf(scores[p] - out->max);
        out->sum += weight;
        for (size_t d = 0; d < width; d++)
            out->values[d] += weight * hr_value_at(job->types.values, job->values, p, d);
    }
}

static void attend_page(const hr_page_job *job) {
    for (size_t i = 0; i < job->query_count; i++)
        attend_query(job, job->queries[i], job->expired ? job->expired[i] : 0, job->visible[i],
                     (hr_partial *)(job->partials + i * hr_partial_bytes(job->head_size)));
}

static void delta_column(const hr_delta_job *job, float *column, float *v, size_t width) {
    size_t keys = job->key_size;
    float s[HR_MAX_STRIP_ROWS];
    for (size_t r = 0; r < keys; r++)
        s[r] = column[r * HR_STRIP];
    for (size_t t = 0; t < job->tokens; t++, v += width) {
        const float *q = job->q + t * keys, *k = job->k + t * keys;
        float recalled = 0, out = 0;
        for (size_t r = 0; r < keys; r++) {
            s[r] *= job->decay[t];
            recalled += s[r] * k[r];
        }
        float change = job->beta[t] * (*v - recalled);
        for (size_t r = 0; r < keys; r++) {
            s[r] += k[r] * change;
            out += s[r] * q[r];
            if (t + job->tentative < job->tokens) column[r * HR_STRIP] = s[r];
        }
        *v = out;
    }
}

static void score_blocks(const hr_index_job *job) {
    for (size_t block = 0; block < job->blocks; block++) {
        job->scores[block] = 0;
        for (size_t head = 0; head < job->heads; head++) {
            float sum = 0;
            for (size_t d = 0; d < job->head_size; d++)
                sum += job->queries[head * job->head_size + d] *
                       item(job->halves, job->keys, hr_strip_index(job->head_size, d, block));
            job->scores[block] += sum < 0 ? 0 : sum;
        }
    }
}

static void attend_rows(const hr_gather_job *job) {
    for (size_t i = 0; i < job->query_count; i++) {
        hr_partial *out = (hr_partial *)(job->partials + i * hr_partial_bytes(job->width));
        float scores[HR_PAGE] = {0};
        memset(out, 0, hr_partial_bytes(job->width));
        out->max = -INFINITY;
        for (size_t p = 0; p < job->count; p++) {
            for (size_t d = 0; d < job->width; d++)
                scores[p] += job->queries[i * job->width + d] * item(job->halves, job->rows[p], d);
            out->max = fmaxf(out->max, scores[p]);
        }
        for (size_t p = 0; p < job->count; p++) {
            float weight = expf(scores[p] - out->max);
            out->sum += weight;
            for (size_t d = 0; d < job->width; d++)
                out->values[d] += weight * item(job->halves, job->rows[p], job->width + d);
        }
    }
}

static void delta_steps(const hr_delta_job *job) {
    size_t width = hr_round_up(job->value_size, HR_STRIP);
    for (size_t c = 0; c < width; c++)
        delta_column(job, job->state + hr_strip_index(job->key_size, 0, c), job->v + c, width);
}

static void to_strip(const hr_matrix *matrix, size_t first_row, float *strip) {
    const hr_layout *layout = &matrix->layout;
    memset(strip, 0, hr_round_up(layout->cols, HR_TILE_STEP) * HR_STRIP * sizeof *strip);
    size_t stride = hr_row_bytes(layout, HR_CODES), item_bytes = stride / layout->cols;
    hr_matrix one = {.layout = {layout->type, layout->scale_type, 1, 1}};
    for (size_t r = 0; r < HR_STRIP; r++)
        for (size_t c = 0; c < layout->cols; c++) {
            one.plane[HR_CODES] = matrix->plane[HR_CODES] +
                                  HR_MIN(first_row + r, layout->rows - 1) * stride + c * item_bytes;
            hr_decode_row(&one, 0, &strip[c * HR_STRIP + r]);
        }
}

static void multiply_tile(const hr_tile_job *job) {
    for (size_t i = 0; i < HR_TILE_INPUTS; i++)
        for (size_t r = 0; r < HR_STRIP; r++) {
            float *out = job->out + i * job->out_stride + r, sum = job->continues ? *out : 0;
            for (size_t c = 0; c < job->depth; c++)
                sum = fmaf(job->inputs[hr_tile_index(i, c)], job->strip[c * HR_STRIP + r], sum);
            *out = sum;
        }
}

static void clamp(float *x, float low, float high, size_t n) {
    for (size_t i = 0; i < n; i++)
        x[i] = x[i] > high ? high : x[i] < low ? low : x[i];
}

static void scale(float *out, const float *x, float by, const float *weight, size_t n) {
    for (size_t i = 0; i < n; i++)
        out[i] = weight ? x[i] * by * weight[i] : x[i] * by;
}

static void mix(float *y, float a, const float *x, float b, size_t n) {
    for (size_t i = 0; i < n; i++)
        y[i] = a * y[i] + b * x[i];
}

static float sigmoid(float x) {
    return 1 / (1 + expf(-x));
}

static void silu_gate(float *out, const float *gate, const float *x, size_t n) {
    for (size_t i = 0; i < n; i++)
        out[i] = gate[i] * sigmoid(gate[i]) * x[i];
}

/* 1 + tanh(y) is twice the sigmoid of 2y, which keeps its digits for a negative y. */
static void gelu_gate(float *out, const float *gate, const float *x, size_t n) {
    for (size_t i = 0; i < n; i++) {
        float g = gate[i];
        out[i] = g * sigmoid(g * fmaf(g * g, 2 * 0.79788456F * 0.044715F, 2 * 0.79788456F)) * x[i];
    }
}

static void soft_cap(float *out, const float *x, float limit, size_t n) {
    for (size_t i = 0; i < n; i++)
        out[i] = limit * tanhf(x[i] / limit);
}

static void sigmoid_gate(float *out, const float *gate, const float *x, size_t n) {
    for (size_t i = 0; i < n; i++)
        out[i] = sigmoid(gate[i]) * x[i];
}

static void to_halves(uint16_t *out, const float *x, size_t n) {
    for (size_t i = 0; i < n; i++)
        out[i] = hr_to_f16(x[i]);
}

static bool all_finite(const float *x, size_t n) {
    for (size_t i = 0; i < n; i++)
        if (!isfinite(x[i])) return false;
    return true;
}

static void convolve(float *out, const float *const *x, const float *weights, size_t stride,
                     size_t taps, size_t n) {
    for (size_t i = 0; i < n; i++) {
        float sum = 0;
        for (size_t j = 0; j < taps; j++)
            sum += x[j][i] * weights[j * stride + i];
        out[i] = sum * sigmoid(sum);
    }
}

void hr_scalar_kernels(hr_kernels *kernels) {
    *kernels = (hr_kernels){.quantise = quantise,
                            .attend_page = attend_page,
                            .score_blocks = score_blocks,
                            .attend_rows = attend_rows,
                            .delta_steps = delta_steps,
                            .to_strip = to_strip,
                            .multiply_tile = multiply_tile,
                            .clamp = clamp,
                            .dot = dot,
                            .scale = scale,
                            .mix = mix,
                            .silu_gate = silu_gate,
                            .gelu_gate = gelu_gate,
                            .soft_cap = soft_cap,
                            .sigmoid_gate = sigmoid_gate,
                            .to_halves = to_halves,
                            .finite = all_finite,
                            .convolve = convolve};
    for (hr_type type = 0; type < HR_TYPE_COUNT; type++)
        kernels->product[type] = product;
}
