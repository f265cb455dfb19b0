#include "backend/cuda/route.cuh"

namespace {

__global__ void __launch_bounds__(WARP) route(const hr_cuda_routing __grid_constant__ job) {
    enter();
    route_row(job, blockIdx.x, *(route_scratch *)dynamic_shared());
}

} // namespace

void hr_cuda_route(hr_pass *pass, uint32_t layer, hr_buffer logits, bool renormalise,
                   hr_routes routes) {
    hr_cuda *cuda = hr_cuda_of(pass);
    const bool *favoured = cuda->batch.favoured;
    cuda->routing = {logits, routes, favoured ? favoured + (size_t)layer * logits.width : nullptr,
                     cuda->store->bias, renormalise};
    if (hr_pass_live(pass) && logits.rows > HR_FEW_ROWS)
        launch(pass, route, {logits.rows, WARP, route_scratch::bytes(cuda->routing)},
               cuda->routing);
}
