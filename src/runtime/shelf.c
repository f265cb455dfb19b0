#include "runtime/shelf.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <time.h>
#include <unistd.h>

#include "runtime/model.h"

#define DEFAULT_QUOTA (16 * HR_GIB)
#define SECOND UINT64_C(1000000000)

enum { NAME_BYTES = 96, LOCK_SECONDS = 10, MAX_FILES = 1 << 15 };

typedef struct file {
    hr_label label;
    uint64_t bytes;
    const hr_segment *segment; /* if it is yet to be written */
    struct file *parent;
    uint64_t rank; /* the highest stays longest */
} file;

/* Sorted by key. */
typedef struct listing {
    file *files;
    size_t count, capacity;
} listing;

uint64_t hr_shelf_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (uint64_t)now.tv_sec * SECOND + (uint64_t)now.tv_nsec;
}

static bool failed(const hr_shelf *shelf, hr_error *err) {
    return hr_fail(err, HR_ERROR_IO, "cannot use the cache directory %s: %s", shelf->path,
                   strerror(errno));
}

/* ---- Names --------------------------------------------------------------------------------- */

typedef struct name {
    char text[NAME_BYTES];
} name;

static name name_of(const hr_label *l) {
    name n;
    snprintf(n.text, sizeof n.text,
             "%016" PRIx64 "%016" PRIx64 "-%016" PRIx64 "%016" PRIx64 "-%08" PRIx32 "%s.hrstate",
             l->parent.high, l->parent.low, l->key.high, l->key.low, l->end, l->shared ? "s" : "");
    return n;
}

static uint64_t hex_at(const char *text, size_t digits) {
    char copy[17] = {0};
    memcpy(copy, text, digits);
    return strtoull(copy, NULL, 16);
}

/* Only a name that we would have written is ours to count and to delete. Returns what follows that
 * name in the text, or NULL. */
static const char *parse_name(const char *text, hr_label *label) {
    if (strlen(text) < 75) return NULL;
    *label = (hr_label){.parent = {hex_at(text, 16), hex_at(text + 16, 16)},
                        .key = {hex_at(text + 33, 16), hex_at(text + 49, 16)},
                        .end = (uint32_t)hex_at(text + 66, 8),
                        .shared = text[74] == 's'};
    name own = name_of(label);
    return strncmp(own.text, text, strlen(own.text)) ? NULL : text + strlen(own.text);
}

typedef struct full_name {
    char text[PATH_MAX];
} full_name;

static full_name path_of(const hr_shelf *shelf, const hr_label *label) {
    full_name n;
    snprintf(n.text, sizeof n.text, "%s/%s", shelf->path, name_of(label).text);
    return n;
}

static void set_time(const hr_shelf *shelf, const hr_label *label, uint64_t used) {
    struct timespec time = {(time_t)(used / SECOND), (long)(used % SECOND)};
    utimensat(shelf->fd, name_of(label).text, (struct timespec[]){time, time}, AT_SYMLINK_NOFOLLOW);
}

/* ---- Listings ------------------------------------------------------------------------------ */

static int order(uint64_t a, uint64_t b) {
    return (a > b) - (a < b);
}

static int by_key(const void *a, const void *b) {
    hr_key x = ((const file *)a)->label.key, y = ((const file *)b)->label.key;
    return x.high != y.high ? order(x.high, y.high) : order(x.low, y.low);
}

static void sort(listing *l) {
    if (l->count) qsort(l->files, l->count, sizeof *l->files, by_key);
}

static file *find(const listing *l, hr_key key) {
    file wanted = {.label.key = key};
    return l->count ? bsearch(&wanted, l->files, l->count, sizeof wanted, by_key) : NULL;
}

static bool append(listing *l, file f, hr_error *err) {
    if (!hr_grow(&l->files, &l->capacity, l->count + 1, sizeof f, err)) return false;
    l->files[l->count++] = f;
    return true;
}

static bool measure(const hr_shelf *shelf, const char *text, file *f) {
    struct stat s;
    if (fstatat(shelf->fd, text, &s, AT_SYMLINK_NOFOLLOW) || !S_ISREG(s.st_mode)) return false;
    f->bytes = (uint64_t)s.st_size;
    f->label.used = (uint64_t)s.st_mtim.tv_sec * SECOND + (uint64_t)s.st_mtim.tv_nsec;
    /* A file from a wrong clock would otherwise outrank all others for ever. */
    if (f->label.used > hr_shelf_now() + 3600 * SECOND) f->label.used = 0;
    return true;
}

/* A reader needs only names. The holder of the lock gets sizes and times too, and clears away what
 * a killed writer left. */
static bool list(const hr_shelf *shelf, bool locked, listing *l, hr_error *err) {
    DIR *directory = opendir(shelf->path);
    if (!directory) return failed(shelf, err);
    bool ok = true;
    for (const struct dirent *entry; ok && (entry = readdir(directory));) {
        file f = {0};
        const char *rest = parse_name(entry->d_name, &f.label);
        if (rest && !*rest && (!locked || measure(shelf, entry->d_name, &f)))
            ok = append(l, f, err);
        if (rest && locked && !fnmatch(".??????.part", rest, 0))
            unlinkat(shelf->fd, entry->d_name, 0);
    }
    closedir(directory);
    sort(l);
    return ok;
}

/* ---- Reading ------------------------------------------------------------------------------- */

/* How many of `count` tokens that begin at `start` a segment restores; -1 if it is of no use. */
static int usable(const hr_shelf *shelf, const hr_label *label, const hr_token *tokens,
                  uint32_t start, uint32_t count) {
    uint32_t held = label->end - start;
    if (held > HR_PAGE_TOKENS) return -1;
    bool whole =
        held <= count && hr_key_equal(label->key, hr_key_after(label->parent, tokens, held));
    if (shelf->model->backend->state.recurrent_bytes)
        return whole && held < HR_PAGE_TOKENS ? (int)held : -1;
    if (whole) return (int)held;
    hr_token own[HR_PAGE_TOKENS];
    hr_segment segment = {.parent = label->parent, .tokens = own, .count = held};
    if (!hr_segment_read(shelf->model, shelf->identity, &segment, path_of(shelf, label).text, NULL))
        return -1;
    return (int)hr_common_prefix(own, tokens, HR_MIN(held, count));
}

uint32_t hr_shelf_find(hr_shelf *shelf, const hr_token *tokens, uint32_t count, hr_label *last) {
    listing l = {0};
    uint32_t best = 0;
    hr_key key = shelf->identity;
    bool more = shelf->path && list(shelf, false, &l, NULL);
    for (uint32_t start = 0; more; start += HR_PAGE_TOKENS) {
        more = count - start >= HR_PAGE_TOKENS;
        hr_key next = more ? hr_key_after(key, tokens + start, HR_PAGE_TOKENS) : key;
        const file *page = more ? find(&l, next) : NULL;
        bool paged = !shelf->model->backend->state.recurrent_bytes;
        for (const file *f = l.files; f < l.files + l.count; f++) {
            if (!hr_key_equal(f->label.parent, key) || (paged && page && f != page)) continue;
            int held = usable(shelf, &f->label, tokens + start, start, count - start);
            if (held < 0) continue;
            if (f->label.shared && start + (uint32_t)held == f->label.end)
                set_time(shelf, &f->label, hr_shelf_now());
            if (start + (uint32_t)held <= best) continue;
            best = start + (uint32_t)held;
            *last = f->label;
        }
        more = page;
        key = next;
    }
    free(l.files);
    return best;
}

bool hr_shelf_read(const hr_shelf *shelf, hr_label *label, const hr_segment *segment,
                   hr_error *err) {
    label->shared = true;
    label->shared = !faccessat(shelf->fd, name_of(label).text, F_OK, 0);
    hr_error failure;
    bool ok =
        hr_segment_read(shelf->model, shelf->identity, segment, path_of(shelf, label).text,
                        &failure) &&
        (hr_key_equal(label->key, hr_key_after(label->parent, segment->tokens, segment->count)) ||
         hr_fail(&failure, HR_ERROR_FORMAT, "a file in %s has a wrong name", shelf->path));
    if (ok) return true;
    if (failure.status == HR_ERROR_FORMAT || failure.status == HR_ERROR_UNSUPPORTED)
        unlinkat(shelf->fd, name_of(label).text, 0);
    if (err) *err = failure;
    return false;
}

/* ---- Making room --------------------------------------------------------------------------- */

/* Highest first; among equals a parent precedes its children. */
static int by_rank(const void *a, const void *b) {
    const file *x = *(file *const *)a, *y = *(file *const *)b;
    if (x->rank != y->rank) return order(y->rank, x->rank);
    if (x->label.end != y->label.end) return order(x->label.end, y->label.end);
    return (x->parent == y) - (y->parent == x);
}

/* Lifts a segment and its ancestors to a rank. */
static void lift(file *f, uint64_t rank) {
    for (; f && f->rank < rank; f = f->parent)
        f->rank = rank;
}

/* Lifts them to the top, if they fit the room there. */
static void protect(file *f, uint64_t *room) {
    uint64_t bytes = 0;
    size_t depth = 0; /* names are untrusted, and could form a ring */
    for (const file *at = f; at && at->rank < UINT64_MAX && depth++ < MAX_FILES; at = at->parent)
        bytes += at->bytes;
    if (bytes > *room) return;
    *room -= bytes;
    lift(f, UINT64_MAX);
}

/* A segment is as recent as its most recent descendant. Shared prefixes outrank all others, for as
 * long as they take no more than half of the quota. */
static void rank(const hr_shelf *shelf, const listing *l, file **ranked) {
    for (size_t i = 0; i < l->count; i++) {
        file *f = ranked[i] = &l->files[i];
        f->parent = find(l, f->label.parent);
    }
    for (size_t i = 0; i < l->count; i++)
        lift(ranked[i], ranked[i]->label.used + 1);
    qsort(ranked, l->count, sizeof(file *), by_rank);
    uint64_t room = shelf->quota / 2;
    for (size_t i = 0; i < l->count; i++)
        if (ranked[i]->label.shared) protect(ranked[i], &room);
    qsort(ranked, l->count, sizeof(file *), by_rank);
}

/* ---- Writing ------------------------------------------------------------------------------- */

static bool lock(const hr_shelf *shelf, hr_error *err) {
    for (double start = hr_now(); flock(shelf->fd, LOCK_EX | LOCK_NB); usleep(10000)) {
        if (errno != EWOULDBLOCK) return failed(shelf, err);
        if (hr_now() - start > LOCK_SECONDS)
            return hr_fail(err, HR_ERROR_IO, "another process keeps the cache directory %s locked",
                           shelf->path);
    }
    return true;
}

static bool write_file(const hr_shelf *shelf, const file *f, hr_error *err) {
    if (!hr_segment_write(shelf->model, shelf->identity, f->segment, path_of(shelf, &f->label).text,
                          err))
        return false;
    set_time(shelf, &f->label, f->label.used);
    return true;
}

/* Without recurrent state a page serves every length, so the shorter files that it continues go. */
static void drop_shorter(const hr_shelf *shelf, const listing *l, const file *longer) {
    const hr_segment *segment = longer->segment;
    for (file *f = l->files; f < l->files + l->count; f++) {
        uint32_t count = f->label.end - (longer->label.end - segment->count);
        if (count < segment->count && hr_key_equal(f->label.parent, segment->parent) &&
            hr_key_equal(f->label.key, hr_key_after(segment->parent, segment->tokens, count)) &&
            !unlinkat(shelf->fd, name_of(&f->label).text, 0))
            f->bytes = 0;
    }
}

/* Keeps the best that fit the quota, of the files there are and those to be written. */
static bool settle(hr_shelf *shelf, const listing *l, const hr_label *last, hr_error *err) {
    file **ranked = hr_alloc(l->count + 1, sizeof(file *), err);
    if (!ranked) return false;
    rank(shelf, l, ranked);
    size_t kept = 0;
    bool reaches_last = false;
    for (uint64_t room = shelf->quota;
         kept < HR_MIN(l->count, MAX_FILES) && ranked[kept]->bytes <= room; kept++) {
        room -= ranked[kept]->bytes;
        reaches_last |= last && hr_key_equal(ranked[kept]->label.key, last->key);
    }
    bool ok = true, recurrent = shelf->model->backend->state.recurrent_bytes;
    /* Pages are of no use to a recurrent model without the snapshot at their end. */
    if (!last || reaches_last || !recurrent) {
        for (size_t i = l->count; ok && i-- > kept;)
            ok = ranked[i]->segment || !unlinkat(shelf->fd, name_of(&ranked[i]->label).text, 0) ||
                 errno == ENOENT || failed(shelf, err);
        for (size_t i = 0; i < kept; i++) {
            if (!ranked[i]->segment) continue;
            ok = ok && write_file(shelf, ranked[i], err);
            if (!ok) ranked[i]->bytes = 0;
            if (ok && !recurrent) drop_shorter(shelf, l, ranked[i]);
        }
        shelf->bytes = 0;
        for (size_t i = 0; i < kept; i++)
            shelf->bytes += ranked[i]->bytes;
    }
    free(ranked);
    return ok;
}

/* Brings the label of a file that is there up to date. */
static void relabel(const hr_shelf *shelf, file *f, const hr_label *label, bool last) {
    if (label->shared && !f->label.shared &&
        !renameat(shelf->fd, name_of(&f->label).text, shelf->fd, name_of(label).text))
        f->label.shared = true;
    if (!last || (label->used && label->used < f->label.used)) return;
    f->label.used = label->used;
    set_time(shelf, &f->label, label->used);
}

bool hr_shelf_store(hr_shelf *shelf, const hr_label *labels, const hr_segment *segments,
                    size_t count, hr_error *err) {
    if (!lock(shelf, err)) return false;
    listing l = {0};
    bool ok = list(shelf, true, &l, err);
    const hr_label *last = count && labels[count - 1].used ? &labels[count - 1] : NULL;
    size_t present = l.count;
    for (size_t i = 0; ok && i < count; i++) {
        file *f = find(&(listing){.files = l.files, .count = present}, labels[i].key);
        uint64_t bytes = hr_segment_file_bytes(shelf->model->backend, &segments[i]);
        if (f)
            relabel(shelf, f, &labels[i], i + 1 == count);
        else if (last)
            ok = append(&l, (file){.label = labels[i], .bytes = bytes, .segment = &segments[i]},
                        err);
    }
    sort(&l);
    ok = ok && settle(shelf, &l, last, err);
    free(l.files);
    flock(shelf->fd, LOCK_UN);
    return ok;
}

/* ---- Opening ------------------------------------------------------------------------------- */

static void make_directories(char *path) {
    for (char *slash = path; *slash && (slash = strchr(slash + 1, '/'));) {
        *slash = 0;
        mkdir(path, 0777);
        *slash = '/';
    }
}

/* Half of the disk's room at most, counting what the cache already holds. */
static uint64_t default_quota(hr_shelf *shelf) {
    struct statvfs disk;
    shelf->quota = UINT64_MAX;
    if (!hr_shelf_store(shelf, NULL, NULL, 0, NULL) || fstatvfs(shelf->fd, &disk))
        return DEFAULT_QUOTA;
    return HR_MIN(((uint64_t)disk.f_bavail * disk.f_frsize + shelf->bytes) / 2, DEFAULT_QUOTA);
}

bool hr_shelf_open(hr_shelf *shelf, hr_model *model, const char *path, uint64_t quota,
                   hr_error *err) {
    *shelf = (hr_shelf){.model = model, .identity = model->identity, .fd = -1};
    if (!path) return true;
    size_t length = strlen(path);
    if (!length || length + NAME_BYTES >= PATH_MAX)
        return hr_fail(err, HR_ERROR_ARGUMENT, "the name of the cache directory is %s",
                       length ? "too long" : "empty");
    if (!(shelf->path = hr_alloc(length + 1, 1, err))) return false;
    make_directories(memcpy(shelf->path, path, length + 1));
    if ((mkdir(path, 0700) && errno != EEXIST) ||
        (shelf->fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC)) < 0 || access(path, W_OK))
        return failed(shelf, err);
    shelf->quota = quota ? quota : default_quota(shelf);
    hr_shelf_store(shelf, NULL, NULL, 0, NULL); /* the quota may be less than last time */
    return hr_model_identify_content(model, path, &shelf->identity, err);
}

void hr_shelf_close(hr_shelf *shelf) {
    if (shelf->fd >= 0) close(shelf->fd);
    free(shelf->path);
}
