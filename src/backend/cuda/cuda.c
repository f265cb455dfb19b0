/* The CUDA back end: its table of ops, and its memory. */
#include <math.h>
#include <stdlib.h>

#include "backend/cuda/courier.h"
#include "base/pages.h"

static void copy(hr_backend *backend, void *to, const void *from, size_t bytes) {
    hr_queue *queue = &((hr_cuda *)backend)->queue;
    hr_queue_flush(queue);
    hr_queue_ok(queue,
                from ? cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, queue->stream)
                     : cudaMemsetAsync(to, 0, bytes, queue->stream));
}

/* Loans move experts about, and what is repaid may be overwritten at once: the card must be idle.
 * It is left idle too, for a move into the loan would not wait for the zeros. */
static void *acquire(hr_backend *backend, size_t bytes, hr_error *err) {
    hr_cuda *cuda = (hr_cuda *)backend;
    hr_queue_drain(&cuda->queue);
    uint8_t *memory = hr_store_borrow_vram(cuda->store, bytes, err);
    if (memory) copy(backend, memory, NULL, bytes);
    hr_queue_drain(&cuda->queue);
    return memory;
}

static void release(hr_backend *backend, void *memory, size_t bytes) {
    hr_cuda *cuda = (hr_cuda *)backend;
    (void)bytes;
    if (!memory) return;
    hr_queue_drain(&cuda->queue);
    hr_vram_repay(cuda->store->vram, memory);
}

static double bandwidth(hr_backend *backend, hr_type type, void *memory, size_t bytes) {
    hr_backend *cpu = ((hr_cuda *)backend)->cpu;
    return cpu->bandwidth(cpu, type, memory, bytes);
}

static void destroy(hr_backend *backend) {
    hr_cuda *cuda = (hr_cuda *)backend;
    if (cuda->queue.stream) hr_queue_drain(&cuda->queue);
    hr_courier_destroy(cuda->courier);
    if (cuda->cpu) cuda->cpu->destroy(cuda->cpu);
    if (cuda->stage) cudaFreeHost(cuda->stage);
    if (cuda->tables) cudaFree(cuda->tables);
    if (cuda->batch_room.memory) cudaFree(cuda->batch_room.memory);
    hr_pages_unmap(cuda->cpu_room.memory, cuda->cpu_room.bytes);
    hr_cuda_close_card(cuda);
    free(cuda);
}

static size_t take(size_t *end, size_t bytes) {
    *end += hr_round_up(bytes, HR_CARD_UNIT);
    return *end - hr_round_up(bytes, HR_CARD_UNIT);
}

static void lay_out_state(hr_cuda *cuda, const hr_backend_options *options) {
    const hr_geometry *g = cuda->geometry;
    hr_state_layout *layout = &cuda->backend.state;
    cuda->hidden_offset =
        take(&layout->recurrent_bytes, hr_hidden_ring_bytes(cuda->draft, options->hidden_width));
    cuda->ngram_offset = take(&layout->recurrent_bytes, hr_ngram_ring_bytes(g));
    for (uint32_t layer = 0; layer < g->layers + options->draft_layer; layer++) {
        if (hr_lender(g, layer) != layer) continue;
        uint32_t ring = cuda->ring_pages[layer] = hr_ring_pages(g, layer);
        size_t page = hr_cuda_page_bytes(cuda, hr_attention_of(g, layer));
        if (g->mixer[layer] == HR_MIXER_DELTA)
            layout->offset[layer] =
                take(&layout->recurrent_bytes, hr_cuda_delta_bytes(cuda, &g->delta));
        else if (ring)
            layout->offset[layer] = take(&layout->recurrent_bytes, ring * page);
        else
            layout->offset[layer] =
                take(&layout->page_bytes, page + hr_cuda_index_bytes(cuda, &g->index));
    }
}

static bool open_parts(hr_cuda *cuda, const hr_backend_options *options, hr_error *err) {
    const hr_geometry *g = cuda->geometry;
    cuda->results_bytes = hr_round_up(sizeof(float) * HR_HEAD_ROWS * g->vocabulary, HR_MIB);
    if (!hr_cuda_open_card(cuda, err) ||
        !(cuda->cpu = hr_cpu_backend(g, cuda->store, options, err)) ||
        !(cuda->stage = hr_cuda_locked(
              cuda, HR_CUDA_STAGE_BYTES + cuda->results_bytes + sizeof *cuda->fault, err)))
        return false;
    cuda->results = cuda->stage + HR_CUDA_STAGE_BYTES;
    cuda->fault = (uint32_t *)(cuda->results + cuda->results_bytes);
    return hr_cuda_send_tables(cuda, err) &&
           (!g->experts || (cuda->courier = hr_courier_create(cuda, options->misses, err)));
}

hr_backend *hr_cuda_backend(const hr_geometry *geometry, hr_store *store,
                            const hr_backend_options *options, hr_error *err) {
    hr_cuda *cuda = hr_alloc(1, sizeof *cuda, err);
    if (!cuda) return NULL;
    cuda->store = store;
    cuda->geometry = geometry;
    cuda->graphs = options->graphs;
    cuda->queue.waits = !options->graphs;
    cuda->threads = options->threads;
    cuda->kv = options->kv;
    cuda->draft = options->draft;
    cuda->backend = (hr_backend){.device = "cuda",
                                 .isa = cuda->isa,
                                 .card = &cuda->card,
                                 .towers = &hr_cuda_tower_ops,
                                 .destroy = destroy,
                                 .acquire = acquire,
                                 .release = release,
                                 .copy = copy,
                                 .upload = hr_cuda_upload,
                                 .download = hr_cuda_download,
                                 .bandwidth = bandwidth,
                                 .begin = hr_cuda_begin,
                                 .finish = hr_cuda_finish,
                                 .embed = hr_cuda_embed,
                                 .project = hr_cuda_project,
                                 .norm = hr_cuda_norm,
                                 .columns = hr_cuda_columns,
                                 .cap = hr_cuda_cap,
                                 .attend = hr_cuda_attend,
                                 .attend_sparse = hr_cuda_attend_sparse,
                                 .mix_streams = hr_cuda_mix_streams,
                                 .spread = hr_cuda_spread,
                                 .request_ngrams = hr_cuda_request_ngrams,
                                 .read_ngrams = hr_cuda_read_ngrams,
                                 .add_ngrams = hr_cuda_add_ngrams,
                                 .delta = hr_cuda_delta,
                                 .route = hr_cuda_route,
                                 .experts = hr_cuda_experts,
                                 .keep_hidden = hr_cuda_keep_hidden,
                                 .hidden_before = hr_cuda_hidden_before,
                                 .likeliest = hr_cuda_likeliest,
                                 .keep_wanted = hr_cuda_keep_wanted,
                                 .check = hr_cuda_check,
                                 .fetch = hr_cuda_fetch,
                                 .sift = hr_cuda_sift};
    lay_out_state(cuda, options);
    if (open_parts(cuda, options, err)) return &cuda->backend;
    destroy(&cuda->backend);
    return NULL;
}
