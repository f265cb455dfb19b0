#include "backend/cuda/queue.h"

#include <stdlib.h>
#include <string.h>

/* A pass's first piece is short, so that the card starts while the host records the rest. */
enum { FIRST_PIECE = 12, PIECE_GROWTH = 6, LONGEST_PIECE = 320, PLAIN_SHARED_BYTES = 48 << 10 };

bool hr_queue_ok(hr_queue *queue, cudaError_t status) {
    if (status != cudaSuccess && !queue->error.status)
        hr_set_error(&queue->error, HR_ERROR_DEVICE,
                     "the graphics card failed: %s (%s); start again, or use --device cpu",
                     cudaGetErrorString(status), cudaGetErrorName(status));
    return !queue->error.status;
}

bool hr_queue_open(hr_queue *queue, hr_error *err) {
    if (!(queue->launches = hr_alloc(HR_QUEUE_BYTES, 1, err))) return false;
    if (hr_queue_ok(queue, cudaStreamCreateWithFlags(&queue->stream, cudaStreamNonBlocking)))
        return true;
    if (err) *err = queue->error;
    return false;
}

static void forget(hr_recording *piece) {
    if (piece->graph) cudaGraphExecDestroy(piece->graph);
    free(piece->launches);
    *piece = (hr_recording){0};
}

void hr_queue_close(hr_queue *queue) {
    for (size_t i = 0; i < HR_QUEUE_PIECES; i++)
        forget(&queue->pieces[i]);
    if (queue->stream) cudaStreamDestroy(queue->stream);
    free(queue->launches);
}

static void answer(hr_queue *queue, uint32_t left_open) {
    for (; queue->open_questions > left_open; queue->open_questions--)
        queue->answer(queue->user);
}

/* ---- Launching ----------------------------------------------------------------------------- */

static size_t span_of(const hr_launch *launch) {
    return sizeof *launch + hr_round_up(launch->argument_bytes, sizeof(void *));
}

static void start(hr_queue *queue, const hr_launch *launch) {
    cudaLaunchAttribute overlap = {.id = cudaLaunchAttributeProgrammaticStreamSerialization,
                                   .val.programmaticStreamSerializationAllowed = 1};
    cudaLaunchConfig_t config = {.gridDim = {launch->grid[0], launch->grid[1], launch->grid[2]},
                                 .blockDim = {launch->threads, 1, 1},
                                 .dynamicSmemBytes = launch->shared_bytes,
                                 .stream = queue->stream,
                                 .attrs = &overlap,
                                 .numAttrs = queue->overlaps};
    if (launch->shared_bytes > PLAIN_SHARED_BYTES)
        hr_queue_ok(queue, cudaFuncSetAttribute(launch->kernel,
                                                cudaFuncAttributeMaxDynamicSharedMemorySize,
                                                (int)queue->most_shared_bytes));
    void *argument = (void *)(launch + 1);
    if (!queue->error.status)
        hr_queue_ok(queue, cudaLaunchKernelExC(&config, launch->kernel, &argument));
}

/* A kernel's first launch loads its code, which can wait for the card. */
static void start_each(hr_queue *queue, bool capturing) {
    for (size_t at = 0; at < queue->bytes;) {
        const hr_launch *launch = (const hr_launch *)(queue->launches + at);
        at += span_of(launch);
        start(queue, launch);
        if (capturing) continue;
        if (queue->waits) hr_queue_ok(queue, cudaStreamSynchronize(queue->stream));
        queue->open_questions += launch->asks;
        answer(queue, 0);
    }
}

/* ---- Graphs -------------------------------------------------------------------------------- */

/* The piece with the recorded launches. If there is none, makes one for the next time. */
static hr_recording *recognise(hr_queue *queue) {
    hr_recording *oldest = queue->pieces;
    queue->clock++;
    for (hr_recording *p = queue->pieces; p < queue->pieces + HR_QUEUE_PIECES; p++) {
        if (p->bytes == queue->bytes && memcmp(p->launches, queue->launches, p->bytes) == 0) {
            p->used = queue->clock;
            return p;
        }
        if (p->used < oldest->used) oldest = p;
    }
    answer(queue, 0);
    forget(oldest);
    uint8_t *launches = hr_alloc(queue->bytes, 1, NULL);
    if (launches)
        *oldest = (hr_recording){memcpy(launches, queue->launches, queue->bytes), queue->bytes,
                                 NULL, queue->clock};
    return NULL;
}

static void capture(hr_queue *queue, hr_recording *piece) {
    cudaGraph_t graph = NULL;
    answer(queue, 0);
    if (queue->error.status) return; /* a capture that begins must end */
    if (!hr_queue_ok(queue, cudaStreamBeginCapture(queue->stream, cudaStreamCaptureModeRelaxed)))
        return;
    start_each(queue, true);
    if (hr_queue_ok(queue, cudaStreamEndCapture(queue->stream, &graph)))
        hr_queue_ok(queue, cudaGraphInstantiateWithFlags(&piece->graph, graph, 0));
    if (graph) cudaGraphDestroy(graph);
}

void hr_queue_flush(hr_queue *queue) {
    if (!queue->count) return;
    hr_recording *piece = queue->records ? recognise(queue) : NULL;
    if (!piece) {
        start_each(queue, false);
    } else {
        if (!piece->graph) capture(queue, piece);
        if (!queue->error.status) hr_queue_ok(queue, cudaGraphLaunch(piece->graph, queue->stream));
        queue->open_questions += queue->questions;
        answer(queue, queue->questions);
    }
    queue->bytes = queue->count = queue->questions = 0;
}

void hr_queue_record(hr_queue *queue, bool records) {
    hr_queue_flush(queue);
    queue->records = records;
    queue->piece_launches = FIRST_PIECE;
}

void hr_queue_launch(hr_queue *queue, const hr_launch *launch, const void *argument) {
    size_t span = span_of(launch);
    if (queue->bytes + span > HR_QUEUE_BYTES) hr_queue_flush(queue);
    uint8_t *at = memset(queue->launches + queue->bytes, 0, span);
    memcpy(at, launch, sizeof *launch);
    memcpy(at + sizeof *launch, argument, launch->argument_bytes);
    queue->bytes += span;
    queue->count++;
    queue->questions += launch->asks;
    if (!queue->records) hr_queue_flush(queue);
}

void hr_queue_pause(hr_queue *queue) {
    if (queue->count < queue->piece_launches) return;
    hr_queue_flush(queue);
    queue->piece_launches = HR_MIN(queue->piece_launches * PIECE_GROWTH, LONGEST_PIECE);
}

bool hr_queue_drain(hr_queue *queue) {
    hr_queue_flush(queue);
    answer(queue, 0);
    return hr_queue_ok(queue, cudaStreamSynchronize(queue->stream));
}
