/* The card's part in sampling: of a row of logits, only the few that could win cross the bus. */
#include "backend/cuda/kernel.cuh"

namespace {

struct sift_job {
    hr_buffer logits;
    uint32_t groups;
    hr_logprob *likely; /* in RAM */
};

/* A warp for each group. Lane r keeps the r-th largest, so that one store carries them all. */
__global__ void __launch_bounds__(BLOCK) sift(const sift_job __grid_constant__ job) {
    constexpr uint32_t EACH = HR_SIFT_GROUP / WARP;
    enter();
    uint32_t group = blockIdx.x * (BLOCK / WARP) + warp();
    if (group >= job.groups) return;
    float x[EACH];
    UNROLL
    for (uint32_t i = 0; i < EACH; i++) {
        uint32_t token = group + (i * WARP + lane()) * job.groups;
        x[i] = token < job.logits.width ? row_of(job.logits, blockIdx.y)[token] : -INFINITY;
    }
    hr_logprob kept = {};
    ROLLED
    for (uint32_t rank = 0; rank < HR_SIFT_DEPTH; rank++) {
        float own = -INFINITY;
        uint32_t place = 0;
        UNROLL
        for (uint32_t i = 0; i < EACH; i++)
            if (x[i] > own) own = x[i], place = i;
        float best = team_max(own);
        place = ~warp_max(own == best ? ~(place * WARP + lane()) : 0);
        UNROLL
        for (uint32_t i = 0; i < EACH; i++)
            if (i * WARP + lane() == place) x[i] = -INFINITY;
        if (lane() == rank) kept = {best, (hr_token)(group + place * job.groups)};
    }
    if (lane() < HR_SIFT_DEPTH)
        job.likely[((size_t)blockIdx.y * job.groups + group) * HR_SIFT_DEPTH + lane()] = kept;
}

} // namespace

const hr_logprob *hr_cuda_sift(hr_pass *pass, hr_buffer logits) {
    if (!hr_pass_live(pass)) return NULL;
    sift_job job = {logits, hr_sift_groups(logits.width), (hr_logprob *)hr_cuda_of(pass)->results};
    launch(pass, sift, {{div_up(job.groups, BLOCK / WARP), logits.rows}}, job);
    hr_pass_enter(pass, HR_PHASE_CARD);
    return hr_cuda_wait(pass) ? job.likely : NULL;
}
