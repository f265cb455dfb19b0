#include "backend/tap.h"

#include <math.h>
#include <string.h>

void hr_tapped_routed(const hr_tapped_experts *layer, size_t row, float *out) {
    memset(out, 0, layer->results.width * sizeof *out);
    for (size_t pair = row * layer->routes; pair < (row + 1) * layer->routes; pair++) {
        const float *result = hr_rows_at(layer->results, layer->result_of[pair]);
        for (size_t i = 0; i < layer->results.width; i++)
            out[i] += layer->weights[pair] * result[i];
    }
}

float hr_tapped_shared_weight(const hr_tapped_experts *layer, size_t row) {
    return 1 / (1 + expf(-layer->shared_gate[row]));
}
