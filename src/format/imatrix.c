#include "format/imatrix.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "format/gguf.h"

#define COLLECT_AGAIN "; make one for this model with `headrace imatrix`"

typedef struct entry {
    char *name;
    uint64_t sums_at, values;
    uint64_t counts_at, counts; /* a .dat file has one count for all experts, as an integer */
} entry;

struct hr_imatrix {
    char *path;
    hr_input input;
    bool legacy;
    entry *entries;
    size_t count, capacity;
};

static bool corrupt(const hr_imatrix *m, const char *what, const char *name, hr_error *err) {
    return hr_fail(err, HR_ERROR_FORMAT, "%s is not a sound importance matrix: %s%s" COLLECT_AGAIN,
                   m->path, what, name);
}

static bool add_entry(hr_imatrix *m, const char *name, size_t length, entry e, hr_error *err) {
    if (!hr_grow(&m->entries, &m->capacity, m->count + 1, sizeof e, err) ||
        !(e.name = hr_copy_text(name, length, err)))
        return false;
    m->entries[m->count++] = e;
    return true;
}

/* ---- The two forms ------------------------------------------------------------------------- */

static bool index_tensor(hr_imatrix *m, const hr_source *source, const hr_raw_tensor *sums,
                         hr_error *err) {
    if (hr_ends_with(sums->name, ".counts")) return true;
    if (!hr_ends_with(sums->name, ".in_sum2"))
        return corrupt(m, "it holds the weight ", sums->name, err);
    char name[HR_MAX_NAME + 1];
    int length = (int)(strlen(sums->name) - strlen(".in_sum2"));
    snprintf(name, sizeof name, "%.*s.counts", length, sums->name);
    const hr_raw_tensor *counts = hr_contents_find(source, name);
    if (!counts || counts->type != HR_F32 || sums->type != HR_F32 || sums->file || counts->file)
        return corrupt(m, "F32 sums and counts do not pair up in ", sums->name, err);
    entry e = {NULL, sums->offset, sums->bytes / sizeof(float), counts->offset,
               counts->bytes / sizeof(float)};
    return add_entry(m, name, (size_t)length, e, err);
}

static bool index_gguf(hr_imatrix *m, hr_error *err) {
    hr_source *source = hr_source_open(m->path, err);
    bool ok = source;
    for (size_t i = 0; ok && i < source->tensor_count; i++)
        ok = index_tensor(m, source, &source->tensors[i], err);
    hr_source_close(source);
    return ok;
}

/* Reads the integer at *at, which must lie from 1 to `most`, and moves past it. */
static bool take_count(const hr_imatrix *m, uint64_t *at, uint32_t most, uint32_t *out,
                       hr_error *err) {
    if (*at + sizeof *out > m->input.bytes) return corrupt(m, "it is cut short", "", err);
    if (!hr_input_read(&m->input, *at, out, sizeof *out, err)) return false;
    *at += sizeof *out;
    return (*out && *out <= most) || corrupt(m, "it is neither GGUF nor llama.cpp's .dat", "", err);
}

static bool index_legacy(hr_imatrix *m, hr_error *err) {
    uint64_t at = 0;
    uint32_t entries, length, values;
    if (!take_count(m, &at, HR_MAX_KEYS, &entries, err)) return false;
    for (; entries; entries--) {
        char name[HR_MAX_NAME];
        if (!take_count(m, &at, HR_MAX_NAME, &length, err)) return false;
        uint64_t name_at = at, calls_at = name_at + length;
        at = calls_at + sizeof(int32_t);
        if (!take_count(m, &at, INT32_MAX, &values, err) ||
            !hr_input_read(&m->input, name_at, name, length, err) ||
            !add_entry(m, name, length, (entry){NULL, at, values, calls_at, 1}, err))
            return false;
        at += values * sizeof(float);
    }
    return at <= m->input.bytes || corrupt(m, "it is cut short", "", err);
}

static bool index_file(hr_imatrix *m, hr_error *err) {
    char magic[4] = "";
    if (!hr_input_read(&m->input, 0, magic, HR_MIN(sizeof magic, m->input.bytes), err))
        return false;
    m->legacy = memcmp(magic, "GGUF", sizeof magic) != 0;
    return (m->legacy ? index_legacy(m, err) : index_gguf(m, err)) &&
           (m->count || corrupt(m, "it has no entries", "", err));
}

hr_imatrix *hr_imatrix_open(const char *path, hr_error *err) {
    hr_imatrix *m = hr_alloc(1, sizeof *m, err);
    if (!m) return NULL;
    m->input.fd = -1;
    if ((m->path = hr_copy_text(path, strlen(path), err)) &&
        hr_input_open(&m->input, m->path, err) && index_file(m, err))
        return m;
    hr_imatrix_close(m);
    return NULL;
}

void hr_imatrix_close(hr_imatrix *imatrix) {
    if (!imatrix) return;
    if (imatrix->input.fd >= 0) hr_input_close(&imatrix->input);
    for (size_t i = 0; i < imatrix->count; i++)
        free(imatrix->entries[i].name);
    free(imatrix->entries);
    free(imatrix->path);
    free(imatrix);
}

/* ---- Entries ------------------------------------------------------------------------------- */

/* The length of "blk.N." in the name of experts that read the layer's input, or else 0. */
static size_t layer_prefix(const char *name) {
    static const char *const stems[] = {"ffn_gate_exps.weight", "ffn_up_exps.weight",
                                        "ffn_gate_up_exps.weight"};
    for (size_t i = 0; i < HR_COUNT(stems); i++)
        if (hr_ends_with(name, stems[i])) return strlen(name) - strlen(stems[i]);
    return 0;
}

static bool same_input(const char *a, const char *b) {
    if (strcmp(a, b) == 0) return true;
    size_t prefix = layer_prefix(a);
    return prefix && prefix == layer_prefix(b) && strncmp(a, b, prefix) == 0;
}

static const entry *find(const hr_imatrix *m, const char *name) {
    for (const entry *e = m->entries; e < m->entries + m->count; e++)
        if (same_input(e->name, name)) return e;
    return NULL;
}

static bool check_size(const hr_imatrix *m, const entry *e, hr_imatrix_shape weight,
                       hr_error *err) {
    if (e->values == (uint64_t)weight.items * weight.cols &&
        (e->counts == weight.items || e->counts == 1))
        return true;
    return hr_fail(err, HR_ERROR_FORMAT,
                   "%s is the importance matrix of another model: it has %zu values for %s, not %u "
                   "x %u" COLLECT_AGAIN,
                   m->path, (size_t)e->values, e->name, weight.items, weight.cols);
}

bool hr_imatrix_check(const hr_imatrix *imatrix, const hr_imatrix_shape *weights, size_t count,
                      hr_error *err) {
    for (const entry *e = imatrix->entries; e < imatrix->entries + imatrix->count; e++) {
        size_t i = 0;
        while (i < count && !same_input(e->name, weights[i].name))
            i++;
        if (i == count)
            return hr_fail(
                err, HR_ERROR_FORMAT,
                "%s is the importance matrix of another model: this one has no %s" COLLECT_AGAIN,
                imatrix->path, e->name);
        if (!check_size(imatrix, e, weights[i], err)) return false;
    }
    return true;
}

static bool read_count(const hr_imatrix *m, const entry *e, size_t item, float *count,
                       hr_error *err) {
    if (!m->legacy)
        return hr_input_read(&m->input, e->counts_at + item % e->counts * sizeof *count, count,
                             sizeof *count, err);
    int32_t calls;
    if (!hr_input_read(&m->input, e->counts_at, &calls, sizeof calls, err)) return false;
    *count = (float)HR_MAX(calls, 1); /* the oldest files hold means, and no calls */
    return true;
}

bool hr_imatrix_read(const hr_imatrix *imatrix, hr_imatrix_shape weight, float *out,
                     hr_error *err) {
    const entry *e = find(imatrix, weight.name);
    if (e && !(check_size(imatrix, e, weight, err) &&
               hr_input_read(&imatrix->input, e->sums_at, out, e->values * sizeof *out, err)))
        return false;
    for (size_t item = 0; item < weight.items; item++, out += weight.cols) {
        float count = 0;
        if (e && !read_count(imatrix, e, item, &count, err)) return false;
        bool reached = false;
        for (size_t i = 0; count != 0 && i < weight.cols; i++) {
            out[i] /= count;
            if (!isfinite(out[i]) || out[i] < 0)
                return corrupt(imatrix, "a value is negative, NaN or infinite in ", weight.name,
                               err);
            reached |= out[i] > 0;
        }
        for (size_t i = 0; !reached && i < weight.cols; i++)
            out[i] = 1;
    }
    return true;
}
