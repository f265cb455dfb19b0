/* Finding the card, and what the store may ask of it. */
#include <stdio.h>
#include <string.h>

#include "backend/cpu/cpu.h"
#include "backend/cuda/cuda.h"
#include "base/pages.h"

/* For code that is loaded later, for graphs, and for small allocations, which take 2 MiB each. */
#define CARD_MARGIN (96 * HR_MIB)
/* What the driver takes of RAM once kernels run. */
#define HOST_MARGIN (96 * HR_MIB)

static hr_cuda *owner(hr_card *card) {
    return (hr_cuda *)((char *)card - offsetof(hr_cuda, card));
}

/* A call that failed for a reason that we handle would otherwise be reported again. */
static bool succeeded(cudaError_t status) {
    if (status != cudaSuccess) cudaGetLastError();
    return status == cudaSuccess;
}

static uint8_t *allocate(hr_card *card, size_t bytes, hr_error *err) {
    void *memory = NULL;
    cudaError_t status = cudaMalloc(&memory, HR_MAX(bytes, 1));
    if (!succeeded(status))
        hr_set_error(err, HR_ERROR_MEMORY, "the %s refused %s of memory (%s); lower --vram",
                     card->name, hr_size(bytes).text, cudaGetErrorString(status));
    return memory;
}

static void free_memory(hr_card *card, uint8_t *memory) {
    (void)card;
    cudaFree(memory);
}

static void move(hr_card *card, void *to, const void *from, size_t bytes) {
    hr_cuda *cuda = owner(card);
    hr_queue_ok(&cuda->queue, cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, cuda->moves));
}

static bool settle(hr_card *card, hr_error *err) {
    hr_cuda *cuda = owner(card);
    if (hr_queue_ok(&cuda->queue, cudaStreamSynchronize(cuda->moves))) return true;
    if (err) *err = cuda->queue.error;
    return false;
}

typedef struct stretch {
    uint8_t *memory;
    size_t bytes;
} stretch;

static void make_page(const void *job, uint32_t page) {
    const stretch *s = job;
    size_t start = page * HR_HUGE_PAGE;
    hr_pages_make(s->memory + start, HR_MIN(s->bytes - start, HR_HUGE_PAGE));
}

/* The driver would make new pages one by one, while the card and the disk stand idle. */
static bool lock(hr_card *card, void *memory, size_t bytes) {
    hr_pool_run(((hr_cpu *)owner(card)->cpu)->pool, (uint32_t)hr_div_up(bytes, HR_HUGE_PAGE),
                make_page, &(stretch){memory, bytes});
    return succeeded(cudaHostRegister(memory, bytes, cudaHostRegisterMapped));
}

static void unlock(hr_card *card, void *memory) {
    settle(card, NULL);
    succeeded(cudaHostUnregister(memory));
}

void hr_cuda_follow_moves(hr_cuda *cuda) {
    hr_queue_flush(&cuda->queue);
    hr_queue_ok(&cuda->queue, cudaEventRecord(cuda->moved, cuda->moves));
    hr_queue_ok(&cuda->queue, cudaStreamWaitEvent(cuda->queue.stream, cuda->moved, 0));
}

void *hr_cuda_locked(hr_cuda *cuda, size_t bytes, hr_error *err) {
    void *memory = NULL;
    cudaError_t status = cudaHostAlloc(&memory, bytes, cudaHostAllocMapped);
    if (succeeded(status)) return memset(memory, 0, bytes);
    hr_set_error(err, HR_ERROR_MEMORY, "the driver of the %s cannot lock %s of RAM (%s)",
                 cuda->name, hr_size(bytes).text, cudaGetErrorString(status));
    return NULL;
}

/* ---- Finding it ---------------------------------------------------------------------------- */

static bool check_driver(hr_error *err) {
    int version = 0, count = 0;
    cudaDriverGetVersion(&version);
    if (!version) return hr_fail(err, HR_ERROR_DEVICE, "no NVIDIA driver is installed");
    if (version / 1000 < CUDART_VERSION / 1000)
        return hr_fail(err, HR_ERROR_DEVICE,
                       "the NVIDIA driver is too old: it has CUDA %d.%d, and this build needs %d",
                       version / 1000, version % 1000 / 10, CUDART_VERSION / 1000);
    cudaError_t status = cudaGetDeviceCount(&count);
    return (succeeded(status) && count) ||
           hr_fail(err, HR_ERROR_DEVICE, "the NVIDIA driver offers no card (%s)",
                   cudaGetErrorString(status));
}

static int attribute(enum cudaDeviceAttr which) {
    int value = 0, device = 0;
    cudaGetDevice(&device);
    cudaDeviceGetAttribute(&value, which, device);
    return value;
}

static bool describe(hr_cuda *cuda, hr_error *err) {
    struct cudaDeviceProp properties;
    int device = 0;
    cudaGetDevice(&device);
    cudaError_t status = cudaGetDeviceProperties(&properties, device);
    if (!succeeded(status))
        return hr_fail(err, HR_ERROR_DEVICE, "the NVIDIA card does not answer (%s)",
                       cudaGetErrorString(status));
    snprintf(cuda->name, sizeof cuda->name, "%s", properties.name);
    snprintf(cuda->isa, sizeof cuda->isa, "sm_%d%d", properties.major % 100, properties.minor % 10);
    cuda->multiprocessors = (uint32_t)properties.multiProcessorCount;
    cuda->most_shared_bytes = (uint32_t)properties.sharedMemPerBlockOptin;
    cuda->reads_ram = attribute(cudaDevAttrCanUseHostPointerForRegisteredMem);
    cuda->queue.most_shared_bytes = cuda->most_shared_bytes;
    return true;
}

/* The driver tells only what all processes hold. So that a plan does not depend on the others, it
 * allows for the largest context: a stack for each thread that the card can run, and some more. */
static bool make_context(hr_cuda *cuda, hr_error *err) {
    size_t free_bytes, total;
    struct cudaFuncAttributes kernel;
    cudaError_t status = cudaFuncGetAttributes(&kernel, hr_cuda_any_kernel());
    if (status == cudaSuccess) status = cudaMemGetInfo(&free_bytes, &total);
    if (!succeeded(status))
        return hr_fail(err, HR_ERROR_DEVICE,
                       status == cudaErrorMemoryAllocation
                           ? "the %s (%s) is full; close the programs that use it (%s)"
                           : "this build is not for the %s (%s); run make on this machine (%s)",
                       cuda->name, cuda->isa, cudaGetErrorString(status));
    size_t context = (96 + 4 * cuda->multiprocessors) * HR_MIB;
    cuda->card.overhead = context + CARD_MARGIN;
    cuda->card.available = HR_MIN(total - free_bytes, context) + free_bytes;
    cuda->queue.overlaps = kernel.ptxVersion >= 90; /* older code would not wait its turn */
    return true;
}

bool hr_cuda_open_card(hr_cuda *cuda, hr_error *err) {
    cuda->card = (hr_card){.name = cuda->name,
                           .host_bytes = HOST_MARGIN,
                           .allocate = allocate,
                           .free = free_memory,
                           .move = move,
                           .settle = settle,
                           .lock = lock,
                           .unlock = unlock};
    if (!check_driver(err) || !describe(cuda, err) || !make_context(cuda, err) ||
        !hr_queue_open(&cuda->queue, err))
        return false;
    hr_queue_ok(&cuda->queue, cudaStreamCreateWithFlags(&cuda->moves, cudaStreamNonBlocking));
    hr_queue_ok(&cuda->queue, cudaEventCreateWithFlags(&cuda->moved, cudaEventDisableTiming));
    return settle(&cuda->card, err);
}

void hr_cuda_close_card(hr_cuda *cuda) {
    hr_queue_close(&cuda->queue);
    if (cuda->moved) cudaEventDestroy(cuda->moved);
    if (cuda->moves) cudaStreamDestroy(cuda->moves);
}
