#include "quant/encode.h"

#include <assert.h>
#include <stdatomic.h>
#include <strings.h>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

enum { TASK_VALUES = 1 << 14, TASK_ROWS = 16 }; /* the rows fill any instruction set's lanes */

hr_encoder hr_encode_plain, hr_encode_avx2, hr_encode_avx512;

hr_encoder *hr_find_encoder(const char *isa) {
    if (isa && strcasecmp(isa, "scalar") == 0) return hr_encode_plain;
#if defined(__x86_64__)
    if (!(isa && strcasecmp(isa, "avx2") == 0) && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
        return hr_encode_avx512;
    unsigned a, b, c, d;
    if (__builtin_cpu_supports("avx2") && __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C))
        return hr_encode_avx2;
#endif
    return hr_encode_plain;
}

bool hr_can_encode(hr_type type) {
    return type <= HR_IQ4_XS && type != HR_FP8 && type != HR_Q8_1 && type != HR_Q8_K;
}

typedef struct job {
    hr_encoder *encoder;
    const hr_encoding *encoding;
    size_t task_rows;
    hr_task_fn *aside;
    const void *user;
    atomic_bool *sound;
} job;

static void run_task(const void *argument, uint32_t task) {
    const job *j = argument;
    if (task == 0) {
        if (j->aside) j->aside(j->user, 0);
        return;
    }
    size_t first = (task - 1) * j->task_rows, left = j->encoding->from.layout.rows - first;
    if (!j->encoder(j->encoding, first, HR_MIN(left, j->task_rows))) *j->sound = false;
}

bool hr_encode_matrix(hr_pool *pool, hr_encoder *encoder, const hr_encoding *encoding,
                      hr_task_fn *aside, const void *user) {
    assert(hr_can_encode(encoding->type));
    const hr_layout *layout = &encoding->from.layout;
    atomic_bool sound = true;
    size_t task_rows = hr_round_up(hr_div_up(TASK_VALUES, layout->cols), TASK_ROWS);
    hr_pool_run(pool, 1 + (uint32_t)hr_div_up(layout->rows, task_rows), run_task,
                &(job){encoder, encoding, task_rows, aside, user, &sound});
    return sound;
}
