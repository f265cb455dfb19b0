/* Runs a grid, one block at a time. Each warp goes as far as it can before the next starts, and the
 * order of warps changes from block to block, so a missing barrier tends to show. */
#undef _FORTIFY_SOURCE /* it forbids jumps to another stack */
#include <csetjmp>
#include <cstdio>
#include <cstdlib>
#include <ucontext.h>

#include "cuda_runtime.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace {

constexpr uint32_t WARP = 32, MOST_THREADS = 1024, STACK_BYTES = 64 << 10;

enum class state { ENDED, RUNS, AT_EXCHANGE, AT_BARRIER };

struct fibre {
    void *context[5];
    state now;
    uint32_t exchanges;
    bool made;
};

fibre fibres[MOST_THREADS];
void *scheduler[5];
emulator::offers offered[MOST_THREADS / WARP][2];
void (*body)(const void *);
const void *body_argument;
uint8_t *shared;
int votes, verdict;

[[gnu::noinline]] void jump(void **to) {
    __builtin_longjmp(to, 1);
}

[[gnu::noinline]] void go(void **from, void **to) {
    if (!__builtin_setjmp(from)) jump(to);
}

void pause(state why) {
    fibres[threadIdx.x].now = why;
    go(fibres[threadIdx.x].context, scheduler);
}

void live() {
    for (;;) {
        body(body_argument);
        pause(state::ENDED);
    }
}

[[gnu::noinline]] void begin(ucontext_t *context) {
    if (!__builtin_setjmp(scheduler)) setcontext(context);
}

void resume(uint32_t thread) {
    threadIdx.x = thread;
    if (fibres[thread].made) return go(scheduler, fibres[thread].context);
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {malloc(STACK_BYTES), 0, STACK_BYTES};
    makecontext(&context, live, 0);
    fibres[thread].made = true;
    begin(&context);
}

/* True if it stops at a barrier. */
bool run_warp(uint32_t first) {
    for (state moving = state::RUNS;; moving = state::AT_EXCHANGE) {
        uint32_t exchanging = 0, waiting = 0;
        for (uint32_t thread = first; thread < first + WARP; thread++) {
            if (fibres[thread].now == moving) resume(thread);
            exchanging += fibres[thread].now == state::AT_EXCHANGE;
            waiting += fibres[thread].now == state::AT_BARRIER;
        }
        if (!exchanging) return waiting;
        if (exchanging == WARP) continue;
        fputs("emulator: only part of a warp came to a shuffle\n", stderr);
        abort();
    }
}

void run_block(bool backwards) {
    for (uint32_t thread = 0; thread < blockDim.x; thread++)
        fibres[thread].now = state::RUNS, fibres[thread].exchanges = 0;
    for (bool more = true; more; verdict = votes) {
        more = false, votes = 0;
        for (uint32_t first = 0; first < blockDim.x; first += WARP)
            more |= run_warp(backwards ? blockDim.x - WARP - first : first);
        for (uint32_t thread = 0; thread < blockDim.x; thread++)
            if (fibres[thread].now == state::AT_BARRIER) fibres[thread].now = state::RUNS;
    }
}

} // namespace

int __syncthreads_or(int vote) {
    votes |= vote;
    pause(state::AT_BARRIER);
    return verdict;
}

const emulator::offers &emulator::exchange(const void *offer, size_t bytes) {
    offers &all = offered[threadIdx.x / WARP][fibres[threadIdx.x].exchanges++ % 2];
    memcpy(all[threadIdx.x % WARP], offer, bytes);
    pause(state::AT_EXCHANGE);
    return all;
}

uint8_t *emulator::shared_memory() {
    return shared;
}

void emulator::run_grid(const void *kernel, const void *argument, dim3 grid, dim3 block,
                        size_t shared_bytes) {
    body = (void (*)(const void *))kernel;
    body_argument = argument;
    gridDim = grid, blockDim = block;
    shared = (uint8_t *)malloc(shared_bytes);
    for (uint32_t i = 0; i < grid.x * grid.y * grid.z; i++) {
        blockIdx = {i % grid.x, i / grid.x % grid.y, i / grid.x / grid.y};
        memset(shared, 0xff, shared_bytes); /* NaN, were it used */
        run_block(i % 2);
    }
    free(shared);
}
