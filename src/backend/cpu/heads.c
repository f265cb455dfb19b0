#include "backend/cpu/heads.h"

void hr_set_rotation(hr_rotation *by, const hr_attention_shape *shape, uint32_t position) {
    for (size_t i = 0; i < shape->rope_size / 2; i++) {
        float angle = (float)position * shape->rope_frequency[i];
        by->cos[i] = cosf(angle) * shape->rope_gain;
        by->sin[i] = sinf(angle) * shape->rope_gain;
    }
}

void hr_norm_and_turn(const hr_cpu *cpu, const hr_attention *op, float *x, size_t size,
                      const hr_weight *norm, const hr_rotation *by) {
    const hr_attention_shape *shape = op->shape;
    if (norm)
        cpu->kernels.scale(x, x, hr_inverse_rms(cpu, x, size, op->epsilon), hr_floats(norm), size);
    size_t pairs = shape->rope_size / 2;
    size_t step = shape->rope_adjacent ? 2 : 1, gap = shape->rope_adjacent ? 1 : pairs;
    for (size_t i = 0; i < pairs; i++) {
        float a = x[i * step], b = x[i * step + gap];
        x[i * step] = a * by->cos[i] - b * by->sin[i];
        x[i * step + gap] = a * by->sin[i] + b * by->cos[i];
    }
}

void hr_prepare_queries(const hr_cpu *cpu, const hr_attention *op, size_t row,
                        const hr_rotation *by) {
    const hr_attention_shape *shape = op->shape;
    for (size_t head = 0; !op->only_appends && head < shape->heads; head++) {
        float *q = hr_query(op, row, head);
        hr_norm_and_turn(cpu, op, q, shape->head_size, op->q_norm, by);
        cpu->kernels.scale(q, q, shape->scale, NULL, shape->head_size);
        if (hr_kv_is_coded(cpu->kv.keys)) hr_kv_rotate(q, shape->head_size);
    }
}

size_t hr_head_bytes(const hr_cpu *cpu, size_t size) {
    return hr_keys_bytes(cpu->kv.keys, size) + hr_values_bytes(cpu->kv.values, size);
}

void hr_append_head(const hr_cpu *cpu, uint8_t *head, size_t size, size_t at, const float *key,
                    const float *value) {
    hr_store_key(&cpu->kernels, cpu->kv.keys, head, size, at, key);
    hr_store_value(&cpu->kernels, cpu->kv.values, head + hr_keys_bytes(cpu->kv.keys, size), size,
                   at, value);
}

hr_page_job hr_head_job(const hr_cpu *cpu, const uint8_t *head, size_t size) {
    return (hr_page_job){.keys = head,
                         .values = head + hr_keys_bytes(cpu->kv.keys, size),
                         .types = cpu->kv,
                         .head_size = size};
}

void hr_fold_partial(const hr_cpu *cpu, hr_partial *total, const hr_partial *part, size_t size) {
    float max = fmaxf(total->max, part->max);
    float a = expf(total->max - max), b = expf(part->max - max);
    cpu->kernels.mix(total->values, a, part->values, b, size);
    total->sum = a * total->sum + b * part->sum;
    total->max = max;
}

void hr_finish_query(const hr_cpu *cpu, const hr_attention *op, size_t row, size_t head,
                     const hr_partial *total) {
    size_t size = op->shape->head_size;
    float *out = hr_row(op->out, row) + head * size;
    cpu->kernels.scale(out, total->values, 1 / total->sum, NULL, size);
    if (hr_kv_is_coded(cpu->kv.values)) hr_kv_rotate_back(out, size);
    if (op->gated) cpu->kernels.sigmoid_gate(out, hr_query(op, row, head) + size, out, size);
}
