/* A card that is made of threads: one for each stream. It has the limits of a real one, so the back
 * end's logic and arithmetic can be tested anywhere. It says nothing of speed.
 *
 * EMULATED_CARD makes it misbehave: "old" is a driver that is too old, "full" a card without free
 * memory, and a number the launch at which it fails for good.
 */
#include <atomic>
#include <condition_variable>
#include <csignal>
#include <cstdlib>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "backend/cuda/cuda.h"
#include "cuda_runtime.h"

using task = std::function<void()>;

struct emulated_graph {
    std::vector<task> tasks;
};

struct emulated_event {
    std::shared_ptr<std::atomic<bool>> done = std::make_shared<std::atomic<bool>>(true);
};

struct emulated_stream {
    std::mutex lock;
    std::condition_variable changed;
    std::deque<task> tasks; /* the first is running */
    emulated_graph *capture = nullptr;
    bool ending = false;
    std::thread worker{[this] { work(); }};

    void work() {
        sigset_t all;
        sigfillset(&all);
        pthread_sigmask(SIG_BLOCK, &all, nullptr);
        for (std::unique_lock held(lock);; tasks.pop_front(), changed.notify_all()) {
            changed.wait(held, [this] { return ending || !tasks.empty(); });
            if (tasks.empty()) return;
            task &next = tasks.front();
            held.unlock();
            next();
            held.lock();
        }
    }
    void add(task next) {
        std::lock_guard held(lock);
        capture ? capture->tasks.push_back(next) : tasks.push_back(next);
        changed.notify_all();
    }
};

namespace {

constexpr size_t TOTAL = (size_t)2 << 30, CONTEXT = 32 << 20, MOST_SHARED = 64 << 10;

std::map<const char *, size_t> allocated, registered;
std::atomic<bool> failed;
std::mutex one_grid;

std::string mood() {
    const char *text = getenv("EMULATED_CARD");
    return text ? text : "";
}

cudaError_t health() {
    return failed ? cudaErrorLaunchFailure : cudaSuccess;
}

/* A copy may not begin in an allocation, or in registered memory, and end outside it. */
bool is_split(const void *memory, size_t bytes) {
    for (const auto *ranges : {&allocated, &registered}) {
        auto after = ranges->upper_bound((const char *)memory);
        if (after == ranges->begin()) continue;
        const char *end = std::prev(after)->first + std::prev(after)->second;
        if (memory < end && (const char *)memory + bytes > end) return true;
    }
    return false;
}

} // namespace

/* ---- The card ------------------------------------------------------------------------------ */

const char *cudaGetErrorString(cudaError_t error) {
    static const char *const texts[] = {"no error", "invalid argument", "out of memory",
                                        "not ready", "unspecified launch failure"};
    return texts[error];
}

const char *cudaGetErrorName(cudaError_t) {
    return "emulated";
}

cudaError_t cudaGetLastError() {
    return health();
}

cudaError_t cudaDriverGetVersion(int *version) {
    *version = mood() == "old" ? 11040 : CUDART_VERSION;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count) {
    *count = 1;
    return cudaSuccess;
}

cudaError_t cudaGetDevice(int *device) {
    *device = 0;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int) {
    *properties = {"emulated card", 7, 5, 2, MOST_SHARED};
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr, int) {
    *value = 1;
    return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *attributes, const void *) {
    attributes->ptxVersion = 75;
    return mood() == "full" ? cudaErrorMemoryAllocation : cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void *, int, int) {
    return cudaSuccess;
}

/* ---- Memory -------------------------------------------------------------------------------- */

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total) {
    *total = TOTAL;
    *free_bytes = TOTAL - CONTEXT;
    for (auto [memory, bytes] : allocated)
        *free_bytes -= bytes;
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **memory, size_t bytes) {
    size_t free_bytes, total;
    cudaMemGetInfo(&free_bytes, &total);
    if (bytes > free_bytes || posix_memalign(memory, 256, bytes)) return cudaErrorMemoryAllocation;
    memset(*memory, 0xff, std::min<size_t>(bytes, 4 << 20));
    allocated[(const char *)*memory] = bytes;
    return cudaSuccess;
}

cudaError_t cudaFree(void *memory) {
    allocated.erase((const char *)memory);
    return cudaFreeHost(memory);
}

cudaError_t cudaHostAlloc(void **memory, size_t bytes, unsigned) {
    return posix_memalign(memory, 4096, bytes) ? cudaErrorMemoryAllocation : cudaSuccess;
}

cudaError_t cudaFreeHost(void *memory) {
    free(memory);
    return cudaSuccess;
}

cudaError_t cudaHostRegister(void *memory, size_t bytes, unsigned) {
    if (!registered.emplace((const char *)memory, bytes).second) abort();
    return cudaSuccess;
}

cudaError_t cudaHostUnregister(void *memory) {
    return registered.erase((const char *)memory) ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
    if (is_split(to, bytes) || is_split(from, bytes)) return cudaErrorInvalidValue;
    stream->add([=] { memcpy(to, from, bytes); });
    return health();
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t bytes, cudaStream_t stream) {
    stream->add([=] { memset(to, value, bytes); });
    return health();
}

/* ---- Streams ------------------------------------------------------------------------------- */

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned) {
    *stream = new emulated_stream;
    return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    stream->add([=] { stream->ending = true; });
    stream->worker.join();
    delete stream;
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    std::unique_lock held(stream->lock);
    stream->changed.wait(held, [=] { return stream->tasks.empty(); });
    return health();
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
    std::this_thread::yield();
    std::lock_guard held(stream->lock);
    return stream->tasks.empty() ? health() : cudaErrorNotReady;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
    stream->add([done = event->done] {
        while (!*done)
            std::this_thread::yield();
    });
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned) {
    *event = new emulated_event;
    return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    delete event;
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    stream->add([done = event->done = std::make_shared<std::atomic<bool>>()] { *done = true; });
    return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
    return *event->done ? cudaSuccess : cudaErrorNotReady;
}

/* ---- Kernels ------------------------------------------------------------------------------- */

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *kernel,
                                void **arguments) {
    static long launches_left = atol(mood().c_str());
    dim3 grid = config->gridDim, block = config->blockDim;
    size_t shared = config->dynamicSmemBytes;
    if (grid.y > 65535 || grid.z > 65535 || block.x > 1024 || block.x % 32 || shared > MOST_SHARED)
        return cudaErrorInvalidValue;
    /* The driver knows the size of a kernel's argument. Here the queue's header has to say. */
    size_t bytes = ((const hr_launch *)*arguments)[-1].argument_bytes;
    std::vector<uint4> argument(bytes / sizeof(uint4) + 1);
    memcpy(argument.data(), *arguments, bytes);
    config->stream->add([=] {
        std::lock_guard held(one_grid);
        if (--launches_left == 0) failed = true;
        if (!failed) emulator::run_grid(kernel, argument.data(), grid, block, shared);
    });
    return health();
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, int) {
    stream->capture = new emulated_graph;
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    *graph = stream->capture;
    stream->capture = nullptr;
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *copy, cudaGraph_t graph,
                                          unsigned long long) {
    *copy = new emulated_graph(*graph);
    return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
    for (const task &next : graph->tasks)
        stream->add(next);
    return health();
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    delete graph;
    return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) {
    return cudaGraphDestroy(graph);
}
