#include "runtime/identity.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/pages.h"
#include "runtime/model.h"

hr_key hr_key_extend(hr_key key, const void *data, size_t bytes) {
    XXH128_hash_t both[] = {{key.low, key.high}, XXH3_128bits(data, bytes)};
    XXH128_hash_t hash = XXH3_128bits(both, sizeof both);
    return (hr_key){hash.high64, hash.low64};
}

static hr_key with_text(hr_key key, const char *text) {
    return hr_key_extend(key, text, text ? strlen(text) : 0);
}

/* ---- By the files' stamps ------------------------------------------------------------------ */

enum { MAX_SOURCES = 4 };

/* Those whose weights leave a mark on a state. The list ends with NULL. */
static void list_sources(const hr_model *model, const hr_source *list[MAX_SOURCES]) {
    *list++ = model->source;
    if (model->drafting.source) *list++ = model->drafting.source;
    if (model->towers.source) *list++ = model->towers.source;
    *list = NULL;
}

static const char *nth_file(const hr_model *model, uint32_t index, uint64_t *bytes) {
    const hr_source *sources[MAX_SOURCES];
    list_sources(model, sources);
    for (const hr_source **s = sources; *s; index -= hr_source_file_count(*s++))
        if (index < hr_source_file_count(*s)) return hr_source_file(*s, index, bytes);
    return NULL;
}

/* No write leaves a file's ctime as it was, unless it comes within the same tick of the clock. */
static bool with_stamps(hr_key *key, const hr_model *model, bool *recent, hr_error *err) {
    enum { COARSEST_TICK_SECONDS = 2 };
    *recent = false;
    const char *path;
    for (uint32_t i = 0; (path = nth_file(model, i, NULL)); i++) {
        struct stat s;
        if (stat(path, &s)) return hr_fail(err, HR_ERROR_IO, "cannot open %s: %m", path);
        int64_t stamp[] = {s.st_size,         (int64_t)s.st_ino, s.st_mtim.tv_sec,
                           s.st_mtim.tv_nsec, s.st_ctim.tv_sec,  s.st_ctim.tv_nsec};
        *key = hr_key_extend(*key, stamp, sizeof stamp);
        *recent |= llabs(time(NULL) - s.st_ctim.tv_sec) <= COARSEST_TICK_SECONDS;
    }
    return true;
}

static bool with_configs(hr_key *key, const hr_model *model, hr_error *err) {
    const hr_source *sources[MAX_SOURCES];
    list_sources(model, sources);
    for (const hr_source **s = sources; *s; s++) {
        char *config;
        size_t length;
        if (!hr_source_text(*s, "config.json", &config, &length, err)) return false;
        *key = with_text(*key, config);
        free(config);
    }
    return true;
}

bool hr_model_identify(hr_model *model, const hr_model_options *o, hr_error *err) {
    const hr_state_layout *layout = &model->backend->state;
    hr_model_info info = HR_INIT(hr_model_info);
    hr_model_get_info(model, &info);
    const char *texts[] = {hr_version(),
                           info.device,
                           info.isa,
                           info.kv,
                           o->norms ? o->norms : "auto",
                           o->quantize ? o->quantize : ""};
    const double numbers[] = {o->route_bias, o->route_top_bias,
                              o->route_bias > 0 ? o->route_top : 0};
    hr_key *key = &model->settings;
    *key = hr_key_extend((hr_key){layout->page_bytes, layout->recurrent_bytes}, numbers,
                         sizeof numbers);
    for (size_t i = 0; i < HR_COUNT(texts); i++)
        *key = with_text(*key, texts[i]);
    bool recent;
    if (!with_configs(key, model, err) || !with_stamps(&model->stamps, model, &recent, err))
        return false;
    model->identity = hr_key_extend(*key, &model->stamps, sizeof model->stamps);
    return true;
}

/* ---- By their content ---------------------------------------------------------------------- */

enum { PIECE = 1 << 20, AT_ONCE = 8, SAMPLES = 64 };

typedef struct hasher {
    const hr_model *model;
    hr_reader *reader;
    uint8_t *buffer; /* AT_ONCE pieces */
    hr_meter meter;
    hr_error *err;
} hasher;

/* Hashes `piece` bytes at each multiple of `stride`. */
static bool with_pieces(hr_key *key, hasher *h, uint32_t file, uint64_t bytes, uint64_t stride,
                        size_t piece) {
    for (uint64_t at = 0; at < bytes;) {
        hr_read reads[AT_ONCE];
        size_t count = 0;
        for (; count < AT_ONCE && at < bytes; count++, at += stride)
            reads[count] = (hr_read){.file = file,
                                     .offset = at,
                                     .bytes = HR_MIN(piece, bytes - at),
                                     .buffer = h->buffer + count * PIECE};
        if (!hr_reader_read_all(h->reader, reads, count, h->err)) return false;
        for (size_t i = 0; i < count; i++) {
            *key = hr_key_extend(*key, reads[i].buffer, reads[i].bytes);
            if (!hr_meter_add(&h->meter, reads[i].bytes, h->err)) return false;
        }
    }
    return true;
}

/* Images that are built with fixed times can give two models the same stamps. */
static bool with_samples(hr_key *key, hasher *h) {
    const char *path;
    uint64_t bytes;
    for (uint32_t i = 0; (path = nth_file(h->model, i, &bytes)); i++) {
        uint64_t stride = hr_round_up(bytes / SAMPLES + 1, HR_SECTOR);
        if (!hr_reader_add_file(h->reader, path, h->err) ||
            !with_pieces(key, h, i, bytes, stride, HR_SECTOR))
            return false;
        h->meter.total += bytes;
    }
    return true;
}

static bool with_everything(hr_key *key, hasher *h) {
    h->meter = (hr_meter){h->model->progress, h->model->progress_user, 0, h->meter.total};
    uint64_t bytes;
    for (uint32_t i = 0; nth_file(h->model, i, &bytes); i++)
        if (!with_pieces(key, h, i, bytes, PIECE, PIECE)) return false;
    return true;
}

/* The notes are one file, the newest first. A note that is lost or damaged costs only time. */
enum { MAX_NOTES = 256 };
static const char MAGIC[16] = "HRMODELS 1\n";

typedef struct note {
    hr_key files, content;
} note;

typedef struct notebook {
    char magic[sizeof MAGIC];
    hr_key checksum;
    note notes[MAX_NOTES];
} notebook;

static hr_key checksum(const notebook *book) {
    return hr_key_extend((hr_key){0}, book->notes, sizeof book->notes);
}

static void read_notes(const char *path, notebook *book) {
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0 || read(fd, book, sizeof *book) != sizeof *book ||
        memcmp(book->magic, MAGIC, sizeof MAGIC) != 0 ||
        !hr_key_equal(book->checksum, checksum(book)))
        memset(book, 0, sizeof *book);
    if (fd >= 0) close(fd);
}

static bool recall(const char *path, note *wanted) {
    notebook book;
    read_notes(path, &book);
    for (const note *n = book.notes; n < book.notes + MAX_NOTES; n++) {
        if (!hr_key_equal(n->files, wanted->files)) continue;
        *wanted = *n;
        return true;
    }
    return false;
}

static void add_note(const char *path, note added) {
    notebook book;
    read_notes(path, &book);
    memmove(book.notes + 1, book.notes, sizeof book.notes - sizeof added);
    book.notes[0] = added;
    book.checksum = checksum(&book);
    memcpy(book.magic, MAGIC, sizeof MAGIC);
    hr_output *output = hr_output_create(path, true, NULL);
    if (output) chmod(hr_output_draft(output), 0600);
    if (output && hr_output_write(output, &book, sizeof book, NULL)) hr_output_finish(output, NULL);
    hr_output_close(output);
}

/* What is hashed must be what the model was opened from. */
static bool has_same_stamps(const hr_model *model, bool *recent, hr_error *err) {
    hr_key stamps = {0};
    return with_stamps(&stamps, model, recent, err) &&
           (hr_key_equal(stamps, model->stamps) ||
            hr_fail(err, HR_ERROR_IO, "%s was changed while in use; open the model again",
                    hr_source_path(model->source)));
}

static bool find_content(hasher *h, const char *path, note *n) {
    bool recent;
    if (!with_samples(&n->files, h) || !has_same_stamps(h->model, &recent, h->err)) return false;
    if (recall(path, n)) return true;
    if (!with_everything(&n->content, h) || !has_same_stamps(h->model, &(bool){0}, h->err))
        return false;
    if (!recent) add_note(path, *n);
    return true;
}

bool hr_model_identify_content(const hr_model *model, const char *directory, hr_key *identity,
                               hr_error *err) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/.hrmodels", directory);
    hasher h = {.model = model, .err = err};
    note n = {.files = model->stamps};
    bool ok = (h.reader = hr_reader_create(model->reader, model->buffered, err)) &&
              (h.buffer = hr_pages_map((size_t)AT_ONCE * PIECE, err)) && find_content(&h, path, &n);
    hr_reader_destroy(h.reader);
    hr_pages_unmap(h.buffer, (size_t)AT_ONCE * PIECE);
    *identity = hr_key_extend(model->settings, &n.content, sizeof n.content);
    return ok;
}
