/* The stream of kernels. A short pass is recorded in pieces, and a piece that was seen before
 * replays as a graph. Ops know nothing of that: a piece is recognised by its launches' bytes.
 *
 * Some kernels ask the host a question, and a later one waits on the card for the answer. So the
 * host never makes a call that could wait for the card while a question is open.
 */
#ifndef HR_CUDA_QUEUE_H
#define HR_CUDA_QUEUE_H

#include <cuda_runtime_api.h>

#include "base/base.h"

/* A kernel's one argument follows it. */
typedef struct hr_launch {
    const void *kernel;
    uint32_t grid[3], threads, shared_bytes;
    uint16_t argument_bytes, asks;
} hr_launch;

typedef struct hr_recording {
    uint8_t *launches;
    size_t bytes;
    cudaGraphExec_t graph; /* NULL until it is seen twice */
    uint64_t used;
} hr_recording;

enum { HR_QUEUE_BYTES = 192 << 10, HR_QUEUE_PIECES = 96 };

typedef struct hr_queue {
    cudaStream_t stream;
    bool overlaps; /* a kernel may start before the last has ended */
    bool waits;    /* for each kernel, so that times and errors fall where they belong */
    bool records;
    uint32_t most_shared_bytes;
    hr_error error; /* the first; a card does not recover */

    void (*answer)(void *user); /* the oldest open question */
    void *user;
    uint32_t open_questions;

    uint8_t *launches;
    size_t bytes;
    uint32_t count, questions; /* among the launches */
    uint32_t piece_launches;   /* that are worth submitting */
    hr_recording pieces[HR_QUEUE_PIECES];
    uint64_t clock;
} hr_queue;

bool hr_queue_open(hr_queue *queue, hr_error *err);
void hr_queue_close(hr_queue *queue);

/* Keeps the first failure. True while there is none. */
bool hr_queue_ok(hr_queue *queue, cudaError_t status);

/* Starts to record, or stops. */
void hr_queue_record(hr_queue *queue, bool records);

void hr_queue_launch(hr_queue *queue, const hr_launch *launch, const void *argument);

/* A good place for a piece to end. */
void hr_queue_pause(hr_queue *queue);

/* Submits what is recorded. Other work may then be put on the stream. */
void hr_queue_flush(hr_queue *queue);

/* Also answers every question, and waits for the stream. */
bool hr_queue_drain(hr_queue *queue);

#endif
