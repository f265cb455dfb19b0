/* The two ends of a pass, and the rows that cross the bus in between. */
#include <string.h>

#include "backend/cuda/courier.h"

enum { ALIGNMENT = 16, SERIAL_STEP = 2 * HR_MAX_LAYERS };

/* ---- Crossing ------------------------------------------------------------------------------ */

void *hr_cuda_stage(hr_cuda *cuda, size_t bytes) {
    if (cuda->staged + bytes > HR_CUDA_STAGE_BYTES) {
        hr_queue_drain(&cuda->queue);
        cuda->staged = 0;
    }
    uint8_t *at = cuda->stage + cuda->staged;
    cuda->staged += hr_round_up(bytes, HR_SECTOR);
    return at;
}

void hr_cuda_send(hr_cuda *cuda, void *to, const void *staged, size_t bytes) {
    hr_queue_flush(&cuda->queue);
    hr_queue_ok(&cuda->queue,
                cudaMemcpyAsync(to, staged, bytes, cudaMemcpyHostToDevice, cuda->queue.stream));
}

void hr_cuda_upload(hr_backend *backend, void *to, const void *from, size_t bytes) {
    hr_cuda *cuda = (hr_cuda *)backend;
    for (size_t done = 0, some; done < bytes; done += some) {
        some = HR_MIN(bytes - done, HR_CUDA_STAGE_BYTES / 4);
        void *staged = memcpy(hr_cuda_stage(cuda, some), (const uint8_t *)from + done, some);
        hr_cuda_send(cuda, (uint8_t *)to + done, staged, some);
    }
}

static void receive(hr_cuda *cuda, const void *from, size_t bytes) {
    hr_queue_flush(&cuda->queue);
    hr_queue_ok(&cuda->queue, cudaMemcpyAsync(cuda->results, from, bytes, cudaMemcpyDeviceToHost,
                                              cuda->queue.stream));
}

bool hr_cuda_download(hr_backend *backend, void *to, const void *from, size_t bytes,
                      hr_error *err) {
    hr_cuda *cuda = (hr_cuda *)backend;
    for (size_t done = 0, some; done < bytes; done += some) {
        some = HR_MIN(bytes - done, cuda->results_bytes);
        receive(cuda, (const uint8_t *)from + done, some);
        if (!hr_queue_drain(&cuda->queue)) break;
        memcpy((uint8_t *)to + done, cuda->results, some);
    }
    if (cuda->queue.error.status && err) *err = cuda->queue.error;
    return !cuda->queue.error.status;
}

bool hr_cuda_wait(hr_pass *pass) {
    hr_cuda *cuda = hr_cuda_of(pass);
    if (!pass->workspace) return false;
    hr_cuda_check_now(pass);
    hr_phase phase = hr_pass_enter(pass, HR_PHASE_CARD);
    bool ok = hr_queue_drain(&cuda->queue);
    hr_pass_enter(pass, phase);
    cuda->staged = 0;
    if (cuda->courier) hr_courier_rest(cuda->courier, pass);
    if (!ok && hr_pass_live(pass)) pass->error = cuda->queue.error;
    if (*cuda->fault && hr_pass_live(pass))
        hr_pass_not_finite(pass, (int)*cuda->fault - 2, cuda->kv.keys != HR_KV_F32);
    *cuda->fault = 0;
    return hr_pass_live(pass);
}

const float *hr_cuda_fetch(hr_pass *pass, hr_buffer rows) {
    hr_cuda *cuda = hr_cuda_of(pass);
    if (!hr_pass_live(pass)) return NULL;
    hr_cuda_check_now(pass);
    hr_pass_enter(pass, HR_PHASE_CARD);
    receive(cuda, rows.address, hr_buffer_bytes(rows));
    return hr_cuda_wait(pass) ? (const float *)cuda->results : NULL;
}

/* ---- The batch ----------------------------------------------------------------------------- */

/* Where each list lies. Only the last, of pages, moves as the sequences grow. */
typedef struct places {
    size_t runs, rows, wanted, tokens, favoured, pages, end;
} places;

static size_t after(size_t start, size_t count, size_t size) {
    return hr_round_up(start + count * size, ALIGNMENT);
}

static places place_batch(const hr_batch *batch, size_t favoured) {
    size_t pages = 0;
    for (uint32_t i = 0; i < batch->run_count; i++)
        pages += batch->runs[i].state->page_count;
    places at = {.runs = ALIGNMENT};
    at.rows = after(at.runs, batch->run_count, sizeof(hr_cuda_run));
    at.wanted = after(at.rows, batch->rows, sizeof(hr_cuda_row));
    at.tokens = after(at.wanted, batch->rows, sizeof(uint32_t));
    at.favoured = after(at.tokens, batch->rows, sizeof(hr_token));
    at.pages = after(at.favoured, favoured, sizeof(bool));
    at.end = after(at.pages, pages, sizeof(uint8_t *));
    return at;
}

static void write_runs(const hr_batch *batch, places at, uint8_t *staged, uint8_t *on_card) {
    hr_cuda_row *rows = (hr_cuda_row *)(staged + at.rows);
    for (uint32_t i = 0; i < batch->run_count; i++) {
        const hr_run *run = &batch->runs[i];
        const hr_state *state = run->state;
        ((hr_cuda_run *)(staged + at.runs))[i] =
            (hr_cuda_run){state->recurrent, (uint8_t **)(on_card + at.pages),
                          run->first_row,   run->rows,
                          run->position,    run->tentative,
                          state->length};
        for (size_t page = 0; page < state->page_count; page++, at.pages += sizeof(uint8_t *))
            *(uint8_t **)(staged + at.pages) = state->pages[page];
        for (uint32_t row = 0; row < run->rows; row++)
            rows[run->first_row + row] =
                (hr_cuda_row){i, run->position + row, run->ahead ? run->ahead[row] : 0};
    }
}

static bool make_room(hr_pass *pass, size_t bytes) {
    hr_cuda *cuda = hr_cuda_of(pass);
    hr_cuda_room *room = &cuda->batch_room;
    if (bytes <= room->bytes) return true;
    if (bytes > HR_CUDA_STAGE_BYTES)
        return hr_fail(&pass->error, HR_ERROR_CONTEXT,
                       "the sessions of one pass hold too many tokens; feed fewer at a time");
    cuda->card.free(&cuda->card, room->memory);
    bytes = hr_round_up(bytes, 2 * HR_MIB);
    room->memory = cuda->card.allocate(&cuda->card, bytes, &pass->error);
    room->bytes = room->memory ? bytes : 0;
    return room->memory;
}

void hr_cuda_begin(hr_pass *pass) {
    hr_cuda *cuda = hr_cuda_of(pass);
    const hr_batch *batch = &pass->batch;
    if (!hr_pass_live(pass)) return;
    hr_cache_geometry cache = hr_cache_get_geometry(cuda->store->cache);
    bool biased = cuda->store->bias.rest > 0 && !hr_batch_holds_prompt(batch);
    places at = place_batch(batch, biased ? (size_t)cache.layers * cache.experts : 0);
    if (!make_room(pass, at.end)) return;
    if (cuda->courier) hr_courier_begin(cuda->courier, pass);

    uint8_t *staged = hr_cuda_stage(cuda, at.end), *on_card = cuda->batch_room.memory;
    *(uint32_t *)staged = cuda->serial += SERIAL_STEP;
    write_runs(batch, at, staged, on_card);
    memcpy(staged + at.wanted, batch->wanted, batch->wanted_count * sizeof *batch->wanted);
    memcpy(staged + at.tokens, batch->tokens, batch->rows * sizeof *batch->tokens);
    if (biased && cuda->courier) hr_courier_favour(cuda->courier, (bool *)(staged + at.favoured));
    hr_cuda_send(cuda, on_card, staged, at.end);
    cuda->batch = (hr_cuda_batch){(uint32_t *)on_card,
                                  (hr_cuda_run *)(on_card + at.runs),
                                  (hr_cuda_row *)(on_card + at.rows),
                                  (uint32_t *)(on_card + at.wanted),
                                  (hr_token *)(on_card + at.tokens),
                                  biased ? (bool *)(on_card + at.favoured) : NULL};
    hr_queue_record(&cuda->queue, cuda->graphs && batch->rows <= HR_FEW_ROWS);
}

void hr_cuda_finish(hr_pass *pass) {
    hr_cuda *cuda = hr_cuda_of(pass);
    if (!pass->workspace) return;
    hr_cuda_wait(pass);
    hr_queue_record(&cuda->queue, false);
    if (cuda->courier) hr_courier_finish(cuda->courier);
}
