#include <stdio.h>
#include <stdlib.h>

#include "base/machine.h"
#include "base/pages.h"
#include "format/mix.h"
#include "runtime/model.h"
#include "shrink/rewriter.h"
#include "text/save_gguf.h"

/* For code that is not yet paged in and the heap. */
#define PROCESS_MARGIN (16 * HR_MIB)

enum { QUANTIZATION_VERSION = 2 }; /* of GGUF's block types */

/* ---- Opening ------------------------------------------------------------------------------- */

static bool open_files(hr_rewriter *r, const hr_model_options *o, hr_error *err) {
    hr_reader_kind kind;
    return hr_choose_reader(o, &kind, err) &&
           (r->reader = hr_reader_create(kind, o->buffered, err)) &&
           hr_read_from(r->reader, r->source, err);
}

static bool check_budget(const hr_rewriter *r, uint64_t budget, uint32_t threads,
                         uint64_t peak_before, hr_error *err) {
    uint64_t peak = hr_peak_resident_bytes();
    uint64_t need = hr_resident_bytes() + PROCESS_MARGIN + threads * HR_THREAD_MARGIN +
                    hr_write_memory(&r->listing) + HR_OUTPUT_CACHE;
    if (peak > peak_before) need = HR_MAX(need, peak);
    return !budget || need <= budget ||
           hr_fail(err, HR_ERROR_MEMORY,
                   "rewriting %s takes more memory than %s; use --mem %s or more",
                   hr_source_path(r->source), hr_size(budget).text, hr_size(need + HR_MIB).text);
}

/* Opening a model checks the options, and every tensor that its family needs. */
static bool check_model(const char *path, const hr_model_options *given, hr_error *err) {
    hr_model_options o = HR_INIT(hr_model_options);
    o.memory = UINT64_MAX / 2; /* nothing is loaded */
    o.threads = given->threads;
    o.isa = given->isa;
    o.reader = given->reader;
    o.device = "cpu";
    o.draft = "off";
    o.table = given->table;
    o.norms = given->norms;
    hr_model *model = hr_model_open(path, &o, err);
    hr_model_close(model);
    return model;
}

static bool open_rewriter(hr_rewriter *r, const char *path, const hr_model_options *o,
                          hr_error *err) {
    uint64_t peak_before = hr_peak_resident_bytes();
    uint32_t threads = o->threads ? o->threads : hr_usable_cores("");
    r->encoder = hr_find_encoder(o->isa);
    r->table = o->table;
    r->progress = o->progress;
    r->progress_user = o->progress_user;
    return check_model(path, o, err) && (r->source = hr_source_open(path, err)) &&
           hr_amend_source(r->source, o, err) &&
           (r->catalogue = hr_catalogue_open(r->source, err)) &&
           hr_listing_make(&r->listing, r->source, r->catalogue, &r->header, err) &&
           (hr_source_format(r->source) == HR_FORMAT_GGUF ||
            hr_save_tokenizer(r->source, hr_rewriter_geometry(r)->vocabulary, &r->header, err)) &&
           open_files(r, o, err) && (r->pool = hr_pool_create(threads, err)) &&
           check_budget(r, o->memory, threads, peak_before, err);
}

hr_rewriter *hr_rewriter_open(const char *path, const hr_model_options *options, hr_error *err) {
    hr_model_options complete = HR_INIT(hr_model_options);
    if (options && !hr_take_sized(&complete, options, "hr_model_options", err)) return NULL;
    hr_rewriter *rewriter = hr_alloc(1, sizeof *rewriter, err);
    if (!rewriter || open_rewriter(rewriter, path, &complete, err)) return rewriter;
    hr_rewriter_close(rewriter);
    return NULL;
}

void hr_rewriter_close(hr_rewriter *rewriter) {
    if (!rewriter) return;
    if (rewriter->pool) hr_pool_destroy(rewriter->pool);
    hr_reader_destroy(rewriter->reader);
    hr_gguf_writer_free(&rewriter->header);
    hr_listing_free(&rewriter->listing);
    hr_catalogue_close(rewriter->catalogue);
    hr_source_close(rewriter->source);
    free(rewriter);
}

const hr_geometry *hr_rewriter_geometry(const hr_rewriter *rewriter) {
    return hr_catalogue_geometry(rewriter->catalogue);
}

const hr_listing *hr_rewriter_listing(const hr_rewriter *rewriter) {
    return &rewriter->listing;
}

uint32_t hr_rewriter_layers(const hr_rewriter *rewriter) {
    return rewriter->listing.layers;
}

hr_output *hr_rewriter_create_output(const hr_rewriter *rewriter, const char *path, bool replace,
                                     hr_error *err) {
    const hr_source *source = rewriter->source;
    hr_output *output = hr_output_create(path, replace, err);
    bool ok = output && hr_output_spare(output, hr_source_path(source), err);
    for (uint32_t file = 0; ok && file < hr_source_file_count(source); file++)
        ok = hr_output_spare(output, hr_source_file(source, file, NULL), err);
    if (ok) return output;
    hr_output_close(output);
    return NULL;
}

hr_imatrix *hr_rewriter_open_imatrix(const hr_rewriter *rewriter, const char *path, hr_error *err) {
    const hr_listing *listing = &rewriter->listing;
    hr_imatrix_shape *shapes = hr_alloc(listing->count, sizeof *shapes, err);
    if (!shapes) return NULL;
    for (size_t i = 0; i < listing->count; i++) {
        const hr_listed *t = &listing->tensors[i];
        shapes[i] = (hr_imatrix_shape){t->name, t->items, t->cols};
    }
    hr_imatrix *imatrix = hr_imatrix_open(path, err);
    if (imatrix && !hr_imatrix_check(imatrix, shapes, listing->count, err)) {
        hr_imatrix_close(imatrix);
        imatrix = NULL;
    }
    free(shapes);
    return imatrix;
}

/* ---- Reading ------------------------------------------------------------------------------- */

bool hr_rewriter_read(hr_rewriter *rewriter, const hr_listed *tensor, uint32_t item, uint32_t first,
                      uint32_t count, float *out, hr_error *err) {
    uint8_t *buffer = hr_pages_map(HR_SLICE_BYTES, err);
    bool ok = buffer;
    for (uint32_t done = 0; ok && done < count;) {
        hr_slice slice = {tensor, item, first + done, count - done, .buffer = buffer};
        ok = hr_slice_start(&slice, &rewriter->listing, rewriter->reader, err) &&
             hr_slice_await(&slice, rewriter->reader, err);
        if (ok) hr_slice_decode(&slice, rewriter->pool, out + (size_t)done * tensor->cols);
        done += slice.count;
    }
    hr_pages_unmap(buffer, HR_SLICE_BYTES);
    return ok;
}

/* ---- Writing ------------------------------------------------------------------------------- */

/* A file is labelled with its mix, or else with the type of most of its values. */
static uint32_t file_type(const hr_rewriter *r, const hr_recipe *recipe) {
    int64_t stated;
    if (recipe->mix) return hr_mix_number(recipe->mix);
    if (!recipe->types && hr_meta_int(r->source, "general.file_type", &stated))
        return (uint32_t)stated;
    uint64_t values[HR_TYPE_COUNT] = {0};
    hr_type commonest = HR_F32;
    for (const hr_listed *t = r->listing.tensors; t < r->listing.tensors + r->listing.count; t++) {
        hr_type type = hr_recipe_type(recipe, &r->listing, t);
        values[type] += (uint64_t)t->items * t->rows * t->cols;
        if (values[type] > values[commonest]) commonest = type;
    }
    return hr_mix_number(hr_types[commonest].name);
}

uint64_t hr_rewriter_bytes(hr_rewriter *rewriter, const hr_recipe *recipe) {
    const hr_listing *listing = &rewriter->listing;
    const hr_geometry *g = hr_rewriter_geometry(rewriter);
    hr_gguf_writer *header = &rewriter->header;
    char key[64];
    snprintf(key, sizeof key, "%s.expert_count", g->architecture);
    if (g->experts) hr_gguf_put_u32(header, key, recipe->keep ? recipe->keep : g->experts);
    hr_gguf_put_u32(header, "general.file_type", file_type(rewriter, recipe));
    hr_gguf_put_u32(header, "general.quantization_version", QUANTIZATION_VERSION);
    hr_gguf_clear_tensors(header);
    for (const hr_listed *t = listing->tensors; t < listing->tensors + listing->count; t++) {
        hr_shape shape = t->shape;
        if (hr_recipe_prunes(recipe, t)) shape.size[0] = recipe->keep;
        hr_gguf_add_tensor(header, t->name, hr_recipe_type(recipe, listing, t), &shape);
    }
    return hr_gguf_file_bytes(header);
}

/* Some of a folder's shapes were taken on trust from config.json, so the result is checked. */
bool hr_rewriter_write(hr_rewriter *rewriter, const hr_recipe *recipe, hr_output *output,
                       hr_error *err) {
    hr_rewriter_bytes(rewriter, recipe);
    if (!hr_gguf_write_header(&rewriter->header, output, err) ||
        !hr_write_tensors(rewriter, recipe, output, err))
        return false;
    if (hr_source_format(rewriter->source) == HR_FORMAT_GGUF ||
        check_model(hr_output_draft(output),
                    &(hr_model_options){.threads = 1, .table = rewriter->table}, err))
        return true;
    hr_prefix_error(err, "%s cannot be written as GGUF", hr_source_path(rewriter->source));
    return false;
}
