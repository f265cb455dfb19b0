#include "backend/backend.h"

enum { CACHE_LINE = 64 };

void *hr_pass_take(hr_pass *pass, size_t bytes, size_t alignment) {
    size_t at = hr_round_up(pass->used, HR_MAX(alignment, CACHE_LINE));
    pass->used = at + bytes;
    pass->peak = HR_MAX(pass->peak, pass->used);
    return pass->workspace ? pass->workspace + at : NULL;
}

hr_buffer hr_pass_buffer(hr_pass *pass, uint32_t rows, uint32_t width) {
    size_t bytes = (size_t)rows * width * sizeof(float);
    return (hr_buffer){hr_pass_take(pass, bytes, sizeof(float)), rows, width};
}

hr_buffer hr_buffer_rows(hr_buffer buffer, uint32_t first, uint32_t count) {
    if (buffer.address) buffer.address += (size_t)first * buffer.width * sizeof(float);
    buffer.rows = count;
    return buffer;
}

void hr_pass_not_finite(hr_pass *pass, int layer, bool half_keys) {
    const char *advice = "the model's weights are probably corrupt; download them again";
    if (layer == HR_NO_LAYER)
        hr_set_error(&pass->error, HR_ERROR_NUMERIC, "NaN or infinity in the output head: %s",
                     advice);
    else
        hr_set_error(&pass->error, HR_ERROR_NUMERIC, "NaN or infinity, first in layer %d: %s%s",
                     layer, advice, half_keys ? ", or try --kv f32" : "");
}

bool hr_batch_holds_prompt(const hr_batch *batch) {
    for (uint32_t i = 0; i < batch->run_count; i++)
        if (batch->runs[i].rows > HR_DECODE_ROWS) return true;
    return false;
}

hr_phase hr_pass_enter(hr_pass *pass, hr_phase phase) {
    hr_stopwatch *watch = pass->stopwatch;
    if (!watch) return phase;
    hr_phase left = watch->phase;
    double now = hr_now();
    watch->seconds[left] += now - watch->since;
    watch->since = now;
    watch->phase = watch->holding && phase != HR_PHASE_DISK ? watch->held : phase;
    return left;
}

void hr_pass_hold_phase(hr_pass *pass, hr_phase phase) {
    hr_pass_enter(pass, phase);
    if (!pass->stopwatch) return;
    pass->stopwatch->holding = true;
    pass->stopwatch->held = phase;
}

void hr_pass_release_phase(hr_pass *pass) {
    if (pass->stopwatch) pass->stopwatch->holding = false;
    hr_pass_enter(pass, HR_PHASE_OTHER);
}
