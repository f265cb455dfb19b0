#include "runtime/saved.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include "io/output.h"
#include "runtime/session.h"

/* ---- Files --------------------------------------------------------------------------------- */

enum { VERSION = 1, STAGE_BYTES = 256 << 10 };
static const char MAGIC[8] = "HRSTATE\n";

typedef struct header {
    char magic[8];
    uint32_t version, count;
    hr_key identity, parent;
} header;

_Static_assert(sizeof(header) == 48 && __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "as documented");

/* Reading and writing take the same steps, and hash the same bytes. */
typedef struct stream {
    hr_backend *backend;
    const char *path;
    int fd;            /* to read, */
    hr_output *output; /* or to write */
    XXH3_state_t *hash;
    uint8_t *stage; /* between the file and the device */
    hr_error *err;
} stream;

static bool failed(const stream *s) {
    return hr_fail(s->err, HR_ERROR_IO, "cannot read %s: %s", s->path, strerror(errno));
}

static bool damaged(const stream *s) {
    return hr_fail(s->err, HR_ERROR_FORMAT, "%s is cut or damaged; delete it", s->path);
}

static bool begin(stream *s) {
    s->hash = XXH3_createState();
    s->stage = malloc(STAGE_BYTES);
    return (s->stage && XXH3_128bits_reset(s->hash) == XXH_OK) ||
           hr_fail(s->err, HR_ERROR_MEMORY, "out of memory for %s; close other programs", s->path);
}

static bool begin_reading(stream *s, const hr_model *model, const char *path, hr_error *err) {
    /* Opening a pipe must not wait for its writer. */
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    *s = (stream){.backend = model->backend, .path = path, .fd = fd, .err = err};
    return fd < 0 ? failed(s) : begin(s);
}

static void end(stream *s) {
    XXH3_freeState(s->hash);
    free(s->stage);
    hr_output_close(s->output);
    if (s->fd < 0) return;
    posix_fadvise(s->fd, 0, 0, POSIX_FADV_DONTNEED); /* the page cache is outside the budget */
    close(s->fd);
}

static bool move(stream *s, void *memory, size_t bytes) {
    if (s->output && !hr_output_write(s->output, memory, bytes, s->err)) return false;
    for (size_t done = 0; !s->output && done < bytes;) {
        ssize_t moved = read(s->fd, (uint8_t *)memory + done, bytes - done);
        if (moved < 0 && errno != EINTR) return failed(s);
        if (moved == 0) return damaged(s);
        done += (size_t)HR_MAX(moved, 0);
    }
    XXH3_128bits_update(s->hash, memory, bytes);
    return true;
}

static bool move_device(stream *s, uint8_t *memory, size_t bytes) {
    for (size_t done = 0; done < bytes; done += STAGE_BYTES) {
        size_t some = HR_MIN(bytes - done, STAGE_BYTES);
        if (s->output && !s->backend->download(s->backend, s->stage, memory + done, some, s->err))
            return false;
        if (!move(s, s->stage, some)) return false;
        if (!s->output) s->backend->upload(s->backend, memory + done, s->stage, some);
    }
    return true;
}

/* All that follows the tokens. */
static bool move_state(stream *s, const hr_segment *segment) {
    const hr_state_layout *layout = &s->backend->state;
    for (size_t i = 0; segment->pages && i < hr_pages_for(layout, segment->count); i++)
        if (!move_device(s, segment->pages[i]->memory, layout->page_bytes)) return false;
    if (segment->recurrent && !move_device(s, segment->recurrent, layout->recurrent_bytes))
        return false;
    XXH128_hash_t sum = XXH3_128bits_digest(s->hash), stored = sum;
    return move(s, &stored, sizeof stored) && (XXH128_isEqual(sum, stored) || damaged(s));
}

uint64_t hr_segment_file_bytes(const hr_backend *backend, const hr_segment *segment) {
    const hr_state_layout *layout = &backend->state;
    return sizeof(header) + segment->count * sizeof(hr_token) +
           hr_pages_for(layout, segment->count) * layout->page_bytes +
           (segment->recurrent ? layout->recurrent_bytes : 0) + sizeof(XXH128_hash_t);
}

bool hr_segment_write(const hr_model *model, hr_key identity, const hr_segment *segment,
                      const char *path, hr_error *err) {
    stream s = {.backend = model->backend, .path = path, .fd = -1, .err = err};
    if (!(s.output = hr_output_create(path, true, err))) return false;
    chmod(hr_output_draft(s.output), 0600); /* some file systems have no modes */
    header h = {{0}, VERSION, segment->count, identity, segment->parent};
    memcpy(h.magic, MAGIC, sizeof MAGIC);
    bool ok = begin(&s) && move(&s, &h, sizeof h) &&
              move(&s, segment->tokens, segment->count * sizeof(hr_token)) &&
              move_state(&s, segment) && hr_output_finish(s.output, err);
    end(&s);
    return ok;
}

static bool read_header(stream *s, hr_key identity, header *h) {
    if (!move(s, h, sizeof *h)) return false;
    if (memcmp(h->magic, MAGIC, sizeof MAGIC) != 0)
        return hr_fail(s->err, HR_ERROR_FORMAT, "%s is not a saved state of headrace", s->path);
    if (h->version != VERSION)
        return hr_fail(s->err, HR_ERROR_UNSUPPORTED,
                       "%s has version %u of the format, and this headrace reads version %d",
                       s->path, h->version, VERSION);
    return hr_key_equal(h->identity, identity) ||
           hr_fail(s->err, HR_ERROR_UNSUPPORTED,
                   "%s was saved with another model file, release or setting, such as --kv",
                   s->path);
}

static bool read_rest(stream *s, const hr_model *model, const header *h,
                      const hr_segment *segment) {
    if (h->count != segment->count || !hr_key_equal(h->parent, segment->parent)) return damaged(s);
    if (!move(s, segment->tokens, segment->count * sizeof(hr_token))) return false;
    for (size_t i = 0; i < segment->count; i++)
        if (!hr_model_knows(model, segment->tokens[i])) return damaged(s);
    return (!segment->pages && !segment->recurrent) || move_state(s, segment);
}

bool hr_segment_read(const hr_model *model, hr_key identity, const hr_segment *segment,
                     const char *path, hr_error *err) {
    stream s;
    header h;
    bool ok = begin_reading(&s, model, path, err) && read_header(&s, identity, &h) &&
              read_rest(&s, model, &h, segment);
    end(&s);
    return ok;
}

/* ---- Sessions ------------------------------------------------------------------------------ */

bool hr_session_save(hr_session *session, const char *path, hr_error *err) {
    const hr_model *model = session->model;
    const hr_state *state = &session->state;
    if (!hr_session_feed(session, NULL, 0, err)) return false;
    hr_segment segment = {model->identity, session->tokens, state->length, state->shares,
                          state->recurrent};
    return hr_segment_write(model, model->identity, &segment, path, err);
}

static bool load_session(stream *s, hr_session *session) {
    hr_model *model = session->model;
    hr_state *state = &session->state;
    header h;
    if (!read_header(s, model->identity, &h)) return false;
    if (h.count > model->plan.context)
        return hr_fail(s->err, HR_ERROR_CONTEXT,
                       "the %u tokens of %s do not fit the context of %u; raise --ctx or --mem",
                       h.count, s->path, model->plan.context);
    hr_token *tokens = hr_alloc((size_t)h.count + 1, sizeof *tokens, s->err);
    bool ok = tokens && hr_session_reserve(session, h.count, s->err);
    hr_segment segment = {model->identity, tokens, h.count, state->shares, state->recurrent};
    ok = ok && read_rest(s, model, &h, &segment) &&
         hr_session_append(session, tokens, h.count, s->err);
    free(tokens);
    state->torn = !ok;
    if (ok) state->length = h.count;
    return ok;
}

bool hr_session_load(hr_session *session, const char *path, hr_error *err) {
    if (!hr_model_is_idle(session->model, err)) return false;
    hr_session_cut(session, 0);
    stream s;
    bool ok = begin_reading(&s, session->model, path, err) && load_session(&s, session);
    end(&s);
    hr_session_cut(session, session->state.length);
    return ok;
}
